//! What the kernel holds of ours.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_with::{Seq, serde_as};

use crate::rule::Reference;
use crate::{Chain, Device, Edit, Family, Rule, SetName, Table, Target};

// JSON has no keys but text, so the maps by chain are sent as pairs.
#[serde_as]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The kernel was started without IPv6. A filtering bridge then drops it.
    pub(crate) without_ipv6: bool,
    #[serde_as(as = "Seq<(_, _)>")]
    pub(crate) chains: BTreeMap<Chain, InstalledChain>,
    pub(crate) sets: BTreeMap<SetName, BTreeSet<IpNet>>,
    /// What other programs' rules name.
    pub(crate) pinned: BTreeSet<(Family, Table, Reference)>,
    /// Other programs' rules that were in front of ours when the kernel was read.
    pub foreign: Vec<ForeignRule>,
    /// For a jump that is missing from a built-in chain that has other rules.
    #[serde_as(as = "Seq<(_, _)>")]
    pub(crate) hook_positions: BTreeMap<Chain, HookPosition>,
    /// The conntrack zones that may hold connections, whether or not a port still has them.
    pub occupied: BTreeSet<u16>,
    /// The zones of devices whose rules someone else removed.
    #[serde(skip)]
    pub(crate) lost_zones: BTreeMap<Device, u16>,
    /// Whether rules copy dropped packets for someone who follows them, or who did.
    pub has_copies: bool,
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
pub(crate) struct InstalledChain {
    pub rules: Vec<Rule>,
    /// What the rules name that have no type here, if there are any.
    pub unread: Option<BTreeSet<Reference>>,
    /// Deleting a rule by its text might fail, as it does if the rule has a comment.
    pub inexact: bool,
    pub hooked: Hooked,
}

/// Another program's rule in a built-in chain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ForeignRule {
    /// The entry chain whose jump it precedes.
    pub chain: Chain,
    /// As `iptables-save` prints it.
    pub text: String,
    /// Otherwise the jump is to be moved ahead of it.
    pub stays: bool,
}

/// Where a missing jump goes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HookPosition {
    pub place: usize,
    /// The rules from that number on.
    pub overtaken: Vec<String>,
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

impl InstalledChain {
    pub fn references(&self) -> impl Iterator<Item = Reference> {
        let unread = self.unread.iter().flatten().copied();
        self.rules.iter().flat_map(Rule::references).chain(unread)
    }
}

impl Snapshot {
    pub(crate) fn rules(&self, chain: Chain) -> &[Rule] {
        self.chains.get(&chain).map_or(&[], |found| &found.rules)
    }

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
        let rules = Chain::of_zones().into_iter().flat_map(|it| self.rules(it));
        rules
            .filter_map(|rule| rule.device().zip(rule.zone()))
            .collect()
    }

    /// The other programs' rules that a new jump to this entry chain goes ahead of.
    pub fn overtaken_by(&self, chain: Chain) -> &[String] {
        self.hook_positions
            .get(&chain)
            .map_or(&[], |it| &it.overtaken)
    }

    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.sets.is_empty()
    }

    /// Has chains that differ written whole, which works even if they are not as remembered.
    pub fn force_rewrite(&mut self) {
        self.chains
            .values_mut()
            .for_each(|found| found.inexact = true);
    }

    /// Whether a connection that passes now could be forbidden after the edit.
    pub fn may_be_revoked_by(&self, edit: &Edit) -> bool {
        match edit {
            Edit::Fill { remove, .. } => !remove.is_empty(),
            Edit::Amend { remove, .. } => !remove.is_empty(),
            Edit::Write(chain, _) => self.chains.contains_key(chain),
            Edit::Hook(..) | Edit::Rehook(..) => true,
            Edit::Destroy(_) | Edit::Unhook(_) | Edit::Delete(_) => false,
        }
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
                *found = InstalledChain {
                    rules,
                    hooked: found.hooked,
                    ..InstalledChain::default()
                };
            }
            Edit::Amend { chain, add, remove } => {
                let rules = &mut self.chains.entry(chain).or_default().rules;
                let remove = BTreeSet::from_iter(remove);
                rules.retain(|rule| !remove.contains(rule));
                rules.extend(add);
            }
            Edit::Hook(chain, _) | Edit::Rehook(chain, _) => {
                self.hook_positions.remove(&chain);
                self.chains.entry(chain).or_default().hooked = Hooked::InPlace
            }
            Edit::Unhook(chain) => self.chains.entry(chain).or_default().hooked = Hooked::No,
            Edit::Delete(chain) => drop(self.chains.remove(&chain)),
        }
    }
}
