//! The moment at which one guest first reaches another, or no longer does.

use std::collections::HashSet;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use lab::{Frame, Guest, PATIENCE};

use crate::meter::LONGEST_WAIT;

const INTERVAL: Duration = Duration::from_millis(1);
/// For so long before the change, nothing may arrive.
const CONTROL: Duration = Duration::from_millis(30);
/// Of the datagrams sent, so many are looked at: the very last may still be under way.
const RECENT: u32 = 20;

/// Sends datagrams to `port` while `change` is made. Returns the time from the moment that
/// `change` gives to the first arrival. Each round needs a new port, or conntrack would know it.
pub fn first_packet(
    (from, to): (&Guest, &Guest),
    port: u16,
    change: impl FnOnce() -> Result<Instant>,
) -> Result<Duration> {
    let end = |guest: &Guest| anyhow::Ok((guest.mac(), guest.port().ipv4()?));
    let frame = Frame::udp(end(from)?, end(to)?, port, b"are you there yet?");
    let (sender, mut receiver) = (from.nic().capture()?, to.nic().capture()?);
    // Not scoped, so that a change that fails is not kept waiting for a packet.
    let prober = thread::spawn(move || {
        let start = Instant::now();
        while !receiver.frames()?.iter().any(|it| it.carries(&frame)) {
            ensure!(start.elapsed() < LONGEST_WAIT, "no packet arrived");
            sender.send(&frame)?;
            // A long wait needs less precision, and must leave the processor to the agent.
            sleep(INTERVAL.max(start.elapsed() / 500));
        }
        Ok(Instant::now())
    });
    sleep(CONTROL);
    let changed = change()?;
    let arrived = prober
        .join()
        .map_err(|_| anyhow!("the prober panicked"))??;
    ensure!(arrived > changed, "a packet arrived before the change");
    Ok(arrived - changed)
}

/// Sends datagrams to two ports in turn. Returns the time from the start of `change` until one to
/// `old` is lost between two to `new` that arrive.
pub fn one_for_another(
    (from, to): (&Guest, &Guest),
    (old, new): (u16, u16),
    change: impl FnOnce() -> Result<()>,
) -> Result<Duration> {
    let end = |guest: &Guest| anyhow::Ok((guest.mac(), guest.port().ipv4()?));
    let ends = (end(from)?, end(to)?);
    let frame = |port, number: u32| Frame::udp(ends.0, ends.1, port, &number.to_be_bytes());
    let (sender, mut receiver) = (from.nic().capture()?, to.nic().capture()?);
    let (start, mut arrived, mut read) = (from_start(change)?, HashSet::new(), 0);
    let mut sent = 0;
    loop {
        ensure!(start.elapsed() < PATIENCE, "the change never took effect");
        for port in [new, old] {
            sender.send(&frame(port, sent))?;
        }
        sent += 1;
        sleep(INTERVAL.max(start.elapsed() / 500));
        let frames = receiver.frames()?;
        arrived.extend(frames[read..].iter().map(|frame| frame.0.clone()));
        read = frames.len();
        let has = |port, number| arrived.contains(&frame(port, number).0);
        let mut recent = sent.saturating_sub(RECENT)..sent;
        if recent.any(|number| has(new, number) && has(new, number + 1) && !has(old, number)) {
            return Ok(start.elapsed());
        }
    }
}

/// For a change whose time counts from its start.
pub fn from_start<T>(change: impl FnOnce() -> Result<T>) -> Result<Instant> {
    let start = Instant::now();
    change().map(|_| start)
}
