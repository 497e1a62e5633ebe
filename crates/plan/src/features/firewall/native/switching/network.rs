//! The flows of a network that flows switch: for every frame that is not for one known port.

use std::collections::{BTreeMap, BTreeSet};

use model::{MacAddr, Port, PortId, SegmentId, SegmentType};

use super::{
    Delivery, FROM_UPLINK, Stage, borrowed_macs, flood, flow, label, learning, migrating, on_vlan,
    switched,
};
use crate::Tagging;
use crate::features::prelude::*;
use crate::pipeline::integration::{EGRESS_SWITCHING, SWITCHING};

/// What ports ask of their networks' flows.
#[derive(Default)]
pub(crate) struct SwitchedPorts {
    ports: Demands<SegmentId, (Delivery, OfPort)>,
    /// The MACs in their address pairs.
    borrowed: Demands<SegmentId, (MacAddr, OfPort)>,
    /// The VLANs that a filtered port is still on, though it is closed.
    closing: Demands<LocalVlan>,
}

impl SwitchedPorts {
    pub fn set(&mut self, view: &View<'_>, port: &PortBinding<'_>, stale: &mut Stale) {
        let (mut switched, mut borrowed, mut closing) = (None, Vec::new(), None);
        match &port.result {
            Some(Ok(bound)) if let Some(ofport) = bound.switch.ofport.valid() => {
                switched = Some((bound.segment, (Delivery::of(view, bound), ofport)));
                let macs = borrowed_macs(bound).into_iter();
                borrowed.extend(macs.map(|mac| (bound.segment, (mac, ofport))));
            }
            Some(Err(Unbound::Refused(_))) => closing = filtered_on(view, port.name),
            _ => {}
        }
        self.ports.set(port.name, switched, stale);
        self.borrowed.set(port.name, borrowed, stale);
        self.closing
            .set(port.name, closing.map(|vlan| (vlan, ())), stale);
    }

    /// `None` if the network is left to NORMAL, and while one of its ports is held: what the switch
    /// has for the network then stays as it is.
    pub fn network(&self, view: &View<'_>, network: &Assignment) -> Option<SwitchedNetwork> {
        let (vlan, segment_type) = (network.record.vlan, &network.record.segment_type);
        if view.has_held_port(vlan) {
            return None;
        }
        let ports = Vec::from_iter(view.demands(&self.ports, network.segment).copied());
        let mut borrowed = BTreeMap::<_, BTreeSet<_>>::new();
        for &(mac, ofport) in view.demands(&self.borrowed, network.segment) {
            borrowed.entry(mac).or_default().insert(ofport);
        }
        let migrations = view.migrations(network.segment);
        let migrations = Vec::from_iter(migrations.map(|(id, it)| (id, it.clone())));
        let is_needed = ports.iter().any(|it| it.0 == Delivery::Filtered)
            || view.is_demanded(&self.closing, vlan)
            || !borrowed.is_empty()
            || !migrations.is_empty();
        is_needed.then(|| SwitchedNetwork {
            vlan,
            uplink: view.uplink_ofport(segment_type),
            ports,
            borrowed,
            migrations,
            is_tunnelled: matches!(segment_type, SegmentType::Tunnel { .. }),
        })
    }
}

/// The VLAN that a port is on, if flows filter it.
fn filtered_on(view: &View<'_>, name: &PortName) -> Option<LocalVlan> {
    let switch = view.switch_port(name)?;
    let port = view.get::<Port>(switch.vif()?.id?).value()?;
    let enforcer = Enforcer::of(&view.config().firewall, name, port.id)?;
    if enforcer != Enforcer::Flows || !port.is_filtered() {
        return None;
    }
    switch.ofport.valid()?;
    match switch.tagging {
        Tagging::Access(vlan) => Some(vlan),
        _ => view.sent_tag(name)?.vlan(),
    }
}

/// A network that flows switch.
pub(crate) struct SwitchedNetwork {
    vlan: LocalVlan,
    /// The integration bridge's end of the link.
    uplink: Option<OfPort>,
    /// In the order in which they are flooded.
    ports: Vec<(Delivery, OfPort)>,
    /// The MACs in the ports' address pairs, each with the ports that have it.
    borrowed: BTreeMap<MacAddr, BTreeSet<OfPort>>,
    migrations: Vec<(PortId, Migration)>,
    is_tunnelled: bool,
}

impl SwitchedNetwork {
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
                self.send(|delivery, _| delivery == Delivery::Learning, plan),
            ),
        ];
        plan.br_int(own);
        let from_uplink = self.admit(priority::FROM_UPLINK, Match::any());
        plan.br_int(from_uplink);
        // While these flows are held, a link that is made anew must not reach NORMAL.
        let from_elsewhere = Match::any().vlan(self.vlan.tag());
        plan.br_int([SWITCHING.drop(priority::NOT_FROM_UPLINK, from_elsewhere)]);

        if let Some(patch) = self.uplink
            && self.ports.iter().any(|it| it.0 == Delivery::Learning)
        {
            plan.br_int([learning::behind_uplink(patch, self.vlan)]);
        }
        for (&mac, holders) in &self.borrowed {
            self.share(mac, holders, plan);
        }
        if let Some(patch) = self.uplink {
            migrating::plan_network(&self.migrations, self.vlan, patch, plan);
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
                |delivery, ofport| delivery == Delivery::Learning || holders.contains(&ofport),
                plan,
            ),
        );
        let from_uplink = self.admit(priority::SHARED_FROM_UPLINK, Match::any().eth_dst(mac));
        plan.br_int(from_uplink.into_iter().chain([delivery]));
        if self.is_tunnelled {
            let leaving = Match::any().vlan(self.vlan.tag()).eth_dst(mac);
            let to_all_hosts = tunnel::OUTBOUND.goto(priority::PLAIN, leaving, tunnel::FLOOD);
            plan.add(BridgeId::Tunnel, [to_all_hosts]);
        }
    }

    /// Takes frames from the uplink to the table that switches local ones.
    fn admit(&self, priority: Priority, matches: Match) -> Option<Flow> {
        let matches = matches.in_port(self.uplink?).vlan(self.vlan.tag());
        let actions = [Action::PopVlan]
            .into_iter()
            .chain(label(FROM_UPLINK, self.vlan))
            .chain([Stage::Arrived.set(), EGRESS_SWITCHING.jump()]);
        Some(SWITCHING.flow(priority, matches, actions))
    }

    fn send(
        &self,
        is_chosen: impl Fn(Delivery, OfPort) -> bool,
        plan: &mut OwnerPlan,
    ) -> Vec<Action> {
        let ports = self.ports.iter().filter(|it| is_chosen(it.0, it.1));
        flood(
            self.vlan,
            ports.map(|&(_, ofport)| ofport),
            self.uplink,
            plan,
        )
    }
}
