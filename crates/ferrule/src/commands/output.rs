//! Tables for people, and JSON for scripts.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use tabwriter::TabWriter;

use crate::cli::QueryArgs;
use crate::error::Error;

static HAS_PRINTED: AtomicBool = AtomicBool::new(false);

/// Text in which cells line up, until a line has none. No cell can start a line or steer a terminal.
#[derive(Default)]
pub(super) struct Page(String);

impl Page {
    pub fn row(&mut self, cells: &[&dyn Display]) {
        self.0 += Vec::from_iter(cells.iter().map(oslo::log::escape))
            .join("\t")
            .trim_end();
        self.0.push('\n');
    }

    pub fn line(&mut self, text: impl Display) {
        self.row(&[&text]);
    }

    /// The names of columns, with spaces between them.
    pub fn header(&mut self, names: &str) {
        self.0 += &(names.replace(' ', "\t") + "\n");
    }

    pub fn section(&mut self, title: impl Display) {
        self.0.push('\n');
        self.line(title);
    }

    fn aligned(&self) -> io::Result<String> {
        let mut writer = TabWriter::new(Vec::new()).minwidth(0);
        writer.write_all(self.0.as_bytes())?;
        let bytes = writer.into_inner().map_err(io::Error::other)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

pub(super) fn show<T: Serialize>(
    query: &QueryArgs,
    report: &T,
    draw: impl FnOnce(&mut Page, &T),
) -> Result<(), Error> {
    let text = if query.json {
        serde_json::to_string_pretty(report)
            .map(|text| text + "\n")
            .map_err(io::Error::from)
    } else {
        let mut page = Page::default();
        draw(&mut page, report);
        page.aligned()
    };
    print(&text.map_err(Error::Output)?)
}

/// One item of an endless list. Returns whether the reader wants more.
pub(super) fn write_line(
    query: &QueryArgs,
    item: &impl Serialize,
    text: String,
) -> Result<bool, Error> {
    let line = match query.json {
        true => serde_json::to_string(item).map_err(|error| Error::Output(error.into()))?,
        false => oslo::log::escape(text),
    };
    write(&(line + "\n"))
}

pub(super) fn print(text: &str) -> Result<(), Error> {
    write(text).map(drop)
}

/// A reader that has seen enough, as `head` does, is no error.
fn write(text: &str) -> Result<bool, Error> {
    HAS_PRINTED.store(true, Ordering::Relaxed);
    let mut stdout = io::stdout();
    let written = stdout.write_all(text.as_bytes());
    match written.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Output(error)),
        written => Ok(written.is_ok()),
    }
}

/// Nothing if the command has printed its answer already, so that the output stays one document.
pub fn print_json_error(error: impl Display) {
    if !HAS_PRINTED.load(Ordering::Relaxed) {
        print(&format!(
            "{}\n",
            serde_json::json!({"error": error.to_string()})
        ))
        .ok();
    }
}

/// In this host's time zone, as the log has it.
pub(super) fn clock(time: jiff::Timestamp) -> String {
    let local = time.to_zoned(jiff::tz::TimeZone::system());
    local.strftime("%Y-%m-%d %H:%M:%S%.3f").to_string()
}

pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub(super) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    or_dash((!items.is_empty()).then(|| items.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_stays_in_its_cell() {
        let mut page = Page::default();
        page.header("NAME STATE");
        page.row(&[&"a\tb\n\x1b", &"up"]);
        assert_eq!(
            page.aligned().unwrap(),
            "NAME          STATE\na\\tb\\n\\u{1b}  up\n"
        );
    }
}
