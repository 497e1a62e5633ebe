//! A bridge's flows and ports, and which flow a packet meets.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::Packet;
use crate::{Action, CountedFlow, Field, OfPort};

pub struct Bridge {
    /// Those that have been read, each with the highest priority first.
    tables: BTreeMap<u8, Vec<CountedFlow>>,
    pub ports: BTreeMap<OfPort, Port>,
}

#[derive(Clone, Debug, Default)]
pub struct Port {
    /// For a link to another of the bridges, that one's index and its end.
    pub peer: Option<(usize, OfPort)>,
    pub vlans: Vlans,
}

/// What `NORMAL` lets through a port. By default, every VLAN with its tag.
#[derive(Clone, Debug, Default)]
pub struct Vlans {
    /// The VLAN of frames that come without a tag.
    pub native: u16,
    /// Whether frames of that VLAN leave with one.
    pub tags_native: bool,
    /// Those that may come with a tag. `None` for all.
    pub tagged: Option<BTreeSet<u16>>,
}

impl Vlans {
    pub fn carries(&self, vlan: u16) -> bool {
        (vlan != 0 && vlan == self.native) || self.is_trunk_of(vlan)
    }

    fn is_trunk_of(&self, vlan: u16) -> bool {
        self.tagged.as_ref().is_none_or(|it| it.contains(&vlan))
    }

    /// The VLAN of a frame that comes with this tag, unless it is dropped.
    pub(super) fn admit(&self, tag: Option<u16>) -> Option<u16> {
        match tag.unwrap_or(0) {
            0 => Some(self.native).filter(|&vlan| self.carries(vlan)),
            vlan => Some(vlan).filter(|&vlan| self.is_trunk_of(vlan)),
        }
    }

    /// The tag that a frame of `vlan` has on the wire.
    pub fn tag_for(&self, vlan: u16) -> Option<u16> {
        Some(vlan).filter(|&vlan| vlan != 0 && (vlan != self.native || self.tags_native))
    }
}

fn is_clause(flow: &CountedFlow) -> bool {
    let first = flow.installed.flow.actions.first();
    matches!(first, Some(Action::Conjunction { .. }))
}

impl Bridge {
    pub fn new(ports: BTreeMap<OfPort, Port>) -> Self {
        let tables = BTreeMap::new();
        Self { tables, ports }
    }

    pub fn add_table(&mut self, table: u8, mut flows: Vec<CountedFlow>) {
        flows.sort_by_key(|it| Reverse(it.installed.flow.key.priority));
        self.tables.insert(table, flows);
    }

    /// One that has not been read is taken to be empty.
    pub fn has_table(&self, table: u8) -> bool {
        self.tables.contains_key(&table)
    }

    fn fitting<'a>(&'a self, table: u8, packet: &Packet) -> impl Iterator<Item = &'a CountedFlow> {
        let flows = self.tables.get(&table).into_iter().flatten();
        flows.filter(|it| packet.fits(&it.installed.flow.key.matches))
    }

    /// A flow that also matches on a field that is not modelled is taken to fit.
    pub(super) fn look_up(&self, table: u8, packet: &Packet) -> Option<&CountedFlow> {
        // A conjunction's clauses count only if they have one priority.
        let mut met = BTreeMap::<_, BTreeSet<u8>>::new();
        for flow in self.fitting(table, packet) {
            if !is_clause(flow) {
                return Some(flow);
            }
            for action in &flow.installed.flow.actions {
                let Action::Conjunction {
                    id,
                    clause,
                    clauses,
                } = *action
                else {
                    continue;
                };
                let priority = flow.installed.flow.key.priority;
                let met = met.entry((priority, id)).or_default();
                if met.insert(clause) && met.len() == usize::from(clauses) {
                    let concluded = packet.clone().with(Field::ConjId, id);
                    if let Some(found) = self.fitting(table, &concluded).find(|it| !is_clause(it)) {
                        return Some(found);
                    }
                }
            }
        }
        None
    }
}
