//! Message framing, and the messages that carry no flows.

use bytes::BufMut;

use super::decode_match::read_match;
use super::encode_actions::put_action;
use super::refusal::Refusal;
use super::{EncodeError, NICIRA, Reader, Writer};
use crate::{Action, Error, Match, OfPort};

/// Ties a reply to its request.
pub type Xid = u32;

const VERSION: u8 = 5;
const HEADER_LEN: usize = 8;
const HELLO_VERSION_BITMAP: u16 = 1;
const BUNDLE_ATOMIC_AND_ORDERED: u16 = 3;
const MULTIPART_MORE: u16 = 1;
const NO_BUFFER: u32 = u32::MAX;
const NICIRA_SET_CONTROLLER_ID: u32 = 20;
const NICIRA_FLUSH_ZONE: u32 = 29;

pub mod kind {
    pub const HELLO: u8 = 0;
    pub const ERROR: u8 = 1;
    pub const ECHO_REQUEST: u8 = 2;
    pub const ECHO_REPLY: u8 = 3;
    pub const EXPERIMENTER: u8 = 4;
    pub const FEATURES_REQUEST: u8 = 5;
    pub const FEATURES_REPLY: u8 = 6;
    pub const PACKET_IN: u8 = 10;
    pub const PACKET_OUT: u8 = 13;
    pub const FLOW_MOD: u8 = 14;
    pub const MULTIPART_REQUEST: u8 = 18;
    pub const MULTIPART_REPLY: u8 = 19;
    pub const BARRIER_REQUEST: u8 = 20;
    pub const BARRIER_REPLY: u8 = 21;
    pub const METER_MOD: u8 = 29;
    pub const BUNDLE_CONTROL: u8 = 33;
    pub const BUNDLE_ADD: u8 = 34;
}

pub mod multipart {
    pub const FLOWS: u16 = 1;
    pub const PORT_STATISTICS: u16 = 4;
    pub const METER_STATISTICS: u16 = 9;
    pub const METERS: u16 = 10;
    pub const PORTS: u16 = 13;
    pub const FLOW_MONITOR: u16 = 16;
}

/// A reply's number is one higher than its request's.
#[derive(Clone, Copy)]
pub enum BundleStep {
    Open = 0,
    Commit = 4,
    Discard = 6,
}

/// One whole message.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    version: u8,
    kind: u8,
    pub xid: Xid,
    body: &'a [u8],
}

/// A frame that a flow has copied to the controller.
pub struct PacketIn<'a> {
    /// That flow's.
    pub table: u8,
    pub cookie: u64,
    /// The input port, and the registers that are not zero.
    pub fields: Match,
    pub frame: &'a [u8],
}

pub enum Message<'a> {
    EchoRequest(&'a [u8]),
    Refusal(Refusal),
    Features {
        datapath_id: u64,
    },
    Flows {
        entries: &'a [u8],
        last: bool,
    },
    FlowUpdates(&'a [u8]),
    Meters {
        entries: &'a [u8],
        last: bool,
    },
    MeterStatistics(&'a [u8]),
    PortStatistics(&'a [u8]),
    Ports {
        local_name: Option<String>,
    },
    PacketIn(PacketIn<'a>),
    Committed,
    Barrier,
    /// Other asynchronous messages, and replies that only say that all is well.
    Other,
}

impl<'a> Frame<'a> {
    /// Splits the first message off `bytes`, once all of it is there.
    pub fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>, Error> {
        let Some(&[version, kind, len_high, len_low, xid @ ..]) = bytes.first_chunk::<HEADER_LEN>()
        else {
            return Ok(None);
        };
        let len = u16::from_be_bytes([len_high, len_low]).into();
        if len < HEADER_LEN {
            return Err(Error::Protocol("a message is shorter than its header"));
        }
        Ok(bytes.split_off(..len).map(|message| Self {
            version,
            kind,
            xid: u32::from_be_bytes(xid),
            body: &message[HEADER_LEN..],
        }))
    }

    /// Checks that this is a hello from a peer that speaks our version.
    pub fn check_hello(self) -> Result<(), Error> {
        if self.kind != kind::HELLO {
            return Err(Error::Protocol("the first message is not a hello"));
        }
        let mut elements = Reader(self.body);
        let bitmap = std::iter::from_fn(|| elements.padded_block())
            .find(|&(kind, _)| kind == HELLO_VERSION_BITMAP)
            .and_then(|(_, bitmaps)| Reader(bitmaps).u32());
        let offers = |version: &u8| match bitmap {
            Some(bitmap) => bitmap >> version & 1 == 1,
            None => *version <= self.version,
        };
        if offers(&VERSION) {
            return Ok(());
        }
        let name = |version| format!("OpenFlow 1.{}", version - 1);
        let names: Vec<_> = (1..=VERSION + 1).filter(offers).map(name).collect();
        let offered = if names.is_empty() {
            "unknown versions".to_owned()
        } else {
            names.join(", ")
        };
        Err(Error::Version { offered })
    }

    pub fn decode(self) -> Result<Message<'a>, Error> {
        if self.version != VERSION {
            return Err(Error::Protocol("a message is not in the agreed version"));
        }
        self.decode_body()
            .ok_or(Error::Protocol("a message is cut short"))
    }

    fn decode_body(self) -> Option<Message<'a>> {
        let mut body = Reader(self.body);
        Some(match self.kind {
            kind::ECHO_REQUEST => Message::EchoRequest(self.body),
            kind::ERROR => Message::Refusal(Refusal::read(body)?),
            kind::FEATURES_REPLY => Message::Features {
                datapath_id: body.u64()?,
            },
            kind::PACKET_IN => {
                body.skip(7)?; // The buffer, length and reason.
                let table = body.u8()?;
                let cookie = body.u64()?;
                let fields = read_match(&mut body)?;
                body.skip(2)?;
                Message::PacketIn(PacketIn {
                    table,
                    cookie,
                    fields,
                    frame: body.0,
                })
            }
            kind::BARRIER_REPLY => Message::Barrier,
            kind::BUNDLE_CONTROL => {
                body.skip(4)?;
                if body.u16()? == BundleStep::Commit as u16 + 1 {
                    Message::Committed
                } else {
                    Message::Other
                }
            }
            kind::MULTIPART_REPLY => {
                let (subject, flags) = (body.u16()?, body.u16()?);
                body.skip(4)?;
                match subject {
                    multipart::FLOWS => Message::Flows {
                        entries: body.0,
                        last: flags & MULTIPART_MORE == 0,
                    },
                    multipart::FLOW_MONITOR => Message::FlowUpdates(body.0),
                    multipart::METERS => Message::Meters {
                        entries: body.0,
                        last: flags & MULTIPART_MORE == 0,
                    },
                    multipart::METER_STATISTICS => Message::MeterStatistics(body.0),
                    multipart::PORT_STATISTICS => Message::PortStatistics(body.0),
                    multipart::PORTS => read_ports(body)?,
                    _ => Message::Other,
                }
            }
            _ => Message::Other,
        })
    }
}

fn read_ports(mut ports: Reader) -> Option<Message<'static>> {
    let mut local_name = None;
    while !ports.is_empty() {
        let (number, len) = (OfPort(ports.u32()?), usize::from(ports.u16()?));
        let mut port = Reader(ports.take(len.checked_sub(6)?)?);
        if number == OfPort::LOCAL {
            port.skip(10)?; // The hardware address and padding.
            let name = port.take(16)?.split(|&byte| byte == 0).next()?;
            local_name = Some(String::from_utf8_lossy(name).into_owned());
        }
    }
    Some(Message::Ports { local_name })
}

pub(super) fn begin(out: &mut Vec<u8>, kind: u8, xid: Xid) -> usize {
    let start = out.begin(u16::from_be_bytes([VERSION, kind]));
    out.put_u32(xid);
    start
}

pub(super) fn begin_bundled(out: &mut Vec<u8>, xid: Xid, bundle: u32) -> usize {
    let start = begin(out, kind::BUNDLE_ADD, xid);
    out.put_u32(bundle);
    out.put_bytes(0, 2);
    out.put_u16(BUNDLE_ATOMIC_AND_ORDERED);
    start
}

/// A message whose body is known to fit: a constant, or one that arrived in a message.
pub fn plain(kind: u8, xid: Xid, body: &[u8]) -> Vec<u8> {
    let mut out = vec![VERSION, kind];
    out.put_u16((HEADER_LEN + body.len()) as u16);
    out.put_u32(xid);
    out.extend_from_slice(body);
    out
}

pub fn hello() -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u16(HELLO_VERSION_BITMAP);
    body.put_u16(8);
    body.put_u32(1 << VERSION);
    plain(kind::HELLO, 0, &body)
}

pub fn multipart_request(xid: Xid, subject: u16, request: &[u8]) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u16(subject);
    body.put_bytes(0, 6);
    body.extend_from_slice(request);
    plain(kind::MULTIPART_REQUEST, xid, &body)
}

pub fn bundle_control(xid: Xid, bundle: u32, step: BundleStep) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u32(bundle);
    body.put_u16(step as u16);
    body.put_u16(BUNDLE_ATOMIC_AND_ORDERED);
    plain(kind::BUNDLE_CONTROL, xid, &body)
}

pub fn packet_out(from: OfPort, actions: &[Action], frame: &[u8]) -> Result<Vec<u8>, EncodeError> {
    let mut list = Vec::new();
    (actions.iter()).try_for_each(|action| put_action(&mut list, action))?;
    let mut out = Vec::new();
    let start = begin(&mut out, kind::PACKET_OUT, 0);
    out.put_u32(NO_BUFFER);
    out.put_u32(from.0);
    // A list too long for this is too long for the message as well.
    out.put_u16(list.len() as u16);
    out.put_bytes(0, 6);
    out.extend(list.iter().chain(frame));
    out.end(start).map(|()| out)
}

pub fn flush_conntrack_zone(xid: Xid, zone: u16) -> Vec<u8> {
    nicira_request(xid, NICIRA_FLUSH_ZONE, zone)
}

pub fn set_controller_id(xid: Xid, id: u16) -> Vec<u8> {
    nicira_request(xid, NICIRA_SET_CONTROLLER_ID, id)
}

fn nicira_request(xid: Xid, subtype: u32, argument: u16) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u32(NICIRA);
    body.put_u32(subtype);
    body.put_bytes(0, 6);
    body.put_u16(argument);
    plain(kind::EXPERIMENTER, xid, &body)
}
