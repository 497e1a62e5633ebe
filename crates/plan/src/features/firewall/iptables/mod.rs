//! The hybrid firewall: security groups as iptables rules on the Linux bridge in front of each port.
//!
//! ```text
//! guest - tapID - qbrID - qvbID = qvoID - br-int
//! ```
//!
//! A bridge has one guest, so a packet meets one port's chains, and those can give the final verdict.

mod fixed;
mod groups;
mod logging;
mod ports;
mod probes;
mod switch;

use std::sync::Arc;

use model::{Family, PolicyChange, SetId};
use netfilter::{Chain, ChainName, Piece, Rule, Table};

pub(crate) use self::ports::filtered_tap;
pub use self::ports::is_hybrid_plug;
use self::ports::{Plug, plan_plug};
use super::remote_sets::RemoteSets;
use crate::DeviceRules;
use crate::features::prelude::*;

#[derive(Default)]
pub(crate) struct IptablesFirewall {
    /// iptables has a set for each family.
    sets: RemoteSets,
    /// Why Linux bridges do not show their packets to iptables, if they do not.
    bridging_fault: Tracked<(), Arc<str>>,
    /// By the name of a guest's device.
    devices: Tracked<String, DeviceRules>,
    pending: Tracked<PortName, ()>,
}

impl IptablesFirewall {
    fn rules_of(&self, view: &View<'_>, plug: Plug) -> DeviceRules {
        let rules = view.read(&self.devices, &plug.guest.into());
        rules.copied().unwrap_or(DeviceRules::Missing)
    }

    fn is_named(&self, set: SetId, member: model::Member) -> bool {
        self.sets
            .named
            .contains(&(set, Some(Family::of(member.prefix))))
    }
}

impl Feature for IptablesFirewall {
    fn is_on(config: &Config) -> bool {
        config.firewall.enforcer() == FirewallDriver::Hybrid
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        switch::drops_tunnelled_tag(found).then_some(HoldScope::Shared)
    }

    fn learn(&mut self, fact: &Fact, _: &Config, stale: &mut Stale) {
        match *fact {
            Fact::BridgingFault(ref fault) => {
                self.bridging_fault.set((), fault.clone(), stale);
            }
            Fact::DeviceRules(device, rules) => {
                let rules = (rules != DeviceRules::Missing).then_some(rules);
                self.devices.set(device.into(), rules, stale);
            }
            Fact::RulesPending(ref name, is_pending) => {
                (self.pending).set(name.clone(), is_pending.then_some(()), stale);
            }
            Fact::Policy(PolicyChange::Member(set, member, _)) if self.is_named(set, member) => {
                stale.owners.insert(Owner::Member(set, member));
            }
            _ => {}
        }
    }

    fn settle(&mut self, facts: &Facts, changes: &Changes, stale: &mut Stale) {
        let groups = &facts.groups;
        for ((set, _), _) in self
            .sets
            .update(groups, &changes.groups, Enforcer::Iptables)
        {
            (stale.owners).extend(groups.members(set).map(|it| Owner::Member(set, it)));
        }
    }

    /// A port must not run unfiltered.
    fn gate(&self, view: &View<'_>, port: &BoundPort<'_>) -> Gate {
        if port.policy_in(Enforcer::Iptables).is_none() {
            return Gate::Open;
        }
        if let Some(fault) = view.read(&self.bridging_fault, &()) {
            return Gate::Close(DownReason::BridgesUnfiltered(fault.clone()));
        }
        if !port.is_open() && view.read(&self.pending, port.name).is_some() {
            return Gate::Wait(Awaited::Filters);
        }
        // A port without a device gets no rules, so it does not wait for them.
        match (Plug::behind(port.name), port.switch.ofport.valid()) {
            (Some(plug), Some(_)) if self.rules_of(view, plug) == DeviceRules::Missing => {
                Gate::Wait(Awaited::Filters)
            }
            _ => Gate::Open,
        }
    }

    /// Not if it has filters in iptables that its bridge passes by.
    fn may_hold(&self, view: &View<'_>, name: &PortName) -> bool {
        view.read(&self.bridging_fault, &()).is_none()
            || Plug::beyond(name)
                .is_none_or(|plug| self.rules_of(view, plug) != DeviceRules::Filter)
    }

    fn plan_bridge(&self, _: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge != BridgeId::Integration {
            return;
        }
        // Nothing of the stock agent's ever takes the mark off, so it goes once the host is hybrid again.
        if let Some(row) = plan.bridge_row() {
            row.iptables_cleaned = Some(false);
        }
        plan.netfilter
            .extend(FAMILIES.into_iter().flat_map(fixed::chains));
        plan.add(bridge, switch::fixed_flows());
    }

    /// A filtered port's rules are written while it waits. A port that gets none keeps its old ones.
    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        if let Some(admitted) = &port.admitted
            && (port.phase == PortPhase::Open
                || admitted.bound.policy_in(Enforcer::Iptables).is_some())
            && let Some(plug) = Plug::of(&admitted.bound)
        {
            plan_plug(view, plug, admitted, plan);
        } else {
            Plug::hold(port.name, plan);
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        match *owner {
            Owner::SecurityGroup(id) if view.own_enforcers().contains(&Enforcer::Iptables) => {
                plan.netfilter.extend(groups::group_pieces(view, id));
            }
            Owner::Member(set, member)
                if self.is_named(set, member) && view.is_own_member_present() =>
            {
                plan.netfilter
                    .extend(groups::member_pieces(view, set, member));
            }
            _ => return,
        }
        plan.netfilter.shrink_to_fit();
    }

    fn owners(&self, facts: &Facts) -> Vec<Owner> {
        let members = |&(set, _): &_| {
            facts
                .groups
                .members(set)
                .map(move |it| Owner::Member(set, it))
        };
        self.sets.named.keys().flat_map(members).collect()
    }
}

/// Under another driver, what is left of the hybrid one.
#[derive(Default)]
pub(crate) struct IptablesCleanup {
    is_done: Tracked<(), bool>,
}

impl Feature for IptablesCleanup {
    fn is_on(config: &Config) -> bool {
        !IptablesFirewall::is_on(config)
    }

    fn learn(&mut self, fact: &Fact, _: &Config, stale: &mut Stale) {
        if let &Fact::IptablesCleaned(is_done) = fact {
            self.is_done.set((), Some(is_done), stale);
        }
    }

    /// The stock agent's native driver skips its clean-up on a bridge with this mark.
    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration
            && let Some(row) = plan.bridge_row()
        {
            row.iptables_cleaned = view.read(&self.is_done, &()).copied();
        }
    }

    /// A port's rules stay for as long as its old flows do, since its new ones then take over.
    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        if port.keeps_flows && view.config().firewall.enforcer() == FirewallDriver::Native {
            Plug::hold(port.name, plan);
        }
    }
}

fn ip_version(family: Family) -> netfilter::Family {
    match family {
        Family::V4 => netfilter::Family::V4,
        Family::V6 => netfilter::Family::V6,
    }
}

fn filter_chain(family: Family, name: ChainName) -> Chain {
    Chain {
        family: ip_version(family),
        table: Table::Filter,
        name,
    }
}

fn chain(family: Family, name: ChainName, rules: Vec<Rule>) -> Piece {
    Piece::Chain(filter_chain(family, name), rules.into_iter().collect())
}

fn chain_name(text: &str) -> ChainName {
    ChainName::new(text)
        .expect("a letter and ten characters of a UUID are a name, as are the fixed ones")
}
