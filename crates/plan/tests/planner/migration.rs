//! Which host may wire a port, at each step of a live migration.

use model::{Binding, Port, SegmentType};
use plan::{DownReason, PortState, Tagging};

use crate::build::*;
use crate::host::Host;

const THERE: &str = "there";

fn plugged() -> Host {
    let mut host = Host::new(Mode::NoTunnels);
    host.put(tap(1), new_vif(1));
    host.hear([network(1, vec![segment(1, SegmentType::Local)])]);
    host
}

fn bound(bindings: &[Binding]) -> Port {
    Port {
        bindings: bindings.to_vec(),
        ..port(1, 1, segment(1, SegmentType::Local))
    }
}

fn state_with(host: &mut Host, bindings: &[Binding]) -> PortState {
    host.hear([known(bound(bindings))]);
    host.state(1)
}

fn undone(binding: Binding) -> Binding {
    Binding {
        vif_type: model::VifType::Unbound,
        ..binding
    }
}

fn open() -> PortState {
    PortState::Forwarding(local(1))
}

fn elsewhere() -> PortState {
    PortState::Closed(DownReason::BoundElsewhere(THERE.into()))
}

#[test]
fn the_source_forwards_until_the_target_has_taken_over() {
    let mut host = plugged();
    let coming = binding(THERE, false, None);
    for bindings in [
        &[binding(HERE, true, None)][..],
        &[binding(HERE, true, None), coming.clone()],
        &[binding(HERE, true, Some(THERE)), coming.clone()],
        // Between the deactivation of one binding and the activation of the other.
        &[binding(HERE, false, Some(THERE)), coming],
    ] {
        assert_eq!(state_with(&mut host, bindings), open(), "{bindings:?}");
    }
    let activated = [
        undone(binding(HERE, false, Some(THERE))),
        binding(THERE, true, None),
    ];
    assert_eq!(state_with(&mut host, &activated), elsewhere());
    assert_eq!(host.tagging(1), Tagging::Dead);
    let finished = [binding(THERE, true, None)];
    assert_eq!(state_with(&mut host, &finished), elsewhere());
}

#[test]
fn the_target_forwards_from_the_first_word_of_the_migration() {
    let mut host = plugged();
    let before = [binding(THERE, true, None)];
    assert_eq!(state_with(&mut host, &before), elsewhere());
    let coming = binding(HERE, false, None);
    for bindings in [
        &[binding(THERE, true, None), coming.clone()][..],
        &[binding(THERE, true, Some(HERE))],
        &[binding(THERE, true, Some(HERE)), coming],
        &[binding(THERE, false, None), binding(HERE, true, Some(HERE))],
        &[binding(HERE, true, None)],
    ] {
        assert_eq!(state_with(&mut host, bindings), open(), "{bindings:?}");
    }
}

#[test]
fn a_port_stays_open_while_it_is_bound_anew_but_not_if_that_fails() {
    let state_without_levels = |host: &mut Host, binding| {
        let levels = Vec::new();
        host.hear([known(Port {
            levels,
            ..bound(&[binding])
        })]);
        host.state(1)
    };
    let (unbound, mut host) = (PortState::Closed(DownReason::Unbound), plugged());
    let anew = undone(binding(HERE, true, Some(THERE)));
    assert_eq!(state_without_levels(&mut host, anew.clone()), unbound);
    for (binding, state) in [
        (anew.clone(), open()),
        (undone(binding(THERE, true, Some(HERE))), open()),
        (undone(binding(THERE, true, None)), elsewhere()),
        (undone(binding("", true, None)), unbound.clone()),
        (binding(HERE, true, None), unbound.clone()),
    ] {
        state_with(&mut host, &[crate::build::binding(HERE, true, None)]);
        assert_eq!(
            state_without_levels(&mut host, binding.clone()),
            state,
            "{binding:?}"
        );
    }
    assert_eq!(
        state_without_levels(&mut host, anew),
        unbound,
        "a closed port must not open"
    );
}

#[test]
fn an_aborted_migration_closes_the_target_again() {
    let mut host = plugged();
    let started = [binding(THERE, true, Some(HERE)), binding(HERE, false, None)];
    assert_eq!(state_with(&mut host, &started), open());
    let aborted = [binding(THERE, true, None)];
    assert_eq!(state_with(&mut host, &aborted), elsewhere());
}

#[test]
fn a_migration_between_two_other_hosts_opens_nothing_here() {
    let third = binding("third", false, None);
    let bindings = [binding(THERE, true, Some("third")), third];
    assert_eq!(state_with(&mut plugged(), &bindings), elsewhere());
}

#[test]
fn a_routers_port_is_wired_wherever_it_is_plugged() {
    let mut host = plugged();
    host.hear([known(Port {
        device_owner: "network:ha_router_replicated_interface".into(),
        ..bound(&[binding(THERE, true, None)])
    })]);
    assert_eq!(host.state(1), open());
}
