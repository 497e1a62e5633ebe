//! What can be asked on the admin socket. The answer is a `Result` whose error is for the operator.

use std::net::IpAddr;
use std::time::Duration;

use agent::diagnosis::packets::Headers;
use agent::diagnosis::{self, Fault, FrameTrace};
use agent::report::FlowFilter;
use model::{DropReason, PortId};
use serde::{Deserialize, Serialize};

pub const SOCKET: &str = "admin.sock";
/// In a diagnosis, several hosts may each take their time not to answer.
pub const LONGEST_ANSWER: Duration = Duration::from_secs(60);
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
    /// Answered with the id of the one port that is meant.
    Find {
        port: String,
    },
    /// With the ids of all that may be.
    Locate {
        port: String,
    },
    Trace(TraceRequest),
    /// For a command that cannot reach the broker. `local` is what `Locate` gave for each end.
    Diagnose {
        request: TraceRequest,
        local: [Vec<PortId>; 2],
    },
    Drops,
    /// With the packets since the last request that had this token.
    FollowDrops {
        token: u64,
        port: Option<PortId>,
    },
    StopFollowing {
        token: u64,
    },
    Traffic {
        with_connections: bool,
    },
    /// With text for `bundle`.
    Switch,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceRequest {
    pub from: String,
    pub to: String,
    pub traffic: diagnosis::Traffic,
    pub source: Option<IpAddr>,
    pub source_port: Option<u16>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct LocalTrace {
    pub packet: String,
    /// What stops it whatever the flows say.
    pub fault: Option<Fault>,
    pub frames: Vec<FrameTrace>,
    /// What keeps the frames from telling whether it passes.
    pub unseen: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct DropCount {
    pub port: PortId,
    pub reason: DropReason,
    pub packets: u64,
}

#[derive(Serialize, Deserialize)]
pub struct DroppedPacket {
    pub port: PortId,
    pub reason: DropReason,
    pub headers: Headers,
}

#[derive(Serialize, Deserialize)]
pub struct Traffic {
    /// When the counters were read, since the agent's start.
    pub seconds: f64,
    pub ports: Vec<PortTraffic>,
    pub notes: Vec<String>,
}

/// Packets and bytes, in the guest's directions.
#[derive(Serialize, Deserialize)]
pub struct PortTraffic {
    pub port: PortId,
    pub sent: [u64; 2],
    pub received: [u64; 2],
    pub connections: Option<u64>,
}
