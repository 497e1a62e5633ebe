//! The tables, registers and priorities that features share. docs/dev/pipeline.md describes them.
//!
//! Tables keep the stock agent's numbers and roles, and only those that it sweeps are used, so
//! that either agent can take over from the other.

pub mod drops;
pub(crate) mod hold;
pub(crate) mod merge;
pub(crate) mod migration;
mod packets;
pub(crate) mod priority;
mod registers;
mod tables;
pub mod watch;

use crate::BridgeId;
use openflow::InstalledFlow;

pub(crate) use self::packets::*;
pub(crate) use self::priority::Priority;
pub use self::registers::*;
pub use self::tables::{BridgeKind, Table, integration, physical, tap, tunnel};

/// Every flow's cookie. It never changes, so that a restart has nothing to rewrite.
pub const COOKIE: u64 = 0xfe22_01e0;
pub const DEAD_VLAN: u16 = 4095;
/// The controller id that flows copy packets to. A stock agent has id 0, and so gets none.
pub const CONTROLLER: u16 = 0xfe22;

/// A table's name for operators.
pub fn table_name(bridge: BridgeId, table: u8) -> Option<&'static str> {
    Table::of(bridge, table)?.name
}

/// Whether a flow of the rules' tables only passes over a group.
pub fn skips_group(table: u8, priority: u16) -> bool {
    (table == integration::EGRESS_RULES || table == integration::INGRESS_RULES)
        && matches!(
            Priority(priority),
            priority::NO_MATCH | priority::SKIP_GROUP
        )
}

/// Whether a flow of the rules' tables finds that a rule allows the packet.
pub fn is_rule(priority: u16) -> bool {
    Priority(priority) == priority::RULE
}

/// Whether a table of the integration bridge lets a port's own sources through.
pub fn checks_sources(table: u8) -> bool {
    table == integration::EGRESS_BASE || table == integration::NEIGHBOUR_CHECK
}

/// Whether a packet in this table of the integration bridge is in a port's ingress filter.
pub fn is_ingress(table: u8, packet: &openflow::trace::Packet) -> bool {
    let reason = drops::labelled(|field| packet.get(field)).map(|(_, reason)| reason);
    table == integration::INGRESS_BASE
        || table == integration::INGRESS_RULES
        || reason == Some(model::DropReason::IngressRule)
}

/// Whether a flow only copies frames for taps. Without it, they would go the same way.
pub fn makes_copies(bridge: BridgeId, flow: &openflow::Flow) -> bool {
    let look_up = integration::COPIES.resubmit();
    bridge == BridgeId::Integration
        && matches!(flow.actions.first(), Some(openflow::Action::Clone(it)) if it.contains(&look_up))
}

/// Why a packet whose last flow was this one went no further, in Neutron's terms.
pub fn drop_reason(bridge: BridgeId, table: u8, priority: u16) -> Option<&'static str> {
    Table::of(bridge, table)?.drop_reason(priority)
}

/// Whether a flow found on `bridge` is an agent's to keep or delete. Learned flows, a watch's,
/// and flows in tables that no agent uses, are not.
pub fn is_managed(bridge: BridgeId, found: &InstalledFlow) -> bool {
    const LEARNED: [(Table, Priority); 9] = [
        (integration::LOCAL_IP, priority::LEARNED_REPLY),
        (integration::LOCAL_IP, priority::LEARNED_FRAGMENTS),
        (integration::EGRESS_SWITCHING, priority::LEARNED_MAC),
        (tunnel::UNICAST, priority::LEARNED),
        (integration::CANARY, priority::MIGRATED),
        (tunnel::OUTBOUND, priority::MIGRATED),
        (tunnel::FROM_GRE, priority::MIGRATED),
        (tunnel::FROM_VXLAN, priority::MIGRATED),
        (tunnel::FROM_GENEVE, priority::MIGRATED),
    ];
    let key = &found.flow.key;
    !watch::has_cookie(found.cookie)
        && Table::of(bridge, key.table)
            .is_some_and(|table| !LEARNED.contains(&(table, Priority(key.priority))))
}
