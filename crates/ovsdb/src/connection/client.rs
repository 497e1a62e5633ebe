//! The two ends of a connection that the application holds.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;

use crate::connection::endpoint::Stream;
use crate::connection::session::Session;
use crate::{Endpoint, Error, Transaction, Update};

const QUEUED_TRANSACTIONS: usize = 4096;
const QUEUED_EVENTS: usize = 64;

/// Submits transactions on one connection. Clones share it.
#[derive(Clone, Debug)]
pub struct Client {
    transactions: mpsc::Sender<Transaction>,
    overflow: Arc<Notify>,
}

/// Everything that the server says, in its order. Dropping this closes the connection.
#[derive(Debug)]
pub struct Updates {
    events: mpsc::Receiver<Result<Event, Error>>,
    session: JoinHandle<()>,
}

#[derive(Debug)]
pub enum Event {
    /// A snapshot first, then deltas.
    Update(Update),
    /// The outcome of [`Client::submit`]. The transaction's effects have come in an earlier update.
    Done(Result<(), Error>),
}

impl Client {
    /// Connects once and starts to monitor the database.
    ///
    /// `timeout` bounds the attempt and every later answer. It is also how long the server may be
    /// silent before it is probed.
    ///
    /// It holds the OVSDB `lock` of that name for as long as it lasts. If another client has the
    /// lock, [`Updates::next`] gives [`Error::Locked`] in place of the snapshot, and no transaction
    /// is sent. If the lock is stolen, the connection ends likewise. The name must be an
    /// identifier: letters, digits and `_`, with no digit first.
    pub async fn connect(
        endpoint: &Endpoint,
        timeout: Duration,
        lock: Option<&str>,
    ) -> Result<(Self, Updates), Error> {
        let stream = endpoint.open(timeout).await?;
        Ok(Self::over(stream, timeout, lock.map(String::from)))
    }

    pub(crate) fn over(
        stream: Box<dyn Stream>,
        timeout: Duration,
        lock: Option<String>,
    ) -> (Self, Updates) {
        let (transactions, submitted) = mpsc::channel(QUEUED_TRANSACTIONS);
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        let overflow = Arc::new(Notify::new());
        let client = Self {
            transactions,
            overflow: overflow.clone(),
        };
        let session = tokio::spawn(async move {
            let session = Session::new(sender.clone(), timeout);
            let error = tokio::select! {
                Err(error) = session.run(stream, submitted, lock) => error,
                () = overflow.notified() => Error::Overloaded,
            };
            sender.send(Err(error)).await.ok();
        });
        (client, Updates { events, session })
    }

    /// Queues a transaction. The outcomes come in order, each as an [`Event::Done`].
    ///
    /// If the connection ends first there is no such event, and only the next snapshot tells
    /// whether the transaction was applied.
    pub fn submit(&self, transaction: Transaction) {
        if let Err(mpsc::error::TrySendError::Full(_)) = self.transactions.try_send(transaction) {
            self.overflow.notify_one();
        }
    }
}

impl Updates {
    /// The next event; an error means that the connection has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event, Error> {
        self.events.recv().await.unwrap_or(Err(Error::Closed))
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        self.session.abort();
    }
}
