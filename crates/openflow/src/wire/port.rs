//! Ports' counters.

use bytes::BufMut;

use super::Reader;
use super::message::{self, Xid, multipart};
use crate::OfPort;

const ALL_PORTS: u32 = u32::MAX;

/// Directions are the switch's. A counter that the device lacks is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortCounters {
    pub port: OfPort,
    pub received_packets: u64,
    pub sent_packets: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

pub fn statistics_request(xid: Xid) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u32(ALL_PORTS);
    body.put_bytes(0, 4);
    message::multipart_request(xid, multipart::PORT_STATISTICS, &body)
}

/// Appends the ports in one part of the answer. `None` means that their lengths do not add up.
pub fn read_statistics(body: &[u8], ports: &mut Vec<PortCounters>) -> Option<()> {
    let mut reader = Reader(body);
    while !reader.is_empty() {
        let mut entry = reader.entry()?;
        entry.skip(2)?;
        let port = OfPort(entry.u32()?);
        entry.skip(8)?; // Its age.
        let mut counter = || entry.u64().map(|it| if it == u64::MAX { 0 } else { it });
        ports.push(PortCounters {
            port,
            received_packets: counter()?,
            sent_packets: counter()?,
            received_bytes: counter()?,
            sent_bytes: counter()?,
        });
    }
    Some(())
}
