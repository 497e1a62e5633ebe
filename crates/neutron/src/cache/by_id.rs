//! The objects of one registered kind, each kept for as long as a port needs it.

use std::collections::{BTreeMap, BTreeSet};

use model::{Known, Network, Port, PortId, Update};
use uuid::Uuid;

use super::section::Section;
use super::store::{Stamp, Store};
use crate::change::{Change, Query};
use crate::kinds::kind::{AnyKind, AnyObject, PublishedBy};
use crate::saved::Snapshot;
use crate::wire::object::{Body, Object};
use crate::wire::resource_type::{KindName, ResourceType};

pub(super) struct ById {
    kind: &'static AnyKind,
    store: Store<AnyObject>,
    needs: BTreeMap<PortId, Vec<Uuid>>,
    users: BTreeSet<(Uuid, PortId)>,
    /// The ids, of objects or of ports, under which something is to be published.
    unsettled: BTreeSet<Uuid>,
    /// A port's may rest on objects that are no longer kept.
    published: BTreeMap<Uuid, Update>,
}

impl ById {
    pub fn new(kind: &'static AnyKind) -> Self {
        Self {
            kind,
            store: Store::default(),
            needs: BTreeMap::new(),
            users: BTreeSet::new(),
            unsettled: BTreeSet::new(),
            published: BTreeMap::new(),
        }
    }

    /// Unknown if it is not kept.
    pub fn get(&self, id: Uuid) -> Known<AnyObject> {
        self.store.get(id).cloned().unwrap_or(Known::Unknown)
    }

    pub fn users(&self, id: Uuid) -> impl Iterator<Item = PortId> {
        let all = (id, PortId(Uuid::nil()))..=(id, PortId(Uuid::max()));
        self.users.range(all).map(|&(_, port)| port)
    }

    fn name(&self) -> KindName {
        KindName::of(self.kind)
    }

    fn query(&self) -> Query {
        Query::ById(ResourceType::Registered(self.name()))
    }

    fn object_changed(&mut self, id: Uuid) {
        let subjects = match self.kind.published_by {
            PublishedBy::Id => vec![id],
            PublishedBy::Port => self.users(id).map(Uuid::from).collect(),
        };
        self.unsettled.extend(subjects);
    }

    /// What is published under `id` rests on these. `None` withdraws it.
    fn objects_behind(&self, id: Uuid) -> Option<Vec<Known<AnyObject>>> {
        match self.kind.published_by {
            PublishedBy::Id => Some(vec![self.store.get(id)?.clone()]),
            PublishedBy::Port => {
                let needs = self.needs.get(&PortId(id))?;
                Some(needs.iter().map(|&id| self.get(id)).collect())
            }
        }
    }
}

impl Section for ById {
    fn types(&self) -> Vec<ResourceType> {
        vec![ResourceType::Registered(self.name())]
    }

    fn keeps(&self, query: Query, id: Uuid) -> bool {
        query == self.query() && self.store.get(id).is_some()
    }

    fn kept(&self) -> Vec<(Query, Uuid)> {
        self.store.ids().map(|id| (self.query(), id)).collect()
    }

    fn needs_of(&self, port: PortId) -> Vec<(Query, Uuid)> {
        let needs = self.needs.get(&port).into_iter().flatten();
        needs.map(|&id| (self.query(), id)).collect()
    }

    fn set_port(
        &mut self,
        id: PortId,
        port: Option<&Port>,
        network: Option<&Network>,
        changes: &mut Vec<Change>,
    ) {
        let before = self.needs.remove(&id).unwrap_or_default();
        let needs = port.and_then(|port| (self.kind.needed_by)(port, network));
        for &object in &before {
            self.users.remove(&(object, id));
        }
        for &object in needs.iter().flatten() {
            self.users.insert((object, id));
            if self.store.keep(object) {
                changes.push(Change::Missing(self.query(), object));
            }
        }
        for object in before {
            if self.users(object).next().is_none() {
                self.store.forget(object);
                self.object_changed(object);
            }
        }
        if let Some(needs) = needs {
            self.needs.insert(id, needs);
        }
        if self.kind.published_by == PublishedBy::Port {
            self.unsettled.insert(id.0);
        }
    }

    fn pushed(&mut self, object: &Object, now: Stamp, changes: &mut Vec<Change>) {
        let body = match &object.body {
            Body::Registered(name, body) if *name == self.name() => body,
            _ => return,
        };
        if self.kind.listed_by.is_some() {
            // It tells of a part of the list, and nothing puts such pushes in order.
            if self.store.get(object.id).is_some() {
                changes.push(Change::Missing(self.query(), object.id));
            }
        } else if (self.store).pushed(object.id, object.revision, body.clone(), now) {
            self.object_changed(object.id);
        }
    }

    fn pulled(&mut self, object: &Object, sent: Stamp, _: &mut Vec<Change>) {
        if let Body::Registered(name, body) = &object.body
            && *name == self.name()
            && (self.store).pulled(object.id, object.revision, body.clone(), sent)
        {
            self.object_changed(object.id);
        }
    }

    fn settle(&mut self, changes: &mut Vec<Change>) {
        while let Some(id) = self.unsettled.pop_first() {
            match self.objects_behind(id) {
                Some(objects) if !objects.contains(&Known::Unknown) => {
                    let update = (self.kind.publish)(id, &objects);
                    self.published.insert(id, update.clone());
                    changes.push(Change::Resource(update));
                }
                Some(_) if self.kind.published_by == PublishedBy::Port => {}
                Some(_) | None => {
                    self.published.remove(&id);
                    changes.push(Change::Resource((self.kind.withdraw)(id)));
                }
            }
        }
    }

    fn replay(&self, changes: &mut Vec<Change>) {
        changes.extend(self.published.values().cloned().map(Change::Resource));
    }

    fn save(&self, snapshot: &mut Snapshot) {
        for (id, object) in self.store.entries() {
            snapshot.objects.insert((self.name(), id), object.clone());
        }
    }

    fn restore(
        &mut self,
        snapshot: &Snapshot,
        query: Query,
        id: Uuid,
        _: &mut Vec<Change>,
    ) -> bool {
        if query == self.query()
            && let Some(object) = snapshot.objects.get(&(self.name(), id))
        {
            (self.store).pulled(id, 0, Known::Is(object.clone()), Stamp::default());
            self.object_changed(id);
            return true;
        }
        false
    }
}
