//! A hypervisor: its own namespaces, Open vSwitch and agents.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::controller::Controller;
use crate::fabric::{MANAGEMENT, Physnet, Slot, UNDERLAY};
use crate::host_builder::cable_end;
use crate::ini::Ini;
use crate::namespace::Namespace;
use crate::neutron::{Network, Neutron, text};
use crate::nic::Nic;
use crate::process::{Daemon, Exit, Place, lock};
use crate::switch::Switch;
use crate::usage::Usage;
use crate::wait::{wait_for, wait_until};

const L2_AGENT: &str = "Open vSwitch agent";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Agent {
    Ferrule,
    /// Neutron's own `neutron-openvswitch-agent`
    Stock,
}

/// The part of a hypervisor that its guests hold on to.
pub(crate) struct Machine {
    pub name: String,
    pub switch: Switch,
    pub namespace: Namespace,
    /// A guest that was plugged lives as long as its host, so the last dump of flows shows it.
    pub guests: Mutex<Vec<Arc<Namespace>>>,
}

impl Machine {
    pub fn new(name: String, switch: Switch, namespace: Namespace) -> Self {
        Self {
            name,
            switch,
            namespace,
            guests: Mutex::default(),
        }
    }
}

/// Dropping it ends its processes, and removes its agents and tunnel endpoints from the server.
pub struct Hypervisor {
    agent: Daemon,
    dhcp_agent: Daemon,
    l3_agent: Daemon,
    pub(crate) machine: Arc<Machine>,
    controller: Arc<Controller>,
    kind: Mutex<Agent>,
    launcher: Mutex<Option<PathBuf>>,
    config: Mutex<Ini>,
    /// The server's last heartbeat from before the agent was started.
    earlier_heartbeat: Mutex<Value>,
    slot: Slot,
    local_ip: IpAddr,
    logs: PathBuf,
}

impl Hypervisor {
    pub(crate) fn new(
        controller: Arc<Controller>,
        machine: Machine,
        slot: Slot,
        local_ip: IpAddr,
        kind: Agent,
        config: Ini,
        logs: PathBuf,
    ) -> Result<Self> {
        let host = Self {
            agent: Daemon::new("agent", &logs),
            dhcp_agent: Daemon::new("dhcp-agent", &logs),
            l3_agent: Daemon::new("l3-agent", &logs),
            machine: Arc::new(machine),
            controller,
            kind: Mutex::new(kind),
            launcher: Mutex::default(),
            config: Mutex::new(config),
            earlier_heartbeat: Mutex::default(),
            slot,
            local_ip,
            logs,
        };
        host.edit_config(|_| ())?;
        Ok(host)
    }

    /// The host's name in Neutron.
    pub fn name(&self) -> &str {
        &self.machine.name
    }

    /// The address of its tunnel endpoint.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    pub(crate) fn management_ip(&self) -> Ipv4Addr {
        self.slot.management_ip()
    }

    pub(crate) fn logs(&self) -> &Path {
        &self.logs
    }

    pub fn switch(&self) -> &Switch {
        &self.machine.switch
    }

    /// See [`Switch::flows`].
    pub fn flows(&self, bridge: &str) -> Result<String> {
        self.switch().flows(bridge)
    }

    pub(crate) fn neutron(&self) -> &Neutron {
        &self.controller.neutron
    }

    /// Runs a program on the host, and returns its output.
    pub fn run(&self, words: &[&str]) -> Result<String> {
        self.switch().place().run(words)
    }

    /// A command that runs on the host, for callers that need more than [`Self::run`].
    pub fn command(&self, program: &str) -> Command {
        self.switch().place().command(program)
    }

    /// Runs `action` in the host's network namespace. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, action: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.machine.namespace.enter(action)
    }

    /// The far end of the host's provider cable: it receives what the host sends, tags included,
    /// and sends to this host alone.
    pub fn provider_wire(&self, physnet: Physnet) -> Nic {
        Nic::new(None, cable_end(self.name(), physnet.name()))
    }

    /// The far end of the cable that carries the host's tunnels.
    pub fn underlay_wire(&self) -> Nic {
        Nic::new(None, cable_end(self.name(), UNDERLAY))
    }

    /// Cuts or mends the path to the broker, for this host alone and without a word to either end.
    pub fn set_management_link(&self, up: bool) -> Result<()> {
        let cable = cable_end(self.name(), MANAGEMENT);
        let master = if up { "master management" } else { "nomaster" };
        Place::default().shell(&format!("ip link set {cable} {master}"))
    }

    pub(crate) fn is_hybrid(&self) -> bool {
        let config = lock(&self.config);
        (config.get("securitygroup", "firewall_driver"))
            .is_some_and(|driver| driver.contains("hybrid"))
    }

    /// What os-vif gives a bridge that it makes here.
    pub fn datapath_type(&self) -> String {
        let config = lock(&self.config);
        config
            .get("ovs", "datapath_type")
            .unwrap_or_default()
            .into()
    }

    pub fn config_file(&self) -> PathBuf {
        self.logs.join("agent.ini")
    }

    /// Sets an option in the agent's configuration file.
    pub fn set(&self, section: &str, key: &str, value: &str) -> Result<()> {
        self.edit_config(|config| config.set(section, key, value))
    }

    pub fn unset(&self, section: &str, key: &str) -> Result<()> {
        self.edit_config(|config| config.unset(section, key))
    }

    fn edit_config(&self, edit: impl FnOnce(&mut Ini)) -> Result<()> {
        let mut config = lock(&self.config);
        edit(&mut config);
        Ok(fs::write(self.config_file(), config.to_string())?)
    }

    /// Chooses the agent for later starts.
    pub fn use_agent(&self, kind: Agent) {
        *lock(&self.kind) = kind;
    }

    /// Has later starts of Ferrule go through a program, which gets its command line as arguments.
    pub fn use_launcher(&self, program: Option<PathBuf>) {
        *lock(&self.launcher) = program;
    }

    /// Starts the agent, and waits until the server has heard from it.
    pub fn start_agent(&self) -> Result<()> {
        self.spawn_agent()?;
        self.wait_for_agent()
    }

    /// Starts the agent, and returns at once.
    pub fn spawn_agent(&self) -> Result<()> {
        let heartbeat = self.heartbeat()?;
        if !heartbeat.is_null() {
            // Heartbeats are stamped in whole seconds, and the next must differ from this one.
            let elapsed = SystemTime::UNIX_EPOCH.elapsed()?.subsec_nanos();
            sleep(Duration::from_secs(1) - Duration::from_nanos(elapsed.into()));
        }
        *lock(&self.earlier_heartbeat) = heartbeat;
        let place = self.switch().place();
        let mut command = match *lock(&self.kind) {
            Agent::Stock => place.command("neutron-openvswitch-agent"),
            Agent::Ferrule => {
                let mut command = place.command("env");
                command.args(lock(&self.launcher).iter());
                command.arg(&self.controller.ferrule).arg("run");
                command
            }
        };
        command.arg("--config-file").arg(self.config_file());
        self.agent.start(command)
    }

    /// Waits for the first state report since the agent was started.
    pub fn wait_for_agent(&self) -> Result<()> {
        let earlier = lock(&self.earlier_heartbeat).clone();
        wait_for(&format!("the agent of {} to report", self.name()), || {
            self.agent.ensure_running()?;
            Ok((self.heartbeat()? != earlier).then_some(()))
        })
    }

    fn heartbeat(&self) -> Result<Value> {
        let record = self.agent_record()?.unwrap_or_default();
        Ok(record["heartbeat_timestamp"].clone())
    }

    /// The agent as the API shows it, once it has registered.
    pub fn agent_record(&self) -> Result<Option<Value>> {
        self.record(L2_AGENT)
    }

    fn record(&self, agent_type: &str) -> Result<Option<Value>> {
        let mut agents = self.neutron().agents(self.name())?.into_iter();
        Ok(agents.find(|agent| agent["agent_type"] == agent_type))
    }

    /// Sends SIGTERM, and waits. The stock agent can take over a minute: prefer to kill that one.
    pub fn terminate_agent(&self) -> Result<Exit> {
        self.agent.terminate()
    }

    pub fn kill_agent(&self) {
        self.agent.kill();
    }

    pub fn signal_agent(&self, signal: Signal) -> Result<()> {
        self.agent.signal(signal)
    }

    /// Waits for the agent to end by itself.
    pub fn wait_for_agent_exit(&self) -> Result<Exit> {
        self.agent.wait_exit()
    }

    /// An error unless the agent is running.
    pub fn agent_pid(&self) -> Result<u32> {
        self.agent.pid()
    }

    /// Of all that runs on the host but its switch, so that helpers count even if they left the agent's
    /// process group.
    pub fn agent_usage(&self) -> Result<Usage> {
        self.agent.ensure_running()?;
        let others = ["ovs-vswitchd", "ovsdb-server", "sleep"];
        Ok(Usage::of(|process| {
            !others.contains(&process.name) && self.machine.namespace.has(process.dir)
        }))
    }

    /// What every agent started on this host has written to standard output and error.
    pub fn agent_log(&self) -> String {
        self.agent.log_text()
    }

    pub fn wait_for_log(&self, wanted: &str) -> Result<()> {
        let what = format!("the agent of {} to log {wanted:?}", self.name());
        wait_until(&what, || Ok(self.agent_log().contains(wanted)))
    }

    /// Enables DHCP on the network's subnets and has the stock DHCP agent serve them from here.
    /// Returns once the agent's port is active.
    pub fn serve_dhcp(&self, network: &Network) -> Result<()> {
        let (neutron, id) = (self.neutron(), &network.id);
        let agent = self.stock_agent(&self.dhcp_agent, "neutron-dhcp-agent", "DHCP agent")?;
        neutron.post(
            &format!("agents/{agent}/dhcp-networks"),
            json!({"network_id": id}),
        )?;
        for subnet in neutron.list(&format!("subnets?network_id={id}&enable_dhcp=false"))? {
            neutron.update(
                "subnet",
                &text(&subnet, "id")?,
                json!({"enable_dhcp": true}),
            )?;
        }
        wait_until(
            &format!("the DHCP port of network {id} to be ACTIVE"),
            || {
                let ports =
                    neutron.list(&format!("ports?network_id={id}&device_owner=network:dhcp"))?;
                let statuses: Vec<_> = ports.iter().map(|port| &port["status"]).collect();
                ensure!(statuses == ["ACTIVE"], "the DHCP ports are {statuses:?}");
                Ok(true)
            },
        )
    }

    /// Has the stock L3 agent run a router here. Call it before the router gets an interface,
    /// or the server picks a host itself.
    pub fn serve_router(&self, router: &str) -> Result<()> {
        let path = format!("agents/{}/l3-routers", self.start_l3_agent()?);
        self.neutron()
            .post(&path, json!({"router_id": router}))
            .map(drop)
    }

    /// Starts the stock L3 agent unless it runs, and returns its id.
    pub fn start_l3_agent(&self) -> Result<String> {
        self.stock_agent(&self.l3_agent, "neutron-l3-agent", "L3 agent")
    }

    fn stock_agent(&self, daemon: &Daemon, program: &str, agent_type: &str) -> Result<String> {
        if !daemon.is_running() {
            let own_config = self.logs.join(format!("{program}.ini"));
            let settings = Ini::default().with(&[
                ("DEFAULT", "interface_driver", "openvswitch"),
                ("DEFAULT", "enable_metadata_proxy", "false"),
                // These agents have extensions of their own under the same option.
                ("agent", "extensions", ""),
            ]);
            fs::write(&own_config, settings.to_string())?;
            let mut command = self.command(program);
            for file in [self.config_file(), own_config] {
                command.arg("--config-file").arg(file);
            }
            daemon.start(command)?;
        }
        let record = wait_for(&format!("{program} on {} to report", self.name()), || {
            daemon.ensure_running()?;
            self.record(agent_type)
        })?;
        text(&record, "id")
    }

    fn dump_switch(&self) -> Result<()> {
        // A switch that a test has stopped must not hold up the end of the test.
        let script = "ovs-vsctl -t 2 show; for bridge in $(ovs-vsctl -t 2 list-br); do
            echo $bridge; ovs-ofctl -t 2 -O OpenFlow10,OpenFlow13 dump-flows $bridge;
            ovs-appctl -T 2 fdb/show $bridge; done 2>&1;
            ovs-appctl -T 2 dpctl/dump-flows --names 2>&1; :";
        let dump = self.run(&["sh", "-c", script])?;
        Ok(fs::write(self.logs.join("switch.txt"), dump)?)
    }

    /// Deleting an agent also deletes its tunnel endpoints, and tells the other agents.
    fn deregister(&self) -> Result<()> {
        for agent in self.neutron().agents(self.name())? {
            self.neutron()
                .delete(&format!("agents/{}", text(&agent, "id")?))?;
        }
        Ok(())
    }
}

impl Drop for Hypervisor {
    fn drop(&mut self) {
        self.kill_agent();
        let _ = self.dump_switch();
        // If ovsdb-server dies first, ovs-vswitchd can spin and leave no time to kill it.
        let _ = self.switch().set_real_time(false);
        self.machine.namespace.power_off();
        lock(&self.machine.guests).clear();
        if self.controller.broker.is_running()
            && let Err(error) = self.deregister()
        {
            eprintln!("cannot remove the agents of {}: {error:#}", self.name());
        }
        self.controller.return_slot(self.slot);
    }
}
