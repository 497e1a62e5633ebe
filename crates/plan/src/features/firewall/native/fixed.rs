//! The firewall's flows that are the same for every port.

use std::net::Ipv6Addr;

use ipnet::IpNet;
use model::DropReason::*;
use model::Family;
use openflow::CtState;
use openflow::ip_proto::UDP;

use super::verdicts::{Leg, tracked};
use super::{REASSEMBLY_ZONE, deliver, fragment, switching, track};
use crate::features::prelude::*;
use crate::pipeline::icmpv6::*;
use crate::pipeline::integration::*;

pub(crate) fn flows(config: &FirewallConfig, datapath: DatapathType) -> Vec<Flow> {
    let mut flows = Vec::from(refusals());
    let forbid = |it| EGRESS_RULES.refuse(priority::IMPERSONATION, it, ForbiddenPacket);
    flows.extend(impersonations().map(forbid));
    for family in FAMILIES {
        flows.extend(stateless_echo_replies(EGRESS_RULES, family));
        flows.extend(stateless_echo_replies(INGRESS_RULES, family));
    }
    flows.extend(super::verdicts::fixed_flows());
    flows.extend(egress_exemptions());
    flows.extend(switching::fixed_flows(config, datapath));
    flows.extend(ingress(config));
    flows
}

/// What becomes of a packet that no flow of its port or its groups lets through.
fn refusals() -> [Flow; 9] {
    use priority::{DEFAULT, PLAIN};

    let invalid = || Match::any().ct_state(CtState::TRACKED | CtState::INVALID, CtState::NONE);
    [
        EGRESS_BASE.refuse(PLAIN, Match::any().arp(), SpoofedSource),
        EGRESS_BASE.refuse(PLAIN, ip(Family::V4), SpoofedSource),
        EGRESS_BASE.refuse(PLAIN, ip(Family::V6), SpoofedIpv6Source),
        EGRESS_BASE.refuse(DEFAULT, Match::any(), ForbiddenPacket),
        EGRESS_RULES.refuse(PLAIN, invalid(), InvalidState),
        EGRESS_RULES.refuse(DEFAULT, Match::any(), EgressRule),
        INGRESS_BASE.refuse(DEFAULT, Match::any(), IngressRule),
        INGRESS_RULES.refuse(PLAIN, invalid(), InvalidState),
        INGRESS_RULES.refuse(DEFAULT, Match::any(), IngressRule),
    ]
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
fn stateless_echo_replies(table: Table, family: Family) -> [Flow; 3] {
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
    let again = |matches, actions: &[Action]| {
        let actions = actions.iter().cloned().chain([table.resubmit()]);
        table.flow(priority::ECHO_FRAGMENT, matches, actions)
    };
    let unnoted = first().register(ICMP_REGISTER, 0);
    let untrack = [ICMP_REGISTER.set(0), Action::CtClear];
    [
        again(unnoted, &note_icmp_header(family)),
        again(noted_icmp(first(), echo_reply(family)), &untrack),
        again(later, &untrack),
    ]
}

/// What a port with a checked source may send whatever its rules say, and what never.
fn egress_exemptions() -> impl Iterator<Item = Flow> {
    let discovery = DISCOVERY.map(|kind| Match::any().icmpv6(kind));
    let exempt = discovery.into_iter().chain(FAMILIES.map(dhcp_request));
    let untracked = [Action::CtClear, EGRESS_SWITCHING.jump()];
    let unspecified = Match::any().ip_src(IpNet::V6(Ipv6Addr::UNSPECIFIED.into()));
    let advertisement = Match::any().icmpv6(NEIGHBOUR_ADVERTISEMENT);
    exempt
        .map(move |matches| EGRESS_RULES.flow(priority::EXEMPT, matches, untracked.clone()))
        .chain([
            EGRESS_RULES.refuse(priority::UNSPECIFIED_SOURCE, unspecified, SpoofedIpv6Source),
            EGRESS_RULES.refuse(priority::FOREIGN_TARGET, advertisement, SpoofedIpv6Source),
            EGRESS_RULES.goto(priority::RELATED, related(), EGRESS_SWITCHING),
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
    let ethertypes = config.permitted_ethertypes.iter();
    let exempt = (ALWAYS_RECEIVED.into_iter())
        .map(|kind| Match::any().icmpv6(kind))
        .chain(FAMILIES.map(dhcp_reply))
        .chain([Match::any().arp()])
        .chain(ethertypes.map(|&ethertype| Match::any().eth_type(ethertype)));
    let tracked = after_ct(Match::any());
    let untracked = FAMILIES.map(|family| {
        let matches = before_ct(ip(family));
        INGRESS_BASE.flow(priority::TRACK_INGRESS, matches, [track(INGRESS_RULES)])
    });
    exempt
        .map(|matches| INGRESS_BASE.flow(priority::EXEMPT_INGRESS, matches, [deliver()]))
        .chain(untracked)
        .chain([
            INGRESS_BASE.goto(priority::TRACKED_INGRESS, tracked, INGRESS_RULES),
            INGRESS_RULES.flow(priority::RELATED, related(), [deliver()]),
        ])
}
