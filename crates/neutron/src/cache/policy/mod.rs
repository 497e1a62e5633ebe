//! The part of the cache that firewalls need: the groups of local ports, and the sets that they name.

mod groups;
mod sets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use model::{AddressGroupId, GroupId, Known, Network, PolicyChange, Port, PortId, SetId};
use uuid::Uuid;

use self::groups::Groups;
use self::sets::Sets;
use super::section::Section;
use super::store::Stamp;
use crate::change::{Change, Query};
use crate::news::News;
use crate::saved::Snapshot;
use crate::wire::object::{Body, Object};
use crate::wire::resource_type::ResourceType;

const GROUPS: Query = Query::ById(ResourceType::SecurityGroup);

#[derive(Default)]
pub(super) struct Policies {
    groups: Groups,
    sets: Sets,
    in_force: BTreeMap<PortId, Arc<[GroupId]>>,
    pending: BTreeMap<PortId, Arc<[GroupId]>>,
    /// The sets that each kept group names.
    named_sets: BTreeMap<GroupId, BTreeSet<SetId>>,
}

impl Section for Policies {
    fn types(&self) -> Vec<ResourceType> {
        use ResourceType::{AddressGroup, SecurityGroup, SecurityGroupRule};
        vec![SecurityGroup, SecurityGroupRule, AddressGroup]
    }

    fn kept(&self) -> Vec<(Query, Uuid)> {
        let groups = self.groups.ids().map(|id| (GROUPS, id));
        groups.chain(self.sets.kept()).collect()
    }

    fn keeps(&self, query: Query, id: Uuid) -> bool {
        match query {
            GROUPS => self.groups.keeps(GroupId(id)),
            _ => self.sets.keeps(query, id),
        }
    }

    fn remember_from(&mut self, oldest_open_pull: Option<Stamp>) {
        self.groups.remember_from(oldest_open_pull);
        self.sets.remember_from(oldest_open_pull);
    }

    fn set_port(
        &mut self,
        port: PortId,
        value: Option<&Port>,
        _: Option<&Network>,
        changes: &mut Vec<Change>,
    ) {
        let groups: Option<Arc<[_]>> = value.map(|value| {
            if value.is_filtered() {
                value.security_groups.iter().copied().collect()
            } else {
                Arc::default()
            }
        });
        if self.pending.get(&port).or(self.in_force.get(&port)) == groups.as_ref() {
            return;
        }
        let mut unused = vec![self.pending.remove(&port)];
        match groups {
            Some(groups) => {
                groups
                    .iter()
                    .for_each(|&group| self.groups.acquire(group, changes));
                self.pending.insert(port, groups);
            }
            None => {
                unused.push(self.in_force.remove(&port));
                changes.push(Change::Policy(PolicyChange::PortGroups(port, None)));
            }
        }
        unused
            .iter()
            .flatten()
            .flat_map(|groups| groups.iter())
            .for_each(|&group| self.groups.release(group));
    }

    fn pushed(&mut self, object: &Object, now: Stamp, changes: &mut Vec<Change>) {
        match &object.body {
            Body::Port(_) | Body::Registered(..) | Body::AddressGroup(_) => {
                self.sets.pushed(object, now, changes)
            }
            Body::Group(_) | Body::Rule(_) => self.groups.pushed(object, now),
        }
    }

    fn pulled(&mut self, object: &Object, sent: Stamp, changes: &mut Vec<Change>) {
        match &object.body {
            Body::Port(_) | Body::AddressGroup(_) => self.sets.pulled(object, sent, changes),
            Body::Group(group) => {
                self.groups
                    .pulled(GroupId(object.id), object.revision, group, sent, changes)
            }
            Body::Rule(_) | Body::Registered(..) => {}
        }
    }

    fn members_pulled(
        &mut self,
        groups: &[Uuid],
        sent: Stamp,
        ports: &[Object],
        changes: &mut Vec<Change>,
    ) {
        self.sets.members_pulled(groups, sent, ports, changes);
    }

    fn save(&self, snapshot: &mut Snapshot) {
        let groups = self.groups.ids().map(GroupId);
        let known = groups.filter_map(|id| Some((id, self.groups.get(id).value()?.clone())));
        snapshot.groups = known.collect();
        let sets = self.sets.known();
        snapshot.sets = sets.map(|(id, sources)| (id, sources.clone())).collect();
    }

    fn restore(
        &mut self,
        snapshot: &Snapshot,
        query: Query,
        id: Uuid,
        changes: &mut Vec<Change>,
    ) -> bool {
        let set = match query {
            GROUPS => {
                let saved = snapshot.groups.get(&GroupId(id));
                return (saved.map(|group| self.groups.restore(GroupId(id), group))).is_some();
            }
            Query::ById(ResourceType::AddressGroup) => SetId::AddressGroup(AddressGroupId(id)),
            Query::Members => SetId::Group(GroupId(id)),
            Query::ById(_) | Query::Logs => return false,
        };
        let saved = snapshot.sets.get(&set);
        (saved.map(|sources| self.sets.restore(set, sources, changes))).is_some()
    }

    /// The groups of a local port, and the sets that they name.
    fn needs_of(&self, port: PortId) -> Vec<(Query, Uuid)> {
        let groups = [&self.in_force, &self.pending].map(|ports| ports.get(&port));
        let mut needs = Vec::new();
        for group in groups.into_iter().flatten().flat_map(Arc::as_ref) {
            let sets = self.named_sets.get(group).into_iter().flatten().copied();
            needs.extend(sets.map(sets::query_for).chain([(GROUPS, group.0)]));
        }
        needs
    }

    /// Follows up on what changed: fetches newly named sets, and puts complete policies in force.
    fn settle(&mut self, changes: &mut Vec<Change>) {
        self.publish_groups(changes);
        let ready = |port: &PortId, groups: &mut Arc<[GroupId]>| {
            groups.iter().all(|group| {
                // A set that a new rule names can only add to a group that is already in force.
                self.in_force
                    .get(port)
                    .is_some_and(|in_force| in_force.contains(group))
                    || self
                        .named_sets
                        .get(group)
                        .is_some_and(|sets| sets.iter().all(|&set| self.sets.is_known(set)))
            })
        };
        for (port, groups) in self.pending.extract_if(.., ready).collect::<Vec<_>>() {
            let replaced = self.in_force.insert(port, groups.clone());
            replaced
                .iter()
                .flat_map(|groups| groups.iter())
                .for_each(|&group| self.groups.release(group));
            changes.push(Change::Policy(PolicyChange::PortGroups(port, Some(groups))));
        }
        self.publish_groups(changes);
    }

    fn compare_with(&mut self, earlier: &Snapshot) {
        self.groups.earlier = earlier.groups.clone();
        self.sets.earlier = earlier.sets.clone();
    }

    fn take_news(&mut self) -> Vec<News> {
        let mut news = std::mem::take(&mut self.groups.news);
        news.append(&mut self.sets.news);
        news
    }

    fn replay(&self, changes: &mut Vec<Change>) {
        let groups =
            (self.named_sets.keys()).map(|&id| PolicyChange::Group(id, self.groups.get(id)));
        let members =
            (self.sets.members()).map(|(set, member)| PolicyChange::Member(set, member, true));
        let ports = (self.in_force.iter())
            .map(|(&port, groups)| PolicyChange::PortGroups(port, Some(groups.clone())));
        changes.extend(groups.chain(members).chain(ports).map(Change::Policy));
    }
}

impl Policies {
    fn publish_groups(&mut self, changes: &mut Vec<Change>) {
        for (id, group) in self.groups.take_changed() {
            let before = self.named_sets.remove(&id).unwrap_or_default();
            if group != Known::Unknown {
                let named: BTreeSet<_> = group
                    .value()
                    .into_iter()
                    .flat_map(|group| group.sets())
                    .collect();
                named
                    .iter()
                    .for_each(|&set| self.sets.acquire(set, changes));
                self.named_sets.insert(id, named);
            }
            before
                .into_iter()
                .for_each(|set| self.sets.release(set, changes));
            changes.push(Change::Policy(PolicyChange::Group(id, group)));
        }
    }
}
