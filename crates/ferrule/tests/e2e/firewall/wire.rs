//! Sends many marked frames over one network, and says which of them arrived.
//!
//! No time limit decides that a frame was dropped. Its sender follows it with ARP broadcasts,
//! which pass whatever the rules; once those have arrived, the frame is no longer under way.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Capture, Frame, Guest, Mac, Nic, wait_for, wait_until_within};

use super::packet::{Mark, mark, marks};

/// Few enough for the socket buffer of a port of the userspace datapath.
const FRAMES_AT_ONCE: usize = 40;
/// The switch reorders frames within a batch, and the second broadcast is in a later batch.
const BROADCASTS: usize = 2;
const NOBODY: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 254);
const FAULTS_SHOWN: usize = 25;
pub const TIME_TO_APPLY: Duration = Duration::from_secs(45);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expect {
    Pass,
    Drop,
    /// Some fragments may arrive, but not all.
    Incomplete,
}

impl From<bool> for Expect {
    fn from(passes: bool) -> Self {
        if passes { Self::Pass } else { Self::Drop }
    }
}

/// The frames of one packet, between two stations of a [`Wire`].
pub struct Probe {
    pub what: String,
    pub from: Mac,
    pub to: Mac,
    pub frames: Vec<Frame>,
    pub expect: Expect,
}

impl Probe {
    pub fn new(
        what: impl Into<String>,
        (from, to): (&Guest, &Guest),
        frames: impl Into<Vec<Frame>>,
        expect: impl Into<Expect>,
    ) -> Self {
        Self {
            what: what.into(),
            from: from.mac(),
            to: to.mac(),
            frames: frames.into(),
            expect: expect.into(),
        }
    }
}

struct Station {
    capture: Capture,
    ip: Ipv4Addr,
    vlan: Option<u16>,
    frames_read: usize,
    seen: HashSet<Mark>,
}

/// Stations are known by their MACs.
#[derive(Default)]
pub struct Wire(BTreeMap<Mac, Station>);

impl Wire {
    /// Waits until every guest hears every other.
    pub fn new<'a>(guests: impl IntoIterator<Item = &'a Guest>) -> Result<Self> {
        let mut wire = Self::default();
        for guest in guests {
            wire.add(&guest.nic(), (guest.mac(), guest.port().ipv4()?), None)?;
        }
        wire.drain()?;
        Ok(wire)
    }

    pub fn add(&mut self, nic: &Nic, address: (Mac, Ipv4Addr), vlan: Option<u16>) -> Result<()> {
        let station = Station {
            capture: nic.capture()?,
            ip: address.1,
            vlan,
            frames_read: 0,
            seen: HashSet::new(),
        };
        self.0.insert(address.0, station);
        Ok(())
    }

    /// Waits until nothing that any station has sent is under way.
    pub fn drain(&mut self) -> Result<()> {
        let all: BTreeSet<_> = self.0.keys().copied().collect();
        all.iter().try_for_each(|from| self.follow(*from, &all))
    }

    /// Sends each probe once. Those of one sender go in order.
    pub fn check(&mut self, probes: &[Probe]) -> Result<()> {
        for from in self.0.keys().copied().collect::<Vec<_>>() {
            let (mut receivers, mut under_way) = (BTreeSet::new(), 0);
            for probe in probes.iter().filter(|probe| probe.from == from) {
                for frame in &probe.frames {
                    self.station(from)?.send(frame)?;
                }
                receivers.insert(probe.to);
                under_way += probe.frames.len();
                // The userspace datapath can release one packet's fragments along another's way.
                if under_way >= FRAMES_AT_ONCE || probe.frames.len() > 1 {
                    self.follow(from, &std::mem::take(&mut receivers))?;
                    under_way = 0;
                }
            }
            self.follow(from, &receivers)?;
        }
        let mut faults = Vec::new();
        for probe in probes {
            self.station(probe.from)?;
            faults.extend(self.station(probe.to)?.fault(probe)?);
        }
        ensure!(
            faults.is_empty(),
            "{} of {} verdicts are wrong:\n{}",
            faults.len(),
            probes.len(),
            faults[..faults.len().min(FAULTS_SHOWN)].join("\n")
        );
        Ok(())
    }

    /// Sends each frame from its station, and waits until it has reached all that it will.
    pub fn spread(&mut self, frames: &[(Mac, Frame)]) -> Result<()> {
        let all: BTreeSet<_> = self.0.keys().copied().collect();
        for from in &all {
            let own: Vec<_> = frames.iter().filter(|(sender, _)| sender == from).collect();
            for batch in own.chunks(FRAMES_AT_ONCE) {
                for (_, frame) in batch {
                    self.station(*from)?.send(frame)?;
                }
                self.follow(*from, &all)?;
            }
        }
        // A sender is not waited for, but may have got its own frames back.
        self.0.values_mut().try_for_each(Station::read)
    }

    /// For a frame that has been [spread](Self::spread).
    pub fn has_arrived(&mut self, at: Mac, mark: Mark) -> Result<bool> {
        Ok(self.station(at)?.seen.contains(&mark))
    }

    /// Waits for a change to take effect: until all probes get their verdicts in one go.
    pub fn check_soon(&mut self, what: &str, probes: impl Fn() -> Vec<Probe>) -> Result<()> {
        wait_until_within(what, TIME_TO_APPLY, || self.check(&probes()).map(|()| true))
    }

    fn follow(&mut self, from: Mac, receivers: &BTreeSet<Mac>) -> Result<()> {
        let receivers: Vec<_> = receivers.iter().filter(|to| **to != from).collect();
        for _ in 0..if receivers.is_empty() { 0 } else { BROADCASTS } {
            let mark = mark();
            let mut broadcast = Frame::arp_request(from, (from, self.station(from)?.ip), NOBODY);
            broadcast.0.extend(mark);
            wait_for(
                &format!("ARP from {from} to reach {receivers:02x?}"),
                || {
                    let mut everywhere = true;
                    for to in &receivers {
                        everywhere &= self.station(**to)?.has_seen(mark)?;
                    }
                    if !everywhere {
                        self.station(from)?.send(&broadcast)?;
                    }
                    Ok(everywhere.then_some(()))
                },
            )?;
        }
        Ok(())
    }

    fn station(&mut self, mac: Mac) -> Result<&mut Station> {
        let station = self.0.get_mut(&mac);
        station.with_context(|| format!("{mac} is not on the wire"))
    }
}

impl Station {
    fn send(&self, frame: &Frame) -> Result<()> {
        match self.vlan {
            Some(vlan) => self.capture.send(&frame.tagged(vlan)),
            None => self.capture.send(frame),
        }
    }

    fn read(&mut self) -> Result<()> {
        let frames = self.capture.frames()?;
        let new = frames[self.frames_read..].iter();
        let ours = new.filter(|frame| self.vlan.is_none() || frame.vlan() == self.vlan);
        self.seen.extend(ours.flat_map(marks));
        self.frames_read = frames.len();
        Ok(())
    }

    fn has_seen(&mut self, mark: Mark) -> Result<bool> {
        self.read()?;
        Ok(self.seen.contains(&mark))
    }

    fn fault(&mut self, probe: &Probe) -> Result<Option<String>> {
        let (mut sent, mut arrived) = (0, 0);
        for mark in probe.frames.iter().flat_map(marks) {
            sent += 1;
            arrived += usize::from(self.has_seen(mark)?);
        }
        ensure!(sent > 0, "{} has no mark", probe.what);
        let right = match probe.expect {
            Expect::Pass => arrived == sent,
            Expect::Drop => arrived == 0,
            Expect::Incomplete => arrived < sent,
        };
        let (what, expect) = (&probe.what, probe.expect);
        Ok((!right).then(|| format!("  {what}: expected {expect:?}, {arrived} of {sent} arrived")))
    }
}
