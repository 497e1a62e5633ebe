//! The Neutron server as an agent sees it: typed resources, the RPC API and the resource cache.
//!
//! Nothing here does I/O. Calls are built and replies read here, and the daemon carries them.

pub mod api;
mod cache;
mod counts;
mod fdb;
mod host_mac;
mod ids;
mod network;
mod notification;
mod object;
mod packet;
mod placement;
mod policy;
mod port;
mod qos;
mod security_group;
mod snapshot;
mod spelling;
mod store;
mod subnet;
pub mod trunk;
mod tunnel;
mod versions;

pub use cache::{Cache, Change, Query, Stamp};
pub use fdb::{AddressChange, FdbEntries, FdbEntry};
pub use host_mac::HostMac;
pub use ids::{
    AddressGroupId, GroupId, NetworkId, PortId, QosPolicyId, RuleId, SegmentId, SubnetId, TrunkId,
};
pub use macaddr::MacAddr6 as MacAddr;
pub use network::{Carrier, Network, Segment};
pub use notification::{Notification, NotificationError, topics};
pub use object::{Body, Known, Object, Objects, ResourceType};
pub use packet::{Packet, Probe, protocol_name};
pub use placement::{Capacities, InventoryDefaults, Placement};
pub use policy::PolicyChange;
pub use port::{AddressPair, Binding, BindingLevel, Port, TxSteering, VifType};
pub use qos::{Limit, QosPolicy};
pub use security_group::{
    AddressGroup, Allowance, Direction, Family, Group, GroupObject, Member, Remote, Rule, Service,
    SetId,
};
pub use snapshot::Snapshot;
pub use spelling::parse_mac;
pub use subnet::{FixedIps, Subnet};
pub use tunnel::{Peer, TunnelType, UnknownTunnelType};
pub use uuid::Uuid;
pub use versions::{Version, Versions};
