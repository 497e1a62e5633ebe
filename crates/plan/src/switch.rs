//! What the planner knows of the ports on the switch.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use model::{MacAddr, NetworkId, Peer, PortId, SegmentType};
use openflow::OfPort;

use crate::{BridgeId, MeterIds};

/// The name of a Port row, which is unique across bridges.
pub type PortName = Arc<str>;

/// The tag that keeps a network segment apart from others on the integration bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LocalVlan(u16);

impl LocalVlan {
    pub(crate) const LOWEST: Self = Self(1);
    pub const HIGHEST: u16 = 4094;

    pub fn new(tag: u16) -> Option<Self> {
        (1..=Self::HIGHEST).contains(&tag).then_some(Self(tag))
    }

    pub fn tag(self) -> u16 {
        self.0
    }
}

impl fmt::Display for LocalVlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "local VLAN {}", self.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SwitchPort {
    pub bridge: BridgeId,
    pub ofport: OfportState,
    pub tagging: Tagging,
    /// Whether ovs-vswitchd has acted on the row as it now stands.
    pub settled: bool,
    pub role: PortRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OfportState {
    /// ovs-vswitchd has not looked at the interface yet.
    Pending,
    /// -1: the device does not exist, or cannot be opened.
    Failed,
    Valid(OfPort),
}

impl OfportState {
    pub fn valid(self) -> Option<OfPort> {
        match self {
            Self::Valid(ofport) => Some(ofport),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tagging {
    Access(LocalVlan),
    /// On the dead VLAN, as a trunk of that VLAN alone.
    Dead,
    /// Anything else, with the value of the `tag` column. An untagged port is a trunk of every VLAN.
    Other(Option<u16>),
}

impl Tagging {
    /// The local VLAN in the `tag` column, which no other network may be given.
    pub fn vlan(self) -> Option<LocalVlan> {
        match self {
            Self::Access(vlan) => Some(vlan),
            Self::Dead => None,
            Self::Other(tag) => LocalVlan::new(tag?),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum PortRole {
    Vif(Vif),
    /// A patch port, or the near end of a veth link.
    Patch {
        peer: String,
    },
    /// A tunnel that an agent made. `remote_ip` is the address as the row spells it.
    Tunnel {
        peer: Peer,
        remote_ip: String,
    },
    Other,
}

/// An interface that claims to be a Neutron port.
#[derive(Clone, Debug, PartialEq)]
pub struct Vif {
    /// `None` if `iface-id` is not a UUID.
    pub id: Option<PortId>,
    pub attached_mac: Option<MacAddr>,
    pub record: Option<VlanRecord>,
    pub meter_ids: MeterIds,
    /// Differs each time the interface is added to the switch anew.
    pub incarnation: u128,
    /// It was there before this agent started, and so were the flows that guard it.
    pub inherited: bool,
    /// Its row has [`Self::MIGRATED_KEY`].
    pub migrated: bool,
    /// Its interface has [`Self::REPRESENTOR_KEY`].
    pub is_representor: bool,
}

impl Vif {
    /// In `other_config`, the id of a port that came to this host by live migration.
    pub const MIGRATED_KEY: &str = "live_migrated";
    /// In `external_ids`, the id of the smart NIC port that the agent plugged the interface for.
    pub const REPRESENTOR_KEY: &str = "smartnic-port";
}

/// A Neutron port on an ancillary bridge: one that is not managed, and has its own name as its
/// `external_ids:bridge-id`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AncillaryPort {
    pub id: PortId,
    pub incarnation: u128,
    pub ofport: OfportState,
}

/// What a port's `other_config` says of its local VLAN. The stock agent reads and writes the same.
#[derive(Clone, Debug, PartialEq)]
pub struct VlanRecord {
    pub vlan: LocalVlan,
    pub network: NetworkId,
    pub segment_type: SegmentType,
}

impl VlanRecord {
    pub const KEYS: [&str; 5] = [
        "net_uuid",
        "network_type",
        "physical_network",
        "segmentation_id",
        "tag",
    ];

    /// Old releases of the stock agent record no tag: then the `tag` column is believed.
    pub fn read(other_config: &BTreeMap<String, String>, tagging: Tagging) -> Option<Self> {
        let get = |key| other_config.get(key).map(String::as_str);
        let vlan = match get("tag") {
            Some(tag) => LocalVlan::new(tag.parse().ok()?),
            None => tagging.vlan(),
        };
        let segmentation_id = get("segmentation_id").and_then(|id| id.parse().ok());
        Some(Self {
            vlan: vlan?,
            network: get("net_uuid")?.parse().ok()?,
            segment_type: SegmentType::new(
                get("network_type")?,
                get("physical_network"),
                segmentation_id,
            )
            .ok()?,
        })
    }

    pub fn to_other_config(&self) -> BTreeMap<String, String> {
        let values = [
            Some(self.network.to_string()),
            Some(self.segment_type.network_type().to_owned()),
            Some(self.segment_type.physnet().unwrap_or("None").to_owned()),
            self.segment_type.segmentation_id().map(|id| id.to_string()),
            Some(self.vlan.tag().to_string()),
        ];
        Self::KEYS
            .into_iter()
            .zip(values)
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect()
    }
}

/// One plugging of one Neutron port. Flows that were planned for another do not apply to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Interface(PortId, OfPort, u128);

impl SwitchPort {
    pub fn vif(&self) -> Option<&Vif> {
        match &self.role {
            PortRole::Vif(vif) => Some(vif),
            _ => None,
        }
    }

    /// Whether ovs-vswitchd has it on the dead VLAN.
    pub(crate) fn is_dead(&self) -> bool {
        self.tagging == Tagging::Dead && self.settled
    }

    pub(crate) fn interface(&self) -> Option<Interface> {
        let vif = self.vif()?;
        Some(Interface(vif.id?, self.ofport.valid()?, vif.incarnation))
    }

    /// The VLAN on which an earlier agent left this port forwarding.
    pub(crate) fn inherited_vlan(&self) -> Option<LocalVlan> {
        let vif = self.vif()?;
        let vlan = vif.record.as_ref()?.vlan;
        let is_forwarding = self.ofport.valid().is_some() && self.tagging == Tagging::Access(vlan);
        (vif.inherited && is_forwarding).then_some(vlan)
    }
}
