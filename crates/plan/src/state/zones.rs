//! Which local VLANs' conntrack zones may hold another network's connections.
//!
//! Before Open vSwitch 3.4 on Linux 6.8, each flush walks the host's whole conntrack table and
//! stalls ovs-vswitchd meanwhile. So flushes are as few as can be, and made ahead of need.

use std::collections::BTreeSet;

use crate::{Config, FirewallDriver, LocalVlan};

#[derive(Default)]
pub(crate) struct Zones {
    /// Only under the native firewall.
    are_ours: bool,
    empty: BTreeSet<LocalVlan>,
    /// Given to a network, whose ports stay closed until the flush.
    awaited: BTreeSet<LocalVlan>,
}

impl Zones {
    pub fn new(config: &Config) -> Self {
        Self {
            are_ours: config.firewall.enforcer() == FirewallDriver::Native,
            ..Self::default()
        }
    }

    pub fn none_was_used(&mut self) {
        let all = (1..=LocalVlan::HIGHEST).filter_map(LocalVlan::new);
        self.empty = all.collect();
    }

    pub fn is_empty(&self, vlan: LocalVlan) -> bool {
        !self.are_ours || self.empty.contains(&vlan)
    }

    /// `is_in_use` says that the network's ports are on the VLAN already, with their connections.
    pub fn take(&mut self, vlan: LocalVlan, is_in_use: bool) {
        if !self.is_empty(vlan) && !is_in_use {
            self.awaited.insert(vlan);
        }
        self.empty.remove(&vlan);
    }

    pub fn release(&mut self, vlan: LocalVlan) {
        self.awaited.remove(&vlan);
    }

    pub fn flushed(&mut self, vlan: LocalVlan, is_taken: bool) {
        self.awaited.remove(&vlan);
        if !is_taken {
            self.empty.insert(vlan);
        }
    }

    pub fn is_awaited(&self, vlan: LocalVlan) -> bool {
        self.awaited.contains(&vlan)
    }

    pub fn awaited(&self) -> Option<LocalVlan> {
        self.awaited.first().copied()
    }
}
