//! Plans again the owners whose facts changed.

use std::collections::{BTreeMap, BTreeSet};

use neutron::{Carrier, FdbEntries, MacAddr, NetworkId};

use crate::binding::{self, Verdict};
use crate::facts::{Fact, Facts, Stale, Topic};
use crate::features::firewall::switching::Kind;
use crate::state::{Need, Use, VlanChange};
use crate::view::View;
use crate::{
    Config, LocalVlan, Ofport, Owner, OwnerPlan, PortName, Row, Scope, VlanRecord, features,
};

/// Counts revisions of the plan. Something that must follow its flows waits until the switch has
/// caught up with the generation in which it was planned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u64);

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
    generation: Generation,
    stale: Stale,
    reads: BTreeMap<Owner, Vec<Topic>>,
    readers: BTreeMap<Topic, BTreeSet<Owner>>,
}

impl Planner {
    pub fn new(config: Config, host: String) -> Self {
        let facts = Facts::new(config, host);
        let stale = Stale {
            owners: facts.owners().collect(),
            topics: BTreeSet::new(),
        };
        Self {
            facts,
            generation: Generation::default(),
            stale,
            reads: BTreeMap::new(),
            readers: BTreeMap::new(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.facts.config
    }

    pub fn learn(&mut self, fact: Fact) {
        self.facts.learn(fact, &mut self.stale);
    }

    /// The segments whose l2population table must be asked for.
    pub fn tables_wanted(&self) -> impl Iterator<Item = &VlanRecord> {
        let assignments = self
            .facts
            .fdb
            .wanted()
            .iter()
            .filter_map(|&vlan| self.facts.vlans.of_vlan(vlan));
        assignments.map(|assignment| &assignment.record)
    }

    /// The l2population tables that have come whole.
    pub fn tables(&self) -> impl Iterator<Item = FdbEntries> {
        self.facts.fdb.complete_tables()
    }

    pub fn table_vlans(&self) -> impl Iterator<Item = LocalVlan> {
        let vlans = self.facts.vlans.assigned();
        vlans.filter(|&vlan| self.facts.fdb.table(vlan).is_some())
    }

    /// The VLAN of a segment that has an l2population table here.
    pub fn table_of(&self, network: NetworkId, carrier: &Carrier) -> Option<LocalVlan> {
        self.facts.fdb.vlan_of(network, carrier)
    }

    /// Whether the network's table is still on `vlan`, and does not lead to `mac`.
    pub fn table_lacks(&self, vlan: LocalVlan, network: NetworkId, mac: MacAddr) -> bool {
        self.facts.fdb.lacks(vlan, network, mac)
    }

    /// The entries that are in force on `vlan`.
    pub fn table_entries(&self, vlan: LocalVlan) -> Option<FdbEntries> {
        Some(self.facts.fdb.table(vlan)?.entries())
    }

    /// A VLAN whose ports wait for its conntrack zone to be flushed.
    pub fn awaited_zone(&self) -> Option<LocalVlan> {
        self.facts.vlans.zones.awaited()
    }

    /// A free VLAN whose zone is worth flushing ahead of need.
    pub fn spare_zone(&self) -> Option<LocalVlan> {
        self.facts.vlans.spare_zone(&self.facts.switch_ports)
    }

    /// Until the next call, rules and members change about this many flows at most. The rest wait.
    pub fn limit_rule_flows(&mut self, flows: usize) {
        self.facts.groups.loading.credit = flows;
    }

    pub fn has_waiting_rules(&self) -> bool {
        self.facts.groups.loading.is_unfinished()
    }

    pub fn replan(&mut self) -> Revision {
        self.spread_staleness();
        if self.stale.owners.is_empty() && !self.facts.groups.loading.can_advance() {
            return Revision::default();
        }
        self.generation.0 += 1;
        let mut revision = Revision {
            generation: self.generation,
            ..Revision::default()
        };
        let had_quarantines = self.facts.vlans.any_in_quarantine();
        self.settle_ports();
        self.settle_vlans(&mut revision);
        if self.facts.vlans.any_in_quarantine() != had_quarantines {
            self.stale.topics.insert(Topic::Quarantine);
        }
        self.settle_tunnels();
        self.spread_staleness();

        // Networks come after ports, whose plans can make them stale.
        while let Some(owner) = self.stale.owners.pop_first() {
            let view = View::new(&self.facts);
            let plan = features::plan(&view, &owner);
            let reads = match self.facts.has_lost(&owner) {
                true => Vec::new(),
                false => view.into_reads(),
            };
            self.set_reads(&owner, reads);
            if let Owner::Port(name) = &owner {
                match plan
                    .rows
                    .iter()
                    .any(|(_, row)| matches!(row, Row::Access { .. }))
                {
                    true => self.facts.open_ports.insert(name.clone()),
                    false => self.facts.open_ports.remove(name),
                };
                self.note_held_vlan(name, &plan);
            }
            revision.plans.push((owner, plan));
        }
        revision
    }

    /// Every owner planned from scratch: the oracle for [`Self::replan`], and valid right after it.
    pub fn full_plan(&self) -> BTreeMap<Owner, OwnerPlan> {
        let plans = self.facts.owners().map(|owner| {
            let plan = features::plan(&View::new(&self.facts), &owner);
            (owner, plan)
        });
        plans.filter(|(_, plan)| !plan.is_empty()).collect()
    }

    /// The owners that are remembered though they have gone, of which there must be none.
    pub fn leaked_owners(&self) -> Vec<&Owner> {
        let owners = BTreeSet::from_iter(self.facts.owners());
        let known = self.reads.keys();
        known.filter(|owner| !owners.contains(owner)).collect()
    }

    fn note_held_vlan(&mut self, name: &PortName, plan: &OwnerPlan) {
        let now = plan.holds.iter().find_map(|scope| match scope {
            Scope::Vlan(vlan) => Some(*vlan),
            _ => None,
        });
        let before = match now {
            Some(vlan) => self.facts.left_as_found.insert(name.clone(), vlan),
            None => self.facts.left_as_found.remove(name),
        };
        if before != now {
            (before.into_iter().chain(now)).for_each(|vlan| self.touch_network(vlan));
        }
    }

    fn touch_network(&mut self, vlan: LocalVlan) {
        if self.facts.vlans.of_vlan(vlan).is_some() {
            self.stale.owners.insert(Owner::Network(vlan));
        }
    }

    fn spread_staleness(&mut self) {
        for topic in std::mem::take(&mut self.stale.topics) {
            self.stale
                .owners
                .extend(self.readers.get(&topic).into_iter().flatten().cloned());
        }
    }

    fn set_reads(&mut self, owner: &Owner, reads: Vec<Topic>) {
        if self.reads.get(owner) == Some(&reads) {
            return;
        }
        for topic in self.reads.remove(owner).into_iter().flatten() {
            if let Some(readers) = self.readers.get_mut(&topic)
                && readers.remove(owner)
                && readers.is_empty()
            {
                self.readers.remove(&topic);
            }
        }
        for topic in &reads {
            self.readers
                .entry(topic.clone())
                .or_default()
                .insert(owner.clone());
        }
        if !reads.is_empty() {
            self.reads.insert(owner.clone(), reads);
        }
    }

    /// Notes what the ports that changed now ask of other owners.
    fn settle_ports(&mut self) {
        let mut changed = Vec::new();
        for owner in &self.stale.owners {
            if let Owner::Port(name) = owner {
                let (need, uses) = demands_of(&View::new(&self.facts), name).unwrap_or_default();
                self.facts.vlans.set_need(name, need);
                changed.extend(self.facts.uses.set(name, uses));
            }
        }
        for what in changed {
            if let Use::Switched(_, Kind::Filtered, ofport) = what {
                self.stale.topics.insert(Topic::Filtered(ofport));
            }
            match what {
                Use::Group(group, _) => self.facts.groups.touch(group, &mut self.stale),
                Use::Held(vlan) => {
                    self.facts.vlans.quarantine(vlan, self.generation);
                    self.stale.topics.insert(Topic::Held(vlan));
                    self.stale.owners.insert(Owner::Network(vlan));
                }
                Use::Snooping(segment) => {
                    let assignment = self.facts.vlans.of_segment(segment);
                    (self.stale.topics)
                        .extend(assignment.map(|it| Topic::Snooping(it.record.vlan)));
                }
                Use::Router(segment, ..) => drop(self.stale.topics.insert(Topic::Routers(segment))),
                Use::Closing(vlan) => self.touch_network(vlan),
                Use::Switched(segment, ..) | Use::Borrowed(segment, ..) => {
                    let assignment = self.facts.vlans.of_segment(segment);
                    self.stale.owners.extend(
                        assignment.map(|assignment| Owner::Network(assignment.record.vlan)),
                    );
                }
            }
        }
        self.facts.groups.settle(&self.facts.uses, &mut self.stale);
    }

    fn settle_vlans(&mut self, revision: &mut Revision) {
        let Facts {
            vlans,
            fdb,
            switch_ports,
            networks,
            config,
            lagging,
            ..
        } = &mut self.facts;

        let lags = |carrier: &Carrier| {
            let uplink = config.uplink(carrier);
            uplink.is_some_and(|bridge| lagging.contains(&bridge))
        };
        let changes = vlans.settle(switch_ports, networks, lags, self.generation);
        for VlanChange { segment, vlan, now } in changes {
            fdb.reset(
                vlan,
                now.as_ref().map(|assignment| &assignment.record),
                &mut self.stale,
            );
            if !now.is_some_and(|assignment| assignment.inherited) {
                revision.recycled.push(vlan);
            }
            (self.stale.topics).extend([Topic::Segment(segment), Topic::Snooping(vlan)]);
            self.stale.owners.insert(Owner::Network(vlan));
        }
    }

    fn settle_tunnels(&mut self) {
        let Facts {
            mesh,
            tunnel_ports,
            switch_ports,
            inherited_floods,
            vlans,
            fdb,
            uses,
            ..
        } = &mut self.facts;
        let decided = |peer| {
            let mut ports = tunnel_ports
                .get(&peer)
                .into_iter()
                .flatten()
                .filter_map(|name| switch_ports.get(name));
            ports.any(|port| port.ofport != Ofport::Pending)
        };
        mesh.check_built(decided, &mut self.stale);

        let Some(floods) = inherited_floods
            .as_mut()
            .filter(|floods| !floods.is_empty())
        else {
            return;
        };
        let before = floods.len();
        floods.retain(|&vlan, _| match vlans.of_vlan(vlan) {
            Some(assignment) => {
                assignment.inherited && fdb.table(vlan).is_some_and(|table| !table.complete)
            }
            None => uses.contains(Use::Held(vlan)),
        });
        if floods.len() != before {
            self.stale.topics.insert(Topic::InheritedFloods);
        }
    }
}

/// A port needs its VLAN and its groups before it has an ofport, so that they are ready when it does.
fn demands_of(view: &View<'_>, name: &PortName) -> Option<(Option<Need>, Vec<Use>)> {
    let port = view.switch_port(name)?;
    let verdict = binding::judge(view, name, port.vif()?, port.tagging);
    let switching = features::firewall::switching::uses(view, name, port, &verdict);
    match verdict {
        Verdict::Bound(bound) => {
            let groups = bound.policy.iter().flat_map(|policy| {
                (policy.groups.iter()).map(|&group| Use::Group(group, policy.enforcer))
            });
            let routes = (bound.port.fixed_ips.iter())
                .filter(|_| features::routing::is_router(view.config(), bound.port))
                .map(|&address| Use::Router(bound.segment, address, bound.port.mac));
            let need = Need(bound.segment, bound.port.network, bound.carrier.clone());
            Some((Some(need), groups.chain(switching).chain(routes).collect()))
        }
        Verdict::Unknown(_) => Some((None, vec![Use::Held(port.inherited_vlan()?)])),
        Verdict::Refused(_) => Some((None, switching)),
    }
}
