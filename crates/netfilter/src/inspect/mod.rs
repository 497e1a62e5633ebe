//! Questions about the host's iptables as it really is, other programs' rules included.

mod conditions;
pub(crate) mod copies;
pub(crate) mod drops;
pub(crate) mod guests;
pub(crate) mod listing;
pub(crate) mod queue;
pub(crate) mod sets;
#[cfg(test)]
mod tests;
pub(crate) mod walk;

use std::collections::BTreeMap;
use std::net::IpAddr;

use macaddr::MacAddr6;
use model::{Direction, DropReason};
use serde::{Deserialize, Serialize};

use crate::{Device, End, Family};

/// A packet that crosses a guest's Linux bridge.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BridgedPacket {
    /// `tapID`. Its bridge is `qbrID`, and the other port `qvbID`.
    pub guest: Device,
    /// Egress is from the guest.
    pub direction: Direction,
    pub source_mac: MacAddr6,
    pub destination_mac: MacAddr6,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub header: Header,
    /// An established connection's reply, in TCP a SYN-ACK. Otherwise a new one's first packet.
    pub is_reply: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Header {
    Ports { source: u16, destination: u16 },
    Icmp { kind: u8, code: u8 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CountedRule {
    /// Such as `filter` or `ip6 filter`. `legacy ` or `nft ` comes first if the table is not in the
    /// agent's backend.
    pub table: String,
    pub chain: String,
    /// As `iptables-save` prints it after the chain, or such as `policy DROP`.
    pub rule: String,
    pub packets: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    Accepted,
    /// By a rule that the agent wrote.
    Dropped(DropReason),
    /// By the last step: someone else's rule, or a policy.
    DroppedByOther,
    /// Why, naming the rule.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuleTrace {
    /// The rules that matched, in order.
    pub steps: Vec<CountedRule>,
    pub fate: Fate,
    /// How many packets the port's rules have admitted from this source address, or from none.
    pub admitted_from_source: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuestRules {
    pub zone: Option<u16>,
    /// Those that name its devices, and those of its own chains.
    pub rules: Vec<CountedRule>,
    /// A count starts again when its chain is rewritten.
    pub drops: BTreeMap<DropReason, u64>,
    pub logged: Vec<crate::LogCount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DroppedPacket {
    pub guest: Device,
    pub reason: DropReason,
    /// The Ethernet header, and at most 128 more bytes.
    pub frame: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConnectionCounts {
    pub by_zone: BTreeMap<u16, u64>,
    /// For each zone and address that was asked for, in that order.
    pub by_address: Vec<(u16, IpAddr, u64)>,
}

impl BridgedPacket {
    pub(crate) fn family(&self) -> Family {
        Family::of(self.source.into())
    }

    /// The guest's device with another prefix.
    pub(crate) fn device(&self, prefix: &str) -> String {
        let id = self.guest.as_str().get(3..).unwrap_or_default();
        format!("{prefix}{id}")
    }

    fn address(&self, end: End) -> IpAddr {
        match end {
            End::Source => self.source,
            End::Destination => self.destination,
        }
    }
}

impl RuleTrace {
    pub(crate) fn unknown(why: String) -> Self {
        Self {
            steps: Vec::new(),
            fate: Fate::Unknown(why),
            admitted_from_source: None,
        }
    }
}
