//! Flow modifications, dumps and monitors.

use bytes::BufMut;

use super::decode_match::read_match;
use super::encode_actions::{put_instructions, real_table};
use super::message::{self, Xid};
use super::{EncodeError, MATCH_TYPE_OXM, NO_TABLE, Reader, Writer, decode_actions};
use crate::{Action, CountedFlow, Field, Flow, FlowKey, FlowMod, InstalledFlow, Match};

/// No buffered packet, any output port, any group.
const ANY: u32 = u32::MAX;
/// Its type, its length and padding.
const EMPTY_MATCH: [u8; 8] = [0, MATCH_TYPE_OXM as u8, 0, 4, 0, 0, 0, 0];
/// Additions, removals and modifications, with their instructions.
const MONITOR_FLAGS: u16 = 0b1_1110;

mod update_event {
    pub const ADDED: u16 = 1;
    pub const REMOVED: u16 = 2;
    pub const MODIFIED: u16 = 3;
    pub const ABBREVIATED: u16 = 4;
    pub const PAUSED: u16 = 5;
    pub const RESUMED: u16 = 6;
}

#[derive(Clone, Copy)]
enum Command {
    Add = 0,
    Delete = 3,
    DeleteStrict = 4,
}

#[derive(Clone, Copy)]
struct Request<'a> {
    command: Command,
    table: u8,
    priority: u16,
    cookie: u64,
    cookie_mask: u64,
    hard_timeout: u16,
    matches: &'a Match,
    /// Spell "untagged" as a TCI of zero under a full mask.
    whole_tci: bool,
    actions: &'a [Action],
}

/// Appends the messages that add `change` to a bundle. After an error `out` is not fit to send.
pub fn put_change(
    out: &mut Vec<u8>,
    xid: Xid,
    bundle: u32,
    change: &FlowMod,
) -> Result<(), EncodeError> {
    match *change {
        FlowMod::Add {
            cookie: u64::MAX, ..
        } => Err(EncodeError::Cookie),
        FlowMod::Add { ref flow, cookie } => {
            let delete = Request::delete_strict(&flow.key)?;
            delete.put_for_untagged_twin(out, xid, bundle)?;
            let add = Request {
                command: Command::Add,
                cookie,
                actions: &flow.actions,
                ..delete
            };
            add.put(out, xid, bundle)
        }
        FlowMod::DeleteStrict(ref key) => {
            let delete = Request::delete_strict(key)?;
            delete.put_for_untagged_twin(out, xid, bundle)?;
            delete.put(out, xid, bundle)
        }
        FlowMod::Delete {
            table,
            ref matches,
            cookie,
        } => Request {
            command: Command::Delete,
            table: table.map_or(Ok(NO_TABLE), real_table)?,
            priority: 0,
            cookie: cookie.unwrap_or(0),
            cookie_mask: cookie.map_or(0, |_| u64::MAX),
            hard_timeout: 0,
            matches,
            whole_tci: false,
            actions: &[],
        }
        .put(out, xid, bundle),
    }
}

/// Appends the message that adds a flow for `seconds`, outside any bundle.
pub fn put_temporary(
    out: &mut Vec<u8>,
    xid: Xid,
    flow: &Flow,
    cookie: u64,
    seconds: u16,
) -> Result<(), EncodeError> {
    let add = Request {
        command: Command::Add,
        cookie,
        hard_timeout: seconds,
        actions: &flow.actions,
        ..Request::delete_strict(&flow.key)?
    };
    add.put_alone(out, xid)
}

impl<'a> Request<'a> {
    fn delete_strict(key: &'a FlowKey) -> Result<Self, EncodeError> {
        Ok(Self {
            command: Command::DeleteStrict,
            table: real_table(key.table)?,
            priority: key.priority,
            cookie: 0,
            cookie_mask: 0,
            hard_timeout: 0,
            matches: &key.matches,
            whole_tci: false,
            actions: &[],
        })
    }

    /// OVS keeps OpenFlow 1.0's `vlan_tci=0` and the later `vlan_tci=0/0x1fff` as two rules, but
    /// dumps them alike. One key stands for both, so whatever removes one must remove the other.
    fn put_for_untagged_twin(
        self,
        out: &mut Vec<u8>,
        xid: Xid,
        bundle: u32,
    ) -> Result<(), EncodeError> {
        if self.matches.get_exact(Field::VlanVid) != Some(0) {
            return Ok(());
        }
        let twin = Self {
            whole_tci: true,
            ..self
        };
        twin.put(out, xid, bundle)
    }

    fn put(self, out: &mut Vec<u8>, xid: Xid, bundle: u32) -> Result<(), EncodeError> {
        let outer = message::begin_bundled(out, xid, bundle);
        self.put_alone(out, xid)?;
        out.end(outer)
    }

    fn put_alone(self, out: &mut Vec<u8>, xid: Xid) -> Result<(), EncodeError> {
        let start = message::begin(out, message::kind::FLOW_MOD, xid);
        out.put_u64(self.cookie);
        out.put_u64(self.cookie_mask);
        out.extend([self.table, self.command as u8]);
        out.put_u16(0); // No idle timeout.
        out.put_u16(self.hard_timeout);
        out.put_u16(self.priority);
        [ANY; 3].into_iter().for_each(|word| out.put_u32(word));
        out.put_bytes(0, 4); // No flags or importance.
        self.put_match(out)?;
        put_instructions(out, self.actions)?;
        out.end(start)
    }

    fn put_match(self, out: &mut Vec<u8>) -> Result<(), EncodeError> {
        if !self.matches.is_valid() {
            return Err(EncodeError::Match);
        }
        let start = out.begin(MATCH_TYPE_OXM);
        for entry in self.matches.entries() {
            if self.whole_tci && entry.code() == Field::VlanVid.info().code {
                out.put_u32(Field::VlanTci.info().code.header(false, 2));
                out.put_u16(0);
            } else {
                out.extend_from_slice(entry.bytes);
            }
        }
        out.end(start)?;
        out.pad_from(start);
        Ok(())
    }
}

/// Asks for the flows of one table, or of all.
pub fn dump_request(xid: Xid, table: Option<u8>) -> Vec<u8> {
    let mut body = vec![table.unwrap_or(NO_TABLE), 0, 0, 0];
    body.put_u32(ANY);
    body.put_u32(ANY);
    body.put_bytes(0, 20); // Padding, and any cookie.
    body.extend(EMPTY_MATCH);
    message::multipart_request(xid, message::multipart::FLOWS, &body)
}

/// Appends the flows in one part of a dump. `None` means that their lengths do not add up.
pub fn read_dump(body: &[u8], flows: &mut Vec<CountedFlow>) -> Option<()> {
    let mut reader = Reader(body);
    while !reader.is_empty() {
        flows.push(counted_flow(reader.entry()?)?);
    }
    Some(())
}

fn counted_flow(mut entry: Reader) -> Option<CountedFlow> {
    let table = entry.u8()?;
    entry.skip(9)?; // Padding and age.
    let (priority, idle_timeout, hard_timeout) = (entry.u16()?, entry.u16()?, entry.u16()?);
    entry.skip(6)?; // Flags, importance and padding.
    let cookie = entry.u64()?;
    let packets = entry.u64()?;
    entry.skip(8)?; // Bytes.
    let matches = read_match(&mut entry)?;
    let actions = decode_actions::instructions(entry.0);
    let installed = InstalledFlow {
        flow: Flow::new(table, priority, matches, actions),
        cookie,
        idle_timeout,
        hard_timeout,
    };
    Some(CountedFlow { installed, packets })
}

/// Asks to hear of changes to any flow. The request's id is also the monitor's.
pub fn monitor_request(xid: Xid) -> Vec<u8> {
    let mut body = Vec::new();
    [xid, ANY, ANY]
        .into_iter()
        .for_each(|word| body.put_u32(word));
    body.put_u16(MONITOR_FLAGS);
    body.extend([NO_TABLE, Command::Add as u8]);
    body.extend(EMPTY_MATCH);
    message::multipart_request(xid, message::multipart::FLOW_MONITOR, &body)
}

pub enum FlowUpdate {
    Changed(InstalledFlow),
    /// Stands for changes that were made over this connection.
    Own,
    Paused,
    Resumed,
    Unreadable,
}

/// The entries of one message from a flow monitor.
pub fn read_updates(body: &[u8]) -> impl Iterator<Item = FlowUpdate> {
    let mut reader = Reader(body);
    std::iter::from_fn(move || {
        if reader.is_empty() {
            return None;
        }
        let entry = reader.entry();
        if entry.is_none() {
            reader = Reader(&[]);
        }
        Some(
            entry
                .and_then(flow_update)
                .unwrap_or(FlowUpdate::Unreadable),
        )
    })
}

fn flow_update(mut entry: Reader) -> Option<FlowUpdate> {
    match entry.u16()? {
        update_event::ADDED | update_event::REMOVED | update_event::MODIFIED => {}
        update_event::ABBREVIATED => return Some(FlowUpdate::Own),
        update_event::PAUSED => return Some(FlowUpdate::Paused),
        update_event::RESUMED => return Some(FlowUpdate::Resumed),
        _ => return None,
    }
    let table = entry.u8()?;
    entry.skip(1)?; // The reason for a removal.
    let (idle_timeout, hard_timeout, priority) = (entry.u16()?, entry.u16()?, entry.u16()?);
    entry.skip(4)?;
    let cookie = entry.u64()?;
    let matches = read_match(&mut entry)?;
    let actions = decode_actions::instructions(entry.0);
    Some(FlowUpdate::Changed(InstalledFlow {
        flow: Flow::new(table, priority, matches, actions),
        cookie,
        idle_timeout,
        hard_timeout,
    }))
}
