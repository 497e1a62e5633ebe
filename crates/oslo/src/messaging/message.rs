//! Requests and failures as the application sees them.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// A request to send.
#[derive(Clone, Debug)]
pub struct Call<'a> {
    /// `TOPIC` reaches any one server, and `TOPIC.HOST` a chosen one.
    pub topic: &'a str,
    pub namespace: Option<&'a str>,
    pub version: &'a str,
    pub method: &'a str,
    /// An object of keyword arguments.
    pub args: Value,
    /// `None` starts at `Options::response_timeout` and doubles, for this method, at each timeout.
    pub timeout: Option<Duration>,
}

/// How a request was addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Route {
    /// To any one listener of the topic.
    Topic,
    /// To this host.
    Host,
    /// To this host, by a queue that goes with this process.
    Process,
    /// To every listener.
    Fanout,
    /// To every listener, by a queue that waits for this host's next process.
    LastingFanout,
}

/// A call or cast that has arrived.
#[derive(Clone, Debug)]
pub struct Request {
    /// As subscribed, without the host.
    pub topic: String,
    pub route: Route,
    pub method: String,
    pub namespace: Option<String>,
    pub version: String,
    pub args: Box<RawValue>,
    /// The id under which the sender logs this request.
    pub request_id: Option<String>,
    /// `None` for a cast.
    pub reply_to: Option<ReplyTo>,
    /// It waited in a lasting fanout queue, so a later request there may undo it.
    pub is_late: bool,
}

/// Where a caller waits for its answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplyTo {
    pub(super) queue: String,
    pub(super) call_id: String,
}

/// A Python exception that ended a call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, thiserror::Error)]
#[serde(default)]
#[error("{class}: {message}")]
pub struct Failure {
    pub class: String,
    pub module: String,
    pub message: String,
}

impl Failure {
    pub fn no_such_method(request: &Request) -> Self {
        let method = &request.method;
        let message = format!("Endpoint does not support RPC method {method}");
        Self::of_dispatcher("NoSuchMethod", message)
    }

    pub fn unsupported_version(request: &Request) -> Self {
        let Request {
            version, method, ..
        } = request;
        let message =
            format!("Endpoint does not support RPC version {version}. Attempted method: {method}");
        Self::of_dispatcher("UnsupportedVersion", message)
    }

    fn of_dispatcher(class: &str, message: String) -> Self {
        Self {
            class: class.into(),
            module: "oslo_messaging.rpc.dispatcher".into(),
            message,
        }
    }
}
