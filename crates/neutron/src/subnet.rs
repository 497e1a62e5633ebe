//! Subnets, and the addresses that ports have from them.
//!
//! When the server deletes a subnet, it takes the addresses off their ports and pushes only the
//! subnet's id. A new subnet needs nothing of the kind: each port that gains an address is pushed.

use std::net::IpAddr;
use std::ops::Deref;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer};

use crate::SubnetId;
use crate::object::children;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Subnet {
    pub cidr: IpNet,
}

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
    pub(crate) fn without(&self, is_deleted: impl Fn(SubnetId) -> bool) -> Option<Self> {
        self.allocations().find(|&(subnet, _)| is_deleted(subnet))?;
        let pairs = self.addresses.iter().zip(&self.subnets);
        let kept = pairs.filter(|(_, subnet)| !subnet.is_some_and(&is_deleted));
        let (addresses, subnets) = kept.map(|(&address, &subnet)| (address, subnet)).unzip();
        Some(Self { addresses, subnets })
    }
}

impl Deref for FixedIps {
    type Target = [IpAddr];

    fn deref(&self) -> &[IpAddr] {
        &self.addresses
    }
}

impl FromIterator<IpAddr> for FixedIps {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(addresses: I) -> Self {
        let (addresses, subnets) = addresses.into_iter().map(|it| (it, None)).unzip();
        Self { addresses, subnets }
    }
}

impl From<Vec<IpAddr>> for FixedIps {
    fn from(addresses: Vec<IpAddr>) -> Self {
        Self::from_iter(addresses)
    }
}

impl<'de> Deserialize<'de> for FixedIps {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Allocation {
            ip_address: IpAddr,
            subnet_id: Option<SubnetId>,
        }
        let allocations = children::<_, Allocation>(deserializer)?.into_iter();
        let (addresses, subnets) = allocations.map(|it| (it.ip_address, it.subnet_id)).unzip();
        Ok(Self { addresses, subnets })
    }
}
