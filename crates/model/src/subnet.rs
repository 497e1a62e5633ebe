//! Subnets, and the addresses that ports have from them.
//!
//! When the server deletes a subnet, it takes the addresses off their ports and pushes only the
//! subnet's id. A new subnet needs nothing of the kind: each port that gains an address is pushed.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use ipnet::IpNet;

use crate::{PortId, Resource, SubnetId};

#[derive(Clone, Debug, PartialEq)]
pub struct Subnet {
    pub id: SubnetId,
    pub cidr: IpNet,
    pub gateway: Option<IpAddr>,
    pub enable_dhcp: bool,
    /// Guests make their own addresses, as with `slaac` and `dhcpv6-stateless`.
    pub autoconfigured: bool,
    pub name_servers: Vec<IpAddr>,
    /// Each destination with its next hop.
    pub host_routes: Vec<(IpNet, IpAddr)>,
}

impl Subnet {
    /// Whom its guests give a packet for an address beyond the network.
    pub fn next_hop(&self, address: IpAddr) -> Option<IpAddr> {
        let fitting = (self.host_routes.iter()).filter(|(to, _)| to.contains(&address));
        let best = fitting.max_by_key(|(to, _)| to.prefix_len());
        best.map(|&(_, next_hop)| next_hop).or(self.gateway)
    }
}

/// Those that one port has addresses from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subnets(pub Vec<Arc<Subnet>>);

impl Resource for Subnets {
    type Id = PortId;
}

/// A port's fixed addresses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FixedIps {
    addresses: Vec<IpAddr>,
    /// That of each address. Saved facts may lack it.
    subnets: Vec<Option<SubnetId>>,
}

impl FixedIps {
    /// The addresses whose subnet is known.
    pub fn allocations(&self) -> impl Iterator<Item = (SubnetId, IpAddr)> {
        (self.with_subnets()).filter_map(|(address, subnet)| Some((subnet?, address)))
    }

    /// Each address, with its subnet if that is known.
    pub fn with_subnets(&self) -> impl Iterator<Item = (IpAddr, Option<SubnetId>)> {
        (self.addresses.iter().copied()).zip(self.subnets.iter().copied())
    }

    /// What is left without the deleted subnets, or `None` if that is all.
    pub fn without(&self, is_deleted: impl Fn(SubnetId) -> bool) -> Option<Self> {
        self.allocations().find(|&(subnet, _)| is_deleted(subnet))?;
        let is_kept = |(_, subnet): &(_, Option<_>)| !subnet.is_some_and(&is_deleted);
        Some(self.with_subnets().filter(is_kept).collect())
    }
}

impl Deref for FixedIps {
    type Target = [IpAddr];

    fn deref(&self) -> &[IpAddr] {
        &self.addresses
    }
}

impl FromIterator<(IpAddr, Option<SubnetId>)> for FixedIps {
    fn from_iter<I: IntoIterator<Item = (IpAddr, Option<SubnetId>)>>(allocations: I) -> Self {
        let (addresses, subnets) = allocations.into_iter().unzip();
        Self { addresses, subnets }
    }
}

impl FromIterator<IpAddr> for FixedIps {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(addresses: I) -> Self {
        addresses.into_iter().map(|it| (it, None)).collect()
    }
}

impl From<Vec<IpAddr>> for FixedIps {
    fn from(addresses: Vec<IpAddr>) -> Self {
        Self::from_iter(addresses)
    }
}
