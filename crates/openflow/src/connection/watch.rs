//! Reports of what others do to a bridge's flows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::mpsc;

use crate::InstalledFlow;
use crate::wire::flow::{FlowUpdate, read_updates};

const QUEUED_CHANGES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FlowEvent {
    /// Someone else added, modified or removed this flow, or it expired or was learned.
    Changed(InstalledFlow),
    /// Changes went unreported. A dump that is asked for from now on shows them all.
    Missed,
}

/// The events of one connection, from [`Switch::watch_flows`](super::Switch::watch_flows).
#[derive(Debug)]
pub struct FlowWatch {
    events: mpsc::Receiver<FlowEvent>,
    behind: Arc<AtomicBool>,
}

impl FlowWatch {
    /// `None` once the connection has ended. Cancel safe.
    pub async fn next(&mut self) -> Option<FlowEvent> {
        let event = self.events.recv().await?;
        if event == FlowEvent::Missed {
            self.behind.store(false, Ordering::SeqCst);
        }
        Some(event)
    }
}

/// The sending end of a [`FlowWatch`]. It never waits.
pub struct Feed {
    events: mpsc::Sender<FlowEvent>,
    /// A `Missed` is unread, and stands for all that happens until it is read.
    behind: Arc<AtomicBool>,
    /// From pausing until it has caught up, OVS reports our own changes like anyone else's.
    paused: bool,
}

pub fn channel() -> (Feed, FlowWatch) {
    // The last place is kept for `Missed`.
    let (sender, events) = mpsc::channel(QUEUED_CHANGES + 1);
    let behind = Arc::<AtomicBool>::default();
    let feed = Feed {
        events: sender,
        behind: behind.clone(),
        paused: false,
    };
    (feed, FlowWatch { events, behind })
}

impl Feed {
    fn send(&self, mut event: FlowEvent) {
        if self.behind.load(Ordering::SeqCst) {
            return;
        }
        if event == FlowEvent::Missed || self.events.capacity() == 1 {
            self.behind.store(true, Ordering::SeqCst);
            event = FlowEvent::Missed;
        }
        // There is room, so this fails only if the reader has gone.
        let _ = self.events.try_send(event);
    }

    /// Turns the switch's flow updates into events.
    pub fn report(&mut self, entries: &[u8]) {
        for update in read_updates(entries) {
            match update {
                FlowUpdate::Paused => self.paused = true,
                FlowUpdate::Resumed => {
                    self.paused = false;
                    self.send(FlowEvent::Missed);
                }
                FlowUpdate::Changed(flow) if !self.paused => self.send(FlowEvent::Changed(flow)),
                FlowUpdate::Changed(_) | FlowUpdate::Own => {}
                FlowUpdate::Unreadable => self.send(FlowEvent::Missed),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAUSED: &[u8] = &[0, 8, 0, 5, 0, 0, 0, 0];
    const RESUMED: &[u8] = &[0, 8, 0, 6, 0, 0, 0, 0];
    const ADDED: &[u8] =
        b"\0\x20\0\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\x04\0\0\0\0";

    /// For each event, whether it is `Missed`.
    async fn misses(messages: &[&[u8]]) -> Vec<bool> {
        let (mut feed, mut watch) = channel();
        messages.iter().for_each(|entries| feed.report(entries));
        drop(feed);
        let mut misses = Vec::new();
        while let Some(event) = watch.next().await {
            misses.push(event == FlowEvent::Missed);
        }
        misses
    }

    #[tokio::test]
    async fn a_pause_is_one_miss_at_its_end() {
        assert_eq!(misses(&[ADDED, PAUSED, ADDED]).await, [false]);
        assert_eq!(misses(&[PAUSED, ADDED, RESUMED]).await, [true]);
    }

    #[tokio::test]
    async fn an_overflow_is_one_miss() {
        let mut expected = vec![false; QUEUED_CHANGES];
        expected.push(true);
        assert_eq!(misses(&[ADDED; 3 * QUEUED_CHANGES]).await, expected);
    }

    #[tokio::test]
    async fn an_unreadable_update_is_a_miss() {
        for entries in [&ADDED[..30], &[0, 0, 0, 1], &[0, 4, 0, 1], &[0, 4, 0, 99]] {
            assert_eq!(misses(&[entries]).await, [true], "{entries:?}");
        }
    }
}
