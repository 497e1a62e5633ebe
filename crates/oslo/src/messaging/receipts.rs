//! Acknowledging deliveries several at a time. Sent alone, each wakes the connection's thread.

use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::Acker;
use tokio::time::{Instant, sleep_until};

use super::fault::Fault;

const LONGEST_DELAY: Duration = Duration::from_secs(1);
/// Far fewer than the ids that are remembered, by which a redelivery is known.
const LARGEST_BATCH: usize = 16;

pub(super) struct Receipts {
    batch: usize,
    held: Vec<Acker>,
    due: Option<Instant>,
}

impl Receipts {
    pub fn new(batch: usize) -> Self {
        Self {
            batch: batch.min(LARGEST_BATCH),
            held: Vec::new(),
            due: None,
        }
    }

    pub async fn add(&mut self, acker: Acker) -> Result<(), Fault> {
        self.held.push(acker);
        if self.held.len() >= self.batch {
            return self.send().await;
        }
        self.due
            .get_or_insert_with(|| Instant::now() + LONGEST_DELAY);
        Ok(())
    }

    pub async fn overdue(&self) {
        match self.due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
    }

    pub async fn send(&mut self) -> Result<(), Fault> {
        self.due = None;
        let acknowledge = |acker: Acker| async move { acker.ack(Default::default()).await };
        try_join_all(self.held.drain(..).map(acknowledge)).await?;
        Ok(())
    }
}
