//! The OpenFlow 1.4 encoding, without I/O.

mod decode_actions;
mod decode_match;
mod encode_actions;
pub mod flow;
pub mod membership;
pub mod message;
pub mod meter;
pub mod port;
pub mod refusal;
#[cfg(test)]
mod tests;

use bytes::BufMut;

const NICIRA: u32 = 0x2320;

mod instruction_type {
    pub const GOTO_TABLE: u16 = 1;
    pub const APPLY_ACTIONS: u16 = 4;
    pub const METER: u16 = 6;
}

mod action_type {
    pub const OUTPUT: u16 = 0;
    pub const PUSH_VLAN: u16 = 17;
    pub const POP_VLAN: u16 = 18;
    pub const SET_QUEUE: u16 = 21;
    pub const SET_FIELD: u16 = 25;
    pub const EXPERIMENTER: u16 = 0xffff;
}

mod nat {
    pub const DESTINATION: u16 = 2;
    pub const ONE_IPV4_ADDRESS: u16 = 1;
}

mod nicira_action {
    pub const MOVE: u16 = 6;
    pub const LOAD: u16 = 7;
    pub const RESUBMIT: u16 = 14;
    pub const OUTPUT_FROM: u16 = 15;
    pub const LEARN: u16 = 16;
    pub const CONTROLLER: u16 = 20;
    pub const LOAD_MASKED: u16 = 33;
    pub const CONJUNCTION: u16 = 34;
    pub const CT: u16 = 35;
    pub const NAT: u16 = 36;
    pub const CONTROLLER2: u16 = 37;
    pub const LEARN_WITH_LIMIT: u16 = 45;
    pub const CLONE: u16 = 42;
    pub const CT_CLEAR: u16 = 43;
}

mod controller_property {
    pub const ID: u16 = 1;
    pub const METER: u16 = 5;
}

/// The parts of the word that starts each entry of a learn action.
mod learn_spec {
    pub const LEN_MASK: u16 = 0x03ff;
    pub const MATCH: u16 = 0;
    pub const LOAD: u16 = 1 << 11;
    pub const OUTPUT: u16 = 2 << 11;
    pub const FROM_VALUE: u16 = 1 << 13;
}

const MATCH_TYPE_OXM: u16 = 1;
const ETH_TYPE_VLAN: u16 = 0x8100;
const WHOLE_PACKET: u16 = 0xffff;
/// Why a packet goes to the controller: an action said so.
const REASON_ACTION: u8 = 1;
const RESUBMIT_SAME_PORT: u16 = 0xfff8;
const CT_COMMIT: u16 = 1;
const CT_FORCE: u16 = 2;
/// Means all tables or no table, so it never names one.
const NO_TABLE: u8 = 0xff;

/// Why a change cannot be put on the wire so that the switch would do what it says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodeError {
    #[error("the flow outgrows the 64 KiB of an OpenFlow message")]
    TooLong,
    #[error("a match names no real field or holds a value that does not fit")]
    Match,
    #[error("an action names no real field or holds a value that does not fit")]
    Value,
    #[error("an action names bits outside a field, or source and destination differ in width")]
    Subfield,
    #[error("goto_table must come last")]
    GotoNotLast,
    #[error("meter must come first")]
    MeterNotFirst,
    #[error("ct(exec(...)) cannot hold an instruction or another ct")]
    Nested,
    #[error("table 255 is reserved")]
    Table,
    #[error("the cookie of all ones is reserved")]
    Cookie,
}

/// Reads big-endian values off the front of a slice. `None` means that it ran out.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn skip(&mut self, len: usize) -> Option<()> {
        self.take(len).map(drop)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// Takes an entry that starts with its length, and returns what follows that.
    fn entry(&mut self) -> Option<Self> {
        let len = self.u16()?.checked_sub(2)?;
        self.take(len.into()).map(Self)
    }

    /// Takes a block that starts with its type and length: the type, and the whole block.
    fn block(&mut self) -> Option<(u16, &'a [u8])> {
        let mut header = Reader(self.0);
        let (kind, len) = (header.u16()?, header.u16()?);
        if len < 4 {
            return None;
        }
        Some((kind, self.take(len.into())?))
    }

    /// Like [`Self::block`], for one whose length leaves out its padding. Returns the body.
    fn padded_block(&mut self) -> Option<(u16, &'a [u8])> {
        let (kind, block) = self.block()?;
        self.skip(padding(block.len()))?;
        Some((kind, &block[4..]))
    }
}

/// The bytes that bring `len` to a multiple of eight.
fn padding(len: usize) -> usize {
    len.next_multiple_of(8) - len
}

/// Writes blocks that start with their type and length.
trait Writer {
    /// Starts a message, match, instruction or action: two bytes of type, two of length.
    fn begin(&mut self, kind: u16) -> usize;
    /// Fills in the length of what began at `start`.
    fn end(&mut self, start: usize) -> Result<(), EncodeError>;
    fn pad_from(&mut self, start: usize);
}

impl Writer for Vec<u8> {
    fn begin(&mut self, kind: u16) -> usize {
        let start = self.len();
        self.put_u16(kind);
        self.put_u16(0);
        start
    }

    fn end(&mut self, start: usize) -> Result<(), EncodeError> {
        let len = u16::try_from(self.len() - start).map_err(|_| EncodeError::TooLong)?;
        self[start + 2..start + 4].copy_from_slice(&len.to_be_bytes());
        Ok(())
    }

    fn pad_from(&mut self, start: usize) {
        self.put_bytes(0, padding(self.len() - start));
    }
}
