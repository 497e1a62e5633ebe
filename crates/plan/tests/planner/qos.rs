//! The `qos` extension. The patch on `br-phys` is port 103.

use std::num::NonZeroU32;

use model::{Known, Limit, Port, QosPolicy, Remote, SegmentType, Service};
use openflow::{Action, Field, Flow, Match, MeterId, OfPort};
use plan::{
    Awaited, BridgeId, Config, DownReason, Fact, FirewallDriver, HoldScope, MeterIds, Owner,
    PortRole, PortState, Shaping, Tagging,
};

use crate::build::*;
use crate::host::Host;

fn host(qos_meter_bandwidth: bool) -> Host {
    let config = Config {
        qos_meter_bandwidth,
        ..config(Mode::Qos)
    };
    Host::starting_with(config)
}

fn limit(rate: u32) -> Option<Limit> {
    NonZeroU32::new(rate).map(|rate| Limit { rate, burst: None })
}

pub fn every_rule() -> QosPolicy {
    QosPolicy {
        egress_bandwidth: limit(100),
        ingress_bandwidth: limit(200),
        egress_packets: limit(3),
        ingress_packets: limit(u32::MAX),
        dscp: Some(26),
        minimum_bandwidth: NonZeroU32::new(50),
    }
}

fn rules(policy: QosPolicy) -> Fact {
    resource::<QosPolicy>(port_id(1), Known::Is(policy.into()))
}

fn meters(host: &Host) -> Vec<String> {
    let meters = host.plan(1).meters.iter();
    meters.map(|(id, meter)| format!("{id},{meter}")).collect()
}

fn qos_flows(host: &Host) -> Vec<String> {
    let mut flows = host.flows(BridgeId::Integration);
    flows.retain(|flow| flow.starts_with("table=58") || flow.starts_with("table=59"));
    flows
}

#[test]
fn every_rule_becomes_meters_and_flows() {
    let mut host = host(true);
    host.learn(rules(every_rule()));
    host.boot(1, 1, vlan(300));
    assert_eq!(
        meters(&host),
        [
            "16781220,pktps,bands=type=drop,rate=3000",
            "16781221,pktps,bands=type=drop,rate=4294967295",
            "16781222,kbps,bands=type=drop,rate=100",
            "16781223,kbps,bands=type=drop,rate=200"
        ]
    );
    let mac = port(1, 1, segment(1, vlan(300)))
        .mac
        .to_string()
        .to_lowercase();
    let sent = "meter:16781222,set_field:0x3e9->pkt_mark";
    let again = "set_field:0x3e9->reg5,resubmit(,59)";
    assert_eq!(qos_flows(&host), [
format!("table=58,priority=80,reg6=0,dl_vlan=1,dl_dst={mac} actions=meter:16781221,goto_table:59"),
format!("table=58,priority=80,reg6=0x1,dl_dst={mac} actions=meter:16781221,goto_table:59"),
"table=58,priority=90,reg6=0,in_port=1001 actions=meter:16781220,set_field:0x1->reg6,resubmit(,58)".into(),
format!("table=59,priority=80,reg6=0,dl_vlan=1,dl_dst={mac} actions=meter:16781223,goto_table:60"),
format!("table=59,priority=80,reg6=0x1,dl_dst={mac} actions=meter:16781223,goto_table:60"),
format!("table=59,priority=90,reg5=0,in_port=1001 actions={sent},{again}"),
format!("table=59,priority=91,ip,reg5=0,in_port=1001 actions={sent},set_field:26->ip_dscp,{again}"),
format!("table=59,priority=91,ipv6,reg5=0,in_port=1001 actions={sent},set_field:26->ip_dscp,{again}"),
]);
    assert_eq!(
        host.flows(PHYSICAL)[1],
        "table=0,priority=200,pkt_mark=0x3e9,reg4=0,in_port=103 actions=set_queue:1001,load:0x1->NXM_NX_REG4[0],resubmit(,0)"
    );
}

#[test]
fn a_minimum_bandwidth_needs_a_physical_network() {
    let mut host = host(false);
    host.learn(rules(every_rule()));
    host.boot(1, 1, SegmentType::Local);
    let Some(Shaping::Limits(limits)) = &host.plan(1).shaping else {
        panic!("{:?}", host.plan(1));
    };
    assert_eq!(
        (limits.egress, limits.ingress, limits.guarantee),
        (limit(100), limit(200), None)
    );
    assert_eq!(
        host.plan(1).warnings,
        ["its minimum bandwidth is not enforced: that needs a flat or VLAN network"]
    );
}

#[test]
fn a_new_port_waits_for_its_policy_and_a_bad_one_closes_it() {
    let mut host = host(false);
    host.boot(1, 1, vlan(300));
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::QosPolicy));
    assert_eq!(host.tagging(1), Tagging::Dead);
    host.hear([rules(every_rule())]);
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    host.hear([resource::<QosPolicy>(
        port_id(1),
        Known::Invalid("junk".into()),
    )]);
    assert_eq!(
        host.state(1),
        PortState::Closed(DownReason::Invalid("junk".into()))
    );
    assert_eq!(host.plan(1).shaping, Some(Shaping::Limits(Box::default())));
    assert_eq!(meters(&host), [""; 0]);
}

#[test]
fn an_inherited_port_keeps_its_limits_and_then_the_stock_agents_meter_ids() {
    let mut host = host(false);
    let mut port = inherited_vif(1, 1, vlan(300), 5);
    if let PortRole::Vif(vif) = &mut port.role {
        // The second is one of our own, from when the port had another ofport.
        let keys = [("egress", "4711"), ("ingress", "16777777")]
            .map(|(direction, id)| (format!("pps_{}_{direction}", port_id(1)), id.to_owned()));
        vif.meter_ids = MeterIds::read(&keys.into(), port_id(1));
    }
    host.describe(1, 1, vlan(300));
    host.hear([Fact::SwitchPort(tap(1), Some(port))]);
    assert_eq!(
        host.plan(1).shaping,
        Some(Shaping::AsFound(Some(port_id(1))))
    );
    assert_eq!(host.tagging(1), Tagging::Access(local(5)));
    host.hear([rules(every_rule())]);
    let ids: Vec<_> = host.plan(1).meters.iter().map(|(id, _)| id.0).collect();
    assert_eq!(ids, [4711, 16781221]);
}

fn filtered_port(address_pairs: &[u8]) -> Fact {
    let pair = |&guest| {
        Ok(model::AddressPair {
            mac: mac(1),
            prefix: guest_ip(guest).into(),
        })
    };
    known(Port {
        port_security: true,
        address_pairs: address_pairs.iter().map(pair).collect(),
        ..port(1, 1, segment(1, vlan(300)))
    })
}

/// Port 1 is filtered by flows, has every rule, and may use the address 10.0.0.77.
fn with_limited_port() -> Host {
    let mut config = Config {
        qos_meter_bandwidth: true,
        ..config(Mode::Qos)
    };
    config.firewall.driver = FirewallDriver::Native;
    let mut host = Host::starting_with(config);
    host.describe(1, 1, vlan(300));
    host.hear([
        filtered_port(&[77]),
        rules(every_rule()),
        group(1, true, vec![admit(Service::Any, Remote::Anywhere)]),
        port_groups(1, &[1]),
        Fact::SwitchPort(tap(1), Some(new_vif(1))),
    ]);
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    host
}

fn policy_is_unknown() -> Fact {
    resource::<QosPolicy>(port_id(1), Known::Unknown)
}

/// Those of `flows` that no plan wants any more: the ones that are held, and the ones that go.
fn unwanted(host: &Host, flows: &[(BridgeId, Flow)]) -> [Vec<String>; 2] {
    let [mut held, mut deleted] = [Vec::new(), Vec::new()];
    for (bridge, flow) in flows {
        let mut wanted = host.plans.values().flat_map(|plan| &plan.flows);
        if wanted.any(|(on, it)| on == bridge && it.key == flow.key) {
            continue;
        }
        match HoldScope::of(*bridge, flow) {
            Some(scope) if host.holds(scope) => held.push(flow.to_string()),
            _ => deleted.push(flow.to_string()),
        }
    }
    [held, deleted]
}

#[test]
fn an_open_port_that_waits_for_its_policy_keeps_its_limits_and_nothing_else() {
    let mut host = with_limited_port();
    let before = host.plan(1).flows.clone();
    // And the queue on the physical bridge.
    let limits = qos_flows(&host).len() + 1;

    host.hear([policy_is_unknown(), filtered_port(&[]), port_groups(1, &[])]);
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::QosPolicy));
    assert_eq!(host.tagging(1), Tagging::Access(local(1)));
    assert_eq!(
        host.plan(1).shaping,
        Some(Shaping::AsFound(Some(port_id(1))))
    );
    assert_eq!((meters(&host), qos_flows(&host)), (vec![], vec![]));
    let [held, deleted] = unwanted(&host, &before);
    assert_eq!(held.len(), limits, "{held:#?}");
    assert!(
        !deleted.is_empty() && deleted.iter().all(|it| it.contains("=10.0.0.77")),
        "{deleted:#?}"
    );
    assert!(
        !host
            .plans
            .contains_key(&Owner::Rule(group_id(1), model::RuleId(model::Uuid::nil())))
    );
    assert!(!host.holds(HoldScope::Rules));

    host.hear([resource::<QosPolicy>(port_id(1), Known::Absent)]);
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    assert_eq!(unwanted(&host, &before)[0], [""; 0]);
}

#[test]
fn after_a_restart_the_firewall_does_not_wait_for_the_policy() {
    let earlier = with_limited_port();
    let mut host = Host {
        planner: earlier.planner.successor(earlier.planner.config().clone()),
        ..Host::starting(Mode::Qos)
    };
    let stocks = [
        Flow::new(
            0,
            65535,
            Match::any().in_port(OfPort(1001)).reg(2, 0),
            [Action::set(Field::IpDscp, 26)],
        ),
        Flow::new(
            58,
            100,
            Match::any().vlan(1).eth_dst(mac(1)),
            [Action::Meter(MeterId(7)), Action::GotoTable(59)],
        ),
    ];
    let mut found = earlier.plan(1).flows.clone();
    found.extend(stocks.map(|flow| (BridgeId::Integration, flow)));
    host.hear([Fact::SwitchPort(
        tap(1),
        Some(inherited_vif(1, 1, vlan(300), 1)),
    )]);
    assert!(host.plan(1).status.as_ref().unwrap().is_held);
    assert_eq!(unwanted(&host, &found)[1], [""; 0]);

    host.describe(1, 1, vlan(300));
    host.hear([filtered_port(&[]), port_groups(1, &[])]);
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::QosPolicy));
    assert!(!host.plan(1).status.as_ref().unwrap().is_held);
    let [held, deleted] = unwanted(&host, &found);
    assert_eq!(held.len(), qos_flows(&earlier).len() + 3, "{held:#?}");
    assert!(
        !deleted.is_empty() && deleted.iter().all(|it| it.contains("=10.0.0.77")),
        "{deleted:#?}"
    );
}

#[test]
fn a_port_that_is_not_open_yet_stays_closed_until_its_limits_are_known() {
    let open = with_limited_port().switch[&tap(1)].clone();
    let mut replugged = open.clone();
    replugged.ofport = plan::OfportState::Valid(OfPort(7));
    // Its plan has it open, and neither its flows nor its tag have reached the switch.
    let untagged = plan::SwitchPort {
        tagging: Tagging::Dead,
        ..open
    };
    for port in [replugged, untagged] {
        let mut host = with_limited_port();
        host.hear([policy_is_unknown(), Fact::SwitchPort(tap(1), Some(port))]);
        assert_eq!(host.state(1), PortState::Awaiting(Awaited::QosPolicy));
        assert_eq!(host.tagging(1), Tagging::Dead);
        host.hear([rules(every_rule())]);
        assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    }
}
