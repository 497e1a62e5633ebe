//! When to sweep conntrack for revoked connections.

use std::time::{Duration, Instant};

use netfilter::{Edit, Error, Snapshot, Swept};

use crate::agent::{NetfilterRequest, Turn};

/// How many times as long as a sweep worked the next one waits, however often the rules change.
/// The last slice is free, so that a small table is always swept at once.
const REST: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

pub(super) struct Sweeps {
    /// Since the last sweep began. Before the first, anything may have happened.
    may_have_revoked: bool,
    has_changed: bool,
    /// Tombstones are lifted when their connections are allowed again.
    has_tombstones: bool,
    /// How long the sweep under way has worked.
    worked: Option<Duration>,
    asked_at: Option<Instant>,
    not_before: Option<Instant>,
    failures: u32,
}

impl Sweeps {
    pub fn new() -> Self {
        Self {
            may_have_revoked: true,
            has_changed: false,
            has_tombstones: false,
            worked: None,
            asked_at: None,
            not_before: None,
            failures: 0,
        }
    }

    /// Takes edits as they are sent: even a batch that fails may be made in part.
    pub fn note(&mut self, edits: &[Edit], before: &Snapshot) {
        self.has_changed = true;
        self.may_have_revoked |= edits.iter().any(|edit| edit.may_revoke(before));
    }

    pub fn is_behind(&self) -> bool {
        self.worked.is_some() || self.may_have_revoked || (self.has_changed && self.has_tombstones)
    }

    /// A sweep under way is finished first, or constant changes would keep it from the table's end.
    pub fn next_slice(&mut self, turn: &mut Turn) -> Option<NetfilterRequest> {
        if !self.is_behind() || self.not_before.is_some_and(|time| !turn.is_due(time)) {
            return None;
        }
        let afresh = self.worked.is_none();
        if afresh {
            (self.may_have_revoked, self.has_changed) = (false, false);
        }
        self.worked.get_or_insert_default();
        self.asked_at = Some(turn.now);
        Some(NetfilterRequest::Sweep { afresh })
    }

    pub fn on_swept(&mut self, outcome: Result<Option<Swept>, Error>, turn: &mut Turn) {
        let slice = self.asked_at.take().map(|asked| turn.now - asked);
        let worked = self.worked.take().unwrap_or_default();
        match outcome {
            Ok(None) => self.worked = Some(worked + slice.unwrap_or_default()),
            Ok(Some(swept)) => {
                if swept.revoked > 0 {
                    let count = swept.revoked;
                    tracing::info!("Took {count} revoked connection(s) out of conntrack");
                }
                (self.has_tombstones, self.failures) = (swept.has_tombstones, 0);
                self.not_before = Some(turn.now + (worked * REST).min(LONGEST_REST));
            }
            Err(error) => {
                tracing::warn!(
                    "Cannot take revoked connections out of conntrack yet. They are cut, but would \
                     pass again under the stock agent: {error}"
                );
                self.not_before = Some(turn.backoff(FIRST_RETRY, LONGEST_RETRY, self.failures));
                (self.may_have_revoked, self.failures) = (true, self.failures.saturating_add(1));
            }
        }
    }
}
