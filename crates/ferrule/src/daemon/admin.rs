//! Serving the admin socket.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use agent::Event;
use futures_util::{SinkExt, StreamExt};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;
use tokio_util::codec::{Framed, LinesCodec, LinesCodecError};

use super::handle::{AdminHandle, Running};
use super::inspection::Inspector;
use super::listener;
use super::reload::Reloader;
use crate::admin::protocol::{LONGEST_ANSWER, LONGEST_PAUSE, Request, SOCKET};
use crate::diagnosis::checks;
use crate::state_dir::StateDir;

const LONGEST_REQUEST: usize = 4096;
const TIME_TO_ASK: Duration = Duration::from_secs(9);

type Response = Result<Box<RawValue>, String>;

pub(super) fn listen(dir: &StateDir, inspector: Inspector, reloader: Reloader) -> io::Result<()> {
    let path = dir.short_path(SOCKET);
    // The folder is held, so a socket in it is a dead agent's.
    fs::remove_file(&path).ok();
    let socket = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    tokio::spawn(async move {
        let attend = |(stream, _)| serve(stream, inspector.clone(), reloader.clone());
        listener::serve(
            "the admin socket",
            LONGEST_ANSWER,
            || socket.accept(),
            attend,
        )
        .await;
    });
    Ok(())
}

async fn serve(
    stream: UnixStream,
    inspector: Inspector,
    reloader: Reloader,
) -> Result<(), LinesCodecError> {
    let mut lines = Framed::new(stream, LinesCodec::new_with_max_length(LONGEST_REQUEST));
    let line = timeout(TIME_TO_ASK, lines.next()).await;
    let line = line.map_err(io::Error::from)?.unwrap_or(Ok(String::new()));
    let request = line
        .map_err(|error| error.to_string())
        .and_then(|line| serde_json::from_str(&line).map_err(|error| error.to_string()));
    let response = match request {
        Ok(request) => answer(request, &inspector, &reloader).await,
        Err(error) => Err(format!("the request cannot be read: {error}")),
    };
    lines
        .send(serde_json::to_string(&response).map_err(io::Error::from)?)
        .await
}

async fn answer(request: Request, inspector: &Inspector, reloader: &Reloader) -> Response {
    let handle = &inspector.handle;
    match request {
        Request::Reload => json(reloader.reload().await?),
        Request::Config => json(reloader.in_force().await),
        Request::Status => json(inspector.status().await?),
        Request::Pause { seconds } => json(pause(Duration::from_secs(seconds), handle).await?),
        Request::Ports => handle.run(|it| json(it.agent.ports())).await,
        Request::Networks => handle.run(|it| json(it.agent.networks())).await,
        Request::Tunnels => handle.run(|it| json(it.agent.tunnels())).await,
        Request::Explain { port } => json(inspector.explain(port).await?),
        Request::Subject { port } => handle.run(move |it| json(it.agent.subject(&port)?)).await,
        Request::Device { port } => handle.run(move |it| json(it.agent.device(&port)?)).await,
        Request::Flows { filter } => handle.run(move |it| json(it.agent.flows(&filter)?)).await,
        Request::Find { port } => {
            let found = handle.run(move |it| it.agent.find_port(&port)).await?;
            json(found.id.ok_or("its iface-id is not a UUID")?)
        }
        Request::Locate { port } => {
            handle
                .run(move |it| json(it.agent.port_ids_fitting(&port)))
                .await
        }
        Request::Trace(request) => json(inspector.trace_here(request).await?),
        Request::Diagnose { request, local } => {
            json(checks::run(request, local, &inspector.directory().await?).await?)
        }
        Request::Drops => json(inspector.drops().await?),
        Request::FollowDrops { token, port } => json(inspector.follow_drops(token, port).await?),
        Request::StopFollowing { token } => {
            inspector.stop_following(token).await;
            json(())
        }
        Request::Traffic { with_connections } => json(inspector.traffic(with_connections).await?),
        Request::Switch => json(inspector.describe_switch().await?),
    }
}

async fn pause(duration: Duration, handle: &AdminHandle) -> Result<(), String> {
    if duration > LONGEST_PAUSE {
        return Err("the pause is too long".into());
    }
    let pause = move |running: &mut Running| {
        if running.broker.is_none() {
            return Err("the agent has not reached OVSDB yet, and repairs nothing".into());
        }
        running.handle(Event::Pause(duration));
        Ok(())
    };
    handle.run(pause).await
}

fn json(report: impl Serialize) -> Response {
    to_raw_value(&report).map_err(|error| error.to_string())
}
