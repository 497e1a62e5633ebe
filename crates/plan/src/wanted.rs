//! What planning produces.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use neutron::{GroupId, MacAddr, Member, NetworkId, Peer, PortId, RuleId, SetId, TunnelType};
use openflow::{Flow, Meter, MeterId, OfPort};

use crate::{BridgeId, LocalVlan, PortName, Scope, Shaping, VlanRecord, names, trunk};

/// The unit of planning. Claims to one flow are merged in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    /// A bridge's settings, its fixed flows and its link to the integration bridge.
    Bridge(BridgeId),
    Port(PortName),
    /// A trunk's bridge, and its patch pairs.
    Trunk(PortName),
    /// The segment that has this local VLAN.
    Network(LocalVlan),
    /// A security group that some port uses.
    Rules(GroupId),
    /// One of its rules, if flows enforce them.
    Rule(GroupId, RuleId),
    /// A set that such a rule names.
    Set(SetId),
    /// An element of a set that a group in use names.
    Member(SetId, Member),
    Peer(Peer),
    /// A MAC on another host.
    Station(LocalVlan, MacAddr),
    /// An address on another host that the ARP responder answers for.
    Neighbour(LocalVlan, Ipv4Addr),
    /// Another host that routes, by the MAC that it puts in place of a distributed router's.
    Host(MacAddr),
    /// A multicast group that has members.
    Multicast(LocalVlan, IpAddr),
}

impl Owner {
    /// Whether this is the peer whose tunnel port gets `name` when it is made.
    pub fn is_peer_named(&self, name: &str) -> bool {
        matches!(self, Self::Peer(peer) if *names::tunnel(*peer) == *name)
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bridge(_) => f.write_str("the bridge"),
            Self::Port(name) => write!(f, "port {name}"),
            Self::Trunk(name) => write!(f, "trunk bridge {name}"),
            Self::Network(vlan) => write!(f, "the network on {vlan}"),
            Self::Rules(group) => write!(f, "security group {group}"),
            Self::Rule(group, id) => write!(f, "rule {id} of security group {group}"),
            Self::Set(set) => write!(f, "the members of {set}"),
            Self::Member(set, member) => write!(f, "member {} of {set}", member.prefix),
            Self::Peer(peer) => peer.fmt(f),
            Self::Host(mac) => write!(f, "the host with DVR MAC {mac}"),
            Self::Multicast(vlan, group) => write!(f, "multicast group {group} on {vlan}"),
            Self::Station(vlan, mac) => write!(f, "remote MAC {mac} on {vlan}"),
            Self::Neighbour(vlan, address) => write!(f, "remote address {address} on {vlan}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnerPlan {
    pub flows: Vec<(BridgeId, Flow)>,
    /// By the name of the bridge or port.
    pub rows: Vec<(PortName, Row)>,
    /// Flows that nobody wants stay while their scope is held.
    pub holds: Vec<Scope>,
    pub netfilter: Vec<netfilter::Piece>,
    /// On the integration bridge.
    pub meters: Vec<(MeterId, Meter)>,
    /// A Neutron port's policing and queues, if the `qos` extension is on.
    pub shaping: Option<Shaping>,
    pub status: Option<PortStatus>,
    pub trunk: Option<Box<trunk::Standing>>,
    /// What the server asks for and the plan leaves out, for the operator.
    pub warnings: Vec<String>,
}

impl OwnerPlan {
    pub(crate) fn add(&mut self, bridge: BridgeId, flows: impl IntoIterator<Item = Flow>) {
        self.flows
            .extend(flows.into_iter().map(|flow| (bridge, flow)));
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A wanted OVSDB setting. Those that let traffic through wait until the planned flows are in.
#[derive(Clone, Debug, PartialEq)]
pub enum Row {
    /// The bridge exists, with the settings of the configuration.
    Bridge(BridgeRow),
    /// One end of a patch pair. It is created at once, and joined to `peer` after the flows.
    Patch {
        bridge: BridgeId,
        peer: PortName,
    },
    /// One end of a veth pair. It is on the dead VLAN until both ends and their flows are in.
    Veth {
        bridge: BridgeId,
        peer: PortName,
    },
    Tunnel {
        kind: &'static str,
        options: BTreeMap<String, String>,
    },
    /// The tunnel or patch port is deleted, after the flows that use it.
    Absent,
    /// The port is tagged after its flows, and only if it still is this port on this ofport.
    Access {
        id: PortId,
        ofport: OfPort,
        record: VlanRecord,
        tx_steering: Option<neutron::TxSteering>,
    },
    Dead,
    /// The trunk bridge has just these patch pairs. A new one ends on the dead VLAN.
    Trunk(trunk::Wiring),
    /// The trunk bridge is deleted, unless it gains a port first.
    NoTrunkBridge,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BridgeRow {
    pub id: BridgeId,
    /// Whether `other_config` has `iptables_cleaned`. `None` leaves it as it is.
    pub iptables_cleaned: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortStatus {
    pub id: Option<PortId>,
    pub incarnation: u128,
    pub ofport: Option<OfPort>,
    pub state: PortState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PortState {
    /// Neither up nor down yet. Nothing is reported.
    Awaiting(Awaited),
    Closed(Closure),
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
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Closure {
    #[error("the switch has not given it an ofport yet")]
    OfportPending,
    #[error(
        "its ofport is -1: the device is missing or cannot be opened (see the Interface's error column)"
    )]
    OfportFailed,
    /// The one closure that is reported up: Nova waits for that before libvirt makes the tap.
    #[error("its guest is migrating here, and all is ready for its device")]
    GuestExpected,
    #[error("it is no longer part of a trunk on this host, and is removed")]
    LeftTrunk,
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
