//! IP packets that connection tracking takes for real, each marked so that it can be recognised.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicU32, Ordering};

use lab::{Frame, Mac};

pub const HOP_BY_HOP: u8 = 0;
pub const ICMP: u8 = 1;
pub const IGMP: u8 = 2;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const DCCP: u8 = 33;
pub const FRAGMENT: u8 = 44;
pub const ESP: u8 = 50;
pub const ICMPV6: u8 = 58;
pub const NO_NEXT_HEADER: u8 = 59;
pub const DESTINATION_OPTIONS: u8 = 60;
pub const SCTP: u8 = 132;
pub const UDP_LITE: u8 = 136;

/// The client's port and the server's, for each IP version.
pub const DHCP: [(u16, u16); 2] = [(68, 67), (546, 547)];

/// The userspace datapath reassembles no smaller fragments.
pub const LARGE_FRAGMENT: usize = 1280;
const MARK_PREFIX: [u8; 4] = *b"\xf3mrk";
const SEQUENCE: u32 = 1000;

pub type End = (Mac, IpAddr);
pub type Mark = [u8; 8];

pub fn mark() -> Mark {
    let mut mark = [0; 8];
    mark[..4].copy_from_slice(&MARK_PREFIX);
    mark[4..].copy_from_slice(&unique().to_be_bytes());
    mark
}

pub fn marks(frame: &Frame) -> impl Iterator<Item = Mark> {
    let marks = frame.0.windows(8).filter(|at| at.starts_with(&MARK_PREFIX));
    marks.filter_map(|mark| mark.try_into().ok())
}

fn unique() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A source port that has not been used lately, below the guests' own.
pub fn fresh_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    10_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16
}

pub fn link_local(mac: Mac) -> IpAddr {
    let [a, b, c, d, e, f] = mac.into_array();
    let id = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(id)).into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Ports { protocol: u8, from: u16, to: u16 },
    Icmp { kind: u8, code: u8, id: u16 },
    Other(u8),
}

/// A packet's place in a TCP or SCTP handshake.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Open,
    Accept,
    Established,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Packet {
    pub from: End,
    pub to: End,
    pub transport: Transport,
    pub step: Step,
    /// How many tags of VLAN 0 its frame has. A guest reads through them.
    pub priority_tags: u8,
    /// What an ICMP error is about.
    quoted: Option<Box<Packet>>,
}

impl Packet {
    pub fn new(from: End, to: End, transport: Transport) -> Self {
        Self {
            from,
            to,
            transport,
            step: Step::Open,
            priority_tags: 0,
            quoted: None,
        }
    }

    /// The first packet of a new connection to `port`.
    pub fn to_port(from: End, to: End, protocol: u8, port: u16) -> Self {
        Self::between(from, to, protocol, (fresh_port(), port))
    }

    pub fn between(from: End, to: End, protocol: u8, ports: (u16, u16)) -> Self {
        let transport = Transport::Ports {
            protocol,
            from: ports.0,
            to: ports.1,
        };
        Self::new(from, to, transport)
    }

    pub fn echo(from: End, to: End) -> Self {
        let (kind, code, id) = (if to.1.is_ipv6() { 128 } else { 8 }, 0, fresh_port());
        Self::new(from, to, Transport::Icmp { kind, code, id })
    }

    pub fn is_ipv6(&self) -> bool {
        self.to.1.is_ipv6()
    }

    pub fn protocol(&self) -> u8 {
        match self.transport {
            Transport::Ports { protocol, .. } | Transport::Other(protocol) => protocol,
            Transport::Icmp { .. } if self.is_ipv6() => ICMPV6,
            Transport::Icmp { .. } => ICMP,
        }
    }

    pub fn is_for_dhcp_client(&self) -> bool {
        let (client, _) = DHCP[usize::from(self.is_ipv6())];
        matches!(self.transport, Transport::Ports { protocol: UDP, to, .. } if to == client)
    }

    pub fn is_icmp_error(&self) -> bool {
        self.quoted.is_some()
    }

    /// None for an ICMP message that asks for nothing.
    pub fn reply(&self) -> Option<Self> {
        let transport = match self.transport {
            Transport::Ports { protocol, from, to } => Transport::Ports {
                protocol,
                from: to,
                to: from,
            },
            Transport::Icmp { kind, code, id } => {
                let kind = match (self.is_ipv6(), kind, code) {
                    (false, 8, 0) => 0,
                    (false, 13 | 15, 0) | (true, 128, 0) => kind + 1,
                    _ => return None,
                };
                Transport::Icmp { kind, code, id }
            }
            other => other,
        };
        Some(Self::new(self.to, self.from, transport).at(Step::Accept))
    }

    /// The receiver's "port unreachable".
    pub fn refusal(&self) -> Self {
        let (kind, code) = if self.is_ipv6() { (1, 4) } else { (3, 3) };
        Self {
            quoted: Some(Box::new(self.clone())),
            ..Self::new(self.to, self.from, Transport::Icmp { kind, code, id: 0 })
        }
    }

    pub fn at(self, step: Step) -> Self {
        Self { step, ..self }
    }

    /// Each frame made has a mark of its own.
    pub fn frame(&self) -> Frame {
        let payload = match &self.quoted {
            Some(quoted) => quoted.frame().payload(),
            None => mark().to_vec(),
        };
        let frame = self.datagram(&payload).frame();
        (0..self.priority_tags).fold(frame, |frame, _| frame.tagged(0))
    }

    /// The UDP or ICMP packet, grown to three fragments.
    pub fn fragments(&self) -> Vec<Frame> {
        let payload = [&mark()[..], &[0; 2 * LARGE_FRAGMENT], &mark()].concat();
        self.datagram(&payload).fragments(LARGE_FRAGMENT)
    }

    pub fn datagram(&self, payload: &[u8]) -> Datagram {
        let body = match self.transport {
            Transport::Ports { protocol, from, to } => {
                let rest = match protocol {
                    TCP => self.tcp(payload),
                    SCTP => self.sctp(payload),
                    DCCP => [&[5, 0, 0, 0, 1][..], &[0; 11], payload].concat(),
                    _ => [&word(8 + payload.len())[..], &[0, 0], payload].concat(),
                };
                [&from.to_be_bytes()[..], &to.to_be_bytes(), &rest].concat()
            }
            Transport::Icmp { kind, code, id } => {
                [&[kind, code, 0, 0][..], &id.to_be_bytes(), &[0, 0], payload].concat()
            }
            Transport::Other(_) => [&[0; 16], payload].concat(),
        };
        Datagram::new(self.from, self.to, self.protocol(), body)
    }

    /// The mark travels in an experimental option, so that it takes no sequence numbers.
    fn tcp(&self, mark: &[u8]) -> Vec<u8> {
        let (sequence, acknowledged, flags) = match self.step {
            Step::Open => (SEQUENCE, 0, 0x02),
            Step::Accept => (SEQUENCE, SEQUENCE + 1, 0x12),
            Step::Established => (SEQUENCE + 1, SEQUENCE + 1, 0x10),
        };
        let rest = [0x80, flags, 0x20, 0, 0, 0, 0, 0, 253, 12, 0, 0];
        let numbers = [sequence, acknowledged].map(u32::to_be_bytes).concat();
        [&numbers[..], &rest, mark].concat()
    }

    /// An INIT or INIT ACK chunk, with the mark as a padding parameter.
    fn sctp(&self, mark: &[u8]) -> Vec<u8> {
        let (tag, chunk) = match self.step {
            Step::Open => (0, 1),
            _ => (SEQUENCE, 2),
        };
        let words = [
            tag,
            0,
            chunk << 24 | 32,
            SEQUENCE,
            8192,
            0x1_0001,
            1,
            0x8005_000c,
        ];
        [&words.map(u32::to_be_bytes).concat(), mark].concat()
    }
}

/// An IP packet's addresses and content.
#[derive(Clone)]
pub struct Datagram {
    from: End,
    to: End,
    protocol: u8,
    body: Vec<u8>,
}

impl Datagram {
    /// Fills in the checksum of `body`.
    pub fn new(from: End, to: End, protocol: u8, mut body: Vec<u8>) -> Self {
        let pseudo_header = [
            &octets(from.1)[..],
            &octets(to.1),
            &[0, protocol],
            &word(body.len()),
        ];
        let whole = checksum(&[&pseudo_header.concat()[..], &body].concat());
        let (offset, sum) = match protocol {
            ICMP | IGMP => (2, checksum(&body).to_vec()),
            ICMPV6 => (2, whole.to_vec()),
            TCP => (16, whole.to_vec()),
            UDP | UDP_LITE if whole == [0, 0] => (6, vec![0xff, 0xff]),
            UDP | UDP_LITE | DCCP => (6, whole.to_vec()),
            SCTP => (8, crc32c(&body).to_le_bytes().to_vec()),
            _ => (0, Vec::new()),
        };
        body[offset..offset + sum.len()].copy_from_slice(&sum);
        Self {
            from,
            to,
            protocol,
            body,
        }
    }

    /// Puts an IPv6 options header of `length` bytes in front, with a mark in it.
    pub fn behind(mut self, header: u8, length: usize) -> Self {
        let head = [self.protocol, (length / 8 - 1) as u8, 0x1e, 12, 0, 0, 0, 0];
        let mut options = [head, mark()].concat();
        options.resize(length, 0);
        self.body.splice(..0, options);
        self.protocol = header;
        self
    }

    pub fn frame(&self) -> Frame {
        self.wrap(self.protocol, [0; 4], &self.body)
    }

    /// Fragments with `size` bytes of the body each.
    pub fn fragments(&self, size: usize) -> Vec<Frame> {
        let id = unique();
        let fragment = |(index, part): (usize, &[u8])| {
            let offset = index * size;
            let more = usize::from(offset + size < self.body.len());
            if self.to.1.is_ipv6() {
                let place = word(offset | more);
                let body = [&[self.protocol, 0][..], &place, &id.to_be_bytes(), part].concat();
                self.wrap(FRAGMENT, [0; 4], &body)
            } else {
                let fields = id << 16 | (more << 13 | (offset / 8)) as u32;
                self.wrap(self.protocol, fields.to_be_bytes(), part)
            }
        };
        self.body.chunks(size).enumerate().map(fragment).collect()
    }

    fn wrap(&self, protocol: u8, ipv4_fragment: [u8; 4], body: &[u8]) -> Frame {
        let addresses = [octets(self.from.1), octets(self.to.1)].concat();
        let (ethertype, header) = if self.to.1.is_ipv6() {
            let (length, rest) = (word(body.len()), [protocol, 255]);
            let header = [&[0x60, 0, 0, 0][..], &length, &rest, &addresses];
            (0x86dd, header.concat())
        } else {
            let (length, rest) = (word(20 + body.len()), [64, protocol, 0, 0]);
            let mut header = [&[0x45, 0][..], &length, &ipv4_fragment, &rest, &addresses].concat();
            let sum = checksum(&header);
            header[10..12].copy_from_slice(&sum);
            (0x0800, header)
        };
        Frame::ethernet(self.from.0, self.to.0, ethertype, &[&header, body].concat())
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

fn word(number: usize) -> [u8; 2] {
    (number as u16).to_be_bytes()
}

/// The Internet checksum of an even number of bytes.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes.as_chunks().0.iter();
    let sum: u32 = words.map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    (!((folded + (folded >> 16)) as u16)).to_be_bytes()
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    let add = |crc: u32, byte: &u8| (0..8).fold(crc ^ u32::from(*byte), shift);
    !bytes.iter().fold(u32::MAX, add)
}
