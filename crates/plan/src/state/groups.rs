//! Security groups and their sets, and which of them each enforcer needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neutron::{Allowance, Family, Group, GroupId, Member, PolicyChange, PortId, Remote, SetId};

use super::{Loading, Use, Uses};
use crate::facts::{Stale, Topic};
use crate::policy::Summary;
use crate::{Enforcer, FirewallConfig, Owner};

/// A set's members as an enforcer has them. iptables has a set for each family, and flows have one
/// conjunction for both.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Naming {
    Flows(SetId),
    Iptables(SetId, Family),
}

impl Naming {
    fn of(enforcer: Enforcer, set: SetId, family: Family) -> Self {
        match enforcer {
            Enforcer::Flows => Self::Flows(set),
            Enforcer::Iptables => Self::Iptables(set, family),
        }
    }
}

#[derive(Default)]
pub(crate) struct Groups {
    of_port: BTreeMap<PortId, Arc<[GroupId]>>,
    groups: BTreeMap<GroupId, (Summary, Option<Arc<Group>>)>,
    members: BTreeMap<SetId, BTreeSet<Member>>,
    /// What the rules name, of each group that some port uses.
    in_use: BTreeMap<GroupId, BTreeSet<Naming>>,
    named_by: BTreeMap<Naming, BTreeSet<GroupId>>,
    unsettled: BTreeSet<GroupId>,
    pub loading: Loading,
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

    pub fn is_in_use(&self, group: GroupId) -> bool {
        self.in_use.contains_key(&group)
    }

    /// Whether `member` is in the set, and one of the enforcer's rules names that.
    pub fn admits(&self, enforcer: Enforcer, set: SetId, member: Member) -> bool {
        let naming = Naming::of(enforcer, set, Family::of(member.prefix));
        self.named_by.contains_key(&naming)
            && (self.members.get(&set)).is_some_and(|members| members.contains(&member))
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let members = self
            .members
            .iter()
            .flat_map(|(&set, members)| members.iter().map(move |&it| Owner::Member(set, it)));
        let groups = self.in_use.keys().copied().map(Owner::Rules);
        groups.chain(members).chain(self.loading.owners())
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
                let family = Family::of(member.prefix);
                let is_named = |enforcer| {
                    self.named_by
                        .contains_key(&Naming::of(enforcer, set, family))
                };
                if is_named(Enforcer::Iptables) {
                    stale.owners.insert(Owner::Member(set, member));
                }
                if is_named(Enforcer::Flows) {
                    self.loading.want_member(set, member, present);
                }
            }
        }
    }

    /// The group's rules, or its use, changed.
    pub fn touch(&mut self, group: GroupId, stale: &mut Stale) {
        self.unsettled.insert(group);
        stale.owners.insert(Owner::Rules(group));
    }

    /// Follows the groups that changed through to the rules and members that they need.
    pub fn settle(&mut self, uses: &Uses, stale: &mut Stale) {
        let unsettled = std::mem::take(&mut self.unsettled);
        let mut were_named = BTreeMap::new();
        for &group in &unsettled {
            let mut enforcers = Vec::from(Enforcer::ALL);
            enforcers.retain(|&enforcer| uses.contains(Use::Group(group, enforcer)));
            let mut named = BTreeSet::new();
            for allowance in self.rules(group) {
                if let Remote::Set(set) = allowance.remote {
                    named.extend(
                        enforcers
                            .iter()
                            .map(|&it| Naming::of(it, set, allowance.family)),
                    );
                }
            }
            let before = self.in_use.remove(&group).unwrap_or_default();
            for naming in named.symmetric_difference(&before) {
                (were_named.entry(*naming)).or_insert(self.named_by.contains_key(naming));
                toggle(&mut self.named_by, *naming, group, named.contains(naming));
            }
            if !enforcers.is_empty() {
                self.in_use.insert(group, named);
            }
        }
        for (naming, was_named) in were_named {
            if was_named != self.named_by.contains_key(&naming) {
                self.renamed(naming, !was_named, stale);
            }
        }
        for id in unsettled {
            let group = self.groups.get(&id).and_then(|(_, group)| group.as_ref());
            let rules = group.into_iter().flat_map(|group| &group.rules);
            let rules = rules.filter_map(|rule| Some((rule.id, rule.allows.as_ref().ok()?)));
            let in_use = uses.contains(Use::Group(id, Enforcer::Flows));
            (self.loading).want_rules(id, in_use.then(|| rules.collect()), stale);
        }
        self.loading.advance(stale);
    }

    /// The first rule has come to name these members, or the last has gone.
    fn renamed(&mut self, naming: Naming, is_named: bool, stale: &mut Stale) {
        match naming {
            Naming::Iptables(set, _) => {
                let members = self.members(set).map(|&it| Owner::Member(set, it));
                stale.owners.extend(members);
            }
            Naming::Flows(set) => {
                self.loading.want_set(set, is_named, stale);
                for &member in self.members.get(&set).into_iter().flatten() {
                    self.loading.want_member(set, member, is_named);
                }
            }
        }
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
