//! What a port's QoS policy asks of OVSDB, and the meter ids that are recorded there.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use model::{Direction, Limit, PortId};
use openflow::{MeterId, MeterUnit, OfPort};

use crate::BridgeId;

/// The stock agent draws ids up to the number of meters that the datapath has room for, which is
/// at most 2^18.
const FIRST_OWN_METER: u32 = 1 << 24;
/// Beyond those of QoS.
pub const FIRST_PROBE_METER: u32 = 2 * FIRST_OWN_METER;
pub(crate) const FIRST_WATCH_METER: u32 = 3 * FIRST_OWN_METER;
pub(crate) const FIRST_SERVICE_METER: u32 = 6 * FIRST_OWN_METER;
pub(crate) const FIRST_LOG_METER: u32 = 16 * FIRST_OWN_METER;

#[derive(Clone, Debug, PartialEq)]
pub enum Shaping {
    /// The port's policy is not known yet, so its rows stay.
    AsFound(Option<PortId>),
    Limits(Box<PortLimits>),
}

/// Directions are the guest's, and limits are in kilobits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortLimits {
    pub egress: Option<Limit>,
    pub ingress: Option<Limit>,
    pub guarantee: Option<Guarantee>,
    /// The entries of `other_config` that name the port's meters.
    pub meter_keys: BTreeMap<String, String>,
}

/// A minimum bandwidth: a queue on the uplinks of a physical bridge.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Guarantee {
    pub port: PortId,
    pub bridge: BridgeId,
    pub queue: u32,
    pub kbps: NonZeroU32,
}

/// One of the four meters that a port can have.
#[derive(Clone, Copy)]
pub(crate) struct MeterSlot {
    pub unit: MeterUnit,
    pub direction: Direction,
}

impl MeterSlot {
    fn all() -> [Self; 4] {
        use {Direction::*, MeterUnit::*};
        [
            (Packets, Egress),
            (Packets, Ingress),
            (Kilobits, Egress),
            (Kilobits, Ingress),
        ]
        .map(|(unit, direction)| Self { unit, direction })
    }

    fn index(self) -> u8 {
        2 * u8::from(self.unit == MeterUnit::Kilobits)
            + u8::from(self.direction == Direction::Ingress)
    }

    pub fn key(self, port: PortId) -> String {
        let unit = match self.unit {
            MeterUnit::Packets => "pps",
            MeterUnit::Kilobits => "bps",
        };
        let direction = match self.direction {
            Direction::Egress => "egress",
            Direction::Ingress => "ingress",
        };
        format!("{unit}_{port}_{direction}")
    }
}

/// The meter ids that the stock agent drew for a port.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MeterIds([Option<NonZeroU32>; 4]);

impl MeterIds {
    /// Our own ids are not read back: they follow the ofport, which another port may have had.
    pub fn read(other_config: &BTreeMap<String, String>, port: PortId) -> Self {
        if !other_config.keys().any(|key| Self::is_key(key)) {
            return Self::default();
        }
        Self(MeterSlot::all().map(|slot| {
            let id: NonZeroU32 = other_config.get(&slot.key(port))?.parse().ok()?;
            (id.get() < FIRST_OWN_METER).then_some(id)
        }))
    }

    /// Whether this key of a port's `other_config` names a meter.
    pub fn is_key(key: &str) -> bool {
        matches!(key.split_once('_'), Some(("pps" | "bps", _)))
            && matches!(key.rsplit_once('_'), Some((_, "egress" | "ingress")))
    }

    pub(crate) fn id_for(self, slot: MeterSlot, ofport: OfPort) -> MeterId {
        let own = FIRST_OWN_METER + 4 * ofport.0 + u32::from(slot.index());
        MeterId(self.0[usize::from(slot.index())].map_or(own, NonZeroU32::get))
    }
}
