//! Local, flat and VLAN networks. The patch to `br-phys` is port 100 on this side and 101 on that.

use model::{SegmentType, TunnelType};
use plan::{BridgeId, DownReason, Fact, Owner, PortState, Tagging};

use crate::build::*;
use crate::host::Host;

#[test]
fn a_local_network_needs_no_flow() {
    let mut host = Host::new(Mode::NoTunnels);
    host.boot(1, 1, SegmentType::Local);
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    assert_eq!(host.flows(BridgeId::Integration), [""; 0]);
    assert_eq!(host.flows(PHYSICAL), [""; 0]);
}

#[test]
fn flat_and_vlan_networks_are_translated_both_ways() {
    let mut host = Host::new(Mode::NoTunnels);
    host.boot(
        1,
        1,
        SegmentType::new("flat", Some("physnet1"), None).unwrap(),
    );
    host.boot(2, 2, vlan(300));
    assert_eq!(
        host.flows(BridgeId::Integration),
        [
            "table=0,priority=3,in_port=100,vlan_tci=0x0000/0x1fff actions=push_vlan:0x8100,set_field:4097->vlan_vid,goto_table:58",
            "table=0,priority=3,in_port=100,dl_vlan=300 actions=set_field:4098->vlan_vid,goto_table:58",
        ]
    );
    assert_eq!(
        host.flows(PHYSICAL),
        [
            "table=0,priority=4,in_port=101,dl_vlan=1 actions=pop_vlan,NORMAL",
            "table=0,priority=4,in_port=101,dl_vlan=2 actions=set_field:4396->vlan_vid,NORMAL",
        ]
    );
}

#[test]
fn a_changed_segmentation_id_comes_with_the_network_alone() {
    let mut host = Host::new(Mode::NoTunnels);
    host.boot(1, 1, vlan(300));
    host.hear([network(1, vec![segment(1, vlan(301))])]);
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    assert_eq!(
        host.flows(BridgeId::Integration),
        [
            "table=0,priority=3,in_port=100,dl_vlan=301 actions=set_field:4097->vlan_vid,goto_table:58"
        ]
    );
    assert_eq!(
        host.flows(PHYSICAL),
        ["table=0,priority=4,in_port=101,dl_vlan=1 actions=set_field:4397->vlan_vid,NORMAL"]
    );
}

#[test]
fn a_network_that_the_host_cannot_carry_closes_its_ports() {
    let mut host = Host::new(Mode::NoTunnels);
    host.boot(1, 1, SegmentType::new("flat", Some("other"), None).unwrap());
    host.boot(2, 2, vxlan(7));
    let closures = [
        DownReason::Unmapped("other".into()),
        DownReason::TunnelTypeOff(TunnelType::Vxlan),
    ];
    assert_eq!(
        [host.state(1), host.state(2)],
        closures.map(PortState::Closed)
    );
    assert_eq!([host.tagging(1), host.tagging(2)], [Tagging::Dead; 2]);
    assert_eq!(
        host.flows(BridgeId::Integration),
        [
            "table=0,priority=65534,in_port=1001 actions=drop",
            "table=0,priority=65534,in_port=1002 actions=drop",
        ]
    );
}

#[test]
fn a_rejected_network_closes_its_own_ports_until_it_is_tried_again() {
    let mut host = Host::new(Mode::NoTunnels);
    host.boot(1, 1, vlan(300));
    host.boot(2, 2, vlan(301));
    let before = host.plans.clone();
    host.hear([Fact::Rejected(
        Owner::Network(local(1)),
        Some("full".into()),
    )]);
    let down_reason = DownReason::Rejected("full".into());
    assert_eq!(host.state(1), PortState::Closed(down_reason));
    assert_eq!(host.state(2), PortState::Forwarding(local(2)));
    host.hear([Fact::Rejected(Owner::Network(local(1)), None)]);
    assert_eq!(host.plans, before);
}

#[test]
fn a_rejected_port_is_silenced_unless_that_flow_is_rejected_too() {
    let mut host = Host::new(Mode::NoTunnels);
    host.boot(1, 1, SegmentType::Local);
    let rejection = || Fact::Rejected(Owner::Port(tap(1)), Some("full".into()));
    host.hear([rejection()]);
    assert_eq!(
        host.flows(BridgeId::Integration),
        ["table=0,priority=65534,in_port=1001 actions=drop"]
    );
    host.hear([rejection()]);
    assert_eq!(host.flows(BridgeId::Integration), [""; 0]);
}

#[test]
fn a_port_that_joins_a_network_is_the_only_owner_planned() {
    let mut host = Host::new(Mode::NoTunnels);
    (1..=20).for_each(|number| host.boot(number, 1, vlan(300)));
    host.learn(known(port(21, 1, segment(1, vlan(300)))));
    host.put(tap(21), new_vif(21));
    assert_eq!(host.replan(), [Owner::Port(tap(21))]);
}

#[test]
fn a_link_that_is_no_longer_configured_is_removed() {
    let mut host = Host::new(Mode::NoTunnels);
    let patches = [
        ("int-br-old", "phy-br-old"),
        ("patch-tun", "patch-int"),
        ("int-mine", "operators"),
    ];
    host.hear(
        patches
            .into_iter()
            .zip(200..)
            .map(|((name, peer), ofport)| {
                let patch = switch_port(
                    BridgeId::Integration,
                    ofport,
                    plan::PortRole::Patch { peer: peer.into() },
                );
                plan::Fact::SwitchPort(name.into(), Some(patch))
            }),
    );
    let left: Vec<_> = host.switch.keys().map(|name| &**name).collect();
    assert_eq!(left, ["int-br-phys", "int-mine", "phy-br-phys"]);
}

#[test]
fn a_veth_pair_is_made_only_when_the_switch_has_let_go_of_both_ends() {
    use plan::{HostItem, OfportState, PortRole, SwitchPort};
    let config = plan::Config {
        veth_mtu: Some(1500),
        ..config(Mode::NoTunnels)
    };
    let mut host = Host {
        planner: plan::Planner::new(config, HERE.into()),
        ..Host::starting(Mode::NoTunnels)
    };
    let (open, failed) = (OfportState::Valid(openflow::OfPort(2)), OfportState::Failed);
    for (ofports, wanted) in [
        ([failed, OfportState::Pending], None),
        ([failed, failed], Some(true)),
        ([failed, open], None),
        ([open, open], Some(false)),
    ] {
        let ends = [
            ("int-br-phys", BridgeId::Integration),
            ("phy-br-phys", PHYSICAL),
        ];
        for ((name, bridge), ofport) in ends.into_iter().zip(ofports) {
            host.put(
                name.into(),
                SwitchPort {
                    ofport,
                    ..switch_port(bridge, 2, PortRole::Other)
                },
            );
        }
        host.replan();
        let may_create = match host.plans[&plan::Owner::Bridge(PHYSICAL)].host[..] {
            [HostItem::Veth { may_create, .. }] => Some(may_create),
            _ => None,
        };
        assert_eq!(may_create, wanted, "{ofports:?}");
    }
}

#[test]
fn without_tunnels_their_link_is_removed_whatever_the_options_call_it() {
    for (name, peer, stays) in [
        ("patch-tun", "patch-int", false),
        ("to-tun", "to-int", false),
        ("to-tap", "to-int", true),
    ] {
        let mut host = Host::new(Mode::NoTunnels);
        let role = plan::PortRole::Patch { peer: peer.into() };
        host.put(name.into(), switch_port(BridgeId::Integration, 9, role));
        host.hear([]);
        assert_eq!(host.switch.contains_key(name), stays, "{name}");
    }
}
