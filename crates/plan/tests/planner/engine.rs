//! What the planner promises whatever features are on.

use model::{Member, RuleId, SetId, Uuid};
use plan::{Awaited, BridgeId, Extension, Fact, Owner, OwnerPlan, PortState};

use crate::build::*;
use crate::host::Host;

/// One of each kind, of which none exists.
fn absent_owners() -> Vec<Owner> {
    let (group, set) = (group_id(9), SetId::Group(group_id(9)));
    let member = Member {
        prefix: guest_ip(9).into(),
        mac: None,
    };
    vec![
        Owner::Bridge(BridgeId::Physical(9)),
        Owner::Port(tap(9)),
        Owner::Trunk("tbr-9".into()),
        Owner::Network(local(9)),
        Owner::SecurityGroup(group),
        Owner::Rule(group, RuleId(Uuid::nil())),
        Owner::Set(set),
        Owner::Member(set, member),
        Owner::Peer(peer(9)),
        Owner::RemoteMac(local(1), mac(9)),
        Owner::ArpEntry(local(1), [10, 0, 0, 9].into()),
        Owner::DvrHost(host_mac(9)),
        Owner::Taps,
        Owner::Multicast(local(1), [239, 0, 0, 9].into()),
    ]
}

#[test]
fn an_owner_that_does_not_exist_gets_an_empty_plan_and_is_forgotten() {
    for mode in [
        Mode::Mesh,
        Mode::HybridFirewall,
        Mode::DistributedNative,
        Mode::Qos,
    ] {
        let mut host = Host::new(mode);
        host.boot(1, 1, vxlan(7));
        for owner in absent_owners() {
            host.planner.mark_stale(owner.clone());
            assert_eq!(host.planner.replan().plans, [(owner, OwnerPlan::default())]);
            assert_eq!(host.planner.leaked_owners(), [] as [&Owner; 0]);
        }
    }
}

#[test]
fn the_range_of_ports_has_no_other_owner() {
    let mut owners = absent_owners();
    owners.retain(|owner| Owner::ports().contains(owner));
    assert_eq!(owners, [Owner::Port(tap(9))]);
}

#[test]
fn a_successor_has_no_facts_and_goes_on_counting() {
    let mut old = Host::new(Mode::NoTunnels);
    old.boot(1, 1, vlan(300));
    let mut new = Host::starting(Mode::Mesh);
    new.planner = old.planner.successor(config(Mode::Mesh));
    let bridges = [BridgeId::Integration, BridgeId::Tunnel, PHYSICAL];
    assert_eq!(new.replan(), bridges.map(Owner::Bridge));
    assert_eq!(new.generation.0, old.generation.0 + 1);

    // The old planner's flows may still be on any VLAN, until the new one's are in.
    new.learn(Fact::Installed(old.generation));
    new.describe(2, 2, vlan(301));
    new.put(tap(2), new_vif(2));
    new.replan();
    assert_eq!(new.state(2), PortState::Awaiting(Awaited::LocalVlan));
    new.hear([]);
    assert_eq!(new.state(2), PortState::Forwarding(local(1)));
}

#[test]
fn extensions_are_found_by_their_names() {
    let names = Vec::from_iter(Extension::all().into_iter().map(Extension::name));
    assert!(names.contains(&"qos") && names.is_sorted_by(|one, next| one < next));
    assert_eq!(Extension::named("qos").map(Extension::name), Some("qos"));
    assert_eq!(Extension::named("dvr"), None);
}
