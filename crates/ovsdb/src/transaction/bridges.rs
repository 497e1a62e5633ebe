//! Edits for bridges that come and go with a guest.

use std::collections::BTreeSet;

use serde_json::json;
use uuid::Uuid;

use super::{Transaction, is};
use crate::datum::{map, set};
use crate::{Bridge, Interface, Map, Port};

impl Transaction {
    /// Creates a patch port that has its `tag`, `vlan_mode` and `trunks` from the start.
    pub fn add_patch_port(
        &mut self,
        bridge: Uuid,
        name: &str,
        options: &Map,
        external_ids: &Map,
        (tag, vlan_mode, trunks): (u16, &str, &[u16]),
    ) {
        let interface = self.insert::<Interface>(json!({
            "name": name,
            "type": "patch",
            "options": map(options),
            "external_ids": map(external_ids),
        }));
        let port = self.insert::<Port>(json!({
            "name": name,
            "interfaces": interface,
            "tag": tag,
            "vlan_mode": vlan_mode,
            "trunks": set(BTreeSet::from_iter(trunks)),
        }));
        self.mutate::<Bridge>(bridge, json!([["ports", "insert", port]]));
    }

    /// Sets some keys, leaving the rest alone.
    pub fn set_interface_external_ids(&mut self, interface: Uuid, pairs: &Map) {
        let delete = json!(["external_ids", "delete", set(pairs.keys())]);
        let insert = json!(["external_ids", "insert", map(pairs)]);
        self.mutate::<Interface>(interface, json!([delete, insert]));
    }

    /// Deletes a bridge with its ports. Fails the whole transaction as a conflict unless those are
    /// just `ports`.
    pub fn delete_bridge(&mut self, bridge: Uuid, ports: &BTreeSet<Uuid>) {
        let ports = set(ports.iter().map(|port| json!(["uuid", port])));
        self.expect::<Bridge>(json!([is(bridge)]), "ports", ports);
        self.mutate_root(json!(["bridges", "delete", ["uuid", bridge]]));
    }
}
