//! The frames of a conversation's start.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use model::{Direction, Family, MacAddr, Probe};
use netfilter::{BridgedPacket, Device, Header};
use openflow::ip_proto::{SCTP, TCP, UDP};
use openflow::trace::Packet;
use openflow::{Field, eth_type};
use serde::{Deserialize, Serialize};

use super::{Conversation, Station, Traffic};

/// Stands for a MAC that is not known.
const SOME_MAC: MacAddr = MacAddr::new(2, 0, 0, 0, 0, 1);
/// An ephemeral port, as a client would pick.
const SOME_PORT: u16 = 49152;
/// Each of DHCP's ports is spoken to from the other.
const DHCP_PORTS: [(u16, u16); 4] = [(67, 68), (68, 67), (546, 547), (547, 546)];
const ECHOES: [(Family, u8, u8); 2] = [(Family::V4, 8, 0), (Family::V6, 128, 129)];
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const SYN: u16 = 0x02;
const ACK: u16 = 0x10;

/// In the order in which they are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FrameKind {
    /// An ARP request or a neighbour solicitation.
    Solicitation,
    Advertisement,
    First,
    Reply,
}

impl FrameKind {
    /// Whether the conversation's opener sends it.
    pub fn is_forward(self) -> bool {
        matches!(self, Self::Solicitation | Self::First)
    }
}

#[derive(Clone)]
pub(crate) struct Frame {
    pub kind: FrameKind,
    pub source_mac: MacAddr,
    pub destination_mac: MacAddr,
    source: IpAddr,
    destination: IpAddr,
    /// The protocol and its header. `None` for ARP.
    payload: Option<(u8, Header)>,
    /// The address that neighbour discovery is about.
    target: Option<IpAddr>,
    /// Whether conntrack would know it for an answer.
    pub is_reply: bool,
}

fn mac_of(station: &Station) -> MacAddr {
    station.mac.unwrap_or(SOME_MAC)
}

fn ports(source: u16, destination: u16) -> Header {
    Header::Ports {
        source,
        destination,
    }
}

impl Conversation {
    pub(crate) fn frames(&self) -> Vec<Frame> {
        let (from, to) = (&self.from, &self.to);
        let first = Frame {
            kind: FrameKind::First,
            source_mac: mac_of(from),
            destination_mac: mac_of(to),
            source: from.address,
            destination: to.address,
            payload: None,
            target: None,
            is_reply: false,
        };
        let discovery = first.discovery(from.on_link, to.on_link);
        match self.traffic {
            Traffic::Arp => discovery.into(),
            Traffic::Dhcp => first.dhcp().into(),
            Traffic::Ip(probe) => {
                let packets = first.with_reply(probe, self.source_port);
                discovery.into_iter().chain(packets).collect()
            }
        }
    }
}

impl Frame {
    fn family(&self) -> Family {
        Family::of(self.source.into())
    }

    fn answered_by(&self, kind: FrameKind, payload: Option<(u8, Header)>) -> Self {
        Self {
            kind,
            source_mac: self.destination_mac,
            destination_mac: self.source_mac,
            source: self.destination,
            destination: self.source,
            payload,
            ..*self
        }
    }

    fn discovery(&self, source: IpAddr, target: IpAddr) -> [Self; 2] {
        let icmp = |kind| Some((Family::V6.icmp_protocol(), Header::Icmp { kind, code: 0 }));
        let mut request = Self {
            kind: FrameKind::Solicitation,
            source,
            destination: target,
            ..*self
        };
        let mut answer = request.answered_by(FrameKind::Advertisement, None);
        request.destination_mac = MacAddr::broadcast();
        if let IpAddr::V6(address) = target {
            let [.., a, b, c] = address.octets();
            let group = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits();
            request.destination = Ipv6Addr::from_bits(group | address.to_bits() & 0xff_ffff).into();
            request.destination_mac = MacAddr::new(0x33, 0x33, 0xff, a, b, c);
            (request.payload, request.target) = (icmp(NEIGHBOUR_SOLICITATION), Some(target));
            (answer.payload, answer.target) = (icmp(NEIGHBOUR_ADVERTISEMENT), Some(target));
        }
        [request, answer]
    }

    fn dhcp(&self) -> [Self; 2] {
        let discover = Self {
            destination_mac: MacAddr::broadcast(),
            source: Ipv4Addr::UNSPECIFIED.into(),
            destination: Ipv4Addr::BROADCAST.into(),
            payload: Some((UDP, ports(68, 67))),
            ..*self
        };
        let offer = self.answered_by(FrameKind::Reply, Some((UDP, ports(67, 68))));
        [discover, offer]
    }

    fn with_reply(mut self, probe: Probe, source_port: Option<u16>) -> Vec<Self> {
        let family = self.family();
        let (protocol, header, answer) = match probe {
            Probe::Port { protocol, port } => {
                let of_dhcp = DHCP_PORTS.iter().find(|it| protocol == UDP && it.0 == port);
                let source = (source_port.or(of_dhcp.map(|it| it.1))).unwrap_or(SOME_PORT);
                (protocol, ports(source, port), Some(ports(port, source)))
            }
            Probe::Icmp { kind, code } => {
                let (_, request, reply) = ECHOES[usize::from(family == ECHOES[1].0)];
                let kind = kind.unwrap_or(request);
                let answer = (kind == request).then_some(Header::Icmp { kind: reply, code });
                (family.icmp_protocol(), Header::Icmp { kind, code }, answer)
            }
        };
        self.payload = Some((protocol, header));
        let reply = answer.map(|header| Self {
            is_reply: true,
            ..self.answered_by(FrameKind::Reply, Some((protocol, header)))
        });
        [self].into_iter().chain(reply).collect()
    }

    /// As flows see it.
    pub fn fields(&self) -> Packet {
        use Field::*;

        let frame = (Packet::default().with_mac(EthSrc, self.source_mac))
            .with_mac(EthDst, self.destination_mac);
        let Some((protocol, header)) = &self.payload else {
            let is_request = self.kind.is_forward();
            let target_mac = if is_request {
                MacAddr::nil()
            } else {
                self.destination_mac
            };
            return (frame.with(EthType, eth_type::ARP))
                .with(ArpOp, if is_request { 1_u8 } else { 2 })
                .with_mac(ArpSha, self.source_mac)
                .with_mac(ArpTha, target_mac)
                .with_address(ArpSpa, self.source)
                .with_address(ArpTpa, self.destination);
        };
        let (ethertype, addresses, icmp) = match self.family() {
            Family::V4 => (eth_type::IPV4, [Ipv4Src, Ipv4Dst], [IcmpType, IcmpCode]),
            Family::V6 => (eth_type::IPV6, [Ipv6Src, Ipv6Dst], [Icmpv6Type, Icmpv6Code]),
        };
        let mut packet = (frame.with(EthType, ethertype).with(IpProto, *protocol))
            .with_address(addresses[0], self.source)
            .with_address(addresses[1], self.destination);
        if let Some(target) = self.target {
            packet = packet.with_address(NdTarget, target);
        }
        let fields = match *protocol {
            TCP => [TcpSrc, TcpDst],
            SCTP => [SctpSrc, SctpDst],
            _ => [UdpSrc, UdpDst],
        };
        if *protocol == TCP {
            packet = packet.with(TcpFlags, if self.is_reply { SYN | ACK } else { SYN });
        }
        match *header {
            Header::Icmp { kind, code } => packet.with(icmp[0], kind).with(icmp[1], code),
            Header::Ports {
                source,
                destination,
            } => packet.with(fields[0], source).with(fields[1], destination),
        }
    }

    /// As iptables sees it, unless it is ARP.
    pub fn bridged(&self, guest: Device, direction: Direction) -> Option<BridgedPacket> {
        let (protocol, header) = self.payload?;
        Some(BridgedPacket {
            guest,
            direction,
            source_mac: self.source_mac,
            destination_mac: self.destination_mac,
            source: self.source,
            destination: self.destination,
            protocol,
            header,
            is_reply: self.is_reply,
        })
    }

    /// As security groups see it, unless it is ARP.
    pub fn for_rules(&self) -> Option<model::Packet> {
        let probe = match self.payload? {
            (protocol, Header::Ports { destination, .. }) => Probe::Port {
                protocol,
                port: destination,
            },
            (_, Header::Icmp { kind, code }) => Probe::Icmp {
                kind: Some(kind),
                code,
            },
        };
        Some(model::Packet {
            source: self.source,
            destination: self.destination,
            probe,
        })
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (source, target) = (self.source, self.target.unwrap_or(self.destination));
        match (self.kind, self.for_rules(), source.is_ipv4()) {
            (FrameKind::Solicitation, _, true) => write!(f, "ARP from {source} for {target}"),
            (FrameKind::Solicitation, ..) => {
                write!(f, "the neighbour solicitation from {source} for {target}")
            }
            (FrameKind::Advertisement, _, true) => write!(f, "the ARP answer from {source}"),
            (FrameKind::Advertisement, ..) | (_, None, _) => {
                write!(f, "the neighbour advertisement from {source}")
            }
            (FrameKind::First, Some(packet), _) => packet.fmt(f),
            (FrameKind::Reply, Some(packet), _) => write!(f, "the answer, {packet}"),
        }
    }
}
