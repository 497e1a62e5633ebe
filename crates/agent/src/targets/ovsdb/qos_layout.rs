//! QoS and Queue rows as the stock agent writes them, so that either agent knows the other's.

use model::{Limit, PortId, Uuid};
use ovsdb::{Map, Qos, Queue};
use plan::Guarantee;

const LIMIT: &str = "bandwidth_limit";
const GUARANTEE: &str = "minimum_bandwidth";
const POLICER: &str = "egress-policer";
/// In bits a second: the most that fits 32 bits of bytes. Without a ceiling, OVS takes the link's
/// speed, or 100 Mbit/s if it cannot tell.
const UNLIMITED: u64 = (1 << 35) - 1;
const DPDK_TYPES: [&str; 3] = ["dpdk", "dpdkvhostuser", "dpdkvhostuserclient"];

fn map<const N: usize>(pairs: [(&str, &dyn ToString); N]) -> Map {
    let owned = |(key, value): (&str, &dyn ToString)| (key.to_owned(), value.to_string());
    pairs.map(owned).into()
}

fn bits(kilobits: impl Into<u32>) -> u64 {
    u64::from(kilobits.into()) * 1000
}

/// In kilobits. TCP cannot reach a policer's rate without a burst of nearly a second.
pub fn policer_burst(limit: Limit) -> u32 {
    let rate = limit.rate.get();
    limit.burst.map_or(rate - rate.div_ceil(5), u32::from)
}

/// What limits the traffic to a port: a row, and its queue 0 if it needs one.
pub fn limit(port: &str, interface_type: &str, limit: Limit) -> (Qos, Option<Queue>) {
    if DPDK_TYPES.contains(&interface_type) {
        let (rate, burst) = (bits(limit.rate) / 8, bits(policer_burst(limit)) / 8);
        let policer = Qos {
            kind: POLICER.into(),
            other_config: map([("cir", &rate), ("cbs", &burst)]),
            external_ids: map([("id", &port)]),
            ..Qos::default()
        };
        return (policer, None);
    }
    let burst = limit.burst.map_or(0, bits);
    let queue = Queue {
        other_config: map([("max-rate", &bits(limit.rate)), ("burst", &burst)]),
        external_ids: map([("port", &port), ("type", &LIMIT), ("queue-num", &0)]),
    };
    (htb(port, LIMIT), Some(queue))
}

/// The row that all uplinks share. Its `id` means nothing, so that of the one `found` is kept.
pub fn uplink(found: Option<&Qos>) -> Qos {
    let id = found.and_then(|found| found.external_ids.get("id").cloned());
    htb(&id.unwrap_or_else(|| Uuid::nil().to_string()), GUARANTEE)
}

pub fn guarantee(guarantee: &Guarantee) -> Queue {
    let Guarantee { port, queue, .. } = guarantee;
    let rate = bits(guarantee.kbps);
    Queue {
        other_config: map([("min-rate", &rate), ("max-rate", &UNLIMITED)]),
        external_ids: map([("port", port), ("type", &GUARANTEE), ("queue-num", queue)]),
    }
}

fn htb(id: &str, purpose: &str) -> Qos {
    Qos {
        kind: "linux-htb".into(),
        other_config: map([("max-rate", &UNLIMITED)]),
        external_ids: map([("id", &id), ("_type", &purpose)]),
        ..Qos::default()
    }
}

fn has(ids: &Map, key: &str, value: &str) -> bool {
    ids.get(key).is_some_and(|found| found == value)
}

pub fn is_limit(qos: &Qos) -> bool {
    has(&qos.external_ids, "_type", LIMIT)
        || (qos.kind == POLICER && qos.external_ids.keys().eq(["id"]))
}

pub fn is_limit_of(qos: &Qos, port: &str) -> bool {
    is_limit(qos) && has(&qos.external_ids, "id", port)
}

pub fn is_uplink(qos: &Qos) -> bool {
    has(&qos.external_ids, "_type", GUARANTEE)
}

pub fn is_an_agents(queue: &Queue) -> bool {
    let ids = &queue.external_ids;
    ids.contains_key("queue-num") && (has(ids, "type", LIMIT) || has(ids, "type", GUARANTEE))
}

/// The port that an agent's queue serves: its name for a limit, and its id for a guarantee.
pub fn user(queue: &Queue) -> Option<&String> {
    if is_an_agents(queue) {
        queue.external_ids.get("port")
    } else {
        None
    }
}

pub fn guaranteed_port(queue: &Queue) -> Option<PortId> {
    user(queue)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;

    fn kilobits(rate: u32, burst: u32) -> Limit {
        Limit {
            rate: NonZeroU32::new(rate).unwrap(),
            burst: NonZeroU32::new(burst),
        }
    }

    #[test]
    fn the_default_burst_is_four_fifths_rounded_down() {
        let bursts = [(1001, 0), (1001, 7), (u32::MAX, 0)]
            .map(|(rate, burst)| policer_burst(kilobits(rate, burst)));
        assert_eq!(bursts, [800, 7, 3_435_973_836]);
    }

    #[test]
    fn a_vhost_user_port_gets_a_policer_in_bytes() {
        let (qos, queue) = limit("vhu1", "dpdkvhostuserclient", kilobits(8000, 0));
        assert_eq!((qos.kind.as_str(), queue), ("egress-policer", None));
        let bytes = map([("cir", &1_000_000), ("cbs", &800_000)]);
        assert_eq!(qos.other_config, bytes);
        assert!(is_limit_of(&qos, "vhu1") && !is_limit_of(&qos, "vhu2"));
    }
}
