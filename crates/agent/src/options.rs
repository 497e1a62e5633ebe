//! The settings that the agent decides by.

use std::time::Duration;

use crate::mark::Mark;

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub host: String,
    pub plan: plan::Config,
    pub drop_flows_on_start: bool,
    /// `None` turns state reports off.
    pub report_interval: Option<Duration>,
    pub log_agent_heartbeats: bool,
    pub status_batch: usize,
    pub vhostuser_socket_dir: String,
    pub placement: neutron::Placement,
    pub resync_window: Duration,
    pub audit_interval: Duration,
    pub saved_facts_max_age: Duration,
    /// `None` if no facts are saved.
    pub mark: Option<Mark>,
    pub just_booted: bool,
}
