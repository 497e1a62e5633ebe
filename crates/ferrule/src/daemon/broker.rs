//! The agent's calls to the Neutron server, and the server's casts to the agent.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use neutron::api::{Reply, Request};
use neutron::{Notification, NotificationError, taas, topics};
use oslo::messaging::{self, Bus, Failure, Listen, Route};
use serde_json::Value;
use tokio::sync::{mpsc, watch};

use super::input::{Input, Inputs};
use super::inspection::peers::Peers;
use crate::diagnosis::questions;
use crate::settings::Settings;
use agent::metrics;
use agent::{CallError, CallId, Event, ServerEvent};

const SUBSCRIBING: Duration = Duration::from_secs(10);
const PING: &str = "oslo_rpc_server_ping";

pub(super) struct Broker {
    pub bus: Bus,
    host: Arc<str>,
    answers_pings: bool,
    topics: watch::Sender<BTreeSet<String>>,
    subscribed: watch::Receiver<BTreeSet<String>>,
    inputs: Inputs,
    peers: Peers,
}

impl Broker {
    /// Returns at once. The subscriptions are in place by the time that the agent hears of a connection.
    pub async fn connect(
        settings: &Settings,
        topics: BTreeSet<String>,
        inputs: Inputs,
        peers: Peers,
    ) -> Result<(Self, mpsc::Receiver<messaging::Event>), messaging::Error> {
        let (bus, messages) = Bus::start(settings.messaging.clone());
        for topic in topics.iter().map(String::as_str).chain([questions::TOPIC]) {
            subscribe(&bus, topic).await?;
        }
        let (sender, wanted) = watch::channel(topics.clone());
        let (current, subscribed) = watch::channel(topics);
        tokio::spawn(follow_topics(bus.clone(), current, wanted));
        let broker = Self {
            bus,
            host: settings.agent.host.as_str().into(),
            answers_pings: settings.rpc_ping_enabled,
            topics: sender,
            subscribed,
            inputs,
            peers,
        };
        Ok((broker, messages))
    }

    pub fn subscribe(&self, topics: BTreeSet<String>) {
        self.topics.send_replace(topics);
    }

    pub fn call(&self, id: CallId, request: Request) {
        let (bus, host, inputs) = (self.bus.clone(), self.host.clone(), self.inputs.clone());
        let (wanted, mut subscribed) = (self.topics.subscribe(), self.subscribed.clone());
        tokio::spawn(async move {
            // A change just after the answer must be heard, so new topics go first.
            let is_subscribed = subscribed.wait_for(|topics| wanted.borrow().is_subset(topics));
            drop(tokio::time::timeout(SUBSCRIBING, is_subscribed).await);
            tracing::debug!("Calling {request:?}");
            let sent = Instant::now();
            let result = exchange(&bus, &host, &request).await;
            metrics::call_ended(request.method(), sent.elapsed(), result.is_err());
            let event = Event::Server(ServerEvent::Answered(id, result));
            inputs.send(Input::Event(event)).await.ok();
        });
    }

    pub fn read(&self, message: messaging::Event) -> Option<ServerEvent> {
        match message {
            messaging::Event::Connected => Some(ServerEvent::Connected),
            messaging::Event::Disconnected => Some(ServerEvent::Disconnected),
            messaging::Event::Missed(topic) => (topic == taas::AGENT_TOPIC)
                .then_some(ServerEvent::Notified(Notification::TapsMissed, None)),
            messaging::Event::Request(request) if request.topic == questions::TOPIC => {
                self.peers.offer(&self.bus, request);
                None
            }
            messaging::Event::Request(request) => {
                let mut cast = self.dispatch(&request)?;
                if let Notification::Tap(tap) = &mut cast {
                    tap.is_late = request.is_late;
                }
                Some(ServerEvent::Notified(cast, request.request_id))
            }
        }
    }

    fn dispatch(&self, request: &messaging::Request) -> Option<Notification> {
        let messaging::Request { topic, method, .. } = request;
        let read = Notification::read(topic, request.route == Route::Host, method, &request.args);
        let outcome = match &read {
            _ if request.namespace.is_some() || request.version.split('.').next() != Some("1") => {
                Err(Failure::unsupported_version(request))
            }
            Ok(_) => Ok(Value::Null),
            Err(NotificationError::NoSuchMethod) if method == PING && self.answers_pings => {
                Ok("pong".into())
            }
            Err(NotificationError::NoSuchMethod) => Err(Failure::no_such_method(request)),
            Err(error @ NotificationError::Arguments(_)) => Err(Failure {
                class: "TypeError".into(),
                module: "builtins".into(),
                message: error.to_string(),
            }),
        };
        // Health probes call methods that do not exist, and read the answer themselves.
        if let (Err(failure), None) = (&outcome, &request.reply_to) {
            tracing::warn!("Ignoring {method:?} on {topic}: {}", failure.message);
        }
        let accepted = outcome.is_ok();
        self.bus.reply(request, outcome);
        if accepted { read.ok() } else { None }
    }
}

pub(crate) fn for_bus(call: neutron::Call) -> messaging::Call<'static> {
    messaging::Call {
        topic: call.topic,
        namespace: call.namespace,
        version: call.version,
        method: call.method,
        args: call.args,
        timeout: call.timeout,
    }
}

pub(crate) async fn exchange(bus: &Bus, host: &str, request: &Request) -> Result<Reply, CallError> {
    let call = request.to_call(host, jiff::Timestamp::now(), model::Uuid::new_v4());
    let addressed = request.addressee().map(|it| format!("{}.{it}", call.topic));
    let mut call = for_bus(call);
    call.topic = addressed.as_deref().unwrap_or(call.topic);
    match bus.call(call).await {
        Ok(reply) => (request.read_reply(&reply))
            .map_err(|error| CallError::Failed(format!("the answer cannot be read: {error}"))),
        Err(error @ messaging::Error::Remote(_)) => Err(CallError::Failed(error.to_string())),
        Err(messaging::Error::Timeout) => Err(CallError::TimedOut),
        Err(error) => Err(CallError::Unanswered(error.to_string())),
    }
}

async fn subscribe(bus: &Bus, topic: &str) -> Result<(), messaging::Error> {
    let listen = if topics::is_for_objects(topic) {
        Listen::FanoutOnly
    } else if topic == questions::TOPIC {
        Listen::ProcessOnly
    } else if topic == taas::AGENT_TOPIC {
        // The server cannot be asked for what these casts have said.
        Listen::Lasting
    } else {
        Listen::All
    };
    match bus.subscribe(topic, listen).await {
        // It stands all the same, from the next connection on.
        Err(messaging::Error::Disconnected) => Ok(()),
        outcome => outcome,
    }
}

async fn follow_topics(
    bus: Bus,
    subscribed: watch::Sender<BTreeSet<String>>,
    mut wanted: watch::Receiver<BTreeSet<String>>,
) {
    while wanted.changed().await.is_ok() {
        let current = subscribed.borrow().clone();
        let next = wanted.borrow_and_update().clone();
        for topic in next.difference(&current) {
            if let Err(error) = subscribe(&bus, topic).await {
                tracing::error!("Cannot subscribe to {topic}: {error}");
            }
        }
        for topic in current.difference(&next) {
            bus.unsubscribe(topic).await;
        }
        subscribed.send_replace(next);
    }
}
