//! How saved facts can tell that no other agent has run since they were written.
//!
//! The stock agent keeps keys that it does not know, but it sets each controller's
//! `inactivity_probe` to whole seconds whenever it starts. Open vSwitch ignores the milliseconds,
//! so they can carry a mark that any other agent wipes out.

use std::time::Duration;

/// Eleven days. Zero turns probes off, but zero and some milliseconds would mean one second.
const AS_GOOD_AS_NEVER: Duration = Duration::from_secs(1_000_000);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark(u16);

impl Mark {
    pub fn new(seed: u16) -> Self {
        Self(1 + seed % 999)
    }

    /// Whether some Ferrule was the last to write this `inactivity_probe`.
    pub fn is_any_on(probe_ms: i64) -> bool {
        probe_ms % 1000 != 0
    }

    /// Whether this `inactivity_probe` is `probe` with some Ferrule's mark.
    pub fn is_added_to(found_ms: i64, probe: Duration) -> bool {
        let mark = u16::try_from(found_ms % 1000).ok().map(Self);
        Self::is_any_on(found_ms) && probe_ms(probe, mark) == Some(found_ms)
    }

    pub(crate) fn is_on(self, probe_ms: i64) -> bool {
        probe_ms % 1000 == i64::from(self.0)
    }
}

/// The value for a controller's `inactivity_probe`.
pub(crate) fn probe_ms(probe: Duration, mark: Option<Mark>) -> Option<i64> {
    let probe = match mark {
        None => probe,
        Some(Mark(ms)) => {
            let whole = Some(probe).filter(|probe| !probe.is_zero());
            whole.unwrap_or(AS_GOOD_AS_NEVER).min(AS_GOOD_AS_NEVER)
                + Duration::from_millis(ms.into())
        }
    };
    probe.as_millis().try_into().ok()
}
