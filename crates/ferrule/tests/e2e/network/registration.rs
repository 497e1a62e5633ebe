//! State reports and heartbeats.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, Physnet, Switch, Test, json, start_all};

use super::support::*;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(the_agent_is_listed_alive_and_binds_what_it_can_carry),
        Test::shared(no_heartbeat_is_sent_while_the_switch_is_dead),
        Test::shared(a_revived_agent_syncs_everything_again),
    ]
}

fn the_agent_is_listed_alive_and_binds_what_it_can_carry(cloud: &Cloud) -> Result<()> {
    let host = cloud
        .host(Agent::Ferrule)
        .set("agent", "report_interval", "1")
        .set("agent", "tunnel_types", "vxlan")
        .set("agent", "arp_responder", "true")
        .start()?;
    host.wait_for_log("Registered with the Neutron server")?;
    let record = agent_record(&host)?;
    ensure!(record["alive"] == true, "{record}");
    ensure!(record["binary"] == "neutron-openvswitch-agent", "{record}");
    for (key, value) in [
        ("bridge_mappings", json!({"physnet1": "br-phys1"})),
        ("integration_bridge", json!("br-int")),
        ("tunnel_types", json!(["vxlan"])),
        ("tunneling_ip", json!(host.local_ip())),
        ("l2_population", json!(true)),
        ("arp_responder_enabled", json!(true)),
        ("enable_distributed_routing", json!(false)),
        ("datapath_type", json!("netdev")),
        ("ovs_hybrid_plug", json!(false)),
        ("devices", json!(0)),
        ("implementation", json!("ferrule")),
        ("implementation_version", json!(env!("CARGO_PKG_VERSION"))),
    ] {
        ensure!(record["configurations"][key] == value, "{key}: {record}");
    }

    let neutron = cloud.neutron();
    let physnet = |physnet: Physnet| json!({"provider:physical_network": physnet.name()});
    for (kind, fields, vif_type) in [
        (NetworkType::Vlan, physnet(Physnet::First), "ovs"),
        (
            NetworkType::Vlan,
            physnet(Physnet::Second),
            "binding_failed",
        ),
        (NetworkType::Gre, json!({}), "binding_failed"),
    ] {
        let network = neutron.bare_network(kind, fields)?;
        let port = neutron.create_port(&network, json!({"binding:host_id": host.name()}))?;
        ensure!(port.json["binding:vif_type"] == vif_type, "{}", port.json);
    }
    host.boot(&neutron.network(NetworkType::Vxlan)?)?;
    wait_for_value("the count of devices", json!(1), || {
        Ok(agent_record(&host)?["configurations"]["devices"].take())
    })?;
    wait_for_heartbeats(&host, 1)?;
    ensure!(
        agent_record(&host)?["started_at"] == record["started_at"],
        "a later report claimed to be the first"
    );
    Ok(())
}

fn no_heartbeat_is_sent_while_the_switch_is_dead(cloud: &Cloud) -> Result<()> {
    let host = || {
        cloud
            .host(Agent::Ferrule)
            .set("agent", "report_interval", "1")
    };
    let [without_vswitchd, without_ovsdb, healthy] = start_all([host(), host(), host()])?;
    let dead = [&without_vswitchd, &without_ovsdb];
    without_vswitchd.switch().stop_vswitchd()?;
    without_ovsdb.switch().stop_ovsdb()?;
    // A report that was already on its way arrives before the second of these.
    wait_for_heartbeats(&healthy, 2)?;
    let last = [last_heartbeat(dead[0])?, last_heartbeat(dead[1])?];
    wait_for_heartbeats(&healthy, 3)?;

    let revivals = [Switch::start_vswitchd, Switch::start_ovsdb];
    for ((host, last), revive) in dead.into_iter().zip(last).zip(revivals) {
        ensure!(last_heartbeat(host)? == last, "{} reported", host.name());
        revive(host.switch())?;
    }
    dead.into_iter()
        .try_for_each(|host| wait_for_heartbeats(host, 1))
}

fn a_revived_agent_syncs_everything_again(cloud: &Cloud) -> Result<()> {
    let beating = cloud
        .host(Agent::Ferrule)
        .set("agent", "report_interval", "1");
    let [host, peer] = start_all([beating, cloud.host(Agent::Ferrule)])?;
    let neutron = cloud.neutron();
    let network = neutron.network(NetworkType::Vxlan)?;
    let [gone, disabled, reset] = boot_on(cloud, [&peer, &host, &host], &network)?;
    wait_for_unicast_flow(&host, Source::Populated, &gone, true)?;
    let tag = host.tag(disabled.port())?;
    // The peer would put its own port right.
    peer.kill_agent();
    wait_for_heartbeats(&host, 2)?;

    let [gone_id, disabled_id, reset_id] = [&gone, &disabled, &reset].map(|guest| &guest.port().id);
    let endpoint = format!("FROM ml2_vxlan_endpoints WHERE host = '{}'", host.name());
    cloud.sql(&format!(
        "UPDATE ports SET admin_state_up = 0 WHERE id = '{disabled_id}';
             UPDATE ports SET status = 'DOWN' WHERE id IN ('{reset_id}', '{gone_id}');
             DELETE {endpoint}"
    ))?;
    wait_for_heartbeats(&host, 2)?;
    ensure!(
        host.tag(disabled.port())? == tag
            && neutron.status(reset.port())? == "DOWN"
            && has_unicast_flow(&host, Source::Populated, &gone)?,
        "the agent synced while the server took it for alive"
    );

    be_taken_for_dead(cloud, &host)?;
    wait_until_closed(&host, disabled.port())?;
    neutron.wait_for_status(reset.port(), "ACTIVE")?;
    wait_for_unicast_flow(&host, Source::Populated, &gone, false)?;
    wait_for_value("the tunnel endpoint", host.local_ip().to_string(), || {
        cloud.sql(&format!("SELECT ip_address {endpoint}"))
    })
}

/// Ages the last heartbeat, until a report finds it so and the server answers `revived`.
fn be_taken_for_dead(cloud: &Cloud, host: &Hypervisor) -> Result<()> {
    let name = host.name();
    let age = format!("UPDATE agents SET heartbeat_timestamp = '2000-01-01' WHERE host = '{name}'");
    lab::wait_for("the agent to be revived", || {
        if host.agent_log().contains("took this agent for dead") {
            return Ok(Some(()));
        }
        cloud.sql(&age).map(|_| None)
    })
}
