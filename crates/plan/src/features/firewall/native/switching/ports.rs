//! A port's own flows. They never depend on the other ports of its network, which may be unknown.

use std::collections::BTreeSet;

use ipnet::IpNet;
use model::{MacAddr, Port};
use openflow::CtState;

use super::super::of_port;
use super::{Stage, flow, label, learning, migrating, multicast, on_vlan, switched};
use crate::features::prelude::*;
use crate::features::{dvr, port_security};
use crate::pipeline::integration::*;
use crate::pipeline::migration::Flag;

/// How frames reach a port, in the order in which they are flooded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Delivery {
    /// By its MACs. iptables may filter it.
    Plain,
    /// As on a switch: it may be a bridge itself, or be live on another host.
    Learning,
    /// By its MACs, through the rules in its flows.
    Filtered,
}

impl Delivery {
    pub fn of(view: &View<'_>, bound: &BoundPort<'_>) -> Self {
        let is_promiscuous = !bound.port.port_security && !bound.port.device_owner.is_trusted();
        if bound.policy_in(Enforcer::Flows).is_some() {
            Self::Filtered
        } else if is_promiscuous || roams(view, bound.port) {
            Self::Learning
        } else {
            Self::Plain
        }
    }
}

/// Whether only learning tells if the port is live here. A distributed router is here for good, and
/// a migrating guest has flows of its own.
pub(crate) fn roams(view: &View<'_>, port: &Port) -> bool {
    let owner = &port.device_owner;
    let is_settled = owner.is_compute()
        || owner.is_subport()
        || (port.active_binding()).is_some_and(|binding| binding.host == view.host());
    !dvr::is_router(view.config(), port) && (!is_settled || owner.is_roaming())
}

fn unicast_macs(bound: &BoundPort<'_>) -> impl Iterator<Item = MacAddr> {
    bound.own_macs().into_iter().filter(|mac| mac.is_unicast())
}

/// The MACs of its address pairs, which any port of the network may have too.
pub(crate) fn borrowed_macs(bound: &BoundPort<'_>) -> BTreeSet<MacAddr> {
    let macs = bound.port.pairs().map(|pair| pair.mac);
    let is_borrowed = |mac: &MacAddr| mac.is_unicast() && !bound.own_macs().contains(mac);
    macs.filter(is_borrowed).collect()
}

pub(in super::super) fn port_flows(
    view: &View<'_>,
    bound: &BoundPort<'_>,
    ofport: OfPort,
    vlan: LocalVlan,
) -> Vec<Flow> {
    let kind = Delivery::of(view, bound);
    let (next, delivery) = match kind {
        Delivery::Filtered => (EGRESS_BASE, INGRESS_BASE.resubmit()),
        Delivery::Plain | Delivery::Learning => (EGRESS_SWITCHING, Action::Output(ofport)),
    };
    let entry = (label(ofport, vlan).into_iter()).chain([next.jump()]);
    let addressed = of_port(ofport).register(VLAN_REGISTER, vlan.tag().into());
    let mut flows = vec![
        SWITCHING.flow(priority::FROM_PORT, from_port(ofport), entry),
        flow(
            priority::DELIVER,
            Stage::Deliver.matching(addressed),
            [delivery],
        ),
    ];
    if kind == Delivery::Learning {
        flows.push(learning::behind_port(ofport, vlan));
    }
    let mut if_here = on_vlan(vlan);
    if let Some(migration) = (view.migration_of(bound)).filter(|it| migrating::may_be_away(it)) {
        if_here = Flag::Away.is(false, if_here);
        if migration.end == MigrationEnd::Target {
            let (id, sent) = (bound.port.id, Match::any());
            flows.extend(migrating::note_arrival(id, migration, vlan, ofport, sent));
        }
    }
    if kind == Delivery::Filtered {
        flows.extend(to_filter(bound, ofport, vlan, &if_here));
        if view.config().firewall.stock_multicast {
            flows.extend(unicast_in_disguise(bound, vlan));
        }
    } else if !roams(view, bound.port) {
        flows.extend(unicast_macs(bound).map(|mac| {
            // A new connection comes back here once it is committed.
            let committed = if_here.clone().ct_state(CtState::NONE, CtState::NEW);
            let matches = switched(committed).untagged().eth_dst(mac);
            flow(priority::TO_PLAIN_PORT, matches, [Action::Output(ofport)])
        }));
    }
    flows
}

/// To the port's ingress filter, from an uplink and from a local port. These hold even while its
/// network has no flows of its own, which take over the borrowed MACs.
fn to_filter(bound: &BoundPort<'_>, ofport: OfPort, vlan: LocalVlan, if_here: &Match) -> Vec<Flow> {
    use priority::{TO_LOCAL_PAIR, TO_LOCAL_PORT, TO_PAIR, TO_PORT};

    // A stateless port commits nothing, so a local sender's new connection is committed first.
    let is_stateful = bound.policy.as_ref().is_some_and(|it| it.stateful);
    let uncommitted = if is_stateful {
        CtState::NONE
    } else {
        CtState::NEW
    };
    let mut flows = Vec::new();
    let mut deliver = |mac, far, near, local: Match| {
        let filter = || INGRESS_BASE.resubmit();
        let tagged = Match::any().vlan(vlan.tag()).eth_dst(mac);
        let untag = [Action::PopVlan].into_iter().chain(label(ofport, vlan));
        flows.push(SWITCHING.flow(far, tagged, untag.chain([filter()])));
        let actions = [PORT_REGISTER.set(ofport.0), filter()];
        flows.push(flow(near, local.eth_dst(mac), actions));
    };
    for mac in unicast_macs(bound) {
        let local = if_here.clone().ct_state(CtState::NONE, uncommitted);
        deliver(mac, TO_PORT, TO_LOCAL_PORT, local);
    }
    // These are below the commit anyway, and must match alike for all ports that share the MAC.
    for mac in borrowed_macs(bound) {
        deliver(mac, TO_PAIR, TO_LOCAL_PAIR, on_vlan(vlan));
    }
    flows
}

/// Where multicast is not filtered, a packet for the port alone must not pass as multicast.
fn unicast_in_disguise(bound: &BoundPort<'_>, vlan: LocalVlan) -> impl Iterator<Item = Flow> {
    let is_one_host = |&(mac, prefix): &(MacAddr, IpNet)| match prefix {
        IpNet::V4(net) => {
            let address = net.addr();
            mac.is_unicast()
                && net.prefix_len() == net.max_prefix_len()
                && !address.is_multicast()
                && !address.is_broadcast()
        }
        IpNet::V6(_) => false,
    };
    let sources = port_security::sources(bound).into_iter();
    let addresses = BTreeSet::from_iter(sources.filter(is_one_host).map(|(_, prefix)| prefix));
    addresses.into_iter().map(move |address| {
        let matches = multicast(on_vlan(vlan)).ip_dst(address);
        flow(priority::IP_MULTICAST, matches, Stage::Flood.enter())
    })
}
