//! ARP, IGMP, MLD and neighbour discovery, each message with a mark.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use lab::{Frame, Mac};

use super::packet::{Datagram, End, HOP_BY_HOP, ICMPV6, IGMP, mark, octets};

pub const BROADCAST: End = (
    Mac::new(0xff, 0xff, 0xff, 0xff, 0xff, 0xff),
    IpAddr::V4(Ipv4Addr::BROADCAST),
);
pub const ALL_NODES: End = (
    Mac::new(0x33, 0x33, 0, 0, 0, 1),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1)),
);
pub const ALL_HOSTS: End = (
    Mac::new(1, 0, 0x5e, 0, 0, 1),
    IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1)),
);

pub const MLD_QUERY: u8 = 130;
pub const MLD_REPORT: u8 = 131;
pub const MLD_DONE: u8 = 132;
pub const ROUTER_SOLICITATION: u8 = 133;
pub const ROUTER_ADVERTISEMENT: u8 = 134;
pub const NEIGHBOUR_SOLICITATION: u8 = 135;
pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
pub const MLD2_REPORT: u8 = 143;

pub fn arp(operation: u8, from: End, to: End) -> Frame {
    let head = [0, 1, 8, 0, 6, 4, 0, operation];
    let (sender, target) = (octets(from.1), octets(to.1));
    let parts = [
        &head,
        from.0.as_bytes(),
        &sender,
        to.0.as_bytes(),
        &target,
        &mark(),
    ];
    Frame::ethernet(from.0, to.0, 0x0806, &parts.concat())
}

/// A message of MLD or neighbour discovery, with its mark in an experimental option.
pub fn message(kind: u8, from: End, to: End, target: IpAddr) -> Datagram {
    let fields = match kind {
        ROUTER_SOLICITATION | MLD2_REPORT => Vec::new(),
        ROUTER_ADVERTISEMENT => vec![0; 8],
        NEIGHBOUR_SOLICITATION | NEIGHBOUR_ADVERTISEMENT => octets(target),
        _ => octets(ALL_NODES.1),
    };
    let (head, option) = ([kind, 0, 0, 0, 0, 0, 0, 0], [253, 2, 0, 0, 0, 0, 0, 0]);
    let body = [&head[..], &fields, &option, &mark()].concat();
    let datagram = Datagram::new(from, to, ICMPV6, body);
    match kind {
        MLD_QUERY | MLD_REPORT | MLD_DONE | MLD2_REPORT => datagram.behind(HOP_BY_HOP, 16),
        _ => datagram,
    }
}

/// A general query of version 3, with its mark as additional data.
pub fn igmp_query(from: End) -> Frame {
    let fields = [0x11, 100, 0, 0, 0, 0, 0, 0, 2, 125, 0, 0];
    Datagram::new(from, ALL_HOSTS, IGMP, [&fields[..], &mark()].concat()).frame()
}
