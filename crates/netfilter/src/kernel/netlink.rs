//! The messages of netfilter's netlink family.

use std::io;

use netlink_packet_core::{
    DoneBuffer, NLA_F_NESTED, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::Socket;

const NETLINK_HEADER: usize = 16;
/// The family, a version and a resource id.
pub(super) const NETFILTER_HEADER: usize = 4;
/// The kernel puts no more in one datagram of a dump.
const LONGEST_DATAGRAM: usize = 32 << 10;

pub(super) fn request(
    kind: u16,
    flags: u16,
    family: u8,
    resource: u16,
    attributes: &[u8],
) -> Vec<u8> {
    let [high, low] = resource.to_be_bytes();
    let mut bytes = [
        &[0; NETLINK_HEADER][..],
        &[family, 0, high, low],
        attributes,
    ]
    .concat();
    let length = bytes.len() as u32;
    let mut header = NetlinkBuffer::new(&mut bytes);
    header.set_length(length);
    header.set_message_type(kind);
    header.set_flags(NLM_F_REQUEST | flags);
    bytes
}

/// Takes one datagram, and returns whether it ends the answer.
pub(super) fn receive(socket: &Socket, on_message: impl FnMut(&[u8])) -> io::Result<bool> {
    let mut datagram = Vec::with_capacity(LONGEST_DATAGRAM);
    socket.recv(&mut datagram, 0)?;
    read_datagram(&datagram, on_message)
}

pub(super) fn read_datagram(
    mut rest: &[u8],
    mut on_message: impl FnMut(&[u8]),
) -> io::Result<bool> {
    while !rest.is_empty() {
        let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
        if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
            // Both start with a negated error number, or with 0.
            let end = DoneBuffer::new_checked(message.payload()).map_err(io::Error::other)?;
            return match end.code() {
                0 => Ok(true),
                code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
            };
        }
        on_message(message.payload());
        let length = (message.length() as usize).next_multiple_of(4);
        rest = rest.get(length..).unwrap_or_default();
    }
    Ok(false)
}

pub(super) fn find(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    let found = attributes.find(|attribute| attribute.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

pub(super) fn fixed<const N: usize>(attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    find(attributes, kind)?.try_into().ok()
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub(super) fn nested(kind: u16, attributes: &[u8]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, attributes)
}
