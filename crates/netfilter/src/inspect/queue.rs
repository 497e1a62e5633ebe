//! Dropped packets that wait to be fetched. A port that floods loses its own first.

use std::collections::{BTreeMap, VecDeque};

use super::DroppedPacket;
use crate::Device;

pub(crate) const MOST_QUEUED: usize = 512;

#[derive(Default)]
pub(crate) struct FairQueue {
    /// With the number of each one's arrival.
    by_guest: BTreeMap<Device, VecDeque<(u64, DroppedPacket)>>,
    arrivals: u64,
}

impl FairQueue {
    pub fn push(&mut self, packet: DroppedPacket) {
        self.arrivals += 1;
        let own = self.by_guest.entry(packet.guest).or_default();
        own.push_back((self.arrivals, packet));
        if self.arrivals > MOST_QUEUED as u64 {
            let longest = self.by_guest.values_mut().max_by_key(|it| it.len());
            longest.and_then(VecDeque::pop_front);
            self.by_guest.retain(|_, it| !it.is_empty());
        }
    }

    /// In the order of their arrival.
    pub fn take(&mut self) -> Vec<DroppedPacket> {
        let mut all = Vec::from_iter(std::mem::take(self).by_guest.into_values().flatten());
        all.sort_by_key(|it| it.0);
        all.into_iter().map(|it| it.1).collect()
    }
}
