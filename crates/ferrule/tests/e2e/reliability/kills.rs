//! The agent is killed: as it starts, as it makes a change, and at rest.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Hypervisor, PATIENCE, Test, wait_until};

use super::scene::{Grant, Scene};
use super::support::{filter_rules, with_debug_log};
use crate::support::phrases::CHANGING_NETFILTER;
use crate::support::{Log, Writes, all_flows, same, wait_for_flows};

/// What the agent logs at each stage of its start.
const STAGES: [&str; 5] = [
    "is starting",
    "Connected to OVSDB",
    "Bridge br-int connected",
    "Calling Pull",
    "is up on",
];

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        a_killed_agent_loses_nothing_and_writes_only_what_changed,
    )]
}

fn a_killed_agent_loses_nothing_and_writes_only_what_changed(cloud: &Cloud) -> Result<()> {
    let scene = Scene::start_with(cloud, Agent::Ferrule, with_debug_log)?;
    let (flows, rules) = (scene.on_both(all_flows)?, filter_rules(&scene.hybrid)?);

    scene.without_loss("killing agents as they start", || {
        scene.on_both(|host| kill_at_each_stage(&scene, host))
    })?;

    let (mut passes, mut delay) = (false, Duration::ZERO);
    for _ in 0..2 {
        for grant in [Grant::Rule, Grant::Member] {
            let what = format!("killing agents {delay:?} into a change of the {grant:?}");
            scene.without_loss(&what, || kill_during_change(&scene, grant, passes, delay))?;
            delay = delay * 3 + Duration::from_millis(1);
        }
        passes = true;
    }
    ensure_as_before(&scene, &flows, &rules)?;
    let switch = scene.native.switch();
    scene.with_interruption("restarting the switch", || switch.restart_vswitchd())?;
    ensure_as_before(&scene, &flows, &rules)?;

    scene.without_loss("revoking behind dead agents", || {
        scene.hosts().iter().for_each(|host| host.kill_agent());
        scene.revoke(Grant::Rule)?;
        scene.revoke(Grant::Member)?;
        scene.on_both(Hypervisor::spawn_agent)?;
        scene.wait_until_enforced()
    })
}

fn kill_at_each_stage(scene: &Scene, host: &Hypervisor) -> Result<()> {
    let (writes, whole_log) = (Writes::from_now(host)?, Log::from_now(host));
    for stage in STAGES {
        host.kill_agent();
        let log = Log::from_now(host);
        host.spawn_agent()?;
        watch(|| log.text().contains(stage)).with_context(|| format!("no {stage:?}"))?;
    }
    host.kill_agent();
    let log = Log::from_now(host);
    host.set_management_link(false)?;
    host.spawn_agent()?;
    log.wait_for(&["Bridge br-int connected"])?;
    host.set_management_link(true)?;
    for guest in scene.guests(host) {
        log.wait_for(&[&guest.port().id, "is up"])?;
    }
    log.wait_for(&["refresh_tunnels: true"])?;
    host.wait_for_agent()?;

    same("the flows written", writes.flow_changes(), [""; 0])?;
    let edits = whole_log.lines(&[CHANGING_NETFILTER]);
    same("the edits of iptables", edits, [""; 0])?;
    writes.ensure_database_untouched()
}

/// Kills each agent `delay` after it has begun to write the change, and starts it again.
fn kill_during_change(scene: &Scene, grant: Grant, passes: bool, delay: Duration) -> Result<()> {
    let (native, hybrid) = (
        Writes::from_now(&scene.native)?,
        Log::from_now(&scene.hybrid),
    );
    let kill_once = |host: &Hypervisor, has_begun: &dyn Fn() -> bool| {
        watch(has_begun).context("the change was not written")?;
        thread::sleep(delay);
        host.kill_agent();
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let killers = scope.spawn(|| {
            scene.on_both(|host| match host.name() == scene.native.name() {
                true => kill_once(host, &|| !native.flow_changes().is_empty()),
                false => kill_once(host, &|| hybrid.text().contains(CHANGING_NETFILTER)),
            })
        });
        match passes {
            true => scene.restore(grant)?,
            false => scene.revoke(grant)?,
        }
        killers.join().ok().context("a thread panicked")?
    })?;
    scene.on_both(|host| {
        let log = Log::from_now(host);
        host.spawn_agent()?;
        (scene.guests(host).iter()).try_for_each(|guest| log.wait_for(&[&guest.port().id, "is up"]))
    })?;
    scene.wait_until_enforced()
}

fn ensure_as_before(scene: &Scene, flows: &[Vec<String>; 2], rules: &[String]) -> Result<()> {
    for (host, flows) in scene.hosts().into_iter().zip(flows) {
        wait_for_flows(host, flows)?;
    }
    wait_until("the iptables rules and sets to be as before", || {
        same("the rules", filter_rules(&scene.hybrid)?, rules).map(|()| true)
    })
}

/// Polls closely enough to catch the agent in the act, which `wait_until` does not.
fn watch(done: impl Fn() -> bool) -> Result<()> {
    let start = Instant::now();
    while !done() {
        ensure!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain");
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
