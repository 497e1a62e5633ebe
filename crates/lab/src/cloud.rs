//! One test's view of the cloud.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::broker::Broker;
use crate::controller::Controller;
use crate::host_builder::{HostBuilder, start_all};
use crate::hypervisor::{Agent, Hypervisor};
use crate::ini::Setting;
use crate::isolation;
use crate::neutron::Neutron;
use crate::notifications::Notifications;
use crate::nova::Nova;
use crate::purpose::Purpose;
use crate::usage::Usage;

/// A running controller, to which hypervisors are added.
pub struct Cloud {
    pub(crate) controller: Arc<Controller>,
    neutron: Neutron,
    logs: PathBuf,
    exclusive: bool,
    /// Whether Ferrule runs where a test asks for the stock agent.
    pub(crate) stands_in_for_stock: bool,
}

impl Cloud {
    /// Starts a cloud for the caller alone; `ferrule` is the binary that [`Agent::Ferrule`] runs.
    ///
    /// Call this first in `main`: it runs the program again inside new namespaces, and returns
    /// only there. The cloud ends with the program.
    pub fn start(name: &str, ferrule: &Path) -> Result<Self> {
        Self::start_for(Purpose::Show, name, ferrule)
    }

    pub(crate) fn start_for(purpose: Purpose, name: &str, ferrule: &Path) -> Result<Self> {
        let logs = isolation::enter(name)?;
        eprintln!(
            "Starting RabbitMQ, MariaDB and Neutron (logs in {})",
            logs.display()
        );
        let controller = Arc::new(Controller::start(purpose, logs.clone(), ferrule)?);
        Self::view(controller, logs, true)
    }

    pub(crate) fn view(
        controller: Arc<Controller>,
        logs: PathBuf,
        exclusive: bool,
    ) -> Result<Self> {
        fs::create_dir_all(&logs)?;
        Ok(Self {
            controller,
            neutron: Neutron::new(),
            logs,
            exclusive,
            stands_in_for_stock: false,
        })
    }

    pub fn neutron(&self) -> &Neutron {
        &self.neutron
    }

    /// The events that Neutron has sent for Nova, whether or not that runs.
    pub fn notifications(&self) -> Result<&Notifications> {
        self.controller.notifications()
    }

    /// The real Nova, which the first call starts. It needs `scripts/install --nova`.
    pub fn nova(&self) -> Result<Arc<Nova>> {
        self.controller.nova()
    }

    /// The folder in which each hypervisor has a folder of logs.
    pub fn logs(&self) -> &Path {
        &self.logs
    }

    /// Describes a new hypervisor.
    pub fn host(&self, agent: Agent) -> HostBuilder<'_> {
        HostBuilder::new(self, agent)
    }

    /// Starts hypervisors with the default settings, side by side.
    pub fn hosts<const N: usize>(&self, agents: [Agent; N]) -> Result<[Hypervisor; N]> {
        start_all(agents.map(|agent| self.host(agent)))
    }

    pub(crate) fn ensure_exclusive(&self, action: &str) -> Result<()> {
        ensure!(
            self.exclusive,
            "a test that {action} must be `Test::exclusive`"
        );
        Ok(())
    }

    /// The broker, to stop, start or inspect. For exclusive tests.
    pub fn broker(&self) -> Result<&Broker> {
        self.ensure_exclusive("handles the broker")?;
        Ok(&self.controller.broker)
    }

    /// Kills the RPC server. For exclusive tests.
    pub fn stop_rpc_server(&self) -> Result<()> {
        self.ensure_exclusive("stops the RPC server")?;
        self.controller.rpc_server.kill();
        Ok(())
    }

    pub fn start_rpc_server(&self) -> Result<()> {
        self.controller.spawn_rpc_server()?;
        self.wait_for_rpc_server()
    }

    /// Waits until the RPC server consumes its queues, as after a restart of the broker.
    pub fn wait_for_rpc_server(&self) -> Result<()> {
        self.controller.wait_for_rpc_server()
    }

    /// Restarts the API and RPC servers with further options, until the test ends.
    /// For exclusive tests.
    pub fn restart_server(&self, extra: &[Setting]) -> Result<()> {
        self.ensure_exclusive("restarts the server")?;
        self.controller.restart_server(extra)
    }

    /// Runs statements in the server's database, and returns the rows without a heading.
    /// The server pushes no such change, as if the push had been lost.
    pub fn sql(&self, statements: &str) -> Result<String> {
        (self.controller.database()?).sql(&format!("USE neutron; {statements}"))
    }

    /// Of the RPC server and its database.
    pub fn server_usage(&self) -> Result<Usage> {
        let groups = [
            self.controller.rpc_server.pid()?,
            self.controller.database()?.pid()?,
        ];
        Ok(Usage::of(|process| groups.contains(&process.group)))
    }

    pub fn rpc_server_log(&self) -> String {
        self.controller.rpc_server.log_text()
    }
}
