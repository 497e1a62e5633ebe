//! A changed configuration takes effect under traffic.

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, Signal, Test, json, wait_until};

use super::pair::Pair;
use crate::operators::says;
use crate::qos::support::{Policy, limits, wait_for_limits};
use crate::support::phrases::{CLOSED, DRIFT};
use crate::support::{Log, Writes, all_flows, connected, same, settle, vsctl};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        mappings_tunnel_types_and_extensions_change_without_loss_or_a_full_pull,
    )]
}

const AT_START: [[&str; 3]; 3] = [
    ["ovs", "bridge_mappings", "physnet1:br-phys1"],
    ["agent", "tunnel_types", "vxlan"],
    ["agent", "extensions", ""],
];

fn mappings_tunnel_types_and_extensions_change_without_loss_or_a_full_pull(
    cloud: &Cloud,
) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).second_physnet().set(
        "securitygroup",
        "firewall_driver",
        "openvswitch",
    );
    let host = host.set("DEFAULT", "debug", "true");
    // That of the probes.
    let host = host.set("securitygroup", "permitted_ethertypes", "0x88b5");
    let host = AT_START.iter().fold(host, |host, [section, key, value]| {
        host.set(section, key, value)
    });
    let pair = Pair::start(cloud, host)?;
    let (host, limited) = (&pair.host, pair.vlan.near.port());
    let policy = Policy::new(cloud)?;
    policy.limit("egress", 900_000, 0)?;
    policy.limit_packets("ingress", 900)?;
    cloud.neutron().update_port(limited, policy.field())?;
    vsctl(
        host,
        "add-br br-first -- set Bridge br-first datapath_type=netdev",
    )?;
    settle(host)?;
    let (flows, log) = (own_flows(host)?, Log::from_now(host));

    pair.without_loss(|| {
        an_option_of_no_flow_writes_nothing(host)?;
        bad_files_change_nothing(host)?;

        // The first name renumbers the bridge that is in use.
        host.set(
            "ovs",
            "bridge_mappings",
            "first:br-first,physnet1:br-phys1,physnet2:br-phys2",
        )?;
        host.set("agent", "tunnel_types", "vxlan,gre")?;
        host.set("agent", "extensions", "qos")?;
        says(
            host,
            "config",
            0,
            &[r#"running agent: agent.tunnel_types is ["vxlan"]"#],
        )?;
        let changed = "Changed: ovs.bridge_mappings, agent.tunnel_types, agent.extensions";
        says(host, "reload", 0, &[changed])?;
        says(
            host,
            "config",
            0,
            &["read: ", "running agent: has the same values"],
        )?;
        wait_until("the policy's limits", || Ok(limits(host)?.len() == 2))
    })?;
    // Not under the streams: the userspace datapath can drop a tunnelled packet when any device comes or goes.
    the_new_networks_work(cloud, &pair)?;
    pair.without_loss(|| {
        for [section, key, value] in AT_START {
            host.set(section, key, value)?;
        }
        host.signal_agent(Signal::SIGHUP)?;
        wait_for_limits(host, &[])?;
        wait_until(
            "the flows to be as before",
            || Ok(own_flows(host)? == flows),
        )
    })?;

    ensure!(
        !log.lines(&["Calling Pull", &policy.id]).is_empty(),
        "no pull is logged"
    );
    for port in pair.links().map(|link| link.near.port()) {
        same("the pulls", log.lines(&["Calling Pull", &port.id]), [""; 0])?;
        same("the closings", log.lines(&[CLOSED, &port.id]), [""; 0])?;
        cloud.neutron().wait_for_status(port, "ACTIVE")?;
    }
    same("the drift", log.lines(&[DRIFT]), [""; 0])
}

/// Without the members of the default group, which every test's ports join.
fn own_flows(host: &Hypervisor) -> Result<Vec<String>> {
    let mut flows = all_flows(host)?;
    flows.retain(|flow| !flow.ends_with(",2/2)"));
    Ok(flows)
}

fn an_option_of_no_flow_writes_nothing(host: &Hypervisor) -> Result<()> {
    let (writes, log) = (Writes::from_now(host)?, Log::from_now(host));
    host.set("agent", "resync_window", "4")?;
    host.set("ovs", "ovsdb_timeout", "77")?;
    let outcome = [
        "Changed: agent.resync_window",
        "Unchanged until a restart: ovs.ovsdb_timeout",
    ];
    says(host, "reload", 3, &outcome)?;
    host.unset("ovs", "ovsdb_timeout")?;
    log.wait_for(&["Calling ReportState"])?;
    says(host, "status", 0, &[])?;
    same("the flow changes", writes.flow_changes(), [""; 0])?;
    same("the reports", log.reports(), [])?;
    writes.ensure_database_untouched()
}

fn bad_files_change_nothing(host: &Hypervisor) -> Result<()> {
    host.set("agent", "extensions", "qos")?;
    for (mappings, cause) in [
        ("physnet1", "is not physnet:bridge"),
        (
            "physnet1:br-phys1,other:br-missing",
            "br-missing, which [ovs] bridge_mappings gives",
        ),
    ] {
        host.set("ovs", "bridge_mappings", mappings)?;
        says(host, "reload", 1, &["keeps its configuration", cause])?;
    }
    host.set("ovs", "bridge_mappings", "physnet1:br-phys1")?;
    host.set("ovs", "tunnel_bridge", "br-other")?;
    says(host, "reload", 1, &["ovs-vsctl del-br br-tun"])?;
    host.unset("ovs", "tunnel_bridge")?;
    says(host, "pause 1m", 0, &[])?;
    says(host, "reload", 1, &["repairs are paused"])?;
    says(host, "pause 0", 0, &[])?;
    says(
        host,
        "config",
        0,
        &["running agent: agent.extensions is []"],
    )?;
    same("the limits", limits(host)?, [""; 0])
}

fn the_new_networks_work(cloud: &Cloud, pair: &Pair) -> Result<()> {
    let host = &pair.host;
    wait_until("the server to have the new mappings", || {
        let record = host.agent_record()?.context("no agent record")?;
        Ok(record["configurations"]["bridge_mappings"]["physnet2"] == "br-phys2")
    })?;
    let other = cloud.host(Agent::Ferrule).second_physnet().start()?;
    let on_second = json!({"provider:physical_network": "physnet2"});
    let vlan = cloud.neutron().network_with(NetworkType::Vlan, on_second)?;
    for network in [vlan, cloud.neutron().network(NetworkType::Gre)?] {
        let (near, far) = (host.boot(&network)?, other.boot(&network)?);
        connected(&near, &far)?;
        near.unplug()?;
    }
    Ok(())
}
