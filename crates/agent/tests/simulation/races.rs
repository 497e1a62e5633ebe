//! Faults that only some orders of events show. Each story is told under many seeds, with slow links.

use std::time::Duration;

use agent::Options;
use openflow::Field;

use crate::models::cloud::{HERE, Host, Port, SegmentType};
use crate::probe::{Exit, Origin, Probe};
use crate::watch::{Watch, passing};
use crate::world::{BridgeDefect, Driver, Features, PHYSICAL, Service, Setup, TUNNELS, World};
use crate::{converged, faults, routing};

pub const A_WHILE: Duration = Duration::from_secs(30);
pub const PROVIDER: usize = 2;
const ROUTER: u64 = 4;

/// `story` starts on a copy of `host` with an agent of its own, and must end converged.
pub fn in_many_orders(host: &World, story: impl Fn(&mut World, &mut Watch)) {
    for seed in 0..40 {
        println!("seed {seed}");
        let (mut world, mut watch) = (host.without_agent(), Watch::default());
        world.rng.seed(seed);
        world.start_agent();
        world.run(A_WHILE);
        world.answered_for.clone_from(&host.answered_for);
        watch.start_over(&mut world);
        world.weather.slow = 0.5;
        story(&mut world, &mut watch);
        watch.run(&mut world, A_WHILE);
        world.weather.slow = 0.0;
        watch.run(&mut world, 2 * A_WHILE);
        assert_eq!(converged::traffic(&world), Ok(()));
    }
}

fn run_until(world: &mut World, watch: &mut Watch, is_reached: impl Fn(&World) -> bool) {
    for _ in 0..10_000 {
        if is_reached(world) {
            return;
        }
        watch.run(world, Duration::from_millis(10));
    }
    panic!("the story never got there");
}

#[test]
fn a_removed_subport_keeps_its_filters_until_it_is_off_its_vlan() {
    let mut host = World::with_one_guest(1, Setup::new(Driver::Native, true));
    (host.server).create_port(Port::new(2, 0, [10, 0, 0, 3].into(), HERE));
    host.server.create_port(Port {
        is_subport: true,
        host: None,
        ..Port::new(3, 0, [10, 0, 0, 4].into(), HERE)
    });
    host.server.create_trunk(2);
    host.server.add_subport(2, 3, 100);
    host.plug(2, true);
    host.run(A_WHILE);
    assert!(host.server.cloud.ports[&3].active);
    in_many_orders(&host, |world, _| {
        world.server.remove_subport(2, 3);
        world.record.replugged.insert(3);
    });
}

#[test]
fn a_hybrid_port_that_returns_while_its_rules_are_removed_waits_for_new_ones() {
    let mut host = World::with_one_guest(1, Setup::new(Driver::Hybrid, true));
    // Flows filter this one, and so switch the network even for a port on the dead VLAN.
    host.boot(3, 0);
    host.run(A_WHILE);
    in_many_orders(&host, |world, watch| {
        for _ in 0..8 {
            world.unplug(0);
            let pause = world.up_to(3000);
            watch.run(world, pause);
            world.plug(0, true);
            watch.run(world, A_WHILE);
        }
    });
}

#[test]
fn a_hybrid_port_does_not_open_on_the_rules_that_it_was_closed_with() {
    let mut host = World::with_one_guest(1, Setup::new(Driver::Hybrid, true));
    host.boot(3, 0);
    host.server.edit_port(0, |port| port.admin_up = false);
    host.run(A_WHILE);
    host.server.edit_port(0, |port| port.groups.clear());
    host.run(A_WHILE);
    in_many_orders(&host, |world, _| {
        world.server.edit_port(0, |port| port.admin_up = true)
    });
}

/// A guest and a router are on the network. The router is not plugged.
fn routed_host(network: usize) -> World {
    let features = Features {
        distributed_routing: true,
        ..Features::default()
    };
    let setup = Setup::with_features(Driver::Native, true, features);
    let mut world = World::with_one_guest(1, setup);
    world.boot(2, network);
    world.server.create_port(Port {
        is_guest: false,
        is_router: true,
        port_security: false,
        ..Port::new(ROUTER, network, [10, 0, 0, 9].into(), HERE)
    });
    world.run(A_WHILE);
    world
}

#[test]
fn a_routers_mac_stays_on_the_host_while_its_port_opens() {
    for network in [0, PROVIDER] {
        in_many_orders(&routed_host(network), |world, _| world.plug(ROUTER, true));
    }
}

#[test]
fn a_routers_mac_stays_on_the_host_while_its_port_closes() {
    for network in [0, PROVIDER] {
        let mut host = routed_host(network);
        host.plug(ROUTER, true);
        host.run(A_WHILE);
        in_many_orders(&host, |world, watch| {
            // So that the integration bridge may be busy with another bundle.
            world.server.edit_port(2, |port| port.groups.clear());
            let pause = world.up_to(100);
            watch.run(world, pause);
            world.server.edit_port(ROUTER, |port| port.admin_up = false);
        });
    }
}

#[test]
fn a_router_whose_flows_the_uplink_rejects_is_silenced_before_the_rest_go_in() {
    let mut host = routed_host(PROVIDER);
    host.plug(ROUTER, true);
    host.run(A_WHILE);
    in_many_orders(&host, |world, watch| {
        for _ in 0..5 {
            world.weather.rejected_bundles = 0.5;
            world.stop_switch();
            world.start_switch();
            watch.run(world, A_WHILE / 3);
            world.weather.rejected_bundles = 0.0;
            watch.run(world, 4 * A_WHILE);
        }
    });
}

#[test]
fn a_held_router_routes_under_the_hosts_mac_by_a_physical_bridge_that_is_made_anew() {
    let mut host = routed_host(PROVIDER);
    host.plug(ROUTER, true);
    host.run(A_WHILE);
    for last_agent_saw_it_go in [false, true] {
        in_many_orders(&host, |world, watch| {
            if last_agent_saw_it_go {
                world.record.switch_upset = true;
                world.database.delete("Bridge", PHYSICAL);
                world.reconfigure();
                watch.run(world, A_WHILE);
            }
            world.kill_agent();
            faults::remake_bridge(world);
            world.defects.unpullable = Some(world.server.cloud.ports[&ROUTER].id());
            world.start_agent();
            watch.run(world, A_WHILE);
            faults::remake_bridge(world);
            watch.run(world, A_WHILE);
            let leaves = |(probe, exit): &(Probe, Exit)| {
                probe.origin == Origin::Guest(ROUTER) && matches!(exit, Exit::Uplink(_))
            };
            assert!(passing(world).iter().any(leaves));
            world.defects.unpullable = None;
            watch.run(world, 4 * A_WHILE);
        });
    }
}

#[test]
fn a_held_router_whose_flow_the_uplink_rejects_is_silenced() {
    let mut host = routed_host(PROVIDER);
    host.plug(ROUTER, true);
    host.run(A_WHILE);
    in_many_orders(&host, |world, watch| {
        world.kill_agent();
        world.defects.unpullable = Some(world.server.cloud.ports[&ROUTER].id());
        world.start_agent();
        watch.run(world, A_WHILE);
        for _ in 0..5 {
            world.weather.rejected_bundles = 0.5;
            faults::remake_bridge(world);
            watch.run(world, A_WHILE / 3);
            world.weather.rejected_bundles = 0.0;
            watch.run(world, 4 * A_WHILE);
        }
        world.defects.unpullable = None;
        watch.run(world, 4 * A_WHILE);
    });
}

#[test]
fn a_router_stays_closed_while_its_physical_bridge_takes_no_flows() {
    for defect in [BridgeDefect::DoesNotConnect, BridgeDefect::RejectsFlows] {
        in_many_orders(&routed_host(PROVIDER), |world, watch| {
            world.set_bridge_defect(Some(defect));
            let pause = world.up_to(10_000);
            watch.run(world, pause);
            world.plug(ROUTER, true);
            watch.run(world, A_WHILE);
            world.set_bridge_defect(None);
        });
    }
}

#[test]
fn a_router_that_was_closed_while_no_agent_ran_is_reported_down() {
    let mut world = routed_host(0);
    world.plug(ROUTER, true);
    world.run(A_WHILE);
    for admin_up in [true, false] {
        world.kill_agent();
        (world.server).edit_port(ROUTER, |port| port.admin_up = admin_up);
        world.record.reported.clear();
        world.start_agent();
        world.run(A_WHILE);
        let downs = (world.record.reported.iter()).filter(|it| **it == (ROUTER, false));
        assert_eq!(downs.count(), usize::from(!admin_up));
        assert_eq!(world.server.cloud.ports[&ROUTER].active, admin_up);
    }
}

#[test]
fn a_hosts_mac_goes_though_its_removal_overtakes_the_first_list() {
    let mut host = routed_host(0);
    host.server.set_host_mac(Host(2), true);
    host.server.edit_port(2, |port| port.port_security = false);
    host.plug(ROUTER, true);
    host.run(A_WHILE);
    for seed in 0..100 {
        let mut world = host.without_agent();
        world.rng.seed(seed);
        world.weather.slow = 0.5;
        world.start_agent();
        world.run_watched(A_WHILE, |world| {
            let mut calls = std::mem::take(&mut world.record.calls).into_iter();
            if calls.any(|(_, method)| method == "get_dvr_mac_address_list") {
                let delay = world.up_to(1000);
                world.after(delay, |world| world.server.set_host_mac(Host(2), false));
            }
        });
        world.run(A_WHILE);
        assert!(!world.server.cloud.routing_hosts.contains(&Host(2)));
        assert_eq!(routing::check(&world), Ok(()), "seed {seed}");
    }
}

#[test]
fn what_an_earlier_agents_tunnels_learned_goes_before_its_vlan_is_given_out() {
    let mut host = World::with_one_guest(1, Setup::new(Driver::Noop, false));
    (host.server).create_port(Port::new(6, PROVIDER, [10, 0, 0, 7].into(), Host(2)));
    in_many_orders(&host, |world, watch| {
        // The probes teach the tunnel bridge where port 1 is.
        world.record.changed = true;
        watch.run(world, Duration::ZERO);
        world.kill_agent();
        world.unplug(0);
        world.plug(1, true);
        world.boot(2, PROVIDER);
        world.start_agent();
    });
}

#[test]
fn what_the_datapath_learns_again_after_a_networks_last_port_goes_too() {
    let learned = |world: &World| {
        let flows = world.switch.bridges[TUNNELS].flows.iter();
        Vec::from_iter(flows.filter(|it| it.hard_timeout > 0).cloned())
    };
    let mut world = World::with_one_guest(1, Setup::new(Driver::Noop, false));
    let mut watch = Watch::default();
    watch.start_over(&mut world);
    // The probes teach the tunnel bridge where port 1 is.
    world.record.changed = true;
    watch.run(&mut world, A_WHILE);
    let flow = learned(&world).pop().unwrap();
    world.unplug(0);
    world.run(Duration::from_secs(1));
    assert!(learned(&world).is_empty());
    let tunnels = world.switch.bridges.get_mut(TUNNELS).unwrap();
    tunnels.flows.add(flow.flow, flow.cookie, flow.hard_timeout);
    world.run(A_WHILE);
    assert!(learned(&world).is_empty());
}

/// Reloads with `edit` and then without it. Only the ports in `cut_off` may lose traffic.
fn reloaded_and_back(edit: fn(&mut Options), cut_off: &[u64]) {
    for (driver, l2_population) in [(Driver::Native, true), (Driver::Hybrid, false)] {
        let mut host = World::with_one_guest(1, Setup::new(driver, l2_population));
        // Its segmentation id is a local VLAN too.
        host.server.set_carrier(PROVIDER, SegmentType::Vlan(1));
        host.boot(2, PROVIDER);
        host.server.create_port(Port {
            groups: [1].into(),
            active: true,
            ..Port::new(3, PROVIDER, [10, 0, 0, 4].into(), Host(2))
        });
        host.run(A_WHILE);
        in_many_orders(&host, |world, watch| {
            let before = world.setup.clone();
            world.record.replugged.extend(cut_off);
            assert!(world.reload(before.clone().with(edit)));
            let pause = world.up_to(30_000);
            watch.run(world, pause);
            assert!(world.reload(before));
        });
    }
}

#[test]
fn a_reload_that_unmaps_a_bridge_cuts_off_only_its_networks() {
    reloaded_and_back(|it| it.plan.bridge_mappings.clear(), &[2]);
}

#[test]
fn a_reload_without_tunnels_cuts_off_only_their_networks() {
    reloaded_and_back(|it| it.plan.tunnels = None, &[0]);
}

#[test]
fn a_port_that_closes_while_its_tag_is_on_its_way_keeps_its_filters() {
    let mut host = World::with_one_guest(1, Setup::new(Driver::Native, true));
    // The last has no filters, and keeps the network on the host.
    for (number, place) in [(2, HERE), (3, Host(2)), (4, HERE)] {
        host.server.create_port(Port {
            port_security: number != 4,
            active: place != HERE,
            ..Port::new(
                number.into(),
                PROVIDER,
                [10, 0, 0, 1 + number].into(),
                place,
            )
        });
    }
    host.plug(4, true);
    host.run(A_WHILE);
    in_many_orders(&host, |world, watch| {
        for _ in 0..4 {
            world.server.edit_port(2, |port| port.admin_up = true);
            world.plug(2, true);
            run_until(world, watch, |world| world.tag_of(2).is_some());
            world.server.edit_port(2, |port| port.admin_up = false);
            watch.run(world, A_WHILE);
        }
    });
}

#[test]
fn the_mac_of_a_router_that_lost_its_device_is_replaced_until_it_is_off_its_vlan() {
    let mut host = routed_host(PROVIDER);
    host.plug(ROUTER, true);
    host.run(A_WHILE);
    in_many_orders(&host, |world, watch| {
        for _ in 0..4 {
            world.set_device(ROUTER, false);
            let mac = world.server.cloud.ports[&ROUTER].mac();
            run_until(world, watch, |world| {
                let mut flows = world.switch.bridges[PHYSICAL].flows.iter();
                !flows.any(|it| it.flow.key.matches.get_mac(Field::EthSrc) == Some(mac))
            });
            world.set_device(ROUTER, true);
            world.reconfigure();
            assert_eq!(world.tag_of(ROUTER), None);
            watch.run(world, A_WHILE);
        }
    });
}

#[test]
fn a_port_that_opens_while_its_dead_tag_is_on_its_way_is_not_up_yet() {
    let mut host = World::with_one_guest(1, Setup::new(Driver::Noop, true));
    host.boot(2, 0);
    host.run(A_WHILE);
    in_many_orders(&host, |world, watch| {
        world.server.edit_port(0, |port| port.admin_up = false);
        run_until(world, watch, |world| world.tag_of(0).is_none());
        world.outage(Service::Database, 3 * A_WHILE);
        watch.run(world, A_WHILE);
        world.server.edit_port(0, |port| port.admin_up = true);
        watch.run(world, A_WHILE);
        assert!(!world.server.cloud.ports[&0].active);
        watch.run(world, A_WHILE);
    });
}

#[test]
fn a_table_is_asked_for_by_a_router_rather_than_by_a_port_that_is_bound_elsewhere() {
    let mut world = routed_host(1);
    world.unplug(2);
    world.server.create_port(Port {
        is_guest: false,
        port_security: false,
        active: true,
        ..Port::new(5, 1, [10, 0, 0, 6].into(), Host(2))
    });
    world.plug(ROUTER, true);
    world.plug(5, true);
    world.run(A_WHILE);
    world.outage(Service::Broker, A_WHILE);
    world.server.create_port(Port {
        active: true,
        ..Port::new(6, 1, [10, 0, 0, 7].into(), Host(2))
    });
    world.run(6 * A_WHILE);
    assert_eq!(converged::tunnels(&world), Ok(()));
}
