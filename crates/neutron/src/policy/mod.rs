//! The part of the cache that firewalls need: the groups of local ports, and the sets that they name.

mod groups;
mod sets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use groups::Groups;
use sets::Sets;
use uuid::Uuid;

use crate::{
    AddressGroupId, Body, Change, Group, GroupId, Known, Member, Object, PortId, Query,
    ResourceType, SetId, Snapshot, Stamp,
};

#[derive(Clone, Debug, PartialEq)]
pub enum PolicyChange {
    /// The groups in force on a port. They change only once all about the new ones is known, so a
    /// port never has half a policy. `None` until the first are known.
    PortGroups(PortId, Option<Arc<[GroupId]>>),
    Group(GroupId, Known<Group>),
    /// An element joined or left a set.
    Member(SetId, Member, bool),
}

#[derive(Default)]
pub(crate) struct Policies {
    groups: Groups,
    sets: Sets,
    in_force: BTreeMap<PortId, Arc<[GroupId]>>,
    pending: BTreeMap<PortId, Arc<[GroupId]>>,
    /// The sets that each kept group names.
    named_sets: BTreeMap<GroupId, BTreeSet<SetId>>,
}

impl Policies {
    pub fn kept(&self) -> impl Iterator<Item = (Query, Uuid)> {
        let groups = self
            .groups
            .ids()
            .map(|id| (Query::ById(ResourceType::SecurityGroup), id));
        groups.chain(self.sets.kept())
    }

    pub fn keeps(&self, query: Query, id: Uuid) -> bool {
        match query {
            Query::ById(ResourceType::SecurityGroup) => self.groups.keeps(GroupId(id)),
            _ => self.sets.keeps(query, id),
        }
    }

    pub fn remember_from(&mut self, oldest_open_pull: Option<Stamp>) {
        self.groups.remember_from(oldest_open_pull);
        self.sets.remember_from(oldest_open_pull);
    }

    /// Sets the groups that a local port should have. `None` forgets the port.
    pub fn set_port(
        &mut self,
        port: PortId,
        groups: Option<&BTreeSet<GroupId>>,
        changes: &mut Vec<Change>,
    ) {
        let groups: Option<Arc<[_]>> = groups.map(|groups| groups.iter().copied().collect());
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

    pub fn pushed(&mut self, object: &Object, now: Stamp, changes: &mut Vec<Change>) {
        match &object.body {
            Body::Port(_) | Body::Subnet(_) | Body::AddressGroup(_) => {
                self.sets.pushed(object, now, changes)
            }
            Body::Group(_) | Body::Rule(_) => self.groups.pushed(object, now),
            Body::Network(_) | Body::QosPolicy(_) => {}
        }
    }

    pub fn pulled(&mut self, object: &Object, sent: Stamp, changes: &mut Vec<Change>) {
        match &object.body {
            Body::Port(_) | Body::AddressGroup(_) => self.sets.pulled(object, sent, changes),
            Body::Group(group) => {
                self.groups
                    .pulled(GroupId(object.id), object.revision, group, sent, changes)
            }
            Body::Network(_) | Body::Subnet(_) | Body::Rule(_) | Body::QosPolicy(_) => {}
        }
    }

    pub fn members_pulled(
        &mut self,
        groups: &[Uuid],
        sent: Stamp,
        ports: &[Object],
        changes: &mut Vec<Change>,
    ) {
        self.sets.members_pulled(groups, sent, ports, changes);
    }

    pub fn copy_into(&self, snapshot: &mut Snapshot) {
        let groups = self.groups.ids().map(GroupId);
        let known = groups.filter_map(|id| Some((id, self.groups.get(id).value()?.clone())));
        snapshot.groups = known.collect();
        let sets = self.sets.known();
        snapshot.sets = sets.map(|(id, sources)| (id, sources.clone())).collect();
    }

    pub fn recall(
        &mut self,
        snapshot: &Snapshot,
        query: Query,
        id: Uuid,
        changes: &mut Vec<Change>,
    ) -> Option<()> {
        let set = match query {
            Query::ById(ResourceType::SecurityGroup) => {
                self.groups
                    .recall(GroupId(id), snapshot.groups.get(&GroupId(id))?);
                return Some(());
            }
            Query::ById(ResourceType::AddressGroup) => SetId::AddressGroup(AddressGroupId(id)),
            Query::Members => SetId::Group(GroupId(id)),
            _ => return None,
        };
        self.sets.recall(set, snapshot.sets.get(&set)?, changes);
        Some(())
    }

    /// The groups of a local port, and the sets that they name.
    pub fn needs_of(&self, port: PortId) -> impl Iterator<Item = (Query, Uuid)> {
        let groups = self
            .in_force
            .get(&port)
            .into_iter()
            .chain(self.pending.get(&port));
        groups.flat_map(|groups| groups.iter()).flat_map(|group| {
            let sets = self.named_sets.get(group).into_iter().flatten().copied();
            let group = (Query::ById(ResourceType::SecurityGroup), group.0);
            sets.map(sets::query_for).chain([group])
        })
    }

    /// Follows up on what changed: fetches newly named sets, and puts complete policies in force.
    pub fn settle(&mut self, changes: &mut Vec<Change>) {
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
