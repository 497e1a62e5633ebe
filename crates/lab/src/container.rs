//! Container images on a hypervisor: buildah builds them, and `container/run` runs them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::hypervisor::Hypervisor;
use crate::paths::workspace;
use crate::process::{Daemon, Exit, Place, output_within};
use crate::wait::{wait_for, wait_until_within};

const BUILD_LIMIT: Duration = Duration::from_secs(300);
/// Docker's, before it kills.
const GRACE: Duration = Duration::from_secs(10);
const AS_USER: &str = r#"exec setpriv --reuid "$0" --regid "$(id -g "$0")" --init-groups "$@""#;

/// A host's store of images.
pub struct Images {
    place: Place,
    logs: PathBuf,
}

/// How a deployment tool starts a container. What is left out comes from the image.
#[derive(Default)]
pub struct ContainerSpec {
    pub user: Option<&'static str>,
    pub command: Option<Vec<String>>,
    pub read_only: bool,
    /// Files or folders of the host, and their paths inside.
    pub mounts: Vec<(PathBuf, String)>,
}

pub struct Container {
    daemon: Daemon,
    init: Pid,
    /// What goes before a command, to give it the container's user and environment.
    prefix: Vec<String>,
}

impl Images {
    pub fn new(host: &Hypervisor) -> Result<Self> {
        let dir = TempDir::new()?.keep();
        let (config, shown) = (dir.join("storage.conf"), dir.display());
        let storage = format!(
            "[storage]\ndriver = 'overlay'\ngraphroot = '{shown}/graph'\nrunroot = '{shown}/run'\n"
        );
        fs::write(&config, storage)?;
        let place = (host.switch().place().clone())
            .with_env("CONTAINERS_STORAGE_CONF", config)
            .with_env("BUILDAH_ISOLATION", "chroot");
        let logs = host.logs().to_owned();
        Ok(Self { place, logs })
    }

    /// Runs shell commands in a folder of the host, with `buildah` using this store.
    pub fn shell(&self, folder: &Path, script: &str) -> Result<String> {
        let mut command = self.place.command("sh");
        command.args(["-ec", &format!("cd \"$0\"\n{script}")]);
        output_within(command.arg(folder), BUILD_LIMIT)
    }

    /// Starts a new container. The output of all of a host's containers goes to `container.log`.
    pub fn run(&self, image: &str, spec: &ContainerSpec) -> Result<Container> {
        let buildah = |words: &[&str]| self.place.run(&[&["buildah"], words].concat());
        let name = buildah(&["from", "--pull-never", image])?;
        let about: Value = serde_json::from_str(&buildah(&["inspect", &name])?)?;
        let config = &about["OCIv1"]["config"];
        let list = |key: &str| -> Vec<String> {
            serde_json::from_value(config[key].clone()).unwrap_or_default()
        };
        let user = spec.user.or(config["User"].as_str()).unwrap_or("root");
        let mut prefix = Vec::from(["sh", "-c", AS_USER, user, "env", "-i"].map(String::from));
        prefix.extend(list("Env"));

        let script = workspace().join("crates/lab/container/run");
        let mut command = self.place.command(script);
        command.arg(buildah(&["mount", &name])?);
        command.arg(if spec.read_only { "ro" } else { "rw" });
        for (source, target) in &spec.mounts {
            command.arg(format!("{}:{target}", source.display()));
        }
        command.arg("--").args(&prefix).args(list("Entrypoint"));
        command.args(spec.command.clone().unwrap_or_else(|| list("Cmd")));
        let daemon = Daemon::new("container", &self.logs);
        daemon.start(command)?;
        let init = wait_for("the container to start", || {
            let children = format!("/proc/{0}/task/{0}/children", daemon.pid()?);
            let child = fs::read_to_string(children)?.trim().to_owned();
            let has_own_root = Path::new(&format!("/proc/{child}/root/run/old-root")).exists();
            Ok(child.parse().ok().filter(|_| has_own_root))
        })?;
        Ok(Container {
            daemon,
            init: Pid::from_raw(init),
            prefix,
        })
    }
}

impl Container {
    /// Runs shell commands as `docker exec` would, and returns all their output.
    pub fn exec(&self, script: &str) -> Result<String> {
        self.daemon.ensure_running()?;
        let options = [&format!("--target={}", self.init), "--all"];
        let inside =
            (options.into_iter().map(String::from)).fold(Place::default(), Place::entering);
        let script = format!("exec 2>&1\n{script}");
        let prefix = self.prefix.iter().map(String::as_str);
        inside.run(&Vec::from_iter(prefix.chain(["sh", "-ec", &script])))
    }

    pub fn ensure_running(&self) -> Result<()> {
        self.daemon.ensure_running()
    }

    /// The output of this container and the host's earlier ones.
    pub fn log(&self) -> String {
        self.daemon.log_text()
    }

    pub fn wait_for_exit(&self) -> Result<Exit> {
        self.daemon.wait_exit()
    }

    /// Sends SIGTERM, and kills what outlasts the grace.
    pub fn stop(self) -> Result<()> {
        kill(self.init, Signal::SIGTERM).context("the container has ended")?;
        let ended = wait_until_within("the container to stop", GRACE, || {
            Ok(!self.daemon.is_running())
        });
        ended.or_else(|_| self.kill())
    }

    /// Returns once all its processes have ended.
    pub fn kill(self) -> Result<()> {
        kill(self.init, Signal::SIGKILL)?;
        self.daemon.wait_exit().map(drop)
    }
}
