//! `ferrule run` rehearses a takeover before it changes anything.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Guest, Hypervisor, NetworkType, Stream, Test, json, wait_until};

use crate::operators::says;
use crate::support::{DEAD_VLAN, Log, Writes, all_flows, same, wait_for_tag};

const REHEARSING: &str = "rehearsing the takeover";

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(a_harmful_takeover_changes_nothing_until_it_is_accepted),
        Test::shared(an_absent_server_holds_up_a_takeover_and_no_restart),
        Test::shared(a_host_without_security_groups_is_taken_over_unasked),
    ]
}

/// Two guests that the stock agent has wired and filters.
fn wired_by_the_stock_agent(cloud: &Cloud) -> Result<(Hypervisor, [Guest; 2])> {
    let host = cloud.host(Agent::Stock);
    let host = (host.set("securitygroup", "firewall_driver", "openvswitch")).start()?;
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    let guests = [host.boot(&network)?, host.boot(&network)?];
    guests[0].ping(&guests[1])?;
    host.kill_agent();
    host.use_agent(Agent::Ferrule);
    Ok((host, guests))
}

fn is_refused(host: &Hypervisor, phrases: &[&str]) -> Result<()> {
    let (log, writes) = (Log::from_now(host), Writes::from_now(host)?);
    let record = host.agent_record()?;
    host.spawn_agent()?;
    let code = host.wait_for_agent_exit()?.status.code();
    let text = log.text();
    let has_all = phrases.iter().all(|it| text.contains(it));
    ensure!(code == Some(3) && has_all, "{code:?}, after: {text}");
    writes.ensure_database_untouched()?;
    same("the changes of flows", writes.flow_changes(), [""; 0])?;
    same("the server's record", host.agent_record()?, record)
}

fn a_harmful_takeover_changes_nothing_until_it_is_accepted(cloud: &Cloud) -> Result<()> {
    let (neutron, (host, [one, other])) = (cloud.neutron(), wired_by_the_stock_agent(cloud)?);
    let (stream, id) = (Stream::start(&one, &other)?, &*one.port().id);

    host.set("ovs", "bridge_mappings", "")?;
    let closed = [id, "would be closed", "accept_on_takeover = closed_ports\n"];
    is_refused(&host, &closed)?;
    host.set("ovs", "bridge_mappings", "physnet1:br-phys1")?;

    host.set("securitygroup", "firewall_driver", "noop")?;
    host.set("agent", "accept_on_takeover", "closed_ports")?;
    let option = "accept_on_takeover = closed_ports,unfiltered_ports\n";
    is_refused(&host, &[id, "is filtered now, and would not be", option])?;
    host.set("securitygroup", "firewall_driver", "openvswitch")?;
    host.unset("agent", "accept_on_takeover")?;

    let own = host.datapath_type();
    let other_datapath = if own == "netdev" { "system" } else { "netdev" };
    host.set("ovs", "datapath_type", other_datapath)?;
    is_refused(&host, &["bridge br-int moves to", "= stopped_traffic\n"])?;
    host.set("ovs", "datapath_type", &own)?;

    host.set("DEFAULT", "host", "mistyped")?;
    is_refused(&host, &[id, "it is bound to host", "= closed_ports\n"])?;
    host.set("DEFAULT", "host", host.name())?;
    stream.finish()?.ensure_no_loss()?;

    let stateless = neutron.create("security_group", json!({"stateful": false}))?;
    neutron.update_port(one.port(), json!({"security_groups": [stateless["id"]]}))?;
    let command = "openstack security group rule create --ingress";
    is_refused(
        &host,
        &[id, command, "accept_on_takeover = stopped_traffic\n"],
    )?;
    says(&host, "check --listen 0", 3, &[command])?;

    // The stock agent would have closed this port too.
    neutron.delete_port(other.port())?;
    host.set("agent", "accept_on_takeover", "stopped_traffic")?;
    says(&host, "check --listen 0", 0, &[command, "would be closed"])?;
    let log = Log::from_now(&host);
    host.start_agent()?;
    log.wait_for(&["WARNING", "Accepted for the takeover", id])?;
    log.wait_for(&[id, "is up"])?;
    wait_for_tag(&host, other.port(), DEAD_VLAN)
}

fn an_absent_server_holds_up_a_takeover_and_no_restart(cloud: &Cloud) -> Result<()> {
    let (host, [one, other]) = wired_by_the_stock_agent(cloud)?;
    // Ferrule then leaves no mark in OVSDB, and only the flows tell who ran last.
    host.set("agent", "saved_facts_max_age", "0")?;
    let is_held_up = || {
        host.set_management_link(false)?;
        let (log, writes) = (Log::from_now(&host), Writes::from_now(&host)?);
        host.spawn_agent()?;
        log.wait_for(&["WARNING", "The takeover waits, with nothing changed"])?;
        says(&host, "status", 3, &["a rehearsal of the takeover (broker"])?;
        writes.ensure_database_untouched()?;
        same("the changes of flows", writes.flow_changes(), [""; 0])?;
        anyhow::Ok(log)
    };
    let late = host.create_port(&cloud.neutron().network(NetworkType::Vlan)?)?;
    let log = is_held_up()?;
    // It would go unrehearsed.
    host.set("ovs", "bridge_mappings", "")?;
    says(&host, "reload", 1, &["restart it instead"])?;
    host.set("ovs", "bridge_mappings", "physnet1:br-phys1")?;
    // The agent must not act on what OVSDB held before its wait.
    let _late = host.plug(&late)?;
    let stream = Stream::start(&one, &other)?;
    host.set_management_link(true)?;
    log.wait_for(&[REHEARSING])?;
    log.wait_for(&[&one.port().id, "is up"])?;
    log.wait_for(&[&other.port().id, "is up"])?;
    log.wait_for(&[&late.id, "is up"])?;

    host.kill_agent();
    host.set_management_link(false)?;
    let log = Log::from_now(&host);
    host.spawn_agent()?;
    log.wait_for(&["Bridge br-int connected"])?;
    same("the rehearsals", log.lines(&[REHEARSING]), [""; 0])?;
    stream.finish()?.ensure_no_loss()?;

    // A switch that has lost the other agent's flows has nothing left to protect.
    host.set_management_link(true)?;
    crate::support::replace_agent(&host, Agent::Stock)?;
    host.kill_agent();
    host.use_agent(Agent::Ferrule);
    is_held_up()?;
    host.switch().restart_vswitchd()?;
    wait_until("the agent to write its flows", || {
        let flows = all_flows(&host)?;
        Ok(flows.iter().any(|it| it.contains("cookie=0xfe2201e0")))
    })
}

/// The stock agent writes its firewall's tables, or has its ports plugged for iptables, all the same.
fn a_host_without_security_groups_is_taken_over_unasked(cloud: &Cloud) -> Result<()> {
    let hosts = lab::start_all(["openvswitch", "iptables_hybrid"].map(|driver| {
        (cloud.host(Agent::Stock))
            .set("securitygroup", "firewall_driver", driver)
            .set("securitygroup", "enable_security_group", "false")
    }))?;
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    hosts.iter().try_for_each(|host| {
        host.boot(&network)?;
        crate::support::replace_agent(host, Agent::Ferrule)?;
        host.wait_for_log(REHEARSING)
    })
}
