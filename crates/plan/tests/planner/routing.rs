//! Distributed routing: its flows, and what the switch holds at every moment of a start.

use std::collections::BTreeSet;

use model::{AddressPair, MacAddr, Port, SegmentType};
use openflow::{Action, Field, Flow, Match, OfPort};
use plan::{
    Awaited, BridgeId, Fact, HoldScope, Owner, Planner, PortState, Tagging, inherited_routing,
    merge,
};

use crate::build::*;
use crate::host::Host;

const INTEGRATION: BridgeId = BridgeId::Integration;
const ROUTER: u16 = 1;
const GUEST: u16 = 5;

type Flows = BTreeSet<(BridgeId, Flow)>;

fn flat() -> SegmentType {
    SegmentType::new("flat", Some("physnet1"), None).unwrap()
}

fn router(number: u16, segment_type: SegmentType) -> Port {
    Port {
        device_owner: DISTRIBUTED.into(),
        bindings: vec![binding("", true, None)],
        ..port(number, 1, segment(1, segment_type))
    }
}

fn plug(host: &mut Host, number: u16, port: Port) {
    let vif = Fact::SwitchPort(tap(number), Some(new_vif(number)));
    host.hear([known(port), vif]);
}

/// A guest and a router on one network, with one other host.
fn routed(mode: Mode, segment_type: SegmentType) -> Host {
    let mut host = Host::new(mode);
    host.hear([host_macs(&[2])]);
    host.boot(GUEST, 1, segment_type.clone());
    plug(&mut host, ROUTER, router(ROUTER, segment_type));
    host
}

fn wanted(host: &Host) -> Flows {
    let plans = host.plans.values();
    plans.flat_map(|plan| plan.flows.iter().cloned()).collect()
}

fn is_held(host: &Host, (bridge, flow): &(BridgeId, Flow)) -> bool {
    HoldScope::of(*bridge, flow).is_some_and(|scope| host.holds(scope))
}

/// A new agent on the switch of `before`, which has read the flows and has no answer yet.
fn restarted(mode: Mode, before: &Host, flows: &Flows) -> Host {
    let mut host = Host::starting(mode);
    for (name, mut port) in before.switch.clone() {
        if let plan::PortRole::Vif(vif) = &mut port.role {
            vif.inherited = true;
        }
        host.put(name, port);
    }
    let on = |bridge| {
        let there = flows.iter().filter(move |(on, _)| *on == bridge);
        there.map(|(_, flow)| flow.clone())
    };
    host.hear([
        Fact::InheritedTunnelFlows(on(BridgeId::Tunnel).collect()),
        inherited_routing(on(INTEGRATION)),
    ]);
    host
}

fn orders(facts: Vec<Fact>) -> Vec<Vec<Fact>> {
    if facts.is_empty() {
        return vec![Vec::new()];
    }
    let starting_with = |first| {
        let mut rest = facts.clone();
        let first = rest.remove(first);
        let tails = orders(rest).into_iter();
        tails.map(move |tail| [vec![first.clone()], tail].concat())
    };
    (0..facts.len()).flat_map(starting_with).collect()
}

fn answers(segment_type: &SegmentType) -> Vec<Fact> {
    let segment = segment(1, segment_type.clone());
    vec![
        host_macs(&[2]),
        known(router(ROUTER, segment_type.clone())),
        known(port(GUEST, 1, segment.clone())),
        network(1, vec![segment]),
    ]
}

#[test]
fn a_router_leaves_under_the_hosts_mac_and_comes_back_under_its_own() {
    let host = routed(Mode::Distributed, vlan(300));
    let flows = |bridge| {
        let mut flows = host.flows(bridge);
        flows.retain(|flow| flow.contains("fa:16:3"));
        let names = [
            (mac(1), "ROUTER"),
            (mac(5), "GUEST"),
            (host_mac(OWN), "OWN"),
            (host_mac(2), "OTHER"),
        ];
        let named = |flow: String| {
            let name = |flow: String, (mac, name): &(MacAddr, &str)| {
                flow.replace(&mac.to_string().to_lowercase(), name)
            };
            names.iter().fold(flow, name)
        };
        Vec::from_iter(flows.into_iter().map(named))
    };
    assert_eq!(
        flows(PHYSICAL),
        [
            "table=1,priority=1,dl_vlan=1,dl_src=ROUTER actions=set_field:OWN->eth_src,goto_table:2",
            "table=1,priority=2,dl_vlan=1,dl_dst=ROUTER actions=drop",
            "table=3,priority=2,dl_src=OTHER actions=output:103",
        ]
    );
    assert_eq!(
        flows(INTEGRATION),
        [
            "table=0,priority=2,in_port=100,dl_src=OTHER actions=goto_table:1",
            "table=0,priority=4,in_port=102,dl_src=OTHER actions=goto_table:2",
            "table=2,priority=21,in_port=102,dl_vlan=300,dl_dst=GUEST actions=set_field:0x3ed->reg5,set_field:4097->vlan_vid,goto_table:58",
            "table=2,priority=22,ip,in_port=102,dl_vlan=300,dl_dst=GUEST actions=set_field:ROUTER->eth_src,set_field:4097->vlan_vid,goto_table:58",
            "table=4,priority=6,arp,in_port=102,dl_vlan=300,dl_dst=OWN,arp_tha=ROUTER actions=set_field:ROUTER->eth_dst,pop_vlan,output:1001",
            "table=60,priority=19,in_port=102,dl_vlan=1,dl_src=ROUTER actions=drop",
            "table=60,priority=22,in_port=102,dl_vlan=1,dl_src=ROUTER,dl_dst=GUEST actions=pop_vlan,output:1005",
        ]
    );
}

#[test]
fn a_restart_writes_no_passing_flow_and_deletes_none_in_any_order_of_answers() {
    for mode in [Mode::Distributed, Mode::DistributedNative] {
        for segment_type in [vxlan(7), vlan(300), flat()] {
            let before = routed(mode, segment_type.clone());
            let flows = wanted(&before);
            for order in orders(answers(&segment_type)) {
                let mut host = restarted(mode, &before, &flows);
                for fact in order {
                    let now = wanted(&host);
                    let passing = Vec::from_iter(now.difference(&flows));
                    assert!(passing.is_empty(), "before {fact:?}: {passing:#?}");
                    let lost = flows.difference(&now).filter(|it| !is_held(&host, it));
                    let lost = Vec::from_iter(lost.map(|(_, flow)| flow.to_string()));
                    assert!(lost.is_empty(), "before {fact:?}: {lost:#?}");
                    host.hear([fact]);
                }
                assert_eq!(wanted(&host), flows);
                let mut holds = host.plans.values().flat_map(|plan| &plan.holds);
                assert!(holds.all(|scope| matches!(
                    scope,
                    HoldScope::Remote(_) | HoldScope::Link { vlan: None, .. }
                )));
            }
        }
    }
}

#[test]
fn physical_networks_are_kept_apart_before_the_server_has_answered() {
    let host = Host::new(Mode::Distributed);
    let flows: BTreeSet<_> = (host.plans[&Owner::Bridge(PHYSICAL)].flows.iter())
        .map(|(_, flow)| flow.to_string())
        .collect();
    // 102 is br-int's end of the link, and 103 the physical bridge's.
    assert_eq!(
        Vec::from_iter(flows),
        [
            "table=0,priority=0 actions=NORMAL",
            "table=0,priority=1 actions=goto_table:3",
            "table=0,priority=2,in_port=102 actions=drop",
            "table=0,priority=3,in_port=103 actions=goto_table:1",
            "table=1,priority=0 actions=goto_table:2",
            "table=2,priority=2,in_port=103 actions=drop",
            "table=3,priority=1 actions=NORMAL"
        ]
    );
}

#[test]
fn a_router_is_closed_until_the_hosts_mac_is_known_and_delays_no_guest() {
    let mut host = Host::new(Mode::Distributed);
    host.boot(GUEST, 1, vxlan(7));
    plug(&mut host, ROUTER, router(ROUTER, vxlan(7)));
    assert_eq!(host.state(ROUTER), PortState::Awaiting(Awaited::HostMac));
    assert_eq!(host.tagging(ROUTER), Tagging::Dead);
    assert_eq!(host.state(GUEST), PortState::Forwarding(local(1)));
    host.hear([host_macs(&[])]);
    assert_eq!(host.state(ROUTER), PortState::Forwarding(local(1)));
}

#[test]
fn a_closing_routers_mac_is_replaced_until_it_is_off_its_vlan() {
    let mut host = routed(Mode::Distributed, vlan(300));
    let mut replacing = wanted(&host);
    replacing.retain(|(on, flow)| *on == PHYSICAL && flow.key.matches.get_vlan().is_some());
    replacing.retain(|(_, flow)| flow.key.table == 1);
    assert_eq!(replacing.len(), 2);
    host.learn(known(Port {
        admin_state_up: false,
        ..router(ROUTER, vlan(300))
    }));
    host.replan();
    assert!(replacing.iter().all(|flow| is_held(&host, flow)));
    host.hear([]);
    assert!(!replacing.iter().any(|flow| is_held(&host, flow)));
    assert!(wanted(&host).is_disjoint(&replacing));
}

/// The stock agent leaves the provider's VLAN on a routed frame, and relies on a second flow to
/// deliver it. Alone, the first would have it switched on the local VLAN of that number.
#[test]
fn the_stock_agents_two_flows_for_a_mac_stay_and_go_together() {
    let pair = |guest: u8| {
        let to_guest = || Match::any().vlan(300).eth_dst(mac(guest));
        let restore = [
            Action::set_mac(Field::EthSrc, mac(1)),
            Action::GotoTable(58),
        ];
        let deliver = [
            Action::PopVlan,
            Action::Output(OfPort(1000 + u32::from(guest))),
        ];
        [
            (INTEGRATION, Flow::new(2, 20, to_guest(), restore)),
            (INTEGRATION, Flow::new(60, 20, to_guest(), deliver)),
        ]
    };
    let (present, gone) = (pair(5), pair(6));
    let flows = present.iter().chain(&gone).cloned().collect();
    let before = routed(Mode::Distributed, vlan(300));
    let mut host = restarted(Mode::Distributed, &before, &flows);
    let held = |host: &Host, flows: &[_; 2]| flows.each_ref().map(|flow| is_held(host, flow));
    assert_eq!(held(&host, &present), [true; 2]);
    assert_eq!(held(&host, &gone), [false; 2]);

    // The guest is known before the router, and a flow of ours now comes first.
    host.describe(GUEST, 1, vlan(300));
    host.hear([]);
    let stock = &present[0].1.key;
    assert!(wanted(&host).iter().any(|(_, Flow { key, .. })| {
        key.table == stock.table
            && key.matches == stock.matches.clone().in_port(OfPort(102))
            && key.priority > stock.priority
    }));
}

/// The stock agent leaves this flow behind when a router's port goes, and the ofport can be reused.
#[test]
fn a_guest_on_a_former_routers_ofport_keeps_its_own_mac() {
    let before = routed(Mode::Distributed, vlan(300));
    let mut flows = wanted(&before);
    let to_host = Match::any().vlan(1).eth_dst(host_mac(OWN));
    let to_router = [
        Action::set_mac(Field::EthDst, mac(9)),
        Action::PopVlan,
        Action::Output(OfPort(1000 + u32::from(GUEST))),
    ];
    flows.insert((INTEGRATION, Flow::new(4, 5, to_host, to_router)));
    let host = restarted(Mode::Distributed, &before, &flows);
    let replaced = (wanted(&host).into_iter())
        .filter(|(bridge, _)| *bridge == PHYSICAL)
        .filter_map(|(_, flow)| flow.key.matches.get_mac(Field::EthSrc));
    assert_eq!(Vec::from_iter(replaced), [mac(1)]);
}

#[test]
fn the_stock_agents_drops_in_the_flood_table_hide_no_inherited_tunnel() {
    let gateway = Match::any().vlan(1).arp();
    let flows = [flood_flow(1, &[2]), Flow::new(22, 3, gateway, [])];
    let mut host = Host::starting(Mode::Distributed);
    let (name, port) = tunnel(peer(2));
    host.put(name, port);
    host.put(tap(GUEST), inherited_vif(GUEST, 1, vxlan(7), 1));
    host.hear([Fact::InheritedTunnelFlows(flows.into())]);
    assert_eq!(host.tunnels(), [peer(2)]);
}

#[test]
fn the_source_is_that_of_the_router_on_the_ports_subnet_and_family() {
    let mut host = routed(Mode::Distributed, vxlan(7));
    let with = |addresses: &[&str], port: Port| Port {
        fixed_ips: addresses
            .iter()
            .map(|it| it.parse::<std::net::IpAddr>().unwrap())
            .collect(),
        ..port
    };
    plug(&mut host, 2, with(&["10.0.1.254"], router(2, vxlan(7))));
    plug(&mut host, 3, with(&["2001:db8::1"], router(3, vxlan(7))));
    let guest = port(6, 1, segment(1, vxlan(7)));
    plug(&mut host, 6, with(&["10.0.1.6", "2001:db8::6"], guest));
    let sources = |guest| {
        let flows = host.plan(guest).flows.iter();
        let restoring = flows.filter(|(_, flow)| flow.key.table == 1 && flow.key.priority == 22);
        Vec::from_iter(restoring.map(|(_, flow)| flow.actions[0].clone()))
    };
    let from = |router| Action::set_mac(Field::EthSrc, mac(router));
    assert_eq!(sources(GUEST), [from(1), from(3)]);
    assert_eq!(sources(6), [from(2), from(3)]);
}

#[test]
fn ports_that_share_a_mac_each_get_what_is_routed_to_it() {
    let mut host = routed(Mode::Distributed, vxlan(7));
    for number in [6, 7] {
        let pair = AddressPair {
            mac: mac(99),
            prefix: guest_ip(99).into(),
        };
        let paired = Port {
            address_pairs: vec![Ok(pair)],
            ..port(number, 1, segment(1, vxlan(7)))
        };
        plug(&mut host, number, paired);
    }
    let flows = wanted(&host);
    let claims = flows.iter().map(|(_, flow)| flow).filter(|flow| {
        flow.key.table == 60 && flow.key.matches.get_mac(Field::EthDst) == Some(mac(99))
    });
    let outputs = [1006, 1007].map(|port| Action::Output(OfPort(port)));
    assert_eq!(
        merge(claims.map(|flow| &flow.actions[..])).unwrap(),
        [&[Action::PopVlan][..], &outputs].concat()
    );
}

#[test]
fn a_pair_on_another_subnet_takes_no_routed_frame_from_its_macs_owner() {
    let mut host = routed(Mode::Distributed, vxlan(7));
    let at = |address: &str, port: Port| Port {
        fixed_ips: vec![address.parse().unwrap()].into(),
        ..port
    };
    plug(&mut host, 2, at("10.0.1.1", router(2, vxlan(7))));
    let borrower = Port {
        address_pairs: vec![Ok(AddressPair {
            mac: mac(5),
            prefix: guest_ip(99).into(),
        })],
        ..at("10.0.1.3", port(3, 1, segment(1, vxlan(7))))
    };
    plug(&mut host, 3, borrower);
    let flows = wanted(&host);
    for router in [1, 2] {
        let routed = Match::any()
            .in_port(OfPort(100))
            .vlan(1)
            .eth_src(mac(router))
            .eth_dst(mac(5));
        let deliveries = flows
            .iter()
            .map(|(_, flow)| flow)
            .filter(|flow| flow.key.matches == routed);
        let first = deliveries.max_by_key(|flow| flow.key.priority).unwrap();
        assert_eq!(
            first.actions,
            [Action::PopVlan, Action::Output(OfPort(1005))]
        );
    }
}

#[test]
fn networks_with_one_tag_on_two_physnets_share_no_routed_frame() {
    for (kind, id) in [("flat", None), ("vlan", Some(300))] {
        let mut config = config(Mode::Distributed);
        config
            .bridge_mappings
            .insert("physnet2".into(), "br-phys2".into());
        let mut host = Host::starting(Mode::Distributed);
        host.planner = Planner::new(config, HERE.into());
        host.hear([host_macs(&[2])]);
        for (on, patch) in [(1, 102), (2, 104)] {
            let segment_type = SegmentType::new(kind, Some(&format!("physnet{on}")), id).unwrap();
            host.boot(10 + on, on, segment_type.clone());
            let router = Port {
                device_owner: DISTRIBUTED.into(),
                ..port(on, on, segment(on, segment_type))
            };
            plug(&mut host, on, router);
            let flows = [10 + on, on]
                .into_iter()
                .flat_map(|port| &host.plan(port).flows);
            let entrances = flows
                .filter(|(bridge, flow)| *bridge == INTEGRATION && [2, 4].contains(&flow.key.table))
                .map(|(_, flow)| flow.key.matches.get_in_port());
            assert_eq!(Vec::from_iter(entrances), [Some(OfPort(patch)); 3]);
        }
    }
}

#[test]
fn a_new_host_plans_nothing_but_itself() {
    let mut host = routed(Mode::Distributed, vxlan(7));
    host.learn(host_macs(&[2, 3]));
    assert_eq!(host.replan(), [Owner::DvrHost(host_mac(3))]);
    host.hear([host_macs(&[3])]);
    assert!(!host.plans.contains_key(&Owner::DvrHost(host_mac(2))));
}
