//! Packets that flows copy to us.

use openflow::{Action, Flow, Match, MembershipFrame, OfPort};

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
    let handler = move |port, frame: &[u8]| {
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
