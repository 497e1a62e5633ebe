//! The l2population tables of the tunnelled segments that have a local VLAN.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use model::{
    AddressChange, Counts, FdbEntries, FdbEntry, MacAddr, NetworkId, Peer, SegmentType, TunnelType,
};

use crate::features::prelude::*;
use crate::{TunnelConfig, VlanRecord};

pub(super) struct FdbTable {
    vlan: LocalVlan,
    pub network: NetworkId,
    kind: TunnelType,
    pub key: u32,
    floods: BTreeSet<Peer>,
    remote_macs: BTreeMap<MacAddr, Peer>,
    /// The peers of the remote MACs.
    unicast_peers: Counts<Peer>,
    arp_entries: BTreeMap<Ipv4Addr, MacAddr>,
}

impl FdbTable {
    /// The server takes a host out of the floods with its last ACTIVE port, though a guest that is
    /// migrating away from it runs on. So any host that has a remote MAC is flooded to.
    pub fn floods(&self) -> impl Iterator<Item = Peer> {
        let peers = self.floods.iter().chain(self.unicast_peers.keys());
        BTreeSet::from_iter(peers.copied()).into_iter()
    }

    pub fn peer_of(&self, mac: MacAddr) -> Option<Peer> {
        self.remote_macs.get(&mac).copied()
    }

    pub fn mac_of(&self, address: Ipv4Addr) -> Option<MacAddr> {
        self.arp_entries.get(&address).copied()
    }

    fn segment_type(&self) -> SegmentType {
        SegmentType::Tunnel {
            kind: self.kind,
            key: self.key,
        }
    }

    /// Entries that would build this table again.
    pub fn entries(&self) -> FdbEntries {
        let floods = self.floods.iter().map(|it| (it.address, FdbEntry::Flood));
        // Only the addresses that the ARP responder answers for are kept.
        let no_address = Ipv6Addr::UNSPECIFIED.into();
        let macs = (self.remote_macs.iter())
            .map(|(&mac, peer)| (peer.address, FdbEntry::Unicast(mac, no_address)));
        let addresses = self.arp_entries.iter().filter_map(|(&address, &mac)| {
            let entry = FdbEntry::Unicast(mac, address.into());
            Some((self.peer_of(mac)?.address, entry))
        });
        FdbEntries {
            network: self.network,
            segment_type: self.segment_type(),
            entries: floods.chain(macs).chain(addresses).collect(),
        }
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let macs = (self.remote_macs.keys()).map(|&mac| Owner::RemoteMac(self.vlan, mac));
        macs.chain((self.arp_entries.keys()).map(|&address| Owner::ArpEntry(self.vlan, address)))
    }

    /// The server lists a migrating port at both its hosts, whichever binding is active. Such a
    /// port stays where it was last announced, or else is left to flooding and learning.
    fn without_ambiguous(&self, entries: &[(IpAddr, FdbEntry)]) -> Vec<(IpAddr, FdbEntry)> {
        let (mut hosts, mut migrating) = (BTreeMap::new(), BTreeSet::new());
        for &(host, entry) in entries {
            if let FdbEntry::Unicast(mac, _) = entry
                && *hosts.entry(mac).or_insert(host) != host
            {
                migrating.insert(mac);
            }
        }
        let is_clear = |&(host, entry): &(IpAddr, FdbEntry)| match entry {
            FdbEntry::Unicast(mac, _) if migrating.contains(&mac) => {
                self.peer_of(mac).is_some_and(|peer| peer.address == host)
            }
            _ => true,
        };
        entries.iter().copied().filter(is_clear).collect()
    }
}

#[derive(Default)]
pub(super) struct Fdb {
    pub tables: BTreeMap<LocalVlan, FdbTable>,
    by_network: BTreeSet<(NetworkId, LocalVlan)>,
    /// What the flood entries and remote MACs point at.
    pub peers: Counts<Peer>,
    /// The tables that the server has never sent whole.
    pub incomplete: BTreeSet<LocalVlan>,
}

impl Fdb {
    pub fn learn(&mut self, fact: &Fact, config: &TunnelConfig, stale: &mut Stale) {
        let entries = match fact {
            Fact::FdbTable(it)
            | Fact::PartialFdbTable(it)
            | Fact::FdbAdd(it)
            | Fact::FdbRemove(it) => it,
            Fact::FdbUpdate(change) => return self.readdress(change, config, stale),
            _ => return,
        };
        let vlan = self.vlan_of(entries.network, &entries.segment_type);
        let Some(mut writer) = vlan.and_then(|vlan| self.writer(vlan, stale)) else {
            return;
        };
        let entries = &entries.entries[..];
        match fact {
            Fact::FdbAdd(_) => writer.add(entries, config),
            Fact::FdbRemove(_) => writer.remove(entries),
            Fact::PartialFdbTable(_) => {
                writer.add(&writer.table.without_ambiguous(entries), config)
            }
            _ => {
                let (vlan, entries) = (writer.table.vlan, writer.table.without_ambiguous(entries));
                writer.clear();
                writer.add(&entries, config);
                self.incomplete.remove(&vlan);
                stale.owners.insert(Owner::Network(vlan));
            }
        }
    }

    fn readdress(&mut self, change: &AddressChange, config: &TunnelConfig, stale: &mut Stale) {
        for vlan in Vec::from_iter(self.vlans_of(change.network)) {
            let Some(mut writer) = self.writer(vlan, stale) else {
                continue;
            };
            for &(mac, address) in &change.before {
                writer.lose_address(mac, address);
            }
            if config.arp_responder && config.local_ip != change.host {
                for &(mac, address) in &change.after {
                    writer.set_arp_entry(address, Some(mac));
                }
            }
        }
    }

    /// Starts `vlan` afresh, with an empty table if its segment is tunnelled.
    pub fn reset(&mut self, vlan: LocalVlan, record: Option<&VlanRecord>, stale: &mut Stale) {
        if let Some(mut writer) = self.writer(vlan, stale) {
            writer.clear();
        }
        if let Some(table) = self.tables.remove(&vlan) {
            self.by_network.remove(&(table.network, vlan));
            self.incomplete.remove(&vlan);
        }
        if let Some(record) = record
            && let SegmentType::Tunnel { kind, key } = record.segment_type
        {
            let table = FdbTable {
                vlan,
                network: record.network,
                kind,
                key,
                floods: BTreeSet::new(),
                remote_macs: BTreeMap::new(),
                unicast_peers: Counts::default(),
                arp_entries: BTreeMap::new(),
            };
            self.tables.insert(vlan, table);
            self.by_network.insert((record.network, vlan));
            self.incomplete.insert(vlan);
        }
    }

    fn vlans_of(&self, network: NetworkId) -> impl Iterator<Item = LocalVlan> {
        let from_first = self.by_network.range((network, LocalVlan::LOWEST)..);
        from_first
            .take_while(move |(other, _)| *other == network)
            .map(|&(_, vlan)| vlan)
    }

    pub fn vlan_of(&self, network: NetworkId, segment_type: &SegmentType) -> Option<LocalVlan> {
        let is_it = |table: &FdbTable| table.segment_type() == *segment_type;
        self.vlans_of(network)
            .find(|vlan| self.tables.get(vlan).is_some_and(is_it))
    }

    fn writer<'a>(&'a mut self, vlan: LocalVlan, stale: &'a mut Stale) -> Option<FdbWriter<'a>> {
        Some(FdbWriter {
            table: self.tables.get_mut(&vlan)?,
            peers: &mut self.peers,
            stale,
        })
    }
}

/// Changes one table, keeping the peers' counts and naming the owners concerned.
struct FdbWriter<'a> {
    table: &'a mut FdbTable,
    peers: &'a mut Counts<Peer>,
    stale: &'a mut Stale,
}

impl FdbWriter<'_> {
    fn add(&mut self, entries: &[(IpAddr, FdbEntry)], config: &TunnelConfig) {
        let kind = self.table.kind;
        for &(address, entry) in entries {
            // This host itself is no peer, so a port that arrives here loses its remote entries.
            let peer = Some(Peer { kind, address }).filter(|&peer| config.reaches(peer));
            match (entry, peer) {
                (FdbEntry::Flood, None) => {}
                (FdbEntry::Flood, Some(peer)) => self.set_flood(peer, true),
                (FdbEntry::Unicast(mac, address), _) => {
                    self.set_remote_mac(mac, peer);
                    if config.arp_responder {
                        self.set_arp_entry(address, peer.and(Some(mac)));
                    }
                }
            }
        }
    }

    fn remove(&mut self, entries: &[(IpAddr, FdbEntry)]) {
        let kind = self.table.kind;
        for &(address, entry) in entries {
            let peer = Peer { kind, address };
            match entry {
                FdbEntry::Flood => self.set_flood(peer, false),
                // A port that has moved is removed from its old host after it was added on the new.
                FdbEntry::Unicast(mac, _)
                    if self.table.peer_of(mac).is_some_and(|it| it != peer) => {}
                FdbEntry::Unicast(mac, address) => {
                    self.set_remote_mac(mac, None);
                    self.lose_address(mac, address);
                }
            }
        }
    }

    fn clear(&mut self) {
        for peer in self.table.floods.clone() {
            self.set_flood(peer, false);
        }
        for mac in self.table.remote_macs.clone().into_keys() {
            self.set_remote_mac(mac, None);
        }
        for address in self.table.arp_entries.clone().into_keys() {
            self.set_arp_entry(address.into(), None);
        }
    }

    fn lose_address(&mut self, mac: MacAddr, address: IpAddr) {
        if matches!(address, IpAddr::V4(address) if self.table.mac_of(address) == Some(mac)) {
            self.set_arp_entry(address, None);
        }
    }

    fn set_flood(&mut self, peer: Peer, is_present: bool) {
        if toggle(&mut self.table.floods, peer, is_present) {
            if count(self.peers, peer, is_present) {
                self.stale.owners.insert(Owner::Peer(peer));
            }
            self.stale.owners.insert(Owner::Network(self.table.vlan));
        }
    }

    fn set_remote_mac(&mut self, mac: MacAddr, new: Option<Peer>) {
        let (vlan, owners) = (self.table.vlan, &mut self.stale.owners);
        let old = replace(&mut self.table.remote_macs, mac, new);
        if old == new {
            return;
        }
        owners.insert(Owner::RemoteMac(vlan, mac));
        for (peer, is_gained) in [(new, true), (old, false)] {
            let Some(peer) = peer else { continue };
            if count(self.peers, peer, is_gained) {
                owners.insert(Owner::Peer(peer));
            }
            if count(&mut self.table.unicast_peers, peer, is_gained) {
                owners.insert(Owner::Network(vlan));
            }
        }
    }

    fn set_arp_entry(&mut self, address: IpAddr, mac: Option<MacAddr>) {
        if let IpAddr::V4(address) = address
            && replace(&mut self.table.arp_entries, address, mac) != mac
        {
            let owner = Owner::ArpEntry(self.table.vlan, address);
            self.stale.owners.insert(owner);
        }
    }
}

/// Returns whether that was the peer's first or last.
fn count(counts: &mut Counts<Peer>, peer: Peer, is_gained: bool) -> bool {
    if is_gained {
        counts.add(peer)
    } else {
        counts.remove(peer)
    }
}
