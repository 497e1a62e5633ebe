//! The pause after a failure, which doubles with each failure in a row.

use std::time::Duration;

use super::context::{StepContext, Timer};

/// The first pause and the longest. Each is jittered down to half.
#[derive(Clone, Copy)]
pub(crate) struct RetryPolicy(Duration, Duration);

impl RetryPolicy {
    pub const DEFAULT: Self = Self::seconds(0.5, 15);

    pub const fn seconds(first: f32, longest: u64) -> Self {
        Self(
            Duration::from_millis((first * 1000.0) as u64),
            Duration::from_secs(longest),
        )
    }

    pub fn timer(self, earlier_failures: u32, cx: &mut StepContext) -> Timer {
        let Self(first, longest) = self;
        cx.jittered_timer(
            first
                .saturating_mul(1 << earlier_failures.min(16))
                .min(longest),
        )
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    pub failures: u32,
    pub pause: Timer,
}

impl Backoff {
    pub fn failed(&mut self, policy: RetryPolicy, cx: &mut StepContext) {
        self.pause = policy.timer(self.failures, cx);
        self.failures = self.failures.saturating_add(1);
    }

    pub fn is_waiting(self, cx: &StepContext) -> bool {
        self.pause.is_running(cx)
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}
