//! What the plan publishes for the tasks that handle guests' packets.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;

use model::{MacAddr, NetworkId, PortId};
use openflow::MeterId;

pub use crate::features::services::{Asked, is_domain_name};
use crate::shaping::FIRST_SERVICE_METER;

pub const METADATA_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
pub const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0xa9fe, 0xa9fe);
pub const METADATA_PORT: u16 = 80;
/// The MAC of the services' addresses. It is the stock agent's, and the same on every host.
pub const SERVICE_MAC: MacAddr = MacAddr::new(0xfa, 0x16, 0xee, 0xff, 0xff, 0xff);

/// Whether the id is one that a port's limit has, for the guests' services or for `log`.
pub fn has_meter(meter: MeterId) -> bool {
    meter.0 & !0xffff == FIRST_SERVICE_METER || crate::logged_by(meter).is_some()
}

/// Whether a service, its guest or its resolver can have the address.
pub fn is_one_host(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != IpAddr::from([255; 4])
}

/// All that one service must know of one port.
#[derive(Clone, Debug, PartialEq)]
pub enum Service {
    Dhcp(Arc<Lease>),
    Dns(Arc<DnsClient>),
    Log(Arc<crate::LoggedPort>),
    Metadata(Arc<Instance>),
}

impl Service {
    pub fn port(&self) -> PortId {
        match self {
            Self::Dhcp(it) => it.port,
            Self::Dns(it) => it.port,
            Self::Log(it) => it.id,
            Self::Metadata(it) => it.port,
        }
    }

    /// Whether this is what answers such a packet.
    pub fn answers(&self, asked: Asked) -> bool {
        matches!(
            (self, asked),
            (Self::Dhcp(_), Asked::Dhcp)
                | (Self::Dns(_), Asked::Dns)
                | (Self::Metadata(_), Asked::Metadata)
        )
    }
}

/// The options of `dhcp`, `dns_forwarder` and `metadata_path` that plans depend on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceConfig {
    /// What one port may send to all three in a second. `None` if all are off.
    pub packet_rate: Option<NonZeroU32>,
    pub dhcp: Option<DhcpConfig>,
    /// Where guests find the forwarder. Empty if it is off.
    pub dns_addresses: Vec<SocketAddr>,
    pub metadata: bool,
    /// In lower case, and without a final dot. It may be empty.
    pub dns_domain: String,
}

impl ServiceConfig {
    pub fn is_any_on(&self) -> bool {
        self.packet_rate.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DhcpConfig {
    pub ipv6: bool,
    pub server_mac: MacAddr,
    /// In seconds. The highest value is for ever.
    pub lease_time: u32,
    pub renewal_time: Option<NonZeroU32>,
    pub rebinding_time: Option<NonZeroU32>,
}

#[derive(Debug, PartialEq)]
pub struct Lease {
    pub port: PortId,
    pub macs: BTreeSet<MacAddr>,
    pub mtu: u16,
    pub config: DhcpConfig,
    /// The first is offered, and a guest may keep any.
    pub v4: Vec<LeaseV4>,
    pub v6: Option<LeaseV6>,
}

#[derive(Debug, PartialEq)]
pub struct LeaseV4 {
    pub address: Ipv4Addr,
    pub server: Ipv4Addr,
    pub options: Vec<DhcpOption>,
}

#[derive(Debug, PartialEq)]
pub struct LeaseV6 {
    /// None if the guest makes its own.
    pub addresses: Vec<Ipv6Addr>,
    pub options: Vec<DhcpOption>,
}

/// It replaces earlier ones of its code. Without a value, it only removes them.
#[derive(Clone, Debug, PartialEq)]
pub struct DhcpOption {
    pub code: u16,
    pub value: Vec<u8>,
    /// Whether it is only for iPXE, or only for other clients.
    pub for_ipxe: Option<bool>,
}

impl DhcpOption {
    /// No option has this code in DHCPv4. Neutron uses it for the header's boot server.
    pub const BOOT_SERVER: u16 = 255;
}

#[derive(Debug, PartialEq)]
pub struct DnsClient {
    pub port: PortId,
    pub mtu: u16,
    pub network: NetworkId,
    pub domain: String,
    /// The guest's own, which is known without the server.
    pub name: Option<String>,
    pub addresses: Vec<IpAddr>,
}

/// Who a port is to Nova.
#[derive(Debug, PartialEq)]
pub struct Instance {
    pub port: PortId,
    /// `None` if it is no instance's.
    pub id: Option<String>,
    pub project: String,
    pub macs: BTreeSet<MacAddr>,
    pub addresses: Vec<IpAddr>,
}

impl Instance {
    /// What a guest only routes or bridges for another is not the instance's own.
    pub fn is_sender(&self, mac: MacAddr, address: IpAddr) -> bool {
        let is_link_local = matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
        self.macs.contains(&mac) && (is_link_local || self.addresses.contains(&address))
    }
}

/// For `ferrule explain`.
impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dhcp(lease) => {
                let v4 = lease.v4.iter().map(|it| it.address.to_string());
                let v6 = lease.v6.iter().flat_map(|it| match &it.addresses[..] {
                    [] => vec!["IPv6 options".into()],
                    addresses => addresses.iter().map(ToString::to_string).collect(),
                });
                match &Vec::from_iter(v4.chain(v6))[..] {
                    [] => f.write_str("dhcp: nothing, since none of its subnets has DHCP"),
                    given => write!(f, "dhcp: gives {}", given.join(", ")),
                }
            }
            Self::Dns(client) => match &client.name {
                Some(name) => write!(f, "dns_forwarder: answers it, and knows it as {name}"),
                None => f.write_str("dns_forwarder: answers it"),
            },
            Self::Log(port) => {
                let logs = port.logs.0.iter().map(|log| match log.verdict {
                    Some(verdict) => format!("{} ({verdict})", log.id),
                    None => format!("{} (ALL)", log.id),
                });
                write!(f, "log: {}", Vec::from_iter(logs).join(", "))
            }
            Self::Metadata(instance) => match &instance.id {
                Some(id) => write!(f, "metadata_path: asks Nova about instance {id:?}"),
                None => f.write_str("metadata_path: nothing, since it is no instance's port"),
            },
        }
    }
}
