//! Calls from one guest to an address, and which guest they reach.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cloud, Guest, PATIENCE, json, wait_until};
use serde_json::Value;

/// [`group`] admits this port and the next.
pub const OPEN: u16 = 7000;
pub const CLOSED: u16 = 7009;
const ATTEMPT: Duration = Duration::from_millis(300);

/// A port's `security_groups`, which admit echoes too.
pub fn group(cloud: &Cloud) -> Result<Value> {
    let mut rules = Vec::new();
    for (family, icmp, echo) in [("IPv4", "icmp", 8), ("IPv6", "ipv6-icmp", 128)] {
        rules.push(json!({"ethertype": family, "protocol": icmp, "port_range_min": echo}));
        rules.extend(["tcp", "udp"].map(|protocol| {
            json!({"ethertype": family, "protocol": protocol, "port_range_min": OPEN, "port_range_max": OPEN + 1})
        }));
    }
    Ok(json!([cloud.neutron().security_group(&rules)?]))
}

/// `caller` calls `address`, and means to reach `callee`.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub caller: &'a Guest,
    pub address: IpAddr,
    pub callee: &'a Guest,
}

impl<'a> Call<'a> {
    pub fn new(caller: &'a Guest, address: impl Into<IpAddr>, callee: &'a Guest) -> Self {
        let address = address.into();
        Self {
            caller,
            address,
            callee,
        }
    }

    fn anywhere(self, port: u16) -> SocketAddr {
        match self.address {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, port).into(),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, port).into(),
        }
    }

    fn socket(self, guest: &Guest, port: u16) -> Result<UdpSocket> {
        let socket = guest.enter(|| Ok(UdpSocket::bind(self.anywhere(port))?))?;
        socket.set_read_timeout(Some(ATTEMPT))?;
        Ok(socket)
    }

    #[track_caller]
    fn what(self, how: &str) -> String {
        let (place, address) = (std::panic::Location::caller(), self.address);
        format!(
            "{place}: {how} to {address} to reach port {}",
            self.callee.port().id
        )
    }

    /// Waits until a datagram of this size arrives, and comes back from the address that was called.
    #[track_caller]
    pub fn datagram(self, source_port: u16, size: usize) -> Result<()> {
        wait_until(&self.what(&format!("{size} bytes")), || {
            // Anew each time, or a late datagram would have every later answer go to the last caller.
            let listener = self.socket(self.callee, OPEN)?;
            let (socket, mut buffer) = (self.socket(self.caller, source_port)?, vec![7; size]);
            socket.send_to(&buffer, (self.address, OPEN))?;
            let (_, caller) = listener.recv_from(&mut buffer).context("nothing arrives")?;
            listener.send_to(&buffer, caller)?;
            let (length, source) = socket
                .recv_from(&mut buffer)
                .context("nothing comes back")?;
            ensure!(source.ip() == self.address, "the answer is from {source}");
            Ok(length == size)
        })
    }

    #[track_caller]
    pub fn works(self) -> Result<()> {
        self.datagram(0, 8)
    }

    /// Waits for an echo from the address that was called.
    #[track_caller]
    pub fn echo(self, size: usize) -> Result<()> {
        let (address, size) = (self.address.to_string(), size.to_string());
        wait_until(&self.what("a ping"), || {
            let said = self
                .caller
                .run(&["ping", "-n", "-c1", "-w1", "-s", &size, &address])?;
            ensure!(said.contains(&format!("bytes from {address}:")), "{said}");
            Ok(true)
        })
    }

    /// Shows that no datagram reaches `port`, by those that reach [`OPEN`] meanwhile.
    pub fn is_refused(self, port: u16) -> Result<()> {
        let [forbidden, control] = [
            self.socket(self.callee, port)?,
            self.socket(self.callee, OPEN)?,
        ];
        let (socket, mut arrived) = (self.socket(self.caller, 0)?, 0);
        wait_until(&self.what("three datagrams"), || {
            socket.send_to(b"no", (self.address, port))?;
            socket.send_to(b"yes", (self.address, OPEN))?;
            control.recv(&mut [0; 8])?;
            arrived += 1;
            Ok(arrived == 3)
        })?;
        forbidden.set_nonblocking(true)?;
        ensure!(
            forbidden.recv(&mut [0; 8]).is_err(),
            "a datagram reached port {port} of {}",
            self.address
        );
        Ok(())
    }

    /// Only once the call [`Self::works`].
    pub fn connect(self) -> Result<Connection> {
        let listener = self
            .callee
            .enter(|| Ok(TcpListener::bind(self.anywhere(OPEN))?))?;
        let address = (self.address, OPEN).into();
        let near = self
            .caller
            .enter(|| Ok(TcpStream::connect_timeout(&address, PATIENCE)?));
        let near = near.with_context(|| self.what("a connection"))?;
        listener.set_nonblocking(true)?;
        let mut far = None;
        wait_until(&self.what("the connection"), || {
            far = Some(listener.accept()?.0);
            Ok(true)
        })?;
        let far = far.context("no connection")?;
        Ok(Connection { near, far })
    }
}

pub struct Connection {
    near: TcpStream,
    far: TcpStream,
}

impl Connection {
    /// The callee speaks first, which only a translation that is still there survives.
    pub fn callee_speaks(&self) -> Result<()> {
        pass(&self.far, &self.near).and_then(|()| pass(&self.near, &self.far))
    }

    pub fn caller_speaks(&self) -> Result<()> {
        pass(&self.near, &self.far).and_then(|()| pass(&self.far, &self.near))
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream) -> Result<()> {
    to.set_read_timeout(Some(PATIENCE))?;
    from.write_all(b"!")?;
    to.read_exact(&mut [0]).context("the connection is cut")
}
