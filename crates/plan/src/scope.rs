//! Whom a flow serves, told from the flow alone, whichever agent wrote it.

use openflow::{Action, Field, Flow, MacAddr, OfPort};

use crate::pipeline::{PORT_REGISTER, VLAN_REGISTER, integration, physical, priority, tunnel};
use crate::{BridgeId, Fact, LocalVlan};

/// A set of flows that stays on the switch while the facts to replace it are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// A port's filters.
    Port(OfPort),
    /// The translation of a local VLAN to and from its segment, and the switching within it.
    Vlan(LocalVlan),
    /// A local VLAN's forwarding entries for other hosts.
    Remote(LocalVlan),
    /// What keeps the MACs of a local VLAN's distributed routers on this host.
    Routers(LocalVlan),
    /// What brings frames that another host routed to a MAC here.
    RoutedTo(MacAddr),
    /// What recognises the hosts' MACs for distributed routing.
    HostMacs,
    /// The rules and members in the firewall's tables.
    Rules,
    /// Flows that any port may depend on.
    Shared,
}

impl Scope {
    /// `None` if nothing can hold the flow.
    pub fn of(bridge: BridgeId, flow: &Flow) -> Option<Self> {
        Self::of_routing(bridge, flow)
            .or_else(|| switched_vlan(bridge, flow).map(Self::Vlan))
            .or_else(|| Self::of_switching(bridge, flow))
    }

    fn of_routing(bridge: BridgeId, flow: &Flow) -> Option<Self> {
        use integration::{
            ENTRY, ROUTED_BY_PROVIDER, ROUTED_BY_TUNNEL, SWITCHING, TO_ROUTER_BY_PROVIDER,
            TO_ROUTER_BY_TUNNEL,
        };
        use priority::{ADMIT_ROUTED, ROUTED_TO_PAIR, ROUTED_TO_PORT, STRAY_ROUTER};

        let matches = &flow.key.matches;
        match (bridge, flow.key.table, flow.key.priority) {
            (BridgeId::Integration, ENTRY, _) => matches!(
                flow.actions[..],
                [Action::GotoTable(ROUTED_BY_TUNNEL..=TO_ROUTER_BY_PROVIDER)]
            )
            .then_some(Self::HostMacs),
            (BridgeId::Tunnel, tunnel::FROM_HOST, _)
            | (BridgeId::Physical(_), physical::FROM_HOST, _) => {
                matches.get_mac(Field::EthSrc).map(|_| Self::HostMacs)
            }
            // The port that these match is the uplink's.
            (BridgeId::Integration, ROUTED_BY_TUNNEL | ROUTED_BY_PROVIDER, ADMIT_ROUTED)
            | (BridgeId::Integration, TO_ROUTER_BY_TUNNEL | TO_ROUTER_BY_PROVIDER, _) => {
                addressee(flow).map(Self::Port)
            }
            (BridgeId::Integration, ROUTED_BY_TUNNEL | ROUTED_BY_PROVIDER, _)
            | (BridgeId::Integration, SWITCHING, ROUTED_TO_PORT | ROUTED_TO_PAIR) => {
                matches.get_mac(Field::EthDst).map(Self::RoutedTo)
            }
            (BridgeId::Integration, SWITCHING, STRAY_ROUTER)
            | (BridgeId::Tunnel, tunnel::FROM_ROUTER, _)
            | (BridgeId::Physical(_), physical::FROM_ROUTER, _) => {
                LocalVlan::new(matches.get_vlan()?).map(Self::Routers)
            }
            _ => None,
        }
    }

    fn of_switching(bridge: BridgeId, flow: &Flow) -> Option<Self> {
        let matches = &flow.key.matches;
        let matched_vlan = || LocalVlan::new(matches.get_vlan()?);
        let translated = || {
            let tag = flow.actions.iter().find_map(Action::vlan_set)?;
            LocalVlan::new(tag).map(Self::Vlan)
        };
        match (bridge, flow.key.table) {
            // An earlier agent's memberships are out of date, and without them a network floods.
            (BridgeId::Integration, _) if follows_memberships(flow) => None,
            (BridgeId::Integration, table) => {
                let from_provider = translated().filter(|_| table == integration::ENTRY);
                let sender = matches
                    .get_in_port()
                    .or(matches.get_reg(PORT_REGISTER).map(OfPort));
                let port = sender.or_else(|| addressee(flow));
                from_provider.or(port.map(Self::Port)).or(Some(match table {
                    integration::EGRESS_RULES | integration::INGRESS_RULES => Self::Rules,
                    _ => Self::Shared,
                }))
            }
            // The mark of a minimum bandwidth is its port's number.
            (BridgeId::Physical(_), _) if let Some(mark) = matches.get_exact(Field::PktMark) => {
                mark.try_into().ok().map(OfPort).map(Self::Port)
            }
            (BridgeId::Physical(_), _) => matched_vlan().map(Self::Vlan),
            (BridgeId::Tunnel, tunnel::UNICAST | tunnel::ARP_RESPONDER | tunnel::FLOOD) => {
                matched_vlan().map(Self::Remote)
            }
            (BridgeId::Tunnel, _) if flow.key.priority == priority::HIDDEN_TAG => {
                Some(Self::Shared)
            }
            (BridgeId::Tunnel, _) => translated(),
        }
    }
}

fn follows_memberships(flow: &Flow) -> bool {
    use priority::{EVERY_GROUP, JOINED_GROUP, MUTE_REPORTS, UNREGISTERED_GROUP};

    matches!(
        (flow.key.table, flow.key.priority),
        (integration::SWITCHING, MUTE_REPORTS)
            | (
                integration::EGRESS_SWITCHING,
                JOINED_GROUP | EVERY_GROUP | UNREGISTERED_GROUP
            )
    )
}

/// The VLAN, if this is one of the flows that switch a network as a whole.
pub fn switched_vlan(bridge: BridgeId, flow: &Flow) -> Option<LocalVlan> {
    use priority::{
        BATCH, FLOOD, FROM_UPLINK, IP_MULTICAST, LEARN_FROM_UPLINK, SHARED_FROM_UPLINK, SHARED_MAC,
        SWITCHED_NETWORK, UNKNOWN_UNICAST,
    };

    let matches = &flow.key.matches;
    LocalVlan::new(match (bridge, flow.key.table, flow.key.priority) {
        (
            BridgeId::Integration,
            integration::SWITCHING,
            LEARN_FROM_UPLINK | SHARED_FROM_UPLINK | FROM_UPLINK,
        )
        | (BridgeId::Tunnel, tunnel::OUTBOUND, _) => matches.get_vlan()?,
        (
            BridgeId::Integration,
            integration::EGRESS_SWITCHING,
            BATCH | SWITCHED_NETWORK | SHARED_MAC | IP_MULTICAST | FLOOD | UNKNOWN_UNICAST,
        ) => matches.get_reg(VLAN_REGISTER)?.try_into().ok()?,
        _ => return None,
    })
}

/// Which port the integration bridge's flows deliver each MAC to. A flow that restores a router's
/// MAC names no port, and must stay no longer than the delivery that follows it.
pub fn inherited_deliveries(flows: impl Iterator<Item = Flow>) -> Fact {
    let switching = flows.filter(|flow| flow.key.table == integration::SWITCHING);
    let deliveries =
        switching.filter_map(|flow| addressee(&flow).zip(flow.key.matches.get_mac(Field::EthDst)));
    Fact::InheritedDeliveries(deliveries.collect())
}

/// The one port that a flow delivers to.
fn addressee(flow: &Flow) -> Option<OfPort> {
    let by_mac = flow.key.matches.get_exact(Field::EthDst).is_some();
    flow.actions.iter().find_map(|action| match *action {
        Action::SetField {
            field: Field::Reg(PORT_REGISTER),
            value,
        } => value.try_into().ok().map(OfPort),
        Action::Output(ofport) if by_mac && ofport != OfPort::NORMAL => Some(ofport),
        _ => None,
    })
}
