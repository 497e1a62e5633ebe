//! A guest's frames, and the way back to it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use etherparse::icmpv6::NeighborAdvertisementHeader;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, EtherType, Icmpv6Type, LinkSlice, NetSlice, PacketBuilder,
    SlicedPacket, TransportSlice,
};
use model::{MacAddr, PortId};
use openflow::{Action, OfPort, Switch};
use plan::service::{SERVICE_MAC, is_one_host};

use super::Table;
use super::pace::Pace;

const ETHERNET_HEADER: usize = 14;
const HOP_LIMIT: u8 = 64;
/// Neighbour discovery accepts no other.
const ON_LINK: u8 = 255;
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct End {
    pub mac: MacAddr,
    pub address: SocketAddr,
}

/// From the guest, and to a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ends {
    pub guest: End,
    pub service: End,
}

pub(super) enum Frame {
    Udp(Ends, Vec<u8>),
    /// With its IP header.
    Tcp(Ends, Vec<u8>),
    /// The answer to a search for a service's MAC.
    Neighbour(Vec<u8>),
}

impl Frame {
    /// Checksums are not checked: no wire lies between the guest and the switch.
    pub fn read(frame: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let (Some(LinkSlice::Ethernet2(link)), []) = (&packet.link, &packet.link_exts[..]) else {
            return None;
        };
        let guest_mac = link.source();
        let answer = || PacketBuilder::ethernet2(SERVICE_MAC.into_array(), guest_mac);
        let mut written = Vec::new();
        let (source, destination): (IpAddr, IpAddr) = match packet.net? {
            NetSlice::Ipv4(it) => (
                it.header().source().into(),
                it.header().destination().into(),
            ),
            NetSlice::Ipv6(it) => (
                it.header().source().into(),
                it.header().destination().into(),
            ),
            NetSlice::Arp(it) => {
                let asked = it.to_packet().try_eth_ipv4().ok()?;
                let reply = ArpEthIpv4Packet {
                    operation: ArpOperation::REPLY,
                    sender_mac: SERVICE_MAC.into_array(),
                    sender_ipv4: asked.target_ipv4,
                    target_mac: asked.sender_mac,
                    target_ipv4: asked.sender_ipv4,
                };
                answer().arp(reply.into()).write(&mut written).ok()?;
                return Some(Self::Neighbour(written));
            }
        };
        let ends = |from, to| {
            let end = |mac: [u8; 6], address, port| End {
                mac: mac.into(),
                address: SocketAddr::new(address, port),
            };
            Ends {
                guest: end(guest_mac, source, from),
                service: end(link.destination(), destination, to),
            }
        };
        match (packet.transport?, source) {
            (TransportSlice::Udp(it), _) => {
                let ends = ends(it.source_port(), it.destination_port());
                Some(Self::Udp(ends, it.payload().into()))
            }
            (TransportSlice::Tcp(it), _) if is_one_host(source) && is_one_host(destination) => {
                let ends = ends(it.source_port(), it.destination_port());
                Some(Self::Tcp(ends, frame[ETHERNET_HEADER..].into()))
            }
            (TransportSlice::Icmpv6(it), IpAddr::V6(guest)) if is_one_host(source) => {
                let target = *it.payload().first_chunk::<16>()?;
                let flags = NeighborAdvertisementHeader {
                    router: false,
                    solicited: true,
                    r#override: true,
                };
                let body = [&target[..], &TARGET_MAC_OPTION, SERVICE_MAC.as_bytes()].concat();
                let header = answer().ipv6(target, guest.octets(), ON_LINK);
                let header = header.icmpv6(Icmpv6Type::NeighborAdvertisement(flags));
                header.write(&mut written, &body).ok()?;
                Some(Self::Neighbour(written))
            }
            _ => None,
        }
    }
}

/// The way back to the port that asked.
#[derive(Clone)]
pub(super) struct Guest {
    pub switch: Switch,
    pub table: Table,
    pub ofport: OfPort,
    pub port: PortId,
    pub pace: Arc<Pace>,
}

impl Guest {
    /// A late answer must not reach another port that has got the ofport since.
    pub async fn send(&self, frame: &[u8]) {
        let output = [Action::Output(self.ofport)];
        if self.table.find(self.ofport, |it| Some(it.port())) == Some(self.port)
            && let Err(error) = (self.switch.send_packet(OfPort::CONTROLLER, &output, frame)).await
        {
            tracing::debug!("Cannot answer port {}: {error}", self.port);
        }
    }

    pub async fn send_udp(&self, Ends { guest, service }: Ends, payload: &[u8]) {
        let link = PacketBuilder::ethernet2(service.mac.into_array(), guest.mac.into_array());
        let header = match (service.address.ip(), guest.address.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), HOP_LIMIT),
            (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), HOP_LIMIT),
            _ => return,
        };
        let (header, mut frame) = (
            header.udp(service.address.port(), guest.address.port()),
            Vec::new(),
        );
        if header.write(&mut frame, payload).is_ok() {
            self.send(&frame).await;
        }
    }

    pub async fn send_ip(self, Ends { guest, service }: Ends, packet: Vec<u8>) {
        self.pace.turn().await;
        let kind = match guest.address {
            SocketAddr::V4(_) => EtherType::IPV4,
            SocketAddr::V6(_) => EtherType::IPV6,
        };
        let kind = kind.0.to_be_bytes();
        let frame = [guest.mac.as_bytes(), service.mac.as_bytes(), &kind, &packet].concat();
        self.send(&frame).await;
    }
}
