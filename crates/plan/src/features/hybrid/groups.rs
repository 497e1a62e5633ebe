//! A group's rules and a set's members, in chains and sets that all their ports share.

use std::collections::BTreeSet;

use netfilter::{ChainName, End, Family, Match, Piece, Reference, Rule, SetName, Target};
use neutron::{Allowance, Direction, GroupId, Member, Remote, Service, SetId, Uuid};

use super::{chain_name, filter_chain};
use crate::view::View;

/// Hop-by-hop, routing, fragment, authentication and destination options. Both drivers look past
/// these headers, so no IPv6 packet has one as its protocol.
const EXTENSION_HEADERS: [u8; 5] = [0, 43, 44, 51, 60];

/// The chain that accepts what the group's rules of one direction allow.
pub(super) fn openings(group: GroupId, direction: Direction) -> ChainName {
    named(
        if direction == Direction::Ingress {
            "I"
        } else {
            "E"
        },
        group,
    )
}

/// The chain that accepts the replies to that.
pub(super) fn replies(group: GroupId, direction: Direction) -> ChainName {
    named(
        if direction == Direction::Ingress {
            "R"
        } else {
            "A"
        },
        group,
    )
}

/// Without IP sets, the chain that accepts packets with a member at this end.
fn members(set: SetId, end: End) -> ChainName {
    named(if end == End::Source { "S" } else { "D" }, id_of(set))
}

fn named(letter: &str, id: impl ToString) -> ChainName {
    chain_name(&format!("{letter}{:.10}", id.to_string().replace('-', "")))
}

fn id_of(set: SetId) -> Uuid {
    match set {
        SetId::Group(id) => id.0,
        SetId::AddressGroup(id) => id.0,
    }
}

fn family_of(family: neutron::Family) -> Family {
    match family {
        neutron::Family::V4 => Family::V4,
        neutron::Family::V6 => Family::V6,
    }
}

fn set_name(set: SetId, family: Family) -> SetName {
    SetName::of(family, &id_of(set).to_string()).expect("every UUID gives a valid name")
}

pub(crate) fn group_pieces(view: &View<'_>, group: GroupId) -> Vec<Piece> {
    let ipset = view.config().firewall.ipset;
    // Every port of the group leads to this one of its chains.
    let own = Reference::Chain(openings(group, Direction::Ingress));
    let mut pieces = vec![Piece::Claim(own, group.0.into_bytes())];
    let named = view.rules(group).filter_map(|it| match it.remote {
        Remote::Set(set) => Some((set, it.family)),
        Remote::Anywhere | Remote::Prefix(_) => None,
    });
    for (set, family) in BTreeSet::from_iter(named) {
        let claim = |name| Piece::Claim(name, id_of(set).into_bytes());
        if ipset {
            let name = set_name(set, family_of(family));
            pieces.push(claim(Reference::Set(name)));
        } else {
            let names = [End::Source, End::Destination].map(|end| members(set, end));
            pieces.extend(names.map(Reference::Chain).map(claim));
        }
    }
    for allowance in view.rules(group) {
        let family = family_of(allowance.family);
        let chains = [
            (openings(group, allowance.direction), false),
            (replies(group, allowance.direction), true),
        ];
        for (name, is_reply) in chains {
            let rule = rule(allowance, family, is_reply, ipset);
            pieces.extend(rule.map(|rule| Piece::Rule(filter_chain(family, name), rule)));
        }
    }
    pieces
}

/// `None` if no packet can match.
fn rule(allowance: &Allowance, family: Family, is_reply: bool, ipset: bool) -> Option<Rule> {
    let mut matches = match allowance.service {
        Service::Any => Vec::new(),
        Service::Protocol(protocol)
            if family == Family::V6 && EXTENSION_HEADERS.contains(&protocol) =>
        {
            return None;
        }
        Service::Protocol(protocol) => vec![Match::Protocol(protocol)],
        Service::Ports(protocol, ref ports) => {
            let server = if is_reply {
                End::Source
            } else {
                End::Destination
            };
            vec![
                Match::Protocol(protocol),
                Match::Ports(server, *ports.start(), *ports.end()),
            ]
        }
        Service::Icmp { kind, code } => {
            let kind = if is_reply {
                icmp_reply(family, kind)?
            } else {
                kind
            };
            vec![
                Match::Protocol(allowance.family.icmp_protocol()),
                Match::Icmp(kind, code),
            ]
        }
    };
    let remote_sends = (allowance.direction == Direction::Ingress) != is_reply;
    let remote = if remote_sends {
        End::Source
    } else {
        End::Destination
    };
    match allowance.remote {
        Remote::Anywhere => {}
        Remote::Prefix(prefix) => matches.push(Match::Address(remote, prefix)),
        Remote::Set(set) if ipset => matches.push(Match::InSet(remote, set_name(set, family))),
        Remote::Set(set) => return Some(Rule::new(matches, Target::Jump(members(set, remote)))),
    }
    Some(Rule::new(matches, Target::Accept))
}

/// The requests that conntrack pairs with replies: echo, timestamp, information and address mask.
fn icmp_reply(family: Family, request: u8) -> Option<u8> {
    match (family, request) {
        (Family::V4, 8) => Some(0),
        (Family::V4, 13 | 15 | 17) | (Family::V6, 128 | 139) => Some(request + 1),
        _ => None,
    }
}

/// As under the stock driver, an address pair of length 0 admits every address, whatever its MAC.
pub(crate) fn member_pieces(view: &View<'_>, set: SetId, member: Member) -> Vec<Piece> {
    let family = Family::of(member.prefix);
    if view.config().firewall.ipset {
        vec![Piece::Member(set_name(set, family), member.prefix)]
    } else {
        let accept = |end| Rule::new([Match::Address(end, member.prefix)], Target::Accept);
        let ends = [End::Source, End::Destination];
        ends.map(|end| Piece::Rule(filter_chain(family, members(set, end)), accept(end)))
            .into()
    }
}
