//! The hybrid firewall: security groups as iptables rules on the Linux bridge in front of each port.
//!
//! ```text
//! guest - tapID - qbrID - qvbID = qvoID - br-int
//! ```
//!
//! A bridge has one guest, so a packet meets one port's chains, and those can give the final verdict.

mod fixed;
mod groups;
mod switch;

use netfilter::{
    Chain, ChainName, Device, End, Family, Match, Piece, Rule, Table, Target, Tracked,
};
use neutron::{Direction, Port, PortId};
use openflow::OfPort;

pub(crate) use self::fixed::fixed_verdict;
pub(super) use self::groups::{group_pieces, member_pieces};
use crate::binding::Bound;
use crate::policy::Policy;
use crate::view::View;
use crate::{
    BridgeId, Closure, Enforcer, FirewallDriver, OwnerPlan, Scope, Vif, VlanRecord, trunk,
};

/// How much of a port's id is in the names of its devices.
const ID_IN_DEVICE: usize = 11;

/// The two ports of a guest's Linux bridge.
#[derive(Clone, Copy)]
struct Plug {
    guest: Device,
    switch: Device,
}

impl Plug {
    fn behind(switch_port: &str) -> Option<Self> {
        Self::named(switch_port.strip_prefix("qvo")?)
    }

    /// A trunk's guest has a Linux bridge too, beyond the trunk's own. Flows filter its parent.
    fn beyond(switch_port: &str) -> Option<Self> {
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

    fn of(switch_port: &str, id: PortId) -> Option<Self> {
        Self::behind(switch_port)
            .filter(|_| switch_port == format!("qvo{:.ID_IN_DEVICE$}", id.to_string()))
    }
}

/// Whether a port of the integration bridge leads to a guest's Linux bridge.
pub fn is_hybrid_plug(switch_port: &str) -> bool {
    Plug::behind(switch_port).is_some()
}

pub(crate) fn has_linux_bridge(switch_port: &str, id: PortId) -> bool {
    Plug::of(switch_port, id).is_some()
}

pub(super) fn is_on(view: &View<'_>) -> bool {
    view.config().firewall.enforcer() == FirewallDriver::Hybrid
}

/// Why a port would run unfiltered, though it must not.
pub(super) fn obstacle(view: &View<'_>, bound: &Bound<'_>) -> Option<Closure> {
    bound.policy_in(Enforcer::Iptables)?;
    Some(Closure::BridgesUnfiltered(view.bridging_fault()?.clone()))
}

/// Whether a port has filters in iptables that its bridge passes by.
pub(super) fn is_bypassed(view: &View<'_>, name: &str) -> bool {
    is_on(view)
        && view.bridging_fault().is_some()
        && Plug::beyond(name).is_some_and(|plug| view.guarded(plug.guest) == Some(true))
}

/// Whether a port needs filters, and iptables does not know it yet.
pub(super) fn lacks_filters(view: &View<'_>, name: &str, bound: &Bound<'_>) -> bool {
    bound.policy_in(Enforcer::Iptables).is_some()
        && Plug::behind(name).is_some_and(|plug| view.guarded(plug.guest).is_none())
}

/// Keeps the rules of a port that has no new ones. Under the native driver they stay only as long
/// as its flows are held, since those then take over.
pub(super) fn hold(view: &View<'_>, name: &str, plan: &mut OwnerPlan) {
    let needed = match view.config().firewall.enforcer() {
        FirewallDriver::Hybrid => plan.netfilter.is_empty(),
        FirewallDriver::Native => plan
            .holds
            .iter()
            .any(|scope| matches!(scope, Scope::Port(_))),
        FirewallDriver::Noop => false,
    };
    if let Some(plug) = Plug::beyond(name).filter(|_| needed) {
        plan.netfilter
            .extend([plug.guest, plug.switch].map(Piece::Hold));
    }
}

/// The stock agent's native driver skips its clean-up on a bridge with this mark, and nothing of
/// that agent's ever takes the mark off. So it goes as soon as the host is hybrid again.
pub(super) fn iptables_cleaned(view: &View<'_>, bridge: BridgeId) -> Option<bool> {
    match bridge {
        BridgeId::Integration if is_on(view) => Some(false),
        BridgeId::Integration => view.iptables_cleaned(),
        _ => None,
    }
}

pub(super) fn plan_integration_bridge(plan: &mut OwnerPlan) {
    plan.netfilter
        .extend(Family::ALL.into_iter().flat_map(fixed::chains));
    plan.add(BridgeId::Integration, switch::fixed_flows());
}

pub(super) fn plan_port(
    name: &str,
    bound: &Bound<'_>,
    vif: &Vif,
    ofport: OfPort,
    record: &VlanRecord,
    plan: &mut OwnerPlan,
) {
    let Some(plug) = Plug::of(name, bound.port.id).or_else(|| Plug::of_trunk(name)) else {
        return;
    };
    let policy = bound.policy_in(Enforcer::Iptables);
    let pieces = &mut plan.netfilter;
    for family in Family::ALL {
        // The host's own address translation is not meant for guests.
        pieces.extend(from_both_sides(
            plug,
            Chain::prerouting(family, Table::Nat),
            Target::Accept,
        ));
        match policy {
            Some(policy) => pieces.extend(filters(plug, bound.port, vif, policy, family)),
            // The built-in chain may drop what nothing accepts.
            None => pieces.extend(
                [Match::From(plug.guest), Match::To(plug.guest)].map(|side| {
                    Piece::Rule(
                        Chain::forward(family),
                        Rule::new([side, Match::Bridged(true)], Target::Accept),
                    )
                }),
            ),
        }
    }
    let Some(policy) = policy else {
        return;
    };
    if policy.stateful {
        pieces.push(Piece::Zone([plug.guest, plug.switch]));
    } else {
        let raw = Family::ALL.map(|family| Chain::prerouting(family, Table::Raw));
        pieces.extend(
            raw.into_iter()
                .flat_map(|chain| from_both_sides(plug, chain, Target::Untracked)),
        );
    }
    pieces.shrink_to_fit();
    switch::plan_port(ofport, record, plan);
}

fn from_both_sides(plug: Plug, chain: Chain, target: Target) -> [Piece; 2] {
    [plug.guest, plug.switch]
        .map(|device| Piece::Rule(chain, Rule::new([Match::From(device)], target)))
}

fn filters(plug: Plug, port: &Port, vif: &Vif, policy: &Policy<'_>, family: Family) -> [Piece; 6] {
    let id = port.id.to_string();
    let [ingress, egress, sources] =
        ['i', 'o', 's'].map(|letter| chain_name(&format!("{letter}{id:.10}")));
    let own_sources = super::port_security::sources(port, vif)
        .into_iter()
        .filter(|(_, prefix)| Family::of(*prefix) == family)
        .map(|(mac, prefix)| {
            Rule::new(
                [Match::Address(End::Source, prefix), Match::SourceMac(mac)],
                Target::Return,
            )
        });
    let before_egress = [
        // The host would route what is sent to the bridge's own MAC.
        Rule::new([Match::Bridged(false)], Target::Drop),
        jump(chain_name(fixed::UNADDRESSED)),
        jump(sources),
        jump(chain_name(fixed::EGRESS)),
    ];
    let before_ingress = [jump(chain_name(fixed::INGRESS))];
    let to_guest = [Match::To(plug.guest), Match::Bridged(true)];
    [
        chain(
            family,
            sources,
            own_sources.chain([Rule::new([], Target::Drop)]),
        ),
        chain(
            family,
            egress,
            before_egress
                .into_iter()
                .chain(verdicts(policy, Direction::Egress)),
        ),
        chain(
            family,
            ingress,
            before_ingress
                .into_iter()
                .chain(verdicts(policy, Direction::Ingress)),
        ),
        Piece::Rule(
            Chain::forward(family),
            Rule::new([Match::From(plug.guest)], Target::Jump(egress)),
        ),
        Piece::Rule(
            Chain::forward(family),
            Rule::new(to_guest, Target::Jump(ingress)),
        ),
        Piece::Rule(
            Chain::input(family),
            Rule::new([Match::From(plug.guest)], Target::Drop),
        ),
    ]
}

/// Every packet is judged by today's rules, and a reply only by those that could have opened its
/// connection. So a revocation does not wait for conntrack to be swept.
fn verdicts(policy: &Policy<'_>, direction: Direction) -> Vec<Rule> {
    let opposite = match direction {
        Direction::Ingress => Direction::Egress,
        Direction::Egress => Direction::Ingress,
    };
    let mut rules = Vec::new();
    if policy.stateful {
        let reply = |target| Rule::new([Match::Tracked(Tracked::Reply)], target);
        rules.extend(
            policy
                .groups
                .iter()
                .map(|&group| reply(Target::Jump(groups::replies(group, opposite)))),
        );
        rules.push(reply(Target::Drop));
    }
    rules.extend(
        policy
            .groups
            .iter()
            .map(|&group| jump(groups::openings(group, direction))),
    );
    rules.push(Rule::new([], Target::Drop));
    rules
}

fn jump(to: ChainName) -> Rule {
    Rule::new([], Target::Jump(to))
}

fn filter_chain(family: Family, name: ChainName) -> Chain {
    Chain {
        family,
        table: Table::Filter,
        name,
    }
}

fn chain(family: Family, name: ChainName, rules: impl IntoIterator<Item = Rule>) -> Piece {
    Piece::Chain(filter_chain(family, name), rules.into_iter().collect())
}

fn chain_name(text: &str) -> ChainName {
    ChainName::new(text)
        .expect("a letter and ten characters of a UUID are a name, as are the fixed ones")
}
