//! Asking the broker and the server, with a limit on each wait.

use std::time::Duration;

use agent::CallError;
use neutron::api::{Reply, Request};
use oslo::messaging::{Bus, Call};
use tokio::time::timeout;

use super::findings::{Findings, Outcome::NotChecked};
use crate::daemon::broker;
use crate::own_bus::{reach_broker, start_bus};
use crate::settings::Settings;

const SERVER_PATIENCE: Duration = Duration::from_secs(30);
/// A call waits for ever while the broker is away. Otherwise `rpc_response_timeout` ends it.
const PULL_PATIENCE: Duration = Duration::from_secs(120);

/// Runs `work` with a connection of its own, or with none if the server does not answer.
pub(crate) async fn with_server<T>(
    settings: &Settings,
    findings: &mut Findings,
    work: impl AsyncFnOnce(Option<&Bus>, &mut Findings) -> T,
) -> T {
    let (bus, mut events) = start_bus(settings.messaging.clone());
    let hosts = settings.messaging.url.hosts().len();
    let mut answers = false;
    if findings.judge("broker", reach_broker(&bus, &mut events, hosts).await) {
        answers = findings.judge("server", reach_server(&bus).await);
    } else {
        findings.add("server", NotChecked, "the broker cannot be reached");
    }
    let outcome = work(answers.then_some(&bus), findings).await;
    bus.shutdown().await;
    outcome
}

async fn reach_server(bus: &Bus) -> Result<String, String> {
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
    let reply = timeout(PULL_PATIENCE, broker::exchange(bus, host, request)).await;
    reply.unwrap_or(Err(CallError::TimedOut))
}
