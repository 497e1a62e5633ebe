//! The rules and members that have flows so far.
//!
//! One bundle is in flight at a time, so a tenant's thousands of rules would hold up every other
//! change. They go in slices instead. Half of each goes to whoever has least to do, and half to
//! whoever came last, so neither a few large groups nor many small ones keep another tenant waiting.

use std::collections::{BTreeMap, BTreeSet};

use model::{GroupId, Member, Remote, RuleId, RuleSpec, Service, SetId, Uuid};
use sha1::{Digest, Sha1};

use crate::Owner;
use crate::engine::tracked::{Stale, Tracked};

/// A set's number is its conjunction id, which must stay below 2^31: the stock agent allocates
/// above the highest that it finds.
const NUMBERS: u32 = 1 << 31;
const FLOWS_OF_A_MEMBER: usize = 2;

#[derive(Clone, PartialEq)]
pub(crate) struct LoadedRule {
    pub allows: RuleSpec,
    /// The number of the set that it names.
    pub set: Option<u32>,
}

impl LoadedRule {
    fn named_set(&self) -> Option<SetId> {
        match self.allows.remote {
            Remote::Set(set) => Some(set),
            Remote::Anywhere | Remote::Prefix(_) => None,
        }
    }

    /// At most. A range of 2^n ports takes up to 2n masks.
    fn flows(&self) -> usize {
        let masks = match &self.allows.service {
            Service::Ports(_, ports) => 1 + 2 * ports.len().max(1).ilog2() as usize,
            _ => 1,
        };
        5 * masks
    }
}

/// A group's rules, or a set's members.
struct Load<K, V> {
    number: u32,
    in_use: bool,
    /// Of a set, that all that it had when it came into use has flows.
    is_whole: bool,
    loaded: BTreeMap<K, V>,
    to_remove: BTreeSet<K>,
    to_add: BTreeMap<K, V>,
}

impl<K: Ord + Copy, V: PartialEq> Load<K, V> {
    fn new(number: u32) -> Self {
        Self {
            number,
            in_use: false,
            is_whole: false,
            loaded: BTreeMap::new(),
            to_remove: BTreeSet::new(),
            to_add: BTreeMap::new(),
        }
    }

    fn want(&mut self, key: K, value: Option<V>) {
        self.to_remove.remove(&key);
        self.to_add.remove(&key);
        match value {
            _ if self.loaded.get(&key) == value.as_ref() => {}
            Some(value) => drop(self.to_add.insert(key, value)),
            None => drop(self.to_remove.insert(key)),
        }
    }

    fn backlog(&self) -> usize {
        self.to_remove.len() + self.to_add.len()
    }

    /// Revocations first. Returns the keys that changed.
    fn advance(
        &mut self,
        credit: &mut usize,
        flows: impl Fn(&V) -> usize,
        is_ready: impl Fn(&V) -> bool,
    ) -> Vec<K> {
        let mut changed = Vec::new();
        while *credit > 0
            && let Some(key) = self.to_remove.pop_first()
        {
            *credit = credit.saturating_sub(self.loaded.remove(&key).as_ref().map_or(0, &flows));
            changed.push(key);
        }
        let mut ready = self.to_add.extract_if(.., |_, value| is_ready(value));
        while *credit > 0
            && let Some((key, value)) = ready.next()
        {
            *credit = credit.saturating_sub(flows(&value));
            self.loaded.insert(key, value);
            changed.push(key);
        }
        changed
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Unit {
    Set(SetId),
    Group(GroupId),
}

impl Unit {
    /// Hashed, so that a restart arrives at the same number with nothing stored.
    fn preferred_number(self) -> u32 {
        let (kind, id): (u8, Uuid) = match self {
            Self::Group(id) => (0, id.0),
            Self::Set(SetId::Group(id)) => (1, id.0),
            Self::Set(SetId::AddressGroup(id)) => (2, id.0),
        };
        let hash = Sha1::new().chain_update(id).chain_update([kind]).finalize();
        u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]) % NUMBERS
    }
}

pub(crate) struct Loading {
    groups: BTreeMap<GroupId, Load<RuleId, LoadedRule>>,
    sets: BTreeMap<SetId, Load<Member, ()>>,
    /// The number of each group whose rules, and the sets that they name, all have flows.
    pub whole_groups: Tracked<GroupId, u32>,
    numbers: BTreeSet<u32>,
    /// Each with the round in which it became so.
    unfinished: BTreeMap<Unit, u64>,
    round: u64,
    /// How many flows may still change.
    pub credit: usize,
}

impl Default for Loading {
    fn default() -> Self {
        Self {
            groups: BTreeMap::new(),
            sets: BTreeMap::new(),
            whole_groups: Tracked::default(),
            numbers: BTreeSet::new(),
            unfinished: BTreeMap::new(),
            round: 0,
            credit: usize::MAX,
        }
    }
}

impl Loading {
    pub fn whole_set(&self, id: SetId) -> Option<u32> {
        let load = self.sets.get(&id)?;
        load.is_whole.then_some(load.number)
    }

    /// With its group's number.
    pub fn rule(&self, group: GroupId, id: RuleId) -> Option<(u32, &LoadedRule)> {
        let load = self.groups.get(&group)?;
        Some((load.number, load.loaded.get(&id)?))
    }

    /// The set's number, if the member has flows.
    pub fn member(&self, set: SetId, member: Member) -> Option<u32> {
        let load = self.sets.get(&set)?;
        load.loaded.get(&member).map(|()| load.number)
    }

    pub fn is_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let rules = self.groups.iter().flat_map(|(&group, load)| {
            (load.loaded.keys()).map(move |&rule| Owner::Rule(group, rule))
        });
        let sets = self.sets.iter().flat_map(|(&set, load)| {
            let members = load.loaded.keys().map(move |&it| Owner::Member(set, it));
            members.chain([Owner::Set(set)])
        });
        rules.chain(sets)
    }

    /// `None` if no port that flows filter uses the group. The sets that it names must be in use.
    pub fn want_rules(
        &mut self,
        id: GroupId,
        rules: Option<BTreeMap<RuleId, &RuleSpec>>,
        stale: &mut Stale,
    ) {
        if rules.is_some() && !self.groups.contains_key(&id) {
            let number = self.take_number(Unit::Group(id).preferred_number());
            self.groups.insert(id, Load::new(number));
        }
        let Some(load) = self.groups.get_mut(&id) else {
            return;
        };
        load.in_use = rules.is_some();
        if !load.in_use {
            self.whole_groups.set(id, None, stale);
        }
        let rules = rules.unwrap_or_default();
        load.to_add.clear();
        load.to_remove = load.loaded.keys().copied().collect();
        for (rule, allows) in rules {
            let set = match allows.remote {
                Remote::Set(set) => self.sets.get(&set).map(|load| load.number),
                Remote::Anywhere | Remote::Prefix(_) => None,
            };
            let allows = allows.clone();
            load.want(rule, Some(LoadedRule { allows, set }));
        }
        self.unfinished.entry(Unit::Group(id)).or_insert(self.round);
    }

    /// Whether a rule that flows enforce names the set.
    pub fn want_set(&mut self, id: SetId, in_use: bool, stale: &mut Stale) {
        if !self.sets.contains_key(&id) {
            let number = self.take_number(Unit::Set(id).preferred_number());
            self.sets.insert(id, Load::new(number));
        }
        if let Some(load) = self.sets.get_mut(&id) {
            load.in_use = in_use;
            load.is_whole &= in_use;
        }
        stale.owners.insert(Owner::Set(id));
        self.unfinished.entry(Unit::Set(id)).or_insert(self.round);
    }

    pub fn want_member(&mut self, set: SetId, member: Member, wanted: bool) {
        if let Some(load) = self.sets.get_mut(&set) {
            load.want(member, wanted.then_some(()));
            self.unfinished.entry(Unit::Set(set)).or_insert(self.round);
        }
    }

    /// Spends the credit.
    pub fn advance(&mut self, stale: &mut Stale) {
        let mut units = Vec::from_iter(std::mem::take(&mut self.unfinished));
        units.sort_by_cached_key(|&(unit, _)| self.flows_to_change(unit));
        let kept_back = self.credit / 2;
        self.credit -= kept_back;
        units.retain(|&(unit, _)| !self.advance_unit(unit, stale));
        self.credit += kept_back;
        units.sort_by_key(|&(_, round)| std::cmp::Reverse(round));
        units.retain(|&(unit, _)| !self.advance_unit(unit, stale));
        self.unfinished.extend(units);
        self.round += 1;
    }

    fn flows_to_change(&self, unit: Unit) -> usize {
        match unit {
            Unit::Set(id) => self.sets.get(&id).map_or(0, Load::backlog) * FLOWS_OF_A_MEMBER,
            Unit::Group(id) => self.groups.get(&id).map_or(0, |load| {
                let leaving = load.to_remove.iter().filter_map(|id| load.loaded.get(id));
                leaving
                    .chain(load.to_add.values())
                    .map(LoadedRule::flows)
                    .sum()
            }),
        }
    }

    /// Returns whether it is finished.
    fn advance_unit(&mut self, unit: Unit, stale: &mut Stale) -> bool {
        match unit {
            Unit::Set(id) => self.advance_set(id, stale),
            Unit::Group(id) => self.advance_group(id, stale),
        }
    }

    fn advance_set(&mut self, id: SetId, stale: &mut Stale) -> bool {
        let Some(load) = self.sets.get_mut(&id) else {
            return true;
        };
        let changed = load.advance(&mut self.credit, |()| FLOWS_OF_A_MEMBER, |()| true);
        (stale.owners).extend(changed.into_iter().map(|it| Owner::Member(id, it)));
        if load.backlog() > 0 {
            return false;
        }
        if !load.in_use {
            self.numbers.remove(&load.number);
            self.sets.remove(&id);
        } else if !std::mem::replace(&mut load.is_whole, true) {
            stale.owners.insert(Owner::Set(id));
        }
        true
    }

    fn advance_group(&mut self, id: GroupId, stale: &mut Stale) -> bool {
        let rules = self
            .groups
            .get(&id)
            .into_iter()
            .flat_map(|it| it.to_add.values());
        // A conjunction that has no verdict yet would hide the group's others.
        let mut awaited = BTreeSet::from_iter(rules.filter_map(LoadedRule::named_set));
        awaited.retain(|&set| self.whole_set(set).is_none() && !self.fits_and_loads(set, stale));
        let Some(load) = self.groups.get_mut(&id) else {
            return true;
        };
        let is_ready = |rule: &LoadedRule| rule.named_set().is_none_or(|it| !awaited.contains(&it));
        let changed = load.advance(&mut self.credit, LoadedRule::flows, is_ready);
        (stale.owners).extend(changed.into_iter().map(|it| Owner::Rule(id, it)));
        if load.backlog() > 0 {
            return false;
        }
        if !load.in_use {
            self.numbers.remove(&load.number);
            self.groups.remove(&id);
        } else {
            self.whole_groups.set(id, Some(load.number), stale);
        }
        true
    }

    /// Lets a small set go in the same bundle as the rule that waits for it.
    fn fits_and_loads(&mut self, id: SetId, stale: &mut Stale) -> bool {
        self.flows_to_change(Unit::Set(id)) <= self.credit && self.advance_set(id, stale)
    }

    /// Zero is left out, since `conj_id=0` matches every packet.
    fn take_number(&mut self, preferred: u32) -> u32 {
        let mut number = preferred;
        while number == 0 || !self.numbers.insert(number) {
            number = (number + 1) % NUMBERS;
        }
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_collide_are_kept_apart_and_in_range() {
        let mut loading = Loading::default();
        let last = NUMBERS - 1;
        assert_eq!(
            [last, last, 0, 1].map(|preferred| loading.take_number(preferred)),
            [last, 1, 2, 3]
        );
    }
}
