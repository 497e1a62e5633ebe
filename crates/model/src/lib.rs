//! Neutron's resources as the rest of Ferrule speaks of them, with no I/O and no wire format.

mod counts;
mod device_owner;
mod dhcp;
mod drop_reason;
mod fdb;
mod ids;
mod known;
mod local_ip;
mod log;
mod mac;
mod network;
mod packet;
mod port;
mod qos;
mod resource;
mod security_group;
mod subnet;
mod tap;
mod trunk;
mod tunnel;

pub use counts::Counts;
pub use device_owner::DeviceOwner;
pub use dhcp::{ExtraDhcpOption, PortDhcp, SavedPort};
pub use drop_reason::DropReason;
pub use fdb::{AddressChange, FdbEntries, FdbEntry};
pub use ids::{
    AddressGroupId, GroupId, LogId, NetworkId, PortId, QosPolicyId, RuleId, SegmentId, SubnetId,
    TrunkId,
};
pub use known::Known;
pub use local_ip::{LocalIp, LocalIps};
pub use log::{Decision, Log, PortLogs, Verdict};
pub use mac::{MacAddr, parse_mac};
pub use network::{Network, Segment, SegmentType};
pub use packet::{Packet, Probe, protocol_name};
pub use port::{AddressPair, Binding, BindingLevel, Labels, Port, TxSteering, VifType, Vnic};
pub use qos::{Limit, QosPolicy};
pub use resource::{Resource, ResourceKey, Resources, Update};
pub use security_group::{
    Direction, Family, Group, Member, PolicyChange, Remote, Rule, RuleSpec, Service, SetId,
};
pub use subnet::{FixedIps, Subnet, Subnets};
pub use tap::{MirrorKind, Tap, TapDirection, TapFlow, TapKey, TapMirror, TapRole, Taps};
pub use trunk::{Subport, Trunk};
pub use tunnel::{Peer, TunnelType};
pub use uuid::Uuid;
