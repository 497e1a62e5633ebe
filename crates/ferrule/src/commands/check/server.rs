//! Asking the broker and the server, with a limit on each wait.

use std::time::Duration;

use agent::CallError;
use neutron::api::{Reply, Request};
use oslo::messaging::{Bus, Call};
use tokio::time::timeout;

use crate::daemon::broker;

const SERVER_PATIENCE: Duration = Duration::from_secs(30);

pub(super) async fn reach_server(bus: &Bus) -> Result<String, String> {
    let call = Call {
        timeout: Some(SERVER_PATIENCE),
        ..broker::for_bus(neutron::api::liveness_call())
    };
    // An alarm on the broker looks like a silent server.
    let explain = |error| format!("{error} (broker: {})", bus.condition().unwrap_or_default());
    match bus.call(call).await.map_err(explain)?.get() {
        "false" => Err("it answers, but cannot reach its database".into()),
        _ => Ok("it answers".into()),
    }
}

pub(super) async fn pull(bus: &Bus, host: &str, request: &Request) -> Result<Reply, CallError> {
    let reply = timeout(SERVER_PATIENCE, broker::exchange(bus, host, request)).await;
    reply.unwrap_or(Err(CallError::TimedOut))
}
