//! A command's own connection to the broker, for questions to the server and to other hosts.

use std::collections::BTreeSet;
use std::time::Duration;

use oslo::messaging::{Bus, Event, Options};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::daemon::block_on;
use crate::diagnosis::directory::Directory;
use crate::error::Error;
use crate::settings::{self, ConfigArgs};

const BROKER_POLL: Duration = Duration::from_millis(50);
const SERVER_PATIENCE: Duration = Duration::from_secs(15);

pub(super) fn start_bus(mut options: Options) -> (Bus, mpsc::Receiver<Event>) {
    // A random name keeps our reply queue apart from a running agent's.
    options.queues.stable_name = None;
    Bus::start(options)
}

/// Gives up once each of the `hosts` has refused, or has had its time.
pub(super) async fn reach_broker(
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

/// Of the configuration, only the broker's options are read.
pub(super) fn ask<T>(
    args: &ConfigArgs,
    work: impl AsyncFnOnce(&Directory) -> Result<T, String>,
) -> Result<T, Error> {
    let options = settings::load_messaging(args)?;
    let asking = async {
        let hosts = options.url.hosts().len();
        let (bus, mut events) = start_bus(options);
        let directory = Directory {
            bus,
            patience: SERVER_PATIENCE,
        };
        let outcome = match reach_broker(&directory.bus, &mut events, hosts).await {
            Ok(_) => work(&directory).await.map_err(Error::Declined),
            Err(why) => Err(Error::NoBroker(why)),
        };
        directory.bus.shutdown().await;
        outcome
    };
    block_on(asking)?
}
