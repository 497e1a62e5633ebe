//! Hosts that have left a network's floods, and are kept in them for a moment.
//!
//! When a migrated trunk's subport is bound to its target, the server takes the source away before
//! it announces the target. The subport's frames go by the source until seconds after that.

use std::time::Duration;

use model::{FdbEntries, FdbEntry};

use crate::support::context::{StepContext, Timer};

const DELAY: Duration = Duration::from_secs(5);

/// Oldest first.
#[derive(Default)]
pub(super) struct LeavingHosts(Vec<Removal>);

struct Removal {
    due: Timer,
    floods: FdbEntries,
    /// What left with them, and has not been announced again.
    ports: Vec<FdbEntry>,
}

impl LeavingHosts {
    /// Returns what is to be removed at once.
    pub fn delay(&mut self, removal: &FdbEntries, cx: &mut StepContext) -> FdbEntries {
        let (floods, others) = (removal.entries.iter()).partition(|it| it.1 == FdbEntry::Flood);
        let [floods, others] = [floods, others].map(|entries| FdbEntries {
            entries,
            ..removal.clone()
        });
        if !floods.entries.is_empty() {
            self.0.push(Removal {
                due: cx.timer(DELAY),
                floods,
                ports: others.entries.iter().map(|it| it.1).collect(),
            });
        }
        others
    }

    /// The delay starts anew when a port that left is announced, however long the server took.
    pub fn came_back(&mut self, added: &FdbEntries, cx: &mut StepContext) {
        for Removal { due, floods, ports } in &mut self.0 {
            if (floods.network, &floods.segment_type) == (added.network, &added.segment_type) {
                floods.entries.retain(|it| !added.entries.contains(it));
                let before = ports.len();
                ports.retain(|port| added.entries.iter().all(|it| it.1 != *port));
                if ports.len() < before && !floods.entries.is_empty() {
                    *due = cx.timer(DELAY);
                }
            }
        }
    }

    pub fn take_due(&mut self, cx: &StepContext) -> Option<FdbEntries> {
        let place = self.0.iter().position(|it| it.due.has_expired(cx))?;
        Some(self.0.remove(place).floods)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use model::{MacAddr, NetworkId, SegmentType, Uuid};

    use super::*;

    fn port_on(host: u8, port: u8) -> FdbEntries {
        let unicast = FdbEntry::Unicast(MacAddr::new(2, 0, 0, 0, 0, port), [10, 0, 0, port].into());
        FdbEntries {
            network: NetworkId(Uuid::nil()),
            segment_type: SegmentType::Local,
            entries: [FdbEntry::Flood, unicast]
                .map(|it| ([192, 0, 2, host].into(), it))
                .into(),
        }
    }

    #[test]
    fn a_source_stays_for_the_whole_delay_after_its_own_port_is_announced() {
        for (announced, leaves_after) in [(1, 8), (2, 5)] {
            let (mut hosts, start) = (LeavingHosts::default(), Instant::now());
            let mut cx = StepContext::new(start, 0);
            hosts.delay(&port_on(1, 1), &mut cx);
            cx.now += Duration::from_secs(3);
            hosts.came_back(&port_on(2, announced), &mut cx);
            let left = (3..20).find(|&seconds| {
                cx.now = start + Duration::from_secs(seconds);
                hosts.take_due(&cx).is_some()
            });
            assert_eq!(left, Some(leaves_after));
        }
    }
}
