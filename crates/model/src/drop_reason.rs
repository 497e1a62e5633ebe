//! Why a port's filters drop a packet.

use serde::{Deserialize, Serialize};

/// The names are an interface: they are keys in JSON, and labels of metrics.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::FromRepr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum DropReason {
    /// IPv4 or ARP from an address that is not the port's, or any frame from such a MAC.
    SpoofedSource = 1,
    /// Apart, because sound guests try link-local addresses of their own making.
    SpoofedIpv6Source,
    /// What no guest may send, such as a DHCP server's answer or an ethertype that is not permitted.
    ForbiddenPacket,
    EgressRule,
    IngressRule,
    /// Conntrack cannot place it.
    InvalidState,
    PortDown,
}

impl DropReason {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::SpoofedSource | Self::SpoofedIpv6Source => {
                "port security: the source is not one of the sender's addresses"
            }
            Self::ForbiddenPacket => "port security: no guest may send such a packet",
            Self::EgressRule => "no egress rule of the sender's security groups allows it",
            Self::IngressRule => "no ingress rule of the receiver's security groups allows it",
            Self::InvalidState => "conntrack finds it invalid",
            Self::PortDown => "the sender's port is down",
        }
    }
}
