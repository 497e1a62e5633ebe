//! The real ansible-playbook, on the lab's controller.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cloud, ENDPOINT, json, venv, wait_until_within, workspace};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;

use super::sites::Site;
use crate::support::built;

const LONGEST_RUN: Duration = Duration::from_secs(900);

pub struct Controller {
    /// Has the inventory, and each run's output.
    folder: PathBuf,
    runs: Cell<u32>,
}

pub struct Run {
    child: Child,
    log: PathBuf,
}

impl Controller {
    /// The group `lost` has one more host, which cannot be reached.
    pub fn new(cloud: &Cloud, sites: &[&Site]) -> Result<Self> {
        let mut inventory = String::from("[neutron_openvswitch_agent]\n");
        for site in sites {
            inventory += &format!("{} ansible_host={}\n", site.name, site.system.init_pid());
        }
        inventory += "[lost]\nunplugged ansible_host=0\n";
        let folder = cloud.logs().join("ansible");
        fs::create_dir_all(folder.join("group_vars"))?;
        fs::write(folder.join("inventory"), inventory)?;
        let variables = json!({
            "ansible_user": "root",
            "ansible_python_interpreter": "/usr/bin/python3",
            "ferrule_archive": built(".tar.gz")?,
            "ferrule_listen": "1s",
            "ferrule_settle_seconds": 2,
            "ferrule_openstack": [venv().join("bin/openstack")],
            "ferrule_openstack_environment": {"OS_AUTH_TYPE": "none", "OS_ENDPOINT": ENDPOINT},
        });
        fs::write(folder.join("group_vars/all.json"), variables.to_string())?;
        let runs = Cell::default();
        Ok(Self { folder, runs })
    }

    /// `words` are the playbook's name and any flags.
    pub fn start(&self, words: &str, variables: Value) -> Result<Run> {
        self.runs.set(self.runs.get() + 1);
        let log = self.folder.join(format!("{:02}.log", self.runs.get()));
        let output = File::create(&log)?;
        let ssh = workspace().join("crates/ferrule/tests/package/ansible/ssh");
        let child = Command::new(workspace().join(".cache/venv-ansible/bin/ansible-playbook"))
            .current_dir(workspace().join("packaging/ansible"))
            .args(words.split(' '))
            .arg("--inventory")
            .arg(self.folder.join("inventory"))
            .args(["--extra-vars", &variables.to_string()])
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("LANG", "C.UTF-8")
            .env("HOME", std::env::temp_dir())
            .env("ANSIBLE_SSH_EXECUTABLE", ssh)
            .env("ANSIBLE_SSH_ARGS", "")
            .env("ANSIBLE_SSH_TRANSFER_METHOD", "piped")
            .env("ANSIBLE_PIPELINING", "true")
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .process_group(0)
            .spawn()
            .context("cannot run ansible-playbook: run `scripts/install --ansible`")?;
        Ok(Run { child, log })
    }

    pub fn passes(&self, words: &str, variables: Value) -> Result<String> {
        self.start(words, variables)?.end(true, &[])
    }

    pub fn fails(&self, words: &str, variables: Value, saying: &[&str]) -> Result<String> {
        self.start(words, variables)?.end(false, saying)
    }
}

impl Run {
    pub fn has_said(&self, words: &str) -> Result<bool> {
        Ok(fs::read_to_string(&self.log)?.contains(words))
    }

    /// Returns all that it printed.
    pub fn end(mut self, passes: bool, saying: &[&str]) -> Result<String> {
        wait_until_within("ansible-playbook to end", LONGEST_RUN, || {
            Ok(self.child.try_wait()?.is_some())
        })?;
        let (status, said) = (self.child.wait()?, fs::read_to_string(&self.log)?);
        ensure!(status.success() == passes, "it ended with {status}: {said}");
        for words in saying {
            ensure!(said.contains(words), "it did not say {words:?}: {said}");
        }
        Ok(said)
    }
}

/// Dropping a run cuts it short, as the loss of the controller would.
impl Drop for Run {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = killpg(
                Pid::from_raw(self.child.id().cast_signed()),
                Signal::SIGKILL,
            );
            let _ = self.child.wait();
        }
    }
}
