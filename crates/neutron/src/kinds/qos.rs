//! QoS policies, and which one applies to a port.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use model::{Known, Limit, Network, Port, QosPolicy};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::kind::{Kind, PublishedBy, SavedAs};

const BANDWIDTH_RULE: &str = "QosBandwidthLimitRule";
const PACKET_RULE: &str = "QosPacketRateLimitRule";
const DSCP_RULE: &str = "QosDscpMarkingRule";
const MINIMUM_RULE: &str = "QosMinimumBandwidthRule";

#[derive(Deserialize)]
struct WirePolicy {
    rules: Vec<WireRule>,
}

#[derive(Deserialize)]
struct WireRule {
    #[serde(rename = "versioned_object.name")]
    name: String,
    #[serde(rename = "versioned_object.data")]
    data: Value,
}

impl WireRule {
    fn number(&self, field: &str) -> Result<Option<u32>, String> {
        Option::deserialize(&self.data[field])
            .map_err(|error| format!("{field} of a QoS rule: {error}"))
    }

    fn positive(&self, field: &str) -> Result<Option<NonZeroU32>, String> {
        Ok(self.number(field)?.and_then(NonZeroU32::new))
    }

    fn limit(&self, rate: &str, burst: &str) -> Result<Option<Limit>, String> {
        let burst = self.positive(burst)?;
        Ok(self.positive(rate)?.map(|rate| Limit { rate, burst }))
    }

    fn is_egress(&self) -> Result<bool, String> {
        match &self.data["direction"] {
            direction if direction == "egress" => Ok(true),
            direction if direction == "ingress" => Ok(false),
            other => Err(format!("a QoS rule has the direction {other}")),
        }
    }
}

impl TryFrom<WirePolicy> for QosPolicy {
    type Error = String;

    fn try_from(wire: WirePolicy) -> Result<Self, String> {
        let mut policy = Self::default();
        for rule in wire.rules {
            match rule.name.as_str() {
                BANDWIDTH_RULE => {
                    let limit = rule.limit("max_kbps", "max_burst_kbps")?;
                    if rule.is_egress()? {
                        policy.egress_bandwidth = limit;
                    } else {
                        policy.ingress_bandwidth = limit;
                    }
                }
                PACKET_RULE => {
                    let limit = rule.limit("max_kpps", "max_burst_kpps")?;
                    if rule.is_egress()? {
                        policy.egress_packets = limit;
                    } else {
                        policy.ingress_packets = limit;
                    }
                }
                DSCP_RULE => match rule.number("dscp_mark")? {
                    Some(mark @ ..64) => policy.dscp = Some(mark as u8),
                    _ => return Err("a QoS rule's dscp_mark is not from 0 to 63".into()),
                },
                MINIMUM_RULE if rule.is_egress()? => {
                    policy.minimum_bandwidth = rule.positive("min_kbps")?;
                }
                // The other minimums are kept by Placement alone.
                _ => {}
            }
        }
        Ok(policy)
    }
}

impl Kind for QosPolicy {
    const NAME: &str = "QosPolicy";
    const MINORS: RangeInclusive<u16> = 10..=10;
    const EXTENSION: Option<&str> = Some("qos");
    const SAVED_AS: SavedAs = SavedAs::Map("qos_policies");
    const PUBLISHED_BY: PublishedBy = PublishedBy::Port;
    type Published = Self;

    fn decode(data: &RawValue) -> serde_json::Result<Self> {
        let policy = WirePolicy::deserialize(data)?;
        policy.try_into().map_err(serde::de::Error::custom)
    }

    fn encode(&self) -> Value {
        let mut rules = Vec::new();
        let mut add = |name, data| {
            rules.push(json!({"versioned_object.name": name, "versioned_object.data": data}));
        };
        for (way, bandwidth, packets) in [
            ("egress", self.egress_bandwidth, self.egress_packets),
            ("ingress", self.ingress_bandwidth, self.ingress_packets),
        ] {
            if let Some(Limit { rate, burst }) = bandwidth {
                let data = json!({"direction": way, "max_kbps": rate, "max_burst_kbps": burst});
                add(BANDWIDTH_RULE, data);
            }
            if let Some(Limit { rate, burst }) = packets {
                let data = json!({"direction": way, "max_kpps": rate, "max_burst_kpps": burst});
                add(PACKET_RULE, data);
            }
        }
        if let Some(mark) = self.dscp {
            add(DSCP_RULE, json!({"dscp_mark": mark}));
        }
        if let Some(kbps) = self.minimum_bandwidth {
            let data = json!({"direction": "egress", "min_kbps": kbps});
            add(MINIMUM_RULE, data);
        }
        json!({"rules": rules})
    }

    fn needed_by(port: &Port, network: Option<&Network>) -> Option<Vec<Uuid>> {
        let inherited = network?.qos_policy;
        let mut policy = port.qos_policy;
        if port.device_owner.inherits_network_qos() {
            policy = policy.or(inherited);
        }
        Some(Vec::from_iter(policy.map(Uuid::from)))
    }

    fn publish(mut policies: Vec<Known<Self>>) -> Known<Self> {
        match policies.pop() {
            // Only a policy that nothing uses can be deleted, so the port's change is on its way.
            None | Some(Known::Absent) => Known::Is(Self::default().into()),
            Some(rules) => rules,
        }
    }
}

#[cfg(test)]
mod tests;
