//! The `fdb` extension: which MACs the shared NICs are to list.

use model::{Port, SegmentType};
use plan::{Config, Extension};

use crate::build::*;
use crate::host::Host;

fn sharing_host() -> Host {
    let config = Config {
        extensions: [Extension::named("fdb").unwrap()].into(),
        fdb_devices: [("physnet1".into(), ["eth1".into(), "eth2".into()].into())].into(),
        ..config(Mode::NoTunnels)
    };
    Host::starting_with(config)
}

fn entries(host: &Host) -> Vec<String> {
    let items = host.plans.values().flat_map(|plan| &plan.host);
    items.map(ToString::to_string).collect()
}

fn entries_of(guest: u8) -> [String; 2] {
    ["eth1", "eth2"]
        .map(|device| format!("the FDB entry for fa:16:3e:00:00:{guest:02x} on {device}"))
}

#[test]
fn each_nic_of_a_physnet_lists_its_open_ports_and_no_others() {
    let mut host = sharing_host();
    host.boot(1, 1, vlan(7));
    host.boot(2, 2, SegmentType::Local);
    assert_eq!(entries(&host), entries_of(1));
    host.hear([known(Port {
        admin_state_up: false,
        ..port(1, 1, segment(1, vlan(7)))
    })]);
    assert_eq!(entries(&host), [""; 0]);
}

#[test]
fn only_the_host_that_has_the_mac_lists_it() {
    let mut host = sharing_host();
    host.boot(1, 1, vlan(7));
    for (owner, active, migrating_to, is_listed) in [
        ("compute:nova", HERE, Some("there"), true),
        ("compute:nova", "there", Some(HERE), false),
        (
            "network:ha_router_replicated_interface",
            "there",
            None,
            false,
        ),
        ("network:router_gateway", HERE, None, true),
        (DISTRIBUTED, "", None, true),
    ] {
        host.hear([known(Port {
            device_owner: owner.into(),
            bindings: vec![binding(active, true, migrating_to)],
            ..port(1, 1, segment(1, vlan(7)))
        })]);
        assert_eq!(host.state(1), plan::PortState::Forwarding(local(1)));
        assert_eq!(
            entries(&host) == entries_of(1),
            is_listed,
            "{owner} on {active}"
        );
    }
}
