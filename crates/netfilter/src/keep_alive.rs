//! The probe that has one end of a TCP connection speak, so that conntrack takes it up again.

use etherparse::{LaxNetSlice, LaxSlicedPacket, PacketBuilder, TransportSlice};

/// For each port that gets probes: how many a second, and how many at once.
pub const PROBE_RATE: u32 = 100;
pub const PROBE_BURST: u32 = 200;

const HOP_LIMIT: u8 = 64;
/// No end takes it in, since the probe is outside its window. A zero would look like a stall.
const WINDOW: u16 = 1024;

/// A keep-alive for the addressee of the segment in `frame`, which may be cut short after its headers.
/// `None` unless that is an untagged unicast segment from the middle of a connection.
///
/// It has the segment's addresses, ports and acknowledgement, and the sequence number before the
/// segment's. An end must acknowledge that, if it has the connection. Numbers from further away would
/// not pass a stateful filter, such as the guest's own.
pub fn probe_for(frame: &[u8]) -> Option<Vec<u8>> {
    let (&to, rest) = frame.split_first_chunk::<6>()?;
    let &from = rest.first_chunk::<6>()?;
    let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
    let TransportSlice::Tcp(tcp) = packet.transport? else {
        return None;
    };
    let is_unicast = (to[0] | from[0]) & 1 == 0;
    if !is_unicast || !packet.link_exts.is_empty() || !tcp.ack() || tcp.syn() || tcp.rst() {
        return None;
    }
    let link = PacketBuilder::ethernet2(from, to);
    let ip = match packet.net? {
        LaxNetSlice::Ipv4(ip) => {
            link.ipv4(ip.header().source(), ip.header().destination(), HOP_LIMIT)
        }
        LaxNetSlice::Ipv6(ip) => {
            link.ipv6(ip.header().source(), ip.header().destination(), HOP_LIMIT)
        }
        LaxNetSlice::Arp(_) => return None,
    };
    let before = tcp.sequence_number().wrapping_sub(1);
    let header = ip.tcp(tcp.source_port(), tcp.destination_port(), before, WINDOW);
    let mut probe = Vec::new();
    (header
        .ack(tcp.acknowledgment_number())
        .write(&mut probe, &[]))
    .ok()?;
    Some(probe)
}

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilderStep, TcpHeader, TcpOptionElement};

    use super::*;

    const FROM: [u8; 6] = [2, 0, 0, 0, 0, 1];
    const TO: [u8; 6] = [2, 0, 0, 0, 0, 2];

    fn headers(ipv6: bool, hops: u8, sequence: u32, window: u16) -> PacketBuilderStep<TcpHeader> {
        let link = PacketBuilder::ethernet2(FROM, TO);
        let ip = match ipv6 {
            true => link.ipv6([1; 16], [2; 16], hops),
            false => link.ipv4([1; 4], [2; 4], hops),
        };
        ip.tcp(80, 5000, sequence, window)
    }

    fn frame(headers: PacketBuilderStep<TcpHeader>, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        headers.write(&mut frame, payload).unwrap();
        frame
    }

    fn segment(ipv6: bool) -> Vec<u8> {
        let headers = headers(ipv6, 3, 0, 9).ack(77).psh().fin().urg(5);
        let headers = headers.options(&[TcpOptionElement::Timestamp(1, 2)]);
        frame(headers.unwrap(), &[0xee; 500])
    }

    #[test]
    fn a_probe_keeps_only_the_ends_and_the_numbers() {
        for ipv6 in [false, true] {
            let bare = frame(headers(ipv6, HOP_LIMIT, u32::MAX, WINDOW).ack(77), &[]);
            assert_eq!(probe_for(&segment(ipv6)[..100]).as_ref(), Some(&bare));
            assert_eq!(probe_for(&segment(ipv6)), Some(bare));
        }
    }

    #[test]
    fn other_frames_get_none() {
        let (plain, whole) = (|| headers(false, 64, 1, 1), segment(false));
        let with_bits = |place: usize, bits: u8| {
            let mut frame = whole.clone();
            frame[place] |= bits;
            frame
        };
        for (what, frame) in [
            ("no acknowledgement", frame(plain(), &[])),
            ("a SYN", frame(plain().ack(1).syn(), &[])),
            ("a reset", frame(plain().ack(1).rst(), &[])),
            ("multicast", with_bits(0, 1)),
            ("a fragment", with_bits(20, 0x20)),
            (
                "a tag",
                [&whole[..12], &[0x81, 0, 0, 7], &whole[12..]].concat(),
            ),
            ("half a header", whole[..44].to_vec()),
        ] {
            assert_eq!(probe_for(&frame), None, "{what}");
        }
    }

    #[test]
    fn a_damaged_frame_gives_a_bare_probe_or_none() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut frame = segment(rng.bool());
            for _ in 0..3 {
                frame[rng.usize(..90)] = rng.u8(..);
            }
            let probe = probe_for(&frame[..rng.usize(..120)]);
            assert!(matches!(probe.map(|it| it.len()), None | Some(54 | 74)));
        }
    }
}
