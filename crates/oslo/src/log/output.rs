//! Where lines go.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::line::Record;
use super::system::Sender;
use super::{LogError, LogOptions, SystemLog};

pub(super) struct Output {
    file: Option<WatchedFile>,
    use_stderr: bool,
    syslog: Option<Sender>,
    journal: Option<Sender>,
    /// Only for JSON.
    host_name: Option<String>,
}

impl Output {
    pub fn open(options: &LogOptions) -> Result<Self, LogError> {
        let open = |path: &Path| {
            WatchedFile::open(path).map_err(|cause| LogError::Open {
                path: path.to_owned(),
                cause,
            })
        };
        let sender = |log: &Option<SystemLog>| {
            (log.as_ref().map(Sender::open).transpose()).map_err(LogError::Socket)
        };
        let host_name = || nix::unistd::gethostname().unwrap_or_default();
        Ok(Self {
            file: options.file.as_deref().map(open).transpose()?,
            use_stderr: options.use_stderr,
            syslog: sender(&options.syslog)?,
            journal: sender(&options.journal)?,
            host_name: (options.json).then(|| host_name().to_string_lossy().into_owned()),
        })
    }

    /// Never fails: a full disk or a closed stream must not stop the program.
    pub fn write(&mut self, record: &Record) {
        let mut line = match &self.host_name {
            Some(host_name) => record.to_json(host_name),
            None => record.to_text(),
        };
        // Syslog only ever comes on top of another place.
        if let Some(syslog) = &mut self.syslog {
            let _ = syslog.send(&syslog.log.syslog_datagram(record, &line));
        }
        let in_journal = (self.journal.as_mut()).map(|journal| {
            journal
                .send(&journal.log.journal_datagram(record, &line))
                .is_ok()
        });
        line.push('\n');
        let line = line.as_bytes();
        let in_file = self.file.as_mut().map(|file| file.write(line).is_ok());
        if self.use_stderr || [in_file, in_journal].contains(&Some(false)) {
            let _ = io::stderr().write_all(line);
        } else if in_file.or(in_journal).is_none() {
            let _ = io::stdout().write_all(line);
        }
    }
}

/// A file that is opened again once its path names another. Packages' logrotate rules count on
/// that, and send no signal.
pub(super) struct WatchedFile {
    path: PathBuf,
    file: File,
    identity: (u64, u64),
}

fn identity(metadata: Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl WatchedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().append(true).create(true).open(path)?;
        Ok(Self {
            path: path.to_owned(),
            identity: identity(file.metadata()?),
            file,
        })
    }

    pub fn write(&mut self, line: &[u8]) -> io::Result<()> {
        if fs::metadata(&self.path).map(identity).ok() != Some(self.identity) {
            *self = Self::open(&self.path)?;
        }
        self.file.write_all(line)
    }
}
