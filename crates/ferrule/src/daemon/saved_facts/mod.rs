//! Keeping the saved facts on disk. Writing is done aside; removing is done before anything else.

mod format;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use blake2::{Blake2s256, Digest};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::state_dir::StateDir;
use agent::{Mark, SavedFacts};

const FILE: &str = "facts.json";
const UNFINISHED: &str = "facts.json.new";
const SET_ASIDE: &str = "facts.json.unusable";
const LARGEST_FILE: u64 = 256 << 20;
/// SIGTERM must end the agent within a second.
const LAST_WRITE_LIMIT: Duration = Duration::from_millis(400);
/// The longest that a revocation waits for the disk.
const REMOVAL_LIMIT: Duration = Duration::from_secs(2);

struct Disk {
    dir: Arc<StateDir>,
    /// How often the file was removed. A write that was asked for before a removal must not land.
    removals: AtomicU64,
    /// Held while the file is replaced or removed.
    turn: Mutex<()>,
}

#[derive(Clone)]
struct Job {
    facts: SavedFacts,
    asked_at: SystemTime,
    removals: u64,
}

pub(super) struct FactsFile {
    disk: Arc<Disk>,
    /// Only the newest facts wait for the disk.
    jobs: watch::Sender<Option<Job>>,
    writer: JoinHandle<()>,
}

impl FactsFile {
    pub fn start(dir: Arc<StateDir>) -> Self {
        let disk = Arc::new(Disk {
            dir,
            removals: AtomicU64::new(0),
            turn: Mutex::new(()),
        });
        let (jobs, queue) = watch::channel(None);
        let writer = tokio::spawn(write_in_turn(disk.clone(), queue));
        Self { disk, jobs, writer }
    }

    /// It follows from the folder, so an agent that keeps its facts elsewhere counts as another.
    pub fn mark(&self) -> Mark {
        let digest = Blake2s256::digest(self.disk.dir.path().as_os_str().as_encoded_bytes());
        Mark::new(u16::from_be_bytes([digest[0], digest[1]]))
    }

    /// An error means that a file which cannot be used is still in place.
    pub fn load(&self) -> io::Result<Option<SavedFacts>> {
        let path = self.disk.path(FILE);
        let reason = match self.disk.read() {
            Ok(file) => match format::read(&file, SystemTime::now()) {
                Ok(facts) => return Ok(Some(facts)),
                Err(unusable) => unusable.to_string(),
            },
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                tracing::info!("There are no saved facts at {}", path.display());
                return Ok(None);
            }
            Err(error) => error.to_string(),
        };
        tracing::warn!(
            "The saved facts at {} are set aside as {SET_ASIDE}: {reason}",
            path.display()
        );
        fs::rename(&path, self.disk.path(SET_ASIDE)).or_else(|_| fs::remove_file(&path))?;
        Ok(None)
    }

    pub fn save(&self, facts: SavedFacts) {
        self.jobs.send_replace(Some(Job {
            facts,
            asked_at: SystemTime::now(),
            removals: self.disk.removals.load(Ordering::SeqCst),
        }));
    }

    /// Returns once not even a power cut could bring the file back.
    pub async fn forget(&self) -> io::Result<()> {
        self.disk.removals.fetch_add(1, Ordering::SeqCst);
        let disk = self.disk.clone();
        let removal = tokio::task::spawn_blocking(move || disk.remove());
        tokio::time::timeout(REMOVAL_LIMIT, removal).await??
    }

    pub async fn finish(self) {
        drop(self.jobs);
        if tokio::time::timeout(LAST_WRITE_LIMIT, self.writer)
            .await
            .is_err()
        {
            tracing::warn!("The disk was too slow for the facts to be saved once more");
        }
    }
}

async fn write_in_turn(disk: Arc<Disk>, mut queue: watch::Receiver<Option<Job>>) {
    let mut last_complaint = None;
    while queue.changed().await.is_ok() {
        let Some(job) = queue.borrow_and_update().clone() else {
            continue;
        };
        let writing = disk.clone();
        let written = tokio::task::spawn_blocking(move || writing.write(job)).await;
        let complaint = written
            .ok()
            .and_then(Result::err)
            .map(|error| error.to_string());
        if let Some(error) = &complaint
            && complaint != last_complaint
        {
            tracing::error!(
                "Cannot save the facts to {}: {error}. After a reboot, ports may have to wait for the server",
                disk.path(FILE).display()
            );
        }
        last_complaint = complaint;
    }
}

impl Disk {
    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn remove(&self) -> io::Result<()> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        match fs::remove_file(self.path(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| self.dir.sync()),
        }
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        let path = self.path(FILE);
        let found = fs::symlink_metadata(&path)?;
        let is_ours = found.uid() == nix::unistd::geteuid().as_raw() && found.mode() & 0o022 == 0;
        if !found.is_file() || !is_ours {
            return Err(io::Error::other(
                "it is not a file that only this user can write",
            ));
        }
        if found.len() > LARGEST_FILE {
            return Err(io::Error::other(format!(
                "it has more than {LARGEST_FILE} bytes"
            )));
        }
        let mut content = Vec::new();
        File::open(path)?
            .take(LARGEST_FILE)
            .read_to_end(&mut content)?;
        Ok(content)
    }

    fn write(&self, job: Job) -> io::Result<()> {
        let content = format::write(job.facts, job.asked_at)?;
        let unfinished = self.path(UNFINISHED);
        // What a crash left may have other permissions.
        fs::remove_file(&unfinished).ok();
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&unfinished)?;
        file.write_all(&content)?;
        file.sync_all()?;
        {
            let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
            if self.removals.load(Ordering::SeqCst) != job.removals {
                return fs::remove_file(unfinished);
            }
            fs::rename(unfinished, self.path(FILE))?;
        }
        self.dir.sync()
    }
}

pub(super) fn report_stuck(error: &io::Error) {
    tracing::error!(
        "Cannot remove the saved facts: {error}. None are saved until the agent restarts, \
         and the mark that lets them be used is being taken off the switch"
    );
}
