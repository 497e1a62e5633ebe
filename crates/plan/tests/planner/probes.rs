//! Which ports get probes for the connections that they brought from another host.

use model::{Binding, Direction, Port, Remote, RuleSpec, Service};
use netfilter::{Match, Piece, Target};
use plan::{DeviceRules, Fact};

use crate::build::*;
use crate::host::Host;

const THERE: &str = "there";
const FIREWALLS: [Mode; 2] = [Mode::NativeFirewall, Mode::HybridFirewall];

fn bound(owner: &str, bindings: &[Binding]) -> Fact {
    known(Port {
        port_security: true,
        device_owner: owner.into(),
        bindings: bindings.to_vec(),
        ..port(1, 1, segment(1, vlan(100)))
    })
}

fn settled() -> Fact {
    bound("compute:nova", &[binding(HERE, true, None)])
}

fn arriving() -> Fact {
    let bindings = [binding(THERE, true, None), binding(HERE, false, None)];
    bound("compute:nova", &bindings)
}

fn call(service: Service) -> RuleSpec {
    RuleSpec {
        direction: Direction::Egress,
        ..admit(service, Remote::Anywhere)
    }
}

fn host(mode: Mode, stateful: bool, port: Fact) -> Host {
    let mut host = Host::new(mode);
    host.describe(1, 1, vlan(100));
    let rules = [Service::Ports(6, 443..=443), Service::Ports(17, 53..=53)];
    host.hear([
        group(1, stateful, rules.map(call).into()),
        port,
        port_groups(1, &[1]),
        Fact::SwitchPort(tap(1), Some(new_vif(1))),
    ]);
    host.hear([Fact::DeviceRules(device(1), DeviceRules::Filter)]);
    host
}

fn gets_probes(host: &Host) -> bool {
    let asks = |piece: &Piece| match piece {
        Piece::Chain(_, rules) => rules.iter().any(|it| it.target() == Target::Probe),
        _ => false,
    };
    let flows = host.flows(plan::BridgeId::Integration);
    host.plan(1).netfilter.iter().any(asks) || flows.iter().any(|it| it.contains("controller"))
}

#[test]
fn a_port_gets_probes_from_its_arrival_until_it_is_plugged_anew() {
    for mode in FIREWALLS {
        let mut host = host(mode, true, arriving());
        assert!(gets_probes(&host), "{mode:?}");
        host.hear([settled()]);
        assert!(gets_probes(&host), "{mode:?}");
        host.unplug(1);
        host.hear([Fact::SwitchPort(tap(1), Some(new_vif(1)))]);
        assert!(!gets_probes(&host), "{mode:?}");
        assert!(host.plan(1).meters.is_empty());
    }
}

#[test]
fn only_a_stateful_port_that_comes_from_another_host_gets_probes() {
    let leaving = [
        binding(HERE, true, Some(THERE)),
        binding(THERE, false, None),
    ];
    let activated = [binding(HERE, true, Some(HERE))];
    let elsewhere = [binding(THERE, true, None)];
    for mode in FIREWALLS {
        for (what, stateful, port, wanted) in [
            ("settled", true, settled(), false),
            ("leaving", true, bound("compute:nova", &leaving), false),
            ("stateless", false, arriving(), false),
            ("no guest's", true, bound("Octavia", &elsewhere), false),
            ("activated", true, bound("compute:nova", &activated), true),
            ("a subport", true, bound("trunk:subport", &elsewhere), true),
        ] {
            let found = gets_probes(&host(mode, stateful, port));
            assert_eq!(found, wanted, "{what}, under {mode:?}");
        }
    }
}

#[test]
fn the_switch_meters_what_it_hands_over() {
    let host = host(Mode::NativeFirewall, true, arriving());
    let [(id, meter)] = host.plan(1).meters[..] else {
        panic!("{:?}", host.plan(1).meters);
    };
    assert_eq!(
        (meter.rate.get(), meter.unit),
        (100, openflow::MeterUnit::Packets)
    );
    for (_, flow) in &host.plan(1).flows {
        if flow.to_string().contains("controller") {
            assert_eq!(flow.actions[0], openflow::Action::Meter(id));
        }
    }
}

#[test]
fn iptables_asks_for_probes_by_the_present_rules_for_tcp() {
    let asked_for = |host: &Host| {
        let rules = host
            .plan(1)
            .netfilter
            .iter()
            .filter_map(|piece| match piece {
                Piece::Rule(chain, rule) if chain.name.as_str().starts_with('q') => Some(rule),
                _ => None,
            });
        Vec::from_iter(rules.map(|rule| rule.matches().to_vec()))
    };
    let from = |port| {
        [
            Match::Protocol(6),
            Match::Ports(netfilter::End::Source, port, port),
        ]
    };
    let mut host = host(Mode::HybridFirewall, true, arriving());
    assert_eq!(asked_for(&host), [from(443)]);
    host.hear([group(1, true, vec![call(Service::Ports(6, 80..=80))])]);
    assert_eq!(asked_for(&host), [from(80)]);
}
