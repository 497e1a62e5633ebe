//! Traffic between a peer and the guest, which `crates/lab/nova/init` answers.

use std::collections::BTreeSet;
use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lab::{Guest, PATIENCE, Port, json, wait_until};
use serde_json::Value;
use tempfile::NamedTempFile;

const ECHO: u16 = 7;
const BOOT_ID: u16 = 8;
/// Nothing listens on these, so the guest refuses whatever its firewall lets in.
const ADMITTED: u16 = 9;
const FORBIDDEN: u16 = 10;
const CONNECT_WAIT: Duration = Duration::from_secs(1);
/// A hundred a second, for five minutes at most.
const PING: &str = "-n -i 0.01 -c 30000";

pub fn rules() -> [Value; 2] {
    let tcp = json!({"protocol": "tcp", "port_range_min": ECHO, "port_range_max": ADMITTED});
    [json!({"protocol": "icmp"}), tcp]
}

/// One of the guest's ports, and the peer on its network.
pub struct Link<'a> {
    pub name: &'static str,
    pub port: Port,
    peer: &'a Guest,
    ip: Ipv4Addr,
}

impl<'a> Link<'a> {
    pub fn new(name: &'static str, peer: &'a Guest, port: Port) -> Result<Self> {
        let ip = port.ipv4()?;
        Ok(Self {
            name,
            port,
            peer,
            ip,
        })
    }

    fn connect(&self, port: u16) -> Result<TcpStream> {
        let address = (self.ip, port).into();
        let stream =
            (self.peer).enter(|| Ok(TcpStream::connect_timeout(&address, CONNECT_WAIT)?))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// Waits until the guest answers, checks its filter, and returns the id of its present boot.
    pub fn ensure_working(&self) -> Result<String> {
        self.peer.ping_address(self.ip)?;
        let mut boot = String::new();
        wait_until("the guest to name its boot", || {
            Ok(self.connect(BOOT_ID)?.read_to_string(&mut boot)? > 0)
        })?;
        let failure = |port| {
            Some(
                self.connect(port)
                    .err()?
                    .downcast_ref::<std::io::Error>()?
                    .kind(),
            )
        };
        let forbidden = failure(FORBIDDEN);
        ensure!(
            forbidden == Some(ErrorKind::TimedOut),
            "a forbidden port gives {forbidden:?}"
        );
        wait_until("the guest to refuse an admitted port", || {
            Ok(failure(ADMITTED) == Some(ErrorKind::ConnectionRefused))
        })?;
        Ok(boot)
    }

    /// Opens a TCP connection and starts to ping. Returns once both are answered.
    pub fn start_traffic(&self) -> Result<Traffic> {
        let (log, connection) = (NamedTempFile::new()?, self.connect(ECHO)?);
        let mut ping = self.peer.command("ping");
        ping.args(PING.split(' ')).arg(self.ip.to_string());
        let mut traffic = Traffic {
            ping: ping.stdout(log.reopen()?).spawn()?,
            log,
            connection,
        };
        traffic.ensure_flowing().map(|()| traffic)
    }
}

pub struct Traffic {
    ping: Child,
    log: NamedTempFile,
    connection: TcpStream,
}

pub struct Loss {
    pub sent: usize,
    pub lost: usize,
    pub duplicates: usize,
}

impl Traffic {
    /// Fails unless the connection is still open. Counts up to the last ping that was answered.
    pub fn finish(mut self) -> Result<Loss> {
        self.ensure_flowing()?;
        let answers = self.answers()?;
        let distinct = BTreeSet::from_iter(&answers);
        let Some(&&sent) = distinct.last() else {
            bail!("no ping was answered");
        };
        Ok(Loss {
            sent,
            lost: sent - distinct.len(),
            duplicates: answers.len() - distinct.len(),
        })
    }

    fn ensure_flowing(&mut self) -> Result<()> {
        let (sent, mut echoed) = (fastrand::u64(..).to_be_bytes(), [0; 8]);
        let exchange = self.connection.write_all(&sent);
        let exchange = exchange.and_then(|()| self.connection.read_exact(&mut echoed));
        exchange.context("the TCP connection is broken")?;
        ensure!(echoed == sent, "the echo differs");
        let earlier = self.answers()?.len();
        wait_until("fifty more pings to be answered", || {
            Ok(self.answers()?.len() >= earlier + 50)
        })
    }

    /// Their sequence numbers, which start at 1.
    fn answers(&self) -> Result<Vec<usize>> {
        let number = |line: &str| {
            let (_, rest) = line.split_once("bytes from")?.1.split_once("icmp_seq=")?;
            rest.split_once(' ')?.0.parse().ok()
        };
        Ok(fs::read_to_string(&self.log)?
            .lines()
            .filter_map(number)
            .collect())
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        let _ = self.ping.kill();
        let _ = self.ping.wait();
    }
}
