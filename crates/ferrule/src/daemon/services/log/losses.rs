//! Counts the events that the rate limits keep from the agent, by the counters of meters and rules.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use model::{PortId, Verdict};
use plan::BridgeId;

use super::{Cause, Shared, Tally, behind_iptables, logged};
use crate::daemon::inspection::Inspector;

const INTERVAL: Duration = Duration::from_secs(5);
/// A limit drops nothing before it has passed a burst, and the options allow none smaller.
const SMALLEST_BURST: u64 = 25;

/// When a port's latest events came.
#[derive(Default)]
pub(super) struct LastSecond(VecDeque<Instant>);

impl LastSecond {
    /// Notes an event, and returns whether there have now been `many` within a second.
    pub fn add(&mut self, now: Instant, many: u32) -> bool {
        let many = many as usize;
        self.0.push_back(now);
        let is_old = |time: &Instant| now - *time > Duration::from_secs(1);
        while self.0.len() > many || self.0.front().is_some_and(is_old) {
            self.0.pop_front();
        }
        self.0.len() == many
    }
}

/// One limit's counters.
struct Reading<K> {
    key: K,
    /// `None` while the port's logs are not known.
    port: Option<PortId>,
    verdict: Verdict,
    offered: u64,
    dropped: u64,
}

/// What each limit had been offered and had dropped. `None` before the first reading, since what
/// that shows may have been told by an earlier agent.
struct Counters<K>(Option<BTreeMap<K, (u64, u64)>>);

impl<K: Ord> Counters<K> {
    fn take(&mut self, readings: Vec<Reading<K>>, log: &Shared) {
        let mut now = BTreeMap::new();
        for it in readings {
            if let (Some(earlier), Some(port)) = (&self.0, it.port) {
                // Fewer packets than before mean that it was made anew.
                let earlier = earlier.get(&it.key).filter(|old| old.0 <= it.offered);
                let more = it.dropped.saturating_sub(earlier.map_or(0, |old| old.1));
                log.lose((port, it.verdict, Cause::RateLimit), more);
            }
            now.insert(it.key, (it.offered, it.dropped));
        }
        self.0 = Some(now);
    }
}

pub(super) async fn count(log: Arc<Shared>, inspector: Inspector) {
    let (mut meters, mut rules) = (Counters(None), Counters(None));
    let mut before = Tally::default();
    loop {
        log.table.wait_for(logged).await;
        let now = {
            let mut tally = log.tally();
            let lost = std::mem::take(&mut tally.lost);
            std::mem::replace(
                &mut *tally,
                Tally {
                    lost,
                    ..Tally::default()
                },
            )
        };
        // Reading costs the switch or the kernel some work, so only limits that may be biting are read.
        if (meters.0.is_none() || before.from_flows + now.from_flows >= SMALLEST_BURST)
            && let Ok(readings) = read_meters(&log, &inspector).await
        {
            meters.take(readings, &log);
        }
        let is_busy = before.iptables_was_busy || now.iptables_was_busy;
        let is_new = rules.0.is_none() && !log.table.all(behind_iptables).is_empty();
        if (is_new || is_busy)
            && let Ok(readings) = read_rules(&log, &inspector).await
        {
            rules.take(readings, &log);
        }
        before = now;
        log.losses_due.notify_one();
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn read_meters(log: &Shared, inspector: &Inspector) -> Result<Vec<Reading<u32>>, String> {
    let switch = inspector.switch(BridgeId::Integration).await?;
    let meters = switch.count_meters().await.map_err(|it| it.to_string())?;
    let readings = meters.into_iter().filter_map(|meter| {
        let (ofport, verdict) = plan::logged_by(meter.id)?;
        Some(Reading {
            key: meter.id.0,
            port: log.table.find(ofport, logged).map(|it| it.id),
            verdict,
            offered: meter.offered,
            dropped: meter.dropped,
        })
    });
    Ok(readings.collect())
}

async fn read_rules(log: &Shared, inspector: &Inspector) -> Result<Vec<Reading<String>>, String> {
    let guests = inspector.iptables.guests().await?;
    let ports = BTreeMap::from_iter(log.table.all(behind_iptables).into_iter().map(|it| it.1));
    let readings = guests.into_iter().flat_map(|(tap, guest)| {
        let port = ports.get(&tap).map(|it| it.id);
        guest.logged.into_iter().map(move |count| Reading {
            key: count.rule,
            port,
            verdict: count.verdict,
            offered: count.matched,
            dropped: count.over_limit,
        })
    });
    Ok(readings.collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::services::log::{Log, tests::to_file};

    #[test]
    fn only_a_burst_within_a_second_could_reach_a_limit() {
        let first_busy = |gap_ms: u64| {
            let (mut events, start) = (LastSecond::default(), Instant::now());
            (1..=500).find(|&it| events.add(start + Duration::from_millis(it * gap_ms), 25))
        };
        assert_eq!([0, 40, 50].map(first_busy), [Some(25), Some(25), None]);
    }

    #[test]
    fn only_what_a_limit_drops_while_this_agent_runs_is_counted_and_once() {
        let log = Log::new(Default::default(), to_file("unused".as_ref()));
        let mut counters = Counters(None);
        for (offered, dropped, total) in [(90, 50, 0), (99, 57, 7), (99, 57, 7), (30, 5, 12)] {
            let reading = Reading {
                key: (),
                port: Some(PortId(Default::default())),
                verdict: Verdict::Drop,
                offered,
                dropped,
            };
            counters.take(vec![reading], &log.0);
            assert_eq!(log.0.tally().lost.values().sum::<u64>(), total);
        }
    }
}
