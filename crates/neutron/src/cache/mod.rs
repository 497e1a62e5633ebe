//! The resources that this host needs: ports that are plugged here or bound here, and what they need.

mod by_id;
mod logs;
mod policy;
#[cfg(test)]
mod reload_tests;
mod section;
pub(crate) mod store;
#[cfg(test)]
mod subnet_tests;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use model::{Known, Network, Port, PortId, SubnetId, Update};
use uuid::Uuid;

use self::by_id::ById;
use self::logs::Logs;
use self::policy::Policies;
use self::section::Section;
use self::store::{Stamp, Store};
use crate::change::{Change, Query};
use crate::kinds::kind::AnyObject;
use crate::kinds::{LOG, NETWORK, REGISTRY};
use crate::news::News;
use crate::saved::Snapshot;
use crate::wire::object::{Body, Object, Objects};
use crate::wire::resource_type::ResourceType;

const PORTS: Query = Query::ById(ResourceType::Port);

/// Which of the optional kinds of object are kept.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kinds {
    pub security_groups: bool,
    /// The agent's extensions, such as `qos`. One that needs no objects changes nothing.
    pub extensions: BTreeSet<String>,
}

#[cfg(test)]
impl Kinds {
    pub(crate) fn of(security_groups: bool, extensions: &[&str]) -> Self {
        let extensions = extensions.iter().map(ToString::to_string).collect();
        Self {
            security_groups,
            extensions,
        }
    }
}

struct Sections {
    networks: ById,
    /// By the name of their main type.
    others: BTreeMap<&'static str, Box<dyn Section>>,
}

impl Sections {
    fn iter(&self) -> impl Iterator<Item = &(dyn Section + 'static)> {
        let networks: &dyn Section = &self.networks;
        std::iter::once(networks).chain(self.others.values().map(Box::as_ref))
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut (dyn Section + 'static)> {
        let networks: &mut (dyn Section + 'static) = &mut self.networks;
        std::iter::once(networks).chain(self.others.values_mut().map(Box::as_mut))
    }

    fn network_of(&self, port: &Port) -> Option<Arc<Network>> {
        let network = self.networks.get(port.network.0);
        network.and_then(AnyObject::downcast).value().cloned()
    }

    fn set_port(&mut self, id: PortId, port: Option<&Port>, changes: &mut Vec<Change>) {
        let network = port.and_then(|port| self.network_of(port));
        for section in self.iter_mut() {
            section.set_port(id, port, network.as_deref(), changes);
        }
    }
}

pub struct Cache {
    host: String,
    clock: Stamp,
    open_pulls: BTreeSet<Stamp>,
    plugged: BTreeSet<PortId>,
    ports: Store<Port>,
    /// Keeps none, and remembers recent deletions for the sake of ports that were read before them.
    deleted_subnets: Store<()>,
    sections: Sections,
    changes: Vec<Change>,
    news: Vec<News>,
    /// As an earlier run knew them, until they are first heard of.
    earlier_ports: BTreeMap<PortId, Arc<Port>>,
}

impl Cache {
    pub fn new(host: String, kinds: &Kinds) -> Self {
        let mut cache = Self {
            host,
            clock: Stamp::default(),
            open_pulls: BTreeSet::new(),
            plugged: BTreeSet::new(),
            ports: Store::default(),
            deleted_subnets: Store::default(),
            sections: Sections {
                networks: ById::new(&NETWORK),
                others: BTreeMap::new(),
            },
            changes: Vec::new(),
            news: Vec::new(),
            earlier_ports: BTreeMap::new(),
        };
        cache.set_kinds(kinds);
        cache
    }

    /// What ports need of a kind that comes on is missing, and what one that goes off had published
    /// is withdrawn. The other kinds are left alone. [`Self::types`] changes with it.
    pub fn set_kinds(&mut self, kinds: &Kinds) {
        let groups = ResourceType::SecurityGroup.as_str();
        self.switch(groups, kinds.security_groups, Policies::default());
        for kind in REGISTRY.iter().filter(|kind| kind.name != NETWORK.name) {
            let is_on = kind
                .extension
                .is_none_or(|it| kinds.extensions.contains(it));
            if kind.name == LOG.name {
                self.switch(kind.name, is_on, Logs::default());
            } else {
                self.switch(kind.name, is_on, ById::new(kind));
            }
        }
        self.note_open_pulls();
    }

    fn switch(&mut self, name: &'static str, is_on: bool, mut empty: impl Section + 'static) {
        if is_on && !self.sections.others.contains_key(name) {
            for port in self.ports.values() {
                let network = self.sections.network_of(port);
                empty.set_port(port.id, Some(port), network.as_deref(), &mut self.changes);
            }
            self.sections.others.insert(name, Box::new(empty));
        } else if !is_on && let Some(mut section) = self.sections.others.remove(name) {
            for port in self.ports.values() {
                section.set_port(port.id, None, None, &mut self.changes);
            }
            section.settle(&mut self.changes);
        }
    }

    /// The types whose pushes are needed.
    pub fn types(&self) -> Vec<ResourceType> {
        let mut types = vec![ResourceType::Port, ResourceType::Subnet];
        let others = self.sections.iter().flat_map(Section::types);
        types.extend(others.filter(|&it| it != ResourceType::Subnet));
        types
    }

    /// What changed since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        for section in self.sections.iter_mut() {
            section.settle(&mut self.changes);
        }
        std::mem::take(&mut self.changes)
    }

    /// What the server has changed since the last call. A replay is no news.
    pub fn take_news(&mut self) -> Vec<News> {
        let mut news = std::mem::take(&mut self.news);
        news.extend(self.sections.iter_mut().flat_map(Section::take_news));
        news
    }

    /// Makes news of how the server's first word on an object differs from `earlier`.
    pub fn compare_with(&mut self, earlier: &Snapshot) {
        self.earlier_ports = earlier.ports.clone();
        self.sections
            .iter_mut()
            .for_each(|it| it.compare_with(earlier));
    }

    /// Has every known fact told again, for a planner that starts afresh. They follow the changes
    /// that were not taken yet, and nothing becomes missing.
    pub fn replay(&mut self) {
        self.changes = self.take_changes();
        for id in self.ports.ids() {
            if let Some(port) = self.ports.get(id).filter(|port| **port != Known::Unknown) {
                let update = Update::new(PortId(id), port.clone());
                self.changes.push(Change::Resource(update));
            }
        }
        for section in self.sections.iter() {
            section.replay(&mut self.changes);
        }
    }

    fn tick(&mut self) -> Stamp {
        self.clock.0 += 1;
        self.clock
    }

    /// Marks the sending of a pull. Follow with [`Self::pulled`] or [`Self::abandon_pull`].
    pub fn begin_pull(&mut self) -> Stamp {
        let sent = self.tick();
        self.open_pulls.insert(sent);
        self.note_open_pulls();
        sent
    }

    pub fn abandon_pull(&mut self, sent: Stamp) {
        self.open_pulls.remove(&sent);
        self.note_open_pulls();
    }

    fn note_open_pulls(&mut self) {
        for section in self.sections.iter_mut() {
            section.remember_from(self.open_pulls.first().copied());
        }
    }

    pub fn port(&self, id: PortId) -> Option<&Port> {
        self.ports.get(id.0)?.value().map(|port| &**port)
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.values().map(Arc::as_ref)
    }

    /// The subnets of the kept ports, with repeats.
    pub fn subnets(&self) -> impl Iterator<Item = SubnetId> {
        let allocations = self
            .ports
            .values()
            .flat_map(|it| it.fixed_ips.allocations());
        allocations.map(|(subnet, _)| subnet)
    }

    pub fn keeps(&self, query: Query, id: Uuid) -> bool {
        (query == PORTS && self.ports.get(id).is_some())
            || self.sections.iter().any(|section| section.keeps(query, id))
    }

    pub fn kept(&self) -> impl Iterator<Item = (Query, Uuid)> {
        let ports = self.ports.ids().map(|id| (PORTS, id));
        ports.chain(self.sections.iter().flat_map(Section::kept))
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for port in self.ports.values() {
            snapshot.ports.insert(port.id, port.clone());
        }
        for section in self.sections.iter() {
            section.save(&mut snapshot);
        }
        snapshot
    }

    /// Fills in something missing from `snapshot`, and returns whether it was there. Only for a
    /// cache that has heard nothing from the server, whose every word then outranks it.
    pub fn restore(&mut self, snapshot: &Snapshot, query: Query, id: Uuid) -> bool {
        if query == PORTS
            && let Some(port) = snapshot.ports.get(&PortId(id))
        {
            let object = Object {
                body: Body::Port(Known::Is(port.clone())),
                ..Object::absent(ResourceType::Port, id)
            };
            self.take_pulled(object, Stamp::default());
            return true;
        }
        let was_saved = (self.sections.iter_mut())
            .any(|section| section.restore(snapshot, query, id, &mut self.changes));
        self.follow_network(query.answer_type(), id);
        was_saved
    }

    /// The ports whose wiring depends on any of `resources`.
    pub fn ports_needing(&self, resources: &BTreeSet<(Query, Uuid)>) -> BTreeSet<PortId> {
        let needs_any = |&port: &PortId| {
            let mut needs = self.sections.iter().flat_map(|it| it.needs_of(port));
            resources.contains(&(PORTS, port.0)) || needs.any(|need| resources.contains(&need))
        };
        let ports = self.ports.values().map(|port| port.id);
        ports.filter(needs_any).collect()
    }

    pub fn set_plugged(&mut self, id: PortId, plugged: bool) {
        if !plugged {
            self.plugged.remove(&id);
            return self.edit_port(id, |_| false);
        }
        self.plugged.insert(id);
        // A port that was absent is asked for again: the push of its creation may have been lost.
        if self.ports.keep(id.0) || self.ports.get(id.0) == Some(&Known::Absent) {
            self.changes.push(Change::Missing(PORTS, id.0));
        }
    }

    /// Has a port pulled, which is then kept if it is bound here. Returns whether it is new.
    pub fn look_up(&mut self, id: PortId) -> bool {
        let is_new = self.ports.keep(id.0);
        if is_new {
            self.changes.push(Change::Missing(PORTS, id.0));
        }
        is_new
    }

    pub fn pushed(&mut self, objects: Objects) {
        for mut object in objects.0 {
            let now = self.tick();
            self.drop_deleted_addresses(&mut object, Stamp::default());
            for section in self.sections.iter_mut() {
                section.pushed(&object, now, &mut self.changes);
            }
            let (id, revision) = (object.id, object.revision);
            match object.body {
                Body::Port(port) => {
                    // Neutron binds a port before Nova plugs it, so all that it needs can be fetched early.
                    let coming = port.value().is_some_and(|port| port.concerns(&self.host));
                    if coming && !self.ports.is_late(id, revision) {
                        self.ports.keep(id);
                    }
                    self.edit_port(PortId(id), |ports| ports.pushed(id, revision, port, now));
                }
                body if body.subnet() == Known::Absent => self.subnet_deleted(SubnetId(id), now),
                body => self.follow_network(body.resource_type(), id),
            }
        }
    }

    fn subnet_deleted(&mut self, id: SubnetId, now: Stamp) {
        self.deleted_subnets.pushed(id.0, 0, Known::Absent, now);
        let ports = self.ports.values();
        let ports = ports.filter_map(|port| port.without_subnets(|subnet| subnet == id));
        for port in Vec::from_iter(ports) {
            self.edit_port(port.id, |ports| {
                ports.amend(port.id.0, port);
                true
            });
        }
    }

    /// A subnet's deletion travels by another queue than ports, and can overtake them.
    fn drop_deleted_addresses(&self, object: &mut Object, deleted_since: Stamp) {
        let is_deleted = |id: SubnetId| self.deleted_subnets.was_heard_since(id.0, deleted_since);
        if let Body::Port(Known::Is(port)) = &mut object.body
            && let Some(rest) = port.without_subnets(is_deleted)
        {
            *port = rest.into();
        }
    }

    /// Takes the answer to a pull about `asked`. What it leaves out does not exist.
    pub fn pulled(&mut self, query: Query, asked: &[Uuid], sent: Stamp, mut objects: Objects) {
        for object in &mut objects.0 {
            self.drop_deleted_addresses(object, sent);
        }
        match query {
            Query::Members => {
                for section in self.sections.iter_mut() {
                    section.members_pulled(asked, sent, &objects.0, &mut self.changes);
                }
            }
            Query::Logs => {
                for section in self.sections.iter_mut() {
                    section.logs_pulled(sent, &objects.0);
                }
            }
            Query::ById(kind) => {
                let answers = objects.0.into_iter().map(|object| (object.id, object));
                let mut answers = BTreeMap::from_iter(answers);
                for &id in asked {
                    let object = answers.remove(&id).unwrap_or(Object::absent(kind, id));
                    self.take_pulled(object, sent);
                }
            }
        }
        self.abandon_pull(sent);
    }

    fn take_pulled(&mut self, object: Object, sent: Stamp) {
        for section in self.sections.iter_mut() {
            section.pulled(&object, sent, &mut self.changes);
        }
        let (id, revision) = (object.id, object.revision);
        match object.body {
            Body::Port(port) => {
                self.edit_port(PortId(id), |ports| ports.pulled(id, revision, port, sent))
            }
            body => self.follow_network(body.resource_type(), id),
        }
    }

    /// What a port needs can depend on its network, so word of one has its ports looked at again.
    fn follow_network(&mut self, kind: ResourceType, id: Uuid) {
        if kind != ResourceType::Network {
            return;
        }
        for user in Vec::from_iter(self.sections.networks.users(id)) {
            let port = self.ports.get(user.0).and_then(Known::value);
            (self.sections).set_port(user, port.map(Arc::as_ref), &mut self.changes);
        }
    }

    /// Runs `edit`, which says whether it stored a value, then drops the port if it is not needed.
    fn edit_port(&mut self, id: PortId, edit: impl FnOnce(&mut Store<Port>) -> bool) {
        let known = |ports: &Store<Port>| ports.get(id.0).cloned().unwrap_or(Known::Unknown);
        let mut before = known(&self.ports);
        let mut changed = edit(&mut self.ports);
        let after = known(&self.ports);
        if changed
            && before == Known::Unknown
            && let Some(port) = self.earlier_ports.remove(&id)
        {
            before = Known::Is(port);
        }
        if changed && before != after {
            self.news.push(News::Port { id, before, after });
        }
        let bound_here = self.port(id).is_some_and(|port| port.concerns(&self.host));
        if !bound_here && !self.plugged.contains(&id) && self.ports.get(id.0).is_some() {
            self.ports.forget(id.0);
            changed = true;
        }
        if !changed {
            return;
        }
        let port = known(&self.ports);
        let update = Update::new(id, port.clone());
        self.changes.push(Change::Resource(update));
        let port = port.value().map(Arc::as_ref);
        self.sections.set_port(id, port, &mut self.changes);
    }
}
