//! The rules that ask for probes on a port that came by live migration. docs/dev/firewall.md says why.

use model::{Direction, Family, PortId};
use netfilter::{ChainName, CtMatch, Match, Piece, Rule, Target};
use openflow::ip_proto::TCP;

use super::{chain, chain_name, filter_chain, groups};
use crate::features::prelude::*;

/// Asks for the probe. It is one rule, so that the port has one limit.
const ASK: char = 'p';

#[derive(Clone, Copy)]
pub(super) struct Probes(PortId);

impl Probes {
    pub fn of(view: &View<'_>, bound: &BoundPort<'_>, policy: &Policy<'_>) -> Option<Self> {
        (policy.stateful && bound.came_by_migration(view.host())).then_some(Self(bound.port.id))
    }

    fn name(self, letter: char) -> ChainName {
        chain_name(&format!("{letter}{:.10}", self.0.to_string()))
    }

    /// Has the replies that the port's rules of this direction would allow.
    fn replies(self, direction: Direction) -> ChainName {
        self.name(match direction {
            Direction::Egress => 'q',
            Direction::Ingress => 'r',
        })
    }

    /// A rule would let through the reset that answers a forged segment's probe.
    pub fn before_openings(self) -> Rule {
        tcp(CtMatch::StrayReset, Target::Drop)
    }

    /// For segments that may answer what the rules of `opened` allow.
    pub fn after_openings(self, opened: Direction) -> Rule {
        tcp(CtMatch::Midstream, Target::Jump(self.replies(opened)))
    }

    /// The groups' own chains for replies cannot serve, since they accept.
    pub fn pieces(self, view: &View<'_>, policy: &Policy<'_>, family: Family) -> Vec<Piece> {
        let ask = [Target::Probe, Target::Drop].map(|target| Rule::new([], target));
        let mut pieces = vec![chain(family, self.name(ASK), ask.into())];
        let groups = policy.groups.iter().filter_map(|&id| view.group(id));
        let rules = groups.flat_map(|group| &group.rules);
        for spec in rules.filter_map(|rule| rule.allows.as_ref().ok()) {
            if spec.family == family
                && let Some(reply) = groups::tcp_reply(spec, view.config().firewall.ipset)
            {
                let rule = Rule::new(reply, Target::Jump(self.name(ASK)));
                pieces.push(Piece::Rule(
                    filter_chain(family, self.replies(spec.direction)),
                    rule,
                ));
            }
        }
        pieces
    }
}

fn tcp(place: CtMatch, target: Target) -> Rule {
    Rule::new([Match::Protocol(TCP), Match::Tracked(place)], target)
}
