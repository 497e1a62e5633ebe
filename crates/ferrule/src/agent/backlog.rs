//! Work that is done in batches and retried with backoff.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Turn;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// The server does all the work for an answer that is then too slow or too large.
const LONGEST_RETRY_FOR_SIZE: Duration = Duration::from_secs(120);
/// More failures in a row than singling out one bad item takes.
const LONGEST_STREAK: u32 = 6;

#[derive(Clone, Copy, Debug, Default)]
struct Attempts {
    failures: u32,
    /// How many batches with this item in them failed for their content.
    suspicion: u32,
    not_before: Option<Instant>,
}

#[derive(Debug)]
pub struct Batch<K>(Vec<(K, Attempts)>);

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
pub enum Blame {
    /// The other side was away, so the items can go together again.
    Peer,
    /// One of the items is bad. They go in ever smaller batches, until it fails alone.
    Content,
    /// As `Content`, but each try costs a timeout, so the batches shrink faster.
    Size,
    /// The items were out of date, and can be looked at again at once.
    Race,
}

pub struct Backlog<K> {
    waiting: BTreeMap<K, Attempts>,
    /// Batches that failed for their content since the last that worked.
    streak: u32,
    /// When everything fails, the fault is not in the items, and suspects go one batch at a time.
    suspects_not_before: Option<Instant>,
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self {
            waiting: BTreeMap::new(),
            streak: 0,
            suspects_not_before: None,
        }
    }
}

impl<K: Ord + Clone> Backlog<K> {
    /// An item that is already waiting keeps its backoff.
    pub fn add(&mut self, item: K) {
        self.waiting.entry(item).or_default();
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn contains(&self, item: &K) -> bool {
        self.waiting.contains_key(item)
    }

    pub fn succeeded(&mut self) {
        (self.streak, self.suspects_not_before) = (0, None);
    }

    /// Ends every backoff, because the other side is back.
    pub fn hurry(&mut self) {
        self.succeeded();
        for attempts in self.waiting.values_mut() {
            (attempts.failures, attempts.not_before) = (0, None);
        }
    }

    /// Takes up to `limit` of the items that are due and `eligible`, the least suspect first.
    pub fn take(
        &mut self,
        turn: &mut Turn,
        limit: usize,
        eligible: impl Fn(&K) -> bool,
    ) -> Option<Batch<K>> {
        let due: Vec<_> = (self.waiting.iter())
            .filter(|(item, attempts)| {
                let pause = self.suspects_not_before.filter(|_| attempts.suspicion > 0);
                eligible(item)
                    && attempts
                        .not_before
                        .max(pause)
                        .is_none_or(|time| turn.is_due(time))
            })
            .collect();
        let suspicion = due.iter().map(|(_, attempts)| attempts.suspicion).min()?;
        let limit = limit.checked_shr(2 * suspicion).unwrap_or(0).max(1);
        let taken = due
            .into_iter()
            .filter(|(_, attempts)| attempts.suspicion == suspicion)
            .take(limit);
        let batch: Vec<_> = taken
            .map(|(item, attempts)| (item.clone(), *attempts))
            .collect();
        for (item, _) in &batch {
            self.waiting.remove(item);
        }
        Some(Batch(batch))
    }

    pub fn retry(&mut self, turn: &mut Turn, batch: Batch<K>, blame: Blame) {
        let failures = batch
            .0
            .iter()
            .map(|(_, attempts)| attempts.failures)
            .min()
            .unwrap_or(0);
        let (suspicion, longest) = match blame {
            Blame::Peer | Blame::Race => (0, LONGEST_RETRY),
            Blame::Content => (1, LONGEST_RETRY),
            Blame::Size => (2, LONGEST_RETRY_FOR_SIZE),
        };
        let narrowing = suspicion > 0 && batch.0.len() > 1;
        let at_once = narrowing || (blame == Blame::Race && failures < 3);
        let not_before = (!at_once).then(|| turn.backoff(FIRST_RETRY, longest, failures));
        if suspicion > 0 {
            self.streak = self.streak.saturating_add(1);
            let excess = self.streak.checked_sub(LONGEST_STREAK);
            self.suspects_not_before =
                excess.map(|excess| turn.backoff(FIRST_RETRY, LONGEST_RETRY, excess));
        }
        for (item, attempts) in batch.0 {
            let attempts = Attempts {
                failures: attempts.failures.saturating_add((!narrowing).into()),
                suspicion: (attempts.suspicion + suspicion).min(16),
                not_before,
            };
            self.waiting.insert(item, attempts);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_item_is_singled_out_without_delaying_the_others() {
        let mut turn = Turn::new(Instant::now(), 1);
        let mut backlog = Backlog::default();
        (0..100).for_each(|item| backlog.add(item));
        let mut done = 0;
        while let Some(batch) = backlog.take(&mut turn, 100, |_| true) {
            if batch.items().any(|&item| item == 42) {
                backlog.retry(&mut turn, batch, Blame::Content);
            } else {
                done += batch.items().count();
                backlog.succeeded();
            }
        }
        assert_eq!(done, 99);
        assert_eq!(backlog.waiting.keys().collect::<Vec<_>>(), [&42]);
    }

    #[test]
    fn a_peer_that_fails_everything_gets_few_calls_and_new_items_at_once() {
        let mut turn = Turn::new(Instant::now(), 1);
        let (mut backlog, end, mut calls) =
            (Backlog::default(), turn.now + Duration::from_secs(300), 0);
        (0..100).for_each(|item| backlog.add(item));
        while turn.now < end {
            while let Some(batch) = backlog.take(&mut turn, 100, |_| true) {
                calls += 1;
                backlog.retry(&mut turn, batch, Blame::Content);
            }
            turn.now += Duration::from_secs(1);
        }
        assert!(calls < 50, "{calls} calls");
        backlog.add(100);
        assert_eq!(
            backlog.take(&mut turn, 100, |_| true).unwrap().first(),
            Some(100)
        );
    }

    #[test]
    fn retries_back_off_to_a_bound_and_stay_one_batch() {
        let mut turn = Turn::new(Instant::now(), 1);
        let mut backlog = Backlog::default();
        (0..20).for_each(|item| backlog.add(item));
        for longest in [0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 15.0] {
            let batch = backlog.take(&mut turn, 20, |_| true).unwrap();
            assert_eq!(batch.items().count(), 20);
            backlog.retry(&mut turn, batch, Blame::Peer);
            assert!(backlog.take(&mut turn, 20, |_| true).is_none());
            let wake = turn.take_wake_time().unwrap();
            assert!((longest / 2.0..=longest).contains(&(wake - turn.now).as_secs_f64()));
            turn.now = wake;
        }
    }
}
