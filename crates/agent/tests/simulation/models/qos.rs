//! Neutron's QoS policies.

use model::Uuid;
use neutron::ResourceType;
use serde_json::{Value, json};

use super::cloud::{self, Cloud, Port};
use super::server::Server;

/// In kilobits or thousands of packets. A burst of 0 is none.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub rate: u32,
    pub burst: u32,
}

/// The limits of one of the guest's directions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub bandwidth: Option<Limit>,
    pub packets: Option<Limit>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct QosPolicy {
    pub egress: Limits,
    pub ingress: Limits,
    pub dscp: Option<u8>,
    pub minimum_kbps: Option<u32>,
    pub revision: u64,
}

pub fn policy_id(number: u64) -> Uuid {
    super::uuid(0x7, number)
}

impl Cloud {
    /// A network's policy spares Neutron's own ports.
    pub fn qos_of(&self, port: &Port) -> QosPolicy {
        let number = match port.qos_policy {
            None if port.is_guest => self.networks[port.network].qos_policy,
            own => own,
        };
        number.map_or_else(QosPolicy::default, |number| self.qos_policies[&number])
    }

    pub fn qos_policy_object(&self, number: u64) -> Value {
        let policy = self.qos_policies[&number];
        let mut rules = Vec::new();
        let mut add = |name: &str, data: Value| {
            rules.push(json!({"versioned_object.name": name, "versioned_object.data": data}));
        };
        for (direction, limits) in [("egress", policy.egress), ("ingress", policy.ingress)] {
            if let Some(Limit { rate, burst }) = limits.bandwidth {
                let data =
                    json!({"direction": direction, "max_kbps": rate, "max_burst_kbps": burst});
                add("QosBandwidthLimitRule", data);
            }
            if let Some(Limit { rate, burst }) = limits.packets {
                let data =
                    json!({"direction": direction, "max_kpps": rate, "max_burst_kpps": burst});
                add("QosPacketRateLimitRule", data);
            }
        }
        if let Some(mark) = policy.dscp {
            add("QosDscpMarkingRule", json!({"dscp_mark": mark}));
        }
        if let Some(kbps) = policy.minimum_kbps {
            let data = json!({"direction": "egress", "min_kbps": kbps});
            add("QosMinimumBandwidthRule", data);
        }
        let data =
            json!({"id": policy_id(number), "revision_number": policy.revision, "rules": rules});
        cloud::object(ResourceType::QosPolicy, data)
    }
}

impl Server {
    /// A policy is not pushed until it changes.
    pub fn create_qos_policy(&mut self, policy: QosPolicy) {
        let number = self.next_number();
        tracing::info!("the server has QoS policy {number}: {policy:?}");
        self.cloud.qos_policies.insert(number, policy);
    }

    pub fn edit_qos_policy(&mut self, number: u64, edit: impl FnOnce(&mut QosPolicy)) {
        let policy = self.cloud.qos_policies.get_mut(&number).unwrap();
        edit(policy);
        policy.revision += 1;
        tracing::info!("the server has QoS policy {number}: {policy:?}");
        let object = self.cloud.qos_policy_object(number);
        self.push(ResourceType::QosPolicy, "updated", object);
    }

    pub fn set_network_qos(&mut self, network: usize, policy: Option<u64>) {
        tracing::info!("network {network} has QoS policy {policy:?}");
        self.cloud.networks[network].qos_policy = policy;
        self.push_network(network);
    }

    /// Only a policy that nothing uses can be deleted, so it is taken off its users first.
    pub fn delete_qos_policy(&mut self, number: u64) {
        for port in Vec::from_iter(self.cloud.ports.keys().copied()) {
            self.edit_port(port, |port| {
                port.qos_policy.take_if(|own| *own == number);
            });
        }
        for network in 0..self.cloud.networks.len() {
            if self.cloud.networks[network].qos_policy == Some(number) {
                self.set_network_qos(network, None);
            }
        }
        tracing::info!("the server deletes QoS policy {number}");
        self.cloud.qos_policies.remove(&number);
        let kind = ResourceType::QosPolicy;
        self.push(kind, "deleted", cloud::tombstone(kind, policy_id(number)));
    }
}
