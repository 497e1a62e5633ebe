//! Servers on a hypervisor's loopback, which its agent asks on behalf of guests.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;

use crate::hypervisor::Hypervisor;
use crate::process::Daemon;

/// It answers with the request as it came. `/slow` takes three seconds, and `/large` is long.
const ECHO: &str = r#"global
    tune.bufsize 262144
defaults
    mode http
    timeout client 30s
    timeout connect 30s
    timeout server 30s
    timeout tarpit 3s
frontend echo
    bind BIND
    option http-buffer-request
    http-request tarpit deny_status 200 content-type text/plain string slow if { path /slow }
    http-request return content-type text/plain file LARGE if { path /large }
    http-request return content-type text/plain lf-string "%[method] %[pathq]\n%[req.hdrs]%[req.body]"
"#;

/// It ends when dropped.
pub struct Upstream {
    daemon: Daemon,
    _dir: TempDir,
}

impl Upstream {
    /// What `/large` holds.
    pub fn large_body() -> String {
        (0..20_000).map(|line| format!("{line}\n")).collect()
    }

    /// A dnsmasq that knows only what `options` tell it, such as `--address=/example/192.0.2.7`.
    pub fn resolver(host: &Hypervisor, port: u16, options: &[&str]) -> Result<Self> {
        let mut command = host.command("dnsmasq");
        command
            .args([
                "--keep-in-foreground",
                "--conf-file=/dev/null",
                "--pid-file",
            ])
            .args([
                "--no-resolv",
                "--no-hosts",
                "--log-facility=-",
                "--user=root",
            ])
            .args(["--bind-interfaces", "--listen-address=127.0.0.1"])
            .arg(format!("--port={port}"))
            .args(options);
        Self::start(host, port, command, TempDir::new()?)
    }

    /// A haproxy in the place of Nova's metadata service. `tls` is a file with its certificate and
    /// key, and one with the authority of the clients that it accepts.
    pub fn echo(host: &Hypervisor, port: u16, tls: Option<[&Path; 2]>) -> Result<Self> {
        let dir = TempDir::new()?;
        let [config, large] = ["haproxy.cfg", "large"].map(|name| dir.path().join(name));
        let mut bind = format!("127.0.0.1:{port}");
        if let Some([own, clients]) = tls.map(|files| files.map(Path::display)) {
            bind += &format!(" ssl crt {own} ca-file {clients} verify required");
        }
        fs::write(&large, Self::large_body())?;
        let text = ECHO.replace("BIND", &bind);
        fs::write(&config, text.replace("LARGE", &large.to_string_lossy()))?;
        let mut command = host.command("haproxy");
        command.args(["-db", "-n", "2000", "-f"]).arg(config);
        Self::start(host, port, command, dir)
    }

    fn start(
        host: &Hypervisor,
        port: u16,
        command: std::process::Command,
        dir: TempDir,
    ) -> Result<Self> {
        let daemon = Daemon::new(&format!("upstream-{port}"), host.logs());
        daemon.start(command)?;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        daemon.wait_ready(|| host.enter(|| Ok(TcpStream::connect(address)?)).is_ok())?;
        Ok(Self { daemon, _dir: dir })
    }

    pub fn log(&self) -> String {
        self.daemon.log_text()
    }
}
