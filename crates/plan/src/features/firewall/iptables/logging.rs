//! A port's NFLOG rules, for the `log` extension.
//!
//! A group's own chains accept, and all its ports share them. So the port has the logged rules once
//! more, in a chain that gives no verdict.

use model::{Decision, Direction, Family, PortId, Remote, Verdict};
use netfilter::{ChainName, CtMatch, Device, LogCopy, LogLimit, Match, Piece, Rule, Target};

use super::{chain, chain_name, filter_chain, groups};
use crate::features::log::Wanted;
use crate::features::prelude::*;
use crate::port::policy;

pub(super) struct Logging<'a> {
    wanted: Wanted<'a>,
    port: PortId,
    guest: Device,
    limit: LogLimit,
}

impl<'a> Logging<'a> {
    pub fn of(view: &View<'a>, bound: &BoundPort<'_>, guest: Device) -> Option<Self> {
        let config = view.config().log;
        Some(Self {
            wanted: Wanted::of(view, bound)?,
            port: bound.port.id,
            guest,
            limit: LogLimit::new(config.rate, config.bucket()),
        })
    }

    /// The chain of the logged rules, and the one that copies.
    fn names(&self, direction: Direction) -> [ChainName; 2] {
        let letters = match direction {
            Direction::Ingress => ['k', 'l'],
            Direction::Egress => ['m', 'n'],
        };
        letters.map(|letter| chain_name(&format!("{letter}{:.10}", self.port.to_string())))
    }

    /// For a place from which the packet goes on to the groups' chains.
    pub fn before_openings(&self, direction: Direction, stateful: bool) -> Option<Rule> {
        let [rules, _] = self.names(direction);
        // A rule passes an invalid packet like any other.
        let first = stateful.then_some(Match::Tracked(CtMatch::NewOrInvalid));
        (!self.wanted.groups.is_empty()).then(|| Rule::new(first, Target::Jump(rules)))
    }

    /// Completes the pieces of the port's filters.
    pub fn complete(&self, view: &View<'_>, plan: &mut OwnerPlan) {
        for piece in &mut plan.netfilter {
            if let Piece::Chain(chain, rules) = piece
                && self.wanted.drops
            {
                *rules = netfilter::log_drops(*chain, rules, self.guest, self.limit);
            }
        }
        if self.wanted.groups.is_empty() {
            return;
        }
        for direction in [Direction::Ingress, Direction::Egress] {
            (plan.netfilter).extend(FAMILIES.map(|family| self.copier(family, direction)));
        }
        let (ipset, mut is_partial) = (view.config().firewall.ipset, false);
        let groups = self.wanted.groups.iter().filter_map(|&id| view.group(id));
        let rules = groups.flat_map(|group| &group.rules);
        for spec in rules.filter_map(|rule| rule.allows.as_ref().ok()) {
            is_partial |= !ipset && matches!(spec.remote, Remote::Set(_));
            if policy::obstacle(spec, Enforcer::Iptables).is_none()
                && let Some(matches) = groups::opening(spec, ipset)
            {
                // It returns past the other rules, so two that fit make one copy.
                let [rules, copier] = self.names(spec.direction);
                let rule = Rule::new(matches, Target::Goto(copier));
                (plan.netfilter).push(Piece::Rule(filter_chain(spec.family, rules), rule));
            }
        }
        if is_partial {
            let warning =
                "connections that a remote group allows are not logged without enable_ipset";
            plan.warnings.push(warning.into());
        }
    }

    fn copier(&self, family: Family, direction: Direction) -> Piece {
        let copy = LogCopy {
            guest: self.guest,
            decision: Decision {
                verdict: Verdict::Accept,
                direction,
                reason: None,
            },
            limit: self.limit,
        };
        // The second rule counts.
        let rules = [Target::Log(copy), Target::Return].map(|target| Rule::new([], target));
        chain(family, self.names(direction)[1], rules.into())
    }
}
