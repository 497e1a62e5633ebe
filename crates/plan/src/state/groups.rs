//! Security groups and their sets, and the numbering of the rule sets of those in use.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neutron::{
    Allowance, Direction, Family, Group, GroupId, Member, PolicyChange, PortId, Remote, SetId,
};
use sha1::{Digest, Sha1};

use super::{Use, Uses};
use crate::facts::{Stale, Topic};
use crate::policy::Summary;
use crate::{Enforcer, FirewallConfig, Owner};

/// Two conjunction ids come of each, and those must stay below 2^31: the stock agent allocates
/// above the highest that it finds.
const RULE_SET_NUMBERS: u32 = 1 << 30;

/// The rules of a group that differ only in their service and prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RuleSet {
    pub set: Option<SetId>,
    pub direction: Direction,
    pub family: Family,
}

impl RuleSet {
    pub fn of(allowance: &Allowance) -> Self {
        let set = match allowance.remote {
            Remote::Set(set) => Some(set),
            Remote::Anywhere | Remote::Prefix(_) => None,
        };
        Self {
            set,
            direction: allowance.direction,
            family: allowance.family,
        }
    }

    /// Hashed, so that a restart arrives at the same number with nothing stored.
    fn preferred_number(self, group: GroupId) -> u32 {
        let (kind, set) = match self.set {
            None => (0, 0),
            Some(SetId::Group(id)) => (1, id.0.as_u128()),
            Some(SetId::AddressGroup(id)) => (2, id.0.as_u128()),
        };
        let flags = [
            kind,
            (self.direction == Direction::Egress).into(),
            (self.family == Family::V6).into(),
        ];
        let hash = Sha1::new()
            .chain_update(group.0)
            .chain_update(set.to_be_bytes())
            .chain_update(flags)
            .finalize();
        u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]) % RULE_SET_NUMBERS
    }
}

#[derive(Default)]
pub(crate) struct Groups {
    of_port: BTreeMap<PortId, Arc<[GroupId]>>,
    groups: BTreeMap<GroupId, (Summary, Option<Arc<Group>>)>,
    members: BTreeMap<SetId, BTreeSet<Member>>,
    /// Of the groups that some port uses.
    rule_sets: BTreeMap<GroupId, BTreeMap<RuleSet, u32>>,
    numbers: BTreeSet<u32>,
    named_by: BTreeMap<SetId, BTreeSet<(GroupId, RuleSet)>>,
    unsettled: BTreeSet<GroupId>,
}

impl Groups {
    pub fn of_port(&self, port: PortId) -> Option<&[GroupId]> {
        self.of_port.get(&port).map(|groups| &**groups)
    }

    pub fn summary(&self, group: GroupId) -> Option<&Summary> {
        Some(&self.groups.get(&group)?.0)
    }

    pub fn rules(&self, group: GroupId) -> impl Iterator<Item = &Allowance> + use<'_> {
        self.group(group)
            .into_iter()
            .flat_map(|group| &group.rules)
            .filter_map(|rule| rule.allows.as_ref().ok())
    }

    pub fn group(&self, id: GroupId) -> Option<&Group> {
        self.groups.get(&id)?.1.as_deref()
    }

    pub fn members(&self, set: SetId) -> impl Iterator<Item = &Member> {
        self.members.get(&set).into_iter().flatten()
    }

    /// `None` unless a port uses the group.
    pub fn rule_sets(&self, group: GroupId) -> Option<&BTreeMap<RuleSet, u32>> {
        self.rule_sets.get(&group)
    }

    /// The rule sets that admit `member` by way of `set`, each with its group and number.
    pub fn admitting(
        &self,
        set: SetId,
        member: Member,
    ) -> impl Iterator<Item = (GroupId, RuleSet, u32)> + use<'_> {
        let is_member = self
            .members
            .get(&set)
            .is_some_and(|members| members.contains(&member));
        let naming = self
            .named_by
            .get(&set)
            .filter(|_| is_member)
            .into_iter()
            .flatten();
        naming
            .filter(move |(_, rule_set)| rule_set.family == Family::of(member.prefix))
            .filter_map(|&(group, rule_set)| {
                Some((
                    group,
                    rule_set,
                    *self.rule_sets.get(&group)?.get(&rule_set)?,
                ))
            })
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let members = self.members.keys().flat_map(|&set| self.member_owners(set));
        self.rule_sets
            .keys()
            .copied()
            .map(Owner::Rules)
            .chain(members)
    }

    fn member_owners(&self, set: SetId) -> impl Iterator<Item = Owner> {
        self.members(set)
            .map(move |&member| Owner::Member(set, member))
    }

    pub fn learn(&mut self, change: PolicyChange, config: &FirewallConfig, stale: &mut Stale) {
        match change {
            PolicyChange::PortGroups(port, groups) => {
                super::replace(&mut self.of_port, port, groups);
                stale.topics.insert(Topic::Port(port));
            }
            PolicyChange::Group(id, group) => {
                let summary = Summary::of(id, &group, config);
                if summary.as_ref() != self.summary(id) {
                    stale.topics.insert(Topic::GroupSummary(id));
                }
                let entry = summary.map(|summary| (summary, group.value().cloned()));
                if super::replace(&mut self.groups, id, entry.clone()) != entry {
                    stale.topics.insert(Topic::Rules(id));
                    self.touch(id, stale);
                }
            }
            PolicyChange::Member(set, member, present) => {
                toggle(&mut self.members, set, member, present);
                stale.owners.insert(Owner::Member(set, member));
            }
        }
    }

    /// The group's rules, or its use, changed.
    pub fn touch(&mut self, group: GroupId, stale: &mut Stale) {
        self.unsettled.insert(group);
        stale.owners.insert(Owner::Rules(group));
    }

    /// Numbers the new rule sets of the groups in use, and frees the numbers of the rest.
    pub fn settle(&mut self, uses: &Uses, stale: &mut Stale) {
        for group in std::mem::take(&mut self.unsettled) {
            let uses = |&enforcer: &Enforcer| uses.contains(Use::Group(group, enforcer));
            let in_use = Enforcer::ALL.iter().any(uses);
            let sets = self.group(group).into_iter().flat_map(Group::sets);
            let sets = BTreeSet::from_iter(sets);
            stale
                .owners
                .extend(sets.into_iter().flat_map(|set| self.member_owners(set)));
            let wanted: BTreeSet<_> = self
                .rules(group)
                .filter(|_| in_use)
                .map(RuleSet::of)
                .collect();
            let mut numbered = self.rule_sets.remove(&group).unwrap_or_default();
            let mut changed = Vec::new();
            for (rule_set, number) in
                numbered.extract_if(.., |rule_set, _| !wanted.contains(rule_set))
            {
                self.numbers.remove(&number);
                changed.push((rule_set, false));
            }
            for rule_set in wanted {
                numbered.entry(rule_set).or_insert_with(|| {
                    changed.push((rule_set, true));
                    self.take_number(rule_set.preferred_number(group))
                });
            }
            for (rule_set, present) in changed {
                stale.topics.insert(Topic::RuleSets(group));
                if let Some(set) = rule_set.set {
                    toggle(&mut self.named_by, set, (group, rule_set), present);
                    stale.owners.extend(self.member_owners(set));
                }
            }
            self.rule_sets.extend(in_use.then_some((group, numbered)));
        }
    }

    /// Zero is left out, since `conj_id=0` matches every packet.
    fn take_number(&mut self, preferred: u32) -> u32 {
        let mut number = preferred;
        while number == 0 || !self.numbers.insert(number) {
            number = (number + 1) % RULE_SET_NUMBERS;
        }
        number
    }
}

fn toggle<K: Ord + Copy, V: Ord>(
    sets: &mut BTreeMap<K, BTreeSet<V>>,
    key: K,
    value: V,
    present: bool,
) {
    let set = sets.entry(key).or_default();
    if present {
        set.insert(value);
    } else {
        set.remove(&value);
    }
    if set.is_empty() {
        sets.remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_collide_are_kept_apart_and_in_range() {
        let mut groups = Groups::default();
        let last = RULE_SET_NUMBERS - 1;
        assert_eq!(
            [last, last, 0, 1].map(|preferred| groups.take_number(preferred)),
            [last, 1, 2, 3]
        );
    }
}
