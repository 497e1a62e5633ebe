//! Fetches the packets that the `log` extension's rules copy.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket};
use nix::sys::socket::{setsockopt, sockopt};

use super::Client;
use super::netlink::{read_datagram, receive};
use super::nflog::{self, Logged};
use super::protocol::{Answer, Question};
use crate::logging::{GROUP, read_label};
use crate::{Error, LoggedPacket};

/// The socket is the queue. This holds the bursts of some hundred ports.
const BUFFER_BYTES: usize = 4 << 20;
const MOST_AT_ONCE: usize = 256;
/// A helper learns between two questions that its agent has gone, and frees the group.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// It has a helper of its own, if it needs one, which ends when this is dropped.
pub struct Collector(Client);

impl Collector {
    /// `helper_command` is as for [`Client::new`].
    pub fn new(helper_command: Vec<OsString>) -> Self {
        Self(Client::for_questions(helper_command))
    }

    /// Waits a little for the first packet.
    pub async fn packets(&mut self) -> Result<Vec<LoggedPacket>, Error> {
        match self.0.ask(Question::LoggedPackets).await? {
            Answer::Logged(packets) => Ok(packets),
            _ => Err(Error::Unavailable("the helper sent no packets".into())),
        }
    }
}

/// The end that has the rights.
#[derive(Default)]
pub(super) struct Listener(Option<TokioSocket>);

impl Listener {
    pub async fn packets(&mut self) -> Result<Vec<LoggedPacket>, Error> {
        self.take().await.map_err(|cause| {
            Error::Unavailable(format!(
                "cannot listen to NFLOG group {GROUP} (module nfnetlink_log): {cause}"
            ))
        })
    }

    async fn take(&mut self) -> io::Result<Vec<LoggedPacket>> {
        let log = self.0.take().map_or_else(listen, Ok)?;
        let mut packets = Vec::new();
        if let Ok(first) = tokio::time::timeout(LONGEST_WAIT, log.recv_from_full()).await {
            let mut add = |message: &[u8]| packets.extend(read(message));
            read_datagram(&first?.0, &mut add)?;
            for _ in 1..MOST_AT_ONCE {
                if receive(log.socket_ref(), &mut add).is_err() {
                    break;
                }
            }
        }
        self.0 = Some(log);
        Ok(packets)
    }
}

fn listen() -> io::Result<TokioSocket> {
    let log = nflog::listen(GROUP)?;
    // In a user namespace, only as much as the sysctl allows.
    setsockopt(log.socket_ref(), sockopt::RcvBufForce, &BUFFER_BYTES)
        .or_else(|_| setsockopt(log.socket_ref(), sockopt::RcvBuf, &BUFFER_BYTES))?;
    Ok(log)
}

fn read(message: &[u8]) -> Option<LoggedPacket> {
    let logged = Logged::read(message)?;
    let (guest, decision) = read_label(logged.prefix()?)?;
    Some(LoggedPacket {
        guest,
        decision,
        frame: logged.frame()?,
    })
}
