//! The edits that bring policing and queues to the plan. What is already so is not written.

use std::collections::{BTreeMap, BTreeSet};

use model::Limit;
use ovsdb::{Port, Qos, Queue, Reference, Replica, Transaction, Uuid};
use plan::{BridgeId, Config, MeterIds, PortLimits, Shaping};

use super::qos_layout as layout;
use crate::support::ovsdb_rows::sole_interface;

pub(super) struct QosEditor<'a> {
    replica: &'a Replica,
    transaction: &'a mut Transaction,
    edited: bool,
}

impl<'a> QosEditor<'a> {
    pub fn new(replica: &'a Replica, transaction: &'a mut Transaction) -> Self {
        Self {
            replica,
            transaction,
            edited: false,
        }
    }

    pub fn has_edited(&self) -> bool {
        self.edited
    }

    fn edit(&mut self) -> &mut Transaction {
        self.edited = true;
        self.transaction
    }

    pub fn port(&mut self, name: &str, limits: &PortLimits) {
        let Some((uuid, port)) = self.replica.port_named(name) else {
            return;
        };
        let Some((interface_uuid, interface)) = sole_interface(self.replica, port) else {
            return;
        };
        let (rate, burst) = limits.egress.map_or((0, 0), |limit| {
            (limit.rate.get().into(), layout::policer_burst(limit).into())
        });
        if (interface.policing_rate, interface.policing_burst) != (rate, burst) {
            self.edit().set_policing(interface_uuid, rate, burst);
        }

        let recorded = || (port.other_config.iter()).filter(|(key, _)| MeterIds::is_key(key));
        if !recorded().eq(&limits.meter_keys) {
            let stale = recorded().map(|(key, _)| key);
            (self.edit()).edit_port_other_config(uuid, &limits.meter_keys, stale);
        }
        self.limit_ingress(uuid, port, &interface.kind, limits.ingress);
    }

    fn limit_ingress(&mut self, uuid: Uuid, port: &Port, kind: &str, limit: Option<Limit>) {
        let found = self.qos_of(port);
        let Some(limit) = limit else {
            if found.is_some_and(|(_, qos)| layout::is_limit(qos)) {
                self.edit().set_port_qos(uuid, None);
            }
            return;
        };
        let found = found.filter(|(_, qos)| layout::is_limit_of(qos, &port.name));
        let (qos, queue) = layout::limit(&port.name, kind, limit);
        let queues = queue.map(|queue| (0, self.put_queue(found, 0, &queue)));
        let row = self.put_qos(found, &qos, &queues.into_iter().collect());
        self.attach(uuid, &row);
    }

    /// One row holds every guarantee, and is on the uplinks of the bridges that have any.
    pub fn uplinks<'s>(&mut self, config: &Config, wanted: impl Iterator<Item = &'s Shaping>) {
        let (mut guarantees, mut held) = (Vec::new(), BTreeSet::new());
        for shaping in wanted {
            match shaping {
                Shaping::AsFound(port) => held.extend(*port),
                Shaping::Limits(limits) => guarantees.extend(limits.guarantee),
            }
        }
        let replica = self.replica;
        let rows = replica.qos_rows().filter(|(_, qos)| layout::is_uplink(qos));
        let users: BTreeMap<_, _> = rows
            .flat_map(|row| replica.ports_with_qos(row.0).map(move |port| (port, row)))
            .collect();
        let found = users.values().next().copied();

        let is_held = |&queue: &Uuid| {
            let port = replica.queue(queue).and_then(layout::guaranteed_port);
            port.is_some_and(|port| held.contains(&port))
        };
        let mut queues: BTreeMap<_, _> = (found.iter().flat_map(|(_, qos)| &qos.queues))
            .filter(|(_, queue)| is_held(queue))
            .map(|(&number, &queue)| (number, queue.into()))
            .collect();
        // Nothing says which bridge a held queue is for.
        let mut uplinks: BTreeSet<_> = if queues.is_empty() {
            BTreeSet::new()
        } else {
            users.keys().copied().collect()
        };
        for bridge in BTreeSet::from_iter(guarantees.iter().map(|guarantee| guarantee.bridge)) {
            uplinks.extend(uplinks_of(replica, config, bridge));
        }
        for &port in users.keys().filter(|port| !uplinks.contains(port)) {
            self.edit().set_port_qos(port, None);
        }
        if uplinks.is_empty() {
            return;
        }
        for guarantee in &guarantees {
            let number = guarantee.queue.into();
            let queue = self.put_queue(found, number, &layout::guarantee(guarantee));
            queues.insert(number, queue);
        }
        let row = self.put_qos(found, &layout::uplink(found.map(|(_, qos)| qos)), &queues);
        uplinks.into_iter().for_each(|port| self.attach(port, &row));
    }

    /// OVSDB keeps these rows when their port goes, and the stock agent leaves some at each restart.
    /// No other edit takes up a row that nothing refers to.
    pub fn delete_orphans(&mut self) {
        let replica = self.replica;
        let mut used: BTreeSet<&Uuid> = BTreeSet::new();
        for (uuid, qos) in replica.qos_rows() {
            let is_an_agents = layout::is_limit(qos) || layout::is_uplink(qos);
            if is_an_agents && replica.ports_with_qos(uuid).next().is_none() {
                self.edit().delete_qos(uuid);
            } else {
                used.extend(qos.queues.values());
            }
        }
        for (uuid, queue) in replica.queues() {
            if layout::is_an_agents(queue) && !used.contains(&uuid) {
                self.edit().delete_queue(uuid);
            }
        }
    }

    fn qos_of(&self, port: &Port) -> Option<(Uuid, &'a Qos)> {
        Some((port.qos?, self.replica.qos(port.qos?)?))
    }

    fn attach(&mut self, port: Uuid, row: &Reference) {
        let found = self.replica.port(port).and_then(|port| port.qos);
        if found.map(Reference::from).as_ref() != Some(row) {
            self.edit().set_port_qos(port, Some(row));
        }
    }

    /// Changes the queue that `parent` has under `number` if it is the same port's, or makes one.
    fn put_queue(&mut self, parent: Option<(Uuid, &Qos)>, number: i64, queue: &Queue) -> Reference {
        let found = parent
            .and_then(|(_, qos)| qos.queues.get(&number))
            .and_then(|&uuid| Some((uuid, self.replica.queue(uuid)?)))
            .filter(|(_, found)| layout::user(found) == layout::user(queue));
        match found {
            Some((uuid, found)) if found == queue => uuid.into(),
            _ => self.edit().put_queue(found.map(|(uuid, _)| uuid), queue),
        }
    }

    fn put_qos(
        &mut self,
        found: Option<(Uuid, &Qos)>,
        qos: &Qos,
        queues: &BTreeMap<i64, Reference>,
    ) -> Reference {
        let is_right = |found: &Qos| {
            let found_queues =
                (found.queues.iter()).map(|(&number, &queue)| (number, queue.into()));
            (&found.kind, &found.other_config, &found.external_ids)
                == (&qos.kind, &qos.other_config, &qos.external_ids)
                && BTreeMap::from_iter(found_queues) == *queues
        };
        match found {
            Some((uuid, found)) if is_right(found) => uuid.into(),
            _ => (self.edit()).put_qos(found.map(|(uuid, _)| uuid), qos, queues),
        }
    }
}

/// The bridge's network devices and bonds of them, but for a veth to the integration bridge.
pub(super) fn uplinks_of(replica: &Replica, config: &Config, bridge: BridgeId) -> Vec<Uuid> {
    let is_device = |&interface: &Uuid| {
        let interface = replica.interface(interface);
        interface.is_some_and(|interface| matches!(interface.kind.as_str(), "" | "system"))
    };
    let is_uplink = |port: &Port| {
        !port.name.starts_with(plan::PHYSICAL_PREFIX) && port.interfaces.iter().all(is_device)
    };
    let bridge = (config.bridge_name(bridge)).and_then(|name| replica.bridge_named(name));
    let ports = bridge.iter().flat_map(|(_, bridge)| &bridge.ports).copied();
    ports
        .filter(|&port| replica.port(port).is_some_and(is_uplink))
        .collect()
}
