//! What goes wrong.

use std::time::Duration;

use agent::Event;
use openflow::{Action, InstalledFlow, OfPort};

use crate::models::database::Atom;
use crate::models::switch::Kind;
use crate::users::{Deed, any_guest, plug_either_way};
use crate::world::{BridgeDefect, Service, Weather, World};

pub const FAULTS: &[Deed] = &[
    |world| outage(world, Service::Broker),
    |world| outage(world, Service::Database),
    |world| outage(world, Service::OpenFlow),
    kill,
    |world| {
        world.stop_agent();
        kill(world);
    },
    turn_over,
    restart_switch,
    |world| {
        let defect =
            [BridgeDefect::DoesNotConnect, BridgeDefect::RejectsFlows][world.rng.usize(..2)];
        world.set_bridge_defect(Some(defect));
        // What needs new flows there is cut off meanwhile.
        world.record.writes_failed = true;
        let span = world.up_to(60_000);
        world.after(span, |world| world.set_bridge_defect(None));
    },
    reboot_host,
    |world| world.switch.reuses_ofports ^= true,
    |world| world.server.standing = Some("revived"),
];

pub const MEDDLING: &[Deed] = &[
    edit_flows,
    edit_flows,
    pause,
    retag,
    delete_link,
    remake_bridge,
    flush_netfilter,
];

pub fn remake_bridge(world: &mut World) {
    tracing::info!("by hand: the physical bridge is made anew");
    world.record.switch_upset = true;
    world.create_physical_bridge();
}

pub fn flush_netfilter(world: &mut World) {
    tracing::info!("by hand: a chain or a set is flushed");
    world.record.meddling.iptables = true;
    world.iptables.flush_one(&mut world.rng);
}

/// Most kinds of trouble are absent from any one spell, so that none hides another.
pub fn weather(rng: &mut fastrand::Rng) -> Weather {
    let mut sometimes = |chance| if rng.u8(..4) == 0 { chance } else { 0.0 };
    Weather {
        slow: sometimes(0.2),
        lost: sometimes(0.15),
        repeated: sometimes(0.3),
        reordered: sometimes(0.3),
        failed_calls: sometimes(0.25),
        rejected_bundles: sometimes(0.2),
        refused_meters: sometimes(0.5),
        failed_iptables: sometimes(0.1),
        server_is_down: false,
        server_is_silent: false,
    }
}

fn outage(world: &mut World, service: Service) {
    let span = world.up_to(20_000);
    world.outage(service, span);
}

fn kill(world: &mut World) {
    world.kill_agent();
    let delay = world.up_to(5000);
    world.after(delay, World::start_agent);
}

/// The next agent finds the old flows and no record of their VLANs, and so deals those out anew.
fn turn_over(world: &mut World) {
    kill(world);
    for number in Vec::from_iter(world.guests.values().copied()) {
        world.unplug(number);
        let delay = world.up_to(10_000);
        world.after(delay, move |world| plug_either_way(world, number));
    }
}

fn restart_switch(world: &mut World) {
    world.stop_switch();
    let delay = world.up_to(5000);
    world.after(delay, World::start_switch);
}

/// The guests come back one by one, on their old rows or on new ones.
pub fn reboot_host(world: &mut World) {
    world.lose_power();
    let off = Duration::from_secs(3);
    for service in [World::start_switch, World::start_agent] {
        let delay = off + world.up_to(3000);
        world.after(delay, service);
    }
    for number in Vec::from_iter(world.guests.values().copied()) {
        let delay = off + world.up_to(10_000);
        world.after(delay, move |world| match world.rng.bool() {
            true => world.set_device(number, true),
            false => plug_either_way(world, number),
        });
    }
}

/// Deletes or changes one flow, a table or a whole bridge.
pub fn edit_flows(world: &mut World) {
    let bridges = world.switch.bridges.values_mut();
    let managed = bridges.filter(|bridge| !bridge.name.starts_with("tbr-"));
    let Some(bridge) = world.rng.choice(Vec::from_iter(managed)) else {
        return;
    };
    let Some(chosen) = world
        .rng
        .choice(Vec::from_iter(bridge.flows.iter().cloned()))
    else {
        return;
    };
    let (reach, fate) = (world.rng.u8(..4), world.rng.u8(..4));
    let is_hit = |found: &&InstalledFlow| match reach {
        0 => true,
        1 => found.flow.key.table == chosen.flow.key.table,
        _ => **found == chosen,
    };
    for mut found in Vec::from_iter(bridge.flows.iter().filter(is_hit).cloned()) {
        let key = found.flow.key.clone();
        found.flow.actions = Vec::from_iter((fate == 0).then_some(Action::Output(OfPort::NORMAL)));
        found.cookie = if world.rng.bool() { found.cookie } else { 0 };
        // Learned flows are the switch's own, and are not put right.
        let new = Some(found).filter(|found| reach > 1 && fate < 2 && found.hard_timeout == 0);
        tracing::trace!("by hand: {key:?} becomes {new:?}");
        let old = bridge.flows.put(&key, new);
        world
            .record
            .meddling
            .flows
            .entry((bridge.name.clone(), key))
            .or_insert(old);
    }
    tracing::info!(
        "by hand on {}: reach {reach} and fate {fate} for {}",
        bridge.name,
        chosen.flow
    );
    (world.record.switch_upset, world.record.changed) = (true, true);
    let name = bridge.name.clone();
    world.flows_disturbed(&name, chosen);
}

fn pause(world: &mut World) {
    let span = world.up_to(60_000);
    if world.process.is_some() {
        world.tell(Event::Pause(span));
    }
}

pub fn retag(world: &mut World) {
    let Some(number) = any_guest(world) else {
        return;
    };
    // A trunk's guest is not the agent's to tag.
    if world.server.cloud.trunks.contains_key(&number) {
        return;
    }
    let row = world
        .database
        .find("Port", &world.name_of(number).unwrap())
        .unwrap();
    let tag = world.rng.i64(1..=4);
    tracing::info!("by hand: port {number} gets tag {tag}");
    world.database.set(row, "tag", [Atom::Number(tag)]);
    world.database.set(row, "vlan_mode", []);
    world.database.set(row, "trunks", []);
    world.record.meddling.retagged.insert(number);
    world.record.replugged.insert(number);
    world.database_changed();
}

pub fn delete_link(world: &mut World) {
    let ports = world
        .switch
        .bridges
        .values()
        .flat_map(|bridge| bridge.ports.values());
    let links = ports.filter(|port| !matches!(port.kind, Kind::Device(_)));
    let Some(name) = world
        .rng
        .choice(Vec::from_iter(links.map(|port| port.name.clone())))
    else {
        return;
    };
    tracing::info!("by hand: {name} is deleted");
    world.database.delete("Port", &name);
    world.record.switch_upset = true;
    world.reconfigure();
}
