//! Ports that the server shows up, though they are not on the switch.

use std::time::Duration;

use crate::converged;
use crate::models::cloud::{HERE, Host, Migration, Port};
use crate::world::{Driver, Service, Setup, World};

const A_WHILE: Duration = Duration::from_secs(60);

fn world() -> World {
    World::with_one_guest(1, Setup::new(Driver::Native, true))
}

#[test]
fn a_port_that_was_unplugged_while_no_agent_ran_is_reported_down() {
    let mut world = world();
    world.kill_agent();
    world.unplug(0);
    world.start_agent();
    world.run(A_WHILE);
    assert_eq!(converged::statuses(&world), Ok(()));
}

#[test]
fn a_report_that_died_with_its_agent_is_made_by_the_next() {
    let mut world = world();
    world.outage(Service::Broker, A_WHILE / 2);
    world.unplug(0);
    world.run(A_WHILE / 4);
    world.kill_agent();
    world.start_agent();
    world.run(2 * A_WHILE);
    assert_eq!(converged::statuses(&world), Ok(()));
}

#[test]
fn an_up_that_the_server_handles_after_the_down_is_taken_back() {
    let mut world = world();
    world.unplug(0);
    world.run(A_WHILE);
    world.server.edit_port(0, |port| port.active = true);
    world.run(2 * A_WHILE);
    assert_eq!(converged::statuses(&world), Ok(()));
}

#[test]
fn ports_that_are_on_their_way_or_another_agents_are_not_reported() {
    let mut world = world();
    world.kill_agent();
    let port = |number, host| Port::new(number, 0, [10, 0, 1, number as u8].into(), host);
    let booting = port(2, HERE);
    let migrating = Port {
        active: true,
        migration: Some(Migration::To(HERE)),
        ..port(3, Host(2))
    };
    let direct = Port {
        active: true,
        is_direct: true,
        ..port(4, HERE)
    };
    for port in [booting, migrating, direct] {
        world.server.create_port(port);
    }
    world.start_agent();
    world.run(30 * A_WHILE);
    world.record.reported.retain(|&report| report != (0, true));
    assert_eq!(world.record.reported, []);
}

/// As a distributed router's SNAT port is.
#[test]
fn a_port_that_is_active_some_time_before_it_is_plugged_is_not_reported_down() {
    let mut world = world();
    world.server.create_port(Port {
        active: true,
        is_guest: false,
        ..Port::new(2, 0, [10, 0, 0, 3].into(), HERE)
    });
    world.run(A_WHILE / 3);
    world.kill_agent();
    world.start_agent();
    world.run(A_WHILE / 3);
    assert!(!world.record.reported.contains(&(2, false)));

    // The plug itself is told as a change of status, if the ofport is late. Nothing follows it.
    world.plug(2, true);
    world.run(A_WHILE / 10);
    assert_eq!(world.record.reported.last(), Some(&(2, true)));
    world.record.reported.clear();
    world.run(3 * A_WHILE);
    assert_eq!(world.record.reported, []);
}
