//! A steady stream of numbered datagrams, to show that nothing is lost while something happens.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use crate::guest::Guest;
use crate::wait::wait_for;

const INTERVAL: Duration = Duration::from_millis(5);
/// Five minutes' worth, at that interval. The receiver's buffer holds them all.
const MOST_DATAGRAMS: u32 = 60_000;
const BUFFER_BYTES: usize = 64 << 20;
const OPENING: u32 = u32::MAX;
const CLOSING: u32 = u32::MAX - 1;

/// 200 UDP datagrams a second from one guest to another, until finished or dropped.
pub struct Stream {
    sender: JoinHandle<u32>,
    sent: Arc<AtomicU32>,
    stop: mpsc::Sender<()>,
    ends: Ends,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StreamReport {
    pub sent: u32,
    /// The numbers, counted from 0, of the datagrams that never arrived.
    pub lost: Vec<u32>,
    pub duplicates: usize,
}

struct Ends {
    from: UdpSocket,
    to: UdpSocket,
}

impl Stream {
    /// Waits until the path works, and then starts counting.
    pub fn start(from: &Guest, to: &Guest) -> Result<Self> {
        Self::start_every(INTERVAL, from, to)
    }

    pub fn start_every(interval: Duration, from: &Guest, to: &Guest) -> Result<Self> {
        let bind = |guest: &Guest| guest.enter(|| Ok(UdpSocket::bind((guest.ip()?, 0))?));
        let ends = Ends {
            from: bind(from)?,
            to: bind(to)?,
        };
        setsockopt(&ends.to, sockopt::RcvBufForce, &BUFFER_BYTES)?;
        ends.to.set_nonblocking(true)?;
        ends.receive_until(OPENING, "the stream's path to work")?;

        let (socket, address) = (ends.from.try_clone()?, ends.to.local_addr()?);
        let (stop, stopped) = mpsc::channel();
        let sent = Arc::new(AtomicU32::new(0));
        let so_far = sent.clone();
        let sender = thread::spawn(move || {
            let mut sent = 0;
            while sent < MOST_DATAGRAMS {
                // A datagram that cannot be sent counts as lost.
                let _ = socket.send_to(&sent.to_be_bytes(), address);
                sent += 1;
                so_far.store(sent, Ordering::Relaxed);
                if stopped.recv_timeout(interval) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
            sent
        });
        Ok(Self {
            sender,
            sent,
            stop,
            ends,
        })
    }

    /// The number of the next datagram.
    pub fn position(&self) -> u32 {
        self.sent.load(Ordering::Relaxed)
    }

    /// Stops, and waits for what is under way. The path must work by now, or soon.
    pub fn finish(self) -> Result<StreamReport> {
        drop(self.stop);
        let sent = self
            .sender
            .join()
            .map_err(|_| anyhow!("the sender panicked"))?;
        ensure!(
            sent < MOST_DATAGRAMS,
            "the stream ran out before it was finished"
        );
        let mut numbers = self
            .ends
            .receive_until(CLOSING, "the stream's last datagram")?;
        numbers.retain(|number| *number < sent);
        let arrived: BTreeSet<_> = numbers.iter().copied().collect();
        Ok(StreamReport {
            sent,
            lost: (0..sent)
                .filter(|number| !arrived.contains(number))
                .collect(),
            duplicates: numbers.len() - arrived.len(),
        })
    }
}

impl StreamReport {
    pub fn ensure_no_loss(&self) -> Result<()> {
        ensure!(
            self.lost.is_empty(),
            "{} of {} datagrams were lost, between numbers {:?} and {:?}",
            self.lost.len(),
            self.sent,
            self.lost[0],
            self.lost[self.lost.len() - 1]
        );
        Ok(())
    }
}

impl Ends {
    /// Sends a marker until it arrives, and returns all numbers that have arrived.
    fn receive_until(&self, marker: u32, what: &str) -> Result<Vec<u32>> {
        let mut numbers = Vec::new();
        wait_for(what, || {
            let _ = self
                .from
                .send_to(&marker.to_be_bytes(), self.to.local_addr()?);
            let mut datagram = [0; 4];
            loop {
                match self.to.recv(&mut datagram) {
                    Ok(_) => numbers.push(u32::from_be_bytes(datagram)),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => return Err(error.into()),
                }
            }
            Ok(numbers.contains(&marker).then_some(()))
        })?;
        Ok(numbers)
    }
}
