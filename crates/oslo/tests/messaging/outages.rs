//! While it is not.

use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use lab::Broker;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use oslo::messaging::{Call, Error, Event, Listen, Options};
use serde_json::json;
use tokio::time::timeout;

use crate::support::{Peer, call, complaint, connect, options, queues, request};

pub async fn a_deleted_queue_is_a_disconnection(broker: &Broker) {
    let (bus, mut events) = connect(options(broker)).await;
    bus.subscribe("deleted", Listen::All).await.unwrap();
    broker.ctl(&["delete_queue", "deleted.rust"]).unwrap();
    events.disconnected().await;
    events.connected().await;
    bus.cast(request("deleted.rust", "again", json!({})))
        .await
        .unwrap();
    assert_eq!(events.request().await.method, "again");
}

pub async fn a_deleted_exchange_or_binding_is_made_again(broker: &Broker) {
    let (bus, mut events) = connect(Options {
        rebind_interval: Duration::from_millis(200),
        ..options(broker)
    })
    .await;
    bus.subscribe("deaf", Listen::All).await.unwrap();
    let url = broker.url().replace("rabbit:", "amqp:") + "%2f";
    let other = lapin::Connection::connect(&url, <_>::default());
    let other = other.await.unwrap();
    let channel = other.create_channel().await.unwrap();

    let exchange = Options::default().control_exchange;
    let [queue, exchange, key] = ["deaf.rust", &exchange, "deaf.rust"].map(Into::into);
    (channel
        .queue_unbind(queue, exchange, key, <_>::default())
        .await)
        .unwrap();
    let mut heard = None;
    while heard.is_none() {
        bus.cast(request("deaf.rust", "again", json!({})))
            .await
            .ok();
        heard = timeout(Duration::from_millis(100), events.request())
            .await
            .ok();
    }

    (channel
        .exchange_delete("deaf_fanout".into(), <_>::default())
        .await)
        .unwrap();
    while !matches!(events.next().await, Event::Disconnected) {}
    events.connected().await;
    let mut peer = Peer::start(broker);
    peer.cast(json!({"topic": "deaf", "fanout": true}), 1).await;
    while events.request().await.method != "count" {}
}

pub async fn fanouts_sent_during_a_gap_arrive_after_it(broker: &Broker) {
    let (bus, mut events) = connect(options(broker)).await;
    bus.subscribe("kept", Listen::FanoutOnly).await.unwrap();
    bus.subscribe("dropped", Listen::FanoutOnly).await.unwrap();
    broker.ctl(&["close_all_connections", "a test"]).unwrap();
    events.disconnected().await;
    bus.unsubscribe("dropped").await;

    // Blocking this thread keeps the bus from reconnecting meanwhile.
    let mut peer = Peer::start(broker);
    peer.send(
        "cast",
        json!({"target": {"topic": "kept", "fanout": true}, "count": 1}),
    );
    let is_waiting = |line: &String| line.starts_with("kept_fanout_") && line.ends_with(" 1 0");
    lab::wait_until("the fanout to be queued", || {
        Ok(queues(broker, &["messages", "consumers"])
            .iter()
            .any(is_waiting))
    })
    .unwrap();

    events.connected().await;
    assert_eq!(events.request().await.topic, "kept");
    assert!(
        !queues(broker, &[])
            .iter()
            .any(|name| name.starts_with("dropped"))
    );
}

pub async fn queues_drain_during_an_alarm(broker: &Broker) {
    const BACKLOG: usize = 200;
    let (bus, mut events) = connect(options(broker)).await;
    bus.subscribe("alarmed", Listen::All).await.unwrap();
    for _ in 0..BACKLOG {
        bus.cast(request("alarmed", "early", json!({})))
            .await
            .unwrap();
    }
    let (leaving, _events) = connect(options(broker)).await;
    leaving.subscribe("left", Listen::FanoutOnly).await.unwrap();

    let alarm = Alarm::raise(broker);
    let late = tokio::spawn({
        let bus = bus.clone();
        // More than the broker's socket takes, so that its window shuts.
        let args = json!({"padding": " ".repeat(8 << 20)});
        async move { bus.cast(request("alarmed", "late", args)).await }
    });
    let hasty = Call {
        timeout: Some(Duration::from_secs(1)),
        ..request("nobody", "m", json!({}))
    };
    assert_eq!(leaving.cast(hasty).await, Err(Error::Timeout));
    for number in 0..BACKLOG {
        let cast = timeout(lab::PATIENCE, events.request()).await;
        assert!(cast.is_ok(), "the queue stopped draining at {number}");
    }
    complaint(&bus, "low on memory").await;
    leaving.shutdown().await;
    let listing = queues(broker, &[]);
    assert!(!listing.iter().any(|name| name.starts_with("left_")));

    // For longer than it takes to notice a cut, which neither an alarm nor a slow broker is.
    let frozen = Frozen::new(broker);
    let event = timeout(Duration::from_secs(12), events.next()).await;
    assert!(event.is_err(), "{event:?}");
    drop((frozen, alarm));
    assert_eq!(late.await.unwrap(), Ok(()));
    assert_eq!(events.request().await.method, "late");
    assert_eq!(bus.condition(), Some(broker.address().to_string()));
}

pub async fn the_loss_of_either_connection_is_a_disconnection(broker: &Broker) {
    let (bus, mut events) = connect(Options {
        host: "halved".into(),
        ..options(broker)
    })
    .await;
    bus.subscribe("halved", Listen::All).await.unwrap();
    for purpose in ["publishing", "consuming"] {
        let name = format!("halved:{} {purpose}", std::process::id());
        let close = format!(
            r#"[ok] = [rabbit_networking:close_connection(Pid, "a test")
                || Pid <- rabbit_networking:local_connections(),
                   [{{_, Said}}] <- [catch rabbit_reader:info(Pid, [client_properties])],
                   lists:member({{<<"connection_name">>, longstr, <<"{name}">>}}, Said)]."#
        );
        broker.ctl(&["eval", &close]).unwrap();
        events.disconnected().await;
        events.connected().await;
        bus.cast(request("halved", purpose, json!({})))
            .await
            .unwrap();
        assert_eq!(events.request().await.method, purpose);
    }
}

pub async fn silent_and_refusing_hosts_are_passed_over(broker: &Broker) {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (silent, real) = (
        silent.local_addr().unwrap(),
        format!("127.0.0.1:{}", broker.port()),
    );
    let url = format!("rabbit://guest:guest@{silent},guest:wrong@{real},guest:guest@{real}/");
    let url = url.parse().unwrap();
    let options = Options {
        url,
        connect_timeout: Duration::from_secs(2),
        ..options(broker)
    };
    // The order of hosts is random, but after a loss the other two come first.
    let (_bus, mut events) = connect(options).await;
    broker.ctl(&["close_all_connections", "a test"]).unwrap();
    events.disconnected().await;
    events.connected().await;
}

pub async fn a_frozen_broker_is_left_without_a_trace(broker: &Broker) {
    let before = amqp_threads();
    let heartbeat_timeout = Duration::from_secs(2);
    let (wary, mut events) = connect(Options {
        heartbeat_timeout,
        ..options(broker)
    })
    .await;
    let (trusting, _events) = connect(options(broker)).await;
    trusting.subscribe("frozen", Listen::All).await.unwrap();
    assert_eq!(
        amqp_threads()
            .iter()
            .filter(|id| !before.contains(id))
            .count(),
        4
    );

    let _frozen = Frozen::new(broker);
    let unanswered = call(&wary, request("frozen", "m", json!({}))).await;
    assert_eq!(unanswered, Err(Error::Disconnected));
    events.disconnected().await;
    wary.shutdown().await;
    trusting.shutdown().await;
    while amqp_threads().iter().any(|id| !before.contains(id)) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn everything_returns_after_a_broker_crash(broker: &Broker) {
    let (bus, mut events) = connect(options(broker)).await;
    bus.subscribe("old", Listen::All).await.unwrap();
    let crash = async {
        events.request().await;
        broker.kill();
    };
    let (unanswered, ()) = tokio::join!(call(&bus, request("old", "m", json!({}))), crash);
    assert_eq!(unanswered, Err(Error::Disconnected));
    events.disconnected().await;
    assert_eq!(
        bus.cast(request("old", "m", json!({}))).await,
        Err(Error::Disconnected)
    );
    assert_eq!(
        bus.subscribe("new", Listen::FanoutOnly).await,
        Err(Error::Disconnected)
    );

    // Long enough for several attempts to be refused.
    tokio::time::sleep(Duration::from_millis(600)).await;
    broker.start().unwrap();
    events.connected().await;
    let mut peer = Peer::start(broker);
    for topic in ["old", "new"] {
        peer.cast(json!({"topic": topic, "fanout": true}), 1).await;
        assert_eq!(events.request().await.topic, topic);
    }
    peer.serve("back", "one").await;
    assert_eq!(
        call(&bus, request("back", "echo", json!({"value": 1}))).await,
        Ok(json!(1))
    );
}

/// The ids of this process's threads that each serve a connection.
fn amqp_threads() -> Vec<std::ffi::OsString> {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let name = |thread: &fs::DirEntry| fs::read_to_string(thread.path().join("comm"));
    let ours = threads.filter(|thread| name(thread).is_ok_and(|name| name.starts_with("lapin")));
    ours.map(|thread| thread.file_name()).collect()
}

/// While it lasts, the broker stops reading any connection that publishes.
struct Alarm<'a>(&'a Broker);

impl<'a> Alarm<'a> {
    fn raise(broker: &'a Broker) -> Self {
        let alarm = Self(broker);
        (broker.ctl(&["set_vm_memory_high_watermark", "absolute", "1"])).unwrap();
        lab::wait_until("the alarm", || {
            let alarms = broker.ctl(&["eval", "rabbit_alarm:get_alarms()."])?;
            Ok(alarms.contains("memory"))
        })
        .unwrap();
        alarm
    }
}

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        self.0.ctl(&["set_vm_memory_high_watermark", "0.4"]).ok();
    }
}

struct Frozen(Pid);

impl Frozen {
    fn new(broker: &Broker) -> Self {
        let pid = Pid::from_raw(broker.pid().unwrap().try_into().unwrap());
        kill(pid, Signal::SIGSTOP).unwrap();
        Self(pid)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        kill(self.0, Signal::SIGCONT).ok();
    }
}
