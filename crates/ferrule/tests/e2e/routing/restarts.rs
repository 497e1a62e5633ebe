//! Distributed routing while agents come and go.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Agent, Hypervisor, PATIENCE, Stream, json, wait_until, wait_until_within};

use super::paths::{self, HOST_MAC_PREFIX, Wires, source};
use super::scene::{FLAT, HYBRID, NATIVE, STOCK, Scene, VLAN, VXLAN, all, side_by_side};
use crate::support::{Log, Writes, all_flows, replace_agent, same, settle, wait_for_flows};

/// Shows that, while `action` runs, no routed datagram is lost or doubled, and that no frame leaves
/// a host with a distributed router's MAC.
fn undisturbed(scene: &Scene<'_>, action: impl FnOnce() -> Result<()>) -> Result<()> {
    let guests = &scene.guests;
    // Each kind of network ends at each of Ferrule's firewalls.
    let ways = [
        (&guests[STOCK][FLAT], &guests[NATIVE][VLAN]),
        (&guests[HYBRID][VLAN], &guests[NATIVE][VXLAN]),
        (&guests[HYBRID][VXLAN], &guests[NATIVE][FLAT]),
        (&guests[NATIVE][VXLAN], &guests[HYBRID][FLAT]),
        (&guests[STOCK][VLAN], &guests[HYBRID][VXLAN]),
        (&guests[NATIVE][FLAT], &guests[HYBRID][VLAN]),
        (&guests[NATIVE][VLAN], &scene.outsider),
    ];
    // At the usual rate, seven streams leave the agents none of an emulated processor.
    let streams = all(ways.map(|(from, to)| match lab::on_kernel_datapath() {
        true => Stream::start_every(Duration::from_millis(100), from, to),
        false => Stream::start(from, to),
    }))?;
    let mut wires = all(scene.ferrule_hosts().map(Wires::of))?;
    let (stop, stopped) = channel::<()>();
    thread::scope(|scope| {
        let wires = &mut wires;
        let draining = scope.spawn(move || {
            while stopped.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout)
            {
                wires.iter_mut().try_for_each(Wires::drain)?;
            }
            Ok(())
        });
        let outcome = action();
        drop(stop);
        outcome.and(draining.join().ok().context("the capture panicked")?)
    })?;

    let reports = all(streams.map(Stream::finish))?;
    let harm = reports.map(|report| {
        (
            report.lost.len(),
            report.lost.first().copied(),
            report.duplicates,
        )
    });
    same(
        "each stream's losses, first loss and duplicates",
        harm,
        [(0, None, 0); 7],
    )?;
    for wires in &mut wires {
        let frames = wires.frames()?;
        let disguised = frames
            .iter()
            .any(|frame| source(frame).starts_with(&HOST_MAC_PREFIX));
        ensure!(disguised, "no routed frame was seen on the wires");
        for gateway in scene.networks.iter().flat_map(|routed| &routed.gateways) {
            let leaked = frames
                .iter()
                .find(|frame| source(frame) == gateway.mac.as_bytes());
            same("a frame with a router's MAC on the wire", leaked, None)?;
        }
    }
    Ok(())
}

/// Starts the agent anew, and waits until its routers are up.
fn restart(scene: &Scene<'_>, host: &Hypervisor) -> Result<()> {
    let log = Log::from_now(host);
    host.kill_agent();
    host.start_agent()?;
    let mut gateways = scene.networks.iter().flat_map(|routed| &routed.gateways);
    gateways.try_for_each(|gateway| log.wait_for(&[&gateway.id, "is up"]))
}

pub fn a_restart_writes_nothing_and_never_lets_a_routers_mac_out(scene: &Scene<'_>) -> Result<()> {
    let writes = all(scene.ferrule_hosts().map(Writes::from_now))?;
    undisturbed(scene, || {
        side_by_side(scene.ferrule_hosts(), |host| restart(scene, host)).map(drop)
    })?;
    for (host, writes) in scene.ferrule_hosts().into_iter().zip(writes) {
        host.switch().appctl(&["vlog/set", "vconn:console:info"])?;
        same(
            "the flows that a restart wrote",
            writes.flow_changes(),
            [""; 0],
        )?;
    }
    Ok(())
}

fn hand_over(scene: &Scene<'_>, host: usize, to: Agent) -> Result<()> {
    let (port, host) = (scene.guests[host][VLAN].port(), &scene.hosts[host]);
    // The stock agent writes drops there that no frame reaches, and that neither agent sweeps.
    let unreached = ["-OOpenFlow13", "del-flows", "br-phys1", "table=22"];
    host.switch().ofctl(&unreached)?;
    let log = Log::from_now(host);
    // The stock agent sweeps old flows only at the first change after its first round.
    let prompt = || {
        let has_run = || Ok(!log.lines(&["iteration:0 - ports processed"]).is_empty());
        wait_until_within("the stock agent's first round", 2 * PATIENCE, has_run)?;
        let renamed = json!({"name": "handed over"});
        scene.cloud.neutron().update_port(port, renamed).map(drop)
    };
    let steps = side_by_side([true, false], |replaces| match (replaces, to) {
        (true, _) => replace_agent(host, to),
        (false, Agent::Stock) => prompt(),
        (false, Agent::Ferrule) => Ok(()),
    });
    steps.map(drop)
}

pub fn a_handover_to_the_stock_agent_and_back_loses_nothing(scene: &Scene<'_>) -> Result<()> {
    let hosts = scene.ferrule_hosts();
    let flows = all(hosts.map(all_flows))?;
    let [there, back] = [Agent::Stock, Agent::Ferrule].map(|agent| {
        let replace =
            || side_by_side([NATIVE, HYBRID], |host| hand_over(scene, host, agent)).map(drop);
        // The oldest agent lets routers' MACs out as it starts.
        if agent == Agent::Stock && crate::support::is_oldest_neutron() {
            return replace();
        }
        undisturbed(scene, replace).with_context(|| format!("changing to {agent:?}"))
    });
    there.and(back)?;
    let mut expected = hosts.into_iter().zip(flows);
    expected.try_for_each(|(host, flows)| wait_for_flows(host, &flows))
}

pub fn flows_deleted_by_hand_come_back(scene: &Scene<'_>) -> Result<()> {
    let host = &scene.hosts[HYBRID];
    let flows = all_flows(host)?;
    let tables: [(_, &[_]); 3] = [
        ("br-int", &[1, 2, 3, 4, 60]),
        ("br-tun", &[1, 9]),
        ("br-phys1", &[1, 2, 3]),
    ];
    for (bridge, tables) in tables {
        for table in tables {
            let table = format!("table={table}");
            ensure!(
                host.flows(bridge)?.contains(&format!("{table},")),
                "{bridge} has no {table}"
            );
            host.switch()
                .ofctl(&["-OOpenFlow13", "del-flows", bridge, &table])?;
        }
    }
    wait_for_flows(host, &flows)?;
    paths::guests_reach_each_other_in_both_families(scene)
}

pub fn routing_needs_no_firewall(scene: &Scene<'_>) -> Result<()> {
    let host = &scene.hosts[NATIVE];
    host.set("securitygroup", "firewall_driver", "noop")?;
    restart(scene, host)?;
    wait_until("the native firewall's flows to go", || {
        Ok(!host.flows("br-int")?.contains("table=81,"))
    })?;
    // Before 3.1.3, the userspace datapath can miss a change to one of two cached flows that overlap.
    settle(host)?;
    paths::frames_go_straight_under_the_hosts_mac_and_arrive_under_the_routers(scene)
}
