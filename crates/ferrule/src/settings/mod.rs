//! The agent's settings: read from the stock agent's files, and checked before anything is touched.

mod bus;
mod database;
mod effective;
mod extensions;
mod firewall;
mod log;
pub mod options;
mod placement;
mod reader;
mod switch;
mod unbuilt;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use oslo::config::{Config, Environment, Fault, Neighbours, Program, Value};
use oslo::log::LogOptions;

use crate::cli::ConfigArgs;
pub use effective::{Effective, Resolved};

pub use placement::name_hypervisors;
use reader::Reader;

/// The stock agent's names, so that its default files and its log file are found.
pub const PROGRAM: Program = Program {
    project: "neutron",
    name: "neutron-openvswitch-agent",
    neighbours: Neighbours {
        lookalikes: &[
            // The metering agent's.
            ("DEFAULT", "report_interval"),
            // Former names of the API server's options, and of the connection pool's.
            ("DEFAULT", "ssl_ca_file"),
            ("DEFAULT", "ssl_cert_file"),
            ("DEFAULT", "ssl_key_file"),
            ("DEFAULT", "rpc_conn_pool_size"),
            ("DEFAULT", "conn_pool_min_size"),
            ("DEFAULT", "conn_pool_ttl"),
            // openstack-helm writes this slip for the server too. Mended here alone, it would make
            // the broker refuse our queues.
            (options::RABBIT_SECTION, "rabbit_quorum_queues"),
        ],
        unmistakable_sections: &["securitygroup"],
    },
};

const SHORTEST_REPORT_INTERVAL: f64 = 0.1;

#[derive(Clone, Debug)]
pub struct Settings {
    pub host: String,
    pub state_path: PathBuf,
    pub log: LogOptions,
    pub messaging: oslo::messaging::Options,
    /// For the log: settings that are accepted, but may not do what was meant.
    pub notices: Vec<String>,
    /// The files that were read, in order.
    pub files: Vec<PathBuf>,
    pub ovsdb: ovsdb::Endpoint,
    pub ovsdb_timeout: Duration,
    pub of_listen: SocketAddr,
    pub of_request_timeout: Duration,
    pub drop_flows_on_start: bool,
    /// `None` means never.
    pub report_interval: Option<Duration>,
    pub log_agent_heartbeats: bool,
    /// Ports in one status report; at least one.
    pub status_batch: usize,
    pub rpc_ping_enabled: bool,
    pub metrics_address: Option<SocketAddr>,
    pub resync_window: Duration,
    pub audit_interval: Duration,
    /// Zero means that no facts are saved.
    pub saved_facts_max_age: Duration,
    pub vhostuser_socket_dir: String,
    pub plan: plan::Config,
    /// To be completed by [`name_hypervisors`].
    pub placement: neutron::Placement,
    /// The words that go before a command to run it as root.
    pub root_helper: Vec<String>,
    /// What to say, and where to point, if `local_ip` proves not to be this host's.
    foreign_local_ip: Option<Fault>,
}

/// Everything that is wrong with the configuration.
#[derive(Clone, Debug)]
pub struct SettingsError {
    pub faults: Vec<Fault>,
    /// Shown too, since an ignored line often explains a fault.
    pub notices: Vec<Fault>,
}

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the configuration cannot be used:")?;
        self.faults
            .iter()
            .try_for_each(|fault| write!(f, "\n  {fault}"))?;
        self.notices
            .iter()
            .try_for_each(|notice| write!(f, "\n  note: {notice}"))
    }
}

impl std::error::Error for SettingsError {}

impl From<Vec<Fault>> for SettingsError {
    fn from(faults: Vec<Fault>) -> Self {
        Self {
            faults,
            notices: Vec::new(),
        }
    }
}

impl Settings {
    pub fn load(args: &ConfigArgs) -> Result<Self, SettingsError> {
        Self::load_in(args, &Environment::of_this_process())
    }

    /// As [`Settings::load`], with the variables and search paths given.
    pub fn load_in(args: &ConfigArgs, environment: &Environment) -> Result<Self, SettingsError> {
        let config = read_files(args, environment)?;
        Self::read(&config, Reader::new(&config, options::ALL))
    }

    fn read(config: &Config, mut reader: Reader) -> Result<Self, SettingsError> {
        let host = reader.text(&options::HOST);
        let of_listen = switch::of_listen(&mut reader);
        let plan = switch::plan(&mut reader, of_listen);
        let mut settings = Self {
            placement: placement::read(&mut reader, &host, &plan),
            state_path: reader.required_text(&options::STATE_PATH).into(),
            log: log::read(&mut reader),
            messaging: bus::read(&mut reader, &host),
            host,
            notices: Vec::new(),
            files: config.files().to_vec(),
            ovsdb: database::endpoint(&mut reader),
            ovsdb_timeout: reader.seconds(&options::OVSDB_TIMEOUT),
            of_listen,
            of_request_timeout: reader.seconds(&options::OF_REQUEST_TIMEOUT),
            drop_flows_on_start: reader.is_on(&options::DROP_FLOWS_ON_START),
            report_interval: report_interval(&mut reader),
            log_agent_heartbeats: reader.is_on(&options::LOG_AGENT_HEARTBEATS),
            status_batch: reader.integer(&options::RPC_RESOURCES_PROCESSING_STEP),
            rpc_ping_enabled: reader.is_on(&options::RPC_PING_ENABLED),
            metrics_address: metrics_address(&mut reader),
            resync_window: reader.seconds(&options::RESYNC_WINDOW),
            audit_interval: reader.seconds(&options::AUDIT_INTERVAL),
            saved_facts_max_age: reader.seconds(&options::SAVED_FACTS_MAX_AGE),
            vhostuser_socket_dir: reader.text(&options::VHOSTUSER_SOCKET_DIR),
            plan,
            root_helper: firewall::root_helper(&mut reader),
            foreign_local_ip: reader.setting(&options::LOCAL_IP).map(|setting| {
                setting.fault(
                    "is on no interface of this host; \
                     bring that interface up first, or name one of this host's addresses",
                )
            }),
        };
        // Only an audit makes good what a lost binding kept away.
        settings.messaging.rebind_interval = settings.audit_interval / 2;
        // After `bus`, which folds in the options that the URL sets.
        unbuilt::check(&mut reader);
        settings.notices = reader.finish()?;
        if settings.files.is_empty() {
            let notice = "no configuration file was named or found; pass --config-file";
            settings.notices.push(notice.to_owned());
        }
        Ok(settings)
    }

    /// Checks the settings against this machine: with tunnels, `local_ip` must be on an interface.
    pub fn check_host(&self) -> Result<(), SettingsError> {
        let (Some(tunnels), Some(foreign)) = (&self.plan.tunnels, &self.foreign_local_ip) else {
            return Ok(());
        };
        let fault = match host_has(tunnels.local_ip) {
            Ok(true) => return Ok(()),
            Ok(false) => foreign.clone(),
            Err(error) => Fault {
                message: format!(
                    "cannot list this host's addresses: {error}; allow the agent netlink sockets"
                ),
                ..foreign.clone()
            },
        };
        Err(vec![fault].into())
    }
}

/// Reads the files again for the logging options alone: a bad value elsewhere does not matter.
pub fn load_log_options(args: &ConfigArgs) -> Result<LogOptions, SettingsError> {
    load_log_options_in(args, &Environment::of_this_process())
}

fn load_log_options_in(
    args: &ConfigArgs,
    environment: &Environment,
) -> Result<LogOptions, SettingsError> {
    let mut reader = Reader::new(&read_files(args, environment)?, log::OPTIONS);
    let log = log::read(&mut reader);
    reader.finish()?;
    Ok(log)
}

/// Reads the files for `state_path` alone, to find the running agent.
pub fn load_state_path(args: &ConfigArgs) -> Result<PathBuf, SettingsError> {
    let config = read_files(args, &Environment::of_this_process())?;
    let mut reader = Reader::new(&config, &[options::STATE_PATH]);
    let state_path = reader.required_text(&options::STATE_PATH);
    reader.finish()?;
    Ok(state_path.into())
}

fn read_files(args: &ConfigArgs, environment: &Environment) -> Result<Config, SettingsError> {
    let specs: Vec<_> = options::ALL.iter().map(|option| option.spec).collect();
    Ok(Config::load(PROGRAM, &specs, &args.arguments, environment)?)
}

fn report_interval(reader: &mut Reader) -> Option<Duration> {
    let option = &options::REPORT_INTERVAL;
    match reader.value(option) {
        Value::Float(seconds) if seconds >= SHORTEST_REPORT_INTERVAL => {
            return Some(reader.seconds(option));
        }
        Value::Float(seconds) if seconds > 0.0 => {
            reader.refuse(
                option,
                format!("must be 0, or at least {SHORTEST_REPORT_INTERVAL}"),
            );
        }
        _ => reader.notice(
            option,
            "state reports are off, so the server binds no ports to this host",
        ),
    }
    None
}

fn metrics_address(reader: &mut Reader) -> Option<SocketAddr> {
    let option = &options::METRICS_ADDRESS;
    let text = Some(reader.text(option)).filter(|text| !text.is_empty())?;
    let address = text.parse().ok();
    if address.is_none() {
        reader.refuse(
            option,
            "must be an address and a port, such as 127.0.0.1:9469 or [::1]:9469",
        );
    }
    address
}

fn host_has(wanted: IpAddr) -> nix::Result<bool> {
    let mut addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| interface.address);
    Ok(addresses.any(|address| match wanted {
        IpAddr::V4(ip) => address
            .as_sockaddr_in()
            .is_some_and(|found| found.ip() == ip),
        IpAddr::V6(ip) => address
            .as_sockaddr_in6()
            .is_some_and(|found| found.ip() == ip),
    }))
}

#[cfg(test)]
mod tests;
