//! Smart NICs: which devices are plugged and removed, and above all which are not.

use model::{Binding, Known, Port, VifType, Vnic};
use plan::{Fact, HostItem, Owner, PortRole, PortState, SwitchPort, Tagging};

use crate::build::*;
use crate::host::Host;

/// As the agent adds it.
pub fn plugged(number: u16) -> SwitchPort {
    let mut port = new_vif(number);
    port.tagging = Tagging::Dead;
    if let PortRole::Vif(vif) = &mut port.role {
        vif.is_representor = true;
    }
    port
}

pub fn bound(number: u16, host: &str, vif_type: VifType, device: Option<&str>) -> Fact {
    known(Port {
        device_owner: "baremetal:none".into(),
        bindings: vec![Binding {
            vif_type,
            vnic: Vnic::SmartNic(device.map(Into::into)),
            ..binding(host, true, None)
        }],
        ..port(number, 1, segment(2, vlan(7)))
    })
}

fn smart_nic() -> Host {
    let mut host = Host::new(Mode::Appliance);
    host.hear([network(1, vec![segment(2, vlan(7))])]);
    host
}

fn plug(host: &mut Host, number: u16, device: &str) {
    let spare = Fact::SpareDevice(device.into(), true);
    host.hear([bound(number, HERE, VifType::Ovs, Some(device)), spare]);
}

fn holder(host: &Host, device: &str) -> Option<model::PortId> {
    host.switch.get(device)?.vif()?.id
}

#[test]
fn a_device_is_plugged_once_the_host_can_spare_it() {
    let mut host = smart_nic();
    host.hear([bound(1, HERE, VifType::Ovs, Some("rep0"))]);
    let owner = Owner::Port("rep0".into());
    let device = "rep0".into();
    assert_eq!(host.plans[&owner].host, [HostItem::SpareDevice { device }]);
    assert_eq!(holder(&host, "rep0"), None);
    host.hear([Fact::SpareDevice("rep0".into(), true)]);
    let status = host.plans[&owner].status.clone().unwrap();
    assert_eq!(status.state, PortState::Forwarding(local(1)));
}

#[test]
fn a_representor_goes_with_its_binding_and_not_for_want_of_news() {
    for (fact, stays) in [
        (resource::<Port>(port_id(1), Known::Unknown), true),
        (
            resource::<Port>(port_id(1), Known::Invalid("junk".into())),
            true,
        ),
        (bound(1, HERE, VifType::Unbound, Some("rep0")), true),
        (bound(1, HERE, VifType::Other, Some("rep0")), false),
        (bound(1, HERE, VifType::Ovs, Some("rep1")), false),
        (bound(1, "", VifType::Unbound, None), false),
        (bound(1, "there", VifType::Ovs, Some("rep0")), false),
        (resource::<Port>(port_id(1), Known::Absent), false),
    ] {
        let mut host = smart_nic();
        plug(&mut host, 1, "rep0");
        host.hear([fact.clone()]);
        assert_eq!(holder(&host, "rep0").is_some(), stays, "{fact:?}");
    }
}

#[test]
fn a_deleted_ports_unmarked_representor_makes_way_for_a_port_that_is_bound_here() {
    let mut host = smart_nic();
    host.hear([
        Fact::SwitchPort("rep0".into(), Some(new_vif(2))),
        resource::<Port>(port_id(2), Known::Absent),
    ]);
    for (at, vif_type) in [("there", VifType::Ovs), (HERE, VifType::Unbound)] {
        host.hear([bound(1, at, vif_type, Some("rep0"))]);
        assert_eq!(holder(&host, "rep0"), Some(port_id(2)));
    }
    host.hear([bound(1, HERE, VifType::Ovs, Some("rep0"))]);
    assert_eq!(holder(&host, "rep0"), None);
    host.hear([Fact::SpareDevice("rep0".into(), true)]);
    assert_eq!(holder(&host, "rep0"), Some(port_id(1)));
}

#[test]
fn no_other_port_is_taken_or_removed() {
    let mut host = smart_nic();
    let guests = format!("vhu{:.11}", port_id(2).to_string());
    host.hear([
        Fact::SwitchPort(guests.as_str().into(), Some(new_vif(2))),
        Fact::SwitchPort(tap(6), Some(new_vif(6))),
        resource::<Port>(port_id(6), Known::Absent),
        Fact::SwitchPort("spi-0123456789a".into(), Some(new_vif(7))),
        resource::<Port>(port_id(7), Known::Absent),
        Fact::SwitchPort("unknown".into(), Some(new_vif(8))),
        resource::<Port>(port_id(2), Known::Absent),
        Fact::SwitchPort(tap(4), Some(new_vif(4))),
        bound(4, "", VifType::Unbound, None),
        Fact::SwitchPort("uplink".into(), Some(foreign(5))),
    ]);
    plug(&mut host, 3, "rep0");
    let before = host.switch.clone();
    assert!(before.contains_key(&*guests) && before.contains_key(&tap(4)));
    for device in [
        &*guests,
        &tap(6),
        "spi-0123456789a",
        "unknown",
        "uplink",
        "patch-tun",
        "rep0",
        &tap(9),
        "ovs-system",
        "a\nb",
        "",
    ] {
        plug(&mut host, 1, device);
        let warnings = Vec::from_iter(host.plans.values().flat_map(|plan| &plan.warnings));
        assert!(
            matches!(&warnings[..], [it] if it.contains("is not plugged") && !it.contains('\n')),
            "{device}: {warnings:?}"
        );
        assert_eq!(host.switch, before, "{device}");
    }

    plug(&mut host, 1, "rep0");
    host.hear([bound(3, "", VifType::Unbound, None)]);
    host.hear([Fact::SpareDevice("rep0".into(), true)]);
    assert_eq!(holder(&host, "rep0"), Some(port_id(1)));
}
