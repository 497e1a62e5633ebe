//! Which local VLANs' conntrack zones may hold another network's connections.
//!
//! Before Open vSwitch 3.4 on Linux 6.8, each flush walks the host's whole conntrack table and
//! stalls ovs-vswitchd meanwhile. So flushes are as few as can be, and made ahead of need.

use std::collections::{BTreeMap, BTreeSet};

use crate::LocalVlan;
use crate::engine::tracked::{Stale, Tracked};

#[derive(Default)]
pub(crate) struct Zones {
    /// Otherwise no zone is flushed, or waited for.
    pub are_ours: bool,
    pub empty: BTreeSet<LocalVlan>,
    /// Given to a network, whose ports stay closed until the flush.
    pub awaited: Tracked<LocalVlan, ()>,
}

impl Zones {
    /// Those that are taken are about to be used.
    pub fn none_was_used(&mut self, taken: &BTreeMap<LocalVlan, impl Sized>) {
        let all = (1..=LocalVlan::HIGHEST).filter_map(LocalVlan::new);
        self.empty = all.filter(|vlan| !taken.contains_key(vlan)).collect();
    }

    pub fn is_empty(&self, vlan: LocalVlan) -> bool {
        !self.are_ours || self.empty.contains(&vlan)
    }

    /// `is_in_use` says that the network's ports are on the VLAN already, with their connections.
    pub fn take(&mut self, vlan: LocalVlan, is_in_use: bool, stale: &mut Stale) {
        if !self.is_empty(vlan) && !is_in_use {
            self.awaited.set(vlan, Some(()), stale);
        }
        self.empty.remove(&vlan);
    }

    pub fn flushed(&mut self, vlan: LocalVlan, is_taken: bool, stale: &mut Stale) {
        self.awaited.set(vlan, None, stale);
        if !is_taken {
            self.empty.insert(vlan);
        }
    }
}
