//! Asking the running agent.

use std::io::{self, BufRead, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::protocol::{Request, SOCKET};
use crate::state_dir::StateDir;

const PATIENCE: Duration = Duration::from_secs(10);

pub fn exchange<T: DeserializeOwned>(
    state_path: &Path,
    request: &Request,
) -> io::Result<Result<T, String>> {
    let dir = StateDir::open(state_path)?;
    let mut stream = UnixStream::connect(dir.short_path(SOCKET))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
    let mut line = String::new();
    if io::BufReader::new(stream).read_line(&mut line)? == 0 {
        return Err(io::Error::other("it hung up without an answer"));
    }
    Ok(serde_json::from_str(&line)?)
}
