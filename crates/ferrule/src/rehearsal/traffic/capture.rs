//! Listening to the IP multicast and broadcast on guests' devices.
//!
//! A packet socket sees what is really delivered, with whole headers, which the datapath's flows
//! wildcard. It sends nothing and leaves the devices as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use etherparse::{LaxNetSlice, LaxSlicedPacket};
use model::{MacAddr, Packet, Probe};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, sockopt};
use openflow::ip_proto::{ICMPV6, SCTP, TCP, UDP};
use serde::{Deserialize, Serialize};
use socket2::{SockFilter, Socket};

use crate::root_helper;
use crate::settings::Settings;

const MOST_FRAMES: usize = 1_000_000;
const MOST_KINDS_ON_A_DEVICE: usize = 256;
const HEADER_BYTES: usize = 256;
/// One broadcast is a frame on each device of its network.
const BUFFER_BYTES: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_millis(100);
/// For the helper to start and to answer.
const HELPER_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_LISTEN: Duration = Duration::from_secs(24 * 3600);
const IGMP: u8 = 2;
const DHCP_PORTS: [u16; 4] = [67, 68, 546, 547];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CapturedFrame {
    /// The host sent it out of the device.
    pub is_outgoing: bool,
    pub source_mac: MacAddr,
    pub packet: Packet,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Capture {
    /// By the device's index, without repeats.
    pub captures: BTreeMap<usize, Vec<CapturedFrame>>,
    /// There was more than the limits allow.
    pub is_partial: bool,
}

/// A container's user has no `CAP_NET_RAW`, but has a root helper.
pub(super) async fn run(
    settings: &Settings,
    devices: BTreeSet<usize>,
    time: Duration,
) -> io::Result<Capture> {
    let own = devices.clone();
    match tokio::task::spawn_blocking(move || listen(&own, time)).await? {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let command = settings.helper_command("multicast-helper")?;
            root_helper::ask(&command, &(devices, time), time + HELPER_PATIENCE).await
        }
        outcome => outcome,
    }
}

/// `ferrule multicast-helper`.
pub(crate) fn serve() -> io::Result<()> {
    let (devices, time): (_, Duration) = root_helper::read_request()?;
    let capture = listen(&devices, time.min(LONGEST_LISTEN))?;
    Ok(serde_json::to_writer(io::stdout(), &capture)?)
}

fn listen(devices: &BTreeSet<usize>, time: Duration) -> io::Result<Capture> {
    // One socket for all devices, since each takes the kernel many milliseconds to close.
    let (family, flags) = (AddressFamily::Packet, SockFlag::SOCK_CLOEXEC);
    let socket = socket::socket(family, SockType::Raw, flags, SockProtocol::EthAll)?;
    let socket = Socket::from(socket);
    socket.attach_filter(&filter())?;
    socket.set_read_timeout(Some(PATIENCE))?;
    // That takes CAP_NET_ADMIN. The usual buffer does for all but the busiest hosts.
    socket::setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES).ok();

    let (mut capture, end) = (Capture::default(), Instant::now() + time);
    let mut frame = [0; HEADER_BYTES];
    for _ in 0..MOST_FRAMES {
        if Instant::now() >= end {
            return Ok(capture);
        }
        let (length, link) = match socket::recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut frame) {
            Ok((length, Some(link))) if devices.contains(&link.ifindex()) => (length, link),
            Ok(_) | Err(Errno::EAGAIN | Errno::EINTR) => continue,
            Err(error) => return Err(error.into()),
        };
        let Some(captured) = read(&frame[..length], link.pkttype() == libc::PACKET_OUTGOING) else {
            continue;
        };
        let known = capture.captures.entry(link.ifindex()).or_default();
        match (known.contains(&captured), known.len()) {
            (true, _) => {}
            (false, MOST_KINDS_ON_A_DEVICE) => capture.is_partial = true,
            (false, _) => known.push(captured),
        }
    }
    capture.is_partial = true;
    Ok(capture)
}

/// Keeps the headers of untagged IP frames for a group MAC, so no other leaves the kernel.
fn filter() -> [SockFilter; 9] {
    use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
    let load = |size, at: i32| SockFilter::new((BPF_LD | BPF_ABS | size) as u16, 0, 0, at as u32);
    let skip = |test, value: i32, if_so, if_not| {
        SockFilter::new((BPF_JMP | test) as u16, if_so, if_not, value as u32)
    };
    let keep = |bytes: usize| SockFilter::new(BPF_RET as u16, 0, 0, bytes as u32);
    [
        load(BPF_B, 0),
        skip(BPF_JSET, 1, 0, 6),
        load(BPF_W, libc::SKF_AD_OFF + libc::SKF_AD_VLAN_TAG_PRESENT),
        skip(BPF_JEQ, 0, 0, 4),
        load(BPF_H, 12),
        skip(BPF_JEQ, libc::ETH_P_IP, 1, 0),
        skip(BPF_JEQ, libc::ETH_P_IPV6, 0, 1),
        keep(HEADER_BYTES),
        keep(0),
    ]
}

/// `None` for a frame that no rule is needed for, or that tells too little to name one.
fn read(frame: &[u8], is_outgoing: bool) -> Option<CapturedFrame> {
    let source_mac = MacAddr::from(*frame.get(6..)?.first_chunk::<6>()?);
    let sliced = LaxSlicedPacket::from_ethernet(frame).ok()?;
    // Frames that came before the filter was attached can be of any kind.
    if frame[0] & 1 == 0 || !sliced.link_exts.is_empty() {
        return None;
    }
    let (source, destination, is_later_fragment): (IpAddr, IpAddr, _) = match sliced.net.as_ref()? {
        LaxNetSlice::Ipv4(ip) => {
            let header = ip.header();
            let is_later = header.fragments_offset().value() != 0;
            let (source, destination) = (header.source_addr(), header.destination_addr());
            (source.into(), destination.into(), is_later)
        }
        LaxNetSlice::Ipv6(ip) => {
            let is_later = ip.extensions().clone().into_iter().any(|it| {
                matches!(it, etherparse::Ipv6ExtensionSlice::Fragment(header)
                    if header.fragment_offset().value() != 0)
            });
            let (source, destination) = (ip.header().source_addr(), ip.header().destination_addr());
            (source.into(), destination.into(), is_later)
        }
        LaxNetSlice::Arp(_) => return None,
    };
    if is_later_fragment {
        return None;
    }
    let payload = sliced.ip_payload()?;
    let probe = match (payload.ip_number.0, source.is_ipv4(), payload.payload) {
        // Multicast listeners and neighbour discovery.
        (IGMP, true, _) | (ICMPV6, false, [130..=137 | 143, ..]) => return None,
        (1, true, &[kind, code, ..]) | (ICMPV6, false, &[kind, code, ..]) => Probe::Icmp {
            kind: Some(kind),
            code,
        },
        (protocol @ (TCP | UDP | SCTP), _, header) => {
            let port = u16::from_be_bytes(*header.get(2..)?.first_chunk()?);
            // Answers pass anyway, and a filtered guest may not answer other guests' requests.
            if protocol == UDP && DHCP_PORTS.contains(&port) {
                return None;
            }
            Probe::Port { protocol, port }
        }
        (protocol, ..) => Probe::Port { protocol, port: 0 },
    };
    Some(CapturedFrame {
        is_outgoing,
        source_mac,
        packet: Packet {
            source,
            destination,
            probe,
        },
    })
}

#[cfg(test)]
mod tests {
    use etherparse::{IpNumber, PacketBuilder};

    use super::*;

    fn frame(is_ipv4: bool, protocol: u8, payload: &[u8]) -> Vec<u8> {
        let link = PacketBuilder::ethernet2([2; 6], [0xff; 6]);
        let builder = if is_ipv4 {
            link.ipv4([192, 0, 2, 1], [224, 0, 0, 18], 1)
        } else {
            link.ipv6([0xfe; 16], [0xff; 16], 1)
        };
        let mut frame = Vec::new();
        (builder.write(&mut frame, IpNumber(protocol), payload)).unwrap();
        frame
    }

    fn probe(frame: &[u8]) -> Option<Probe> {
        read(frame, true).map(|it| it.packet.probe)
    }

    #[test]
    fn only_what_needs_a_rule_is_read() {
        let port = |protocol, port| Some(Probe::Port { protocol, port });
        let (kind, code) = (Some(128), 0);
        for (is_ipv4, protocol, header, wanted) in [
            (true, 112, [0x21, 1, 100, 1], port(112, 0)),
            (false, UDP, [0, 1, 0x14, 0xe9], port(UDP, 5353)),
            (
                false,
                ICMPV6,
                [128, 0, 0, 0],
                Some(Probe::Icmp { kind, code }),
            ),
            (true, UDP, [0, 68, 0, 67], None),
            (false, UDP, [2, 0x22, 2, 0x23], None),
            (true, IGMP, [0x11, 0, 0, 0], None),
            (false, ICMPV6, [133, 0, 0, 0], None),
            (false, ICMPV6, [143, 0, 0, 0], None),
        ] {
            let payload = [&header[..], &[0; 1000]].concat();
            let frame = frame(is_ipv4, protocol, &payload);
            assert_eq!(probe(&frame[..HEADER_BYTES]), wanted, "{header:?}");
        }
    }

    #[test]
    fn no_port_is_made_up() {
        let mut frame = frame(true, UDP, &[0, 1, 0, 9]);
        assert!(probe(&frame).is_some());
        assert!((0..frame.len()).all(|length| probe(&frame[..length]).is_none()));
        let low_byte_of_the_offset = 14 + 7;
        frame[low_byte_of_the_offset] = 1;
        assert_eq!(probe(&frame), None);
    }
}
