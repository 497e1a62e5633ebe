//! Copies between hosts, in the stock agent's format.
//!
//! A copy has its service's key as its tunnel key. The first is an offer, tagged with VLAN 1. The
//! service's host returns that with VLAN 2, and for a minute copies then go by that tunnel,
//! tagged with VLAN 0.

use std::collections::{BTreeMap, BTreeSet};

use model::{TapKey, TunnelType};
use openflow::{Learn, LearnSource, LearnSpec, Subfield};

use super::links::Links;
use super::scene::Scene;
use crate::features::prelude::*;
use crate::pipeline::tunnel::{ENTRY, OUTBOUND};

const DIRECT: u16 = 0;
const OFFER: u16 = 1;
const ANSWER: u16 = 2;
const DIRECT_SECONDS: u16 = 60;

type Tunnels = BTreeSet<(TunnelType, OfPort)>;

#[derive(Default)]
pub(super) struct FarEnds {
    /// To each service's host.
    sent: BTreeMap<TapKey, Tunnels>,
    /// Each service's port, and the tunnels from the hosts of its flows. No other host may send to it.
    received: BTreeMap<TapKey, (OfPort, Tunnels)>,
}

impl FarEnds {
    /// Returns whether there is a way.
    pub fn send(&mut self, key: TapKey, tunnels: Vec<(TunnelType, OfPort)>) -> bool {
        let has_way = !tunnels.is_empty();
        if has_way {
            self.sent.insert(key, tunnels.into_iter().collect());
        }
        has_way
    }

    pub fn receive(&mut self, key: TapKey, monitor: OfPort, tunnels: Vec<(TunnelType, OfPort)>) {
        let (_, from) = (self.received.entry(key)).or_insert((monitor, Tunnels::new()));
        from.extend(tunnels);
    }

    pub fn plan(&self, links: &Links, plan: &mut OwnerPlan) {
        let (Some(near), Some(to_taps)) = (links.near, links.to_taps) else {
            return;
        };
        for (&key, tunnels) in &self.sent {
            plan.add(BridgeId::Tunnel, sending(key, tunnels, to_taps));
        }
        for (&key, (monitor, tunnels)) in &self.received {
            let (matches, deliver) = (from_port(near).vlan(key.get()), Action::Output(*monitor));
            let actions = [Action::PopVlan, deliver];
            plan.br_int([integration::ENTRY.flow(priority::TO_MONITOR, matches, actions)]);
            for &tunnel in tunnels {
                plan.add(BridgeId::Tunnel, receiving(key, tunnel, to_taps));
            }
        }
    }
}

fn keyed(key: TapKey, matches: Match) -> Match {
    matches.tunnel_id(key.get().into())
}

/// Has copies go by the tunnel that the answer at hand came by.
fn learn_direct(way: u32) -> Action {
    let key = Subfield::whole(Field::TunnelId);
    let specs = vec![
        LearnSpec::matching(key, key),
        LearnSpec::Match {
            src: LearnSource::Value(way.into()),
            dst: TAP_REGISTER.whole(),
        },
        LearnSpec::Output(Subfield::whole(Field::InPort)),
    ];
    Action::from(Learn {
        table: OUTBOUND.number,
        priority: priority::DIRECT_COPY.0,
        hard_timeout: DIRECT_SECONDS,
        cookie: COOKIE,
        specs,
        ..Learn::default()
    })
}

fn sending(key: TapKey, tunnels: &Tunnels, to_taps: OfPort) -> Vec<Flow> {
    // Named by its tunnels, so that what was learned ends when the service moves or a tunnel is barred.
    let way = (tunnels.iter()).fold(0x811c_9dc5, |hash: u32, (_, tunnel)| {
        (hash ^ tunnel.0).wrapping_mul(0x0100_0193)
    }) | 1;
    let entry = [
        Action::set_vlan(DIRECT),
        Action::set_tunnel(key.get().into()),
        TAP_REGISTER.set(way),
        OUTBOUND.jump(),
    ];
    let outputs = tunnels.iter().map(|&(_, it)| Action::Output(it));
    let offer = [Action::set_vlan(OFFER)].into_iter().chain(outputs);
    let on_its_way = keyed(key, Match::any().register(TAP_REGISTER, way).tagged());
    let mut flows = vec![
        ENTRY.flow(priority::PLAIN, from_port(to_taps).vlan(key.get()), entry),
        OUTBOUND.flow(priority::OFFER_COPY, on_its_way, offer),
    ];
    flows.extend(tunnels.iter().map(|&(kind, tunnel)| {
        let matches = keyed(key, from_port(tunnel).vlan(ANSWER));
        tunnel::from(kind).flow(priority::COPY_FROM_HOST, matches, [learn_direct(way)])
    }));
    flows
}

fn receiving(key: TapKey, (kind, tunnel): (TunnelType, OfPort), to_taps: OfPort) -> [Flow; 2] {
    let deliver = vec![Action::set_vlan(key.get()), Action::Output(to_taps)];
    let answer = [Action::set_vlan(ANSWER), Action::Output(OfPort::IN_PORT)];
    [(OFFER, [&deliver[..], &answer].concat()), (DIRECT, deliver)].map(|(tag, actions)| {
        let matches = keyed(key, from_port(tunnel).vlan(tag));
        tunnel::from(kind).flow(priority::COPY_FROM_HOST, matches, actions)
    })
}

/// The stock agent sends its copies even to a host where a network has their key.
pub(super) fn guard_networks(scene: &Scene, plan: &mut OwnerPlan) {
    for &(kind, key) in &scene.clashes {
        let drop = |tag| {
            let matches = keyed(key, Match::any().vlan(tag));
            tunnel::from(kind).drop(priority::COPY_FROM_HOST, matches)
        };
        plan.add(BridgeId::Tunnel, [DIRECT, OFFER, ANSWER].map(drop));
    }
}
