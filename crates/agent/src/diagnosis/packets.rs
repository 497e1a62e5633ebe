//! The frames that agents send as probes, and the reading of those that the switch copies to them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, PacketBuilder, TransportSlice};
use model::MacAddr;
use plan::pipeline::watch::PATH_PROBE_TYPE;
use serde::{Deserialize, Serialize};

/// How much of a dropped frame is kept: room for the headers, and no more of a guest's data.
pub const KEPT_BYTES: usize = 142;
/// The least that Ethernet carries.
pub const SMALLEST_PAYLOAD: u16 = 46;
const TAG_TYPE: [u8; 2] = [0x81, 0];
const DHCP_CLIENT: u16 = 68;
const DHCP_SERVER: u16 = 67;
/// Where BOOTP has its transaction id, the client's MAC, and its options.
const BOOTP_ID: usize = 4;
const BOOTP_CLIENT: usize = 28;
const BOOTP_OPTIONS: usize = 236;
const BOOTP_LENGTH: usize = 300;

/// A frame with `size` bytes of payload that starts with `token`.
pub fn path_probe([from, to]: [MacAddr; 2], tag: Option<u16>, token: u64, size: u16) -> Vec<u8> {
    let mut frame = [to.as_bytes(), from.as_bytes()].concat();
    frame.extend(
        tag.iter()
            .flat_map(|tag| [TAG_TYPE, tag.to_be_bytes()])
            .flatten(),
    );
    frame.extend(PATH_PROBE_TYPE.to_be_bytes());
    let payload = token.to_be_bytes().into_iter().chain(std::iter::repeat(0));
    frame.extend(payload.take(size.max(SMALLEST_PAYLOAD).into()));
    frame
}

/// The token and the size of its payload.
pub fn read_path_probe(frame: &[u8]) -> Option<(u64, usize)> {
    let typed = match frame.get(12..)?.strip_prefix(&TAG_TYPE) {
        Some(tagged) => tagged.get(2..)?,
        None => frame.get(12..)?,
    };
    let payload = typed.strip_prefix(&PATH_PROBE_TYPE.to_be_bytes())?;
    Some((u64::from_be_bytes(*payload.first_chunk()?), payload.len()))
}

/// A client's first request, for one server alone. An offer leaves no lease.
pub fn dhcp_discover([client, server]: [MacAddr; 2], id: u32) -> Vec<u8> {
    let mut message = [0; BOOTP_LENGTH];
    let mut put = |at: usize, bytes: &[u8]| message[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, &[1, 1, 6]); // A request, from six bytes of Ethernet address.
    put(BOOTP_ID, &id.to_be_bytes());
    put(BOOTP_CLIENT, client.as_bytes());
    put(BOOTP_OPTIONS, &[99, 130, 83, 99, 53, 1, 1, 255]); // The cookie, "discover", and the end.
    let builder = PacketBuilder::ethernet2(client.into_array(), server.into_array())
        .ipv4(
            Ipv4Addr::UNSPECIFIED.octets(),
            Ipv4Addr::BROADCAST.octets(),
            64,
        )
        .udp(DHCP_CLIENT, DHCP_SERVER);
    let mut frame = Vec::new();
    (builder.write(&mut frame, &message)).expect("300 bytes fit in a datagram");
    frame
}

/// The transaction id of a DHCP message.
pub fn read_dhcp_id(frame: &[u8]) -> Option<u32> {
    let TransportSlice::Udp(udp) = LaxSlicedPacket::from_ethernet(frame).ok()?.transport? else {
        return None;
    };
    Some(u32::from_be_bytes(
        *udp.payload().get(BOOTP_ID..)?.first_chunk()?,
    ))
}

/// A frame's headers. As JSON this is an interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Headers {
    pub source_mac: String,
    pub destination_mac: String,
    /// `arp`, `tcp`, `icmp/8/0`, `protocol 47`, `ethertype 0x88cc` and so on.
    pub protocol: String,
    /// For ARP, the sender's address and the target's.
    pub source: Option<IpAddr>,
    pub destination: Option<IpAddr>,
    pub source_port: Option<u16>,
    pub destination_port: Option<u16>,
}

impl Headers {
    /// Of a frame that may be cut short anywhere after its Ethernet header.
    pub fn read(frame: &[u8]) -> Option<Self> {
        let frame = frame.get(..KEPT_BYTES).unwrap_or(frame);
        let mac = |at: usize| {
            let octets = *frame.get(at..)?.first_chunk::<6>()?;
            Some(MacAddr::from(octets).to_string().to_lowercase())
        };
        let sliced = LaxSlicedPacket::from_ethernet(frame).ok()?;
        let ethertype = sliced.ether_payload().map_or(0, |it| it.ether_type.0);
        let mut headers = Self {
            source_mac: mac(6)?,
            destination_mac: mac(0)?,
            protocol: format!("ethertype {ethertype:#06x}"),
            ..Self::default()
        };
        let ipv4 = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(IpAddr::from);
        [headers.source, headers.destination] = match &sliced.net {
            Some(LaxNetSlice::Ipv4(ip)) => {
                [ip.header().source(), ip.header().destination()].map(|it| Some(it.into()))
            }
            Some(LaxNetSlice::Ipv6(ip)) => {
                [ip.header().source(), ip.header().destination()].map(|it| Some(it.into()))
            }
            Some(LaxNetSlice::Arp(arp)) => {
                headers.protocol = "arp".into();
                [arp.sender_protocol_addr(), arp.target_protocol_addr()].map(ipv4)
            }
            None => [None; 2],
        };
        if let Some(payload) = sliced.ip_payload() {
            headers.protocol = model::protocol_name(payload.ip_number.0);
            match (headers.protocol.as_str(), payload.payload) {
                _ if payload.fragmented => headers.protocol += " fragment",
                ("icmp", [kind, code, ..]) => headers.protocol += &format!("/{kind}/{code}"),
                ("tcp" | "udp" | "sctp", &[a, b, c, d, ..]) => {
                    headers.source_port = Some(u16::from_be_bytes([a, b]));
                    headers.destination_port = Some(u16::from_be_bytes([c, d]));
                }
                _ => {}
            }
        }
        Some(headers)
    }
}

impl fmt::Display for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = |mac: &String, address: Option<IpAddr>, port| match (address, port) {
            (Some(address), Some(port)) => std::net::SocketAddr::new(address, port).to_string(),
            (Some(address), None) => address.to_string(),
            (None, _) => mac.clone(),
        };
        let from = end(&self.source_mac, self.source, self.source_port);
        let to = end(
            &self.destination_mac,
            self.destination,
            self.destination_port,
        );
        write!(f, "{} {from} > {to}", self.protocol)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACS: [MacAddr; 2] = [
        MacAddr::new(2, 0, 0, 0, 0, 0xa),
        MacAddr::new(2, 0, 0, 0, 0, 0xb),
    ];

    #[test]
    fn a_probe_has_its_size_whatever_its_tag() {
        for (tag, length) in [(None, 1464), (Some(7), 1468)] {
            let probe = path_probe(MACS, tag, 9, 1450);
            assert_eq!(
                (probe.len(), read_path_probe(&probe)),
                (length, Some((9, 1450)))
            );
        }
        assert_eq!(read_path_probe(&dhcp_discover(MACS, 9)), None);
    }

    #[test]
    fn a_frame_is_read_as_far_as_it_goes() {
        let frame = dhcp_discover(MACS, 9);
        assert_eq!(read_dhcp_id(&frame), Some(9));
        let shown = |length: usize| Headers::read(&frame[..length]).map(|it| it.to_string());
        assert_eq!(
            shown(frame.len()).unwrap(),
            "udp 0.0.0.0:68 > 255.255.255.255:67"
        );
        assert_eq!(shown(35).unwrap(), "udp 0.0.0.0 > 255.255.255.255");
        assert_eq!(
            shown(20).unwrap(),
            "ethertype 0x0800 02:00:00:00:00:0a > 02:00:00:00:00:0b"
        );
        assert_eq!(shown(13), None);
    }
}
