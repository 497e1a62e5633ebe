//! What one host would do with the frames between two stations, in Neutron's terms.
//!
//! [`crate::Agent::plan_trace`] says what to trace. The daemon reads the flows and iptables, and
//! [`TracePlan::run`] comes to the verdicts.

mod cause;
mod conversation;
pub(crate) mod frames;
pub mod packets;
pub(crate) mod plan;
mod verdict;
pub(crate) mod wiring;

use model::MacAddr;
use serde::{Deserialize, Serialize};

pub use self::cause::{Cause, Fault};
pub use self::conversation::{Conversation, Station, Traffic};
pub use self::frames::FrameKind;
pub use self::plan::TracePlan;
pub use self::wiring::{BridgeWiring, Link, PortWiring};
use crate::report::Rule;

/// One frame's way through one host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FrameTrace {
    pub kind: FrameKind,
    pub packet: String,
    pub fate: Fate,
    /// The rules that let it out of the sender and into the receiver.
    pub rules: Vec<Rule>,
    pub notes: Vec<String>,
    pub steps: Vec<Step>,
    /// How many packets the check of the sender's source has let through for this address.
    pub admitted_from_source: Option<u64>,
    /// What the verdict assumes of the MACs that bridges have learned.
    pub lookups: Vec<Lookup>,
}

/// The text says where it goes, or why that is not known.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Delivered(String),
    Left(String),
    /// The ARP responder answers in the addressee's place.
    Answered(String),
    Dropped(Fault),
    Unknown(String),
}

impl Fate {
    pub fn text(&self) -> &str {
        match self {
            Self::Dropped(fault) => &fault.detail,
            Self::Delivered(it) | Self::Left(it) | Self::Answered(it) | Self::Unknown(it) => it,
        }
    }
}

/// A flow or an iptables rule that the frame met.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// `iptables` for a rule.
    pub bridge: String,
    pub table: Option<u8>,
    /// A rule's table and chain.
    pub table_name: Option<String>,
    pub flow: String,
    pub packets: u64,
}

/// `NORMAL` must not have learned this MAC on any other port than these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lookup {
    pub bridge: String,
    pub vlan: u16,
    pub mac: MacAddr,
    pub ofports: Vec<u32>,
}
