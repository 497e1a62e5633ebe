//! Rules, as far as a guest's firewall needs them.

use ipnet::IpNet;
use macaddr::MacAddr6;
use serde::{Deserialize, Serialize};

use crate::{ChainName, Device, LogCopy, SetName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum End {
    Source,
    Destination,
}

/// A packet's place in its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CtMatch {
    /// It comes from the side that opened the connection.
    Original,
    /// It goes to the side that opened the connection.
    Reply,
    /// An ICMP error about a connection, or the first packet of one that a helper announced.
    Related,
    /// A later packet of a connection that a helper announced.
    Expected,
    /// TCP from the middle of a connection that has no entry. Needs the protocol, and no ports.
    Midstream,
    /// How TCP answers a segment of a connection that it does not have, if conntrack does not either.
    /// Needs the same.
    StrayReset,
    /// It opens a connection, or nothing has answered that yet, or it fits none.
    NewOrInvalid,
}

/// The side of a guest's bridge from which a connection was opened, as a bit of its mark. Addresses
/// do not tell, since a guest's pairs may cover both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Initiator {
    Guest = 0x1000,
    Network = 0x2000,
}

impl Initiator {
    pub(crate) const ALL: [Self; 2] = [Self::Guest, Self::Network];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Match {
    Address(End, IpNet),
    /// The stock agent's rules have it.
    Interface(Device),
    /// In IPv6, the protocol after the extension headers.
    Protocol(u8),
    /// Lowest and highest. Needs a protocol that has ports.
    Ports(End, u16, u16),
    /// Type and code. Needs the family's ICMP protocol.
    Icmp(u8, Option<u8>),
    /// The bridge port that the packet came in by.
    From(Device),
    /// The bridge port that the packet leaves by.
    To(Device),
    /// Whether it crosses a bridge, as opposed to being routed or delivered.
    Bridged(bool),
    SourceMac(MacAddr6),
    DestinationMac(MacAddr6),
    InSet(End, SetName),
    Tracked(CtMatch),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Target {
    Accept,
    Drop,
    Return,
    Jump(ChainName),
    /// At that chain's end, this one returns too.
    Goto(ChainName),
    /// Tracks the connection in this zone.
    Zone(u16),
    Untracked,
    /// Marks the connection, and goes on to the next rule.
    OpenedBy(Initiator),
    /// Has a [probe](crate::probe_for) sent in the packet's place, at a bounded rate, and goes on to
    /// the next rule.
    Probe,
    /// Goes on to the next rule.
    Log(LogCopy),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rule {
    matches: Box<[Match]>,
    target: Target,
}

impl Rule {
    /// Takes the form in which the kernel gives the rule back, so that the two compare equal.
    pub fn new(matches: impl IntoIterator<Item = Match>, target: Target) -> Self {
        let narrowing = matches.into_iter().filter_map(|condition| match condition {
            Match::Address(_, prefix) if prefix.prefix_len() == 0 => None,
            Match::Address(end, prefix) => Some(Match::Address(end, prefix.trunc())),
            Match::Ports(_, 0, u16::MAX) => None,
            other => Some(other),
        });
        let mut matches: Box<[_]> = narrowing.collect();
        matches.sort();
        Self { matches, target }
    }

    pub fn matches(&self) -> &[Match] {
        &self.matches
    }

    pub fn target(&self) -> Target {
        self.target
    }

    /// The device to whose packets the rule is confined.
    pub fn device(&self) -> Option<Device> {
        self.matches.iter().find_map(|condition| match condition {
            Match::From(device) | Match::To(device) | Match::Interface(device) => Some(*device),
            _ => None,
        })
    }

    pub(crate) fn zone(&self) -> Option<u16> {
        match self.target {
            Target::Zone(zone) => Some(zone),
            _ => None,
        }
    }

    /// The same rule for the members of another set, if it names `old`.
    pub(crate) fn with_set(&self, old: SetName, new: SetName) -> Option<Self> {
        let matches = self.matches.iter().map(|&condition| match condition {
            Match::InSet(end, set) if set == old => Match::InSet(end, new),
            other => other,
        });
        let names_it = self.references().any(|name| name == Reference::Set(old));
        names_it.then(|| Self::new(matches, self.target))
    }

    pub(crate) fn protocol(&self) -> Option<u8> {
        self.matches.iter().find_map(|condition| match condition {
            Match::Protocol(protocol) => Some(*protocol),
            _ => None,
        })
    }

    pub(crate) fn references(&self) -> impl Iterator<Item = Reference> {
        let sets = self.matches.iter().filter_map(|condition| match condition {
            Match::InSet(_, set) => Some(Reference::Set(*set)),
            _ => None,
        });
        sets.chain(match self.target {
            Target::Jump(chain) | Target::Goto(chain) => Some(Reference::Chain(chain)),
            _ => None,
        })
    }
}

/// Something that cannot be deleted while a rule names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reference {
    Chain(ChainName),
    Set(SetName),
}
