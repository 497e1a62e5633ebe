//! Choosing the next read or write.

use std::collections::BTreeMap;
use std::sync::Arc;

use netfilter::{Diff, Edit};
use plan::{Fact, Generation, Owner};

use super::Iptables;
use super::state::{Batching, InFlight, Mode, SnapshotState};
use crate::messages::{Effect, NetfilterRequest};
use crate::support::backoff::RetryPolicy;
use crate::support::context::StepContext;

/// The kernel lets go of a set a moment after the last rule that named it.
const GARBAGE_DELAY: RetryPolicy = RetryPolicy::seconds(0.5, 600);

impl Iptables {
    /// Sends what differs. Returns whether it closed ports instead, which must then be planned again.
    pub fn enforce(&mut self, planned: Generation, cx: &mut StepContext) -> bool {
        if self.mode != Mode::Enforce {
            return false;
        }
        if cx.repairs_are_paused() {
            self.drift.note(());
        }
        let has_closed_ports = self.reconcile(planned, cx);
        if self.in_flight.is_some() || self.state.must_read() {
            return has_closed_ports;
        }
        if self.inspection.fire(cx) || !self.drift.take_repairs(cx).is_empty() {
            self.send(InFlight::Inspection, NetfilterRequest::Read, cx);
        } else if self.unchecked.is_none()
            && let Some(request) = self.sweeps.next_slice(cx)
        {
            self.send(InFlight::Sweep, request, cx);
        }
        has_closed_ports
    }

    pub fn stop(&self, cx: &mut StepContext) {
        if self.mode == Mode::Enforce && self.sweeps.is_behind() {
            (cx.effects).push(Effect::Netfilter(NetfilterRequest::LastSweep));
        }
    }

    /// Removes the rules of the ports whose native filters are in.
    pub(super) fn clear(&mut self, flows_installed: Generation, cx: &mut StepContext) {
        if self.mode != Mode::Clear
            || self
                .unchecked
                .is_some_and(|changed| changed > flows_installed)
        {
            return;
        }
        if !self.state.must_read() && self.reconciler.snapshot().is_empty() {
            return self.retire(cx);
        }
        self.reconcile(flows_installed, cx);
    }

    fn reconcile(&mut self, planned: Generation, cx: &mut StepContext) -> bool {
        if self
            .postponed
            .extract_if(.., |(_, timer)| timer.has_expired(cx))
            .count()
            > 0
        {
            self.check_again();
        }
        if self.state.must_read() && self.in_flight.is_none() && !self.access.backoff.is_waiting(cx)
        {
            self.send(InFlight::Read, NetfilterRequest::Read, cx);
        }
        let is_ready = !self.state.must_read() && self.in_flight.is_none();
        let is_out = self.access.outage.is_some();
        let garbage_is_due = is_ready && self.garbage.pause.has_expired(cx);
        if !(is_ready || is_out) || (self.unchecked.is_none() && !garbage_is_due) {
            return false;
        }

        let mut diff = self.reconciler.diff();
        (diff.changes).retain(|edit| self.postponed.iter().all(|it| it.0 != *edit));
        if self.reject_hopeless(&diff.changes, cx) {
            return true;
        }
        if is_out {
            self.unchecked = None;
            self.installed = planned;
        } else if self.state == SnapshotState::Tracked
            && diff.changes.iter().any(Edit::admits_a_port)
        {
            // If someone has flushed the tables, a new port's rules would go in with nothing leading to them.
            self.state = SnapshotState::Unconfirmed;
            self.send(InFlight::Read, NetfilterRequest::Read, cx);
        } else {
            self.unchecked = None;
            self.state = SnapshotState::Tracked;
            self.write(diff, planned, garbage_is_due, cx);
        }
        false
    }

    /// Closes the ports that clash, and during an outage those that need a change.
    fn reject_hopeless(&mut self, changes: &[Edit], cx: &mut StepContext) -> bool {
        let clashes = self.reconciler.clashes().into_iter();
        // Once each: a second rejection would withhold the flow that silences the port.
        let mut hopeless: BTreeMap<Owner, Arc<str>> =
            clashes.map(|it| (it.0, it.1.into())).collect();
        if let Some(reason) = &self.access.outage {
            for owner in self.reconciler.concerned(changes) {
                hopeless.insert(owner, reason.clone());
            }
        }
        let has_any = !hopeless.is_empty();
        for (owner, reason) in hopeless {
            cx.learn(Fact::Rejected(owner, Some(reason)));
        }
        has_any
    }

    fn write(
        &mut self,
        diff: Diff,
        planned: Generation,
        garbage_is_due: bool,
        cx: &mut StepContext,
    ) {
        let Diff {
            mut changes,
            garbage,
        } = diff;
        if !changes.is_empty() {
            let limit = self.batching.limit();
            let purpose = InFlight::Changes((changes.len() <= limit).then_some(planned));
            changes.truncate(limit);
            return self.send(purpose, NetfilterRequest::Apply(changes), cx);
        }
        self.installed = planned;
        self.batching = Batching::Whole;
        self.access.backoff.reset();
        if garbage.is_empty() {
            self.garbage.pause.stop();
        } else if garbage_is_due {
            self.garbage.pause.stop();
            self.send(InFlight::Garbage, NetfilterRequest::Apply(garbage), cx);
        } else if !self.garbage.pause.is_set() {
            self.garbage.pause = GARBAGE_DELAY.timer(self.garbage.failures, cx);
        }
    }

    fn send(&mut self, purpose: InFlight, request: NetfilterRequest, cx: &mut StepContext) {
        if let NetfilterRequest::Apply(edits) = &request {
            self.sweeps.note(edits, self.reconciler.snapshot());
            tracing::debug!(
                "Changing netfilter: {:?}",
                edits.iter().map(Edit::to_string).collect::<Vec<_>>()
            );
        }
        self.in_flight = Some(purpose);
        cx.effects.push(Effect::Netfilter(request));
    }
}
