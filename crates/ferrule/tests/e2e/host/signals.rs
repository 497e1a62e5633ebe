//! SIGTERM and SIGHUP.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, Signal, Test};

use crate::support::phrases::LOST_OVSDB;
use crate::support::{Log, bare, same};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(sigterm_exits_cleanly_while_the_broker_or_ovsdb_is_unreachable),
        Test::shared(sighup_changes_the_log_level),
    ]
}

/// Shorter than any timeout that the agent could be sitting out.
const HANG: Duration = Duration::from_secs(5);

pub fn terminate(host: &Hypervisor) -> Result<()> {
    let exit = host.terminate_agent()?;
    ensure!(exit.took < HANG, "the agent hung for {:?}", exit.took);
    same("the exit code", exit.status.code(), Some(0))
}

fn sigterm_exits_cleanly_while_the_broker_or_ovsdb_is_unreachable(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).start()?;
    let start_until = |line| {
        let log = Log::from_now(&host);
        host.spawn_agent()?;
        log.wait_for(&[line])
    };
    host.set_management_link(false)?;
    terminate(&host)?;
    start_until("Bridge br-int connected")?;
    terminate(&host)?;

    host.set_management_link(true)?;
    start_until("Registered")?;
    host.switch().stop_ovsdb()?;
    host.wait_for_log(LOST_OVSDB)?;
    terminate(&host)?;
    start_until("ovsdb_connection")?;
    terminate(&host)?;

    // An agent that starts before the database waits for it.
    start_until("ovsdb_connection")?;
    host.switch().start_ovsdb()?;
    host.wait_for_agent()
}

fn sighup_changes_the_log_level(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).start()?;
    let port = host.create_port(&bare(cloud, NetworkType::Local)?)?;
    for (value, outcome, debugs) in [
        ("true", "Reloaded", true),
        ("perhaps", "Keeping the configuration", true),
        ("false", "Reloaded", false),
    ] {
        let log = Log::from_now(&host);
        host.set("DEFAULT", "debug", value)?;
        host.signal_agent(Signal::SIGHUP)?;
        log.wait_for(&[outcome])?;

        let log = Log::from_now(&host);
        host.plug_dummy(&port)?;
        log.wait_for(&[" INFO ", &port.id, "is up"])?;
        same("DEBUG lines", !log.lines(&[" DEBUG "]).is_empty(), debugs)?;
    }
    Ok(())
}
