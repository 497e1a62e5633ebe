//! One seed's run: spells of use and faults, each followed by calm.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::models::cloud::{HERE, SegmentType};
use crate::models::server::Server;
use crate::policy::Policy;
use crate::probe::{Exit, Origin, Probe, Prober};
use crate::users::{self, Deed};
use crate::watch::{self, Watch, fail};
use crate::world::{Driver, Features, Service, Setup, TUNNELS, Weather, World};
use crate::{converged, faults, qos, reloads, routing, trunks};

const SPELLS: usize = 4;
/// Outages end, a lost call times out and is made again, and a resync follows.
const CALM: Duration = Duration::from_secs(200);
/// Meters are read every 15 to 25 s.
const REPAIR: Duration = Duration::from_secs(30);
/// What was lost without a sign waits for an audit.
const AUDIT: Duration = Duration::from_secs(25 * 60);

pub struct Outcome {
    /// How many probes passed, and how many were stopped.
    pub passed: u64,
    pub stopped: u64,
    pub exercised: BTreeSet<&'static str>,
}

pub fn run(seed: u64) -> Outcome {
    let mut world = world(seed);
    let mut watch = Watch::default();
    watch.start_over(&mut world);
    world.start_agent();
    watch.run(&mut world, Duration::from_secs(3));
    if world.setup.features.trunks {
        trunks::begin(&mut world);
    }
    if world.setup.features.distributed_routing {
        routing::begin(&mut world);
    }
    // Half of the rules are then IPv6's.
    if world.setup.features.ipv6 {
        for _ in 0..6 {
            users::add_rule(&mut world);
        }
    }
    for _ in 0..8 {
        users::add_rule(&mut world);
        users::boot(&mut world);
    }
    if world.setup.features.qos {
        qos::begin(&mut world);
    }
    settle(&mut world, &mut watch);
    disturb_a_quiet_host(&mut world, &mut watch);
    for _ in 0..SPELLS {
        if world.chance(0.5) {
            reload_at_random_moments(&mut world);
        }
        if world.chance(0.2) {
            reboot_without_broker(&mut world, &mut watch);
        } else {
            storm(&mut world, &mut watch);
        }
        settle(&mut world, &mut watch);
    }
    Outcome {
        passed: watch.passed,
        stopped: watch.stopped,
        exercised: world.exercised.take(),
    }
}

fn world(seed: u64) -> World {
    let mut rng = fastrand::Rng::with_seed(seed);
    let driver = [
        Driver::Native,
        Driver::Native,
        Driver::Native,
        Driver::Hybrid,
        Driver::Hybrid,
        Driver::Noop,
    ][rng.usize(..6)];
    let ipset = rng.bool();
    let l2_population = rng.u8(..3) > 0;
    let qos = rng.bool();
    let features = Features {
        qos,
        meter_bandwidth: qos && rng.bool(),
        trunks: rng.u8(..5) < 2,
        distributed_routing: l2_population && rng.bool(),
        ipv6: rng.u8(..5) < 2,
    };
    let setup = Setup::with_features(driver, l2_population, features)
        .with(|options| options.plan.firewall.ipset = ipset);
    let third = if rng.bool() {
        SegmentType::Flat
    } else {
        SegmentType::Vxlan(2)
    };
    // Segmentation ids are low, so that one mistaken for a local VLAN leads somewhere.
    let mut server = Server::new(&[SegmentType::Vlan(2), SegmentType::Vxlan(1), third]);
    server.cloud.endpoints.extend(users::OTHER_HOSTS);
    let mut world = World::new(rng.u64(..), setup, server);
    world.database.add_bridge(reloads::SPARE_BRIDGE);
    world.reconfigure();
    world
}

fn reload_at_random_moments(world: &mut World) {
    for _ in 0..4 {
        let delay = world.up_to(60_000);
        world.after(delay, reloads::unchanged);
    }
}

/// In a storm, the next event often puts right what the agent has missed. Here none follows.
fn disturb_a_quiet_host(world: &mut World, watch: &mut Watch) {
    let features = world.setup.features;
    let (mut by_hand, mut unheard) = (Vec::<Deed>::new(), Vec::<Deed>::new());
    if features.qos {
        by_hand.extend(qos::MEDDLING);
        unheard.push(qos::edit_policy);
    }
    if features.trunks {
        by_hand.extend(trunks::MEDDLING);
        unheard.push(trunks::remove_subport);
    }
    if features.distributed_routing {
        unheard.push(routing::toggle_host_mac);
    }
    for deed in by_hand {
        tracing::info!("=== one change by hand");
        deed(world);
        watch.run(world, REPAIR);
        for check in [qos::check, trunks::check] {
            check(world).unwrap_or_else(|complaint| fail(world, complaint));
        }
    }
    if unheard.is_empty() {
        return;
    }
    tracing::info!("=== changes whose messages are lost");
    world.weather.lost = 1.0;
    for deed in unheard {
        deed(world);
    }
    watch.run(world, Duration::ZERO);
    settle(world, watch);
}

fn storm(world: &mut World, watch: &mut Watch) {
    world.weather = faults::weather(&mut world.rng);
    tracing::info!("=== a storm, with {:?}", world.weather);
    let meddling = if world.chance(0.3) { 0.5 } else { 0.0 };
    let mut deeds = vec![users::boot as Deed];
    let mut kinds = vec![
        (users::REVOCATIONS, 0.4),
        (users::OTHER_DEEDS, 0.5),
        (faults::FAULTS, 0.3),
        (faults::MEDDLING, meddling),
        (reloads::DEEDS, 0.25),
    ];
    let features = world.setup.features;
    if features.qos {
        kinds.extend([(qos::DEEDS, 0.7), (qos::MEDDLING, 0.15)]);
    }
    if features.trunks {
        kinds.extend([(trunks::DEEDS, 0.6), (trunks::MEDDLING, meddling)]);
    }
    if features.distributed_routing {
        kinds.push((routing::DEEDS, 0.7));
    }
    for (kind, chance) in kinds {
        deeds.extend(kind.iter().filter(|_| world.chance(chance)));
    }
    let count = world.rng.usize(3..25);
    perform(world, watch, &deeds, count);
}

fn perform(world: &mut World, watch: &mut Watch, deeds: &[Deed], count: usize) {
    let longest_pause = [30, 300, 5000][world.rng.usize(..3)];
    for _ in 0..count {
        deeds[world.rng.usize(..deeds.len())](world);
        let pause = world.up_to(longest_pause);
        watch.run(world, pause);
    }
}

/// The power fails among revocations, and the host comes back with only its saved facts.
fn reboot_without_broker(world: &mut World, watch: &mut Watch) {
    tracing::info!("=== revocations, and a reboot without the broker");
    let before = watch::passing(world);
    let entrances = |world: &World| {
        let flows = world.switch.bridges[TUNNELS].flows.iter();
        flows.filter(|found| found.flow.key.table == 0).count()
    };
    let entrances_before = entrances(world);
    let count = world.rng.usize(..6);
    perform(world, watch, users::REVOCATIONS, count);

    let (policy, prober) = (
        Policy::of(&world.server.cloud),
        Prober::new(world, &world.switch),
    );
    let after = watch::passing(world);
    let stopped = before.difference(&after).copied();
    // A tunnel goes with its host's last port, which revokes nothing.
    let has_lost_a_tunnel = entrances(world) != entrances_before;
    let may_need_it = |probe: Probe, exit| {
        !matches!(probe.origin, Origin::Guest(_)) || matches!(exit, Exit::Tunnel(..))
    };
    watch.revoked = stopped
        .filter(|&(probe, exit)| !(has_lost_a_tunnel && may_need_it(probe, exit)))
        .filter(|&(probe, exit)| prober.objection(&policy, probe, exit).is_some())
        .collect();

    world.outage(Service::Broker, Duration::from_secs(60));
    faults::reboot_host(world);
    watch.run(world, Duration::from_secs(50));
    if count == 0 {
        // A router waits for the host MACs, which are not saved.
        let mut outcome = converged::traffic_except(world, |port| port.is_router);
        if !world.setup.features.distributed_routing {
            outcome = outcome.and_then(|()| qos::check(world));
        }
        outcome.unwrap_or_else(|complaint| fail(world, format!("on saved facts, {complaint}")));
    }
}

fn settle(world: &mut World, watch: &mut Watch) {
    tracing::info!("=== calm");
    world.weather = Weather::default();
    // A port that migrates is down, so only its data can tell l2population where it runs.
    let ports = world.server.cloud.ports.values();
    let unreadable = ports.filter(|port| port.garbled && port.is_leaving());
    for number in Vec::from_iter(unreadable.map(|port| port.number)) {
        world.server.edit_port(number, |port| port.garbled = false);
        world.record.needs_audit = true;
    }
    watch.run(world, CALM);
    if world.record.needs_audit {
        watch.run(world, AUDIT);
    }
    for check in [trunks::check, converged::statuses] {
        check(world).unwrap_or_else(|complaint| fail(world, complaint));
    }
    // No agent can tell the status of a port that cannot be read.
    let ports = world.server.cloud.ports.values();
    let unreadable = ports.filter(|port| port.garbled && port.host == Some(HERE));
    for number in Vec::from_iter(unreadable.map(|port| port.number)) {
        world.server.edit_port(number, |port| port.active = false);
        watch.run(world, Duration::from_secs(10));
    }
    // Ports that have moved speak, and are learned anew.
    world.record.changed = true;
    watch.run(world, Duration::ZERO);
    for check in [
        converged::traffic,
        converged::tunnels,
        qos::check,
        routing::check,
        converged::fresh_agent_writes_nothing,
    ] {
        check(world).unwrap_or_else(|complaint| fail(world, complaint));
    }
    watch.start_over(world);
}
