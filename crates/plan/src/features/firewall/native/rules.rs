//! A rule's flows, which all the group's ports share, and a member's, which all the groups share.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use model::{Direction, Family, GroupId, Member, Remote, RuleId, Service, SetId};
use openflow::CtState;
use openflow::ip_proto::{SCTP, TCP, UDP};

use super::fragment;
use super::loading::{LoadedRule, Loading};
use super::verdicts::{ARRIVING, LEAVING, Leg, Side, tracked};
use crate::features::prelude::*;
use crate::port::policy::obstacle;

/// A set is a conjunction of its members with the rules that name it.
#[derive(Clone, Copy)]
enum Clause {
    Rule = 1,
    Member = 2,
}

fn clause(side: Side, set: u32, clause: Clause, matches: Match) -> Flow {
    // A flow that many sets share would outgrow a message, so sets are spread over priorities.
    let lane = (set % u32::from(priority::CLAUSE_LANES)) as u16;
    let action = Action::Conjunction {
        id: set,
        clause: clause as u8,
        clauses: 2,
    };
    side.table
        .flow(Priority(priority::CLAUSES.0 + lane), matches, [action])
}

fn with_remote(side: Side, matches: Match, prefix: IpNet) -> Match {
    match side {
        ARRIVING => matches.ip_src(prefix),
        _ => matches.ip_dst(prefix),
    }
}

/// One leg of the connections of one family.
#[derive(Clone, Copy)]
struct Packets {
    family: Family,
    leg: Leg,
}

impl Packets {
    /// The packets of a service. Where a packet's own header does not tell (a first fragment, or
    /// the answer to an ICMP message), its connection's first packet does.
    fn of(self, service: &Service) -> Vec<Match> {
        let family = self.family;
        let whole = |protocol| fragment(ip(family), false).ip_proto(protocol);
        // What conntrack takes for a reply can be tried as an opening too.
        let connection = |matches: Match, leg, protocol: u8| {
            let valid = match leg {
                Some(leg) => tracked(matches, leg),
                None => matches.ct_state(CtState::TRACKED, CtState::INVALID),
            };
            valid.exact(Field::CtProto, protocol.into())
        };
        let fragments = |leg, protocol| connection(fragment(ip(family), true), leg, protocol);
        // The switch shows no ports for a later fragment, not even its connection's. Such a
        // fragment passes by its protocol, and is of no use without the first.
        let later_fragments =
            |protocol| connection(only(ip(family), Fragment::Later), None, protocol);
        // Of all fragments, only those that may be a stateless port's echo reply come untracked.
        let echo_replies =
            (self.leg == Leg::Opening).then(|| before_ct(fragment(ip(family), true)));
        match *service {
            Service::Any => vec![ip(family)],
            Service::Protocol(protocol) if family == Family::V4 => {
                vec![ip(family).ip_proto(protocol)]
            }
            // No connection has protocol 0, and the switch would dump such a match without it.
            Service::Protocol(0) => vec![whole(0)],
            Service::Protocol(protocol) => {
                let mut packets = vec![whole(protocol), fragments(None, protocol)];
                if protocol == family.icmp_protocol() {
                    packets.extend(echo_replies);
                }
                packets
            }
            Service::Ports(protocol, ref ports) => {
                let field = match (protocol, self.leg) {
                    (TCP, Leg::Opening) => Field::TcpDst,
                    (TCP, Leg::Reply) => Field::TcpSrc,
                    (SCTP, Leg::Opening) => Field::SctpDst,
                    (SCTP, Leg::Reply) => Field::SctpSrc,
                    (_, Leg::Opening) => Field::UdpDst,
                    (_, Leg::Reply) => Field::UdpSrc,
                };
                let may_reopen = self.leg == Leg::Opening && protocol == UDP;
                let shapes = |(value, mask): (u16, u16)| {
                    let (value, mask) = (value.into(), mask.into());
                    let first =
                        |leg, port| fragments(Some(leg), protocol).masked(port, value, mask);
                    let usual = [
                        whole(protocol).masked(field, value, mask),
                        first(self.leg, Field::CtDstPort),
                    ];
                    (usual.into_iter())
                        .chain(may_reopen.then(|| first(Leg::Reply, Field::CtSrcPort)))
                };
                masks(ports)
                    .flat_map(shapes)
                    .chain([later_fragments(protocol)])
                    .collect()
            }
            Service::Icmp { kind, code } => {
                let protocol = family.icmp_protocol();
                let message = |matches: Match, [kind_field, code_field]: [Field; 2]| {
                    code.into_iter()
                        .fold(matches.exact(kind_field, kind.into()), |matches, code| {
                            matches.exact(code_field, code.into())
                        })
                };
                let first = [Field::CtSrcPort, Field::CtDstPort];
                let mut packets = match self.leg {
                    Leg::Opening => vec![
                        message(whole(protocol), icmp_fields(family)),
                        message(fragments(Some(self.leg), protocol), first),
                    ],
                    Leg::Reply => vec![message(
                        connection(ip(family), Some(self.leg), protocol),
                        first,
                    )],
                };
                packets.push(later_fragments(protocol));
                if kind == echo_reply(family) && code.unwrap_or(0) == 0 {
                    packets.extend(echo_replies);
                }
                packets
            }
        }
    }
}

pub(super) fn rule_flows(loading: &Loading, group: GroupId, id: RuleId) -> Vec<Flow> {
    let rule = loading.rule(group, id);
    let fits = |(_, rule): &(_, &LoadedRule)| obstacle(&rule.allows, Enforcer::Flows).is_none();
    let Some((group, LoadedRule { allows, set })) = rule.filter(fits) else {
        return Vec::new();
    };
    let legs = match allows.direction {
        Direction::Ingress => [(ARRIVING, Leg::Opening), (LEAVING, Leg::Reply)],
        Direction::Egress => [(LEAVING, Leg::Opening), (ARRIVING, Leg::Reply)],
    };
    let mut flows = Vec::new();
    for (side, leg) in legs {
        let family = allows.family;
        for packets in (Packets { family, leg }).of(&allows.service) {
            let matches = side
                .on_trial(packets, Some(leg))
                .register(GROUP_REGISTER, group);
            let allow = |matches| side.table.flow(priority::RULE, matches, [side.allow()]);
            flows.extend(match allows.remote {
                Remote::Anywhere => Some(allow(matches)),
                Remote::Prefix(prefix) => Some(allow(with_remote(side, matches, prefix))),
                Remote::Set(_) => set.map(|set| clause(side, set, Clause::Rule, matches)),
            });
        }
    }
    flows
}

pub(super) fn set_flows(loading: &Loading, id: SetId) -> Vec<Flow> {
    let Some(set) = loading.whole_set(id) else {
        return Vec::new();
    };
    let allow = |side: Side| {
        let matches = Match::any().conj_id(set);
        side.table.flow(priority::RULE, matches, [side.allow()])
    };
    [LEAVING, ARRIVING].map(allow).into()
}

pub(super) fn member_flows(loading: &Loading, id: SetId, member: Member) -> Vec<Flow> {
    let Some(set) = loading.member(id, member) else {
        return Vec::new();
    };
    let mut flows = Vec::new();
    for side in [LEAVING, ARRIVING] {
        let packets = |leg| side.on_trial(ip(Family::of(member.prefix)), leg);
        let matches = match member.mac {
            None => vec![with_remote(side, packets(None), member.prefix)],
            // One port's address pair must not open the group to the whole world. But a reply can
            // take another way than its request, as through a router, and so has any MAC.
            Some(mac) => vec![
                match side {
                    ARRIVING => packets(Some(Leg::Opening)).eth_src(mac),
                    _ => packets(Some(Leg::Opening)).eth_dst(mac),
                },
                packets(Some(Leg::Reply)),
            ],
        };
        flows.extend((matches.into_iter()).map(|it| clause(side, set, Clause::Member, it)));
    }
    flows
}

/// The fewest values with masks that cover a range exactly.
fn masks(ports: &RangeInclusive<u16>) -> impl Iterator<Item = (u16, u16)> {
    let (mut next, end) = (u32::from(*ports.start()), u32::from(*ports.end()) + 1);
    std::iter::from_fn(move || {
        let bits = next
            .trailing_zeros()
            .min(end.checked_sub(next)?.checked_ilog2()?);
        let block = (next as u16, (u32::MAX << bits) as u16);
        next += 1 << bits;
        Some(block)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_cover_a_range_and_nothing_else() {
        for ports in [
            22..=22,
            1..=65534,
            1000..=1999,
            0..=65535,
            65535..=65535,
            32768..=65535,
        ] {
            let masks: Vec<_> = masks(&ports).collect();
            for port in 0..=u16::MAX {
                let covering = masks
                    .iter()
                    .filter(|&&(value, mask)| port & mask == value)
                    .count();
                assert_eq!(
                    covering,
                    usize::from(ports.contains(&port)),
                    "{port} in {ports:?}"
                );
            }
        }
        assert_eq!(masks(&(1000..=1999)).count(), 7);
    }
}
