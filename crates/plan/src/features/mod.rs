//! The features, each with its own state and holds. To add one, implement `Feature` in a module of
//! its own, and give it a line in [`REGISTRY`].

mod ancillary;
mod bridges;
pub(crate) mod dvr;
mod fdb;
pub(crate) mod firewall;
mod local_ip;
pub(crate) mod log;
mod port_security;
mod prelude;
mod provider;
mod qos;
pub(crate) mod services;
mod smart_nic;
pub(crate) mod snooping;
mod taas;
mod trunks;
pub(crate) mod tunnels;

use openflow::Flow;

use crate::engine::{Planner, Registration};
use crate::pipeline::hold::FoundFlow;
use crate::{BridgeId, Config, Extension, HoldScope};

/// If a port waits for several features, the first here gives the reason. Nothing else depends on
/// the order.
const REGISTRY: &[Registration] = &[
    Registration::of::<bridges::Bridges>(),
    Registration::of::<provider::Provider>(),
    Registration::of::<tunnels::Tunnels>(),
    Registration::of::<tunnels::Mesh>(),
    Registration::of::<tunnels::L2population>(),
    Registration::of::<port_security::PortSecurity>(),
    Registration::of::<firewall::native::NativeFirewall>(),
    Registration::of::<firewall::iptables::IptablesFirewall>(),
    Registration::of::<firewall::iptables::IptablesCleanup>(),
    Registration::of::<snooping::Snooping>(),
    Registration::of::<services::Services>(),
    Registration::of::<services::Dhcp>(),
    Registration::of::<services::DnsForwarder>(),
    Registration::of::<services::MetadataPath>(),
    Registration::of::<dvr::Dvr>(),
    Registration::of::<trunks::Trunks>(),
    Registration::of::<taas::Taas>(),
    Registration::of::<ancillary::Ancillary>(),
    Registration::of::<smart_nic::SmartNic>(),
    Registration::of::<local_ip::LocalIp>(),
    Registration::of::<log::Log>(),
    Registration::of::<qos::Qos>(),
    Registration::of::<fdb::Fdb>(),
];

impl Planner {
    pub fn new(config: Config, host: String) -> Self {
        Self::with(REGISTRY, config, host)
    }
}

impl Extension {
    /// In the order of their names.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::from_iter(REGISTRY.iter().filter_map(|it| (it.name)().map(Self)));
        all.sort();
        all
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().into_iter().find(|it| it.name() == name)
    }
}

impl HoldScope {
    /// `None` if nothing can hold the flow.
    pub fn of(bridge: BridgeId, flow: &Flow) -> Option<Self> {
        let found = FoundFlow::new(bridge, flow)?;
        let mut claims = REGISTRY.iter().filter_map(|it| (it.hold_scope)(&found));
        let scope = claims.next().or_else(|| found.default_scope());
        debug_assert!(claims.next().is_none(), "two features claim {flow}");
        scope.filter(|&scope| scope != Self::Never)
    }
}
