//! Making copies on the integration bridge.
//!
//! A hook clones a frame into the table of copies, marks it as seen, and looks at its own table
//! again. What a port sends is seen after its meters. What is addressed to it is seen after the
//! sender's filter, and before its own.

use std::collections::{BTreeMap, BTreeSet};

use model::{MacAddr, TapDirection, TapKey};

use super::scene::{LocalPort, Scene};
use crate::features::prelude::*;
use crate::pipeline::integration::{COPIES, EGRESS_SWITCHING, SWITCHING};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    /// A service's port on this host.
    Port(OfPort),
    /// A service on another host.
    Service(TapKey),
    /// A mirror's port on the tap bridge.
    Mirror(OfPort),
}

type Targets = BTreeSet<Target>;

/// In a frame, that it has been seen. In its clone, which taps it is to be tried against.
/// Each is a bit of the register. Bit 0 is the stock agent's, and the top four are local IPs'.
#[derive(Clone, Copy)]
enum Side {
    Sender = 8,
    Addressee = 9,
}

/// Only a clone has this bit. After a hand-back, the stock agent sends frames that have been seen
/// through the table of copies, for its own ends.
const CLONE: u32 = 1 << 10;

impl Side {
    fn is(self, is_set: bool, matches: Match) -> Match {
        let mask = 1 << self as u16;
        matches.masked(TAP_REGISTER.field(), mask * u128::from(is_set), mask)
    }

    fn clones(self, matches: Match) -> Match {
        matches.register(TAP_REGISTER, CLONE | 1 << self as u16)
    }

    /// `labels` tell the clone's sender and VLAN, where the frame has none yet.
    fn hook(self, table: Table, priority: Priority, matches: Match, labels: &[Action]) -> Flow {
        let look_up = [
            TAP_REGISTER.set(CLONE | 1 << self as u16),
            COPIES.resubmit(),
        ];
        let clone = Action::Clone([labels, &look_up].concat().into());
        let seen = Action::Load {
            value: 1,
            dst: TAP_REGISTER.bits(self as u16, 1),
        };
        let actions = [clone, seen, table.resubmit()];
        table.flow(priority, self.is(false, matches), actions)
    }

    /// A clone loses its tags, be they the network's or a guest's, and goes no further by itself.
    fn fixed_flows(self) -> [Flow; 3] {
        let untag = [Action::PopVlan, COPIES.resubmit()];
        let probes = Match::any().register(PROBE_REGISTER, 1);
        [
            COPIES.drop(priority::UNCOPIED_PROBE, self.clones(probes)),
            COPIES.flow(
                priority::UNTAG_COPY,
                self.clones(Match::any().tagged()),
                untag,
            ),
            COPIES.drop(priority::NOT_TAPPED, self.clones(Match::any())),
        ]
    }
}

#[derive(Default)]
pub(super) struct Copies<'a> {
    sent: BTreeMap<OfPort, Targets>,
    addressed: BTreeMap<LocalVlan, BTreeMap<OfPort, (&'a LocalPort, Targets)>>,
}

impl<'a> Copies<'a> {
    pub fn add(&mut self, port: &'a LocalPort, direction: TapDirection, target: Target) {
        if direction != TapDirection::In {
            self.sent.entry(port.ofport).or_default().insert(target);
        }
        if direction != TapDirection::Out {
            let on_vlan = self.addressed.entry(port.record.vlan).or_default();
            let (_, targets) = on_vlan.entry(port.ofport).or_insert((port, Targets::new()));
            targets.insert(target);
        }
    }

    /// `link` leads to the tap bridge.
    pub fn plan(&self, view: &View<'_>, scene: &Scene, link: Option<OfPort>, plan: &mut OwnerPlan) {
        let copy = |side: Side, priority, matches, targets: &Targets| {
            COPIES.flow(priority, side.clones(matches), send(targets, link))
        };
        let sent_by = |port: OfPort, matches: Match| matches.register(PORT_REGISTER, port.0);
        for (&port, targets) in &self.sent {
            let label = [PORT_REGISTER.set(port.0)];
            plan.br_int([
                Side::Sender.hook(SWITCHING, priority::TAP_SENDER, from_port(port), &label),
                copy(
                    Side::Sender,
                    priority::TAPPED,
                    sent_by(port, Match::any()),
                    targets,
                ),
            ]);
        }
        for (&vlan, ports) in &self.addressed {
            let on_vlan = || Match::any().register(VLAN_REGISTER, vlan.tag().into());
            let multicast = || on_vlan().eth_dst_masked(GROUP_BIT, GROUP_BIT);
            let (mut by_mac, mut users) = (BTreeMap::<MacAddr, Targets>::new(), BTreeMap::new());
            for (port, targets) in ports.values() {
                if let Some(mac) = port.mac {
                    by_mac.entry(mac).or_default().extend(targets);
                }
                (targets.iter()).for_each(|&it| *users.entry(it).or_insert(0) += 1);
            }
            let copy =
                |priority, matches, targets: &_| copy(Side::Addressee, priority, matches, targets);
            for (mac, targets) in &by_mac {
                plan.br_int([copy(priority::TAPPED, on_vlan().eth_dst(*mac), targets)]);
            }
            // A port does not receive its own multicast.
            for (&port, (_, own)) in ports {
                let others = users
                    .iter()
                    .filter(|&(it, &count)| count > 1 || !own.contains(it));
                let others = others.map(|(&it, _)| it).collect();
                plan.br_int([copy(priority::TAPPED, sent_by(port, multicast()), &others)]);
            }
            let all = users.into_keys().collect();
            plan.br_int([copy(priority::TAPPED_MULTICAST, multicast(), &all)]);
            if let Some((port, _)) = ports.values().next() {
                plan.br_int(addressee_hooks(view, scene, port));
            }
        }
        if !self.sent.is_empty() {
            plan.br_int(Side::Sender.fixed_flows());
        }
        if !self.addressed.is_empty() {
            plan.br_int(Side::Addressee.fixed_flows());
        }
    }
}

/// For all the ways by which frames come onto the VLAN of `port`.
fn addressee_hooks(view: &View<'_>, scene: &Scene, port: &LocalPort) -> Vec<Flow> {
    let (side, vlan) = (Side::Addressee, port.record.vlan);
    let labels = |sender| {
        [
            PORT_REGISTER.set(sender),
            VLAN_REGISTER.set(vlan.tag().into()),
        ]
    };
    let mut flows = Vec::new();
    if let Some(uplink) = view.uplink_ofport(&port.record.segment_type) {
        let matches = from_port(uplink).vlan(vlan.tag());
        flows.push(side.hook(SWITCHING, priority::TAP_UPLINK, matches, &labels(0)));
    }
    let driver = view.config().firewall.enforcer();
    if driver != FirewallDriver::Noop {
        let matches = Match::any().register(VLAN_REGISTER, vlan.tag().into());
        flows.push(side.hook(EGRESS_SWITCHING, priority::TAP_FILTERED, matches, &[]));
    }
    if driver != FirewallDriver::Native {
        let senders = (vlan, OfPort(0))..=(vlan, OfPort(u32::MAX));
        flows.extend(scene.neighbours.range(senders).map(|&(_, sender)| {
            let (priority, matches) = (priority::TAP_BEFORE_NORMAL, from_port(sender));
            side.hook(SWITCHING, priority, matches, &labels(sender.0))
        }));
    }
    flows
}

/// The tap bridge tells a service by the tag, and a mirror by the mark.
fn send(targets: &Targets, link: Option<OfPort>) -> Vec<Action> {
    let each = |target: &Target| match (*target, link.map(Action::Output)) {
        (Target::Port(ofport), _) => vec![Action::Output(ofport)],
        (Target::Service(key), Some(link)) => {
            let tag = Action::set_vlan(key.get());
            vec![Action::PushVlan, tag, link, Action::PopVlan]
        }
        (Target::Mirror(ofport), Some(link)) => {
            vec![Action::set(Field::PktMark, ofport.0.into()), link]
        }
        (_, None) => Vec::new(),
    };
    targets.iter().flat_map(each).collect()
}
