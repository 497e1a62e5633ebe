//! Declaring exchanges and queues. A refusal closes its channel, so each step has its own.

use std::pin::pin;
use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions, QueueDeleteOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection};
use tokio::time::timeout;

use super::fault::{Fault, disputed, is_not_found, is_precondition_failed};
use super::topology::{Exchange, Queue, QueueKind, Role};

const BIND_ATTEMPTS: usize = 3;

/// With Khepri, RabbitMQ keeps the queues of a dead node, and says so only after trying for a
/// minute. When that is suspected, a classic queue has this long to answer.
const SIGN_OF_LIFE: Duration = Duration::from_millis(300);

/// Returns whether the exchange is durable. Another service may have made the control exchange
/// first, without durability. oslo.messaging then does without, so we must too.
pub(super) async fn exchange(connection: &Connection, exchange: &Exchange) -> Result<bool, Fault> {
    let mut durable = exchange.durable;
    let mut outcome = try_exchange(connection, exchange, durable).await;
    if durable && exchange.role == Role::Topic && disputes_durability(&outcome) {
        durable = false;
        outcome = try_exchange(connection, exchange, durable).await;
    }
    outcome.map_err(|error| Fault::of_declaration(error, exchange.role))?;
    Ok(durable)
}

/// `suspicious` says that its node may be down.
pub(super) async fn queue(
    connection: &Connection,
    queue: &Queue,
    suspicious: bool,
) -> Result<(), Fault> {
    let Some((source, _)) = &queue.binding else {
        return unbound_queue(connection, queue, true, suspicious).await;
    };
    let mut attempt = 1;
    loop {
        let may_be_durable = exchange(connection, source).await?;
        unbound_queue(connection, queue, may_be_durable, suspicious).await?;
        match bind(&connection.create_channel().await?, queue).await {
            // An auto-delete exchange has vanished with another listener's last queue.
            Err(error) if is_not_found(&error) && attempt < BIND_ATTEMPTS => attempt += 1,
            outcome => return Ok(outcome?),
        }
    }
}

/// How many messages wait in the queue. `None` if it is not there.
pub(super) async fn backlog(connection: &Connection, queue: &Queue) -> Result<Option<u32>, Fault> {
    let options = QueueDeclareOptions {
        passive: true,
        ..Default::default()
    };
    let (channel, name) = (connection.create_channel().await?, queue.name.as_str());
    match (channel.queue_declare(name.into(), options, FieldTable::default())).await {
        Ok(found) => Ok(Some(found.message_count())),
        Err(error) if is_not_found(&error) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub(super) async fn bind(channel: &Channel, queue: &Queue) -> lapin::Result<()> {
    let Some((source, key)) = &queue.binding else {
        return Ok(());
    };
    let [name, source, key] = [&queue.name, &source.name, key].map(|it| it.as_str().into());
    (channel.queue_bind(name, source, key, <_>::default(), <_>::default())).await
}

async fn unbound_queue(
    connection: &Connection,
    queue: &Queue,
    may_be_durable: bool,
    suspicious: bool,
) -> Result<(), Fault> {
    let is_classic = queue.is_classic();
    let durable = queue.durable && (may_be_durable || !is_classic);
    let mut outcome = if is_classic {
        try_classic_queue(connection, queue, durable, suspicious).await
    } else {
        try_queue(connection, queue, durable).await
    };
    if is_classic && durable && disputes_durability(&outcome) {
        outcome = try_queue(connection, queue, false).await;
    }
    outcome.map_err(|error| Fault::of_declaration(error, queue.role))
}

/// A classic queue lives on one node, and cannot be used or declared while that is down.
async fn try_classic_queue(
    connection: &Connection,
    queue: &Queue,
    durable: bool,
    suspicious: bool,
) -> lapin::Result<()> {
    let mut first = pin!(try_queue(connection, queue, durable));
    let patience = if suspicious {
        SIGN_OF_LIFE
    } else {
        Duration::MAX
    };
    match timeout(patience, &mut first).await {
        Ok(Err(error)) if is_not_found(&error) => delete_unless_used(connection, queue).await?,
        Ok(outcome) => return outcome,
        Err(_) => {
            delete_unless_used(connection, queue).await?;
            // Whatever it says may date from before the deletion.
            first.await.ok();
        }
    }
    try_queue(connection, queue, durable).await
}

/// The broker may only be slow, or another agent may have replaced the queue already.
pub(super) async fn delete_unless_used(
    connection: &Connection,
    queue: &Queue,
) -> lapin::Result<()> {
    let options = QueueDeleteOptions {
        if_unused: true,
        ..Default::default()
    };
    let (channel, name) = (connection.create_channel().await?, queue.name.as_str());
    match channel.queue_delete(name.into(), options).await {
        Ok(_) => tracing::warn!("replacing queue {name}, whose node does not answer"),
        Err(error) if is_precondition_failed(&error) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

fn disputes_durability(outcome: &lapin::Result<()>) -> bool {
    outcome.as_ref().err().and_then(disputed) == Some("durable")
}

async fn try_exchange(
    connection: &Connection,
    exchange: &Exchange,
    durable: bool,
) -> lapin::Result<()> {
    let kind = match exchange.role {
        Role::Topic => lapin::ExchangeKind::Topic,
        Role::Transient => lapin::ExchangeKind::Fanout,
    };
    let options = ExchangeDeclareOptions {
        durable,
        auto_delete: exchange.auto_delete,
        ..Default::default()
    };
    let (channel, name) = (connection.create_channel().await?, exchange.name.as_str());
    (channel.exchange_declare(name.into(), kind, options, FieldTable::default())).await
}

async fn try_queue(connection: &Connection, queue: &Queue, durable: bool) -> lapin::Result<()> {
    let options = QueueDeclareOptions {
        durable,
        auto_delete: queue.auto_delete,
        ..Default::default()
    };
    let (channel, name) = (connection.create_channel().await?, queue.name.as_str());
    (channel.queue_declare(name.into(), options, arguments(queue))).await?;
    Ok(())
}

fn arguments(queue: &Queue) -> FieldTable {
    let mut arguments = FieldTable::default();
    let mut set = |name: &str, value| _ = arguments.insert(name.into(), value);
    let text = |text: &str| AMQPValue::LongString(text.into());
    match queue.kind {
        QueueKind::Classic { mirrored: false } => {}
        QueueKind::Classic { mirrored: true } => set("x-ha-policy", text("all")),
        QueueKind::Quorum(limits) => {
            set("x-queue-type", text("quorum"));
            let limits = [
                ("x-delivery-limit", limits.deliveries),
                ("x-max-in-memory-length", limits.messages_in_memory),
                ("x-max-in-memory-bytes", limits.bytes_in_memory),
            ];
            for (name, limit) in limits.into_iter().filter(|(_, limit)| *limit != 0) {
                set(name, AMQPValue::LongLongInt(limit));
            }
        }
        QueueKind::Stream => set("x-queue-type", text("stream")),
    }
    match (queue.lifetime, queue.kind) {
        (None, _) => {}
        (Some(age), QueueKind::Stream) => set("x-max-age", text(&format!("{}s", age.as_secs()))),
        (Some(idle), _) => set(
            "x-expires",
            AMQPValue::LongLongInt(milliseconds(idle).into()),
        ),
    }
    arguments
}

/// Within the range that RabbitMQ takes for a lifetime.
pub(super) fn milliseconds(duration: Duration) -> u32 {
    u32::try_from(duration.as_millis())
        .unwrap_or(u32::MAX)
        .max(1)
}
