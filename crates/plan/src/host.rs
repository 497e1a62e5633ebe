//! What a plan can want of the host's own network devices.

use std::fmt;

use model::MacAddr;
use serde::{Deserialize, Serialize};

/// One that is not permanent is kept on disk in this form, which later releases must read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostItem {
    /// Both ends are up, with this MTU.
    Veth {
        ends: [String; 2],
        mtu: u32,
        /// Off while the switch has the ends open: it would cling to the old devices for good.
        may_create: bool,
    },
    /// The device takes frames for this MAC as its own.
    FdbEntry { device: String, mac: [u8; 6] },
    /// The Linux bridge learns no MACs. It stays so, as os-vif means it to be anyway.
    Hub { bridge: String },
    /// The device exists, and the host has no use for it. This is only looked at, never brought about.
    SpareDevice { device: String },
}

impl HostItem {
    /// Whether it stays when no plan wants it.
    pub fn is_permanent(&self) -> bool {
        matches!(
            self,
            Self::Veth { .. } | Self::Hub { .. } | Self::SpareDevice { .. }
        )
    }
}

impl fmt::Display for HostItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Veth { ends, mtu, .. } => write!(f, "the veth pair {ends:?} with MTU {mtu}"),
            Self::Hub { bridge } => write!(f, "the ageing time of 0 on {bridge}"),
            Self::SpareDevice { device } => write!(f, "device {device} into a representor's port"),
            Self::FdbEntry { device, mac } => {
                let mac = MacAddr::from(*mac).to_string().to_lowercase();
                write!(f, "the FDB entry for {mac} on {device}")
            }
        }
    }
}
