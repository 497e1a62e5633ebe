//! Facts that depend on history, not only on what the server and the switch say now.

mod fdb;
mod groups;
mod listeners;
mod loading;
mod local_vlans;
mod mesh;
mod routing;
mod trunks;
mod uses;
mod zones;

use std::collections::BTreeMap;

pub(crate) use fdb::Fdb;
pub(crate) use groups::Groups;
pub(crate) use listeners::Listeners;
pub use listeners::{Interest, Listener};
pub(crate) use loading::{LoadedRule, Loading};
pub(crate) use local_vlans::{Assignment, LocalVlans, Need, VlanChange};
pub(crate) use mesh::{Mesh, MeshProgress};
pub(crate) use routing::Routing;
pub(crate) use trunks::Trunks;
pub(crate) use uses::{Use, Uses};

fn replace<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}
