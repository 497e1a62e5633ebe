//! A group's rules and a set's members, in chains and sets that all their ports share.

use std::collections::BTreeSet;

use model::{Direction, Family, GroupId, Member, Remote, RuleSpec, Service, SetId, Uuid};
use netfilter::{ChainName, End, Match, Piece, Reference, Rule, SetName, Target};
use openflow::ip_proto::TCP;

use super::{chain_name, filter_chain, ip_version};
use crate::Enforcer;
use crate::engine::View;
use crate::port::policy;

/// The chain that accepts what the group's rules of one direction allow.
pub(super) fn openings(group: GroupId, direction: Direction) -> ChainName {
    match direction {
        Direction::Ingress => named("I", group),
        Direction::Egress => named("E", group),
    }
}

/// The chain that accepts the replies to that.
pub(super) fn replies(group: GroupId, direction: Direction) -> ChainName {
    match direction {
        Direction::Ingress => named("R", group),
        Direction::Egress => named("A", group),
    }
}

/// Without IP sets, the chain that accepts packets with a member at this end.
fn members(set: SetId, end: End) -> ChainName {
    named(if end == End::Source { "S" } else { "D" }, id_of(set))
}

/// The chain that accepts packets by a member's address pair of length 0: those with the pair's MAC
/// at this end, or else any.
fn wide_pairs(set: SetId, end: Option<End>) -> ChainName {
    let letter = match end {
        Some(End::Source) => "M",
        Some(End::Destination) => "N",
        None => "W",
    };
    named(letter, id_of(set))
}

const WIDE_PAIR_ENDS: [Option<End>; 3] = [Some(End::Source), Some(End::Destination), None];

fn named(letter: &str, id: impl ToString) -> ChainName {
    chain_name(&format!("{letter}{:.10}", id.to_string().replace('-', "")))
}

fn id_of(set: SetId) -> Uuid {
    match set {
        SetId::Group(id) => id.0,
        SetId::AddressGroup(id) => id.0,
    }
}

fn set_name(set: SetId, family: Family) -> SetName {
    SetName::of(ip_version(family), &id_of(set).to_string()).expect("every UUID gives a valid name")
}

pub(super) fn group_pieces(view: &View<'_>, group: GroupId) -> Vec<Piece> {
    let ipset = view.config().firewall.ipset;
    // Every port of the group leads to this one of its chains.
    let own = Reference::Chain(openings(group, Direction::Ingress));
    let mut pieces = vec![Piece::NameClaim(own, group.0.into_bytes())];
    let rules = view.group(group).into_iter().flat_map(|it| &it.rules);
    let rules = rules.filter_map(|rule| rule.allows.as_ref().ok());
    let named = rules.clone().filter_map(|it| match it.remote {
        Remote::Set(set) => Some((set, it.family)),
        Remote::Anywhere | Remote::Prefix(_) => None,
    });
    for (set, family) in BTreeSet::from_iter(named) {
        let claim = |name| Piece::NameClaim(name, id_of(set).into_bytes());
        pieces.extend(WIDE_PAIR_ENDS.map(|end| claim(Reference::Chain(wide_pairs(set, end)))));
        if ipset {
            let name = set_name(set, family);
            pieces.push(claim(Reference::Set(name)));
        } else {
            let names = [End::Source, End::Destination].map(|end| members(set, end));
            pieces.extend(names.map(Reference::Chain).map(claim));
        }
    }
    let fits = |spec: &&RuleSpec| policy::obstacle(spec, Enforcer::Iptables).is_none();
    for spec in rules.filter(fits) {
        for is_reply in [false, true] {
            add_rule(group, spec, is_reply, ipset, &mut pieces);
        }
    }
    pieces
}

fn add_rule(group: GroupId, spec: &RuleSpec, is_reply: bool, ipset: bool, pieces: &mut Vec<Piece>) {
    let family = spec.family;
    let Some(service) = service(spec, family, is_reply) else {
        return;
    };
    let name = if is_reply { replies } else { openings };
    let chain = filter_chain(family, name(group, spec.direction));
    let rule = |more: Option<Match>, target| Rule::new(service.iter().copied().chain(more), target);
    let remote = end((spec.direction == Direction::Ingress) != is_reply);
    let (whom, target) = match spec.remote {
        Remote::Anywhere => (None, Target::Accept),
        Remote::Prefix(prefix) => (Some(Match::Address(remote, prefix)), Target::Accept),
        Remote::Set(set) if ipset => (
            Some(Match::InSet(remote, set_name(set, family))),
            Target::Accept,
        ),
        Remote::Set(set) => (None, Target::Jump(members(set, remote))),
    };
    pieces.push(Piece::Rule(chain, rule(whom, target)));
    if let Remote::Set(set @ SetId::Group(_)) = spec.remote {
        // A reply can take another way than its request, as through a router, and so has any MAC.
        let pairs = wide_pairs(set, (!is_reply).then_some(remote));
        pieces.push(Piece::JumpIfUsed(chain, rule(None, Target::Jump(pairs))));
    }
}

/// What a TCP reply has that this rule would allow. `None` if there is none, or if only a chain that
/// accepts it could tell.
pub(super) fn tcp_reply(spec: &RuleSpec, ipset: bool) -> Option<Vec<Match>> {
    if !matches!(
        spec.service,
        Service::Any | Service::Protocol(TCP) | Service::Ports(TCP, _)
    ) {
        return None;
    }
    allowed(spec, true, ipset)
}

/// What an opening has that this rule allows. `None` if only a chain that accepts it could tell.
pub(super) fn opening(spec: &RuleSpec, ipset: bool) -> Option<Vec<Match>> {
    allowed(spec, false, ipset)
}

fn allowed(spec: &RuleSpec, is_reply: bool, ipset: bool) -> Option<Vec<Match>> {
    let mut matches = service(spec, spec.family, is_reply)?;
    let remote = end((spec.direction == Direction::Ingress) != is_reply);
    match spec.remote {
        Remote::Anywhere => {}
        Remote::Prefix(prefix) => matches.push(Match::Address(remote, prefix)),
        Remote::Set(set) if ipset => matches.push(Match::InSet(remote, set_name(set, spec.family))),
        Remote::Set(_) => return None,
    }
    Some(matches)
}

fn end(is_sender: bool) -> End {
    if is_sender {
        End::Source
    } else {
        End::Destination
    }
}

/// `None` if no packet can match.
fn service(spec: &RuleSpec, family: Family, is_reply: bool) -> Option<Vec<Match>> {
    Some(match spec.service {
        Service::Any => Vec::new(),
        Service::Protocol(protocol) => vec![Match::Protocol(protocol)],
        Service::Ports(protocol, ref ports) => {
            vec![
                Match::Protocol(protocol),
                Match::Ports(end(is_reply), *ports.start(), *ports.end()),
            ]
        }
        Service::Icmp { kind, code } => {
            let kind = if is_reply {
                icmp_reply(family, kind)?
            } else {
                kind
            };
            vec![
                Match::Protocol(spec.family.icmp_protocol()),
                Match::Icmp(kind, code),
            ]
        }
    })
}

/// The requests that conntrack pairs with replies: echo, timestamp, information and address mask.
fn icmp_reply(family: Family, request: u8) -> Option<u8> {
    match (family, request) {
        (Family::V4, 8) => Some(0),
        (Family::V4, 13 | 15 | 17) | (Family::V6, 128 | 139) => Some(request + 1),
        _ => None,
    }
}

pub(super) fn member_pieces(view: &View<'_>, set: SetId, member: Member) -> Vec<Piece> {
    let family = Family::of(member.prefix);
    if let Some(mac) = member.mac {
        // One port's address pair must not open the group to the whole world.
        let accept = |end: Option<End>| {
            let by_mac = end.map(|end| match end {
                End::Source => Match::SourceMac(mac),
                End::Destination => Match::DestinationMac(mac),
            });
            let chain = filter_chain(family, wide_pairs(set, end));
            Piece::Rule(chain, Rule::new(by_mac, Target::Accept))
        };
        WIDE_PAIR_ENDS.map(accept).into()
    } else if view.config().firewall.ipset {
        vec![Piece::Member(set_name(set, family), member.prefix)]
    } else {
        let accept = |end| Rule::new([Match::Address(end, member.prefix)], Target::Accept);
        let ends = [End::Source, End::Destination];
        ends.map(|end| Piece::Rule(filter_chain(family, members(set, end)), accept(end)))
            .into()
    }
}
