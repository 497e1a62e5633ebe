//! What the planner can be told.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use model::{AddressChange, FdbEntries, MacAddr, Peer, PolicyChange, PortId, TunnelType, Update};
use netfilter::Device;
use openflow::{Flow, OfPort};

use crate::{
    AncillaryPort, BridgeId, InheritedRouting, LocalVlan, Migration, Owner, PortName, SwitchPort,
    Tagging, trunk,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Fact {
    SwitchPort(PortName, Option<SwitchPort>),
    AncillaryPort(PortName, Option<AncillaryPort>),
    TrunkBridge(PortName, Option<trunk::Bridge>),
    /// No guest is expected on this trunk bridge. It holds only for as long as the bridge is vacant.
    TrunkAbandoned(PortName),
    /// The flows that the tunnel bridge held when this agent first saw it.
    InheritedTunnelFlows(Vec<Flow>),
    InheritedRouting(InheritedRouting),
    /// A port, a network, a trunk, a QoS policy, or any other of the server's resources.
    Resource(Update),
    /// Whether anything that the port needs is known only from saved facts.
    FromSavedFacts(PortId, bool),
    Policy(PolicyChange),
    /// All the peers of a type, in place of those before.
    Mesh(TunnelType, Vec<IpAddr>),
    MeshPeer(Peer, bool),
    /// A segment's whole l2population table, in place of the one before.
    FdbTable(FdbEntries),
    /// A table that may lack entries, and so only adds.
    PartialFdbTable(FdbEntries),
    FdbAdd(FdbEntries),
    FdbRemove(FdbEntries),
    FdbUpdate(AddressChange),
    /// A port that migrates from or to this host.
    Migration(PortId, Option<Migration>),
    /// The tunnel address of the host at a migration's other end.
    Endpoint(String, Option<IpAddr>),
    /// What stands for a distributed router's MAC in frames from this host, and from the others.
    DvrMacs {
        own: MacAddr,
        others: BTreeSet<MacAddr>,
    },
    /// The multicast that a listener wants, if any, and the VLAN that it is on.
    MulticastFilter(Listener, Option<(LocalVlan, MulticastFilter)>),
    /// All the taps that have an end on this host, in place of those before.
    Taps(Arc<crate::taps::TapFacts>),
    /// Why Linux bridges do not show their packets to iptables, if they do not.
    BridgingFault(Option<Arc<str>>),
    /// What iptables has for a guest's device.
    DeviceRules(Device, DeviceRules),
    /// Whether iptables has yet to get the rules that were planned for a port that had none. What it
    /// has meanwhile may be old, or half removed.
    RulesPending(PortName, bool),
    /// Under the native driver, whether iptables is rid of all that the hybrid one wrote.
    IptablesCleaned(bool),
    /// iptables answers again, after an outage in which it refused every change.
    IptablesBack,
    /// One of the owner's flows or filters was refused, or (`None`) should be tried again.
    Rejected(Owner, Option<Arc<str>>),
    /// The tag that a port is to have, while the outcome of a transaction on its row is unknown.
    TagSent(PortName, Option<Tagging>),
    /// Every bridge has the flows of this generation.
    Installed(Generation),
    /// Whether a physical bridge is no longer waited for, since it does not take its flows.
    BridgeLags(BridgeId, bool),
    /// The VLANs that cannot reach any bridge which still has an earlier agent's flows.
    Fenced(BTreeSet<LocalVlan>),
    /// Whether the switch hands its datapath's flows to a NIC.
    HardwareOffload(bool),
    /// Whether the host has this device, and no use for it. It answers [`crate::HostItem::SpareDevice`].
    SpareDevice(PortName, bool),
    /// No conntrack zone has been used since the host booted.
    ZonesUnused,
    ZoneFlushed(LocalVlan),
}

/// Counts revisions of the plan. Something that must follow its flows waits until the switch has
/// caught up with the generation in which it was planned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceRules {
    Missing,
    AcceptAll,
    Filter,
}

/// Whoever may join multicast groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listener {
    Port(OfPort),
    /// All of a network that is beyond this host.
    Uplink(LocalVlan),
}

#[derive(Clone, Debug, PartialEq)]
pub enum MulticastFilter {
    Groups(BTreeSet<IpAddr>),
    /// It is a multicast router, or its groups are not all known.
    Everything {
        /// Its IGMP and MLD messages are not to be copied to the agent.
        muted: bool,
    },
}

impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(ofport) => write!(f, "ofport {}", ofport.0),
            Self::Uplink(vlan) => write!(f, "the uplink of {vlan}"),
        }
    }
}
