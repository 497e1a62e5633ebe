//! Trunks, and ports on ancillary bridges.

use model::{Binding, Known, Port, TrunkId, Uuid};
use model::{DeviceOwner, Subport, Trunk};
use openflow::OfPort;
use plan::trunk::{self, Bridge, End, Guest, ParentBinding, State, Wiring, WiringState};
use plan::{
    AncillaryPort, DownReason, Fact, OfportState, Owner, OwnerPlan, PortName, PortState, Row,
    Tagging,
};

use crate::build::*;
use crate::host::Host;

fn trunk_id(number: u16) -> TrunkId {
    TrunkId(Uuid::from_u128(u128::from(number) << 96))
}

/// A trunk has the number of its parent port.
pub fn bridge_name(number: u16) -> PortName {
    trunk::bridge_name(trunk_id(number))
}

pub fn inner(port: u16, is_parent: bool) -> PortName {
    trunk::inner_of(&trunk::outer_name(port_id(port), is_parent)).unwrap()
}

/// Each subport with its tag.
pub fn described(parent: u16, subports: &[(u16, u16)]) -> Fact {
    let subport = |&(port, vlan): &(u16, u16)| Subport {
        port: port_id(port),
        vlan: Some(vlan).filter(|&vlan| vlan != 0),
    };
    let trunk = Trunk {
        id: trunk_id(parent),
        parent: port_id(parent),
        subports: subports.iter().map(subport).collect(),
    };
    resource::<Trunk>(trunk.parent, Known::Is(trunk.into()))
}

/// The bridge as os-vif leaves it.
pub fn plugged(guest: Option<u16>) -> Bridge {
    Bridge {
        vacant: guest.is_none(),
        guest: guest.map(|guest| Guest {
            name: format!("tap{guest}").into(),
            id: port_id(guest),
            mac: mac(guest as u8),
            incarnation: 0,
            ofport: OfportState::Valid(OfPort(1)),
        }),
        settled: true,
        ..Bridge::default()
    }
}

/// What the switch shows once `wiring` is written.
pub fn wired(host: &Host, name: &PortName, wiring: &Wiring) -> Vec<Fact> {
    let mut facts = Vec::new();
    let mut bridge = host.trunk_bridges[name].clone();
    bridge.ends.clear();
    for (outer, pair) in &wiring.pairs {
        let mut others = host
            .trunk_bridges
            .iter()
            .filter(|(other, _)| *other != name);
        if others.any(|(_, other)| other.ends.contains_key(outer)) {
            continue;
        }
        let end = End {
            port: Some(pair.port),
            mac: Some(pair.mac),
            vlan: Some(pair.vlan),
        };
        bridge.ends.insert(outer.clone(), end);
        let inner = trunk::inner_of(outer).unwrap();
        if !host.switch.contains_key(&inner) {
            let mut port = new_vif((pair.port.0.as_u128() >> 96) as u16);
            port.tagging = Tagging::Dead;
            facts.push(Fact::SwitchPort(inner, Some(port)));
        }
    }
    if bridge != host.trunk_bridges[name] {
        facts.push(Fact::TrunkBridge(name.clone(), Some(bridge)));
    }
    facts
}

/// Each port is on the network of its own number.
fn member(number: u16, owner: &str, bindings: Vec<Binding>) -> [Fact; 2] {
    let segment = segment(number, vlan(number));
    let mut port = Port {
        device_owner: owner.into(),
        bindings,
        ..port(number, number, segment.clone())
    };
    if port.bindings.is_empty() {
        port.levels.clear();
    }
    [known(port), network(number, vec![segment])]
}

fn subport_on(number: u16, host: &str) -> [Fact; 2] {
    member(
        number,
        DeviceOwner::SUBPORT,
        vec![binding(host, true, None)],
    )
}

fn parent_with(bindings: Vec<Binding>) -> [Fact; 2] {
    member(1, "compute:nova", bindings)
}

/// Trunk 1, with port 2 on tag 20.
fn host_with_trunk() -> Host {
    let mut host = Host::new(Mode::NoTunnels);
    host.hear(parent_with(vec![binding(HERE, true, None)]));
    host.hear(subport_on(2, HERE));
    host.hear([
        Fact::TrunkBridge(bridge_name(1), Some(plugged(Some(1)))),
        described(1, &[(2, 20)]),
    ]);
    host
}

impl Host {
    fn standing(&self, trunk: u16) -> &State {
        let plan = &self.plans[&Owner::Trunk(bridge_name(trunk))];
        plan.trunk.as_ref().unwrap()
    }

    fn tags(&self, trunk: u16) -> Vec<u16> {
        let ends = self.trunk_bridges[&bridge_name(trunk)].ends.values();
        let mut tags: Vec<_> = ends.filter_map(|end| end.vlan).collect();
        tags.sort();
        tags
    }

    fn edit_bridge(&mut self, trunk: u16, edit: impl FnOnce(&mut Bridge)) {
        let mut bridge = self.trunk_bridges[&bridge_name(trunk)].clone();
        edit(&mut bridge);
        self.hear([Fact::TrunkBridge(bridge_name(trunk), Some(bridge))]);
    }
}

#[test]
fn a_trunk_is_wired_only_once_every_port_forwards() {
    let mut host = host_with_trunk();
    assert_eq!(host.standing(1).progress, WiringState::Wired);
    host.hear([described(1, &[(2, 20), (3, 30)])]);
    assert_eq!(host.standing(1).progress, WiringState::Building);
    let [port, network] = subport_on(3, HERE);
    host.hear([port]);
    assert_eq!(host.tags(1), [0, 20, 30]);
    assert_eq!(host.standing(1).progress, WiringState::Building);
    host.hear([network]);
    assert_eq!(host.standing(1).progress, WiringState::Wired);

    host.hear([described(1, &[(3, 20)])]);
    assert_eq!(host.tags(1), [0, 20]);
    assert!(!host.switch.contains_key(&inner(2, false)));
}

#[test]
fn a_bad_subport_degrades_the_trunk_and_a_bad_parent_fails_it() {
    let mut host = host_with_trunk();
    host.hear(subport_on(3, HERE));
    host.hear([described(1, &[(2, 20), (3, 0)])]);
    let progress = &host.standing(1).progress;
    assert!(
        matches!(progress, WiringState::Degraded(id, DownReason::Invalid(_)) if *id == port_id(3))
    );
    assert_eq!(host.tags(1), [0, 20]);

    host.hear([Fact::Rejected(
        Owner::Port(inner(1, true)),
        Some("full".into()),
    )]);
    let failed = WiringState::Failed(DownReason::Rejected("full".into()));
    assert_eq!(host.standing(1).progress, failed);
}

#[test]
fn nothing_is_unwired_for_want_of_an_answer() {
    let mut host = host_with_trunk();
    for unknown in [
        resource::<Port>(port_id(2), Known::Unknown),
        resource::<Port>(port_id(1), Known::Unknown),
        resource::<Trunk>(port_id(1), Known::Unknown),
    ] {
        host.hear([unknown]);
        assert_eq!(host.tags(1), [0, 20]);
        assert_eq!(host.standing(1).progress, WiringState::Building);
    }
    host.hear([resource::<Trunk>(port_id(1), Known::Absent)]);
    assert!(host.tags(1).is_empty());
}

#[test]
fn a_guest_on_another_trunks_bridge_is_not_wired() {
    let mut host = host_with_trunk();
    host.hear([
        Fact::TrunkBridge(bridge_name(1), None),
        Fact::TrunkBridge(bridge_name(9), Some(plugged(Some(1)))),
    ]);
    assert_eq!(host.standing(9).progress, WiringState::NoTrunk);
    assert!(host.tags(9).is_empty());
}

#[test]
fn subports_are_bound_only_by_the_host_of_the_running_guest() {
    let mut host = host_with_trunk();
    let check = |host: &Host, home, unbound: &[u16], tags: &[u16]| {
        let unbound: Vec<_> = unbound.iter().copied().map(port_id).collect();
        let standing = host.standing(1);
        assert_eq!((standing.home, &standing.unbound), (home, &unbound));
        assert_eq!(host.tags(1), tags);
    };
    host.hear(member(3, "", Vec::new()));
    host.hear([described(1, &[(2, 20), (3, 30)])]);
    check(&host, ParentBinding::Here, &[3], &[0, 20]);
    host.hear(subport_on(3, HERE));

    // As the source, whose target takes the subports early. The migration is then given up.
    host.hear(parent_with(vec![binding(HERE, true, Some("there"))]));
    host.hear(subport_on(2, "there"));
    check(&host, ParentBinding::Shared, &[], &[0, 20, 30]);
    host.hear(parent_with(vec![binding(HERE, true, None)]));
    check(&host, ParentBinding::Here, &[2], &[0, 20, 30]);

    // As the target, and as a host whose guest should not be there.
    host.hear(parent_with(vec![binding("there", true, Some(HERE))]));
    check(&host, ParentBinding::Elsewhere, &[], &[0, 20, 30]);
    host.hear(parent_with(vec![binding("there", true, None)]));
    check(&host, ParentBinding::Elsewhere, &[], &[0]);

    // Nova clears the owner together with the host.
    host.hear(member(1, "", vec![binding("", true, None)]));
    check(&host, ParentBinding::Elsewhere, &[], &[0]);
}

#[test]
fn subports_go_when_nova_lets_go_of_the_parent() {
    let mut host = host_with_trunk();
    host.hear(member(1, "", Vec::new()));
    assert_eq!(host.tags(1), [0]);
}

#[test]
fn a_subport_moves_between_two_trunks_of_one_host() {
    let mut host = host_with_trunk();
    host.hear(member(5, "compute:nova", vec![binding(HERE, true, None)]));
    host.hear([
        Fact::TrunkBridge(bridge_name(5), Some(plugged(Some(5)))),
        described(5, &[(2, 50)]),
    ]);
    assert_eq!(host.standing(5).progress, WiringState::Building);
    host.hear([described(1, &[])]);
    assert_eq!((host.tags(1), host.tags(5)), (vec![0], vec![0, 50]));
    assert_eq!(host.standing(5).progress, WiringState::Wired);
}

#[test]
fn a_bridge_outlasts_its_guest_until_it_is_given_up_while_vacant() {
    let (mut host, name) = (host_with_trunk(), bridge_name(1));
    host.hear([Fact::TrunkAbandoned(name.clone())]);
    host.edit_bridge(1, |bridge| (bridge.guest, bridge.vacant) = (None, true));
    assert!(host.tags(1).is_empty());
    assert!(host.switch.values().all(|port| port.vif().is_none()));

    // A guest that comes before the deletion is written saves the bridge.
    host.learn(Fact::TrunkAbandoned(name.clone()));
    host.replan();
    let rows = &host.plans[&Owner::Trunk(name.clone())].rows;
    assert_eq!(rows, &[(name.clone(), Row::NoTrunkBridge)]);
    host.edit_bridge(1, |bridge| bridge.vacant = false);
    host.edit_bridge(1, |bridge| bridge.vacant = true);
    assert!(host.trunk_bridges.contains_key(&name));
    host.hear([Fact::TrunkAbandoned(name)]);
    assert_eq!(host.plans, Host::new(Mode::NoTunnels).plans);
}

#[test]
fn a_replaced_guest_is_a_new_incarnation_of_the_parent_alone() {
    let mut host = host_with_trunk();
    let incarnations = |host: &Host| {
        [inner(1, true), inner(2, false)].map(|name| {
            let status = host.plans[&Owner::Port(name)].status.as_ref();
            status.unwrap().incarnation
        })
    };
    let before = incarnations(&host);
    host.edit_bridge(1, |bridge| bridge.guest.as_mut().unwrap().incarnation = 9);
    let after = incarnations(&host);
    assert!(before[0] != after[0] && before[1] == after[1]);
}

#[test]
fn an_ancillary_port_has_a_status_and_nothing_else() {
    let mut host = Host::new(Mode::NativeFirewall);
    for (ofport, state) in [
        (
            OfportState::Failed,
            PortState::Closed(DownReason::OfportFailed),
        ),
        (OfportState::Valid(OfPort(1)), PortState::Ancillary),
    ] {
        let port = AncillaryPort {
            id: port_id(1),
            incarnation: 0,
            ofport,
        };
        host.hear([Fact::AncillaryPort(tap(1), Some(port))]);
        assert_eq!(host.state(1), state);
        let plan = host.plan(1).clone();
        assert!(
            OwnerPlan {
                status: None,
                ..plan
            }
            .is_empty()
        );
    }
}
