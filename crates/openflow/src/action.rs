//! What a flow does with a packet.

use std::net::Ipv4Addr;

use crate::field::{VLAN_ID_MASK, VLAN_PRESENT, mac_number, number_mac};
use crate::{Field, MacAddr, MeterId, OfPort, Subfield};

/// An action or instruction. One with options that are not modelled here decodes as unknown.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    Output(OfPort),
    /// To the port whose number is in a field.
    OutputFrom(Subfield),
    /// Copies the whole packet to the connections that have taken this controller id, and no others.
    Controller(u16),
    /// The same, at the meter's rate. Unlike [`Self::Meter`], that stops no other action.
    MeteredController(u16, MeterId),
    /// Adds an 802.1Q tag.
    PushVlan,
    /// OVS refuses this unless the flow matches a tag or has pushed one.
    PopVlan,
    SetField {
        field: Field,
        value: u128,
    },
    /// Sets part of a field, at most 64 bits.
    Load {
        value: u64,
        dst: Subfield,
    },
    Move {
        src: Subfield,
        dst: Subfield,
    },
    Resubmit(u8),
    /// Comes last, and names a later table.
    GotoTable(u8),
    Learn(Box<Learn>),
    /// `clause` counts from 1, as in `conjunction(id,clause/clauses)`.
    Conjunction {
        id: u32,
        clause: u8,
        clauses: u8,
    },
    Ct(Box<Ct>),
    CtClear,
    /// Only first in [`Ct::exec`]. Translates the packet as its connection says. With an address,
    /// a connection that is committed now gets that destination.
    Nat(Option<Ipv4Addr>),
    /// Runs the actions on a copy of the packet and its registers. None may be a clone.
    Clone(Box<[Action]>),
    /// Picks the queue of whichever port the packet leaves by.
    SetQueue(u32),
    /// Comes first. OVS refuses the flow unless the meter exists.
    Meter(MeterId),
    /// An action as it came from the switch, with its header.
    Unknown(Box<[u8]>),
    /// An instruction as it came from the switch, with its header.
    UnknownInstruction(Box<[u8]>),
}

impl Action {
    /// Changes the tag's id. OVS refuses this unless the flow matches a tag or has pushed one.
    pub fn set_vlan(id: u16) -> Self {
        Self::set(Field::VlanVid, VLAN_PRESENT + u128::from(id))
    }

    pub fn set_tunnel(id: u64) -> Self {
        Self::set(Field::TunnelId, id.into())
    }

    pub fn set_reg(index: u8, value: u32) -> Self {
        Self::set(Field::Reg(index), value.into())
    }

    pub fn set_mac(field: Field, mac: MacAddr) -> Self {
        Self::set(field, mac_number(mac))
    }

    pub fn set(field: Field, value: u128) -> Self {
        Self::SetField { field, value }
    }

    /// Copies one whole field to another.
    pub fn copy(src: Field, dst: Field) -> Self {
        Self::Move {
            src: Subfield::whole(src),
            dst: Subfield::whole(dst),
        }
    }

    /// The VLAN id that this action sets.
    pub fn vlan_set(&self) -> Option<u16> {
        match self {
            Self::SetField {
                field: Field::VlanVid,
                value,
            } => Some((value & VLAN_ID_MASK) as u16),
            _ => None,
        }
    }

    /// The MAC that it writes to `field`.
    pub fn mac_set(&self, field: Field) -> Option<MacAddr> {
        match *self {
            Self::SetField { field: set, value } if set == field => Some(number_mac(value)),
            _ => None,
        }
    }

    /// Picks one spelling where OVS has several.
    pub(crate) fn canonical(self) -> Self {
        match self {
            Self::Load { value, dst } if dst.is_whole() => {
                Self::set(dst.field, value.into()).canonical()
            }
            Self::SetField {
                field: Field::VlanVid,
                value,
            } => Self::set(Field::VlanVid, value | VLAN_PRESENT),
            Self::Ct(mut ct) => {
                ct.exec = ct.exec.into_iter().map(Self::canonical).collect();
                Self::Ct(ct)
            }
            Self::Clone(actions) => Self::Clone(actions.into_iter().map(Self::canonical).collect()),
            other => other,
        }
    }
}

/// Sends the packet through the connection tracker. The flow must match IPv4 or IPv6.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ct {
    pub commit: bool,
    /// With `commit`, a reply ends its connection and opens one the other way.
    pub force: bool,
    /// Where the tracked copy of the packet continues.
    pub table: Option<u8>,
    pub zone: CtZone,
    /// Changes to the committed connection, such as its mark.
    pub exec: Vec<Action>,
}

impl From<Ct> for Action {
    fn from(ct: Ct) -> Self {
        Self::Ct(Box::new(ct))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CtZone {
    Value(u16),
    /// Exactly 16 bits.
    Field(Subfield),
}

impl Default for CtZone {
    fn default() -> Self {
        Self::Value(0)
    }
}

/// Adds a flow made from the packet at hand.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Learn {
    pub table: u8,
    pub priority: u16,
    pub idle_timeout: u16,
    pub hard_timeout: u16,
    pub cookie: u64,
    pub flags: u16,
    /// Nothing new is learned while the table has this many flows with the cookie. 0 is no limit.
    pub limit: u32,
    pub specs: Vec<LearnSpec>,
}

impl Learn {
    /// Flag: tell the controller when a learned flow goes.
    pub const SEND_FLOW_REMOVED: u16 = 1;
    /// Flag: when the last flow that learns into this table with this cookie goes, so does every
    /// flow there with that cookie, learned or not.
    pub const DELETE_LEARNED: u16 = 2;
}

impl From<Learn> for Action {
    fn from(learn: Learn) -> Self {
        Self::Learn(Box::new(learn))
    }
}

/// One match field or action of a learned flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LearnSpec {
    Match { src: LearnSource, dst: Subfield },
    Load { src: LearnSource, dst: Subfield },
    Output(Subfield),
}

impl LearnSpec {
    /// Matches `dst` against what the packet at hand has in `from`.
    pub fn matching(dst: Subfield, from: Subfield) -> Self {
        let src = LearnSource::Field(from);
        Self::Match { src, dst }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LearnSource {
    Field(Subfield),
    Value(u128),
}
