//! The unit of planning.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use model::{GroupId, MacAddr, Member, Peer, RuleId, SetId};

use crate::{BridgeId, LocalVlan, PortName, names};

/// The order of owners is their precedence: where several claim one flow, the first one's actions
/// lead. Besides that, only [`Owner::ports`] depends on the order of the variants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    /// A bridge's settings, its fixed flows and its link to the integration bridge.
    Bridge(BridgeId),
    Port(PortName),
    /// A trunk's bridge, and its patch pairs.
    Trunk(PortName),
    /// The segment that has this local VLAN.
    Network(LocalVlan),
    /// A security group that some port uses.
    SecurityGroup(GroupId),
    /// One of its rules, if flows enforce them.
    Rule(GroupId, RuleId),
    /// A set that such a rule names.
    Set(SetId),
    /// An element of a set that a group in use names.
    Member(SetId, Member),
    Peer(Peer),
    /// A MAC on another host.
    RemoteMac(LocalVlan, MacAddr),
    /// An address on another host that the ARP responder answers for.
    ArpEntry(LocalVlan, Ipv4Addr),
    /// Another host that routes, by the MAC that it puts in place of a distributed router's.
    DvrHost(MacAddr),
    /// A multicast group that has members.
    Multicast(LocalVlan, IpAddr),
    /// All this host's tap services, flows and mirrors, which share their flows.
    Taps,
}

impl Owner {
    /// Every [`Owner::Port`] and nothing else, to look them up in a sorted map.
    pub fn ports() -> Range<Self> {
        Self::Port("".into())..Self::Trunk("".into())
    }

    /// Whether this is the peer whose tunnel port gets `name` when it is made.
    pub fn is_peer_named(&self, name: &str) -> bool {
        matches!(self, Self::Peer(peer) if *names::tunnel(*peer) == *name)
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lower = |mac: &MacAddr| mac.to_string().to_lowercase();
        match self {
            Self::Bridge(_) => f.write_str("the bridge"),
            Self::Port(name) => write!(f, "port {name}"),
            Self::Trunk(name) => write!(f, "trunk bridge {name}"),
            Self::Network(vlan) => write!(f, "the network on {vlan}"),
            Self::SecurityGroup(group) => write!(f, "security group {group}"),
            Self::Rule(group, id) => write!(f, "rule {id} of security group {group}"),
            Self::Set(set) => write!(f, "the members of {set}"),
            Self::Member(set, member) => write!(f, "member {} of {set}", member.prefix),
            Self::Peer(peer) => peer.fmt(f),
            Self::Taps => f.write_str("the taps"),
            Self::DvrHost(mac) => write!(f, "the host with DVR MAC {}", lower(mac)),
            Self::Multicast(vlan, group) => write!(f, "multicast group {group} on {vlan}"),
            Self::RemoteMac(vlan, mac) => write!(f, "remote MAC {} on {vlan}", lower(mac)),
            Self::ArpEntry(vlan, address) => write!(f, "remote address {address} on {vlan}"),
        }
    }
}
