//! Writing the journal on a thread of its own, so that a slow or full disk delays nothing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent::changes::{Change, Kind};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{Entry, FILE, LARGEST_FILE, OLDER_FILE};

pub(super) const QUEUED_ENTRIES: usize = 4096;
/// SIGTERM must end the agent within a second.
const LAST_WRITE_LIMIT: Duration = Duration::from_millis(400);

pub(crate) struct Journal {
    /// Each with the number of those before it that found no room.
    queue: mpsc::Sender<(usize, Box<Entry>)>,
    dropped: usize,
    writer: JoinHandle<()>,
}

impl Journal {
    pub fn start(dir: &Path) -> Self {
        let (queue, entries) = mpsc::channel(QUEUED_ENTRIES);
        let dir = dir.to_owned();
        let writer = tokio::task::spawn_blocking(|| write_in_turn(dir, entries));
        Self {
            queue,
            dropped: 0,
            writer,
        }
    }

    pub fn record(&mut self, change: Change) {
        let time = Timestamp::now();
        self.dropped = match self
            .queue
            .try_send((self.dropped, Entry { time, change }.into()))
        {
            Ok(()) => 0,
            Err(_) => self.dropped + 1,
        };
    }

    pub async fn finish(self) {
        drop(self.queue);
        tokio::time::timeout(LAST_WRITE_LIMIT, self.writer)
            .await
            .ok();
    }
}

fn write_in_turn(dir: PathBuf, mut entries: mpsc::Receiver<(usize, Box<Entry>)>) {
    let (mut lost, mut is_failing) = (0, false);
    while let Some((dropped, entry)) = entries.blocking_recv() {
        lost += dropped;
        let gap = (lost > 0).then(|| Entry {
            time: entry.time,
            change: Change::new(
                Kind::Lost,
                format!("{lost} change(s) are missing here, since the disk was too slow or failed"),
            ),
        });
        match append(&dir, gap.iter().chain([&*entry])) {
            Ok(()) => (lost, is_failing) = (0, false),
            Err(error) => {
                lost += 1;
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!(
                        "`ferrule changes` misses changes: cannot write {}: {error}",
                        dir.join(FILE).display()
                    );
                }
            }
        }
    }
}

/// The file is opened each time, so that one which was deleted to make room is begun again.
pub(super) fn append<'a>(dir: &Path, entries: impl Iterator<Item = &'a Entry>) -> io::Result<()> {
    let mut lines = Vec::new();
    for entry in entries {
        serde_json::to_writer(&mut lines, entry)?;
        lines.push(b'\n');
    }
    let path = dir.join(FILE);
    let open = || {
        File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)
    };
    let mut file = open()?;
    let (length, mut last) = (file.metadata()?.len(), [b'\n']);
    if length + lines.len() as u64 >= LARGEST_FILE {
        fs::rename(&path, dir.join(OLDER_FILE))?;
        file = open()?;
    } else if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    // A torn line must not take the next one with it.
    if last != [b'\n'] {
        lines.insert(0, b'\n');
    }
    file.write_all(&lines)
}
