//! The chains that all filtered ports share: what passes whatever the rules say, and what never.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use model::Family;
use netfilter::{CtMatch, End, Initiator, Match, Piece, Rule, Target};
use openflow::ip_proto::{ICMPV6, IGMP, UDP};

use super::{chain, chain_name};
use crate::pipeline::icmpv6::*;
use crate::pipeline::{IPV4_GROUPS, IPV6_GROUPS, IPV6_LINK_GROUPS, dhcp_ports};

/// For packets whose source has been checked.
pub(super) const EGRESS: &str = "egress";
pub(super) const INGRESS: &str = "ingress";

/// The guest may be its network's querier or router.
const RECEIVED_IF_MULTICAST: [u8; 4] = [MLD[1], MLD[2], MLD[3], ROUTER_SOLICITATION];
/// The switch checks an advertisement's target.
fn always_sent() -> impl Iterator<Item = u8> {
    DISCOVERY.into_iter().chain([NEIGHBOUR_ADVERTISEMENT])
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
        (netfilter::UNADDRESSED_CHAIN, unaddressed),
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
