//! The native firewall: security groups as conntrack flows on the integration bridge.
//!
//! Between tables a packet carries only its port (reg5), its local VLAN (reg6) and its conntrack
//! state, as under the stock agent, so either agent's table can feed the other's.

mod fixed;
mod rules;
mod sources;
pub(crate) mod switching;
mod verdicts;

use neutron::Family;
use openflow::{Action, Ct, CtState, CtZone, Field, Match, OfPort, Subfield, eth_type};

pub(super) use self::fixed::flows as fixed_flows;
pub(super) use self::rules::{member_flows, rule_flows, set_flows};
use crate::binding::Bound;
use crate::pipeline::{DEAD_VLAN, PORT_REGISTER, VLAN_REGISTER};
use crate::policy::Policy;
use crate::view::View;
use crate::{BridgeId, DatapathType, Enforcer, FirewallDriver, LocalVlan, OwnerPlan, Scope, Vif};

const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

/// Stateless ports send fragments through conntrack only to have them reassembled. The userspace
/// datapath does so in the zone of the dead VLAN, in which nothing is ever committed.
const REASSEMBLY_ZONE: u16 = DEAD_VLAN;

/// Under either driver, since even a hybrid host has ports that only flows can filter.
pub(crate) fn is_on(view: &View<'_>) -> bool {
    view.config().firewall.enforcer() != FirewallDriver::Noop
}

pub(super) fn plan_port(
    view: &View<'_>,
    bound: &Bound<'_>,
    vif: &Vif,
    ofport: OfPort,
    vlan: LocalVlan,
    plan: &mut OwnerPlan,
) {
    plan.add(
        BridgeId::Integration,
        switching::port_flows(view, bound, vif, ofport, vlan),
    );
    let Some(policy) = bound.policy_in(Enforcer::Flows) else {
        return;
    };
    let sources = super::port_security::sources(bound.port, vif);
    plan.add(
        BridgeId::Integration,
        sources::flows(view.config(), &sources, ofport, policy.stateful),
    );
    let id = bound.port.id;
    if policy.stateful {
        plan.add(BridgeId::Integration, verdicts::own_connections(id, ofport));
        // What comes for a wider prefix or a borrowed MAC may be meant for another port as well.
        let own = (sources.iter())
            .filter(|(mac, it)| *mac == bound.port.mac && it.prefix_len() == it.max_prefix_len());
        plan.add(
            BridgeId::Integration,
            own.map(|&(_, address)| verdicts::inherited_call(ofport, address)),
        );
    }
    match group_numbers(view, policy) {
        Some(groups) => plan.add(
            BridgeId::Integration,
            verdicts::group_lists(id, ofport, &groups),
        ),
        // The port keeps its old groups meanwhile.
        None => plan.holds.extend([Scope::Port(ofport), Scope::Rules]),
    }
}

/// Whether some of the flows of the port's groups are not planned yet.
pub(super) fn lacks_rules(view: &View<'_>, bound: &Bound<'_>) -> bool {
    let policy = bound.policy_in(Enforcer::Flows);
    policy.is_some_and(|policy| group_numbers(view, policy).is_none())
}

fn group_numbers(view: &View<'_>, policy: &Policy<'_>) -> Option<Vec<u32>> {
    policy
        .groups
        .iter()
        .map(|&id| view.loaded_group(id))
        .collect()
}

fn ip(family: Family) -> Match {
    with_family(Match::any(), family)
}

fn with_family(matches: Match, family: Family) -> Match {
    matches.eth_type(match family {
        Family::V4 => eth_type::IPV4,
        Family::V6 => eth_type::IPV6,
    })
}

fn of_port(ofport: OfPort) -> Match {
    Match::any().reg(PORT_REGISTER, ofport.0)
}

/// The kernel datapath has no fragments after conntrack. The userspace one hands them on as they
/// came, with no ports to match.
fn fragment(matches: Match, is_fragment: bool) -> Match {
    matches.masked(Field::IpFrag, is_fragment.into(), 1)
}

fn new_connection(matches: Match) -> Match {
    matches.ct_state(CtState::TRACKED | CtState::NEW, CtState::NONE)
}

fn network_zone() -> CtZone {
    CtZone::Field(Subfield::bits(Field::Reg(VLAN_REGISTER), 0, 16))
}

fn track(table: u8) -> Action {
    Ct {
        table: Some(table),
        zone: network_zone(),
        ..Ct::default()
    }
    .into()
}

/// For a stateless port's fragments. Linux joins those of one zone whatever their network, so there
/// they use the network's, and come back to `base` as one packet.
fn reassemble(datapath: DatapathType, base: u8, rules: u8) -> Action {
    match datapath {
        DatapathType::System => track(base),
        DatapathType::Netdev => Ct {
            table: Some(rules),
            zone: CtZone::Value(REASSEMBLY_ZONE),
            ..Ct::default()
        }
        .into(),
    }
}

fn deliver() -> Action {
    Action::OutputFrom(Subfield::whole(Field::Reg(PORT_REGISTER)))
}
