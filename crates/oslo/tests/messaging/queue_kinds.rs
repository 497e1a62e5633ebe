//! Durable, quorum and stream queues, each in a virtual host of its own.

use std::time::Duration;

use lab::Broker;
use oslo::messaging::{Bus, Event, Failure, Listen, Options, Queues, QuorumLimits, Route};
use serde_json::json;
use tokio::time::timeout;

use crate::support::{
    Events, Peer, add_site, call, complaint, connect, options, queues_in, request,
};

const QUORUM: &str = "rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true";
const STREAMS: &str = "rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true\
&rabbit_stream_fanout=true&rabbit_qos_prefetch_count=1";

pub fn quorum() -> Queues {
    Queues {
        quorum: true,
        transient_quorum: true,
        ..Queues::default()
    }
}

fn streams() -> Queues {
    Queues {
        stream_fanout: true,
        ..quorum()
    }
}

/// Our options for a new virtual host, and a peer in it with the options of `query`.
fn site(broker: &Broker, vhost: &str, queues: Queues, query: &str) -> (Options, Peer) {
    add_site(broker, vhost, "p@ss:w,o?rd%");
    let url = format!(
        "rabbit://{vhost}:p%40ss%3Aw%2Co%3Frd%25@127.0.0.1:{}/{vhost}",
        broker.port()
    );
    let options = Options {
        url: url.parse().unwrap(),
        queues,
        ..options(broker)
    };
    (options, Peer::at(&format!("{url}?{query}")))
}

/// The queues of the topic `agent`.
fn listing(broker: &Broker, vhost: &str, columns: &[&str]) -> Vec<String> {
    let mut listing = queues_in(broker, vhost, columns);
    listing.retain(|line| line.starts_with("agent"));
    listing.sort();
    listing
}

pub async fn each_kind_agrees_with_oslo_messaging(broker: &Broker) {
    let durable = Queues {
        durable: true,
        ..Queues::default()
    };
    let limited = Queues {
        quorum_limits: QuorumLimits {
            deliveries: 5,
            messages_in_memory: 100,
            bytes_in_memory: 1 << 20,
        },
        ..quorum()
    };
    let limits = format!(
        "{QUORUM}&rabbit_quorum_delivery_limit=5&rabbit_quorum_max_memory_length=100\
         &rabbit_quorum_max_memory_bytes=1048576"
    );
    let mirrored = Queues {
        mirrored: true,
        auto_delete: true,
        ..Queues::default()
    };
    let mirroring = "rabbit_ha_queues=true&amqp_auto_delete=true";
    // The types and durability of the topic's, the host's and the fanout's queue; and how many stay.
    let kinds = [
        (
            "durable",
            durable,
            "amqp_durable_queues=true",
            ["classic true", "classic true", "classic false"],
            2,
        ),
        ("mirrored", mirrored, mirroring, ["classic false"; 3], 0),
        ("quorum", limited, &limits, ["quorum true"; 3], 2),
        (
            "streams",
            streams(),
            STREAMS,
            ["quorum true", "quorum true", "stream true"],
            3,
        ),
    ];
    for (vhost, queues, query, wanted, lasting) in kinds {
        let (options, mut peer) = site(broker, vhost, queues, query);
        peer.serve("server", "one").await;
        let (bus, mut events) = connect(options.clone()).await;
        bus.subscribe("agent", Listen::All).await.unwrap();
        let echo = request("server", "echo", json!({"value": vhost}));
        assert_eq!(call(&bus, echo).await, Ok(json!(vhost)));
        for (target, route) in [
            (json!({"topic": "agent"}), Route::Topic),
            (json!({"topic": "agent", "server": "rust"}), Route::Host),
            (json!({"topic": "agent", "fanout": true}), Route::Fanout),
        ] {
            // More than are prefetched, so that a missing acknowledgement would stall the queue.
            peer.cast(target, 40).await;
            for _ in 0..40 {
                assert_eq!(events.request().await.route, route, "{vhost}");
            }
        }
        peer.send("call", json!({"target": {"topic": "agent"}, "method": "m"}));
        bus.reply(&events.request().await, Ok::<_, Failure>(json!(7)));
        assert_eq!(peer.read().await, json!(7));

        let found = listing(broker, vhost, &["type", "durable"]);
        let found = found.iter().map(|line| line.split_once(' ').unwrap().1);
        assert_eq!(Vec::from_iter(found), wanted);
        bus.shutdown().await;
        lab::wait_until(&format!("our queues in {vhost} to go"), || {
            Ok(listing(broker, vhost, &[]).len() == lasting)
        })
        .unwrap();

        // The broker refuses a declaration that differs from the one before, whoever made that.
        peer.serve("agent", "rust").await;
        let (bus, _events) = connect(options).await;
        bus.subscribe("agent", Listen::All).await.unwrap();
        bus.shutdown().await;
    }
}

pub async fn a_disagreement_names_the_option(broker: &Broker) {
    let (options, mut peer) = site(broker, "disputed", streams(), STREAMS);
    peer.serve("agent", "rust").await;
    let with = |queues| Options {
        queues,
        ..options.clone()
    };
    let durable = Queues {
        durable: true,
        ..Queues::default()
    };
    let lasting_fanouts = Options {
        transient_queues_ttl: Duration::from_secs(7),
        ..options.clone()
    };
    for (options, listen, option) in [
        (
            with(Queues::default()),
            Listen::All,
            "amqp_durable_queues and rabbit_quorum_queue",
        ),
        (
            with(durable.clone()),
            Listen::All,
            "] rabbit_quorum_queue as on",
        ),
        (
            with(durable),
            Listen::FanoutOnly,
            "] rabbit_transient_quorum_queue as on",
        ),
        (
            lasting_fanouts,
            Listen::FanoutOnly,
            "rabbit_transient_queues_ttl",
        ),
    ] {
        let (bus, _events) = Bus::start(options);
        bus.subscribe("agent", listen).await.unwrap_err();
        let said = complaint(&bus, option).await;
        assert!(!said.contains("p@ss") && !said.contains("p%40ss"), "{said}");
        bus.shutdown().await;
    }
}

/// The last of the tests, since it resets the broker.
pub async fn a_stream_is_heard_from_its_end_whatever_became_of_it(broker: &Broker) {
    let options = Options {
        queues: streams(),
        ..options(broker)
    };
    let mut peer = Peer::at(&format!("{}?{STREAMS}", broker.url()));
    let everyone = json!({"topic": "streamed", "fanout": true});
    let (earlier, _events) = connect(options.clone()).await;
    (earlier.subscribe("streamed", Listen::FanoutOnly).await).unwrap();
    peer.cast(everyone.clone(), 2).await;
    earlier.shutdown().await;

    let (bus, mut events) = connect(options).await;
    bus.subscribe("streamed", Listen::FanoutOnly).await.unwrap();
    // The first cast is sent as soon as the application would begin to pull what it has missed.
    let mut hears_all_after = async |what: &str, events: &mut Events| {
        peer.cast(everyone.clone(), 5).await;
        for number in 0..5 {
            let cast = timeout(lab::PATIENCE, events.request()).await;
            let cast = cast.unwrap_or_else(|_| panic!("deaf after {what}"));
            let wanted = format!(r#"{{"number": {number}}}"#);
            assert_eq!(cast.args.get(), wanted, "after {what}");
        }
    };
    hears_all_after("the start", &mut events).await;

    broker.ctl(&["close_all_connections", "a test"]).unwrap();
    events.disconnected().await;
    events.connected().await;
    hears_all_after("a lost connection", &mut events).await;

    broker.ctl(&["delete_queue", "streamed_fanout"]).unwrap();
    events.disconnected().await;
    events.connected().await;
    hears_all_after("a deletion", &mut events).await;

    for step in ["stop_app", "reset", "start_app"] {
        broker.ctl(&[step]).unwrap();
    }
    events.disconnected().await;
    events.connected().await;
    hears_all_after("a reset", &mut events).await;
}

pub async fn stable_names_leave_nothing_behind_after_a_crash(broker: &Broker) {
    let queues = Queues {
        stable_name: Some("host:agent:ferrule".into()),
        ..quorum()
    };
    let (options, mut peer) = site(broker, "stable", queues, QUORUM);
    let everyone = json!({"topic": "agent", "fanout": true});
    let crashing = options.clone();
    // A runtime that is dropped ends its bus without a goodbye.
    let crash = move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().unwrap();
        let (bus, _events) = runtime.block_on(connect(crashing));
        (runtime.block_on(bus.subscribe("agent", Listen::FanoutOnly))).unwrap();
    };
    std::thread::spawn(crash).join().unwrap();
    peer.cast(everyone.clone(), 5).await;
    let name = ["agent_fanout_host:agent:ferrule"];
    assert_eq!(listing(broker, "stable", &[]), name);

    let (bus, mut events) = connect(options).await;
    bus.subscribe("agent", Listen::FanoutOnly).await.unwrap();
    for _ in 0..2 {
        peer.cast(everyone.clone(), 1).await;
        assert_eq!(events.request().await.args.get(), r#"{"number": 0}"#);
    }
    assert_eq!(listing(broker, "stable", &[]), name);
    bus.shutdown().await;
    lab::wait_until("every queue to go", || {
        Ok(queues_in(broker, "stable", &[]).is_empty())
    })
    .unwrap();
}

pub async fn a_lasting_queue_keeps_fanouts_for_the_next_process(broker: &Broker) {
    for (vhost, queues, query) in [
        ("lasting", Queues::default(), ""),
        ("lasting_streams", streams(), STREAMS),
    ] {
        let (options, mut peer) = site(broker, vhost, queues, query);
        let everyone = json!({"topic": "agent", "fanout": true});
        let (first, mut events) = connect(options.clone()).await;
        first.subscribe("agent", Listen::Lasting).await.unwrap();
        let event = events.next().await;
        assert!(
            matches!(&event, Event::Missed(it) if it == "agent"),
            "{event:?}"
        );
        first.shutdown().await;

        // More than are prefetched.
        peer.cast(everyone.clone(), 40).await;
        let (next, mut events) = connect(options).await;
        next.subscribe("agent", Listen::Lasting).await.unwrap();
        for number in 0..40 {
            let request = events.request().await;
            assert_eq!(request.args.get(), format!(r#"{{"number": {number}}}"#));
            assert!(request.is_late, "{vhost}");
        }
        peer.cast(everyone.clone(), 1).await;
        assert!(!events.request().await.is_late, "{vhost}");

        // A queue that is lost under a running process is made anew, as any other.
        let name = "agent_fanout_ferrule:rust";
        broker.ctl(&["delete_queue", "-p", vhost, name]).unwrap();
        events.disconnected().await;
        events.connected().await;
        peer.cast(everyone, 1).await;
        assert!(!events.request().await.is_late, "{vhost}");
        next.shutdown().await;
    }
}

pub async fn a_slow_lasting_queue_is_not_given_up(broker: &Broker) {
    let (options, mut peer) = site(broker, "slow", Queues::default(), "");
    let (first, _events) = connect(options.clone()).await;
    first.subscribe("agent", Listen::Lasting).await.unwrap();
    first.shutdown().await;
    peer.cast(json!({"topic": "agent", "fanout": true}), 1)
        .await;
    let queue_process = |action: &str| {
        let name = r#"rabbit_misc:r(<<"slow">>, queue, <<"agent_fanout_ferrule:rust">>)"#;
        let code = format!(
            "{{ok, Q}} = rabbit_amqqueue:lookup({name}), sys:{action}(amqqueue:get_pid(Q))."
        );
        broker.ctl(&["eval", &code]).unwrap();
    };

    queue_process("suspend");
    let (next, mut events) = connect(options).await;
    next.subscribe("agent", Listen::Lasting).await.unwrap_err();
    events.disconnected().await;
    // Longer than any other queue is given after a hang.
    tokio::time::sleep(Duration::from_secs(1)).await;
    queue_process("resume");
    events.connected().await;
    assert!(events.request().await.is_late);
    next.shutdown().await;
}
