//! Conntrack, as far as one new connection needs it.

use std::collections::BTreeMap;

use super::Packet;
use crate::{CtState, Field, ip_proto};

const KEPT: [Field; 4] = [
    Field::CtMark,
    Field::CtLabel,
    Field::CtSrcPort,
    Field::CtDstPort,
];
/// What stands for a connection's two ports. A packet has only one field of each list.
const PORTS: [[Field; 5]; 2] = {
    use Field::*;
    [
        [TcpSrc, UdpSrc, SctpSrc, IcmpType, Icmpv6Type],
        [TcpDst, UdpDst, SctpDst, IcmpCode, Icmpv6Code],
    ]
};

/// The zones in which the connection has been committed, with what is kept of it in each.
#[derive(Default)]
pub struct Conntrack(BTreeMap<u16, [u128; 4]>);

impl Conntrack {
    /// The packet as it comes back from conntrack.
    pub(super) fn track(&self, packet: &Packet, zone: u16, is_reply: bool) -> Packet {
        let protocol = packet.get(Field::IpProto);
        let entry = self.0.get(&zone);

        let state = match (is_reply, entry) {
            (true, Some(_)) => CtState::ESTABLISHED | CtState::REPLY,
            // Only a datagram's answer can open a connection.
            (true, None) if protocol != ip_proto::UDP.into() => CtState::INVALID,
            _ => CtState::NEW,
        };
        let [source, destination] =
            PORTS.map(|fields| fields.map(|it| packet.get(it)).iter().sum());
        let kept = entry.copied().unwrap_or([0, 0, source, destination]);
        let mut tracked = (packet.clone())
            .with(Field::CtState, (state | CtState::TRACKED).0)
            .with(Field::CtZone, zone)
            .with(Field::CtProto, protocol);
        for (field, value) in KEPT.into_iter().zip(kept) {
            tracked.set(field, value);
        }
        tracked
    }

    pub(super) fn commit(&mut self, tracked: &Packet, zone: u16) {
        self.0.insert(zone, KEPT.map(|field| tracked.get(field)));
    }
}
