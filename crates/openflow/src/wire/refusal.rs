//! A switch's error messages, in words.

use super::{NICIRA, Reader};

const REQUEST: u16 = 1;
const ACTION: u16 = 2;
const INSTRUCTION: u16 = 3;
const MATCH: u16 = 4;
const FLOW: u16 = 5;
const MONITOR: u16 = 16;
const METER: u16 = 12;
const BUNDLE: u16 = 17;
const EXPERIMENTER: u16 = 0xffff;

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{} (OpenFlow error type {kind}, code {code})", standard(*kind, *code))]
    Standard { kind: u16, code: u16 },
    #[error("{} (Open vSwitch error {code})", nicira(*code))]
    Nicira { code: u16 },
    #[error("error {code} of vendor {vendor:#x}")]
    Vendor { vendor: u32, code: u16 },
}

impl Refusal {
    pub(super) fn read(mut body: Reader) -> Option<Self> {
        Some(match (body.u16()?, body.u16()?) {
            (EXPERIMENTER, code) => match body.u32()? {
                NICIRA => Self::Nicira { code },
                vendor => Self::Vendor { vendor, code },
            },
            (kind, code) => Self::Standard { kind, code },
        })
    }

    /// Whether the fault lies with the bundle or the connection, whichever message drew it.
    pub fn spares_the_flow(self) -> bool {
        match self {
            Self::Standard { kind, code } => kind == BUNDLE || (kind, code) == (REQUEST, 10),
            Self::Nicira { .. } | Self::Vendor { .. } => false,
        }
    }
}

fn standard(kind: u16, code: u16) -> &'static str {
    match (kind, code) {
        (REQUEST, 0) => "unsupported OpenFlow version",
        (REQUEST, 1..=4) => "unsupported request",
        (REQUEST, 5) | (ACTION, 6) | (INSTRUCTION, 8) | (MATCH, 11) | (FLOW, 4) | (BUNDLE, 1) => {
            "not permitted"
        }
        (REQUEST, 6) => "wrong message length",
        (REQUEST, 9) | (FLOW, 2) => "no such table",
        (REQUEST, 10) => "another controller has taken the primary role",
        (REQUEST, 11) => "invalid port",
        (REQUEST, _) => "bad request",
        (ACTION, 0 | 2 | 3) => "unsupported action",
        (ACTION, 1 | 14) => "wrong action length",
        (ACTION, 4) => "invalid output port",
        (ACTION, 5) => "invalid action argument",
        (ACTION, 7) => "too many actions",
        (ACTION, 8) => "invalid queue",
        (ACTION, 9) => "no such group",
        (ACTION, 10) => "an action needs a header that the match does not guarantee",
        (ACTION, 11) => "actions in an unsupported order",
        (ACTION, 12) => "too many VLAN tags",
        (ACTION, 13) => "an action names an unsupported field",
        (ACTION, 15) => "a field cannot be set, or not to that value",
        (ACTION, _) => "bad action",
        (INSTRUCTION, 0 | 1 | 5 | 6) => "unsupported instruction",
        (INSTRUCTION, 2) => "goto_table must name a later table",
        (INSTRUCTION, 9) => "repeated instruction",
        (INSTRUCTION, _) => "bad instruction",
        (MATCH, 3 | 4 | 8) => "a match field does not allow that mask",
        (MATCH, 6) => "unsupported match field",
        (MATCH, 7) => "invalid value in a match field",
        (MATCH, 9) => "a match field lacks its prerequisite",
        (MATCH, 10) => "repeated match field",
        (MATCH, _) => "bad match",
        (FLOW, 1) => "the table is full",
        (FLOW, 3) => "the flow overlaps another",
        (FLOW, _) => "the flow table refused the change",
        (MONITOR, _) => "unsupported flow monitor",
        (METER, 1) => "the meter exists already",
        (METER, 2) => "no such meter, or the datapath has none",
        (METER, 3) => "no such meter",
        (METER, 6) => "the datapath does not support the meter's rate",
        (METER, 7) => "the datapath does not support the meter's burst",
        (METER, 10) => "the datapath has no room for another meter",
        (METER, _) => "bad meter",
        (BUNDLE, 2) => "the switch no longer has the bundle",
        (BUNDLE, 5) => "too many open bundles",
        (BUNDLE, 12) => "too many messages in the bundle",
        (BUNDLE, 13) => "a message in the bundle failed",
        (BUNDLE, 14) => "the bundle was idle for longer than bundle-idle-timeout",
        (BUNDLE, _) => "bad bundle",
        _ => "unexpected error",
    }
}

fn nicira(code: u16) -> &'static str {
    match code {
        2 | 3 => "bad match",
        4 | 11 => "a reserved field is not zero",
        13 => "no such table",
        15 => "invalid conjunction, or one mixed with other actions",
        42 => "the datapath does not support this conntrack action",
        43 => "the datapath does not support this conntrack match",
        _ => "unexpected error",
    }
}
