//! Tells the log of an upstream's failures, at a pace that no guest can raise.

use std::error::Error;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const GAP: Duration = Duration::from_secs(60);

pub(super) struct Outage {
    upstream: String,
    /// When a failure was last logged, and whether its end has been.
    logged: Mutex<Option<(Instant, bool)>>,
}

impl Outage {
    pub fn of(upstream: String) -> Self {
        let logged = Mutex::default();
        Self { upstream, logged }
    }

    /// Takes the outcome of each request.
    pub fn note(&self, failure: Option<&(dyn Error + 'static)>) {
        let mut logged = self.logged.lock().unwrap_or_else(PoisonError::into_inner);
        match (failure, &mut *logged) {
            (Some(_), Some((at, _))) if at.elapsed() < GAP => {}
            (Some(failure), _) => {
                let causes = std::iter::successors(Some(failure), |&it| it.source());
                let causes = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
                tracing::warn!("{} failed a guest's request: {causes}", self.upstream);
                *logged = Some((Instant::now(), false));
            }
            (None, Some((_, has_ended @ false))) => {
                tracing::info!("{} answers again", self.upstream);
                *has_ended = true;
            }
            (None, _) => {}
        }
    }
}
