//! The switching around the firewall. docs/dev/pipeline.md describes the flows.

use model::{AddressPair, MacAddr, Port, SegmentType};
use openflow::{Flow, InstalledFlow};
use plan::{Awaited, BridgeId, Fact, HoldScope, Owner, PortName, PortState, Tagging, pipeline};

use crate::build::*;
use crate::host::Host;

const DRIVERS: [Mode; 2] = [Mode::NativeFirewall, Mode::HybridFirewall];
const VIRTUAL: MacAddr = MacAddr::new(0, 0, 0x5e, 0, 1, 1);
const ENTRY: &str = "table=73,priority=130,";
const FLOOD: &str = "table=73,priority=60,";
const UNKNOWN: &str = "table=73,priority=50,";

fn filtered(number: u16, segment_type: SegmentType) -> Port {
    Port {
        port_security: true,
        ..port(number, 1, segment(1, segment_type))
    }
}

fn borrowing(number: u16, segment_type: SegmentType, mac: MacAddr) -> Port {
    let prefix = "10.0.0.200/32".parse().unwrap();
    Port {
        address_pairs: vec![Ok(AddressPair { mac, prefix })],
        ..filtered(number, segment_type)
    }
}

/// Named as os-vif names a vhost-user port, which has no Linux bridge.
fn vhost_user(number: u16) -> PortName {
    format!("vhu{:.11}", port_id(number).to_string()).into()
}

/// Tells all that is needed to open the port, which iptables knows if it has a Linux bridge.
fn describe(host: &mut Host, number: u16, port: Port) {
    let segment = port.levels[0].segment.clone().unwrap();
    host.learn(Fact::DeviceRules(device(number), plan::DeviceRules::Filter));
    host.learn(network(1, vec![segment]));
    host.learn(port_groups(number, &[]));
    host.learn(known(port));
}

fn plug(host: &mut Host, name: fn(u16) -> PortName, number: u16, port: Port) {
    describe(host, number, port);
    host.hear([Fact::SwitchPort(name(number), Some(new_vif(number)))]);
    let status = host.plans[&Owner::Port(name(number))].status.clone();
    assert_eq!(status.unwrap().state, PortState::Forwarding(local(1)));
}

fn starting(host: &Host, start: &str) -> Vec<String> {
    let mut flows = host.flows(BridgeId::Integration);
    flows.retain(|flow| flow.starts_with(start));
    flows
}

/// The ports that the one flow with this start hands a frame to, with 0 for the uplink.
fn addressees(host: &Host, start: &str) -> Vec<u32> {
    let [flow] = &starting(host, start)[..] else {
        panic!("{start}: {:#?}", host.flows(BridgeId::Integration));
    };
    let addressee = |action: &str| match action.strip_suffix("->reg5") {
        Some(set) => Some(u32::from_str_radix(set.split_once("0x")?.1, 16).ok()? - 1000),
        None => action.starts_with("output:").then_some(0),
    };
    flow.split(',').filter_map(addressee).collect()
}

fn network_flows(host: &Host) -> Vec<(BridgeId, Flow)> {
    host.plans[&Owner::Network(local(1))].flows.clone()
}

#[test]
fn a_port_without_a_linux_bridge_is_filtered_by_flows_and_takes_its_network_from_normal() {
    let mut host = Host::new(Mode::HybridFirewall);
    plug(&mut host, tap, 1, filtered(1, vlan(100)));
    assert_eq!(starting(&host, ENTRY), [""; 0]);
    let bridged = host.plan(1).clone();

    plug(&mut host, vhost_user, 2, filtered(2, vlan(100)));
    let plan = &host.plans[&Owner::Port(vhost_user(2))];
    assert_eq!(plan.netfilter, []);
    assert!(plan.flows.iter().all(|(_, flow)| flow.key.table >= 60));
    assert_eq!(
        starting(&host, "table=73,priority=141,"),
        [
            "table=73,priority=141,reg5=0x3e9,reg6=0x1,reg13=0x6 actions=output:1001",
            "table=73,priority=141,reg5=0x3ea,reg6=0x1,reg13=0x6 actions=resubmit(,81)",
        ]
    );
    assert_eq!(addressees(&host, FLOOD), [0, 1, 2]);
    assert_eq!(addressees(&host, UNKNOWN), [0]);
    assert_eq!(host.plans[&Owner::Port(tap(1))], bridged);

    // NORMAL would flood to the port for as long as it has its tag.
    host.learn(known(Port {
        admin_state_up: false,
        ..filtered(2, vlan(100))
    }));
    host.replan();
    assert_eq!(addressees(&host, FLOOD), [0, 1]);
    host.hear([]);
    assert_eq!(host.switch[&vhost_user(2)].tagging, Tagging::Dead);
    assert_eq!(starting(&host, ENTRY), [""; 0]);
}

#[test]
fn a_flood_to_many_ports_is_cut_into_batches_that_linux_takes() {
    let mut host = Host::new(Mode::NativeFirewall);
    for number in 1..=130 {
        describe(&mut host, number, filtered(number, vxlan(7)));
        host.put(tap(number), new_vif(number));
    }
    host.hear([]);
    assert_eq!(addressees(&host, FLOOD), Vec::from_iter(0..=64));
    let flood = starting(&host, FLOOD).concat();
    let numbers = flood.split(',').filter_map(|it| it.strip_suffix("->reg15"));
    let batches = numbers.map(|set| {
        let number = set.trim_start_matches("set_field:");
        addressees(
            &host,
            &format!("table=73,priority=142,reg6=0x1,reg13=0xc,reg15={number}"),
        )
    });
    assert_eq!(
        Vec::from_iter(batches),
        [Vec::from_iter(65..=128), vec![129, 130]]
    );
}

#[test]
fn a_borrowed_mac_goes_to_its_holders_the_ports_that_learn_and_every_host() {
    for mode in DRIVERS {
        let mut host = Host::new(mode);
        plug(&mut host, tap, 1, borrowing(1, vxlan(7), VIRTUAL));
        plug(&mut host, tap, 2, filtered(2, vxlan(7)));
        plug(&mut host, tap, 3, port(3, 1, segment(1, vxlan(7))));
        plug(&mut host, vhost_user, 4, borrowing(4, vxlan(7), VIRTUAL));
        let mut reached = addressees(&host, "table=73,priority=97,");
        reached.sort();
        assert_eq!(reached, [0, 1, 3, 4], "{mode:?}");
        assert_eq!(
            host.tunnel_table(2),
            ["table=2,priority=1,dl_vlan=1,dl_dst=00:00:5e:00:01:01 actions=goto_table:22"]
        );
    }
}

#[test]
fn a_stateful_and_a_stateless_holder_of_a_mac_match_it_alike() {
    let mut host = Host::new(Mode::NativeFirewall);
    for (number, stateful) in [(1, true), (2, false)] {
        plug(&mut host, tap, number, borrowing(number, vxlan(7), VIRTUAL));
        host.learn(group(number, stateful, Vec::new()));
        host.hear([port_groups(number, &[number])]);
    }
    let flows = starting(&host, "table=73,priority=96,");
    let mut matches = Vec::from_iter(flows.iter().map(|flow| flow.split(' ').next()));
    matches.dedup();
    // Only then do the two become one flow, which hands the frame to both.
    assert_eq!(matches.len(), 1, "{flows:#?}");
}

#[test]
fn a_port_that_may_be_a_bridge_or_live_elsewhere_is_found_by_learning() {
    let settled = filtered(2, vlan(100));
    let router = |owner: &str| Port {
        device_owner: owner.into(),
        port_security: false,
        ..settled.clone()
    };
    let bound = |binding| Port {
        bindings: vec![binding],
        ..settled.clone()
    };
    for (port, learns) in [
        (settled.clone(), false),
        (router("network:router_interface"), false),
        (router("network:ha_router_replicated_interface"), true),
        (port(2, 1, segment(1, vlan(100))), true),
        (bound(binding("there", true, Some(HERE))), false),
        (bound(binding(HERE, true, Some("there"))), false),
    ] {
        let mut host = Host::new(Mode::HybridFirewall);
        plug(&mut host, vhost_user, 1, filtered(1, vlan(100)));
        plug(&mut host, tap, 2, port.clone());
        let expected: &[u32] = if learns { &[0, 2] } else { &[0] };
        assert_eq!(addressees(&host, UNKNOWN), expected, "{port:?}");
        let flows = host.flows(BridgeId::Integration);
        let learners = flows.iter().filter(|flow| flow.contains("learn("));
        assert_eq!(learners.count(), if learns { 2 } else { 0 }, "{port:?}");
        let is_direct = !starting(&host, "table=73,priority=101,").is_empty();
        assert_eq!(
            is_direct,
            !learns || !port.device_owner.is_trusted() && !port.port_security
        );
    }
}

#[test]
fn learning_is_bounded_and_its_entries_are_not_the_agents() {
    let mut host = Host::new(Mode::NativeFirewall);
    plug(&mut host, tap, 1, port(1, 1, segment(1, vlan(100))));
    assert_eq!(
        starting(&host, "table=73,priority=120,"),
        [
            "table=73,priority=120,reg5=0x3e9,reg13=0x1,vlan_tci=0x0000/0x1fff \
          actions=learn(table=73,hard_timeout=300,priority=51,delete_learned,\
          cookie=0xfe2201e0000103e9,limit=1024,reg6=0x1,NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[],\
          output:OXM_OF_IN_PORT[]),set_field:0x3->reg13,resubmit(,73)"
        ]
    );
    let entry = InstalledFlow {
        flow: Flow::new(73, 51, openflow::Match::any().eth_dst(VIRTUAL), []),
        cookie: 1,
        idle_timeout: 0,
        hard_timeout: 300,
    };
    assert!(!pipeline::is_managed(BridgeId::Integration, &entry));
}

#[test]
fn a_networks_flows_stay_as_they_are_until_all_its_ports_are_known() {
    let ports = || {
        let open = port(2, 1, segment(1, vxlan(7)));
        [(1, borrowing(1, vxlan(7), VIRTUAL)), (2, open)]
    };
    for mode in DRIVERS {
        let mut before = Host::new(mode);
        for (number, port) in ports() {
            plug(&mut before, tap, number, port);
        }
        let mut host = Host::new(mode);
        for number in [1, 2] {
            host.put(tap(number), inherited_vif(number, 1, vxlan(7), 1));
        }
        let [first, second] = ports();
        describe(&mut host, first.0, first.1);
        host.hear([]);
        assert_eq!(host.state(2), PortState::Awaiting(Awaited::Port));
        assert_eq!(starting(&host, ENTRY), [""; 0]);
        for (bridge, flow) in network_flows(&before) {
            assert_eq!(
                HoldScope::of(bridge, &flow),
                Some(HoldScope::Vlan(local(1))),
                "{flow}"
            );
        }
        assert!(host.holds(HoldScope::Vlan(local(1))));

        describe(&mut host, second.0, second.1);
        host.hear([]);
        assert_eq!(network_flows(&host), network_flows(&before));
    }
}
