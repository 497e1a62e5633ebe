//! The connection that declares and consumes. It never publishes, so no alarm blocks it.

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::BasicConsumeOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection};

use super::fault::Fault;
use super::socket::{self, ShutdownOnDrop};
use super::topology::{Queue, QueueKind};
use super::{Host, Options, declare};

/// Unacknowledged requests for each queue, unless configured: this bounds memory under a flood.
const DEFAULT_PREFETCH: u16 = 32;

pub(super) struct Subscriber {
    pub connection: Connection,
    /// Carries every consumer, so that any consumer notices when it closes.
    channel: Channel,
    cancel_on_failover: bool,
    prefetch: u16,
    _socket: ShutdownOnDrop,
}

pub(super) struct Consumer {
    deliveries: lapin::Consumer,
    /// How many deliveries the broker sends ahead of their acknowledgements.
    pub prefetch: u16,
    /// How many of the deliveries to come had waited in a lasting queue.
    pub backlog: u32,
}

impl Subscriber {
    pub async fn open(host: &Host, options: &Options) -> Result<Self, Fault> {
        let (connection, socket) = socket::dial(host, options, "consuming").await?;
        socket.notice_cuts(options)?;
        let channel = connection.create_channel().await?;
        let prefetch = match options.prefetch_count {
            0 => DEFAULT_PREFETCH,
            count => count,
        };
        channel.basic_qos(prefetch, Default::default()).await?;
        Ok(Self {
            connection,
            channel,
            cancel_on_failover: options.queues.cancel_on_failover,
            prefetch,
            _socket: socket,
        })
    }

    /// Changes nothing if the bindings are in place, and fails if an exchange is gone.
    pub async fn bind_again(&self, queues: &[Queue]) -> Result<(), Fault> {
        let channel = self.connection.create_channel().await?;
        for queue in queues {
            declare::bind(&channel, queue).await?;
        }
        Ok(())
    }

    /// On a channel of its own, so that the broker can delete several at once.
    pub async fn delete_queue(&self, name: &str) -> Result<(), Fault> {
        let channel = self.connection.create_channel().await?;
        (channel.queue_delete(name.into(), Default::default())).await?;
        Ok(())
    }

    /// The broker holds back deliveries while too many await their acknowledgement.
    pub async fn consume(&self, queue: &Queue) -> Result<Consumer, Fault> {
        self.start_consumer(queue, false).await
    }

    /// Deliveries need no acknowledgement and are never held back.
    pub async fn consume_freely(&self, queue: &Queue) -> Result<Consumer, Fault> {
        self.start_consumer(queue, true).await
    }

    async fn start_consumer(&self, queue: &Queue, no_ack: bool) -> Result<Consumer, Fault> {
        let options = BasicConsumeOptions {
            no_ack,
            ..Default::default()
        };
        let mut arguments = FieldTable::default();
        if queue.kind == QueueKind::Stream {
            // Never from an earlier offset: the stream may have been made anew since, and the
            // broker would withhold every message below that offset without a word.
            let end = AMQPValue::LongString("next".into());
            arguments.insert("x-stream-offset".into(), end);
        } else if self.cancel_on_failover {
            arguments.insert("x-cancel-on-ha-failover".into(), AMQPValue::Boolean(true));
        }
        let name = queue.name.as_str().into();
        let consumer = (self.channel).basic_consume(name, "".into(), options, arguments);
        Ok(Consumer {
            deliveries: consumer.await?,
            prefetch: self.prefetch,
            backlog: 0,
        })
    }

    /// The consumer yields what it has been sent already, and then [`Fault::Cancelled`].
    pub async fn cancel(&self, tag: &str) -> Result<(), Fault> {
        Ok((self.channel.basic_cancel(tag.into(), Default::default())).await?)
    }
}

impl Consumer {
    pub fn tag(&self) -> String {
        self.deliveries.tag().to_string()
    }

    pub async fn next(&mut self) -> Result<Delivery, Fault> {
        let delivery = self.deliveries.next().await;
        Ok(delivery.ok_or_else(|| Fault::Cancelled(self.deliveries.queue().to_string()))??)
    }
}
