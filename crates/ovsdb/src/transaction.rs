//! Edits that are applied together or not at all.

mod bridges;
mod qos;

use std::collections::BTreeSet;

use serde_json::{Value, json};
use uuid::Uuid;

pub use self::qos::Reference;
use crate::datum::{map, set};
use crate::rows::Row;
use crate::{Bridge, Controller, Interface, Map, OpenVswitch, Port};

/// A list of edits. An edit of a row that no longer exists does nothing.
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    operations: Vec<Value>,
    comment: Option<String>,
}

/// What to set on a bridge. Whatever is `None` or not listed stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BridgeSettings {
    pub fail_mode: Option<String>,
    pub datapath_type: Option<String>,
    /// Added to the bridge's. An empty column means every version, so the first addition narrows it.
    pub protocols: BTreeSet<String>,
    /// Merged into the bridge's.
    pub other_config: Map,
}

impl Transaction {
    /// Whether there is nothing here but a comment.
    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// Sets the text that `ovsdb-tool show-log` shows for this transaction.
    pub fn comment(&mut self, text: impl Into<String>) {
        self.comment = Some(text.into());
    }

    /// Creates a bridge with its internal port.
    pub fn add_bridge(&mut self, name: &str, settings: &BridgeSettings, controller: Controller) {
        let port = self.insert_port(name, "internal", &Map::new());
        let controller = self.insert::<Controller>(controller_columns(&controller));
        let bridge = self.insert::<Bridge>(json!({
            "name": name,
            "ports": port,
            "controller": controller,
            "fail_mode": set(&settings.fail_mode),
            "datapath_type": settings.datapath_type.as_deref().unwrap_or_default(),
            "protocols": set(&settings.protocols),
            "other_config": map(&settings.other_config),
        }));
        self.mutate_root(json!(["bridges", "insert", bridge]));
    }

    pub fn set_bridge(&mut self, bridge: Uuid, settings: &BridgeSettings) {
        if let Some(fail_mode) = &settings.fail_mode {
            self.update::<Bridge>(bridge, json!({"fail_mode": fail_mode}));
        }
        if let Some(datapath_type) = &settings.datapath_type {
            self.update::<Bridge>(bridge, json!({"datapath_type": datapath_type}));
        }
        if !settings.protocols.is_empty() {
            let protocols = set(&settings.protocols);
            self.mutate::<Bridge>(bridge, json!([["protocols", "insert", protocols]]));
        }
        self.edit_other_config::<Bridge>(bridge, &settings.other_config, Vec::new());
    }

    pub fn remove_bridge_other_config(&mut self, bridge: Uuid, key: &str) {
        self.edit_other_config::<Bridge>(bridge, &Map::new(), vec![key.into()]);
    }

    /// Turns multicast snooping on or off, and sets these keys of `other_config`.
    pub fn set_snooping(&mut self, bridge: Uuid, on: bool, other_config: &Map) {
        self.update::<Bridge>(bridge, json!({"mcast_snooping_enable": on}));
        self.edit_other_config::<Bridge>(bridge, other_config, Vec::new());
    }

    /// Makes this the bridge's only controller, with no moment in which it has none.
    pub fn add_controller(&mut self, bridge: Uuid, controller: Controller) {
        let controller = self.insert::<Controller>(controller_columns(&controller));
        self.update::<Bridge>(bridge, json!({"controller": controller}));
    }

    /// The same for a bridge that has none, and must keep its flows. Such a controller gets no packets.
    pub fn add_service_controller(&mut self, bridge: Uuid, controller: Controller) {
        let mut columns = controller_columns(&controller);
        columns["type"] = "service".into();
        let controller = self.insert::<Controller>(columns);
        self.update::<Bridge>(bridge, json!({"controller": controller}));
    }

    /// Overwrites all the columns that [`Controller`] has.
    pub fn update_controller(&mut self, uuid: Uuid, controller: Controller) {
        self.update::<Controller>(uuid, controller_columns(&controller));
    }

    /// Creates a port with one interface of the same name. A name in use fails the transaction.
    pub fn add_port(&mut self, bridge: Uuid, name: &str, kind: &str, options: &Map) {
        let port = self.insert_port(name, kind, options);
        self.mutate::<Bridge>(bridge, json!([["ports", "insert", port]]));
    }

    /// Creates a port for the device of this name, which carries only `vlan`.
    pub fn add_trunk_port(&mut self, bridge: Uuid, name: &str, vlan: u16) {
        self.insert_trunk_port(bridge, name, vlan, json!({"name": name}));
    }

    fn insert_trunk_port(&mut self, bridge: Uuid, name: &str, vlan: u16, interface: Value) {
        let interface = self.insert::<Interface>(interface);
        let port = self.insert::<Port>(json!({
            "name": name, "interfaces": interface, "tag": vlan, "vlan_mode": "trunk", "trunks": vlan,
        }));
        self.mutate::<Bridge>(bridge, json!([["ports", "insert", port]]));
    }

    /// As [`Self::add_trunk_port`], with these `external_ids` and this MTU.
    pub fn add_vif(&mut self, bridge: Uuid, name: &str, vlan: u16, ids: &Map, mtu: Option<i64>) {
        let columns = json!({"name": name, "external_ids": map(ids), "mtu_request": set(mtu)});
        self.insert_trunk_port(bridge, name, vlan, columns);
    }

    pub fn request_mtu(&mut self, interface: Uuid, mtu: i64) {
        self.update::<Interface>(interface, json!({"mtu_request": mtu}));
    }

    /// Deletes a port and its interfaces.
    pub fn delete_port(&mut self, bridge: Uuid, port: Uuid) {
        self.mutate::<Bridge>(bridge, json!([["ports", "delete", ["uuid", port]]]));
    }

    /// Replaces an interface's type and all its options.
    pub fn set_interface(&mut self, interface: Uuid, kind: &str, options: &Map) {
        self.update::<Interface>(interface, json!({"type": kind, "options": map(options)}));
    }

    /// Sets or removes one key, leaving the rest alone.
    pub fn set_interface_other_config(&mut self, interface: Uuid, key: &str, value: Option<&str>) {
        let pairs = Map::from_iter(value.map(|value| (key.to_owned(), value.to_owned())));
        self.edit_other_config::<Interface>(interface, &pairs, vec![key.to_owned()]);
    }

    /// Replaces all three columns that decide a port's VLANs.
    pub fn set_port_vlan(
        &mut self,
        port: Uuid,
        tag: Option<u16>,
        vlan_mode: Option<&str>,
        trunks: &[u16],
    ) {
        let trunks = set(BTreeSet::from_iter(trunks));
        let columns = json!({"tag": set(tag), "vlan_mode": set(vlan_mode), "trunks": trunks});
        self.update::<Port>(port, columns);
    }

    /// Sets some keys and removes others, leaving the rest alone.
    pub fn edit_port_other_config(
        &mut self,
        port: Uuid,
        set: &Map,
        remove: impl IntoIterator<Item: AsRef<str>>,
    ) {
        let remove = remove.into_iter().map(|key| key.as_ref().to_owned());
        self.edit_other_config::<Port>(port, set, remove.collect());
    }

    /// Fails the whole transaction as a conflict unless the interface still exists, with this ofport
    /// and this key and value among its `external_ids`.
    pub fn expect_interface(&mut self, interface: Uuid, ofport: i64, external_id: (&str, &str)) {
        let has_id = json!(["external_ids", "includes", ["map", [external_id]]]);
        self.expect::<Interface>(json!([is(interface), has_id]), "ofport", ofport.into());
    }

    /// Increments `next_cfg`, which `cur_cfg` follows once ovs-vswitchd has applied these edits.
    pub fn request_reconfigure(&mut self) {
        self.mutate_root(json!(["next_cfg", "+=", 1]));
    }

    /// The operations of RFC 7047, as they go to the server.
    pub fn into_operations(self) -> impl Iterator<Item = Value> {
        let comment = (self.comment).map(|text| json!({"op": "comment", "comment": text}));
        self.operations.into_iter().chain(comment)
    }

    fn edit_other_config<R: Row>(&mut self, row: Uuid, pairs: &Map, remove: Vec<String>) {
        // "insert" keeps the old value of a key, so keys to be set are deleted first.
        let keys: BTreeSet<_> = pairs.keys().chain(&remove).collect();
        if !keys.is_empty() {
            let delete = json!(["other_config", "delete", set(keys)]);
            self.mutate::<R>(row, json!([delete, ["other_config", "insert", map(pairs)]]));
        }
    }

    fn insert_port(&mut self, name: &str, kind: &str, options: &Map) -> Value {
        let columns = json!({"name": name, "type": kind, "options": map(options)});
        let interface = self.insert::<Interface>(columns);
        self.insert::<Port>(json!({"name": name, "interfaces": interface}))
    }

    /// Returns a reference to the new row. The server discards a row that nothing refers to.
    fn insert<R: Row>(&mut self, columns: Value) -> Value {
        let name = format!("row{}", self.operations.len());
        let insert = json!({"op": "insert", "table": R::TABLE, "uuid-name": name, "row": columns});
        self.operations.push(insert);
        json!(["named-uuid", name])
    }

    fn update<R: Row>(&mut self, row: Uuid, columns: Value) {
        let update = json!({"op": "update", "table": R::TABLE, "where": [is(row)], "row": columns});
        self.operations.push(update);
    }

    fn mutate<R: Row>(&mut self, row: Uuid, mutations: Value) {
        self.operations.push(
            json!({"op": "mutate", "table": R::TABLE, "where": [is(row)], "mutations": mutations}),
        );
    }

    /// Fails the transaction as a conflict unless a row meets the conditions and has this value.
    fn expect<R: Row>(&mut self, conditions: Value, column: &str, value: Value) {
        self.operations.push(json!({
            "op": "wait",
            "timeout": 0,
            "table": R::TABLE,
            "where": conditions,
            "columns": [column],
            "until": "==",
            "rows": [{column: value}],
        }));
    }

    fn mutate_root(&mut self, mutation: Value) {
        let table = OpenVswitch::TABLE;
        let mutate = json!({"op": "mutate", "table": table, "where": [], "mutations": [mutation]});
        self.operations.push(mutate);
    }
}

fn is(row: Uuid) -> Value {
    json!(["_uuid", "==", ["uuid", row]])
}

fn controller_columns(controller: &Controller) -> Value {
    json!({
        "target": controller.target,
        "max_backoff": set(controller.max_backoff),
        "inactivity_probe": set(controller.inactivity_probe),
        "connection_mode": set(&controller.connection_mode),
        "controller_rate_limit": set(controller.controller_rate_limit),
        "controller_burst_limit": set(controller.controller_burst_limit),
    })
}
