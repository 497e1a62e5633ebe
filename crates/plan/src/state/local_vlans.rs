//! Which segment has which local VLAN.

use std::collections::{BTreeMap, BTreeSet};

use neutron::{Carrier, Known, Network, NetworkId, SegmentId};

use super::zones::Zones;
use crate::{BridgeId, Config, Generation, LocalVlan, PortName, SwitchPort, Tagging, VlanRecord};

/// This many new networks can come at once with no conntrack zone to be flushed.
const SPARE_ZONES: usize = 8;

/// The segment that a plugged port needs a VLAN for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Need(pub SegmentId, pub NetworkId, pub Carrier);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assignment {
    pub record: VlanRecord,
    /// The flows that the switch already holds for this VLAN are this segment's.
    pub inherited: bool,
}

/// A segment gained, changed or lost its assignment.
pub(crate) struct VlanChange {
    pub segment: SegmentId,
    pub vlan: LocalVlan,
    pub now: Option<Assignment>,
}

struct SegmentUse {
    network: NetworkId,
    carrier: Carrier,
    ports: usize,
    assignment: Option<Assignment>,
}

#[derive(Default)]
pub(crate) struct LocalVlans {
    needs: BTreeMap<PortName, Need>,
    segments: BTreeMap<SegmentId, SegmentUse>,
    by_vlan: BTreeMap<LocalVlan, SegmentId>,
    /// Segments whose ports or carrier changed, or that found no VLAN free.
    unsettled: BTreeSet<SegmentId>,
    /// Allocation goes round, so that a VLAN is reused as late as can be.
    last_allocated: u16,
    /// Bridges commit one by one, so a VLAN that some still translate for its last owner would join
    /// two networks. Each waits here for the generation that removes those flows.
    quarantined: BTreeMap<LocalVlan, Generation>,
    /// Until the first flows are in, any VLAN may still have an earlier agent's.
    swept: bool,
    /// Those that can be used all the same, while a physical bridge holds up the sweep.
    pub fenced: BTreeSet<LocalVlan>,
    pub zones: Zones,
}

impl LocalVlans {
    pub fn new(config: &Config) -> Self {
        Self {
            zones: Zones::new(config),
            ..Self::default()
        }
    }

    pub fn of_segment(&self, segment: SegmentId) -> Option<&Assignment> {
        self.segments.get(&segment)?.assignment.as_ref()
    }

    pub fn of_vlan(&self, vlan: LocalVlan) -> Option<&Assignment> {
        self.of_segment(*self.by_vlan.get(&vlan)?)
    }

    pub fn assigned(&self) -> impl Iterator<Item = LocalVlan> {
        self.by_vlan.keys().copied()
    }

    pub fn segment_on(&self, vlan: LocalVlan) -> Option<SegmentId> {
        self.by_vlan.get(&vlan).copied()
    }

    pub fn quarantine(&mut self, vlan: LocalVlan, until: Generation) {
        self.quarantined.insert(vlan, until);
    }

    /// Returns whether any ended.
    pub fn end_quarantines(&mut self, installed: Generation) -> bool {
        let before = (self.swept, self.quarantined.len());
        self.swept |= installed > Generation::default();
        self.quarantined.retain(|_, until| *until > installed);
        before != (self.swept, self.quarantined.len())
    }

    pub fn any_in_quarantine(&self) -> bool {
        !self.swept || !self.quarantined.is_empty()
    }

    fn is_clean(&self, vlan: LocalVlan, tags: &Tags<'_>) -> bool {
        (self.swept || self.fenced.contains(&vlan))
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

    pub fn set_need(&mut self, name: &PortName, need: Option<Need>) {
        if self.needs.get(name) == need.as_ref() {
            return;
        }
        if let Some(Need(id, ..)) = self.needs.remove(name)
            && let Some(segment) = self.segments.get_mut(&id)
        {
            segment.ports -= 1;
            self.unsettled.insert(id);
        }
        if let Some(Need(id, network, carrier)) = &need {
            let unused = || SegmentUse {
                network: *network,
                carrier: carrier.clone(),
                ports: 0,
                assignment: None,
            };
            let segment = self.segments.entry(*id).or_insert_with(unused);
            segment.carrier = carrier.clone();
            segment.ports += 1;
            self.unsettled.insert(*id);
        }
        self.needs.extend(need.map(|need| (name.clone(), need)));
    }

    /// Reclaims the VLANs of segments that lost their last port, then serves those that have none.
    pub fn settle(
        &mut self,
        switch_ports: &BTreeMap<PortName, SwitchPort>,
        networks: &BTreeMap<NetworkId, Known<Network>>,
        bridge_lags: impl Fn(&Carrier) -> bool,
        generation: Generation,
    ) -> Vec<VlanChange> {
        let mut changes = Vec::new();
        for id in std::mem::take(&mut self.unsettled) {
            let Some(segment) = self.segments.get_mut(&id) else {
                continue;
            };
            match (&mut segment.assignment, segment.ports) {
                (assignment, 0) => {
                    if let Some(vlan) = assignment.as_ref().map(|assignment| assignment.record.vlan)
                    {
                        self.by_vlan.remove(&vlan);
                        self.quarantined.insert(vlan, generation);
                        self.zones.release(vlan);
                        changes.push(VlanChange {
                            segment: id,
                            vlan,
                            now: None,
                        });
                    }
                    self.segments.remove(&id);
                }
                (Some(assignment), _) if assignment.record.carrier != segment.carrier => {
                    assignment.record.carrier = segment.carrier.clone();
                    assignment.inherited = false;
                    changes.push(VlanChange {
                        segment: id,
                        vlan: assignment.record.vlan,
                        now: Some(assignment.clone()),
                    });
                }
                (Some(_), _) => {}
                (None, _) => drop(self.unsettled.insert(id)),
            }
        }
        if !self.unsettled.is_empty() {
            let tags = Tags::on(switch_ports);
            // A fence is no help to the networks behind it.
            let swept = self.swept;
            let may_start = |segment: &SegmentUse| swept || !bridge_lags(&segment.carrier);
            // Every segment gets back what it had before any takes a new one.
            self.assign_unsettled(&mut changes, &tags, |vlans, segment| {
                let network = networks.get(&segment.network).and_then(Known::value);
                let restored = vlans.restore(segment, network.map(|network| &**network), &tags);
                restored.filter(|(vlan, _)| tags.carried.contains(vlan) || may_start(segment))
            });
            self.assign_unsettled(&mut changes, &tags, |vlans, segment| {
                let vlan = vlans.next_free(&tags)?;
                may_start(segment).then_some((vlan, false))
            });
        }
        changes
    }

    fn assign_unsettled(
        &mut self,
        changes: &mut Vec<VlanChange>,
        tags: &Tags<'_>,
        choose: impl Fn(&Self, &SegmentUse) -> Option<(LocalVlan, bool)>,
    ) {
        for id in self.unsettled.clone() {
            let chosen = self
                .segments
                .get(&id)
                .and_then(|segment| choose(self, segment));
            let (Some((vlan, inherited)), Some(segment)) = (chosen, self.segments.get_mut(&id))
            else {
                continue;
            };
            let record = VlanRecord {
                vlan,
                network: segment.network,
                carrier: segment.carrier.clone(),
            };
            segment.assignment = Some(Assignment { record, inherited });
            changes.push(VlanChange {
                segment: id,
                vlan,
                now: segment.assignment.clone(),
            });
            self.zones.take(vlan, tags.carried.contains(&vlan));
            self.by_vlan.insert(vlan, id);
            self.unsettled.remove(&id);
            self.last_allocated = vlan.tag();
        }
    }

    /// The VLAN that ports on the switch record for `segment`, and whether its flows can be trusted.
    fn restore(
        &self,
        segment: &SegmentUse,
        network: Option<&Network>,
        tags: &Tags<'_>,
    ) -> Option<(LocalVlan, bool)> {
        let is_another_segments = |carrier: &Carrier| {
            network.is_some_and(|network| {
                network
                    .segments
                    .iter()
                    .any(|other| other.carrier.as_ref() == Ok(carrier))
            })
        };
        let candidates =
            tags.records
                .get(&segment.network)?
                .iter()
                .filter_map(|&(record, tagging)| {
                    let same = record.carrier == segment.carrier;
                    let in_force = tagging == Tagging::Access(record.vlan);
                    let usable = !self.by_vlan.contains_key(&record.vlan)
                        && (same || !is_another_segments(&record.carrier))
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
            .filter(|vlan| !self.by_vlan.contains_key(vlan) && self.is_clean(*vlan, tags))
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
        for port in switch_ports
            .values()
            .filter(|port| port.bridge == BridgeId::Integration)
        {
            tags.carried.extend(port.tagging.vlan());
            if let Some(record) = port.vif().and_then(|vif| vif.record.as_ref()) {
                tags.recorded.insert(record.vlan);
                tags.records
                    .entry(record.network)
                    .or_default()
                    .push((record, port.tagging));
            }
        }
        tags
    }
}
