//! Telling the server that a service or flow is in place, or gone.
//!
//! One that is not ACTIVE is deleted without a word to any agent. So it is reported ACTIVE even while
//! its guest is off, and never as an error.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use model::Uuid;
use neutron::api::Request;
use neutron::taas::{self, Kind};

use super::is_misrouted;
use crate::messages::CallError;
use crate::support::answer::Answer;
use crate::support::context::StepContext;
use crate::support::job::{Blame, Job};

/// The server casts a tap before it commits it, so for this long it may not find its own.
const COMMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
struct Report {
    kind: Kind,
    is_active: bool,
    since: Instant,
}

pub(super) enum Outcome {
    Active(Uuid),
    /// The server turns out not to have it.
    Unknown(Uuid),
}

pub(super) struct Statuses {
    wanted: BTreeMap<Uuid, Report>,
    /// One at a time, so that no report overtakes another.
    calls: Job<Uuid, Report>,
}

impl Statuses {
    pub fn new() -> Self {
        Self {
            wanted: BTreeMap::new(),
            calls: Job::new(1),
        }
    }

    pub fn report(&mut self, kind: Kind, id: Uuid, is_active: bool, since: Instant) {
        let report = Report {
            kind,
            is_active,
            since,
        };
        self.wanted.insert(id, report);
        self.calls.add(id);
    }

    pub fn is_pending(&self, id: Uuid) -> bool {
        self.wanted.contains_key(&id)
    }

    pub fn reset_backoff(&mut self) {
        self.calls.reset_backoff();
    }

    pub fn step(&mut self, cx: &mut StepContext) {
        while let Some(batch) = self.calls.take(cx, 1, |_| true) {
            if let Some(id) = batch.first()
                && let Some(&report) = self.wanted.get(&id)
            {
                let request = taas::Request::SetStatus {
                    kind: report.kind,
                    id,
                    is_active: report.is_active,
                };
                self.calls.call(batch, report, Request::Taas(request), cx);
            }
        }
    }

    pub fn answered(&mut self, answer: &Answer, cx: &mut StepContext) -> Option<Outcome> {
        let (batch, report) = self.calls.finish(answer.id)?;
        let id = batch
            .first()
            .filter(|id| self.wanted.get(id) == Some(&report))?;
        let Err(error) = &answer.result else {
            self.wanted.remove(&id);
            return report.is_active.then_some(Outcome::Active(id));
        };
        let is_unknown = matches!(error, CallError::Failed(text) if text.contains("NotFound"));
        if is_unknown && (!report.is_active || cx.now > report.since + COMMIT) {
            self.wanted.remove(&id);
            return Some(Outcome::Unknown(id));
        }
        if is_unknown || is_misrouted(error) {
            self.calls.retry(batch, Blame::Race, cx);
        } else {
            tracing::warn!("Cannot report the status of tap {id}: {error}");
            self.calls.retry(batch, Blame::Peer, cx);
        }
        None
    }
}
