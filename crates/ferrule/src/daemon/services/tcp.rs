//! The agent's end of one TCP connection of a guest. The host's own network stack never sees it.

use std::collections::VecDeque;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{HardwareAddress, IpCidr};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::frame::{Ends, Guest};

const WINDOW: usize = 16 << 10;
/// The guest announces a smaller segment if it needs one.
const MTU: usize = 1500;
/// Longer than any wait for an upstream, in which the guest has nothing to say.
const SILENCE: Duration = Duration::from_secs(60);

/// Ends with the connection. If the first segment opens none, it is answered with a reset.
pub(super) async fn accept<F: Future<Output = ()> + Send + 'static>(
    guest: Guest,
    ends: Ends,
    mut segments: mpsc::Receiver<Vec<u8>>,
    serve: impl FnOnce(DuplexStream) -> F,
) {
    let started = Instant::now();
    let now = || smoltcp::time::Instant::ZERO + started.elapsed().into();
    let mut link = Link::default();
    link.received.extend(segments.try_recv());
    let mut config = Config::new(HardwareAddress::Ip);
    config.random_seed = fastrand::u64(..);
    let mut interface = Interface::new(config, &mut link, now());
    // Every address of the guest's is then on the link.
    let everywhere = IpCidr::new(ends.service.address.ip().into(), 0);
    interface.update_ip_addrs(|addresses| addresses.extend([everywhere]));
    let buffer = || SocketBuffer::new(vec![0; WINDOW]);
    let mut socket = Socket::new(buffer(), buffer());
    socket.set_nagle_enabled(false);
    if socket.listen(ends.service.address.port()).is_err() {
        return;
    }
    let mut sockets = SocketSet::new(Vec::new());
    let handle = sockets.add(socket);

    let (ours, theirs) = tokio::io::duplex(WINDOW);
    let (mut from_server, mut to_server) = tokio::io::split(ours);
    let _server = AbortOnDropHandle::new(tokio::spawn(serve(theirs)));
    let (mut request, mut response) = (Vec::new(), vec![0; WINDOW]);
    let (mut heard, mut takes_requests) = (started, true);
    loop {
        interface.poll(now(), &mut link, &mut sockets);
        for packet in link.sent.drain(..) {
            guest.send_ip(ends, &packet).await;
        }
        let socket = sockets.get_mut::<Socket<'_>>(handle);
        if !socket.is_active() {
            return;
        }
        if request.is_empty() && socket.can_recv() {
            socket
                .recv(|it| (it.len(), request.extend_from_slice(it)))
                .ok();
        }
        let has_ended = socket.state() != State::SynReceived && !socket.may_recv();
        if takes_requests && has_ended && request.is_empty() {
            takes_requests = false;
            to_server.shutdown().await.ok();
        }
        let room = match socket.may_send() {
            true => socket.send_capacity() - socket.send_queue(),
            false => 0,
        };
        let delay = interface.poll_delay(now(), &sockets);
        let socket = sockets.get_mut::<Socket<'_>>(handle);
        tokio::select! {
            Some(segment) = segments.recv() => {
                link.received.push_back(segment);
                heard = Instant::now();
            }
            written = to_server.write(&request), if !request.is_empty() => {
                request.drain(..written.unwrap_or(request.len()));
            }
            read = from_server.read(&mut response[..room]), if room > 0 => match read {
                Ok(length @ 1..) => drop(socket.send_slice(&response[..length])),
                _ => socket.close(),
            },
            () = sleep(delay.map_or(SILENCE, Into::into)) => {}
            () = sleep_until(heard + SILENCE) => socket.abort(),
        }
    }
}

/// IP packets to and from the guest.
#[derive(Default)]
struct Link {
    received: VecDeque<Vec<u8>>,
    sent: Vec<Vec<u8>>,
}

struct Received(Vec<u8>);
struct Sending<'a>(&'a mut Vec<Vec<u8>>);

impl phy::Device for Link {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sending<'a>;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Received, Sending<'_>)> {
        Some((
            Received(self.received.pop_front()?),
            Sending(&mut self.sent),
        ))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<Sending<'_>> {
        Some(Sending(&mut self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        // A guest may have left its own to a NIC.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Sending<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut packet = vec![0; length];
        let outcome = write(&mut packet);
        self.0.push(packet);
        outcome
    }
}
