//! The state of a connection, without I/O: bytes in, bytes and replies out.

use tokio::sync::oneshot;

use super::watch::Feed;
use crate::wire::flow::read_dump;
use crate::wire::message::{self, Frame, Message, Xid, kind};
use crate::wire::refusal::Refusal;
use crate::wire::{meter, port};
use crate::{CountedFlow, Error, PacketIn, PortCounters};

const MAX_DUMPED_FLOWS: usize = 2_000_000;
/// Four times what a datapath has room for.
const MAX_DUMPED_METERS: usize = 1 << 20;
/// One flow may take 64 KiB, so their number is no bound on memory.
const MAX_DUMP_BYTES: usize = 512 << 20;
/// Requests wait for an empty queue, so only echoes to a peer that never reads can reach this.
const MAX_UNSENT_BYTES: usize = 1 << 20;

/// A run of requests with consecutive ids, of which the last is a barrier.
#[derive(Clone, Copy)]
pub struct Exchange {
    pub first: Xid,
    pub barrier: Xid,
}

impl Exchange {
    fn covers(self, xid: Xid) -> bool {
        xid.wrapping_sub(self.first) <= self.barrier.wrapping_sub(self.first)
    }
}

/// What the switch said during an exchange.
#[derive(Default)]
pub struct Replies {
    pub first_refusal: Option<(Xid, Refusal)>,
    pub datapath_id: Option<u64>,
    pub local_port_name: Option<String>,
    pub flows: Vec<CountedFlow>,
    pub ports: Vec<PortCounters>,
    pub dump_finished: bool,
    pub committed: bool,
    dump_bytes: usize,
    pub meters: meter::Dump,
}

pub type PacketHandler = Box<dyn FnMut(PacketIn<'_>) + Send>;

pub enum Command {
    /// Collect replies from now on. An earlier exchange that was abandoned is forgotten.
    Expect(Exchange, oneshot::Sender<Replies>),
    /// Whole messages.
    Send(Vec<u8>),
    /// Pass flow updates on from now on.
    Watch(Feed),
    /// Pass packets on from now on.
    HandlePackets(PacketHandler),
}

struct Pending {
    exchange: Exchange,
    replies: Replies,
    done: oneshot::Sender<Replies>,
}

pub struct Session {
    pub unsent: Vec<u8>,
    greeted: bool,
    pending: Option<Pending>,
    feed: Option<Feed>,
    packet_handler: PacketHandler,
}

impl Session {
    pub fn new() -> Self {
        Self {
            unsent: message::hello(),
            greeted: false,
            pending: None,
            feed: None,
            packet_handler: Box::new(|_| {}),
        }
    }

    pub fn takes_commands(&self) -> bool {
        self.greeted && self.unsent.is_empty()
    }

    pub fn obey(&mut self, command: Command) {
        match command {
            Command::Send(messages) => self.unsent.extend(messages),
            Command::Watch(feed) => self.feed = Some(feed),
            Command::HandlePackets(handler) => self.packet_handler = handler,
            Command::Expect(exchange, done) => {
                self.pending = Some(Pending {
                    exchange,
                    replies: Replies::default(),
                    done,
                });
            }
        }
    }

    pub fn probe(&mut self) {
        self.unsent
            .extend(message::plain(kind::ECHO_REQUEST, 0, &[]));
    }

    /// Handles and removes the whole messages at the front of `received`.
    pub fn consume(&mut self, received: &mut Vec<u8>) -> Result<(), Error> {
        let mut rest = received.as_slice();
        while let Some(frame) = Frame::take(&mut rest)? {
            if self.greeted {
                self.handle(frame.xid, frame.decode()?)?;
            } else {
                frame.check_hello()?;
                self.greeted = true;
            }
        }
        received.drain(..received.len() - rest.len());
        Ok(())
    }

    fn handle(&mut self, xid: Xid, message: Message) -> Result<(), Error> {
        match message {
            Message::EchoRequest(_) if self.unsent.len() > MAX_UNSENT_BYTES => {
                return Err(Error::Protocol("it asks for echoes and reads none"));
            }
            Message::EchoRequest(data) => {
                self.unsent
                    .extend(message::plain(kind::ECHO_REPLY, xid, data));
            }
            Message::FlowUpdates(entries) => {
                if let Some(feed) = &mut self.feed {
                    feed.report(entries);
                }
            }
            Message::PacketIn(packet) => (self.packet_handler)(packet),
            reply => self.handle_reply(xid, reply)?,
        }
        Ok(())
    }

    fn handle_reply(&mut self, xid: Xid, message: Message) -> Result<(), Error> {
        let Some(pending) = self.pending.as_mut().filter(|p| p.exchange.covers(xid)) else {
            if let Message::Refusal(refusal) = message {
                tracing::debug!("OpenFlow error for an abandoned request: {refusal}");
            }
            return Ok(());
        };
        pending.replies.record(xid, &message)?;
        let finished = |p: &mut Pending| xid == p.exchange.barrier;
        if matches!(message, Message::Barrier | Message::Refusal(_))
            && let Some(pending) = self.pending.take_if(finished)
        {
            // The caller may have given up.
            let _ = pending.done.send(pending.replies);
        }
        Ok(())
    }
}

impl Replies {
    fn count_dumped(&mut self, entries: &[u8]) -> Result<(), Error> {
        self.dump_bytes += entries.len();
        if self.dump_bytes > MAX_DUMP_BYTES {
            return Err(Error::Protocol("a dump is larger than 512 MiB"));
        }
        Ok(())
    }

    fn record(&mut self, xid: Xid, message: &Message) -> Result<(), Error> {
        match *message {
            Message::Refusal(refusal) => {
                self.first_refusal.get_or_insert((xid, refusal));
            }
            Message::Features { datapath_id } => self.datapath_id = Some(datapath_id),
            Message::Ports {
                local_name: Some(ref name),
            } => self.local_port_name = Some(name.clone()),
            Message::Flows { entries, last } => {
                self.count_dumped(entries)?;
                read_dump(entries, &mut self.flows)
                    .ok_or(Error::Protocol("a dumped flow is cut short"))?;
                if self.flows.len() > MAX_DUMPED_FLOWS {
                    return Err(Error::TooManyFlows(MAX_DUMPED_FLOWS));
                }
                self.dump_finished = last;
            }
            Message::Meters { entries, last } => (self.meters.read_meters(entries, last))
                .ok_or(Error::Protocol("a dumped meter is cut short"))?,
            Message::MeterStatistics(entries) => (self.meters.read_statistics(entries))
                .ok_or(Error::Protocol("a meter's statistics are cut short"))?,
            Message::PortStatistics(entries) => {
                self.count_dumped(entries)?;
                port::read_statistics(entries, &mut self.ports)
                    .ok_or(Error::Protocol("a port's statistics are cut short"))?;
            }
            Message::Committed => self.committed = true,
            _ => {}
        }
        if self.meters.len() > MAX_DUMPED_METERS {
            return Err(Error::Protocol("its list of meters has no end"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dump_one_flow(replies: &mut Replies) -> Result<(), Error> {
        let mut entries = [0; 56];
        entries[1] = 56; // Its length.
        entries[49] = 1; // The type of its match.
        entries[51] = 4; // The length of its match.
        let (entries, last) = (&entries[..], false);
        replies.record(1, &Message::Flows { entries, last })
    }

    #[test]
    fn a_dump_is_bounded_in_bytes() {
        let mut replies = Replies {
            dump_bytes: MAX_DUMP_BYTES - 56,
            ..Replies::default()
        };
        dump_one_flow(&mut replies).unwrap();
        let error = dump_one_flow(&mut replies).unwrap_err();
        assert!(error.to_string().contains("512 MiB"), "{error}");
    }

    #[test]
    fn a_dump_is_bounded_in_flows() {
        let mut replies = Replies::default();
        dump_one_flow(&mut replies).unwrap();
        replies
            .flows
            .resize(MAX_DUMPED_FLOWS - 1, replies.flows[0].clone());
        dump_one_flow(&mut replies).unwrap();
        assert!(matches!(
            dump_one_flow(&mut replies),
            Err(Error::TooManyFlows(_))
        ));
    }

    #[test]
    fn a_dump_of_meters_is_bounded() {
        let (mut replies, entry) = (Replies::default(), [0, 8, 0, 1, 0, 0, 0, 1]);
        let mut dump = |entries: &[u8]| {
            replies.record(
                1,
                &Message::Meters {
                    entries,
                    last: false,
                },
            )
        };
        dump(&entry.repeat(MAX_DUMPED_METERS)).unwrap();
        assert!(dump(&entry).unwrap_err().to_string().contains("no end"));
    }

    #[test]
    fn unread_echoes_do_not_pile_up() {
        let mut session = Session::new();
        session.consume(&mut message::hello()).unwrap();
        let echo = message::plain(kind::ECHO_REQUEST, 1, &[0; 60_000]);
        let error = session.consume(&mut echo.repeat(20)).unwrap_err();
        assert!(error.to_string().contains("reads none"), "{error}");
        assert!(session.unsent.len() < MAX_UNSENT_BYTES + echo.len());
    }
}
