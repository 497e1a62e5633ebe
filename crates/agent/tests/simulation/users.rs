//! What tenants, Nova and the other hosts do.

use std::net::Ipv4Addr;

use crate::models::cloud::{GROUPS, HERE, Host, Migration, Port, Remote, Rule, SegmentType, twin};
use crate::probe::spare_address;
use crate::trunks;
use crate::world::World;

pub type Deed = fn(&mut World);

/// How many ports there are at most. Their addresses are used again.
const ADDRESSES: u8 = 8;
pub const OTHER_HOSTS: [Host; 2] = [Host(2), Host(3)];

/// These never allow anything new.
pub const REVOCATIONS: &[Deed] = &[
    delete_rule,
    delete_rule,
    delete_port,
    |world| edit(world, |port, _| port.admin_up = false),
    |world| edit(world, |port, _| port.pair = None),
    |world| edit(world, |port, _| port.port_security = true),
    |world| {
        edit(world, |port, rng| {
            _ = port.groups.remove(&rng.usize(..GROUPS))
        })
    },
    |world| {
        if let Some(port) = any_movable_port(world) {
            unbind(world, port.number);
        }
    },
    |world| list_address(world, false),
    |world| world.server.touch_group(world.rng.usize(..GROUPS)),
];

pub const OTHER_DEEDS: &[Deed] = &[
    boot,
    boot,
    add_rule,
    add_rule,
    migrate,
    migrate,
    rebind,
    bind_anew,
    renumber,
    plug,
    plug,
    reboot,
    |world| {
        any_guest(world)
            .into_iter()
            .for_each(|number| world.unplug(number))
    },
    |world| {
        edit(world, |port, _| {
            (port.admin_up, port.garbled) = (true, false)
        })
    },
    |world| {
        edit(world, |port, rng| {
            (port.admin_up, port.garbled) = (true, rng.u8(..3) == 0)
        })
    },
    |world| {
        edit(world, |port, _| {
            port.pair = Some(spare_address(port)).filter(|_| port.port_security)
        })
    },
    |world| {
        edit(world, |port, rng| {
            port.groups
                .extend(port.port_security.then(|| rng.usize(..GROUPS)))
        })
    },
    |world| {
        edit(world, |port, _| {
            (port.port_security, port.pair, port.groups) = (false, None, [].into())
        })
    },
    |world| {
        edit(world, |port, rng| {
            (port.port_security, port.groups) = (true, [rng.usize(..GROUPS)].into())
        })
    },
    remote_port_comes_up,
    remote_port_goes_down,
    |world| list_address(world, true),
    |world| world.server.set_endpoint(Host(4), world.rng.bool()),
];

pub fn any_port(world: &mut World) -> Option<Port> {
    let ports = world
        .server
        .cloud
        .ports
        .values()
        .filter(|port| !port.deleted);
    world.rng.choice(Vec::from_iter(ports)).cloned()
}

/// A subport goes where its parent does, and a router is on every host.
fn any_movable_port(world: &mut World) -> Option<Port> {
    any_port(world).filter(|port| !port.is_subport && !port.is_router)
}

pub fn unbind(world: &mut World, number: u64) {
    world.server.edit_port(number, |port| {
        port.host = None;
        port.migration = None;
    });
}

pub fn any_guest(world: &mut World) -> Option<u64> {
    world.rng.choice(world.guests.values()).copied()
}

fn any_address(world: &mut World) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, world.rng.u8(1..=ADDRESSES))
}

fn any_host(world: &mut World) -> Host {
    if world.rng.bool() {
        HERE
    } else {
        OTHER_HOSTS[world.rng.usize(..2)]
    }
}

fn edit(world: &mut World, change: fn(&mut Port, &mut fastrand::Rng)) {
    if let Some(port) = any_port(world) {
        world
            .server
            .edit_port(port.number, |port| change(port, &mut world.rng));
    }
}

pub fn boot(world: &mut World) {
    let address = any_address(world);
    if let Some(port) = draft_port(world, address) {
        let number = port.number;
        world.server.create_port(port);
        bring_up(world, number);
    }
}

/// A port that is yet to be created, with any free address.
pub fn draft_any_port(world: &mut World) -> Option<Port> {
    (1..=ADDRESSES).find_map(|last| draft_port(world, Ipv4Addr::new(10, 0, 0, last)))
}

fn draft_port(world: &mut World, address: Ipv4Addr) -> Option<Port> {
    let ports = &world.server.cloud.ports;
    let number = ports.keys().last().map_or(1, |last| last + 1);
    if let Some(holder) = ports.values().find(|port| port.address == address) {
        if !holder.deleted || world.name_of(holder.number).is_some() {
            return None;
        }
        world.server.cloud.ports.remove(&holder.number.clone());
    }
    let network = [0, 0, 1, 1, 1, 2][world.rng.usize(..6)];
    let mut port = Port::new(number, network, address, any_host(world));
    (port.is_guest, port.admin_up) = (world.chance(0.9), world.chance(0.9));
    port.has_ipv6 = world.setup.features.ipv6 && world.chance(0.85);
    port.port_security = port.is_guest && world.chance(0.85);
    port.groups = (0..GROUPS)
        .filter(|_| port.port_security && world.rng.bool())
        .collect();
    Some(port)
}

/// The host that a port is bound to plugs it.
pub fn bring_up(world: &mut World, number: u64) {
    let delay = world.up_to(500);
    world.after(delay, move |world| {
        match world
            .server
            .cloud
            .ports
            .get(&number)
            .and_then(|port| port.host)
        {
            Some(HERE) if world.name_of(number).is_none() => plug_either_way(world, number),
            Some(HERE) | None => {}
            Some(host) => {
                world.server.edit_port(number, |port| port.active = true);
                trunks::bring_up_subports(world, number, host);
            }
        }
    });
}

pub fn plug_either_way(world: &mut World, number: u64) {
    let isolated = world.chance(0.75);
    world.plug(number, isolated);
}

/// Mostly a port that belongs here, and now and then one that never did.
fn plug(world: &mut World) {
    if let Some(port) = any_port(world).filter(|port| port.host == Some(HERE) || world.chance(0.3))
    {
        plug_either_way(world, port.number);
    }
}

fn reboot(world: &mut World) {
    let Some(number) = any_guest(world) else {
        return;
    };
    let delay = world.up_to(1000);
    if world.rng.bool() {
        world.unplug(number);
        world.after(delay, move |world| plug_either_way(world, number));
    } else {
        world.set_device(number, false);
        world.after(delay, move |world| world.set_device(number, true));
    }
}

fn remote_port_comes_up(world: &mut World) {
    if let Some(port) = any_port(world).filter(|port| port.host != Some(HERE)) {
        world
            .server
            .edit_port(port.number, |port| port.active = port.host.is_some());
    }
}

fn remote_port_goes_down(world: &mut World) {
    let ports = world.server.cloud.ports.values();
    let remote = ports.filter(|port| port.active_on().is_some_and(|host| host != HERE));
    if let Some(number) = world
        .rng
        .choice(Vec::from_iter(remote.map(|port| port.number)))
    {
        world.server.edit_port(number, |port| port.active = false);
    }
}

fn delete_port(world: &mut World) {
    let Some(Port { number, .. }) = any_port(world) else {
        return;
    };
    if world.server.cloud.trunk_of(number).is_none() {
        world.server.edit_port(number, |port| port.deleted = true);
    }
}

/// An evacuation, which leaves the guest plugged on its old host.
fn rebind(world: &mut World) {
    let Some(Port { number, .. }) = any_movable_port(world) else {
        return;
    };
    let host = any_host(world);
    world.server.edit_port(number, |port| {
        (port.host, port.migration) = (Some(host), None)
    });
    bring_up(world, number);
}

/// What any change of a binding's profile does.
fn bind_anew(world: &mut World) {
    let Some(Port { number, .. }) = any_port(world).filter(|port| !port.is_router) else {
        return;
    };
    world.server.edit_port(number, |port| {
        (port.being_bound, port.active) = (true, false)
    });
    world
        .server
        .edit_port(number, |port| port.being_bound = false);
    bring_up(world, number);
}

/// Takes a live migration one of Nova's steps further, and perhaps soon the next.
fn migrate(world: &mut World) {
    if let Some(port) = any_movable_port(world).filter(|port| port.is_guest) {
        go_on_migrating(world, port.number);
    }
}

pub fn go_on_migrating(world: &mut World, number: u64) {
    let Some(&Port {
        host: Some(host),
        migration,
        active,
        ..
    }) = world.server.cloud.ports.get(&number)
    else {
        return;
    };
    match migration {
        None if !active => return,
        None => {
            let target = if host == HERE {
                OTHER_HOSTS[world.rng.usize(..2)]
            } else {
                HERE
            };
            world
                .server
                .edit_port(number, |port| port.migration = Some(Migration::To(target)));
            if target == HERE {
                // os-vif makes the row, and libvirt the tap once Nova has heard that the port is up.
                plug_either_way(world, number);
                world.set_device(number, false);
                let delay = world.up_to(2000);
                world.after(delay, move |world| world.set_device(number, true));
            }
        }
        Some(Migration::To(target)) if world.chance(0.8) => {
            world.server.edit_port(number, |port| {
                (port.host, port.migration) = (Some(target), Some(Migration::From(host)))
            });
            bring_up(world, number);
        }
        Some(Migration::To(left) | Migration::From(left)) => {
            if left == HERE {
                world.unplug(number);
            }
            world.server.edit_port(number, |port| port.migration = None);
            return bring_up(world, number);
        }
    }
    if world.chance(0.8) {
        let delay = world.up_to(3000);
        world.after(delay, move |world| go_on_migrating(world, number));
    }
}

pub fn add_rule(world: &mut World) {
    let remote = match world.rng.u8(..6) {
        0 | 1 => Remote::Anywhere,
        2 => Remote::Prefix(any_address(world), world.rng.u8(30..=32)),
        3 => Remote::AddressGroup,
        _ => Remote::Group(world.rng.usize(..GROUPS)),
    };
    let ports = [None, Some((22, 22)), Some((80, 80)), Some((20, 23))][world.rng.usize(..4)];
    world.server.add_rule(Rule {
        group: world.rng.usize(..GROUPS),
        ingress: world.rng.bool(),
        is_ipv6: world.setup.features.ipv6 && world.rng.bool(),
        ports,
        remote,
    });
}

fn delete_rule(world: &mut World) {
    if let Some(&rule) = world.rng.choice(world.server.cloud.rules.keys()) {
        world.server.delete_rule(rule);
    }
}

fn list_address(world: &mut World, listed: bool) {
    let address = any_address(world);
    if world.setup.features.ipv6 && world.rng.bool() {
        world.server.set_listed(twin(address), listed);
    } else {
        world.server.set_listed(address.into(), listed);
    }
}

/// Only a VLAN network can change its segmentation id.
fn renumber(world: &mut World) {
    if let SegmentType::Vlan(vlan) = world.server.cloud.networks[0].segment_type {
        world.server.set_carrier(0, SegmentType::Vlan(vlan + 1));
    }
}
