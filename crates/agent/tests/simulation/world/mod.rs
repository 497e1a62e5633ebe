//! The real agent among the models, in virtual time. All chance comes from one seed.

mod broker;
mod disk;
mod host;
mod meters;
mod process;
mod setup;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use disk::Disk;
use openflow::{FlowKey, InstalledFlow};
use process::Process;
pub use setup::{Driver, Features, Setup, qos_extension};

use crate::models::cloud::{HERE, Host, Port, Remote, Rule, SegmentType};
use crate::models::database::Database;
use crate::models::iptables::Iptables;
use crate::models::server::Server;
use crate::models::switch::Switch;

pub const INTEGRATION: &str = "br-int";
pub const TUNNELS: &str = "br-tun";
pub const PHYSICAL: &str = "br-phys";
pub const UPLINK: &str = "eth1";

thread_local! {
    /// The virtual time, for the trace.
    pub static CLOCK: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

type Happening = Box<dyn FnOnce(&mut World)>;

/// A connection. What travels on it stays in order, and is lost when it is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Link(u64);

/// The chances that something goes wrong, each from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub slow: f32,
    pub lost: f32,
    pub repeated: f32,
    pub reordered: f32,
    pub failed_calls: f32,
    pub rejected_bundles: f32,
    pub refused_meters: f32,
    pub failed_iptables: f32,
    pub server_is_down: bool,
    pub server_is_silent: bool,
}

/// What is wrong until a test mends it.
#[derive(Clone, Copy, Default)]
pub struct Defects {
    /// The broker refuses an answer with more objects than this, and nobody tells the caller.
    pub largest_answer: Option<usize>,
    /// The server fails on any pull that names this id.
    pub unpullable: Option<model::Uuid>,
    pub physical_bridge: Option<BridgeDefect>,
    /// How long the answer to a conntrack flush takes.
    pub flush_time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BridgeDefect {
    DoesNotConnect,
    RejectsFlows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    Broker,
    Database,
    OpenFlow,
}

/// What has been done by hand, for which the agent is not to blame.
#[derive(Default)]
pub struct Meddling {
    /// The flows as they were, until the agent writes them again.
    pub flows: BTreeMap<(String, FlowKey), Option<InstalledFlow>>,
    pub retagged: BTreeSet<u64>,
    pub iptables: bool,
}

/// What the checks need to know of the recent past.
#[derive(Default)]
pub struct Record {
    /// A packet may fare differently than before.
    pub changed: bool,
    /// The ports that the agent has just reported, and whether up.
    pub reported: Vec<(u64, bool)>,
    pub calls: Vec<(Duration, &'static str)>,
    pub saves: usize,
    pub flushed_zones: Vec<u16>,
    /// Why the agent would not run.
    pub refusal: Option<String>,
    /// Kept only once this is set.
    pub writes: Option<Vec<String>>,
    /// Something was lost without a sign, so only an audit will tell.
    pub needs_audit: bool,
    /// The switch, or this guest, was taken from under the agent, which hears of that late.
    pub switch_upset: bool,
    pub replugged: BTreeSet<u64>,
    /// The switch or iptables has refused something.
    pub writes_failed: bool,
    pub meddling: Meddling,
}

pub struct World {
    pub rng: fastrand::Rng,
    pub now: Duration,
    pub setup: Setup,
    pub weather: Weather,
    pub defects: Defects,
    pub record: Record,
    pub server: Server,
    pub database: Database,
    pub switch: Switch,
    pub iptables: Iptables,
    /// The number of the Neutron port behind each of the switch's guests.
    pub guests: BTreeMap<String, u64>,
    /// The switch's ports, by serial, for which the agent has had its first bundle in.
    pub answered_for: BTreeSet<u64>,
    pub process: Option<Process>,
    /// What this run has put to the test. The checks add to it too.
    pub exercised: RefCell<BTreeSet<&'static str>>,
    disk: Disk,
    /// How many outages each service is in.
    outages: BTreeMap<Service, u32>,
    /// When the last thing sent on each open link arrives.
    links: BTreeMap<Link, Duration>,
    /// No link is opened until what was under way on the cut ones has been dealt with.
    drained_at: Duration,
    reconfiguring: bool,
    boots: u64,
    /// No agent has started since the last boot.
    just_booted: bool,
    queue: BTreeMap<(Duration, u64), Happening>,
    serials: u64,
    origin: Instant,
}

impl World {
    /// A host with nothing but its physical bridge, and no agent yet.
    pub fn new(seed: u64, setup: Setup, server: Server) -> Self {
        let mut world = Self::from_parts(seed, setup, server);
        world.switch.create_device(UPLINK);
        world.create_physical_bridge();
        world
    }

    /// A converged host with one guest on a VXLAN network. Its rules admit the ports of group 1,
    /// and another host has one of those.
    pub fn with_one_guest(seed: u64, setup: Setup) -> Self {
        let mut server = Server::new(&[
            SegmentType::Vxlan(1),
            SegmentType::Vxlan(2),
            SegmentType::Vlan(7),
        ]);
        server.cloud.endpoints.insert(Host(2));
        server.add_rule(Rule {
            group: 0,
            ingress: true,
            is_ipv6: false,
            ports: None,
            remote: Remote::Group(1),
        });
        for (number, host) in [(0, HERE), (1, Host(2))] {
            let port = Port::new(number.into(), 0, [10, 0, 0, 1 + number].into(), host);
            server.create_port(Port {
                groups: [number.into()].into(),
                active: host != HERE,
                ..port
            });
        }
        let mut world = Self::new(seed, setup, server);
        world.database.add_bridge(INTEGRATION);
        world.plug(0, true);
        world.start_agent();
        world.run(Duration::from_secs(10));
        assert!(
            world.server.cloud.ports[&0].active,
            "the guest did not come up"
        );
        world
    }

    /// A copy of all that outlasts an agent.
    pub fn without_agent(&self) -> Self {
        Self {
            now: self.now,
            database: self.database.clone(),
            switch: self.switch.clone(),
            iptables: self.iptables.clone(),
            guests: self.guests.clone(),
            disk: self.disk.clone(),
            ..Self::from_parts(self.rng.get_seed(), self.setup.clone(), self.server.clone())
        }
    }

    fn from_parts(seed: u64, setup: Setup, mut server: Server) -> Self {
        server.l2_population = setup.l2_population;
        Self {
            rng: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            setup,
            weather: Weather::default(),
            defects: Defects::default(),
            record: Record::default(),
            server,
            database: Database::new(),
            switch: Switch::default(),
            iptables: Iptables::default(),
            guests: BTreeMap::new(),
            answered_for: BTreeSet::new(),
            process: None,
            exercised: RefCell::default(),
            disk: Disk::default(),
            outages: BTreeMap::new(),
            links: BTreeMap::new(),
            drained_at: Duration::ZERO,
            reconfiguring: false,
            boots: 0,
            just_booted: false,
            queue: BTreeMap::new(),
            serials: 0,
            origin: Instant::now(),
        }
    }

    /// Calls `watch` after everything that happens.
    pub fn run_watched(&mut self, span: Duration, mut watch: impl FnMut(&mut Self)) {
        let end = self.now + span;
        for steps in 0.. {
            self.send_casts();
            watch(self);
            let Some(next) = self.queue.first_entry().filter(|next| next.key().0 <= end) else {
                break;
            };
            assert!(steps < 50_000, "the agent never comes to rest");
            self.now = next.key().0;
            CLOCK.set(self.now);
            next.remove()(self);
        }
        self.now = end;
        CLOCK.set(end);
    }

    pub fn run(&mut self, span: Duration) {
        self.run_watched(span, |_| {});
    }

    pub fn after(&mut self, delay: Duration, happening: impl FnOnce(&mut Self) + 'static) {
        let place = (self.now + delay, self.serial());
        self.queue.insert(place, Box::new(happening));
    }

    pub fn exercise(&self, what: &'static str) {
        self.exercised.borrow_mut().insert(what);
    }

    pub fn chance(&mut self, chance: f32) -> bool {
        self.rng.f32() < chance
    }

    /// Up to `millis`, and as likely to be about a hundredth or a tenth of that as about all of it.
    pub fn up_to(&mut self, millis: u64) -> Duration {
        let longest = millis * [10, 100, 1000][self.rng.usize(..3)];
        Duration::from_micros(self.rng.u64(..=longest))
    }

    /// Cuts the agent off from a service for a while.
    pub fn outage(&mut self, service: Service, span: Duration) {
        tracing::info!("{service:?} is out of reach for {span:?}");
        *self.outages.entry(service).or_default() += 1;
        match service {
            Service::Broker => self.lose_broker(),
            Service::Database => self.lose_database(),
            Service::OpenFlow => self.lose_bridges(|_, _| true),
        }
        self.after(span, move |world| {
            *world.outages.entry(service).or_default() -= 1;
            world.connect_soon();
        });
    }

    fn is_out(&self, service: Service) -> bool {
        self.outages.get(&service).is_some_and(|count| *count > 0)
    }

    fn serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    fn latency(&mut self) -> Duration {
        if self.chance(self.weather.slow) {
            self.up_to(3000)
        } else {
            Duration::from_micros(self.rng.u64(50..3000))
        }
    }

    fn open(&mut self) -> Link {
        let link = Link(self.serial());
        self.links.insert(link, self.now);
        link
    }

    fn is_open(&self, link: Link) -> bool {
        self.links.contains_key(&link)
    }

    fn cut(&mut self, link: Link) {
        self.drained_at = self
            .drained_at
            .max(self.links.remove(&link).unwrap_or_default());
        self.connect_soon();
    }

    /// `happening` comes even if the link is cut meanwhile.
    fn in_order(&mut self, link: Link, happening: impl FnOnce(&mut Self) + 'static) {
        let earliest = self.now + self.latency();
        if let Some(last) = self.links.get_mut(&link) {
            *last = earliest.max(*last);
            let delay = *last - self.now;
            self.after(delay, happening);
        }
    }

    fn send(&mut self, link: Link, happening: impl FnOnce(&mut Self) + 'static) {
        self.in_order(link, move |world| {
            if world.is_open(link) {
                happening(world);
            }
        });
    }

    /// A write that is under way when its link is cut may be made or not.
    fn write(&mut self, link: Link, happening: impl FnOnce(&mut Self) + 'static) {
        self.in_order(link, move |world| {
            if world.is_open(link) || world.rng.bool() {
                happening(world);
            }
        });
    }

    /// Each of the agent's connections comes back in its own time.
    fn connect_soon(&mut self) {
        for connect in [
            Self::connect_database,
            Self::connect_bridges,
            Self::connect_broker,
        ] {
            let delay = self.drained_at.saturating_sub(self.now)
                + self.up_to(1000)
                + Duration::from_micros(1);
            self.after(delay, move |world| {
                if world.process.is_some() && world.now > world.drained_at {
                    connect(world);
                }
            });
        }
    }
}
