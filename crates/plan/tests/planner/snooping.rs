//! Multicast by membership. docs/dev/multicast.md describes the flows.

use std::net::IpAddr;

use model::Port;
use openflow::OfPort;
use plan::{BridgeId, Config, Fact, HoldScope, Igmp, Listener, MulticastFilter, Owner, Planner};

use crate::build::*;
use crate::host::Host;

const GROUP: &str = "239.0.0.1";
const DEFAULTS: Igmp = Igmp {
    flood: false,
    flood_reports: true,
    flood_unregistered: false,
};
const TO_UPLINK: &str = "push_vlan:0x8100,set_field:4097->vlan_vid,output:102,pop_vlan";

/// Ports 1 and 2 are filtered, and port 3 is not.
fn host(mode: Mode, edit: impl FnOnce(&mut Config)) -> Host {
    let mut config = Config {
        igmp: Some(DEFAULTS),
        ..config(mode)
    };
    edit(&mut config);
    let mut host = Host::starting(mode);
    host.planner = Planner::new(config, HERE.into());
    host.hear([Fact::InheritedTunnelFlows(Vec::new())]);
    for number in 1..=3 {
        host.boot(number, 1, vlan(100));
    }
    set_security(&mut host, 1, true);
    set_security(&mut host, 2, true);
    host
}

fn set_security(host: &mut Host, number: u16, port_security: bool) {
    let port = Port {
        port_security,
        ..port(number, 1, segment(1, vlan(100)))
    };
    host.hear([port_groups(number, &[]), known(port)]);
}

fn guest(number: u32) -> Listener {
    Listener::Port(OfPort(1000 + number))
}

fn uplink() -> Listener {
    Listener::Uplink(local(1))
}

fn group_address() -> IpAddr {
    GROUP.parse().unwrap()
}

fn joins(listener: Listener) -> Fact {
    let groups = MulticastFilter::Groups([group_address()].into());
    Fact::MulticastFilter(listener, Some((local(1), groups)))
}

fn wants_all(listener: Listener, muted: bool) -> Fact {
    Fact::MulticastFilter(
        listener,
        Some((local(1), MulticastFilter::Everything { muted })),
    )
}

/// The flows at one place, from after their priority.
fn at(host: &Host, table: u8, priority: u16) -> Vec<String> {
    let start = format!("table={table},priority={priority},");
    let flows = host.plans.values().flat_map(|plan| &plan.flows);
    let texts = flows.map(|(_, flow)| flow.to_string());
    (texts.filter_map(|text| Some(text.strip_prefix(&start)?.to_owned()))).collect()
}

fn actions_at(host: &Host, priority: u16) -> Vec<String> {
    let actions = |flow: String| flow.split_once(" actions=").unwrap().1.to_owned();
    at(host, 73, priority).into_iter().map(actions).collect()
}

fn deliveries(ports: &[u32]) -> String {
    let each =
        (ports.iter()).map(|port| format!(",set_field:{:#x}->reg5,resubmit(,73)", 1000 + port));
    let each = String::from_iter(each);
    format!("ct_clear,set_field:0x6->reg13{each},set_field:0xe->reg13,resubmit(,73)")
}

#[test]
fn a_group_goes_to_its_members_and_the_routers_with_the_filtered_ports_last() {
    let mut host = host(Mode::NativeFirewall, |_| {});
    assert_eq!(actions_at(&host, 62), ["drop"]);
    assert_eq!(
        actions_at(&host, 61),
        ["set_field:0x8->reg13,resubmit(,73)"; 2]
    );
    host.hear([joins(guest(1)), joins(guest(3)), joins(uplink())]);
    let routers = "set_field:0->reg5,set_field:0x8->reg13,resubmit(,73)";
    let (plain, filtered) = (deliveries(&[3]), deliveries(&[1]));
    assert_eq!(
        actions_at(&host, 63),
        [format!("{TO_UPLINK},{plain},{routers},{filtered}")]
    );

    host.learn(wants_all(guest(2), false));
    assert_eq!(host.replan(), [Owner::Network(local(1))]);
    assert_eq!(actions_at(&host, 62), [deliveries(&[2])]);
    set_security(&mut host, 1, false);
    assert_eq!(
        actions_at(&host, 63),
        [format!("{TO_UPLINK},{},{routers}", deliveries(&[1, 3]))]
    );

    host.learn(Fact::MulticastFilter(guest(1), None));
    assert_eq!(host.replan(), [Owner::Multicast(local(1), group_address())]);
    host.hear([
        Fact::MulticastFilter(guest(3), None),
        wants_all(uplink(), false),
    ]);
    assert_eq!(actions_at(&host, 63), [""; 0]);
    assert_eq!(
        actions_at(&host, 62),
        [format!("{TO_UPLINK},{}", deliveries(&[2]))]
    );
}

#[test]
fn the_options_flood_to_the_uplink_and_flood_unregistered_groups() {
    let mut host = host(Mode::NativeFirewall, |config| {
        config.igmp = Some(Igmp {
            flood: true,
            flood_unregistered: true,
            ..DEFAULTS
        })
    });
    host.hear([joins(uplink())]);
    assert_eq!(actions_at(&host, 61), [""; 0]);
    assert_eq!(actions_at(&host, 62), [TO_UPLINK]);
    assert_eq!(actions_at(&host, 63), [""; 0]);
}

#[test]
fn a_network_that_normal_switches_is_only_listened_to() {
    let mut host = host(Mode::NativeFirewall, |_| {});
    host.hear([joins(guest(3))]);
    let steering = |host: &Host| [61, 62, 63].map(|priority| at(host, 73, priority).len());
    for (is_filtered, expected) in [(false, [0; 3]), (true, [2, 1, 1])] {
        (1..=2).for_each(|number| set_security(&mut host, number, is_filtered));
        assert_eq!(steering(&host), expected);
        // From guests and from each of two uplinks.
        assert_eq!(at(&host, 60, 130).len(), 3 * 5);
    }
    (1..=3).for_each(|number| host.unplug(number));
    assert_eq!(steering(&host), [0; 3]);
}

#[test]
fn nothing_is_planned_where_normal_does_all_the_snooping() {
    for host in [
        host(Mode::NativeFirewall, |config| config.igmp = None),
        host(Mode::NativeFirewall, |it| {
            it.firewall.stock_multicast = true
        }),
        host(Mode::L2population, |_| {}),
    ] {
        for (table, priority) in [(60, 130), (73, 61), (73, 62), (73, 64)] {
            assert_eq!(at(&host, table, priority), [""; 0]);
        }
    }
}

#[test]
fn a_mute_covers_one_listener_and_no_flow_outlives_the_agent_that_knew_the_members() {
    let mut host = host(Mode::NativeFirewall, |_| {});
    host.hear([wants_all(guest(1), true), wants_all(uplink(), true)]);
    host.hear([wants_all(guest(2), false), joins(guest(3))]);
    assert_eq!(
        at(&host, 60, 131),
        [
            "reg14=0/0x1,in_port=1001 actions=set_field:0x1->reg14,resubmit(,60)",
            "reg14=0/0x1,in_port=102,dl_vlan=1 actions=set_field:0x1->reg14,resubmit(,60)",
        ]
    );
    let flows = host.plans.values().flat_map(|plan| &plan.flows);
    let own = flows
        .filter(|(_, it)| matches!((it.key.table, it.key.priority), (60, 131) | (73, 61..=63)));
    let scopes = own.map(|(_, flow)| HoldScope::of(BridgeId::Integration, flow));
    assert_eq!(Vec::from_iter(scopes), [None; 6]);
}
