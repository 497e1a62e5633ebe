//! The forwarding entries of l2population.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::value::RawValue;

use model::{AddressChange, FdbEntries, FdbEntry, MacAddr, NetworkId, SegmentType, parse_mac};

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

pub(super) fn read_entries(wire: &RawValue) -> serde_json::Result<Vec<FdbEntries>> {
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
        let segment_type = SegmentType::new(&wire.network_type, None, wire.segment_id).ok()?;
        let entries = hosts(wire.ports).flat_map(|(host, list)| {
            pairs.read(list).map(move |(mac, ip)| {
                if mac.is_nil() {
                    (host, FdbEntry::Flood)
                } else {
                    (host, FdbEntry::Unicast(mac, ip))
                }
            })
        });
        Some(FdbEntries {
            network,
            segment_type,
            entries: entries.collect(),
        })
    };
    Ok(networks.into_iter().filter_map(read).collect())
}

pub(super) fn read_changes(wire: &RawValue) -> serde_json::Result<Vec<AddressChange>> {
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
        hosts(by_host).map(move |(host, sides)| AddressChange {
            network,
            host,
            before: pairs.read(sides.before).collect(),
            after: pairs.read(sides.after).collect(),
        })
    });
    Ok(changes.collect())
}
