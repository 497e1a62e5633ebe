//! Faults that were found, each as the shortest story that shows it.

use std::time::Duration;

use agent::{Event, ServerEvent};
use model::{FdbEntries, FdbEntry, NetworkId, SegmentType, TunnelType};
use neutron::Notification;

use crate::models::cloud::{self, HERE, Host, Migration, Port};
use crate::probe::Prober;
use crate::watch::{self, Watch};
use crate::world::{Driver, Service, Setup, World};
use crate::{converged, faults};

const A_WHILE: Duration = Duration::from_secs(20);

#[test]
fn an_unfiltered_port_that_moved_while_no_agent_ran_does_not_pass_filters_by() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    let unfiltered = Port {
        port_security: false,
        ..Port::new(2, 0, [10, 0, 0, 3].into(), HERE)
    };
    world.server.create_port(unfiltered);
    world.plug(2, true);
    world.run(A_WHILE);

    let mut watch = Watch::default();
    watch.start_over(&mut world);
    world.kill_agent();
    world.set_device(2, true);
    world.outage(Service::Broker, A_WHILE);
    watch.run(&mut world, A_WHILE / 4);
    world.start_agent();
    watch.run(&mut world, 2 * A_WHILE);
    assert_eq!(converged::traffic(&world), Ok(()));
}

#[test]
fn saved_facts_stand_in_after_drop_flows_on_start() {
    let wiping = Setup::new(Driver::Native, true).with(|it| it.drop_flows_on_start = true);
    let mut world = World::with_one_guest(1, wiping);
    world.stop_agent();
    world.kill_agent();
    world.outage(Service::Broker, 10 * A_WHILE);
    world.start_agent();
    world.run(A_WHILE);
    assert_eq!(converged::traffic(&world), Ok(()));
}

#[test]
fn an_object_that_cannot_be_pulled_ages_only_its_own_ports_saved_facts() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    world.boot(2, 1);
    world.run(A_WHILE);
    world.defects.unpullable = Some(cloud::network_id(1));
    for _ in 0..4 {
        world.run(Duration::from_secs(30 * 60));
    }
    world.outage(Service::Broker, 10 * A_WHILE);
    faults::reboot_host(&mut world);
    world.run(2 * A_WHILE);
    let prober = Prober::new(&world, &world.switch);
    assert_eq!(
        [0, 2].map(|number| watch::forwards(&prober, number)),
        [true, false]
    );
}

/// As when `firewall_driver` is misspelled, or empty.
fn without_a_named_driver() -> Setup {
    Setup::new(Driver::Noop, true).with(|it| it.plan.firewall.noop_by_default = true)
}

/// Restarts the agent of a host that ran `driver`.
fn restarted_with(driver: Driver, setup: Setup) -> World {
    let mut world = World::with_one_guest(1, Setup::new(driver, true));
    world.kill_agent();
    world.setup.options = setup.options;
    world.start_agent();
    world.run(A_WHILE);
    world
}

#[test]
fn filters_are_dropped_only_if_the_configuration_says_so() {
    for driver in [Driver::Native, Driver::Hybrid] {
        let world = restarted_with(driver, without_a_named_driver());
        let refusal = world.record.refusal.clone().unwrap_or_default();
        assert!(refusal.contains("firewall_driver"), "{driver:?}");
        assert_eq!(converged::traffic(&world), Ok(()), "{driver:?}");

        let named = Setup::new(Driver::Noop, true);
        let switched_off = (named.clone()).with(|it| it.plan.firewall.security_groups = false);
        for setup in [named, switched_off] {
            assert_eq!(restarted_with(driver, setup).record.refusal, None);
        }
    }
    let unfiltered = restarted_with(Driver::Noop, without_a_named_driver());
    assert_eq!(unfiltered.record.refusal, None);
}

#[test]
fn the_refusal_names_the_hybrid_driver_though_no_port_has_a_linux_bridge() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Hybrid, true));
    world.boot(3, 0);
    world.unplug(0);
    world.run(A_WHILE);
    world.kill_agent();
    world.setup.options = without_a_named_driver().options;
    world.start_agent();
    world.run(A_WHILE);
    let refusal = world.record.refusal.unwrap_or_default();
    assert!(refusal.contains("iptables_hybrid"), "{refusal}");
}

#[test]
fn an_agent_that_refuses_to_drop_filters_has_wiped_no_bridge() {
    let wiping = without_a_named_driver().with(|it| it.drop_flows_on_start = true);
    let wired = World::with_one_guest(1, Setup::new(Driver::Native, true));
    // The bridges are read in a random order.
    for seed in 0..20 {
        let mut world = wired.without_agent();
        world.rng.seed(seed);
        world.setup.options = wiping.options.clone();
        world.start_agent();
        world.run(A_WHILE);
        assert!(world.record.refusal.is_some());
        assert_eq!(converged::traffic(&world), Ok(()), "seed {seed}");
    }
}

fn empty_table() -> FdbEntries {
    FdbEntries {
        network: NetworkId(cloud::network_id(0)),
        segment_type: SegmentType::Tunnel {
            kind: TunnelType::Vxlan,
            key: 1,
        },
        entries: Vec::new(),
    }
}

#[test]
fn an_older_table_that_overtakes_the_one_asked_for_loses_no_entry() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    let mut older = Some(empty_table());
    world.record.reported.clear();
    world.outage(Service::Broker, A_WHILE);
    world.run_watched(5 * A_WHILE, |world| {
        if let Some(table) = older.take_if(|_| !world.record.reported.is_empty()) {
            let tables = Notification::FdbTables(vec![table]);
            world.tell(Event::Server(ServerEvent::Notified(tables, None)));
        }
    });
    assert_eq!(older, None, "no table was asked for");
    assert_eq!(converged::tunnels(&world), Ok(()));
}

#[test]
fn tables_that_come_unasked_after_a_removal_do_not_bring_the_host_back_for_good() {
    // The server sends one for a host's first port on a network, and another for its second.
    for count in [1, 2] {
        let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
        let remote = world.server.cloud.ports[&1].clone();
        let entries = [
            FdbEntry::Flood,
            FdbEntry::Unicast(remote.mac(), remote.address.into()),
        ];
        let older = FdbEntries {
            entries: entries.map(|entry| (Host(2).address(), entry)).into(),
            ..empty_table()
        };
        world.server.create_port(Port {
            active: true,
            ..Port::new(2, 0, [10, 0, 0, 3].into(), Host(3))
        });
        world.server.edit_port(1, |port| port.deleted = true);
        world.run(A_WHILE);
        for _ in 0..count {
            let tables = Notification::FdbTables(vec![older.clone()]);
            world.tell(Event::Server(ServerEvent::Notified(tables, None)));
            world.run(Duration::from_micros(10));
        }
        world.run(3 * A_WHILE);
        assert_eq!(converged::tunnels(&world), Ok(()), "{count}");
    }
}

#[test]
fn a_port_that_flows_filter_on_a_hybrid_host_gets_a_zone_without_anothers_connections() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Hybrid, true));
    let mut watch = Watch::default();
    world.kill_agent();
    // As an earlier agent's networks left them.
    world.switch.zones.extend((2..20).map(|zone| (zone, 2)));
    world.start_agent();
    watch.start_over(&mut world);
    world.boot(3, 1);
    watch.run(&mut world, A_WHILE);
    assert!(Prober::new(&world, &world.switch).has_flow_filter(3));
    assert_eq!(converged::traffic(&world), Ok(()));
}

#[test]
fn a_zone_that_was_given_out_before_the_first_dump_after_a_boot_is_flushed_before_its_next_use() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    for (number, network) in [(2, 2), (3, 1)] {
        world.boot(number, network);
        world.run(A_WHILE);
    }
    world.lose_power();
    world.outage(Service::OpenFlow, A_WHILE);
    for number in [0, 2, 3] {
        world.set_device(number, true);
    }
    world.start_switch();
    world.start_agent();
    world.run(2 * A_WHILE);
    world.switch.zones.extend([(2, 2), (3, 1)]);
    world.unplug(2);
    world.unplug(3);
    world.run(A_WHILE);

    let mut watch = Watch::default();
    watch.start_over(&mut world);
    world.boot(4, 2);
    watch.run(&mut world, A_WHILE);
    assert_eq!(converged::traffic(&world), Ok(()));
}

#[test]
fn a_late_push_does_not_revive_a_port_that_was_deleted_before_it_was_plugged() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    (world.server).create_port(Port::new(2, 0, [10, 0, 0, 3].into(), HERE));
    let late = world.server.outbox.clone();
    world.server.edit_port(2, |port| port.deleted = true);
    world.run(A_WHILE);
    world.plug(2, true);
    world.run(A_WHILE);
    world.server.outbox.extend(late);
    world.run(A_WHILE);
    assert_eq!(converged::traffic(&world), Ok(()));
}

#[test]
fn a_guest_that_is_active_while_it_migrates_away_is_not_taken_for_another_hosts() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    world.boot(2, 0);
    world.run(A_WHILE);
    (world.server).edit_port(0, |port| port.migration = Some(Migration::To(Host(3))));
    world.server.edit_port(0, |port| port.active = true);
    world.outage(Service::Broker, A_WHILE);
    world.server.edit_port(1, |port| port.deleted = true);
    world.run(10 * A_WHILE);
    assert_eq!(converged::tunnels(&world), Ok(()));
}
