//! QoS policies.

use std::num::NonZeroU32;

use crate::{PortId, Resource};

/// What a policy's rules ask of a host. Directions are the guest's. A rate of 0 is no rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QosPolicy {
    /// In kilobits.
    pub egress_bandwidth: Option<Limit>,
    pub ingress_bandwidth: Option<Limit>,
    /// In thousands of packets.
    pub egress_packets: Option<Limit>,
    pub ingress_packets: Option<Limit>,
    pub dscp: Option<u8>,
    /// In kilobits a second, for egress.
    pub minimum_bandwidth: Option<NonZeroU32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// Units a second.
    pub rate: NonZeroU32,
    pub burst: Option<NonZeroU32>,
}

/// The rules in effect on a port: those of its own policy, or else of its network's.
impl Resource for QosPolicy {
    type Id = PortId;
}
