//! Sends the probes that rules ask for by NFLOG, straight out of the bridge port that the refused
//! segment was for. So they meet neither iptables nor conntrack.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use netlink_packet_core::NLM_F_ACK;
use netlink_sys::protocols::NETLINK_NETFILTER;
use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{self, AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType};
use tokio::task::JoinHandle;

use super::netlink::{NETFILTER_HEADER, attribute, find, fixed, read_datagram, receive, request};
use crate::syntax::PROBE_GROUP;
use crate::{Error, probe_for};

// The numbers are those of linux/netfilter/nfnetlink_log.h.
const NFULNL_MSG_CONFIG: u16 = 0x401;
const NFULA_CFG_CMD: u16 = 1;
const NFULA_CFG_MODE: u16 = 2;
const NFULA_CFG_QTHRESH: u16 = 5;
const NFULNL_CFG_CMD_BIND: u8 = 1;
const NFULNL_COPY_PACKET: u8 = 2;
const NFULA_IFINDEX_PHYSOUTDEV: u16 = 7;
const NFULA_PAYLOAD: u16 = 9;
const NFULA_HWHEADER: u16 = 16;

/// Room for the longest IPv4 and TCP headers.
const COPIED_BYTES: u8 = 128;
/// No probe leaves by any other device.
const DEVICE_PREFIXES: [&str; 2] = ["tap", "qvb"];

/// Its task ends when this is dropped.
pub(super) struct Prober(JoinHandle<io::Result<()>>);

impl Prober {
    pub fn start() -> Result<Self, Error> {
        let failed = |what: &str, cause| Error::Unavailable(format!("cannot {what}: {cause}"));
        let what = format!("listen to NFLOG group {PROBE_GROUP}");
        let log = listen().map_err(|cause| failed(&what, cause))?;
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
fn listen() -> io::Result<TokioSocket> {
    let log = TokioSocket::new(NETLINK_NETFILTER)?;
    let socket = log.socket_ref();
    socket.set_no_enobufs(true)?;
    let settings = [
        attribute(NFULA_CFG_CMD, &[NFULNL_CFG_CMD_BIND]),
        attribute(
            NFULA_CFG_MODE,
            &[0, 0, 0, COPIED_BYTES, NFULNL_COPY_PACKET, 0],
        ),
        // The kernel would collect packets for a second.
        attribute(NFULA_CFG_QTHRESH, &1_u32.to_be_bytes()),
    ];
    socket.send(
        &request(
            NFULNL_MSG_CONFIG,
            NLM_F_ACK,
            0,
            PROBE_GROUP,
            &settings.concat(),
        ),
        0,
    )?;
    // A refusal is there by now. Packets can come only if there is none.
    receive(socket, |_| ())?;
    Ok(log)
}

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
        let packet = message.get(NETFILTER_HEADER..)?;
        let frame = [find(packet, NFULA_HWHEADER)?, find(packet, NFULA_PAYLOAD)?].concat();
        let probe = probe_for(&frame)?;
        let index = u32::from_be_bytes(fixed(packet, NFULA_IFINDEX_PHYSOUTDEV)?);
        let device = self.device(index as usize)?;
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
