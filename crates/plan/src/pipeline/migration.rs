//! What the flows of a live migration share. docs/dev/pipeline.md has the whole path.
//!
//! The switch learns that a guest runs on its target from its first frame there. It never learns
//! the reverse, since it would do so when it counts the guest's last packets on the source.

use model::PortId;
use openflow::{Action, Learn, LearnSpec, Match, OfPort, Subfield, eth_type};

use super::{COOKIE, MIGRATION_REGISTER, Table, priority};

/// No connection takes this id.
const NO_CONTROLLER: u16 = 0xfe2f;
/// Every frame of the guest's starts it anew.
pub(crate) const LEARNED_SECONDS: u16 = 300;

/// A bit of the migration register.
#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// A parent port's RARP has been copied to its subports.
    Copied,
    /// The frame has been learned from.
    Noted,
    /// Its addressee has been looked up.
    Located,
    /// Its addressee runs at the other end.
    Away,
}

impl Flag {
    pub fn bit(self) -> Subfield {
        MIGRATION_REGISTER.bits(self as u16, 1)
    }

    pub fn set(self) -> Action {
        let dst = self.bit();
        Action::Load { value: 1, dst }
    }

    pub fn is(self, is_set: bool, matches: Match) -> Match {
        let mask = 1 << self as u16;
        matches.masked(MIGRATION_REGISTER.field(), mask * u128::from(is_set), mask)
    }
}

/// What QEMU sends for each of a guest's interfaces as the guest resumes.
pub(crate) fn rarp(matches: Match) -> Match {
    matches.eth_type(eth_type::RARP)
}

/// On the kernel's datapath, cached flows follow a learned one only when ovs-vswitchd's main thread
/// next wakes, up to 0.5 s later. A packet for a controller wakes it.
pub(crate) fn wake_switch() -> Action {
    Action::Controller(NO_CONTROLLER)
}

/// What is learned of port `id` from frames that come by `ofport`. It goes with the last flow that
/// has this action.
pub(crate) fn learn(
    table: Table,
    (id, ofport): (PortId, OfPort),
    seconds: u16,
    specs: impl IntoIterator<Item = LearnSpec>,
) -> Action {
    Action::from(Learn {
        table: table.number,
        priority: priority::MIGRATED.0,
        hard_timeout: seconds,
        cookie: COOKIE << 32 | u64::from(id.0.as_u128() as u32 ^ ofport.0.rotate_right(16)),
        flags: Learn::DELETE_LEARNED,
        specs: specs.into_iter().collect(),
        ..Learn::default()
    })
}
