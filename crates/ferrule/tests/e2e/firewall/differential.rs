//! Random groups, ports and packets: the switch must give the verdicts of the reference.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Frame, Hypervisor, Mac, Physnet, wait_for};

use super::Driver;
use super::connection::{Connection, Side};
use super::delivery::{Case, HIDDEN, OUTSIDER};
use super::findings::{Fault, Findings};
use super::packet::{Packet, TCP, Transport, UDP, marks};
use super::random::{Aim, Exchange};
use super::reference::{Endpoint, Reference, Rule, Verdict};
use super::support::{plug_all, silence};
use super::wire::{TIME_TO_APPLY, Wire};
use super::world::{LOCAL_PORTS, UNFILTERED_PORT, Vpn, World};

const DEFAULT_SEED: u64 = 1;
const FIRST_EXCHANGES: usize = 3000;
const EXCHANGES_AFTER_A_CHANGE: usize = 1200;
/// Of each of three sorts.
const LIVE_CONNECTIONS: usize = 120;
/// Requests that show when a change is in force.
const WITNESSES: usize = 200;
const DRAWS_FOR_ONE: usize = 60;
const AT_ONCE: Duration = Duration::ZERO;

/// `TEST_SEED` chooses other groups and packets. The test goes on after a wrong verdict, so that
/// its failure names every kind that is wrong.
pub fn verdicts_are_those_of_the_reference(cloud: &Cloud, driver: Driver) -> Result<()> {
    let seed = std::env::var("TEST_SEED").map_or(Ok(DEFAULT_SEED), |seed| seed.parse())?;
    let host = driver.host(cloud, Agent::Ferrule).start()?;
    let mut trial = Trial::new(cloud, &host, driver, seed)?;
    let outcome = trial.run();
    // The ports and rules that a wrong verdict's message refers to.
    std::fs::write(cloud.logs().join("policy.txt"), trial.policies)?;
    let findings = trial.findings;
    std::fs::write(cloud.logs().join("verdicts.txt"), findings.in_full())?;
    outcome
        .and_then(|()| findings.ensure_none_is_wrong())
        .and_then(|()| findings.ensure_enough_were_checked())
        .with_context(|| format!("with seed {seed}"))
}

type ConnectionKey = (u8, [(IpAddr, u16); 2]);

struct Trial<'a> {
    host: &'a Hypervisor,
    driver: Driver,
    world: World<'a>,
    model: Reference,
    /// The text of each model so far.
    policies: String,
    wire: Wire,
    /// What has been drawn since connection tracking was last emptied.
    taken: HashSet<ConnectionKey>,
    findings: Findings,
}

impl<'a> Trial<'a> {
    fn new(cloud: &'a Cloud, host: &'a Hypervisor, driver: Driver, seed: u64) -> Result<Self> {
        let world = World::create(cloud, host, seed)?;
        let guests = plug_all(cloud.neutron(), &[host], &world.ports[..LOCAL_PORTS])?;
        guests.iter().try_for_each(silence)?;
        tune_conntrack(host)?;
        let mut wire = Wire::new(&guests)?;
        let vlan = world.network.segmentation_id.context("no VLAN")?;
        let outsider = (OUTSIDER, Ipv4Addr::new(10, 77, 0, 250));
        let uplink = host.provider_wire(Physnet::First);
        wire.add(&uplink, outsider, Some(vlan.try_into()?))?;
        // A physical bridge, like the switches beyond it, knows one place for a shared MAC.
        let no_learning = format!("flood_vlans={vlan}");
        (host.switch()).vsctl(&["set", "Bridge", "br-phys1", &no_learning])?;
        // Left on the physical network, the uplink would flood other tests' hosts.
        let cable = format!("{}-phys1", host.name());
        let detach = ["link", "set", &cable, "nomaster"];
        let detached = Command::new("ip").args(detach).status()?;
        ensure!(detached.success(), "cannot detach {cable}");
        let model = world.reference()?;
        Ok(Self {
            host,
            driver,
            policies: format!("At first: {model:#?}\n"),
            model,
            world,
            wire,
            taken: HashSet::new(),
            findings: Findings::default(),
        })
    }

    fn run(&mut self) -> Result<()> {
        self.exchange("at first", FIRST_EXCHANGES, AT_ONCE)?;
        self.narrow("after the first removal", Vpn::Ingress)?;

        let when = "after new rules, members and pairs";
        self.world.stir(&self.model)?;
        self.read_model(when)?;
        self.exchange(when, EXCHANGES_AFTER_A_CHANGE, TIME_TO_APPLY)?;

        // This option of the native driver changes how frames are switched, but no verdict.
        if self.driver == Driver::Native {
            self.host.kill_agent();
            self.host.set("agent", "explicitly_egress_direct", "true")?;
            self.host.start_agent()?;
        }
        self.narrow("after the second removal", Vpn::Egress)
    }

    /// Returns the old one.
    fn read_model(&mut self, when: &str) -> Result<Reference> {
        let model = self.world.reference()?;
        self.policies += &format!("{when}: {model:#?}\n");
        Ok(std::mem::replace(&mut self.model, model))
    }

    /// Takes rules and members away under live connections.
    fn narrow(&mut self, when: &str, vpn: Vpn) -> Result<()> {
        let (vpn, others) = (
            self.world.vpn(&self.model, vpn),
            self.world.some_rules(&self.model),
        );
        let mut live = self.open_connections(
            when,
            &[
                &|rule: &Rule| vpn.contains(&rule.id),
                &|rule: &Rule| others.contains(&rule.id),
                &|_: &Rule| true,
            ],
        )?;
        self.world.narrow(&self.model, &[vpn, others].concat())?;
        let old = self.read_model(when)?;

        let model = &self.model;
        let witnesses = draw(&mut self.taken, WITNESSES, || {
            self.world.random.exchange(&old, &|_| true).filter(|it| {
                old.request(it.path, &it.request) == Verdict::Pass
                    && model.request(it.path, &it.request) == Verdict::Drop
            })
        });
        // Until the change is in force the clients alone speak, which opens nothing new.
        let mut first = speak(model, &mut live, Side::Client);
        first.extend(witnesses.iter().map(|it| Case::request(model, it)));
        let turned = [Side::Server, Side::Client].map(|side| speak(model, &mut live, side));
        let later = [Side::Client, Side::Server, Side::Server, Side::Client];
        let later = later.map(|side| speak(model, &mut live, side));
        self.check(when, &[first], TIME_TO_APPLY, Self::keep_connections)?;
        // The agent may take a moment more to delete what conntrack has of a revoked connection.
        self.check(when, &turned, TIME_TO_APPLY, Self::keep_connections)?;
        self.check(when, &later, AT_ONCE, Self::keep_connections)?;
        self.exchange(when, EXCHANGES_AFTER_A_CHANGE, TIME_TO_APPLY)
    }

    fn open_connections(&mut self, when: &str, aims: &[Aim]) -> Result<Vec<Connection>> {
        self.taken.clear();
        let (model, mut exchanges) = (&self.model, Vec::new());
        for aim in aims {
            exchanges.extend(draw(&mut self.taken, LIVE_CONNECTIONS, || {
                let exchange = self.world.random.exchange(model, aim);
                exchange.filter(|it| Connection::opened_by(model, it).is_some())
            }));
        }
        let opened = exchanges.iter().map(|it| Connection::opened_by(model, it));
        let mut live: Vec<_> = opened.flatten().collect();
        let [requests, replies] = stages(model, &exchanges);
        let stages = [requests, replies, speak(model, &mut live, Side::Client)];
        let when = format!("opening connections to be judged {when}");
        self.check(&when, &stages, AT_ONCE, Self::start_afresh)?;
        Ok(live)
    }

    fn exchange(&mut self, when: &str, count: usize, patience: Duration) -> Result<()> {
        self.taken.clear();
        let random = &mut self.world.random;
        let exchanges = draw(&mut self.taken, count, || {
            let exchange = random.exchange(&self.model, &|_| true)?;
            Some(random.vary(exchange))
        });
        let stages = stages(&self.model, &exchanges);
        self.check(when, &stages, patience, Self::start_afresh)
    }

    /// Empties connection tracking, and has the hidden machine show where it is.
    fn start_afresh(&mut self) -> Result<()> {
        self.driver.forget_connections(self.host)?;
        let address = Ipv4Addr::new(10, 77, 0, 251);
        let announcement = Frame::arp_request(HIDDEN, (HIDDEN, address), address);
        self.wire
            .spread(&[(self.mac(Some(UNFILTERED_PORT)), announcement)])
    }

    fn keep_connections(&mut self) -> Result<()> {
        Ok(())
    }

    /// Sends the stages in turn, and for `patience` again if they show a new kind of fault.
    fn check(
        &mut self,
        when: &str,
        stages: &[Vec<Case>],
        patience: Duration,
        prepare: fn(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        let faults = wait_for(when, || {
            prepare(self)?;
            let mut faults = Vec::new();
            for cases in stages {
                faults.extend(self.send(cases)?);
            }
            let is_old = faults.iter().all(|it| self.findings.has_one_like(it));
            Ok((is_old || start.elapsed() >= patience).then_some(faults))
        })?;
        self.findings.add(when, stages, faults);
        Ok(())
    }

    fn send(&mut self, cases: &[Case]) -> Result<Vec<Fault>> {
        let frame = |case: &Case| (self.mac(case.from), case.packet.frame());
        let frames: Vec<_> = cases.iter().map(frame).collect();
        self.wire.spread(&frames)?;
        let mut faults = Vec::new();
        for (case, (_, frame)) in cases.iter().zip(&frames) {
            let mark = marks(frame).next().context("a frame has no mark")?;
            for &(endpoint, kind, expected) in &case.verdicts {
                let arrived = self.wire.has_arrived(self.mac(endpoint), mark)?;
                if expected != Verdict::Unspecified && expected != arrived.into() {
                    let what = self.describe(case, endpoint);
                    faults.push(Fault {
                        kind,
                        expected,
                        what,
                    });
                }
            }
        }
        Ok(faults)
    }

    fn mac(&self, endpoint: Endpoint) -> Mac {
        endpoint.map_or(OUTSIDER, |port| self.world.ports[port].mac)
    }

    fn describe(&self, case: &Case, at: Endpoint) -> String {
        let name = |endpoint: Endpoint| {
            let Some(index) = endpoint else {
                return "the uplink".to_owned();
            };
            let port = &self.model.ports[index];
            let state = match (port.filtered, self.model.is_stateful(port)) {
                (false, _) => "unfiltered",
                (true, true) => "stateful",
                (true, false) => "stateless",
            };
            let plugged = &self.world.ports[index];
            let plug = if plugged.ovs_name() == plugged.tap() {
                ""
            } else {
                ", bridged"
            };
            format!("port {index} ({state}{plug})")
        };
        let Packet {
            from,
            to,
            transport,
            step,
            ..
        } = case.packet;
        format!(
            "from {} at {}: {} {} > {} {} {transport:?} {step:?}",
            name(case.from),
            name(at),
            from.0,
            from.1,
            to.0,
            to.1
        )
    }
}

/// Up to `count` exchanges that connection tracking cannot take for one another.
fn draw(
    taken: &mut HashSet<ConnectionKey>,
    count: usize,
    next: impl FnMut() -> Option<Exchange>,
) -> Vec<Exchange> {
    let drawn = std::iter::repeat_with(next).take(count * DRAWS_FOR_ONE);
    let distinct = drawn.flatten().filter(|it| taken.insert(key(&it.request)));
    distinct.take(count).collect()
}

/// The requests, and then the replies.
fn stages(model: &Reference, exchanges: &[Exchange]) -> [Vec<Case>; 2] {
    let requests = exchanges.iter().map(|it| Case::request(model, it));
    let replies = exchanges.iter().filter_map(|it| Case::reply(model, it));
    [requests.collect(), replies.collect()]
}

fn speak(model: &Reference, live: &mut [Connection], side: Side) -> Vec<Case> {
    let cases = live.iter_mut().filter_map(|it| it.send(model, side));
    cases.collect()
}

/// Sets those options of the kernel's connection tracking that this kernel has.
fn tune_conntrack(host: &Hypervisor) -> Result<()> {
    // A round's replies follow all its requests, which can outlast the usual 3 to 120 s.
    let timeouts = "icmp_timeout icmpv6_timeout udp_timeout udp_timeout_stream gre_timeout \
        dccp_timeout_request \
        sctp_timeout_closed sctp_timeout_cookie_wait tcp_timeout_syn_sent tcp_timeout_syn_recv";
    let lasting = timeouts.split(' ').map(|name| (name, 3600));
    // Linux checks UDP-Lite's checksum with UDP's protocol number, and so finds it invalid.
    for (name, value) in lasting.chain([("checksum", 0)]) {
        let setting = format!("net.netfilter.nf_conntrack_{name}={value}");
        host.run(&["sysctl", "-qew", &setting])?;
    }
    Ok(())
}

/// What tells a connection from others, in either direction. The userspace datapath knows the
/// ports of TCP and UDP only.
fn key(packet: &Packet) -> ConnectionKey {
    let (from, to) = match packet.transport {
        Transport::Ports {
            protocol: TCP | UDP,
            from,
            to,
        } => (from, to),
        Transport::Icmp { id, .. } => (id, id),
        _ => (0, 0),
    };
    let mut ends = [(packet.from.1, from), (packet.to.1, to)];
    ends.sort();
    (packet.protocol(), ends)
}
