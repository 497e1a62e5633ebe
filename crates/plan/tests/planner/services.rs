//! `dhcp`, `dns_forwarder` and `metadata_path`: who is served, and with what.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use model::{ExtraDhcpOption, Family, Known, Port, SavedPort, Subnet, SubnetId, Subnets, Uuid};
use plan::service::{DhcpConfig, Lease, ServiceConfig};
use plan::{Awaited, BridgeId, Config, Extension, Fact, PortState, Service};

use crate::build::*;
use crate::host::Host;

const SUBNET: SubnetId = SubnetId(Uuid::from_u128(1));

pub fn turn_on(config: Config) -> Config {
    let dhcp = DhcpConfig {
        ipv6: true,
        server_mac: mac(0),
        lease_time: 86_400,
        renewal_time: None,
        rebinding_time: None,
    };
    let names = ["dhcp", "dns_forwarder", "metadata_path"];
    Config {
        extensions: names.map(|it| Extension::named(it).unwrap()).into(),
        services: ServiceConfig {
            packet_rate: NonZeroU32::new(1000),
            dhcp: Some(dhcp),
            dns_addresses: vec!["169.254.169.254:53".parse().unwrap()],
            metadata: true,
            dns_domain: "example.org".into(),
        },
        ..config
    }
}

fn subnet(enable_dhcp: bool) -> Subnets {
    Subnets(vec![Arc::new(Subnet {
        id: SUBNET,
        cidr: "10.0.0.0/24".parse().unwrap(),
        gateway: Some([10, 0, 0, 254].into()),
        enable_dhcp,
        autoconfigured: false,
        name_servers: Vec::new(),
        host_routes: Vec::new(),
    })])
}

pub fn subnets(port: u16) -> Fact {
    resource(port_id(port), Known::Is(subnet(true).into()))
}

fn guest(number: u16) -> Port {
    Port {
        fixed_ips: [(guest_ip(number as u8), Some(SUBNET))]
            .into_iter()
            .collect(),
        ..port(number, 1, segment(1, vlan(7)))
    }
}

pub fn saved(number: u16) -> Fact {
    let saved = SavedPort {
        port: guest(number).into(),
        mtu: None,
        subnets: Some(subnet(true)),
    };
    resource(port_id(number), Known::Is(saved.into()))
}

fn serving(port: Port) -> Host {
    let mut host = Host::new(Mode::Services);
    host.boot(1, 1, vlan(7));
    host.hear([known(port), subnets(1)]);
    host
}

fn lease(host: &Host) -> Option<&Lease> {
    let mut services = host.plan(1).services.iter();
    services.find_map(|(_, service)| match service {
        Service::Dhcp(lease) => Some(&**lease),
        _ => None,
    })
}

fn options(host: &Host) -> BTreeMap<u16, &[u8]> {
    let options = lease(host).unwrap().v4[0].options.iter();
    options.map(|it| (it.code, &it.value[..])).collect()
}

fn flows_to_agent(host: &Host) -> usize {
    let flows = host.flows(BridgeId::Integration);
    flows.iter().filter(|it| it.contains("controller(")).count()
}

#[test]
fn a_lease_leads_to_the_services_without_a_router() {
    let host = serving(guest(1));
    let options = options(&host);
    assert_eq!(options[&6], [169, 254, 169, 254]);
    assert_eq!(options[&12], b"host-10-0-0-1.example.org");
    assert_eq!(
        options[&121],
        [32, 169, 254, 169, 254, 0, 0, 0, 0, 0, 10, 0, 0, 254]
    );
}

#[test]
fn the_default_route_follows_a_tenants_router() {
    let to_metadata = [32, 169, 254, 169, 254, 0, 0, 0, 0];
    for (router, default) in [("", &[][..]), ("10.0.0.9", &[0, 10, 0, 0, 9])] {
        let host = with("router", router);
        for code in [121, 249] {
            assert_eq!(options(&host)[&code], [&to_metadata, default].concat());
        }
    }
}

#[test]
fn requests_that_are_not_served_are_switched() {
    let mut host = serving(guest(1));
    assert_eq!(flows_to_agent(&host), 3);
    host.hear([resource(port_id(1), Known::Is(subnet(false).into()))]);
    assert_eq!(flows_to_agent(&host), 2, "the subnet has no DHCP");
    host.hear([known(Port {
        device_owner: "network:dhcp".into(),
        ..guest(1)
    })]);
    assert_eq!(flows_to_agent(&host), 0, "the port is Neutron's own");
}

#[test]
fn a_port_is_not_up_before_it_can_be_given_a_lease() {
    let mut host = Host::new(Mode::Services);
    host.boot(1, 1, vlan(7));
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::Subnets));
    host.hear([subnets(1)]);
    assert!(matches!(host.state(1), PortState::Forwarding(_)));
}

#[test]
fn saved_facts_serve_a_held_port_until_the_server_speaks() {
    let mut host = Host::new(Mode::Services);
    host.hear([Fact::SwitchPort(
        tap(1),
        Some(inherited_vif(1, 1, vlan(7), 5)),
    )]);
    assert_eq!(lease(&host), None);
    host.hear([saved(1)]);
    assert_eq!(lease(&host).unwrap().v4[0].address, guest_ip(1));
    host.hear([resource::<Port>(port_id(1), Known::Absent)]);
    assert_eq!(lease(&host), None);
}

fn with(name: &str, value: &str) -> Host {
    let mut port = guest(1);
    let (family, name, value) = (Family::V4, name.into(), value.into());
    port.dhcp.options.push(ExtraDhcpOption {
        family,
        name,
        value,
    });
    serving(port)
}

#[test]
fn extra_options_are_read_as_dnsmasq_reads_them() {
    for (name, value, code, wanted) in [
        ("option:router", "", 3, &[][..]),
        (
            "6",
            "192.0.2.1, 192.0.2.2",
            6,
            &[192, 0, 2, 1, 192, 0, 2, 2],
        ),
        ("MTU", "9000", 26, &[0x23, 0x28]),
        ("domain-search", "a.bc,d", 119, b"\x01a\x02bc\0\x01d\0"),
        (
            "classless-static-route",
            "10.1.0.0/16,10.0.0.9",
            121,
            &[16, 10, 1, 10, 0, 0, 9],
        ),
        ("43", "01:0a:ff", 43, &[1, 10, 255]),
        ("224", "300", 224, &[1, 44]),
        ("224", "\"300\"", 224, b"300"),
    ] {
        assert_eq!(options(&with(name, value))[&code], wanted, "{name}");
    }
    for (name, value, why) in [
        ("mtu", "70000", "wrong form"),
        ("classless-static-route", "10.1.0.0/16", "wrong form"),
        ("no\nsuch", "1", "name is unknown"),
        ("54", "192.0.2.1", "no tenant can set"),
        ("tag:blue,67", "file", "only tags"),
    ] {
        let host = with(name, value);
        let [warning] = &host.plan(1).warnings[..] else {
            panic!("{name} gives no warning");
        };
        assert!(
            warning.contains(why) && !warning.contains('\n'),
            "{warning}"
        );
        assert_eq!(options(&host), options(&serving(guest(1))));
    }
}
