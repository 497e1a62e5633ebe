//! The time, the randomness, the timers and the outbox that every part of the agent is handed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use neutron::api::Request;
use plan::Fact;

use crate::changes::Change;
use crate::messages::{CallId, Effect};

/// Lives as long as the agent. Its driver sets `now` and carries out `effects`.
pub struct StepContext {
    pub now: Instant,
    pub effects: Vec<Effect>,
    /// What sources and targets have found. Only the agent hands it to the planner.
    pub(crate) facts: Vec<Fact>,
    /// Runs during `ferrule pause`.
    pub(crate) pause: Timer,
    wake_times: BTreeSet<Instant>,
    calls: u64,
    rng: fastrand::Rng,
}

/// A time at which the agent is woken. Only a [`StepContext`] can start one, so no wake-up can be
/// forgotten. The default is not set, and sorts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timer(Option<Instant>);

impl Timer {
    pub fn is_set(self) -> bool {
        self.0.is_some()
    }

    pub fn is_running(self, cx: &StepContext) -> bool {
        self.0.is_some_and(|end| end > cx.now)
    }

    pub fn has_expired(self, cx: &StepContext) -> bool {
        self.0.is_some_and(|end| end <= cx.now)
    }

    /// Returns whether it has expired, and unsets it if so.
    pub fn fire(&mut self, cx: &StepContext) -> bool {
        self.0.take_if(|end| *end <= cx.now).is_some()
    }

    pub fn stop(&mut self) {
        self.0 = None;
    }

    /// Has it expire at `time`, unless it is set to do so sooner.
    pub fn expire_by(&mut self, time: Instant, cx: &mut StepContext) {
        if self.0.is_none_or(|end| time < end) {
            *self = cx.timer_at(time);
        }
    }

    pub fn remaining(self, now: Instant) -> Option<Duration> {
        self.0?.checked_duration_since(now)
    }
}

impl StepContext {
    pub fn new(now: Instant, seed: u64) -> Self {
        Self {
            now,
            effects: Vec::new(),
            facts: Vec::new(),
            pause: Timer::default(),
            wake_times: BTreeSet::new(),
            calls: 0,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// When the agent must step again. Ask after each step. A timer that was stopped still wakes it.
    pub fn next_wake_time(&mut self) -> Option<Instant> {
        while *self.wake_times.first()? <= self.now {
            self.wake_times.pop_first();
        }
        self.wake_times.first().copied()
    }

    pub(crate) fn timer_at(&mut self, time: Instant) -> Timer {
        // One that starts expired may have missed its turn in this step.
        self.wake_times
            .insert(time.max(self.now + Duration::from_micros(1)));
        Timer(Some(time))
    }

    pub(crate) fn timer(&mut self, duration: Duration) -> Timer {
        // An interval from the configuration can be longer than the clock reaches.
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        self.timer_at(self.now + duration.min(CENTURY))
    }

    /// From half of `longest` to all of it, so that hosts do not act in step.
    pub(crate) fn jitter(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(0.5 + self.rng.f64() / 2.0)
    }

    pub(crate) fn jittered_timer(&mut self, longest: Duration) -> Timer {
        let duration = self.jitter(longest);
        self.timer(duration)
    }

    /// Expires at any moment of `window`, which begins after `delay`.
    pub(crate) fn random_timer(&mut self, delay: Duration, window: Duration) -> Timer {
        let duration = delay + window.mul_f64(self.rng.f64());
        self.timer(duration)
    }

    pub fn repairs_are_paused(&self) -> bool {
        self.pause.is_running(self)
    }

    pub(crate) fn learn(&mut self, fact: Fact) {
        self.facts.push(fact);
    }

    pub fn record(&mut self, change: Change) {
        self.effects.push(Effect::Record(change.into()));
    }

    pub(crate) fn call(&mut self, request: Request) -> CallId {
        self.calls += 1;
        let id = CallId(self.calls);
        self.effects.push(Effect::Call(id, request));
        id
    }
}
