//! Collects the packets that ports' rules drop, while someone follows them.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use netlink_sys::{AsyncSocketExt, TokioSocket};
use tokio::task::JoinHandle;

use super::netlink::read_datagram;
use super::nflog::{self, Logged};
use crate::inspect::copies::{GROUP, read_label};
use crate::inspect::queue::FairQueue;
use crate::{DroppedPacket, Error};

/// Its task ends when this is dropped.
pub(super) struct Follower {
    queue: Arc<Mutex<FairQueue>>,
    task: JoinHandle<io::Result<()>>,
}

impl Follower {
    pub fn start() -> Result<Self, Error> {
        let log = nflog::listen(GROUP).map_err(|cause| {
            Error::Unavailable(format!(
                "cannot listen to NFLOG group {GROUP} (module nfnetlink_log): {cause}"
            ))
        })?;
        let queue = Arc::default();
        let task = tokio::spawn(collect(log, Arc::clone(&queue)));
        Ok(Self { queue, task })
    }

    pub fn is_running(&self) -> bool {
        !self.task.is_finished()
    }

    pub fn take(&self) -> Vec<DroppedPacket> {
        (self.queue.lock().unwrap_or_else(PoisonError::into_inner)).take()
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn collect(log: TokioSocket, queue: Arc<Mutex<FairQueue>>) -> io::Result<()> {
    loop {
        let (datagram, _) = log.recv_from_full().await?;
        read_datagram(&datagram, |message| {
            if let Some(packet) = read(message) {
                (queue.lock().unwrap_or_else(PoisonError::into_inner)).push(packet);
            }
        })?;
        tokio::task::yield_now().await;
    }
}

fn read(message: &[u8]) -> Option<DroppedPacket> {
    let logged = Logged::read(message)?;
    let (guest, reason) = read_label(logged.prefix()?)?;
    Some(DroppedPacket {
        guest,
        reason,
        frame: logged.frame()?,
    })
}
