//! Writes the lines on another thread, so that a slow destination holds up nothing but them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use oslo::log::{Destination, Sink};

use super::lines::Format;
use super::{Event, Loss, Shared};
use crate::settings::NetworkLog;

const EVENTS_PER_WRITE: usize = 512;

#[derive(Default)]
struct Batch {
    losses: BTreeMap<Loss, u64>,
    events: Vec<Event>,
}

impl Batch {
    /// An error comes with what was not written.
    fn write(self, format: Format, sink: &mut Sink) -> Result<(), (Vec<(Loss, u64)>, io::Error)> {
        let zone = TimeZone::system();
        let now = Timestamp::now().to_zoned(zone.clone());
        let events = self.events.iter().map(|it| format.event(it, &zone));
        let losses = (self.losses.iter()).map(|(&loss, &count)| format.loss(loss, count, &now));
        let entries = Vec::from_iter(events.chain(losses));
        (sink.write(format.logger(), &entries)).map_err(|(written, error)| {
            let events = self.events.iter().map(|it| (it.as_loss(), 1));
            (events.chain(self.losses).skip(written).collect(), error)
        })
    }
}

pub(super) async fn write(log: Arc<Shared>) {
    let (mut kept, mut is_failing) = (None::<Sink>, false);
    loop {
        let mut batch = Batch::default();
        tokio::select! {
            biased;
            () = log.losses_due.notified() => batch.losses = std::mem::take(&mut log.tally().lost),
            first = log.events.pop() => batch.events.push(first),
        }
        let waiting = std::iter::from_fn(|| log.events.try_pop());
        batch.events.extend(waiting.take(EVENTS_PER_WRITE));
        if batch.events.is_empty() && batch.losses.is_empty() {
            continue;
        }
        let NetworkLog { destination, json } = log.options.borrow().clone();
        let format = if json { Format::Json } else { Format::Stock };
        let sink = kept.take().filter(|it| *it.destination() == destination);
        let mut sink = sink.unwrap_or_else(|| Sink::new(destination));
        let work = tokio::task::spawn_blocking(move || (batch.write(format, &mut sink), sink));
        let Ok((outcome, sink)) = work.await else {
            continue;
        };
        let was_failing = std::mem::replace(&mut is_failing, outcome.is_err());
        if let Err((unwritten, error)) = outcome {
            (unwritten.into_iter()).for_each(|(loss, count)| log.lose(loss, count));
            // A busy syslog refuses some and takes others, and its own log then has the count.
            if !was_failing && error.kind() != io::ErrorKind::WouldBlock {
                warn(sink.destination(), &error);
            }
        }
        kept = Some(sink);
    }
}

fn warn(destination: &Destination, error: &io::Error) {
    let path = match destination {
        Destination::File(path) => path,
        Destination::Syslog(log) | Destination::Journal(log) => &log.socket,
    };
    tracing::warn!(
        "Cannot log security groups' events to {}: {error}. [network_log] local_output_log_base \
         can name a file that this user may write",
        path.display()
    );
}
