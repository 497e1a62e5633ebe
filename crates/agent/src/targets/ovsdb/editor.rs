//! The edits that rows of several kinds share. What is already so is not written.

use ovsdb::{Map, Port, Replica, Transaction, Uuid};
use plan::pipeline::DEAD_VLAN;
use plan::{BridgeId, Config, Tagging};

use crate::mark::Mark;
use crate::support::ovsdb_rows::{sole_interface, tagging};

#[derive(Default)]
pub(super) struct RowState {
    pub edited: bool,
    /// More is to be done once the flows are in.
    pub behind_flows: bool,
    /// The row is there, and all as wanted.
    pub is_right: bool,
}

pub(super) const RIGHT: RowState = RowState {
    edited: false,
    behind_flows: false,
    is_right: true,
};

pub(super) const EDITED: RowState = RowState {
    edited: true,
    behind_flows: false,
    is_right: false,
};

pub(super) const WAITING: RowState = RowState {
    edited: false,
    behind_flows: true,
    is_right: false,
};

pub(super) struct RowEditor<'a> {
    pub replica: &'a Replica,
    pub config: &'a Config,
    pub mark: Option<Mark>,
    pub name: &'a str,
    pub flows_are_in: bool,
    /// For a link: the VLANs that it may carry, if not all.
    pub fence: Option<&'a [u16]>,
    pub transaction: &'a mut Transaction,
}

impl<'a> RowEditor<'a> {
    pub fn interface(&mut self, bridge: BridgeId, kind: &str, options: &Map) -> Option<RowState> {
        let bridge_name = self.config.bridge_name(bridge)?;
        let (bridge, _) = self.replica.bridge_named(bridge_name)?;
        let Some((uuid, port)) = self.port() else {
            self.transaction.add_port(bridge, self.name, kind, options);
            return Some(EDITED);
        };
        let is_in_place = self.replica.bridge_of(uuid) == Some(bridge);
        let (Some((uuid, interface)), true) = (sole_interface(self.replica, port), is_in_place)
        else {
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

    /// As a trunk of the dead VLAN, a port cannot reach other dead ports, as an access port could.
    pub fn close(&mut self) -> Option<RowState> {
        let (uuid, port) = self.port()?;
        if tagging(port) == Tagging::Dead {
            return Some(RIGHT);
        }
        self.transaction
            .set_port_vlan(uuid, Some(DEAD_VLAN), Some("trunk"), &[DEAD_VLAN]);
        Some(EDITED)
    }

    pub fn port(&self) -> Option<(Uuid, &'a Port)> {
        self.replica.port_named(self.name)
    }
}
