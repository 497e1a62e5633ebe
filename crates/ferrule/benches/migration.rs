//! The packets that a live migration loses, under Ferrule and under the stock agent.
//! docs/performance.md has the method.

use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use lab::{
    Agent, Cloud, Guest, Hypervisor, MovableGuest, NetworkType, Port, Stream, Test, json,
    resolve_underlay, start_all, wait_until,
};

/// Half of them in each direction.
const MIGRATIONS: usize = 4;
const INTERVAL: Duration = Duration::from_millis(2);
const COPY: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(150);
/// What is under way at the pause belongs to the pause.
const IN_FLIGHT: Duration = Duration::from_millis(30);
/// Between QEMU's five announcements.
const RARP_GAPS_MS: [u64; 4] = [50, 150, 250, 350];
/// Longer than a target sends by its source.
const AFTERWARDS: Duration = Duration::from_secs(4);

fn main() -> ExitCode {
    let tests = vec![
        Test::exclusive(ferrule),
        Test::exclusive(stock),
        Test::exclusive(mixed),
    ];
    lab::run_tests(env!("CARGO_BIN_EXE_ferrule"), tests)
}

fn ferrule(cloud: &Cloud) -> Result<()> {
    measure(cloud, [Agent::Ferrule; 2], "openvswitch")?;
    measure(cloud, [Agent::Ferrule; 2], "iptables_hybrid")
}

fn stock(cloud: &Cloud) -> Result<()> {
    measure(cloud, [Agent::Stock; 2], "openvswitch")?;
    measure(cloud, [Agent::Stock; 2], "iptables_hybrid")
}

fn mixed(cloud: &Cloud) -> Result<()> {
    measure(cloud, [Agent::Ferrule, Agent::Stock], "openvswitch")
}

/// Of one stream, in datagrams.
#[derive(Clone, Copy)]
struct Loss {
    before_pause: usize,
    after_resume: usize,
    duplicates: usize,
}

fn measure(cloud: &Cloud, agents: [Agent; 2], firewall: &str) -> Result<()> {
    let neutron = cloud.neutron();
    let host = |agent| (cloud.host(agent)).set("securitygroup", "firewall_driver", firewall);
    let hosts = start_all([host(agents[0]), host(agents[1]), host(Agent::Stock)])?;
    resolve_underlay(&hosts.each_ref())?;
    let fields =
        json!({"security_groups": [neutron.security_group(&[json!({"protocol": "udp"})])?]});
    for kind in [NetworkType::Vxlan, NetworkType::Vlan] {
        let network = neutron.network(kind)?;
        let peers = hosts
            .iter()
            .map(|it| it.boot_with(&network, fields.clone()));
        let peers = peers.collect::<Result<Vec<_>>>()?;
        let mut port = hosts[0].create_port_with(&network, fields.clone())?;
        let guest = MovableGuest::new(neutron, &port)?;
        guest.boot(neutron, &hosts[0])?;
        let mut rounds = Vec::new();
        for round in 0..MIGRATIONS {
            let [from, to] = [round % 2, 1 - round % 2];
            let ends = [&hosts[from], &hosts[to]];
            let peers = [&peers[from], &peers[to], &peers[2]];
            let losses = migrate(cloud, &guest, &mut port, ends, peers)?;
            rounds.push(([agents[from], agents[to]], losses));
        }
        let mut directions = vec![agents, [agents[1], agents[0]]];
        directions.dedup();
        for [from, to] in directions {
            let own = rounds.iter().filter(|it| it.0 == [from, to]);
            let own = Vec::from_iter(own.map(|it| &it.1[..]));
            println!(
                "| {from:?} to {to:?} | {firewall} | {kind:?} | {} |",
                row(&own)
            );
        }
    }
    Ok(())
}

/// The datagrams lost in a mean migration, and the most that any one stream lost after a resume.
fn row(migrations: &[&[Loss]]) -> String {
    let streams = || migrations.iter().copied().flatten();
    let mean =
        |of: fn(&Loss) -> usize| streams().map(of).sum::<usize>() as f64 / migrations.len() as f64;
    let worst = Vec::from_iter((0..migrations[0].len()).map(|stream| {
        let lost = migrations.iter().map(|it| it[stream].after_resume).max();
        (INTERVAL * lost.unwrap_or(0) as u32).as_millis()
    }));
    format!(
        "{:.1} before the pause | {:.1} after the resume | {:.1} duplicates | \
         worst ms, from and to the peers on the source, the target and a third host: {worst:?}",
        mean(|it| it.before_pause),
        mean(|it| it.after_resume),
        mean(|it| it.duplicates),
    )
}

fn migrate(
    cloud: &Cloud,
    guest: &MovableGuest,
    port: &mut Port,
    [source, target]: [&Hypervisor; 2],
    peers: [&Guest; 3],
) -> Result<Vec<Loss>> {
    let neutron = cloud.neutron();
    let pairs = peers.map(|peer| [(peer, &**guest), (&**guest, peer)]);
    let start = |(from, to)| Stream::start_every(INTERVAL, from, to);
    let streams = pairs.into_iter().flatten().map(start);
    let streams = streams.collect::<Result<Vec<_>>>()?;
    let positions = || Vec::from_iter(streams.iter().map(Stream::position));

    // The userspace datapath drops tunnelled packets as a device comes, under any agent.
    let coming = neutron.add_binding(port, target.name())?;
    guest.add_tap(target, &coming)?;
    target.add_ovs_port(&coming)?;
    neutron.announce_migration(port, target.name())?;
    wait_until("the target to be wired", || {
        Ok(target.tag(&coming)?.is_some_and(|tag| tag < 4095))
    })?;
    let begun = positions();
    sleep(COPY);
    let paused = positions();
    sleep(IN_FLIGHT);
    guest.pause_on(source)?;
    sleep(PAUSE);

    let (wire, rarp) = (guest.nic().capture()?, guest.rarp());
    guest.resume_on(target)?;
    wire.send(&rarp)?;
    let resumed = positions();
    for gap in RARP_GAPS_MS {
        sleep(Duration::from_millis(gap));
        wire.send(&rarp)?;
    }
    neutron.activate_binding(port, target.name())?;
    neutron.delete_binding(port, source.name())?;
    // The stock agent takes the old binding for another migration, until the port next changes.
    neutron.update_port(port, json!({"name": source.name()}))?;
    neutron.wait_for_status(port, "ACTIVE")?;
    sleep(AFTERWARDS);

    let mut losses = Vec::new();
    for (index, stream) in streams.into_iter().enumerate() {
        let report = stream.finish()?;
        let lost = |range: std::ops::Range<u32>| {
            report.lost.iter().filter(|it| range.contains(it)).count()
        };
        losses.push(Loss {
            before_pause: lost(begun[index]..paused[index]),
            after_resume: lost(resumed[index]..report.sent),
            duplicates: report.duplicates,
        });
    }
    source.del_ovs_port(port)?;
    guest.remove_tap(source, port)?;
    guest.remove_bridge(source, port)?;
    *port = coming;
    Ok(losses)
}
