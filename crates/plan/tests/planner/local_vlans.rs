//! Giving out, restoring and reclaiming local VLANs.

use model::{Known, SegmentType};
use plan::{
    Awaited, DownReason, Fact, HoldScope, LocalVlan, Owner, PortState, SwitchPort, Tagging,
};

use crate::build::*;
use crate::host::Host;

fn on(tag: u16) -> PortState {
    PortState::Forwarding(local(tag))
}

#[test]
fn each_segment_has_a_vlan_until_its_last_port_goes() {
    let mut host = Host::new(Mode::NoTunnels);
    let segments = [segment(1, vlan(300)), segment(2, vlan(301))];
    host.learn(network(1, segments.to_vec()));
    for (number, index) in [(1, 0), (2, 0), (3, 1)] {
        host.put(tap(number), new_vif(number));
        host.hear([known(port(number, 1, segments[index].clone()))]);
    }
    assert_eq!([1, 2, 3].map(|port| host.state(port)), [1, 1, 2].map(on));

    host.recycled.clear();
    host.unplug(1);
    assert_eq!(host.recycled, []);
    host.unplug(2);
    assert_eq!(host.recycled, [local(1)]);
    assert!(!host.plans.contains_key(&Owner::Network(local(1))));

    host.boot(4, 4, SegmentType::Local);
    assert_eq!(host.state(4), on(3), "a VLAN is reused as late as can be");
}

#[test]
fn an_inherited_port_is_left_alone_until_the_server_answers() {
    let mut host = Host::new(Mode::NoTunnels);
    host.put(tap(1), inherited_vif(1, 1, vlan(300), 1));
    host.boot(2, 2, vlan(301));
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::Port));
    assert_eq!(host.tagging(1), Tagging::Access(local(1)));
    assert!(host.holds(HoldScope::Vlan(local(1))));
    assert_eq!(host.state(2), on(2));

    host.describe(1, 1, vlan(300));
    host.hear([]);
    assert_eq!(host.state(1), on(1));
    assert!(!host.holds(HoldScope::Vlan(local(1))));
    assert_eq!(host.recycled, [local(2)], "what VLAN 1 has learned stays");
}

#[test]
fn an_inherited_port_that_the_server_has_deleted_is_closed() {
    let mut host = Host::new(Mode::NoTunnels);
    host.put(tap(1), inherited_vif(1, 1, vlan(300), 9));
    host.hear([resource::<model::Port>(port_id(1), Known::Absent)]);
    assert_eq!(
        host.state(1),
        PortState::Closed(DownReason::UnknownToServer)
    );
    assert_eq!(host.tagging(1), Tagging::Dead);
    assert!(!host.holds(HoldScope::Vlan(local(9))));
}

#[test]
fn a_new_port_joins_the_vlan_that_an_inherited_one_records() {
    let mut host = Host::new(Mode::NoTunnels);
    host.put(tap(1), inherited_vif(1, 1, vlan(300), 9));
    host.boot(2, 1, vlan(300));
    assert_eq!(host.state(2), on(9));
}

#[test]
fn a_segmentation_id_that_changed_while_the_agent_was_down_keeps_its_vlan() {
    let mut host = Host::new(Mode::NoTunnels);
    host.put(tap(1), inherited_vif(1, 1, vlan(300), 9));
    host.describe(1, 1, vlan(301));
    host.hear([]);
    assert_eq!(host.state(1), on(9));
    assert_eq!(host.recycled, [local(9)]);
    assert_eq!(
        host.flows(PHYSICAL),
        ["table=0,priority=4,in_port=101,dl_vlan=9 actions=set_field:4397->vlan_vid,NORMAL"]
    );
}

#[test]
fn a_segment_does_not_take_the_vlan_recorded_for_its_sibling() {
    let mut host = Host::new(Mode::NoTunnels);
    let segments = [segment(1, vlan(300)), segment(2, vlan(301))];
    host.put(tap(1), inherited_vif(1, 1, vlan(300), 9));
    host.put(tap(2), new_vif(2));
    host.learn(network(1, segments.to_vec()));
    host.hear([known(port(2, 1, segments[1].clone()))]);
    host.hear([known(port(1, 1, segments[0].clone()))]);
    assert_eq!([host.state(1), host.state(2)], [9, 1].map(on));
}

#[test]
fn two_networks_that_were_left_on_one_vlan_are_parted() {
    let mut host = Host::new(Mode::NoTunnels);
    for number in [1, 2] {
        host.put(
            tap(number),
            inherited_vif(number, number, SegmentType::Local, 9),
        );
        host.describe(number, number, SegmentType::Local);
    }
    host.hear([]);
    assert_eq!([host.state(1), host.state(2)], [9, 10].map(on));
}

#[test]
fn a_closed_ports_recorded_vlan_is_restored_unless_a_foreign_port_carries_it() {
    for (foreign_tag, given) in [(8, 9), (9, 1)] {
        let mut host = Host::new(Mode::NoTunnels);
        let closed = SwitchPort {
            tagging: Tagging::Dead,
            ..inherited_vif(1, 1, vlan(300), 9)
        };
        host.put(tap(1), closed);
        host.put("other".into(), foreign(foreign_tag));
        host.describe(1, 1, vlan(300));
        host.hear([]);
        assert_eq!(host.state(1), on(given));
    }
}

#[test]
fn a_port_without_a_vlan_is_closed_alone_until_one_is_free() {
    let mut host = Host::new(Mode::NoTunnels);
    let networks = 1..=LocalVlan::HIGHEST - 1;
    host.put("other".into(), foreign(7));
    for number in networks.clone() {
        host.describe(number, number, SegmentType::Local);
        host.put(tap(number), new_vif(number));
    }
    host.boot(5000, 5000, SegmentType::Local);
    host.boot(5001, 5001, SegmentType::Local);
    host.boot(5002, 1, SegmentType::Local);
    for number in networks {
        let tag = if number < 7 { number } else { number + 1 };
        assert_eq!(host.state(number), on(tag));
    }
    assert_eq!(host.state(5000), PortState::Closed(DownReason::NoLocalVlan));
    assert_eq!(host.tagging(5000), Tagging::Dead);
    assert_eq!(host.state(5002), on(1));

    host.unplug(3);
    assert_eq!(host.state(5000), on(3));
    assert_eq!(host.state(5001), PortState::Closed(DownReason::NoLocalVlan));
    host.hear([Fact::SwitchPort("other".into(), None)]);
    assert_eq!(host.state(5001), on(7));
}

#[test]
fn a_vlan_is_given_only_once_every_bridge_is_rid_of_its_last_network() {
    let awaiting = PortState::Awaiting(plan::Awaited::LocalVlan);
    let mut host = Host::starting(Mode::L2population);
    for tag in 2..=LocalVlan::HIGHEST {
        host.put(format!("foreign{tag}").into(), foreign(tag));
    }
    for number in [1, 2] {
        // First an earlier agent's flows may have the VLAN, and then the first network's.
        host.learn(Fact::SwitchPort(tap(number - 1), None));
        host.describe(number, number, vxlan(number.into()));
        host.put(tap(number), new_vif(number));
        host.replan();
        assert_eq!(host.state(number), awaiting);
        assert_eq!(host.flows(plan::BridgeId::Tunnel), [""; 0]);
        host.hear([]);
        assert_eq!(host.state(number), PortState::Forwarding(local(1)));
    }
}
