//! Metrics and health over HTTP.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::Registry;
use prometheus::process_collector::ProcessCollector;
use tokio::net::{TcpListener, TcpStream};

use super::inspection::Inspector;
use super::listener;
use crate::state_dir::StateDir;
use agent::metrics;

const BIND_INTERVAL: Duration = Duration::from_secs(1);
/// A file in the agent's folder, with the address that it listens on.
const RECORD: &str = "metrics-address";
const LONGEST_REQUEST: usize = 16 << 10;
const TIME_PER_CLIENT: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Guests' networks do not depend on metrics, so the agent runs on while it waits for the port.
pub(super) async fn listen(address: SocketAddr, dir: Option<Arc<StateDir>>, inspector: Inspector) {
    let socket = bind_patiently(address).await;
    tracing::info!("Serving metrics on {address}");
    let _record = dir.map(|dir| {
        record(&dir, address).inspect_err(|error| {
            tracing::warn!(
                "`ferrule check` will take the metrics port for another program's: cannot write in {}: {error}",
                dir.path().display()
            );
        })
    });
    let attend = |(stream, _)| serve(stream, inspector.clone());
    listener::serve(
        "the metrics address",
        TIME_PER_CLIENT,
        || socket.accept(),
        attend,
    )
    .await;
}

async fn bind_patiently(address: SocketAddr) -> TcpListener {
    let mut logged = None;
    loop {
        match TcpListener::bind(address).await {
            Ok(socket) => return socket,
            Err(error) if logged.replace(error.kind()) != Some(error.kind()) => {
                let problem = explain(address, &error);
                tracing::warn!("Cannot serve metrics on {problem}. The agent keeps trying");
            }
            Err(_) => {}
        }
        tokio::time::sleep(BIND_INTERVAL).await;
    }
}

fn explain(address: SocketAddr, error: &io::Error) -> String {
    let remedy = match error.kind() {
        io::ErrorKind::AddrInUse => "stop the program that listens there, or change",
        io::ErrorKind::AddrNotAvailable => "name one of this host's addresses in",
        io::ErrorKind::PermissionDenied => "name a port above 1023 in",
        _ => "see",
    };
    format!("{address}: {error}; {remedy} [agent] metrics_address")
}

/// The record counts while its lock is held, so a dead agent's says nothing.
fn record(dir: &StateDir, address: SocketAddr) -> io::Result<File> {
    let path = dir.short_path(RECORD);
    // A new file, since `ferrule check` may be holding the old one's lock.
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.try_lock()?;
    write!(file, "{address}")?;
    fs::rename(draft, path)?;
    Ok(file)
}

fn address_of_running_agent(state_path: &Path) -> Option<SocketAddr> {
    let file = File::open(StateDir::path_under(state_path).join(RECORD)).ok()?;
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => io::read_to_string(file).ok()?.parse().ok(),
        _ => None,
    }
}

/// For `ferrule check`: whether an agent that replaces the running one could listen.
pub(crate) fn check(address: SocketAddr, state_path: &Path) -> Result<String, String> {
    let Err(error) = std::net::TcpListener::bind(address) else {
        return Ok(format!("{address} is free"));
    };
    if error.kind() == io::ErrorKind::AddrInUse
        && let Some(held) = address_of_running_agent(state_path)
        && held.port() == address.port()
        && (held == address || held.ip().is_unspecified() || address.ip().is_unspecified())
    {
        return Ok(format!("the running agent serves them on {held}"));
    }
    Err(format!("cannot listen on {}", explain(address, &error)))
}

async fn serve(stream: TcpStream, inspector: Inspector) -> hyper::Result<()> {
    let service = service_fn(|request| {
        let inspector = inspector.clone();
        async move {
            let (code, body) = page(request.method(), request.uri().path(), &inspector)
                .await
                .unwrap_or_else(|error| (StatusCode::INTERNAL_SERVER_ERROR, error + "\n"));
            let response = Response::builder().status(code);
            response.header(CONTENT_TYPE, TEXT).body(body)
        }
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).max_buf_size(LONGEST_REQUEST);
    http.serve_connection(TokioIo::new(stream), service).await
}

async fn page(
    method: &Method,
    path: &str,
    inspector: &Inspector,
) -> Result<(StatusCode, String), String> {
    if ![Method::GET, Method::HEAD].contains(method) {
        return Ok((StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()));
    }
    if !["/metrics", "/healthz", "/readyz"].contains(&path) {
        return Ok((
            StatusCode::NOT_FOUND,
            "see /metrics, /healthz and /readyz\n".into(),
        ));
    }
    if path == "/metrics" {
        let (status, registry) = (inspector.status().await?, Registry::new());
        let process = registry.register(Box::new(ProcessCollector::for_self()));
        let page = process.and_then(|()| metrics::render(&status, registry));
        return Ok((StatusCode::OK, page.map_err(|error| error.to_string())?));
    }
    // That the agent's own task answers is what shows it alive.
    let status = inspector.handle.status().await?;
    Ok(match path {
        "/readyz" if !status.ready => (StatusCode::SERVICE_UNAVAILABLE, status.summary() + "\n"),
        _ => (StatusCode::OK, "ok\n".into()),
    })
}
