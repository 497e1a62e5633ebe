//! Which segment has which local VLAN.

use std::collections::{BTreeMap, BTreeSet};

use model::{Counts, Network, NetworkId, Resources, SegmentId, SegmentType};

use super::zones::Zones;
use crate::engine::tracked::{Stale, Topic, Tracked, replace};
use crate::{BridgeId, Generation, LocalVlan, PortName, SwitchPort, Tagging, VlanRecord};

/// This many new networks can come at once with no conntrack zone to be flushed.
const SPARE_ZONES: usize = 8;

/// The segment that a plugged port needs a VLAN for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SegmentDemand {
    pub id: SegmentId,
    pub network: NetworkId,
    pub segment_type: SegmentType,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assignment {
    pub segment: SegmentId,
    pub record: VlanRecord,
    /// The flows that the switch already holds for this VLAN are this segment's.
    pub inherited: bool,
}

/// A VLAN gained, changed or lost its assignment.
pub(crate) struct VlanChange {
    pub vlan: LocalVlan,
    pub is_inherited: bool,
}

#[derive(Default)]
pub(crate) struct LocalVlans {
    by_port: BTreeMap<PortName, SegmentDemand>,
    ports: Counts<SegmentId>,
    segments: BTreeMap<SegmentId, SegmentDemand>,
    pub by_segment: Tracked<SegmentId, LocalVlan>,
    pub by_vlan: Tracked<LocalVlan, Assignment>,
    /// Segments whose ports or type changed, or that found no VLAN free.
    unsettled: BTreeSet<SegmentId>,
    /// Allocation goes round, so that a VLAN is reused as late as can be.
    last_allocated: u16,
    /// Bridges commit one by one, so a VLAN that some still translate for its last owner would join
    /// two networks. Each waits here for the generation that removes those flows.
    quarantined: BTreeMap<LocalVlan, Generation>,
    /// Until the first flows are in, any VLAN may still have an earlier agent's.
    first_sync_done: bool,
    /// The one being planned.
    pub generation: Generation,
    /// Generations up to this one were another planner's, and do not count as the first flows.
    pub predecessors_last: Generation,
    /// Those that can be used all the same, while a physical bridge holds up the first flows.
    fenced: BTreeSet<LocalVlan>,
    pub zones: Zones,
}

impl LocalVlans {
    /// What a port that found no VLAN depends on.
    pub fn free_vlans() -> Topic {
        Topic::of::<Self>(())
    }

    fn is_assigned(&self, vlan: LocalVlan) -> bool {
        self.by_vlan.untracked().contains_key(&vlan)
    }

    pub fn quarantine(&mut self, vlan: LocalVlan) {
        self.quarantined.insert(vlan, self.generation);
    }

    pub fn end_quarantines(&mut self, installed: Generation, stale: &mut Stale) {
        let before = (self.first_sync_done, self.quarantined.len());
        self.first_sync_done |= installed > self.predecessors_last;
        self.quarantined.retain(|_, until| *until > installed);
        if before != (self.first_sync_done, self.quarantined.len()) {
            stale.topics.insert(Self::free_vlans());
        }
    }

    pub fn set_fenced(&mut self, vlans: BTreeSet<LocalVlan>, stale: &mut Stale) {
        self.fenced = vlans;
        stale.topics.insert(Self::free_vlans());
    }

    pub fn zone_flushed(&mut self, vlan: LocalVlan, stale: &mut Stale) {
        self.zones.flushed(vlan, self.is_assigned(vlan), stale);
    }

    pub fn any_in_quarantine(&self) -> bool {
        !self.first_sync_done || !self.quarantined.is_empty()
    }

    fn is_clean(&self, vlan: LocalVlan, tags: &Tags<'_>) -> bool {
        (self.first_sync_done || self.fenced.contains(&vlan))
            && !self.quarantined.contains_key(&vlan)
            && !tags.carried.contains(&vlan)
    }

    /// The next VLAN whose zone is worth flushing ahead of need.
    pub fn spare_zone(&self, switch_ports: &BTreeMap<PortName, SwitchPort>) -> Option<LocalVlan> {
        let tags = Tags::on(switch_ports);
        let mut unclaimed = self.free(&tags).filter(|it| !tags.recorded.contains(it));
        let mut spares = unclaimed.clone().filter(|&it| self.zones.is_empty(it));
        match spares.nth(SPARE_ZONES - 1) {
            Some(_) => None,
            None => unclaimed.find(|&vlan| !self.zones.is_empty(vlan)),
        }
    }

    pub fn set_demand(&mut self, name: &PortName, demand: Option<SegmentDemand>) {
        if self.by_port.get(name) == demand.as_ref() {
            return;
        }
        if let Some(new) = &demand {
            self.ports.add(new.id);
            self.unsettled.insert(new.id);
            let segment = self.segments.entry(new.id).or_insert_with(|| new.clone());
            segment.segment_type = new.segment_type.clone();
        }
        if let Some(old) = replace(&mut self.by_port, name.clone(), demand) {
            self.ports.remove(old.id);
            self.unsettled.insert(old.id);
        }
    }

    /// Counts as a port of the segment, but gives it no VLAN if it has none.
    pub fn retain(&mut self, segment: SegmentId, is_retained: bool) {
        if is_retained {
            self.ports.add(segment);
        } else {
            self.ports.remove(segment);
            self.unsettled.insert(segment);
        }
    }

    /// Reclaims the VLANs of segments that lost their last port, then serves those that have none.
    pub fn settle(
        &mut self,
        switch_ports: &BTreeMap<PortName, SwitchPort>,
        resources: &Resources,
        bridge_lags: impl Fn(&SegmentType) -> bool,
        stale: &mut Stale,
    ) -> Vec<VlanChange> {
        let mut changes = Vec::new();
        for id in std::mem::take(&mut self.unsettled) {
            if !self.ports.contains(&id) {
                self.segments.remove(&id);
            }
            let vlan = self.by_segment.untracked().get(&id);
            let record = vlan.and_then(|vlan| Some(&self.by_vlan.untracked().get(vlan)?.record));
            match (self.segments.get(&id), record) {
                (None, Some(&VlanRecord { vlan, .. })) => {
                    self.by_segment.set(id, None, stale);
                    self.by_vlan.set(vlan, None, stale);
                    self.zones.awaited.set(vlan, None, stale);
                    self.quarantine(vlan);
                    changes.push(VlanChange {
                        vlan,
                        is_inherited: false,
                    });
                }
                (Some(segment), Some(record)) if record.segment_type != segment.segment_type => {
                    changes.push(self.assign(segment.clone(), record.vlan, false, stale));
                }
                (Some(_), None) => {
                    self.unsettled.insert(id);
                }
                _ => {}
            }
        }
        if self.unsettled.is_empty() {
            return changes;
        }
        let tags = Tags::on(switch_ports);
        // A fence is no help to the networks behind it.
        let first_sync_done = self.first_sync_done;
        let may_start =
            |segment: &SegmentDemand| first_sync_done || !bridge_lags(&segment.segment_type);
        // Every segment gets back what it had before any takes a new one.
        changes.extend(self.assign_unsettled(&tags, stale, |vlans, segment| {
            let network = resources.get::<Network>(segment.network).value();
            let restored = vlans.restore(segment, network.map(|network| &**network), &tags);
            restored.filter(|(vlan, _)| tags.carried.contains(vlan) || may_start(segment))
        }));
        changes.extend(self.assign_unsettled(&tags, stale, |vlans, segment| {
            let vlan = vlans.next_free(&tags)?;
            may_start(segment).then_some((vlan, false))
        }));
        changes
    }

    fn assign_unsettled(
        &mut self,
        tags: &Tags<'_>,
        stale: &mut Stale,
        choose: impl Fn(&Self, &SegmentDemand) -> Option<(LocalVlan, bool)>,
    ) -> Vec<VlanChange> {
        let mut changes = Vec::new();
        for id in self.unsettled.clone() {
            if let Some(segment) = self.segments.get(&id)
                && let Some((vlan, inherited)) = choose(self, segment)
            {
                changes.push(self.assign(segment.clone(), vlan, inherited, stale));
                self.zones.take(vlan, tags.carried.contains(&vlan), stale);
                self.unsettled.remove(&id);
                self.last_allocated = vlan.tag();
            }
        }
        changes
    }

    fn assign(
        &mut self,
        segment: SegmentDemand,
        vlan: LocalVlan,
        inherited: bool,
        stale: &mut Stale,
    ) -> VlanChange {
        let record = VlanRecord {
            vlan,
            network: segment.network,
            segment_type: segment.segment_type,
        };
        let assignment = Assignment {
            segment: segment.id,
            record,
            inherited,
        };
        self.by_segment.set(segment.id, Some(vlan), stale);
        self.by_vlan.set(vlan, Some(assignment), stale);
        VlanChange {
            vlan,
            is_inherited: inherited,
        }
    }

    /// The VLAN that ports on the switch record for `segment`, and whether its flows can be trusted.
    fn restore(
        &self,
        segment: &SegmentDemand,
        network: Option<&Network>,
        tags: &Tags<'_>,
    ) -> Option<(LocalVlan, bool)> {
        let segments = || network.iter().flat_map(|network| &network.segments);
        let is_another_segments =
            |it| segments().any(|other| other.segment_type.as_ref() == Ok(it));
        let records = tags.records.get(&segment.network)?;
        let candidates = records.iter().filter_map(|&(record, tagging)| {
            let same = record.segment_type == segment.segment_type;
            let in_force = tagging == Tagging::Access(record.vlan);
            let usable = !self.is_assigned(record.vlan)
                && (same || !is_another_segments(&record.segment_type))
                && (in_force || self.is_clean(record.vlan, tags));
            usable.then_some((in_force, same, record.vlan))
        });
        candidates
            .max()
            .map(|(in_force, same, vlan)| (vlan, in_force && same))
    }

    fn free(&self, tags: &Tags<'_>) -> impl Iterator<Item = LocalVlan> + Clone {
        let round = (self.last_allocated + 1..=LocalVlan::HIGHEST).chain(1..=self.last_allocated);
        round
            .filter_map(LocalVlan::new)
            .filter(|vlan| !self.is_assigned(*vlan) && self.is_clean(*vlan, tags))
    }

    fn next_free(&self, tags: &Tags<'_>) -> Option<LocalVlan> {
        let free = self.free(tags);
        // A closed port's segment may want its recorded VLAN back.
        let unclaimed = free.clone().filter(|vlan| !tags.recorded.contains(vlan));
        let flushed = unclaimed.clone().filter(|&vlan| self.zones.is_empty(vlan));
        flushed.chain(unclaimed).chain(free).next()
    }
}

/// The tags on the integration bridge, whoever set them.
#[derive(Default)]
struct Tags<'a> {
    /// In the `tag` column of some port.
    carried: BTreeSet<LocalVlan>,
    recorded: BTreeSet<LocalVlan>,
    records: BTreeMap<NetworkId, Vec<(&'a VlanRecord, Tagging)>>,
}

impl<'a> Tags<'a> {
    fn on(switch_ports: &'a BTreeMap<PortName, SwitchPort>) -> Self {
        let mut tags = Self::default();
        let ports = switch_ports.values();
        for port in ports.filter(|port| port.bridge == BridgeId::Integration) {
            tags.carried.extend(port.tagging.vlan());
            if let Some(record) = port.vif().and_then(|vif| vif.record.as_ref()) {
                tags.recorded.insert(record.vlan);
                let records = tags.records.entry(record.network).or_default();
                records.push((record, port.tagging));
            }
        }
        tags
    }
}
