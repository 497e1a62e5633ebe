//! What the IGMP or MLD message in a packet-in says (RFCs 2236, 2710, 3376 and 3810).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{ETH_TYPE_VLAN, Reader};
use crate::field::VLAN_ID_MASK;
use crate::{eth_type, ip_proto};

const HOP_BY_HOP: u8 = 0;

mod igmp {
    pub const QUERY: u8 = 0x11;
    pub const V1_REPORT: u8 = 0x12;
    pub const V2_REPORT: u8 = 0x16;
    pub const LEAVE: u8 = 0x17;
    pub const V3_REPORT: u8 = 0x22;
}

mod mld {
    pub const QUERY: u8 = 130;
    pub const V1_REPORT: u8 = 131;
    pub const DONE: u8 = 132;
    pub const V2_REPORT: u8 = 143;
}

mod record {
    pub const IS_INCLUDE: u8 = 1;
    pub const TO_INCLUDE: u8 = 3;
    pub const BLOCK_SOURCES: u8 = 6;
}

/// What a sender says of itself. As in Open vSwitch's snooping, a group's sources are not told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Join(IpAddr),
    Leave(IpAddr),
    /// It is a multicast router.
    Query,
}

/// A frame with its Ethernet header read, which is enough to tell whose it is.
pub struct MembershipFrame<'a> {
    /// 0 without a tag.
    pub vlan: u16,
    eth_type: u16,
    packet: &'a [u8],
}

impl<'a> MembershipFrame<'a> {
    pub fn read(frame: &'a [u8]) -> Option<Self> {
        let mut frame = Reader(frame);
        frame.skip(12)?;
        let (vlan, eth_type) = match frame.u16()? {
            ETH_TYPE_VLAN => (frame.u16()? & VLAN_ID_MASK as u16, frame.u16()?),
            eth_type => (0, eth_type),
        };
        Some(Self {
            vlan,
            eth_type,
            packet: frame.0,
        })
    }

    /// `None` if the frame holds no whole message of a known type. Checksums are not checked.
    pub fn records(&self) -> Option<Vec<Membership>> {
        match self.eth_type {
            eth_type::IPV4 => read_igmp(Reader(self.packet)),
            eth_type::IPV6 => read_mld(Reader(self.packet)),
            _ => None,
        }
    }
}

fn read_igmp(mut packet: Reader) -> Option<Vec<Membership>> {
    let header_len = usize::from(packet.u8()? & 0xf) * 4;
    packet.skip(1)?;
    let total_len = usize::from(packet.u16()?);
    packet.skip(2)?;
    let fragment_offset = packet.u16()? & 0x1fff;
    packet.skip(1)?;
    let protocol = packet.u8()?;
    packet.skip(2)?;
    let source = ipv4(&mut packet)?;
    packet.skip(header_len.checked_sub(16)?)?;
    if protocol != ip_proto::IGMP || fragment_offset != 0 {
        return None;
    }
    let mut message = Reader(packet.take(total_len.checked_sub(header_len)?)?);
    let [kind, ..] = message.array::<4>()?;
    Some(match kind {
        igmp::QUERY => query(source),
        igmp::V1_REPORT | igmp::V2_REPORT => vec![Membership::Join(ipv4(&mut message)?)],
        igmp::LEAVE => vec![Membership::Leave(ipv4(&mut message)?)],
        igmp::V3_REPORT => read_records(message, ipv4)?,
        _ => return None,
    })
}

fn read_mld(mut packet: Reader) -> Option<Vec<Membership>> {
    packet.skip(4)?;
    let (len, [mut next, _]) = (packet.u16()?, packet.array()?);
    let source = ipv6(&mut packet)?;
    packet.skip(16)?;
    let mut message = Reader(packet.take(len.into())?);
    if next == HOP_BY_HOP {
        next = message.u8()?;
        let more_blocks = usize::from(message.u8()?);
        message.skip(6 + 8 * more_blocks)?;
    }
    if next != ip_proto::ICMPV6 {
        return None;
    }
    let [kind, ..] = message.array::<4>()?;
    let group = |mut message: Reader| message.skip(4).and_then(|()| ipv6(&mut message));
    Some(match kind {
        mld::QUERY => query(source),
        mld::V1_REPORT => vec![Membership::Join(group(message)?)],
        mld::DONE => vec![Membership::Leave(group(message)?)],
        mld::V2_REPORT => read_records(message, ipv6)?,
        _ => return None,
    })
}

/// A query without a source is a snooping switch's, not a router's.
fn query(source: IpAddr) -> Vec<Membership> {
    if source.is_unspecified() {
        Vec::new()
    } else {
        vec![Membership::Query]
    }
}

/// IGMPv3 and MLDv2 differ only in their addresses.
fn read_records(
    mut report: Reader,
    address: fn(&mut Reader) -> Option<IpAddr>,
) -> Option<Vec<Membership>> {
    report.skip(2)?;
    let mut records = Vec::new();
    for _ in 0..report.u16()? {
        let (kind, extra_words, sources) = (report.u8()?, report.u8()?, report.u16()?);
        let group = address(&mut report)?;
        (0..sources).try_for_each(|_| address(&mut report).map(drop))?;
        report.skip(usize::from(extra_words) * 4)?;
        records.extend(match (kind, sources) {
            (record::IS_INCLUDE | record::TO_INCLUDE, 0) => Some(Membership::Leave(group)),
            (record::IS_INCLUDE..=record::BLOCK_SOURCES, _) => Some(Membership::Join(group)),
            _ => None,
        });
    }
    Some(records)
}

fn ipv4(bytes: &mut Reader) -> Option<IpAddr> {
    Some(Ipv4Addr::from(bytes.array::<4>()?).into())
}

fn ipv6(bytes: &mut Reader) -> Option<IpAddr> {
    Some(Ipv6Addr::from(bytes.array::<16>()?).into())
}

#[cfg(test)]
mod tests {
    use super::Membership::{Join, Leave, Query};
    use super::*;

    const GROUP_6: [u8; 16] = Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 0, 7).octets();

    fn igmp(source: u8, message: &[u8]) -> Vec<u8> {
        let len = 24 + message.len() as u8;
        let header = [8, 0, 0x46, 0, 0, len, 0, 0, 0x40, 0, 1, 2, 0, 0];
        let addresses_and_alert = [source, 0, 0, 0, 224, 0, 0, 22, 0x94, 4, 0, 0];
        [&[1; 12][..], &header, &addresses_and_alert, message].concat()
    }

    fn mld(source: u8, message: &[&[u8]]) -> Vec<u8> {
        let message = message.concat();
        let header = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 8 + message.len() as u8, 0, 1];
        let alert = [58, 0, 5, 2, 0, 0, 1, 0];
        [&[1; 12][..], &header, &[source; 32], &alert, &message].concat()
    }

    fn records(frame: &[u8]) -> Option<Vec<Membership>> {
        MembershipFrame::read(frame)?.records()
    }

    #[test]
    fn every_version_is_read_and_no_frame_that_is_cut_short() {
        let (v4, v6) = (|last| IpAddr::from([239, 0, 0, last]), GROUP_6.into());
        let v3 = [
            &[0x22, 0, 0, 0, 0, 0, 0, 5][..],
            &[4, 0, 0, 0, 239, 0, 0, 1],
            // One source and one word of auxiliary data.
            &[3, 1, 0, 1, 239, 0, 0, 2, 10, 0, 0, 1, 9, 9, 9, 9],
            &[7, 0, 0, 0, 239, 0, 0, 3],
            &[3, 0, 0, 0, 239, 0, 0, 4],
            &[1, 0, 0, 0, 239, 0, 0, 5],
        ];
        let short = |kind| [kind, 0, 0, 0, 239, 0, 0, 1];
        let v1 = |source, kind| mld(source, &[&[kind, 0, 0, 0, 0, 0, 0, 0], &GROUP_6]);
        let v2 = |kind| mld(0, &[&[143, 0, 0, 0, 0, 0, 0, 1, kind, 0, 0, 0], &GROUP_6]);
        for (frame, expected) in [
            (igmp(10, &short(0x11)), vec![Query]),
            (igmp(0, &short(0x11)), vec![]),
            (igmp(10, &short(0x12)), vec![Join(v4(1))]),
            (igmp(10, &short(0x16)), vec![Join(v4(1))]),
            (igmp(10, &short(0x17)), vec![Leave(v4(1))]),
            (
                igmp(10, &v3.concat()),
                vec![Join(v4(1)), Join(v4(2)), Leave(v4(4)), Leave(v4(5))],
            ),
            (v1(1, 130), vec![Query]),
            (v1(0, 130), vec![]),
            (v1(1, 131), vec![Join(v6)]),
            (v1(1, 132), vec![Leave(v6)]),
            (v2(4), vec![Join(v6)]),
            (v2(3), vec![Leave(v6)]),
        ] {
            assert_eq!(records(&frame), Some(expected), "{frame:x?}");
            for len in 0..frame.len() {
                assert_eq!(records(&frame[..len]), None, "{len} of {frame:x?}");
            }
        }
    }

    #[test]
    fn a_tag_is_read_and_padding_is_no_record() {
        let mut frame = igmp(10, &[0x16, 0, 0, 0, 239, 0, 0, 1]);
        frame.splice(12..12, [0x81, 0, 0xe0, 5]);
        assert_eq!(MembershipFrame::read(&frame).unwrap().vlan, 5);
        assert_eq!(records(&frame), Some(vec![Join([239, 0, 0, 1].into())]));

        let overcounted = igmp(10, &[0x22, 0, 0, 0, 0, 0, 0, 1]);
        assert_eq!(
            records(&[overcounted, vec![4, 0, 0, 0, 239, 0, 0, 1]].concat()),
            None
        );
    }
}
