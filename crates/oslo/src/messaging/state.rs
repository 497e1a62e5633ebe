//! What the handles and the connection's task share.

use std::collections::BTreeSet;

use tokio::sync::{mpsc, watch};

use super::calls::{Calls, Timeouts};
use super::publisher::Publication;
use super::topology::{Queue, Topology};
use super::{Options, Route};

pub(super) struct Shared {
    pub options: Options,
    pub topology: Topology,
    pub calls: Calls,
    pub timeouts: Timeouts,
    pub state: watch::Sender<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub wanted: BTreeSet<Source>,
    /// Counts the edits of `wanted`.
    pub edits: u64,
    /// How many of those the broker's consumers reflect.
    pub edits_applied: u64,
    /// Present while connected. Each connection has its own, so that nothing is sent late.
    pub outbox: Option<mpsc::Sender<Publication>>,
    /// The broker in use, or the last that failed and why.
    pub condition: Option<String>,
    /// Connections that failed or were lost.
    pub failures: usize,
}

/// One queue of requests.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Source {
    pub topic: String,
    pub route: Route,
}

impl Shared {
    pub fn new(options: Options) -> Self {
        Self {
            topology: Topology::new(&options),
            calls: Calls::default(),
            timeouts: Timeouts::new(&options),
            state: watch::Sender::default(),
            options,
        }
    }

    pub fn queue(&self, source: &Source) -> Queue {
        self.topology.request_queue(&source.topic, source.route)
    }

    pub fn go_offline(&self) {
        self.state.send_modify(|state| state.outbox = None);
        self.calls.abandon();
    }
}
