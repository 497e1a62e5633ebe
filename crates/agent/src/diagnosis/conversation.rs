//! Who talks to whom on one network, and what they say.

use std::net::IpAddr;
use std::str::FromStr;

use model::{MacAddr, PortId, Probe};
use openflow::ip_proto::UDP;
use serde::{Deserialize, Serialize};

use super::FrameKind;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Conversation {
    pub from: Station,
    pub to: Station,
    pub traffic: Traffic,
    pub source_port: Option<u16>,
}

/// One end on the network: a guest, or the router in its place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Station {
    pub port: Option<PortId>,
    pub mac: Option<MacAddr>,
    /// The one in its packets.
    pub address: IpAddr,
    /// The one that it is looked up by, which for a router is its own.
    pub on_link: IpAddr,
    /// `None` if it is no port, or a router's that several hosts have.
    pub host: Option<String>,
    /// That host's tunnel address.
    pub endpoint: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Traffic {
    Ip(Probe),
    /// Or for IPv6, neighbour discovery.
    Arp,
    /// An IPv4 client's first request, and the offer.
    Dhcp,
}

impl FromStr for Traffic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "arp" => Ok(Self::Arp),
            "dhcp" => Ok(Self::Dhcp),
            _ => (text.parse().map(Self::Ip)).map_err(|forms| format!("{forms}; or arp, or dhcp")),
        }
    }
}

impl Conversation {
    /// It may come from another host.
    pub fn check(&self) -> Result<(), String> {
        let (from, to) = (&self.from, &self.to);
        let is_ipv4 = [from.address, from.on_link, to.address, to.on_link].map(|it| it.is_ipv4());
        match (is_ipv4.contains(&true), is_ipv4.contains(&false)) {
            (true, true) => Err("the addresses are not of one family".into()),
            (false, _) if self.traffic == Traffic::Dhcp => {
                Err("dhcp is for IPv4; for DHCPv6, try udp/547".into())
            }
            _ => Ok(()),
        }
    }
}

impl Traffic {
    /// For a headline.
    pub fn between(self, source: IpAddr, destination: IpAddr) -> String {
        match self {
            Self::Ip(probe) => model::Packet {
                source,
                destination,
                probe,
            }
            .to_string(),
            Self::Arp => format!("arp from {source} to {destination}"),
            Self::Dhcp => format!("dhcp from {source} to {destination}"),
        }
    }

    /// Whether the conversation fails if this frame does. A datagram may want no answer.
    pub fn needs(self, frame: FrameKind) -> bool {
        frame != FrameKind::Reply || !matches!(self, Self::Ip(Probe::Port { protocol: UDP, .. }))
    }
}
