//! Notes what each owner's plan read, and plans it again when that changes.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};

use super::facts::Facts;
use super::feature::{Changes, Feature, Registration};
use super::tracked::{Stale, Topic, replace};
use super::view::View;
use crate::port::local_vlans::LocalVlans;
use crate::port::phase::{PluggedPort, PortPhase};
use crate::port::{binding, life_cycle, policy};
use crate::{Config, Fact, Generation, LocalVlan, Owner, OwnerPlan};

/// How the plan differs from the last.
#[derive(Debug, Default)]
pub struct Revision {
    /// Meaningless if there are no plans.
    pub generation: Generation,
    /// Each replaces its owner's last plan, and may equal it.
    pub plans: Vec<(Owner, OwnerPlan)>,
    /// VLANs that changed hands. What the switch learned on them must go before they carry traffic.
    pub recycled: Vec<LocalVlan>,
}

pub struct Planner {
    pub(crate) facts: Facts,
    pub(crate) features: Vec<Box<dyn Feature>>,
    registry: &'static [Registration],
    generation: Generation,
    stale: Stale,
    reads: BTreeMap<Owner, Box<[Topic]>>,
    readers: BTreeMap<Topic, BTreeSet<Owner>>,
}

impl Planner {
    pub(crate) fn with(registry: &'static [Registration], config: Config, host: String) -> Self {
        let features = Vec::from_iter(registry.iter().filter_map(|it| (it.start)(&config)));
        let facts = Facts::new(config, host);
        let stale = Stale {
            owners: facts.owners().collect(),
            topics: BTreeSet::new(),
        };
        Self {
            facts,
            features,
            registry,
            generation: Generation::default(),
            stale,
            reads: BTreeMap::new(),
            readers: BTreeMap::new(),
        }
    }

    /// A planner for the same host that has no facts yet, but for which zones are empty. Its
    /// generations go on from this one's.
    pub fn successor(&self, config: Config) -> Self {
        let mut next = Self::with(self.registry, config, self.facts.host.clone());
        next.generation = self.generation;
        next.facts.vlans.predecessors_last = self.generation;
        next.facts.vlans.zones.empty = self.facts.vlans.zones.empty.clone();
        next
    }

    pub fn config(&self) -> &Config {
        &self.facts.config
    }

    pub fn learn(&mut self, fact: Fact) {
        for feature in &mut self.features {
            feature.learn(&fact, &self.facts.config, &mut self.stale);
        }
        self.facts.learn(fact, &mut self.stale);
    }

    /// Has the next revision plan `owner`. One that does not exist gets an empty plan.
    pub fn mark_stale(&mut self, owner: Owner) {
        self.stale.owners.insert(owner);
    }

    /// `None` if it is off.
    pub(crate) fn feature<F: Feature>(&self) -> Option<&F> {
        let mut features = self.features.iter();
        features.find_map(|it| <dyn Any>::downcast_ref(&**it))
    }

    pub(crate) fn feature_mut<F: Feature>(&mut self) -> Option<&mut F> {
        let mut features = self.features.iter_mut();
        features.find_map(|it| <dyn Any>::downcast_mut(&mut **it))
    }

    pub fn replan(&mut self) -> Revision {
        self.spread_staleness();
        if self.stale.owners.is_empty() && !self.features.iter().any(|it| it.is_unsettled()) {
            return Revision::default();
        }
        self.generation.0 += 1;
        let recycled = self.settle();
        // Ports go first, since a network's plan depends on whether any of its ports is held.
        self.spread_staleness();
        let ports = Vec::from_iter(self.stale.owners.extract_if(Owner::ports(), |_| true));
        let mut plans = Vec::from_iter(ports.into_iter().map(|owner| self.revise(owner)));
        self.spread_staleness();
        let others = std::mem::take(&mut self.stale.owners);
        plans.extend(others.into_iter().map(|owner| self.revise(owner)));
        Revision {
            generation: self.generation,
            plans,
            recycled,
        }
    }

    /// Every owner planned from scratch: the oracle for [`Self::replan`], and valid right after it.
    pub fn full_plan(&self) -> BTreeMap<Owner, OwnerPlan> {
        let plans = self.owners().map(|owner| {
            let (plan, _) = self.plan(&View::new(&self.facts, Some(&owner)), &owner);
            (owner, plan)
        });
        plans.filter(|(_, plan)| !plan.is_empty()).collect()
    }

    /// The owners that are remembered though they have gone, of which there must be none.
    pub fn leaked_owners(&self) -> Vec<&Owner> {
        let owners = BTreeSet::from_iter(self.owners());
        let known = self.reads.keys();
        known.filter(|owner| !owners.contains(owner)).collect()
    }

    fn owners(&self) -> impl Iterator<Item = Owner> {
        let of_features = self.features.iter().flat_map(|it| it.owners(&self.facts));
        self.facts.owners().chain(of_features)
    }

    /// Follows what the stale ports ask of other owners. Returns the VLANs that changed hands.
    fn settle(&mut self) -> Vec<LocalVlan> {
        let (facts, stale) = (&mut self.facts, &mut self.stale);
        facts.vlans.generation = self.generation;
        let had_quarantines = facts.vlans.any_in_quarantine();
        for owner in Vec::from_iter(stale.owners.range(Owner::ports()).cloned()) {
            if let Owner::Port(name) = owner {
                binding::note_demands(facts, &mut self.features, &name, stale);
            }
        }
        let lags = |segment_type: &_| {
            let uplink = facts.config.uplink(segment_type);
            uplink.is_some_and(|bridge| facts.lagging.untracked().contains_key(&bridge))
        };
        let ports = facts.switch_ports.untracked();
        let vlans = facts.vlans.settle(ports, &facts.resources, lags, stale);
        if facts.vlans.any_in_quarantine() != had_quarantines {
            stale.topics.insert(LocalVlans::free_vlans());
        }
        let changes = Changes {
            vlans: vlans.iter().map(|change| change.vlan).collect(),
            groups: std::mem::take(&mut facts.groups.changed),
        };
        (stale.owners).extend(vlans.iter().map(|it| Owner::Network(it.vlan)));
        for feature in &mut self.features {
            feature.settle(facts, &changes, stale);
        }
        let recycled = (vlans.iter())
            .filter(|change| !change.is_inherited && !facts.is_left_to_unknown_ports(change.vlan));
        recycled.map(|change| change.vlan).collect()
    }

    fn revise(&mut self, owner: Owner) -> (Owner, OwnerPlan) {
        let view = View::new(&self.facts, Some(&owner));
        let (plan, port) = self.plan(&view, &owner);
        let admitted = port.as_ref().and_then(|port| port.admitted.as_ref());
        let wants_extras = admitted
            .is_some_and(|port| (self.features.iter()).any(|it| it.has_extras(&view, &port.bound)));
        let (opened, held_on) = match port.map(|port| (port.phase, port.switch.interface())) {
            Some((PortPhase::Open, interface)) => (interface, None),
            Some((PortPhase::Held(vlan), _)) => (None, Some((vlan, ()))),
            _ => (None, None),
        };
        let reads = view.into_reads();
        self.set_reads(&owner, reads);
        if let Owner::Port(name) = &owner {
            replace(&mut self.facts.open_ports, name.clone(), opened);
            self.facts.held_ports.set(name, held_on, &mut self.stale);
            self.facts.note_extras(name, wants_extras);
        }
        (owner, plan)
    }

    fn plan<'a>(&self, view: &View<'a>, owner: &'a Owner) -> (OwnerPlan, Option<PluggedPort<'a>>) {
        let (mut plan, mut port) = (OwnerPlan::default(), None);
        let features = &self.features[..];
        match owner {
            &Owner::Bridge(bridge) if let Some(name) = view.config().bridge_name(bridge) => {
                plan.add_bridge(name, bridge);
                // The tap bridge is for one feature alone.
                for feature in features.iter().filter(|_| bridge != crate::BridgeId::Tap) {
                    feature.plan_bridge(view, bridge, &mut plan);
                }
            }
            &Owner::Network(vlan) if let Some(network) = view.assignment_on(vlan) => {
                for feature in features {
                    feature.plan_network(view, network, &mut plan);
                }
            }
            Owner::Port(name) if let Some(plugged) = life_cycle::decide(view, features, name) => {
                life_cycle::plan(view, &plugged, &mut plan);
                for feature in features {
                    feature.plan_port(view, &plugged, &mut plan);
                }
                port = Some(plugged);
            }
            &Owner::SecurityGroup(id) => plan.warnings = policy::rules_left_out(view, id),
            _ => {}
        }
        for feature in features {
            feature.plan_owner(view, features, owner, &mut plan);
        }
        if let Some(id) = plan.status.as_ref().and_then(|status| status.id) {
            plan.warnings.extend(policy::pairs_left_out(view, id));
        }

        let rejection = view.rejection(owner);
        if rejection.is_some() {
            plan.flows.clear();
        }
        // A port is silenced before its dead tag lands, unless the switch refuses that flow too.
        if let Some(port) = &port
            && !rejection.is_some_and(|it| it.is_repeated)
        {
            life_cycle::silence_if_closed(port, &mut plan);
        }
        (plan, port)
    }

    fn spread_staleness(&mut self) {
        for topic in std::mem::take(&mut self.stale.topics) {
            let readers = self.readers.get(&topic).into_iter().flatten();
            self.stale.owners.extend(readers.cloned());
        }
    }

    fn set_reads(&mut self, owner: &Owner, reads: Box<[Topic]>) {
        let old = self.reads.get(owner).map_or(&[][..], |old| old);
        if *old == *reads {
            return;
        }
        // Both are sorted.
        for &topic in old.iter().filter(|it| reads.binary_search(it).is_err()) {
            if let Some(readers) = self.readers.get_mut(&topic)
                && readers.remove(owner)
                && readers.is_empty()
            {
                self.readers.remove(&topic);
            }
        }
        for &topic in reads.iter().filter(|it| old.binary_search(it).is_err()) {
            self.readers.entry(topic).or_default().insert(owner.clone());
        }
        let reads = (!reads.is_empty()).then_some(reads);
        replace(&mut self.reads, owner.clone(), reads);
    }
}
