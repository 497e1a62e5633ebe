//! Brings conntrack into line with the rules.
//!
//! Our rules cut a revoked connection by themselves. But its entry keeps the other end from opening
//! one with the same ports, and the stock agent's rules accept whatever has an entry. So it is
//! deleted, unless the answering end's own rules would let conntrack pick the connection up again.
//!
//! Such a TCP entry becomes a tombstone: it is put back in state SYN_SENT. There conntrack finds the
//! opening end's segments invalid, so that only a rule can pass them under either agent, and still
//! takes the other end's for replies. No other entry in that state is assured.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use super::conntrack::{Dump, Entry, EntryWriter, IPS_ASSURED, IPS_EXPECTED, tcp};
use super::tools::Tools;
use crate::connections::{Connection, RuleEvaluator};
use crate::{Error, Snapshot, SweepSummary};

/// Segments do not renew a tombstone, and it must outlast their retransmissions.
const SHORTEST_TOMBSTONE_SECONDS: u32 = 3600;
/// TCP, DCCP and SCTP: conntrack may take a packet from the middle of a session for its start.
const WITH_SESSIONS: [u8; 3] = [6, 33, 132];

/// What is done to a conntrack entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SweepAction {
    Deleted,
    /// Made a tombstone.
    Cut,
    /// A tombstone whose connection is allowed again.
    Restored,
}

/// One pass over the table, in as many slices as the caller likes.
pub(crate) struct Sweep {
    dump: Dump,
    writer: EntryWriter,
    /// Those that have an entry.
    pub zones: BTreeSet<u16>,
    summary: SweepSummary,
}

impl Sweep {
    pub fn start() -> Result<Self, Error> {
        Ok(Self {
            dump: Dump::start().map_err(unavailable)?,
            writer: EntryWriter::open().map_err(unavailable)?,
            zones: BTreeSet::new(),
            summary: SweepSummary::default(),
        })
    }

    /// Blocks for about `slice`. `None` if there is more to do.
    pub fn advance(
        &mut self,
        rules: &Snapshot,
        slice: Duration,
        mut on_change: impl FnMut(SweepAction, &Connection),
    ) -> Result<Option<SweepSummary>, Error> {
        let (evaluator, started) = (RuleEvaluator::new(rules), Instant::now());
        loop {
            let mut entries = Vec::new();
            let is_last = self.dump.read_more(&mut entries).map_err(unavailable)?;
            for entry in &entries {
                let done = self.treat(entry, action(&evaluator, entry));
                if let Some(action) = done.map_err(unavailable)? {
                    on_change(action, &entry.connection);
                }
            }
            if is_last || started.elapsed() >= slice {
                return Ok(is_last.then_some(self.summary));
            }
        }
    }

    fn treat(
        &mut self,
        entry: &Entry,
        action: Option<SweepAction>,
    ) -> io::Result<Option<SweepAction>> {
        self.zones.insert(entry.connection.zone);
        let seconds = entry.seconds_left.max(SHORTEST_TOMBSTONE_SECONDS);
        let is_done = match action {
            None => false,
            Some(SweepAction::Deleted) => self.writer.delete(entry)?,
            Some(SweepAction::Cut) => self.writer.set_tcp_state(entry, tcp::SYN_SENT, seconds)?,
            Some(SweepAction::Restored) => {
                self.writer
                    .set_tcp_state(entry, tcp::ESTABLISHED, seconds)?
            }
        };
        let action = if is_done { action } else { None };
        self.summary.revoked += usize::from(matches!(
            action,
            Some(SweepAction::Deleted | SweepAction::Cut)
        ));
        self.summary.has_tombstones |=
            action.map_or(is_tombstone(entry), |action| action == SweepAction::Cut);
        Ok(action)
    }
}

fn is_tombstone(entry: &Entry) -> bool {
    entry.tcp_state == Some(tcp::SYN_SENT) && entry.status & IPS_ASSURED != 0
}

fn action(evaluator: &RuleEvaluator<'_>, entry: &Entry) -> Option<SweepAction> {
    let connection = &entry.connection;
    // One that a helper announced needs no rule.
    if entry.status & IPS_EXPECTED != 0 {
        return None;
    }
    if !evaluator.is_revoked(connection)? {
        return is_tombstone(entry).then_some(SweepAction::Restored);
    }
    let could_be_picked_up = WITH_SESSIONS.contains(&connection.protocol)
        && evaluator.is_revoked(&connection.reversed()) == Some(false);
    match entry.tcp_state {
        _ if !could_be_picked_up => Some(SweepAction::Deleted),
        Some(tcp::ESTABLISHED..=tcp::CLOSE_WAIT) => Some(SweepAction::Cut),
        // A handshake or a close times out soon. The other protocols have no tombstones, and
        // their entries at least keep them cut under our rules.
        _ => None,
    }
}

pub(super) fn unavailable(cause: io::Error) -> Error {
    Error::Unavailable(format!(
        "cannot reach conntrack by netlink (module nf_conntrack_netlink): {cause}"
    ))
}

/// Sweeps once by the guests' present rules, and names each entry that it changes. It needs root.
pub async fn forget_revoked(on_change: impl FnMut(SweepAction, &Connection)) -> Result<(), Error> {
    let rules = Tools::open(false).await?.read().await?;
    (Sweep::start()?.advance(&rules, Duration::MAX, on_change)).map(drop)
}
