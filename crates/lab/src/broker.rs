//! A private RabbitMQ.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::paths::other_rabbitmq;
use crate::pki::Credentials;
use crate::process::{Daemon, Place, output};

/// Debian's wrappers in /usr/sbin would switch to the machine's own `rabbitmq` user and folders.
const DEBIAN_PROGRAMS: &str = "/usr/lib/rabbitmq/bin";
const STARTED: &str = "Server startup complete";

/// A RabbitMQ node with its own `epmd`, data and ports. The user and password are `guest`.
pub struct Broker {
    server: Daemon,
    epmd: Arc<Epmd>,
    place: Place,
    address: SocketAddr,
    earlier_starts: AtomicUsize,
    _dir: TempDir,
}

/// Erlang's name server, by which the nodes of a cluster find each other.
struct Epmd {
    _daemon: Daemon,
    port: u16,
    cookie: String,
}

impl Epmd {
    fn start(logs: &Path) -> Result<Arc<Self>> {
        let ([port], daemon) = (free_ports()?, Daemon::new("epmd", logs));
        daemon.start(erlang(port).command("epmd"))?;
        daemon.wait_ready(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok())?;
        Ok(Arc::new(Self {
            _daemon: daemon,
            port,
            cookie: format!("{:x}", fastrand::u128(..)),
        }))
    }
}

fn erlang(epmd_port: u16) -> Place {
    let place = Place::default()
        .with_env("ERL_CRASH_DUMP_SECONDS", "0")
        .with_env("ERL_EPMD_ADDRESS", "127.0.0.1")
        .with_env("ERL_EPMD_PORT", epmd_port.to_string())
        .with_env(
            "ERL_AFLAGS",
            // Otherwise the schedulers of `rabbitmqctl` spin before they sleep.
            "+sbwt none +sbwtdcpu none +sbwtdio none \
             -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        );
    match other_rabbitmq() {
        Some(root) => place.with_env("PATH", format!("{}/bin:/usr/bin:/bin", root.display())),
        None => place,
    }
}

fn program(name: &str) -> PathBuf {
    let other = other_rabbitmq().map(|root| root.join("lib/rabbitmq/sbin"));
    other.unwrap_or(DEBIAN_PROGRAMS.into()).join(name)
}

/// Lines of `rabbitmq.conf` that demand a client's certificate, and take its name as a user's.
fn tls_listener(address: SocketAddr, credentials: &Credentials) -> String {
    format!(
        "listeners.tcp = none
listeners.ssl.1 = {address}
ssl_options.cacertfile = {}
ssl_options.certfile = {}
ssl_options.keyfile = {}
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
auth_mechanisms.1 = AMQPLAIN
auth_mechanisms.2 = EXTERNAL
ssl_cert_login_from = subject_alternative_name
ssl_cert_login_san_type = dns",
        credentials.authority.display(),
        credentials.certificate.display(),
        credentials.key.display()
    )
}

impl Broker {
    /// A broker on free loopback ports. It ends when dropped, or with this process.
    pub fn sandbox() -> Result<Self> {
        let broker = Self::on_loopback(None, None)?;
        broker.wait_ready().map(|()| broker)
    }

    /// A [`Self::sandbox`] that speaks only TLS, and asks for a certificate.
    pub fn sandbox_with_tls(credentials: &Credentials) -> Result<Self> {
        let broker = Self::on_loopback(None, Some(credentials))?;
        broker.wait_ready().map(|()| broker)
    }

    /// Three [`Self::sandbox`] nodes that share their queues.
    pub fn cluster() -> Result<[Self; 3]> {
        let first = Self::on_loopback(None, None)?;
        let other = || Self::on_loopback(Some(first.epmd.clone()), None);
        let others = [other()?, other()?];
        first.wait_ready()?;
        for node in &others {
            node.wait_ready()?;
            node.ctl(&["stop_app"])?;
            node.ctl(&["join_cluster", &node_name(first.address)])?;
            node.ctl(&["start_app"])?;
        }
        let [second, third] = others;
        Ok([first, second, third])
    }

    fn on_loopback(epmd: Option<Arc<Epmd>>, tls: Option<&Credentials>) -> Result<Self> {
        let dir = TempDir::with_prefix("lab-rabbitmq-")?;
        let logs = dir.path().to_owned();
        let epmd = epmd.map_or_else(|| Epmd::start(&logs), Ok)?;
        Self::spawn_node(Ipv4Addr::LOCALHOST, dir, &logs, epmd, tls)
    }

    /// Returns while the broker is still starting.
    pub(crate) fn spawn(ip: Ipv4Addr, dir: TempDir, logs: &Path) -> Result<Self> {
        Self::spawn_node(ip, dir, logs, Epmd::start(logs)?, None)
    }

    fn spawn_node(
        ip: Ipv4Addr,
        dir: TempDir,
        logs: &Path,
        epmd: Arc<Epmd>,
        tls: Option<&Credentials>,
    ) -> Result<Self> {
        let [amqp_port, node_port] = free_ports()?;
        let address = SocketAddr::from((ip, amqp_port));
        let file = |name: &str| dir.path().join(name);
        let (listener, plugins) = match tls {
            None => (format!("listeners.tcp.1 = {address}"), ""),
            Some(tls) => (tls_listener(address, tls), "rabbitmq_auth_mechanism_ssl"),
        };
        fs::write(
            file("rabbitmq.conf"),
            listener + "\nloopback_users = none\n",
        )?;
        fs::write(file("plugins"), format!("[{plugins}].\n"))?;
        let mut private = File::options();
        private.write(true).create_new(true).mode(0o400);
        (private.open(file(".erlang.cookie"))?).write_all(epmd.cookie.as_bytes())?;
        let place = erlang(epmd.port)
            .with_env("HOME", dir.path())
            .with_env("RABBITMQ_NODENAME", node_name(address))
            .with_env("RABBITMQ_DIST_PORT", node_port.to_string())
            .with_env("RABBITMQ_CONF_ENV_FILE", file("absent.conf"))
            .with_env("RABBITMQ_ADVANCED_CONFIG_FILE", file("absent.config"))
            .with_env("RABBITMQ_CONFIG_FILE", file("rabbitmq.conf"))
            .with_env("RABBITMQ_ENABLED_PLUGINS_FILE", file("plugins"))
            .with_env("RABBITMQ_MNESIA_BASE", file("data"))
            .with_env("RABBITMQ_LOG_BASE", dir.path())
            .with_env("RABBITMQ_LOGS", "-")
            .with_env("RABBITMQ_SCHEDULER_BIND_TYPE", "u")
            // Makes the start script exec Erlang, so that signals reach it.
            .with_env("RUNNING_UNDER_SYSTEMD", "true");

        let broker = Self {
            server: Daemon::new("rabbitmq", logs),
            epmd,
            place,
            address,
            earlier_starts: AtomicUsize::new(0),
            _dir: dir,
        };
        broker.spawn_server()?;
        Ok(broker)
    }

    /// A broker that runs outside the virtual machine. Only its address is of use.
    pub(crate) fn outside(address: SocketAddr, logs: &Path) -> Result<Self> {
        Ok(Self {
            server: Daemon::new("rabbitmq", logs),
            epmd: Arc::new(Epmd {
                _daemon: Daemon::new("epmd", logs),
                port: 0,
                cookie: String::new(),
            }),
            place: Place::default(),
            address,
            earlier_starts: AtomicUsize::new(0),
            _dir: TempDir::new()?,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// The `transport_url` of oslo.messaging.
    pub fn url(&self) -> String {
        format!("rabbit://guest:guest@{}/", self.address)
    }

    /// Starts a stopped broker on the same port, and returns once it takes connections.
    pub fn start(&self) -> Result<()> {
        self.spawn_server()?;
        self.wait_ready()
    }

    fn spawn_server(&self) -> Result<()> {
        let earlier = self.completed_starts();
        self.server
            .start(self.place.command(program("rabbitmq-server")))?;
        self.earlier_starts.store(earlier, Ordering::Relaxed);
        Ok(())
    }

    fn completed_starts(&self) -> usize {
        self.server.log_text().matches(STARTED).count()
    }

    /// How often the log has named a connection of this oslo.messaging program.
    pub(crate) fn logins_of(&self, program: &str) -> usize {
        let log = self.server.log_text();
        log.matches(&format!("{program}:")).count()
    }

    pub(crate) fn wait_ready(&self) -> Result<()> {
        let earlier = self.earlier_starts.load(Ordering::Relaxed);
        self.server.wait_ready(|| {
            self.completed_starts() > earlier && TcpStream::connect(self.address).is_ok()
        })
    }

    /// An orderly shutdown. Durable queues are kept.
    pub fn stop(&self) -> Result<()> {
        self.server.terminate().map(drop)
    }

    /// A crash: clients get no goodbye.
    pub fn kill(&self) {
        self.server.kill();
    }

    pub fn is_running(&self) -> bool {
        crate::kernel::is_inside() || self.server.is_running()
    }

    pub fn pid(&self) -> Result<u32> {
        self.server.pid()
    }

    /// Runs `rabbitmqctl`, and returns its output.
    pub fn ctl(&self, args: &[&str]) -> Result<String> {
        let mut command = self.place.command(program("rabbitmqctl"));
        output(command.args(args))
    }

    /// Makes a virtual host in which the user, who must exist, may do anything.
    pub fn add_virtual_host(&self, name: &str, user: &str) -> Result<()> {
        self.ctl(&["add_vhost", name])?;
        (self.ctl(&["set_permissions", "-p", name, user, ".*", ".*", ".*"])).map(drop)
    }
}

fn node_name(address: SocketAddr) -> String {
    format!("lab{}@localhost", address.port())
}

/// Ports below the ephemeral range, so that no client takes one while the broker is stopped.
fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let listeners = (0..100)
        .filter_map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, fastrand::u16(10000..32000))).ok())
        .take(N)
        .collect::<Vec<_>>();
    let ports = listeners
        .iter()
        .map(|listener| Ok(listener.local_addr()?.port()))
        .collect::<Result<Vec<_>>>()?;
    ports.try_into().ok().context("no free port on loopback")
}
