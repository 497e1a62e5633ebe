//! The journal of changes: a line of JSON for each, in two files of bounded size in the state folder.

#[cfg(test)]
mod tests;
mod writer;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use agent::changes::Change;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use self::writer::Journal;
use crate::state_dir::StateDir;

const FILE: &str = "changes.jsonl";
/// What [`FILE`] becomes when it is full.
const OLDER_FILE: &str = "changes.1.jsonl";
const LARGEST_FILE: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub time: Timestamp,
    #[serde(flatten)]
    pub change: Change,
}

/// Oldest first. It needs no running agent, and passes over lines that a crash or a full disk has torn.
pub(crate) fn read_changes(state_path: &Path) -> io::Result<Vec<Entry>> {
    let dir = StateDir::open(state_path)?;
    let open = |name| match File::open(dir.path().join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    };
    // In this order, a file that the agent renames meanwhile is opened twice, and not missed.
    let (newer, older) = (open(FILE)?, open(OLDER_FILE)?);
    let (mut entries, mut last_inode) = (Vec::new(), None);
    for file in older.into_iter().chain(newer) {
        let inode = file.metadata()?.ino();
        if last_inode.replace(inode) == Some(inode) {
            continue;
        }
        let mut bytes = Vec::new();
        file.take(2 * LARGEST_FILE).read_to_end(&mut bytes)?;
        let lines = bytes.split(|&byte| byte == b'\n');
        entries.extend(lines.filter_map(|line| serde_json::from_slice::<Entry>(line).ok()));
    }
    Ok(entries)
}
