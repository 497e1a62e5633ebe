//! Taking in what reads and writes came to.

use std::time::Duration;

use netfilter::{Device, Edit, Error, Snapshot};
use plan::{DeviceRules, Fact};

use super::state::{Batching, InFlight, Mode, SnapshotState};
use super::{Iptables, notices};
use crate::messages::NetfilterEvent;
use crate::support::backoff::RetryPolicy;
use crate::support::context::StepContext;
use crate::support::rejections::RETRY_REJECTED;

/// The kernel does not announce changes, so the rules are read every 12 to 24 s.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(24);

const RETRY: RetryPolicy = RetryPolicy::seconds(0.2, 15);
/// How often in a row the tools may be out of reach before ports that need a change are closed.
pub(super) const PATIENCE: u32 = 3;

/// `is_filtered` is `None` for a device that has no rules.
pub(super) fn device_rules(device: Device, is_filtered: Option<bool>) -> Fact {
    let rules = match is_filtered {
        None => DeviceRules::Missing,
        Some(false) => DeviceRules::AcceptAll,
        Some(true) => DeviceRules::Filter,
    };
    Fact::DeviceRules(device, rules)
}

impl Iptables {
    pub fn handle(&mut self, event: NetfilterEvent, cx: &mut StepContext) {
        match event {
            NetfilterEvent::Bridging(state) => return self.on_bridging(state, cx),
            NetfilterEvent::Read(Ok(found)) => self.on_read(found, cx),
            NetfilterEvent::Read(Err(error)) => {
                if self.state != SnapshotState::Unknown {
                    self.state = SnapshotState::Unconfirmed;
                }
                self.on_unreachable(&error, cx);
            }
            NetfilterEvent::Swept(outcome) => self.sweeps.on_swept(outcome, cx),
            NetfilterEvent::Applied(edits, Ok(())) => self.on_applied(edits),
            NetfilterEvent::Applied(edits, Err(error)) => self.on_failed(&edits, &error, cx),
        }
        self.in_flight = None;
        for (device, is_filtered) in self.reconciler.take_guarded_changes() {
            cx.learn(device_rules(device, is_filtered));
        }
        if self.mode == Mode::Clear && !self.state.must_read() {
            cx.learn(Fact::IptablesCleaned(self.reconciler.snapshot().is_empty()));
        }
    }

    fn on_bridging(&mut self, state: Result<(), String>, cx: &mut StepContext) {
        match &state {
            _ if state == self.bridging => return,
            Ok(()) => tracing::info!("Bridge netfilter is on again"),
            Err(fault) => tracing::error!("Ports with security groups are closed, since {fault}"),
        }
        cx.learn(Fact::BridgingFault(
            state.as_ref().err().map(|fault| fault.as_str().into()),
        ));
        self.bridging = state;
    }

    fn on_read(&mut self, mut found: Snapshot, cx: &mut StepContext) {
        self.reconciler.merge_zones(&mut found);
        let only_looks =
            cx.repairs_are_paused() && matches!(self.in_flight, Some(InFlight::Inspection));
        notices::backend(&found);
        if self.mode == Mode::Enforce {
            self.notices.foreign_rules(&found);
            if self.state != SnapshotState::Unknown {
                notices::drift(&self.reconciler.repairs(&found), only_looks);
            }
        }
        self.inspection = cx.jittered_timer(INSPECTION_INTERVAL);
        if only_looks {
            return;
        }
        if self.batching != Batching::Whole {
            found.force_rewrite();
        }
        self.reconciler.set_snapshot(found);
        self.state = SnapshotState::JustRead;
        self.access.has_read = true;
        if self.access.outage.take().is_some() {
            cx.learn(Fact::IptablesBack);
        }
        self.check_again();
    }

    fn on_applied(&mut self, edits: Vec<Edit>) {
        notices::new_jumps(&edits, self.reconciler.snapshot());
        for edit in edits {
            self.reconciler.record(edit);
        }
        self.access.backoff.reset();
        match self.in_flight {
            Some(InFlight::Changes(Some(generation))) => self.installed = generation,
            Some(InFlight::Garbage) => self.garbage.failures = 0,
            _ => {}
        }
        if self.mode == Mode::Clear && self.reconciler.snapshot().is_empty() {
            tracing::info!("Removed the iptables rules that the hybrid firewall had left");
        }
        self.check_again();
    }

    fn on_failed(&mut self, edits: &[Edit], error: &Error, cx: &mut StepContext) {
        self.state = SnapshotState::Unknown;
        self.check_again();
        let was_garbage = matches!(self.in_flight, Some(InFlight::Garbage));
        if was_garbage {
            self.garbage.failures = self.garbage.failures.saturating_add(1);
        }
        match (error, edits) {
            (Error::Unavailable(_) | Error::Busy(_), _) => self.on_unreachable(error, cx),
            _ if was_garbage => {
                tracing::warn!("Cannot delete chains or IP sets that are no longer used: {error}");
            }
            // A first failure may only mean that someone else changed our chains.
            (_, [edit]) if self.batching != Batching::Whole => {
                let reason = format!("cannot {edit}: {error}");
                tracing::error!("The firewall {reason}");
                let owners = self.reconciler.concerned(edits);
                if owners.is_empty() {
                    (self.postponed).push((edit.clone(), cx.jittered_timer(RETRY_REJECTED)));
                }
                for owner in owners {
                    cx.learn(Fact::Rejected(owner, Some(reason.as_str().into())));
                }
                self.batching = Batching::Bisecting { limit: usize::MAX };
            }
            _ => {
                tracing::debug!("A batch of {} netfilter edits failed: {error}", edits.len());
                let limit = edits.len().div_ceil(2);
                self.batching = Batching::Bisecting { limit };
            }
        }
    }

    fn on_unreachable(&mut self, error: &Error, cx: &mut StepContext) {
        self.access.backoff.failed(RETRY, cx);
        let is_lasting = self.access.backoff.failures >= PATIENCE;
        if self.mode != Mode::Clear {
            tracing::error!("Cannot reach iptables: {error}");
            self.access.outage = is_lasting.then(|| error.to_string().into());
        } else if self.access.has_read || !is_lasting || matches!(error, Error::Busy(_)) {
            tracing::warn!(
                "Cannot reach iptables yet to remove the hybrid firewall's rules: {error}"
            );
        } else {
            // The native driver needs no rights, and a host that grants none is not asked for ever.
            tracing::warn!(
                "Cannot remove any iptables rules that the hybrid firewall left, and they go on filtering their \
                 guests: {error}. Start the agent once with the rights that iptables_hybrid needs"
            );
            self.retire(cx);
        }
    }
}
