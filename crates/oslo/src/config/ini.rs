//! oslo.config's dialect of INI.

use std::path::Path;

use super::{DEFAULT_SECTION, Fault, Origin, is_space, trim};

/// Enough to work with, when the file is not INI at all.
const MAX_FAULTS: usize = 10;

pub(super) struct Section<'a> {
    /// In lower case, except for `DEFAULT`.
    pub name: String,
    pub entries: Vec<Entry<'a>>,
}

pub(super) struct Entry<'a> {
    pub key: &'a str,
    pub line: usize,
    /// The value's first line, and the indented ones that follow.
    pub lines: Vec<&'a str>,
}

/// Faults never quote a line, since any line may hold a password.
pub(super) fn parse<'a>(path: &Path, text: &'a str) -> Result<Vec<Section<'a>>, Vec<Fault>> {
    let mut parser = Parser::default();
    let mut faults = Vec::new();
    for (number, line) in (1..).zip(text.split('\n')) {
        // Files joined by `cat` carry a byte-order mark on later lines too.
        let line = line.trim_start_matches('\u{feff}');
        if let Err(message) = parser.line(number, line.trim_end_matches(is_space)) {
            faults.push(Fault::at(Origin::Line(path.to_owned(), number), message));
            if faults.len() == MAX_FAULTS {
                break;
            }
        }
    }
    if faults.is_empty() {
        Ok(parser.sections)
    } else {
        Err(faults)
    }
}

#[derive(Default)]
struct Parser<'a> {
    sections: Vec<Section<'a>>,
    value_is_open: bool,
}

impl<'a> Parser<'a> {
    fn line(&mut self, number: usize, line: &'a str) -> Result<(), &'static str> {
        if line.starts_with([' ', '\t']) {
            return self.continuation(trim(line));
        }
        self.value_is_open = false;
        if line.is_empty() || line.starts_with(['#', ';']) {
            Ok(())
        } else if let Some(header) = line.strip_prefix('[') {
            self.header(header)
        } else {
            self.assignment(number, line)
        }
    }

    fn continuation(&mut self, text: &'a str) -> Result<(), &'static str> {
        let section = self.sections.last_mut();
        match section.and_then(|section| section.entries.last_mut()) {
            Some(entry) if self.value_is_open => {
                entry.lines.push(text);
                Ok(())
            }
            _ => Err(
                "an indented line continues a value, but there is none above it; \
                 remove the leading white space",
            ),
        }
    }

    fn header(&mut self, header: &str) -> Result<(), &'static str> {
        let name = header.strip_suffix(']');
        // A bad header opens a section too, so that its options add no faults of their own.
        self.sections.push(Section {
            name: section_name(name.unwrap_or_default()),
            entries: Vec::new(),
        });
        match name {
            None => Err("a section header must end with `]`; put a comment on its own line"),
            Some("") => Err("the section has no name; write one, such as [DEFAULT]"),
            Some(_) => Ok(()),
        }
    }

    fn assignment(&mut self, line: usize, text: &'a str) -> Result<(), &'static str> {
        let (key, value) = split_assignment(text)
            .ok_or("the line has no `=`; write `name = value`, or start a comment with `#`")?;
        if key.is_empty() {
            return Err("the option has no name; write `name = value`");
        }
        let section = self
            .sections
            .last_mut()
            .ok_or("the option is in no section; add a header above it, such as [DEFAULT]")?;
        section.entries.push(Entry {
            key,
            line,
            lines: vec![unquote(value)],
        });
        self.value_is_open = true;
        Ok(())
    }
}

pub(super) fn section_name(written: &str) -> String {
    match written {
        DEFAULT_SECTION => DEFAULT_SECTION.to_owned(),
        other => other.to_lowercase(),
    }
}

pub(super) fn split_assignment(line: &str) -> Option<(&str, &str)> {
    let (key, value) = line.split_once(['=', ':'])?;
    Some((trim(key), trim(value)))
}

fn unquote(value: &str) -> &str {
    ['"', '\'']
        .into_iter()
        .find_map(|quote| match value.strip_prefix(quote)? {
            // To oslo.config, a lone quote both opens and closes.
            "" => Some(""),
            rest => rest.strip_suffix(quote),
        })
        .unwrap_or(value)
}
