//! Work that the agent puts off or leaves out, to be quick.

use std::time::Duration;

use crate::converged;
use crate::models::cloud::{HERE, Port};
use crate::world::{Driver, Setup, World};

const SECOND: Duration = Duration::from_secs(1);

/// Port 0 was left open by the last agent, and port 2 was plugged since.
fn with_a_port_waiting(seed: u64) -> World {
    let mut world = World::with_one_guest(seed, Setup::new(Driver::Native, true));
    world.kill_agent();
    world.server.create_port(Port {
        groups: [0].into(),
        ..Port::new(2, 0, [10, 0, 0, 3].into(), HERE)
    });
    world.plug(2, true);
    world.run(SECOND);
    world.record.calls.clear();
    world
}

#[test]
fn at_start_a_closed_port_gets_its_facts_before_those_that_forward() {
    for mut world in (0..6).map(with_a_port_waiting) {
        let [open, member] = [0, 1].map(|number| world.server.cloud.ports[&number].id());
        world.start_agent();
        world.run_watched(10 * SECOND, |world| {
            let heard = &world.process.as_ref().unwrap().heard_of;
            assert!(heard.contains(&member) || !heard.contains(&open));
        });
        assert_eq!(converged::traffic(&world), Ok(()));
    }
}

#[test]
fn ports_that_forward_wait_for_a_closed_one_for_3_seconds_at_most() {
    let mut world = with_a_port_waiting(0);
    world.weather.server_is_silent = true;
    world.start_agent();
    world.run(20 * SECOND);
    let pulls = (world.record.calls.iter()).filter(|(_, method)| *method == "bulk_pull");
    let times = Vec::from_iter(pulls.map(|&(time, _)| time));
    assert_eq!(times.len(), 2);
    assert!((2.9..3.1).contains(&(times[1] - times[0]).as_secs_f64()));
}

#[test]
fn a_change_of_status_alone_is_not_saved() {
    let mut world = World::with_one_guest(0, Setup::new(Driver::Native, true));
    let saves_after = |world: &mut World, edit: fn(&mut Port)| {
        world.record.saves = 0;
        // So that the agent cannot report the port up again.
        world.weather.server_is_down = true;
        world.server.edit_port(0, edit);
        world.run(5 * SECOND);
        world.record.saves
    };
    assert_eq!(saves_after(&mut world, |port| port.active = false), 0);
    assert_eq!(saves_after(&mut world, |port| port.groups.clear()), 1);
}
