//! Meters, which drop what exceeds a rate.

use std::fmt;
use std::num::NonZeroU32;

/// From 1 to [`MeterId::HIGHEST`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MeterId(pub u32);

impl MeterId {
    /// Above it are the switch's own meters, and the id that stands for all.
    pub const HIGHEST: Self = Self(0xffff_0000);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MeterUnit {
    Kilobits,
    Packets,
}

/// A token bucket with one band, which drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meter {
    pub unit: MeterUnit,
    /// Units a second.
    pub rate: NonZeroU32,
    /// The bucket's size in units. Without it, OVS takes a second's worth.
    pub burst: Option<NonZeroU32>,
}

/// A meter as the switch reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstalledMeter {
    pub id: MeterId,
    /// `None` if it has bands that [`Meter`] cannot describe.
    pub meter: Option<Meter>,
    /// Whether a flow uses it, or the switch would not say.
    pub in_use: bool,
}

/// A meter's packets since it was added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MeterCounters {
    pub id: MeterId,
    pub offered: u64,
    pub dropped: u64,
}

/// No bundle can hold these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MeterMod {
    Add(MeterId, Meter),
    /// Keeps the meter's flows, and fills its bucket.
    Modify(MeterId, Meter),
    /// Deletes every flow that uses the meter, too.
    Delete(MeterId),
}

impl MeterMod {
    pub fn id(self) -> MeterId {
        match self {
            Self::Add(id, _) | Self::Modify(id, _) | Self::Delete(id) => id,
        }
    }
}

impl fmt::Display for MeterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// As `ovs-ofctl add-meter` takes it, after `meter=ID,`.
impl fmt::Display for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = match self.unit {
            MeterUnit::Kilobits => "kbps",
            MeterUnit::Packets => "pktps",
        };
        let rate = self.rate;
        match self.burst {
            None => write!(f, "{unit},bands=type=drop,rate={rate}"),
            Some(burst) => write!(
                f,
                "{unit},burst,bands=type=drop,rate={rate},burst_size={burst}"
            ),
        }
    }
}
