//! Long random histories. [`Host::replan`] holds the incremental plan to the full one each time.

mod appliance;
mod facts;
mod trunks;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use model::{Known, Port, PortId, SegmentId, TunnelType};
use plan::{
    Awaited, Fact, HoldScope, LocalVlan, Owner, PortRole, PortState, Row, SwitchPort, Tagging,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::build::*;
use crate::host::Host;

#[derive(Clone, Copy, Debug)]
enum Then {
    /// The next fact comes in the same batch.
    Wait,
    Replan,
    /// The switch also does what the plan says.
    Apply,
}

struct History {
    host: Host,
    ports: BTreeMap<PortId, Known<Port>>,
    rejected: BTreeSet<Owner>,
    bridges_unfiltered: bool,
    /// Every VLAN that a segment has ever had.
    given: BTreeSet<LocalVlan>,
    /// The kinds of outcome that were reached, to show that the histories are not idle.
    reached: BTreeSet<&'static str>,
}

impl History {
    fn step(&mut self, fact: Fact, then: Then) {
        match &fact {
            Fact::Resource(update) if let Some((id, port)) = update.get::<Port>() => {
                self.ports.insert(id, port.clone());
            }
            Fact::BridgingFault(fault) => self.bridges_unfiltered = fault.is_some(),
            Fact::Rejected(owner, _) => drop(self.rejected.insert(owner.clone())),
            _ => {}
        }
        self.host.learn(fact);
        match then {
            Then::Wait => {}
            Then::Replan => self.replan(),
            Then::Apply => {
                self.replan();
                self.host.learn(Fact::Installed(self.host.generation));
                self.replan();
                if let Some(vlan) = self.host.planner.awaited_zone() {
                    self.host.learn(Fact::ZoneFlushed(vlan));
                    self.replan();
                }
                self.host.apply_rows();
                self.replan();
            }
        }
    }

    fn replan(&mut self) {
        for owner in self.host.replan() {
            if let Owner::Network(vlan) = owner
                && !self.rejected.contains(&owner)
                && self.given.insert(vlan)
            {
                self.check_not_foreign(vlan);
            }
        }
        self.check_segments_are_apart();
        for (name, port) in &self.host.switch {
            if port.vif().is_some() {
                let outcome = self.check_vif(&Owner::Port(name.clone()), port);
                self.reached.insert(outcome);
            }
        }
        for (owner, plan) in &self.host.plans {
            self.reached.extend(trunks::check(&self.host, plan));
            self.reached.extend(appliance::outcome(plan));
            let restores = plan.flows.iter().any(|(bridge, flow)| {
                matches!(HoldScope::of(*bridge, flow), Some(HoldScope::RoutedTo(_)))
            });
            let limit = (plan.meters.iter()).find(|(id, _)| id.0 < plan::FIRST_PROBE_METER);
            self.reached.extend(limit.map(|_| "metered"));
            self.reached.extend(plan.services.first().map(|_| "served"));
            self.reached.extend(restores.then_some("routed"));
            self.reached.extend(match owner {
                Owner::SecurityGroup(_) | Owner::Rule(..) => Some("rules"),
                Owner::Member(..) => Some("member"),
                _ if plan.flows.is_empty() => None,
                Owner::DvrHost(_) => Some("host"),
                Owner::Taps => (plan.flows.iter()).find_map(|(bridge, flow)| {
                    plan::pipeline::makes_copies(*bridge, flow).then_some("tapped")
                }),
                Owner::Peer(_) => Some("tunnel"),
                Owner::RemoteMac(..) => Some("station"),
                Owner::ArpEntry(..) => Some("neighbour"),
                &Owner::Network(vlan) if plan.holds.contains(&HoldScope::Remote(vlan)) => {
                    Some("inherited table")
                }
                _ => None,
            });
        }
    }

    /// A VLAN that a port was left forwarding on is shared already, and is not given but kept.
    fn check_not_foreign(&self, vlan: LocalVlan) {
        let carriers = self.host.switch.values();
        let carriers = carriers.filter(|port| port.tagging.vlan() == Some(vlan));
        let is_restorable = |port: &SwitchPort| {
            let record = port.vif().and_then(|vif| vif.record.as_ref());
            port.tagging == Tagging::Access(vlan) && record.is_some_and(|it| it.vlan == vlan)
        };
        assert!(
            carriers.clone().any(is_restorable) || carriers.clone().next().is_none(),
            "{vlan} was given, though {:?} carry it",
            Vec::from_iter(carriers)
        );
    }

    fn check_segments_are_apart(&self) {
        let mut segments: BTreeMap<LocalVlan, SegmentId> = BTreeMap::new();
        let mut vlans = BTreeMap::new();
        for (_, row) in self.host.plans.values().flat_map(|plan| &plan.rows) {
            if let Row::Access { id, record, .. } = row {
                let port = self.ports[id].value().expect("an unknown port is open");
                let segment = port.segment(HERE).unwrap().id;
                assert!(port.admin_state_up, "a disabled port is open");
                assert_eq!(record.network, port.network);
                assert_eq!(*segments.entry(record.vlan).or_insert(segment), segment);
                assert_eq!(*vlans.entry(segment).or_insert(record.vlan), record.vlan);
            }
        }
    }

    fn check_vif(&self, owner: &Owner, port: &SwitchPort) -> &'static str {
        let plan = &self.host.plans[owner];
        let rows: Vec<_> = plan.rows.iter().map(|(_, row)| row).collect();
        let was_left_forwarding = port.vif().is_some_and(|vif| {
            let recorded = vif.record.as_ref().map(|it| Tagging::Access(it.vlan));
            vif.inherited && recorded == Some(port.tagging) && port.ofport.valid().is_some()
        });
        // It is not held, since its uplink may not replace its MAC.
        let is_refused_router = self.rejected.contains(owner)
            && (plan.holds.iter()).any(|it| matches!(it, HoldScope::Routers(_)));
        match (&plan.status.as_ref().unwrap().state, &rows[..]) {
            (PortState::Forwarding(vlan), [Row::Access { record, .. }]) => {
                assert_eq!((record.vlan, port.tagging), (*vlan, Tagging::Access(*vlan)));
                "forwarding"
            }
            (
                PortState::Awaiting(
                    Awaited::Tag | Awaited::Link(_) | Awaited::Mesh(_) | Awaited::Subnets,
                ),
                [Row::Access { .. }],
            ) => "opening",
            (PortState::Awaiting(Awaited::QosPolicy), [Row::Access { .. }]) => {
                assert!(matches!(port.tagging, Tagging::Access(_)), "{port:?}");
                "open without its policy"
            }
            (
                PortState::Awaiting(
                    Awaited::Port
                    | Awaited::Network(_)
                    | Awaited::SecurityGroups
                    | Awaited::HostMac,
                ),
                [],
            ) if was_left_forwarding => "held",
            (
                PortState::Awaiting(
                    Awaited::Port
                    | Awaited::Network(_)
                    | Awaited::SecurityGroups
                    | Awaited::HostMac
                    | Awaited::QosPolicy,
                ),
                [Row::Dead],
            ) if !was_left_forwarding || self.bridges_unfiltered || is_refused_router => "unknown",
            (PortState::Awaiting(Awaited::Filters), []) if was_left_forwarding => "held",
            (
                PortState::Closed(_)
                | PortState::Awaiting(Awaited::LocalVlan | Awaited::ConntrackZone | Awaited::Filters),
                [Row::Dead],
            ) => "closed",
            (PortState::Awaiting(Awaited::Tag), [Row::Dead]) if !was_left_forwarding => {
                let known = &self.ports[&port.vif().unwrap().id.unwrap()];
                let owner = &known.value().unwrap().device_owner;
                assert!(owner.is_distributed_router_interface(), "{port:?}");
                "closed"
            }
            (PortState::Closed(plan::DownReason::LeftTrunk), [Row::Absent]) => "left its trunk",
            (PortState::Closed(plan::DownReason::LeftSmartNic), [Row::Absent]) => "unplugged",
            _ => panic!("{port:?} has the plan {plan:?}"),
        }
    }

    /// Takes everything away but the tunnel ports, which the plan itself must remove.
    fn end(&mut self, mode: Mode) {
        let mut facts = vec![Fact::InheritedTunnelFlows(vec![flood_flow(1, &[2])])];
        for (name, port) in &self.host.switch {
            if mode == Mode::NoTunnels || !matches!(port.role, PortRole::Tunnel { .. }) {
                facts.push(Fact::SwitchPort(name.clone(), None));
            }
        }
        facts.extend(trunks::all_gone());
        facts.extend(appliance::all_gone());
        facts.extend((0..facts::PORTS).map(|it| Fact::Migration(port_id(it), None)));
        for kind in TunnelType::ALL {
            facts.push(Fact::Mesh(kind, Vec::new()));
        }
        let rejected = self.rejected.iter().cloned();
        facts.extend(rejected.map(|owner| Fact::Rejected(owner, None)));
        facts.extend([host_macs(&[]), crate::taas::no_taps()]);
        self.host.hear(facts);
        let mut unused = Host::new(mode);
        unused.hear([host_macs(&[]), crate::taas::no_taps()]);
        assert_eq!(self.host.plans, unused.plans);
        assert_eq!(self.host.planner.incomplete_fdb_tables().count(), 0);
    }
}

fn run_histories(mode: Mode, must_reach: &[&str]) {
    let mut config = ProptestConfig {
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    // `PROPTEST_RNG_SEED` and `PROPTEST_CASES` choose other histories.
    if config.rng_seed == RngSeed::Random {
        (config.rng_seed, config.cases) = (RngSeed::Fixed(1), 40);
    }
    let then = prop_oneof![Just(Then::Wait), Just(Then::Replan), Just(Then::Apply)];
    let reached = RefCell::new(BTreeSet::new());
    let fact = match mode {
        Mode::Taas => prop_oneof![15 => facts::fact(), 1 => crate::taas::any_taps()].boxed(),
        Mode::Appliance => prop_oneof![4 => facts::fact(), 1 => appliance::fact()].boxed(),
        _ => facts::fact().boxed(),
    };
    let outcome = TestRunner::new(config).run(&vec((fact, then), 0..600), |steps| {
        let mut history = History {
            host: Host::starting(mode),
            ports: BTreeMap::new(),
            rejected: BTreeSet::new(),
            bridges_unfiltered: false,
            given: BTreeSet::new(),
            reached: BTreeSet::new(),
        };
        for (fact, then) in steps {
            history.step(fact, then);
        }
        history.end(mode);
        reached.borrow_mut().extend(history.reached);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
    let of_ports = ["forwarding", "opening", "held", "unknown", "closed"];
    let wanted = of_ports
        .iter()
        .chain(&trunks::OUTCOMES)
        .chain(must_reach)
        .copied()
        .collect();
    assert_eq!(reached.into_inner(), wanted);
}

#[test]
fn without_tunnels() {
    run_histories(Mode::NoTunnels, &[]);
}

#[test]
fn with_a_full_mesh() {
    run_histories(Mode::Mesh, &["tunnel"]);
}

#[test]
fn with_l2population() {
    run_histories(
        Mode::L2population,
        &["tunnel", "station", "inherited table"],
    );
}

#[test]
fn with_the_arp_responder() {
    let outcomes = ["tunnel", "station", "neighbour", "inherited table"];
    run_histories(Mode::ArpResponder, &outcomes);
}

#[test]
fn with_distributed_routing() {
    let outcomes = [
        "tunnel",
        "station",
        "neighbour",
        "inherited table",
        "host",
        "routed",
    ];
    run_histories(Mode::Distributed, &outcomes);
    run_histories(
        Mode::DistributedNative,
        &[&outcomes[..], &["rules", "member"]].concat(),
    );
}

#[test]
fn with_local_ips_a_smart_nic_and_offload() {
    let of_the_host = ["tunnel", "station", "inherited table", "rules", "member"];
    run_histories(
        Mode::Appliance,
        &[&of_the_host[..], &["local IP", "unplugged"]].concat(),
    );
}

#[test]
fn with_either_firewall() {
    for mode in [Mode::NativeFirewall, Mode::HybridFirewall] {
        run_histories(
            mode,
            &["tunnel", "station", "inherited table", "rules", "member"],
        );
    }
}

#[test]
fn with_taps() {
    run_histories(
        Mode::Taas,
        &["tunnel", "station", "inherited table", "tapped"],
    );
}

#[test]
fn with_logging() {
    let outcomes = [
        "tunnel",
        "station",
        "inherited table",
        "rules",
        "member",
        "served",
    ];
    for mode in [Mode::LoggedNative, Mode::LoggedHybrid] {
        run_histories(mode, &outcomes);
    }
}

#[test]
fn with_qos() {
    run_histories(
        Mode::Qos,
        &[
            "tunnel",
            "station",
            "inherited table",
            "metered",
            "open without its policy",
        ],
    );
}

#[test]
fn histories_with_guests_services() {
    let outcomes = ["tunnel", "station", "inherited table", "served"];
    run_histories(Mode::Services, &outcomes);
}
