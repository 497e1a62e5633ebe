//! Random facts about trunks and ancillary bridges.

use model::Known;
use openflow::OfPort;
use plan::trunk::{self, End, WiringState};
use plan::{AncillaryPort, DownReason, Fact, OfportState, Owner, OwnerPlan, PortState, Row};
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::facts::PORTS;
use crate::build::*;
use crate::host::Host;
use crate::trunks::{bridge_name, described, inner, plugged};

/// The first ports are parents, and the others subports.
pub const TRUNKS: u16 = 2;

fn bridge() -> impl Strategy<Value = Fact> {
    let ends = vec((0..PORTS, option::of(0..3u16)), 0..3);
    let flags = (0..2u128, proptest::bool::weighted(0.9));
    let guest = option::weighted(0.8, proptest::bool::weighted(0.1));
    let bridge = (0..TRUNKS, guest, ends, flags, proptest::bool::weighted(0.9));
    bridge.prop_map(|(number, guest, ends, (incarnation, settled), exists)| {
        let mut bridge = plugged(guest.map(|stranger| number ^ u16::from(stranger)));
        (bridge.incarnation, bridge.settled) = (incarnation, settled);
        for (port, vlan) in ends {
            let end = End {
                port: Some(port_id(port)),
                mac: Some(mac(port as u8)),
                vlan,
            };
            let name = trunk::outer_name(port_id(port), port < TRUNKS);
            bridge.ends.insert(name, end);
        }
        Fact::TrunkBridge(bridge_name(number), exists.then_some(bridge))
    })
}

pub fn fact() -> impl Strategy<Value = Fact> {
    let subports = btree_map(TRUNKS..PORTS, 0..4u16, 0..3).prop_map(Vec::from_iter);
    let lacking = select(vec![Known::Unknown, Known::Absent]);
    let ofport = select(vec![OfportState::Failed, OfportState::Valid(OfPort(1))]);
    let ancillary = (0..PORTS, ofport).prop_map(|(id, ofport)| AncillaryPort {
        id: port_id(id),
        incarnation: 0,
        ofport,
    });
    prop_oneof![
        3 => bridge(),
        4 => (0..TRUNKS, subports).prop_map(|(parent, subports)| described(parent, &subports)),
        1 => (0..TRUNKS, lacking).prop_map(|(parent, it)| resource::<model::Trunk>(port_id(parent), it)),
        1 => (0..TRUNKS).prop_map(|number| Fact::TrunkAbandoned(bridge_name(number))),
        1 => (0..PORTS, any::<bool>()).prop_map(|(port, present)| {
            Fact::SwitchPort(inner(port, port < TRUNKS), present.then(|| new_vif(port)))
        }),
        1 => option::of(ancillary).prop_map(|port| Fact::AncillaryPort("ancillary".into(), port)),
    ]
}

pub fn all_gone() -> impl Iterator<Item = Fact> {
    let bridges = (0..TRUNKS).map(|number| Fact::TrunkBridge(bridge_name(number), None));
    bridges.chain([Fact::AncillaryPort("ancillary".into(), None)])
}

pub const OUTCOMES: [&str; 3] = ["left its trunk", "wired trunk", "failed trunk"];

/// Holds what a trunk's plan says of its ports to their own plans.
pub fn check(host: &Host, plan: &OwnerPlan) -> Option<&'static str> {
    let (standing, [(_, Row::Trunk(wiring))]) = (plan.trunk.as_ref()?, &plan.rows[..]) else {
        return None;
    };
    let state = |outer: &str| {
        let plan = &host.plans[&Owner::Port(trunk::inner_of(outer).unwrap())];
        &plan.status.as_ref().unwrap().state
    };
    match &standing.progress {
        WiringState::Wired => {
            let pairs = wiring.pairs.iter();
            for (outer, _) in pairs.filter(|(_, pair)| !standing.unbound.contains(&pair.port)) {
                let state = state(outer);
                let is_down = *state == PortState::Closed(DownReason::AdminDown);
                assert!(
                    is_down || matches!(state, PortState::Forwarding(_)),
                    "{state:?}"
                );
            }
            Some("wired trunk")
        }
        WiringState::Failed(down_reason) => {
            let state = state(&trunk::outer_name(standing.parent, true));
            assert_eq!(*state, PortState::Closed(down_reason.clone()));
            Some("failed trunk")
        }
        _ => None,
    }
}
