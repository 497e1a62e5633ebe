//! Hands requests to the application.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use tokio::sync::mpsc;

use super::calls::lock;
use super::fault::Fault;
use super::receipts::Receipts;
use super::state::Source;
use super::subscriber::Consumer;
use super::{Event, Request, Route, envelope};

/// Covers what the broker sends again when our acknowledgements are lost with a connection.
const REMEMBERED_IDS: usize = 1024;

pub(super) struct Inbox {
    pub events: mpsc::Sender<Event>,
    hasher: RandomState,
    /// By source, so that a busy one cannot crowd out what a quiet one has yet to acknowledge.
    recent: Mutex<BTreeMap<Source, VecDeque<u64>>>,
}

impl Inbox {
    pub fn new(events: mpsc::Sender<Event>) -> Self {
        Self {
            events,
            hasher: RandomState::new(),
            recent: Mutex::default(),
        }
    }

    /// A request is acknowledged only once there is room for it, so a flood waits in the broker.
    pub async fn feed(&self, source: &Source, mut consumer: Consumer) -> Result<Infallible, Fault> {
        // The next reader of a shared queue must not get what this one has handled. That of a
        // lasting queue had better, in case this one dies before it has acted.
        let batch = match source.route {
            Route::Fanout | Route::LastingFanout => consumer.prefetch.div_ceil(2),
            Route::Topic | Route::Host | Route::Process => 1,
        };
        let mut receipts = Receipts::new(batch.into());
        loop {
            let delivery = tokio::select! {
                biased;
                delivery = consumer.next() => delivery,
                () = receipts.overdue() => {
                    receipts.send().await?;
                    continue;
                }
            };
            if delivery.is_err() {
                // After a cancellation they would stay open. Any other fault says more than this one.
                receipts.send().await.ok();
            }
            let delivery = delivery?;
            let is_late = source.route == Route::LastingFanout
                && (consumer.backlog > 0 || delivery.redelivered);
            consumer.backlog = consumer.backlog.saturating_sub(1);
            self.hand_on(&delivery.data, source, is_late).await;
            // Garbage too: a stream takes no rejection.
            receipts.add(delivery.acker).await?;
        }
    }

    async fn hand_on(&self, body: &[u8], source: &Source, is_late: bool) {
        let room = self.events.reserve().await;
        match envelope::decode_request(body, &source.topic, source.route) {
            Ok((request, id)) => {
                if let Ok(room) = room
                    && id.is_none_or(|id| self.is_new(source, &id))
                {
                    room.send(Event::Request(Request { is_late, ..request }));
                }
            }
            Err(cause) => {
                tracing::warn!("dropping a message on topic {}: {cause}", source.topic);
            }
        }
    }

    pub fn forget_all_but(&self, sources: &BTreeSet<Source>) {
        lock(&self.recent).retain(|source, _| sources.contains(source));
    }

    fn is_new(&self, source: &Source, id: &str) -> bool {
        let id = self.hasher.hash_one(id);
        let mut recent = lock(&self.recent);
        let recent = recent.entry(source.clone()).or_default();
        if recent.contains(&id) {
            return false;
        }
        recent.truncate(REMEMBERED_IDS - 1);
        recent.push_front(id);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_source_does_not_crowd_out_the_ids_of_a_quiet_one() {
        let inbox = Inbox::new(mpsc::channel(1).0);
        let [quiet, busy] = ["quiet", "busy"].map(|topic| Source {
            topic: topic.into(),
            route: Route::Fanout,
        });
        assert!(inbox.is_new(&quiet, "first"));
        for id in 0..2 * REMEMBERED_IDS {
            assert!(inbox.is_new(&busy, &id.to_string()));
        }
        assert!(!inbox.is_new(&quiet, "first"));
        assert!(inbox.is_new(&busy, "0"), "memory is bounded");
    }
}
