//! The kernel's table of connections, by ctnetlink. The calls block, but never wait for an event.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netlink::{NETFILTER_HEADER, attribute, find, fixed, nested, receive, request};
use crate::connections::{Connection, Service};
use crate::{ConnectionCounts, Initiator};

// The numbers are those of linux/netfilter/nfnetlink_conntrack.h and its neighbours.
const IPCTNL_MSG_CT_NEW: u16 = 0x100;
const IPCTNL_MSG_CT_GET: u16 = 0x101;
const IPCTNL_MSG_CT_DELETE: u16 = 0x102;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4: [u16; 2] = [1, 2];
const CTA_IP_V6: [u16; 2] = [3, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_PORTS: [u16; 2] = [2, 3];
/// The id, the type and the code.
const CTA_PROTO_ICMP: [u16; 3] = [4, 5, 6];
const CTA_PROTO_ICMPV6: [u16; 3] = [7, 8, 9];
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];
const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 8;
pub(crate) const IPS_EXPECTED: u32 = 1;
const IPS_SEEN_REPLY: u32 = 2;
pub(crate) const IPS_ASSURED: u32 = 4;

pub(crate) mod tcp {
    pub const SYN_SENT: u8 = 1;
    pub const ESTABLISHED: u8 = 3;
    pub const CLOSE_WAIT: u8 = 5;
}

pub(crate) struct Entry {
    pub connection: Connection,
    pub status: u32,
    pub tcp_state: Option<u8>,
    pub seconds_left: u32,
    id: [u8; 4],
    family: u8,
    /// As the kernel gave it, since it may hold more than `connection` does.
    tuple: Vec<u8>,
}

impl Entry {
    /// `None` for one of the default zone, which no guest has.
    fn read(message: &[u8]) -> Option<Self> {
        let (&[family, ..], all) = message.split_first_chunk::<NETFILTER_HEADER>()?;
        let zone = u16::from_be_bytes(fixed(all, CTA_ZONE)?);
        let tuple = find(all, CTA_TUPLE_ORIG)?;
        let (ip, proto) = (find(tuple, CTA_TUPLE_IP)?, find(tuple, CTA_TUPLE_PROTO)?);
        let byte = |within, kind| fixed(within, kind).map(u8::from_be_bytes);
        let word = |kind| fixed(proto, kind).map(u16::from_be_bytes);
        let [source, destination] = CTA_PROTO_PORTS.map(word);
        let ports = source
            .zip(destination)
            .map(|(source, destination)| Service::Ports {
                source,
                destination,
            });
        let icmp = |[id, kind, code]: [u16; 3]| {
            Some(Service::Icmp {
                kind: byte(proto, kind)?,
                code: byte(proto, code)?,
                id: word(id)?,
            })
        };
        let tcp = find(all, CTA_PROTOINFO).and_then(|info| find(info, CTA_PROTOINFO_TCP));
        let mark = fixed(all, CTA_MARK).map_or(0, u32::from_be_bytes);
        Some(Self {
            connection: Connection {
                zone,
                protocol: byte(proto, CTA_PROTO_NUM)?,
                source: address(ip, 0)?,
                destination: address(ip, 1)?,
                service: (ports.or_else(|| icmp(CTA_PROTO_ICMP)))
                    .or_else(|| icmp(CTA_PROTO_ICMPV6))
                    .unwrap_or(Service::Other),
                from_guest: mark & Initiator::Guest as u32 != 0,
                from_network: mark & Initiator::Network as u32 != 0,
            },
            status: u32::from_be_bytes(fixed(all, CTA_STATUS)?),
            tcp_state: tcp.and_then(|tcp| byte(tcp, CTA_PROTOINFO_TCP_STATE)),
            seconds_left: fixed(all, CTA_TIMEOUT).map_or(0, u32::from_be_bytes),
            id: fixed(all, CTA_ID)?,
            family,
            tuple: tuple.to_vec(),
        })
    }
}

/// A tuple's source is end 0, and its destination end 1.
fn address(ip: &[u8], end: usize) -> Option<IpAddr> {
    let v4 = fixed::<4>(ip, CTA_IP_V4[end]).map(IpAddr::from);
    v4.or_else(|| fixed::<16>(ip, CTA_IP_V6[end]).map(IpAddr::from))
}

/// Counts all entries by zone, and those that have an asked address at either end. It keeps none.
pub(crate) fn count(asked: &[(u16, IpAddr)]) -> io::Result<ConnectionCounts> {
    let mut by_zone = BTreeMap::new();
    let mut by_address = BTreeMap::from_iter(asked.iter().map(|&pair| (pair, 0)));
    let mut add = |message: &[u8]| {
        let all = message.get(NETFILTER_HEADER..)?;
        let zone = fixed(all, CTA_ZONE).map_or(0, u16::from_be_bytes);
        *by_zone.entry(zone).or_default() += 1;
        let ip = find(find(all, CTA_TUPLE_ORIG)?, CTA_TUPLE_IP)?;
        let (source, destination) = (address(ip, 0)?, address(ip, 1)?);
        for end in std::iter::once(source).chain((destination != source).then_some(destination)) {
            by_address.entry((zone, end)).and_modify(|it| *it += 1);
        }
        Some(())
    };
    let dump = Dump::start()?;
    while !receive(&dump.0, |message| _ = add(message))? {}
    let counted = |pair: &(u16, IpAddr)| (pair.0, pair.1, by_address[pair]);
    Ok(ConnectionCounts {
        by_zone,
        by_address: asked.iter().map(counted).collect(),
    })
}

/// All entries, a few at a time. Those that come or go meanwhile may be missed.
pub(crate) struct Dump(Socket);

impl Dump {
    pub fn start() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_NETFILTER)?;
        socket.send(&request(IPCTNL_MSG_CT_GET, NLM_F_DUMP, 0, 0, &[]), 0)?;
        Ok(Self(socket))
    }

    /// Returns whether those were the last.
    pub fn read_more(&mut self, entries: &mut Vec<Entry>) -> io::Result<bool> {
        receive(&self.0, |message| entries.extend(Entry::read(message)))
    }
}

/// Each change returns false if the entry has gone since it was listed.
pub(crate) struct EntryWriter(Socket);

impl EntryWriter {
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_NETFILTER).map(Self)
    }

    pub fn delete(&self, entry: &Entry) -> io::Result<bool> {
        self.change(IPCTNL_MSG_CT_DELETE, entry, &attribute(CTA_ID, &entry.id))
    }

    /// The entry also becomes assured, and stops checking windows, which it loses sight of in any
    /// state but its true one.
    pub fn set_tcp_state(&self, entry: &Entry, state: u8, seconds: u32) -> io::Result<bool> {
        let mut tcp = attribute(CTA_PROTOINFO_TCP_STATE, &[state]);
        for kind in CTA_PROTOINFO_TCP_FLAGS {
            // The value, and its mask.
            tcp.extend(attribute(kind, &[IP_CT_TCP_FLAG_BE_LIBERAL; 2]));
        }
        let status = entry.status | IPS_SEEN_REPLY | IPS_ASSURED;
        let attributes = [
            attribute(CTA_STATUS, &status.to_be_bytes()),
            attribute(CTA_TIMEOUT, &seconds.to_be_bytes()),
            nested(CTA_PROTOINFO, &nested(CTA_PROTOINFO_TCP, &tcp)),
        ];
        self.change(IPCTNL_MSG_CT_NEW, entry, &attributes.concat())
    }

    fn change(&self, kind: u16, entry: &Entry, more: &[u8]) -> io::Result<bool> {
        let tuple = nested(CTA_TUPLE_ORIG, &entry.tuple);
        let zone = attribute(CTA_ZONE, &entry.connection.zone.to_be_bytes());
        let attributes = [&tuple, &zone, more].concat();
        (self.0).send(&request(kind, NLM_F_ACK, entry.family, 0, &attributes), 0)?;
        match receive(&self.0, |_| ()).map_err(|error| (error.kind(), error)) {
            Ok(_) => Ok(true),
            // The second is for an entry that is dying.
            Err((io::ErrorKind::NotFound | io::ErrorKind::ResourceBusy, _)) => Ok(false),
            Err((_, error)) => Err(error),
        }
    }
}
