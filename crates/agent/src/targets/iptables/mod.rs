//! The host's iptables: one batch at a time brings it to the plan.
//!
//! A batch that fails is read back and halved until one edit fails alone. The ports that depend on
//! that edit are closed, and tried again later.

mod notices;
mod outcomes;
mod requests;
mod state;
mod sweeps;

use std::collections::BTreeMap;

use netfilter::{Edit, Piece, Reconciler};
use plan::{Fact, FirewallDriver, Generation, Owner, OwnerPlan, Planner, PortName};

use self::notices::Notices;
use self::state::{Access, Batching, InFlight, Mode, SnapshotState};
use self::sweeps::Sweeps;
use super::target::{Inputs, PlanChange, Target};
use crate::messages::{Effect, NetfilterRequest};
use crate::support::backoff::Backoff;
use crate::support::context::{StepContext, Timer};
use crate::support::drift::Drift;

pub(crate) struct Iptables {
    mode: Mode,
    reconciler: Reconciler<Owner>,
    state: SnapshotState,
    bridging: Result<(), String>,
    /// The newest generation that has not been compared with the snapshot.
    unchecked: Option<Generation>,
    installed: Generation,
    /// Ports that have been planned rules after having none, and when.
    pending: BTreeMap<PortName, Generation>,
    /// Those of them that the planner has not been told of.
    unannounced: Vec<PortName>,
    in_flight: Option<InFlight>,
    batching: Batching,
    access: Access,
    /// When to delete the chains and sets that are no longer used.
    garbage: Backoff,
    /// Edits that failed and that no port depends on.
    postponed: Vec<(Edit, Timer)>,
    /// Only a read tells what has drifted, so the tables count as one.
    drift: Drift<()>,
    inspection: Timer,
    notices: Notices,
    sweeps: Sweeps,
}

impl Iptables {
    pub fn new(config: &plan::Config) -> Self {
        Self {
            mode: match config.firewall.enforcer() {
                FirewallDriver::Hybrid => Mode::Enforce,
                FirewallDriver::Native => Mode::Watch,
                FirewallDriver::Noop => Mode::Off,
            },
            reconciler: Reconciler::default(),
            state: SnapshotState::Unknown,
            bridging: Ok(()),
            unchecked: None,
            installed: Generation::default(),
            pending: BTreeMap::new(),
            unannounced: Vec::new(),
            in_flight: None,
            batching: Batching::Whole,
            access: Access::default(),
            garbage: Backoff::default(),
            postponed: Vec::new(),
            drift: Drift::default(),
            inspection: Timer::default(),
            notices: Notices::default(),
            sweeps: Sweeps::new(),
        }
    }

    fn check_again(&mut self) {
        self.unchecked.get_or_insert_default();
    }

    fn retire(&mut self, cx: &mut StepContext) {
        self.mode = Mode::Off;
        cx.effects.push(Effect::Netfilter(NetfilterRequest::Close));
    }

    /// Call after each revision, before any of its flows is sent.
    pub fn publish(&mut self, cx: &mut StepContext) {
        for name in std::mem::take(&mut self.unannounced) {
            cx.learn(Fact::RulesPending(name, true));
        }
        for (name, _) in (self.pending).extract_if(.., |_, planned| *planned <= self.installed) {
            cx.learn(Fact::RulesPending(name, false));
        }
    }

    /// The newest generation whose filters are all in.
    pub fn installed(&mut self, planned: Generation) -> Generation {
        let is_behind =
            self.unchecked.is_some() || matches!(self.in_flight, Some(InFlight::Changes(_)));
        if self.mode != Mode::Enforce || !is_behind {
            self.installed = planned;
        }
        self.installed
    }
}

impl Target for Iptables {
    fn replace(
        &mut self,
        &PlanChange {
            owner,
            old,
            new,
            generation,
        }: &PlanChange<'_>,
    ) {
        let is_hybrid_plug = matches!(owner, Owner::Port(name) if plan::is_hybrid_plug(name));
        if is_hybrid_plug && self.mode == Mode::Watch {
            self.mode = Mode::Clear;
        }
        let has_rules = |plan: &OwnerPlan| {
            plan.netfilter
                .iter()
                .any(|it| matches!(it, Piece::Rule(..)))
        };
        if let Owner::Port(name) = owner
            && has_rules(new)
            && !has_rules(old)
        {
            self.pending.insert(name.clone(), generation);
            self.unannounced.push(name.clone());
        }
        let has_changed = old.netfilter != new.netfilter;
        if has_changed {
            self.reconciler
                .replace(owner, &old.netfilter, &new.netfilter);
        }
        if has_changed || (is_hybrid_plug && self.mode == Mode::Clear) {
            self.unchecked = Some(generation);
        }
    }

    /// [`Self::enforce`] goes before the flows. This is what comes after them.
    fn step(&mut self, inputs: Inputs<'_>, cx: &mut StepContext) {
        self.clear(inputs.installed, cx);
    }

    fn reload(&mut self, _: &Planner, cx: &mut StepContext) {
        self.unannounced.extend(self.pending.keys().cloned());
        cx.learn(Fact::BridgingFault(
            self.bridging.clone().err().map(Into::into),
        ));
        for (device, is_filtered) in self.reconciler.snapshot().guarded() {
            cx.learn(outcomes::device_rules(device, Some(is_filtered)));
        }
    }
}

#[cfg(test)]
mod tests;
