//! The edits that bring a trunk bridge, and the far ends of its patch pairs, to what is wanted.

use std::collections::BTreeSet;

use model::{PortId, TrunkId};
use ovsdb::{Map, Replica, Transaction, Uuid};
use plan::pipeline::DEAD_VLAN;
use plan::trunk::{self, Pair, Wiring};

use crate::support::ovsdb_rows::{access_tag, external_id, is_patch_to, sole_interface};

pub(super) struct TrunkEditor<'a> {
    pub replica: &'a Replica,
    pub bridge: &'a str,
    pub transaction: &'a mut Transaction,
}

impl TrunkEditor<'_> {
    /// Returns whether anything is written. Nothing waits for flows, since an inner end is made dead.
    pub fn wire(&mut self, wiring: &Wiring, integration_bridge: &str) -> Option<bool> {
        let (bridge, row) = self.replica.bridge_named(self.bridge)?;
        let mut edited = false;
        for &port in &row.ports {
            if let Some(name) = self.replica.port(port).map(|port| port.name.as_str())
                && trunk::inner_of(name).is_some()
                && !wiring.pairs.contains_key(name)
            {
                self.transaction.delete_port(bridge, port);
                edited = true;
            }
        }
        if let Some((integration, _)) = self.replica.bridge_named(integration_bridge) {
            for (outer, pair) in &wiring.pairs {
                edited |= self.pair([bridge, integration], outer, pair) == Some(true);
            }
        }
        if let Some((guest, trunk)) = &wiring.noted_on {
            let subports = wiring.pairs.values().filter(|pair| pair.vlan != 0);
            edited |=
                self.note(&guest.name, *trunk, subports.map(|it| it.port).collect()) == Some(true);
        }
        Some(edited)
    }

    /// Deletes the bridge, unless a port is added to it first.
    pub fn delete(&mut self) -> Option<()> {
        let (bridge, row) = self.replica.bridge_named(self.bridge)?;
        self.transaction.delete_bridge(bridge, &row.ports);
        tracing::info!("Deleting {}, which no guest uses", self.bridge);
        Some(())
    }

    fn pair(&mut self, bridges: [Uuid; 2], outer: &str, pair: &Pair) -> Option<bool> {
        let inner = &*trunk::inner_of(outer)?;
        let replica = self.replica;
        let mut found = [None, None];
        for ((name, bridge), found) in [outer, inner].into_iter().zip(bridges).zip(&mut found) {
            let Some((uuid, port)) = replica.port_named(name) else {
                continue;
            };
            if replica.bridge_of(uuid) == Some(bridge) {
                *found = sole_interface(replica, port);
            }
            if found.is_none() {
                tracing::error!(
                    "Cannot wire port {} of {}: another port has the name {name}; remove it",
                    pair.port,
                    self.bridge
                );
                return None;
            }
        }

        let ids = Map::from([
            ("iface-id".into(), pair.port.to_string()),
            ("attached-mac".into(), pair.mac.to_string().to_lowercase()),
        ]);
        let vlans = [
            (pair.vlan, "access", &[][..]),
            (DEAD_VLAN, "trunk", &[DEAD_VLAN][..]),
        ];
        let mut edited = false;
        for (end, (name, peer)) in [(outer, inner), (inner, outer)].into_iter().enumerate() {
            let options = Map::from([("peer".into(), peer.into())]);
            let Some((uuid, interface)) = found[end] else {
                (self.transaction).add_patch_port(bridges[end], name, &options, &ids, vlans[end]);
                edited = true;
                continue;
            };
            if !is_patch_to(interface, peer) {
                self.transaction.set_interface(uuid, "patch", &options);
                edited = true;
            }
            if external_id(interface, "iface-id") != Some(pair.port)
                || external_id(interface, "attached-mac") != Some(pair.mac)
            {
                self.transaction.set_interface_external_ids(uuid, &ids);
                edited = true;
            }
        }
        // The inner end's tag is its own plan's business.
        if let Some((uuid, port)) = replica.port_named(outer)
            && access_tag(port) != Some(pair.vlan)
        {
            (self.transaction).set_port_vlan(uuid, Some(pair.vlan), Some("access"), &[]);
            edited = true;
        }
        Some(edited)
    }

    /// The stock agent cleans up after a guest by these keys of its interface.
    fn note(&mut self, guest: &str, trunk: TrunkId, subports: BTreeSet<PortId>) -> Option<bool> {
        let (uuid, interface) = sole_interface(self.replica, self.replica.port_named(guest)?.1)?;
        let get = |key| interface.external_ids.get(key).map(String::as_str);
        let noted = get("subport_ids").and_then(|ids| serde_json::from_str(ids).ok());
        if get("bridge_name") == Some(self.bridge)
            && external_id(interface, "trunk_id") == Some(trunk)
            && noted.as_ref() == Some(&subports)
        {
            return Some(false);
        }
        let ids = Map::from([
            ("bridge_name".into(), self.bridge.into()),
            ("trunk_id".into(), trunk.to_string()),
            ("subport_ids".into(), serde_json::to_string(&subports).ok()?),
        ]);
        self.transaction.set_interface_external_ids(uuid, &ids);
        Some(true)
    }
}
