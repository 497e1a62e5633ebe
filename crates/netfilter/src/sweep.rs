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

use serde::{Deserialize, Serialize};

use crate::connections::{Connection, Judge};
use crate::conntrack::{Dump, Editor, Entry, IPS_ASSURED, IPS_EXPECTED, tcp};
use crate::tools::Tools;
use crate::{Error, Snapshot};

/// Segments do not renew a tombstone, and it must outlast their retransmissions.
const SHORTEST_TOMBSTONE_SECONDS: u32 = 3600;
/// TCP, DCCP and SCTP: conntrack may take a packet from the middle of a session for its start.
const WITH_SESSIONS: [u8; 3] = [6, 33, 132];

/// What is done to a conntrack entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Deleted,
    /// Made a tombstone.
    Cut,
    /// A tombstone whose connection is allowed again.
    Restored,
}

/// What a whole sweep found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Swept {
    /// The entries that it deleted or cut.
    pub revoked: usize,
    pub has_tombstones: bool,
}

/// One pass over the table, in as many slices as the caller likes.
pub(crate) struct Sweep {
    dump: Dump,
    editor: Editor,
    /// Those that have an entry.
    pub zones: BTreeSet<u16>,
    swept: Swept,
}

impl Sweep {
    pub fn start() -> Result<Self, Error> {
        Ok(Self {
            dump: Dump::start().map_err(unavailable)?,
            editor: Editor::open().map_err(unavailable)?,
            zones: BTreeSet::new(),
            swept: Swept::default(),
        })
    }

    /// Blocks for about `slice`. `None` if there is more to do.
    pub fn advance(
        &mut self,
        rules: &Snapshot,
        slice: Duration,
        mut on_change: impl FnMut(Fate, &Connection),
    ) -> Result<Option<Swept>, Error> {
        let (judge, started) = (Judge::new(rules), Instant::now());
        loop {
            let mut entries = Vec::new();
            let is_last = self.dump.read_more(&mut entries).map_err(unavailable)?;
            for entry in &entries {
                let done = self.treat(entry, fate(&judge, entry));
                if let Some(fate) = done.map_err(unavailable)? {
                    on_change(fate, &entry.connection);
                }
            }
            if is_last || started.elapsed() >= slice {
                return Ok(is_last.then_some(self.swept));
            }
        }
    }

    fn treat(&mut self, entry: &Entry, fate: Option<Fate>) -> io::Result<Option<Fate>> {
        self.zones.insert(entry.connection.zone);
        let seconds = entry.seconds_left.max(SHORTEST_TOMBSTONE_SECONDS);
        let is_done = match fate {
            None => false,
            Some(Fate::Deleted) => self.editor.delete(entry)?,
            Some(Fate::Cut) => self.editor.set_tcp_state(entry, tcp::SYN_SENT, seconds)?,
            Some(Fate::Restored) => self
                .editor
                .set_tcp_state(entry, tcp::ESTABLISHED, seconds)?,
        };
        let fate = fate.filter(|_| is_done);
        self.swept.revoked += usize::from(matches!(fate, Some(Fate::Deleted | Fate::Cut)));
        self.swept.has_tombstones |= fate.map_or(is_tombstone(entry), |fate| fate == Fate::Cut);
        Ok(fate)
    }
}

fn is_tombstone(entry: &Entry) -> bool {
    entry.tcp_state == Some(tcp::SYN_SENT) && entry.status & IPS_ASSURED != 0
}

fn fate(judge: &Judge<'_>, entry: &Entry) -> Option<Fate> {
    let connection = &entry.connection;
    // One that a helper announced needs no rule.
    if entry.status & IPS_EXPECTED != 0 {
        return None;
    }
    if !judge.is_revoked(connection)? {
        return is_tombstone(entry).then_some(Fate::Restored);
    }
    let could_be_picked_up = WITH_SESSIONS.contains(&connection.protocol)
        && judge.is_revoked(&connection.reversed()) == Some(false);
    match entry.tcp_state {
        _ if !could_be_picked_up => Some(Fate::Deleted),
        Some(tcp::ESTABLISHED..=tcp::CLOSE_WAIT) => Some(Fate::Cut),
        // A handshake or a close times out soon. The other protocols have no tombstones, and
        // their entries at least keep them cut under our rules.
        _ => None,
    }
}

fn unavailable(cause: io::Error) -> Error {
    Error::Unavailable(format!(
        "cannot reach conntrack by netlink (module nf_conntrack_netlink): {cause}"
    ))
}

/// Sweeps once by the guests' present rules, and names each entry that it changes. It needs root.
pub async fn forget_revoked(on_change: impl FnMut(Fate, &Connection)) -> Result<(), Error> {
    let rules = Tools::open(false).await?.read().await?;
    (Sweep::start()?.advance(&rules, Duration::MAX, on_change)).map(drop)
}
