//! Reloads of the configuration, with the same options and with others.

use std::collections::BTreeSet;
use std::time::Duration;

use model::TunnelType;
use plan::Config;

use crate::users::Deed;
use crate::watch::Watch;
use crate::world::{Driver, Features, INTEGRATION, Setup, World, qos_extension};
use crate::{converged, qos, routing, trunks};

pub const EXERCISES: &[&str] = &[
    "a reload that turns QoS on or off",
    "a reload that changes how bandwidth is limited",
    "a reload that turns the ARP responder on or off",
    "a reload that turns distributed routing on or off",
    "a reload that changes the ethertypes",
    "a reload that changes the bridge mappings",
    "a reload that changes the tunnel types",
];

pub const DEEDS: &[Deed] = &[
    unchanged,
    toggle_qos,
    toggle_meter_bandwidth,
    toggle_arp_responder,
    toggle_routing,
    toggle_ethertype,
    toggle_mapping,
    toggle_tunnel_type,
];

/// No network is behind it.
pub const SPARE_BRIDGE: &str = "br-spare";

pub fn unchanged(world: &mut World) {
    world.reload(world.setup.clone());
}

fn change(world: &mut World, what: &'static str, edit: impl FnOnce(&mut Config)) {
    tracing::info!("{what}");
    if world.reload(world.setup.clone().with(|it| edit(&mut it.plan))) {
        world.exercise(what);
    }
}

fn toggle<T: Ord>(set: &mut BTreeSet<T>, item: T) {
    if !set.remove(&item) {
        set.insert(item);
    }
}

fn toggle_qos(world: &mut World) {
    if world.setup.features.qos {
        change(world, "a reload that turns QoS on or off", |config| {
            toggle(&mut config.extensions, qos_extension())
        });
    }
}

fn toggle_meter_bandwidth(world: &mut World) {
    let what = "a reload that changes how bandwidth is limited";
    change(world, what, |config| config.qos_meter_bandwidth ^= true);
}

fn toggle_arp_responder(world: &mut World) {
    if world.setup.l2_population && !world.setup.options.plan.distributed_routing {
        let what = "a reload that turns the ARP responder on or off";
        change(world, what, |config| {
            config.tunnels.as_mut().unwrap().arp_responder ^= true
        });
    }
}

/// Only in a cloud without routers, where it changes the tables that every frame takes.
fn toggle_routing(world: &mut World) {
    if world.setup.answers_arp() && !world.setup.features.distributed_routing {
        let what = "a reload that turns distributed routing on or off";
        change(world, what, |config| config.distributed_routing ^= true);
    }
}

fn toggle_ethertype(world: &mut World) {
    change(world, "a reload that changes the ethertypes", |config| {
        toggle(&mut config.firewall.permitted_ethertypes, 0x4008)
    });
}

/// The name sorts first, so the bridge that is in use gets another id.
fn toggle_mapping(world: &mut World) {
    let what = "a reload that changes the bridge mappings";
    change(world, what, |config| {
        if config.bridge_mappings.remove("physnet0").is_none() {
            (config.bridge_mappings).insert("physnet0".into(), SPARE_BRIDGE.into());
        }
    });
}

fn toggle_tunnel_type(world: &mut World) {
    change(world, "a reload that changes the tunnel types", |config| {
        let types = &mut config.tunnels.as_mut().unwrap().types;
        toggle(types, TunnelType::Geneve)
    });
}

const A_WHILE: Duration = Duration::from_secs(20);

/// Every feature is in use, and the spare conntrack zones have been flushed.
fn quiet_host(seed: u64, driver: Driver, l2_population: bool) -> (World, Watch) {
    let features = Features {
        qos: true,
        meter_bandwidth: seed.is_multiple_of(2),
        trunks: true,
        distributed_routing: l2_population,
        ipv6: false,
    };
    let setup = Setup::with_features(driver, l2_population, features);
    let (mut world, mut watch) = (World::with_one_guest(seed, setup), Watch::default());
    world.boot(2, 2);
    trunks::begin(&mut world);
    if l2_population {
        routing::begin(&mut world);
    }
    qos::begin(&mut world);
    world.run(10 * A_WHILE);
    watch.start_over(&mut world);
    (world, watch)
}

#[test]
fn a_reload_of_a_quiet_host_with_the_same_options_writes_and_pulls_nothing() {
    for driver in [Driver::Native, Driver::Hybrid, Driver::Noop] {
        for seed in 0..4 {
            let (mut world, mut watch) = quiet_host(seed, driver, seed < 2);
            world.record.writes = Some(Vec::new());
            assert!(world.reload(world.setup.clone()));
            watch.run(&mut world, 5 * A_WHILE);
            let record = &mut world.record;
            record.calls.retain(|&(_, method)| method != "report_state");
            assert_eq!(record.writes, Some(Vec::new()), "{driver:?}, seed {seed}");
            assert_eq!(record.calls, [], "{driver:?}, seed {seed}");
            assert_eq!(record.flushed_zones, [0; 0], "{driver:?}, seed {seed}");
        }
    }
}

#[test]
fn a_reload_without_qos_removes_its_meters_and_queues() {
    for seed in 0..4 {
        let (mut world, mut watch) = quiet_host(seed, Driver::Native, true);
        let leftovers = |world: &World| {
            let bridges = world.switch.bridges.values();
            let meters: usize = bridges.map(|bridge| bridge.meters.len()).sum();
            meters + world.database.rows_of("QoS").len() + world.database.rows_of("Queue").len()
        };
        assert_ne!(leftovers(&world), 0, "seed {seed}");
        toggle_qos(&mut world);
        watch.run(&mut world, A_WHILE);
        assert_eq!(leftovers(&world), 0, "seed {seed}");

        toggle_qos(&mut world);
        watch.run(&mut world, A_WHILE);
        assert_eq!(qos::check(&world), Ok(()), "seed {seed}");
        assert_eq!(converged::fresh_agent_writes_nothing(&world), Ok(()));
    }
}

#[test]
fn a_reload_that_turns_qos_on_takes_over_an_earlier_agents_meters() {
    let (mut world, mut watch) = quiet_host(0, Driver::Native, true);
    world.kill_agent();
    world.setup = (world.setup.clone()).with(|it| it.plan.extensions.clear());
    // Its meters are no longer wanted.
    for number in Vec::from_iter(world.guests.values().copied()) {
        world.unplug(number);
    }
    world.start_agent();
    watch.run(&mut world, A_WHILE);
    assert!(!world.switch.bridges[INTEGRATION].meters.is_empty());
    toggle_qos(&mut world);
    watch.run(&mut world, A_WHILE);
    assert_eq!(qos::check(&world), Ok(()));
}

#[test]
fn a_reload_of_the_tunnels_options_asks_for_no_table_and_reports_no_port() {
    let (mut world, mut watch) = quiet_host(0, Driver::Native, true);
    world.record.calls.clear();
    change(
        &mut world,
        "a reload that changes the checksums",
        |config| config.tunnels.as_mut().unwrap().checksum ^= true,
    );
    watch.run(&mut world, A_WHILE);
    toggle_tunnel_type(&mut world);
    watch.run(&mut world, A_WHILE);
    let methods = BTreeSet::from_iter(world.record.calls.iter().map(|&(_, method)| method));
    assert_eq!(methods, ["report_state", "tunnel_sync"].into());
}
