//! Forwarding entries that the server supplies: straight to a MAC's host, and ARP answered locally.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use model::{FdbEntries, MacAddr, NetworkId, Peer, SegmentType};

use super::fdb::{Fdb, FdbTable};
use super::ports::{TunnelPorts, plan_flood, send};
use super::relay;
use crate::VlanRecord;
use crate::features::prelude::*;
use crate::pipeline::tunnel::{ARP_RESPONDER, FLOOD, OUTBOUND, UNICAST};

#[derive(Default)]
pub(crate) struct L2population {
    ports: TunnelPorts,
    fdb: Fdb,
    /// The other ends of migrations, which no table may name yet.
    migration_peers: BTreeSet<Peer>,
    /// The other ends of tap flows.
    tap_peers: BTreeSet<Peer>,
}

impl Feature for L2population {
    fn is_on(config: &Config) -> bool {
        config.l2_population()
    }

    fn learn(&mut self, fact: &Fact, config: &Config, stale: &mut Stale) {
        self.ports.learn(fact, stale);
        if let Some(tunnels) = &config.tunnels {
            self.fdb.learn(fact, tunnels, stale);
            if let Fact::Taps(taps) = fact {
                let old = std::mem::replace(&mut self.tap_peers, taps.peers(tunnels));
                let changed = old.symmetric_difference(&self.tap_peers);
                stale.owners.extend(changed.copied().map(Owner::Peer));
            }
        }
    }

    fn settle(&mut self, facts: &Facts, changes: &Changes, stale: &mut Stale) {
        for &vlan in &changes.vlans {
            if facts.is_left_to_unknown_ports(vlan)
                && let Some(table) = self.fdb.tables.get(&vlan)
            {
                self.ports.inherit_flood(vlan, table.floods(), stale);
            }
            let network = facts.vlans.by_vlan.untracked().get(&vlan);
            self.fdb.reset(vlan, network.map(|it| &it.record), stale);
        }
        self.ports
            .settle(facts, |network| lacks_peers(&self.fdb, network), stale);
        let old = std::mem::replace(&mut self.migration_peers, relay::peers(facts));
        let changed = old.symmetric_difference(&self.migration_peers);
        stale.owners.extend(changed.copied().map(Owner::Peer));
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Tunnel && view.config().arp_responder() {
            let requests = Match::any().arp().eth_dst(MacAddr::broadcast());
            let to_responder = OUTBOUND.goto(priority::PLAIN, requests, ARP_RESPONDER);
            plan.add(bridge, [to_responder, ARP_RESPONDER.default_goto(FLOOD)]);
        }
    }

    fn plan_network(&self, view: &View<'_>, network: &Assignment, plan: &mut OwnerPlan) {
        let vlan = network.record.vlan;
        let Some(table) = self.fdb.tables.get(&vlan) else {
            return;
        };
        let mut tunnels = BTreeSet::from_iter(
            table
                .floods()
                .filter_map(|peer| self.ports.ofport(view, peer)),
        );
        let relays = relay::relays(view, network, &self.ports, plan);
        // Only a whole table tells which hosts get the others' floods.
        let is_whole = !self.fdb.incomplete.contains(&vlan);
        let newcomers = (relays.iter())
            .filter(|it| is_whole && it.is_source() && !tunnels.contains(&it.tunnel));
        if let Some(relay) = newcomers.clone().next() {
            let targets = newcomers.map(|it| it.tunnel).collect();
            plan.add(BridgeId::Tunnel, [relay.flood_on(targets, view.config())]);
        }
        for relay in relays {
            relay.plan(view.config(), plan);
            tunnels.insert(relay.tunnel);
        }
        if lacks_peers(&self.fdb, network) {
            plan.holds.push(HoldScope::Remote(vlan));
            let inherited = view.read(&self.ports.inherited_floods, &());
            tunnels.extend(inherited.and_then(|it| it.get(&vlan)).into_iter().flatten());
        }
        plan_flood(vlan, table.key, tunnels, plan);
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        if let Some(open) = port.open() {
            relay::plan_neighbour(view, open, plan);
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        match *owner {
            Owner::Peer(peer) => {
                let is_wanted = self.fdb.peers.contains(&peer)
                    || self.migration_peers.contains(&peer)
                    || self.tap_peers.contains(&peer);
                self.ports.plan_peer(view, peer, is_wanted, || false, plan);
            }
            Owner::RemoteMac(vlan, mac) => {
                plan.add(BridgeId::Tunnel, self.unicast(view, vlan, mac))
            }
            Owner::ArpEntry(vlan, address) => {
                let mac = self.fdb.tables.get(&vlan).and_then(|it| it.mac_of(address));
                plan.add(
                    BridgeId::Tunnel,
                    mac.map(|mac| arp_reply(vlan, address, mac)),
                );
            }
            _ => {}
        }
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        let peers = self
            .ports
            .by_peer
            .keys()
            .chain(self.fdb.peers.keys().chain(&self.migration_peers).copied())
            .chain(self.tap_peers.iter().copied());
        let entries = self.fdb.tables.values().flat_map(FdbTable::owners);
        peers.map(Owner::Peer).chain(entries).collect()
    }
}

impl L2population {
    fn unicast(&self, view: &View<'_>, vlan: LocalVlan, mac: MacAddr) -> Option<Flow> {
        let table = self.fdb.tables.get(&vlan)?;
        let tunnel = self.ports.ofport(view, table.peer_of(mac)?)?;
        let matches = Match::any().vlan(vlan.tag()).eth_dst(mac);
        Some(UNICAST.flow(priority::POPULATED, matches, send(table.key, [tunnel])))
    }
}

/// Whether an earlier agent's flows may lead to hosts that the network's table does not have yet.
fn lacks_peers(fdb: &Fdb, network: &Assignment) -> bool {
    network.inherited && fdb.incomplete.contains(&network.record.vlan)
}

/// Turns a request for `address` into its reply, and sends that back.
fn arp_reply(vlan: LocalVlan, address: Ipv4Addr, mac: MacAddr) -> Flow {
    let request = Match::any()
        .vlan(vlan.tag())
        .arp()
        .arp_op(ARP_REQUEST)
        .arp_tpa(address.into());
    ARP_RESPONDER.flow(priority::PLAIN, request, answer_arp(address, mac))
}

impl Planner {
    fn fdb(&self) -> Option<&Fdb> {
        Some(&self.feature::<L2population>()?.fdb)
    }

    fn fdb_table(&self, vlan: LocalVlan) -> Option<&FdbTable> {
        self.fdb()?.tables.get(&vlan)
    }

    /// The segments whose l2population table has never come whole.
    pub fn incomplete_fdb_tables(&self) -> impl Iterator<Item = &VlanRecord> {
        let vlans = self.fdb().into_iter().flat_map(|fdb| &fdb.incomplete);
        vlans.filter_map(|&vlan| self.segment_on(vlan))
    }

    /// The l2population tables that have come whole.
    pub fn complete_fdb_tables(&self) -> impl Iterator<Item = FdbEntries> {
        self.fdb().into_iter().flat_map(|fdb| {
            let complete = fdb
                .tables
                .iter()
                .filter(|(vlan, _)| !fdb.incomplete.contains(vlan));
            complete.map(|(_, table)| table.entries())
        })
    }

    /// The VLANs that have an l2population table.
    pub fn fdb_vlans(&self) -> impl Iterator<Item = LocalVlan> {
        self.fdb()
            .into_iter()
            .flat_map(|fdb| fdb.tables.keys().copied())
    }

    /// The VLAN of a segment that has an l2population table here.
    pub fn fdb_vlan_of(&self, network: NetworkId, segment_type: &SegmentType) -> Option<LocalVlan> {
        self.fdb()?.vlan_of(network, segment_type)
    }

    /// Whether the network's table is still on `vlan`, and does not lead to `mac`.
    pub fn fdb_lacks(&self, vlan: LocalVlan, network: NetworkId, mac: MacAddr) -> bool {
        let table = self.fdb_table(vlan);
        table.is_some_and(|table| table.network == network && table.peer_of(mac).is_none())
    }

    /// The entries that are in force on `vlan`.
    pub fn fdb_entries(&self, vlan: LocalVlan) -> Option<FdbEntries> {
        Some(self.fdb_table(vlan)?.entries())
    }

    /// Whether the segment's l2population table has come whole, and the hosts that it floods to.
    pub fn fdb_floods(&self, vlan: LocalVlan) -> Option<(bool, Vec<Peer>)> {
        let floods = self.fdb_table(vlan)?.floods().collect();
        Some((!self.fdb()?.incomplete.contains(&vlan), floods))
    }
}
