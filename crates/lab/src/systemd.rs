//! A real systemd on a hypervisor, with a root file system of its own to install packages in.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use crate::hypervisor::Hypervisor;
use crate::paths::workspace;
use crate::process::{Daemon, Place};
use crate::wait::{wait_for, wait_until};

pub struct Systemd {
    daemon: Daemon,
    init: String,
    inside: Place,
    outside: Place,
    dir: PathBuf,
    journal: PathBuf,
}

impl Systemd {
    pub fn boot(host: &Hypervisor) -> Result<Self> {
        let (logs, dir) = (
            host.config_file().with_file_name(""),
            TempDir::new()?.keep(),
        );
        let (daemon, outside) = (Daemon::new("systemd", &logs), host.switch().place());
        let mut command = outside.command(workspace().join("crates/lab/container/boot"));
        command.arg(&dir).arg(host.name());
        daemon.start(command)?;
        let init = wait_for("systemd to start", || {
            let children = format!("/proc/{0}/task/{0}/children", daemon.pid()?);
            let child = fs::read_to_string(children)?.trim().to_owned();
            let socket = format!("/proc/{child}/root/run/systemd/private");
            Ok(fs::exists(socket).unwrap_or(false).then_some(child))
        })?;
        let options = [
            &format!("--target={init}"),
            "--mount",
            "--pid",
            "--net",
            "--uts",
            "--ipc",
        ];
        let inside = options.into_iter().map(String::from);
        let systemd = Self {
            daemon,
            inside: inside.fold(Place::default(), Place::entering),
            outside: outside.clone(),
            init,
            dir,
            journal: logs.join("journal.log"),
        };
        wait_until("systemd to finish booting", || {
            let state = systemd.shell("systemctl is-active multi-user.target")?;
            Ok(state == "active")
        })?;
        Ok(systemd)
    }

    /// systemd's process, whose namespaces are the host's.
    pub fn init_pid(&self) -> &str {
        &self.init
    }

    /// Runs shell commands as root, stopping at the first that fails, and returns all their output.
    pub fn shell(&self, script: &str) -> Result<String> {
        let script = format!("exec 2>&1\n{script}");
        self.inside.run(&["sh", "-ec", &script])
    }
}

impl Drop for Systemd {
    fn drop(&mut self) {
        let journal = self.shell("journalctl --no-pager; cat /var/log/neutron/*.log; :");
        let _ = fs::write(&self.journal, journal.unwrap_or_default());
        self.daemon.kill();
        // Control groups are the machine's, and would outlast the lab.
        let group = self.dir.join("cgroup");
        let remove = format!("find \"$(readlink -f {group:?})\" -depth -type d -delete");
        if group.is_symlink() {
            let _ = wait_until("the control groups to go", || {
                self.outside.shell(&remove).map(|()| true)
            });
        }
    }
}
