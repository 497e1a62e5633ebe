//! Which local VLANs' conntrack zones may hold another network's connections.
//!
//! Before Open vSwitch 3.4 on Linux 6.8, each flush walks the host's whole conntrack table and
//! stalls ovs-vswitchd meanwhile. So flushes are as few as can be, and made ahead of need.

use std::collections::BTreeSet;

use crate::{Config, FirewallDriver, LocalVlan};

/// With this many zones known to be empty, a released one can wait.
const SPARE_ZONES: usize = 32;

#[derive(Default)]
struct State {
    empty: BTreeSet<LocalVlan>,
    /// Given to a network, whose ports stay closed until the flush.
    awaited: BTreeSet<LocalVlan>,
    released: BTreeSet<LocalVlan>,
}

/// Only under the native firewall are the zones ours.
#[derive(Default)]
pub(crate) struct Zones(Option<State>);

impl Zones {
    pub fn new(config: &Config) -> Self {
        Self((config.firewall.enforcer() == FirewallDriver::Native).then(State::default))
    }

    pub fn none_was_used(&mut self) {
        if let Some(state) = &mut self.0 {
            state.empty = (1..=LocalVlan::HIGHEST)
                .filter_map(LocalVlan::new)
                .collect();
        }
    }

    pub fn is_empty(&self, vlan: LocalVlan) -> bool {
        (self.0.as_ref()).is_none_or(|state| state.empty.contains(&vlan))
    }

    /// `is_in_use` says that the network's ports are on the VLAN already, with their connections.
    pub fn take(&mut self, vlan: LocalVlan, is_in_use: bool) {
        let Some(state) = &mut self.0 else { return };
        state.released.remove(&vlan);
        if !state.empty.remove(&vlan) && !is_in_use {
            state.awaited.insert(vlan);
        }
    }

    pub fn release(&mut self, vlan: LocalVlan) {
        let Some(state) = &mut self.0 else { return };
        state.awaited.remove(&vlan);
        state.empty.remove(&vlan);
        state.released.insert(vlan);
    }

    pub fn flushed(&mut self, vlan: LocalVlan) {
        let Some(state) = &mut self.0 else { return };
        state.awaited.remove(&vlan);
        if state.released.remove(&vlan) {
            state.empty.insert(vlan);
        }
    }

    pub fn is_awaited(&self, vlan: LocalVlan) -> bool {
        (self.0.as_ref()).is_some_and(|state| state.awaited.contains(&vlan))
    }

    pub fn awaited(&self) -> Option<LocalVlan> {
        self.0.as_ref()?.awaited.first().copied()
    }

    pub fn worth_flushing(&self) -> impl Iterator<Item = LocalVlan> {
        let short = self.0.iter().filter(|it| it.empty.len() < SPARE_ZONES);
        short.flat_map(|state| state.released.iter().copied())
    }
}
