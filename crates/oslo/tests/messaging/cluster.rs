//! Failover between the nodes of a real cluster.

use lab::Broker;
use oslo::messaging::{Event, Listen, Options, Queues};
use serde_json::json;
use tokio::time::timeout;

use crate::queue_kinds::quorum;
use crate::support::{Peer, call, connect, options, request};

pub async fn the_bus_moves_to_another_node(_: &Broker) {
    let nodes = Broker::cluster().unwrap();
    let address = |node: &Broker| format!("127.0.0.1:{}", node.port());
    let hosts = nodes
        .each_ref()
        .map(|node| format!("guest:guest@{}", address(node)));
    let replicated = "rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true";
    let mut killed: Option<&Broker> = None;
    for (vhost, queues, query) in [
        ("classic", Queues::default(), ""),
        ("quorum", quorum(), replicated),
    ] {
        if let Some(node) = killed {
            node.start().unwrap();
        }
        nodes[0].add_virtual_host(vhost, "guest").unwrap();
        let url = format!("rabbit://{}/{vhost}", hosts.join(","));
        let (bus, mut events) = connect(Options {
            url: url.parse().unwrap(),
            queues,
            ..options(&nodes[0])
        })
        .await;
        bus.subscribe("agent", Listen::All).await.unwrap();
        bus.subscribe("taps", Listen::Lasting).await.unwrap();
        assert!(matches!(events.next().await, Event::Missed(_)));
        let is_ours = |node: &&Broker| bus.condition() == Some(address(node));
        let ours = nodes.iter().find(is_ours).unwrap();
        let other = nodes.iter().find(|node| !is_ours(node)).unwrap();
        let mut peer = Peer::at(&format!("{}{vhost}?{query}", other.url()));
        peer.serve("server", "one").await;

        ours.kill();
        events.disconnected().await;
        let outcome = timeout(lab::PATIENCE, events.connected()).await;
        assert!(outcome.is_ok(), "{vhost}: {:?}", bus.condition());
        let echo = request("server", "echo", json!({"value": 1}));
        assert_eq!(call(&bus, echo).await, Ok(json!(1)), "{vhost}");
        for target in [
            json!({"topic": "agent", "fanout": true}),
            json!({"topic": "taps", "fanout": true}),
            json!({"topic": "agent", "server": "rust"}),
        ] {
            let sent = timeout(lab::PATIENCE, peer.cast(target.clone(), 1)).await;
            assert!(sent.is_ok(), "{vhost}: the peer cannot send to {target}");
            let request = timeout(lab::PATIENCE, events.request()).await;
            let method = request.map(|request| request.method);
            assert_eq!(method.as_deref(), Ok("count"), "{vhost}: {target}");
        }
        bus.shutdown().await;
        killed = Some(ours);
    }
}
