//! Trunks: what tenants and hands do, and what the switch and the server must then show.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neutron::trunk::Status;

use crate::models::cloud::{HERE, Host, Port};
use crate::models::database::Atom;
use crate::models::trunks::Trunk;
use crate::policy::{Carriage, Policy};
use crate::probe::Prober;
use crate::users::{self, Deed};
use crate::world::{Driver, Setup, World};

pub const EXERCISES: &[&str] = &[
    "a wired subport",
    "a subport on another network than its parent",
    "a removed subport",
    "a subport that is added again",
    "a deleted trunk",
    "a trunk bridge that os-vif deletes",
    "a trunk's end retagged by hand",
    "an active trunk",
];

pub const DEEDS: &[Deed] = &[
    create_trunk,
    add_subport,
    add_subport,
    remove_subport,
    |world| {
        remove_subport(world);
        add_subport(world);
    },
    |world| {
        delete_trunk(world);
        begin(world);
    },
    |world| {
        if let Some(trunk) = any_trunk(world) {
            users::go_on_migrating(world, trunk.parent);
        }
    },
];

pub const MEDDLING: &[Deed] = &[retag_end];

/// No probe forges one of these, since a guest may use any subport of its own.
const TAGS: [u16; 3] = [100, 101, 102];

pub fn begin(world: &mut World) {
    for deed in [create_trunk, add_subport, add_subport] {
        deed(world);
    }
}

fn any_trunk(world: &mut World) -> Option<Trunk> {
    world
        .rng
        .choice(world.server.cloud.trunks.values())
        .cloned()
}

/// A parent is bound only once it has its trunk.
fn create_trunk(world: &mut World) {
    if world.server.cloud.trunks.len() >= 2 {
        return;
    }
    let Some(port) = users::draft_any_port(world) else {
        return;
    };
    let host = if world.rng.bool() {
        Some(HERE)
    } else {
        port.host
    };
    let number = port.number;
    world.server.create_port(Port {
        is_guest: true,
        host: None,
        ..port
    });
    world.server.create_trunk(number);
    world.server.edit_port(number, |port| port.host = host);
    users::bring_up(world, number);
}

/// The guest goes first, and its port with the trunk.
fn delete_trunk(world: &mut World) {
    let Some(Trunk { parent, .. }) = any_trunk(world) else {
        return;
    };
    world.unplug(parent);
    users::unbind(world, parent);
    world.server.delete_trunk(parent);
    world.server.edit_port(parent, |port| port.deleted = true);
    world.exercise("a deleted trunk");
}

/// A port that has been a subport before if there is one, and so perhaps of another trunk or tag.
fn add_subport(world: &mut World) {
    let Some(trunk) = any_trunk(world) else {
        return;
    };
    let free = TAGS
        .iter()
        .filter(|&tag| trunk.subports.values().all(|used| used != tag));
    let Some(&tag) = world.rng.choice(Vec::from_iter(free)) else {
        return;
    };
    let cloud = &world.server.cloud;
    let is_spare =
        |port: &&Port| port.is_subport && !port.deleted && cloud.trunk_of(port.number).is_none();
    let spare = world
        .rng
        .choice(Vec::from_iter(cloud.ports.values().filter(is_spare)));
    let number = if let Some(&Port { number, .. }) = spare {
        world.exercise("a subport that is added again");
        // It may have been running on another host.
        world.record.replugged.insert(number);
        number
    } else if let Some(port) = users::draft_any_port(world) {
        let number = port.number;
        world.server.create_port(Port {
            is_guest: true,
            is_subport: true,
            host: None,
            ..port
        });
        number
    } else {
        return;
    };
    world.server.add_subport(trunk.parent, number, tag);
    users::bring_up(world, trunk.parent);
}

pub fn remove_subport(world: &mut World) {
    if let Some(trunk) = any_trunk(world)
        && let Some(&port) = world.rng.choice(trunk.subports.keys())
    {
        world.server.remove_subport(trunk.parent, port);
        world.record.replugged.insert(port);
        world.exercise("a removed subport");
    }
}

/// What the agent of another host does for a trunk there.
pub fn bring_up_subports(world: &mut World, parent: u64, host: Host) {
    let Some(trunk) = world.server.cloud.trunks.get(&parent).cloned() else {
        return;
    };
    for number in trunk.subports.into_keys() {
        world
            .server
            .edit_port(number, |port| port.host = Some(host));
        world.server.edit_port(number, |port| port.active = true);
    }
}

fn end_name(prefix: &str, port: &Port) -> String {
    format!("{prefix}{:.11}", port.id().to_string())
}

fn retag_end(world: &mut World) {
    let prefix = ["tpi-", "tpt-", "spi-", "spt-"][world.rng.usize(..4)];
    let ends = (world.server.cloud.ports.values()).filter_map(|port| {
        Some((
            port.number,
            world.database.find("Port", &end_name(prefix, port))?,
        ))
    });
    let Some((number, row)) = world.rng.choice(Vec::from_iter(ends)) else {
        return;
    };
    // On a trunk bridge, a tag that two ends share would join their networks, past any flow.
    let tag = if prefix.ends_with("t-") {
        200 + number as i64
    } else {
        world.rng.i64(1..=4)
    };
    tracing::info!("by hand: the {prefix} end of port {number} gets tag {tag}");
    world.database.set(row, "tag", [Atom::Number(tag)]);
    world.database.set(row, "vlan_mode", []);
    world.database.set(row, "trunks", []);
    world.record.meddling.retagged.insert(number);
    world.record.replugged.insert(number);
    world.exercise("a trunk's end retagged by hand");
    world.database_changed();
}

/// Each port of a trunk here has its patch pair and tag, no other end is left, and the status is right.
pub fn check(world: &World) -> Result<(), String> {
    let (cloud, prober) = (&world.server.cloud, Prober::new(world, &world.switch));
    let policy = Policy::of(cloud);
    let (mut expected, mut ends) = (BTreeMap::new(), BTreeSet::new());
    for (&parent, trunk) in &cloud.trunks {
        if !prober.devices.contains_key(&parent) {
            continue;
        }
        expected.insert(parent, Carriage { parent, tag: 0 });
        ends.extend(["tpi-", "tpt-"].map(|prefix| end_name(prefix, prober.port(parent))));
        let mut status = Status::Active;
        for (&number, &tag) in &trunk.subports {
            let port = prober.port(number);
            if port.garbled {
                status = Status::Degraded;
            } else if policy.belongs_here(parent) && port.host.is_some() {
                expected.insert(number, Carriage { parent, tag });
                ends.extend(["spi-", "spt-"].map(|prefix| end_name(prefix, port)));
                world.exercise("a wired subport");
                if port.network != prober.port(parent).network && policy.opens(number) {
                    world.exercise("a subport on another network than its parent");
                }
            }
        }
        let parent = prober.port(parent);
        if parent.host != Some(HERE) || parent.garbled {
            continue;
        }
        if trunk.status != status {
            return Err(format!(
                "the status should be {status:?}, yet the server has {trunk:?}"
            ));
        }
        if status == Status::Active {
            world.exercise("an active trunk");
        }
        let mut subports = trunk.subports.keys().map(|&number| prober.port(number));
        if let Some(port) = subports.find(|port| port.host != Some(HERE) && !port.garbled)
            && !parent.is_leaving()
        {
            return Err(format!(
                "its parent is here, yet subport {} is bound to {:?}",
                port.number, port.host
            ));
        }
    }
    if prober.trunked != expected {
        return Err(format!(
            "the trunks carry {:?}, not {expected:?}",
            prober.trunked
        ));
    }
    let rows = world.database.rows_of("Port").into_iter();
    let names = rows.map(|row| world.database.text(row, "name").to_owned());
    let found =
        BTreeSet::from_iter(names.filter(|name| name.starts_with("tp") || name.starts_with("sp")));
    if found != ends {
        return Err(format!("the trunks' ends are {found:?}, not {ends:?}"));
    }
    Ok(())
}

/// Any fault excuses the agent from these two, so no seed can ask for them.
#[test]
fn a_trunk_goes_down_with_its_guest_and_its_bridge_goes_with_the_trunk() {
    let a_while = Duration::from_secs(20);
    let mut world = World::with_one_guest(1, Setup::new(Driver::Native, true));
    world
        .server
        .create_port(Port::new(2, 0, [10, 0, 0, 3].into(), HERE));
    world.server.create_trunk(2);
    let bridge = world.server.cloud.trunks[&2].bridge();
    world.plug(2, true);
    world.run(a_while);
    assert_eq!(world.server.cloud.trunks[&2].status, Status::Active);

    world.database.delete("Port", &world.name_of(2).unwrap());
    world.database_changed();
    world.run(a_while);
    assert_eq!(world.server.cloud.trunks[&2].status, Status::Down);
    assert!(world.database.find("Bridge", &bridge).is_some());

    world.server.delete_trunk(2);
    world.run(a_while);
    assert_eq!(world.database.find("Bridge", &bridge), None);
}
