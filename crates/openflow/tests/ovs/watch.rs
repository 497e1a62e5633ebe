//! Flow monitors.

use openflow::{Action, Flow, FlowEvent, FlowWatch, InstalledFlow, Match, OfPort};

use super::{BRIDGE, Bridge, add_all, delete_all};

async fn next(watch: &mut FlowWatch) -> Option<FlowEvent> {
    let news = tokio::time::timeout(lab::PATIENCE, watch.next()).await;
    news.expect("news of the flows")
}

fn from_port(table: u8, port: u32, actions: impl IntoIterator<Item = Action>) -> Flow {
    Flow::new(table, 7, Match::any().in_port(OfPort(port)), actions)
}

fn changed(flow: Flow, cookie: u64, idle_timeout: u16, hard_timeout: u16) -> Option<FlowEvent> {
    Some(FlowEvent::Changed(InstalledFlow {
        flow,
        cookie,
        idle_timeout,
        hard_timeout,
    }))
}

#[tokio::test]
async fn only_the_changes_of_others_are_news() {
    let (bridge, switch) = Bridge::connected().await;
    bridge.load("OpenFlow14", ["table=9 actions=drop"]);
    let mut watch = switch.watch_flows().await.unwrap();
    let own: Vec<_> = (1..5000).map(|port| from_port(1, port, [])).collect();
    switch.commit(&add_all(&own)).await.unwrap();
    switch.commit(&add_all(&own)).await.unwrap();
    switch.commit(&delete_all(&own)).await.unwrap();

    let key = "table=3,priority=7,in_port=5";
    let to = |port| from_port(3, 5, [Action::Output(OfPort(port))]);
    for (command, expected) in [
        (
            format!("add {key},cookie=9,idle_timeout=900,hard_timeout=800 actions=1"),
            changed(to(1), 9, 900, 800),
        ),
        (
            format!("modify_strict {key},cookie=9 actions=2"),
            changed(to(2), 9, 900, 800),
        ),
        (format!("delete_strict {key}"), changed(to(2), 9, 900, 800)),
        (
            format!("add {key},hard_timeout=1 actions=3"),
            changed(to(3), 0, 0, 1),
        ),
    ] {
        bridge.load("OpenFlow10", [&command]);
        assert_eq!(next(&mut watch).await, expected, "{command}");
    }
    assert_eq!(next(&mut watch).await, changed(to(3), 0, 0, 1), "expiry");

    bridge.vsctl(&format!(
        "add-port {BRIDGE} p -- set Interface p type=dummy"
    ));
    bridge.load(
        "OpenFlow14",
        ["actions=learn(table=4,priority=7,in_port=5)"],
    );
    next(&mut watch).await;
    let packet = "eth(src=02:00:00:00:00:01,dst=02:00:00:00:00:02),eth_type(0x1234)";
    let receive = ["netdev-dummy/receive", "p", packet];
    bridge.ovs.appctl(&receive).unwrap();
    let learned = changed(from_port(4, 5, []), 0, 0, 0);
    assert_eq!(next(&mut watch).await, learned);

    switch.close();
    assert_eq!(next(&mut watch).await, None);
}

#[tokio::test]
async fn a_flood_of_changes_is_one_miss_and_the_news_goes_on() {
    let (bridge, switch) = Bridge::connected().await;
    let mut watch = switch.watch_flows().await.unwrap();
    // Nothing reads the socket while this thread is blocked, so the switch has to pause.
    let actions = vec!["output:1"; 1000].join(",");
    let flood = (1..1000).map(|port| format!("table=1,in_port={port} actions={actions}"));
    bridge.load("OpenFlow14", flood);
    // The socket's buffers can grow during a pause, which ends it, so there may be several.
    let count = |event| {
        bridge
            .ovs
            .appctl(&["coverage/read-counter", event])
            .unwrap()
    };
    assert_ne!(count("ofmonitor_pause").trim(), "0");
    loop {
        let has_caught_up = count("ofmonitor_pause") == count("ofmonitor_resume");
        // This is answered after all that the switch has queued.
        switch.dump_meters().await.unwrap();
        if has_caught_up {
            break;
        }
    }
    while next(&mut watch).await.unwrap() != FlowEvent::Missed {}

    bridge.load("OpenFlow14", ["table=3,priority=7,in_port=5 actions=drop"]);
    let expected = changed(from_port(3, 5, []), 0, 0, 0);
    assert_eq!(next(&mut watch).await, expected);
}
