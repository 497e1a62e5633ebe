//! Asking the running agent.

use std::io::{self, BufRead, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::protocol::{Request, SOCKET};
use crate::error::Error;
use crate::settings::{self, ConfigArgs};
use crate::state_dir::StateDir;

const PATIENCE: Duration = Duration::from_secs(10);

/// Asks the agent that runs with this configuration.
pub fn ask<T: DeserializeOwned>(args: &ConfigArgs, request: &Request) -> Result<T, Error> {
    let state_path = settings::load_state_path(args)?;
    let socket = StateDir::path_under(&state_path).join(SOCKET);
    let answer =
        exchange(&state_path, request).map_err(|cause| Error::Unreachable { socket, cause })?;
    answer.map_err(Error::Declined)
}

pub fn exchange<T: DeserializeOwned>(
    state_path: &Path,
    request: &Request,
) -> io::Result<Result<T, String>> {
    exchange_within(PATIENCE, state_path, request)
}

pub fn exchange_within<T: DeserializeOwned>(
    patience: Duration,
    state_path: &Path,
    request: &Request,
) -> io::Result<Result<T, String>> {
    let dir = StateDir::open(state_path)?;
    let mut stream = UnixStream::connect(dir.short_path(SOCKET))?;
    stream.set_read_timeout(Some(patience))?;
    stream.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
    let mut line = String::new();
    if io::BufReader::new(stream).read_line(&mut line)? == 0 {
        return Err(io::Error::other("it hung up without an answer"));
    }
    Ok(serde_json::from_str(&line)?)
}
