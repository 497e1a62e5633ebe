//! What can be asked on the admin socket. The answer is a `Result` whose error is for the operator.

use std::time::Duration;

use agent::report::FlowFilter;
use serde::{Deserialize, Serialize};

pub const SOCKET: &str = "admin.sock";
pub const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Pause {
        seconds: u64,
    },
    Reload,
    Config,
    Status,
    Ports,
    Networks,
    Tunnels,
    Explain {
        port: String,
    },
    /// For `changes --port`.
    Subject {
        port: String,
    },
    /// For `capture`.
    Device {
        port: String,
    },
    Flows {
        filter: FlowFilter,
    },
    Trace {
        from: String,
        to: String,
        probe: model::Probe,
    },
}
