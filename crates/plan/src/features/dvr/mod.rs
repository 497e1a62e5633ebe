//! Distributed routing (DVR). A distributed router has the same MACs on every host, so between
//! hosts its frames carry the sending host's MAC instead. docs/dev/routing.md has the whole path.

mod ports;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use model::{MacAddr, Port, SegmentId};

use crate::features::prelude::*;
use crate::port::life_cycle::lagging_bridge;
use crate::{SwitchPort, Tagging};

/// What differs between the two kinds of bridge by which a network leaves the host.
struct Uplink {
    /// On the uplink: where a router's MAC is replaced, and the table that follows.
    from_router: Table,
    outbound: Table,
    /// On the uplink: where other hosts' MACs are kept from being learned.
    from_host: Table,
    unlearned_priority: Priority,
    /// On the integration bridge: where frames from other hosts' MACs go, and those to this one's.
    routed: Table,
    routed_priority: Priority,
    to_router: Table,
}

impl Uplink {
    fn of(bridge: BridgeId) -> Option<Self> {
        match bridge {
            BridgeId::Integration | BridgeId::Tap => None,
            BridgeId::Tunnel => Some(Self {
                from_router: tunnel::FROM_ROUTER,
                outbound: tunnel::OUTBOUND,
                from_host: tunnel::FROM_HOST,
                unlearned_priority: priority::PLAIN,
                routed: integration::ROUTED_BY_TUNNEL,
                routed_priority: priority::FROM_HOST_BY_TUNNEL,
                to_router: integration::TO_ROUTER_BY_TUNNEL,
            }),
            BridgeId::Physical(_) => Some(Self {
                from_router: physical::FROM_ROUTER,
                outbound: physical::OUTBOUND,
                from_host: physical::FROM_HOST,
                unlearned_priority: priority::UNLEARNED,
                routed: integration::ROUTED_BY_PROVIDER,
                routed_priority: priority::FROM_HOST_BY_PROVIDER,
                to_router: integration::TO_ROUTER_BY_PROVIDER,
            }),
        }
    }

    fn replace_router_mac(&self, vlan: LocalVlan, router: MacAddr, own: MacAddr) -> Flow {
        let matches = Match::any().vlan(vlan.tag()).eth_src(router);
        let actions = [Action::set_mac(Field::EthSrc, own), self.outbound.jump()];
        self.from_router.flow(priority::PLAIN, matches, actions)
    }
}

#[derive(Default)]
pub(super) struct Dvr {
    /// This host's MAC, once the server has told the hosts' MACs.
    host_mac: Tracked<(), MacAddr>,
    other_hosts: BTreeSet<MacAddr>,
    /// The addresses of the distributed routers that are plugged here, each with its MAC.
    routers: Demands<SegmentId, (IpAddr, MacAddr)>,
    inherited: Tracked<(), InheritedRouting>,
}

/// What the integration bridge's flows say of routing as it was before this agent started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InheritedRouting {
    /// The MACs that each port got frames for. A flow that restores a router's MAC names no port,
    /// and must stay no longer than the delivery that follows it.
    pub deliveries: BTreeSet<(OfPort, MacAddr)>,
    /// The host MAC that stood for each distributed router's port. Its ofport alone would not tell
    /// the port, since the stock agent leaves the flows of routers that have gone.
    pub routers: BTreeMap<(OfPort, MacAddr), MacAddr>,
}

impl Dvr {
    fn host_mac(&self, view: &View<'_>) -> Option<MacAddr> {
        view.read(&self.host_mac, &()).copied()
    }

    /// The port's MAC and the host's, if an earlier agent had the port as a distributed router's.
    fn inherited_router(&self, view: &View<'_>, port: &SwitchPort) -> Option<(MacAddr, MacAddr)> {
        let (ofport, router) = (port.ofport.valid()?, port.vif()?.attached_mac?);
        let routers = &view.read(&self.inherited, &())?.routers;
        Some((router, *routers.get(&(ofport, router))?))
    }
}

impl Feature for Dvr {
    fn is_on(config: &Config) -> bool {
        config.distributed_routing
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        use integration::*;
        use priority::{ADMIT_ROUTED, ROUTED_TO_PAIR, ROUTED_TO_PORT, STRAY_ROUTER};

        let mac = |field| found.matches.get_mac(field);
        let leads_to = |tables: [Table; 2]| tables.iter().any(|it| found.actions == [it.jump()]);
        match (found.table, found.priority) {
            (ENTRY, _)
                if leads_to([ROUTED_BY_TUNNEL, ROUTED_BY_PROVIDER])
                    || leads_to([TO_ROUTER_BY_TUNNEL, TO_ROUTER_BY_PROVIDER]) =>
            {
                Some(HoldScope::HostMacs)
            }
            // The translations that we wrote for a held VLAN lie behind these, also once routing is off.
            (physical::ENTRY, priority::TO_ROUTER_CHECK)
            | (physical::FROM_ROUTER | tunnel::FROM_HOST, priority::DEFAULT) => {
                Some(HoldScope::Shared)
            }
            (tunnel::FROM_HOST | physical::FROM_HOST, _) => {
                mac(Field::EthSrc).and(Some(HoldScope::HostMacs))
            }
            // The port that these match is the uplink's.
            (ROUTED_BY_TUNNEL | ROUTED_BY_PROVIDER, ADMIT_ROUTED)
            | (TO_ROUTER_BY_TUNNEL | TO_ROUTER_BY_PROVIDER, _) => {
                found.addressee().map(HoldScope::Port)
            }
            (ROUTED_BY_TUNNEL | ROUTED_BY_PROVIDER, _)
            | (SWITCHING, ROUTED_TO_PORT | ROUTED_TO_PAIR) => {
                mac(Field::EthDst).map(HoldScope::RoutedTo)
            }
            (SWITCHING, STRAY_ROUTER) | (tunnel::FROM_ROUTER | physical::FROM_ROUTER, _) => {
                found.matched_vlan().map(HoldScope::Routers)
            }
            _ => None,
        }
    }

    fn learn(&mut self, fact: &Fact, _: &Config, stale: &mut Stale) {
        match fact {
            Fact::DvrMacs { own, others } => {
                self.host_mac.set((), Some(*own), stale);
                let changed = self.other_hosts.symmetric_difference(others);
                stale.owners.extend(changed.copied().map(Owner::DvrHost));
                self.other_hosts.clone_from(others);
            }
            Fact::InheritedRouting(found) => {
                self.inherited.set((), Some(found.clone()), stale);
            }
            _ => {}
        }
    }

    fn demands(&mut self, view: &View<'_>, port: &PortBinding<'_>, stale: &mut Stale) {
        let mut addresses = Vec::new();
        if let Some(Ok(bound)) = &port.result
            && is_router(view.config(), bound.port)
        {
            let Port { fixed_ips, mac, .. } = bound.port;
            addresses.extend(fixed_ips.iter().map(|&it| (bound.segment, (it, *mac))));
        }
        self.routers.set(port.name, addresses, stale);
    }

    fn check_binding(&self, view: &View<'_>, bound: &BoundPort<'_>) -> Result<(), Unbound> {
        if is_router(view.config(), bound.port) && self.host_mac(view).is_none() {
            return Err(Unbound::Unknown(Awaited::HostMac));
        }
        Ok(())
    }

    /// A router is silent until it is tagged, which shows that its uplink replaces its MAC. So it
    /// opens only from the dead VLAN, and only while the tag waits for that bridge's flows.
    fn gate(&self, view: &View<'_>, bound: &BoundPort<'_>) -> Gate {
        if !is_router(view.config(), bound.port) || bound.is_open() {
            return Gate::Open;
        }
        if matches!(bound.switch.tagging, Tagging::Access(_)) {
            return Gate::Wait(Awaited::Tag);
        }
        lagging_bridge(view, bound.segment_type).map_or(Gate::Open, Gate::Wait)
    }

    /// Not a router whose uplink has refused to replace its MAC.
    fn may_hold(&self, view: &View<'_>, name: &PortName) -> bool {
        let port = view.switch_port(name);
        port.and_then(|it| self.inherited_router(view, it))
            .is_none()
            || view.rejection(&Owner::Port(name.clone())).is_none()
    }

    /// The shape of the pipeline follows from the configuration alone, so it never waits for the server.
    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        let Some(uplink) = Uplink::of(bridge) else {
            for table in [
                integration::ROUTED_BY_TUNNEL,
                integration::ROUTED_BY_PROVIDER,
            ] {
                plan.add(bridge, [table.drop(priority::PLAIN, Match::any())]);
            }
            if self.host_mac(view).is_none() {
                plan.holds.push(HoldScope::HostMacs);
            }
            return;
        };
        let (near, far) = view.link_ofports(bridge);
        plan.add(bridge, [uplink.from_router.default_goto(uplink.outbound)]);
        if bridge == BridgeId::Tunnel {
            plan.add(bridge, [uplink.from_host.default_goto(tunnel::LEARN)]);
        } else {
            plan.add(bridge, physical_flows(far));
        }
        if let Some((patch, own)) = near.zip(self.host_mac(view)) {
            let matches = from_port(patch).eth_dst(own);
            plan.br_int([integration::ENTRY.goto(priority::TO_HOST, matches, uplink.to_router)]);
        }
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        if let Some(open) = port.open() {
            self.plan_open(view, open, plan);
        }
        self.hold(view, port, plan);
        self.plan_held_router(view, port, plan);
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        if let Owner::DvrHost(mac) = owner
            && self.other_hosts.contains(mac)
        {
            plan_host(view, *mac, plan);
        }
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        Vec::from_iter(self.other_hosts.iter().copied().map(Owner::DvrHost))
    }
}

/// Reads the integration bridge's flows, whichever agent wrote them.
pub fn inherited_routing(flows: impl Iterator<Item = Flow>) -> Fact {
    use integration::{SWITCHING, TO_ROUTER_BY_PROVIDER, TO_ROUTER_BY_TUNNEL};

    let mut routing = InheritedRouting::default();
    for flow in flows {
        let Some(found) = FoundFlow::new(BridgeId::Integration, &flow) else {
            continue;
        };
        let delivery = found.addressee().zip(found.matches.get_mac(Field::EthDst));
        match found.table {
            SWITCHING => routing.deliveries.extend(delivery),
            TO_ROUTER_BY_TUNNEL | TO_ROUTER_BY_PROVIDER => {
                let router = found
                    .actions
                    .iter()
                    .find_map(|it| it.mac_set(Field::EthDst));
                if let Some(((ofport, own), router)) = delivery.zip(router) {
                    routing.routers.insert((ofport, router), own);
                }
            }
            _ => {}
        }
    }
    Fact::InheritedRouting(routing)
}

/// Whether the port is this host's copy of a distributed router's interface.
pub(super) fn is_router(config: &Config, port: &Port) -> bool {
    config.distributed_routing && port.device_owner.is_distributed_router_interface()
}

fn physical_flows(patch: Option<OfPort>) -> impl Iterator<Item = Flow> {
    use physical::{ENTRY, FROM_HOST, FROM_ROUTER};
    let normal = [Action::Output(OfPort::NORMAL)];
    let outbound =
        patch.map(|patch| ENTRY.goto(priority::TO_ROUTER_CHECK, from_port(patch), FROM_ROUTER));
    outbound.into_iter().chain([
        ENTRY.goto(priority::PLAIN, Match::any(), FROM_HOST),
        FROM_HOST.flow(priority::PLAIN, Match::any(), normal),
    ])
}

/// Takes what another host has routed past MAC learning, to the table that restores its source.
fn plan_host(view: &View<'_>, mac: MacAddr, plan: &mut OwnerPlan) {
    for (bridge, _) in view.config().bridges() {
        let Some(uplink) = Uplink::of(bridge) else {
            continue;
        };
        let (near, far) = view.link_ofports(bridge);
        let unlearned = far.map(|patch| {
            let (matches, actions) = (Match::any().eth_src(mac), [Action::Output(patch)]);
            (uplink.from_host).flow(uplink.unlearned_priority, matches, actions)
        });
        plan.add(bridge, unlearned);
        let routed = near.map(|patch| {
            let matches = from_port(patch).eth_src(mac);
            integration::ENTRY.goto(uplink.routed_priority, matches, uplink.routed)
        });
        plan.br_int(routed);
    }
}
