//! Conntrack zones, which keep guests with equal addresses apart. The raw table is their only
//! lasting record.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Device, Snapshot};

/// Lower zones are left to Open vSwitch, which numbers them by VLAN.
pub(crate) const LOWEST: u16 = 4097;

impl Snapshot {
    /// Lets ports return to their connections after the raw table was flushed.
    pub(crate) fn inherit_zones(&mut self, earlier: &Self) {
        let present = self.zones();
        let known = earlier
            .lost_zones
            .clone()
            .into_iter()
            .chain(earlier.zones());
        self.lost_zones = known.filter(|it| !present.contains_key(&it.0)).collect();
    }
}

pub(crate) struct Zones {
    of_device: BTreeMap<Device, u16>,
    used: BTreeSet<u16>,
}

impl Zones {
    pub fn read(snapshot: &Snapshot) -> Self {
        let mut of_device = snapshot.lost_zones.clone();
        of_device.extend(snapshot.zones());
        Self {
            used: of_device
                .values()
                .chain(&snapshot.occupied)
                .copied()
                .collect(),
            of_device,
        }
    }

    /// A new zone is the first from a hash of the device's name on that has no port and no
    /// connections. `None` if all are in use.
    pub fn assign(&mut self, device: Device) -> Option<u16> {
        if let Some(&zone) = self.of_device.get(&device) {
            return Some(zone);
        }
        let count = u32::from(u16::MAX - LOWEST) + 1;
        let offset = device
            .as_str()
            .bytes()
            .fold(0, |sum, byte| (sum * 257 + u32::from(byte)) % count);
        let first = LOWEST + u16::try_from(offset).ok()?;
        let zone = (first..=u16::MAX)
            .chain(LOWEST..first)
            .find(|zone| !self.used.contains(zone))?;
        self.used.insert(zone);
        self.of_device.insert(device, zone);
        Some(zone)
    }
}
