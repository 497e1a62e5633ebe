//! The members of the sets that local rules name. Of another host's port, only addresses are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use model::{AddressGroupId, Counts, GroupId, Known, Member, PolicyChange, Port, SetId, SubnetId};
use uuid::Uuid;

use crate::cache::store::{Stamp, Store};
use crate::change::{Change, Query};
use crate::news::News;
use crate::saved::Sources;
use crate::wire::object::{Body, Object};
use crate::wire::resource_type::ResourceType;
use crate::wire::security_group::AddressGroup;

#[derive(Default)]
struct Set {
    known: bool,
    sources: Sources,
    members: Counts<Member>,
}

/// What is kept of a port besides its members.
#[derive(Clone, Default)]
struct Membership {
    /// The kept groups that it is in.
    groups: Vec<GroupId>,
    allocations: Box<[(SubnetId, IpAddr)]>,
}

#[derive(Default)]
pub(super) struct Sets {
    users: Counts<SetId>,
    sets: BTreeMap<SetId, Set>,
    ports: Store<Membership>,
    address_groups: Store<()>,
    pub news: Vec<News>,
    /// As an earlier run knew them, until they are first heard of.
    pub earlier: BTreeMap<SetId, Sources>,
}

impl Sets {
    pub fn kept(&self) -> impl Iterator<Item = (Query, Uuid)> {
        self.sets.keys().copied().map(query_for)
    }

    pub fn keeps(&self, query: Query, id: Uuid) -> bool {
        match query {
            Query::Members => self.sets.contains_key(&SetId::Group(GroupId(id))),
            Query::Logs => false,
            Query::ById(kind) => {
                kind == ResourceType::AddressGroup && self.address_groups.get(id).is_some()
            }
        }
    }

    pub fn is_known(&self, id: SetId) -> bool {
        self.sets.get(&id).is_some_and(|set| set.known)
    }

    pub fn remember_from(&mut self, stamp: Option<Stamp>) {
        self.ports.remember_from(stamp);
    }

    pub fn acquire(&mut self, id: SetId, changes: &mut Vec<Change>) {
        if !self.users.add(id) {
            return;
        }
        self.sets.insert(id, Set::default());
        if let SetId::AddressGroup(id) = id {
            self.address_groups.keep(id.0);
        }
        let (query, id) = query_for(id);
        changes.push(Change::Missing(query, id));
    }

    pub fn release(&mut self, id: SetId, changes: &mut Vec<Change>) {
        if !self.users.remove(id) {
            return;
        }
        // Its members are forgotten, and have not left.
        self.set_known(id, false);
        match id {
            SetId::Group(group) => self
                .sources(id)
                .into_iter()
                .for_each(|port| self.leave(port, group, changes)),
            SetId::AddressGroup(group) => {
                self.contribute(id, group.0, &[], changes);
                self.address_groups.forget(group.0);
            }
        }
        self.sets.remove(&id);
    }

    pub fn pushed(&mut self, object: &Object, now: Stamp, changes: &mut Vec<Change>) {
        let &Object { id, revision, .. } = object;

        match &object.body {
            Body::Port(port) => self.edit_port(id, port, changes, |ports, kept| {
                if kept.value().is_some_and(|kept| !kept.groups.is_empty())
                    && !ports.is_late(id, revision)
                {
                    ports.keep(id);
                }
                ports.pushed(id, revision, kept, now)
            }),
            body if body.subnet() == Known::Absent => self.subnet_deleted(SubnetId(id), changes),
            Body::AddressGroup(group)
                if self
                    .address_groups
                    .pushed(id, revision, group.map(|_| ()), now) =>
            {
                self.set_addresses(AddressGroupId(id), group, changes);
            }
            _ => {}
        }
    }

    pub fn pulled(&mut self, object: &Object, sent: Stamp, changes: &mut Vec<Change>) {
        let &Object { id, revision, .. } = object;
        match &object.body {
            Body::Port(port) => self.edit_port(id, port, changes, |ports, kept| {
                ports.listed(id, revision, kept, sent)
            }),
            Body::AddressGroup(group)
                if self
                    .address_groups
                    .pulled(id, revision, group.map(|_| ()), sent) =>
            {
                self.set_addresses(AddressGroupId(id), group, changes);
            }
            _ => {}
        }
    }

    /// Takes the list of all ports that are in any of `groups`.
    pub fn members_pulled(
        &mut self,
        groups: &[Uuid],
        sent: Stamp,
        ports: &[Object],
        changes: &mut Vec<Change>,
    ) {
        if self.ports.has_forgotten_since(sent) {
            return changes.extend(
                groups
                    .iter()
                    .map(|&group| Change::Missing(Query::Members, group)),
            );
        }
        ports
            .iter()
            .for_each(|port| self.pulled(port, sent, changes));
        let listed: BTreeSet<_> = ports.iter().map(|port| port.id).collect();
        for group in groups.iter().copied().map(GroupId) {
            for port in self.sources(SetId::Group(group)) {
                if !listed.contains(&port) && !self.ports.was_heard_since(port, sent) {
                    self.leave(port, group, changes);
                }
            }

            self.set_known(SetId::Group(group), true);
        }
    }

    pub fn known(&self) -> impl Iterator<Item = (SetId, &Sources)> {
        let known = self.sets.iter().filter(|(_, set)| set.known);
        known.map(|(&id, set)| (id, &set.sources))
    }

    pub fn members(&self) -> impl Iterator<Item = (SetId, Member)> {
        (self.sets.iter())
            .flat_map(|(&id, set)| set.members.keys().map(move |&member| (id, member)))
    }

    /// Takes a saved set, as older than any word from the server.
    pub fn restore(&mut self, id: SetId, sources: &Sources, changes: &mut Vec<Change>) {
        if !self.sets.contains_key(&id) {
            return;
        }
        for (&source, members) in sources {
            if let SetId::Group(group) = id {
                let mut kept = self.membership(source);
                kept.groups.push(group);
                self.ports.keep(source);
                self.ports.amend(source, kept);
            }
            self.contribute(id, source, members, changes);
        }
        self.set_known(id, true);
    }

    fn set_known(&mut self, id: SetId, known: bool) {
        let Some(set) = self.sets.get_mut(&id) else {
            return;
        };
        set.known = known;
        if let Some(earlier) = self.earlier.remove(&id).filter(|_| known) {
            let earlier = BTreeSet::from_iter(earlier.values().flatten());
            let now = BTreeSet::from_iter(set.members.keys());
            for (one, other, has_joined) in [(&now, &earlier, true), (&earlier, &now, false)] {
                self.news.extend(
                    one.difference(other)
                        .map(|&&it| News::Member(id, it, has_joined)),
                );
            }
        }
    }

    fn sources(&self, id: SetId) -> Vec<Uuid> {
        self.sets
            .get(&id)
            .into_iter()
            .flat_map(|set| set.sources.keys().copied())
            .collect()
    }

    fn membership(&self, port: Uuid) -> Membership {
        self.ports
            .get(port)
            .and_then(Known::value)
            .map(|kept| Membership::clone(kept))
            .unwrap_or_default()
    }

    /// Offers the port's kept groups to `store`, and counts its addresses if they are taken.
    /// A port that cannot be read is a member of nothing.
    fn edit_port(
        &mut self,
        id: Uuid,
        port: &Known<Port>,
        changes: &mut Vec<Change>,
        store: impl FnOnce(&mut Store<Membership>, Known<Membership>) -> bool,
    ) {
        let is_kept = |group: &GroupId| self.sets.contains_key(&SetId::Group(*group));
        let kept = port.map(|port| Membership {
            groups: Vec::from_iter(port.security_groups.iter().copied().filter(is_kept)),
            allocations: port.fixed_ips.allocations().collect(),
        });
        let before = self.membership(id).groups;
        if !store(&mut self.ports, kept) {
            return;
        }
        let after = self.membership(id).groups;
        let members: Vec<_> = port
            .value()
            .into_iter()
            .flat_map(|port| port.members())
            .collect();
        for &group in &after {
            self.contribute(SetId::Group(group), id, &members, changes);
        }
        for &group in before.iter().filter(|group| !after.contains(group)) {
            self.contribute(SetId::Group(group), id, &[], changes);
        }
        if after.is_empty() {
            self.ports.forget(id);
        }
    }

    fn subnet_deleted(&mut self, id: SubnetId, changes: &mut Vec<Change>) {
        let is_on_it = |kept: &Membership| kept.allocations.iter().any(|it| it.0 == id);
        let ports = self.ports.entries().filter(|(_, kept)| is_on_it(kept));
        for port in Vec::from_iter(ports.map(|(port, _)| port)) {
            let mut kept = self.membership(port);
            let (lost, rest): (Vec<(SubnetId, IpAddr)>, _) =
                kept.allocations.iter().partition(|it| it.0 == id);
            kept.allocations = rest.into();
            for set in kept.groups.iter().copied().map(SetId::Group) {
                let members = self.sets.get(&set).and_then(|set| set.sources.get(&port));
                let mut members = members.map(|it| it.to_vec()).unwrap_or_default();
                // Once each, since an address pair may have the same address.
                for &(_, address) in &lost {
                    if let Some(at) = members.iter().position(|it| it.prefix == address.into()) {
                        members.remove(at);
                    }
                }
                self.contribute(set, port, &members, changes);
            }
            self.ports.amend(port, kept);
        }
    }

    fn leave(&mut self, port: Uuid, group: GroupId, changes: &mut Vec<Change>) {
        self.contribute(SetId::Group(group), port, &[], changes);
        let mut kept = self.membership(port);
        kept.groups.retain(|other| *other != group);
        if kept.groups.is_empty() {
            self.ports.forget(port);
        } else {
            self.ports.amend(port, kept);
        }
    }

    fn set_addresses(
        &mut self,
        id: AddressGroupId,
        group: &Known<AddressGroup>,
        changes: &mut Vec<Change>,
    ) {
        if let Known::Invalid(reason) = group {
            tracing::error!("Address group {id} makes no sense, and admits nobody: {reason}");
        }
        let addresses = group.value().into_iter().flat_map(|group| &group.addresses);
        let members: Vec<_> = addresses
            .map(|&prefix| Member { prefix, mac: None })
            .collect();
        self.contribute(SetId::AddressGroup(id), id.0, &members, changes);
        self.set_known(SetId::AddressGroup(id), true);
    }

    /// Replaces what `source` contributes to a set.
    fn contribute(
        &mut self,
        id: SetId,
        source: Uuid,
        members: &[Member],
        changes: &mut Vec<Change>,
    ) {
        let Some(set) = self.sets.get_mut(&id) else {
            return;
        };
        let before = match members {
            [] => set.sources.remove(&source),
            _ => set.sources.insert(source, members.into()),
        };
        let mut tell = |member, present| {
            changes.push(Change::Policy(PolicyChange::Member(id, member, present)));
            if set.known {
                self.news.push(News::Member(id, member, present));
            }
        };
        for &member in members {
            if set.members.add(member) {
                tell(member, true);
            }
        }
        for &member in before.iter().flatten() {
            if set.members.remove(member) {
                tell(member, false);
            }
        }
    }
}

pub(super) fn query_for(set: SetId) -> (Query, Uuid) {
    match set {
        SetId::Group(id) => (Query::Members, id.0),
        SetId::AddressGroup(id) => (Query::ById(ResourceType::AddressGroup), id.0),
    }
}
