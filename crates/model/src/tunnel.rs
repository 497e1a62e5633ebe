//! Tunnel types and the hosts at their far ends.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[derive(Display, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum TunnelType {
    Gre,
    Vxlan,
    Geneve,
}

impl TunnelType {
    pub const ALL: [Self; 3] = [Self::Gre, Self::Vxlan, Self::Geneve];

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// What the tunnel adds to a guest's packet: its Ethernet header, and the outer ones from IP on.
    pub fn overhead(self, local_ip: IpAddr) -> u32 {
        let ip = if local_ip.is_ipv4() { 20 } else { 40 };
        let tunnel = match self {
            Self::Gre => 8,
            Self::Vxlan | Self::Geneve => 16,
        };
        ip + tunnel + 14
    }
}

/// Another host, as reached by one type of tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer {
    pub kind: TunnelType,
    pub address: IpAddr,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} peer {}", self.kind, self.address)
    }
}
