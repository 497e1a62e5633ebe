//! Who wants which multicast groups.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::features::prelude::*;
use crate::{Listener, MulticastFilter};

#[derive(Default)]
pub(super) struct Listeners {
    filters: BTreeMap<Listener, (LocalVlan, MulticastFilter)>,
    members: BTreeMap<(LocalVlan, IpAddr), BTreeSet<Listener>>,
}

impl Listeners {
    pub fn set(
        &mut self,
        listener: Listener,
        new: Option<(LocalVlan, MulticastFilter)>,
        stale: &mut Stale,
    ) {
        let old = replace(&mut self.filters, listener, new.clone());
        for (vlan, filter) in old.iter().chain(&new) {
            if let MulticastFilter::Everything { .. } = filter {
                stale.owners.insert(Owner::Network(*vlan));
            }
        }
        let [old, new] = [old, new].map(|filter| match filter {
            Some((vlan, MulticastFilter::Groups(groups))) => {
                groups.into_iter().map(|group| (vlan, group)).collect()
            }
            _ => BTreeSet::new(),
        });
        for &key in old.symmetric_difference(&new) {
            let members = self.members.entry(key).or_default();
            if !members.remove(&listener) {
                members.insert(listener);
            } else if members.is_empty() {
                self.members.remove(&key);
            }
            stale.owners.insert(Owner::Multicast(key.0, key.1));
        }
    }

    pub fn members(&self, vlan: LocalVlan, group: IpAddr) -> Option<&BTreeSet<Listener>> {
        self.members.get(&(vlan, group))
    }

    /// Those that get every group, each with whether it is muted. None of them is a group's member.
    pub fn of_everything(&self, vlan: LocalVlan) -> BTreeMap<Listener, bool> {
        let filters = self.filters.iter();
        let all = filters.filter_map(|(&listener, filter)| match *filter {
            (on, MulticastFilter::Everything { muted }) if on == vlan => Some((listener, muted)),
            _ => None,
        });
        all.collect()
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let groups = self.members.keys();
        groups.map(|&(vlan, group)| Owner::Multicast(vlan, group))
    }
}
