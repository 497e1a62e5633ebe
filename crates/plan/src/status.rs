//! What the server and the operator are told of a port.

use std::sync::Arc;

use model::{NetworkId, PortId, TunnelType};
use openflow::OfPort;

use crate::{LocalVlan, PortName};

#[derive(Clone, Debug, PartialEq)]
pub struct PortStatus {
    pub id: Option<PortId>,
    pub incarnation: Incarnation,
    pub ofport: Option<OfPort>,
    pub state: PortState,
    /// It waits for something, and forwards meanwhile as an earlier agent left it.
    pub is_held: bool,
}

/// Differs each time a port is plugged anew.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Incarnation {
    pub(crate) interface: u128,
    /// Of a trunk's parent, the interface of its guest.
    pub(crate) guest: Option<u128>,
}

impl Incarnation {
    pub fn of(interface: u128) -> Self {
        Self {
            interface,
            guest: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum PortState {
    /// Neither up nor down yet. Nothing is reported.
    Awaiting(Awaited),
    Closed(DownReason),
    /// Up, once the flows planned so far are in.
    Forwarding(LocalVlan),
    /// Up, on an ancillary bridge.
    Ancillary,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Awaited {
    #[error("the server's answer about the port")]
    Port,
    #[error("the server's answer about network {0}")]
    Network(NetworkId),
    #[error("the server's answer about its security groups")]
    SecurityGroups,
    #[error("the server's answer about its QoS policy")]
    QosPolicy,
    #[error("the server's answer about its subnets")]
    Subnets,
    #[error("the server's answer about this host's DVR MAC")]
    HostMac,
    #[error("the server to confirm the saved facts that it is wired by")]
    Confirmation,
    #[error("its rules to be written to iptables")]
    Filters,
    #[error("the flows of its security groups, which go in a slice at a time")]
    Rules,
    #[error("the switch to apply its tag")]
    Tag,
    #[error("the bridges to be rid of a local VLAN's last network")]
    LocalVlan,
    #[error("its local VLAN's conntrack zone to be flushed")]
    ConntrackZone,
    #[error("bridge {0} to connect and take its flows")]
    Bridge(String),
    #[error("the patch ports to bridge {0}")]
    Link(String),
    #[error("the {0} tunnels to the other hosts")]
    Mesh(TunnelType),
}

/// Why a port passes nothing.
///
/// The variants' names are an interface, as the labels of a metric.
#[derive(Clone, Debug, PartialEq, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum DownReason {
    #[error("the switch has not given it an ofport yet")]
    OfportPending,
    #[error(
        "its ofport is -1: the device is missing or cannot be opened (see the Interface's error column)"
    )]
    OfportFailed,
    /// The one reason that is reported up: Nova waits for that before libvirt makes the tap.
    #[error("its guest is migrating here, and all is ready for its device")]
    GuestExpected,
    #[error("it is no longer part of a trunk on this host, and is removed")]
    LeftTrunk,
    #[error("no smart NIC binding on this host names its device any more, and it is removed")]
    LeftSmartNic,
    #[error("another port's patch port has the name {0}")]
    NameTaken(PortName),
    #[error("its iface-id is not a UUID")]
    BadId,
    #[error("the server has no such port")]
    UnknownToServer,
    #[error("the server's data makes no sense: {0}")]
    Invalid(Arc<str>),
    #[error("the server has not bound it to a segment (see its binding:vif_type)")]
    Unbound,
    #[error("it is bound to host {0}")]
    BoundElsewhere(String),
    #[error("it is administratively down")]
    AdminDown,
    #[error("the server has no network {0}")]
    NetworkGone(NetworkId),
    #[error("physical network {0} is not in [ovs] bridge_mappings")]
    Unmapped(String),
    #[error("{0} is not in [agent] tunnel_types")]
    TunnelTypeOff(TunnelType),
    #[error("all 4094 local VLANs are in use: move some networks' ports off this host")]
    NoLocalVlan,
    #[error("{0}")]
    Policy(Arc<str>),
    #[error("its security groups would have no effect, since {0}")]
    BridgesUnfiltered(Arc<str>),
    #[error("the switch rejected a flow or filter that it needs: {0}")]
    Rejected(Arc<str>),
}
