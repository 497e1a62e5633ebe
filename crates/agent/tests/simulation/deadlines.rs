//! The times that docs/dev/reliability.md promises, which only virtual time can hold to.

use std::time::Duration;

use agent::{DiskEvent, Event};

use crate::converged;
use crate::faults::{self, reboot_host};
use crate::models::cloud::{Host, Port};
use crate::users::Deed;
use crate::world::{Driver, Service, Setup, World};

const SECOND: Duration = Duration::from_secs(1);

fn worlds() -> impl Iterator<Item = World> {
    let drivers = [Driver::Native, Driver::Hybrid].into_iter().cycle();
    (0..12)
        .zip(drivers)
        .map(|(seed, driver)| World::with_one_guest(seed, Setup::new(driver, true)))
}

/// A deed is drawn at random and may change nothing, as a retag to the same tag does.
fn damage(world: &mut World, deed: Deed) {
    let is_damaged = (0..20).any(|_| {
        deed(world);
        converged::fresh_agent_writes_nothing(world).is_err()
    });
    assert!(is_damaged, "the deed leaves nothing to repair");
}

fn ensure_repaired_within(world: &mut World, span: Duration) {
    world.run(span);
    assert_eq!(converged::traffic(world), Ok(()));
    assert_eq!(converged::fresh_agent_writes_nothing(world), Ok(()));
}

#[test]
fn the_switch_is_repaired_within_2_seconds() {
    let deeds: [Deed; 4] = [
        faults::edit_flows,
        faults::retag,
        faults::delete_link,
        faults::remake_bridge,
    ];
    for mut world in worlds() {
        for deed in deeds {
            damage(&mut world, deed);
            ensure_repaired_within(&mut world, 2 * SECOND);
        }
    }
}

#[test]
fn iptables_is_repaired_within_30_seconds() {
    for seed in 0..12 {
        let mut world = World::with_one_guest(seed, Setup::new(Driver::Hybrid, true));
        damage(&mut world, faults::flush_netfilter);
        ensure_repaired_within(&mut world, 30 * SECOND);
    }
}

#[test]
fn a_rule_revoked_in_an_outage_is_enforced_within_5_seconds_and_a_member_within_the_window() {
    let revoke_rule: Deed = |world| {
        let rule = *world.server.cloud.rules.keys().next().unwrap();
        world.server.delete_rule(rule);
    };
    let revoke_member: Deed = |world| world.server.edit_port(1, |port| port.groups.clear());
    for (revoke, seconds) in [(revoke_rule, 5), (revoke_member, 31)] {
        for mut world in worlds() {
            world.outage(Service::Broker, 20 * SECOND);
            world.run(SECOND);
            revoke(&mut world);
            world.run(19 * SECOND);
            assert_ne!(converged::traffic(&world), Ok(()));
            world.connect_broker();
            world.run(seconds * SECOND);
            assert_eq!(converged::traffic(&world), Ok(()));
        }
    }
}

#[test]
fn a_lost_l2population_entry_is_in_within_8_seconds() {
    for mut world in worlds() {
        let port = Port::new(2, 0, [10, 0, 0, 3].into(), Host(3));
        world.server.create_port(port);
        world.server.edit_port(2, |port| port.active = true);
        world.server.outbox.retain(|cast| cast.method == "push");
        world.run(2 * SECOND);
        assert_ne!(converged::tunnels(&world), Ok(()));
        world.run(6 * SECOND);
        assert_eq!(converged::tunnels(&world), Ok(()));
    }
}

#[test]
fn saved_facts_that_could_not_be_removed_are_never_used() {
    for is_stuck in [false, true] {
        let mut world = World::with_one_guest(0, Setup::new(Driver::Native, true));
        if is_stuck {
            world.tell(Event::Disk(DiskEvent::Stuck));
        }
        world.run(SECOND);
        world.outage(Service::Broker, 60 * SECOND);
        reboot_host(&mut world);
        world.run(30 * SECOND);
        assert_eq!(converged::traffic(&world).is_err(), is_stuck);
    }
}
