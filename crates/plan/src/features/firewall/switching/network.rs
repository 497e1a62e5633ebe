//! The flows of a network that flows switch: for every frame that is not for one known port.

use std::collections::{BTreeMap, BTreeSet};

use neutron::{Carrier, MacAddr};
use openflow::{Action, Flow, Match, OfPort};

use super::{FROM_UPLINK, Kind, Stage, flood, flow, label, learning, on_vlan, switched};
use crate::pipeline::integration::{EGRESS_SWITCHING, SWITCHING};
use crate::pipeline::{goto, priority, tunnel};
use crate::state::{Assignment, Use};
use crate::view::View;
use crate::{BridgeId, LocalVlan, OwnerPlan};

/// A network that flows switch.
pub(crate) struct Switched {
    pub vlan: LocalVlan,
    /// The integration bridge's end of the link.
    pub uplink: Option<OfPort>,
    pub ports: BTreeSet<(Kind, OfPort)>,
    /// The MACs in the ports' address pairs, each with the ports that have it.
    borrowed: BTreeMap<MacAddr, BTreeSet<OfPort>>,
    is_tunnelled: bool,
}

impl Switched {
    /// For the plan of the network's own owner. `None` if it is left to NORMAL, and while it has a
    /// port of which nothing is known: what the switch has for the network then stays as it is.
    pub fn of(view: &View<'_>, assignment: &Assignment) -> Option<Self> {
        let (vlan, carrier) = (assignment.record.vlan, &assignment.record.carrier);
        let (segment, uses) = view.own_uses(vlan)?;
        let ports = BTreeSet::from_iter(uses.switched(segment));
        let mut borrowed = BTreeMap::<_, BTreeSet<_>>::new();
        for (mac, ofport) in uses.borrowed(segment) {
            borrowed.entry(mac).or_default().insert(ofport);
        }
        let is_needed = ports.iter().any(|&(kind, _)| kind == Kind::Filtered)
            || uses.contains(Use::Closing(vlan))
            || !borrowed.is_empty();
        is_needed.then(|| Self {
            vlan,
            uplink: (view.config().uplink(carrier)).and_then(|it| view.link_ofports(it).0),
            ports,
            borrowed,
            is_tunnelled: matches!(carrier, Carrier::Tunnel { .. }),
        })
    }

    pub fn plan(&self, plan: &mut OwnerPlan) {
        let on_vlan = || on_vlan(self.vlan);
        let own = [
            flow(
                priority::SWITCHED_NETWORK,
                Stage::Arrived.matching(on_vlan()),
                Stage::Switched.enter(),
            ),
            flow(
                priority::FLOOD,
                Stage::Flood.matching(on_vlan()),
                self.send(|_, _| true, plan),
            ),
            flow(
                priority::UNKNOWN_UNICAST,
                switched(on_vlan()),
                self.send(|kind, _| kind == Kind::Learning, plan),
            ),
        ];
        plan.add(BridgeId::Integration, own);
        let from_uplink = self.admit(priority::FROM_UPLINK, Match::any());
        plan.add(BridgeId::Integration, from_uplink);

        let learns = self.ports.iter().any(|&(kind, _)| kind == Kind::Learning);
        let learner = self.uplink.filter(|_| learns);
        plan.add(
            BridgeId::Integration,
            learner.map(|patch| learning::from_uplink(patch, self.vlan)),
        );
        for (&mac, holders) in &self.borrowed {
            self.share(mac, holders, plan);
        }
    }

    /// Any port that has `mac` in a pair may be the one that uses it, and so may any port that
    /// learns, here or on any other host.
    fn share(&self, mac: MacAddr, holders: &BTreeSet<OfPort>, plan: &mut OwnerPlan) {
        let local = switched(on_vlan(self.vlan)).untagged();
        let delivery = flow(
            priority::SHARED_MAC,
            local.eth_dst(mac),
            self.send(
                |kind, ofport| kind == Kind::Learning || holders.contains(&ofport),
                plan,
            ),
        );
        let from_uplink = self.admit(priority::SHARED_FROM_UPLINK, Match::any().eth_dst(mac));
        plan.add(
            BridgeId::Integration,
            from_uplink.into_iter().chain([delivery]),
        );
        let leaving = Match::any().vlan(self.vlan.tag()).eth_dst(mac);
        let to_all_hosts = goto(tunnel::OUTBOUND, priority::PLAIN, leaving, tunnel::FLOOD);
        plan.add(BridgeId::Tunnel, self.is_tunnelled.then_some(to_all_hosts));
    }

    /// Takes frames from the uplink to the table that switches local ones.
    fn admit(&self, priority: u16, matches: Match) -> Option<Flow> {
        let matches = matches.in_port(self.uplink?).vlan(self.vlan.tag());
        let actions = [Action::PopVlan]
            .into_iter()
            .chain(label(FROM_UPLINK, self.vlan))
            .chain([Stage::Arrived.set(), Action::GotoTable(EGRESS_SWITCHING)]);
        Some(Flow::new(SWITCHING, priority, matches, actions))
    }

    fn send(&self, is_chosen: impl Fn(Kind, OfPort) -> bool, plan: &mut OwnerPlan) -> Vec<Action> {
        let ports = self.ports.iter().filter(|it| is_chosen(it.0, it.1));
        flood(
            self.vlan,
            ports.map(|&(_, ofport)| ofport),
            self.uplink,
            plan,
        )
    }
}
