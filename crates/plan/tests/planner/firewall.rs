//! The native firewall's plan, where the lab cannot go: thousands of groups, and ports on two hosts.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use model::{
    AddressGroupId, Member, PolicyChange, Port, Remote, RuleId, RuleSpec, Service, SetId, Uuid,
};
use plan::{Awaited, BridgeId, Fact, HoldScope, Owner, PortState, Tagging};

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

fn address_group(number: u128) -> SetId {
    SetId::AddressGroup(AddressGroupId(Uuid::from_u128(number)))
}

fn join(set: SetId, number: u32) -> Fact {
    let prefix = IpAddr::from(Ipv4Addr::from_bits(0x0a00_0000 + number)).into();
    Fact::Policy(PolicyChange::Member(
        set,
        Member { prefix, mac: None },
        true,
    ))
}

fn tcp(ports: RangeInclusive<u16>, remote: Remote) -> RuleSpec {
    admit(Service::Ports(6, ports), remote)
}

fn claims(host: &Host) -> usize {
    host.plans.values().map(|plan| plan.flows.len()).sum()
}

/// One round with the switch, as the agent paces it.
fn slice(host: &mut Host) -> Vec<Owner> {
    host.planner.limit_rule_flows(100);
    let revised = host.replan();
    host.hear([]);
    revised
}

#[test]
fn a_member_of_thousands_of_sets_still_fits_a_message() {
    let mut host = Host::new(Mode::NativeFirewall);
    let sets = Vec::from_iter((0..5000).map(address_group));
    sets.iter().for_each(|&set| host.learn(join(set, 1)));
    let rules = sets
        .iter()
        .map(|&set| admit(Service::Any, Remote::Set(set)));
    host.learn(group(1, true, rules.collect()));
    describe_filtered(&mut host, 1, &[1]);
    host.replan();
    let mut claims = BTreeMap::<_, usize>::new();
    for (_, flow) in host.plans.values().flat_map(|plan| &plan.flows) {
        *claims.entry(&flow.key).or_default() += 1;
    }
    // A conjunction action takes 16 bytes of a message's 65,535.
    let most = claims.into_values().max().unwrap();
    assert!((5000 / 16..400).contains(&most), "{most}");
}

#[test]
fn groups_that_name_one_set_share_its_members_flows() {
    let with_groups = |count| {
        let mut host = Host::new(Mode::NativeFirewall);
        let set = address_group(1);
        (0..500).for_each(|number| host.learn(join(set, number)));
        for number in 0..count {
            host.learn(group(number, true, vec![tcp(22..=22, Remote::Set(set))]));
        }
        describe_filtered(&mut host, 1, &Vec::from_iter(0..count));
        host.hear([]);
        claims(&host)
    };
    // Each leg of a rule: whole packets, first fragments and later ones.
    assert_eq!(with_groups(100) - with_groups(1), 99 * 6);
    assert!(with_groups(1) > 2 * 500);
}

#[test]
fn a_new_rule_plans_no_other() {
    let mut host = Host::new(Mode::NativeFirewall);
    let rules = |count| Vec::from_iter((0..count).map(|it| tcp(it + 1..=9000, Remote::Anywhere)));
    host.learn(group(1, true, rules(20)));
    describe_filtered(&mut host, 1, &[1]);
    host.hear([]);
    host.learn(group(1, true, rules(21)));
    let new = Owner::Rule(group_id(1), RuleId(Uuid::from_u128(20)));
    assert_eq!(host.replan(), [Owner::SecurityGroup(group_id(1)), new]);
}

#[test]
fn a_revocation_and_a_plug_overtake_another_tenants_load() {
    let mut host = Host::new(Mode::NativeFirewall);
    host.learn(group(2, true, vec![tcp(22..=22, Remote::Anywhere)]));
    describe_filtered(&mut host, 2, &[2]);
    host.hear([]);
    let set = address_group(1);
    (0..500).for_each(|number| host.learn(join(set, number)));
    let rules = (1..30).map(|port| tcp(port..=9000, Remote::Set(set)));
    host.learn(group(1, true, rules.collect()));
    describe_filtered(&mut host, 1, &[1]);
    let before = claims(&host);
    slice(&mut host);
    assert!((before + 100..before + 120).contains(&claims(&host)));
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::Rules));
    assert_eq!(host.tagging(1), Tagging::Dead);

    host.learn(group(2, true, Vec::new()));
    host.learn(group(3, true, vec![tcp(80..=80, Remote::Anywhere)]));
    describe_filtered(&mut host, 3, &[3]);
    slice(&mut host);
    let revoked = Owner::Rule(group_id(2), RuleId(Uuid::nil()));
    assert!(!host.plans.contains_key(&revoked));
    assert_eq!(host.state(3), PortState::Forwarding(local(1)));
    while host.planner.has_waiting_rules() {
        assert_eq!(host.state(1), PortState::Awaiting(Awaited::Rules));
        slice(&mut host);
    }
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
}

#[test]
fn a_plug_overtakes_many_groups_that_are_each_smaller_than_its_own() {
    let mut host = Host::new(Mode::NativeFirewall);
    let rules = |count| Vec::from_iter((1..=count).map(|it| tcp(it..=it, Remote::Anywhere)));
    (10..110).for_each(|number| host.learn(group(number, true, rules(10))));
    describe_filtered(&mut host, 1, &Vec::from_iter(10..110));
    slice(&mut host);
    host.learn(group(2, true, rules(20)));
    describe_filtered(&mut host, 2, &[2]);
    (0..3).for_each(|_| drop(slice(&mut host)));
    assert_eq!(host.state(2), PortState::Forwarding(local(1)));
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::Rules));
}

#[test]
fn an_open_port_keeps_its_old_groups_until_the_new_have_all_their_flows() {
    let mut host = Host::new(Mode::NativeFirewall);
    host.learn(group(1, true, vec![tcp(22..=22, Remote::Anywhere)]));
    describe_filtered(&mut host, 1, &[1]);
    host.hear([]);
    let rules = (1..100).map(|port| tcp(port..=port, Remote::Anywhere));
    host.learn(group(2, true, rules.collect()));
    host.learn(port_groups(1, &[2]));
    let lists_groups = |host: &Host| {
        (host.flows(BridgeId::Integration).iter()).any(|flow| flow.contains("->reg11"))
    };
    slice(&mut host);
    assert_eq!(host.tagging(1), Tagging::Access(local(1)));
    assert!(host.holds(HoldScope::Rules) && !host.holds(HoldScope::Shared) && !lists_groups(&host));
    while host.planner.has_waiting_rules() {
        slice(&mut host);
    }
    assert!(!host.holds(HoldScope::Rules) && lists_groups(&host));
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
    let warnings = &host.plans[&Owner::SecurityGroup(group_id(1))].warnings;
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
        host.plan(1).warnings,
        ["an address pair is left out: it is junk"]
    );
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
            "ip,reg9=0x12/0x3f,dl_dst=fa:16:3e:00:00:09",
            "ip,reg9=0x22/0x3f",
            "ip,reg10=0x12/0x3f,dl_src=fa:16:3e:00:00:09",
            "ip,reg10=0x22/0x3f"
        ]
    );
}
