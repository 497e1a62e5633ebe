//! A distributed router's own ports, and the ports that other hosts route to.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;

use model::{MacAddr, Port, SegmentType};
use openflow::eth_type;

use super::{Dvr, InheritedRouting, Uplink, is_router};
use crate::Tagging;
use crate::features::prelude::*;
use crate::pipeline::icmpv6::ROUTER_ADVERTISEMENT;
use crate::pipeline::integration::{ENTRY, PACKET_RATE, SWITCHING};

/// An open port, and the way between it and the other hosts.
struct Path<'a> {
    bound: &'a BoundPort<'a>,
    ofport: OfPort,
    vlan: LocalVlan,

    bridge: BridgeId,
    uplink: Uplink,
    /// The integration bridge's end of the link.
    patch: Option<OfPort>,
}

impl Dvr {
    pub(super) fn plan_open(&self, view: &View<'_>, open: &AdmittedPort<'_>, plan: &mut OwnerPlan) {
        let bound = &open.bound;
        let bridge = view.config().uplink(bound.segment_type);
        let Some((bridge, uplink)) = bridge.zip(bridge.and_then(Uplink::of)) else {
            return;
        };
        let path = Path {
            bound,
            ofport: open.ofport,
            vlan: open.record.vlan,

            bridge,
            uplink,
            patch: view.link_ofports(bridge).0,
        };
        if !is_router(view.config(), bound.port) {
            self.plan_addressee(view, &path, plan);
        } else if let Some(own) = self.host_mac(view) {
            plan.add(bridge, path.leaving_router(own));
            plan.br_int(path.entering_router(own));
            if bound.switch.tagging != Tagging::Access(path.vlan) {
                plan.br_int([ENTRY.drop(priority::CLOSED_PORT, from_port(path.ofport))]);
            }
        }
    }

    /// A port that keeps its filters may be a router, whose MAC must not get out meanwhile. And until
    /// a VLAN's routers are known, its ports get routed frames as they did before.
    pub(super) fn hold(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        // One that has lost its device can be back on its VLAN before its dead tag lands.
        if (port.keeps_flows || (port.phase.is_closed() && !port.switch.is_dead()))
            && let Some(record) = &port.vif.record
        {
            plan.holds.push(HoldScope::Routers(record.vlan));
        }
        let lacks_facts = match port.phase {
            PortPhase::Held(_) => true,
            PortPhase::Open => port
                .switch
                .inherited_vlan()
                .is_some_and(|vlan| view.has_unknown_port(vlan)),
            _ => false,
        };
        if lacks_facts
            && let Some(ofport) = port.switch.ofport.valid()
            && let Some(InheritedRouting { deliveries, .. }) = view.read(&self.inherited, &())
        {
            let own = deliveries.range((ofport, MacAddr::nil())..=(ofport, MacAddr::broadcast()));
            plan.holds
                .extend(own.map(|&(_, mac)| HoldScope::RoutedTo(mac)));
        }
    }

    /// Holding is not enough for a router: an uplink that was made anew has no flow to hold.
    pub(super) fn plan_held_router(
        &self,
        view: &View<'_>,
        port: &PluggedPort<'_>,
        plan: &mut OwnerPlan,
    ) {
        if let PortPhase::Held(vlan) = port.phase
            && let Some((router, own)) = self.inherited_router(view, port.switch)
            && let Some(record) = &port.vif.record
            && let Some(bridge) = view.config().uplink(&record.segment_type)
            && let Some(uplink) = Uplink::of(bridge)
        {
            plan.add(bridge, [uplink.replace_router_mac(vlan, router, own)]);
        }
    }

    fn plan_addressee(&self, view: &View<'_>, path: &Path<'_>, plan: &mut OwnerPlan) {
        let bound = path.bound;
        let paired = bound.port.pairs().map(|pair| pair.mac);
        let mut macs = BTreeSet::from_iter(paired.chain([bound.port.mac]));
        macs.retain(|mac| mac.is_unicast());
        plan.br_int(macs.iter().filter_map(|&mac| path.admit(mac)));
        // Any port that is unknown may be a router.
        if view.has_unknown_port(path.vlan) {
            return;
        }
        let routers = || view.demands(&self.routers, bound.segment).copied();
        // Another port with one of these MACs may have chosen another router as the source.
        if bound.policy_in(Enforcer::Flows).is_none() {
            let routers: BTreeSet<_> = routers().map(|(_, mac)| mac).collect();
            for router in routers {
                plan.br_int(macs.iter().filter_map(|&mac| path.deliver(router, mac)));
            }
        }
        for ethertype in [eth_type::IPV4, eth_type::IPV6] {
            let routers =
                routers().filter(|(address, _)| address.is_ipv4() == (ethertype == eth_type::IPV4));
            let Some(router) = nearest(routers, bound.port) else {
                continue;
            };
            let restore = |&mac| path.restore(router, mac, ethertype);
            plan.br_int(macs.iter().filter_map(restore));
        }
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
        Some(match *self.bound.segment_type {
            SegmentType::Provider {
                vlan: Some(outer), ..
            } => from_port(self.patch?).vlan(outer),
            SegmentType::Provider { vlan: None, .. } => from_port(self.patch?).untagged(),
            _ => self.on_local_vlan(),
        })
    }

    fn is_flat(&self) -> bool {
        matches!(
            self.bound.segment_type,
            SegmentType::Provider { vlan: None, .. }
        )
    }

    /// Puts a routed frame on the local VLAN, and sends it on as any other from the uplink.
    fn onward(&self, priority: Priority, matches: Match, first: Action) -> Flow {
        let push = self.is_flat().then_some(Action::PushVlan);
        let translate = matches!(self.bound.segment_type, SegmentType::Provider { .. })
            .then(|| Action::set_vlan(self.vlan.tag()));
        let actions = [first].into_iter().chain(push).chain(translate);
        self.uplink
            .routed
            .flow(priority, matches, actions.chain([PACKET_RATE.jump()]))
    }

    /// Needs no router here. The register only tells a later agent whose flow this is.
    fn admit(&self, mac: MacAddr) -> Option<Flow> {
        let owner = PORT_REGISTER.set(self.ofport.0);
        Some(self.onward(priority::ADMIT_ROUTED, self.arriving()?.eth_dst(mac), owner))
    }

    fn restore(&self, router: MacAddr, mac: MacAddr, ethertype: u16) -> Option<Flow> {
        let matches = self.arriving()?.eth_dst(mac).eth_type(ethertype);
        let restore = Action::set_mac(Field::EthSrc, router);
        Some(self.onward(priority::RESTORE_ROUTER, matches, restore))
    }

    /// NORMAL would learn that the router is behind the uplink.
    fn deliver(&self, router: MacAddr, mac: MacAddr) -> Option<Flow> {
        let matches = from_port(self.patch?).vlan(self.vlan.tag());
        // An address pair cannot take a MAC from the port that owns it.
        let priority = if mac == self.bound.port.mac {
            priority::ROUTED_TO_PORT
        } else {
            priority::ROUTED_TO_PAIR
        };
        let actions = [Action::PopVlan, Action::Output(self.ofport)];
        Some(SWITCHING.flow(priority, matches.eth_src(router).eth_dst(mac), actions))
    }

    fn leaving_router(&self, own: MacAddr) -> Vec<Flow> {
        let (table, router) = (self.uplink.from_router, self.bound.port.mac);
        let sent = || self.on_local_vlan().eth_src(router);
        let mut flows = vec![
            self.uplink.replace_router_mac(self.vlan, router, own),
            table.drop(priority::TO_ROUTER, self.on_local_vlan().eth_dst(router)),
        ];
        // A provider network may have stations without a router of their own, and its switches
        // learn where a guest is from its ARP requests.
        if self.bridge == BridgeId::Tunnel {
            let local_matters = self
                .bound
                .port
                .fixed_ips
                .iter()
                .map(|address| match *address {
                    IpAddr::V4(address) => self.on_local_vlan().arp().arp_tpa(address.into()),
                    IpAddr::V6(_) => sent().icmpv6(ROUTER_ADVERTISEMENT),
                });
            flows.extend(local_matters.map(|matches| table.drop(priority::STAYS_LOCAL, matches)));
        }
        flows
    }

    fn entering_router(&self, own: MacAddr) -> impl Iterator<Item = Flow> {
        let router = self.bound.port.mac;
        // The ARP responder answers to a request's Ethernet source, as some stations do.
        // A router without IPv4 has the flow too, since a later agent knows routers by it.
        let answer = self.arriving().map(|arriving| {
            let pop = (!self.is_flat()).then_some(Action::PopVlan);
            let actions = [Action::set_mac(Field::EthDst, router)]
                .into_iter()
                .chain(pop);
            self.uplink.to_router.flow(
                priority::ARP_TO_ROUTER,
                arriving.eth_dst(own).arp_tha(router),
                actions.chain([Action::Output(self.ofport)]),
            )
        });
        let stray = self.patch.map(|patch| {
            let matches = from_port(patch).vlan(self.vlan.tag()).eth_src(router);
            SWITCHING.drop(priority::STRAY_ROUTER, matches)
        });
        answer.into_iter().chain(stray)
    }
}
