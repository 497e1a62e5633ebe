//! The states that the iptables target goes through.

use std::sync::Arc;

use plan::Generation;

use crate::support::backoff::Backoff;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Enforce,
    /// Under the native driver, until a port shows that this host once ran the hybrid one.
    Watch,
    /// Removes what the hybrid driver left.
    Clear,
    Off,
}

pub(super) enum InFlight {
    Read,
    /// A read that only looks for drift.
    Inspection,
    /// With the generation that the batch completes, unless it is only a part.
    Changes(Option<Generation>),
    Garbage,
    Sweep,
}

/// How far the snapshot can be taken for what the kernel holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SnapshotState {
    /// Nothing was read yet, or a batch failed and may have been made in part.
    Unknown,
    /// It holds all that this agent did, but must be read before the next write.
    Unconfirmed,
    /// Nothing has happened since it was read.
    JustRead,
    /// It was read, and has taken in each edit since.
    Tracked,
}

impl SnapshotState {
    pub fn must_read(self) -> bool {
        matches!(self, Self::Unknown | Self::Unconfirmed)
    }
}

/// How many edits a batch may have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Batching {
    Whole,
    /// A batch has failed, and a bad edit is being looked for.
    Bisecting {
        limit: usize,
    },
}

impl Batching {
    pub fn limit(self) -> usize {
        match self {
            Self::Whole => usize::MAX,
            Self::Bisecting { limit } => limit,
        }
    }
}

/// Whether iptables can be reached.
#[derive(Default)]
pub(super) struct Access {
    /// A read does not reset it, since the writes between may all fail.
    pub backoff: Backoff,
    /// The agent has been seen to have the rights and the tools.
    pub has_read: bool,
    /// Why the tools count as out of reach.
    pub outage: Option<Arc<str>>,
}
