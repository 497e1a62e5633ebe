//! What a source of facts from the server implements.

use model::{Known, Port, PortId};
use neutron::Notification;
use plan::{Config, Generation, Planner};

use super::objects::Objects;
use super::resync::Resync;
use super::switch::taps::FoundTaps;
use crate::reports::port_status::PortStatuses;
use crate::support::answer::Answer;
use crate::support::context::StepContext;
use crate::targets::target::PlanChange;

/// What a source may use. It reads the planner, and tells it nothing but by [`StepContext::learn`].
pub(crate) struct Shared<'a> {
    pub host: &'a str,
    pub planner: &'a Planner,
    pub objects: &'a mut Objects,
    pub statuses: &'a mut PortStatuses,
    /// The server has this run's state report, and with it this host's tunnel address.
    pub is_registered: bool,
    /// The newest generation whose flows are in.
    pub installed: Generation,
    pub switch_is_alive: bool,
}

/// Every source hears every cast and every answer, and takes those that are its own.
#[allow(unused_variables)]
pub(crate) trait Source {
    fn topics(&self, config: &Config) -> Vec<String> {
        Vec::new()
    }

    fn notified(&mut self, cast: &Notification, shared: &mut Shared<'_>, cx: &mut StepContext) {}

    fn answered(&mut self, answer: &Answer, shared: &mut Shared<'_>, cx: &mut StepContext) {}

    fn port_changed(
        &mut self,
        id: PortId,
        port: &Known<Port>,
        shared: &Shared<'_>,
        cx: &mut StepContext,
    ) {
    }

    fn plan_changed(
        &mut self,
        change: &PlanChange<'_>,
        shared: &mut Shared<'_>,
        cx: &mut StepContext,
    ) {
    }

    /// What an earlier agent left on the switch.
    fn taps_found(&mut self, found: &FoundTaps, shared: &Shared<'_>) {}

    /// Gives the facts that follow from the cache, the plan or the time. Before every revision.
    fn derive_facts(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {}

    /// Makes the calls that are due. Only while the broker is there.
    fn step(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {}

    /// The broker is back.
    fn reset_backoff(&mut self) {}

    fn resync(&mut self, resync: Resync, shared: &mut Shared<'_>, cx: &mut StepContext) {}

    /// On a reload, gives the new planner all that `old` was told and that still holds.
    fn replay(&mut self, old: &Planner, shared: &mut Shared<'_>, cx: &mut StepContext) {}

    /// The same for facts that the new planner can take only once it has given out local VLANs.
    fn replay_by_vlan(&mut self, old: &Planner, shared: &mut Shared<'_>, cx: &mut StepContext) {}
}
