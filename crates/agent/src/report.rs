//! What the agent tells of itself. As JSON these are an interface: keys may be added, never changed.

use std::net::IpAddr;

use model::{GroupId, NetworkId, PortId, RuleId, TunnelType};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub host: String,
    pub uptime_seconds: u64,
    /// Nothing is awaited.
    pub ready: bool,
    pub awaiting: Vec<String>,
    /// Another agent's flows are still in force, and nothing has been changed.
    #[serde(default)]
    pub takeover_pending: bool,
    pub links: Vec<Link>,
    pub firewall: String,
    /// `None` from an agent that is older than `filter_multicast`.
    pub firewall_options: Option<FirewallOptions>,
    pub ports: PortCounts,
    pub networks: usize,
    pub tunnels: usize,
    pub paused_seconds: Option<u64>,
    /// Empty from an agent that is older than this key.
    #[serde(default)]
    pub health: crate::health::Health,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FirewallOptions {
    pub honor_stateless_groups: bool,
    pub filter_multicast: bool,
}

impl Status {
    pub fn summary(&self) -> String {
        if self.ready {
            return "ready".into();
        }
        format!("awaiting {}", self.awaiting.join(", "))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Link {
    pub kind: LinkKind,
    pub name: String,
    pub up: bool,
    pub detail: String,
    /// For a bridge.
    pub flows: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkKind {
    Ovsdb,
    Bridge,
    Broker,
    Server,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PortCounts {
    pub up: usize,
    pub waiting: usize,
    pub down: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Up,
    Waiting,
    Down,
    /// It is no longer on the switch.
    Removed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    /// `None` if its `iface-id` is not a UUID.
    pub id: Option<PortId>,
    /// On the switch. Empty for a port that has not been plugged.
    pub name: String,
    /// On the server.
    pub port_name: Option<String>,
    /// The id of its instance or router.
    pub device_id: Option<String>,
    pub project_id: Option<String>,
    pub state: State,
    pub reason: String,
    pub ofport: Option<u32>,
    pub local_vlan: Option<u16>,
    pub network: Option<NetworkId>,
    pub segment: Option<String>,
    pub mac: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub device_owner: Option<String>,
    /// Whether the server last showed it as ACTIVE.
    pub active_on_server: Option<bool>,
    /// `None` if no group applies.
    pub security_groups: Option<Vec<GroupId>>,
}

impl Port {
    pub fn label(&self) -> String {
        match self.id {
            None => self.name.clone(),
            Some(id) if self.name.is_empty() => format!("{id} (not plugged)"),
            Some(id) => format!("{id} ({})", self.name),
        }
    }

    /// Its state, and why.
    pub fn condition(&self) -> String {
        format!("{}: {}", self.state, self.reason)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Network {
    pub id: NetworkId,
    pub local_vlan: u16,
    pub network_type: String,
    pub physical_network: Option<String>,
    pub segmentation_id: Option<u32>,
    pub ports: usize,
    /// Under l2population: whether the table has come, and the hosts in it.
    pub has_table: Option<bool>,
    pub peers: Option<Vec<IpAddr>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tunnel {
    pub name: String,
    pub tunnel_type: TunnelType,
    pub remote_ip: IpAddr,
    pub ofport: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Flow {
    pub bridge: String,
    pub table: u8,
    pub table_name: Option<String>,
    /// As `ovs-ofctl add-flow` takes it.
    pub flow: String,
    /// Empty for an earlier agent's flow that is held.
    pub owners: Vec<String>,
    pub installed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FlowFilter {
    All,
    Port(String),
    Network(String),
    Group(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub port: Port,
    /// What the server asks for, and the port runs without.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// What the extensions that handle packets do for it.
    #[serde(default)]
    pub services: Vec<String>,
    pub groups: Vec<Group>,
    pub history: Vec<Step>,
    pub flows: Vec<Flow>,
    /// For a port behind a Linux bridge.
    pub iptables: Option<netfilter::GuestRules>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Group {
    pub id: GroupId,
    pub stateful: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    pub id: RuleId,
    pub group: GroupId,
    pub text: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub seconds_ago: f64,
    /// In RFC 3339. The command fills it in, since the agent has no clock.
    pub time: Option<String>,
    /// Since the step before.
    pub took_ms: Option<f64>,
    pub event: String,
}

/// What `ferrule capture` needs of the agent. Not an interface.
#[derive(Debug, Serialize, Deserialize)]
pub struct Device {
    pub port: Port,
    /// The switch's interface that has the port's frames. For a trunk it is the guest's.
    pub interface: String,
    /// That interface's `type`.
    pub kind: String,
    /// The tag of a subport's frames there.
    pub vlan: Option<u16>,
}
