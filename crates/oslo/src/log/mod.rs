//! Log output in oslo.log's layout, for `tracing` events.

mod line;
mod output;
mod sink;
mod system;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub use line::escape;
use output::Output;
pub use sink::{Destination, Entry, Sink};
pub use system::{Facility, SystemLog};

/// The AMQP client's crates. They repeat errors that `messaging` reports with more context, and
/// their debug output holds credentials and whole messages.
const SILENCED_TARGETS: &[&str] = &["lapin", "amq_protocol"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogOptions {
    pub debug: bool,
    /// See [`file_path`]. With no file, `use_stderr` or journal, lines go to standard output.
    pub file: Option<PathBuf>,
    /// Write to standard error, besides any file.
    pub use_stderr: bool,
    pub json: bool,
    pub syslog: Option<SystemLog>,
    pub journal: Option<SystemLog>,
}

/// The file that `log_file` and `log_dir` name together. Empty text counts as unset.
pub fn file_path(log_file: &str, log_dir: &str, program: &str) -> Option<PathBuf> {
    match (log_file, log_dir) {
        ("", "") => None,
        ("", dir) => Some(Path::new(dir).join(format!("{program}.log"))),
        (file, dir) => Some(Path::new(dir).join(file)),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(
        "cannot open the log file {path:?}: {cause}; create its directory and make it writable, \
         or change log_file and log_dir"
    )]
    Open { path: PathBuf, cause: io::Error },
    #[error("cannot make a socket for syslog or the journal: {0}")]
    Socket(io::Error),
    #[error("logging is already set up in this process")]
    AlreadySetUp,
}

/// Sends this process's `tracing` events to the log.
pub fn init(options: &LogOptions) -> Result<Handle, LogError> {
    let handle = Handle::open(options)?;
    tracing::subscriber::set_global_default(handle.subscriber())
        .map_err(|_| LogError::AlreadySetUp)?;
    Ok(handle)
}

/// Changes the running log. Dropping it does not stop logging.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    debug: AtomicBool,
    output: Mutex<Output>,
}

impl Handle {
    /// Applies the level and opens the file anew. If it cannot be opened, the level still changes
    /// and lines keep going where they went.
    pub fn reload(&self, options: &LogOptions) -> Result<(), LogError> {
        self.0.debug.store(options.debug, Ordering::Relaxed);
        let output = Output::open(options)?;
        *self.output() = output;
        Ok(())
    }

    fn open(options: &LogOptions) -> Result<Self, LogError> {
        Ok(Self(Arc::new(Shared {
            debug: AtomicBool::new(options.debug),
            output: Mutex::new(Output::open(options)?),
        })))
    }

    fn subscriber(&self) -> impl Subscriber + Send + Sync + 'static {
        tracing_subscriber::registry().with(self.clone())
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        self.0.output.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_ever_logged(metadata: &Metadata<'_>) -> bool {
    !metadata.is_span()
        && *metadata.level() <= Level::DEBUG
        && !SILENCED_TARGETS
            .iter()
            .any(|prefix| metadata.target().starts_with(prefix))
}

impl<S: Subscriber> Layer<S> for Handle {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if is_ever_logged(metadata) {
            Interest::sometimes()
        } else {
            Interest::never()
        }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::DEBUG)
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        (*metadata.level() <= Level::INFO || self.0.debug.load(Ordering::Relaxed))
            && is_ever_logged(metadata)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let record = line::Record::new(jiff::Zoned::now(), event);
        self.output().write(&record);
    }
}

#[cfg(test)]
mod tests;
