//! What the kernel holds of ours.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::foreign::{Foreign, ForeignRule, Vacancy};
use crate::rule::Reference;
use crate::syntax::{self, Protocols};
use crate::{Chain, ChainName, Device, Edit, Family, Rule, SetName, Table, Target};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The kernel was started without IPv6. A filtering bridge then drops it.
    pub(crate) without_ipv6: bool,
    #[serde(with = "pairs")]
    pub(crate) chains: BTreeMap<Chain, Found>,
    pub(crate) sets: BTreeMap<SetName, BTreeSet<IpNet>>,
    /// What other programs' rules name.
    pub(crate) pinned: BTreeSet<(Family, Table, Reference)>,
    /// Other programs' rules that were in front of ours when the kernel was read.
    pub foreign: Vec<ForeignRule>,
    /// For a jump that is missing from a built-in chain that has other rules.
    #[serde(with = "pairs")]
    pub(crate) vacancies: BTreeMap<Chain, Vacancy>,
    /// The conntrack zones that may hold connections, whether or not a port still has them.
    pub occupied: BTreeSet<u16>,
    /// The zones of devices whose rules someone else removed.
    #[serde(skip)]
    pub lost_zones: BTreeMap<Device, u16>,
    /// Only in the first snapshot after the choice was made.
    pub backend: Option<BackendChoice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackendChoice {
    pub name: String,
    /// The other backend, if it has rules for guests too.
    pub rival: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Found {
    pub rules: Vec<Rule>,
    /// What the rules name that have no type here, if there are any.
    pub unread: Option<BTreeSet<Reference>>,
    /// Deleting a rule by its text might fail, as it does if the rule has a comment.
    pub inexact: bool,
    pub hooked: Hooked,
}

/// Whether an entry chain is jumped to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Hooked {
    #[default]
    No,
    InPlace,
    /// The rule with this number comes first, and could let a packet past ours.
    Late {
        place: usize,
    },
}

impl Found {
    pub fn references(&self) -> impl Iterator<Item = Reference> {
        let unread = self.unread.iter().flatten().copied();
        self.rules.iter().flat_map(Rule::references).chain(unread)
    }
}

impl Snapshot {
    /// The devices whose forwarded packets our rules decide on, and whether those are filtered
    /// or simply accepted. IPv4 is written last, so it speaks for both families.
    pub fn guarded(&self) -> BTreeMap<Device, bool> {
        let entry = self
            .chains
            .get(&Chain::forward(Family::V4))
            .filter(|found| found.hooked != Hooked::No);
        let rules = entry.iter().flat_map(|found| &found.rules);
        rules
            .filter_map(|rule| Some((rule.device()?, rule.target() != Target::Accept)))
            .collect()
    }

    pub(crate) fn zones(&self) -> BTreeMap<Device, u16> {
        let chains = [Family::V6, Family::V4]
            .map(|family| self.chains.get(&Chain::prerouting(family, Table::Raw)));
        let rules = chains.into_iter().flatten().flat_map(|found| &found.rules);
        rules
            .filter_map(|rule| rule.device().zip(rule.zone()))
            .collect()
    }

    /// The other programs' rules that a new jump to this entry chain goes ahead of.
    pub fn overtaken_by(&self, chain: Chain) -> &[String] {
        self.vacancies.get(&chain).map_or(&[], |it| &it.overtaken)
    }

    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.sets.is_empty()
    }

    /// Has chains that differ written whole, which works even if they are not as remembered.
    pub fn distrust(&mut self) {
        self.chains
            .values_mut()
            .for_each(|found| found.inexact = true);
    }

    /// Takes in an edit that was made.
    pub fn record(&mut self, edit: Edit) {
        if let Edit::Write(_, rules) | Edit::Amend { add: rules, .. } = &edit {
            self.occupied.extend(rules.iter().filter_map(Rule::zone));
        }
        match edit {
            Edit::Fill { set, add, remove } => {
                let members = self.sets.entry(set).or_default();
                members.extend(add);
                remove.iter().for_each(|member| _ = members.remove(member));
            }
            Edit::Destroy(set) => drop(self.sets.remove(&set)),
            Edit::Write(chain, rules) => {
                let found = self.chains.entry(chain).or_default();
                *found = Found {
                    rules,
                    hooked: found.hooked,
                    ..Found::default()
                };
            }
            Edit::Amend { chain, add, remove } => {
                let rules = &mut self.chains.entry(chain).or_default().rules;
                let remove = BTreeSet::from_iter(remove);
                rules.retain(|rule| !remove.contains(rule));
                rules.extend(add);
            }
            Edit::Hook(chain, _) | Edit::Rehook(chain, _) => {
                self.vacancies.remove(&chain);
                self.chains.entry(chain).or_default().hooked = Hooked::InPlace
            }
            Edit::Unhook(chain) => self.chains.entry(chain).or_default().hooked = Hooked::No,
            Edit::Delete(chain) => drop(self.chains.remove(&chain)),
        }
    }

    /// A reader for the lines of `ipset save`.
    pub(crate) fn set_reader(&mut self) -> impl FnMut(&str) {
        |line| match *line.split(' ').take(3).collect::<Vec<_>>() {
            ["create", name, "hash:net"] => self
                .sets
                .extend(SetName::new(name).ok().map(|set| (set, BTreeSet::new()))),
            ["add", name, member] => {
                if let Some(members) = SetName::new(name)
                    .ok()
                    .and_then(|set| self.sets.get_mut(&set))
                {
                    members.extend(syntax::prefix(member));
                }
            }
            _ => {}
        }
    }

    /// A reader for the lines of `iptables-save -t TABLE`.
    pub(crate) fn table_reader(
        &mut self,
        family: Family,
        table: Table,
        protocols: &Protocols,
    ) -> impl FnMut(&str) {
        let ours = move |name: &str| {
            ChainName::from_full(name).map(|name| Chain {
                family,
                table,
                name,
            })
        };
        let mut foreign = Foreign::default();
        move |line| {
            if line == "COMMIT" {
                foreign.finish(family, table, self);
            }
            if let Some(name) = line.strip_prefix(':').and_then(|it| it.split(' ').next()) {
                match ours(name) {
                    Some(chain) => _ = self.chains.insert(chain, Found::default()),
                    None => foreign.declare(name),
                }
            }
            let Some((name, text)) = line
                .strip_prefix("-A ")
                .map(|rest| rest.split_once(' ').unwrap_or((rest, "")))
            else {
                return;
            };
            let quoted = shlex::split(text);
            let is_readable = quoted.is_some();
            let words = quoted.unwrap_or_else(|| text.split(' ').map(str::to_owned).collect());
            if let Some(chain) = ours(name) {
                let found = self.chains.entry(chain).or_default();
                found.inexact |= words.iter().any(|word| word == "--comment");
                match syntax::read(&words, protocols) {
                    Some(rule) => found.rules.push(rule),
                    None => found
                        .unread
                        .get_or_insert_default()
                        .extend(syntax::references(&words)),
                }
            } else if let Some(entry) = text
                .strip_prefix("-j ")
                .and_then(ours)
                .filter(|chain| chain.hook() == Some(name))
            {
                let found = self.chains.entry(entry).or_default();
                if found.hooked == Hooked::No {
                    found.hooked = foreign.add_jump(entry);
                }
            } else {
                foreign.add_rule(name, text, is_readable.then_some(&words));
                self.pinned
                    .extend(syntax::references(&words).map(|reference| (family, table, reference)));
            }
        }
    }
}

/// JSON has no keys but text.
mod pairs {
    use super::*;

    pub fn serialize<S: serde::Serializer, T: Serialize>(
        map: &BTreeMap<Chain, T>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_seq(map)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
        from: D,
    ) -> Result<BTreeMap<Chain, T>, D::Error> {
        Vec::<(Chain, T)>::deserialize(from).map(BTreeMap::from_iter)
    }
}
