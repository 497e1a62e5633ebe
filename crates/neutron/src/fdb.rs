//! The forwarding entries of l2population.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Carrier, MacAddr, NetworkId, parse_mac};

/// Entries of one network segment, each with the tunnel address of its host.
#[derive(Clone, Debug, PartialEq)]
pub struct FdbEntries {
    pub network: NetworkId,
    pub carrier: Carrier,
    pub entries: Vec<(IpAddr, FdbEntry)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FdbEntry {
    /// The host has a port on the network.
    Flood,
    Station(MacAddr, IpAddr),
}

/// Addresses that ports lost and gained.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressChange {
    pub network: NetworkId,
    pub host: IpAddr,
    pub before: Vec<(MacAddr, IpAddr)>,
    pub after: Vec<(MacAddr, IpAddr)>,
}

type WirePairs = Vec<(String, String)>;

/// Leaves out the pairs of one message that cannot be read, so that they spoil no other.
#[derive(Default)]
struct PairReader {
    has_warned: Cell<bool>,
}

impl PairReader {
    fn read(&self, wire: WirePairs) -> impl Iterator<Item = (MacAddr, IpAddr)> {
        wire.into_iter().filter_map(|(mac, ip)| {
            let pair = parse_mac(&mac).ok().zip(ip.parse().ok());
            if pair.is_none() && !self.has_warned.replace(true) {
                tracing::warn!(
                    "Ignoring the l2population entry {mac:?} {ip:?}, and any like it in the same message: \
                     it is not a MAC and an address"
                );
            }
            pair
        })
    }
}

/// A host without a tunnel address comes under the key `null`.
fn hosts<T>(wire: BTreeMap<String, T>) -> impl Iterator<Item = (IpAddr, T)> {
    wire.into_iter()
        .filter_map(|(host, value)| Some((host.parse().ok()?, value)))
}

impl FdbEntries {
    pub(crate) fn read(wire: &RawValue) -> serde_json::Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Wire {
            segment_id: Option<i64>,
            network_type: String,
            ports: BTreeMap<String, WirePairs>,
        }
        let networks: BTreeMap<NetworkId, Wire> = serde_json::from_str(wire.get())?;
        let pairs = &PairReader::default();
        let read = |(network, wire): (NetworkId, Wire)| {
            // Other kinds of agent can ask for entries of networks that are not tunnelled.
            let carrier = Carrier::new(&wire.network_type, None, wire.segment_id).ok()?;
            let entries = hosts(wire.ports).flat_map(|(host, list)| {
                pairs.read(list).map(move |(mac, ip)| {
                    (
                        host,
                        if mac.is_nil() {
                            FdbEntry::Flood
                        } else {
                            FdbEntry::Station(mac, ip)
                        },
                    )
                })
            });
            Some(Self {
                network,
                carrier,
                entries: entries.collect(),
            })
        };
        Ok(networks.into_iter().filter_map(read).collect())
    }
}

impl AddressChange {
    pub(crate) fn read(wire: &RawValue) -> serde_json::Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Wire {
            #[serde(default)]
            chg_ip: BTreeMap<NetworkId, BTreeMap<String, Sides>>,
        }
        #[derive(Deserialize)]
        struct Sides {
            #[serde(default)]
            before: WirePairs,
            #[serde(default)]
            after: WirePairs,
        }
        let wire: Wire = serde_json::from_str(wire.get())?;
        let pairs = &PairReader::default();
        let changes = wire.chg_ip.into_iter().flat_map(|(network, by_host)| {
            hosts(by_host).map(move |(host, sides)| Self {
                network,
                host,
                before: pairs.read(sides.before).collect(),
                after: pairs.read(sides.after).collect(),
            })
        });
        Ok(changes.collect())
    }
}
