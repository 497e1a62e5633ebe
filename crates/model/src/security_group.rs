//! Security groups, their rules, and the address sets that rules refer to.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{AddressGroupId, GroupId, Known, MacAddr, PortId, RuleId};

/// A security group with the rules that it has now.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub stateful: bool,
    pub rules: Vec<Arc<Rule>>,
}

impl Group {
    /// The sets that its rules name.
    pub fn sets(&self) -> impl Iterator<Item = SetId> {
        self.rules.iter().filter_map(|rule| match rule.allows {
            Ok(RuleSpec {
                remote: Remote::Set(set),
                ..
            }) => Some(set),
            _ => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub id: RuleId,
    pub group: GroupId,
    /// The error says why the rule makes no sense.
    pub allows: Result<RuleSpec, String>,
}

/// Saved facts hold this and its parts under their names here, so renaming one needs a serde alias.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuleSpec {
    pub direction: Direction,
    pub family: Family,
    pub service: Service,
    pub remote: Remote,
}

/// As the port sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(prefix: IpNet) -> Self {
        match prefix {
            IpNet::V4(_) => Self::V4,
            IpNet::V6(_) => Self::V6,
        }
    }

    pub fn icmp_protocol(self) -> u8 {
        match self {
            Self::V4 => 1,
            Self::V6 => 58,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    Any,
    /// Every packet of an IP protocol.
    Protocol(u8),
    /// Destination ports of TCP, UDP, SCTP, DCCP or UDP-Lite.
    Ports(u8, RangeInclusive<u16>),
    /// One type of the family's ICMP.
    Icmp {
        kind: u8,
        code: Option<u8>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remote {
    Anywhere,
    Prefix(IpNet),
    Set(SetId),
}

/// A set of addresses that a rule can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SetId {
    /// The fixed addresses and address pairs of the group's ports, on any host.
    Group(GroupId),
    AddressGroup(AddressGroupId),
}

impl fmt::Display for SetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(id) => write!(f, "security group {id}"),
            Self::AddressGroup(id) => write!(f, "address group {id}"),
        }
    }
}

/// One element of a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Member {
    pub prefix: IpNet,
    /// Only for an address pair of length 0, which a driver can narrow to frames of this MAC.
    pub mac: Option<MacAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PolicyChange {
    /// The groups in force on a port. They change only once all about the new ones is known, so a
    /// port never has half a policy. `None` until the first are known.
    PortGroups(PortId, Option<Arc<[GroupId]>>),
    Group(GroupId, Known<Group>),
    /// An element joined or left a set.
    Member(SetId, Member, bool),
}
