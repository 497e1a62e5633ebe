//! What the life of every port depends on. Each feature keeps the facts that only it needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use model::{PortId, Resources};

use super::tracked::{Demands, Stale, Topic, Tracked};
use crate::migration::Migrations;
use crate::names::{self, PatchPair};
use crate::port::groups::Groups;
use crate::port::local_vlans::LocalVlans;
use crate::switch::Interface;
use crate::{BridgeId, Config, Fact, LocalVlan, Owner, PortName, SwitchPort, Tagging};

#[derive(PartialEq)]
pub(crate) struct Rejection {
    pub reason: Arc<str>,
    /// The owner was rejected before, so this time it was for its drop flow.
    pub is_repeated: bool,
}

#[derive(Default)]
pub(crate) struct Facts {
    pub config: Config,
    pub host: String,
    pub patch_pairs: BTreeMap<BridgeId, PatchPair>,
    pub resources: Resources,
    pub from_saved_facts: Tracked<PortId, ()>,
    pub groups: Groups,
    pub switch_ports: Tracked<PortName, SwitchPort>,
    pub sent_tags: Tracked<PortName, Tagging>,
    pub vlans: LocalVlans,
    pub migrations: Migrations,
    pub offload: Tracked<(), ()>,
    pub lagging: Tracked<BridgeId, ()>,
    pub rejections: Tracked<Owner, Rejection>,
    /// The VLANs on which an earlier agent left ports that the server has yet to describe.
    pub unknown_ports: Demands<LocalVlan>,
    /// The VLANs of the ports whose last plan left them as they were found.
    pub held_ports: Demands<LocalVlan>,
    /// The ports whose last plan had them open.
    pub open_ports: BTreeMap<PortName, Interface>,
    /// The ports whose last plan had something that they can do without.
    pub with_extras: BTreeSet<PortName>,
    /// Why ports do without. It outlasts the retries, which would only be rejected again.
    pub refused_extras: BTreeMap<PortName, Arc<str>>,
}

impl Facts {
    pub fn new(config: Config, host: String) -> Self {
        let pair = |(id, _)| Some((id, names::patch_pair(&config, id)?));
        let mut facts = Self {
            patch_pairs: config.bridges().filter_map(pair).collect(),
            config,
            host,
            ..Self::default()
        };
        facts.vlans.zones.are_ours = facts.config.firewall.owns_zones();
        facts
    }

    /// Whether no segment has the VLAN, while an earlier agent's port may still forward on it.
    pub fn is_left_to_unknown_ports(&self, vlan: LocalVlan) -> bool {
        self.unknown_ports.contains(vlan) && !self.vlans.by_vlan.untracked().contains_key(&vlan)
    }

    pub fn learn(&mut self, fact: Fact, stale: &mut Stale) {
        match fact {
            Fact::Resource(update) => {
                let topic = Topic::of::<Resources>(update.key());
                if self.resources.apply(update) {
                    stale.topics.insert(topic);
                }
            }
            Fact::FromSavedFacts(id, is_saved) => {
                self.from_saved_facts.set(id, is_saved.then_some(()), stale);
            }
            Fact::Policy(change) => self.groups.learn(change, &self.config.firewall, stale),
            Fact::SwitchPort(name, port) => {
                let owner = Owner::Port(name.clone());
                if self.switch_ports.set(name, port, stale) {
                    stale.owners.insert(owner);
                }
            }
            Fact::Migration(id, migration) => {
                self.migrations.set(id, migration, &mut self.vlans, stale)
            }
            Fact::Endpoint(host, address) => {
                self.migrations.endpoints.set(host, address, stale);
            }
            Fact::TagSent(name, tagging) => {
                self.sent_tags.set(name, tagging, stale);
            }
            Fact::Installed(generation) => self.vlans.end_quarantines(generation, stale),
            Fact::BridgeLags(bridge, lags) => {
                self.lagging.set(bridge, lags.then_some(()), stale);
                stale.topics.insert(LocalVlans::free_vlans());
            }
            Fact::HardwareOffload(is_on) => {
                self.offload.set((), is_on.then_some(()), stale);
            }
            Fact::Fenced(vlans) => self.vlans.set_fenced(vlans, stale),
            Fact::ZonesUnused => (self.vlans.zones).none_was_used(self.vlans.by_vlan.untracked()),
            Fact::ZoneFlushed(vlan) => self.vlans.zone_flushed(vlan, stale),
            Fact::IptablesBack => {
                let refused = std::mem::take(&mut self.refused_extras);
                stale.owners.extend(refused.into_keys().map(Owner::Port));
            }
            Fact::Rejected(Owner::Port(name), Some(reason)) if self.with_extras.contains(&name) => {
                self.refused_extras.insert(name.clone(), reason);
                stale.owners.insert(Owner::Port(name));
            }
            Fact::Rejected(owner, reason) => {
                let is_repeated = self.rejections.untracked().contains_key(&owner);
                let rejection = reason.map(|reason| Rejection {
                    reason,
                    is_repeated,
                });
                self.rejections.set(owner.clone(), rejection, stale);
                stale.owners.insert(owner);
            }
            // The rest are for features.
            _ => {}
        }
    }

    /// Call when a port has been planned. One that was closed all the same may have been rejected
    /// for something else, so it gets its extras again when it opens.
    pub fn note_extras(&mut self, name: &PortName, are_wanted: bool) {
        if !are_wanted {
            self.refused_extras.remove(name);
        }
        if are_wanted && !self.refused_extras.contains_key(name) {
            self.with_extras.insert(name.clone());
        } else {
            self.with_extras.remove(name);
        }
    }

    /// The owners that exist whatever features are on.
    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let bridges = self.config.bridges().map(|(id, _)| Owner::Bridge(id));
        let ports = self.switch_ports.untracked().keys().cloned();
        let vlans = self.vlans.by_vlan.untracked().keys().copied();
        bridges
            .chain(ports.map(Owner::Port))
            .chain(vlans.map(Owner::Network))
            .chain(self.groups.enforcers.keys().map(Owner::SecurityGroup))
    }
}
