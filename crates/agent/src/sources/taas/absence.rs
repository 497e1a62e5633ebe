//! What became of mirrors while the agent was away. The server never repeats one, so only the casts
//! that the broker has kept can tell.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use model::{Tap, Uuid};
use neutron::taas::{Cast, Kind};

use super::book::Book;
use super::checks::Checks;
use crate::support::context::{StepContext, Timer};

/// After this long without a late cast, the broker has no more.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Absence {
    /// The mirrors that there were when the agent last listened.
    recorded: BTreeSet<Uuid>,
    /// Those made since. They wait, as their deletions may be further on in the queue.
    made: BTreeMap<Uuid, Tap>,
    quiet: Timer,
    /// The quiet counts only from when the agent listens again.
    has_begun: bool,
}

impl Absence {
    pub fn begins(&mut self, taps: &BTreeMap<Uuid, Tap>) {
        let mirrors = taps.iter().filter(|(_, it)| it.key().is_none());
        self.recorded = mirrors.chain(&self.made).map(|(&id, _)| id).collect();
        self.has_begun = true;
    }

    pub fn heard(&mut self, cast: &Cast, host: &str, cx: &mut StepContext) {
        if cast.is_late {
            self.quiet = cx.timer(QUIET);
        }
        if cast.kind != Kind::Mirror {
            return;
        }
        self.recorded.remove(&cast.id);
        match cast.tap().filter(|it| cast.is_late && it.host == host) {
            Some(tap) => self.made.insert(cast.id, tap),
            None => self.made.remove(&cast.id),
        };
    }

    /// A deleted mirror would go on for good, and send a tenant's traffic out of the cloud.
    pub fn casts_are_lost(&mut self, book: &mut Book, host: &str) {
        let recorded = std::mem::take(&mut self.recorded);
        let was_wanted = |id: &&Uuid| self.made.remove(id).is_some() || book.taps.contains_key(id);
        for id in recorded.iter().filter(was_wanted) {
            tracing::warn!(
                "Tap mirror {id} may have been deleted while this agent was away, and the broker has not kept the server's casts: make it anew if it is wanted"
            );
        }
        book.remove(host, "it may be deleted", |id, _| recorded.contains(&id));
    }

    pub fn step(&mut self, book: &mut Book, checks: &mut Checks, host: &str, cx: &mut StepContext) {
        if std::mem::take(&mut self.has_begun) && !self.made.is_empty() {
            self.quiet = cx.timer(QUIET);
        }
        if self.quiet.fire(cx) {
            for (id, tap) in std::mem::take(&mut self.made) {
                book.created(id, tap, true, host, cx.now);
                // Its port may have moved, or gone.
                checks.survey(id);
            }
        }
    }
}
