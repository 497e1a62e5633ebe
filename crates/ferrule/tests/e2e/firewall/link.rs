//! A TCP or UDP connection between the kernels of two guests.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use anyhow::{Context, Result};
use lab::{Guest, wait_for, wait_until_within};

use super::packet::{Mark, TCP, mark};
use super::wire::TIME_TO_APPLY;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    ToServer,
    ToClient,
}

enum Socket {
    Tcp(TcpStream),
    Udp(UdpSocket),
}

pub struct Link {
    pub name: String,
    pub protocol: u8,
    /// The client's and the server's, each with all that it has received.
    ends: [(Socket, Vec<u8>); 2],
}

impl Link {
    /// Returns once a message has passed each way.
    pub fn open(client: &Guest, server: &Guest, protocol: u8, to: (IpAddr, u16)) -> Result<Self> {
        let address = SocketAddr::from(to);
        let kind = if protocol == TCP { "TCP" } else { "UDP" };
        let name = format!("{kind} from {} to {address}", client.ip()?);
        let sockets = match protocol {
            TCP => tcp(client, server, address),
            _ => udp(client, server, address),
        };
        let ends = sockets.context(name.clone())?.map(|end| (end, Vec::new()));
        let mut link = Self {
            name,
            protocol,
            ends,
        };
        link.carries(Way::ToServer, 0)?;
        link.carries(Way::ToClient, 0)?;
        Ok(link)
    }

    /// Sends until a message with so many bytes of padding arrives.
    pub fn carries(&mut self, way: Way, padding: usize) -> Result<()> {
        let (what, mark) = (format!("{} to carry a message {way:?}", self.name), mark());
        wait_until_within(&what, TIME_TO_APPLY, || {
            let arrived = self.has_received(way, mark)?;
            if !arrived {
                self.write(way, &[&vec![0; padding][..], &mark].concat())?;
            }
            Ok(arrived)
        })
    }

    pub fn send(&mut self, way: Way) -> Result<Mark> {
        let mark = mark();
        self.write(way, &mark).map(|()| mark)
    }

    fn write(&mut self, way: Way, message: &[u8]) -> Result<()> {
        match &mut self.ends[usize::from(way == Way::ToClient)].0 {
            Socket::Tcp(stream) => stream.write_all(message)?,
            Socket::Udp(socket) => drop(socket.send(message)?),
        }
        Ok(())
    }

    pub fn has_received(&mut self, way: Way, mark: Mark) -> Result<bool> {
        let (socket, received) = &mut self.ends[usize::from(way == Way::ToServer)];
        let mut buffer = [0; 8192];
        loop {
            let length = match socket {
                Socket::Tcp(stream) => stream.read(&mut buffer),
                Socket::Udp(socket) => socket.recv(&mut buffer),
            };
            match length {
                Ok(0) => anyhow::bail!("{} was closed", self.name),
                Ok(length) => received.extend(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error).context(self.name.clone()),
            }
        }
        Ok(received.windows(mark.len()).any(|bytes| bytes == mark))
    }
}

fn tcp(client: &Guest, server: &Guest, address: SocketAddr) -> Result<[Socket; 2]> {
    let listener = server.enter(|| Ok(TcpListener::bind(address)?))?;
    listener.set_nonblocking(true)?;
    let near = client.enter(|| Ok(TcpStream::connect_timeout(&address, TIME_TO_APPLY)?))?;
    let (far, _) = wait_for("the handshake to end", || Ok(listener.accept().ok()))?;
    for stream in [&near, &far] {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
    }
    Ok([near, far].map(Socket::Tcp))
}

/// Several links can end at one address and port.
fn udp(client: &Guest, server: &Guest, address: SocketAddr) -> Result<[Socket; 2]> {
    use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
    use std::os::fd::AsRawFd;

    let (family, any) = match address.is_ipv6() {
        true => (AddressFamily::Inet6, "[::]:0"),
        false => (AddressFamily::Inet, "0.0.0.0:0"),
    };
    let near = client.enter(|| Ok(UdpSocket::bind(any)?))?;
    near.connect(address)?;
    let flags = SockFlag::SOCK_CLOEXEC;
    let far = server.enter(|| Ok(socket::socket(family, SockType::Datagram, flags, None)?))?;
    socket::setsockopt(&far, sockopt::ReuseAddr, &true)?;
    socket::bind(far.as_raw_fd(), &SockaddrStorage::from(address))?;
    let far = UdpSocket::from(far);
    far.connect(near.local_addr()?)?;
    near.set_nonblocking(true)?;
    far.set_nonblocking(true)?;
    Ok([near, far].map(Socket::Udp))
}
