//! The native firewall's plan, where the lab cannot go: thousands of groups, and ports on two hosts.

use std::collections::BTreeMap;

use neutron::{Member, PolicyChange, Port, Remote, Service, SetId};
use plan::{BridgeId, Fact, Owner, PortState};

use crate::build::*;
use crate::host::Host;

fn describe_filtered(host: &mut Host, number: u16, groups: &[u16]) {
    host.describe(number, 1, vlan(100));
    host.learn(known(Port {
        port_security: true,
        ..port(number, 1, segment(1, vlan(100)))
    }));
    host.learn(port_groups(number, groups));
    host.put(tap(number), new_vif(number));
}

#[test]
fn a_service_that_thousands_of_groups_share_still_fits_a_message() {
    let mut host = Host::new(Mode::NativeFirewall);
    let groups: Vec<_> = (0..5000).collect();
    for &number in &groups {
        host.learn(group(
            number,
            true,
            vec![admit(Service::Any, Remote::Anywhere)],
        ));
    }
    describe_filtered(&mut host, 1, &groups);
    host.replan();
    let mut claims = BTreeMap::<_, usize>::new();
    for (_, flow) in host.plans.values().flat_map(|plan| &plan.flows) {
        *claims.entry(&flow.key).or_default() += 1;
    }
    // A conjunction action takes 16 bytes of a message's 65,535.
    assert_eq!(claims.into_values().max(), Some(5000_usize.div_ceil(16)));
}

#[test]
fn a_rule_that_cannot_be_expressed_is_left_out_and_closes_no_port() {
    let with_rules = |rules| {
        let mut host = Host::new(Mode::NativeFirewall);
        host.learn(group(1, true, rules));
        describe_filtered(&mut host, 1, &[1]);
        host.hear([]);
        host
    };
    let [ssh, dccp] = [(6, 22), (33, 80)]
        .map(|(protocol, port)| admit(Service::Ports(protocol, port..=port), Remote::Anywhere));
    let (host, plain) = (with_rules(vec![ssh.clone(), dccp]), with_rules(vec![ssh]));
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    assert_eq!(
        host.flows(BridgeId::Integration),
        plain.flows(BridgeId::Integration)
    );
    let warnings = &host.plans[&Owner::Rules(group_id(1))].warnings;
    assert!(
        matches!(&warnings[..], [only] if only.contains("left out") && only.contains("protocol 33")),
        "{warnings:?}"
    );
}

#[test]
fn an_address_pair_that_cannot_be_read_is_left_out_and_closes_no_port() {
    let mut host = Host::new(Mode::NativeFirewall);
    describe_filtered(&mut host, 1, &[]);
    host.hear([]);
    let flows = host.flows(BridgeId::Integration);
    host.hear([known(Port {
        port_security: true,
        address_pairs: vec![Err("it is junk".into())],
        ..port(1, 1, segment(1, vlan(100)))
    })]);
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    assert_eq!(host.flows(BridgeId::Integration), flows);
    assert_eq!(
        host.plans[&Owner::Port(tap(1))].warnings,
        ["an address pair is left out: it is junk"]
    );
}

#[test]
fn a_port_that_may_be_live_on_another_host_is_left_to_mac_learning() {
    let settled = port(1, 1, segment(1, vlan(100)));
    let ha_router = Port {
        device_owner: "network:ha_router_replicated_interface".into(),
        ..settled.clone()
    };
    let arriving = Port {
        bindings: vec![binding("there", true, Some(HERE))],
        ..settled.clone()
    };
    let leaving = Port {
        bindings: vec![binding(HERE, true, Some("there"))],
        ..settled.clone()
    };
    for (port, action) in [
        (settled, "output:1001"),
        (ha_router, "goto_table:94"),
        (arriving, "goto_table:94"),
        (leaving, "goto_table:94"),
    ] {
        let mut host = Host::new(Mode::NativeFirewall);
        host.describe(1, 1, vlan(100));
        host.hear([known(port), Fact::SwitchPort(tap(1), Some(new_vif(1)))]);
        let flows = host.flows(BridgeId::Integration);
        let to_port = flows
            .iter()
            .find(|flow| flow.contains("dl_dst=fa:16:3e:00:00:01"));
        assert_eq!(
            to_port.and_then(|flow| flow.split("actions=").nth(1)),
            Some(action)
        );
    }
}

#[test]
fn a_members_catch_all_pair_opens_by_its_mac_and_is_answered_by_any_way() {
    let mut host = Host::new(Mode::NativeFirewall);
    let (set, member) = (
        SetId::Group(group_id(1)),
        Member {
            prefix: "0.0.0.0/0".parse().unwrap(),
            mac: Some(mac(9)),
        },
    );
    host.learn(group(1, true, vec![admit(Service::Any, Remote::Set(set))]));
    describe_filtered(&mut host, 1, &[1]);
    host.hear([Fact::Policy(PolicyChange::Member(set, member, true))]);
    let flows = &host.plans[&Owner::Member(set, member)].flows;
    let matches: Vec<_> = flows
        .iter()
        .map(|(_, flow)| flow.key.matches.to_string())
        .collect();
    assert_eq!(
        matches,
        [
            "ct_state=-rpl,ip,dl_src=fa:16:3e:00:00:09",
            "ct_state=+rpl,ip,nw_dst=0.0.0.0/1",
            "ct_state=+rpl,ip,nw_dst=128.0.0.0/1"
        ]
    );
}
