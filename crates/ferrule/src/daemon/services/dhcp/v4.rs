//! DHCP for IPv4.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dhcproto::Encodable;
use dhcproto::v4::{
    self, HType, Message, MessageType, Opcode, OptionCode, UnknownOption, borrowed,
};
use model::MacAddr;
use plan::service::{DhcpOption, Lease};

use super::{fit, options_for, renewal_times};
use crate::daemon::services::frame::{End, Ends};

const IPXE_FEATURES: u8 = 175;
const WINDOWS_ROUTES: u16 = 249;
const TFTP_SERVER: u16 = 66;
const BOOT_FILE: u16 = 67;
/// Every client takes a packet of this size.
const LEAST_PACKET: u16 = 576;
/// IP's, UDP's and DHCP's, and the options that every answer has.
const HEADERS: usize = 28 + 240 + 28;
/// Some clients refuse less.
const SHORTEST_MESSAGE: usize = 300;

pub(super) fn answer(lease: &Lease, ends: Ends, request: &[u8]) -> Option<(Ends, Vec<u8>)> {
    let request = borrowed::Message::new(request).ok()?;
    let is_own = request.opcode() == Opcode::BootRequest
        && (request.htype(), request.hlen()) == (HType::Eth, 6)
        && request.chaddr() == ends.guest.mac.as_bytes()
        && lease.macs.contains(&ends.guest.mac)
        && request.giaddr().is_unspecified();
    if !is_own {
        return None;
    }
    let given = BTreeMap::from_iter(request.opts().map(|it| (u8::from(it.code()), it)));
    let value = |code: OptionCode| Some(given.get(&code.into())?.data());
    let held = Some(request.ciaddr()).filter(|it| !it.is_unspecified());
    let wanted = value(OptionCode::RequestedIpAddress).and_then(|it| <[u8; 4]>::try_from(it).ok());
    let wanted = wanted.map(Ipv4Addr::from).or(held);
    let own = lease.v4.iter().find(|it| Some(it.address) == wanted);
    let offered = own.or(lease.v4.first())?;
    // The server that a request names is not checked: this host takes the guest's every request.
    let asked = MessageType::from(*value(OptionCode::MessageType)?.first()?);
    let (kind, gives_lease) = match asked {
        MessageType::Discover => (MessageType::Offer, true),
        MessageType::Request if own.is_some() => (MessageType::Ack, true),
        MessageType::Request => (MessageType::Nak, false),
        MessageType::Inform if held.is_some() => (MessageType::Ack, false),
        _ => return None,
    };

    let none = Ipv4Addr::UNSPECIFIED;
    let to = held.filter(|_| kind == MessageType::Ack);
    let leased = if gives_lease { offered.address } else { none };
    let mut reply = Message::new_with_id(
        request.xid(),
        to.unwrap_or(none),
        leased,
        none,
        none,
        request.chaddr(),
    );
    reply
        .set_opcode(Opcode::BootReply)
        .set_flags(request.flags());
    let mut fixed = vec![
        v4::DhcpOption::MessageType(kind),
        v4::DhcpOption::ServerIdentifier(offered.server),
    ];
    let client_id = value(OptionCode::ClientIdentifier).filter(|it| (1..256).contains(&it.len()));
    fixed.extend(client_id.map(|it| v4::DhcpOption::ClientIdentifier(it.into())));
    if gives_lease {
        let (renewal, rebinding) = renewal_times(&lease.config);
        fixed.extend([
            v4::DhcpOption::AddressLeaseTime(lease.config.lease_time),
            v4::DhcpOption::Renewal(renewal),
            v4::DhcpOption::Rebinding(rebinding),
        ]);
    }
    reply.set_opts(fixed.into_iter().collect());
    if kind != MessageType::Nak {
        let is_ipxe =
            given.contains_key(&IPXE_FEATURES) || value(OptionCode::UserClass) == Some(b"iPXE");
        let mut options = options_for(&offered.options, is_ipxe);
        set_boot_fields(&mut reply, &mut options, offered.server);
        let listed = value(OptionCode::ParameterRequestList).unwrap_or_default();
        let is_asked = |code| listed.iter().any(|&it| u16::from(it) == code);
        options.retain(|&code, _| code != WINDOWS_ROUTES || is_asked(code));
        let largest = value(OptionCode::MaxMessageSize).and_then(|it| it.try_into().ok());
        let largest = largest.map_or(lease.mtu, |it| u16::from_be_bytes(it).max(LEAST_PACKET));
        let taken = HEADERS + client_id.map_or(0, |it| it.len() + 2);
        fit(
            &mut options,
            usize::from(largest.min(lease.mtu)).saturating_sub(taken),
            is_asked,
        );
        for (code, value) in options {
            let option = UnknownOption::new(u8::try_from(code).ok()?.into(), value);
            reply.opts_mut().insert(v4::DhcpOption::Unknown(option));
        }
    }

    let mut written = reply.to_vec().ok()?;
    written.resize(written.len().max(SHORTEST_MESSAGE), 0);
    let is_broadcast = to.is_none() && (request.flags().broadcast() || kind == MessageType::Nak);
    let guest = End {
        mac: if is_broadcast {
            MacAddr::broadcast()
        } else {
            ends.guest.mac
        },
        address: (to.unwrap_or(Ipv4Addr::BROADCAST), v4::CLIENT_PORT).into(),
    };
    let service = End {
        mac: lease.config.server_mac,
        address: (offered.server, v4::SERVER_PORT).into(),
    };
    Some((Ends { guest, service }, written))
}

/// Boot ROMs read these fields of the header, rather than the options.
fn set_boot_fields(reply: &mut Message, options: &mut BTreeMap<u16, Vec<u8>>, server: Ipv4Addr) {
    let named = options.remove(&DhcpOption::BOOT_SERVER);
    let named = named.and_then(|it| Some(Ipv4Addr::from(*it.first_chunk::<4>()?)));
    let tftp = options.get(&TFTP_SERVER);
    let tftp_address = tftp.and_then(|it| str::from_utf8(it).ok()?.parse().ok());
    reply.set_siaddr(named.or(tftp_address).unwrap_or(server));
    if let Some(name) = tftp.filter(|it| it.len() < 64) {
        reply.set_sname(name);
    }
    if let Some(file) = options.get(&BOOT_FILE).filter(|it| it.len() < 128) {
        reply.set_fname(file);
    }
}
