//! A port's own chains, on the Linux bridge in front of it.

use model::{Direction, Family};
use netfilter::{Chain, ChainName, CtMatch, Device, End, Match, Piece, Rule, Table, Target};

use super::logging::Logging;
use super::probes::Probes;
use super::{chain, chain_name, fixed, groups, ip_version, switch};
use crate::features::port_security;
use crate::features::prelude::*;
use crate::names::{self, HYBRID_PREFIX, ID_IN_DEVICE};
use crate::trunk;

/// The two ports of a guest's Linux bridge.
#[derive(Clone, Copy)]
pub(super) struct Plug {
    pub guest: Device,
    switch: Device,
}

impl Plug {
    pub fn behind(switch_port: &str) -> Option<Self> {
        Self::named(switch_port.strip_prefix(HYBRID_PREFIX)?)
    }

    /// A trunk's guest has a Linux bridge too, beyond the trunk's own. Flows filter its parent.
    pub fn beyond(switch_port: &str) -> Option<Self> {
        Self::behind(switch_port).or_else(|| Self::of_trunk(switch_port))
    }

    fn of_trunk(switch_port: &str) -> Option<Self> {
        Self::named(switch_port.strip_prefix(trunk::PARENT_ENDS[0])?)
    }

    fn named(id: &str) -> Option<Self> {
        let id = Some(id).filter(|id| id.len() == ID_IN_DEVICE)?;
        let device = |prefix| Device::new(&format!("{prefix}{id}")).ok();
        Some(Self {
            guest: device("tap")?,
            switch: device("qvb")?,
        })
    }

    pub fn of(port: &BoundPort<'_>) -> Option<Self> {
        if names::leads_to_linux_bridge(port.name, port.port.id) {
            Self::behind(port.name)
        } else {
            Self::of_trunk(port.name)
        }
    }

    /// Keeps the rules that iptables has for the port's Linux bridge.
    pub fn hold(switch_port: &str, plan: &mut OwnerPlan) {
        if let Some(plug) = Self::beyond(switch_port) {
            plan.netfilter
                .extend([plug.guest, plug.switch].map(Piece::Hold));
        }
    }
}

/// Whether a port of the integration bridge leads to a guest's Linux bridge.
pub fn is_hybrid_plug(switch_port: &str) -> bool {
    Plug::behind(switch_port).is_some()
}

/// The guest's device, if iptables filters the port.
pub(crate) fn filtered_tap(port: &BoundPort<'_>) -> Option<Device> {
    port.policy_in(Enforcer::Iptables)?;
    Some(Plug::of(port)?.guest)
}

pub(super) fn plan_plug(
    view: &View<'_>,
    plug: Plug,
    port: &AdmittedPort<'_>,
    plan: &mut OwnerPlan,
) {
    let bound = &port.bound;
    let policy = bound.policy_in(Enforcer::Iptables);
    let logging = Logging::of(view, bound, plug.guest);
    let pieces = &mut plan.netfilter;
    for family in FAMILIES {
        // The host's own address translation is not meant for guests.
        pieces.extend(prerouting(plug, family, Table::Nat, Target::Accept));
        let Some(policy) = policy else {
            // The built-in chain may drop what nothing accepts.
            for side in [Match::From(plug.guest), Match::To(plug.guest)] {
                let accept = Rule::new([side, Match::Bridged(true)], Target::Accept);
                pieces.push(Piece::Rule(Chain::forward(ip_version(family)), accept));
            }
            continue;
        };
        let probes = Probes::of(view, bound, policy);
        pieces.extend(filters(
            plug,
            bound,
            policy,
            probes,
            logging.as_ref(),
            family,
        ));
        pieces.extend(probes.iter().flat_map(|it| it.pieces(view, policy, family)));
    }
    let Some(policy) = policy else {
        return;
    };
    if policy.stateful {
        pieces.push(Piece::Zone([plug.guest, plug.switch]));
    } else {
        for family in FAMILIES {
            pieces.extend(prerouting(plug, family, Table::Raw, Target::Untracked));
        }
    }
    if let Some(logging) = logging {
        logging.complete(view, plan);
    }
    plan.netfilter.shrink_to_fit();
    switch::plan_port(port.ofport, port.record, plan);
}

/// For what comes from either side of the bridge.
fn prerouting(plug: Plug, family: Family, table: Table, target: Target) -> [Piece; 2] {
    let chain = Chain::prerouting(ip_version(family), table);
    [plug.guest, plug.switch]
        .map(|device| Piece::Rule(chain, Rule::new([Match::From(device)], target)))
}

fn filters(
    plug: Plug,
    bound: &BoundPort<'_>,
    policy: &Policy<'_>,
    probes: Option<Probes>,
    logging: Option<&Logging<'_>>,
    family: Family,
) -> [Piece; 6] {
    let id = bound.port.id.to_string();
    let [ingress, egress, sources] =
        ['i', 'o', 's'].map(|letter| chain_name(&format!("{letter}{id:.10}")));
    let mut own_sources = Vec::new();
    for (mac, prefix) in port_security::sources(bound) {
        if Family::of(prefix) == family {
            let matches = [Match::Address(End::Source, prefix), Match::SourceMac(mac)];
            own_sources.push(Rule::new(matches, Target::Return));
        }
    }
    own_sources.push(Rule::new([], Target::Drop));
    let mut sent = vec![
        // The host would route what is sent to the bridge's own MAC.
        Rule::new([Match::Bridged(false)], Target::Drop),
        jump(chain_name(netfilter::UNADDRESSED_CHAIN)),
        jump(sources),
    ];
    sent.extend(fixed::forbidden(family));
    sent.push(jump(chain_name(fixed::EGRESS)));
    add_verdicts(policy, Direction::Egress, probes, logging, &mut sent);
    let mut received = vec![jump(chain_name(fixed::INGRESS))];
    add_verdicts(policy, Direction::Ingress, probes, logging, &mut received);
    let version = ip_version(family);
    let from_guest = |target| Rule::new([Match::From(plug.guest)], target);
    let to_guest = |target| Rule::new([Match::To(plug.guest), Match::Bridged(true)], target);
    [
        chain(family, sources, own_sources),
        chain(family, egress, sent),
        chain(family, ingress, received),
        Piece::Rule(Chain::forward(version), from_guest(Target::Jump(egress))),
        Piece::Rule(Chain::forward(version), to_guest(Target::Jump(ingress))),
        Piece::Rule(Chain::input(version), from_guest(Target::Drop)),
    ]
}

/// Every packet is checked against today's rules, and a reply only against those that could have
/// opened its connection. So a revocation does not wait for conntrack to be swept.
fn add_verdicts(
    policy: &Policy<'_>,
    direction: Direction,
    probes: Option<Probes>,
    logging: Option<&Logging<'_>>,
    rules: &mut Vec<Rule>,
) {
    let opposite = match direction {
        Direction::Ingress => Direction::Egress,
        Direction::Egress => Direction::Ingress,
    };
    if policy.stateful {
        let reply = |target| Rule::new([Match::Tracked(CtMatch::Reply)], target);
        for &group in policy.groups {
            rules.push(reply(Target::Jump(groups::replies(group, opposite))));
        }
        rules.push(reply(Target::Drop));
    }
    rules.extend(probes.map(Probes::before_openings));
    rules.extend(logging.and_then(|it| it.before_openings(direction, policy.stateful)));
    for &group in policy.groups {
        rules.push(jump(groups::openings(group, direction)));
    }
    rules.extend(probes.map(|it| it.after_openings(opposite)));
    rules.push(Rule::new([], Target::Drop));
}

fn jump(to: ChainName) -> Rule {
    Rule::new([], Target::Jump(to))
}
