//! The kinds of packet that more than one feature tells apart.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use model::Family;
use openflow::ip_proto::UDP;
use openflow::{Action, CtState, Field, MacAddr, Match, OfPort, Subfield, eth_type};

use super::registers::{ICMP_REGISTER, MatchRegister};

pub(crate) const FAMILIES: [Family; 2] = [Family::V4, Family::V6];
pub(crate) const IPV4_GROUPS: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4);
pub(crate) const IPV6_GROUPS: IpNet = ipv6_groups(0xff00, 8);
pub(crate) const IPV6_LINK_GROUPS: IpNet = ipv6_groups(0xff02, 16);
/// Tells a noted header of zeros from none.
const ICMP_NOTED: u32 = 1 << 16;
/// The switch reads one tag, and takes the next for the frame's type.
pub(crate) const TAG_TYPES: [u16; 2] = [0x8100, 0x88a8];
pub(crate) const ARP_REQUEST: u16 = 1;
const ARP_REPLY: u16 = 2;
pub(crate) const GROUP_BIT: MacAddr = MacAddr::new(1, 0, 0, 0, 0, 0);

pub(crate) mod icmpv6 {
    /// The query, then the reports and "done".
    pub const MLD: [u8; 4] = [130, 131, 132, 143];
    pub const ROUTER_SOLICITATION: u8 = 133;
    pub const ROUTER_ADVERTISEMENT: u8 = 134;
    pub const NEIGHBOUR_SOLICITATION: u8 = 135;
    pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
    /// What a guest may send whatever its rules say, even before it has an address.
    pub const DISCOVERY: [u8; 6] = [
        MLD[0],
        MLD[1],
        MLD[2],
        MLD[3],
        ROUTER_SOLICITATION,
        NEIGHBOUR_SOLICITATION,
    ];
    pub const ALWAYS_RECEIVED: [u8; 4] = [
        MLD[0],
        ROUTER_ADVERTISEMENT,
        NEIGHBOUR_SOLICITATION,
        NEIGHBOUR_ADVERTISEMENT,
    ];
}

const fn ipv6_groups(first: u16, len: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0)), len)
}

/// DHCP's ports: the client's, then the server's.
pub(crate) fn dhcp_ports(family: Family) -> (u16, u16) {
    match family {
        Family::V4 => (68, 67),
        Family::V6 => (546, 547),
    }
}

pub(crate) fn ip(family: Family) -> Match {
    with_family(Match::any(), family)
}

pub(crate) fn with_family(matches: Match, family: Family) -> Match {
    matches.eth_type(match family {
        Family::V4 => eth_type::IPV4,
        Family::V6 => eth_type::IPV6,
    })
}

fn udp(family: Family, source: u16, destination: u16) -> Match {
    ip(family)
        .ip_proto(UDP)
        .exact(Field::UdpSrc, source.into())
        .exact(Field::UdpDst, destination.into())
}

pub(crate) fn dhcp_request(family: Family) -> Match {
    let (client, server) = dhcp_ports(family);
    udp(family, client, server)
}

pub(crate) fn dhcp_reply(family: Family) -> Match {
    let (client, server) = dhcp_ports(family);
    udp(family, server, client)
}

/// Packets that have been through conntrack.
pub(crate) fn after_ct(matches: Match) -> Match {
    matches.ct_state(CtState::TRACKED, CtState::NONE)
}

pub(crate) fn before_ct(matches: Match) -> Match {
    matches.ct_state(CtState::NONE, CtState::TRACKED)
}

pub(crate) fn from_port(ofport: OfPort) -> Match {
    Match::any().in_port(ofport)
}

/// Turns a request for `address` into its answer, and sends that back.
pub(crate) fn answer_arp(address: Ipv4Addr, mac: MacAddr) -> [Action; 8] {
    [
        Action::copy(Field::EthSrc, Field::EthDst),
        Action::copy(Field::ArpSha, Field::ArpTha),
        Action::copy(Field::ArpSpa, Field::ArpTpa),
        Action::set_mac(Field::EthSrc, mac),
        Action::set_mac(Field::ArpSha, mac),
        Action::set(Field::ArpSpa, address.to_bits().into()),
        Action::set(Field::ArpOp, ARP_REPLY.into()),
        Action::Output(OfPort::IN_PORT),
    ]
}

#[derive(Clone, Copy)]
pub(crate) enum Fragment {
    First = 1,
    Later = 3,
}

pub(crate) fn only(matches: Match, which: Fragment) -> Match {
    matches.exact(Field::IpFrag, which as u128)
}

pub(crate) fn echo_reply(family: Family) -> u8 {
    match family {
        Family::V4 => 0,
        Family::V6 => 129,
    }
}

pub(crate) fn icmp_fields(family: Family) -> [Field; 2] {
    match family {
        Family::V4 => [Field::IcmpType, Field::IcmpCode],
        Family::V6 => [Field::Icmpv6Type, Field::Icmpv6Code],
    }
}

/// The switch hides a first fragment's ICMP header from matches, but not from actions, which can
/// copy it to a register.
pub(crate) fn note_icmp_header(family: Family) -> [Action; 3] {
    let [kind, code] = icmp_fields(family);
    let copy = |field, offset| Action::Move {
        src: Subfield::whole(field),
        dst: ICMP_REGISTER.bits(offset, 8),
    };
    [ICMP_REGISTER.set(ICMP_NOTED), copy(kind, 0), copy(code, 8)]
}

/// Matches a noted header of this type, with code 0.
pub(crate) fn noted_icmp(matches: Match, kind: u8) -> Match {
    matches.register(ICMP_REGISTER, ICMP_NOTED | u32::from(kind))
}
