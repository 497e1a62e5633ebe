//! The `local_ip` extension: who serves an address, how, and what stays while that is unknown.

use model::{Known, LocalIp, LocalIps, Port};
use openflow::OfPort;
use plan::{BridgeId, Config, Extension, Fact, HoldScope, Owner, Planner};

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
    Host {
        planner: Planner::new(config, HERE.into()),
        ..Host::starting(mode)
    }
}

pub fn serves(port: u16, address: u8) -> Fact {
    let association = LocalIp {
        address: guest_ip(address),
        fixed_ip: guest_ip(port as u8),
    };
    resource::<LocalIps>(
        port_id(port),
        Known::Is(LocalIps([association].into()).into()),
    )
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
        assert_eq!(flows_with(&host, "set_field:10.0.0.1->ip_dst").len(), 4);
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
        host.plans[&Owner::Port(tap(1))].warnings,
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
