//! Looking at the host for an operator, here or on another host. It runs beside the agent's task,
//! which it visits only to read.

mod counters;
mod drops;
mod health;
mod host;
mod iptables_drops;
mod leases;
mod local_trace;
mod path_probes;
pub(super) mod peers;
mod traces;
mod traffic;

use std::sync::Arc;
use std::time::Instant;

use agent::{Agent, ConnectionId};
use openflow::Switch;
use plan::BridgeId;
use tokio::sync::Mutex;

use self::counters::Counters;
use self::iptables_drops::IptablesDrops;
use self::leases::Leases;
use super::handle::AdminHandle;
use super::iptables::Iptables;
use super::openflow::{Connections, Switches};
use super::packets::Watches;
use crate::vswitchd::Vswitchd;

/// Its errors are for the operator to read.
#[derive(Clone)]
pub(super) struct Inspector {
    pub handle: AdminHandle,
    switches: Switches,
    watches: Watches,
    pub iptables: Iptables,
    iptables_drops: IptablesDrops,
    vswitchd: Vswitchd,
    counters: Arc<Mutex<Counters>>,
    /// Held while the counters of each origin are read.
    reading: Arc<[Mutex<()>; 2]>,
    started: Instant,
    listeners: Leases<path_probes::Listener>,
    followers: Leases<drops::Follower>,
    /// Held while a trace has flows in memory.
    dumping: Arc<Mutex<()>>,
}

impl Inspector {
    pub fn start(handle: AdminHandle, connections: &Connections, iptables: Iptables) -> Self {
        let inspector = Self {
            handle,
            switches: connections.switches(),
            watches: connections.watches.clone(),
            iptables,
            iptables_drops: IptablesDrops::default(),
            vswitchd: Vswitchd::from_environment(),
            counters: Arc::default(),
            reading: Arc::default(),
            started: Instant::now(),
            listeners: Leases::default(),
            followers: Leases::default(),
            dumping: Arc::default(),
        };
        tokio::spawn(inspector.clone().keep_watch());
        inspector
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Agent) -> T + Send + 'static,
    ) -> Result<T, String> {
        self.handle.run(|it| Ok(read(&it.agent))).await
    }

    fn switch_of(&self, connection: Option<ConnectionId>) -> Result<Switch, String> {
        let switch = connection.and_then(|id| self.switches.borrow().get(&id).cloned());
        switch.ok_or_else(|| "a bridge is not connected to the agent; see `ferrule status`".into())
    }

    pub async fn switch(&self, bridge: BridgeId) -> Result<Switch, String> {
        self.switch_of(self.read(move |it| it.connection(bridge)).await?)
    }
}

/// Keeps work that blocks or takes long off the thread that the agent's task is on.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, String> {
    tokio::task::spawn_blocking(work).await.map_err(text)
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
