//! A private Open vSwitch.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result};
use serde_json::json;
use tempfile::TempDir;

use crate::kernel;
use crate::paths::other_ovs;
use crate::process::{Daemon, Place, lock, output};

const SCHEMA: &str = "usr/share/openvswitch/vswitch.ovsschema";
/// Without huge pages, devices or a folder that another switch would share.
const DPDK_OPTIONS: &str = "--no-huge --legacy-mem -m 256 --no-pci --no-shconf --no-telemetry";

/// An `ovsdb-server` and an `ovs-vswitchd` that share nothing with the machine's own.
pub struct Switch {
    vswitchd: Daemon,
    ovsdb: Daemon,
    place: Place,
    /// Shell commands that bring the bridges' own interfaces back after a restart.
    interface_setup: Mutex<String>,
    program: Mutex<PathBuf>,
    dir: TempDir,
}

impl Switch {
    /// A switch in a temporary folder and the caller's network namespace, for bridges with
    /// `datapath_type=dummy`. It ends when dropped, or with this process.
    pub fn sandbox() -> Result<Self> {
        let dir = TempDir::with_prefix("lab-ovs-")?;
        let logs = dir.path().to_owned();
        Self::start(Place::default(), dir, &logs)
    }

    pub(crate) fn start(place: Place, dir: TempDir, logs: &Path) -> Result<Self> {
        let place = ["OVS_RUNDIR", "OVS_LOGDIR", "OVS_DBDIR", "OVS_SYSCONFDIR"]
            .into_iter()
            .fold(place, |place, name| place.with_env(name, dir.path()));
        let switch = Self {
            vswitchd: Daemon::new("ovs-vswitchd", logs),
            ovsdb: Daemon::new("ovsdb-server", logs),
            place,
            interface_setup: Mutex::default(),
            program: Mutex::new("ovs-vswitchd".into()),
            dir,
        };
        let mut create = switch.place.command("ovsdb-tool");
        let schema = other_ovs().unwrap_or("/".into()).join(SCHEMA);
        output(create.arg("create").arg(switch.db_file()).arg(schema))?;
        switch.initialise_database()?;
        switch.start_ovsdb()?;
        switch.start_vswitchd()?;
        Ok(switch)
    }

    /// A starting stock agent adds a Manager for its OVSDB socket unless there is one, at which
    /// ovsdb-server reopens that socket and drops all its clients. So there is one from the start.
    fn initialise_database(&self) -> Result<()> {
        let transaction = json!([
            "Open_vSwitch",
            {"op": "insert", "table": "Manager", "uuid-name": "own", "row": {"target": self.own_manager()}},
            {"op": "insert", "table": "Open_vSwitch", "row": {"manager_options": ["named-uuid", "own"]}},
        ]);
        let mut tool = self.place.command("ovsdb-tool");
        tool.arg("transact").arg(self.db_file());
        output(tool.arg(transaction.to_string())).map(drop)
    }

    fn own_manager(&self) -> String {
        format!("punix:{}", self.db_socket().display())
    }

    /// Has OVSDB listen at a target such as `ptcp:6640:127.0.0.1`, beside its Unix socket.
    pub fn set_manager(&self, target: &str) -> Result<()> {
        self.vsctl(&["set-manager", &self.own_manager(), target])
            .map(drop)
    }

    /// The folder of the switch's sockets, such as `BRIDGE.mgmt`.
    pub fn run_dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn db_socket(&self) -> PathBuf {
        self.run_dir().join("db.sock")
    }

    fn db_file(&self) -> PathBuf {
        self.run_dir().join("conf.db")
    }

    /// Runs `ovs-vsctl`. Like the other tools, it returns the output without its final newline.
    pub fn vsctl(&self, args: &[&str]) -> Result<String> {
        self.tool("ovs-vsctl", args)
    }

    pub fn ofctl(&self, args: &[&str]) -> Result<String> {
        self.tool("ovs-ofctl", args)
    }

    /// Runs `ovs-appctl`, against `ovs-vswitchd` unless `-t ovsdb-server` is given.
    pub fn appctl(&self, args: &[&str]) -> Result<String> {
        self.tool("ovs-appctl", args)
    }

    fn tool(&self, program: &str, args: &[&str]) -> Result<String> {
        output(self.place.command(program).arg("--timeout=60").args(args))
    }

    /// A bridge's flows, one a line, sorted, with port numbers and without cookies or counters.
    pub fn flows(&self, bridge: &str) -> Result<String> {
        Ok(normalise_flows(&self.dump_flows(bridge)?))
    }

    fn dump_flows(&self, bridge: &str) -> Result<String> {
        self.ofctl(&[VERSIONS, "--no-stats", "--no-names", "dump-flows", bridge])
    }

    pub fn start_ovsdb(&self) -> Result<()> {
        let mut command = self.daemon_command("ovsdb-server");
        command
            .arg(self.db_file())
            .arg(format!("--remote={}", self.own_manager()))
            .arg("--remote=db:Open_vSwitch,Open_vSwitch,manager_options")
            .arg("--private-key=db:Open_vSwitch,SSL,private_key")
            .arg("--certificate=db:Open_vSwitch,SSL,certificate")
            .arg("--ca-cert=db:Open_vSwitch,SSL,ca_cert");
        self.ovsdb.start(command)?;
        self.ovsdb
            .wait_ready(|| UnixStream::connect(self.db_socket()).is_ok())?;
        if kernel::is_inside() && self.vswitchd.is_running() {
            // It spins until ovsdb-server has had the time to answer it.
            self.wait_until_applied()?;
        }
        self.set_real_time(true)
    }

    pub fn stop_ovsdb(&self) -> Result<()> {
        // Without its database ovs-vswitchd can spin, and would leave no time to anything else.
        self.set_real_time(false)?;
        self.ovsdb.terminate().map(drop)
    }

    pub fn restart_ovsdb(&self) -> Result<()> {
        self.stop_ovsdb()?;
        self.start_ovsdb()
    }

    /// Returns once the bridges in the database exist again.
    pub fn start_vswitchd(&self) -> Result<()> {
        let mut command = self.daemon_command(&*lock(&self.program));
        command.arg("--enable-dummy");
        if !kernel::is_inside() {
            command.arg("--disable-system");
        }
        self.vswitchd.start(command)?;
        self.vswitchd
            .wait_ready(|| self.appctl(&["version"]).is_ok())?;
        self.set_real_time(true)?;
        self.wait_until_applied()?;
        self.place.shell(&lock(&self.interface_setup))
    }

    /// A packet that the kernel has a flow for would overtake one that it asks about, and tests
    /// infer a drop from the order. On one processor, a real-time switch leaves no time for that.
    pub(crate) fn set_real_time(&self, on: bool) -> Result<()> {
        if !kernel::is_inside() || !self.vswitchd.is_running() {
            return Ok(());
        }
        let (policy, priority) = if on {
            ("--fifo", "1")
        } else {
            ("--other", "0")
        };
        let pid = self.vswitchd.pid()?.to_string();
        let words = ["chrt", "--all-tasks", policy, "--pid", priority, &pid];
        self.place.run(&words).map(drop)
    }

    /// Waits until `ovs-vswitchd` has applied the database.
    pub fn wait_until_applied(&self) -> Result<()> {
        // `ovs-vsctl` waits only when it changes something.
        let now = std::time::UNIX_EPOCH.elapsed()?.as_nanos();
        self.vsctl(&[
            "set",
            "Open_vSwitch",
            ".",
            &format!("external_ids:stamp={now}"),
        ])
        .map(drop)
    }

    /// Runs shell commands now, and after every start of `ovs-vswitchd`.
    pub(crate) fn set_up_interface(&self, script: &str) -> Result<()> {
        *lock(&self.interface_setup) += &format!("{script}\n");
        self.place.shell(script)
    }

    /// Where commands reach this switch and no other.
    pub(crate) fn place(&self) -> &Place {
        &self.place
    }

    pub fn stop_vswitchd(&self) -> Result<()> {
        self.vswitchd.terminate().map(drop)
    }

    /// A plain restart, which loses all flows.
    pub fn restart_vswitchd(&self) -> Result<()> {
        self.stop_vswitchd()?;
        self.start_vswitchd()
    }

    /// Restarts the switch as the DPDK build of `./dev test --ovs`.
    pub fn restart_with_dpdk(&self) -> Result<()> {
        let build = other_ovs().context("DPDK needs --ovs")?.join("dpdk");
        let drivers = build.join("drivers");
        self.stop_vswitchd()?;
        self.vsctl(&[
            "--no-wait",
            "set",
            "Open_vSwitch",
            ".",
            "other_config:dpdk-init=true",
            &format!(
                "other_config:dpdk-extra={DPDK_OPTIONS} -d {}",
                drivers.display()
            ),
            // A shared pool takes most of a gigabyte, and a poll without pause a whole core.
            "other_config:per-port-memory=true",
            "other_config:pmd-sleep-max=500",
        ])?;
        *lock(&self.program) = build.join("ovs-vswitchd");
        self.start_vswitchd()
    }

    /// Restarts both daemons as `ovs-ctl restart` does: the flows are saved, and put back under
    /// `flow-restore-wait`. `meanwhile` runs just before that flag is cleared.
    ///
    /// Clearing it gives a bridge its controller back, at which the switch flushes that bridge's
    /// flows. So the restored flows last only on bridges that have no controller.
    pub fn restart_vswitchd_restoring_flows(
        &self,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let bridges = self.vsctl(&["list-br"])?;
        let saved = |bridge: &str| format!("{}/{bridge}.flows", self.run_dir().display());
        for bridge in bridges.lines() {
            fs::write(saved(bridge), self.dump_flows(bridge)?)?;
        }
        self.restart_ovsdb()?;
        self.stop_vswitchd()?;
        let flag = "other_config:flow-restore-wait=true";
        self.vsctl(&["--no-wait", "set", "Open_vSwitch", ".", flag])?;
        self.start_vswitchd()?;
        for bridge in bridges.lines() {
            self.ofctl(&[VERSIONS, "replace-flows", bridge, &saved(bridge)])?;
        }
        meanwhile()?;
        let flag = "flow-restore-wait";
        self.vsctl(&["remove", "Open_vSwitch", ".", "other_config", flag])
            .map(drop)
    }

    pub fn vswitchd_pid(&self) -> Result<u32> {
        self.vswitchd.pid()
    }

    pub fn vswitchd_log(&self) -> String {
        self.vswitchd.log_text()
    }

    fn daemon_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.place.command(program);
        command.args(["--pidfile", "-vsyslog:off", "-vconsole:info"]);
        command
    }
}

/// Lets `ovs-ofctl` use the newest of these that the bridge allows.
const VERSIONS: &str = "--protocols=OpenFlow10,OpenFlow13,OpenFlow14";

fn normalise_flows(dump: &str) -> String {
    let mut flows: Vec<(u8, String)> = dump
        .lines()
        .map(|line| {
            let mut table = 0;
            let mut words = Vec::new();
            let (head, actions) = line.split_once("actions=").unwrap_or((line, ""));
            for word in head.split_whitespace() {
                if let Some(number) = word.strip_prefix("table=") {
                    table = number.trim_end_matches(',').parse().unwrap_or(0);
                } else if !word.starts_with("cookie=") && word != "reset_counts" {
                    words.push(word);
                }
            }
            let actions = format!("actions={}", without_learned_cookie(actions));
            words.push(&actions);
            (table, format!("table={table}, {}\n", words.join(" ")))
        })
        .collect();
    flows.sort();
    flows.into_iter().map(|(_, flow)| flow).collect()
}

fn without_learned_cookie(actions: &str) -> String {
    let kept: Vec<_> = actions
        .split(',')
        .filter(|part| !part.starts_with("cookie="))
        .collect();
    kept.join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn flows_are_sorted_by_table_and_lose_their_cookies() {
        let dump = " cookie=0x1, table=10, priority=1 actions=learn(table=20,cookie=0x1,output:1)
 table=2, reset_counts priority=0 actions=drop
 cookie=0x2, actions=NORMAL";
        assert_eq!(
            super::normalise_flows(dump),
            "table=0, actions=NORMAL
table=2, priority=0 actions=drop
table=10, priority=1 actions=learn(table=20,output:1)
"
        );
    }
}
