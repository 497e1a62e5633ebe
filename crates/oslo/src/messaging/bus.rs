//! The application's handle.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use super::limits::MAX_NAME;
use super::publisher::Publication;
use super::state::{Shared, Source, State};
use super::{Call, Error, Failure, Options, ReplyTo, Request, Route, envelope, supervisor};

const QUEUED_EVENTS: usize = 32;

/// Sends requests and manages subscriptions. Clones share the connections, which close with the last.
#[derive(Clone)]
pub struct Bus {
    shared: Arc<Shared>,
    stop: watch::Sender<bool>,
}

#[derive(Debug)]
pub enum Event {
    /// The reply queue and every subscription are consuming. Requests come only after this.
    Connected,
    /// Messages may be lost between this and the next `Connected`.
    Disconnected,
    /// In order within each topic and route.
    Request(Request),
    /// A new subscription to this topic found no lasting queue, so earlier fanouts are lost.
    Missed(String),
}

/// Which of a topic's queues to consume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listen {
    All,
    /// All, and the broker keeps the fanouts while this host does not listen.
    Lasting,
    FanoutOnly,
    /// For `TOPIC.HOST`, leaving no queue behind for a program that takes this one's place.
    ProcessOnly,
}

impl Bus {
    /// Connects in the background, and again whenever the connection is lost.
    ///
    /// While the receiver is not read, requests wait in the broker and calls still work, but a lost
    /// connection is not replaced.
    pub fn start(options: Options) -> (Self, mpsc::Receiver<Event>) {
        let shared = Arc::new(Shared::new(options));
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        let (stop, stopped) = watch::channel(false);
        tokio::spawn(supervisor::run(shared.clone(), sender, stopped));
        (Self { shared, stop }, events)
    }

    /// Returns once the topic is being consumed. After [`Error::Disconnected`] the subscription
    /// stands, and is in place by the next [`Event::Connected`].
    pub async fn subscribe(&self, topic: &str, listen: Listen) -> Result<(), Error> {
        let routes: &[Route] = match listen {
            Listen::All => &[Route::Topic, Route::Host, Route::Fanout],
            Listen::Lasting => &[Route::Topic, Route::Host, Route::LastingFanout],
            Listen::FanoutOnly => &[Route::Fanout],
            Listen::ProcessOnly => &[Route::Process],
        };
        let source = |&route| Source {
            topic: topic.into(),
            route,
        };
        let sources: Vec<_> = routes.iter().map(source).collect();
        for source in &sources {
            check_name(&self.shared.queue(source).name)?;
        }
        self.edit_subscriptions(|wanted| wanted.extend(sources))
            .await
    }

    /// Stops consuming and deletes our fanout queue, unless it is a lasting one, now or on the next
    /// connection. Requests that are already on their way still arrive.
    pub async fn unsubscribe(&self, topic: &str) {
        let edit = self.edit_subscriptions(|wanted| wanted.retain(|source| source.topic != topic));
        edit.await.ok();
    }

    /// Runs a method on a server, as an administrator, and returns its result. Safe to cancel.
    /// A call is sent at most once: trying again, and pausing first, is for the caller.
    pub async fn call(&self, call: Call<'_>) -> Result<Box<RawValue>, Error> {
        let timeouts = &self.shared.timeouts;
        let method = match call.namespace {
            Some(namespace) => format!("{namespace}.{}", call.method),
            None => call.method.into(),
        };
        let fixed_limit = call.timeout;
        let limit = fixed_limit.unwrap_or_else(|| timeouts.of(&method));
        let mut ticket = self.shared.calls.begin();
        let publication = self.publication(call, Some((ticket.id.clone(), limit)));
        let exchange = async {
            tokio::select! {
                biased;
                outcome = ticket.outcome() => outcome,
                Err(error) = self.publish(publication) => Err(error),
            }
        };
        timeout(limit, exchange).await.unwrap_or_else(|_| {
            if fixed_limit.is_none() {
                timeouts.raise(&method, limit);
            }
            Err(Error::Timeout)
        })
    }

    /// Sends a request that has no answer, and returns once the broker has it. With no queue for
    /// the topic, the broker discards it.
    pub async fn cast(&self, call: Call<'_>) -> Result<(), Error> {
        let limit = call.timeout.unwrap_or(self.shared.options.response_timeout);
        let sending = self.publish(self.publication(call, None));
        timeout(limit, sending).await.unwrap_or(Err(Error::Timeout))
    }

    /// Answers a call, and does nothing for a cast. It never waits: an answer that cannot be sent
    /// now is dropped, and the caller times out.
    pub fn reply(&self, request: &Request, outcome: Result<Value, Failure>) {
        let Some(ReplyTo { queue, call_id }) = &request.reply_to else {
            return;
        };
        let message = Publication {
            exchange: String::new(),
            routing_key: queue.clone(),
            body: envelope::encode_reply(call_id, outcome),
            call: None,
            confirm: None,
        };
        if !self
            .outbox()
            .is_ok_and(|outbox| outbox.try_send(message).is_ok())
        {
            let method = &request.method;
            tracing::warn!("dropping the answer to {method:?}: the message broker is away or slow");
        }
    }

    /// The broker in use and any alarm there, or else the last that failed and why. `None`
    /// during the first attempt.
    pub fn condition(&self) -> Option<String> {
        self.shared.state.borrow().condition.clone()
    }

    pub fn failed_attempts(&self) -> usize {
        self.shared.state.borrow().failures
    }

    /// Deletes our own fanout and reply queues and disconnects for good, within half a second.
    pub async fn shutdown(&self) {
        self.stop.send_replace(true);
        self.stop.closed().await;
    }

    /// Returns once the consumers reflect the edit.
    async fn edit_subscriptions(
        &self,
        edit: impl FnOnce(&mut BTreeSet<Source>),
    ) -> Result<(), Error> {
        let mut ours = 0;
        self.shared.state.send_modify(|state| {
            edit(&mut state.wanted);
            state.edits += 1;
            ours = state.edits;
        });
        let is_over = |state: &State| state.outbox.is_none() || state.edits_applied >= ours;
        match self.shared.state.subscribe().wait_for(is_over).await {
            Ok(state) if state.outbox.is_some() => Ok(()),
            _ => Err(Error::Disconnected),
        }
    }

    fn publication(&self, request: Call, call: Option<(String, Duration)>) -> Publication {
        let topology = &self.shared.topology;
        let reply_to = call.as_ref().map(|(id, _)| ReplyTo {
            queue: topology.reply_queue().name,
            call_id: id.clone(),
        });
        Publication {
            exchange: topology.control_exchange().name,
            routing_key: request.topic.into(),
            body: envelope::encode_request(request, reply_to.as_ref()),
            call,
            confirm: None,
        }
    }

    async fn publish(&self, mut message: Publication) -> Result<(), Error> {
        check_name(&message.routing_key)?;
        let (confirm, confirmed) = oneshot::channel();
        message.confirm = Some(confirm);
        (self.outbox()?.send(message).await).map_err(|_| Error::Disconnected)?;
        confirmed.await.unwrap_or(Err(Error::Disconnected))
    }

    fn outbox(&self) -> Result<mpsc::Sender<Publication>, Error> {
        (self.shared.state.borrow().outbox.clone()).ok_or(Error::Disconnected)
    }
}

impl fmt::Debug for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bus")
            .field(&self.shared.options.url)
            .finish()
    }
}

fn check_name(name: &str) -> Result<(), Error> {
    if name.len() > MAX_NAME {
        return Err(Error::NameTooLong(name.into()));
    }
    Ok(())
}
