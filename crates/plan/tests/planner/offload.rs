//! Hardware offload: the plan uses nothing that would keep a NIC from taking ordinary traffic.

use model::{Family, Known, Port, QosPolicy, Remote, RuleSpec, Service, Vnic};
use openflow::OfPort;
use plan::{Config, Extension, Fact, HoldScope, Owner, Row};

use crate::build::*;
use crate::host::Host;

const OBSTACLES: [&str; 4] = ["pkt_mark", "egress_pkt_mark", "set_queue:0", "ct_nw_proto"];

fn guarantee(vnic: Vnic) -> Fact {
    let mut port = Port {
        port_security: true,
        ..port(1, 1, segment(1, vlan(300)))
    };
    port.bindings[0].vnic = vnic;
    known(port)
}

fn busy_host() -> Host {
    let config = Config {
        extensions: [Extension::named("qos").unwrap()].into(),
        ..config(Mode::NativeFirewall)
    };
    let mut host = Host::starting_with(config);
    host.hear([Fact::InheritedTunnelFlows(Vec::new())]);
    let services = [
        Service::Ports(17, 53..=53),
        Service::Icmp {
            kind: 8,
            code: None,
        },
        Service::Protocol(47),
    ];
    let rules = [Family::V4, Family::V6].into_iter().flat_map(|family| {
        (services.clone()).map(|it| RuleSpec {
            family,
            ..admit(it, Remote::Anywhere)
        })
    });
    host.learn(group(1, true, rules.collect()));
    host.learn(port_groups(1, &[1]));
    let policy = Known::Is(crate::qos::every_rule().into());
    host.learn(resource::<QosPolicy>(port_id(1), policy));
    host.learn(resource::<QosPolicy>(port_id(2), Known::Absent));
    host.boot(1, 1, vlan(300));
    host.boot(2, 2, vxlan(7));
    host.hear([
        guarantee(Vnic::Normal),
        Fact::FdbTable(fdb(2, vxlan(7), &[flood(2)])),
    ]);
    host
}

/// Without the flows that only packets which no rule allows come to.
fn obstacles(host: &Host) -> Vec<&'static str> {
    let mut text = String::new();
    for plan in host.plans.values() {
        let flows = plan.flows.iter().filter(|(_, flow)| flow.key.priority > 26);
        text.extend(flows.map(|(_, flow)| flow.to_string()));
        for (_, row) in &plan.rows {
            if let Row::Tunnel { options, .. } = row {
                text.extend(options.keys().cloned());
            }
        }
    }
    OBSTACLES
        .into_iter()
        .filter(|it| text.contains(it))
        .collect()
}

#[test]
fn nothing_that_tc_lacks_is_planned_while_it_is_on() {
    let mut host = busy_host();
    let before = host.plans.clone();
    assert_eq!(obstacles(&host), OBSTACLES);
    host.hear([Fact::HardwareOffload(true)]);
    assert_eq!(obstacles(&host), [""; 0]);
    host.hear([Fact::HardwareOffload(false)]);
    assert_eq!(host.plans, before);
}

#[test]
fn a_minimum_bandwidth_goes_by_mac_and_takes_no_function_off_the_nic() {
    let mut host = busy_host();
    host.hear([Fact::HardwareOffload(true)]);
    let owner = Owner::Port(tap(1));
    let queued = |host: &Host| {
        let mut flows = host.plans[&owner].flows.iter();
        flows
            .find(|(bridge, _)| *bridge == PHYSICAL)
            .map(|(_, flow)| flow.clone())
    };
    let flow = queued(&host).unwrap();
    let text = flow.to_string();
    assert!(
        text.contains("dl_vlan=1,dl_src=fa:16:3e:00:00:01 actions=set_queue:1001,"),
        "{text}"
    );
    let qos = Extension::named("qos").unwrap();
    assert_eq!(
        HoldScope::of(PHYSICAL, &flow),
        Some(HoldScope::ExtensionPort(qos, OfPort(1001)))
    );

    host.hear([guarantee(Vnic::Function)]);
    assert_eq!(queued(&host), None);
    assert!(host.plans[&owner].warnings[0].contains("minimum bandwidth is not enforced"));
}
