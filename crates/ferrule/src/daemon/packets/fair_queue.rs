//! A bounded queue in which no port can crowd out another.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Mutex, MutexGuard, PoisonError};

use openflow::OfPort;
use tokio::sync::Notify;

/// Ports are served in turn, and when it is full the one with the most items loses its newest.
pub(crate) struct FairQueue<T> {
    lanes: Mutex<Lanes<T>>,
    capacity: usize,
    filled: Notify,
}

struct Lanes<T> {
    /// None is empty.
    by_port: BTreeMap<OfPort, VecDeque<T>>,
    length: usize,
    last_served: OfPort,
}

impl<T> FairQueue<T> {
    pub fn new(capacity: usize) -> Self {
        let lanes = Lanes {
            by_port: BTreeMap::new(),
            length: 0,
            last_served: OfPort(0),
        };
        Self {
            lanes: Mutex::new(lanes),
            capacity,
            filled: Notify::new(),
        }
    }

    fn lanes(&self) -> MutexGuard<'_, Lanes<T>> {
        self.lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It never waits.
    pub fn push(&self, port: OfPort, item: T) {
        self.offer(port, item);
    }

    /// The same, and returns the item that there was no room for.
    pub fn offer(&self, port: OfPort, item: T) -> Option<T> {
        let (mut lanes, mut pushed_out) = (self.lanes(), None);
        lanes.by_port.entry(port).or_default().push_back(item);
        lanes.length += 1;
        if lanes.length > self.capacity {
            let longest = lanes
                .by_port
                .iter()
                .max_by_key(|(it, lane)| (lane.len(), **it == port));
            let longest = longest.map_or(port, |(port, _)| *port);
            pushed_out = lanes.take(longest, VecDeque::pop_back);
        }
        self.filled.notify_one();
        pushed_out
    }

    pub fn try_pop(&self) -> Option<T> {
        let mut lanes = self.lanes();
        let mut later = lanes
            .by_port
            .range((Excluded(lanes.last_served), Unbounded));
        let port = *later.next().or(lanes.by_port.first_key_value())?.0;
        lanes.last_served = port;
        lanes.take(port, VecDeque::pop_front)
    }

    /// For one reader. Cancel safe.
    pub async fn pop(&self) -> T {
        loop {
            if let Some(item) = self.try_pop() {
                return item;
            }
            self.filled.notified().await;
        }
    }
}

impl<T> Lanes<T> {
    fn take(&mut self, port: OfPort, from_end: fn(&mut VecDeque<T>) -> Option<T>) -> Option<T> {
        let lane = self.by_port.get_mut(&port)?;
        let item = from_end(lane);
        if lane.is_empty() {
            self.by_port.remove(&port);
        }
        self.length -= 1;
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_loses_only_its_own_packets_and_waits_its_turn() {
        let queue = FairQueue::new(6);
        let flood = || (0..1000).for_each(|number| queue.push(OfPort(1), (1, number)));
        flood();
        queue.push(OfPort(2), (2, 0));
        queue.push(OfPort(3), (3, 0));
        queue.push(OfPort(2), (2, 1));
        flood();
        let served = Vec::from_iter(std::iter::from_fn(|| queue.try_pop()));
        assert_eq!(served, [(1, 0), (2, 0), (3, 0), (1, 1), (2, 1), (1, 2)]);
    }
}
