//! The task that keeps a connection, and keeps its consumers equal to the subscriptions.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::mem::replace;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::fault::Fault;
use super::inbox::Inbox;
use super::publisher::{Publication, Publisher};
use super::retry::Retry;
use super::state::{Shared, Source, State};
use super::subscriber::{Consumer, Subscriber};
use super::topology::Queue;
use super::{Error, Event, Host, Route, declare, envelope, socket};

const QUEUED_MESSAGES: usize = 256;
const UNCONFIRMED_MESSAGES: usize = 64;
const SHUTDOWN_LIMIT: Duration = Duration::from_millis(450);

struct Supervisor {
    shared: Arc<Shared>,
    inbox: Arc<Inbox>,
    subscriber: Option<Arc<Subscriber>>,
    publisher: Option<Arc<Publisher>>,
    /// The tags of this connection's consumers.
    consumers: BTreeMap<Source, String>,
    /// Fanout queues of ours that may exist on the broker, from this connection or an earlier one.
    owned: BTreeSet<Source>,
    /// Lasting queues that have been looked for since they were subscribed to.
    followed: BTreeSet<Source>,
    /// The topics of those that were not there then, until the application is told.
    missed: BTreeSet<String>,
    /// A declaration hung, so on the next connection the queues' node is suspected of being down.
    has_hung: bool,
    /// While that connection is set up. If it hangs too, the broker may only be slow.
    suspicious: bool,
}

/// Runs until `stop` is set or its sender is dropped.
pub(super) async fn run(
    shared: Arc<Shared>,
    events: mpsc::Sender<Event>,
    mut stop: watch::Receiver<bool>,
) {
    let mut supervisor = Supervisor {
        shared,
        inbox: Arc::new(Inbox::new(events)),
        subscriber: None,
        publisher: None,
        consumers: BTreeMap::new(),
        owned: BTreeSet::new(),
        followed: BTreeSet::new(),
        missed: BTreeSet::new(),
        has_hung: false,
        suspicious: false,
    };
    tokio::select! {
        biased;
        _ = stop.changed() => {}
        () = supervisor.stay_connected() => {}
    }
    supervisor.shared.go_offline();
    if let Err(fault) = within(SHUTDOWN_LIMIT, supervisor.leave()).await {
        tracing::warn!("leaving queues on the message broker: {fault}");
    }
}

impl Supervisor {
    async fn stay_connected(&mut self) {
        let shared = self.shared.clone();
        let mut retry = Retry::new(&shared.options, fastrand::Rng::new());
        loop {
            let host = retry.next_host();
            let Err(fault) = self.serve(host).await;
            let was_online = shared.state.borrow().outbox.is_some();
            shared.go_offline();
            self.subscriber = None;
            self.publisher = None;
            shared.state.send_modify(|state| {
                state.condition = Some(format!("{host}: {fault}"));
                state.failures += 1;
            });
            self.consumers.clear();
            let pause = if was_online {
                tracing::warn!("lost the message broker at {host}: {fault}");
                self.inbox.events.send(Event::Disconnected).await.ok();
                retry.pause_after_loss()
            } else {
                tracing::warn!("cannot use the message broker at {host}: {fault}");
                retry.pause_after_failure()
            };
            sleep(pause).await;
        }
    }

    async fn serve(&mut self, host: &Host) -> Result<Infallible, Fault> {
        let (shared, inbox) = (self.shared.clone(), self.inbox.clone());
        let limit = shared.options.connect_timeout;
        let announcement = inbox.events.reserve().await;
        let subscriber = Arc::new(within(limit, Subscriber::open(host, &shared.options)).await?);
        self.subscriber = Some(subscriber.clone());
        let publisher = Arc::new(within(limit, Publisher::open(host, &shared.options)).await?);
        self.publisher = Some(publisher.clone());
        self.suspicious = std::mem::take(&mut self.has_hung);
        let (exchange, queue) = (
            shared.topology.control_exchange(),
            shared.topology.reply_queue(),
        );
        within(limit, declare::exchange(&subscriber.connection, &exchange)).await?;
        self.declare(&subscriber, &queue).await?;
        let replies = within(limit, subscriber.consume_freely(&queue)).await?;

        let mut started = Vec::new();
        let (outbox, outgoing) = mpsc::channel(QUEUED_MESSAGES);
        // One step, so that no subscription slips in between the check and going online.
        let go_online = |state: &mut State| {
            state.outbox = (state.edits_applied == state.edits).then(|| outbox.clone());
            if state.outbox.is_some() {
                state.condition = Some(host.to_string());
            }
            state.outbox.is_some()
        };
        loop {
            started.extend(self.reconcile(&subscriber).await?);
            if shared.state.send_if_modified(go_online) {
                break;
            }
        }
        self.suspicious = false;
        tracing::info!("connected to the message broker at {host}");
        if let Ok(announcement) = announcement {
            announcement.send(Event::Connected);
        }
        tokio::select! {
            end = receive_replies(&shared, replies) => end,
            end = publish(&shared, &publisher, outgoing) => end,
            end = publisher.watch(|reason| note_alarm(&shared, host, reason)) => end,
            end = self.follow_subscriptions(&subscriber, started) => end,
        }
    }

    async fn declare(&mut self, subscriber: &Subscriber, queue: &Queue) -> Result<(), Fault> {
        let declaring = declare::queue(&subscriber.connection, queue, self.suspicious);
        self.notice_hang(declaring).await
    }

    async fn notice_hang<T>(
        &mut self,
        declaring: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let outcome = within(self.shared.options.connect_timeout, declaring).await;
        self.has_hung = !self.suspicious && matches!(outcome, Err(Fault::Timeout(_)));
        outcome
    }

    /// Returns how many fanouts wait in it. They cannot be had again, so it is given up only when
    /// it hangs for the whole time, on the connection after a hang.
    async fn declare_lasting(
        &mut self,
        subscriber: &Subscriber,
        source: &Source,
    ) -> Result<u32, Fault> {
        let (connection, queue) = (&subscriber.connection, self.shared.queue(source));
        let backlog = match self.notice_hang(declare::backlog(connection, &queue)).await {
            Err(Fault::Timeout(_)) if self.suspicious && queue.is_classic() => {
                let deleting = async { Ok(declare::delete_unless_used(connection, &queue).await?) };
                self.notice_hang(deleting).await?;
                None
            }
            outcome => outcome?,
        };
        match (backlog, self.followed.insert(source.clone())) {
            (Some(_), _) => {}
            (None, true) => _ = self.missed.insert(source.topic.clone()),
            (None, false) => tracing::warn!(
                "the message broker has lost queue {}, and whatever was sent to it meanwhile",
                queue.name
            ),
        }
        self.notice_hang(declare::queue(connection, &queue, false))
            .await?;
        Ok(backlog.unwrap_or(0))
    }

    async fn follow_subscriptions(
        &mut self,
        subscriber: &Subscriber,
        mut started: Vec<(Source, Consumer)>,
    ) -> Result<Infallible, Fault> {
        let mut state = self.shared.state.subscribe();
        let mut feeds = JoinSet::new();
        let interval = self.shared.options.rebind_interval;
        let next_rebind = || Instant::now() + interval.mul_f64(1.0 - fastrand::f64() / 2.0);
        let mut rebind_at = next_rebind();
        loop {
            started.extend(self.reconcile(subscriber).await?);
            while let Some(topic) = self.missed.first().cloned() {
                self.inbox.events.send(Event::Missed(topic)).await.ok();
                self.missed.pop_first();
            }
            for (source, consumer) in started.drain(..) {
                let inbox = self.inbox.clone();
                feeds.spawn(async move {
                    let tag = consumer.tag();
                    let Err(fault) = inbox.feed(&source, consumer).await;
                    (tag, fault)
                });
            }
            tokio::select! {
                _ = state.changed() => {}
                () = sleep_until(rebind_at) => {
                    self.bind_again(subscriber).await?;
                    rebind_at = next_rebind();
                }
                Some(Ok((tag, fault))) = feeds.join_next() => {
                    // A consumer that we cancelled ourselves is no longer listed.
                    if self.consumers.values().any(|live| *live == tag) {
                        return Err(fault);
                    }
                }
            }
        }
    }

    async fn bind_again(&self, subscriber: &Subscriber) -> Result<(), Fault> {
        let queues = Vec::from_iter(self.consumers.keys().map(|it| self.shared.queue(it)));
        let limit = self.shared.options.connect_timeout;
        // Connecting anew would only add to a slow broker's work.
        (timeout(limit, subscriber.bind_again(&queues)).await).unwrap_or(Ok(()))
    }

    /// Stops the consumers that are not wanted, and returns those that it starts.
    async fn reconcile(
        &mut self,
        subscriber: &Subscriber,
    ) -> Result<Vec<(Source, Consumer)>, Fault> {
        let shared = self.shared.clone();
        let limit = shared.options.connect_timeout;
        let (wanted, edits) = {
            let state = shared.state.borrow();
            (state.wanted.clone(), state.edits)
        };
        let unwanted = (self.consumers).extract_if(.., |source, _| !wanted.contains(source));
        for (_, tag) in Vec::from_iter(unwanted) {
            within(limit, subscriber.cancel(&tag)).await?;
        }
        for source in &self.owned - &wanted {
            within(limit, subscriber.delete_queue(&shared.queue(&source).name)).await?;
            self.owned.remove(&source);
        }
        self.followed.retain(|source| wanted.contains(source));
        self.inbox.forget_all_but(&wanted);
        let mut started = Vec::new();
        for source in wanted {
            if self.consumers.contains_key(&source) {
                continue;
            }
            let queue = shared.queue(&source);
            let is_lasting = source.route == Route::LastingFanout;
            if !is_lasting && queue.is_ours_alone() && !self.owned.contains(&source) {
                // What waited there for a process that crashed is older than anything that we will pull.
                if shared.options.queues.stable_name.is_some() {
                    within(limit, subscriber.delete_queue(&queue.name)).await?;
                }
                self.owned.insert(source.clone());
            }
            let mut backlog = 0;
            if is_lasting {
                backlog = self.declare_lasting(subscriber, &source).await?;
            } else {
                self.declare(subscriber, &queue).await?;
            }
            let mut consumer = within(limit, subscriber.consume(&queue)).await?;
            consumer.backlog = backlog;
            self.consumers.insert(source.clone(), consumer.tag());
            started.push((source, consumer));
        }
        (shared.state).send_if_modified(|state| replace(&mut state.edits_applied, edits) != edits);
        Ok(started)
    }

    /// Until they expire, fanout queues would keep a copy of all that is sent.
    async fn leave(&self) -> Result<(), Fault> {
        let Some(subscriber) = &self.subscriber else {
            return Ok(());
        };
        let fanouts = self.owned.iter().map(|source| self.shared.queue(source));
        let queues = Vec::from_iter(fanouts.chain([self.shared.topology.reply_queue()]));
        try_join_all(
            queues
                .iter()
                .map(|queue| subscriber.delete_queue(&queue.name)),
        )
        .await?;
        if let Some(publisher) = &self.publisher {
            publisher.close().await?;
        }
        socket::close(&subscriber.connection).await
    }
}

fn note_alarm(shared: &Shared, host: &Host, reason: Option<&str>) {
    let condition = match reason {
        Some(reason) => {
            tracing::warn!(
                "the message broker at {host} takes no messages: {reason}; \
                 calls wait or time out until its alarm is cleared"
            );
            format!("{host} takes no messages: {reason}")
        }
        None => {
            tracing::info!("the message broker at {host} takes messages again");
            host.to_string()
        }
    };
    (shared.state).send_modify(|state| state.condition = Some(condition));
}

async fn receive_replies(shared: &Shared, mut replies: Consumer) -> Result<Infallible, Fault> {
    loop {
        match envelope::decode_reply(&replies.next().await?.data) {
            Ok(reply) => shared.calls.answer(reply),
            Err(cause) => tracing::warn!("dropping a reply: {cause}"),
        }
        // lapin's streams never yield to other tasks while they have something.
        tokio::task::coop::consume_budget().await;
    }
}

async fn publish(
    shared: &Shared,
    publisher: &Publisher,
    mut outgoing: mpsc::Receiver<Publication>,
) -> Result<Infallible, Fault> {
    let mut unconfirmed = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(message) = outgoing.recv(), if unconfirmed.len() < UNCONFIRMED_MESSAGES => {
                unconfirmed.push(publish_one(shared, publisher, message));
            }
            Some(outcome) = unconfirmed.next() => outcome?,
            else => return std::future::pending().await,
        }
    }
}

async fn publish_one(
    shared: &Shared,
    publisher: &Publisher,
    mut message: Publication,
) -> Result<(), Fault> {
    let confirm = message.confirm.take();
    if confirm.as_ref().is_some_and(|confirm| confirm.is_closed()) {
        return Ok(());
    }
    let confirmation = publisher.publish(message).await?;
    if let Some((call_id, topic)) = confirmation.returned {
        shared.calls.fail(&call_id, Error::NoServer(topic));
    }
    if let Some(confirm) = confirm {
        let outcome = if confirmation.accepted {
            Ok(())
        } else {
            Err(Error::Refused)
        };
        confirm.send(outcome).ok();
    }
    Ok(())
}

async fn within<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    timeout(limit, step).await?
}
