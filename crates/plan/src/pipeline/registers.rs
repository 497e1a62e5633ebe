//! The registers, each declared once. Only the port and the VLAN mean anything between tables.

use openflow::{Action, Field, Match, Subfield};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    pub number: u8,
}

/// A connection's openers, in EGRESS_RULES, EGRESS_SWITCHING and INGRESS_RULES.
pub(crate) const EGRESS_OPENERS_REGISTER: Register = reg(0);
pub(crate) const SWITCHED_OPENERS_REGISTER: Register = reg(1);
pub(crate) const INGRESS_OPENERS_REGISTER: Register = reg(2);
/// In ENTRY, that a frame has its queue: on the integration bridge, and on a physical one.
pub(crate) const DEFAULT_QUEUE_REGISTER: Register = reg(3);
pub(crate) const UPLINK_QUEUE_REGISTER: Register = reg(4);
/// The same register, for taps: on the integration bridge, in bits 8 to 10, which have seen a frame,
/// and on the tunnel bridge which way a copy goes.
pub(crate) const TAP_REGISTER: Register = reg(4);
/// On the integration bridge, the same register's top four bits: how far a frame has come in LOCAL_IP.
pub(crate) const LOCAL_IP_STEP: Subfield = Subfield::bits(reg(4).field(), 28, 4);
/// Within LOCAL_IP, the local IP that a packet is for, or is to come from. Before that, its sender's project.
pub(crate) const LOCAL_IP_REGISTER: Register = reg(11);
/// The ofport whose filter a packet is in. In BANDWIDTH, that its sender has been metered.
pub const PORT_REGISTER: Register = reg(5);
/// The packet's local VLAN, which is also its conntrack zone. In PACKET_RATE, that its sender has
/// been metered.
pub const VLAN_REGISTER: Register = reg(6);
/// That the agent has made the packet, as a probe.
pub(crate) const PROBE_REGISTER: Register = reg(7);
/// The same register's upper bits. In DROPPED, why; and from bit 16 on, each [`Mark`].
pub(crate) const DROP_REGISTER: Register = reg(7);
/// A first fragment's ICMP type and code.
pub(crate) const ICMP_REGISTER: Register = reg(8);
/// In EGRESS_RULES and INGRESS_RULES, how far a packet has come towards its verdict.
pub(crate) const EGRESS_STATE_REGISTER: Register = reg(9);
pub(crate) const INGRESS_STATE_REGISTER: Register = reg(10);
/// In the same tables, the number of the group whose rules a packet is tried against.
pub const GROUP_REGISTER: Register = reg(11);
/// Flags for the frames of a migrating port.
pub(crate) const MIGRATION_REGISTER: Register = reg(12);
/// Within SWITCHING and EGRESS_SWITCHING, how far a frame has come.
pub(crate) const STAGE_REGISTER: Register = reg(13);
/// Flags with which snooping's flows look at their own table again.
pub(crate) const SNOOPING_REGISTER: Register = reg(14);
/// The same register's upper bits: the service that a packet is for, once it has been offered there.
pub(crate) const SERVICE_REGISTER: Register = reg(14);
/// Within EGRESS_SWITCHING, which ports of a long list a frame is for.
pub(crate) const BATCH_REGISTER: Register = reg(15);

/// A bit of the drop register, set while a packet that has been copied looks at a table again.
#[derive(Clone, Copy)]
pub(crate) struct Mark(u16);

pub(crate) const WATCHED_DROP: Mark = Mark(16);
pub(crate) const LOGGED_DROP: Mark = Mark(17);
pub(crate) const LOGGED_LEAVING: Mark = Mark(18);
pub(crate) const LOGGED_ARRIVING: Mark = Mark(19);

impl Mark {
    pub fn unset(self, matches: Match) -> Match {
        matches.masked(DROP_REGISTER.field(), 0, 1 << self.0)
    }

    pub fn pass_again(self, table: super::Table) -> [Action; 3] {
        let dst = DROP_REGISTER.bits(self.0, 1);
        let mark = |value| Action::Load { value, dst };
        [mark(1), table.resubmit(), mark(0)]
    }
}

const fn reg(number: u8) -> Register {
    Register { number }
}

impl Register {
    pub const fn field(self) -> Field {
        Field::Reg(self.number)
    }

    pub fn set(self, value: u32) -> Action {
        Action::set_reg(self.number, value)
    }

    pub(crate) fn whole(self) -> Subfield {
        Subfield::whole(self.field())
    }

    pub(crate) fn bits(self, offset: u16, len: u16) -> Subfield {
        Subfield::bits(self.field(), offset, len)
    }
}

pub(crate) trait MatchRegister {
    fn register(self, register: Register, value: u32) -> Self;
}

impl MatchRegister for Match {
    fn register(self, register: Register, value: u32) -> Self {
        self.reg(register.number, value)
    }
}
