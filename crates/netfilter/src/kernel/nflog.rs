//! The packets that rules copy to an NFLOG group.

use std::io;

use netlink_packet_core::NLM_F_ACK;
use netlink_sys::protocols::NETLINK_NETFILTER;
use netlink_sys::{AsyncSocket, TokioSocket};

use super::netlink::{NETFILTER_HEADER, attribute, find, fixed, receive, request};

// The numbers are those of linux/netfilter/nfnetlink_log.h.
const NFULNL_MSG_CONFIG: u16 = 0x401;
const NFULA_CFG_CMD: u16 = 1;
const NFULA_CFG_MODE: u16 = 2;
const NFULA_CFG_QTHRESH: u16 = 5;
const NFULNL_CFG_CMD_BIND: u8 = 1;
const NFULNL_COPY_PACKET: u8 = 2;
const NFULA_IFINDEX_PHYSOUTDEV: u16 = 7;
const NFULA_PAYLOAD: u16 = 9;
const NFULA_PREFIX: u16 = 10;
const NFULA_HWHEADER: u16 = 16;

/// Room for the longest IPv4 and TCP headers.
const COPIED_BYTES: u8 = 128;

/// What does not fit the socket's buffer is lost.
pub(super) fn listen(group: u16) -> io::Result<TokioSocket> {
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
    let message = request(NFULNL_MSG_CONFIG, NLM_F_ACK, 0, group, &settings.concat());
    socket.send(&message, 0)?;
    // A refusal is there by now. Packets can come only if there is none.
    receive(socket, |_| ())?;
    Ok(log)
}

/// One packet's attributes.
pub(super) struct Logged<'a>(&'a [u8]);

impl<'a> Logged<'a> {
    pub fn read(message: &'a [u8]) -> Option<Self> {
        message.get(NETFILTER_HEADER..).map(Self)
    }

    pub fn frame(&self) -> Option<Vec<u8>> {
        Some([find(self.0, NFULA_HWHEADER)?, find(self.0, NFULA_PAYLOAD)?].concat())
    }

    /// The index of the bridge port that it was to leave by.
    pub fn bridge_port(&self) -> Option<u32> {
        fixed(self.0, NFULA_IFINDEX_PHYSOUTDEV).map(u32::from_be_bytes)
    }

    pub fn prefix(&self) -> Option<&str> {
        let text = str::from_utf8(find(self.0, NFULA_PREFIX)?).ok()?;
        Some(text.trim_end_matches('\0'))
    }
}
