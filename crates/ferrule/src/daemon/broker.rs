//! The agent's calls to the Neutron server, and the server's casts to the agent.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use neutron::api::{Reply, Request};
use neutron::{Notification, NotificationError, topics};
use oslo::messaging::{self, Bus, Failure, Listen, Route};
use serde_json::Value;
use tokio::sync::{mpsc, watch};

use super::{Input, Inputs};
use crate::agent::{CallError, Event, Purpose, ServerEvent};
use crate::metrics;
use crate::settings::Settings;

const PING: &str = "oslo_rpc_server_ping";

pub(super) struct Broker {
    bus: Bus,
    host: Arc<str>,
    answers_pings: bool,
    object_topics: watch::Sender<BTreeSet<String>>,
    inputs: Inputs,
}

impl Broker {
    /// Returns at once. The subscriptions are in place by the time that the agent hears of a connection.
    pub async fn connect(
        settings: &Settings,
        object_topics: BTreeSet<String>,
        inputs: Inputs,
    ) -> Result<(Self, mpsc::Receiver<messaging::Event>), messaging::Error> {
        let (bus, messages) = Bus::start(settings.messaging.clone());
        let l2population = settings
            .plan
            .l2_population()
            .then_some(topics::L2POPULATION);
        let host_macs = settings
            .plan
            .distributed_routing
            .then_some(topics::HOST_MACS);
        for topic in [topics::TUNNEL_UPDATE, topics::TUNNEL_DELETE]
            .into_iter()
            .chain(l2population)
            .chain(host_macs)
        {
            subscribe(&bus, topic, Listen::All).await?;
        }
        for topic in neutron::trunk::topics().filter(|_| settings.plan.trunks) {
            subscribe(&bus, &topic, Listen::FanoutOnly).await?;
        }
        for topic in &object_topics {
            subscribe(&bus, topic, Listen::FanoutOnly).await?;
        }
        let (sender, wanted) = watch::channel(object_topics.clone());
        tokio::spawn(follow_topics(bus.clone(), object_topics, wanted));
        let broker = Self {
            bus,
            host: settings.host.as_str().into(),
            answers_pings: settings.rpc_ping_enabled,
            object_topics: sender,
            inputs,
        };
        Ok((broker, messages))
    }

    pub fn subscribe(&self, object_topics: BTreeSet<String>) {
        self.object_topics.send_replace(object_topics);
    }

    pub fn call(&self, purpose: Purpose, request: Request) {
        let (bus, host, inputs) = (self.bus.clone(), self.host.clone(), self.inputs.clone());
        tokio::spawn(async move {
            tracing::debug!("Calling {request:?}");
            let sent = Instant::now();
            let result = exchange(&bus, &host, &request).await;
            metrics::call_ended(request.method(), sent.elapsed(), result.is_err());
            inputs
                .send(Input::Event(Event::Server(ServerEvent::Answered(
                    purpose, result,
                ))))
                .await
                .ok();
        });
    }

    pub fn read(&self, message: messaging::Event) -> Option<ServerEvent> {
        match message {
            messaging::Event::Connected => Some(ServerEvent::Connected),
            messaging::Event::Disconnected => Some(ServerEvent::Disconnected),
            messaging::Event::Request(request) => {
                self.dispatch(&request).map(ServerEvent::Notified)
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
        read.ok().filter(|_| accepted)
    }

    pub fn condition(&self) -> Option<String> {
        self.bus.condition()
    }

    pub async fn shutdown(&self) {
        self.bus.shutdown().await;
    }
}

pub(super) async fn exchange(bus: &Bus, host: &str, request: &Request) -> Result<Reply, CallError> {
    match bus.call(request.to_call(host)).await {
        Ok(reply) => (request.read_reply(&reply))
            .map_err(|error| CallError::Failed(format!("the answer cannot be read: {error}"))),
        Err(error @ messaging::Error::Remote(_)) => Err(CallError::Failed(error.to_string())),
        Err(messaging::Error::Timeout) => Err(CallError::TimedOut),
        Err(error) => Err(CallError::Unanswered(error.to_string())),
    }
}

async fn subscribe(bus: &Bus, topic: &str, listen: Listen) -> Result<(), messaging::Error> {
    match bus.subscribe(topic, listen).await {
        // It stands all the same, from the next connection on.
        Err(messaging::Error::Disconnected) => Ok(()),
        outcome => outcome,
    }
}

async fn follow_topics(
    bus: Bus,
    mut current: BTreeSet<String>,
    mut wanted: watch::Receiver<BTreeSet<String>>,
) {
    while wanted.changed().await.is_ok() {
        let next = wanted.borrow_and_update().clone();
        for topic in next.difference(&current) {
            if let Err(error) = subscribe(&bus, topic, Listen::FanoutOnly).await {
                tracing::error!("Cannot subscribe to {topic}: {error}");
            }
        }
        for topic in current.difference(&next) {
            bus.unsubscribe(topic).await;
        }
        current = next;
    }
}
