//! Packets that flows copy to us.

use openflow::{
    Action, Flow, Match, MembershipFrame, Meter, MeterId, MeterMod, MeterUnit, OfPort, PacketIn,
};

use crate::{BRIDGE, Bridge, add_all, assert_holds};

#[tokio::test]
async fn a_connection_gets_the_packets_for_its_id_alone() {
    let (bridge, switch) = Bridge::connected().await;
    bridge.vsctl(&format!(
        "add-port {BRIDGE} p -- set Interface p type=dummy ofport_request=9"
    ));
    let copy = |vlan, id| Flow::new(0, 1, Match::any().vlan(vlan), [Action::Controller(id)]);
    let flows = [copy(1, 0), copy(2, 8), copy(3, 7)];
    switch.commit(&add_all(&flows)).await.unwrap();
    assert_holds(&switch, &flows).await;
    bridge.load("OpenFlow14", &flows[2..]);
    assert_holds(&switch, &flows).await;

    let (sender, mut packets) = tokio::sync::mpsc::unbounded_channel();
    let handler = move |packet: PacketIn<'_>| {
        let (port, frame) = (packet.fields.get_in_port().unwrap(), packet.frame);
        let vlan = MembershipFrame::read(frame).unwrap().vlan;
        sender.send((port, vlan, frame.len())).unwrap();
    };
    switch.handle_packets(7, handler).await.unwrap();
    for vlan in 1..=3 {
        let payload = "00".repeat(300);
        let frame = format!("0200000000010200000000028100{vlan:04x}88b5{payload}");
        let receive = ["netdev-dummy/receive", "p", &frame];
        bridge.ovs.appctl(&receive).unwrap();
    }
    let first = tokio::time::timeout(lab::PATIENCE, packets.recv()).await;
    assert_eq!(first.unwrap(), Some((OfPort(9), 3, 318)));
}

#[tokio::test]
async fn a_packet_that_is_sent_comes_back_with_its_table_and_registers() {
    let (_bridge, switch) = Bridge::connected().await;
    let copy = Flow::new(82, 1, Match::any(), [Action::Controller(7)]);
    switch.commit(&add_all(&[copy])).await.unwrap();
    let (sender, mut packets) = tokio::sync::mpsc::unbounded_channel();
    let handler = move |packet: PacketIn<'_>| {
        let seen = (
            packet.table,
            packet.fields.get_reg(5),
            packet.frame.to_vec(),
        );
        sender.send(seen).unwrap();
    };
    switch.handle_packets(7, handler).await.unwrap();
    let (actions, frame) = ([Action::set_reg(5, 3), Action::Resubmit(82)], [8; 60]);
    (switch.send_packet(OfPort::LOCAL, &actions, &frame).await).unwrap();
    let first = tokio::time::timeout(lab::PATIENCE, packets.recv()).await;
    assert_eq!(first.unwrap(), Some((82, Some(3), frame.to_vec())));
}

#[tokio::test]
async fn a_temporary_flow_copies_at_its_meters_rate_and_forwards_all() {
    let (bridge, switch) = Bridge::connected().await;
    for number in [1, 2] {
        bridge.vsctl(&format!(
            "add-port {BRIDGE} p{number} -- set Interface p{number} type=dummy ofport_request={number}"
        ));
    }
    // The switch's buckets then never fill again.
    bridge.ovs.appctl(&["time/stop"]).unwrap();
    let meter = Meter {
        unit: MeterUnit::Packets,
        rate: 1.try_into().unwrap(),
        burst: 3.try_into().ok(),
    };
    (switch
        .change_meters(&[MeterMod::Add(MeterId(5), meter)])
        .await)
        .unwrap();
    let actions = [
        Action::MeteredController(7, MeterId(5)),
        Action::Output(OfPort(2)),
    ];
    let flows = [Flow::new(0, 1, Match::any(), actions)];
    switch.add_temporary_flows(&flows, 0xabc, 60).await.unwrap();
    assert_holds(&switch, &flows).await;
    let (sender, mut cookies) = tokio::sync::mpsc::unbounded_channel();
    let handler = move |packet: PacketIn<'_>| sender.send(packet.cookie).unwrap();
    switch.handle_packets(7, handler).await.unwrap();

    let frame = format!("02000000000102000000000288b5{}", "00".repeat(46));
    let receive = [&["netdev-dummy/receive", "p1"][..], &[&*frame; 10]].concat();
    bridge.ovs.appctl(&receive).unwrap();
    for _ in 0..3 {
        let cookie = tokio::time::timeout(lab::PATIENCE, cookies.recv()).await;
        assert_eq!(cookie.unwrap(), Some(0xabc));
    }
    bridge.ovs.appctl(&["revalidator/purge"]).unwrap();
    let ports = switch.count_ports().await.unwrap();
    let out = ports.iter().find(|it| it.port == OfPort(2)).unwrap();
    assert_eq!((out.sent_packets, out.sent_bytes), (10, 600));
    let counted = switch.count_flows(Some(0)).await.unwrap();
    assert_eq!(
        (counted[0].packets, counted[0].installed.hard_timeout),
        (10, 60)
    );
    assert!(cookies.is_empty());
}
