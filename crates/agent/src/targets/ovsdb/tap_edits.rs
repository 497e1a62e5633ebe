//! The edits for the rows that only the `taas` extension has.

use model::Taps;
use ovsdb::{BridgeSettings, Map};
use plan::BridgeId;
use plan::pipeline::DEAD_VLAN;
use plan::taps::{BRIDGE, RECORD_KEY};

use super::editor::{EDITED, RIGHT, RowEditor, RowState};

impl RowEditor<'_> {
    /// It is made on the dead VLAN, so it may name its peer at once.
    pub(super) fn dead_patch(&mut self, peer: &str) -> Option<RowState> {
        let options = Map::from([("peer".into(), peer.into())]);
        if self.port().is_none() {
            let (bridge, _) = self.replica.bridge_named(&self.config.integration_bridge)?;
            let vlans = (DEAD_VLAN, "trunk", &[DEAD_VLAN][..]);
            (self.transaction).add_patch_port(bridge, self.name, &options, &Map::new(), vlans);
            return Some(EDITED);
        }
        let edited = self
            .interface(BridgeId::Integration, "patch", &options)?
            .edited;
        Some(if self.close()?.edited || edited {
            EDITED
        } else {
            RIGHT
        })
    }

    pub(super) fn tap_record(&mut self, taps: &Taps) -> Option<RowState> {
        let (uuid, bridge) = self.replica.bridge_named(BRIDGE)?;
        let text = serde_json::to_string(taps).ok()?;
        if bridge.other_config.get(RECORD_KEY) == Some(&text) {
            return Some(RIGHT);
        }
        let settings = BridgeSettings {
            other_config: [(RECORD_KEY.into(), text)].into(),
            ..BridgeSettings::default()
        };
        self.transaction.set_bridge(uuid, &settings);
        Some(EDITED)
    }
}
