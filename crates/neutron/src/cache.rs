//! The resources that this host needs: ports that are plugged here or bound here, and their networks,
//! security groups and QoS policies.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use crate::api::Filter;
use crate::counts::Counts;
use crate::policy::Policies;
use crate::qos::QosPolicies;
use crate::store::Store;
use crate::{
    Body, Known, Network, NetworkId, Object, Objects, PolicyChange, Port, PortId, QosPolicy,
    QosPolicyId, ResourceType, Snapshot,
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
            ResourceType::Port | ResourceType::Network => true,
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
        for object in objects.0 {
            let now = self.tick();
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
                Body::QosPolicy(policy) => {
                    self.edit_qos(id, |store| store.pushed(id, revision, policy, now))
                }
                _ => {}
            }
        }
    }

    /// Takes the answer to a pull about `asked`. What it leaves out does not exist.
    pub fn pulled(&mut self, query: Query, asked: &[Uuid], sent: Stamp, objects: Objects) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Binding, MacAddr, Version};

    const PORT: Uuid = Uuid::from_u128(1);
    const NETWORK: Uuid = Uuid::from_u128(2);

    fn bound_to(host: &str, revision: u64) -> Objects {
        let port = Port {
            id: PortId(PORT),
            network: NetworkId(NETWORK),
            mac: MacAddr::nil(),
            admin_state_up: true,
            active: false,
            device_owner: "compute:nova".into(),
            fixed_ips: vec![],
            address_pairs: vec![],
            port_security: true,
            security_groups: BTreeSet::new(),
            qos_policy: None,
            bindings: vec![Binding {
                host: host.into(),
                active: true,
                migrating_to: None,
                vif_type: crate::VifType::Ovs,
            }],
            levels: vec![],
            tx_steering: None,
        };
        let body = Body::Port(Known::Is(port.into()));
        Objects(vec![Object {
            id: PORT,
            version: Version(1, 11),
            revision,
            body,
        }])
    }

    #[test]
    fn a_binding_here_fetches_the_network_before_the_plug() {
        let mut cache = Cache::new("here".into(), false);
        cache.pushed(bound_to("here", 1));
        assert!(cache.take_changes().contains(&Change::Missing(
            Query::ById(ResourceType::Network),
            NETWORK
        )));
        cache.set_plugged(PortId(PORT), true);
        assert_eq!(cache.take_changes(), []);
    }

    #[test]
    fn nothing_is_kept_of_a_port_that_moved_away() {
        let mut cache = Cache::new("here".into(), false);
        cache.pushed(bound_to("here", 1));
        cache.set_plugged(PortId(PORT), true);
        cache.pushed(bound_to("there", 3));
        assert_eq!(cache.kept().count(), 2, "it is still plugged");
        cache.set_plugged(PortId(PORT), false);
        cache.pushed(bound_to("here", 2));
        assert_eq!(
            cache.kept().count(),
            0,
            "a late push must not bring it back"
        );
    }

    #[test]
    fn absent_from_a_pull_means_deleted() {
        let mut cache = Cache::new("here".into(), false);
        cache.pushed(bound_to("here", 1));
        cache.set_plugged(PortId(PORT), true);
        cache.take_changes();
        let sent = cache.begin_pull();
        cache.pulled(
            Query::ById(ResourceType::Port),
            &[PORT],
            sent,
            Objects::default(),
        );
        assert_eq!(
            cache.take_changes()[0],
            Change::Port(PortId(PORT), Known::Absent)
        );
    }
}
