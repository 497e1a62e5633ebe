//! What an agent can be asked through the broker. Each question reads or probes, and no answer holds
//! a guest's packet or a secret.
//!
//! They travel as calls to `ferrule.HOST`, for which no stock agent has a queue. Hosts run different
//! versions during an upgrade, so what changes here needs a new method.

use std::net::IpAddr;
use std::time::Duration;

use agent::diagnosis::{Conversation, Fault, FrameTrace, Station};
use agent::health::{ConntrackUse, Uplink};
use model::{Family, MacAddr, PortId};
use oslo::messaging::{self, Bus, Call};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

pub const TOPIC: &str = "ferrule";
pub const LONGEST_ANSWER: usize = 64 << 10;
const LONGEST_QUESTION: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "method", content = "args", rename_all = "snake_case")]
pub enum Question {
    /// Answered with a `Status`.
    Status {},
    /// With a `Result<Condition, Fault>`. `peer` is the other host's tunnel address.
    Examine {
        station: Station,
        peer: Option<IpAddr>,
    },
    /// With a [`Traced`].
    Trace {
        conversation: Box<Conversation>,
    },
    /// With a [`Spoofing`].
    Spoofing {
        port: PortId,
        family: Family,
    },
    Listen {
        token: u64,
        port: PortId,
        sender: MacAddr,
    },
    Send {
        token: u64,
        port: PortId,
        to: Station,
    },
    /// With the size of the largest probe that has come, or 0.
    Heard {
        token: u64,
        wanted: usize,
    },
    StopListening {
        token: u64,
    },
    /// With whether an offer came.
    AskDhcp {
        server: PortId,
        client: MacAddr,
    },
    /// With a `Result<Option<Ipv4Addr>, Fault>`: what the host's own `dhcp` extension offers.
    OwnLease {
        port: PortId,
    },
}

/// The fault is a port that is down.
pub type Traced = Result<Vec<FrameTrace>, Fault>;

/// Of a port that forwards.
#[derive(Debug, Serialize, Deserialize)]
pub struct Condition {
    pub label: String,
    pub segment: String,
    pub is_tunnelled: bool,
    pub mtu: Option<u32>,
    pub uplink: Option<Uplink>,
    /// `None` unless its filter is stateful.
    pub conntrack: Option<Result<ConntrackUse, String>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Spoofing {
    /// Dropped for their source since the port was wired.
    pub packets: u64,
    pub is_recent: bool,
    /// The source and destination addresses of some that are being dropped now.
    pub seen: Vec<(IpAddr, IpAddr)>,
}

impl Question {
    pub fn read(method: &str, args: &RawValue) -> Result<Self, String> {
        if args.get().len() > LONGEST_QUESTION {
            return Err(format!("a question has at most {LONGEST_QUESTION} bytes"));
        }
        let question = json!({"method": method, "args": args});
        serde_json::from_value(question)
            .map_err(|error| format!("it does not know the question: {error:.200}"))
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(match self {
            Self::Trace { .. } | Self::Spoofing { .. } | Self::AskDhcp { .. } => 10,
            _ => 5,
        })
    }

    /// The error completes "its agent".
    pub async fn put<T: DeserializeOwned>(self, bus: &Bus, host: &str) -> Result<T, String> {
        let mut question = serde_json::to_value(&self).map_err(|error| error.to_string())?;
        let args = question["args"].take();
        let call = Call {
            topic: &format!("{TOPIC}.{host}"),
            namespace: None,
            version: "1.0",
            method: Value::as_str(&question["method"]).unwrap_or_default(),
            args,
            timeout: Some(self.patience()),
        };
        match bus.call(call).await {
            Ok(answer) if answer.get().len() > LONGEST_ANSWER => {
                Err("answers at too great a length".into())
            }
            Ok(answer) => (serde_json::from_str(answer.get()))
                .map_err(|error| format!("gives an answer that cannot be read: {error}")),
            Err(messaging::Error::NoServer(_)) => Err("is not listening on the broker".into()),
            Err(messaging::Error::Timeout) => Err("does not answer".into()),
            Err(messaging::Error::Remote(failure)) => Err(format!("says: {}", failure.message)),
            Err(error) => Err(format!("cannot be asked: {error}")),
        }
    }
}
