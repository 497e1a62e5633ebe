//! What the plan publishes for the tasks that handle guests' packets.

use std::collections::BTreeMap;

use openflow::OfPort;
use plan::{Owner, Planner, Service};

use super::target::{Inputs, PlanChange, Target};
use crate::messages::Effect;
use crate::support::context::StepContext;

/// Entries to take out of the services' table, and then entries to put in. So an ofport that has
/// gone to another port ends with that one's.
#[derive(Debug, Default)]
pub struct ServiceChanges {
    pub withdrawn: Vec<(OfPort, Service)>,
    pub published: Vec<(OfPort, Service)>,
}

#[derive(Default)]
pub(crate) struct Services {
    unsent: BTreeMap<Owner, ServiceChanges>,
}

impl Target for Services {
    fn replace(&mut self, change: &PlanChange<'_>) {
        let (old, new) = (&change.old.services, &change.new.services);
        if old != new {
            let first = || ServiceChanges {
                withdrawn: old.clone(),
                published: Vec::new(),
            };
            let unsent = self.unsent.entry(change.owner.clone());
            unsent.or_insert_with(first).published = new.clone();
        }
    }

    fn step(&mut self, _: Inputs<'_>, cx: &mut StepContext) {
        if self.unsent.is_empty() {
            return;
        }
        let mut all = ServiceChanges::default();
        for changes in std::mem::take(&mut self.unsent).into_values() {
            all.withdrawn.extend(changes.withdrawn);
            all.published.extend(changes.published);
        }
        cx.effects.push(Effect::Serve(all));
    }

    fn reload(&mut self, _: &Planner, _: &mut StepContext) {}
}
