//! The `local_ip` extension: who serves an address, how, and what stays while that is unknown.

use std::collections::BTreeSet;

use model::{Known, LocalIp, LocalIps, Port};
use openflow::{Action, OfPort};
use plan::{BridgeId, Config, Extension, Fact, HoldScope, Owner};

use crate::build::*;
use crate::host::Host;

fn extension() -> Extension {
    Extension::named("local_ip").unwrap()
}

fn host(mode: Mode, static_nat: bool) -> Host {
    let config = Config {
        extensions: [extension()].into(),
        static_nat,
        ..config(mode)
    };
    Host::starting_with(config)
}

pub fn serves(port: u16, address: u8) -> Fact {
    serves_from(1, port, &[address])
}

fn serves_from(network: u16, port: u16, addresses: &[u8]) -> Fact {
    let associations = addresses.iter().map(|&address| LocalIp {
        address: guest_ip(address),
        network: Some(network_id(network)),
        fixed_ip: guest_ip(port as u8),
    });
    let all = LocalIps(associations.collect());
    resource::<LocalIps>(port_id(port), Known::Is(all.into()))
}

/// The word that follows `key`.
fn after<'a>(flow: &'a str, key: &str) -> Option<&'a str> {
    flow.split_once(key)?.1.split([',', ' ', '-', ')']).next()
}

fn flows_with(host: &Host, text: &str) -> Vec<String> {
    let mut flows = host.flows(BridgeId::Integration);
    flows.retain(|flow| flow.contains(text));
    flows
}

#[test]
fn only_the_guests_of_a_network_with_an_association_are_steered() {
    let mut host = host(Mode::NoTunnels, false);
    host.boot(1, 1, vlan(7));
    host.boot(2, 1, vlan(7));
    host.boot(3, 2, vlan(8));
    host.boot(4, 1, vlan(7));
    host.hear([known(Port {
        device_owner: "network:dhcp".into(),
        ..port(4, 1, segment(1, vlan(7)))
    })]);
    let before = host.flows(BridgeId::Integration);
    host.hear([serves(1, 99)]);
    assert_eq!(
        flows_with(&host, "goto_table:30"),
        [1001, 1002].map(|it| format!("table=0,priority=8,in_port={it} actions=goto_table:30"))
    );
    assert_eq!(
        flows_with(&host, "ct(commit,table=31,zone=1,nat(dst=10.0.0.1))").len(),
        1
    );
    host.hear([resource::<LocalIps>(port_id(1), Known::Absent)]);
    assert_eq!(host.flows(BridgeId::Integration), before);
}

#[test]
fn conntrack_translates_for_no_port_that_flows_filter() {
    for (static_nat, is_filtered, is_tracked) in [
        (false, false, true),
        (true, false, false),
        (false, true, false),
    ] {
        let mut host = host(Mode::NativeFirewall, static_nat);
        host.boot(1, 1, vlan(7));
        let port = Port {
            port_security: is_filtered,
            ..port(1, 1, segment(1, vlan(7)))
        };
        host.hear([known(port), port_groups(1, &[]), serves(1, 99)]);
        assert_eq!(!flows_with(&host, "nat(").is_empty(), is_tracked);
        assert_eq!(flows_with(&host, "set_field:10.0.0.1->ip_dst").len(), 1);
    }
}

#[test]
fn each_caller_has_an_allowance_of_its_own() {
    let mut host = host(Mode::NoTunnels, true);
    for number in 1..=3 {
        host.boot(number, 1, vlan(7));
    }
    host.hear([serves(1, 99)]);
    let allowances = [2, 3].map(|caller| {
        let flows = host.plan(caller).flows.iter();
        let actions = flows.flat_map(|(_, flow)| flow.actions.iter());
        BTreeSet::from_iter(actions.filter_map(|action| match action {
            Action::Learn(it) if it.table == 31 => Some((it.cookie & 0xffff, it.limit)),
            _ => None,
        }))
    });
    assert_eq!(
        allowances,
        [1002, 1003].map(|it| BTreeSet::from([(it, 1 << 18)]))
    );
}

#[test]
fn no_answer_comes_from_an_address_that_the_port_has_lost() {
    let mut host = host(Mode::NoTunnels, false);
    host.boot(1, 1, vlan(7));
    for (addresses, expected) in [
        (&[98, 99][..], &["10.0.0.1", "10.0.0.98", "10.0.0.99"][..]),
        (&[99], &["10.0.0.1", "10.0.0.99"]),
    ] {
        host.hear([serves_from(1, 1, addresses)]);
        let sources = |text, key| {
            let flows = flows_with(&host, text);
            let sources = flows.iter().filter_map(|it| after(it, key));
            Vec::from_iter(BTreeSet::from_iter(sources.map(String::from)))
        };
        assert_eq!(sources("reg4=0x90000000/", "nw_src="), expected);
        assert_eq!(sources("->ip_src", "actions=set_field:"), expected[1..]);
    }
    let others = "table=31,priority=21,reg4=0x90000000/0xf0000000 actions=drop";
    let fixed = &host.plans[&Owner::Bridge(BridgeId::Integration)].flows;
    assert!(fixed.iter().any(|(_, flow)| flow.to_string() == others));
}

#[test]
fn an_address_from_another_network_draws_only_its_own_projects_calls() {
    for mode in [Mode::NoTunnels, Mode::NativeFirewall] {
        let mut host = host(mode, false);
        for (number, project) in [(1, "blue"), (2, "blue"), (3, "red")] {
            host.boot(number, 1, vlan(7));
            let mut port = port(number, 1, segment(1, vlan(7)));
            port.labels.project = project.into();
            host.hear([known(port)]);
        }
        for (network, expected) in [(1, [true, true]), (2, [true, false])] {
            host.hear([serves_from(network, 1, &[99])]);
            let mut draws = flows_with(&host, "=10.0.0.99");
            draws.retain(|it| it.contains("->eth_dst") || it.contains("->arp_sha"));
            assert_eq!(draws.len(), 2, "{draws:?}");
            for (caller, is_drawn) in [1002, 1003].into_iter().zip(expected) {
                let mut ways_in = flows_with(&host, &format!("in_port={caller}"));
                ways_in.retain(|it| it.contains("resubmit(,31)"));
                assert_eq!(ways_in.len(), 2, "{ways_in:?}");
                for (way_in, draw) in ways_in
                    .iter()
                    .flat_map(|a| draws.iter().map(move |b| (a, b)))
                {
                    let has_label = |label| way_in.contains(&format!("set_field:{label}->reg11"));
                    assert_eq!(
                        after(draw, "reg11=").is_none_or(has_label),
                        is_drawn,
                        "{way_in} {draw}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_port_serves_only_where_its_guest_runs_and_while_it_has_its_address() {
    let mut host = host(Mode::NoTunnels, false);
    host.boot(1, 1, vlan(7));
    host.hear([serves(1, 99)]);
    let plain = || port(1, 1, segment(1, vlan(7)));
    let arriving = Port {
        bindings: vec![binding("there", true, Some(HERE))],
        ..plain()
    };
    let readdressed = Port {
        fixed_ips: vec![guest_ip(2)].into(),
        ..plain()
    };
    for (port, is_served) in [(plain(), true), (arriving, false), (readdressed, false)] {
        host.hear([known(port)]);
        assert_eq!(host.state(1), plan::PortState::Forwarding(local(1)));
        assert_eq!(!flows_with(&host, "10.0.0.99").is_empty(), is_served);
    }
    assert_eq!(
        host.plan(1).warnings,
        ["local IP 10.0.0.99 is left out: the port no longer has 10.0.0.1"]
    );
}

#[test]
fn an_earlier_agents_flows_stay_until_the_networks_associations_are_known() {
    let mut earlier = host(Mode::NoTunnels, false);
    let mut host = host(Mode::NoTunnels, false);
    for number in [1, 2] {
        earlier.boot(number, 1, vlan(7));
        host.describe(number, 1, vlan(7));
        host.put(tap(number), inherited_vif(number, 1, vlan(7), 1));
    }
    let without = earlier.plans.clone();
    earlier.hear([serves(1, 99)]);
    let flows = earlier.plans.iter().flat_map(|(owner, plan)| {
        (plan.flows.iter()).filter(|it| !without[owner].flows.contains(it))
    });
    let scopes = Vec::from_iter(flows.map(|(bridge, flow)| HoldScope::of(*bridge, flow).unwrap()));
    assert!(scopes.contains(&HoldScope::ExtensionPort(extension(), OfPort(1002))));

    host.hear([resource::<LocalIps>(port_id(2), Known::Absent)]);
    assert!(scopes.iter().all(|&scope| host.holds(scope)), "{scopes:?}");
    host.hear([resource::<LocalIps>(port_id(1), Known::Absent)]);
    assert!(!scopes.iter().any(|&scope| host.holds(scope)));
}
