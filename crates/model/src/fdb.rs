//! The forwarding entries of l2population.

use std::net::IpAddr;

use crate::{MacAddr, NetworkId, SegmentType};

/// Entries of one network segment, each with the tunnel address of its host.
#[derive(Clone, Debug, PartialEq)]
pub struct FdbEntries {
    pub network: NetworkId,
    pub segment_type: SegmentType,
    pub entries: Vec<(IpAddr, FdbEntry)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FdbEntry {
    /// The host has a port on the network.
    Flood,
    Unicast(MacAddr, IpAddr),
}

/// Addresses that ports lost and gained.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressChange {
    pub network: NetworkId,
    pub host: IpAddr,
    pub before: Vec<(MacAddr, IpAddr)>,
    pub after: Vec<(MacAddr, IpAddr)>,
}
