//! QoS: what operators and hands do, and what the switch must then hold.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::num::NonZeroU32;

use openflow::{Field, Meter, MeterUnit};
use ovsdb::Uuid;

use crate::models::cloud::SegmentType;
use crate::models::database::{Atom, Database};
use crate::models::qos::{Limit, Limits, QosPolicy};
use crate::policy::Policy;
use crate::probe::{Content, Exit, Origin, Prober};
use crate::users::{Deed, any_port};
use crate::world::{INTEGRATION, UPLINK, World};

pub const EXERCISES: &[&str] = &[
    "a packet-rate meter",
    "a bandwidth meter",
    "a changed meter",
    "a deleted meter",
    "a refused meter",
    "a meter changed by hand",
    "a meter deleted by hand",
    "a QoS row changed by hand",
    "policing",
    "an ingress queue",
    "a minimum bandwidth",
    "a DSCP mark",
    "a network's QoS policy",
    "a deleted QoS policy",
];

pub const DEEDS: &[Deed] = &[
    edit_policy,
    edit_policy,
    attach_to_port,
    attach_to_network,
    replace_policy,
];

pub const MEDDLING: &[Deed] = &[
    change_meter,
    delete_meter,
    change_policing,
    detach_qos,
    detach_queues,
    change_queue,
];

pub fn begin(world: &mut World) {
    for deed in [create_policy, attach_to_network, attach_to_port] {
        for _ in 0..3 {
            deed(world);
        }
    }
}

fn any_limit(rng: &mut fastrand::Rng) -> Option<Limit> {
    let limit = Limit {
        rate: 5 * rng.u32(1..10_000),
        burst: if rng.bool() { rng.u32(1..10_000) } else { 0 },
    };
    rng.bool().then_some(limit)
}

/// Adds, changes or deletes one of the six rules.
fn set_rule(policy: &mut QosPolicy, rule: u8, rng: &mut fastrand::Rng) {
    match rule {
        0 => policy.egress.bandwidth = any_limit(rng),
        1 => policy.ingress.bandwidth = any_limit(rng),
        2 => policy.egress.packets = any_limit(rng),
        3 => policy.ingress.packets = any_limit(rng),
        4 => policy.dscp = rng.bool().then(|| 8 * rng.u8(1..8)),
        _ => policy.minimum_kbps = rng.bool().then(|| rng.u32(1..10_000)),
    }
}

fn any_policy(world: &mut World) -> u64 {
    let policies = world.server.cloud.qos_policies.keys();
    *world.rng.choice(policies).unwrap()
}

fn create_policy(world: &mut World) {
    let mut policy = QosPolicy::default();
    for rule in 0..6 {
        set_rule(&mut policy, rule, &mut world.rng);
    }
    world.server.create_qos_policy(policy);
}

pub fn edit_policy(world: &mut World) {
    let (number, rule) = (any_policy(world), world.rng.u8(..6));
    (world.server).edit_qos_policy(number, |policy| set_rule(policy, rule, &mut world.rng));
}

fn replace_policy(world: &mut World) {
    let number = any_policy(world);
    world.server.delete_qos_policy(number);
    world.exercise("a deleted QoS policy");
    create_policy(world);
}

fn attach_to_port(world: &mut World) {
    let policy = world.chance(0.8).then(|| any_policy(world));
    if let Some(port) = any_port(world) {
        (world.server).edit_port(port.number, |port| port.qos_policy = policy);
    }
}

fn attach_to_network(world: &mut World) {
    let policy = world.chance(0.7).then(|| any_policy(world));
    let network = world.rng.usize(..world.server.cloud.networks.len());
    world.server.set_network_qos(network, policy);
}

/// The switch tells nobody.
fn change_meter(world: &mut World) {
    if let Some(bridge) = world.switch.bridges.get_mut(INTEGRATION)
        && let Some((id, meter)) = world.rng.choice(&mut bridge.meters)
    {
        tracing::info!("by hand: meter {id} gets another rate");
        meter.rate = NonZeroU32::MIN;
        world.exercise("a meter changed by hand");
    }
}

/// The switch tells only of the flows that go with it.
fn delete_meter(world: &mut World) {
    if let Some(bridge) = world.switch.bridges.get_mut(INTEGRATION)
        && let Some(&id) = world.rng.choice(bridge.meters.keys())
    {
        tracing::info!("by hand: meter {id} is deleted");
        for user in bridge.delete_meter(id) {
            world.flows_disturbed(INTEGRATION, user);
        }
        world.exercise("a meter deleted by hand");
    }
}

fn change_policing(world: &mut World) {
    let prober = Prober::new(world, &world.switch);
    let names = prober.guests.values().map(|(_, port)| &port.name);
    let rows = names
        .filter_map(|name| world.database.find("Interface", name))
        .collect();
    edit_row(world, rows, "ingress_policing_rate", Some(Atom::Number(1)));
}

fn detach_qos(world: &mut World) {
    let mut rows = world.database.rows_of("Port");
    rows.retain(|&port| !world.database.get(port, "qos").is_empty());
    edit_row(world, rows, "qos", None);
}

fn detach_queues(world: &mut World) {
    edit_row(world, world.database.rows_of("QoS"), "queues", None);
}

fn change_queue(world: &mut World) {
    let rate = Atom::Pair("max-rate".into(), "1".into());
    edit_row(
        world,
        world.database.rows_of("Queue"),
        "other_config",
        Some(rate),
    );
}

fn edit_row(world: &mut World, rows: Vec<Uuid>, column: &str, value: Option<Atom>) {
    if let Some(row) = world.rng.choice(rows) {
        tracing::info!("by hand: {column} of row {row} becomes {value:?}");
        world.database.set(row, column, value);
        world.exercise("a QoS row changed by hand");
        world.database_changed();
    }
}

/// Meters, rows and what a frame meets are as the server's present data says, with none left over.
pub fn check(world: &World) -> Result<(), String> {
    if !world.setup.options.plan.has_qos() {
        return Ok(());
    }
    let prober = Prober::new(world, &world.switch);
    let (cloud, policy) = (&world.server.cloud, Policy::of(&world.server.cloud));
    let mut policies = BTreeMap::new();
    for &number in prober.guests.keys().filter(|&&it| policy.opens(it)) {
        let port = prober.port(number);
        policies.insert(number, cloud.qos_of(port));
        if port.is_guest
            && port.qos_policy.is_none()
            && cloud.networks[port.network].qos_policy.is_some()
        {
            world.exercise("a network's QoS policy");
        }
    }
    let limits = policies.values().flat_map(|it| [it.egress, it.ingress]);
    let found = world.switch.bridges[INTEGRATION].meters.iter();
    let found = found.filter_map(|(id, meter)| (id.0 < plan::FIRST_PROBE_METER).then_some(*meter));
    expect("the meters", sorted(found), meters(world, limits))?;
    check_rows(&prober, &policies)?;
    check_frames(&prober, &policies)
}

fn expect<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<(), String> {
    if found == expected {
        return Ok(());
    }
    Err(format!(
        "QoS is wrong in {what}: {found:?}, not {expected:?}"
    ))
}

fn sorted(meters: impl IntoIterator<Item = Meter>) -> Vec<Meter> {
    let mut meters = Vec::from_iter(meters);
    meters.sort_by_key(|meter| (meter.unit, meter.rate, meter.burst));
    meters
}

fn meters(world: &World, limits: impl IntoIterator<Item = Limits>) -> Vec<Meter> {
    let meter = |unit, scale: u32, limit: Limit| Meter {
        unit,
        rate: NonZeroU32::new(scale * limit.rate).unwrap(),
        burst: NonZeroU32::new(scale * limit.burst),
    };
    let mut meters = Vec::new();
    for Limits { bandwidth, packets } in limits {
        meters.extend(packets.map(|limit| meter(MeterUnit::Packets, 1000, limit)));
        if world.setup.options.plan.qos_meter_bandwidth {
            meters.extend(bandwidth.map(|limit| meter(MeterUnit::Kilobits, 1, limit)));
        }
    }
    sorted(meters)
}

fn bits(kilobits: u32) -> u64 {
    1000 * u64::from(kilobits)
}

/// One setting of each of a port's queues, by the queue's number.
fn queues(database: &Database, port: &str, key: &str) -> BTreeMap<i64, Option<u64>> {
    let setting = |queue: Uuid| database.value(queue, "other_config", key)?.parse().ok();
    let rows = database.children(database.find("Port", port).unwrap(), "qos");
    let atoms = rows.into_iter().flat_map(|qos| database.get(qos, "queues"));
    atoms
        .filter_map(|atom| match *atom {
            Atom::Queue(number, queue) => Some((number, setting(queue))),
            _ => None,
        })
        .collect()
}

fn check_rows(prober: &Prober<'_>, policies: &BTreeMap<u64, QosPolicy>) -> Result<(), String> {
    let (world, database) = (prober.world, &prober.world.database);
    let (mut ingress_queues, mut minimums) = (0, Vec::new());
    for (number, (_, port)) in &prober.guests {
        let mut policy = policies.get(number).copied().unwrap_or_default();
        if world.setup.options.plan.qos_meter_bandwidth {
            policy.egress.bandwidth = None;
            policy.ingress.bandwidth = None;
        }
        let interface = database.find("Interface", &port.name).unwrap();
        let policing = ["ingress_policing_rate", "ingress_policing_burst"]
            .map(|column| database.numbers(interface, column).next().unwrap_or(0));
        let expected = match policy.egress.bandwidth {
            None => [0, 0],
            Some(Limit { rate, burst: 0 }) => [rate, rate / 5 * 4],
            Some(Limit { rate, burst }) => [rate, burst],
        };
        let what = format!("the policing of port {number}");
        expect(&what, policing, expected.map(i64::from))?;
        if policing[0] > 0 {
            world.exercise("policing");
        }

        let limit = policy.ingress.bandwidth;
        let settings = [
            ("max-rate", limit.map(|limit| limit.rate)),
            ("burst", limit.map(|limit| limit.burst)),
        ];
        for (key, kilobits) in settings {
            let expected = BTreeMap::from_iter(kilobits.map(|it| (0, Some(bits(it)))));
            let what = format!("the {key} of port {number}'s queues");
            expect(&what, queues(database, &port.name, key), expected)?;
        }
        if limit.is_some() {
            ingress_queues += 1;
            world.exercise("an ingress queue");
        }

        let network = &world.server.cloud.networks[prober.port(*number).network];
        if !matches!(network.segment_type, SegmentType::Vxlan(_)) {
            minimums.extend(policy.minimum_kbps.map(|kbps| Some(bits(kbps))));
        }
    }
    let mut found = Vec::from_iter(queues(database, UPLINK, "min-rate").into_values());
    found.sort();
    minimums.sort();
    expect("the uplink's minimums", &found, &minimums)?;
    expect(
        "the numbers of QoS and Queue rows",
        ["QoS", "Queue"].map(|table| database.rows_of(table).len()),
        [minimums.len().min(1), minimums.len()].map(|count| count + ingress_queues),
    )
}

/// A frame meets its sender's meters and its addressee's once each, and has its sender's mark and queue.
fn check_frames(prober: &Prober<'_>, policies: &BTreeMap<u64, QosPolicy>) -> Result<(), String> {
    let world = prober.world;
    let networks = Policy::of(&world.server.cloud);
    let minimums = queues(&world.database, UPLINK, "min-rate");
    let policy_of = |number| policies.get(&number).copied().unwrap_or_default();
    for probe in prober.probes() {
        let Content::Tcp { to, .. } = probe.content else {
            continue;
        };
        let sender = match probe.origin {
            Origin::Guest(number) => policy_of(number),
            _ => QosPolicy::default(),
        };
        let mut limits = vec![sender.egress];
        if prober.network_of(&networks, probe.origin) == Some(prober.port(to).network) {
            limits.push(policy_of(to).ingress);
        }
        for (exit, packet) in prober.arrivals(probe) {
            let what = |part| format!("the {part} of {probe:?} at {exit:?}");
            let met = sorted(packet.meters.iter().copied());
            expect(&what("meters"), &met, &meters(world, limits.clone()))?;
            for meter in met {
                world.exercise(match meter.unit {
                    MeterUnit::Packets => "a packet-rate meter",
                    MeterUnit::Kilobits => "a bandwidth meter",
                });
            }
            let mark = packet.get(Field::IpDscp);
            expect(&what("DSCP mark"), mark, sender.dscp.unwrap_or(0).into())?;
            if mark > 0 {
                world.exercise("a DSCP mark");
            }
            match exit {
                Exit::Uplink(_) => {
                    let minimum = minimums.get(&packet.queue.into()).copied().flatten();
                    expect(&what("minimum"), minimum, sender.minimum_kbps.map(bits))?;
                    if minimum.is_some() {
                        world.exercise("a minimum bandwidth");
                    }
                }
                _ => expect(&what("queue"), packet.queue, 0)?,
            }
        }
    }
    Ok(())
}
