//! The resources that this host needs: ports that are plugged here or bound here, and their networks,
//! security groups and QoS policies.

#[cfg(test)]
mod subnet_tests;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use crate::api::Filter;
use crate::counts::Counts;
use crate::policy::Policies;
use crate::qos::QosPolicies;
use crate::store::Store;
use crate::{
    Body, Known, Network, NetworkId, Object, Objects, PolicyChange, Port, PortId, QosPolicy,
    QosPolicyId, ResourceType, Snapshot, SubnetId,
};

/// A moment in the order of pushes and pulls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub(crate) u64);

/// What a pull asks about its ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Query {
    ById(ResourceType),
    /// The ports in these security groups.
    Members,
}

impl Query {
    /// Rules come first, since they are what revokes access.
    pub fn all() -> impl Iterator<Item = Self> {
        let mut kinds = ResourceType::ALL;
        kinds.sort_by_key(|&kind| kind != ResourceType::SecurityGroup);
        kinds.map(Self::ById).into_iter().chain([Self::Members])
    }

    pub fn answer_type(self) -> ResourceType {
        match self {
            Self::ById(kind) => kind,
            Self::Members => ResourceType::Port,
        }
    }

    pub fn filter(self, ids: Vec<Uuid>) -> Filter {
        match self {
            Self::ById(_) => Filter::Ids(ids),
            Self::Members => Filter::InGroups(ids),
        }
    }
}

/// A resource is unknown again once it is no longer kept.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Port(PortId, Known<Port>),
    Network(NetworkId, Known<Network>),
    Policy(PolicyChange),
    /// The rules of the port's own QoS policy, or else of its network's.
    Qos(PortId, Known<QosPolicy>),
    /// Something is needed, and only a pull will bring it.
    Missing(Query, Uuid),
}

pub struct Cache {
    host: String,
    clock: Stamp,
    open_pulls: BTreeSet<Stamp>,
    plugged: BTreeSet<PortId>,
    ports: Store<Port>,
    networks: Store<Network>,
    network_users: Counts<NetworkId>,
    /// Keeps none, and remembers recent deletions for the sake of ports that were read before them.
    deleted_subnets: Store<()>,
    policies: Option<Policies>,
    qos: Option<QosPolicies>,
    changes: Vec<Change>,
}

impl Cache {
    pub fn new(host: String, security_groups: bool) -> Self {
        Self {
            host,
            clock: Stamp::default(),
            open_pulls: BTreeSet::new(),
            plugged: BTreeSet::new(),
            ports: Store::default(),
            networks: Store::default(),
            network_users: Counts::default(),
            deleted_subnets: Store::default(),
            policies: security_groups.then(Policies::default),
            qos: None,
            changes: Vec::new(),
        }
    }

    /// Whether QoS policies are kept too.
    pub fn with_qos(self, qos: bool) -> Self {
        let qos = qos.then(QosPolicies::default);
        Self { qos, ..self }
    }

    /// The types whose pushes are needed.
    pub fn types(&self) -> Vec<ResourceType> {
        let is_needed = |kind: &ResourceType| match kind {
            ResourceType::Port | ResourceType::Network | ResourceType::Subnet => true,
            ResourceType::QosPolicy => self.qos.is_some(),
            _ => self.policies.is_some(),
        };
        ResourceType::ALL.into_iter().filter(is_needed).collect()
    }

    /// What changed since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        if let Some(policies) = &mut self.policies {
            policies.settle(&mut self.changes);
        }
        if let Some(qos) = &mut self.qos {
            qos.settle(&self.ports, &self.networks, &mut self.changes);
        }
        std::mem::take(&mut self.changes)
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
        if let Some(policies) = &mut self.policies {
            policies.remember_from(self.open_pulls.first().copied());
        }
    }

    pub fn port(&self, id: PortId) -> Option<&Port> {
        self.ports.get(id.0)?.value().map(|port| &**port)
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
        match query {
            Query::ById(ResourceType::Port) => self.ports.get(id).is_some(),
            Query::ById(ResourceType::Network) => self.networks.get(id).is_some(),
            Query::ById(ResourceType::QosPolicy) => {
                self.qos.iter().any(|qos| qos.store.get(id).is_some())
            }
            _ => self
                .policies
                .as_ref()
                .is_some_and(|policies| policies.keeps(query, id)),
        }
    }

    pub fn kept(&self) -> impl Iterator<Item = (Query, Uuid)> {
        let ports = self
            .ports
            .ids()
            .map(|id| (Query::ById(ResourceType::Port), id));
        let networks = self
            .networks
            .ids()
            .map(|id| (Query::ById(ResourceType::Network), id));
        let qos = self.qos.iter().flat_map(|qos| qos.store.ids());
        ports
            .chain(networks)
            .chain(qos.map(|id| (Query::ById(ResourceType::QosPolicy), id)))
            .chain(self.policies.iter().flat_map(Policies::kept))
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot {
            ports: self
                .ports
                .values()
                .map(|port| (port.id, port.clone()))
                .collect(),
            networks: self
                .networks
                .values()
                .map(|found| (found.id, found.clone()))
                .collect(),
            qos_policies: self.qos.iter().flat_map(QosPolicies::known).collect(),
            ..Snapshot::default()
        };
        self.policies
            .iter()
            .for_each(|policies| policies.copy_into(&mut snapshot));
        snapshot
    }

    /// Fills in something missing from `snapshot`, and returns whether it was there. Only for a
    /// cache that has heard nothing from the server, whose every word then outranks it.
    pub fn recall(&mut self, snapshot: &Snapshot, query: Query, id: Uuid) -> bool {
        let body = match (query, &mut self.policies) {
            (Query::ById(ResourceType::Port), _) => {
                let port = snapshot.ports.get(&PortId(id)).cloned();
                port.map(|port| Body::Port(Known::Is(port)))
            }
            (Query::ById(ResourceType::Network), _) => {
                let network = snapshot.networks.get(&NetworkId(id)).cloned();
                network.map(|network| Body::Network(Known::Is(network)))
            }
            (Query::ById(ResourceType::QosPolicy), _) => {
                let policy = snapshot.qos_policies.get(&QosPolicyId(id)).cloned();
                policy.map(|policy| Body::QosPolicy(Known::Is(policy)))
            }
            (_, Some(policies)) => {
                return policies
                    .recall(snapshot, query, id, &mut self.changes)
                    .is_some();
            }
            (_, None) => None,
        };
        let Some(body) = body else { return false };
        let object = Object {
            body,
            ..Object::absent(query.answer_type(), id)
        };
        self.take_pulled(object, Stamp::default());
        true
    }

    /// The ports whose wiring depends on any of `resources`.
    pub fn ports_needing(&self, resources: &BTreeSet<(Query, Uuid)>) -> BTreeSet<PortId> {
        let ports = self.ports.values().filter(|port| {
            let own = [
                (Query::ById(ResourceType::Port), port.id.0),
                (Query::ById(ResourceType::Network), port.network.0),
            ];
            let policy = self
                .policies
                .iter()
                .flat_map(|policies| policies.needs_of(port.id));
            let qos = self.qos.iter().filter_map(|qos| qos.of_port(port.id));
            let qos = qos.map(|id| (Query::ById(ResourceType::QosPolicy), id.0));
            policy
                .chain(own)
                .chain(qos)
                .any(|need| resources.contains(&need))
        });
        ports.map(|port| port.id).collect()
    }

    pub fn set_plugged(&mut self, id: PortId, plugged: bool) {
        if !plugged {
            self.plugged.remove(&id);
            return self.edit_port(id, |_| false);
        }
        self.plugged.insert(id);
        // A port that was absent is asked for again: the push of its creation may have been lost.
        if self.ports.keep(id.0) || self.ports.get(id.0) == Some(&Known::Absent) {
            self.changes
                .push(Change::Missing(Query::ById(ResourceType::Port), id.0));
        }
    }

    /// Has a port pulled, which is then kept if it is bound here. Returns whether it is new.
    pub fn look_up(&mut self, id: PortId) -> bool {
        let is_new = self.ports.keep(id.0);
        if is_new {
            self.changes
                .push(Change::Missing(Query::ById(ResourceType::Port), id.0));
        }
        is_new
    }

    pub fn pushed(&mut self, objects: Objects) {
        for mut object in objects.0 {
            let now = self.tick();
            self.drop_deleted_addresses(&mut object, Stamp::default());
            if let Some(policies) = &mut self.policies {
                policies.pushed(&object, now, &mut self.changes);
            }
            let Object {
                id, revision, body, ..
            } = object;
            match body {
                Body::Port(port) => {
                    // Neutron binds a port before Nova plugs it, so all that it needs can be fetched early.
                    let coming = port.value().is_some_and(|port| port.concerns(&self.host));
                    if coming && !self.ports.is_late(id, revision) {
                        self.ports.keep(id);
                    }
                    self.edit_port(PortId(id), |ports| ports.pushed(id, revision, port, now));
                }
                Body::Network(network) => {
                    self.edit_network(id, |networks| networks.pushed(id, revision, network, now))
                }
                Body::Subnet(Known::Absent) => self.subnet_deleted(SubnetId(id), now),
                Body::QosPolicy(policy) => {
                    self.edit_qos(id, |store| store.pushed(id, revision, policy, now))
                }
                _ => {}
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
        match (query, &mut self.policies) {
            (Query::Members, Some(policies)) => {
                policies.members_pulled(asked, sent, &objects.0, &mut self.changes)
            }
            (Query::Members, None) => {}
            (Query::ById(kind), _) => {
                let mut answers: BTreeMap<_, _> = objects
                    .0
                    .into_iter()
                    .map(|object| (object.id, object))
                    .collect();
                for &id in asked {
                    self.take_pulled(
                        answers
                            .remove(&id)
                            .unwrap_or_else(|| Object::absent(kind, id)),
                        sent,
                    );
                }
            }
        }
        self.abandon_pull(sent);
    }

    fn take_pulled(&mut self, object: Object, sent: Stamp) {
        if let Some(policies) = &mut self.policies {
            policies.pulled(&object, sent, &mut self.changes);
        }
        let Object {
            id, revision, body, ..
        } = object;
        match body {
            Body::Port(port) => {
                self.edit_port(PortId(id), |ports| ports.pulled(id, revision, port, sent))
            }
            Body::Network(network) => {
                self.edit_network(id, |networks| networks.pulled(id, revision, network, sent))
            }
            Body::QosPolicy(policy) => {
                self.edit_qos(id, |store| store.pulled(id, revision, policy, sent))
            }
            _ => {}
        }
    }

    fn edit_qos(&mut self, id: Uuid, edit: impl FnOnce(&mut Store<QosPolicy>) -> bool) {
        if let Some(qos) = &mut self.qos {
            qos.edit(id, edit);
        }
    }

    fn edit_network(&mut self, id: Uuid, edit: impl FnOnce(&mut Store<Network>) -> bool) {
        if edit(&mut self.networks) {
            let network = self.networks.get(id).cloned().unwrap_or(Known::Unknown);
            self.changes.push(Change::Network(NetworkId(id), network));
            if let Some(qos) = &mut self.qos {
                let ports = self.ports.values().filter(|port| port.network.0 == id);
                ports.for_each(|port| qos.touch(port.id));
            }
        }
    }

    /// Runs `edit`, which says whether it stored a value, then drops the port if it is not needed.
    fn edit_port(&mut self, id: PortId, edit: impl FnOnce(&mut Store<Port>) -> bool) {
        let network_before = self.port(id).map(|port| port.network);
        let mut changed = edit(&mut self.ports);
        let bound_here = self.port(id).is_some_and(|port| port.concerns(&self.host));
        if !bound_here && !self.plugged.contains(&id) && self.ports.get(id.0).is_some() {
            self.ports.forget(id.0);
            changed = true;
        }
        if !changed {
            return;
        }
        let port = self.ports.get(id.0).cloned().unwrap_or(Known::Unknown);
        self.changes.push(Change::Port(id, port.clone()));
        if let Some(qos) = &mut self.qos {
            qos.touch(id);
        }
        if let Some(policies) = &mut self.policies {
            let none = BTreeSet::new();
            let groups = port.value().map(|port| {
                if port.is_filtered() {
                    &port.security_groups
                } else {
                    &none
                }
            });
            policies.set_port(id, groups, &mut self.changes);
        }
        if let Some(network) = port.value().map(|port| port.network)
            && self.network_users.add(network)
        {
            self.networks.keep(network.0);
            self.changes.push(Change::Missing(
                Query::ById(ResourceType::Network),
                network.0,
            ));
        }
        if let Some(network) = network_before.filter(|&network| self.network_users.remove(network))
        {
            self.networks.forget(network.0);
            self.changes.push(Change::Network(network, Known::Unknown));
        }
    }
}
