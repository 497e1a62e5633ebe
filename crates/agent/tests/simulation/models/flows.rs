//! One bridge's flow tables, and how Open vSwitch looks a packet up in them.

use std::collections::BTreeMap;
use std::rc::Rc;

use openflow::{Action, Field, Flow, FlowKey, FlowMod, InstalledFlow, Match, MeterId};

use super::packet::{Packet, slot};

struct Entry {
    installed: InstalledFlow,
    /// The match as slots, values and masks: decoding it for each packet would be most of a run.
    tests: Vec<(usize, u64, u64)>,
    is_clause: bool,
}

impl Entry {
    fn matches(&self, packet: &Packet) -> bool {
        let mut rest = &self.tests[..];
        while let [(slot, value, mask), others @ ..] = rest {
            if packet.slots[*slot] & *mask != *value {
                return false;
            }
            rest = others;
        }
        true
    }
}

#[derive(Clone, Default)]
pub struct Flows {
    /// Each table from its highest priority down.
    tables: BTreeMap<u8, Vec<Rc<Entry>>>,
}

impl Flows {
    pub fn iter(&self) -> impl Iterator<Item = &InstalledFlow> {
        self.tables.values().flatten().map(|entry| &entry.installed)
    }

    /// Replaces the flow with this key, and returns the one that was there.
    pub fn put(&mut self, key: &FlowKey, flow: Option<InstalledFlow>) -> Option<InstalledFlow> {
        let table = self.tables.entry(key.table).or_default();
        let place = table.binary_search_by(|entry| key.cmp(&entry.installed.flow.key));
        let old = place
            .ok()
            .map(|place| table.remove(place).installed.clone());
        if let Some(installed) = flow {
            let mut tests = Vec::new();
            for (field, value, mask) in key.matches.fields() {
                tests.push((slot(field), value as u64, mask as u64));
                if matches!(field, Field::Ipv6Src | Field::Ipv6Dst | Field::NdTarget) {
                    tests.push((slot(field) + 1, (value >> 64) as u64, (mask >> 64) as u64));
                }
            }
            let entry = Entry {
                tests,
                is_clause: matches!(
                    installed.flow.actions.first(),
                    Some(Action::Conjunction { .. })
                ),
                installed,
            };
            table.insert(place.unwrap_or_else(|place| place), entry.into());
        }
        old
    }

    pub fn add(&mut self, flow: Flow, cookie: u64, hard_timeout: u16) {
        let key = flow.key.clone();
        self.put(
            &key,
            Some(InstalledFlow {
                flow,
                cookie,
                idle_timeout: 0,
                hard_timeout,
            }),
        );
    }

    /// Returns the keys that it wrote or deleted.
    pub fn apply(&mut self, change: &FlowMod) -> Vec<FlowKey> {
        let doomed = match change {
            FlowMod::Add { flow, cookie } => {
                assert!(
                    flow.key.matches.is_valid(),
                    "the agent sent an invalid flow: {flow}"
                );
                self.add(flow.clone(), *cookie, 0);
                return vec![flow.key.clone()];
            }
            FlowMod::DeleteStrict(key) => vec![key.clone()],
            FlowMod::Delete {
                table,
                matches,
                cookie,
            } => {
                let is_doomed = |found: &&InstalledFlow| {
                    table.is_none_or(|table| table == found.flow.key.table)
                        && cookie.is_none_or(|cookie| cookie == found.cookie)
                        && covers(matches, &found.flow.key.matches)
                };
                self.iter()
                    .filter(is_doomed)
                    .map(|found| found.flow.key.clone())
                    .collect()
            }
        };
        doomed.iter().for_each(|key| drop(self.put(key, None)));
        doomed
    }

    pub fn using(&self, meter: MeterId) -> impl Iterator<Item = &InstalledFlow> {
        self.iter()
            .filter(move |found| found.flow.actions.contains(&Action::Meter(meter)))
    }

    /// Flows that were learned with `delete_learned` go with the last flow that learns their cookie.
    /// Only those have a cookie of more than 32 bits.
    pub fn delete_learned(&mut self) {
        let actions = self.iter().flat_map(|found| &found.flow.actions);
        let living = Vec::from_iter(actions.filter_map(|action| match action {
            Action::Learn(learn) => Some(learn.cookie),
            _ => None,
        }));
        for table in self.tables.values_mut() {
            table.retain(|entry| {
                let cookie = entry.installed.cookie;
                entry.installed.hard_timeout == 0 || cookie >> 32 == 0 || living.contains(&cookie)
            });
        }
    }

    /// Clauses count only together with others of their priority, and only above every plain match.
    pub fn look_up(&self, table: u8, packet: &Packet) -> Option<&[Action]> {
        let entries = &self.tables.get(&table)?[..];
        let (mut level, mut met, mut complete) = (u16::MAX, Vec::<(u32, u32)>::new(), None);
        let mut rest = entries;
        while let [entry, others @ ..] = rest {
            rest = others;
            if !entry.matches(packet) {
                continue;
            }
            let flow = &entry.installed.flow;
            if flow.key.priority != level {
                if complete.is_some() {
                    break;
                }
                level = flow.key.priority;
                met.clear();
            }
            if !entry.is_clause {
                return Some(&flow.actions);
            }
            for action in &flow.actions {
                let &Action::Conjunction {
                    id,
                    clause,
                    clauses,
                } = action
                else {
                    panic!("Open vSwitch refuses other actions beside a conjunction: {flow}");
                };
                let place = met
                    .iter()
                    .position(|(other, _)| *other == id)
                    .unwrap_or_else(|| {
                        met.push((id, 0));
                        met.len() - 1
                    });
                met[place].1 |= 1 << clause;
                if met[place].1.count_ones() == u32::from(clauses) {
                    let mut named = packet.clone();
                    named.set(Field::ConjId, id.into());
                    complete = complete.or(entries
                        .iter()
                        .find(|entry| !entry.is_clause && entry.matches(&named)));
                }
            }
        }
        Some(&complete?.installed.flow.actions)
    }
}

fn covers(wide: &Match, narrow: &Match) -> bool {
    wide.fields().all(|(field, value, mask)| {
        narrow
            .get(field)
            .is_some_and(|(found, found_mask)| found_mask & mask == mask && found & mask == value)
    })
}
