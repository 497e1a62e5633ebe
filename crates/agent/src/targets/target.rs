//! What writes one kind of output.

use ovsdb::Replica;
use plan::{Generation, Owner, OwnerPlan, Planner};

use crate::support::context::StepContext;

/// One owner's plan, before and after.
pub(crate) struct PlanChange<'a> {
    pub owner: &'a Owner,
    pub old: &'a OwnerPlan,
    pub new: &'a OwnerPlan,
    pub generation: Generation,
}

/// What a target may read while it writes.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub planner: &'a Planner,
    /// `None` while OVSDB is away.
    pub replica: Option<&'a Replica>,
    pub planned: Generation,
    /// The newest generation whose flows and filters are in. What lets traffic through waits for it.
    pub installed: Generation,
}

/// Keeps what the owners want, writes only what differs from that, and logs and repairs drift.
pub(crate) trait Target {
    fn replace(&mut self, change: &PlanChange<'_>);

    fn step(&mut self, inputs: Inputs<'_>, cx: &mut StepContext);

    /// The planner is new, with another configuration. Every owner's plan is about to be replaced.
    fn reload(&mut self, planner: &Planner, cx: &mut StepContext);
}
