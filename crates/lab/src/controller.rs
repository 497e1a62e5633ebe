//! The controller node: RabbitMQ, MariaDB, and the stock Neutron API and RPC servers.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::broker::Broker;
use crate::database::{self, Database};
use crate::fabric::{self, CONTROLLER_IP, Slot};
use crate::ini::{Ini, Setting};
use crate::kernel::{self, ask_outside};
use crate::neutron::{Neutron, PROJECT_ID};
use crate::notifications::Notifications;
use crate::nova::Nova;
use crate::paths::{has_taas, neutron_release, venv, workspace};
use crate::process::{Daemon, Place, lock};
use crate::purpose::Purpose;

/// What the server and all agents must agree on.
pub(crate) fn common_config(transport_url: &str, state: &Path) -> Ini {
    let state = state.to_string_lossy();
    Ini::default().with(&[
        ("DEFAULT", "transport_url", transport_url),
        ("DEFAULT", "state_path", &state),
        ("oslo_concurrency", "lock_path", &state),
        // The queues of hosts that are gone would fill with fanouts for half an hour.
        ("oslo_messaging_rabbit", "rabbit_transient_queues_ttl", "60"),
    ])
}

const SERVER_CONFIG: &[Setting] = &[
    ("DEFAULT", "host", "controller"),
    ("DEFAULT", "auth_strategy", "noauth"),
    ("DEFAULT", "core_plugin", "ml2"),
    // With `segments`, each new agent would make the server read every VLAN network of the run.
    (
        "DEFAULT",
        "service_plugins",
        "router,qos,trunk,local_ip,log",
    ),
    ("DEFAULT", "rpc_workers", "1"),
    ("DEFAULT", "rpc_state_report_workers", "0"),
    // The least. An event for Nova waits for up to this long behind the one before it.
    ("DEFAULT", "send_events_interval", "1"),
    ("nova", "auth_type", "none"),
    // Otherwise one test's agents would take on another test's networks and routers.
    ("DEFAULT", "network_auto_schedule", "false"),
    ("DEFAULT", "router_auto_schedule", "false"),
    ("ml2", "type_drivers", "local,flat,vlan,vxlan,gre,geneve"),
    ("ml2", "tenant_network_types", "vxlan"),
    ("ml2", "mechanism_drivers", "openvswitch,l2population"),
    (
        "ml2_type_vlan",
        "network_vlan_ranges",
        "physnet1:4000:4049,physnet2",
    ),
    ("ml2_type_vxlan", "vni_ranges", "5000:5099"),
    (
        "quotas",
        "quota_driver",
        "neutron.db.quota.driver_null.DbQuotaDriverNull",
    ),
];

/// Adds the plug-ins of tap-as-a-service, where that is installed.
fn with_taas(config: Ini) -> Ini {
    const DRIVER: &str = "neutron_taas.services.taas.service_drivers.taas_rpc.TaasRpcDriver";
    if !has_taas() {
        return config;
    }
    let others = config.get("DEFAULT", "service_plugins").unwrap_or_default();
    let plugins = format!("{others},taas,tapmirror");
    let provider = format!("TAAS:TAAS:{DRIVER}:default");
    config.with(&[
        ("DEFAULT", "service_plugins", &plugins),
        ("service_providers", "service_provider", &provider),
    ])
}

const RPC_SERVER: &str = "neutron-rpc-server";
/// The queues that an agent calls first. A call to one that is not there yet is lost.
const RPC_QUEUES: [&str; 4] = [
    "q-plugin",
    "q-reports-plugin",
    "q-server-resource-versions",
    "q-l3-plugin",
];

pub(crate) struct Controller {
    pub purpose: Purpose,
    pub neutron: Neutron,
    pub logs: PathBuf,
    pub ferrule: PathBuf,
    pub rpc_server: Daemon,
    api_server: Daemon,
    pub broker: Broker,
    /// None inside the virtual machine, whose controller is outside.
    database: Option<Database>,
    /// Likewise.
    notifications: Option<Arc<Notifications>>,
    nova: Mutex<Option<Arc<Nova>>>,
    extra_settings: Mutex<Ini>,
    /// To the broker, by RPC servers before the present one.
    earlier_logins: Mutex<usize>,
    free_slots: Mutex<VecDeque<Slot>>,
}

impl Controller {
    pub fn start(purpose: Purpose, logs: PathBuf, ferrule: &Path) -> Result<Self> {
        fabric::build(Slot::CONTROLLER)?;
        let broker = Broker::spawn(CONTROLLER_IP, TempDir::with_prefix("rabbitmq-")?, &logs)?;
        let database = Database::start(&logs)?;
        let mut controller = Self::new(purpose, logs, ferrule, broker, Some(database))?;
        controller.notifications = Some(Notifications::listen()?);
        controller.restart_server(&[])?;
        // The first network of a project makes its default security group; tests would race to.
        controller
            .neutron
            .list(&format!("security-groups?project_id={PROJECT_ID}"))?;
        Ok(controller)
    }

    /// The controller as the virtual machine sees it.
    pub fn outside(logs: PathBuf, ferrule: &Path, broker_port: u16) -> Result<Self> {
        let broker = Broker::outside((CONTROLLER_IP, broker_port).into(), &logs)?;
        Self::new(Purpose::Tests, logs, ferrule, broker, None)
    }

    fn new(
        purpose: Purpose,
        logs: PathBuf,
        ferrule: &Path,
        broker: Broker,
        database: Option<Database>,
    ) -> Result<Self> {
        Ok(Self {
            purpose,
            neutron: Neutron::new(),
            ferrule: std::path::absolute(ferrule)?,
            rpc_server: Daemon::new(RPC_SERVER, &logs),
            api_server: Daemon::new("neutron-api", &logs),
            broker,
            database,
            notifications: None,
            nova: Mutex::default(),
            extra_settings: Mutex::default(),
            earlier_logins: Mutex::default(),
            free_slots: Mutex::new((10..250).map(Slot).collect()),
            logs,
        })
    }

    pub fn restart_server(&self, extra: &[Setting]) -> Result<()> {
        if kernel::is_inside() {
            return ask_outside("restart_server", extra);
        }
        self.api_server.kill();
        self.rpc_server.kill();
        *lock(&self.extra_settings) = Ini::default().with(extra);
        let python = workspace().join("crates/lab/python");
        let paste = venv().join("etc/neutron/api-paste.ini");
        let policy = python.join("policy.yaml");
        let extension_drivers = match neutron_release() {
            ..23 => "port_security,qos",
            _ => "port_security,qos,port_hints,port_hint_ovs_tx_steering",
        };
        let database_url = database::url(self.purpose.database_driver());
        let config = common_config(&self.broker.url(), &TempDir::new()?.keep());
        let config = with_taas(config.with(SERVER_CONFIG))
            .with(&[
                ("DEFAULT", "api_paste_config", &paste.to_string_lossy()),
                ("database", "connection", &database_url),
                ("ml2", "extension_drivers", extension_drivers),
                ("nova", "endpoint", &self.notifications()?.endpoint()),
                ("oslo_policy", "policy_file", &policy.to_string_lossy()),
            ])
            .with(extra);
        fs::write(self.config_file(), config.to_string())?;

        let mut api = self.server_command("python")?;
        api.arg(python.join("api_server.py"))
            .env("LAB_PORT_CALLS", self.port_calls());
        self.api_server.start(api)?;
        self.spawn_rpc_server()?;
        self.broker.wait_ready()?;
        self.api_server
            .wait_ready(|| self.neutron.list("agents").is_ok())?;
        self.wait_for_rpc_server()
    }

    /// The file in which the API server notes each call that changes a port.
    pub fn port_calls(&self) -> PathBuf {
        self.logs.join("port-calls.jsonl")
    }

    fn config_file(&self) -> PathBuf {
        self.logs.join("neutron.conf")
    }

    fn server_command(&self, program: &str) -> Result<Command> {
        let mut command = self.purpose.tune_python(Place::default()).command(program);
        // Neutron's workers elect a leader through files here, so each start needs its own.
        command
            .env("TMPDIR", TempDir::new()?.keep())
            .env("PYTHONPATH", workspace().join("crates/lab/python/site"))
            .env("OS_NEUTRON_CONFIG_FILES", self.config_file());
        Ok(command)
    }

    pub fn spawn_rpc_server(&self) -> Result<()> {
        *lock(&self.earlier_logins) = self.broker.logins_of(RPC_SERVER);
        // Neutron 21's green threads do not race.
        if neutron_release() == 21 {
            return self.rpc_server.start(self.server_command(RPC_SERVER)?);
        }
        let mut command = self.server_command("python")?;
        command.arg(workspace().join("crates/lab/python/rpc_server.py"));
        self.rpc_server.start(command)
    }

    pub fn wait_for_rpc_server(&self) -> Result<()> {
        let settings = lock(&self.extra_settings).clone();
        let url = settings.get("DEFAULT", "transport_url");
        let vhost = url.and_then(|url| url.strip_prefix(&self.broker.url()));
        let listing = ["list_consumers", "-p", vhost.unwrap_or("/"), "queue_name"];
        // Each listing boots an Erlang machine, which would slow the start that it waits for.
        let earlier = *lock(&self.earlier_logins);
        (self.rpc_server).wait_ready(|| self.broker.logins_of(RPC_SERVER) > earlier)?;
        self.rpc_server.wait_ready(|| {
            let consumed = self.broker.ctl(&listing);
            let consumed = consumed.unwrap_or_default();
            RPC_QUEUES
                .iter()
                .all(|queue| consumed.lines().any(|line| line == *queue))
        })
    }

    /// Undoes whatever an exclusive test did to the broker and the server.
    pub fn restore(&self) -> Result<()> {
        if kernel::is_inside() {
            return ask_outside("restore", &[]);
        }
        if !self.broker.is_running() {
            self.broker.start()?;
        }
        let changed = *lock(&self.extra_settings) != Ini::default();
        if changed || !self.api_server.is_running() {
            return self.restart_server(&[]);
        }
        if !self.rpc_server.is_running() {
            self.spawn_rpc_server()?;
        }
        self.wait_for_rpc_server()
    }

    /// Removes what a dropped host could not: it may have had a report in flight, changed its
    /// tunnel types, or gone while the broker was down. Only for when no host exists.
    pub fn forget_all_hosts(&self) -> Result<()> {
        let Some(database) = &self.database else {
            return ask_outside("forget_all_hosts", &[]);
        };
        let tables = [
            "agents",
            "ml2_vxlan_endpoints",
            "ml2_gre_endpoints",
            "ml2_geneve_endpoints",
        ];
        let statements = tables.map(|table| format!("DELETE FROM neutron.{table};"));
        database.sql(&statements.concat()).map(drop)
    }

    pub fn database(&self) -> Result<&Database> {
        (self.database.as_ref()).context("the database is outside the virtual machine")
    }

    pub fn notifications(&self) -> Result<&Notifications> {
        (self.notifications.as_deref()).context("Nova's events go outside the virtual machine")
    }

    pub fn nova(&self) -> Result<Arc<Nova>> {
        match &mut *lock(&self.nova) {
            Some(nova) => Ok(nova.clone()),
            none => Ok(none.insert(Arc::new(Nova::start(self)?)).clone()),
        }
    }

    pub fn take_slot(&self) -> Result<Slot> {
        let slot = lock(&self.free_slots).pop_front();
        slot.context("the lab has no address left for another hypervisor")
    }

    pub fn return_slot(&self, slot: Slot) {
        lock(&self.free_slots).push_back(slot);
    }
}
