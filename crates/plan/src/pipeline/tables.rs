//! The tables, each declared once.
//!
//! To add one, give it a line in its bridge's list, and take its number out of `unused`. It must be
//! a table that the stock agent sweeps at start, or a rollback would leave its flows behind. Its
//! default flow belongs to the feature that uses it, and its purpose in docs/dev/pipeline.md.

use openflow::{Action, Flow, Match};

use super::priority::{self, Priority};
use crate::BridgeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BridgeKind {
    Integration,
    Tunnel,
    Physical,
    Tap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table {
    pub number: u8,
    pub bridge: BridgeKind,
    /// For operators. `None` if only the stock agent uses the table.
    pub name: Option<&'static str>,
    /// Why a packet ends here, if its last flow has at least this priority. The filters' reasons
    /// are in `drops`.
    drop_reasons: &'static [(Priority, &'static str)],
}

/// `NAME = number, "name for operators", PRIORITY => "drop reason", ..;` with the highest first.
macro_rules! tables {
    (
        $bridge:ident, unused: $unused:expr;
        $($(#[$doc:meta])* $id:ident = $number:literal, $name:literal $(, $from:ident => $reason:expr)*;)*
    ) => {
        $($(#[$doc])*
        pub const $id: Table = Table {
            number: $number,
            bridge: BridgeKind::$bridge,
            name: Some($name),
            drop_reasons: &[$((priority::$from, $reason)),*],
        };)*
        pub(super) const ALL: &[Table] = &[$($id),*];
        /// The stock agent's other tables, which are only kept empty.
        pub(super) const UNUSED: &[u8] = &$unused;
    };
}

pub mod integration {
    use super::*;

    const NO_PORT: &str = "no open port of the network leads to the receiver";
    const ANSWERED_HERE: &str = "this host's agent takes it, and answers it itself";

    tables! {
        Integration, unused: [61, 91];
        ENTRY = 0, "entry", CLOSED_PORT => "the sender's port is down";
        ROUTED_BY_TUNNEL = 1, "routed_by_tunnel";
        ROUTED_BY_PROVIDER = 2, "routed_by_provider";
        TO_ROUTER_BY_TUNNEL = 3, "to_router_by_tunnel";
        TO_ROUTER_BY_PROVIDER = 4, "to_router_by_provider";
        CANARY = 23, "canary";
        NEIGHBOUR_CHECK = 24, "neighbour_check";
        MAC_CHECK = 25, "mac_check";
        LOCAL_EGRESS = 30, "local_egress";
        LOCAL_IP = 31, "local_ip";
        PACKET_RATE = 58, "packet_rate";
        BANDWIDTH = 59, "bandwidth";
        SWITCHING = 60, "switching",
            NOT_FROM_UPLINK => "it has the network's tag, and is not from its uplink",
            DEFAULT => NO_PORT;
        COPIES = 62, "copies";
        EGRESS_BASE = 71, "egress_base";
        EGRESS_RULES = 72, "egress_rules";
        EGRESS_SWITCHING = 73, "egress_switching", DEFAULT => NO_PORT;
        /// Sends a guest's DHCP, DNS and metadata packets to the agent.
        SERVICES = 77, "services", PLAIN => ANSWERED_HERE;
        DHCPV6 = 78, "dhcpv6", PLAIN => ANSWERED_HERE;
        INGRESS_BASE = 81, "ingress_base";
        INGRESS_RULES = 82, "ingress_rules";
        /// Copies what a logged security group accepts.
        ACCEPTED = 92, "accepted";
        /// Counts what the filters drop, by port and reason.
        DROPPED = 93, "dropped";
        NORMAL_OUTPUT = 94, "normal_output", DEFAULT => NO_PORT;
    }
}

pub mod tunnel {
    use model::TunnelType;

    use super::*;

    tables! {
        Tunnel, unused: [30, 31, 35, 36, 37, 38, 39];
        ENTRY = 0, "entry";
        FROM_ROUTER = 1, "from_router";
        OUTBOUND = 2, "outbound";
        FROM_GRE = 3, "from_gre";
        FROM_VXLAN = 4, "from_vxlan";
        FROM_GENEVE = 6, "from_geneve";
        FROM_HOST = 9, "from_host";
        LEARN = 10, "learn";
        UNICAST = 20, "unicast";
        ARP_RESPONDER = 21, "arp_responder";
        FLOOD = 22, "flood", DEFAULT => "no other host is known to have the network";
    }

    pub fn from(kind: TunnelType) -> Table {
        match kind {
            TunnelType::Gre => FROM_GRE,
            TunnelType::Vxlan => FROM_VXLAN,
            TunnelType::Geneve => FROM_GENEVE,
        }
    }
}

pub mod physical {
    use super::*;

    tables! {
        Physical, unused: [80, 87, 90, 91];
        ENTRY = 0, "entry";
        FROM_ROUTER = 1, "from_router";
        /// Without distributed routing, `ENTRY` does this table's work.
        OUTBOUND = 2, "outbound";
        FROM_HOST = 3, "from_host";
    }
}

pub mod tap {
    use super::*;

    tables! {
        Tap, unused: [1, 2];
        ENTRY = 0, "entry";
    }
}

impl Table {
    /// `None` if no agent uses the table.
    pub fn of(bridge: BridgeId, number: u8) -> Option<Self> {
        let (bridge, all, unused) = match bridge {
            BridgeId::Integration => (
                BridgeKind::Integration,
                integration::ALL,
                integration::UNUSED,
            ),
            BridgeId::Tunnel => (BridgeKind::Tunnel, tunnel::ALL, tunnel::UNUSED),
            BridgeId::Physical(_) => (BridgeKind::Physical, physical::ALL, physical::UNUSED),
            BridgeId::Tap => (BridgeKind::Tap, tap::ALL, tap::UNUSED),
        };
        if unused.contains(&number) {
            return Some(Self {
                number,
                bridge,
                name: None,
                drop_reasons: &[],
            });
        }
        all.iter().find(|table| table.number == number).copied()
    }

    pub(super) fn drop_reason(self, priority: u16) -> Option<&'static str> {
        let (_, reason) = self
            .drop_reasons
            .iter()
            .find(|(from, _)| priority >= from.0)?;
        Some(reason)
    }

    pub(crate) fn flow(
        self,
        priority: Priority,
        matches: Match,
        actions: impl IntoIterator<Item = Action>,
    ) -> Flow {
        Flow::new(self.number, priority.0, matches, actions)
    }

    pub(crate) fn drop(self, priority: Priority, matches: Match) -> Flow {
        self.flow(priority, matches, [])
    }

    pub(crate) fn goto(self, priority: Priority, matches: Match, next: Self) -> Flow {
        self.flow(priority, matches, [next.jump()])
    }

    pub(crate) fn default_drop(self) -> Flow {
        self.drop(priority::DEFAULT, Match::any())
    }

    pub(crate) fn default_goto(self, next: Self) -> Flow {
        self.goto(priority::DEFAULT, Match::any(), next)
    }

    /// `goto_table` to this table.
    pub(crate) fn jump(self) -> Action {
        Action::GotoTable(self.number)
    }

    pub(crate) fn resubmit(self) -> Action {
        Action::Resubmit(self.number)
    }
}

/// For a flow's `key.table`.
impl PartialEq<Table> for u8 {
    fn eq(&self, table: &Table) -> bool {
        *self == table.number
    }
}
