//! Hosts that have left a network's floods, and are kept in them for a moment.
//!
//! When a migrated trunk's subport is bound to its target, the server takes the source away before
//! it announces the target. Until then the subport's frames still go by the source.

use std::collections::VecDeque;
use std::time::Duration;

use model::{FdbEntries, FdbEntry};

use crate::support::context::{StepContext, Timer};

const DELAY: Duration = Duration::from_secs(5);

/// Removals of flood entries, oldest first.
#[derive(Default)]
pub(super) struct LeavingHosts(VecDeque<(Timer, FdbEntries)>);

impl LeavingHosts {
    /// Returns what is to be removed at once.
    pub fn delay(&mut self, removal: &FdbEntries, cx: &mut StepContext) -> FdbEntries {
        let (floods, others) = (removal.entries.iter()).partition(|it| it.1 == FdbEntry::Flood);
        let [floods, others] = [floods, others].map(|entries| FdbEntries {
            entries,
            ..removal.clone()
        });
        if !floods.entries.is_empty() {
            self.0.push_back((cx.timer(DELAY), floods));
        }
        others
    }

    pub fn came_back(&mut self, added: &FdbEntries) {
        for (_, removal) in self.0.iter_mut().filter(|it| it.1.network == added.network) {
            if removal.segment_type == added.segment_type {
                removal.entries.retain(|it| !added.entries.contains(it));
            }
        }
    }

    pub fn take_due(&mut self, cx: &StepContext) -> Option<FdbEntries> {
        self.0.front().filter(|it| it.0.has_expired(cx))?;
        Some(self.0.pop_front()?.1)
    }
}
