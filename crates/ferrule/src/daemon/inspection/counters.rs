//! Running totals of the switch's and iptables's counters, which restart whenever a flow or a chain
//! is written anew.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use model::{DropReason, PortId};

/// Counters are read only when someone asks, so growth is recent for this long after it is first seen.
const RECENT: Duration = Duration::from_secs(90);
/// A tunnel is silent once it has taken this many frames, over this long, with none coming back.
const UNANSWERED_FRAMES: u64 = 5;
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    Flows,
    Iptables,
}

#[derive(Default)]
pub(super) struct Counters {
    drops: BTreeMap<(PortId, DropReason), Drops>,
    /// Of ports that have gone too.
    pub totals: BTreeMap<DropReason, u64>,
    read_at: BTreeMap<Origin, Instant>,
    tunnels: BTreeMap<String, Tunnel>,
}

#[derive(Default)]
struct Drops {
    last_read: BTreeMap<Origin, u64>,
    total: u64,
    grew_by: Option<Instant>,
}

struct Tunnel {
    peer: IpAddr,
    received: u64,
    /// What had been sent when something last came.
    answered: u64,
    /// When too much was first seen to have been sent since.
    unanswered_since: Option<Instant>,
}

/// A tunnel port's name, its far end, and the frames that it has sent and received.
pub(super) type TunnelReading = (String, IpAddr, [u64; 2]);

impl Counters {
    pub fn age(&self, origin: Origin, now: Instant) -> Duration {
        (self.read_at.get(&origin)).map_or(Duration::MAX, |&then| now - then)
    }

    pub fn note_drops(
        &mut self,
        origin: Origin,
        readings: impl Iterator<Item = (PortId, DropReason, u64)>,
        now: Instant,
    ) {
        self.read_at.insert(origin, now);
        let mut readings: BTreeMap<_, _> = readings
            .filter(|it| it.2 > 0)
            .map(|(port, reason, count)| ((port, reason), count))
            .collect();
        for &key in readings.keys() {
            self.drops.entry(key).or_default();
        }
        for (key, drops) in &mut self.drops {
            let count = readings.remove(key).unwrap_or_default();
            let last = drops.last_read.insert(origin, count).unwrap_or_default();
            let growth = count.checked_sub(last).unwrap_or(count);
            if growth > 0 {
                drops.total += growth;
                drops.grew_by = Some(now);
                *self.totals.entry(key.1).or_default() += growth;
            }
        }
    }

    pub fn keep_ports(&mut self, is_here: impl Fn(PortId) -> bool) {
        self.drops.retain(|(port, _), _| is_here(*port));
    }

    pub fn drops(&self) -> impl Iterator<Item = (PortId, DropReason, u64)> {
        (self.drops.iter()).map(|(&(port, reason), drops)| (port, reason, drops.total))
    }

    /// How many in all, and whether any lately.
    pub fn drops_of(&self, port: PortId, reason: DropReason, now: Instant) -> (u64, bool) {
        self.drops.get(&(port, reason)).map_or((0, false), |drops| {
            (
                drops.total,
                drops.grew_by.is_some_and(|it| now - it < RECENT),
            )
        })
    }

    pub fn note_tunnels(&mut self, readings: impl Iterator<Item = TunnelReading>, now: Instant) {
        let mut before = std::mem::take(&mut self.tunnels);
        for (name, peer, [sent, received]) in readings {
            let same = before
                .remove(&name)
                .filter(|it| it.received == received && it.answered <= sent);
            let mut tunnel = same.unwrap_or(Tunnel {
                peer,
                received,
                answered: if received == 0 { 0 } else { sent },
                unanswered_since: None,
            });
            if sent - tunnel.answered >= UNANSWERED_FRAMES {
                tunnel.unanswered_since.get_or_insert(now);
            }
            self.tunnels.insert(name, tunnel);
        }
    }

    pub fn silent_tunnels(&self, now: Instant) -> Vec<IpAddr> {
        let is_silent = |it: &&Tunnel| {
            it.unanswered_since
                .is_some_and(|since| now - since >= SILENCE)
        };
        self.tunnels
            .values()
            .filter(is_silent)
            .map(|it| it.peer)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_outlasts_a_counter_that_restarts_and_a_port_that_goes() {
        let (mut counters, start) = (Counters::default(), Instant::now());
        let (port, reason) = (PortId(model::Uuid::nil()), DropReason::EgressRule);
        let at = |seconds| start + Duration::from_secs(seconds);
        for (seconds, count) in [(1, 5), (2, 7), (3, 1), (4, 0), (5, 2)] {
            let reading = [(port, reason, count)].into_iter();
            counters.note_drops(Origin::Flows, reading, at(seconds));
            counters.note_drops(Origin::Iptables, [].into_iter(), at(seconds));
        }
        assert_eq!(counters.drops_of(port, reason, at(6)), (10, true));
        assert_eq!(counters.drops_of(port, reason, at(200)), (10, false));
        counters.keep_ports(|_| false);
        assert_eq!(
            (counters.drops().count(), counters.totals[&reason]),
            (0, 10)
        );
    }

    #[test]
    fn a_tunnel_is_silent_only_while_it_is_sent_to_in_vain() {
        let (mut counters, start) = (Counters::default(), Instant::now());
        let peer = IpAddr::from([192, 0, 2, 1]);
        for (seconds, frames, is_silent) in [
            (0, [90, 80], false),
            (30, [90, 80], false),
            (60, [99, 80], false),
            (90, [99, 80], true),
            (120, [200, 81], false),
        ] {
            let now = start + Duration::from_secs(seconds);
            counters.note_tunnels([("vxlan".into(), peer, frames)].into_iter(), now);
            assert_eq!(
                !counters.silent_tunnels(now).is_empty(),
                is_silent,
                "{seconds}"
            );
        }
    }
}
