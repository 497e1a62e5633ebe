//! Security groups and their sets, and what enforces each group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use model::{Group, GroupId, Known, Member, PolicyChange, PortId, RuleId, RuleSpec, SetId};

use crate::engine::tracked::{Demands, Stale, Tracked, toggle};
use crate::{Enforcer, FirewallConfig, FirewallDriver, Owner, PortName};

/// What a port's plan needs of a group, so that a changed rule need not plan its ports again.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Summary {
    pub stateful: bool,
    /// Why the group itself cannot be read.
    pub fault: Option<Arc<str>>,
}

impl Summary {
    fn of(id: GroupId, group: &Known<Group>, config: &FirewallConfig) -> Option<Self> {
        let (stateful, fault) = match group {
            Known::Unknown => return None,
            // Its deletion can overtake the push that takes it off its last port.
            Known::Absent => (true, None),
            Known::Invalid(reason) => (
                true,
                Some(format!("security group {id} makes no sense: {reason}")),
            ),
            Known::Is(group) => (group.stateful, None),
        };
        let honoured = config.driver != FirewallDriver::Native || config.native_stateless;
        Some(Self {
            stateful: stateful || !honoured,
            fault: fault.map(Into::into),
        })
    }
}

#[derive(Default)]
pub(crate) struct Groups {
    pub of_port: Tracked<PortId, Arc<[GroupId]>>,
    pub summaries: Tracked<GroupId, Summary>,
    pub groups: Tracked<GroupId, Arc<Group>>,
    members: BTreeMap<SetId, BTreeSet<Member>>,
    /// Of each group that some port uses.
    pub enforcers: Demands<GroupId, Enforcer>,
    /// Those with other rules or enforcers than the firewalls last saw.
    pub changed: BTreeSet<GroupId>,
}

impl Groups {
    pub fn learn(&mut self, change: PolicyChange, config: &FirewallConfig, stale: &mut Stale) {
        match change {
            PolicyChange::PortGroups(port, groups) => {
                self.of_port.set(port, groups, stale);
            }
            PolicyChange::Group(id, group) => {
                self.summaries
                    .set(id, Summary::of(id, &group, config), stale);
                if self.groups.set(id, group.value().cloned(), stale) && self.enforcers.contains(id)
                {
                    self.changed.insert(id);
                }
            }
            PolicyChange::Member(set, member, is_present) => {
                let members = self.members.entry(set).or_default();
                toggle(members, member, is_present);
                if members.is_empty() {
                    self.members.remove(&set);
                }
            }
        }
    }

    pub fn set_used(&mut self, port: &PortName, used: Vec<(GroupId, Enforcer)>, stale: &mut Stale) {
        for id in self.enforcers.set(port, used, stale) {
            self.changed.insert(id);
            stale.owners.insert(Owner::SecurityGroup(id));
        }
    }

    /// The group's rules that make sense. `None` unless `enforcer` filters some port of the group.
    pub fn enforced_by(
        &self,
        enforcer: Enforcer,
        id: GroupId,
    ) -> Option<BTreeMap<RuleId, &RuleSpec>> {
        self.enforcers.untracked(id).find(|&&it| it == enforcer)?;
        let group = self.groups.untracked().get(&id);
        let rules = group.into_iter().flat_map(|group| &group.rules);
        Some(
            rules
                .filter_map(|rule| Some((rule.id, rule.allows.as_ref().ok()?)))
                .collect(),
        )
    }

    pub fn members(&self, set: SetId) -> impl Iterator<Item = Member> {
        self.members.get(&set).into_iter().flatten().copied()
    }

    pub fn has_member(&self, set: SetId, member: Member) -> bool {
        self.members
            .get(&set)
            .is_some_and(|it| it.contains(&member))
    }
}
