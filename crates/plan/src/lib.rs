//! From facts to what the switch should hold. No sockets, no clock, no global state.
//!
//! Everything planned has an [`Owner`]. The [`Planner`] notes which facts each owner's plan read,
//! and plans it again when one of them changes.

mod binding;
mod config;
mod facts;
mod features;
mod inspect;
mod merge;
mod names;
pub mod pipeline;
mod planner;
mod policy;
mod scope;
mod shaping;
mod state;
mod switch;
pub mod trunk;
mod view;
mod wanted;

pub use config::{
    BridgeId, Config, DatapathType, Dscp, FirewallConfig, FirewallDriver, Igmp, TunnelConfig,
    TunnelType, VethPair,
};
pub use facts::Fact;
pub use features::{Extension, is_hybrid_plug, is_snooped};
pub use merge::{is_conjunctive, merge};
pub use names::{PHYSICAL_PREFIX, far_end, is_tunnel_name, near_end};
pub use planner::{Generation, Planner, Revision};
pub use policy::Enforcer;
pub use scope::{Scope, inherited_deliveries, switched_vlan};
pub use shaping::{Guarantee, MeterIds, PortLimits, Shaping};
pub use state::{Interest, Listener};
pub use switch::{
    AncillaryPort, LocalVlan, Ofport, PortName, Role, SwitchPort, Tagging, Vif, VlanRecord,
};
pub use wanted::{Awaited, BridgeRow, Closure, Owner, OwnerPlan, PortState, PortStatus, Row};
