//! Helpers that run as root for one request: JSON in, JSON out.

use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;

const LONGEST_REQUEST: u64 = 1 << 20;

/// In the helper.
pub(crate) fn read_request<T: DeserializeOwned>() -> io::Result<T> {
    let input = io::Read::take(io::stdin().lock(), LONGEST_REQUEST);
    Ok(serde_json::from_reader(input)?)
}

/// `command` is from [`crate::settings::Settings::helper_command`].
pub(crate) async fn ask<T: DeserializeOwned>(
    command: &[OsString],
    request: &(impl Serialize + ?Sized),
    patience: Duration,
) -> io::Result<T> {
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut child = tokio::process::Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let request = serde_json::to_vec(request)?;
    let exchange = async {
        if let Some(mut input) = child.stdin.take() {
            // One that has ended says why on its standard error.
            input.write_all(&request).await.ok();
        }
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(patience, exchange).await??;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!(
            "{}: {:.300}",
            output.status,
            complaint.trim()
        )));
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}
