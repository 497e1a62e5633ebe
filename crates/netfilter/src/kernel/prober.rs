//! Sends the probes that rules ask for by NFLOG, straight out of the bridge port that the refused
//! segment was for. So they meet neither iptables nor conntrack.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use netlink_sys::{AsyncSocketExt, TokioSocket};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{self, AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType};
use tokio::task::JoinHandle;

use super::netlink::read_datagram;
use super::nflog::{self, Logged};
use crate::syntax::PROBE_GROUP;
use crate::{Error, probe_for};

/// No probe leaves by any other device.
const DEVICE_PREFIXES: [&str; 2] = ["tap", "qvb"];

/// Its task ends when this is dropped.
pub(super) struct Prober(JoinHandle<io::Result<()>>);

impl Prober {
    pub fn start() -> Result<Self, Error> {
        let failed = |what: &str, cause| Error::Unavailable(format!("cannot {what}: {cause}"));
        let what = format!("listen to NFLOG group {PROBE_GROUP}");
        let log = nflog::listen(PROBE_GROUP).map_err(|cause| failed(&what, cause))?;
        let sender = Sender::open().map_err(|cause| failed("open a packet socket", cause))?;
        Ok(Self(tokio::spawn(serve(log, sender))))
    }

    pub fn is_running(&self) -> bool {
        !self.0.is_finished()
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The socket's buffer is the queue: what does not fit is lost, until the segment is sent again.
async fn serve(log: TokioSocket, mut sender: Sender) -> io::Result<()> {
    loop {
        let (datagram, _) = log.recv_from_full().await?;
        read_datagram(&datagram, |message| _ = sender.answer(message))?;
        tokio::task::yield_now().await;
    }
}

struct Sender {
    socket: OwnedFd,
    /// By index. `None` for a device that is no guest's.
    devices: BTreeMap<usize, Option<LinkAddr>>,
}

impl Sender {
    fn open() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        // Without a protocol, it receives nothing.
        let socket = socket::socket(AddressFamily::Packet, SockType::Raw, flags, None)?;
        let devices = BTreeMap::new();
        Ok(Self { socket, devices })
    }

    fn answer(&mut self, message: &[u8]) -> Option<usize> {
        let packet = Logged::read(message)?;
        let probe = probe_for(&packet.frame()?)?;
        let device = self.device(packet.bridge_port()? as usize)?;
        socket::sendto(self.socket.as_raw_fd(), &probe, &device, MsgFlags::empty()).ok()
    }

    fn device(&mut self, index: usize) -> Option<LinkAddr> {
        if !self.devices.contains_key(&index) {
            let links = getifaddrs().ok()?.filter_map(|found| {
                let link = *found.address?.as_link_addr()?;
                let is_guests = DEVICE_PREFIXES
                    .iter()
                    .any(|it| found.interface_name.starts_with(it));
                Some((link.ifindex(), is_guests.then_some(link)))
            });
            self.devices = links.collect();
        }
        *self.devices.entry(index).or_default()
    }
}
