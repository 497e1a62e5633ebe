//! The edits that put a smart NIC's representor on the integration bridge, with the ids that os-vif gives it.

use ovsdb::Map;
use plan::pipeline::DEAD_VLAN;
use plan::{Representor, Vif};

use super::editor::{EDITED, RIGHT, RowEditor, RowState};
use crate::support::ovsdb_rows::{external_id, sole_interface};

impl RowEditor<'_> {
    pub fn add_representor(&mut self, wanted: &Representor) -> Option<RowState> {
        let (replica, name) = (self.replica, self.name);
        let (bridge, _) = replica.bridge_named(&self.config.integration_bridge)?;
        // The planner knows neither the other bridges nor the members of a bond.
        if self.port().is_some() || replica.interface_named(name).is_some() {
            tracing::error!(
                "Smart NIC port {} is not plugged: device {name} is in use on the switch",
                wanted.id
            );
            return None;
        }
        tracing::info!("Plugging {name} for smart NIC port {}", wanted.id);
        let mtu = wanted.mtu.map(i64::from);
        (self.transaction).add_vif(bridge, name, DEAD_VLAN, &ids(wanted), mtu);
        Some(EDITED)
    }

    /// This also makes one that the stock agent plugged this agent's to remove.
    pub fn update_representor(&mut self, wanted: &Representor) -> Option<RowState> {
        let (uuid, found) = sole_interface(self.replica, self.port()?.1)?;
        external_id(found, "iface-id").filter(|id| wanted.id == *id)?;
        let (mut ids, mut state) = (ids(wanted), RIGHT);
        ids.retain(|key, value| found.external_ids.get(key) != Some(value));
        if !ids.is_empty() {
            self.transaction.set_interface_external_ids(uuid, &ids);
            state = EDITED;
        }
        if let Some(mtu) = wanted.mtu.map(i64::from)
            && found.mtu_request != Some(mtu)
        {
            self.transaction.request_mtu(uuid, mtu);
            state = EDITED;
        }
        Some(state)
    }
}

fn ids(wanted: &Representor) -> Map {
    let ids = [
        ("iface-id", wanted.id.to_string()),
        ("iface-status", "active".into()),
        ("attached-mac", wanted.mac.to_string().to_lowercase()),
        ("vm-uuid", wanted.server.clone()),
        (Vif::REPRESENTOR_KEY, wanted.id.to_string()),
    ];
    ids.map(|(key, value)| (key.to_owned(), value)).into()
}
