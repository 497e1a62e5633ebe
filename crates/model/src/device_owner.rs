//! What a port's `device_owner` says about it.

use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceOwner(String);

const HA_INTERFACE: &str = "network:ha_router_replicated_interface";
const GATEWAY: &str = "network:router_gateway";

impl DeviceOwner {
    /// What the server gives a subport when it binds it.
    pub const SUBPORT: &str = "trunk:subport";
    pub const DHCP: &str = "network:dhcp";

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the port belongs to a guest.
    pub fn is_compute(&self) -> bool {
        self.0.starts_with("compute:")
    }

    /// Whether Neutron itself owns the port, as it does router and DHCP ports.
    pub fn is_trusted(&self) -> bool {
        self.0.starts_with("network:")
    }

    pub fn is_subport(&self) -> bool {
        self.0 == Self::SUBPORT
    }

    /// Any port of a router.
    pub fn is_router(&self) -> bool {
        self.is_trusted() && self.0.contains("router")
    }

    /// A router's port on a subnet that it routes for.
    pub fn is_router_interface(&self) -> bool {
        self.0.starts_with("network:router_interface") || self.0 == HA_INTERFACE
    }

    pub fn is_distributed_router_interface(&self) -> bool {
        self.0 == "network:router_interface_distributed"
    }

    /// Whether an HA router has such a port on each of its hosts, of which one is live.
    pub fn is_roaming(&self) -> bool {
        matches!(
            self.as_str(),
            HA_INTERFACE
                | GATEWAY
                | "network:router_ha_interface"
                | "network:router_centralized_snat"
        )
    }

    /// A network's QoS policy spares Neutron's own ports, except those that face the outside.
    pub fn inherits_network_qos(&self) -> bool {
        let is_neutrons = self.is_trusted() || self.0.starts_with("neutron:");
        !is_neutrons
            || self.0.starts_with(GATEWAY)
            || self.0.starts_with("network:floatingip_agent_gateway")
    }
}

impl<T: Into<String>> From<T> for DeviceOwner {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for DeviceOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
