//! A port's own flows. They never depend on the other ports of its network, which may be unknown.

use std::collections::BTreeSet;

use ipnet::IpNet;
use neutron::{MacAddr, Port};
use openflow::{Action, CtState, Flow, Match, OfPort};

use super::super::{is_on, of_port};
use super::{Stage, flow, label, learning, multicast, on_vlan, switched};
use crate::binding::{Bound, Verdict};
use crate::features::{port_security, routing};
use crate::pipeline::integration::{EGRESS_BASE, EGRESS_SWITCHING, INGRESS_BASE, SWITCHING};
use crate::pipeline::{PORT_REGISTER, VLAN_REGISTER, from_port, priority};
use crate::state::Use;
use crate::view::View;
use crate::{Enforcer, LocalVlan, SwitchPort, Tagging, Vif};

/// Ports that an HA router has on each of its hosts. Only MAC learning knows which one is live.
const ROAMING_OWNERS: [&str; 4] = [
    "network:ha_router_replicated_interface",
    "network:router_ha_interface",
    "network:router_gateway",
    "network:router_centralized_snat",
];

/// How frames reach a port, in the order in which they are flooded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// By its MACs. iptables may filter it.
    Plain,
    /// As on a switch: it may be a bridge itself, or be live on another host.
    Learning,
    /// By its MACs, through the rules in its flows.
    Filtered,
}

impl Kind {
    fn of(view: &View<'_>, bound: &Bound<'_>) -> Self {
        let is_promiscuous = !bound.port.port_security && !bound.port.is_trusted();
        if bound.policy_in(Enforcer::Flows).is_some() {
            Self::Filtered
        } else if is_promiscuous || roams(view, bound.port) {
            Self::Learning
        } else {
            Self::Plain
        }
    }
}

/// A migrating guest is plugged on two hosts as well. A distributed router is here for good.
fn roams(view: &View<'_>, port: &Port) -> bool {
    let is_settled = port
        .active_binding()
        .is_some_and(|binding| binding.host == view.host() && binding.migrating_to.is_none());
    !routing::is_router(view.config(), port)
        && (!is_settled || ROAMING_OWNERS.contains(&port.device_owner.as_str()))
}

/// A running guest keeps the MAC that it was plugged with when the server's changes.
fn own_macs(port: &Port, vif: &Vif) -> BTreeSet<MacAddr> {
    let macs = [port.mac].into_iter().chain(vif.attached_mac);
    macs.filter(|mac| mac.is_unicast()).collect()
}

/// The MACs of its address pairs, which any port of the network may have too.
fn borrowed_macs(port: &Port, vif: &Vif) -> BTreeSet<MacAddr> {
    let own = own_macs(port, vif);
    let macs = port.pairs().map(|pair| pair.mac);
    macs.filter(|mac| mac.is_unicast() && !own.contains(mac))
        .collect()
}

/// What the port asks of its network's flows.
pub(crate) fn uses(
    view: &View<'_>,
    name: &str,
    port: &SwitchPort,
    verdict: &Verdict<'_>,
) -> Vec<Use> {
    let Some((vif, ofport)) = port.vif().zip(port.ofport.valid()).filter(|_| is_on(view)) else {
        return Vec::new();
    };
    match verdict {
        Verdict::Unknown(_) => Vec::new(),
        Verdict::Refused(_) => {
            let known = vif.id.and_then(|id| view.port(id).value());
            let enforcer = (known.filter(|known| known.is_filtered()))
                .and_then(|known| Enforcer::of(&view.config().firewall, name, known.id));
            match (enforcer, port.tagging) {
                (Some(Enforcer::Flows), Tagging::Access(vlan)) => vec![Use::Closing(vlan)],
                _ => Vec::new(),
            }
        }
        Verdict::Bound(bound) => {
            let (kind, borrowed) = (Kind::of(view, bound), borrowed_macs(bound.port, vif));
            let snoops = view.config().snoops() && (kind == Kind::Filtered || !borrowed.is_empty());
            (borrowed.into_iter())
                .map(|mac| Use::Borrowed(bound.segment, mac, ofport))
                .chain([Use::Switched(bound.segment, kind, ofport)])
                .chain(snoops.then_some(Use::Snooping(bound.segment)))
                .collect()
        }
    }
}

pub(in super::super) fn port_flows(
    view: &View<'_>,
    bound: &Bound<'_>,
    vif: &Vif,
    ofport: OfPort,
    vlan: LocalVlan,
) -> Vec<Flow> {
    let (port, kind) = (bound.port, Kind::of(view, bound));
    let (next, delivery) = match kind {
        Kind::Filtered => (EGRESS_BASE, Action::Resubmit(INGRESS_BASE)),
        Kind::Plain | Kind::Learning => (EGRESS_SWITCHING, Action::Output(ofport)),
    };
    let entry = (label(ofport, vlan).into_iter()).chain([Action::GotoTable(next)]);
    let addressed = of_port(ofport).reg(VLAN_REGISTER, vlan.tag().into());
    let mut flows = vec![
        Flow::new(SWITCHING, priority::FROM_PORT, from_port(ofport), entry),
        flow(
            priority::DELIVER,
            Stage::Deliver.matching(addressed),
            [delivery],
        ),
    ];
    if kind == Kind::Learning {
        flows.push(learning::from_port(ofport, vlan));
    }
    if kind == Kind::Filtered {
        flows.extend(to_filter(bound, vif, ofport, vlan));
        if view.config().firewall.stock_multicast {
            flows.extend(unicast_in_disguise(port, vif, vlan));
        }
    } else if !roams(view, port) {
        flows.extend(own_macs(port, vif).into_iter().map(|mac| {
            // A new connection comes back here once it is committed.
            let committed = on_vlan(vlan).ct_state(CtState::NONE, CtState::NEW);
            let matches = switched(committed).untagged().eth_dst(mac);
            flow(priority::TO_PLAIN_PORT, matches, [Action::Output(ofport)])
        }));
    }
    flows
}

/// To the port's ingress filter, from an uplink and from a local port. These hold even while its
/// network has no flows of its own, which take over the borrowed MACs.
fn to_filter(
    bound: &Bound<'_>,
    vif: &Vif,
    ofport: OfPort,
    vlan: LocalVlan,
) -> impl Iterator<Item = Flow> {
    let port = bound.port;
    // A stateless port commits nothing, so a local sender's new connection is committed first.
    let uncommitted = match bound.policy.as_ref().is_some_and(|it| it.stateful) {
        true => CtState::NONE,
        false => CtState::NEW,
    };
    let own = (own_macs(port, vif).into_iter())
        .map(move |mac| (mac, priority::TO_PORT, priority::TO_LOCAL_PORT, uncommitted));
    // These are below the commit anyway, and must match alike for all ports that share the MAC.
    let borrowed = (borrowed_macs(port, vif).into_iter()).map(|mac| {
        (
            mac,
            priority::TO_PAIR,
            priority::TO_LOCAL_PAIR,
            CtState::NONE,
        )
    });
    own.chain(borrowed)
        .flat_map(move |(mac, far, near, uncommitted)| {
            let filter = || Action::Resubmit(INGRESS_BASE);
            let from_uplink = [Action::PopVlan]
                .into_iter()
                .chain(label(ofport, vlan))
                .chain([filter()]);
            let tagged = Match::any().vlan(vlan.tag()).eth_dst(mac);
            let from_local = [Action::set_reg(PORT_REGISTER, ofport.0), filter()];
            [
                Flow::new(SWITCHING, far, tagged, from_uplink),
                flow(
                    near,
                    on_vlan(vlan)
                        .ct_state(CtState::NONE, uncommitted)
                        .eth_dst(mac),
                    from_local,
                ),
            ]
        })
}

/// Where multicast is not filtered, a packet for the port alone must not pass as multicast.
fn unicast_in_disguise(port: &Port, vif: &Vif, vlan: LocalVlan) -> impl Iterator<Item = Flow> {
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
    let sources = port_security::sources(port, vif).into_iter();
    let addresses = BTreeSet::from_iter(sources.filter(is_one_host).map(|(_, prefix)| prefix));
    addresses.into_iter().map(move |address| {
        let matches = multicast(on_vlan(vlan)).ip_dst(address);
        flow(priority::IP_MULTICAST, matches, Stage::Flood.enter())
    })
}
