//! The facts as one owner's plan sees them: every read is noted, so no dependency can be forgotten.

use std::cell::RefCell;
use std::hash::Hash;
use std::net::IpAddr;

use model::{Group, GroupId, Known, PortId, Resource, ResourceKey, Resources, SegmentId};
use openflow::OfPort;

use super::facts::{Facts, Rejection};
use super::tracked::{Demands, Topic, Tracked};
use crate::names::PatchPair;
use crate::port::groups::Summary;
use crate::port::local_vlans::{Assignment, LocalVlans};
use crate::port::phase::BoundPort;
use crate::switch::Interface;
use crate::{
    BridgeId, Config, Enforcer, HoldScope, LocalVlan, Migration, Owner, PortName, SwitchPort,
    Tagging,
};

pub(crate) struct View<'a> {
    facts: &'a Facts,
    /// The owner being planned. Its own facts name it when they change, so they need no note, and an
    /// owner that has gone leaves none behind.
    owner: Option<&'a Owner>,
    reads: RefCell<Vec<Topic>>,
}

impl<'a> View<'a> {
    pub fn new(facts: &'a Facts, owner: Option<&'a Owner>) -> Self {
        Self {
            facts,
            owner,
            reads: RefCell::default(),
        }
    }

    pub(super) fn into_reads(self) -> Box<[Topic]> {
        let mut reads = self.reads.into_inner();
        reads.sort_unstable();
        reads.dedup();
        reads.into()
    }

    pub fn note(&self, topic: Topic) {
        if self.owner.is_some() {
            self.reads.borrow_mut().push(topic);
        }
    }

    pub fn read<'m, K, V>(&self, map: &'m Tracked<K, V>, key: &K) -> Option<&'m V>
    where
        K: Ord + Hash + 'static,
        V: PartialEq + 'static,
    {
        self.note(Topic::of::<Tracked<K, V>>(key));
        map.untracked().get(key)
    }

    pub fn demands<'m, K, V>(
        &self,
        demands: &'m Demands<K, V>,
        key: K,
    ) -> impl Iterator<Item = &'m V> + use<'m, K, V>
    where
        K: Ord + Hash + Copy + 'static,
        V: Ord + Clone + 'static,
    {
        self.note(Topic::of::<Demands<K, V>>(key));
        demands.untracked(key)
    }

    pub fn is_demanded<K: Ord + Hash + Copy + 'static>(
        &self,
        demands: &Demands<K>,
        key: K,
    ) -> bool {
        self.demands(demands, key).next().is_some()
    }

    /// One of the server's resources, of any kind.
    pub fn get<T: Resource>(&self, id: T::Id) -> &'a Known<T> {
        self.note(Topic::of::<Resources>(ResourceKey::of::<T>(id)));
        self.facts.resources.get(id)
    }

    pub fn config(&self) -> &'a Config {
        &self.facts.config
    }

    pub fn host(&self) -> &'a str {
        &self.facts.host
    }

    pub fn is_from_saved_facts(&self, id: PortId) -> bool {
        self.read(&self.facts.from_saved_facts, &id).is_some()
    }

    pub fn switch_port(&self, name: &PortName) -> Option<&'a SwitchPort> {
        match self.owner {
            Some(Owner::Port(own)) if own == name => self.facts.switch_ports.untracked().get(name),
            _ => self.read(&self.facts.switch_ports, name),
        }
    }

    /// The interface that the port's last plan opened. Only the port's own plan changes this.
    pub fn last_opened(&self, name: &PortName) -> Option<Interface> {
        self.facts.open_ports.get(name).copied()
    }

    pub fn rejection(&self, owner: &Owner) -> Option<&'a Rejection> {
        if self.owner == Some(owner) {
            return self.facts.rejections.untracked().get(owner);
        }
        self.read(&self.facts.rejections, owner)
    }

    /// Why a port's plan was rejected while it had extras. Only for the port's own plan.
    pub fn extras_refusal(&self, name: &PortName) -> Option<&'a str> {
        Some(self.facts.refused_extras.get(name)?)
    }

    pub fn port_groups(&self, id: PortId) -> Option<&'a [GroupId]> {
        Some(self.read(&self.facts.groups.of_port, &id)?)
    }

    pub fn group_summary(&self, id: GroupId) -> Option<&'a Summary> {
        self.read(&self.facts.groups.summaries, &id)
    }

    pub fn group(&self, id: GroupId) -> Option<&'a Group> {
        Some(self.shared_group(id)?)
    }

    pub fn shared_group(&self, id: GroupId) -> Option<&'a std::sync::Arc<Group>> {
        self.read(&self.facts.groups.groups, &id)
    }

    /// The reader must keep a note of its own, and make that stale.
    pub fn unnoted_members(&self, set: model::SetId) -> impl Iterator<Item = model::Member> {
        self.facts.groups.members(set)
    }

    /// What enforces the group being planned, on some port.
    pub fn own_enforcers(&self) -> Vec<Enforcer> {
        match self.owner {
            Some(&Owner::SecurityGroup(id)) => {
                self.facts.groups.enforcers.untracked(id).copied().collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether the member being planned is in its set. Members are too many to keep notes for, so a
    /// feature that plans one names it when this changes.
    pub fn is_own_member_present(&self) -> bool {
        matches!(self.owner, Some(&Owner::Member(set, member)) if self.facts.groups.has_member(set, member))
    }

    pub fn assignment_on(&self, vlan: LocalVlan) -> Option<&'a Assignment> {
        if self.owner == Some(&Owner::Network(vlan)) {
            return self.facts.vlans.by_vlan.untracked().get(&vlan);
        }
        self.read(&self.facts.vlans.by_vlan, &vlan)
    }

    pub fn assignment_of(&self, segment: SegmentId) -> Option<&'a Assignment> {
        self.assignment_on(*self.read(&self.facts.vlans.by_segment, &segment)?)
    }

    /// Whether VLANs will be free once the bridges have caught up.
    pub fn vlans_are_in_quarantine(&self) -> bool {
        self.note(LocalVlans::free_vlans());
        self.facts.vlans.any_in_quarantine()
    }

    /// Whether the VLAN may still have another network's connections in conntrack.
    pub fn awaits_zone(&self, vlan: LocalVlan) -> bool {
        self.read(&self.facts.vlans.zones.awaited, &vlan).is_some()
    }

    /// Whether an earlier agent left a port on the VLAN that the server has yet to describe.
    pub fn has_unknown_port(&self, vlan: LocalVlan) -> bool {
        self.is_demanded(&self.facts.unknown_ports, vlan)
    }

    /// The tag that the port may have already, though the switch has not said so yet.
    pub fn sent_tag(&self, name: &PortName) -> Option<Tagging> {
        self.read(&self.facts.sent_tags, name).copied()
    }

    /// Whether a port on the VLAN is left as it was found. Not for ports' plans, which decide that.
    pub fn has_held_port(&self, vlan: LocalVlan) -> bool {
        self.is_demanded(&self.facts.held_ports, vlan)
    }

    /// The segment's ports that migrate from or to this host.
    pub fn migrations(
        &self,
        segment: SegmentId,
    ) -> impl Iterator<Item = (PortId, &'a Migration)> + use<'a> {
        let ports = self.read(&self.facts.migrations.by_segment, &segment);
        ports.into_iter().flatten().map(|(&id, it)| (id, it))
    }

    pub fn migration_of(&self, port: &BoundPort<'_>) -> Option<&'a Migration> {
        self.read(&self.facts.migrations.by_segment, &port.segment)?
            .get(&port.port.id)
    }

    /// The tunnel address of the host at the other end.
    pub fn endpoint_of(&self, migration: &Migration) -> Option<IpAddr> {
        let endpoints = &self.facts.migrations.endpoints;
        self.read(endpoints, &migration.other_host).copied()
    }

    /// Whether a NIC runs the datapath's flows, and leaves those that it cannot to software.
    pub fn is_offloaded(&self) -> bool {
        self.read(&self.facts.offload, &()).is_some()
    }

    /// Whether the NIC forwards for the port, so that a queue or a copy would take it to software.
    pub fn is_forwarded_by_nic(&self, port: &model::Port) -> bool {
        let binding = port.active_binding();
        binding.is_some_and(|it| it.vnic != model::Vnic::Normal) && self.is_offloaded()
    }

    pub fn lags(&self, bridge: BridgeId) -> bool {
        self.read(&self.facts.lagging, &bridge).is_some()
    }

    pub fn patch_pair(&self, bridge: BridgeId) -> Option<&'a PatchPair> {
        self.facts.patch_pairs.get(&bridge)
    }

    /// The ofports of the patch pair between the integration bridge and `bridge`: near, then far.
    pub fn link_ofports(&self, bridge: BridgeId) -> (Option<OfPort>, Option<OfPort>) {
        let Some(PatchPair { near, far }) = self.patch_pair(bridge) else {
            return (None, None);
        };
        let ofport = |name, on| {
            let port = self.switch_port(name).filter(|port| port.bridge == on)?;
            port.ofport.valid()
        };
        (ofport(near, BridgeId::Integration), ofport(far, bridge))
    }

    /// Lets held flows go on naming those ofports: the flows of `vlan`, or else those of no VLAN.
    pub fn link_holds(&self, uplink: BridgeId, vlan: Option<LocalVlan>) -> Vec<HoldScope> {
        let (near, far) = self.link_ofports(uplink);
        let hold = |bridge, ofport: Option<OfPort>| {
            ofport.map(|ofport| HoldScope::Link {
                bridge,
                ofport,
                vlan,
            })
        };
        let ends = [hold(BridgeId::Integration, near), hold(uplink, far)];
        ends.into_iter().flatten().collect()
    }

    /// Where a segment's frames from other hosts enter the integration bridge.
    pub fn uplink_ofport(&self, segment_type: &model::SegmentType) -> Option<OfPort> {
        self.link_ofports(self.config().uplink(segment_type)?).0
    }
}
