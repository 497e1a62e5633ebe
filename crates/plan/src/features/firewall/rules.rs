//! Rules as conjunctions of ports, services and members, so that flows grow as their sum.
//!
//! Replies are judged against the rules too, mirrored. So a rule that goes stops its connections
//! at once, in both directions, and no conntrack entry has to be marked or deleted.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use neutron::{Allowance, Direction, Family, GroupId, Member, Remote, Service, SetId};
use openflow::ip_proto::{SCTP, TCP};
use openflow::{Action, CtState, Field, Flow, Match, OfPort};

use super::{commit, deliver, fragment, ip, new_connection, of_port, with_family};
use crate::pipeline::integration::{EGRESS_RULES, EGRESS_SWITCHING, INGRESS_RULES};
use crate::pipeline::{Fragment, echo_reply, icmp_fields, only, priority};
use crate::policy::{Enforcer, Policy, obstacle};
use crate::state::RuleSet;
use crate::view::View;

/// Which way a packet travels within its connection.
#[derive(Clone, Copy, PartialEq)]
enum Leg {
    Opening,
    Reply,
}

#[derive(Clone, Copy)]
enum Clause {
    Port = 1,
    Service = 2,
    Member = 3,
}

/// The conjunction that accepts the packets of whoever opens a connection.
pub(crate) fn opening_id(rule_set_number: u32) -> u32 {
    2 * rule_set_number
}

/// One leg of one rule set.
#[derive(Clone, Copy)]
struct Conjunction {
    id: u32,
    priority: u16,
    rule_set: RuleSet,
    leg: Leg,
}

impl Conjunction {
    fn legs(group: GroupId, rule_set: RuleSet, number: u32) -> [Self; 2] {
        // A flow that many groups share would outgrow a message, so groups are spread over priorities.
        let lane = u16::from(group.0.as_bytes()[15]) % priority::RULE_LANES;
        let leg = |id, leg| Self {
            id,
            priority: priority::RULES + lane,
            rule_set,
            leg,
        };
        [
            leg(opening_id(number), Leg::Opening),
            leg(opening_id(number) + 1, Leg::Reply),
        ]
    }

    /// Whether its packets go to the port.
    fn is_inbound(self) -> bool {
        (self.rule_set.direction == Direction::Ingress) == (self.leg == Leg::Opening)
    }

    fn table(self) -> u8 {
        if self.is_inbound() {
            INGRESS_RULES
        } else {
            EGRESS_RULES
        }
    }

    fn clause(self, clause: Clause, matches: Match) -> Flow {
        let clauses = if self.rule_set.set.is_some() { 3 } else { 2 };
        let action = Action::Conjunction {
            id: self.id,
            clause: clause as u8,
            clauses,
        };
        Flow::new(self.table(), self.priority, matches, [action])
    }

    /// Every clause names its leg, so that the switch caches a packet without regard to the other's fields.
    fn on_leg(self, matches: Match, set: CtState, unset: CtState) -> Match {
        match self.leg {
            Leg::Opening => matches.ct_state(set, unset | CtState::REPLY),
            Leg::Reply => matches.ct_state(set | CtState::REPLY, unset),
        }
    }

    fn valid(self, matches: Match) -> Match {
        self.on_leg(matches, CtState::TRACKED, CtState::INVALID)
    }

    fn any_packet(self) -> Match {
        self.on_leg(
            with_family(Match::any(), self.rule_set.family),
            CtState::NONE,
            CtState::NONE,
        )
    }

    fn with_remote(self, matches: Match, prefix: IpNet) -> Match {
        if self.is_inbound() {
            matches.ip_src(prefix)
        } else {
            matches.ip_dst(prefix)
        }
    }

    fn verdicts(self) -> Vec<Flow> {
        let matched = || Match::any().conj_id(self.id);
        let pass = if self.is_inbound() {
            deliver()
        } else {
            Action::GotoTable(EGRESS_SWITCHING)
        };
        let mut flows = vec![Flow::new(self.table(), priority::ACCEPT, matched(), [pass])];
        if self.is_inbound() && self.leg == Leg::Opening {
            let first = new_connection(with_family(matched(), self.rule_set.family));
            flows.push(Flow::new(
                self.table(),
                priority::ACCEPT_NEW,
                first,
                [commit(), deliver()],
            ));
        }
        flows
    }

    /// The packets of a service. Where a packet's own header does not tell (a first fragment, or
    /// the answer to an ICMP message), its connection's first packet does.
    fn service(self, service: &Service) -> Vec<Match> {
        let family = self.rule_set.family;
        let whole = |protocol| fragment(self.any_packet(), false).ip_proto(protocol);
        let connection =
            |matches, protocol: u8| self.valid(matches).exact(Field::CtProto, protocol.into());
        let fragments = |protocol| connection(fragment(self.any_packet(), true), protocol);
        // The switch shows no ports for a later fragment, not even its connection's. Such a
        // fragment passes by its protocol, and is of no use without the first.
        let later_fragments =
            |protocol| connection(only(self.any_packet(), Fragment::Later), protocol);
        // Of all fragments, only those that may be a stateless port's echo reply come untracked.
        let echo_replies = (self.leg == Leg::Opening)
            .then(|| self.on_leg(fragment(ip(family), true), CtState::NONE, CtState::TRACKED));
        match *service {
            Service::Any => vec![self.any_packet()],
            Service::Protocol(protocol) if family == Family::V4 => {
                vec![self.any_packet().ip_proto(protocol)]
            }
            // No connection has protocol 0, and the switch would dump such a match without it.
            Service::Protocol(0) => vec![whole(0)],
            Service::Protocol(protocol) => {
                let mut packets = vec![whole(protocol), fragments(protocol)];
                packets.extend(echo_replies.filter(|_| protocol == family.icmp_protocol()));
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
                let both = |(value, mask): (u16, u16)| {
                    let (value, mask) = (value.into(), mask.into());
                    [
                        whole(protocol).masked(field, value, mask),
                        fragments(protocol).masked(Field::CtDstPort, value, mask),
                    ]
                };
                masks(ports)
                    .flat_map(both)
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
                let tracked = [Field::CtSrcPort, Field::CtDstPort];
                let mut packets = match self.leg {
                    Leg::Opening => vec![
                        message(whole(protocol), icmp_fields(family)),
                        message(fragments(protocol), tracked),
                    ],
                    Leg::Reply => vec![message(connection(self.any_packet(), protocol), tracked)],
                };
                packets.push(later_fragments(protocol));
                let is_echo_reply = kind == echo_reply(family) && code.unwrap_or(0) == 0;
                packets.extend(echo_replies.filter(|_| is_echo_reply));
                packets
            }
        }
    }
}

/// A port's part in the rule sets of its groups.
pub(super) fn port_flows(view: &View<'_>, policy: &Policy<'_>, ofport: OfPort) -> Vec<Flow> {
    let conjunctions = policy
        .groups
        .iter()
        .flat_map(|&group| conjunctions(view, group));
    let clause = |conjunction: Conjunction| {
        let matches = match (policy.stateful, conjunction.leg) {
            (true, _) => conjunction.valid(of_port(ofport)),
            (false, Leg::Opening) => {
                conjunction.on_leg(of_port(ofport), CtState::NONE, CtState::NONE)
            }
            (false, Leg::Reply) => return None,
        };
        Some(conjunction.clause(Clause::Port, matches))
    };
    conjunctions.filter_map(clause).collect()
}

fn conjunctions<'a>(
    view: &View<'a>,
    group: GroupId,
) -> impl Iterator<Item = Conjunction> + use<'a> {
    let rule_sets = view.rule_sets(group).into_iter().flatten();
    rule_sets.flat_map(move |(&rule_set, &number)| Conjunction::legs(group, rule_set, number))
}

/// A group's services and verdicts, which all its ports share.
pub(crate) fn group_flows(view: &View<'_>, group: GroupId) -> Vec<Flow> {
    let Some(rule_sets) = view.rule_sets(group) else {
        return Vec::new();
    };
    let mut flows: Vec<_> = conjunctions(view, group)
        .flat_map(Conjunction::verdicts)
        .collect();
    let fits = |allowance: &&Allowance| obstacle(allowance, Enforcer::Flows).is_none();
    for allowance @ Allowance {
        service, remote, ..
    } in view.rules(group).filter(fits)
    {
        let rule_set = RuleSet::of(allowance);
        let legs = rule_sets
            .get(&rule_set)
            .map(|&number| Conjunction::legs(group, rule_set, number));
        for conjunction in legs.into_iter().flatten() {
            flows.extend(
                conjunction
                    .service(service)
                    .into_iter()
                    .map(|matches| match *remote {
                        Remote::Prefix(prefix) => conjunction
                            .clause(Clause::Service, conjunction.with_remote(matches, prefix)),
                        Remote::Anywhere | Remote::Set(_) => {
                            conjunction.clause(Clause::Service, matches)
                        }
                    }),
            );
        }
    }
    flows
}

pub(crate) fn member_flows(view: &View<'_>, set: SetId, member: Member) -> Vec<Flow> {
    let admitting = view.own_admitting(set, member);
    let admitting = admitting.filter(|(group, ..)| view.enforces(Enforcer::Flows, *group));
    let conjunctions =
        admitting.flat_map(|(group, rule_set, number)| Conjunction::legs(group, rule_set, number));
    let clauses = |conjunction: Conjunction| {
        let packet = || conjunction.any_packet();
        // A reply can take another way than its request, as through a router, and so has any MAC.
        let matches = match member.mac.filter(|_| conjunction.leg == Leg::Opening) {
            // One port's address pair must not open the group to the whole world.
            Some(mac) if conjunction.is_inbound() => vec![packet().eth_src(mac)],
            Some(mac) => vec![packet().eth_dst(mac)],
            None => {
                // A /0 goes in halves: whole, it would be the same flow as the service "any".
                let parts = member
                    .prefix
                    .subnets(member.prefix.prefix_len().max(1))
                    .into_iter()
                    .flatten();
                parts
                    .map(|prefix| conjunction.with_remote(packet(), prefix))
                    .collect()
            }
        };
        matches
            .into_iter()
            .map(move |matches| conjunction.clause(Clause::Member, matches))
    };
    conjunctions.flat_map(clauses).collect()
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
