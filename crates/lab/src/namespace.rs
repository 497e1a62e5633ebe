//! A machine of the cloud: network, mount and host name namespaces, held open by a process.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, anyhow};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::isolation::STATE;
use crate::process::{Daemon, Place};

pub(crate) struct Namespace {
    _holder: Daemon,
    pid: u32,
    /// Tells this machine's processes from others, even in namespaces that they made themselves.
    identity: PathBuf,
    /// While this is open, the kernel cannot give the same identity to a new namespace.
    _identity_reserved: File,
}

impl Namespace {
    /// `sysctls` are `name=value` words, set before any interface arrives.
    pub fn new(name: &str, sysctls: &str) -> Result<Self> {
        let script = format!(
            "mount -t sysfs sysfs /sys
             mount -t tmpfs netns /run/netns
             ip link set lo up
             sysctl -qew kernel.hostname={name} {sysctls}
             exec sleep infinity"
        );
        let mut command = Place::default().command("unshare");
        command.args(["--net", "--mount", "--uts", "sh", "-ec", &script]);
        let holder = Daemon::new(name, Path::new(STATE));
        holder.start(command)?;
        let pid = holder.pid()?;
        let program = || fs::read_to_string(format!("/proc/{pid}/comm"));
        holder.wait_ready(|| program().is_ok_and(|program| program == "sleep\n"))?;
        Ok(Self {
            _holder: holder,
            pid,
            identity: fs::read_link(format!("/proc/{pid}/ns/uts"))?,
            _identity_reserved: File::open(format!("/proc/{pid}/ns/uts"))?,
        })
    }

    /// Names the namespace to `ip link ... netns` and to `nsenter`.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn place(&self) -> Place {
        place_of(self.pid)
    }

    /// Runs `action` on a thread in the network namespace. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, action: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let network = File::open(format!("/proc/{}/ns/net", self.pid))?;
        thread::scope(|scope| {
            let inside = scope.spawn(|| {
                setns(network, CloneFlags::CLONE_NEWNET)?;
                action()
            });
            inside
                .join()
                .map_err(|_| anyhow!("the code run in the namespace panicked"))?
        })
    }

    /// Whether the process with this folder in `/proc` runs on this machine.
    pub fn has(&self, process: &Path) -> bool {
        fs::read_link(process.join("ns/uts")).is_ok_and(|id| id == self.identity)
    }

    /// Kills every process of this machine, including daemons that its agents started.
    pub fn power_off(&self) {
        for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
            if let Ok(pid) = process.file_name().to_string_lossy().parse()
                && self.has(&process.path())
            {
                let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
    }
}

/// The network, mount and host name namespaces of a process.
pub(crate) fn place_of(pid: u32) -> Place {
    let options = [&format!("--target={pid}"), "--net", "--mount", "--uts"];
    (options.into_iter()).fold(Place::default(), |place, option| {
        place.entering(option.to_owned())
    })
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.power_off();
    }
}
