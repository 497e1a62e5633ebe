//! Open vSwitch stops and starts under a running agent.

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Test, json};

use super::pair::Pair;
use crate::reliability::wait_for_entry;
use crate::support::Writes;
use crate::support::{
    DEAD_VLAN, Log, MANAGED, all_flows, connected, same, wait_for_flows, wait_for_tag,
};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        everything_returns_after_a_restart_of_the_switch,
    )]
}

fn everything_returns_after_a_restart_of_the_switch(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let pair = Pair::start(cloud, cloud.host(Agent::Ferrule))?;
    let (host, switch) = (&pair.host, pair.host.switch());
    let (pid, tags, flows) = (host.agent_pid()?, pair.tags()?, all_flows(host)?);
    let returns_after = |restart: &dyn Fn() -> Result<()>| {
        let log = Log::from_now(host);
        restart()?;
        for bridge in MANAGED {
            log.wait_for(&[&format!("Bridge {bridge} connected")])?;
        }
        wait_for_flows(host, &flows)?;
        pair.connected()?;
        same("the tags", pair.tags()?, &tags[..])
    };
    returns_after(&|| switch.restart_vswitchd()).context("a plain restart")?;
    returns_after(&|| switch.restart_vswitchd_restoring_flows(|| Ok(())))
        .context("a restart with flow-restore-wait")?;

    // A port that is enabled while the database is away gets its tag when it is back.
    let late = host.create_port(&pair.vlan.network)?;
    let late = host.plug(&neutron.update_port(&late, json!({"admin_state_up": false}))?)?;
    wait_for_tag(host, late.port(), DEAD_VLAN)?;
    let writes = Writes::from_now(host)?;
    switch.stop_ovsdb()?;
    neutron.update_port(late.port(), json!({"admin_state_up": true}))?;
    let far = pair.far_host.boot(&pair.vxlan.network)?;
    same("the status", neutron.status(late.port())?, "DOWN")?;
    switch.start_ovsdb()?;
    neutron.wait_for_status(late.port(), "ACTIVE")?;
    wait_for_entry(host, far.port())?;
    connected(&late, &pair.vlan.far)?;
    pair.connected()?;
    same("the tags", pair.tags()?, tags)?;

    // The userspace datapath stands still without its database, so a stream could not show that
    // the agent left the other ports alone.
    let changes = writes.flow_changes();
    let news = [
        format!("in_port={}", host.ofport(late.port())?),
        format!("reg5={:#x},", host.ofport(late.port())?),
        far.mac().to_string().to_lowercase(),
    ];
    let is_news = |change: &String| news.iter().any(|part| change.contains(part));
    ensure!(
        !changes.is_empty() && changes.iter().all(is_news),
        "the changes are {changes:#?}"
    );

    for link in pair.links() {
        same("the status", neutron.status(link.near.port())?, "ACTIVE")?;
    }
    same("the agent's process", host.agent_pid()?, pid)
}
