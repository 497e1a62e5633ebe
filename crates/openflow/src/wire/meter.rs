//! Meter changes and dumps.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use bytes::BufMut;

use super::Reader;
use super::message::{self, Xid, kind, multipart};
use crate::{InstalledMeter, Meter, MeterCounters, MeterId, MeterMod, MeterUnit};

const KILOBITS: u16 = 1;
const PACKETS: u16 = 2;
const HAS_BURST: u16 = 4;
const DROP_BAND: u16 = 1;
const BAND_LEN: u16 = 16;
const ALL_METERS: u32 = u32::MAX;

pub fn change(xid: Xid, change: MeterMod) -> Vec<u8> {
    let (command, meter) = match change {
        MeterMod::Add(_, meter) => (0, Some(meter)),
        MeterMod::Modify(_, meter) => (1, Some(meter)),
        MeterMod::Delete(_) => (2, None),
    };
    let mut body = Vec::new();
    body.put_u16(command);
    body.put_u16(meter.map_or(0, flags));
    body.put_u32(change.id().0);
    if let Some(meter) = meter {
        body.put_u16(DROP_BAND);
        body.put_u16(BAND_LEN);
        body.put_u32(meter.rate.get());
        body.put_u32(meter.burst.map_or(0, NonZeroU32::get));
        body.put_bytes(0, 4);
    }
    message::plain(kind::METER_MOD, xid, &body)
}

fn flags(meter: Meter) -> u16 {
    let unit = match meter.unit {
        MeterUnit::Kilobits => KILOBITS,
        MeterUnit::Packets => PACKETS,
    };
    unit | meter.burst.map_or(0, |_| HAS_BURST)
}

/// Only the statistics say whether a meter has flows.
pub fn dump_requests(xid: Xid) -> Vec<u8> {
    let mut all = Vec::new();
    all.put_u32(ALL_METERS);
    all.put_bytes(0, 4);
    [multipart::METERS, multipart::METER_STATISTICS]
        .map(|subject| message::multipart_request(xid, subject, &all))
        .concat()
}

/// The answers to [`dump_requests`], as they come.
#[derive(Default)]
pub struct Dump {
    meters: Vec<(MeterId, Option<Meter>)>,
    unused: BTreeSet<MeterId>,
    pub counters: Vec<MeterCounters>,
    finished: bool,
}

impl Dump {
    pub fn len(&self) -> usize {
        self.meters
            .len()
            .max(self.unused.len())
            .max(self.counters.len())
    }

    pub fn read_meters(&mut self, entries: &[u8], last: bool) -> Option<()> {
        let mut entries = Reader(entries);
        while !entries.is_empty() {
            let mut entry = entries.entry()?;
            let (flags, id) = (entry.u16()?, MeterId(entry.u32()?));
            self.meters.push((id, read_bands(flags, entry)));
        }
        self.finished = last;
        Some(())
    }

    pub fn read_statistics(&mut self, entries: &[u8]) -> Option<()> {
        let mut entries = Reader(entries);
        while !entries.is_empty() {
            let (id, len) = (MeterId(entries.u32()?), usize::from(entries.u16()?));
            let mut entry = Reader(entries.take(len.checked_sub(6)?)?);
            entry.skip(6)?;
            if entry.u32()? == 0 {
                self.unused.insert(id);
            }
            self.counters.extend(read_counters(id, entry));
        }
        Some(())
    }

    pub fn finish(self) -> Option<Vec<InstalledMeter>> {
        let meters = self.meters.into_iter().map(|(id, meter)| InstalledMeter {
            id,
            meter,
            in_use: !self.unused.contains(&id),
        });
        self.finished.then(|| meters.collect())
    }
}

fn read_counters(id: MeterId, mut rest: Reader) -> Option<MeterCounters> {
    let offered = rest.u64()?;
    // Its bytes and its age come before the first band.
    rest.skip(16)?;
    Some(MeterCounters {
        id,
        offered,
        dropped: rest.u64()?,
    })
}

fn read_bands(flags: u16, mut bands: Reader) -> Option<Meter> {
    let unit = match flags & (KILOBITS | PACKETS) {
        KILOBITS => MeterUnit::Kilobits,
        PACKETS => MeterUnit::Packets,
        _ => return None,
    };
    let (kind, band) = bands.block()?;
    let mut band = Reader(&band[4..]);
    let rate = NonZeroU32::new(band.u32()?)?;
    let mut burst = NonZeroU32::new(band.u32()?);
    if flags & HAS_BURST == 0 {
        // The userspace datapath reports the burst that it chose itself.
        burst = None;
    }
    let meter = Meter { unit, rate, burst };
    (kind == DROP_BAND && bands.is_empty()).then_some(meter)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_reply_causes_a_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            // Mostly zeros, so that lengths are often plausible.
            let len = rng.usize(..80);
            let bytes: Vec<_> = (0..len).map(|_| rng.u8(..40) * rng.u8(..2)).collect();
            let mut dump = Dump::default();
            dump.read_meters(&bytes, true);
            dump.read_statistics(&bytes);
            assert!(dump.len() <= bytes.len() / 8);
        }
    }
}
