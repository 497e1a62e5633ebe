//! Accepting a switch and learning which it is.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};

use super::{Switch, driver};
use crate::Error;

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// The limit for the handshake and for each dump, commit or flush. Passing it closes the
    /// connection.
    pub request: Duration,
    /// Probe a switch that is silent for this long, and close if it stays so for as long again.
    pub probe: Option<Duration>,
}

#[derive(Debug)]
pub struct Listener(TcpListener);

impl Listener {
    /// Fails if another socket listens there, but not for the leftovers of an earlier run.
    pub async fn bind(address: SocketAddr) -> io::Result<Self> {
        // Tokio sets SO_REUSEADDR.
        TcpListener::bind(address).await.map(Self)
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Cancel safe.
    pub async fn accept(&self) -> io::Result<Incoming> {
        let (stream, _) = self.0.accept().await?;
        Ok(Incoming(stream))
    }
}

/// A connection from a peer that has yet to say who it is.
#[derive(Debug)]
pub struct Incoming(TcpStream);

impl Incoming {
    /// Agrees on OpenFlow 1.4 and asks for the switch's identity.
    ///
    /// It sets neither a role nor the switch configuration: a primary role would lock other
    /// controllers out, and the configuration holds the whole bridge's fragment handling.
    pub async fn handshake(self, timeouts: Timeouts) -> Result<Switch, Error> {
        self.0.set_nodelay(true)?;
        let driver = driver::spawn(self.0, timeouts.probe);
        Switch::identify(driver, timeouts.request).await
    }
}
