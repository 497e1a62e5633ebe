//! Why traffic fails, and what to do about it.

use model::DropReason;
use serde::{Deserialize, Serialize};

/// The names are an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    PortDown,
    SpoofedSource,
    ForbiddenPacket,
    EgressRule,
    IngressRule,
    ConntrackFull,
    ForeignFlow,
    ForeignRule,
    MissingFlow,
    StaleForwardingEntry,
    UplinkDown,
    VlanNotCarried,
    TunnelUnreachable,
    UnderlayMtu,
    NoDhcpReply,
    NoRoute,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub cause: Cause,
    pub detail: String,
    pub advice: String,
}

impl Cause {
    pub fn because(self, detail: impl Into<String>) -> Fault {
        Fault {
            cause: self,
            detail: detail.into(),
            advice: self.advice().into(),
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::PortDown => {
                "Run `ferrule explain` for the port on its host, and see that its guest runs."
            }
            Self::SpoofedSource => {
                "Give the guest its port's address, or allow the other with `openstack port set --allowed-address`."
            }
            Self::ForbiddenPacket => "Only a port without port security may send it.",
            Self::EgressRule => "Add an egress rule to one of the sender's security groups.",
            Self::IngressRule => "Add an ingress rule to one of the receiver's security groups.",
            Self::ConntrackFull => {
                "Find who holds the connections with `ferrule top`, and raise net.netfilter.nf_conntrack_max or, for the userspace datapath, `ovs-appctl dpctl/ct-set-maxconns`."
            }
            Self::ForeignFlow => {
                "Find out who added the flow, and delete it with `ovs-ofctl --strict del-flows`."
            }
            Self::ForeignRule => {
                "Find out who added the rule, and delete it or let bridged packets past it."
            }
            Self::MissingFlow => {
                "See `ferrule status` and `ferrule changes` on that host: repairs may be paused, or the switch may have refused a flow."
            }
            Self::StaleForwardingEntry => {
                "Compare `ferrule flows --network` with the port's binding. A restart of the agent loses no traffic, and asks for l2population's table again."
            }
            Self::UplinkDown => {
                "Check the device, its cable and its switch port, and that it is a port of the bridge."
            }
            Self::VlanNotCarried => {
                "Allow the VLAN on both hosts' uplinks and switch ports, and on the trunks between."
            }
            Self::TunnelUnreachable => {
                "Check the routes and firewalls between the two tunnel addresses, and that both hosts use one UDP port."
            }
            Self::UnderlayMtu => {
                "Raise the MTU of the devices and switches on the path, or lower the network's with `openstack network set --mtu`."
            }
            Self::NoDhcpReply => {
                "See `openstack network agent list --network`, and whether the subnet has DHCP enabled."
            }
            Self::NoRoute => {
                "Join the subnets with a router, or correct the subnet's gateway and host routes."
            }
        }
    }
}

impl From<DropReason> for Cause {
    fn from(reason: DropReason) -> Self {
        match reason {
            DropReason::SpoofedSource | DropReason::SpoofedIpv6Source => Self::SpoofedSource,
            DropReason::ForbiddenPacket | DropReason::InvalidState => Self::ForbiddenPacket,
            DropReason::EgressRule => Self::EgressRule,
            DropReason::IngressRule => Self::IngressRule,
            DropReason::PortDown => Self::PortDown,
        }
    }
}

impl Fault {
    /// For one that befalls another frame than the one that was asked about.
    pub fn of(self, frame: &str) -> Self {
        let detail = format!("for {frame}, {}", self.detail);
        Self { detail, ..self }
    }
}
