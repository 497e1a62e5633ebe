//! What the plan wants of the host's own network devices.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use plan::{Fact, HostItem, OwnerPlan, Planner};

use super::target::{Inputs, PlanChange, Target};
use crate::messages::{Effect, HostChange, HostEvent};
use crate::support::claims::Claims;
use crate::support::context::{StepContext, Timer};
use crate::support::drift;
use crate::support::job::{Blame, Job};

/// Nothing tells of a changed device, so all are looked at every 12 to 24 s.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(24);
const ITEMS_AT_ONCE: usize = 500;

pub(crate) struct Host {
    wanted: Claims<HostItem, ()>,
    unchecked: Job<HostItem, (), ()>,
    /// What was last seen to be as planned. Any difference after that is drift.
    verified: BTreeSet<HostItem>,
    /// What earlier runs made. It stays while any port that it may be for is held.
    inherited: Vec<HostItem>,
    held_ports: usize,
    inspection: Timer,
}

impl Host {
    pub fn new() -> Self {
        Self {
            wanted: Claims::default(),
            unchecked: Job::new(1),
            verified: BTreeSet::new(),
            inherited: Vec::new(),
            held_ports: 0,
            inspection: Timer::default(),
        }
    }

    pub fn handle(&mut self, event: HostEvent, cx: &mut StepContext) {
        let outcomes = match event {
            HostEvent::Found(items) => return self.inherited = items,
            HostEvent::Applied(outcomes) => outcomes,
        };
        let Some((mut batch, ())) = self.unchecked.finish(()) else {
            return;
        };
        let mut outcomes = outcomes.into_iter();
        let mut failures = BTreeMap::<_, Vec<_>>::new();
        batch.retain(|item| {
            let was_right = self.verified.remove(item);
            let outcome = outcomes.next();
            if let HostItem::SpareDevice { device } = item {
                let is_spare = matches!(outcome, Some(Ok(_)));
                cx.learn(Fact::SpareDevice(device.as_str().into(), is_spare));
            }
            match outcome {
                Some(Ok(true)) if was_right => drift::log(item, "it was changed or deleted", false),
                Some(Ok(_)) => {}
                Some(Err(error)) => {
                    failures.entry(error).or_default().push(item.to_string());
                    return true;
                }
                None => return true,
            }
            if self.wanted.contains(item) {
                self.verified.insert(item.clone());
            }
            false
        });
        for (error, items) in failures {
            tracing::error!("Cannot change {}: {error}", drift::samples(&items));
        }
        self.unchecked.retry(batch, Blame::Peer, cx);
    }
}

impl Target for Host {
    fn replace(
        &mut self,
        &PlanChange {
            owner, old, new, ..
        }: &PlanChange<'_>,
    ) {
        let held =
            |plan: &OwnerPlan| usize::from(plan.status.as_ref().is_some_and(|it| it.is_held));
        self.held_ports = self.held_ports + held(new) - held(old);

        for item in &old.host {
            self.wanted.withdraw(owner, item);
        }
        for item in &new.host {
            self.wanted.claim(owner, item.clone(), ());
        }
        // One that stays is looked at too, since a lost device shows as a change of its owner's plan.
        for item in old.host.iter().chain(&new.host) {
            if !self.wanted.contains(item) {
                self.verified.remove(item);
            }
            self.unchecked.add(item.clone());
        }
    }

    fn step(&mut self, inputs: Inputs<'_>, cx: &mut StepContext) {
        if inputs.replica.is_some() && self.held_ports == 0 {
            self.inherited
                .drain(..)
                .for_each(|item| self.unchecked.add(item));
        }
        let is_paused = cx.repairs_are_paused();
        if !is_paused && self.inspection.fire(cx) {
            self.verified
                .iter()
                .for_each(|item| self.unchecked.add(item.clone()));
        }
        if !self.inspection.is_set() && !self.verified.is_empty() {
            self.inspection = cx.jittered_timer(INSPECTION_INTERVAL);
        }
        // A veth pair follows no port, so to make one now would be a repair.
        let is_repair = |item: &HostItem| matches!(item, HostItem::Veth { .. });
        while let Some(mut batch) = self
            .unchecked
            .take(cx, ITEMS_AT_ONCE, |it| !(is_paused && is_repair(it)))
        {
            batch.retain(|item| self.wanted.contains(item) || !item.is_permanent());
            if !batch.is_empty() {
                let change = |item: &HostItem| HostChange {
                    item: item.clone(),
                    is_wanted: self.wanted.contains(item),
                };
                cx.effects
                    .push(Effect::Host(batch.items().map(change).collect()));
                self.unchecked.start((), batch, ());
            }
        }
    }

    fn reload(&mut self, _: &Planner, _: &mut StepContext) {}
}
