//! Pulling the trunks of local guests, having their subports bound, and reporting their status.
//!
//! Nothing is asked of the server until a trunk bridge has a guest. Each trunk has one call at a
//! time, since all three kinds read or write its status.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use model::{Known, Port, PortId, Trunk, TrunkId, Update};
use neutron::trunk::{Reply, Request, Status, TrunkPush};
use neutron::{Notification, api};
use plan::trunk::{ParentBinding, State, WiringState, bridge_name};
use plan::{Config, Fact, Generation, Owner, Planner, PortName};

use super::objects::Objects;
use super::resync::Resync;
use super::source::{Shared, Source};
use crate::messages::{CallError, CallId};
use crate::support::answer::Answer;
use crate::support::backoff::{Backoff, RetryPolicy};
use crate::support::context::StepContext;
use crate::support::job::{Batch, Job};
use crate::targets::target::PlanChange;

const TRUNKS_PER_PULL: usize = 20;
/// The server binds them one by one, and must finish before the call times out.
const SUBPORTS_PER_CALL: usize = 10;
const WRITES_IN_FLIGHT: usize = 4;
const REBINDING: RetryPolicy = RetryPolicy::seconds(10.0, 600);

/// What came of asking for a subport to be bound, for as long as it still looks unbound.
#[derive(Clone, Copy, Default)]
struct BindAttempts {
    backoff: Backoff,
    /// The server failed on a call that it was part of, so it goes alone.
    suspect: bool,
    /// The server failed on it alone.
    refused: bool,
}

/// A port that is a guest's on a trunk bridge.
#[derive(Default)]
struct Parent {
    /// By bridge: that of a deleted trunk can linger beside the new one's.
    bridges: BTreeMap<PortName, (State, Generation)>,
    trunk: Option<Arc<Trunk>>,
    was_pulled: bool,
    /// The trunk's status on the server, unless a pull is needed to tell.
    shown: Option<Status>,
    /// The trunk was pulled since the last step.
    just_pulled: bool,
    attempts: BTreeMap<PortId, BindAttempts>,
    /// After writes that failed.
    backoff: Backoff,
}

impl Parent {
    /// The server's data about a subport is needed before the port is on the switch.
    fn set_trunk(&mut self, trunk: Option<Arc<Trunk>>, objects: &mut Objects) {
        let old = std::mem::replace(&mut self.trunk, trunk);
        let [old, new] = [&old, &self.trunk].map(|trunk| {
            BTreeSet::from_iter(trunk.iter().flat_map(|it| &it.subports).map(|it| it.port))
        });
        new.difference(&old)
            .for_each(|&port| objects.keep_port(port));
        old.difference(&new)
            .for_each(|&port| objects.release_port(port));
    }

    fn publish(&self, id: PortId, cx: &mut StepContext) {
        if self.was_pulled {
            let trunk = self.trunk.clone().map_or(Known::Absent, Known::Is);
            cx.learn(Fact::Resource(Update::new(id, trunk)));
        }
    }

    /// Takes the answer to a request to bind `asked`, and returns the status that the server then shows.
    fn note_bound(
        &mut self,
        id: PortId,
        asked: &[PortId],
        bound: &BTreeSet<PortId>,
        cx: &mut StepContext,
    ) -> Status {
        for port in asked {
            let attempts = self.attempts.entry(*port).or_default();
            attempts.suspect = !bound.contains(port);
            attempts.refused = attempts.suspect && asked.len() == 1;
            if attempts.refused {
                tracing::warn!("The server cannot bind subport {port} of port {id} to this host");
            }
            // One that was bound is asked for again only if its push is lost.
            if attempts.refused || !attempts.suspect {
                attempts.backoff.failed(REBINDING, cx);
            }
        }
        self.forget_bound_subports();
        Status::Build
    }

    fn forget_bound_subports(&mut self) {
        let unbound = BTreeSet::from_iter(self.bridges.values().flat_map(|(it, _)| &it.unbound));
        self.attempts.retain(|port, _| unbound.contains(port));
    }

    /// The trunk and how it stands, if this host speaks for it.
    fn own_trunk(&self) -> Option<(TrunkId, &State, Generation)> {
        let id = self.trunk.as_ref()?.id;
        let (state, planned) = self.bridges.get(&bridge_name(id))?;
        (state.home != ParentBinding::Elsewhere).then_some((id, state, *planned))
    }

    fn due_bindings(&self, state: &State, cx: &StepContext) -> Vec<PortId> {
        let (suspects, others): (Vec<_>, Vec<_>) = (state.unbound.iter())
            .map(|&port| (port, self.attempts.get(&port).copied().unwrap_or_default()))
            .filter(|(_, attempts)| !attempts.backoff.is_waiting(cx))
            .partition(|(_, attempts)| attempts.suspect);
        let (due, limit) = if others.is_empty() {
            (suspects, 1)
        } else {
            (others, SUBPORTS_PER_CALL)
        };
        due.into_iter().take(limit).map(|(port, _)| port).collect()
    }

    /// `None` while the outcome is open.
    fn status(&self, state: &State) -> Option<Status> {
        let is_refused = |port| self.attempts.get(port).is_some_and(|it| it.refused);
        match state.progress {
            WiringState::Failed(_) => Some(Status::Error),
            WiringState::NoTrunk | WiringState::Building => None,
            _ if !state.unbound.iter().all(is_refused) => None,
            WiringState::Wired if state.unbound.is_empty() => Some(Status::Active),
            WiringState::Wired | WiringState::Degraded(..) => Some(Status::Degraded),
        }
    }
}

pub(super) struct Trunks {
    parents: BTreeMap<PortId, Parent>,
    pulls: Job<PortId>,
    /// Each with its parent port.
    writes: BTreeMap<CallId, (PortId, Request)>,
    /// Trunks whose guest has gone while their parent stays bound here.
    owed_down: BTreeMap<PortId, TrunkId>,
}

impl Trunks {
    pub fn new() -> Self {
        Self {
            parents: BTreeMap::new(),
            pulls: Job::new(1),
            writes: BTreeMap::new(),
            owed_down: BTreeMap::new(),
        }
    }

    /// The parents with a call under way.
    fn busy(&self) -> BTreeSet<PortId> {
        let pulled = self.pulls.in_flight().flat_map(|(batch, ())| batch.items());
        pulled
            .chain(self.writes.values().map(|(id, _)| id))
            .copied()
            .collect()
    }

    fn guest_changed(
        &mut self,
        bridge: &PortName,
        new: &State,
        planned: Generation,
        objects: &mut Objects,
    ) {
        let parent = self.parents.entry(new.parent).or_insert_with(|| {
            self.owed_down.remove(&new.parent);
            self.pulls.add(new.parent);
            objects.keep_port(new.parent);
            Parent::default()
        });
        parent
            .bridges
            .insert(bridge.clone(), (new.clone(), planned));
        parent.forget_bound_subports();
    }

    fn guest_left(
        &mut self,
        bridge: &PortName,
        last: &State,
        objects: &mut Objects,
        cx: &mut StepContext,
    ) {
        let Some(parent) = self.parents.get_mut(&last.parent) else {
            return;
        };
        parent.bridges.remove(bridge);
        // Only the migration's target reports the trunk's status.
        if last.home == ParentBinding::Here
            && let Some(trunk) = &parent.trunk
        {
            self.owed_down.insert(last.parent, trunk.id);
        }
        if parent.bridges.is_empty() {
            parent.set_trunk(None, objects);
            self.parents.remove(&last.parent);
            objects.release_port(last.parent);
            let forgotten = Update::new::<Trunk>(last.parent, Known::Unknown);
            cx.learn(Fact::Resource(forgotten));
        }
    }

    fn pushed(&mut self, news: &TrunkPush, cx: &mut StepContext) {
        for &id in &news.deleted {
            cx.learn(Fact::TrunkAbandoned(bridge_name(id)));
        }
        // By bridge, because a trunk's id is not known while its first pull is under way.
        let bridges = Vec::from_iter(news.changed.iter().map(|&id| bridge_name(id)));
        self.pull_again(|id, parent| {
            news.parents.contains(&id) || bridges.iter().any(|it| parent.bridges.contains_key(it))
        });
    }

    fn pull_again(&mut self, is_stale: impl Fn(PortId, &Parent) -> bool) {
        for (&id, parent) in &mut self.parents {
            if is_stale(id, parent) {
                parent.shown = None;
                self.pulls.add(id);
            }
        }
    }

    fn send_writes(&mut self, installed: Generation, cx: &mut StepContext) {
        let busy = self.busy();
        let room = WRITES_IN_FLIGHT.saturating_sub(self.writes.len());
        let mut writes = BTreeMap::new();
        for (id, trunk) in self
            .owed_down
            .extract_if(.., |id, _| !busy.contains(id))
            .take(room)
        {
            writes.insert(id, Request::SetStatus(trunk, Status::Down));
        }
        for (&id, parent) in &mut self.parents {
            let just_pulled = std::mem::take(&mut parent.just_pulled);
            let is_free = !busy.contains(&id) && !writes.contains_key(&id);
            if !is_free || writes.len() >= room || parent.backoff.is_waiting(cx) {
                continue;
            }
            let Some((trunk, state, planned)) = parent.own_trunk() else {
                continue;
            };
            let ports = parent.due_bindings(state, cx);
            if ports.is_empty() {
                if planned <= installed
                    && let Some(status) = parent.status(state)
                    && parent.shown.is_some_and(|shown| shown != status)
                {
                    writes.insert(id, Request::SetStatus(trunk, status));
                }
            } else if just_pulled {
                writes.insert(id, Request::Bind(trunk, ports));
            } else {
                // The server binds whatever port is named, even one that is now another trunk's.
                self.pulls.add(id);
            }
        }
        for (id, request) in writes {
            self.writes
                .insert(cx.call(api::Request::Trunk(request.clone())), (id, request));
        }
    }

    fn send_pull(&mut self, cx: &mut StepContext) {
        let busy = self.busy();
        while let Some(mut batch) = self
            .pulls
            .take(cx, TRUNKS_PER_PULL, |id| !busy.contains(id))
        {
            batch.retain(|id| self.parents.contains_key(id));
            if !batch.is_empty() {
                let request = Request::Pull(batch.items().copied().collect());
                self.pulls.call(batch, (), api::Request::Trunk(request), cx);
            }
        }
    }

    fn written(&mut self, id: PortId, request: Request, answer: &Answer, cx: &mut StepContext) {
        let result = answer.read(api::Reply::try_as_trunk_ref);
        if let Err(error) = &result {
            tracing::warn!("Cannot update the trunk of port {id}: {error}");
        }
        let Some(parent) = self.parents.get_mut(&id) else {
            return;
        };
        let status = match (request, result) {
            (Request::SetStatus(_, status), Ok(_)) => status,
            (Request::Bind(_, ports), Ok(Reply::Bound(bound))) => {
                parent.note_bound(id, &ports, bound, cx)
            }
            (Request::Bind(_, ports), Err(CallError::Failed(_))) => {
                parent.note_bound(id, &ports, &BTreeSet::new(), cx)
            }
            _ => {
                parent.backoff.failed(RetryPolicy::DEFAULT, cx);
                return self.pull_again(|other, _| other == id);
            }
        };
        parent.backoff.reset();
        // A push that came meanwhile has made the status unknown, and so it stays until the pull.
        parent.shown = parent.shown.and(Some(status));
    }

    fn pulled(
        &mut self,
        batch: Batch<PortId>,
        answer: &Answer,
        objects: &mut Objects,
        cx: &mut StepContext,
    ) {
        let trunks = match answer.read(|reply| reply.try_as_trunk_ref()?.try_as_trunks_ref()) {
            Ok(trunks) => trunks,
            Err(error) => {
                tracing::warn!("Cannot pull {} trunk(s): {error}", batch.items().count());
                return self.pulls.retry(batch, error.blame(), cx);
            }
        };
        self.pulls.succeeded();
        for &id in batch.items() {
            let Some(parent) = self.parents.get_mut(&id) else {
                continue;
            };
            let (trunk, status) = trunks
                .iter()
                .find(|(it, _)| it.parent == id)
                .cloned()
                .unzip();
            parent.just_pulled = !self.pulls.is_waiting(&id);
            parent.shown = if parent.just_pulled { status } else { None };
            parent.was_pulled = true;
            parent.set_trunk(trunk.map(Arc::new), objects);
            parent.publish(id, cx);
        }
    }
}

impl Source for Trunks {
    fn topics(&self, config: &Config) -> Vec<String> {
        if config.trunks {
            neutron::trunk::topics().collect()
        } else {
            Vec::new()
        }
    }

    fn notified(&mut self, cast: &Notification, _: &mut Shared<'_>, cx: &mut StepContext) {
        if let Notification::Trunks(news) = cast {
            self.pushed(news, cx);
        }
    }

    fn answered(&mut self, answer: &Answer, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if let Some((batch, ())) = self.pulls.finish(answer.id) {
            self.pulled(batch, answer, shared.objects, cx);
        } else if let Some((id, request)) = self.writes.remove(&answer.id) {
            self.written(id, request, answer, cx);
        }
    }

    /// The server changes a trunk's status when its parent is unbound, and pushes only the port.
    fn port_changed(&mut self, id: PortId, _: &Known<Port>, _: &Shared<'_>, _: &mut StepContext) {
        self.pull_again(|parent, _| parent == id);
    }

    fn plan_changed(
        &mut self,
        change: &PlanChange<'_>,
        shared: &mut Shared<'_>,
        cx: &mut StepContext,
    ) {
        let (old, new) = (change.old.trunk.as_deref(), change.new.trunk.as_deref());
        let Owner::Trunk(bridge) = change.owner else {
            return;
        };
        if let Some(old) = old
            && new.is_none_or(|new| new.parent != old.parent)
        {
            self.guest_left(bridge, old, shared.objects, cx);
        }
        if let Some(new) = new
            && old != Some(new)
        {
            if old.is_none_or(|old| old.progress != new.progress) {
                log_progress(bridge, new);
            }
            self.guest_changed(bridge, new, change.generation, shared.objects);
        }
    }

    fn step(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if shared.is_registered {
            self.send_writes(shared.installed, cx);
            self.send_pull(cx);
        }
    }

    /// By now a trunk that lost its guest may be up on another host.
    fn reset_backoff(&mut self) {
        self.pulls.reset_backoff();
        self.owed_down.clear();
        self.parents.values_mut().for_each(|it| it.backoff.reset());
    }

    fn resync(&mut self, resync: Resync, _: &mut Shared<'_>, _: &mut StepContext) {
        if matches!(resync, Resync::OwnPolicy | Resync::Audit) {
            self.pull_again(|_, _| true);
        }
    }

    fn replay(&mut self, _: &Planner, shared: &mut Shared<'_>, cx: &mut StepContext) {
        for (&id, parent) in &mut self.parents {
            if shared.planner.config().trunks {
                parent.publish(id, cx);
            } else {
                // Its bridge is left as it is, so it is not reported down.
                parent.set_trunk(None, shared.objects);
            }
        }
    }
}

fn log_progress(
    bridge: &str,
    State {
        parent, progress, ..
    }: &State,
) {
    match progress {
        WiringState::Building => {}
        WiringState::Wired => tracing::debug!("The bound ports of {bridge} are wired"),
        WiringState::NoTrunk => tracing::warn!(
            "Port {parent} is not wired: it is on {bridge}, and the server has no such trunk for it"
        ),
        WiringState::Degraded(port, down_reason) => {
            tracing::warn!("Subport {port} of {bridge} is not wired: {down_reason}");
        }
        WiringState::Failed(down_reason) => {
            tracing::warn!("Parent port {parent} of {bridge} is not wired: {down_reason}");
        }
    }
}

#[cfg(test)]
mod tests;
