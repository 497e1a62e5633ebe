//! Records messages of the real server, and sends them again through the real broker, edited.

use anyhow::{Context, Result};
use futures_util::StreamExt;
use lab::{Cloud, PATIENCE};
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{Channel, Connection, Consumer};
use serde_json::Value;
use tokio::runtime::Runtime;

pub struct Bus {
    runtime: Runtime,
    _connection: Connection,
    channel: Channel,
    consumer: Consumer,
}

pub struct Template {
    delivery: Delivery,
    body: String,
    unique_id: String,
}

impl Bus {
    /// Starts to record the pushes of a kind of object, such as `Port`, and some other exchanges.
    pub fn listen(cloud: &Cloud, object: &str, others: &[&str]) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let broker = cloud.broker()?;
        let exchanges = broker.ctl(&["list_exchanges", "--silent", "name"])?;
        let prefix = format!("neutron-vo-{object}-");
        let pushes = exchanges.lines().filter(|name| name.starts_with(&prefix));
        let url = format!("amqp://guest:guest@{}", broker.address());
        let (connection, channel, consumer) =
            runtime.block_on(listen(&url, pushes.chain(others.iter().copied())))?;
        Ok(Self {
            runtime,
            _connection: connection,
            channel,
            consumer,
        })
    }

    /// Ends the recording once it has a message for each place. `place` gets a message's text, and
    /// the call in it.
    pub fn choose<const N: usize>(
        &mut self,
        place: impl Fn(&str, &Value) -> Option<usize>,
    ) -> Result<[Template; N]> {
        let mut found = [const { None }; N];
        while let Some(missing) = found.iter().position(Option::is_none) {
            let next = async { tokio::time::timeout(PATIENCE, self.consumer.next()).await };
            let delivery = (self.runtime.block_on(next).ok().flatten())
                .with_context(|| format!("the server did not send message {missing} of {N}"))??;
            let body = String::from_utf8(delivery.data.clone())?;
            let envelope: Value = body.parse()?;
            let call = envelope["oslo.message"].as_str().unwrap_or_default();
            let call: Value = call.parse()?;
            if let Some(place) = place(&body, &call) {
                let unique_id = call["_unique_id"].as_str().context("no _unique_id")?.into();
                found[place] = Some(Template {
                    delivery,
                    body,
                    unique_id,
                });
            }
        }
        let cancel = (self.channel).basic_cancel(self.consumer.tag(), <_>::default());
        self.runtime.block_on(cancel)?;
        let found = Vec::from_iter(found.into_iter().flatten());
        found.try_into().ok().context("a message is missing")
    }

    /// Sends a message with `texts` in place of `originals`.
    pub fn send(&self, template: &Template, originals: &[String], texts: &[String]) -> Result<()> {
        let Template {
            delivery,
            body,
            unique_id,
        } = template;
        let mut body = body.replace(unique_id, &format!("{:032x}", fastrand::u128(..)));
        for (original, text) in originals.iter().zip(texts) {
            body = body.replace(original, text);
        }
        self.runtime.block_on(self.channel.basic_publish(
            delivery.exchange.clone(),
            delivery.routing_key.clone(),
            <_>::default(),
            body.as_bytes(),
            delivery.properties.clone(),
        ))?;
        Ok(())
    }
}

async fn listen(
    url: &str,
    exchanges: impl Iterator<Item = &str>,
) -> Result<(Connection, Channel, Consumer)> {
    let connection = Connection::connect(url, <_>::default()).await?;
    let channel = connection.create_channel().await?;
    let options = QueueDeclareOptions {
        exclusive: true,
        auto_delete: true,
        ..<_>::default()
    };
    let queue = channel
        .queue_declare("".into(), options, <_>::default())
        .await?;
    let name = queue.name();
    for exchange in exchanges {
        (channel.queue_bind(
            name.clone(),
            exchange.into(),
            "".into(),
            <_>::default(),
            <_>::default(),
        ))
        .await?;
    }
    let options = BasicConsumeOptions {
        no_ack: true,
        ..<_>::default()
    };
    let consumer = channel
        .basic_consume(name.clone(), "".into(), options, <_>::default())
        .await?;
    Ok((connection, channel, consumer))
}
