//! The full mesh: a tunnel to every endpoint that the server knows, when l2population is off.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use model::{Peer, SegmentType, TunnelType};

use super::ports::{TunnelPorts, plan_flood};
use super::relay::relays;
use crate::OfportState;
use crate::features::prelude::*;

#[derive(Clone, Copy, PartialEq)]
enum MeshState {
    /// The peers are known, and their first tunnels are being made.
    Building,
    /// A peer that joins later holds up no port.
    Built,
}

#[derive(Default)]
pub(crate) struct Mesh {
    ports: TunnelPorts,
    peers: BTreeSet<Peer>,
    /// Unset until the server has listed the type's peers.
    states: Tracked<TunnelType, MeshState>,
}

impl Mesh {
    /// The type's peers and their ports: one topic for them all, since every network reads them all.
    fn peers_topic(kind: TunnelType) -> Topic {
        Topic::of::<Self>(kind)
    }

    fn set_peer(&mut self, peer: Peer, is_present: bool, config: &Config, stale: &mut Stale) {
        let is_reachable = config.tunnels.iter().any(|it| it.reaches(peer));
        if is_reachable && toggle(&mut self.peers, peer, is_present) {
            stale.owners.insert(Owner::Peer(peer));
            stale.topics.insert(Self::peers_topic(peer.kind));
        }
    }

    fn replace_peers(
        &mut self,
        kind: TunnelType,
        addresses: &[IpAddr],
        config: &Config,
        stale: &mut Stale,
    ) {
        let old = self.peers.iter().filter(|peer| peer.kind == kind);
        let mut presence = BTreeMap::from_iter(old.map(|peer| (peer.address, false)));
        presence.extend(addresses.iter().map(|&address| (address, true)));
        for (address, is_present) in presence {
            self.set_peer(Peer { kind, address }, is_present, config, stale);
        }
        if !self.states.untracked().contains_key(&kind) {
            self.states.set(kind, Some(MeshState::Building), stale);
        }
    }
}

impl Feature for Mesh {
    fn is_on(config: &Config) -> bool {
        config.tunnels.is_some() && !config.l2_population()
    }

    fn learn(&mut self, fact: &Fact, config: &Config, stale: &mut Stale) {
        let changed = self.ports.learn(fact, stale);
        stale
            .topics
            .extend(changed.iter().map(|peer| Self::peers_topic(peer.kind)));
        match fact {
            Fact::Mesh(kind, addresses) => self.replace_peers(*kind, addresses, config, stale),
            Fact::MeshPeer(peer, is_present) => self.set_peer(*peer, *is_present, config, stale),
            _ => {}
        }
    }

    /// A mesh is built once each of its tunnels has been made, or refused by the switch.
    fn settle(&mut self, facts: &Facts, _: &Changes, stale: &mut Stale) {
        for kind in TunnelType::ALL {
            let is_decided = |&peer| {
                self.ports
                    .by_peer
                    .untracked(peer)
                    .any(|port| port.ofport != OfportState::Pending)
            };
            if self.states.untracked().get(&kind) == Some(&MeshState::Building)
                && self
                    .peers
                    .iter()
                    .filter(|peer| peer.kind == kind)
                    .all(is_decided)
            {
                self.states.set(kind, Some(MeshState::Built), stale);
            }
        }
        self.ports.settle(facts, |_| false, stale);
    }

    fn gate(&self, view: &View<'_>, port: &BoundPort<'_>) -> Gate {
        match *port.segment_type {
            SegmentType::Tunnel { kind, .. }
                if view.read(&self.states, &kind) != Some(&MeshState::Built) =>
            {
                Gate::NotUp(Awaited::Mesh(kind))
            }
            _ => Gate::Open,
        }
    }

    /// Until the mesh is known, a network floods to all the tunnels that exist.
    fn plan_network(&self, view: &View<'_>, network: &Assignment, plan: &mut OwnerPlan) {
        let SegmentType::Tunnel { kind, key } = network.record.segment_type else {
            return;
        };
        view.note(Self::peers_topic(kind));
        let is_known = view.read(&self.states, &kind).is_some();
        let by_peer = &self.ports.by_peer;
        let tunnels = by_peer
            .keys()
            .filter(|peer| peer.kind == kind && (!is_known || self.peers.contains(peer)))
            .filter_map(|peer| by_peer.untracked(peer).find_map(|port| port.ofport.valid()));
        plan_flood(network.record.vlan, key, tunnels.collect(), plan);
        for relay in relays(view, network, &self.ports, plan) {
            relay.plan(view.config(), plan);
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        if let &Owner::Peer(peer) = owner {
            let is_unsure = || view.read(&self.states, &peer.kind).is_none();
            self.ports
                .plan_peer(view, peer, self.peers.contains(&peer), is_unsure, plan);
        }
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        let peers = self.ports.by_peer.keys().chain(self.peers.iter().copied());
        peers.map(Owner::Peer).collect()
    }
}
