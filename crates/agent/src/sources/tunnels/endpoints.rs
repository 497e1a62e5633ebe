//! The agents' tunnel addresses, and the l2population entries that a table leaves out wrongly.
//!
//! A table lists only the ACTIVE ports of agents. It lacks a guest that is migrating, whose port
//! is DOWN, and the machines behind a hardware gateway, which networking-l2gw announces.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use model::{FdbEntries, FdbEntry, MacAddr, Port};
use neutron::api::Endpoint;

#[derive(Default)]
pub(super) struct Endpoints {
    /// `None` until `tunnel_sync` has answered. Hosts that joined later are missing.
    by_host: Option<BTreeMap<String, IpAddr>>,
    /// From `tunnel_sync` and from tables.
    agents: BTreeSet<IpAddr>,
    /// Hosts for whose sake `tunnel_sync` was called, and that it has not listed.
    sought: BTreeSet<String>,
    is_seeking: bool,
}

impl Endpoints {
    pub fn are_known(&self) -> bool {
        self.by_host.is_some() && !self.is_seeking
    }

    /// Whether `tunnel_sync` must be called, since one of `down` migrates from a host that joined
    /// after the last call.
    pub fn seek_sources<'a>(
        &mut self,
        table: &FdbEntries,
        in_force: &FdbEntries,
        down: impl Iterator<Item = &'a Port>,
    ) -> bool {
        let known = macs(in_force);
        let ports =
            down.filter(|port| !known.contains_key(&port.mac) && leaves_segment(port, table));
        self.seek(ports.filter_map(Port::migrating_from))
    }

    pub fn of(&self, host: &str) -> Option<IpAddr> {
        self.by_host.as_ref()?.get(host).copied()
    }

    /// Whether `tunnel_sync` must be called again for one of `hosts`. Each is asked about once.
    pub fn seek<'a>(&mut self, hosts: impl Iterator<Item = &'a str>) -> bool {
        let Some(listed) = &self.by_host else {
            return false;
        };
        let before = self.sought.len();
        (self.sought).extend(
            hosts
                .filter(|&it| !listed.contains_key(it))
                .map(String::from),
        );
        self.is_seeking |= self.sought.len() > before;
        self.sought.len() > before
    }

    pub fn listed(&mut self, endpoints: &[Endpoint]) {
        let by_host = self.by_host.get_or_insert_default();
        for Endpoint { address, host } in endpoints {
            self.agents.insert(*address);
            by_host.extend(host.clone().map(|host| (host, *address)));
        }
        self.sought.retain(|host| !by_host.contains_key(host));
        self.is_seeking = false;
    }

    pub fn deleted(&mut self, address: IpAddr) {
        if let Some(by_host) = &mut self.by_host {
            by_host.retain(|_, other| *other != address);
        }
    }

    pub fn named_in(&mut self, table: &FdbEntries) {
        (self.agents).extend(table.entries.iter().map(|&(address, _)| address));
    }

    /// Whether `table` lacks a port that `in_force` has on an agent's host.
    pub fn would_lose(&self, in_force: &FdbEntries, table: &FdbEntries) -> bool {
        let listed = macs(table);
        (macs(in_force).iter())
            .any(|(mac, address)| self.agents.contains(address) && !listed.contains_key(mac))
    }

    /// Adds to `table` the gateways' entries of `in_force`, and those of `down` that are migrating.
    pub fn complete<'a>(
        &self,
        table: &mut FdbEntries,
        in_force: &FdbEntries,
        down: impl Iterator<Item = &'a Port>,
    ) {
        let (listed, known) = (macs(table), macs(in_force));
        let is_gateways = |(address, entry): &&(IpAddr, FdbEntry)| {
            !self.agents.contains(address)
                && !matches!(entry, FdbEntry::Unicast(mac, _) if listed.contains_key(mac))
        };
        (table.entries).extend(in_force.entries.iter().filter(is_gateways));

        for port in down.filter(|port| !listed.contains_key(&port.mac)) {
            let Some(source) = port.migrating_from() else {
                continue;
            };
            let is_on_segment = leaves_segment(port, table);
            if is_on_segment
                && let Some(address) = self.of(source).or(known.get(&port.mac).copied())
            {
                let entry = |&ip| (address, FdbEntry::Unicast(port.mac, ip));
                table.entries.extend(port.fixed_ips.iter().map(entry));
            }
        }
    }
}

/// Whether the port migrates from a host where it is, or may be, on the table's segment.
fn leaves_segment(port: &Port, table: &FdbEntries) -> bool {
    port.migrating_from().is_some_and(|source| {
        let segment = port.segment(source);
        port.is_being_bound()
            || segment
                .is_some_and(|segment| segment.segment_type.as_ref() == Ok(&table.segment_type))
    })
}

/// Whether `table` has an entry that `known` has not. Only the ARP responder keeps addresses.
pub(super) fn adds_to(known: &FdbEntries, table: &FdbEntries, answers_arp: bool) -> bool {
    let kept = |&(host, entry): &(IpAddr, FdbEntry)| match entry {
        FdbEntry::Flood => (host, None),
        FdbEntry::Unicast(mac, ip) => (
            host,
            Some((mac, (answers_arp && ip.is_ipv4()).then_some(ip))),
        ),
    };
    let known = BTreeSet::from_iter(known.entries.iter().map(kept));
    table.entries.iter().any(|it| !known.contains(&kept(it)))
}

fn macs(table: &FdbEntries) -> BTreeMap<MacAddr, IpAddr> {
    let mac_at = |&(address, entry): &(IpAddr, FdbEntry)| match entry {
        FdbEntry::Unicast(mac, _) => Some((mac, address)),
        FdbEntry::Flood => None,
    };
    table.entries.iter().filter_map(mac_at).collect()
}
