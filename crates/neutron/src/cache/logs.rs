//! All the cloud's requests to log, which only administrators make. So a new port waits for no
//! pull of them, and its first packet is logged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use model::{Known, Log, Network, Port, PortId, PortLogs, Update};
use uuid::Uuid;

use super::section::Section;
use super::store::{Stamp, Store};
use crate::change::{Change, Query};
use crate::kinds::LOG;
use crate::kinds::kind::{AnyObject, Kind};
use crate::saved::Snapshot;
use crate::wire::object::{Body, Object};
use crate::wire::resource_type::{KindName, ResourceType};

const LIST: (Query, Uuid) = (Query::Logs, Uuid::nil());

#[derive(Default)]
pub(super) struct Logs {
    store: Store<AnyObject>,
    is_asked_for: bool,
    /// Until the list has come, pushes tell only a part, and nothing is published.
    is_whole: bool,
    ports: BTreeMap<PortId, Port>,
    unsettled: BTreeSet<PortId>,
}

fn body(object: &Object) -> Option<Known<AnyObject>> {
    match &object.body {
        Body::Registered(name, body) if *name == KindName::of(&LOG) => Some(body.clone()),
        _ => None,
    }
}

impl Logs {
    fn get(&self, id: Uuid) -> Option<Arc<Log>> {
        let log = self.store.get(id)?.and_then(AnyObject::downcast);
        log.value().cloned()
    }

    /// Runs `edit`, and notes the ports that it concerns.
    fn edit(&mut self, id: Uuid, edit: impl FnOnce(&mut Store<AnyObject>)) {
        let before = self.get(id);
        edit(&mut self.store);
        let after = self.get(id);
        if after.is_none() {
            self.store.forget(id);
        }
        if before != after {
            let is_covered = |port: &&Port| before.iter().chain(&after).any(|it| it.covers(port));
            let covered = self.ports.values().filter(is_covered);
            self.unsettled.extend(covered.map(|port| port.id));
        }
    }

    fn become_whole(&mut self) {
        if !std::mem::replace(&mut self.is_whole, true) {
            self.unsettled.extend(self.ports.keys());
        }
    }

    fn publish(&self, ports: impl Iterator<Item = PortId>, changes: &mut Vec<Change>) {
        let all = Vec::from_iter(self.store.ids().filter_map(|id| self.get(id)));
        for id in ports {
            let logs = self.ports.get(&id).map_or(Known::Unknown, |port| {
                let covering = all.iter().filter(|log| log.covers(port));
                Log::publish(covering.cloned().map(Known::Is).collect())
            });
            changes.push(Change::Resource(Update::new::<PortLogs>(id, logs)));
        }
    }
}

impl Section for Logs {
    fn types(&self) -> Vec<ResourceType> {
        vec![Query::Logs.answer_type()]
    }

    fn keeps(&self, query: Query, id: Uuid) -> bool {
        (query, id) == LIST
    }

    fn kept(&self) -> Vec<(Query, Uuid)> {
        vec![LIST]
    }

    fn needs_of(&self, _: PortId) -> Vec<(Query, Uuid)> {
        Vec::new()
    }

    fn set_port(
        &mut self,
        id: PortId,
        port: Option<&Port>,
        _: Option<&Network>,
        _: &mut Vec<Change>,
    ) {
        match port {
            Some(port) => self.ports.insert(id, port.clone()),
            None => self.ports.remove(&id),
        };
        if self.is_whole {
            self.unsettled.insert(id);
        }
    }

    fn pushed(&mut self, object: &Object, now: Stamp, _: &mut Vec<Change>) {
        let (id, revision) = (object.id, object.revision);
        if let Some(log) = body(object) {
            self.edit(id, |store| {
                store.keep(id);
                store.pushed(id, revision, log, now);
            });
        }
    }

    fn pulled(&mut self, _: &Object, _: Stamp, _: &mut Vec<Change>) {}

    fn logs_pulled(&mut self, sent: Stamp, objects: &[Object]) {
        let mut gone = BTreeSet::from_iter(self.store.ids());
        for object in objects {
            gone.remove(&object.id);
            if let Some(log) = body(object) {
                self.edit(object.id, |store| {
                    store.listed(object.id, object.revision, log, sent);
                });
            }
        }
        gone.retain(|&id| !self.store.was_heard_since(id, sent));
        for id in gone {
            self.edit(id, |store| store.forget(id));
        }
        self.become_whole();
    }

    fn remember_from(&mut self, oldest_open_pull: Option<Stamp>) {
        self.store.remember_from(oldest_open_pull);
    }

    fn settle(&mut self, changes: &mut Vec<Change>) {
        if !std::mem::replace(&mut self.is_asked_for, true) {
            changes.push(Change::Missing(LIST.0, LIST.1));
        }
        let unsettled = std::mem::take(&mut self.unsettled);
        if self.is_whole && !unsettled.is_empty() {
            self.publish(unsettled.into_iter(), changes);
        }
    }

    fn replay(&self, changes: &mut Vec<Change>) {
        if self.is_whole {
            self.publish(self.ports.keys().copied(), changes);
        }
    }

    /// Only those of this host's ports.
    fn save(&self, snapshot: &mut Snapshot) {
        for (id, object) in self.store.entries() {
            let is_used = |log: Arc<Log>| self.ports.values().any(|port| log.covers(port));
            if self.get(id).is_some_and(is_used) {
                (snapshot.objects).insert((KindName::of(&LOG), id), object.clone());
            }
        }
    }

    fn restore(&mut self, snapshot: &Snapshot, query: Query, _: Uuid, _: &mut Vec<Change>) -> bool {
        if query != Query::Logs {
            return false;
        }
        for (&(kind, id), object) in &snapshot.objects {
            if kind == KindName::of(&LOG) {
                self.edit(id, |store| {
                    store.listed(id, 0, Known::Is(object.clone()), Stamp::default());
                });
            }
        }
        self.become_whole();
        true
    }
}

#[cfg(test)]
mod tests;
