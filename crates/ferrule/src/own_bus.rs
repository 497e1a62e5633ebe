//! A connection to the broker that takes none of an agent's messages.

use std::collections::BTreeSet;
use std::time::Duration;

use oslo::messaging::{Bus, Event, Options};
use tokio::sync::mpsc;
use tokio::time::timeout;

const BROKER_POLL: Duration = Duration::from_millis(50);

pub(crate) fn start_bus(mut options: Options) -> (Bus, mpsc::Receiver<Event>) {
    // A random name keeps our reply queue apart from a running agent's.
    options.queues.stable_name = None;
    Bus::start(options)
}

/// Gives up once each of the `hosts` has refused, or has had its time.
pub(crate) async fn reach_broker(
    bus: &Bus,
    events: &mut mpsc::Receiver<Event>,
    hosts: usize,
) -> Result<String, String> {
    let mut failures = BTreeSet::new();
    while bus.failed_attempts() < hosts {
        if timeout(BROKER_POLL, events.recv()).await.is_ok() {
            let broker = bus.condition().unwrap_or_default();
            return Ok(format!("logged in at {broker}"));
        }
        failures.extend(bus.condition());
    }
    failures.extend(bus.condition());
    Err(Vec::from_iter(failures).join("; "))
}
