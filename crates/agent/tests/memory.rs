//! The agent's memory follows its own host, and not the age of the cloud.
//!
//! This counts the live bytes of the whole process, so it has a test binary to itself.

#![allow(
    dead_code,
    unused_imports,
    reason = "the simulation's world can do more than is needed here"
)]

#[path = "simulation/models/mod.rs"]
mod models;
#[path = "simulation/world/mod.rs"]
mod world;

use std::alloc::System;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use agent::{Event, ServerEvent};
use model::{FdbEntries, FdbEntry, Known, NetworkId, Port, PortId, SegmentType, TunnelType};
use models::cloud::{self, Host};
use neutron::{Body, Notification, Object, Objects, ResourceType};
use openflow::Field;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use world::{Driver, INTEGRATION, Setup, TUNNELS, World};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const PORTS: u64 = 1_000_000;
/// How many exist at a time.
const POPULATION: u64 = 2000;
/// One in this many is on the local guest's network, and in the group that its rule names.
const NEIGHBOURS: u64 = 500;
const PORTS_PER_STEP: u64 = 250;
const SAMPLE: u64 = PORTS / 10;
/// B-trees vary by a few nodes. One id kept for each neighbour would be more than this.
const TOLERANCE: usize = 16 << 10;

fn live_bytes() -> usize {
    let stats = HEAP.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

fn address(number: u64) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a80_0000 + number as u32)
}

/// Other hosts' ports, as the agent hears of them. Reading a million from JSON would take minutes.
struct Churn {
    world: World,
    neighbour: Port,
    stranger: Port,
}

impl Churn {
    fn new() -> Self {
        let world = World::with_one_guest(1, Setup::new(Driver::Native, true));
        let template = |network, group| {
            let port = cloud::Port {
                groups: [group].into(),
                active: true,
                ..cloud::Port::new(0, network, address(0), Host(2))
            };
            let list =
                serde_json::value::to_raw_value(&[world.server.cloud.port_object(&port)]).unwrap();
            match &Objects::read(ResourceType::Port, &list).unwrap().0[0].body {
                Body::Port(Known::Is(port)) => Port::clone(port),
                other => panic!("{other:?} is no port"),
            }
        };
        Self {
            neighbour: template(0, 1),
            stranger: template(1, 2),
            world,
        }
    }

    fn hear(&mut self, notification: Notification) {
        self.world
            .tell(Event::Server(ServerEvent::Notified(notification, None)));
    }

    fn push(&mut self, numbers: Range<u64>, exists: bool, revision: u64) {
        let object = |number: u64| {
            let id = models::uuid(0x9, number);
            let port = exists.then(|| {
                let mut port = if is_neighbour(number) {
                    &self.neighbour
                } else {
                    &self.stranger
                }
                .clone();
                (port.id, port.mac, port.fixed_ips) =
                    (PortId(id), mac(number), vec![address(number).into()].into());
                Known::Is(port.into())
            });
            let (version, body) = (
                cloud::version(ResourceType::Port),
                Body::Port(port.unwrap_or(Known::Absent)),
            );
            Object {
                id,
                version,
                revision,
                body,
            }
        };
        self.hear(Notification::Push(Objects(numbers.map(object).collect())));
    }

    fn set(&mut self, numbers: Range<u64>, exists: bool) {
        self.push(numbers.clone(), exists, 1);
        let mut networks = Vec::from_iter((0..2).map(|network| FdbEntries {
            network: NetworkId(cloud::network_id(network)),
            segment_type: SegmentType::Tunnel {
                kind: TunnelType::Vxlan,
                key: 1 + network as u32,
            },
            entries: Vec::new(),
        }));
        for number in numbers {
            let station = FdbEntry::Unicast(mac(number), address(number).into());
            networks[usize::from(!is_neighbour(number))]
                .entries
                .push((Host(2).address(), station));
        }
        self.hear(if exists {
            Notification::FdbAdd(networks)
        } else {
            Notification::FdbRemove(networks)
        });
    }

    /// Whether the firewall admits the port, and whether the tunnel bridge answers for it.
    fn flows_for(&self, number: u64) -> [bool; 2] {
        [(INTEGRATION, Field::Ipv4Src), (TUNNELS, Field::ArpTpa)].map(|(bridge, field)| {
            let mut flows = self.world.switch.bridges[bridge].flows.iter();
            flows.any(|found| {
                found.flow.key.matches.get_exact(field) == Some(address(number).to_bits().into())
            })
        })
    }

    fn rest(&mut self) {
        self.world.run(Duration::from_secs(10));
        self.world.record = Default::default();
    }
}

fn mac(number: u64) -> model::MacAddr {
    let [.., a, b, c] = number.to_be_bytes();
    [0xfa, 0x17, 0, a, b, c].into()
}

fn is_neighbour(number: u64) -> bool {
    number.is_multiple_of(NEIGHBOURS)
}

/// One test, since each part counts the whole heap.
#[test]
fn memory_is_flat_as_ports_come_and_go() {
    let mut churn = Churn::new();
    churn_ports_of_other_hosts(&mut churn);
    churn_local_ports(&mut churn.world);
}

/// The bounded record of recent ids is full by now, and that of removed ports after one round.
fn churn_local_ports(world: &mut World) {
    const GUESTS: u64 = 250;
    // The model switch keeps each ofport that it has given out.
    world.switch.reuses_ofports = true;
    let mut samples = Vec::with_capacity(4);
    for number in 2..=2 * GUESTS {
        world.boot(number, 0);
        world.run(Duration::from_secs(1));
        assert!(world.server.cloud.ports[&number].active);
        world.unplug(number);
        world.server.edit_port(number, |port| port.deleted = true);
        world.run(Duration::from_secs(1));
        world.server.cloud.ports.remove(&number);
        (world.record, world.answered_for) = Default::default();
        world.process.as_mut().unwrap().heard_of.clear();
        if number.is_multiple_of(GUESTS) {
            samples.push(live_bytes());
        }
    }
    assert!(
        samples[1] < samples[0] + TOLERANCE,
        "memory grows with each {GUESTS} guests: {samples:?}"
    );
}

fn churn_ports_of_other_hosts(churn: &mut Churn) {
    let mut samples = Vec::with_capacity(16);
    let at_start = live_bytes();
    churn.set(0..POPULATION, true);
    for first in (0..PORTS).step_by(PORTS_PER_STEP as usize) {
        let end = first + PORTS_PER_STEP;
        churn.set(first + POPULATION..end + POPULATION, true);
        churn.set(first..end, false);
        churn.world.run(Duration::from_millis(20));
        if end.is_multiple_of(SAMPLE) {
            churn.rest();
            samples.push(live_bytes());
        }
    }
    println!("live bytes: {at_start} at the start, then after each {SAMPLE} ports {samples:?}");
    assert!(
        samples.iter().all(|bytes| *bytes < samples[0] + TOLERANCE),
        "memory grows: {samples:?}"
    );

    let deleted = PORTS - NEIGHBOURS;
    assert_eq!(churn.flows_for(PORTS), [true; 2], "a neighbour that exists");
    assert_eq!(churn.flows_for(deleted), [false; 2], "a deleted neighbour");
    churn.push(deleted..deleted + 1, true, 2);
    churn.rest();
    assert_eq!(
        churn.flows_for(deleted),
        [false; 2],
        "a late update brought a deleted port back"
    );
}
