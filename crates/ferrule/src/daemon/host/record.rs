//! A file of what this agent has made on network devices. The kernel does not say whose an entry
//! is, so only this lets a later run remove it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{fs, io};

use plan::HostItem;

use crate::state_dir::StateDir;

const NAME: &str = "host-items.json";

pub(super) struct Record {
    dir: Option<Arc<StateDir>>,
    pub items: BTreeSet<HostItem>,
    written: BTreeSet<HostItem>,
}

impl Record {
    pub fn open(dir: Option<Arc<StateDir>>) -> Self {
        let items = dir.as_deref().map_or(Ok(BTreeSet::new()), read).unwrap_or_else(|error| {
            tracing::warn!("Cannot read {NAME}, so what earlier runs made on network devices stays: {error}");
            BTreeSet::new()
        });
        Self {
            dir,
            written: items.clone(),
            items,
        }
    }

    /// What it lists ends with a reboot, so it need not outlast a power cut.
    pub fn save(&mut self) {
        let (Some(dir), true) = (&self.dir, self.items != self.written) else {
            return;
        };
        let write = || {
            let draft = dir.short_path(NAME).with_extension("new");
            fs::write(&draft, serde_json::to_vec(&self.items)?)?;
            fs::rename(draft, dir.short_path(NAME))
        };
        match write() {
            Ok(()) => self.written.clone_from(&self.items),
            Err(error) => {
                tracing::warn!("Cannot write {NAME} in {}: {error}", dir.path().display())
            }
        }
    }
}

fn read(dir: &StateDir) -> io::Result<BTreeSet<HostItem>> {
    match fs::read(dir.short_path(NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeSet::new()),
        bytes => Ok(serde_json::from_slice(&bytes?)?),
    }
}
