//! The `log` extension: a line for each packet that flows or iptables copy, and a count of those
//! that got none.

mod layers;
mod lines;
mod losses;
mod writer;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use agent::diagnosis::packets::KEPT_BYTES;
use jiff::Timestamp;
use model::{Decision, PortId, Verdict};
use netfilter::{Collector, Device};
use openflow::OfPort;
use plan::{LoggedPort, Service};
use tokio::sync::{Notify, watch};

use self::losses::LastSecond;
use super::Table;
use crate::daemon::inspection::Inspector;
use crate::daemon::packets::FairQueue;
use crate::settings::NetworkLog;

/// About 2 MB.
const QUEUED_EVENTS: usize = 8192;
const COLLECTOR_RETRY: Duration = Duration::from_secs(1);

struct Event {
    time: Timestamp,
    port: Arc<LoggedPort>,
    decision: Decision,
    /// Its first bytes.
    frame: Vec<u8>,
}

/// Why events got no line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
enum Cause {
    RateLimit,
    /// The destination was slow, or failed.
    Output,
}

type Loss = (PortId, Verdict, Cause);

#[derive(Clone)]
pub(crate) struct Log(Arc<Shared>);

struct Shared {
    table: Table,
    options: watch::Sender<NetworkLog>,
    events: FairQueue<Event>,
    tally: Mutex<Tally>,
    /// The losses are to be written.
    losses_due: Notify,
}

#[derive(Default)]
struct Tally {
    /// What the log has yet to tell.
    lost: BTreeMap<Loss, u64>,
    /// Since the limits were last looked at.
    from_flows: u64,
    /// In that time, a port's events from iptables came fast enough to reach a limit.
    iptables_was_busy: bool,
}

fn logged(service: &Service) -> Option<Arc<LoggedPort>> {
    let Service::Log(port) = service else {
        return None;
    };
    Some(port.clone())
}

fn behind_iptables(service: &Service) -> Option<(Device, Arc<LoggedPort>)> {
    logged(service).and_then(|port| Some((port.tap?, port)))
}

impl Log {
    pub fn new(table: Table, options: NetworkLog) -> Self {
        Self(Arc::new(Shared {
            table,
            options: watch::Sender::new(options),
            events: FairQueue::new(QUEUED_EVENTS),
            tally: Mutex::default(),
            losses_due: Notify::new(),
        }))
    }

    /// Its tasks do nothing until a port is logged.
    pub fn start(&self, inspector: Inspector, helper_command: Vec<OsString>) {
        tokio::spawn(writer::write(self.0.clone()));
        tokio::spawn(losses::count(self.0.clone(), inspector));
        tokio::spawn(collect(self.0.clone(), helper_command));
    }

    pub fn reload(&self, options: NetworkLog) {
        self.0.options.send_replace(options);
    }

    /// Takes a packet from the switch. It never waits.
    pub fn offer(&self, ofport: OfPort, decision: Decision, frame: &[u8]) {
        if let Some(port) = self.0.table.find(ofport, logged) {
            self.0.tally().from_flows += 1;
            self.0.add(ofport, port, decision, frame);
        }
    }
}

impl Shared {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, ofport: OfPort, port: Arc<LoggedPort>, decision: Decision, frame: &[u8]) {
        let event = Event {
            time: Timestamp::now(),
            port,
            decision,
            frame: frame.get(..KEPT_BYTES).unwrap_or(frame).into(),
        };
        if let Some(pushed_out) = self.events.offer(ofport, event) {
            self.lose(pushed_out.as_loss(), 1);
        }
    }

    fn lose(&self, loss: Loss, events: u64) {
        if events > 0 {
            *self.tally().lost.entry(loss).or_default() += events;
        }
    }
}

impl Event {
    fn as_loss(&self) -> Loss {
        (self.port.id, self.decision.verdict, Cause::Output)
    }
}

/// Listens to iptables while it filters a logged port.
async fn collect(log: Arc<Shared>, helper_command: Vec<OsString>) {
    loop {
        log.table.wait_for(behind_iptables).await;
        let (mut collector, mut last_fault) = (Collector::new(helper_command.clone()), None);
        let mut recent = BTreeMap::<Device, LastSecond>::new();
        loop {
            let packets = collector.packets().await;
            let ports = log.table.all(behind_iptables).into_iter();
            let ports = BTreeMap::from_iter(ports.map(|(ofport, (tap, it))| (tap, (ofport, it))));
            if ports.is_empty() {
                break;
            }
            if let Err(fault) = &packets {
                if last_fault.as_ref() != Some(fault) {
                    tracing::warn!("What iptables accepts and drops is not logged: {fault}");
                }
                tokio::time::sleep(COLLECTOR_RETRY).await;
            }
            last_fault = packets.as_ref().err().cloned();
            recent.retain(|tap, _| ports.contains_key(tap));
            let now = Instant::now();
            for packet in packets.unwrap_or_default() {
                if let Some((ofport, port)) = ports.get(&packet.guest) {
                    let events = recent.entry(packet.guest).or_default();
                    log.tally().iptables_was_busy |= events.add(now, port.safe_rate);
                    log.add(*ofport, port.clone(), packet.decision, &packet.frame);
                }
            }
            tokio::task::yield_now().await;
        }
    }
}

#[cfg(test)]
mod tests;
