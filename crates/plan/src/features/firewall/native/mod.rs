//! The native firewall: security groups as conntrack flows on the integration bridge.
//!
//! Between tables a packet carries only its port (reg5), its local VLAN (reg6) and its conntrack
//! state, as under the stock agent, so either agent's table can feed the other's.

mod fixed;
mod loading;
pub(crate) mod logging;
mod offload;
pub(crate) mod probes;
mod rules;
mod sources;
pub(crate) mod switching;
mod verdicts;

use model::PolicyChange;
use openflow::{Ct, CtState, CtZone};

use self::loading::Loading;
use self::switching::SwitchedPorts;
pub(crate) use self::verdicts::commit_sent;
use super::remote_sets::RemoteSets;
use crate::features::prelude::*;
use crate::features::{log, port_security};
use crate::pipeline::integration::{EGRESS_RULES, INGRESS_RULES};
use crate::port::policy;

/// Stateless ports send fragments through conntrack only to have them reassembled. The userspace
/// datapath does so in the zone of the dead VLAN, in which nothing is ever committed.
const REASSEMBLY_ZONE: u16 = DEAD_VLAN;

#[derive(Default)]
pub(crate) struct NativeFirewall {
    /// One conjunction serves both of a set's families.
    sets: RemoteSets,
    loading: Loading,
    switched: SwitchedPorts,
}

impl Feature for NativeFirewall {
    /// Under either driver, since even a hybrid host has ports that only flows can filter.
    fn is_on(config: &Config) -> bool {
        config.firewall.enforcer() != FirewallDriver::Noop
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        match found.table {
            _ if log::is_own(found) => None,
            EGRESS_RULES | INGRESS_RULES => {
                Some(found.port().map_or(HoldScope::Rules, HoldScope::Port))
            }
            _ => switching::network_of(found).map(HoldScope::Vlan),
        }
    }

    fn learn(&mut self, fact: &Fact, _: &Config, _: &mut Stale) {
        if let &Fact::Policy(PolicyChange::Member(set, member, is_present)) = fact
            && self.sets.named.contains(&(set, None))
        {
            self.loading.want_member(set, member, is_present);
        }
    }

    fn demands(&mut self, view: &View<'_>, port: &PortBinding<'_>, stale: &mut Stale) {
        self.switched.set(view, port, stale);
    }

    /// Follows the groups that changed through to the rules and members that they need.
    fn settle(&mut self, facts: &Facts, changes: &Changes, stale: &mut Stale) {
        let groups = &facts.groups;
        for ((set, _), is_named) in self.sets.update(groups, &changes.groups, Enforcer::Flows) {
            self.loading.want_set(set, is_named, stale);
            for member in groups.members(set) {
                self.loading.want_member(set, member, is_named);
            }
        }
        for &id in &changes.groups {
            let rules = groups.enforced_by(Enforcer::Flows, id);
            self.loading.want_rules(id, rules, stale);
        }
        self.loading.advance(stale);
    }

    fn is_unsettled(&self) -> bool {
        self.loading.is_unfinished() && self.loading.credit > 0
    }

    /// An open port keeps its old groups until all the flows of its new ones are planned.
    fn gate(&self, view: &View<'_>, port: &BoundPort<'_>) -> Gate {
        let policy = port.policy_in(Enforcer::Flows);
        if policy.is_none_or(|policy| self.group_numbers(view, policy).is_some()) {
            Gate::Open
        } else if port.last_opened.is_some() {
            Gate::KeepFlows(Awaited::Rules)
        } else {
            Gate::Wait(Awaited::Rules)
        }
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration {
            let config = view.config();
            let flows = fixed::flows(&config.firewall, config.datapath_type);
            plan.add(bridge, offload::adapt(view, flows));
        }
    }

    fn plan_network(&self, view: &View<'_>, network: &Assignment, plan: &mut OwnerPlan) {
        if let Some(network) = self.switched.network(view, network) {
            network.plan(plan);
        }
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        let Some(open) = port.open() else {
            return;
        };
        let (bound, ofport) = (&open.bound, open.ofport);
        plan.br_int(switching::port_flows(view, bound, ofport, open.record.vlan));
        let Some(policy) = bound.policy_in(Enforcer::Flows) else {
            return;
        };
        let sources = port_security::sources(bound);
        let flows = sources::flows(view.config(), &sources, ofport, policy.stateful);
        plan.br_int(flows);
        plan.br_int(drops::filter_counters(ofport));
        let id = bound.port.id;
        if policy.stateful {
            plan.br_int(verdicts::own_connections(id, ofport));
            // What comes for a wider prefix or a borrowed MAC may be meant for another port as well.
            let own = (sources.iter()).filter(|(mac, it)| {
                *mac == bound.port.mac && it.prefix_len() == it.max_prefix_len()
            });
            plan.br_int(own.map(|&(_, address)| verdicts::inherited_call(ofport, address)));
            if bound.came_by_migration(view.host()) {
                probes::plan_port(ofport, plan);
            }
        }
        match self.group_numbers(view, policy) {
            Some(groups) => plan.br_int(verdicts::group_lists(id, ofport, &groups)),
            None => plan.holds.push(HoldScope::Rules),
        }
        if let Some(logged) = log::Wanted::of(view, bound).filter(|it| !it.groups.is_empty()) {
            let number = |id| view.read(&self.loading.whole_groups, id).copied();
            let some = (logged.groups != policy.groups)
                .then(|| Vec::from_iter(logged.groups.iter().filter_map(number)));
            plan.br_int(logging::detours(ofport, policy.stateful, some.as_deref()));
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        let flows = match *owner {
            Owner::Rule(group, id) => {
                let flows = rules::rule_flows(&self.loading, group, id);
                if !flows.is_empty()
                    && let Some(rejection) = view.rejection(owner)
                {
                    plan.warnings.push(policy::left_out(id, &rejection.reason));
                }
                offload::adapt(view, flows)
            }
            Owner::Set(set) => rules::set_flows(&self.loading, set),
            Owner::Member(set, member) => rules::member_flows(&self.loading, set, member),
            _ => return,
        };
        plan.br_int(flows);
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        self.loading.owners().collect()
    }
}

impl NativeFirewall {
    /// `None` while some of the groups' flows are not planned yet.
    fn group_numbers(&self, view: &View<'_>, policy: &Policy<'_>) -> Option<Vec<u32>> {
        let number = |id| view.read(&self.loading.whole_groups, id).copied();
        policy.groups.iter().map(number).collect()
    }
}

impl Planner {
    /// Until the next call, rules and members change about this many flows at most. The rest wait.
    pub fn limit_rule_flows(&mut self, flows: usize) {
        if let Some(firewall) = self.feature_mut::<NativeFirewall>() {
            firewall.loading.credit = flows;
        }
    }

    pub fn has_waiting_rules(&self) -> bool {
        let firewall = self.feature::<NativeFirewall>();
        firewall.is_some_and(|it| it.loading.is_unfinished())
    }
}

fn of_port(ofport: OfPort) -> Match {
    Match::any().register(PORT_REGISTER, ofport.0)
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
    CtZone::Field(VLAN_REGISTER.bits(0, 16))
}

fn ct(zone: CtZone, next: Option<Table>) -> Action {
    let table = next.map(|next| next.number);
    Action::from(Ct {
        table,
        zone,
        ..Ct::default()
    })
}

fn track(table: Table) -> Action {
    ct(network_zone(), Some(table))
}

fn reassembled() -> Match {
    after_ct(Match::any()).ct_zone(REASSEMBLY_ZONE)
}

/// For a stateless port's fragments. Linux joins those of one zone whatever their network, so there
/// they use the network's, and come back to `base` as one packet.
fn reassemble(datapath: DatapathType, base: Table, rules: Table) -> Action {
    match datapath {
        DatapathType::System => track(base),
        DatapathType::Netdev => ct(CtZone::Value(REASSEMBLY_ZONE), Some(rules)),
    }
}

fn deliver() -> Action {
    Action::OutputFrom(PORT_REGISTER.whole())
}
