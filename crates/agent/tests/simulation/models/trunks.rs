//! Neutron's trunk plug-in.

use std::collections::BTreeMap;

use model::Uuid;
use neutron::trunk::{Request, Status};
use serde_json::{Value, json};

use super::cloud::{Cloud, Host, Migration, Port, child};
use super::server::Server;

pub const TOPICS: [&str; 2] = ["neutron-vo-Trunk-1.1", "neutron-vo-SubPort-1.0"];

#[derive(Clone, Debug)]
pub struct Trunk {
    pub id: Uuid,
    pub parent: u64,
    /// The guest's tag for each.
    pub subports: BTreeMap<u64, u16>,
    pub status: Status,
}

impl Trunk {
    pub fn bridge(&self) -> String {
        format!("tbr-{:.10}", self.id.to_string())
    }

    fn subport_object(&self, port: u64, tag: u16) -> Value {
        child(json!({
            "trunk_id": self.id,
            "port_id": super::uuid(0xa, port),
            "segmentation_type": "vlan",
            "segmentation_id": tag,
        }))
    }

    fn object(&self) -> Value {
        let subports = (self.subports.iter()).map(|(&port, &tag)| self.subport_object(port, tag));
        child(json!({
            "id": self.id,
            "port_id": super::uuid(0xa, self.parent),
            "status": self.status,
            "sub_ports": Vec::from_iter(subports),
        }))
    }
}

impl Cloud {
    /// The trunk that a port is the parent or a subport of.
    pub fn trunk_of(&self, port: u64) -> Option<&Trunk> {
        let mut trunks = self.trunks.values();
        trunks.find(|trunk| trunk.parent == port || trunk.subports.contains_key(&port))
    }
}

impl Server {
    pub fn create_trunk(&mut self, parent: u64) {
        let trunk = Trunk {
            id: super::uuid(0x8, self.next_number()),
            parent,
            subports: BTreeMap::new(),
            status: Status::Down,
        };
        tracing::info!("the server has {trunk:?}");
        let object = trunk.object();
        self.cloud.trunks.insert(parent, trunk);
        self.push_on(TOPICS[0].into(), "created", object);
    }

    pub fn delete_trunk(&mut self, parent: u64) {
        if let Some(trunk) = self.cloud.trunks.remove(&parent) {
            tracing::info!("the server deletes {trunk:?}");
            self.push_on(TOPICS[0].into(), "deleted", trunk.object());
        }
    }

    pub fn add_subport(&mut self, parent: u64, port: u64, tag: u16) {
        let trunk = self.cloud.trunks.get_mut(&parent).unwrap();
        trunk.subports.insert(port, tag);
        trunk.status = Status::Down;
        tracing::info!("the server has {trunk:?}");
        let object = trunk.subport_object(port, tag);
        self.push_on(TOPICS[1].into(), "created", object);
    }

    /// The port keeps its binding.
    pub fn remove_subport(&mut self, parent: u64, port: u64) {
        let trunk = self.cloud.trunks.get_mut(&parent).unwrap();
        let tag = trunk.subports.remove(&port).unwrap();
        trunk.status = Status::Down;
        tracing::info!("the server has {trunk:?}");
        let object = trunk.subport_object(port, tag);
        self.push_on(TOPICS[1].into(), "deleted", object);
    }

    /// A change of status is not pushed.
    pub(super) fn set_trunk_status(&mut self, parent: u64, status: Status) {
        if let Some(trunk) = self.cloud.trunks.get_mut(&parent) {
            tracing::info!("the trunk of port {parent} is {status:?}");
            trunk.status = status;
        }
    }

    pub(super) fn answer_about_trunks(&mut self, request: &Request) -> Value {
        let parent_of = |id: Uuid| {
            let mut trunks = self.cloud.trunks.values();
            trunks
                .find(|trunk| trunk.id == id)
                .map(|trunk| trunk.parent)
        };
        match request {
            Request::Pull(parents) => {
                let numbers = parents.iter().map(|id| id.0.as_u64_pair().1);
                let trunks = numbers.filter_map(|parent| self.cloud.trunks.get(&parent));
                trunks.map(Trunk::object).collect()
            }
            Request::SetStatus(trunk, status) => {
                if let Some(parent) = parent_of(trunk.0) {
                    self.set_trunk_status(parent, *status);
                }
                Value::Null
            }
            Request::Bind(trunk, ports) => {
                let Some(parent) = parent_of(trunk.0) else {
                    return json!({});
                };
                self.set_trunk_status(parent, Status::Build);
                let host = subports_host(&self.cloud.ports[&parent]);
                for id in ports {
                    self.edit_port(id.0.as_u64_pair().1, |port| port.host = host);
                }
                let bound = ports.iter().map(|id| json!({"id": id}));
                json!({trunk.0.to_string(): Vec::from_iter(bound)})
            }
        }
    }
}

/// While the parent migrates, its subports are bound to the target, whoever asks.
fn subports_host(parent: &Port) -> Option<Host> {
    match parent.migration {
        Some(Migration::To(target)) => Some(target),
        _ => parent.host,
    }
}
