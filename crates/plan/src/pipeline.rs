//! The names of tables and priorities. docs/pipeline.md describes them.
//!
//! Tables keep the stock agent's numbers and roles, and only those that it sweeps are used, so
//! that either agent can take over from the other.

use neutron::Family;
use openflow::{Action, Field, Flow, InstalledFlow, MacAddr, Match, OfPort, Subfield};

use crate::BridgeId;

/// Every flow's cookie. It never changes, so that a restart has nothing to rewrite.
pub const COOKIE: u64 = 0xfe22_01e0;
pub const DEAD_VLAN: u16 = 4095;
/// In the firewall's tables, the ofport whose filter a packet is in.
pub const PORT_REGISTER: u8 = 5;
/// In the firewall's tables, the packet's local VLAN, which is also its conntrack zone.
pub const VLAN_REGISTER: u8 = 6;
/// In tables 72 and 82, the number of the group whose rules a packet is tried against.
pub const GROUP_REGISTER: u8 = 11;
/// A first fragment's ICMP type and code: see [`note_icmp_header`].
pub(crate) const ICMP_REGISTER: u8 = 8;
/// Flags with which snooping's flows look at their own table again.
pub(crate) const SNOOPING_REGISTER: u8 = 14;
/// The controller id that IGMP and MLD are copied to. A stock agent has id 0, and so gets none.
pub const SNOOPING_CONTROLLER: u16 = 0xfe22;
/// Tells a noted header of zeros from none.
const ICMP_NOTED: u32 = 1 << 16;
/// Within SWITCHING and EGRESS_SWITCHING, how far a frame has come.
pub(crate) const STAGE_REGISTER: u8 = 13;
/// Within EGRESS_SWITCHING, which ports of a long list a frame is for.
pub(crate) const BATCH_REGISTER: u8 = 15;
/// The switch reads one tag, and takes the next for the frame's type.
pub(crate) const TAG_TYPES: [u16; 2] = [0x8100, 0x88a8];
pub(crate) const GROUP_BIT: MacAddr = MacAddr::new(1, 0, 0, 0, 0, 0);

pub(crate) mod icmpv6 {
    /// The query, then the reports and "done".
    pub const MLD: [u8; 4] = [130, 131, 132, 143];
    pub const ROUTER_SOLICITATION: u8 = 133;
    pub const ROUTER_ADVERTISEMENT: u8 = 134;
    pub const NEIGHBOUR_SOLICITATION: u8 = 135;
    pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
}

pub mod integration {
    pub const ENTRY: u8 = 0;
    pub const ROUTED_BY_TUNNEL: u8 = 1;
    pub const ROUTED_BY_PROVIDER: u8 = 2;
    pub const TO_ROUTER_BY_TUNNEL: u8 = 3;
    pub const TO_ROUTER_BY_PROVIDER: u8 = 4;
    pub const CANARY: u8 = 23;
    pub const NEIGHBOUR_CHECK: u8 = 24;
    pub const MAC_CHECK: u8 = 25;
    pub const LOCAL_EGRESS: u8 = 30;
    pub const PACKET_RATE: u8 = 58;
    pub const BANDWIDTH: u8 = 59;
    pub const SWITCHING: u8 = 60;
    pub const EGRESS_BASE: u8 = 71;
    pub const EGRESS_RULES: u8 = 72;
    pub const EGRESS_SWITCHING: u8 = 73;
    pub const INGRESS_BASE: u8 = 81;
    pub const INGRESS_RULES: u8 = 82;
    pub const NORMAL_OUTPUT: u8 = 94;

    pub(super) const MANAGED: &[u8] = &[
        0, 1, 2, 3, 4, 23, 24, 25, 30, 31, 58, 59, 60, 61, 62, 71, 72, 73, 77, 78, 81, 82, 91, 92,
        93, 94,
    ];
}

pub mod tunnel {
    pub const ENTRY: u8 = 0;
    pub const FROM_ROUTER: u8 = 1;
    pub const OUTBOUND: u8 = 2;
    pub const FROM_GRE: u8 = 3;
    pub const FROM_VXLAN: u8 = 4;
    pub const FROM_GENEVE: u8 = 6;
    pub const FROM_HOST: u8 = 9;
    pub const LEARN: u8 = 10;
    pub const UNICAST: u8 = 20;
    pub const ARP_RESPONDER: u8 = 21;
    pub const FLOOD: u8 = 22;

    pub(super) const MANAGED: &[u8] = &[0, 1, 2, 3, 4, 6, 9, 10, 20, 21, 22];

    pub fn from(kind: neutron::TunnelType) -> u8 {
        match kind {
            neutron::TunnelType::Gre => FROM_GRE,
            neutron::TunnelType::Vxlan => FROM_VXLAN,
            neutron::TunnelType::Geneve => FROM_GENEVE,
        }
    }
}

pub mod physical {
    pub const ENTRY: u8 = 0;
    pub const FROM_ROUTER: u8 = 1;
    /// Without distributed routing, `ENTRY` does this table's work.
    pub const OUTBOUND: u8 = 2;
    pub const FROM_HOST: u8 = 3;

    pub(super) const MANAGED: &[u8] = &[0, 1, 2, 3, 80, 87, 90, 91];
}

pub(crate) mod priority {
    pub const DEFAULT: u16 = 0;
    /// The one kind of flow in its table, above the default.
    pub const PLAIN: u16 = 1;
    pub const LEARNED: u16 = 1;
    pub const POPULATED: u16 = 2;
    pub const ANNOUNCEMENT: u16 = 2;
    pub const ALLOWED_SOURCE: u16 = 2;
    pub const UNTRANSLATED: u16 = 2;
    pub const TO_LOCAL_VLAN: u16 = 3;
    pub const TO_PROVIDER_VLAN: u16 = 4;
    pub const CHECK_MAC: u16 = 9;
    pub const CHECK_NEIGHBOUR: u16 = 10;
    /// Above whatever would forward the frame, in any of the tables that drop it.
    pub const HIDDEN_TAG: u16 = 110;
    /// Picks a queue and looks at the table again, so above whatever forwards.
    pub const ENQUEUE: u16 = 200;
    pub const CLOSED_PORT: u16 = 65534;
    pub const DEAD_VLAN: u16 = 65535;

    // Distributed routing, on the uplinks.
    pub const TO_ROUTER: u16 = 2;
    pub const STAYS_LOCAL: u16 = 3;
    pub const UNLEARNED: u16 = 2;

    // Distributed routing, in ENTRY and the four tables after it. The stock agent's flows leave a
    // provider's VLAN on the frame, so ours must come before its 5 and 20.
    pub const FROM_HOST_BY_TUNNEL: u16 = 2;
    pub const FROM_HOST_BY_PROVIDER: u16 = 4;
    pub const TO_HOST: u16 = 5;
    pub const ARP_TO_ROUTER: u16 = 6;
    pub const ADMIT_ROUTED: u16 = 21;
    pub const RESTORE_ROUTER: u16 = 22;

    // Distributed routing's part of SWITCHING, around the stock agent's deliveries at 20.
    pub const STRAY_ROUTER: u16 = 19;
    pub const ROUTED_TO_PAIR: u16 = 21;
    pub const ROUTED_TO_PORT: u16 = 22;

    // PACKET_RATE and BANDWIDTH. The stock agent's flows, at 100, win while both are there, so no
    // frame is counted twice.
    pub const QOS_MARKED: u16 = 91;
    pub const QOS_SENDER: u16 = 90;
    pub const QOS_ADDRESSEE: u16 = 80;

    // Snooping's part of SWITCHING, above whatever forwards.
    pub const MUTE_REPORTS: u16 = 131;
    pub const COPY_REPORTS: u16 = 130;

    // The firewall's part of SWITCHING.
    pub const FROM_PORT: u16 = 100;
    pub const LEARN_FROM_UPLINK: u16 = 95;
    pub const TO_PORT: u16 = 90;
    pub const SHARED_FROM_UPLINK: u16 = 88;
    pub const TO_PAIR: u16 = 87;
    /// Below distributed routing's flows.
    pub const FROM_UPLINK: u16 = 15;

    // EGRESS_BASE.
    pub const EXEMPT_SOURCE: u16 = 95;
    pub const OWN_SOURCE: u16 = 65;

    // EGRESS_RULES and INGRESS_RULES. A starting stock agent installs its drops before its rules, all
    // at 77 or below, so whatever accepts must be above that.
    pub const ECHO_FRAGMENT: u16 = 210;
    pub const IMPERSONATION: u16 = 200;
    pub const EXEMPT: u16 = 190;
    pub const UNSPECIFIED_SOURCE: u16 = 180;
    pub const OWN_TARGET: u16 = 170;
    pub const FOREIGN_TARGET: u16 = 160;
    pub const RELATED: u16 = 150;
    pub const SIGN_ACCEPTED: u16 = 149;
    pub const ACCEPT_AS_IS: u16 = 148;
    pub const ACCEPT_UNSIGNED: u16 = 147;
    pub const ACCEPT_SIGNED: u16 = 146;
    pub const ACCEPT: u16 = 145;
    pub const JUDGE: u16 = 144;
    pub const GROUP_LIST: u16 = 143;
    pub const SKIP_GROUP: u16 = 142;
    pub const RULE: u16 = 141;
    /// The first of `CLAUSE_LANES` priorities.
    pub const CLAUSES: u16 = 125;
    pub const CLAUSE_LANES: u16 = 16;
    /// Keeps a look-up for the port's groups or rules from any other agent's flows.
    pub const NO_MATCH: u16 = 124;
    // Below the stock agent's flows, which decide while they are there.
    pub const NOT_INHERITED: u16 = 24;
    pub const INHERITED_CALL: u16 = 23;
    pub const FOREIGN_REPLY: u16 = 22;
    pub const STAYS_CUT: u16 = 21;
    pub const REOPEN: u16 = 20;

    // EGRESS_SWITCHING. The stock agent delivers to filters at 100, commits at 90, and leaves the
    // rest of what each port sends to NORMAL at 80.
    pub const BATCH: u16 = 142;
    pub const DELIVER: u16 = 141;
    pub const GONE_PORT: u16 = 140;
    pub const SWITCHED_NETWORK: u16 = 130;
    pub const PRIORITY_TAG: u16 = 121;
    pub const LEARN_FROM_PORT: u16 = 120;
    pub const REASSEMBLED: u16 = 110;
    pub const TO_PLAIN_PORT: u16 = 101;
    pub const TO_LOCAL_PORT: u16 = 100;
    pub const SIGN_SWITCHED: u16 = 99;
    pub const COMMIT: u16 = 98;
    pub const SHARED_MAC: u16 = 97;
    pub const TO_LOCAL_PAIR: u16 = 96;
    pub const GUEST_TAG: u16 = 95;
    pub const EXEMPT_MULTICAST: u16 = 79;
    pub const IP_MULTICAST: u16 = 78;
    pub const OTHER_MULTICAST: u16 = 77;
    pub const RETAG: u16 = 76;
    pub const UNSWITCHED: u16 = 75;
    pub const LINK_LOCAL_GROUP: u16 = 64;
    pub const JOINED_GROUP: u16 = 63;
    pub const EVERY_GROUP: u16 = 62;
    pub const UNREGISTERED_GROUP: u16 = 61;
    pub const FLOOD: u16 = 60;
    pub const LEARNED_MAC: u16 = 51;
    pub const UNKNOWN_UNICAST: u16 = 50;

    // INGRESS_BASE.
    pub const EXEMPT_INGRESS: u16 = 100;
    pub const STATELESS_INGRESS: u16 = 92;
    pub const TRACK_INGRESS: u16 = 90;
    pub const TRACKED_INGRESS: u16 = 80;
}

/// A table's name for operators.
pub fn table_name(bridge: BridgeId, table: u8) -> Option<&'static str> {
    use BridgeId::{Integration, Physical, Tunnel};
    Some(match (bridge, table) {
        (_, 0) => "entry",
        (Integration, integration::ROUTED_BY_TUNNEL) => "routed_by_tunnel",
        (Integration, integration::ROUTED_BY_PROVIDER) => "routed_by_provider",
        (Integration, integration::TO_ROUTER_BY_TUNNEL) => "to_router_by_tunnel",
        (Integration, integration::TO_ROUTER_BY_PROVIDER) => "to_router_by_provider",
        (Integration, integration::CANARY) => "canary",
        (Integration, integration::NEIGHBOUR_CHECK) => "neighbour_check",
        (Integration, integration::MAC_CHECK) => "mac_check",
        (Integration, integration::LOCAL_EGRESS) => "local_egress",
        (Integration, integration::PACKET_RATE) => "packet_rate",
        (Integration, integration::BANDWIDTH) => "bandwidth",
        (Integration, integration::SWITCHING) => "switching",
        (Integration, integration::EGRESS_BASE) => "egress_base",
        (Integration, integration::EGRESS_RULES) => "egress_rules",
        (Integration, integration::EGRESS_SWITCHING) => "egress_switching",
        (Integration, integration::INGRESS_BASE) => "ingress_base",
        (Integration, integration::INGRESS_RULES) => "ingress_rules",
        (Integration, integration::NORMAL_OUTPUT) => "normal_output",
        (Tunnel, tunnel::FROM_ROUTER) | (Physical(_), physical::FROM_ROUTER) => "from_router",
        (Tunnel, tunnel::OUTBOUND) | (Physical(_), physical::OUTBOUND) => "outbound",
        (Tunnel, tunnel::FROM_HOST) | (Physical(_), physical::FROM_HOST) => "from_host",
        (Tunnel, tunnel::FROM_GRE) => "from_gre",
        (Tunnel, tunnel::FROM_VXLAN) => "from_vxlan",
        (Tunnel, tunnel::FROM_GENEVE) => "from_geneve",
        (Tunnel, tunnel::LEARN) => "learn",
        (Tunnel, tunnel::UNICAST) => "unicast",
        (Tunnel, tunnel::ARP_RESPONDER) => "arp_responder",
        (Tunnel, tunnel::FLOOD) => "flood",
        _ => return None,
    })
}

/// Whether a flow of the rules' tables only passes over a group.
pub fn skips_group(table: u8, priority: u16) -> bool {
    matches!(
        table,
        integration::EGRESS_RULES | integration::INGRESS_RULES
    ) && matches!(priority, priority::NO_MATCH | priority::SKIP_GROUP)
}

/// Whether a flow of the rules' tables finds that a rule allows the packet.
pub fn is_rule(priority: u16) -> bool {
    priority == priority::RULE
}

/// Why a packet whose last flow was this one went no further, in Neutron's terms.
pub fn drop_reason(bridge: BridgeId, table: u8, priority: u16) -> Option<&'static str> {
    use BridgeId::{Integration, Tunnel};
    use integration::*;
    Some(match (bridge, table, priority) {
        (Integration, ENTRY, priority::CLOSED_PORT | priority::DEAD_VLAN) => {
            "the sender's port is down"
        }
        (Integration, NEIGHBOUR_CHECK | MAC_CHECK | EGRESS_BASE, _) => {
            "port security: the source is not one of the sender's addresses"
        }
        (Integration, EGRESS_RULES, ..priority::NO_MATCH) => {
            "no egress rule of the sender's security groups allows it"
        }
        (Integration, EGRESS_RULES, _) => "port security: no guest may send such a packet",
        (Integration, INGRESS_BASE | INGRESS_RULES, _) => {
            "no ingress rule of the receiver's security groups allows it"
        }
        (Integration, SWITCHING | EGRESS_SWITCHING | NORMAL_OUTPUT, _) => {
            "no open port of the network leads to the receiver"
        }
        (Tunnel, tunnel::FLOOD, _) => "no other host is known to have the network",
        _ => return None,
    })
}

/// Whether a flow found on `bridge` is an agent's to keep or delete. Learned flows, and flows in
/// tables that no agent uses, are not.
pub fn is_managed(bridge: BridgeId, found: &InstalledFlow) -> bool {
    let key = &found.flow.key;
    match bridge {
        BridgeId::Integration => {
            let place = (key.table, key.priority);
            let learned = place == (integration::EGRESS_SWITCHING, priority::LEARNED_MAC);
            integration::MANAGED.contains(&key.table) && !learned
        }
        BridgeId::Physical(_) => physical::MANAGED.contains(&key.table),
        BridgeId::Tunnel => {
            let learned = key.table == tunnel::UNICAST && key.priority == priority::LEARNED;
            tunnel::MANAGED.contains(&key.table) && !learned
        }
    }
}

pub(crate) fn drop(table: u8, priority: u16, matches: Match) -> Flow {
    Flow::new(table, priority, matches, [])
}

pub(crate) fn goto(table: u8, priority: u16, matches: Match, next: u8) -> Flow {
    Flow::new(table, priority, matches, [Action::GotoTable(next)])
}

pub(crate) fn default_drop(table: u8) -> Flow {
    drop(table, priority::DEFAULT, Match::any())
}

pub(crate) fn default_goto(table: u8, next: u8) -> Flow {
    goto(table, priority::DEFAULT, Match::any(), next)
}

pub(crate) fn from_port(ofport: OfPort) -> Match {
    Match::any().in_port(ofport)
}

#[derive(Clone, Copy)]
pub(crate) enum Fragment {
    First = 1,
    Later = 3,
}

pub(crate) fn only(matches: Match, which: Fragment) -> Match {
    matches.exact(Field::IpFrag, which as u128)
}

pub(crate) fn echo_reply(family: Family) -> u8 {
    match family {
        Family::V4 => 0,
        Family::V6 => 129,
    }
}

pub(crate) fn icmp_fields(family: Family) -> [Field; 2] {
    match family {
        Family::V4 => [Field::IcmpType, Field::IcmpCode],
        Family::V6 => [Field::Icmpv6Type, Field::Icmpv6Code],
    }
}

/// The switch hides a first fragment's ICMP header from matches, but not from actions, which can
/// copy it to a register.
pub(crate) fn note_icmp_header(family: Family) -> [Action; 3] {
    let [kind, code] = icmp_fields(family);
    let copy = |field, offset| Action::Move {
        src: Subfield::whole(field),
        dst: Subfield::bits(Field::Reg(ICMP_REGISTER), offset, 8),
    };
    [
        Action::set_reg(ICMP_REGISTER, ICMP_NOTED),
        copy(kind, 0),
        copy(code, 8),
    ]
}

/// Matches a noted header of this type, with code 0.
pub(crate) fn noted_icmp(matches: Match, kind: u8) -> Match {
    matches.reg(ICMP_REGISTER, ICMP_NOTED | u32::from(kind))
}
