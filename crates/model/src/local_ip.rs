//! Local IPs: addresses that a port serves to the guests of its own host.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::{NetworkId, PortId, Resource};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LocalIp {
    pub address: IpAddr,
    /// The one that gave out the address, which need not be the port's.
    pub network: Option<NetworkId>,
    /// The port's own address, to which it is translated.
    pub fixed_ip: IpAddr,
}

/// Those that one port is associated with. Absent if there are none.
#[derive(Clone, Debug, PartialEq)]
pub struct LocalIps(pub BTreeSet<LocalIp>);

impl Resource for LocalIps {
    type Id = PortId;
}
