//! The chains that all filtered ports share: what passes whatever the rules say, and what never.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use model::{Direction, Family, Packet, Probe};
use netfilter::{CtMatch, End, Initiator, Match, Piece, Rule, Target};
use openflow::ip_proto::{ICMPV6, IGMP, UDP};

use super::{chain, chain_name};
use crate::Planner;
use crate::pipeline::icmpv6::*;
use crate::pipeline::{IPV4_GROUPS, IPV6_GROUPS, IPV6_LINK_GROUPS, dhcp_ports};

/// What a guest may send before it has an address. The switch checks its MAC.
pub(super) const UNADDRESSED: &str = "unaddressed";
/// For packets whose source has been checked.
pub(super) const EGRESS: &str = "egress";
pub(super) const INGRESS: &str = "ingress";

/// The guest may be its network's querier or router.
const RECEIVED_IF_MULTICAST: [u8; 4] = [MLD[1], MLD[2], MLD[3], ROUTER_SOLICITATION];
/// The switch checks an advertisement's target.
fn always_sent() -> impl Iterator<Item = u8> {
    DISCOVERY.into_iter().chain([NEIGHBOUR_ADVERTISEMENT])
}

impl Planner {
    /// Whether iptables lets the packet pass whatever the groups say, or drops it.
    pub fn fixed_iptables_verdict(direction: Direction, packet: &Packet) -> Option<bool> {
        let family = Family::of(packet.source.into());
        let is_multicast = packet.destination.is_multicast();
        if let Probe::Port { protocol, port } = packet.probe {
            return match (protocol, direction) {
                (UDP, Direction::Egress) => (port == dhcp_ports(family).0).then_some(false),
                (IGMP, Direction::Ingress) => {
                    (family == Family::V4 && is_multicast).then_some(true)
                }
                _ => None,
            };
        }
        if family != Family::V6 {
            return None;
        }
        let (kind, _) = packet.message()?;
        match direction {
            Direction::Ingress if is_multicast && RECEIVED_IF_MULTICAST.contains(&kind) => {
                Some(true)
            }
            Direction::Ingress => ALWAYS_RECEIVED.contains(&kind).then_some(true),
            Direction::Egress if kind == ROUTER_ADVERTISEMENT => Some(false),
            Direction::Egress => always_sent().any(|sent| sent == kind).then_some(true),
        }
    }
}

/// Drops what no guest may send. Each port has these rules, so that it has their counters.
pub(super) fn forbidden(family: Family) -> Vec<Rule> {
    let client = dhcp_ports(family).0;
    // Clients take an answer from any port.
    let to_client = [
        Match::Protocol(UDP),
        Match::Ports(End::Destination, client, client),
    ];
    let mut rules = vec![Rule::new(to_client, Target::Drop)];
    if family == Family::V6 {
        rules.push(Rule::new(icmpv6(ROUTER_ADVERTISEMENT), Target::Drop));
    }
    rules
}

pub(super) fn chains(family: Family) -> [Piece; 3] {
    let (client, server) = dhcp_ports(family);
    let mut unaddressed = Vec::new();
    // A port that keeps an older version's chains has these drops only here.
    let mut egress = forbidden(family);
    egress.push(accept(udp(client, server)));
    let mut ingress = vec![accept(udp(server, client))];

    if family == Family::V4 {
        let addresses = [
            host(End::Source, Ipv4Addr::UNSPECIFIED),
            host(End::Destination, Ipv4Addr::BROADCAST),
        ];
        unaddressed.push(accept(udp(client, server).into_iter().chain(addresses)));
        // Snooping depends on queries and reports.
        let multicast = Match::Address(End::Destination, IPV4_GROUPS);
        ingress.push(accept([Match::Protocol(IGMP), multicast]));
    } else {
        let addresses = [
            host(End::Source, Ipv6Addr::UNSPECIFIED),
            Match::Address(End::Destination, IPV6_LINK_GROUPS),
        ];
        unaddressed.extend(DISCOVERY.map(|kind| accept(icmpv6(kind).into_iter().chain(addresses))));
        egress.extend(always_sent().map(icmpv6).map(accept));
        ingress.extend(ALWAYS_RECEIVED.map(icmpv6).map(accept));
        let multicast = Match::Address(End::Destination, IPV6_GROUPS);
        let message = |kind| accept(icmpv6(kind).into_iter().chain([multicast]));
        ingress.extend(RECEIVED_IF_MULTICAST.map(message));
    }
    // These also make the kernel reassemble fragments on a host whose ports are all stateless.
    for (rules, opener) in [
        (&mut egress, Initiator::Guest),
        (&mut ingress, Initiator::Network),
    ] {
        rules.extend(
            [CtMatch::Related, CtMatch::Expected].map(|state| accept([Match::Tracked(state)])),
        );
        // For the sweep of revoked connections.
        let opening = [Match::Tracked(CtMatch::Original)];
        rules.push(Rule::new(opening, Target::OpenedBy(opener)));
    }
    [
        (UNADDRESSED, unaddressed),
        (EGRESS, egress),
        (INGRESS, ingress),
    ]
    .map(|(name, rules)| chain(family, chain_name(name), rules))
}

fn accept(matches: impl IntoIterator<Item = Match>) -> Rule {
    Rule::new(matches, Target::Accept)
}

fn host(end: End, address: impl Into<IpAddr>) -> Match {
    Match::Address(end, IpNet::from(address.into()))
}

fn udp(source: u16, destination: u16) -> [Match; 3] {
    [
        Match::Protocol(UDP),
        Match::Ports(End::Source, source, source),
        Match::Ports(End::Destination, destination, destination),
    ]
}

fn icmpv6(kind: u8) -> [Match; 2] {
    [Match::Protocol(ICMPV6), Match::Icmp(kind, None)]
}
