//! What an operator's command asks the server. These calls only read.

use std::net::IpAddr;
use std::sync::Arc;

use model::{Known, MacAddr, NetworkId, Port, PortId, Subnet};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::call::{Call, PLUGIN_TOPIC};
use super::child::Child;
use super::object::{Body, Objects};
use super::resource_type::ResourceType;
use crate::kinds::subnet::WireSubnet;

/// A call, and how to read its answer.
pub struct Lookup<T> {
    pub call: Call,
    pub read: fn(&RawValue) -> serde_json::Result<T>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PortFilter<'a> {
    Id(&'a [PortId]),
    Name([&'a str; 1]),
    DeviceId([&'a str; 1]),
    MacAddress([String; 1]),
    NetworkId([NetworkId; 1]),
}

/// An Open vSwitch agent, as it last reported itself.
#[derive(Clone, Debug, Deserialize)]
pub struct Agent {
    pub host: String,
    #[serde(deserialize_with = "json_in_string")]
    configurations: Value,
}

/// One agent's bad report must not hide the others.
fn json_in_string<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    let text = String::deserialize(deserializer)?;
    Ok(serde_json::from_str(&text).unwrap_or_default())
}

impl PortFilter<'_> {
    pub fn mac(mac: MacAddr) -> Self {
        Self::MacAddress([mac.to_string().to_lowercase()])
    }
}

impl Agent {
    pub fn has_extension(&self, name: &str) -> bool {
        let names = self.configurations["extensions"].as_array();
        names.is_some_and(|names| names.iter().any(|it| it == name))
    }

    pub fn tunnel_address(&self) -> Option<IpAddr> {
        self.configurations["tunneling_ip"].as_str()?.parse().ok()
    }

    /// `None` unless it is Ferrule.
    pub fn ferrule_version(&self) -> Option<&str> {
        let version = self.configurations["implementation_version"].as_str();
        version.filter(|_| self.configurations["implementation"] == "ferrule")
    }
}

fn call(version: &'static str, method: &'static str, args: Value) -> Call {
    Call {
        topic: PLUGIN_TOPIC,
        namespace: None,
        version,
        method,
        args,
        timeout: None,
    }
}

fn pull(kind: &str, filter: impl Serialize) -> Call {
    let args = json!({"resource_type": kind, "version": null, "filter_kwargs": filter});
    call("1.1", "bulk_pull", args)
}

fn data<T: DeserializeOwned>(reply: &RawValue) -> serde_json::Result<Vec<T>> {
    let objects: Vec<Child<T>> = serde_json::from_str(reply.get())?;
    Ok(objects.into_iter().map(|it| it.data).collect())
}

fn read_ports(reply: &RawValue) -> serde_json::Result<Vec<Arc<Port>>> {
    let objects = Objects::read(ResourceType::Port, reply)?.0.into_iter();
    let ports = objects.filter_map(|object| match object.body {
        Body::Port(Known::Is(port)) => Some(port),
        _ => None,
    });
    Ok(ports.collect())
}

pub fn ports(filter: PortFilter<'_>) -> Lookup<Vec<Arc<Port>>> {
    Lookup {
        call: pull("Port", filter),
        read: read_ports,
    }
}

pub fn dhcp_ports(network: NetworkId) -> Lookup<Vec<Arc<Port>>> {
    let filter = json!({"network_id": [network], "device_owner": [model::DeviceOwner::DHCP]});
    Lookup {
        call: pull("Port", filter),
        read: read_ports,
    }
}

/// A pull cannot filter by address, but the call that the metadata agent makes can.
pub fn ports_with_address(address: IpAddr, network: Option<NetworkId>) -> Lookup<Vec<PortId>> {
    #[derive(Deserialize)]
    struct Found {
        id: PortId,
    }
    let mut filters = json!({"fixed_ips": {"ip_address": [address]}});
    if let Some(network) = network {
        filters["network_id"] = json!([network]);
    }
    Lookup {
        call: call("1.0", "get_ports", json!({"filters": filters})),
        read: |reply| {
            let found: Vec<Found> = serde_json::from_str(reply.get())?;
            Ok(found.into_iter().map(|it| it.id).collect())
        },
    }
}

pub fn subnets(network: NetworkId) -> Lookup<Vec<Subnet>> {
    Lookup {
        call: pull("Subnet", json!({"network_id": [network]})),
        read: |reply| {
            Ok(data::<WireSubnet>(reply)?
                .into_iter()
                .map(Subnet::from)
                .collect())
        },
    }
}

/// That of one host, or all.
pub fn agents(host: Option<&str>) -> Lookup<Vec<Agent>> {
    let mut filter = json!({"agent_type": ["Open vSwitch agent"]});
    if let Some(host) = host {
        filter["host"] = json!([host]);
    }
    Lookup {
        call: pull("Agent", filter),
        read: data,
    }
}
