//! Conntrack, as far as one new connection needs it.

use std::collections::BTreeMap;

use super::Packet;
use crate::{CtState, Field, ip_proto};

const KEPT: [Field; 2] = [Field::CtMark, Field::CtLabel];

/// The zones in which the connection has been committed, with its mark and label in each.
#[derive(Default)]
pub struct Conntrack(BTreeMap<u16, [u128; 2]>);

impl Conntrack {
    /// The packet as it comes back from conntrack.
    pub(super) fn track(&self, packet: &Packet, zone: u16, is_reply: bool) -> Packet {
        let protocol = packet.get(Field::IpProto);
        let entry = self.0.get(&zone);
        let is_answer = is_reply && entry.is_some();
        let state = match (is_reply, entry) {
            (true, Some(_)) => CtState::ESTABLISHED | CtState::REPLY,
            // Only a datagram's answer can open a connection.
            (true, None) if protocol != ip_proto::UDP.into() => CtState::INVALID,
            _ => CtState::NEW,
        };
        let port = |fields: [Field; 3]| fields.map(|it| packet.get(it)).into_iter().sum::<u128>();
        let mut ports = [
            port([Field::TcpSrc, Field::UdpSrc, Field::SctpSrc]),
            port([Field::TcpDst, Field::UdpDst, Field::SctpDst]),
        ];
        if is_answer {
            ports.reverse();
        }
        let mut tracked = (packet.clone())
            .with(Field::CtState, (state | CtState::TRACKED).0)
            .with(Field::CtZone, zone)
            .with(Field::CtProto, protocol)
            .with(Field::CtSrcPort, ports[0])
            .with(Field::CtDstPort, ports[1]);
        for (field, value) in KEPT.into_iter().zip(entry.copied().unwrap_or_default()) {
            tracked.set(field, value);
        }
        tracked
    }

    pub(super) fn commit(&mut self, tracked: &Packet, zone: u16) {
        self.0.insert(zone, KEPT.map(|field| tracked.get(field)));
    }
}
