//! The agent's settings: read from the stock agent's files, and checked before anything is touched.

mod args;
mod bus;
mod database;
mod effective;
mod error;
mod extensions;
mod firewall;
mod log;
mod network_log;
pub mod options;
mod placement;
mod reader;
mod services;
mod switch;
mod takeover;
mod unbuilt;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use oslo::config::{Config, Environment, Fault, Value};
use oslo::log::LogOptions;

pub use args::ConfigArgs;
pub use effective::{Resolved, differences};
pub use error::SettingsError;
pub use network_log::NetworkLog;
use options::PROGRAM;
pub use placement::name_hypervisors;
use reader::Reader;
pub use services::{Nova, RequestLimit, Resolvers, Upstreams};
pub use takeover::Harm;

const SHORTEST_REPORT_INTERVAL: f64 = 0.1;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Its `placement` is to be completed by [`name_hypervisors`].
    pub agent: agent::Options,
    pub state_path: PathBuf,
    pub log: LogOptions,
    pub network_log: NetworkLog,
    pub messaging: oslo::messaging::Options,
    /// For the log: settings that are accepted, but may not do what was meant.
    pub notices: Vec<String>,
    /// The files that were read, in order.
    pub files: Vec<PathBuf>,
    pub ovsdb: ovsdb::Endpoint,
    pub ovsdb_timeout: Duration,
    pub of_listen: SocketAddr,
    pub of_request_timeout: Duration,
    pub rpc_ping_enabled: bool,
    pub metrics_address: Option<SocketAddr>,
    pub upstreams: Upstreams,
    pub accept_on_takeover: BTreeSet<Harm>,
    /// Every option as it was read.
    pub resolved: Vec<Resolved>,
    /// The words that go before a command to run it as root.
    pub root_helper: Vec<String>,
    /// What to say, and where to point, if `local_ip` proves not to be this host's.
    foreign_local_ip: Option<Fault>,
    /// The options as the files have them, before any check.
    written: Reader,
}

/// What a reload did. Options are named as `section.option`.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Reloaded {
    pub changed: Vec<String>,
    /// Those that the files have otherwise than the agent.
    pub needs_restart: Vec<String>,
    pub notices: Vec<String>,
}

/// The configuration for `ferrule config`, which shows what it can even of a bad one.
pub struct Effective {
    pub files: Vec<PathBuf>,
    /// An option whose value cannot be read is left out.
    pub options: Vec<Resolved>,
    /// The notices, or why the agent would not start.
    pub verdict: Result<Vec<String>, SettingsError>,
}

impl Effective {
    /// Opens the configuration's files and no others.
    pub fn load(args: &ConfigArgs, environment: &Environment) -> Result<Self, SettingsError> {
        let config = read_files(args, environment)?;
        let mut reader = Reader::new(&config, options::ALL);
        reader.opens_other_files = false;
        Ok(Self {
            files: config.files().to_vec(),
            options: effective::resolve(reader.clone()),
            verdict: Settings::read(&config, reader).map(|settings| settings.notices),
        })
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

    /// Reads the files again. An option that needs a restart keeps the value that it has here.
    pub fn reload(
        &self,
        args: &ConfigArgs,
        environment: &Environment,
    ) -> Result<(Self, Reloaded), SettingsError> {
        let config = read_files(args, environment)?;
        let mut reader = Reader::new(&config, options::ALL);
        let as_written = Self::read(&config, reader.clone())?;
        for option in options::ALL.iter().filter(|it| it.needs_restart()) {
            if let Some(running) = self.written.setting(option) {
                reader.set(option, Ok(running.clone()));
            }
        }
        let settings = Self::read(&config, reader)?;
        let keys = |old: &Self, new: &Self| {
            effective::differences(&old.resolved, &new.resolved)
                .map(|(it, _)| it.key.clone())
                .collect()
        };
        let outcome = Reloaded {
            changed: keys(self, &settings),
            needs_restart: keys(&settings, &as_written),
            notices: settings.notices.clone(),
        };
        Ok((settings, outcome))
    }

    fn read(config: &Config, mut reader: Reader) -> Result<Self, SettingsError> {
        let written = reader.clone();
        let host = reader.text(&options::HOST);
        let of_listen = switch::of_listen(&mut reader);
        let plan = switch::plan(&mut reader, of_listen);
        let messaging = bus::read(&mut reader, &host);
        let upstreams = services::upstreams(&mut reader, &plan.services);
        let agent = agent::Options {
            placement: placement::read(&mut reader, &host, &plan),
            host,
            plan,
            drop_flows_on_start: reader.is_on(&options::DROP_FLOWS_ON_START),
            report_interval: report_interval(&mut reader),
            log_agent_heartbeats: reader.is_on(&options::LOG_AGENT_HEARTBEATS),
            status_batch: reader.integer(&options::RPC_RESOURCES_PROCESSING_STEP),
            vhostuser_socket_dir: reader.text(&options::VHOSTUSER_SOCKET_DIR),
            resync_window: reader.seconds(&options::RESYNC_WINDOW),
            audit_interval: reader.seconds(&options::AUDIT_INTERVAL),
            saved_facts_max_age: reader.seconds(&options::SAVED_FACTS_MAX_AGE),
            mark: None,
            just_booted: false,
        };
        let mut settings = Self {
            agent,
            state_path: reader.required_text(&options::STATE_PATH).into(),
            log: log::read(&mut reader),
            network_log: network_log::read(&reader),
            messaging,
            notices: Vec::new(),
            files: config.files().to_vec(),
            ovsdb: database::endpoint(&mut reader),
            ovsdb_timeout: reader.seconds(&options::OVSDB_TIMEOUT),
            of_listen,
            of_request_timeout: reader.seconds(&options::OF_REQUEST_TIMEOUT),
            rpc_ping_enabled: reader.is_on(&options::RPC_PING_ENABLED),
            metrics_address: metrics_address(&mut reader),
            upstreams,
            accept_on_takeover: takeover::accepted(&mut reader),
            resolved: effective::resolve(written.clone()),
            written,
            root_helper: firewall::root_helper(&mut reader),
            foreign_local_ip: reader.setting(&options::LOCAL_IP).map(|setting| {
                setting.fault(
                    "is on no interface of this host; \
                     bring that interface up first, or name one of this host's addresses",
                )
            }),
        };
        // Only an audit makes good what a lost binding kept away.
        settings.messaging.rebind_interval = settings.agent.audit_interval / 2;
        // After `bus`, which folds in the options that the URL sets.
        unbuilt::check(&mut reader);
        settings.notices = reader.finish()?;
        if settings.files.is_empty() {
            let notice = "no configuration file was named or found; pass --config-file";
            settings.notices.push(notice.to_owned());
        }
        Ok(settings)
    }

    /// The words that run one of this program's commands as root. The rootwrap filters name each.
    pub fn helper_command(&self, name: &str) -> std::io::Result<Vec<OsString>> {
        let words = self.root_helper.iter().map(OsString::from);
        Ok(words
            .chain([std::env::current_exe()?.into(), name.into()])
            .collect())
    }

    /// Checks the settings against this machine: with tunnels, `local_ip` must be on an interface.
    pub fn check_host(&self) -> Result<(), SettingsError> {
        let (Some(tunnels), Some(foreign)) = (&self.agent.plan.tunnels, &self.foreign_local_ip)
        else {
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

/// Reads the files for `state_path` alone, to find the running agent.
pub fn load_state_path(args: &ConfigArgs) -> Result<PathBuf, SettingsError> {
    let config = read_files(args, &Environment::of_this_process())?;
    let mut reader = Reader::new(&config, &[options::STATE_PATH]);
    let state_path = reader.required_text(&options::STATE_PATH);
    reader.finish()?;
    Ok(state_path.into())
}

/// For a command that needs only the broker, perhaps on a machine that is no hypervisor.
pub fn load_messaging(args: &ConfigArgs) -> Result<oslo::messaging::Options, SettingsError> {
    let config = read_files(args, &Environment::of_this_process())?;
    let mut reader = Reader::new(&config, options::ALL);
    let host = reader.text(&options::HOST);
    let messaging = bus::read(&mut reader, &host);
    reader.finish()?;
    Ok(messaging)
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
