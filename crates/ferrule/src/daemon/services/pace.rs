//! A port's budget for what one of its TCP segments can ask for many of: requests, and segments back.

use std::num::NonZeroU32;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// For each packet that the port may send.
const TURNS_PER_PACKET: u32 = 2;
/// Unused turns keep for this long.
const BURST: Duration = Duration::from_millis(500);

pub(super) struct Pace {
    gap: Duration,
    /// When the turns that were taken will have been earned.
    earned: Mutex<Instant>,
}

impl Pace {
    pub fn new(packet_rate: NonZeroU32) -> Self {
        Self {
            gap: Duration::from_secs(1) / packet_rate.get() / TURNS_PER_PACKET,
            earned: Instant::now().into(),
        }
    }

    pub async fn turn(&self) {
        let now = Instant::now();
        let debt = {
            let mut earned = self.earned.lock().unwrap_or_else(PoisonError::into_inner);
            *earned = now.max(*earned) + self.gap;
            *earned - now
        };
        if debt > BURST {
            sleep_until(now + (debt - BURST)).await;
        }
    }
}
