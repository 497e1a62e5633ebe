//! What is too large, broken or slow delays only the ports that need it.

use std::time::Duration;

use crate::models::cloud::{HERE, Host, Port, Remote, Rule};
use crate::watch::Watch;
use crate::world::{BridgeDefect, Driver, Setup, World};
use crate::{converged, faults};

const SECOND: Duration = Duration::from_secs(1);
const VXLAN: usize = 1;
const PROVIDER: usize = 2;

fn world() -> World {
    World::with_one_guest(1, Setup::new(Driver::Native, true))
}

fn is_active(world: &World, number: u64) -> bool {
    world.server.cloud.ports[&number].active
}

/// Guest 0 needs the one member of group 1, and guest 2 the ten of group 2.
fn restarted_with_largest_answer(largest: usize) -> World {
    let mut world = world();
    world.kill_agent();
    world.server.add_rule(Rule {
        group: 2,
        ingress: true,
        is_ipv6: false,
        ports: None,
        remote: Remote::Group(2),
    });
    for number in 2..12 {
        let host = if number == 2 { HERE } else { Host(2) };
        world.server.create_port(Port {
            groups: [2].into(),
            ..Port::new(number, 0, [10, 0, 1, number as u8].into(), host)
        });
    }
    world.server.edit_port(0, |port| port.active = false);
    world.plug(0, true);
    world.plug(2, true);
    world.defects.largest_answer = Some(largest);
    world.start_agent();
    world.run(70 * SECOND);
    world
}

#[test]
fn groups_that_are_too_large_together_are_pulled_apart() {
    let mut world = restarted_with_largest_answer(10);
    assert_eq!([0, 2].map(|guest| is_active(&world, guest)), [true; 2]);

    // Only an audit can tell of this.
    world.server.cloud.ports.get_mut(&1).unwrap().groups.clear();
    world.run(25 * 60 * SECOND);
    assert_eq!(converged::traffic(&world), Ok(()));
}

#[test]
fn only_the_group_that_is_too_large_waits() {
    let mut world = restarted_with_largest_answer(9);
    assert_eq!([0, 2].map(|guest| is_active(&world, guest)), [true, false]);
    world.defects.largest_answer = None;
    world.run(200 * SECOND);
    assert!(is_active(&world, 2));
}

#[test]
fn only_the_networks_of_a_failing_physical_bridge_wait() {
    for defect in [BridgeDefect::DoesNotConnect, BridgeDefect::RejectsFlows] {
        for restarts in [false, true] {
            let (mut world, mut watch) = (world(), Watch::default());
            // The bridge is left translating the lowest free VLAN for a network that has gone.
            world.boot(2, PROVIDER);
            world.run(10 * SECOND);
            watch.start_over(&mut world);
            world.set_bridge_defect(Some(defect));
            if restarts {
                world.kill_agent();
                world.after(SECOND, World::start_agent);
            }
            world.unplug(2);
            watch.run(&mut world, 2 * SECOND);

            for (number, network) in [(3, 0), (4, VXLAN), (5, PROVIDER)] {
                world.boot(number, network);
            }
            for _ in 0..2 {
                watch.run(&mut world, 15 * SECOND);
                let active = [3, 4, 5].map(|guest| is_active(&world, guest));
                assert_eq!(active, [true, true, false], "{defect:?}, {restarts}");
                world.kill_agent();
                world.start_agent();
            }

            world.set_bridge_defect(None);
            watch.run(&mut world, 60 * SECOND);
            for check in [
                converged::statuses,
                converged::traffic,
                converged::fresh_agent_writes_nothing,
            ] {
                assert_eq!(check(&world), Ok(()), "{defect:?}, {restarts}");
            }
            let link = world.database.find("Port", "int-br-phys").unwrap();
            assert_eq!(world.database.numbers(link, "trunks").count(), 0);
        }
    }
}

#[test]
fn only_its_own_network_waits_for_the_flush_of_a_conntrack_zone() {
    let mut world = world();
    world.record.flushed_zones.clear();
    world.defects.flush_time = 4 * SECOND;
    world.boot(2, VXLAN);
    world.boot(3, PROVIDER);
    world.run(SECOND);
    world.boot(4, 0);
    world.server.edit_port(0, |port| port.admin_up = false);
    world.run(SECOND);
    let active = |world: &World| [0, 2, 3, 4].map(|guest| is_active(world, guest));
    assert_eq!(active(&world), [false, false, false, true]);
    assert_eq!(world.record.flushed_zones.len(), 1, "one at a time");
    world.run(10 * SECOND);
    assert_eq!(active(&world), [false, true, true, true]);
}

#[test]
fn zones_are_flushed_ahead_in_quiet_moments() {
    let mut world = world();
    world.run(200 * SECOND);
    assert_eq!(world.record.flushed_zones, Vec::from_iter(1..=9));
    world.record.flushed_zones.clear();
    world.boot(2, VXLAN);
    world.boot(3, PROVIDER);
    world.run(5 * SECOND);
    assert_eq!([2, 3].map(|guest| is_active(&world, guest)), [true; 2]);
    assert!(world.record.flushed_zones.is_empty());
    world.run(200 * SECOND);
    assert_eq!(world.record.flushed_zones, [10, 11]);
}

#[test]
fn no_zone_is_flushed_on_a_host_that_has_just_booted() {
    let mut world = world();
    faults::reboot_host(&mut world);
    world.run(20 * SECOND);
    world.record.flushed_zones.clear();
    world.boot(2, VXLAN);
    world.run(5 * SECOND);
    assert!(is_active(&world, 2));
    world.unplug(2);
    world.run(60 * SECOND);
    assert!(world.record.flushed_zones.is_empty());
}

#[test]
fn a_pull_of_ports_that_only_times_out_is_not_split() {
    let mut world = world();
    world.kill_agent();
    (2..12).for_each(|number| world.boot(number, 0));
    world.defects.largest_answer = Some(0);
    world.record.calls.clear();
    world.start_agent();
    world.run(100 * SECOND);
    let pulls = (world.record.calls.iter()).filter(|(_, method)| *method == "bulk_pull");
    assert_eq!(pulls.count(), 4, "the new ports and the held one, twice");
}
