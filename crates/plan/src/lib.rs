//! From facts to what the switch should hold. No sockets, no clock, no global state.
//!
//! Everything planned has an [`Owner`]. The [`Planner`] in `engine` notes which facts each owner's
//! plan read, and plans it again when one of them changes. `port` decides whether a port opens,
//! `features` add all the rest, and `pipeline` has the tables that they share.

mod config;
mod engine;
mod fact;
mod features;
mod host;
mod inspect;
mod migration;
mod names;
mod owner;
mod owner_plan;
pub mod pipeline;
mod port;
pub mod service;
mod shaping;
mod status;
mod switch;
pub mod taps;
pub mod trunk;

pub use config::{
    BridgeId, Config, DatapathType, Dscp, Enforcer, Extension, FirewallConfig, FirewallDriver,
    Igmp, TunnelConfig,
};
pub use engine::{Planner, Revision};
pub use fact::{DeviceRules, Fact, Generation, Listener, MulticastFilter};
pub use features::dvr::{InheritedRouting, inherited_routing};
pub use features::firewall::iptables::is_hybrid_plug;
pub use features::firewall::native::probes::ProbeRoute;
pub use features::firewall::native::switching::switched_vlan;
pub use features::log::{LogConfig, LoggedPort, logged_by, logged_decision};
pub use features::snooping::is_snooped;
pub use features::tunnels::DETOUR_SECONDS;
pub use host::HostItem;
pub use migration::{Migration, MigrationEnd};
pub use names::{PHYSICAL_PREFIX, far_end, is_tunnel_name, link_ends, near_end};
pub use owner::Owner;
pub use owner_plan::{BridgeRow, OwnerPlan, Representor, Row};
pub use pipeline::hold::HoldScope;
pub use pipeline::merge::{is_conjunctive, merge};
pub use port::life_cycle::lost_filters;
pub use service::Service;
pub use shaping::{FIRST_PROBE_METER, Guarantee, MeterIds, PortLimits, Shaping};
pub use status::{Awaited, DownReason, Incarnation, PortState, PortStatus};
pub use switch::{
    AncillaryPort, LocalVlan, OfportState, PortName, PortRole, SwitchPort, Tagging, Vif, VlanRecord,
};
