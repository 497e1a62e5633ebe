//! What is wanted for one owner.

use std::collections::BTreeMap;

use model::PortId;
use openflow::{Flow, Meter, MeterId, OfPort};

use crate::{
    BridgeId, HoldScope, HostItem, PortName, PortStatus, Service, Shaping, VlanRecord, trunk,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnerPlan {
    pub flows: Vec<(BridgeId, Flow)>,
    /// By the name of the bridge or port.
    pub rows: Vec<(PortName, Row)>,
    /// Flows that nobody wants stay while their scope is held.
    pub holds: Vec<HoldScope>,
    pub netfilter: Vec<netfilter::Piece>,
    /// On the integration bridge.
    pub meters: Vec<(MeterId, Meter)>,
    /// A Neutron port's policing and queues, if the `qos` extension is on.
    pub shaping: Option<Shaping>,
    /// On the host's own network devices.
    pub host: Vec<HostItem>,
    /// For the packets that flows send to the agent, by the integration bridge's port.
    pub services: Vec<(OfPort, Service)>,
    pub status: Option<PortStatus>,
    pub trunk: Option<Box<trunk::State>>,
    /// What the server asks for and the plan leaves out, for the operator.
    pub warnings: Vec<String>,
}

impl OwnerPlan {
    pub(crate) fn add(&mut self, bridge: BridgeId, flows: impl IntoIterator<Item = Flow>) {
        self.flows
            .extend(flows.into_iter().map(|flow| (bridge, flow)));
    }

    pub(crate) fn br_int(&mut self, flows: impl IntoIterator<Item = Flow>) {
        self.add(BridgeId::Integration, flows);
    }

    pub(crate) fn add_bridge(&mut self, name: &str, id: BridgeId) {
        let row = BridgeRow {
            id,
            iptables_cleaned: None,
        };
        self.rows.push((name.into(), Row::Bridge(row)));
    }

    /// The row that a bridge's plan has before any feature is asked.
    pub(crate) fn bridge_row(&mut self) -> Option<&mut BridgeRow> {
        match self.rows.first_mut()? {
            (_, Row::Bridge(row)) => Some(row),
            _ => None,
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A wanted OVSDB setting. Those that let traffic through wait until the planned flows are in.
#[derive(Clone, Debug, PartialEq)]
pub enum Row {
    /// The bridge exists, with the settings of the configuration.
    Bridge(BridgeRow),
    /// One end of a patch pair. It is created at once, and joined to `peer` after the flows.
    Patch {
        bridge: BridgeId,
        peer: PortName,
    },
    /// One end of a veth pair. It is on the dead VLAN until both ends and their flows are in.
    Veth {
        bridge: BridgeId,
        peer: PortName,
    },
    Tunnel {
        kind: &'static str,
        options: BTreeMap<String, String>,
    },
    /// A patch port of the integration bridge that `NORMAL` does not use, being on the dead VLAN.
    DeadPatch {
        peer: PortName,
    },
    /// A tunnel port of the tap bridge.
    Mirror {
        kind: &'static str,
        options: BTreeMap<String, String>,
    },
    /// The tap bridge's `other_config` has these, for the next run. The row's name means nothing.
    TapRecord(Box<model::Taps>),
    /// The tunnel or patch port is deleted, after the flows that use it.
    Absent,
    /// The port is tagged after its flows, and only if it still is this port on this ofport.
    Access {
        id: PortId,
        ofport: OfPort,
        record: VlanRecord,
        tx_steering: Option<model::TxSteering>,
        /// Whether the row says that the port came by live migration.
        migrated: bool,
        /// If it is a smart NIC's, what its interface is to say.
        representor: Option<Box<Representor>>,
    },
    Dead,
    /// The device is added to the integration bridge, on the dead VLAN, unless its name is in use.
    Representor(Box<Representor>),
    /// The trunk bridge has just these patch pairs. A new one ends on the dead VLAN.
    Trunk(trunk::Wiring),
    /// The trunk bridge is deleted, unless it gains a port first.
    NoTrunkBridge,
}

/// The interface that stands for a port of a bare-metal server.
#[derive(Clone, Debug, PartialEq)]
pub struct Representor {
    pub id: PortId,
    pub mac: model::MacAddr,
    /// The port's `device_id`.
    pub server: String,
    pub mtu: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BridgeRow {
    pub id: BridgeId,
    /// Whether `other_config` has `iptables_cleaned`. `None` leaves it as it is.
    pub iptables_cleaned: Option<bool>,
}
