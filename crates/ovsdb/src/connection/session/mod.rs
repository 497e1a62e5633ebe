//! The task that speaks JSON-RPC on one connection.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use crate::connection::endpoint::Stream;
use crate::connection::framing::Framer;
use crate::{Error, Event, Transaction, Update, update};

const DATABASE: &str = "Open_vSwitch";
/// The server takes requests one at a time, so more would only use up each other's timeout.
const MAX_IN_FLIGHT: usize = 16;
/// With this much unsent, an echo goes unanswered: the peer is not reading anyway.
const MAX_ECHO_BACKLOG: usize = 1 << 20;
const CHUNK: usize = 16 << 10;

pub(crate) struct Session {
    events: mpsc::Sender<Result<Event, Error>>,
    timeout: Duration,
    unsent: VecDeque<u8>,
    pending: VecDeque<Pending>,
    last_id: u64,
    last_heard: Instant,
}

struct Pending {
    id: u64,
    purpose: Purpose,
    since: Instant,
}

#[derive(PartialEq)]
enum Purpose {
    Lock,
    Monitor,
    Probe,
    Transaction,
    /// An echo that keeps the place of a transaction which was not sent.
    Withheld,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(default)]
    id: Value,
    method: Option<&'a str>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Grant {
    locked: bool,
}

impl Session {
    pub fn new(events: mpsc::Sender<Result<Event, Error>>, timeout: Duration) -> Self {
        Self {
            events,
            timeout,
            unsent: VecDeque::new(),
            pending: VecDeque::new(),
            last_id: 0,
            last_heard: Instant::now(),
        }
    }

    pub async fn run(
        mut self,
        stream: Box<dyn Stream>,
        mut submitted: mpsc::Receiver<Transaction>,
        lock: Option<String>,
    ) -> Result<Infallible, Error> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut framer = Framer::default();
        let mut flushed = true;
        let mut chunk = vec![0; CHUNK];
        match lock {
            Some(name) => self.request("lock", json!([name]), Purpose::Lock),
            None => self.monitor(),
        }
        loop {
            let waiting_since = self.pending.front().map_or(self.last_heard, |p| p.since);
            let patience = self.timeout.saturating_sub(waiting_since.elapsed());
            let locking = self.pending.iter().any(|p| p.purpose == Purpose::Lock);
            let has_room = !locking && self.pending.len() < MAX_IN_FLIGHT;
            tokio::select! {
                // The timer is last, so that an answer which has arrived is never called late.
                biased;
                written = write_or_flush(&mut writer, &self.unsent), if !self.unsent.is_empty() || !flushed => {
                    flushed = self.unsent.is_empty();
                    self.unsent.drain(..written.map_err(Error::Io)?);
                    if self.unsent.is_empty() {
                        self.unsent.shrink_to(CHUNK);
                    }
                }
                Some(transaction) = submitted.recv(), if has_room => self.transact(transaction),
                read = reader.read(&mut chunk) => {
                    match read.map_err(read_error)? {
                        0 => return Err(Error::Closed),
                        length => framer.push(&chunk[..length]),
                    }
                    while let Some(message) = framer.next()? {
                        if let Some(event) = self.receive(message)? {
                            self.emit(event).await?;
                        }
                    }
                    self.last_heard = Instant::now();
                }
                () = sleep(patience) => {
                    if !self.pending.is_empty() {
                        return Err(Error::Timeout(self.timeout));
                    }
                    self.request("echo", json!([]), Purpose::Probe);
                }
            }
        }
    }

    /// Time spent waiting for the application is not held against the server.
    async fn emit(&mut self, event: Event) -> Result<(), Error> {
        let start = Instant::now();
        (self.events.send(Ok(event)).await).map_err(|_| Error::Closed)?;
        let stalled = start.elapsed();
        self.pending.iter_mut().for_each(|p| p.since += stalled);
        Ok(())
    }

    fn monitor(&mut self) {
        let monitor = json!([DATABASE, null, update::monitored()]);
        self.request("monitor_cond", monitor, Purpose::Monitor);
    }

    fn transact(&mut self, transaction: Transaction) {
        let operations = transaction.into_operations();
        let params = [DATABASE.into()].into_iter().chain(operations).collect();
        // The server's JSON parser takes a NUL for a syntax error, and hangs up.
        if holds_nul(&params) {
            self.request("echo", json!([]), Purpose::Withheld);
        } else {
            self.request("transact", params, Purpose::Transaction);
        }
    }

    fn request(&mut self, method: &str, params: Value, purpose: Purpose) {
        self.last_id += 1;
        let (id, since) = (self.last_id, Instant::now());
        self.pending.push_back(Pending { id, purpose, since });
        self.send(format!(
            r#"{{"id":{id},"method":"{method}","params":{params}}}"#
        ));
    }

    fn send(&mut self, message: String) {
        tracing::trace!("sending {message}");
        self.unsent.extend(message.as_bytes());
    }

    fn receive(&mut self, bytes: &[u8]) -> Result<Option<Event>, Error> {
        tracing::trace!("received {}", String::from_utf8_lossy(bytes));
        let message: Message = serde_json::from_slice(bytes).map_err(Error::protocol)?;
        let params = message.params.map_or("[]", RawValue::get);
        match message.method {
            None => self.receive_reply(message),
            Some("update2") => {
                let (_, tables): (IgnoredAny, &RawValue) =
                    serde_json::from_str(params).map_err(Error::protocol)?;
                Ok(Some(Event::Update(Update::delta(tables.get())?)))
            }
            Some("echo") if self.unsent.len() < MAX_ECHO_BACKLOG => {
                let id = message.id;
                self.send(format!(r#"{{"id":{id},"result":{params},"error":null}}"#));
                Ok(None)
            }
            Some("monitor_canceled") => Err(Error::Closed),
            Some("stolen") => Err(Error::Locked),
            Some(_) => Ok(None),
        }
    }

    fn receive_reply(&mut self, reply: Message) -> Result<Option<Event>, Error> {
        let position = self.pending.iter().position(|p| reply.id == p.id);
        let request = (position.and_then(|position| self.pending.remove(position)))
            .ok_or_else(|| Error::protocol("a reply to no request"))?;
        let result = match &reply.error {
            Some(error) => Err(rejection(error)),
            None => Ok(reply.result.map_or("null", RawValue::get)),
        };
        Ok(match request.purpose {
            Purpose::Probe => None,
            Purpose::Lock => {
                let Grant { locked } = serde_json::from_str(result?).map_err(Error::protocol)?;
                if !locked {
                    return Err(Error::Locked);
                }
                self.monitor();
                None
            }
            Purpose::Monitor => Some(Event::Update(Update::snapshot(result?)?)),
            Purpose::Withheld => Some(Event::Done(Err(Error::Nul))),
            Purpose::Transaction => Some(Event::Done(result.and_then(outcome))),
        })
    }
}

/// TLS keeps back what the socket did not take, until it is flushed.
async fn write_or_flush(
    writer: &mut (impl AsyncWrite + Unpin),
    unsent: &VecDeque<u8>,
) -> io::Result<usize> {
    match unsent.as_slices().0 {
        [] => writer.flush().await.map(|()| 0),
        bytes => writer.write(bytes).await,
    }
}

/// A server that exits does not end its TLS sessions properly.
fn read_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::Closed,
        _ => Error::Io(error),
    }
}

fn holds_nul(json: &Value) -> bool {
    match json {
        Value::String(text) => text.contains('\0'),
        Value::Array(items) => items.iter().any(holds_nul),
        Value::Object(members) => members.values().any(holds_nul),
        _ => false,
    }
}

/// Finds the error among the results of the operations and, after them, of the commit.
fn outcome(results: &str) -> Result<(), Error> {
    let results: Vec<Value> = serde_json::from_str(results).map_err(Error::protocol)?;
    match results.iter().find(|result| !result["error"].is_null()) {
        None => Ok(()),
        // Only "wait" can time out, and ours never wait.
        Some(failed) if failed["error"] == "timed out" => Err(Error::Conflict),
        Some(failed) => Err(rejection(failed)),
    }
}

fn rejection(error: &Value) -> Error {
    let name = error["error"].as_str().or(error.as_str());
    Error::Rejected {
        error: name.unwrap_or("unknown error").into(),
        details: error["details"].as_str().unwrap_or("no details").into(),
    }
}
