//! What a plan can want of the host's own network devices.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One that is not permanent is kept on disk in this form, which later releases must read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostItem {
    /// Both ends are up, with this MTU.
    Veth { ends: [String; 2], mtu: u32 },
}

impl HostItem {
    /// Whether it stays when no plan wants it.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Veth { .. })
    }
}

impl fmt::Display for HostItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Veth { ends, mtu } => write!(f, "the veth pair {ends:?} with MTU {mtu}"),
        }
    }
}
