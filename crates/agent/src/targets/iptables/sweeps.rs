//! When to sweep conntrack for revoked connections.

use std::time::{Duration, Instant};

use netfilter::{Edit, Error, Snapshot, SweepSummary};

use crate::messages::NetfilterRequest;
use crate::support::backoff::{Backoff, RetryPolicy};
use crate::support::context::StepContext;

/// How many times as long as a sweep worked the next one waits, however often the rules change.
/// The last slice is free, so that a small table is always swept at once.
const REST: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(30);
const RETRY: RetryPolicy = RetryPolicy::seconds(1.0, 600);

pub(super) struct Sweeps {
    /// Since the last sweep began. Before the first, anything may have happened.
    may_have_revoked: bool,
    has_changed: bool,
    /// Tombstones are lifted when their connections are allowed again.
    has_tombstones: bool,
    /// How long the sweep under way has worked.
    worked: Option<Duration>,
    asked_at: Option<Instant>,
    backoff: Backoff,
}

impl Sweeps {
    pub fn new() -> Self {
        Self {
            may_have_revoked: true,
            has_changed: false,
            has_tombstones: false,
            worked: None,
            asked_at: None,
            backoff: Backoff::default(),
        }
    }

    /// Takes edits as they are sent: even a batch that fails may be made in part.
    pub fn note(&mut self, edits: &[Edit], before: &Snapshot) {
        self.has_changed = true;
        self.may_have_revoked |= edits.iter().any(|edit| before.may_be_revoked_by(edit));
    }

    pub fn is_behind(&self) -> bool {
        self.worked.is_some() || self.may_have_revoked || (self.has_changed && self.has_tombstones)
    }

    /// A sweep under way is finished first, or constant changes would keep it from the table's end.
    pub fn next_slice(&mut self, cx: &StepContext) -> Option<NetfilterRequest> {
        if !self.is_behind() || self.backoff.is_waiting(cx) {
            return None;
        }
        let afresh = self.worked.is_none();
        if afresh {
            self.may_have_revoked = false;
            self.has_changed = false;
        }
        self.worked.get_or_insert_default();
        self.asked_at = Some(cx.now);
        Some(NetfilterRequest::Sweep { afresh })
    }

    pub fn on_swept(&mut self, outcome: Result<Option<SweepSummary>, Error>, cx: &mut StepContext) {
        let slice = self.asked_at.take().map(|asked| cx.now - asked);
        let worked = self.worked.take().unwrap_or_default();
        match outcome {
            Ok(None) => self.worked = Some(worked + slice.unwrap_or_default()),
            Ok(Some(swept)) => {
                if swept.revoked > 0 {
                    let count = swept.revoked;
                    tracing::info!("Took {count} revoked connection(s) out of conntrack");
                }
                self.has_tombstones = swept.has_tombstones;
                self.backoff.reset();
                self.backoff.pause = cx.timer((worked * REST).min(LONGEST_REST));
            }
            Err(error) => {
                tracing::warn!(
                    "Cannot take revoked connections out of conntrack yet. They are cut, but would \
                     pass again under the stock agent: {error}"
                );
                self.backoff.failed(RETRY, cx);
                self.may_have_revoked = true;
            }
        }
    }
}
