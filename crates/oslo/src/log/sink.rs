//! A log of its own for lines that are too many for the program's.

use std::io;
use std::path::PathBuf;

use jiff::Zoned;

use super::SystemLog;
use super::line::{self, Severity};
use super::output::WatchedFile;
use super::system::Sender;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// It is opened anew after a rotation.
    File(PathBuf),
    Syslog(SystemLog),
    Journal(SystemLog),
}

pub struct Entry {
    pub time: Zoned,
    pub is_warning: bool,
    /// One line, with nothing in it that needs escaping.
    pub text: String,
}

/// Every call may block.
pub struct Sink {
    destination: Destination,
    file: Option<WatchedFile>,
    sender: Option<Sender>,
}

impl Sink {
    /// Nothing is opened before the first write, or kept open after one that failed.
    pub fn new(destination: Destination) -> Self {
        Self {
            destination,
            file: None,
            sender: None,
        }
    }

    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    /// With a `logger`, a file's lines begin as oslo.log's do. An error comes with the number of
    /// entries that were surely written.
    pub fn write(
        &mut self,
        logger: Option<&str>,
        entries: &[Entry],
    ) -> Result<(), (usize, io::Error)> {
        let severity = |entry: &Entry| {
            if entry.is_warning {
                Severity::WARNING
            } else {
                Severity::INFO
            }
        };
        let unopened = |error| (0, error);
        let (log, is_journal) = match &self.destination {
            Destination::Syslog(log) => (log, false),
            Destination::Journal(log) => (log, true),
            Destination::File(path) => {
                let mut text = String::new();
                for entry in entries {
                    if let Some(logger) = logger {
                        text += &line::prefix(&entry.time, severity(entry), logger);
                    }
                    text += &entry.text;
                    text.push('\n');
                }
                let file = self.file.take().map_or_else(|| WatchedFile::open(path), Ok);
                let mut file = file.map_err(unopened)?;
                file.write(text.as_bytes()).map_err(unopened)?;
                self.file = Some(file);
                return Ok(());
            }
        };
        let sender = self.sender.take().map_or_else(|| Sender::open(log), Ok);
        let mut sender = sender.map_err(unopened)?;
        for (written, entry) in entries.iter().enumerate() {
            let datagram = if is_journal {
                log.journal_fields(severity(entry), logger.unwrap_or(log.program), &entry.text)
            } else {
                log.syslog_line(&entry.time, severity(entry), &entry.text)
            };
            sender.send(&datagram).map_err(|error| (written, error))?;
        }
        self.sender = Some(sender);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::net::UnixDatagram;

    use super::*;

    fn entry(text: &str) -> [Entry; 1] {
        [Entry {
            time: "2030-01-02T03:04:05.067[UTC]".parse().unwrap(),
            is_warning: false,
            text: text.into(),
        }]
    }

    #[test]
    fn a_file_is_made_when_it_can_be_and_again_after_a_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("later/events");
        let mut sink = Sink::new(Destination::File(path.clone()));
        assert_eq!(sink.write(None, &entry("lost")).unwrap_err().0, 0);
        fs::create_dir(dir.path().join("later")).unwrap();
        sink.write(Some("a.b"), &entry("one")).unwrap();
        let pid = std::process::id();
        assert_eq!(
            fs::read_to_string(&path).unwrap(),
            format!("2030-01-02 03:04:05.067 {pid} INFO a.b [-] one\n")
        );
        fs::rename(&path, dir.path().join("old")).unwrap();
        sink.write(None, &entry("two")).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "two\n");
    }

    #[test]
    fn syslog_and_the_journal_get_the_bare_text() {
        let dir = tempfile::tempdir().unwrap();
        let log = SystemLog {
            socket: dir.path().join("socket"),
            program: "agent",
            facility: Default::default(),
        };
        let reader = UnixDatagram::bind(&log.socket).unwrap();
        for (destination, start) in [
            (
                Destination::Syslog(log.clone()),
                "<14>Jan  2 03:04:05 agent: one",
            ),
            (
                Destination::Journal(log.clone()),
                "MESSAGE=one\nPRIORITY=6\n",
            ),
        ] {
            let mut sink = Sink::new(destination);
            sink.write(Some("a.b"), &entry("one")).unwrap();
            let mut datagram = [0; 256];
            reader.recv(&mut datagram).unwrap();
            assert!(datagram.starts_with(start.as_bytes()));
        }
    }
}
