//! The haproxy that the stock agent's `metadata_path` leaves running.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use plan::Service;
use tokio::sync::watch;

use super::Table;
use crate::settings::Upstreams;

const CONFIG_FILE: &str = "/host_metadata_proxy.haproxy.conf";

/// It listens on all of the host's addresses, so it goes once this agent serves a guest in its place.
/// The stock agent starts another when it returns.
pub(super) async fn end(table: Table, upstreams: watch::Receiver<Upstreams>) -> Option<()> {
    (table.wait_for(|it| matches!(it, Service::Metadata(_)).then_some(()))).await;
    let text = fs::read_to_string(&upstreams.borrow().nova.as_ref()?.pid_file).ok()?;
    let pid: i32 = text.trim().parse().ok().filter(|&it| it > 1)?;
    // The number may be another process's by now.
    let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    let mut words = command.split('\0');
    if words.next()?.ends_with("haproxy") && words.any(|it| it.ends_with(CONFIG_FILE)) {
        match kill(Pid::from_raw(pid), Signal::SIGTERM) {
            Ok(()) => tracing::info!("Ended the stock agent's metadata proxy, process {pid}"),
            Err(error) => tracing::warn!(
                "Cannot end the stock agent's metadata proxy, process {pid}: {error}; it is no longer used"
            ),
        }
    }
    Some(())
}
