//! What is broken or too large delays only the ports that need it.

use std::net::Ipv4Addr;

use anyhow::Result;
use lab::{Agent, Cloud, NetworkType, Physnet, Test, json, wait_until};

use crate::operators::says;
use crate::support::{Log, bare, connected, live_tag, probe_from, same, settle, vsctl};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(only_its_networks_wait_for_a_bridge_that_rejects_its_flows),
        Test::exclusive(only_its_ports_wait_for_a_group_that_is_too_large_for_the_broker),
    ]
}

fn only_its_networks_wait_for_a_bridge_that_rejects_its_flows(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = cloud.host(Agent::Ferrule).start()?;
    let provider = bare(cloud, NetworkType::Vlan)?;
    let (staying, gone) = (
        host.boot(&provider)?,
        host.boot(&bare(cloud, NetworkType::Vlan)?)?,
    );
    let (blocked, tunnelled) = (
        bare(cloud, NetworkType::Vlan)?,
        bare(cloud, NetworkType::Vxlan)?,
    );
    let waiting = host.create_port(&blocked)?;

    // The bridge is left translating the lowest free VLAN, and its table is full.
    host.kill_agent();
    gone.unplug()?;
    (host.switch()).ofctl(&[
        "-OOpenFlow13",
        "--strict",
        "del-flows",
        "br-phys1",
        "priority=0",
    ])?;
    vsctl(
        &host,
        "-- --id=@full create Flow_Table flow_limit=1 overflow_policy=refuse \
         -- set Bridge br-phys1 flow_tables:0=@full",
    )?;
    host.start_agent()?;
    let waiting = host.plug(&waiting)?;
    let (one, other) = (host.boot(&tunnelled)?, host.boot(&tunnelled)?);
    connected(&one, &other)?;
    let wire = host.provider_wire(Physnet::First);
    wire.never_receives(
        (&one.nic(), &probe_from(&one)),
        (&staying.nic(), &probe_from(&staying)),
    )?;
    let explain = format!("explain {}", waiting.port().id);
    says(
        &host,
        &explain,
        3,
        &["bridge br-phys1 to connect and take its flows"],
    )?;
    same("the status", neutron.status(waiting.port())?, "DOWN")?;

    vsctl(&host, "clear Bridge br-phys1 flow_tables")?;
    neutron.wait_for_status(waiting.port(), "ACTIVE")?;
    live_tag(&host, waiting.port())?;
    same(
        "the fence",
        vsctl(&host, "get Port int-br-phys1 trunks")?,
        "[]",
    )?;
    settle(&host)?;
    wire.never_receives(
        (&one.nic(), &probe_from(&one)),
        (&waiting.nic(), &probe_from(&waiting)),
    )
}

/// RabbitMQ 4's limit of 16 MiB takes thousands of ports to reach, so a lower one stands in.
fn only_its_ports_wait_for_a_group_that_is_too_large_for_the_broker(cloud: &Cloud) -> Result<()> {
    let (neutron, broker) = (cloud.neutron(), cloud.broker()?);
    let host = cloud.host(Agent::Ferrule);
    let host = host.set("securitygroup", "firewall_driver", "openvswitch");
    let host = host.set("DEFAULT", "rpc_response_timeout", "5").start()?;
    let network = neutron.network(NetworkType::Vlan)?;
    let port_of_new_group = || {
        let group = neutron.security_group(&[])?;
        let rule =
            json!({"security_group_id": group, "direction": "ingress", "remote_group_id": group});
        neutron.create("security_group_rule", rule)?;
        let port = host.create_port_with(&network, json!({"security_groups": [group]}))?;
        anyhow::Ok((group, port))
    };
    let ((_, small), (large_group, large)) = (port_of_new_group()?, port_of_new_group()?);
    host.kill_agent();
    cloud.copy_port(&large, (1..=40).map(|last| Ipv4Addr::new(198, 18, 0, last)))?;
    let _guests = (host.plug(&small)?, host.plug(&large)?);

    // A channel reads the limit as it opens.
    let set_limit = |bytes: u32| {
        let setting = format!("application:set_env(rabbit, max_message_size, {bytes}).");
        broker.ctl(&["eval", &setting])?;
        broker
            .ctl(&["close_all_connections", "a new limit"])
            .map(drop)
    };
    set_limit(64 << 10)?;
    let log = Log::from_now(&host);
    let outcome = host.spawn_agent().and_then(|()| {
        neutron.wait_for_status(&small, "ACTIVE")?;
        log.wait_for(&[&large_group, "max_message_size"])?;
        same("the status", neutron.status(&large)?, "DOWN")
    });
    set_limit(128 << 20)?;
    outcome?;
    wait_until("the large group's port to come up", || {
        Ok(neutron.status(&large)? == "ACTIVE")
    })
}
