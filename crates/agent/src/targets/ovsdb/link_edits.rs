//! The edits for the ports that join two bridges, and for the multicast that crosses them.

use ovsdb::{Bridge, Map, Uuid};
use plan::pipeline::DEAD_VLAN;
use plan::{BridgeId, Tagging};

use super::editor::{EDITED, RIGHT, RowEditor, RowState};
use crate::support::ovsdb_rows::{sole_interface, tagging};
use crate::targets::flows::lag::is_fenced;

const NO_PEER: &str = "nonexistent-peer";
const HOLD_UNREGISTERED: &str = "mcast-snooping-disable-flood-unregistered";

impl RowEditor<'_> {
    /// A pair is joined only once the flows that drop its untranslated traffic are in, and those
    /// need its ofport.
    pub(super) fn patch(&mut self, bridge: BridgeId, peer: &str) -> Option<RowState> {
        let found = self
            .port()
            .and_then(|(_, port)| sole_interface(self.replica, port));
        let found = found
            .map(|(_, interface)| interface)
            .filter(|interface| interface.kind == "patch");
        let joined =
            found.is_some_and(|found| found.options.get("peer").is_some_and(|found| found == peer));
        let may_join = self.flows_are_in && found.is_some_and(|found| found.ofport > Some(0));
        let peer = if joined || may_join { peer } else { NO_PEER };
        let state = self.interface(bridge, "patch", &[("peer".into(), peer.into())].into())?;
        Some(self.finish_link(bridge, state, joined))
    }

    /// A veth cannot be left unjoined, so its ends wait on the dead VLAN instead, and go back there
    /// while either is missing.
    ///
    /// Patch ports stay: the agent that made them ignores the option, and could not take a veth back.
    pub(super) fn veth(&mut self, bridge: BridgeId, peer: &str) -> Option<RowState> {
        let is_patch = |name| {
            self.replica
                .interface_named(name)
                .is_some_and(|(_, end)| end.kind == "patch")
        };
        if is_patch(self.name) || is_patch(peer) {
            return self.patch(bridge, peer);
        }
        let Some((uuid, port)) = self.port() else {
            let (bridge, _) = self
                .replica
                .bridge_named(self.config.bridge_name(bridge)?)?;
            self.transaction
                .add_trunk_port(bridge, self.name, DEAD_VLAN);
            return Some(EDITED);
        };
        // The userspace datapath clings to a device that was deleted, until its port is too.
        let (_, end) = sole_interface(self.replica, port)?;
        if end.ofport > Some(0) && end.ifindex == Some(0) {
            self.transaction
                .delete_port(self.replica.bridge_of(uuid)?, uuid);
            return Some(EDITED);
        }
        let is_attached = |name| {
            self.replica
                .interface_named(name)
                .is_some_and(|(_, end)| matches!(&*end.kind, "" | "system") && end.ofport > Some(0))
        };
        let is_whole = is_attached(self.name) && is_attached(peer);
        let is_system = end.kind == "system";
        let state = self.interface(bridge, if is_system { "system" } else { "" }, &Map::new())?;
        if is_whole && (self.flows_are_in || tagging(port) != Tagging::Dead) {
            return Some(self.finish_link(bridge, state, true));
        }
        Some(RowState {
            edited: self.close()?.edited || state.edited,
            behind_flows: !self.flows_are_in,
            is_right: false,
        })
    }

    fn finish_link(&mut self, bridge: BridgeId, state: RowState, joined: bool) -> RowState {
        let (mut edited, mut is_fence_left) = (state.edited, false);
        if let Some((uuid, port)) = self.port() {
            let is_near_end = bridge == BridgeId::Integration;
            let (fence, snooping) = if is_near_end {
                (self.fence, self.config.igmp)
            } else {
                (None, None)
            };
            is_fence_left = fence.is_none() && is_fenced(port);
            let needs_vlans = match (tagging(port), fence) {
                (Tagging::Dead, _) => joined,
                (_, Some(fence)) => !port.trunks.iter().eq(fence),
                (_, None) => is_fence_left && self.flows_are_in,
            };
            if needs_vlans {
                (self.transaction).set_port_vlan(uuid, None, None, fence.unwrap_or_default());
                edited = true;
            }

            let wanted = snooping.into_iter().flat_map(|igmp| {
                [
                    ("mcast-snooping-flood", igmp.flood),
                    ("mcast-snooping-flood-reports", igmp.flood_reports),
                ]
            });
            let differing = differing_flags(&port.other_config, wanted);
            self.transaction
                .edit_port_other_config(uuid, &differing, [""; 0]);
            edited |= !differing.is_empty();
        }
        RowState {
            edited,
            behind_flows: (!joined || is_fence_left) && !self.flows_are_in,
            is_right: joined && !is_fence_left && state.is_right && !edited,
        }
    }

    /// For the integration bridge. Returns whether it edited anything.
    pub(super) fn snooping(&mut self, uuid: Uuid, bridge: &Bridge) -> bool {
        let igmp = self.config.igmp;
        let wanted = igmp.map(|igmp| (HOLD_UNREGISTERED, !igmp.flood_unregistered));
        let differing = differing_flags(&bridge.other_config, wanted);
        let is_right = bridge.mcast_snooping_enable == igmp.is_some() && differing.is_empty();
        if !is_right {
            self.transaction
                .set_snooping(uuid, igmp.is_some(), &differing);
        }
        !is_right
    }

    /// Other keys are left to whoever plugged the port, such as a pinning of its queues.
    pub(super) fn steering(&mut self, wanted: Option<model::TxSteering>) -> Option<RowState> {
        const KEY: &str = "tx-steering";
        let (uuid, interface) = sole_interface(self.replica, self.port()?.1)?;
        let wanted = wanted.map(model::TxSteering::as_str);
        if interface.other_config.get(KEY).map(String::as_str) == wanted {
            return Some(RIGHT);
        }
        self.transaction
            .set_interface_other_config(uuid, KEY, wanted);
        Some(EDITED)
    }
}

/// A flag that is missing is off.
fn differing_flags(found: &Map, wanted: impl IntoIterator<Item = (&'static str, bool)>) -> Map {
    let is_on = |key| {
        found
            .get(key)
            .is_some_and(|value: &String| value.eq_ignore_ascii_case("true"))
    };
    let differing = wanted.into_iter().filter(|&(key, on)| is_on(key) != on);
    differing
        .map(|(key, on)| (key.to_owned(), on.to_string()))
        .collect()
}
