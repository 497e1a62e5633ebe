//! A local copy of the database.

mod index;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use self::index::{Names, Parents};
use crate::rows::Row;
use crate::update::{Columns, Edit, Edits, Tables};
use crate::{Bridge, Controller, Interface, OpenVswitch, Port, Qos, Queue, Update};

/// The monitored rows, with indexes. Plain data: it changes only through [`Replica::apply`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Replica {
    root: BTreeMap<Uuid, OpenVswitch>,
    bridges: BTreeMap<Uuid, Bridge>,
    ports: BTreeMap<Uuid, Port>,
    interfaces: BTreeMap<Uuid, Interface>,
    controllers: BTreeMap<Uuid, Controller>,
    qos: BTreeMap<Uuid, Qos>,
    queues: BTreeMap<Uuid, Queue>,
    bridge_names: Names,
    port_names: Names,
    interface_names: Names,
    port_bridges: Parents,
    interface_ports: Parents,
    controller_bridges: Parents,
    qos_ports: Parents,
}

/// What an update touched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub root: bool,
    /// Bridges that came or went, or whose settings or controllers changed. A change to the set of
    /// ports alone shows only in `ports`.
    pub bridges: BTreeSet<String>,
    /// Ports that came, went or moved, or whose own row or an interface's changed.
    pub ports: BTreeSet<String>,
    /// Whether any row of the QoS or Queue table changed.
    pub qos: bool,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        !self.root && !self.qos && self.bridges.is_empty() && self.ports.is_empty()
    }
}

impl Replica {
    pub fn root(&self) -> Option<&OpenVswitch> {
        self.root.values().next()
    }

    pub fn bridges(&self) -> impl Iterator<Item = (Uuid, &Bridge)> {
        self.bridges.iter().map(|(&uuid, row)| (uuid, row))
    }

    pub fn ports(&self) -> impl Iterator<Item = (Uuid, &Port)> {
        self.ports.iter().map(|(&uuid, row)| (uuid, row))
    }

    pub fn interfaces(&self) -> impl Iterator<Item = (Uuid, &Interface)> {
        self.interfaces.iter().map(|(&uuid, row)| (uuid, row))
    }

    pub fn bridge(&self, uuid: Uuid) -> Option<&Bridge> {
        self.bridges.get(&uuid)
    }

    pub fn port(&self, uuid: Uuid) -> Option<&Port> {
        self.ports.get(&uuid)
    }

    pub fn interface(&self, uuid: Uuid) -> Option<&Interface> {
        self.interfaces.get(&uuid)
    }

    pub fn controller(&self, uuid: Uuid) -> Option<&Controller> {
        self.controllers.get(&uuid)
    }

    pub fn qos_rows(&self) -> impl Iterator<Item = (Uuid, &Qos)> {
        self.qos.iter().map(|(&uuid, row)| (uuid, row))
    }

    pub fn queues(&self) -> impl Iterator<Item = (Uuid, &Queue)> {
        self.queues.iter().map(|(&uuid, row)| (uuid, row))
    }

    pub fn qos(&self, uuid: Uuid) -> Option<&Qos> {
        self.qos.get(&uuid)
    }

    pub fn queue(&self, uuid: Uuid) -> Option<&Queue> {
        self.queues.get(&uuid)
    }

    pub fn ports_with_qos(&self, qos: Uuid) -> impl Iterator<Item = Uuid> {
        self.qos_ports.of(qos)
    }

    pub fn bridge_named(&self, name: &str) -> Option<(Uuid, &Bridge)> {
        let uuid = self.bridge_names.get(name)?;
        Some((uuid, self.bridge(uuid)?))
    }

    pub fn port_named(&self, name: &str) -> Option<(Uuid, &Port)> {
        let uuid = self.port_names.get(name)?;
        Some((uuid, self.port(uuid)?))
    }

    pub fn interface_named(&self, name: &str) -> Option<(Uuid, &Interface)> {
        let uuid = self.interface_names.get(name)?;
        Some((uuid, self.interface(uuid)?))
    }

    pub fn bridge_of(&self, port: Uuid) -> Option<Uuid> {
        self.port_bridges.of(port).next()
    }

    /// Brings the copy up to date, with work in proportion to the update.
    pub fn apply(&mut self, update: Update) -> Changes {
        let mut tables = *update.tables;
        if update.is_snapshot {
            self.reduce_to_delta(&mut tables);
        }
        let mut changes = Changes {
            root: !tables.root.is_empty(),
            qos: !tables.qos.is_empty() || !tables.queue.is_empty(),
            ..Changes::default()
        };
        for (uuid, edit) in tables.root {
            edit_row(&mut self.root, uuid, edit);
        }
        for (uuid, edit) in tables.qos {
            edit_row(&mut self.qos, uuid, edit);
        }
        for (uuid, edit) in tables.queue {
            edit_row(&mut self.queues, uuid, edit);
        }
        // Parents before children, so that a child finds the parent that it has now. Its former
        // parent, if any, has changed too and is reported on its own account.
        let mut moved_ports = Vec::new();
        for (uuid, edit) in tables.bridge {
            self.edit_bridge(uuid, edit, &mut changes, &mut moved_ports);
        }
        for (uuid, edit) in tables.port {
            self.edit_port(uuid, edit, &mut changes);
        }
        let name_of_port = |uuid| self.ports.get(&uuid).map(|port| port.name.clone());
        (changes.ports).extend(moved_ports.into_iter().filter_map(name_of_port));

        for (uuid, edit) in tables.interface {
            // These only tell of the device, and nothing is planned from them.
            let is_status = |column: &&str| ["link_state", "mtu"].contains(column);
            let is_news = !matches!(&edit, Edit::Modify(it) if it.present.iter().all(is_status));
            if let Some(old) = self.interfaces.get(&uuid) {
                self.interface_names.remove(&old.name, uuid);
            }
            if let Some(new) = edit_row(&mut self.interfaces, uuid, edit) {
                self.interface_names.insert(&new.name, uuid);
            }
            if is_news {
                (changes.ports).extend(self.interface_ports.of(uuid).filter_map(name_of_port));
            }
        }
        for (uuid, edit) in tables.controller {
            edit_row(&mut self.controllers, uuid, edit);
            let owners = self.controller_bridges.of(uuid);
            let names = owners.filter_map(|owner| Some(self.bridges.get(&owner)?.name.clone()));
            changes.bridges.extend(names);
        }
        changes
    }

    fn reduce_to_delta(&self, tables: &mut Tables) {
        keep_differences(&self.root, &mut tables.root);
        keep_differences(&self.bridges, &mut tables.bridge);
        keep_differences(&self.ports, &mut tables.port);
        keep_differences(&self.interfaces, &mut tables.interface);
        keep_differences(&self.controllers, &mut tables.controller);
        keep_differences(&self.qos, &mut tables.qos);
        keep_differences(&self.queues, &mut tables.queue);
    }

    fn edit_bridge(
        &mut self,
        uuid: Uuid,
        edit: Edit<Bridge>,
        changes: &mut Changes,
        moved_ports: &mut Vec<Uuid>,
    ) {
        let old = self.bridges.get(&uuid);
        let ports = toggled(old, &edit, |bridge| &bridge.ports);
        self.port_bridges.toggle(&ports, uuid);
        moved_ports.extend(ports);
        let controllers = toggled(old, &edit, |bridge| &bridge.controller);
        self.controller_bridges.toggle(&controllers, uuid);

        let before = self.bridges.get_mut(&uuid).map(without_ports);
        if let Some(old) = &before {
            self.bridge_names.remove(&old.name, uuid);
        }
        let after = edit_row(&mut self.bridges, uuid, edit).map(without_ports);
        if let Some(new) = &after {
            self.bridge_names.insert(&new.name, uuid);
        }
        if before != after {
            let names = before.into_iter().chain(after).map(|bridge| bridge.name);
            changes.bridges.extend(names);
        }
    }

    fn edit_port(&mut self, uuid: Uuid, edit: Edit<Port>, changes: &mut Changes) {
        let old = self.ports.get(&uuid);
        let interfaces = toggled(old, &edit, |port| &port.interfaces);
        self.interface_ports.toggle(&interfaces, uuid);
        if let Some(old) = old {
            self.port_names.remove(&old.name, uuid);
            changes.ports.insert(old.name.clone());
            self.qos_ports.toggle(&old.qos.into_iter().collect(), uuid);
        }
        if let Some(new) = edit_row(&mut self.ports, uuid, edit) {
            self.port_names.insert(&new.name, uuid);
            changes.ports.insert(new.name.clone());
            self.qos_ports.toggle(&new.qos.into_iter().collect(), uuid);
        }
    }
}

/// Returns the row as it is afterwards.
fn edit_row<R: Row>(rows: &mut BTreeMap<Uuid, R>, uuid: Uuid, edit: Edit<R>) -> Option<&mut R> {
    match edit {
        Edit::Insert(columns) => drop(rows.insert(uuid, columns.values)),
        Edit::Modify(Columns { values, present }) => rows.get_mut(&uuid)?.patch(values, &present),
        Edit::Delete(()) => drop(rows.remove(&uuid)),
    }
    rows.get_mut(&uuid)
}

/// Drops the rows of a snapshot that are known already, and deletes those that it lacks.
fn keep_differences<R: Row>(rows: &BTreeMap<Uuid, R>, snapshot: &mut Edits<R>) {
    for (&uuid, old) in rows {
        match snapshot.get(&uuid) {
            Some(Edit::Insert(new)) if new.values == *old => drop(snapshot.remove(&uuid)),
            Some(_) => {}
            None => drop(snapshot.insert(uuid, Edit::Delete(()))),
        }
    }
}

/// The references that an edit adds to a column or removes from it.
fn toggled<R>(
    old: Option<&R>,
    edit: &Edit<R>,
    column: fn(&R) -> &BTreeSet<Uuid>,
) -> BTreeSet<Uuid> {
    match (old, edit) {
        (Some(old), Edit::Insert(new)) => column(old) ^ column(&new.values),
        (None, Edit::Insert(new)) | (Some(_), Edit::Modify(new)) => column(&new.values).clone(),
        (Some(old), Edit::Delete(())) => column(old).clone(),
        (None, _) => BTreeSet::new(),
    }
}

/// A copy whose cost does not grow with the number of ports.
fn without_ports(bridge: &mut Bridge) -> Bridge {
    let ports = std::mem::take(&mut bridge.ports);
    let copy = bridge.clone();
    bridge.ports = ports;
    copy
}
