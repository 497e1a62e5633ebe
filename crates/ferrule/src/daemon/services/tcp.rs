//! The agent's end of one TCP connection of a guest. The host's own network stack never sees it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{HardwareAddress, IpCidr};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

const WINDOW: usize = 16 << 10;
/// The guest announces a smaller segment if it needs one.
const MTU: usize = 1500;
/// Longer than any wait for an upstream, in which the guest has nothing to say.
const SILENCE: Duration = Duration::from_secs(60);
/// More than a window takes in the smallest segments. A guest can bring smoltcp to send without
/// end, by closing its window as it acknowledges our FIN.
const MOST_AT_ONCE: usize = 512;

/// Ends with the connection. If the first segment opens none, it is answered with a reset.
pub(super) async fn accept<S: Future<Output = ()>, F: Future<Output = ()> + Send + 'static>(
    address: SocketAddr,
    mut segments: mpsc::Receiver<Vec<u8>>,
    send: impl Fn(Vec<u8>) -> S,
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
    let everywhere = IpCidr::new(address.ip().into(), 0);
    interface.update_ip_addrs(|addresses| addresses.extend([everywhere]));
    let buffer = || SocketBuffer::new(vec![0; WINDOW]);
    let mut socket = Socket::new(buffer(), buffer());
    socket.set_nagle_enabled(false);
    if socket.listen(address.port()).is_err() {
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
        if link.is_full() {
            return;
        }
        for packet in link.sent.drain(..) {
            send(packet).await;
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

impl Link {
    fn is_full(&self) -> bool {
        self.sent.len() >= MOST_AT_ONCE
    }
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
        (!self.is_full()).then_some(Sending(&mut self.sent))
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

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};

    use super::*;

    const ANSWER: &[u8] = b"answer";

    fn segment(acknowledged: Option<u32>, window: u16) -> Vec<u8> {
        let ip = PacketBuilder::ipv4([10, 0, 0, 5], [169, 254, 169, 254], 64);
        let tcp = match acknowledged {
            None => ip.tcp(5000, 80, 0, window).syn(),
            Some(number) => ip.tcp(5000, 80, 1, window).ack(number),
        };
        let mut packet = Vec::new();
        tcp.write(&mut packet, &[]).unwrap();
        packet
    }

    #[tokio::test]
    async fn a_guest_that_closes_its_window_on_our_fin_gets_no_endless_answer() {
        let (guest, segments) = mpsc::channel(8);
        let (sender, mut sent) = mpsc::unbounded_channel();
        guest.send(segment(None, 1000)).await.unwrap();
        let send = move |packet| {
            sender.send(packet).unwrap();
            async {}
        };
        let serve =
            |mut stream: DuplexStream| async move { stream.write_all(ANSWER).await.unwrap() };
        let address = "169.254.169.254:80".parse().unwrap();
        let connection = tokio::spawn(accept(address, segments, send, serve));
        let mut next = async || {
            let packet: Vec<u8> = sent.recv().await.unwrap();
            match SlicedPacket::from_ip(&packet).unwrap().transport {
                Some(TransportSlice::Tcp(it)) => it.to_header(),
                other => panic!("{other:?} is no segment"),
            }
        };
        let first = next().await.sequence_number;
        let after = |bytes: usize| Some(first.wrapping_add(1 + bytes as u32));
        guest.send(segment(after(0), 1000)).await.unwrap();
        while !next().await.fin {}
        for bytes in [1, ANSWER.len() + 1] {
            guest.send(segment(after(bytes), 0)).await.unwrap();
        }
        tokio::time::timeout(SILENCE / 2, connection)
            .await
            .unwrap()
            .unwrap();
        assert!(sent.len() < 10, "{} more segments", sent.len());
    }
}
