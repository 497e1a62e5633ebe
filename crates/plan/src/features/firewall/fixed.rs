//! The firewall's flows that are the same for every port.

use std::net::Ipv6Addr;

use ipnet::IpNet;
use neutron::Family;
use openflow::ip_proto::UDP;
use openflow::{Action, CtState, Field, Flow, Match};

use super::verdicts::{Leg, tracked};
use super::{FAMILIES, REASSEMBLY_ZONE, deliver, fragment, ip, switching, track};
use crate::pipeline::icmpv6::{
    MLD, NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION, ROUTER_ADVERTISEMENT, ROUTER_SOLICITATION,
};
use crate::pipeline::integration::{
    EGRESS_BASE, EGRESS_RULES, EGRESS_SWITCHING, INGRESS_BASE, INGRESS_RULES,
};
use crate::pipeline::{
    Fragment, ICMP_REGISTER, default_drop, drop, echo_reply, goto, note_icmp_header, noted_icmp,
    only, priority,
};
use crate::{DatapathType, FirewallConfig};

pub(crate) fn flows(config: &FirewallConfig, datapath: DatapathType) -> Vec<Flow> {
    let mut flows = Vec::from(
        [
            EGRESS_BASE,
            EGRESS_RULES,
            EGRESS_SWITCHING,
            INGRESS_BASE,
            INGRESS_RULES,
        ]
        .map(default_drop),
    );
    flows.extend(
        impersonations().map(|matches| drop(EGRESS_RULES, priority::IMPERSONATION, matches)),
    );
    for table in [EGRESS_RULES, INGRESS_RULES] {
        flows.extend(
            FAMILIES
                .into_iter()
                .flat_map(|family| stateless_echo_replies(table, family)),
        );
    }
    flows.extend(super::verdicts::fixed_flows());
    flows.extend(egress_exemptions());
    flows.extend(switching::fixed_flows(config, datapath));
    flows.extend(ingress(config));
    flows
}

/// DHCP's ports: the client's, then the server's.
fn dhcp_ports(family: Family) -> (u16, u16) {
    match family {
        Family::V4 => (68, 67),
        Family::V6 => (546, 547),
    }
}

fn udp(family: Family, source: u16, destination: u16) -> Match {
    ip(family)
        .ip_proto(UDP)
        .exact(Field::UdpSrc, source.into())
        .exact(Field::UdpDst, destination.into())
}

pub(super) fn dhcp_request(family: Family) -> Match {
    let (client, server) = dhcp_ports(family);
    udp(family, client, server)
}

pub(super) fn dhcp_reply(family: Family) -> Match {
    let (client, server) = dhcp_ports(family);
    udp(family, server, client)
}

/// What only a DHCP server or a router may send, whole or in fragments. A client takes an answer
/// from any source port.
fn impersonations() -> impl Iterator<Item = Match> {
    let to_dhcp_clients = FAMILIES.into_iter().flat_map(|family| {
        let client = dhcp_ports(family).0.into();
        let fragments = |leg, field| {
            tracked(fragment(ip(family), true), leg)
                .exact(Field::CtProto, UDP.into())
                .exact(field, client)
        };
        [
            ip(family).ip_proto(UDP).exact(Field::UdpDst, client),
            fragments(Leg::Opening, Field::CtDstPort),
            fragments(Leg::Reply, Field::CtSrcPort),
        ]
    });
    // Fragments that conntrack cannot place could be any of these.
    let unplaced = |matches| {
        fragment(matches, true).ct_state(CtState::TRACKED | CtState::INVALID, CtState::NONE)
    };
    let others = [
        Match::any().icmpv6(ROUTER_ADVERTISEMENT),
        unplaced(ip(Family::V4).ip_proto(UDP)),
        unplaced(ip(Family::V6)),
    ];
    to_dhcp_clients.chain(others)
}

/// Reassembly knows of no request, so it finds a stateless port's echo reply invalid. The rules
/// get to see such fragments untracked. Later ones cannot be told from any other message's.
fn stateless_echo_replies(table: u8, family: Family) -> [Flow; 3] {
    let unplaced = |which| {
        only(ip(family), which)
            .ct_state(CtState::TRACKED | CtState::INVALID, CtState::NONE)
            .ct_zone(REASSEMBLY_ZONE)
    };
    let first = || unplaced(Fragment::First).ip_proto(family.icmp_protocol());
    let later = match family {
        Family::V4 => unplaced(Fragment::Later).ip_proto(family.icmp_protocol()),
        Family::V6 => unplaced(Fragment::Later),
    };
    let untrack = || vec![Action::set_reg(ICMP_REGISTER, 0), Action::CtClear];
    [
        (
            first().reg(ICMP_REGISTER, 0),
            note_icmp_header(family).into(),
        ),
        (noted_icmp(first(), echo_reply(family)), untrack()),
        (later, untrack()),
    ]
    .map(|(matches, actions)| {
        let actions = actions.into_iter().chain([Action::Resubmit(table)]);
        Flow::new(table, priority::ECHO_FRAGMENT, matches, actions)
    })
}

/// What a port with a checked source may send whatever its rules say, and what never.
fn egress_exemptions() -> impl Iterator<Item = Flow> {
    let discovery = MLD
        .into_iter()
        .chain([ROUTER_SOLICITATION, NEIGHBOUR_SOLICITATION]);
    let exempt = discovery
        .map(|kind| Match::any().icmpv6(kind))
        .chain(FAMILIES.map(dhcp_request));
    let untracked = [Action::CtClear, Action::GotoTable(EGRESS_SWITCHING)];
    let unspecified = IpNet::V6(Ipv6Addr::UNSPECIFIED.into());
    exempt
        .map(move |matches| Flow::new(EGRESS_RULES, priority::EXEMPT, matches, untracked.clone()))
        .chain([
            drop(
                EGRESS_RULES,
                priority::UNSPECIFIED_SOURCE,
                Match::any().ip_src(unspecified),
            ),
            drop(
                EGRESS_RULES,
                priority::FOREIGN_TARGET,
                Match::any().icmpv6(NEIGHBOUR_ADVERTISEMENT),
            ),
            goto(EGRESS_RULES, priority::RELATED, related(), EGRESS_SWITCHING),
        ])
}

/// ICMP errors about a tracked connection.
fn related() -> Match {
    Match::any().ct_state(
        CtState::TRACKED | CtState::RELATED,
        CtState::NEW | CtState::INVALID,
    )
}

fn ingress(config: &FirewallConfig) -> impl Iterator<Item = Flow> {
    let discovery = [
        MLD[0],
        ROUTER_ADVERTISEMENT,
        NEIGHBOUR_SOLICITATION,
        NEIGHBOUR_ADVERTISEMENT,
    ];
    let exempt = (discovery.map(|kind| Match::any().icmpv6(kind)).into_iter())
        .chain(FAMILIES.map(dhcp_reply))
        .chain([Match::any().arp()])
        .chain(
            config
                .permitted_ethertypes
                .iter()
                .map(|&ethertype| Match::any().eth_type(ethertype)),
        );
    let untracked = FAMILIES.map(|family| {
        let matches = ip(family).ct_state(CtState::NONE, CtState::TRACKED);
        Flow::new(
            INGRESS_BASE,
            priority::TRACK_INGRESS,
            matches,
            [track(INGRESS_RULES)],
        )
    });
    exempt
        .map(|matches| Flow::new(INGRESS_BASE, priority::EXEMPT_INGRESS, matches, [deliver()]))
        .chain(untracked)
        .chain([
            goto(
                INGRESS_BASE,
                priority::TRACKED_INGRESS,
                Match::any().ct_state(CtState::TRACKED, CtState::NONE),
                INGRESS_RULES,
            ),
            Flow::new(INGRESS_RULES, priority::RELATED, related(), [deliver()]),
        ])
}
