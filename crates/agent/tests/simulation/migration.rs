//! A live migration in Nova's order, seen from its source, its target and a third host.

use std::time::Duration;

use crate::converged;
use crate::models::cloud::{HERE, Host, Migration, Port, SegmentType};
use crate::models::switch::Vlans;
use crate::probe::{ANNOUNCEMENT, Content, Exit, Origin, Probe, Prober};
use crate::watch::Watch;
use crate::world::{Driver, Service, Setup, World};

const A_WHILE: Duration = Duration::from_secs(100);
const AN_AUDIT: Duration = Duration::from_secs(25 * 60);

/// All that makes an agent ask for its tables.
const REFRESHES: [fn(&mut World); 4] = [
    |world| world.run(AN_AUDIT),
    |world| world.outage(Service::Broker, A_WHILE / 10),
    |world| world.server.standing = Some("revived"),
    |world| {
        world.kill_agent();
        world.start_agent();
    },
];

/// Guest 0 is here, and guest 1 on host 2.
fn world() -> World {
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    world.record.reported.clear();
    world
}

fn migrate(world: &mut World, number: u64, migration: Option<Migration>) {
    (world.server).edit_port(number, |port| port.migration = migration);
}

#[test]
fn the_source_forwards_and_reports_nothing_until_the_migration_is_given_up() {
    let mut world = world();
    migrate(&mut world, 0, Some(Migration::To(Host(2))));
    for refresh in REFRESHES {
        refresh(&mut world);
        world.run(A_WHILE);
        assert_eq!(world.record.reported, []);
        assert_eq!(converged::traffic(&world), Ok(()));
    }
    migrate(&mut world, 0, None);
    world.run(A_WHILE);
    assert!(world.server.cloud.ports[&0].active);
}

#[test]
fn the_target_reports_a_port_up_before_it_has_a_tap_and_keeps_it_closed() {
    let mut world = world();
    world.weather.server_is_down = true;
    (world.server).edit_port(1, |port| port.groups = [2].into());
    migrate(&mut world, 1, Some(Migration::To(HERE)));
    world.plug(1, true);
    world.set_device(1, false);
    world.run(A_WHILE);
    assert_eq!(world.record.reported, [], "its policy is not known");

    world.weather.server_is_down = false;
    world.run(A_WHILE);
    assert_eq!(world.record.reported, [(1, true)]);
    let row = world.database.find("Port", &world.name_of(1).unwrap());
    assert!(world.database.numbers(row.unwrap(), "tag").eq([4095]));

    world.set_device(1, true);
    world.run(A_WHILE);
    let (_, tap) = world.switch.port(&world.name_of(1).unwrap()).unwrap();
    assert!(matches!(tap.vlans, Vlans::Access(_)));
    assert!(!world.record.reported.contains(&(1, false)));
}

const VXLAN: SegmentType = SegmentType::Vxlan(1);

/// Where it comes out. The switch keeps what it learns.
fn send(world: &mut World, origin: Origin, content: Content) -> Vec<Exit> {
    let (Origin::Guest(sender) | Origin::Remote(sender)) = origin else {
        unreachable!("{origin:?} has no port")
    };
    let prober = Prober::new(world, &world.switch);
    let (exits, journey) = prober.send(Probe {
        origin,
        source: prober.port(sender).address.into(),
        content,
    });
    for (bridge, flow, cookie, timeout) in journey.learned {
        let bridge = world.switch.bridges.get_mut(&bridge).unwrap();
        bridge.flows.add(flow, cookie, timeout);
    }
    exits
}

fn connection_to(to: u64) -> Content {
    Content::Tcp {
        to,
        service: 22,
        is_reply: false,
    }
}

fn without_filters(driver: Driver) -> World {
    let mut world = World::with_one_guest(1, Setup::new(driver, true));
    for number in [0, 1] {
        world.server.edit_port(number, |port| {
            (port.port_security, port.groups) = (false, [].into())
        });
    }
    world
}

#[test]
fn the_targets_own_guests_send_to_the_source_until_the_guests_first_frame() {
    for driver in [Driver::Native, Driver::Hybrid] {
        let mut world = without_filters(driver);
        migrate(&mut world, 1, Some(Migration::To(HERE)));
        world.plug(1, true);
        world.run(A_WHILE);
        let exits = |world: &mut World| send(world, Origin::Guest(0), connection_to(1));
        assert_eq!(exits(&mut world), [Exit::Tunnel(Host(2), VXLAN)]);
        send(&mut world, Origin::Guest(1), ANNOUNCEMENT);
        assert_eq!(exits(&mut world), [Exit::Guest(1)]);
        // As when the switch counts the guest's last packets from the source.
        send(&mut world, Origin::Remote(1), ANNOUNCEMENT);
        assert_eq!(exits(&mut world), [Exit::Guest(1)]);
    }
}

#[test]
fn the_source_relays_after_its_last_port_has_gone_and_reports_it_down_only_then() {
    source_relays(false);
}

#[test]
fn a_reload_waits_while_the_guest_sends_by_its_source() {
    source_relays(true);
}

fn source_relays(reloads: bool) {
    let mut world = without_filters(Driver::Native);
    world.server.set_endpoint(Host(3), true);
    migrate(&mut world, 0, Some(Migration::To(Host(3))));
    world.run(A_WHILE);
    world.record.reported.clear();
    let exits = |world: &mut World| send(world, Origin::Remote(1), connection_to(0));
    assert_eq!(exits(&mut world), [Exit::Guest(0)]);
    assert!(
        send(&mut world, Origin::Remote(1), ANNOUNCEMENT).contains(&Exit::Tunnel(Host(3), VXLAN))
    );

    world.unplug(0);
    world.server.edit_port(0, |port| {
        (port.host, port.migration) = (Some(Host(3)), Some(Migration::From(HERE)))
    });
    world.run(A_WHILE / 20);
    assert!(!reloads || world.reload(world.setup.clone()));
    world.run(A_WHILE / 20);
    let sent_on = send(&mut world, Origin::Remote(0), connection_to(1));
    assert_eq!(sent_on, [Exit::Tunnel(Host(2), VXLAN)]);
    assert_eq!(exits(&mut world), [Exit::Tunnel(Host(3), VXLAN)]);
    assert_eq!(world.record.reported, []);

    let floods = |world: &mut World| send(world, Origin::Remote(0), ANNOUNCEMENT);
    assert_eq!(floods(&mut world), [Exit::Tunnel(Host(2), VXLAN)]);
    world.server.edit_port(0, |port| port.active = true);
    world.run(A_WHILE / 20);
    assert_eq!(floods(&mut world), [], "the target floods by itself now");
    assert_eq!(exits(&mut world).is_empty(), reloads);
    world.run(A_WHILE / 5);
    assert_eq!(exits(&mut world), []);
    assert_eq!(world.record.reported, [(0, false)]);
    assert_eq!(converged::tunnels(&world), Ok(()));
}

#[test]
fn a_target_that_is_new_to_the_network_has_its_tunnels_before_the_tap() {
    let mut world = world();
    world.unplug(0);
    world.server.set_endpoint(Host(3), true);
    (world.server).create_port(Port::new(2, 0, [10, 0, 0, 3].into(), Host(3)));
    world.server.edit_port(2, |port| port.active = true);
    world.run(A_WHILE);
    migrate(&mut world, 1, Some(Migration::To(HERE)));
    world.plug(1, true);
    world.set_device(1, false);
    world.run(A_WHILE);
    let prober = Prober::new(&world, &world.switch);
    for number in [1, 2] {
        assert!(prober.can_enter(Probe {
            origin: Origin::Remote(number),
            source: prober.port(number).address.into(),
            content: ANNOUNCEMENT,
        }));
    }
}

#[test]
fn a_port_without_a_tap_is_not_up_unless_it_is_migrating_here() {
    let mut world = world();
    world.boot(2, 0);
    world.set_device(2, false);
    world.run(A_WHILE);
    assert_eq!(world.record.reported, []);
}

#[test]
fn a_third_host_reaches_a_migrating_guest_throughout() {
    let (mut world, mut watch) = (world(), Watch::default());
    watch.start_over(&mut world);
    migrate(&mut world, 1, Some(Migration::To(Host(3))));
    for refresh in REFRESHES {
        refresh(&mut world);
        watch.run(&mut world, A_WHILE);
        assert_eq!(converged::tunnels(&world), Ok(()));
    }
}

#[test]
fn a_host_that_joins_the_network_reaches_a_migrating_guest() {
    let mut world = world();
    world.unplug(0);
    migrate(&mut world, 1, Some(Migration::To(Host(3))));
    world.run(A_WHILE);
    world.plug(0, true);
    world.run(A_WHILE);
    assert_eq!(converged::tunnels(&world), Ok(()));
}

#[test]
fn the_source_is_looked_up_once_if_it_joined_the_cloud_after_the_agent_started() {
    for is_registered in [true, false] {
        let (mut world, newcomer) = (world(), Host(4));
        world.unplug(0);
        world.server.set_endpoint(newcomer, is_registered);
        (world.server).create_port(Port::new(2, 0, [10, 0, 0, 3].into(), newcomer));
        migrate(&mut world, 2, Some(Migration::To(Host(3))));
        world.run(A_WHILE);
        world.record.calls.clear();
        world.plug(0, true);
        world.run(A_WHILE);
        assert_eq!(converged::tunnels(&world).is_ok(), is_registered);
        world.run(AN_AUDIT);
        let calls = world.record.calls.iter();
        assert_eq!(calls.filter(|it| it.1 == "tunnel_sync").count(), 1);
    }
}

/// The server takes a host out of the floods with its last active port.
#[test]
fn broadcasts_reach_a_migrating_guest_when_its_neighbour_stops() {
    let mut world = world();
    (world.server).create_port(Port::new(2, 0, [10, 0, 0, 3].into(), Host(2)));
    world.server.edit_port(2, |port| port.active = true);
    migrate(&mut world, 1, Some(Migration::To(Host(3))));
    world.server.edit_port(2, |port| port.active = false);
    world.run(A_WHILE / 10);
    assert_eq!(converged::tunnels(&world), Ok(()));
}

#[test]
fn the_entries_of_a_hardware_gateway_outlast_the_tables() {
    let (mut world, gateway) = (world(), Host(9));
    let machine = Port::new(7, 0, [10, 0, 0, 77].into(), gateway);
    world.server.announce_gateway(gateway, &machine);
    for refresh in &REFRESHES[..3] {
        refresh(&mut world);
        world.run(A_WHILE);
        let prober = Prober::new(&world, &world.switch);
        let exits = |asking| {
            let probe = Probe {
                origin: Origin::Guest(0),
                source: prober.port(0).address.into(),
                content: Content::Arp { asking, tag: None },
            };
            prober.send(probe).0
        };
        assert_eq!(exits(machine.address), [Exit::Answer(machine.mac_bits())]);
        let flood = exits([10, 0, 0, 99].into());
        assert!(flood.contains(&Exit::Tunnel(gateway, SegmentType::Vxlan(1))));
    }
}
