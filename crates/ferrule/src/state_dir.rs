//! The agent's own folder under `state_path`, which only its user may enter.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

const NAME: &str = "ferrule";
const PRIVATE: u32 = 0o700;

pub(crate) struct StateDir {
    path: PathBuf,
    handle: File,
}

impl StateDir {
    pub fn path_under(state_path: &Path) -> PathBuf {
        state_path.join(NAME)
    }

    /// Makes the folder if need be, and holds it until the process ends. Fails with `WouldBlock`
    /// if another agent holds it.
    pub fn claim(state_path: &Path) -> io::Result<Self> {
        let path = Self::path_under(state_path);
        fs::create_dir_all(state_path)?;
        DirBuilder::new()
            .recursive(true)
            .mode(PRIVATE)
            .create(&path)?;
        let dir = Self::open(state_path)?;
        dir.handle.try_lock()?;
        // This also fails if the folder is another user's, or on a read-only file system.
        dir.handle
            .set_permissions(Permissions::from_mode(PRIVATE))?;
        Ok(dir)
    }

    pub fn open(state_path: &Path) -> io::Result<Self> {
        let path = Self::path_under(state_path);
        let handle = File::open(&path)?;
        Ok(Self { path, handle })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A socket's path may have only 107 bytes, whatever the length of `state_path`.
    pub fn short_path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }

    /// Makes the creations, renamings and removals in the folder outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }
}
