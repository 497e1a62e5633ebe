//! The admin socket: one line of JSON each way, for the agent's own user and root.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

use super::state_dir::StateDir;
use super::{Error, listener};
use crate::agent::Agent;
use crate::cli::{ConfigArgs, LONGEST_PAUSE};
use crate::report::FlowFilter;
use crate::settings;

const SOCKET: &str = "admin.sock";
const LONGEST_REQUEST: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub(crate) enum Request {
    Pause {
        seconds: u64,
    },
    Status,
    Ports,
    Networks,
    Tunnels,
    Explain {
        port: String,
    },
    Flows {
        filter: FlowFilter,
    },
    Trace {
        from: String,
        to: String,
        probe: neutron::Probe,
    },
}

/// The error is for the operator to read.
pub(super) type Response = Result<Box<RawValue>, String>;

/// Carries requests to the task that owns the agent.
#[derive(Clone)]
pub(super) struct Desk(pub mpsc::Sender<(Request, oneshot::Sender<Response>)>);

impl Desk {
    pub async fn ask(&self, request: Request) -> Response {
        let (respond, response) = oneshot::channel();
        self.0.send((request, respond)).await.ok();
        (response.await).unwrap_or_else(|_| Err("the agent is stopping".into()))
    }
}

/// Answers any request that changes nothing. `broker` is as for [`Agent::status`].
pub(super) fn answer(
    agent: &Agent,
    request: &Request,
    started: Instant,
    broker: Option<String>,
) -> Response {
    let now = Instant::now();
    match request {
        Request::Pause { .. } => {
            Err("the agent has not reached OVSDB yet, and repairs nothing".into())
        }
        Request::Status => response(agent.status(started, now, broker)),
        Request::Ports => response(agent.ports()),
        Request::Networks => response(agent.networks()),
        Request::Tunnels => response(agent.tunnels()),
        Request::Explain { port } => response(agent.explain(port, now)?),
        Request::Flows { filter } => response(agent.flows(filter)?),
        Request::Trace { from, to, probe } => response(agent.plan_trace(from, to, *probe)?),
    }
}

pub(super) fn response(report: impl Serialize) -> Response {
    to_raw_value(&report).map_err(|error| error.to_string())
}

pub(super) fn listen(dir: &StateDir, desk: Desk) -> io::Result<()> {
    let path = dir.short_path(SOCKET);
    // The folder is held, so a socket in it is a dead agent's.
    fs::remove_file(&path).ok();
    let socket = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    tokio::spawn(async move {
        listener::serve(
            "the admin socket",
            || socket.accept(),
            |(stream, _)| serve(stream, desk.clone()),
        )
        .await;
    });
    Ok(())
}

async fn serve(mut stream: UnixStream, desk: Desk) -> io::Result<()> {
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut stream).take(LONGEST_REQUEST));
    reader.read_until(b'\n', &mut line).await?;
    let response = match serde_json::from_slice(&line) {
        Ok(Request::Pause { seconds }) if seconds > LONGEST_PAUSE.as_secs() => {
            Err("the pause is too long".into())
        }
        Ok(request) => desk.ask(request).await,
        Err(error) => Err(format!("the request cannot be read: {error}")),
    };
    stream.write_all(&line_of(&response)?).await
}

fn line_of(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// Asks the agent that runs with this configuration.
pub(crate) fn ask<T: DeserializeOwned>(args: &ConfigArgs, request: &Request) -> Result<T, Error> {
    let state_path = settings::load_state_path(args)?;
    exchange(&state_path, request)
        .map_err(|cause| Error::Unreachable {
            socket: StateDir::path_under(&state_path).join(SOCKET),
            cause,
        })?
        .map_err(Error::Declined)
}

pub(super) fn exchange<T: DeserializeOwned>(
    state_path: &Path,
    request: &Request,
) -> io::Result<Result<T, String>> {
    let dir = StateDir::open(state_path)?;
    let mut stream = std::os::unix::net::UnixStream::connect(dir.short_path(SOCKET))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(&line_of(request)?)?;
    let mut line = String::new();
    if io::BufReader::new(stream).read_line(&mut line)? == 0 {
        return Err(io::Error::other("it hung up without an answer"));
    }
    Ok(serde_json::from_str(&line)?)
}
