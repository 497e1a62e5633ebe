//! Work that is done in batches, a few at a time, and retried with backoff.

use std::collections::BTreeMap;

use neutron::api::Request;

use super::backoff::{Backoff, RetryPolicy};
use super::context::{StepContext, Timer};
use crate::messages::CallId;

/// The server does all the work for an answer that is then too slow or too large.
const RETRY_FOR_SIZE: RetryPolicy = RetryPolicy::seconds(0.5, 120);
/// More failures in a row than singling out one bad item takes.
const LONGEST_STREAK: u32 = 6;

#[derive(Clone, Copy, Debug, Default)]
struct Attempts {
    backoff: Backoff,
    /// How many batches with this item in them failed for their content.
    suspicion: u32,
}

#[derive(Debug)]
pub(crate) struct Batch<K>(Vec<(K, Attempts)>);

impl<K> Batch<K> {
    pub fn items(&self) -> impl Iterator<Item = &K> {
        self.0.iter().map(|(item, _)| item)
    }

    pub fn first(&self) -> Option<K>
    where
        K: Copy,
    {
        self.items().next().copied()
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&K) -> bool) {
        self.0.retain(|(item, _)| keep(item));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Blame {
    /// The other side was away, so the items can go together again.
    Peer,
    /// One of the items is bad. They go in ever smaller batches, until it fails alone.
    Content,
    /// As `Content`, but each try costs a timeout, so the batches shrink faster.
    Size,
    /// The items were out of date, and can be looked at again at once.
    Race,
}

/// Items of type `K`. A batch in flight is known by a `T`, and carries a note of type `N`.
pub(crate) struct Job<K, N = (), T = CallId> {
    /// How many batches may be in flight.
    width: usize,
    waiting: BTreeMap<K, Attempts>,
    in_flight: BTreeMap<T, (Batch<K>, N)>,
    /// Batches that failed for their content since the last that worked.
    streak: u32,
    /// When everything fails, the fault is not in the items, and suspects go one batch at a time.
    suspects_pause: Timer,
}

impl<K: Ord + Clone, N> Job<K, N> {
    pub fn call(&mut self, batch: Batch<K>, note: N, request: Request, cx: &mut StepContext) {
        self.start(cx.call(request), batch, note);
    }
}

impl<K: Ord + Clone, N, T: Ord> Job<K, N, T> {
    pub fn new(width: usize) -> Self {
        Self {
            width,
            waiting: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            streak: 0,
            suspects_pause: Timer::default(),
        }
    }

    /// An item that is already waiting keeps its backoff.
    pub fn add(&mut self, item: K) {
        self.waiting.entry(item).or_default();
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn is_waiting(&self, item: &K) -> bool {
        self.waiting.contains_key(item)
    }

    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn in_flight(&self) -> impl Iterator<Item = (&Batch<K>, &N)> {
        self.in_flight.values().map(|(batch, note)| (batch, note))
    }

    pub fn notes_mut(&mut self) -> impl Iterator<Item = &mut N> {
        self.in_flight.values_mut().map(|(_, note)| note)
    }

    /// Takes up to `limit` of the items that are due and `eligible`, the least suspect first, if
    /// there is room for another batch.
    pub fn take(
        &mut self,
        cx: &StepContext,
        limit: usize,
        eligible: impl Fn(&K) -> bool,
    ) -> Option<Batch<K>> {
        if self.in_flight.len() >= self.width {
            return None;
        }
        let suspects_wait = self.suspects_pause.is_running(cx);
        let is_due = |attempts: &Attempts| {
            !(attempts.backoff.is_waiting(cx) || (suspects_wait && attempts.suspicion > 0))
        };
        let due = Vec::from_iter(
            self.waiting
                .iter()
                .filter(|(item, attempts)| is_due(attempts) && eligible(item)),
        );
        let suspicion = due.iter().map(|(_, attempts)| attempts.suspicion).min()?;
        let limit = limit.checked_shr(2 * suspicion).unwrap_or(0).max(1);
        let taken = due
            .into_iter()
            .filter(|(_, attempts)| attempts.suspicion == suspicion)
            .take(limit);
        let batch = Vec::from_iter(taken.map(|(item, attempts)| (item.clone(), *attempts)));
        for (item, _) in &batch {
            self.waiting.remove(item);
        }
        Some(Batch(batch))
    }

    pub fn start(&mut self, ticket: T, batch: Batch<K>, note: N) {
        self.in_flight.insert(ticket, (batch, note));
    }

    /// `None` if the ticket is another job's. Follow with [`Self::succeeded`] or [`Self::retry`].
    pub fn finish(&mut self, ticket: T) -> Option<(Batch<K>, N)> {
        self.in_flight.remove(&ticket)
    }

    pub fn succeeded(&mut self) {
        self.streak = 0;
        self.suspects_pause.stop();
    }

    pub fn retry(&mut self, batch: Batch<K>, blame: Blame, cx: &mut StepContext) {
        let Some(failures) = batch.0.iter().map(|(_, it)| it.backoff.failures).min() else {
            return;
        };
        let (suspicion, policy) = match blame {
            Blame::Peer | Blame::Race => (0, RetryPolicy::DEFAULT),
            Blame::Content => (1, RetryPolicy::DEFAULT),
            Blame::Size => (2, RETRY_FOR_SIZE),
        };
        let is_narrowing = suspicion > 0 && batch.0.len() > 1;
        let at_once = is_narrowing || (blame == Blame::Race && failures < 3);
        let pause = if at_once {
            Timer::default()
        } else {
            policy.timer(failures, cx)
        };
        if suspicion > 0 {
            self.streak = self.streak.saturating_add(1);
            if let Some(excess) = self.streak.checked_sub(LONGEST_STREAK) {
                self.suspects_pause = RetryPolicy::DEFAULT.timer(excess, cx);
            }
        }
        for (item, attempts) in batch.0 {
            let failures = attempts
                .backoff
                .failures
                .saturating_add((!is_narrowing).into());
            let attempts = Attempts {
                backoff: Backoff { failures, pause },
                suspicion: (attempts.suspicion + suspicion).min(16),
            };
            self.waiting.insert(item, attempts);
        }
    }

    /// Ends every pause, because the other side is back.
    pub fn reset_backoff(&mut self) {
        self.succeeded();
        self.waiting.values_mut().for_each(|it| it.backoff.reset());
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_bad_item_is_singled_out_without_delaying_the_others() {
        let mut cx = StepContext::new(Instant::now(), 1);
        let mut job = Job::<_>::new(1);
        (0..100).for_each(|item| job.add(item));
        let mut done = 0;
        while let Some(batch) = job.take(&cx, 100, |_| true) {
            if batch.items().any(|&item| item == 42) {
                job.retry(batch, Blame::Content, &mut cx);
            } else {
                done += batch.items().count();
                job.succeeded();
            }
        }
        assert_eq!(done, 99);
        assert_eq!(job.waiting.keys().collect::<Vec<_>>(), [&42]);
    }

    #[test]
    fn a_peer_that_fails_everything_gets_few_calls_and_new_items_at_once() {
        let mut cx = StepContext::new(Instant::now(), 1);
        let (mut job, end, mut calls) = (Job::<_>::new(1), cx.now + Duration::from_secs(300), 0);
        (0..100).for_each(|item| job.add(item));
        while cx.now < end {
            while let Some(batch) = job.take(&cx, 100, |_| true) {
                calls += 1;
                job.retry(batch, Blame::Content, &mut cx);
            }
            cx.now += Duration::from_secs(1);
        }
        assert!(calls < 50, "{calls} calls");
        job.add(100);
        assert_eq!(
            job.take(&cx, 100, |_| true).unwrap().items().next(),
            Some(&100)
        );
    }

    #[test]
    fn retries_back_off_to_a_bound_and_stay_one_batch() {
        let mut cx = StepContext::new(Instant::now(), 1);
        let mut job = Job::<_>::new(1);
        (0..20).for_each(|item| job.add(item));
        for longest in [0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 15.0] {
            let batch = job.take(&cx, 20, |_| true).unwrap();
            assert_eq!(batch.items().count(), 20);
            job.retry(batch, Blame::Peer, &mut cx);
            assert!(job.take(&cx, 20, |_| true).is_none());
            let wake = cx.next_wake_time().unwrap();
            assert!((longest / 2.0..=longest).contains(&(wake - cx.now).as_secs_f64()));
            cx.now = wake;
        }
    }
}
