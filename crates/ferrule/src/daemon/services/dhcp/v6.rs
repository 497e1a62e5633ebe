//! DHCP for IPv6, stateful and stateless.

use std::net::Ipv6Addr;

use dhcproto::v6::{
    self, DhcpOption, DhcpOptions, IAAddr, IANA, Message, MessageType, OptionCode, Status,
    StatusCode, UnknownOption,
};
use dhcproto::{Decoder, Encodable};
use plan::service::{Lease, LeaseV6, METADATA_V6};

use super::{fit, options_for, renewal_times};
use crate::daemon::services::frame::{End, Ends};

/// A DUID that is an Ethernet address.
const DUID_LL: [u8; 4] = [0, 3, 0, 1];
const LONGEST_DUID: usize = 130;
/// The client need wait for no other offer.
const HIGHEST_PREFERENCE: u8 = 255;
/// Of each kind in one message: associations, and addresses in one.
const MOST_ITEMS: usize = 8;
/// IPv6's and UDP's.
const HEADERS: usize = 48;
const CLIENT_NAME: u16 = 39;

/// Options by code. dhcproto would decode every one, and trusts their lengths.
fn split(bytes: &[u8]) -> impl Iterator<Item = (OptionCode, &[u8])> {
    let mut decoder = Decoder::new(bytes);
    std::iter::from_fn(move || {
        let (code, length) = (decoder.read_u16().ok()?, decoder.read_u16().ok()?);
        Some((code.into(), decoder.read_slice(length.into()).ok()?))
    })
}

fn all(options: &[u8], code: OptionCode) -> impl Iterator<Item = &[u8]> {
    let found = split(options).filter(move |(it, _)| *it == code);
    found.map(|(_, value)| value).take(MOST_ITEMS)
}

/// The id of each IA_NA, and the addresses that the client has in it.
fn associations(options: &[u8]) -> impl Iterator<Item = (u32, Vec<Ipv6Addr>)> {
    all(options, OptionCode::IANA).filter_map(|it| {
        let addresses = all(it.get(12..)?, OptionCode::IAAddr);
        let addresses = addresses.filter_map(|it| Some(Ipv6Addr::from(*it.first_chunk::<16>()?)));
        Some((u32::from_be_bytes(*it.first_chunk()?), addresses.collect()))
    })
}

fn status(status: Status) -> DhcpOption {
    let msg = String::new();
    DhcpOption::StatusCode(StatusCode { status, msg })
}

pub(super) fn answer(lease: &Lease, ends: Ends, request: &[u8]) -> Option<(Ends, Vec<u8>)> {
    use MessageType::*;

    let own = (lease.v6.as_ref()).filter(|_| lease.macs.contains(&ends.guest.mac))?;
    let (&[asked, a, b, c], given) = request.split_first_chunk()?;
    let asked = MessageType::from(asked);
    let value = |code| all(given, code).next();
    let duid = |code| value(code).filter(|it| it.len() <= LONGEST_DUID);
    let is_rapid = asked == Solicit && value(OptionCode::RapidCommit).is_some();
    let kind = if asked == Solicit && !is_rapid {
        Advertise
    } else {
        Reply
    };
    // A guest may hold the id of any earlier server, and this host takes its every request.
    let server = duid(OptionCode::ServerId).map(<[u8]>::to_vec);
    let server = server.unwrap_or_else(|| [&DUID_LL, lease.config.server_mac.as_bytes()].concat());
    let mut options = vec![DhcpOption::ServerId(server)];
    match duid(OptionCode::ClientId) {
        Some(client) => options.push(DhcpOption::ClientId(client.into())),
        None if asked == InformationRequest => {}
        None => return None,
    }
    match asked {
        Solicit | Request | Renew | Rebind => {
            options.extend(assign(lease, own, asked, given));
            options.extend(is_rapid.then_some(DhcpOption::RapidCommit));
            options
                .extend((kind == Advertise).then_some(DhcpOption::Preference(HIGHEST_PREFERENCE)));
        }
        Confirm => {
            let mut held = associations(given).flat_map(|(_, it)| it).peekable();
            held.peek()?;
            let is_right = held.all(|it| own.addresses.contains(&it));
            options.push(status(if is_right {
                Status::Success
            } else {
                Status::NotOnLink
            }));
        }
        Release | Decline => options.push(status(Status::Success)),
        InformationRequest => {}
        _ => return None,
    }
    let mut reply = Message::new_with_id(kind, [a, b, c]);
    reply.set_opts(options.into_iter().collect());
    if !matches!(asked, Confirm | Release | Decline) {
        let is_ipxe = value(OptionCode::UserClass).is_some_and(|it| it.ends_with(b"iPXE"));
        let mut options = options_for(&own.options, is_ipxe);
        let listed = value(OptionCode::ORO).unwrap_or_default().chunks(2);
        let is_asked = |code: u16| listed.clone().any(|it| it == code.to_be_bytes());
        options.retain(|&code, _| code != CLIENT_NAME || asked != InformationRequest);
        let taken = HEADERS + reply.to_vec().ok()?.len();
        fit(
            &mut options,
            usize::from(lease.mtu).saturating_sub(taken),
            is_asked,
        );
        for (code, value) in options {
            (reply.opts_mut()).insert(DhcpOption::Unknown(UnknownOption::new(code.into(), value)));
        }
    }
    let service = End {
        mac: lease.config.server_mac,
        address: (METADATA_V6, v6::SERVER_PORT).into(),
    };
    Some((Ends { service, ..ends }, reply.to_vec().ok()?))
}

/// The first association gets the port's addresses. Any other address that the client holds ends now.
fn assign(lease: &Lease, own: &LeaseV6, asked: MessageType, given: &[u8]) -> Vec<DhcpOption> {
    let (t1, t2) = renewal_times(&lease.config);
    let address = |addr, life| {
        DhcpOption::IAAddr(IAAddr {
            addr,
            preferred_life: life,
            valid_life: life,
            opts: DhcpOptions::new(),
        })
    };
    let is_renewal = matches!(asked, MessageType::Renew | MessageType::Rebind);
    let mut unassigned = &own.addresses[..];
    let assign = |(id, held): (u32, Vec<Ipv6Addr>)| {
        let assigned = std::mem::take(&mut unassigned);
        let ended = held
            .into_iter()
            .filter(|it| is_renewal && !assigned.contains(it));
        let kept = assigned
            .iter()
            .map(|&it| address(it, lease.config.lease_time));
        let opts = (kept.chain(ended.map(|it| address(it, 0))))
            .chain(assigned.is_empty().then(|| status(Status::NoAddrsAvail)));
        let opts = opts.collect();
        DhcpOption::IANA(IANA { id, t1, t2, opts })
    };
    associations(given).map(assign).collect()
}
