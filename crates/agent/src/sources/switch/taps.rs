//! The taps that an earlier agent left on the switch: this agent's record, and the stock agent's flows.

use std::collections::{BTreeMap, BTreeSet};

use model::{MacAddr, MirrorKind, PortId, Tap, TapKey, TapMirror, TapRole, Taps, Uuid};
use openflow::{Action, Field, Flow, OfPort};
use ovsdb::{Interface, Replica};
use plan::taps::{self, BRIDGE, LINK, RECORD_KEY, STOCK_LINK};
use plan::{BridgeId, Config};

use crate::support::ovsdb_rows::{attached_mac, external_id, ofport, sole_interface};

/// Where the stock agent's tap bridge sorts what comes from the integration bridge.
const STOCK_LOCAL_TABLE: u8 = 1;

pub(crate) enum FoundTaps {
    Record(Taps),
    /// The connection to OVSDB, which holds the record, is lost or back.
    Database {
        is_lost: bool,
    },
    /// The keys under which this agent's own flows send or deliver copies.
    RunningKeys(BTreeSet<TapKey>),
    /// The ports that the stock agent copies, each with a service's key.
    StockFlows(Vec<(PortId, TapKey)>),
    /// By their short ids, and without a host.
    StockMirrors(BTreeMap<Uuid, Tap>),
}

pub(super) fn record(replica: &Replica) -> FoundTaps {
    let bridge = replica.bridge_named(BRIDGE);
    let text = bridge.and_then(|(_, it)| it.other_config.get(RECORD_KEY));
    let read = text.map_or_else(|| Ok(Taps::default()), |it| serde_json::from_str(it));
    let mut record = read.unwrap_or_else(|error| {
        tracing::error!(
            "Cannot read other_config:{RECORD_KEY} of {BRIDGE}, so this host's tap flows and mirrors must be made anew: {error}"
        );
        Taps::default()
    });
    // The stock agent, or the operator, may have deleted a mirror since.
    record.by_id.retain(|&id, tap| match &tap.role {
        TapRole::Mirror(mirror) => (mirror.tunnels.keys())
            .any(|&it| replica.port_named(&taps::mirror_port(id, it)).is_some()),
        _ => true,
    });
    FoundTaps::Record(record)
}

/// From a bridge's flows as this agent first finds them.
pub(super) fn in_flows(
    bridge: BridgeId,
    flows: impl Iterator<Item = Flow>,
    replica: &Replica,
    config: &Config,
) -> Vec<FoundTaps> {
    match bridge {
        BridgeId::Integration if config.has_taas() => {
            let link = replica
                .interface_named(LINK)
                .and_then(|it| ofport(it.1).valid());
            let mut keys = BTreeSet::new();
            let mut flows = flows.inspect(|flow| {
                keys.extend(link.into_iter().flat_map(|it| taps::keys_on_link(flow, it)));
            });
            let stock = stock_flows(&mut flows, replica, config);
            // That reads none where the stock agent has no link.
            flows.for_each(drop);
            stock
                .into_iter()
                .chain([FoundTaps::RunningKeys(keys)])
                .collect()
        }
        // The record is news only if a reload has turned the extension on.
        BridgeId::Tap => vec![record(replica), stock_mirrors(flows, replica, config)],
        _ => Vec::new(),
    }
}

fn interfaces<'a>(replica: &'a Replica, bridge: &str) -> impl Iterator<Item = &'a Interface> {
    let ports = replica.bridge_named(bridge).into_iter();
    let ports = ports.flat_map(|(_, bridge)| &bridge.ports);
    ports.filter_map(|&port| Some(sole_interface(replica, replica.port(port)?)?.1))
}

/// `None` unless just one fits: a MAC can be on several networks.
fn sole_port(
    replica: &Replica,
    config: &Config,
    fits: impl Fn(&Interface) -> bool,
) -> Option<PortId> {
    let mut found = interfaces(replica, &config.integration_bridge).filter(|it| fits(it));
    match (found.next(), found.next()) {
        (Some(interface), None) => external_id(interface, "iface-id"),
        _ => None,
    }
}

fn port_with(mac: MacAddr, replica: &Replica, config: &Config) -> Option<PortId> {
    sole_port(replica, config, |it| attached_mac(it) == Some(mac))
}

/// From the integration bridge's flows.
fn stock_flows(
    flows: impl Iterator<Item = Flow>,
    replica: &Replica,
    config: &Config,
) -> Option<FoundTaps> {
    let link = ofport(replica.interface_named(STOCK_LINK[0])?.1).valid()?;
    let tapped = |flow: Flow| {
        let [.., tag, Action::Output(to)] = &flow.actions[..] else {
            return None;
        };
        let key = TapKey::try_from(u32::from(tag.vlan_set().filter(|_| *to == link)?)).ok()?;
        let port = match flow.key.matches.get_in_port() {
            Some(sender) => sole_port(replica, config, |it| ofport(it).valid() == Some(sender)),
            None => port_with(flow.key.matches.get_mac(Field::EthDst)?, replica, config),
        };
        Some((port?, key))
    };
    Some(FoundTaps::StockFlows(flows.filter_map(tapped).collect()))
}

/// From the tap bridge's flows, which alone tell whose a mirror's port is.
fn stock_mirrors(
    flows: impl Iterator<Item = Flow>,
    replica: &Replica,
    config: &Config,
) -> FoundTaps {
    let mut macs = BTreeMap::<OfPort, MacAddr>::new();
    for flow in flows.filter(|it| it.key.table == STOCK_LOCAL_TABLE) {
        let mac = |field| flow.key.matches.get_mac(field);
        if let (&[Action::Output(port)], Some(mac)) =
            (&flow.actions[..], mac(Field::EthSrc).or(mac(Field::EthDst)))
        {
            macs.insert(port, mac);
        }
    }
    let mut mirrors = BTreeMap::new();
    for interface in interfaces(replica, BRIDGE) {
        let (Some((direction, id)), Some(&mac)) = (
            taps::read_mirror_port(&interface.name),
            ofport(interface).valid().and_then(|it| macs.get(&it)),
        ) else {
            continue;
        };
        let (Some(port), Some((mirror, tunnel_id))) =
            (port_with(mac, replica, config), read_tunnel(interface))
        else {
            tracing::warn!(
                "Cannot tell which port the stock agent's {} mirrors: that tap mirror must be made anew",
                interface.name
            );
            continue;
        };
        let tap = mirrors.entry(id).or_insert(Tap {
            port,
            host: String::new(),
            role: TapRole::Mirror(mirror),
        });
        if let TapRole::Mirror(mirror) = &mut tap.role {
            mirror.tunnels.insert(direction, tunnel_id);
        }
    }
    FoundTaps::StockMirrors(mirrors)
}

fn read_tunnel(interface: &Interface) -> Option<(TapMirror, u32)> {
    let mirror = TapMirror {
        kind: match &*interface.kind {
            "gre" => MirrorKind::Gre,
            "erspan" => MirrorKind::ErspanV1,
            _ => return None,
        },
        collector: interface.options.get("remote_ip")?.parse().ok()?,
        tunnels: BTreeMap::new(),
    };
    Some((mirror, interface.options.get("key")?.parse().ok()?))
}
