//! The l2population tables of the tunnelled segments that have a local VLAN.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use neutron::{AddressChange, Carrier, FdbEntries, FdbEntry, MacAddr, NetworkId, Peer, TunnelType};

use super::replace;
use crate::facts::Stale;
use crate::{Config, LocalVlan, Owner, TunnelConfig, VlanRecord};

/// Past this many changes during one request, the answer is too old to be worth waiting for.
const JOURNAL_LIMIT: usize = 10_000;

#[derive(Clone, Copy)]
enum Edit {
    Add(IpAddr, FdbEntry),
    Remove(IpAddr, FdbEntry),
    GainAddress(MacAddr, IpAddr),
    LoseAddress(MacAddr, IpAddr),
}

pub(crate) struct Table {
    vlan: LocalVlan,
    network: NetworkId,
    kind: TunnelType,
    pub key: u32,
    floods: BTreeSet<Peer>,
    stations: BTreeMap<MacAddr, Peer>,
    /// How many stations each peer has.
    station_counts: BTreeMap<Peer, usize>,
    neighbours: BTreeMap<Ipv4Addr, MacAddr>,
    /// The server has sent the whole table at least once.
    pub complete: bool,
    /// What was heard since the table was asked for. It travels by another queue than the table,
    /// so it may be newer, and is applied again on top.
    journal: Option<Vec<Edit>>,
}

impl Table {
    /// The server lists a migrating port at both its hosts, whichever binding is active. Such a
    /// port stays where it was last announced, or else is left to flooding and learning.
    fn additions(&self, mut entries: Vec<(IpAddr, FdbEntry)>) -> Vec<Edit> {
        let (mut hosts, mut migrating) = (BTreeMap::new(), BTreeSet::new());
        for &(host, entry) in &entries {
            if let FdbEntry::Station(mac, _) = entry
                && *hosts.entry(mac).or_insert(host) != host
            {
                migrating.insert(mac);
            }
        }
        entries.retain(|&(host, entry)| match entry {
            FdbEntry::Station(mac, _) if migrating.contains(&mac) => {
                self.station(mac).is_some_and(|peer| peer.address == host)
            }
            _ => true,
        });
        let entries = entries.into_iter();
        entries
            .map(|(host, entry)| Edit::Add(host, entry))
            .collect()
    }

    /// The server takes a host out of the floods with its last ACTIVE port, though a guest that is
    /// migrating away from it runs on. So any host that has a station is flooded to.
    pub fn floods(&self) -> impl Iterator<Item = Peer> {
        let peers = self.floods.iter().chain(self.station_counts.keys());
        BTreeSet::from_iter(peers.copied()).into_iter()
    }

    pub fn station(&self, mac: MacAddr) -> Option<Peer> {
        self.stations.get(&mac).copied()
    }

    pub fn neighbour(&self, address: Ipv4Addr) -> Option<MacAddr> {
        self.neighbours.get(&address).copied()
    }

    fn carrier(&self) -> Carrier {
        Carrier::Tunnel {
            kind: self.kind,
            key: self.key,
        }
    }

    /// Entries that would build this table again.
    pub fn entries(&self) -> FdbEntries {
        let floods = self
            .floods
            .iter()
            .map(|peer| (peer.address, FdbEntry::Flood));
        // Only the addresses that the ARP responder answers for are kept.
        let no_address = Ipv6Addr::UNSPECIFIED.into();
        let stations = (self.stations.iter())
            .map(|(&mac, peer)| (peer.address, FdbEntry::Station(mac, no_address)));
        let neighbours = self.neighbours.iter().filter_map(|(&address, &mac)| {
            Some((
                self.station(mac)?.address,
                FdbEntry::Station(mac, address.into()),
            ))
        });
        FdbEntries {
            network: self.network,
            carrier: self.carrier(),
            entries: floods.chain(stations).chain(neighbours).collect(),
        }
    }
}

pub(crate) struct Fdb {
    config: Option<TunnelConfig>,
    tables: BTreeMap<LocalVlan, Table>,
    by_network: BTreeSet<(NetworkId, LocalVlan)>,
    /// How many flood entries and stations point at each peer.
    peer_users: BTreeMap<Peer, usize>,
    wanted: BTreeSet<LocalVlan>,
}

impl Fdb {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config
                .tunnels
                .clone()
                .filter(|tunnels| tunnels.l2_population),
            tables: BTreeMap::new(),
            by_network: BTreeSet::new(),
            peer_users: BTreeMap::new(),
            wanted: BTreeSet::new(),
        }
    }

    pub fn table(&self, vlan: LocalVlan) -> Option<&Table> {
        self.tables.get(&vlan)
    }

    pub fn uses(&self, peer: Peer) -> bool {
        self.peer_users.contains_key(&peer)
    }

    /// The VLANs whose table must be asked for.
    pub fn wanted(&self) -> &BTreeSet<LocalVlan> {
        &self.wanted
    }

    /// An open request is given up, since its answer may be older than what was found missing.
    pub fn want(&mut self, vlan: LocalVlan) {
        if let Some(table) = self.tables.get_mut(&vlan) {
            table.journal = None;
            self.wanted.insert(vlan);
        }
    }

    pub fn complete_tables(&self) -> impl Iterator<Item = FdbEntries> {
        self.tables
            .values()
            .filter(|table| table.complete)
            .map(Table::entries)
    }

    /// Whether `vlan` has the network's table, and that does not lead to `mac`.
    pub fn lacks(&self, vlan: LocalVlan, network: NetworkId, mac: MacAddr) -> bool {
        self.table(vlan)
            .is_some_and(|table| table.network == network && table.station(mac).is_none())
    }

    /// Open requests are given up: their journals have a gap, and would bring back removed entries.
    pub fn want_all(&mut self) {
        self.wanted.extend(self.tables.keys());
        for table in self.tables.values_mut() {
            table.journal = None;
        }
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let entries = self.tables.iter().flat_map(|(&vlan, table)| {
            let stations = table
                .stations
                .keys()
                .map(move |&mac| Owner::Station(vlan, mac));
            stations.chain(
                table
                    .neighbours
                    .keys()
                    .map(move |&address| Owner::Neighbour(vlan, address)),
            )
        });
        entries.chain(self.peer_users.keys().copied().map(Owner::Peer))
    }

    /// Starts `vlan` afresh, with an empty table if its segment is tunnelled.
    pub fn reset(&mut self, vlan: LocalVlan, record: Option<&VlanRecord>, stale: &mut Stale) {
        self.clear(vlan, stale);
        if let Some(table) = self.tables.remove(&vlan) {
            self.by_network.remove(&(table.network, vlan));
            self.wanted.remove(&vlan);
        }
        if let (
            Some(_),
            Some(&VlanRecord {
                network,
                carrier: Carrier::Tunnel { kind, key },
                ..
            }),
        ) = (&self.config, record)
        {
            let table = Table {
                vlan,
                network,
                kind,
                key,
                floods: BTreeSet::new(),
                stations: BTreeMap::new(),
                station_counts: BTreeMap::new(),
                neighbours: BTreeMap::new(),
                complete: false,
                journal: None,
            };
            self.tables.insert(vlan, table);
            self.by_network.insert((network, vlan));
            self.wanted.insert(vlan);
        }
    }

    pub fn requested(&mut self, vlan: LocalVlan) {
        if let Some(table) = self.tables.get_mut(&vlan) {
            table.journal.get_or_insert_default();
        }
    }

    /// Replaces the table that was asked for. If that request was given up, nothing tells what has
    /// changed since the answer was made.
    pub fn answered(&mut self, entries: FdbEntries, stale: &mut Stale) {
        let Some(vlan) = self.vlan_of(entries.network, &entries.carrier) else {
            return;
        };
        let Some(table) = self.tables.get_mut(&vlan) else {
            return;
        };
        let Some(journal) = table.journal.take() else {
            return;
        };
        let adds = table.additions(entries.entries);
        table.complete = true;
        self.wanted.remove(&vlan);
        self.clear(vlan, stale);
        stale.owners.insert(Owner::Network(vlan));
        self.apply(vlan, adds.into_iter().chain(journal), stale);
    }

    /// Adds a table's entries, and leaves any request for the whole of it open.
    pub fn extend(&mut self, entries: FdbEntries, stale: &mut Stale) {
        let Some(vlan) = self.vlan_of(entries.network, &entries.carrier) else {
            return;
        };
        let Some(table) = self.tables.get_mut(&vlan) else {
            return;
        };
        let (adds, journal) = (table.additions(entries.entries), table.journal.take());
        let newer = journal.iter().flatten().copied();
        self.apply(vlan, adds.into_iter().chain(newer), stale);
        if let Some(table) = self.tables.get_mut(&vlan) {
            table.journal = journal;
        }
    }

    pub fn added(&mut self, entries: FdbEntries, stale: &mut Stale) {
        self.edit_entries(entries, Edit::Add, stale);
    }

    pub fn removed(&mut self, entries: FdbEntries, stale: &mut Stale) {
        self.edit_entries(entries, Edit::Remove, stale);
    }

    pub fn readdressed(&mut self, change: AddressChange, stale: &mut Stale) {
        let is_local = self
            .config
            .as_ref()
            .is_some_and(|config| config.local_ip == change.host);
        let lost = change
            .before
            .iter()
            .map(|&(mac, address)| Edit::LoseAddress(mac, address));
        let gained = change
            .after
            .iter()
            .filter(|_| !is_local)
            .map(|&(mac, address)| Edit::GainAddress(mac, address));
        let edits = lost.chain(gained);
        for vlan in self.vlans_of(change.network).collect::<Vec<_>>() {
            self.apply(vlan, edits.clone(), stale);
        }
    }

    fn edit_entries(
        &mut self,
        entries: FdbEntries,
        edit: fn(IpAddr, FdbEntry) -> Edit,
        stale: &mut Stale,
    ) {
        if let Some(vlan) = self.vlan_of(entries.network, &entries.carrier) {
            self.apply(
                vlan,
                entries
                    .entries
                    .into_iter()
                    .map(|(host, entry)| edit(host, entry)),
                stale,
            );
        }
    }

    fn vlans_of(&self, network: NetworkId) -> impl Iterator<Item = LocalVlan> {
        let from_first = self.by_network.range((network, LocalVlan::LOWEST)..);
        from_first
            .take_while(move |(other, _)| *other == network)
            .map(|&(_, vlan)| vlan)
    }

    pub fn vlan_of(&self, network: NetworkId, carrier: &Carrier) -> Option<LocalVlan> {
        self.vlans_of(network).find(|&vlan| {
            self.table(vlan)
                .is_some_and(|table| table.carrier() == *carrier)
        })
    }

    fn editor<'a>(&'a mut self, vlan: LocalVlan, stale: &'a mut Stale) -> Option<Editor<'a>> {
        let (config, table) = (self.config.as_ref()?, self.tables.get_mut(&vlan)?);
        Some(Editor {
            config,
            table,
            peer_users: &mut self.peer_users,
            stale,
        })
    }

    fn apply(&mut self, vlan: LocalVlan, edits: impl Iterator<Item = Edit>, stale: &mut Stale) {
        if let Some(mut editor) = self.editor(vlan, stale) {
            edits.for_each(|edit| editor.apply(edit));
        }
    }

    fn clear(&mut self, vlan: LocalVlan, stale: &mut Stale) {
        if let Some(mut editor) = self.editor(vlan, stale) {
            editor.clear();
        }
    }
}

/// Changes one table, keeping the peers' counts and naming the owners concerned.
struct Editor<'a> {
    config: &'a TunnelConfig,
    table: &'a mut Table,
    peer_users: &'a mut BTreeMap<Peer, usize>,
    stale: &'a mut Stale,
}

impl Editor<'_> {
    fn apply(&mut self, edit: Edit) {
        match &mut self.table.journal {
            Some(journal) if journal.len() < JOURNAL_LIMIT => journal.push(edit),
            journal => *journal = None,
        }
        let kind = self.table.kind;
        // This host itself is no peer, so a port that arrives here loses its remote entries.
        let peer_at =
            |address| Some(Peer { kind, address }).filter(|&peer| self.config.reaches(peer));
        match edit {
            Edit::Add(host, FdbEntry::Flood) => self.set_flood(peer_at(host), true),
            Edit::Remove(host, FdbEntry::Flood) => self.set_flood(peer_at(host), false),
            Edit::Add(host, FdbEntry::Station(mac, address)) => {
                let peer = peer_at(host);
                self.set_station(mac, peer);
                self.set_neighbour(address, peer.map(|_| mac));
            }
            // A port that has moved is removed from its old host after it was added on the new.
            Edit::Remove(host, FdbEntry::Station(mac, address)) => {
                if self
                    .table
                    .station(mac)
                    .is_none_or(|peer| peer.address == host)
                {
                    self.set_station(mac, None);
                    self.lose_address(mac, address);
                }
            }
            Edit::GainAddress(mac, address) => self.set_neighbour(address, Some(mac)),
            Edit::LoseAddress(mac, address) => self.lose_address(mac, address),
        }
    }

    fn clear(&mut self) {
        for peer in self.table.floods.clone() {
            self.set_flood(Some(peer), false);
        }
        for mac in self.table.stations.clone().into_keys() {
            self.set_station(mac, None);
        }
        for address in self.table.neighbours.clone().into_keys() {
            self.set_neighbour(address.into(), None);
        }
    }

    fn lose_address(&mut self, mac: MacAddr, address: IpAddr) {
        if matches!(address, IpAddr::V4(address) if self.table.neighbour(address) == Some(mac)) {
            self.set_neighbour(address, None);
        }
    }

    fn set_flood(&mut self, peer: Option<Peer>, present: bool) {
        let Some(peer) = peer else { return };
        let floods = &mut self.table.floods;
        if if present {
            floods.insert(peer)
        } else {
            floods.remove(&peer)
        } {
            self.count(peer, present);
            self.stale.owners.insert(Owner::Network(self.table.vlan));
        }
    }

    fn set_station(&mut self, mac: MacAddr, peer: Option<Peer>) {
        let old = replace(&mut self.table.stations, mac, peer);
        if old != peer {
            for (peer, gained) in [(peer, true), (old, false)] {
                let Some(peer) = peer else { continue };
                self.count(peer, gained);
                if tally(&mut self.table.station_counts, peer, gained) {
                    self.stale.owners.insert(Owner::Network(self.table.vlan));
                }
            }
            self.stale
                .owners
                .insert(Owner::Station(self.table.vlan, mac));
        }
    }

    fn set_neighbour(&mut self, address: IpAddr, mac: Option<MacAddr>) {
        if let (IpAddr::V4(address), true) = (address, self.config.arp_responder)
            && replace(&mut self.table.neighbours, address, mac) != mac
        {
            self.stale
                .owners
                .insert(Owner::Neighbour(self.table.vlan, address));
        }
    }

    fn count(&mut self, peer: Peer, gained: bool) {
        if tally(self.peer_users, peer, gained) {
            self.stale.owners.insert(Owner::Peer(peer));
        }
    }
}

/// Returns whether that was the peer's first or last.
fn tally(counts: &mut BTreeMap<Peer, usize>, peer: Peer, gained: bool) -> bool {
    let before = counts.get(&peer).copied().unwrap_or(0);
    let after = if gained {
        before + 1
    } else {
        before.saturating_sub(1)
    };
    replace(counts, peer, (after > 0).then_some(after));
    before == 0 || after == 0
}
