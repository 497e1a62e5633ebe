//! Measuring a rate: a guest offers several times the limit, and another counts what arrives.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{Guest, wait_for, wait_until};

/// Long enough to use up the burst.
const WARM_UP: Duration = Duration::from_millis(500);
const WINDOW: Duration = Duration::from_secs(1);
const OVERLOAD: f64 = 4.0;
/// A sender that falls behind must still empty the receiver's buffer.
const BATCH: f64 = 32.0;
/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 42;

/// In frames of one size.
#[derive(Clone, Copy)]
pub struct Rate {
    per_second: f64,
    burst: f64,
    frame_bytes: usize,
}

impl Rate {
    pub fn kilobits(rate: u32, burst: u32) -> Self {
        Self {
            per_second: f64::from(rate) / 8.0,
            burst: f64::from(burst) / 8.0,
            frame_bytes: 1000,
        }
    }

    pub fn packets(rate: u32, burst: u32) -> Self {
        Self {
            per_second: rate.into(),
            burst: burst.into(),
            frame_bytes: 64,
        }
    }

    /// A busy machine can only slow a flood down. So no flood may ever exceed the limit, and one
    /// must come close to it.
    pub fn is_kept(self, what: &str, from: &Guest, to: &Guest) -> Result<()> {
        wait_for(&format!("{what} to reach its limit"), || {
            let Arrivals {
                total,
                seconds,
                steady,
            } = self.flood(from, to)?;
            let (limit, share) = (self.per_second, steady / self.per_second);
            eprintln!("{what}: {steady:.0} frames a second, of a limit of {limit:.0}");
            // A queue's bucket holds a frame more than it was asked to.
            let allowed = (self.burst + 3.0 + limit * seconds) * 1.02;
            ensure!(
                total <= allowed,
                "{what}: {total} frames came, not {allowed:.0}"
            );
            Ok((0.9..1.1).contains(&share).then_some(()))
        })
    }

    pub fn is_exceeded(self, what: &str, from: &Guest, to: &Guest) -> Result<()> {
        wait_until(&format!("{what} to exceed the limit"), || {
            let Arrivals { total, seconds, .. } = self.flood(from, to)?;
            Ok(total > 2.0 * (self.burst + self.per_second * seconds))
        })
    }

    fn flood(self, from: &Guest, to: &Guest) -> Result<Arrivals> {
        // A limit drops ARP too.
        from.set_neighbour(to.ip()?, to.mac())?;
        let bind = |guest: &Guest| guest.enter(|| Ok(UdpSocket::bind((guest.ip()?, 0))?));
        let (sender, receiver) = (bind(from)?, bind(to)?);
        receiver.set_nonblocking(true)?;
        let (payload, address) = (vec![0; self.frame_bytes - HEADERS], receiver.local_addr()?);

        let start = Instant::now();
        let (mut sent, mut total, mut warm) = (0.0, 0.0, None);
        while start.elapsed() < WARM_UP + WINDOW {
            let due = OVERLOAD * self.per_second * start.elapsed().as_secs_f64();
            let batch_end = due.min(sent + BATCH);
            while sent < batch_end {
                sender.send_to(&payload, address)?;
                sent += 1.0;
            }
            if sent >= due {
                sleep(Duration::from_millis(2));
            }
            while receiver.recv(&mut [0]).is_ok() {
                total += 1.0;
            }
            if warm.is_none() && start.elapsed() > WARM_UP {
                warm = Some((total, Instant::now()));
            }
        }
        let steady = warm.map(|(before, since)| (total - before) / since.elapsed().as_secs_f64());
        Ok(Arrivals {
            total,
            seconds: start.elapsed().as_secs_f64(),
            steady: steady.unwrap_or_default(),
        })
    }
}

struct Arrivals {
    total: f64,
    seconds: f64,
    /// Frames a second, after the warm-up.
    steady: f64,
}
