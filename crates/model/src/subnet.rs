//! The addresses that ports have from subnets.
//!
//! When the server deletes a subnet, it takes the addresses off their ports and pushes only the
//! subnet's id. A new subnet needs nothing of the kind: each port that gains an address is pushed.

use std::net::IpAddr;
use std::ops::Deref;

use crate::SubnetId;

/// A port's fixed addresses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FixedIps {
    addresses: Vec<IpAddr>,
    /// That of each address. Saved facts have none, and are pulled again before they are trusted.
    subnets: Vec<Option<SubnetId>>,
}

impl FixedIps {
    /// The addresses whose subnet is known.
    pub fn allocations(&self) -> impl Iterator<Item = (SubnetId, IpAddr)> {
        let pairs = self.subnets.iter().zip(&self.addresses);
        pairs.filter_map(|(&subnet, &address)| Some((subnet?, address)))
    }

    /// What is left without the deleted subnets, or `None` if that is all.
    pub fn without(&self, is_deleted: impl Fn(SubnetId) -> bool) -> Option<Self> {
        self.allocations().find(|&(subnet, _)| is_deleted(subnet))?;
        let pairs = self.addresses.iter().zip(&self.subnets);
        let kept = pairs.filter(|(_, subnet)| !subnet.is_some_and(&is_deleted));
        Some(kept.map(|(&address, &subnet)| (address, subnet)).collect())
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
