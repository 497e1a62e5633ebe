//! The sockets of syslog and of systemd's journal.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use jiff::Zoned;

use super::line::{Record, Severity};

/// Enough for a burst to drain. A reader that takes longer is not waited for until it catches up.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SystemLog {
    pub socket: PathBuf,
    pub program: &'static str,
    pub facility: Facility,
}

impl SystemLog {
    pub const SYSLOG_SOCKET: &str = "/dev/log";
    pub const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

    pub(super) fn syslog_datagram(&self, record: &Record, line: &str) -> String {
        self.syslog_line(&record.time, record.level(), line)
    }

    pub(super) fn syslog_line(&self, time: &Zoned, severity: Severity, line: &str) -> String {
        let priority = self.facility.0 * 8 + severity.2;
        let time = time.strftime("%b %e %H:%M:%S");
        format!("<{priority}>{time} {}: {line}", self.program)
    }

    pub(super) fn journal_datagram(&self, record: &Record, line: &str) -> String {
        format!(
            "{}CODE_FILE={}\nCODE_LINE={}\n",
            self.journal_fields(record.level(), &record.logger(), line),
            record.origin.file().unwrap_or_default(),
            record.origin.line().unwrap_or_default(),
        )
    }

    /// No value has a newline, so each can be written plainly.
    pub(super) fn journal_fields(&self, severity: Severity, logger: &str, line: &str) -> String {
        let Severity(level, _, severity) = severity;
        format!(
            "MESSAGE={line}\nPRIORITY={severity}\nSYSLOG_FACILITY={}\nSYSLOG_IDENTIFIER={}\n\
             LOGGER_NAME={logger}\nLOGGER_LEVEL={level}\n",
            self.facility.0, self.program,
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facility(u8);

impl Default for Facility {
    fn default() -> Self {
        Self(1)
    }
}

impl FromStr for Facility {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FIRST: [&str; 12] = [
            "KERN", "USER", "MAIL", "DAEMON", "AUTH", "SYSLOG", "LPR", "NEWS", "UUCP", "CRON",
            "AUTHPRIV", "FTP",
        ];
        let text = text.to_ascii_uppercase();
        let name = text.strip_prefix("LOG_").unwrap_or(&text);
        let named = (0..).zip(FIRST).find(|(_, known)| *known == name);
        let local = || (0..8).find(|number| name == format!("LOCAL{number}"));
        (named.map(|(number, _)| number))
            .or_else(|| Some(16 + local()?))
            .map(Self)
            .ok_or("is no syslog facility; write one such as LOG_USER or LOG_LOCAL0")
    }
}

/// Unconnected, so that it follows a reader that restarts.
pub(super) struct Sender {
    pub log: SystemLog,
    socket: UnixDatagram,
    is_stalled: bool,
}

impl Sender {
    pub fn open(log: &SystemLog) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(PATIENCE))?;
        Ok(Self {
            log: log.clone(),
            socket,
            is_stalled: false,
        })
    }

    pub fn send(&mut self, datagram: &str) -> io::Result<()> {
        let outcome = self.socket.send_to(datagram.as_bytes(), &self.log.socket);
        if std::mem::replace(&mut self.is_stalled, outcome.is_err()) != outcome.is_err() {
            self.socket.set_nonblocking(self.is_stalled)?;
        }
        outcome.map(drop)
    }
}
