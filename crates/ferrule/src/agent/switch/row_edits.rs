//! The edits that bring one bridge or port to its wanted row. What is already so is not written.

use neutron::PortId;
use openflow::OfPort;
use ovsdb::{BridgeSettings, Controller, Map, Port, Replica, Transaction, Uuid};
use plan::pipeline::DEAD_VLAN;
use plan::{BridgeId, BridgeRow, Config, Row, Tagging, VlanRecord};

use super::mark::{self, Mark};
use super::observer::{sole_interface, tagging};
use super::trunk_edits::TrunkEditor;

/// The stock agent needs the first two, and we need the last.
const PROTOCOLS: [&str; 3] = ["OpenFlow10", "OpenFlow13", "OpenFlow14"];
/// The least that OVS allows. With its default, a restarted agent would wait up to 8 s for a bridge.
const MAX_BACKOFF_MS: i64 = 1000;
const IPTABLES_CLEANED: &str = "iptables_cleaned";

#[derive(Default)]
pub(super) struct Progress {
    pub edited: bool,
    /// More is to be done once the flows are in.
    pub behind_flows: bool,
    /// The row is there, and all as wanted.
    pub is_right: bool,
}

pub(super) const RIGHT: Progress = Progress {
    edited: false,
    behind_flows: false,
    is_right: true,
};
pub(super) const EDITED: Progress = Progress {
    edited: true,
    behind_flows: false,
    is_right: false,
};
const WAITING: Progress = Progress {
    edited: false,
    behind_flows: true,
    is_right: false,
};

pub(super) struct Editor<'a> {
    pub replica: &'a Replica,
    pub config: &'a Config,
    pub mark: Option<Mark>,
    pub name: &'a str,
    pub flows_are_in: bool,
    /// For a link: the VLANs that it may carry, if not all.
    pub fence: Option<&'a [u16]>,
    pub transaction: &'a mut Transaction,
}

impl<'a> Editor<'a> {
    pub fn bring_to(mut self, row: &Row) -> Progress {
        let progress = match row {
            Row::Bridge(row) => self.bridge(*row),
            Row::Patch { bridge, peer } => self.patch(*bridge, peer),
            Row::Veth { bridge, peer } => self.veth(*bridge, peer),
            Row::Tunnel { kind, options } => self.interface(BridgeId::Tunnel, kind, options),
            Row::Absent => self.remove(),
            Row::Access {
                id,
                ofport,
                record,
                tx_steering,
            } => {
                let steered = self
                    .steering(*tx_steering)
                    .is_some_and(|progress| progress.edited);
                self.open(*id, *ofport, record).map(|progress| Progress {
                    edited: progress.edited || steered,
                    is_right: progress.is_right && !steered,
                    ..progress
                })
            }
            Row::Dead => self.close(),
            Row::Trunk(wiring) => {
                let integration_bridge = &self.config.integration_bridge;
                let edited = self.trunk().wire(wiring, integration_bridge);
                edited.map(|edited| if edited { EDITED } else { RIGHT })
            }
            Row::NoTrunkBridge => self.trunk().delete().map(|()| EDITED),
        };
        // What is missing now is looked at again when the database changes.
        progress.unwrap_or_default()
    }

    fn trunk(&mut self) -> TrunkEditor<'_> {
        TrunkEditor {
            replica: self.replica,
            bridge: self.name,
            transaction: self.transaction,
        }
    }

    fn bridge(&mut self, row: BridgeRow) -> Option<Progress> {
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
            connection_mode: None,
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
                let controller = Controller {
                    connection_mode: found.connection_mode.clone(),
                    ..controller
                };
                if controller != *found {
                    self.transaction.update_controller(uuid, controller);
                    edited = true;
                }
            }
            None => {
                self.transaction.add_controller(uuid, controller);
                edited = true;
            }
        }
        Some(if edited { EDITED } else { RIGHT })
    }

    pub(super) fn interface(
        &mut self,
        bridge: BridgeId,
        kind: &str,
        options: &Map,
    ) -> Option<Progress> {
        let bridge_name = self.config.bridge_name(bridge)?;
        let (bridge, _) = self.replica.bridge_named(bridge_name)?;
        let Some((uuid, port)) = self.port() else {
            self.transaction.add_port(bridge, self.name, kind, options);
            return Some(EDITED);
        };
        let in_place = sole_interface(self.replica, port)
            .filter(|_| self.replica.bridge_of(uuid) == Some(bridge));
        let Some((uuid, interface)) = in_place else {
            tracing::error!(
                "Cannot add port {} to {bridge_name}: another port has that name; remove it",
                self.name
            );
            return None;
        };
        if interface.kind == kind && interface.options == *options {
            if let (Some(-1), Some(error)) = (interface.ofport, &interface.error) {
                tracing::error!(
                    "Open vSwitch cannot open port {} on {bridge_name}: {error}",
                    self.name
                );
            }
            return Some(RIGHT);
        }
        self.transaction.set_interface(uuid, kind, options);
        Some(EDITED)
    }

    fn remove(&mut self) -> Option<Progress> {
        let (uuid, _) = self.port()?;
        if !self.flows_are_in {
            return Some(WAITING);
        }
        self.transaction
            .delete_port(self.replica.bridge_of(uuid)?, uuid);
        Some(EDITED)
    }

    fn open(&mut self, id: PortId, ofport: OfPort, record: &VlanRecord) -> Option<Progress> {
        let (uuid, port) = self.port()?;
        let tagged = tagging(port) == Tagging::Access(record.vlan);
        let other_config = record.to_other_config();
        if tagged
            && VlanRecord::KEYS
                .iter()
                .all(|&key| port.other_config.get(key) == other_config.get(key))
        {
            return Some(RIGHT);
        }
        if !self.flows_are_in {
            let edited = !tagged && self.close()?.edited;
            return Some(Progress { edited, ..WAITING });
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
            .edit_port_other_config(uuid, &other_config, VlanRecord::KEYS);
        Some(EDITED)
    }

    /// As a trunk of the dead VLAN, a port cannot reach other dead ports, as an access port could.
    pub(super) fn close(&mut self) -> Option<Progress> {
        let (uuid, port) = self.port()?;
        if tagging(port) == Tagging::Dead {
            return Some(RIGHT);
        }
        self.transaction
            .set_port_vlan(uuid, Some(DEAD_VLAN), Some("trunk"), &[DEAD_VLAN]);
        Some(EDITED)
    }

    pub(super) fn port(&self) -> Option<(Uuid, &'a Port)> {
        self.replica.port_named(self.name)
    }
}
