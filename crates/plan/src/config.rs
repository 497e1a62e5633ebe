//! The part of the agent's configuration that decides what the switch should hold.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use model::{SegmentType, TunnelType};
use strum::IntoStaticStr;

use crate::service::ServiceConfig;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub integration_bridge: String,
    /// Physical network to bridge.
    pub bridge_mappings: BTreeMap<String, String>,
    pub datapath_type: DatapathType,
    pub mac_table_size: u32,
    /// What the bridges dial, such as `tcp:127.0.0.1:6633`.
    pub controller_target: String,
    /// Zero turns probing off.
    pub inactivity_probe: Duration,
    /// Reported to the server even when no tunnel type is enabled.
    pub local_ip: Option<IpAddr>,
    /// `None` when `tunnel_types` is empty.
    pub tunnels: Option<TunnelConfig>,
    /// `int_peer_patch_port` and `tun_peer_patch_port`. Without tunnels, such a link is removed.
    pub tunnel_link: (String, String),
    pub firewall: FirewallConfig,
    /// `trunk_enabled`.
    pub trunks: bool,
    /// `None` when snooping is off.
    pub igmp: Option<Igmp>,
    /// With this, physical bridges are joined by veth pairs instead of patch ports.
    pub veth_mtu: Option<u32>,
    pub extensions: BTreeSet<Extension>,
    pub log: crate::LogConfig,
    /// Whether `qos` limits bandwidth with meters, rather than with policing and queues.
    pub qos_meter_bandwidth: bool,
    /// For `fdb`, the NICs that each physical network shares with SR-IOV guests.
    pub fdb_devices: BTreeMap<String, BTreeSet<String>>,
    pub services: ServiceConfig,
    /// Whether `local_ip` translates without conntrack for every port.
    pub static_nat: bool,
    /// `baremetal_smartnic`.
    pub smart_nic: bool,
    /// With tunnels, only ever true together with their `arp_responder`.
    pub distributed_routing: bool,
}

/// A feature that `[agent] extensions` can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extension(pub(crate) &'static str);

impl Extension {
    /// As in the option and the state report.
    pub fn name(self) -> &'static str {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Igmp {
    /// All multicast goes to the other bridges.
    pub flood: bool,
    pub flood_reports: bool,
    /// A group that nobody has joined goes to every port.
    pub flood_unregistered: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FirewallConfig {
    pub driver: FirewallDriver,
    /// The driver is `Noop` only because the configuration names none, as after a typing error.
    pub noop_by_default: bool,
    /// `enable_security_group`.
    pub security_groups: bool,
    pub permitted_ethertypes: BTreeSet<u16>,
    /// Whether the native driver honours a group's `stateful` flag. The hybrid one always does.
    pub native_stateless: bool,
    /// `filter_multicast` is off: IP multicast and broadcast pass the flows' ingress rules by.
    pub stock_multicast: bool,
    /// Whether the hybrid driver keeps members in IP sets, rather than in chains.
    pub ipset: bool,
    pub prevent_arp_spoofing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FirewallDriver {
    #[default]
    Noop,
    /// `openvswitch`: flows on the integration bridge.
    Native,
    /// `iptables_hybrid`: iptables on a Linux bridge for each port.
    Hybrid,
}

impl FirewallConfig {
    /// Whether the local VLANs' conntrack zones are this agent's to flush.
    pub(crate) fn owns_zones(&self) -> bool {
        // Flows filter a hybrid host's ports that have no Linux bridge.
        self.enforcer() != FirewallDriver::Noop
    }

    /// The driver that enforces security groups: `Noop` if they are switched off.
    pub fn enforcer(&self) -> FirewallDriver {
        if self.security_groups {
            self.driver
        } else {
            FirewallDriver::Noop
        }
    }
}

/// What filters a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Enforcer {
    Flows,
    Iptables,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum DatapathType {
    #[default]
    System,
    Netdev,
}

impl DatapathType {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TunnelConfig {
    pub bridge: String,
    /// `int_peer_patch_port`: the end on the integration bridge.
    pub integration_patch: String,
    /// `tun_peer_patch_port`: the end on the tunnel bridge.
    pub tunnel_patch: String,
    pub local_ip: IpAddr,
    pub types: BTreeSet<TunnelType>,
    pub vxlan_udp_port: u16,
    pub dont_fragment: bool,
    pub checksum: bool,
    pub dscp: Option<Dscp>,
    pub l2_population: bool,
    /// Only ever true together with `l2_population`.
    pub arp_responder: bool,
}

/// The DSCP mark of the outer header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dscp {
    Inherit,
    /// 0 to 63.
    Fixed(u8),
}

/// A bridge that the agent manages.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub enum BridgeId {
    Integration,
    Tunnel,
    /// By its place in the bridge mappings.
    Physical(u16),
    /// The `taas` extension's. It is no network's uplink.
    Tap,
}

impl Config {
    pub fn bridges(&self) -> impl Iterator<Item = (BridgeId, &str)> {
        let integration = (BridgeId::Integration, self.integration_bridge.as_str());
        let tunnel = self
            .tunnels
            .iter()
            .map(|tunnels| (BridgeId::Tunnel, tunnels.bridge.as_str()));
        let physical = (0..=u16::MAX)
            .map(BridgeId::Physical)
            .zip(self.bridge_mappings.values().map(String::as_str));
        let tap = (self.has_taas()).then_some((BridgeId::Tap, crate::taps::BRIDGE));
        (std::iter::once(integration).chain(tunnel).chain(physical)).chain(tap)
    }

    pub fn bridge_name(&self, id: BridgeId) -> Option<&str> {
        self.bridges()
            .find_map(|(other, name)| (other == id).then_some(name))
    }

    pub fn bridge_named(&self, name: &str) -> Option<BridgeId> {
        self.bridges()
            .find_map(|(id, other)| (other == name).then_some(id))
    }

    pub fn bridge_of_physnet(&self, physnet: &str) -> Option<BridgeId> {
        self.bridge_named(self.bridge_mappings.get(physnet)?)
    }

    /// The bridge through which a segment leaves the host.
    pub fn uplink(&self, segment_type: &SegmentType) -> Option<BridgeId> {
        match segment_type {
            SegmentType::Local => None,
            SegmentType::Provider { physnet, .. } => self.bridge_of_physnet(physnet),
            SegmentType::Tunnel { .. } => Some(BridgeId::Tunnel),
        }
    }

    /// Whether the agent snoops beside Open vSwitch, for the multicast that bypasses NORMAL.
    pub fn snoops(&self) -> bool {
        let firewall = &self.firewall;
        self.igmp.is_some()
            && firewall.enforcer() != FirewallDriver::Noop
            && !firewall.stock_multicast
    }

    /// Whether a plan can have a [`HostItem`](crate::HostItem), which takes `CAP_NET_ADMIN` to make.
    pub fn changes_devices(&self) -> bool {
        let has_hubs = self.has_taas() && self.firewall.driver == FirewallDriver::Hybrid;
        has_hubs || self.veth_mtu.is_some() || !self.fdb_devices.is_empty()
    }

    /// Whether the server announces this host's ports as it did under `old`.
    pub fn has_endpoint_of(&self, old: &Self) -> bool {
        let endpoint = |config: &Self| {
            config
                .tunnels
                .as_ref()
                .map(|it| (it.local_ip, it.l2_population))
        };
        endpoint(self) == endpoint(old)
    }

    pub fn l2_population(&self) -> bool {
        self.tunnels
            .as_ref()
            .is_some_and(|tunnels| tunnels.l2_population)
    }

    pub fn arp_responder(&self) -> bool {
        self.tunnels.iter().any(|it| it.arp_responder)
    }
}

impl TunnelConfig {
    /// Whether a tunnel to `peer` is possible and leads to another host.
    pub fn reaches(&self, peer: model::Peer) -> bool {
        self.types.contains(&peer.kind)
            && peer.address != self.local_ip
            && peer.address.is_ipv4() == self.local_ip.is_ipv4()
            && !peer.address.is_unspecified()
    }
}
