//! A bundle is applied whole or not at all.

use std::pin::pin;
use std::task::Poll;

use openflow::{Action, CommitError, Error, Field, Flow, FlowMod, Match, OfPort};

use crate::{BRIDGE, Bridge, add, add_all, assert_holds, delete_all};

fn numbered(count: u32) -> Vec<Flow> {
    let flow = |n| Flow::new(1, 5, Match::any().reg(0, n), [Action::Resubmit(2)]);
    (0..count).map(flow).collect()
}

fn outputs(count: u32) -> Flow {
    let outputs = (1..=count).map(|port| Action::Output(OfPort(port)));
    Flow::new(3, 1, Match::any(), outputs)
}

fn rejection(outcome: Result<(), CommitError>) -> (usize, String) {
    match outcome {
        Err(CommitError::Rejected { index, reason }) => (index, reason),
        other => panic!("not rejected: {other:?}"),
    }
}

/// Runs a future until it first waits.
async fn start(mut future: impl Future + Unpin) {
    let poll = std::future::poll_fn(|context| Poll::Ready(pin!(&mut future).poll(context)));
    assert!(poll.await.is_pending());
}

#[tokio::test]
async fn one_bad_change_is_named_and_nothing_is_applied() {
    let (_bridge, switch) = Bridge::connected().await;
    let before = [Flow::new(0, 0, Match::any(), [])];
    switch.commit(&add_all(&before)).await.unwrap();

    let any = Match::any;
    let no_protocol = any().exact(Field::TcpDst, 22);
    let no_clause = Action::Conjunction {
        id: 1,
        clause: 0,
        clauses: 2,
    };
    for (flow, words) in [
        (Flow::new(0, 1, no_protocol, []), "lacks its prerequisite"),
        (Flow::new(0, 1, any(), [Action::PopVlan]), "needs a header"),
        (
            Flow::new(9, 1, any(), [Action::GotoTable(9)]),
            "later table",
        ),
        (Flow::new(0, 1, any(), [no_clause]), "invalid conjunction"),
        (Flow::new(254, 1, any(), []), "not permitted"),
        (Flow::new(0, 1, any().vlan(4096), []), "does not fit"),
        (outputs(4100), "outgrows the 64 KiB"),
    ] {
        let mut changes = [delete_all(&before), add_all(&numbered(1500))].concat();
        changes.insert(1200, add(flow.clone()));
        changes.push(add(flow));
        let (index, reason) = rejection(switch.commit(&changes).await);
        assert!(reason.contains(words), "{reason} should say {words}");
        assert_eq!(index, 1200);
        assert_holds(&switch, &before).await;
    }
    switch.commit(&[]).await.unwrap();
    switch.commit(&delete_all(&before)).await.unwrap();
    assert_holds(&switch, &[]).await;
}

#[tokio::test]
async fn a_change_that_fails_only_on_commit_is_named_too() {
    let (bridge, switch) = Bridge::connected().await;
    bridge.vsctl(&format!(
        "-- --id=@t create Flow_Table flow_limit=10 overflow_policy=refuse \
         -- set Bridge {BRIDGE} flow_tables:1=@t"
    ));
    let (index, reason) = rejection(switch.commit(&add_all(&numbered(20))).await);
    assert_eq!(index, 10);
    assert_eq!(reason, "the table is full (OpenFlow error type 5, code 1)");
    assert_holds(&switch, &[]).await;
}

#[tokio::test]
async fn a_large_bundle_goes_through_even_when_all_of_it_is_refused() {
    let (_bridge, switch) = Bridge::connected().await;
    let bad = add(Flow::new(0, 1, Match::any(), [Action::PopVlan]));
    assert_eq!(rejection(switch.commit(&vec![bad; 100_000]).await).0, 0);

    let mut flows = numbered(100_000);
    // The longest list that fits in a message.
    flows.push(outputs(4090));
    switch.commit(&add_all(&flows)).await.unwrap();
    assert_holds(&switch, &flows).await;
}

#[tokio::test]
async fn the_tail_of_an_expired_bundle_is_not_committed() {
    let (bridge, switch) = Bridge::connected().await;
    bridge.vsctl("set Open_vSwitch . other_config:bundle-idle-timeout=1");
    let changes = add_all(&numbered(2000));
    let mut commit = pin!(switch.commit(&changes));
    start(&mut commit).await;
    bridge.wait_for_log("OFPBFC_TIMEOUT").await;

    let error = commit.await.unwrap_err();
    assert!(matches!(error, CommitError::Failed(_)), "{error}");
    assert!(error.to_string().contains("idle"), "{error}");
    assert!(matches!(switch.closed().await, Error::Refused { .. }));
    assert_eq!(bridge.ovs.flows(BRIDGE).unwrap(), "");
}

#[tokio::test]
async fn an_abandoned_commit_does_not_leak_into_the_next() {
    let (_bridge, switch) = Bridge::connected().await;
    start(pin!(switch.commit(&add_all(&numbered(2000))))).await;

    let wanted = [outputs(2)];
    switch.commit(&add_all(&wanted)).await.unwrap();
    assert_holds(&switch, &wanted).await;
}

#[tokio::test]
async fn changes_apply_in_order_and_deletes_keep_to_their_filter() {
    let (_bridge, switch) = Bridge::connected().await;
    let flow = |table, port| Flow::new(table, 1, Match::any().in_port(OfPort(port)).arp(), []);
    let add = |flow, cookie| FlowMod::Add { flow, cookie };
    let changes = [
        add(flow(1, 1), 7),
        add(flow(1, 2), 7),
        add(flow(1, 3), 0),
        add(flow(2, 1), 7),
        add(flow(2, 3), 0),
        FlowMod::Delete {
            table: Some(1),
            matches: Match::any().in_port(OfPort(1)),
            cookie: None,
        },
        FlowMod::Delete {
            table: None,
            matches: Match::any(),
            cookie: Some(0),
        },
        add(flow(3, 3), 0),
    ];
    switch.commit(&changes).await.unwrap();
    assert_holds(&switch, &[flow(1, 2), flow(2, 1), flow(3, 3)]).await;
}
