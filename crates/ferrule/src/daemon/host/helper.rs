//! `ferrule host-helper`: one list of changes in, their outcomes out, for an agent without
//! `CAP_NET_ADMIN`.

use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use agent::HostChange;
use tokio::io::AsyncWriteExt;

use super::changes::apply;

const LONGEST_REQUEST: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) type Outcomes = Vec<Result<bool, String>>;

pub(crate) async fn serve() -> io::Result<()> {
    let changes: Vec<HostChange> =
        serde_json::from_reader(io::Read::take(io::stdin().lock(), LONGEST_REQUEST))?;
    let outcomes = apply(&changes).await?.into_iter();
    let outcomes: Outcomes = outcomes
        .map(|it| it.map_err(|error| error.to_string()))
        .collect();
    Ok(serde_json::to_writer(io::stdout(), &outcomes)?)
}

pub(super) async fn ask(command: &[OsString], changes: &[HostChange]) -> io::Result<Outcomes> {
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut child = tokio::process::Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let request = serde_json::to_vec(changes)?;
    let exchange = async {
        if let Some(mut input) = child.stdin.take() {
            // One that has ended says why on its standard error.
            input.write_all(&request).await.ok();
        }
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(PATIENCE, exchange).await??;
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
