//! Whom a flow serves, told from the flow alone, whichever agent wrote it.

use openflow::{Action, Field, Flow, MacAddr, Match, OfPort};

use super::priority::Priority;
use super::registers::{PORT_REGISTER, VLAN_REGISTER};
use super::tables::{BridgeKind, Table};
use crate::{BridgeId, Extension, LocalVlan};

/// A set of flows that stays on the switch while the facts to replace it are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HoldScope {
    /// A port's filters.
    Port(OfPort),
    /// The translation of a local VLAN to and from its segment, and the switching within it.
    Vlan(LocalVlan),
    /// A local VLAN's forwarding entries for other hosts.
    Remote(LocalVlan),
    /// What passes frames between the two ends of a migration, on a local VLAN.
    Relay(LocalVlan),
    /// What keeps the MACs of a local VLAN's distributed routers on this host.
    Routers(LocalVlan),
    /// What brings frames that another host routed to a MAC here.
    RoutedTo(MacAddr),
    /// What recognises the hosts' MACs for distributed routing.
    HostMacs,
    /// The rules and members in the firewall's tables.
    Rules,
    /// One extension's flows for a port, which it can hold while the port's others change.
    ExtensionPort(Extension, OfPort),
    /// The same for flows that name no port, only its VLAN.
    ExtensionVlan(Extension, LocalVlan),
    /// Flows that any port may depend on.
    Shared,
    /// No flow's own. Another scope's flows go on naming an end of a link only while this is held
    /// too, since a deleted link's ofport may be given to any port.
    Link {
        bridge: BridgeId,
        ofport: OfPort,
        /// For a VLAN's flows, only that VLAN's uplink will do.
        vlan: Option<LocalVlan>,
    },
    /// Flows that are better gone than out of date. No plan holds these.
    Never,
}

impl HoldScope {
    /// The port that the flows are for, if they are for one.
    pub fn port(self) -> Option<OfPort> {
        match self {
            Self::Port(ofport) | Self::ExtensionPort(_, ofport) => Some(ofport),
            _ => None,
        }
    }

    /// The hold that a flow of this scope needs to match or output to `ofport`, if it means a link.
    pub fn link(self, bridge: BridgeId, flow: &Flow, ofport: OfPort) -> Option<Self> {
        let (own, vlan) = match self {
            // These lead to tunnels, and any tunnel keeps a frame on its network.
            Self::Remote(_) | Self::Relay(_) => return None,
            Self::Vlan(vlan) => (None, Some(vlan)),
            Self::RoutedTo(_) => (FoundFlow::new(bridge, flow)?.addressee(), None),
            _ => (self.port(), None),
        };
        (!ofport.is_reserved() && own != Some(ofport)).then_some(Self::Link {
            bridge,
            ofport,
            vlan,
        })
    }
}

/// A flow on the switch, in one of the agents' tables.
pub(crate) struct FoundFlow<'a> {
    pub table: Table,
    pub priority: Priority,
    pub matches: &'a Match,
    pub actions: &'a [Action],
}

impl<'a> FoundFlow<'a> {
    pub fn new(bridge: BridgeId, flow: &'a Flow) -> Option<Self> {
        Some(Self {
            table: Table::of(bridge, flow.key.table)?,
            priority: Priority(flow.key.priority),
            matches: &flow.key.matches,
            actions: &flow.actions,
        })
    }

    /// For a flow that no feature claims.
    pub fn default_scope(&self) -> Option<HoldScope> {
        match self.table.bridge {
            BridgeKind::Integration => Some(self.port().map_or(HoldScope::Shared, HoldScope::Port)),
            BridgeKind::Physical => self.matched_vlan().map(HoldScope::Vlan),
            BridgeKind::Tunnel => self.set_vlan().map(HoldScope::Vlan),
            BridgeKind::Tap => None,
        }
    }

    pub fn matched_vlan(&self) -> Option<LocalVlan> {
        LocalVlan::new(self.matches.get_vlan()?)
    }

    /// The VLAN that it matches in the register.
    pub fn labelled_vlan(&self) -> Option<LocalVlan> {
        LocalVlan::new(
            self.matches
                .get_reg(VLAN_REGISTER.number)?
                .try_into()
                .ok()?,
        )
    }

    /// The VLAN that it puts frames on.
    pub fn set_vlan(&self) -> Option<LocalVlan> {
        LocalVlan::new(self.actions.iter().find_map(Action::vlan_set)?)
    }

    /// The port that it matches, or else the one that it delivers to.
    pub fn port(&self) -> Option<OfPort> {
        let labelled = self.matches.get_reg(PORT_REGISTER.number).map(OfPort);
        let sender = self.matches.get_in_port().or(labelled);
        sender.or_else(|| self.addressee())
    }

    /// The one port that it delivers to.
    pub fn addressee(&self) -> Option<OfPort> {
        let by_mac = self.matches.get_exact(Field::EthDst).is_some();
        self.actions.iter().find_map(|action| match *action {
            Action::SetField { field, value } if field == PORT_REGISTER.field() => {
                value.try_into().ok().map(OfPort)
            }
            Action::Output(ofport) if by_mac && ofport != OfPort::NORMAL => Some(ofport),
            _ => None,
        })
    }
}
