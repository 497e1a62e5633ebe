//! Drift: what someone else has changed of what this agent wrote. It is logged and repaired, or
//! during a pause logged and left.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;

use super::context::StepContext;
use crate::changes::{Change, Kind};

/// The manual names this logger.
pub(crate) const LOGGER: &str = "ferrule::agent::drift";
const SAMPLES: usize = 5;

thread_local! {
    /// Drift is found deep in the targets, which have no outbox. The end of each step empties this.
    static FINDINGS: RefCell<Vec<Change>> = const { RefCell::new(Vec::new()) };
}

/// What has drifted and is not repaired yet.
pub(crate) struct Drift<K>(BTreeSet<K>);

impl<K> Default for Drift<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord> Drift<K> {
    /// Returns whether it is new, and so should be logged.
    pub fn note(&mut self, key: K) -> bool {
        self.0.insert(key)
    }

    pub fn contains(&self, key: &K) -> bool {
        self.0.contains(key)
    }

    pub fn forget(&mut self, key: &K) {
        self.0.remove(key);
    }

    /// Nothing while repairs are paused.
    pub fn take_repairs(&mut self, cx: &StepContext) -> BTreeSet<K> {
        if cx.repairs_are_paused() {
            BTreeSet::new()
        } else {
            self.take_all()
        }
    }

    pub fn take_all(&mut self) -> BTreeSet<K> {
        std::mem::take(&mut self.0)
    }
}

pub(crate) fn log(place: impl Display, what: impl Display, paused: bool) {
    let outcome = if paused {
        "repairs are paused"
    } else {
        crate::metrics::repaired();
        "repairing"
    };
    tell(Kind::Drift, format!("Drift on {place} ({outcome}): {what}"));
}

/// For what someone else has added, which is not this agent's to repair.
pub(crate) fn log_foreign(text: String) {
    tell(Kind::Foreign, text);
}

fn tell(kind: Kind, text: String) {
    tracing::warn!(target: LOGGER, "{text}");
    FINDINGS.with_borrow_mut(|findings| findings.push(Change::new(kind, text)));
}

/// What was logged since the last call, for the journal.
pub(crate) fn take_findings() -> Vec<Change> {
    FINDINGS.take()
}

pub(crate) fn samples(items: &[impl Display]) -> String {
    let shown = items.iter().take(SAMPLES);
    let shown: Vec<_> = shown
        .map(|item| format!("{:.300}", item.to_string()))
        .collect();
    let more = if items.len() > SAMPLES { "; ..." } else { "" };
    shown.join("; ") + more
}
