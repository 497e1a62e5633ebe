//! One event as one line: `date time.ms pid LEVEL module [-] message`, or a JSON object.

use std::fmt::{self, Write};

use jiff::Zoned;
use serde_json::json;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata};

const MAX_TEXT_BYTES: usize = 32 << 10;
const DATE_FORMAT: &str = "%Y-%m-%d %H:%M:%S";

/// Python's name and number for a level, and syslog's severity.
#[derive(Clone, Copy)]
pub(super) struct Severity(pub &'static str, pub u8, pub u8);

impl Severity {
    pub const WARNING: Self = Self("WARNING", 30, 4);
    pub const INFO: Self = Self("INFO", 20, 6);
}

/// All that comes before the message.
pub(super) fn prefix(time: &Zoned, Severity(level, ..): Severity, logger: &str) -> String {
    let (date, millisecond) = (time.strftime(DATE_FORMAT), time.millisecond());
    let pid = std::process::id();
    format!("{date}.{millisecond:03} {pid} {level} {logger} [-] ")
}

pub(super) struct Record {
    pub time: Zoned,
    pub origin: &'static Metadata<'static>,
    /// Escaped, with the event's fields.
    message: String,
}

impl Record {
    pub fn new(time: Zoned, event: &Event<'_>) -> Self {
        let mut body = Body::default();
        event.record(&mut body);
        Self {
            time,
            origin: event.metadata(),
            message: body.message.text + &body.fields.text,
        }
    }

    pub fn level(&self) -> Severity {
        match *self.origin.level() {
            Level::ERROR => Severity("ERROR", 40, 3),
            Level::WARN => Severity::WARNING,
            Level::INFO => Severity::INFO,
            _ => Severity("DEBUG", 10, 7),
        }
    }

    pub fn logger(&self) -> String {
        self.origin.target().replace("::", ".")
    }

    pub fn to_text(&self) -> String {
        prefix(&self.time, self.level(), &self.logger()) + &self.message
    }

    /// The keys of oslo.log's JSON, but for those that describe Python's threads and calls.
    pub fn to_json(&self, host_name: &str) -> String {
        let Severity(level_name, level_number, _) = self.level();
        let path = self.origin.file().unwrap_or_default();
        let file = path.rsplit('/').next().unwrap_or_default();
        json!({
            "message": self.message,
            "asctime": self.time.strftime(DATE_FORMAT).to_string(),
            "name": self.logger(),
            "msg": self.message,
            "args": [],
            "levelname": level_name,
            "levelno": level_number,
            "pathname": path,
            "filename": file,
            "module": file.trim_end_matches(".rs"),
            "lineno": self.origin.line(),
            "created": self.time.timestamp().as_duration().as_secs_f64(),
            "msecs": self.time.millisecond(),
            "process": std::process::id(),
            "traceback": null,
            "hostname": host_name,
            "error_summary": "",
            "context": {},
            "extra": {},
        })
        .to_string()
    }
}

/// The text as the log would show it, for a message that goes out another way.
pub fn escape(text: impl fmt::Display) -> String {
    let mut escaped = Escaped::default();
    let _ = write!(escaped, "{text}");
    escaped.text
}

#[derive(Default)]
struct Body {
    message: Escaped,
    fields: Escaped,
}

impl Visit for Body {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // A value that fails to format leaves what it had written.
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

/// Bounded text that can neither start a new line nor steer a terminal.
#[derive(Default)]
struct Escaped {
    text: String,
    is_cut: bool,
}

impl Write for Escaped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            if self.is_cut {
                break;
            }
            // Unicode's line separators and direction overrides.
            let reshapes = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if self.text.len() >= MAX_TEXT_BYTES {
                self.text.push_str("[cut]");
                self.is_cut = true;
            } else if character.is_control() || reshapes {
                self.text.extend(character.escape_default());
            } else {
                self.text.push(character);
            }
        }
        Ok(())
    }
}
