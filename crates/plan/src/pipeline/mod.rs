//! The tables, registers and priorities that features share. docs/pipeline.md describes them.
//!
//! Tables keep the stock agent's numbers and roles, and only those that it sweeps are used, so
//! that either agent can take over from the other.

pub(crate) mod hold;
pub(crate) mod merge;
pub(crate) mod migration;
mod packets;
pub(crate) mod priority;
mod registers;
mod tables;

use crate::BridgeId;
use openflow::InstalledFlow;

pub(crate) use self::packets::*;
pub(crate) use self::priority::Priority;
pub use self::registers::*;
pub use self::tables::{BridgeKind, Table, integration, physical, tunnel};

/// Every flow's cookie. It never changes, so that a restart has nothing to rewrite.
pub const COOKIE: u64 = 0xfe22_01e0;
pub const DEAD_VLAN: u16 = 4095;
/// The controller id that IGMP and MLD are copied to, and the segments that call for a probe. A stock
/// agent has id 0, and so gets none.
pub const SNOOPING_CONTROLLER: u16 = 0xfe22;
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

/// Why a packet whose last flow was this one went no further, in Neutron's terms.
pub fn drop_reason(bridge: BridgeId, table: u8, priority: u16) -> Option<&'static str> {
    Table::of(bridge, table)?.drop_reason(priority)
}

/// Whether a flow found on `bridge` is an agent's to keep or delete. Learned flows, and flows in
/// tables that no agent uses, are not.
pub fn is_managed(bridge: BridgeId, found: &InstalledFlow) -> bool {
    const LEARNED: [(Table, Priority); 7] = [
        (integration::EGRESS_SWITCHING, priority::LEARNED_MAC),
        (tunnel::UNICAST, priority::LEARNED),
        (integration::CANARY, priority::MIGRATED),
        (tunnel::OUTBOUND, priority::MIGRATED),
        (tunnel::FROM_GRE, priority::MIGRATED),
        (tunnel::FROM_VXLAN, priority::MIGRATED),
        (tunnel::FROM_GENEVE, priority::MIGRATED),
    ];
    let key = &found.flow.key;
    Table::of(bridge, key.table)
        .is_some_and(|table| !LEARNED.contains(&(table, Priority(key.priority))))
}
