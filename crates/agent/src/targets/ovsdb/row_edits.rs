//! The edits that bring one bridge or port to its wanted row. What is already so is not written.

use model::PortId;
use openflow::OfPort;
use ovsdb::{BridgeSettings, Controller};

use plan::{BridgeId, BridgeRow, Config, Row, Tagging, Vif, VlanRecord};

use super::editor::{EDITED, RIGHT, RowEditor, RowState, WAITING};
use super::trunk_edits::TrunkEditor;
use crate::mark;
use crate::support::ovsdb_rows::{sole_interface, tagging};

/// The stock agent needs the first two, and we need the last.
const PROTOCOLS: [&str; 3] = ["OpenFlow10", "OpenFlow13", "OpenFlow14"];
/// The least that OVS allows. With its default, a restarted agent would wait up to 8 s for a bridge.
const MAX_BACKOFF_MS: i64 = 1000;
const IPTABLES_CLEANED: &str = "iptables_cleaned";

impl RowEditor<'_> {
    pub fn bring_to(mut self, row: &Row) -> RowState {
        let state = match row {
            Row::Bridge(row) => self.bridge(*row),
            Row::Patch { bridge, peer } => self.patch(*bridge, peer),
            Row::Veth { bridge, peer } => self.veth(*bridge, peer),
            Row::Tunnel { kind, options } => self.interface(BridgeId::Tunnel, kind, options),
            Row::DeadPatch { peer } => self.dead_patch(peer),
            Row::Mirror { kind, options } => self.interface(BridgeId::Tap, kind, options),
            Row::TapRecord(taps) => self.tap_record(taps),
            Row::Absent => self.remove(),
            Row::Access {
                id,
                ofport,
                record,
                tx_steering,
                migrated,
                representor,
            } => {
                let interface = [
                    self.steering(*tx_steering),
                    representor
                        .as_ref()
                        .and_then(|it| self.update_representor(it)),
                ];
                let edited = interface.iter().flatten().any(|state| state.edited);
                self.open(*id, *ofport, record, *migrated)
                    .map(|state| RowState {
                        edited: state.edited || edited,
                        is_right: state.is_right && !edited,
                        ..state
                    })
            }
            Row::Dead => self.close(),
            Row::Representor(representor) => self.add_representor(representor),
            Row::Trunk(wiring) => {
                let integration_bridge = &self.config.integration_bridge;
                let edited = self.trunk().wire(wiring, integration_bridge);
                edited.map(|edited| if edited { EDITED } else { RIGHT })
            }
            Row::NoTrunkBridge => self.trunk().delete().map(|()| EDITED),
        };
        // What is missing now is looked at again when the database changes.
        state.unwrap_or_default()
    }

    fn trunk(&mut self) -> TrunkEditor<'_> {
        TrunkEditor {
            replica: self.replica,
            bridge: self.name,
            transaction: self.transaction,
        }
    }

    fn bridge(&mut self, row: BridgeRow) -> Option<RowState> {
        let id = row.id;
        let other_config = [
            ("mac-table-size", self.config.mac_table_size.to_string()),
            ("disable-in-band", "true".into()),
        ];
        let mut settings = BridgeSettings {
            fail_mode: Some("secure".into()),
            datapath_type: Some(self.config.datapath_type.as_str().into()),
            protocols: PROTOCOLS.map(String::from).into(),
            other_config: other_config
                .map(|(key, value)| (key.to_owned(), value))
                .into(),
        };
        if row.iptables_cleaned == Some(true) {
            (settings.other_config).insert(IPTABLES_CLEANED.into(), "true".into());
        }
        let controller = Controller {
            target: self.config.controller_target.clone(),
            max_backoff: Some(MAX_BACKOFF_MS),
            inactivity_probe: mark::probe_ms(self.config.inactivity_probe, self.mark),
            ..Controller::default()
        };
        let Some((uuid, bridge)) = self.replica.bridge_named(self.name) else {
            // Only the operator knows which uplink a physical bridge needs.
            return (!matches!(id, BridgeId::Physical(_))).then(|| {
                self.transaction
                    .add_bridge(self.name, &settings, controller);
                EDITED
            });
        };

        let datapath_type = if bridge.datapath_type.is_empty() {
            "system"
        } else {
            &bridge.datapath_type
        };
        settings
            .fail_mode
            .take_if(|mode| bridge.fail_mode.as_ref() == Some(mode));
        // A new mode flushes a bridge without a primary controller, so its flows are read first.
        let is_unread = id == BridgeId::Tap && !self.flows_are_in;
        let is_put_off = settings.fail_mode.take_if(|_| is_unread).is_some();
        settings
            .datapath_type
            .take_if(|wanted| wanted == datapath_type);
        settings
            .protocols
            .retain(|protocol| !bridge.protocols.contains(protocol));
        settings
            .other_config
            .retain(|key, value| bridge.other_config.get(key) != Some(value));
        self.transaction.set_bridge(uuid, &settings);
        let mut edited = settings != BridgeSettings::default();
        edited |= id == BridgeId::Integration && self.snooping(uuid, bridge);
        if row.iptables_cleaned == Some(false) && bridge.other_config.contains_key(IPTABLES_CLEANED)
        {
            (self.transaction).remove_bridge_other_config(uuid, IPTABLES_CLEANED);
            edited = true;
        }

        // A controller is changed in place: OVS flushes the flows of a bridge that loses its last.
        let mut controllers = bridge
            .controller
            .iter()
            .filter_map(|&uuid| Some((uuid, self.replica.controller(uuid)?)));
        match controllers.find(|(_, found)| found.target == controller.target) {
            Some((uuid, found)) => {
                let controller = with_operators_columns(controller, found, id, self.config);
                if controller != *found {
                    self.transaction.update_controller(uuid, controller);
                    edited = true;
                }
            }
            // The stock agent's flows there tell of its mirrors, and another kind would flush them.
            None if id == BridgeId::Tap && bridge.controller.is_empty() => {
                self.transaction.add_service_controller(uuid, controller);
                edited = true;
            }
            None => {
                self.transaction.add_controller(uuid, controller);
                edited = true;
            }
        }
        if is_put_off {
            return Some(RowState { edited, ..WAITING });
        }
        Some(if edited { EDITED } else { RIGHT })
    }

    fn remove(&mut self) -> Option<RowState> {
        let (uuid, _) = self.port()?;
        if !self.flows_are_in {
            return Some(WAITING);
        }
        self.transaction
            .delete_port(self.replica.bridge_of(uuid)?, uuid);
        Some(EDITED)
    }

    fn open(
        &mut self,
        id: PortId,
        ofport: OfPort,
        record: &VlanRecord,
        migrated: bool,
    ) -> Option<RowState> {
        let (uuid, port) = self.port()?;
        let tagged = tagging(port) == Tagging::Access(record.vlan);
        let mut other_config = record.to_other_config();
        other_config.extend(migrated.then(|| (Vif::MIGRATED_KEY.into(), id.to_string())));
        let keys = || {
            VlanRecord::KEYS
                .into_iter()
                .chain(migrated.then_some(Vif::MIGRATED_KEY))
        };
        if tagged && keys().all(|key| port.other_config.get(key) == other_config.get(key)) {
            return Some(RIGHT);
        }
        if !self.flows_are_in {
            let edited = !tagged && self.close()?.edited;
            return Some(RowState { edited, ..WAITING });
        }
        // The filters are for this port on this ofport: if either has changed, the tag must not land.
        let (interface, found) = sole_interface(self.replica, port)?;
        let iface_id = found
            .external_ids
            .get("iface-id")
            .filter(|found| found.parse() == Ok(id))?;
        self.transaction
            .expect_interface(interface, ofport.0.into(), ("iface-id", iface_id));
        self.transaction
            .set_port_vlan(uuid, Some(record.vlan.tag()), None, &[]);
        self.transaction
            .edit_port_other_config(uuid, &other_config, keys());
        Some(EDITED)
    }
}

fn with_operators_columns(
    mut wanted: Controller,
    found: &Controller,
    bridge: BridgeId,
    config: &Config,
) -> Controller {
    wanted.connection_mode = found.connection_mode.clone();
    // The stock agent's `log` leaves a limit, under which one guest could starve all the others.
    let is_served = config.has_log() || config.services.is_any_on();
    if bridge != BridgeId::Integration || !is_served {
        wanted.controller_rate_limit = found.controller_rate_limit;
        wanted.controller_burst_limit = found.controller_burst_limit;
    }
    wanted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controllers_limits_are_cleared_only_where_guests_packets_come() {
        let found = Controller {
            controller_rate_limit: Some(100),
            controller_burst_limit: Some(25),
            ..Controller::default()
        };
        let [plain, mut logging, mut serving] = [(); 3].map(|()| Config::default());
        logging.extensions.extend(plan::Extension::named("log"));
        serving.services.packet_rate = std::num::NonZeroU32::new(1);
        let cleared = Controller::default();
        for (config, on_br_int) in [(plain, &found), (logging, &cleared), (serving, &cleared)] {
            let row = |bridge| with_operators_columns(cleared.clone(), &found, bridge, &config);
            assert_eq!(row(BridgeId::Integration), *on_br_int);
            for other in [BridgeId::Tunnel, BridgeId::Physical(0), BridgeId::Tap] {
                assert_eq!(row(other), found);
            }
        }
    }
}
