//! Flows and changes to a flow table.

use crate::{Action, Match};

/// What identifies a flow on a bridge: adding another with the same key replaces it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowKey {
    pub table: u8,
    pub priority: u16,
    pub matches: Match,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow {
    pub key: FlowKey,
    /// None means drop.
    pub actions: Vec<Action>,
}

impl Flow {
    /// Builds a flow with its actions spelled as a dump will spell them.
    pub fn new(
        table: u8,
        priority: u16,
        matches: Match,
        actions: impl IntoIterator<Item = Action>,
    ) -> Self {
        let mut actions: Vec<_> = actions.into_iter().map(Action::canonical).collect();
        actions.shrink_to_fit();
        Self {
            key: FlowKey {
                table,
                priority,
                matches,
            },
            actions,
        }
    }
}

/// A flow as the switch reports it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InstalledFlow {
    pub flow: Flow,
    pub cookie: u64,
    pub idle_timeout: u16,
    pub hard_timeout: u16,
}

/// The same, with the number of packets that it has matched.
#[derive(Clone, Debug)]
pub struct CountedFlow {
    pub installed: InstalledFlow,
    pub packets: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FlowMod {
    /// Adds a permanent flow, in place of any with the same key.
    Add { flow: Flow, cookie: u64 },
    /// Deletes the flow with this key, if there is one.
    DeleteStrict(FlowKey),
    /// Deletes every flow that is at least as specific as `matches`. `None` means any.
    Delete {
        table: Option<u8>,
        matches: Match,
        cookie: Option<u64>,
    },
}
