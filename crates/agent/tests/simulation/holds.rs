//! An earlier agent's ports, which forward by the flows that it left until the server has answered.

use std::collections::BTreeSet;

use agent::{DatabaseEvent, Event};
use openflow::OfPort;

use crate::converged;
use crate::models::cloud::{HERE, Host, Port};
use crate::probe::{Content, Exit, Origin, Probe};
use crate::races::{A_WHILE, PROVIDER, in_many_orders};
use crate::watch::{Watch, passing};
use crate::world::{Driver, INTEGRATION, PHYSICAL, Service, Setup, World};

/// Its device went and came back on the same ofport, while the last agent could not reach OVSDB.
#[test]
fn the_only_port_of_a_host_is_not_held_if_it_has_lost_its_filters() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    let mut emptied = world.without_agent();
    emptied.unplug(0);
    emptied.start_agent();
    emptied.run(A_WHILE);
    world.kill_agent();
    let flows = emptied.switch.bridges[INTEGRATION].flows.clone();
    world.switch.bridges.get_mut(INTEGRATION).unwrap().flows = flows;
    world.weather.server_is_down = true;
    world.start_agent();
    world.run(A_WHILE);
    assert_eq!(world.tag_of(0), None);
}

#[test]
fn a_port_whose_filters_went_with_its_device_before_its_tag_is_not_held() {
    // Under the hybrid driver, iptables filters the first and flows the second.
    for (driver, number) in [(Driver::Hybrid, 2), (Driver::Hybrid, 3), (Driver::Noop, 2)] {
        let mut last = World::with_one_guest(1, Setup::new(driver, true));
        last.boot(number, PROVIDER);
        last.run(A_WHILE);
        // The switch gets the last agent's first bundle, and OVSDB nothing.
        let mut world = last.without_agent();
        let flows = |world: &World| world.switch.bridges[INTEGRATION].flows.clone();
        let (with_filters, mut without) = (flows(&last).iter().count(), None);
        last.set_device(number, false);
        last.run_watched(A_WHILE, |last| {
            if without.is_none() && flows(last).iter().count() < with_filters {
                without = Some(flows(last));
            }
        });
        world.switch.bridges.get_mut(INTEGRATION).unwrap().flows = without.unwrap();
        world.set_device(number, true);
        world.run(A_WHILE);

        world.outage(Service::Broker, 2 * A_WHILE);
        world.start_agent();
        world.run(A_WHILE / 10);
        let is_held = [number, 0].map(|number| world.tag_of(number).is_some());
        assert_eq!(is_held, [false, true], "{driver:?}");
        world.run(4 * A_WHILE);
        assert_eq!(converged::traffic(&world), Ok(()));
    }
}

#[test]
fn ports_are_held_though_the_first_connection_to_ovsdb_ended_before_its_rows_came() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    let mut watch = Watch::default();
    watch.start_over(&mut world);
    world.kill_agent();
    world.start_agent();
    world.tell(Event::Database(DatabaseEvent::Lost));
    watch.run(&mut world, A_WHILE);
    assert_eq!(converged::traffic(&world), Ok(()));
}

#[test]
fn a_held_port_keeps_its_tunnels_when_its_networks_last_open_port_leaves() {
    let mut host = World::with_one_guest(1, Setup::new(Driver::Native, true));
    host.boot(2, 0);
    host.run(A_WHILE);
    in_many_orders(&host, |world, watch| {
        world.kill_agent();
        world.defects.unpullable = Some(world.server.cloud.ports[&0].id());
        world.start_agent();
        watch.run(world, 3 * A_WHILE);
        let of_held_port = |world: &World| {
            let crosses = |(probe, exit): &(Probe, Exit)| {
                matches!(
                    (probe.origin, exit),
                    (Origin::Guest(0), Exit::Tunnel(..)) | (Origin::Remote(_), Exit::Guest(0))
                )
            };
            BTreeSet::from_iter(passing(world).into_iter().filter(crosses))
        };
        let before = of_held_port(world);
        world.unplug(2);
        watch.run(world, A_WHILE);
        assert!(!before.is_empty());
        assert_eq!(of_held_port(world), before);
        world.defects.unpullable = None;
        watch.run(world, 4 * A_WHILE);
    });
}

#[test]
fn held_ports_lose_nothing_to_a_restart_that_turns_distributed_routing_on_or_off() {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Noop, true));
    world.boot(2, PROVIDER);
    world.run(A_WHILE);
    let mut watch = Watch::default();
    for _ in 0..2 {
        watch.start_over(&mut world);
        let before = passing(&world);
        world.kill_agent();
        world.setup = (world.setup.clone()).with(|it| it.plan.distributed_routing ^= true);
        world.outage(Service::Broker, A_WHILE);
        world.start_agent();
        watch.run(&mut world, A_WHILE / 10);
        assert_eq!(passing(&world), before);
        watch.run(&mut world, 4 * A_WHILE);
    }
}

/// Has the guests held by a new agent, and deletes `link` before or after that agent starts. `take`
/// adds the port that gets its ofport, and names it.
fn give_a_links_ofport_away(
    network: usize,
    link: &str,
    take: impl Fn(&mut World) -> String,
    check: impl Fn(&World, u32),
) {
    let mut host = World::with_one_guest(1, Setup::new(Driver::Native, false));
    host.boot(6, network);
    host.server.create_port(Port {
        active: true,
        ..Port::new(4, network, [10, 0, 0, 5].into(), Host(2))
    });
    for number in [2, 3] {
        host.server.create_port(Port {
            port_security: false,
            ..Port::new(number.into(), network, [10, 0, 0, 1 + number].into(), HERE)
        });
        host.plug(number.into(), true);
    }
    host.switch.reuses_ofports = true;
    host.run(A_WHILE);
    for is_running in [false, true] {
        in_many_orders(&host, |world, watch| {
            let ofport_of = |world: &World, name: &str| world.switch.port(name).unwrap().1.ofport;
            let ofport = ofport_of(world, link);
            world.kill_agent();
            world.outage(Service::Broker, 3 * A_WHILE);
            if is_running {
                world.start_agent();
                watch.run(world, A_WHILE);
            }
            world.record.switch_upset = true;
            world.database.delete("Port", link);
            world.reconfigure();
            let name = take(world);
            world.reconfigure();
            assert_eq!(ofport_of(world, &name), ofport);
            if !is_running {
                world.start_agent();
            }
            watch.run(world, A_WHILE);
            check(world, ofport);
            watch.run(world, 3 * A_WHILE);
        });
    }
}

#[test]
fn a_held_network_floods_at_home_and_not_to_a_guest_on_its_uplinks_old_ofport() {
    let boot = |world: &mut World| {
        world.boot(5, 0);
        world.name_of(5).unwrap()
    };
    for (network, link) in [(1, "patch-tun"), (PROVIDER, "int-br-phys")] {
        give_a_links_ofport_away(network, link, boot, |world, _| {
            let unknown_unicast = passing(world).into_iter().filter(|(probe, _)| {
                probe.origin == Origin::Guest(2)
                    && matches!(probe.content, Content::Tcp { to: 5, .. })
            });
            let exits = BTreeSet::from_iter(unknown_unicast.map(|it| it.1));
            assert_eq!(exits, [Exit::Guest(3)].into());
            // No rule admits the remote port, which the new link must not take past the filter.
            for (probe, exit) in passing(world) {
                let is_tcp = matches!(probe.content, Content::Tcp { .. });
                assert!(!is_tcp || exit != Exit::Guest(6), "{probe:?}");
            }
        });
    }
}

#[test]
fn a_held_networks_vlan_is_not_translated_for_a_nic_on_its_links_old_ofport() {
    let add_nic = |world: &mut World| {
        world.switch.create_device("eth2");
        world.database.add_port(PHYSICAL, "eth2");
        "eth2".to_owned()
    };
    give_a_links_ofport_away(PROVIDER, "phy-br-phys", add_nic, |world, ofport| {
        for found in world.switch.bridges[PHYSICAL].flows.iter() {
            let sender = found.flow.key.matches.get_in_port();
            assert_ne!(sender, Some(OfPort(ofport)), "{}", found.flow);
        }
    });
}
