//! A distributed router's own ports, and the ports that other hosts route to.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;

use neutron::{Carrier, MacAddr, Port};
use openflow::{Action, Field, Flow, Match, OfPort, eth_type};

use super::{Uplink, is_on, is_router};
use crate::binding::Bound;
use crate::pipeline::icmpv6::ROUTER_ADVERTISEMENT;
use crate::pipeline::integration::{PACKET_RATE, SWITCHING};
use crate::pipeline::{PORT_REGISTER, drop, from_port, priority};
use crate::view::View;
use crate::{BridgeId, Enforcer, LocalVlan, OwnerPlan, Row, Scope, SwitchPort};

/// An open port, and the way between it and the other hosts.
struct Path<'a> {
    port: &'a Port,
    ofport: OfPort,
    vlan: LocalVlan,
    carrier: &'a Carrier,
    bridge: BridgeId,
    uplink: Uplink,
    /// The integration bridge's end of the link.
    patch: Option<OfPort>,
}

pub(in crate::features) fn plan_port(
    view: &View<'_>,
    bound: &Bound<'_>,
    ofport: OfPort,
    vlan: LocalVlan,
    plan: &mut OwnerPlan,
) {
    let bridge = view.config().uplink(bound.carrier).filter(|_| is_on(view));
    let Some((bridge, uplink)) = bridge.zip(bridge.and_then(Uplink::of)) else {
        return;
    };
    let path = Path {
        port: bound.port,
        ofport,
        vlan,
        carrier: bound.carrier,
        bridge,
        uplink,
        patch: view.link_ofports(bridge).0,
    };
    if !is_router(view.config(), bound.port) {
        plan_addressee(view, bound, &path, plan);
    } else if let Some(own) = view.own_mac() {
        plan.add(bridge, path.leaving_router(own));
        plan.add(BridgeId::Integration, path.entering_router(own));
    }
}

/// A port that keeps its filters may be a router, whose MAC must not get out meanwhile. And until
/// a VLAN's routers are known, its ports get routed frames as they did before.
pub(in crate::features) fn hold(view: &View<'_>, port: &SwitchPort, plan: &mut OwnerPlan) {
    let record = port.vif().and_then(|vif| vif.record.as_ref());
    let Some((record, ofport)) = record.zip(port.ofport.valid()).filter(|_| is_on(view)) else {
        return;
    };
    if plan.holds.contains(&Scope::Port(ofport)) {
        plan.holds.push(Scope::Routers(record.vlan));
    }
    let is_closed = plan.rows.iter().any(|(_, row)| *row == Row::Dead);
    let lacks_facts = |vlan| plan.holds.contains(&Scope::Vlan(vlan)) || view.has_held_port(vlan);
    if !is_closed && port.inherited_vlan().is_some_and(lacks_facts) {
        let macs = view.inherited_deliveries(ofport);
        plan.holds.extend(macs.map(Scope::RoutedTo));
    }
}

fn plan_addressee(view: &View<'_>, bound: &Bound<'_>, path: &Path<'_>, plan: &mut OwnerPlan) {
    let paired = bound.port.pairs().map(|pair| pair.mac);
    let macs: BTreeSet<_> = paired
        .chain([bound.port.mac])
        .filter(|mac| mac.is_unicast())
        .collect();
    plan.add(
        BridgeId::Integration,
        macs.iter().filter_map(|&mac| path.admit(mac)),
    );
    // Any port that is held may be a router.
    if view.has_held_port(path.vlan) {
        return;
    }
    // Another port with one of these MACs may have chosen another router as the source.
    if bound.policy_in(Enforcer::Flows).is_none() {
        let routers: BTreeSet<_> = view.routers(bound.segment).map(|(_, mac)| mac).collect();
        for router in routers {
            plan.add(
                BridgeId::Integration,
                macs.iter().filter_map(|&mac| path.deliver(router, mac)),
            );
        }
    }
    for ethertype in [eth_type::IPV4, eth_type::IPV6] {
        let routers = view
            .routers(bound.segment)
            .filter(|(address, _)| address.is_ipv4() == (ethertype == eth_type::IPV4));
        let Some(router) = nearest(routers, bound.port) else {
            continue;
        };
        plan.add(
            BridgeId::Integration,
            macs.iter()
                .filter_map(|&mac| path.restore(router, mac, ethertype)),
        );
    }
}

/// The router on the port's subnet, or else any. A network's subnets do not overlap, so that is the
/// one whose address has the longest prefix in common with one of the port's.
fn nearest(routers: impl Iterator<Item = (IpAddr, MacAddr)>, port: &Port) -> Option<MacAddr> {
    let common_prefix = |one: IpAddr, other: IpAddr| match (one, other) {
        (IpAddr::V4(one), IpAddr::V4(other)) => (one.to_bits() ^ other.to_bits()).leading_zeros(),
        (IpAddr::V6(one), IpAddr::V6(other)) => (one.to_bits() ^ other.to_bits()).leading_zeros(),
        _ => 0,
    };
    let closeness = |router| {
        let own = port.fixed_ips.iter();
        own.map(|&address| common_prefix(router, address)).max()
    };
    let best = routers.min_by_key(|&(address, _)| Reverse(closeness(address)));
    best.map(|(_, mac)| mac)
}

impl Path<'_> {
    fn on_local_vlan(&self) -> Match {
        Match::any().vlan(self.vlan.tag())
    }

    /// The network's frames as they come from the uplink: only the tunnel bridge has translated them.
    /// A provider's tag names a network only together with its physical network.
    fn arriving(&self) -> Option<Match> {
        Some(match *self.carrier {
            Carrier::Provider {
                vlan: Some(outer), ..
            } => from_port(self.patch?).vlan(outer),
            Carrier::Provider { vlan: None, .. } => from_port(self.patch?).untagged(),
            _ => self.on_local_vlan(),
        })
    }

    fn is_flat(&self) -> bool {
        matches!(self.carrier, Carrier::Provider { vlan: None, .. })
    }

    /// Puts a routed frame on the local VLAN, and sends it on as any other from the uplink.
    fn onward(&self, priority: u16, matches: Match, first: Action) -> Flow {
        let push = self.is_flat().then_some(Action::PushVlan);
        let translate = matches!(self.carrier, Carrier::Provider { .. })
            .then(|| Action::set_vlan(self.vlan.tag()));
        let actions = [first].into_iter().chain(push).chain(translate);
        Flow::new(
            self.uplink.routed,
            priority,
            matches,
            actions.chain([Action::GotoTable(PACKET_RATE)]),
        )
    }

    /// Needs no router here. The register only tells a later agent whose flow this is.
    fn admit(&self, mac: MacAddr) -> Option<Flow> {
        let owner = Action::set_reg(PORT_REGISTER, self.ofport.0);
        Some(self.onward(priority::ADMIT_ROUTED, self.arriving()?.eth_dst(mac), owner))
    }

    fn restore(&self, router: MacAddr, mac: MacAddr, ethertype: u16) -> Option<Flow> {
        Some(self.onward(
            priority::RESTORE_ROUTER,
            self.arriving()?.eth_dst(mac).eth_type(ethertype),
            Action::set_mac(Field::EthSrc, router),
        ))
    }

    /// NORMAL would learn that the router is behind the uplink.
    fn deliver(&self, router: MacAddr, mac: MacAddr) -> Option<Flow> {
        let matches = from_port(self.patch?).vlan(self.vlan.tag());
        // An address pair cannot take a MAC from the port that owns it.
        let priority = if mac == self.port.mac {
            priority::ROUTED_TO_PORT
        } else {
            priority::ROUTED_TO_PAIR
        };
        Some(Flow::new(
            SWITCHING,
            priority,
            matches.eth_src(router).eth_dst(mac),
            [Action::PopVlan, Action::Output(self.ofport)],
        ))
    }

    fn leaving_router(&self, own: MacAddr) -> Vec<Flow> {
        let (table, router) = (self.uplink.from_router, self.port.mac);
        let disguise = [
            Action::set_mac(Field::EthSrc, own),
            Action::GotoTable(self.uplink.outbound),
        ];
        let mut flows = vec![
            Flow::new(
                table,
                priority::PLAIN,
                self.on_local_vlan().eth_src(router),
                disguise,
            ),
            drop(
                table,
                priority::TO_ROUTER,
                self.on_local_vlan().eth_dst(router),
            ),
        ];
        // A provider network may have stations without a router of their own, and its switches
        // learn where a guest is from its ARP requests.
        if self.bridge == BridgeId::Tunnel {
            let local_matters = self.port.fixed_ips.iter().map(|address| match *address {
                IpAddr::V4(address) => self.on_local_vlan().arp().arp_tpa(address.into()),
                IpAddr::V6(_) => {
                    (self.on_local_vlan().eth_src(router)).icmpv6(ROUTER_ADVERTISEMENT)
                }
            });
            flows.extend(local_matters.map(|matches| drop(table, priority::STAYS_LOCAL, matches)));
        }
        flows
    }

    fn entering_router(&self, own: MacAddr) -> impl Iterator<Item = Flow> {
        let router = self.port.mac;
        // The ARP responder answers to a request's Ethernet source, as some stations do.
        let asks = self.port.fixed_ips.iter().any(IpAddr::is_ipv4);
        let answer = self.arriving().filter(|_| asks).map(|arriving| {
            let pop = (!self.is_flat()).then_some(Action::PopVlan);
            let actions = [Action::set_mac(Field::EthDst, router)]
                .into_iter()
                .chain(pop);
            Flow::new(
                self.uplink.to_router,
                priority::ARP_TO_ROUTER,
                arriving.eth_dst(own).arp_tha(router),
                actions.chain([Action::Output(self.ofport)]),
            )
        });
        let stray = self.patch.map(|patch| {
            let matches = from_port(patch).vlan(self.vlan.tag()).eth_src(router);
            drop(SWITCHING, priority::STRAY_ROUTER, matches)
        });
        answer.into_iter().chain(stray)
    }
}
