//! The connection that publishes. During a memory or disk alarm RabbitMQ stops reading it, so it
//! must carry no acknowledgements: the queues that raised the alarm may be ours.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::BasicPublishOptions;
use lapin::{BasicProperties, Channel, Connection, Event};
use tokio::sync::oneshot;

use super::declare::milliseconds;
use super::fault::Fault;
use super::socket::{self, ShutdownOnDrop};
use super::{Error, Host, Options};

const PERSISTENT: u8 = 2;

pub(super) struct Publisher {
    connection: Connection,
    channel: Channel,
    _socket: ShutdownOnDrop,
}

pub(super) struct Publication {
    /// Empty for the default exchange.
    pub exchange: String,
    pub routing_key: String,
    pub body: Vec<u8>,
    /// Set for a call, which expires with its caller's patience and comes back if no queue takes it.
    pub call: Option<(String, Duration)>,
    /// Learns whether the broker took the message. If it has stopped listening, nothing is sent.
    pub confirm: Option<oneshot::Sender<Result<(), Error>>>,
}

pub(super) struct Confirmation {
    pub accepted: bool,
    /// The id and topic of a call that came back. lapin attaches it to whichever confirmation comes
    /// next, which need not be that call's.
    pub returned: Option<(String, String)>,
}

impl Publisher {
    pub async fn open(host: &Host, options: &Options) -> Result<Self, Fault> {
        let (connection, socket) = socket::dial(host, options, "publishing").await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self {
            connection,
            channel,
            _socket: socket,
        })
    }

    /// Ends with the connection. `on_alarm` gets the broker's reason for blocking it, and `None`
    /// when that is over.
    pub async fn watch(&self, on_alarm: impl Fn(Option<&str>)) -> Result<Infallible, Fault> {
        let mut events = pin!(self.connection.events_listener());
        while self.channel.status().connected() {
            match events.next().await {
                Some(Event::ConnectionBlocked(reason)) => on_alarm(Some(&reason)),
                Some(Event::ConnectionUnblocked) => on_alarm(None),
                Some(Event::Error(error)) => return Err(error.into()),
                Some(_) => {}
                None => break,
            }
        }
        Err(io::Error::from(io::ErrorKind::ConnectionAborted).into())
    }

    pub async fn publish(&self, message: Publication) -> Result<Confirmation, Fault> {
        let options = BasicPublishOptions {
            mandatory: message.call.is_some(),
            immediate: false,
        };
        let mut properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_content_encoding("utf-8".into())
            .with_delivery_mode(PERSISTENT);
        if let Some((id, timeout)) = message.call {
            properties = properties
                .with_message_id(id.into())
                .with_expiration(milliseconds(timeout).to_string().into());
        }
        let confirmation = (self.channel)
            .basic_publish(
                message.exchange.into(),
                message.routing_key.into(),
                options,
                &message.body,
                properties,
            )
            .await?;
        drop(message.body);
        let confirmation = confirmation.await?;
        Ok(Confirmation {
            accepted: confirmation.is_ack(),
            returned: confirmation.take_message().and_then(|message| {
                let id = message.delivery.properties.message_id().as_ref()?;
                Some((id.to_string(), message.delivery.routing_key.to_string()))
            }),
        })
    }

    pub async fn close(&self) -> Result<(), Fault> {
        // The broker would not read the goodbye.
        if self.connection.status().blocked() {
            return Ok(());
        }
        socket::close(&self.connection).await
    }
}
