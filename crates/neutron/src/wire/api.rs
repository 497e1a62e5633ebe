//! The calls that an agent makes, and their answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use model::{NetworkId, PortId, TunnelType};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::call::{Call, PLUGIN_TOPIC};
use super::host_mac::HostMac;
use super::object::Objects;
use super::placement::Placement;
use super::resource_type::{ResourceType, Version};
use super::{taas, trunk};

const REPORTS_TOPIC: &str = "q-reports-plugin";

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    ReportState(Box<StateReport>),
    /// Without a version, the answer is in the server's own.
    Pull {
        kind: ResourceType,
        version: Option<Version>,
        filter: Filter,
    },
    UpdateDevices {
        up: Vec<PortId>,
        down: Vec<PortId>,
        refresh_tunnels: bool,
    },
    TunnelSync {
        kind: TunnelType,
        address: IpAddr,
    },
    Trunk(trunk::Request),
    Taas(taas::Request),
    /// Every host's MAC for distributed routing.
    HostMacs,
    /// This host's. If it has none, the server makes one and tells every agent.
    OwnHostMac,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Filter {
    Ids(Vec<Uuid>),
    /// Those with one of the ids in this field.
    By(&'static str, Vec<Uuid>),
    InGroups(Vec<Uuid>),
    LogsOfGroups,
    ActiveOnNetwork(NetworkId),
    DownOnNetwork(NetworkId),
    /// The active ports that have a binding on the asking host. Only their ids can be relied on.
    ActiveOnHost,
    /// The same, whatever their status.
    OnHost,
    /// The networks with one of these segmentation ids. An old server answers with all networks.
    SegmentationIds(Vec<u32>),
}

/// An agent's tunnel address.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub host: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StateReport {
    pub configurations: Configurations,
    pub starting: bool,
    /// Left empty, the server keeps the versions that it has.
    pub versions: BTreeMap<ResourceType, Version>,
    pub timeout: Duration,
}

/// What the server's mechanism drivers read to bind ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Configurations {
    pub bridge_mappings: BTreeMap<String, String>,
    pub integration_bridge: String,
    pub tunnel_types: Vec<TunnelType>,
    pub tunneling_ip: Option<IpAddr>,
    pub l2_population: bool,
    pub arp_responder_enabled: bool,
    pub enable_distributed_routing: bool,
    pub in_distributed_mode: bool,
    pub log_agent_heartbeats: bool,
    pub extensions: Vec<String>,
    pub datapath_type: String,
    pub ovs_capabilities: Capabilities,
    pub vhostuser_socket_dir: String,
    pub ovs_hybrid_plug: bool,
    pub baremetal_smartnic: bool,
    pub devices: usize,
    /// For operators. The server only stores these two.
    pub implementation: &'static str,
    pub implementation_version: &'static str,
    #[serde(flatten)]
    pub placement: Placement,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Capabilities {
    pub datapath_types: BTreeSet<String>,
    pub iface_types: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, strum::EnumTryAs)]
pub enum Reply {
    /// `None` if the server discarded the report as older than its own start.
    State(Option<AgentStatus>),
    Objects(Objects),
    /// The ports whose status the server failed to set.
    FailedDevices(BTreeSet<PortId>),
    /// Every endpoint of the type, this host's too.
    Tunnels(Vec<Endpoint>),
    Trunk(trunk::Reply),
    /// From a method that returns nothing.
    Done,
    HostMacs(Vec<HostMac>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AgentStatus {
    New,
    Alive,
    Revived,
}

impl Request {
    pub fn method(&self) -> &'static str {
        match self {
            Self::ReportState(_) => "report_state",
            Self::Pull { .. } => "bulk_pull",
            Self::UpdateDevices { .. } => "update_device_list",
            Self::TunnelSync { .. } => "tunnel_sync",
            Self::Trunk(request) => request.method(),
            Self::Taas(request) => request.method(),
            Self::HostMacs => "get_dvr_mac_address_list",
            Self::OwnHostMac => "get_dvr_mac_address_by_host",
        }
    }

    /// The host whose agent is called, if the server is not.
    pub fn addressee(&self) -> Option<&str> {
        match self {
            Self::Taas(taas::Request::HandOver { host, .. }) => Some(host),
            _ => None,
        }
    }

    /// The call for the agent on `host`, in API versions that servers 21 to 29 all serve. A state
    /// report carries `now`, and `random` for the logs of both ends to name it by.
    pub fn to_call(&self, host: &str, now: Timestamp, random: Uuid) -> Call {
        let (mut topic, mut timeout) = (PLUGIN_TOPIC, None);
        let (version, args) = match self {
            Self::Trunk(request) => return request.to_call(),
            Self::Taas(request) => return request.to_call(host),
            Self::ReportState(report) => {
                topic = REPORTS_TOPIC;
                timeout = Some(report.timeout);
                ("1.2", report.to_args(host, now, random))
            }
            Self::Pull {
                kind,
                version,
                filter,
            } => {
                let filter = match filter {
                    Filter::Ids(ids) => json!({"id": ids}),
                    Filter::By(field, ids) => json!({*field: ids}),
                    Filter::InGroups(ids) => json!({"security_group_ids": ids}),
                    Filter::LogsOfGroups => {
                        json!({"resource_type": [crate::kinds::log::FOR_GROUPS], "enabled": true})
                    }
                    Filter::ActiveOnNetwork(id) => {
                        json!({"network_id": [id], "status": ["ACTIVE"]})
                    }
                    Filter::DownOnNetwork(id) => json!({"network_id": [id], "status": ["DOWN"]}),
                    Filter::SegmentationIds(ids) => {
                        json!({"provider:segmentation_id": ids, "validate_filters": false})
                    }
                    // The host is no field of a Port object, but ML2 adds it to the database query.
                    Filter::ActiveOnHost => json!({
                        "binding:host_id": [host],
                        "status": ["ACTIVE"],
                        "validate_filters": false,
                        "fields": ["id"],
                    }),
                    Filter::OnHost => json!({
                        "binding:host_id": [host],
                        "validate_filters": false,
                        "fields": ["id"],
                    }),
                };
                let version = version.map(|version| version.to_string());
                let args = json!({"resource_type": kind.as_str(), "version": version, "filter_kwargs": filter});
                ("1.1", args)
            }
            Self::UpdateDevices {
                up,
                down,
                refresh_tunnels,
            } => {
                let args = json!({
                    "devices_up": up,
                    "devices_down": down,
                    "agent_id": format!("ovs-agent-{host}"),
                    "host": host,
                    "refresh_tunnels": refresh_tunnels,
                });
                ("1.9", args)
            }
            Self::HostMacs => ("1.0", json!({})),
            Self::OwnHostMac => ("1.0", json!({"host": host})),
            Self::TunnelSync { kind, address } => {
                let args = json!({"tunnel_ip": address, "tunnel_type": kind, "host": host});
                ("1.4", args)
            }
        };
        Call {
            topic,
            namespace: None,
            version,
            method: self.method(),
            args,
            timeout,
        }
    }

    pub fn read_reply(&self, reply: &RawValue) -> serde_json::Result<Reply> {
        #[derive(Deserialize)]
        struct Devices {
            failed_devices_up: BTreeSet<PortId>,
            failed_devices_down: BTreeSet<PortId>,
        }
        #[derive(Deserialize)]
        struct Tunnels {
            tunnels: Vec<Tunnel>,
        }
        #[derive(Deserialize)]
        struct Tunnel {
            ip_address: String,
            host: Option<String>,
        }

        Ok(match self {
            Self::Trunk(request) => Reply::Trunk(request.read_reply(reply)?),
            Self::Taas(_) => Reply::Done,
            Self::ReportState(_) => Reply::State(serde_json::from_str(reply.get())?),
            Self::Pull { kind, .. } => Reply::Objects(Objects::read(*kind, reply)?),
            Self::UpdateDevices { .. } => {
                let devices: Devices = serde_json::from_str(reply.get())?;
                Reply::FailedDevices(&devices.failed_devices_up | &devices.failed_devices_down)
            }
            Self::HostMacs => Reply::HostMacs(HostMac::read_list(reply)?),
            Self::OwnHostMac => Reply::HostMacs(vec![serde_json::from_str(reply.get())?]),
            Self::TunnelSync { .. } => {
                let Tunnels { tunnels } = serde_json::from_str(reply.get())?;
                // One host's bad address must not cost the mesh its other hosts.
                let endpoints = tunnels.into_iter().filter_map(|tunnel| {
                    Some(Endpoint {
                        address: tunnel.ip_address.parse().ok()?,
                        host: tunnel.host,
                    })
                });
                Reply::Tunnels(endpoints.collect())
            }
        })
    }
}

/// Answered with whether the server reaches its database. It changes nothing.
pub fn liveness_call() -> Call {
    Call {
        topic: REPORTS_TOPIC,
        namespace: None,
        version: "1.2",
        method: "has_alive_neutron_server",
        args: json!({}),
        timeout: None,
    }
}

impl StateReport {
    fn to_args(&self, host: &str, now: Timestamp, random: Uuid) -> Value {
        let mut state = json!({
            "agent_type": "Open vSwitch agent",
            "binary": "neutron-openvswitch-agent",
            "host": host,
            "topic": "N/A",
            "uuid": random,
            "configurations": self.configurations,
        });
        // Placement tests for the key, not for its value.
        if self.starting {
            state["start_flag"] = true.into();
        }
        if !self.versions.is_empty() {
            let versions = self
                .versions
                .iter()
                .map(|(kind, version)| (kind.as_str(), version.to_string()));
            let fixed = trunk::VERSIONS.map(|(name, version)| (name, version.to_owned()));
            state["resource_versions"] = versions.chain(fixed).collect();
        }
        let time = now.strftime("%Y-%m-%dT%H:%M:%S%.6f").to_string();
        json!({"agent_state": {"agent_state": state}, "time": time})
    }
}
