//! Typed access to the options, which gathers faults instead of stopping at the first.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use oslo::config::{Config, Fallback, Fault, Kind, Origin, Setting, Value};

use super::error::SettingsError;
use super::options::{Declared, ROOT_HELPER, Support};

type Key = (&'static str, &'static str);

fn key(option: &Declared) -> Key {
    (option.spec.section, option.spec.name)
}

/// An option with a fault reads as its default, so that checks can go on. [`Reader::finish`]
/// then fails, so such a value is never used.
#[derive(Clone)]
pub(super) struct Reader {
    options: BTreeMap<Key, Result<Setting, Fault>>,
    notices: Vec<Fault>,
    /// Whether the keys and certificates that options name are checked too.
    pub opens_other_files: bool,
}

/// It holds secrets.
impl std::fmt::Debug for Reader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}

impl Reader {
    pub fn new(config: &Config, options: &[Declared]) -> Self {
        let mut reader = Self {
            options: BTreeMap::new(),
            notices: config.notices().to_vec(),
            opens_other_files: true,
        };
        for option in options {
            reader.set(option, config.get(&option.spec));
        }
        reader
    }

    pub fn set(&mut self, option: &Declared, setting: Result<Setting, Fault>) {
        let checked = setting.and_then(|setting| match mistake(option, &setting) {
            Some(message) => Err(setting.fault(message)),
            None => Ok(setting),
        });
        self.options.insert(key(option), checked);
    }

    pub fn setting(&self, option: &Declared) -> Option<&Setting> {
        self.options.get(&key(option))?.as_ref().ok()
    }

    /// Only an option's first fault is kept: later ones tend to follow from it.
    pub fn refuse(&mut self, option: &Declared, message: impl Into<String>) {
        if let Some(setting) = self.setting(option) {
            self.options
                .insert(key(option), Err(setting.fault(message)));
        }
    }

    pub fn notice(&mut self, option: &Declared, message: impl Into<String>) {
        self.notices
            .extend(self.setting(option).map(|setting| setting.fault(message)));
    }

    pub fn is_written(&self, option: &Declared) -> bool {
        self.setting(option)
            .is_some_and(|setting| setting.origin != Origin::Default)
    }

    pub fn differs_from_default(&self, option: &Declared) -> bool {
        let blank_as_unset = |value| match value {
            Value::Text(text) if text.is_empty() => Value::Unset,
            Value::List(items) if items.iter().all(String::is_empty) => Value::Unset,
            other => other,
        };
        blank_as_unset(self.value(option)) != blank_as_unset(default_value(option))
    }

    pub fn value(&self, option: &Declared) -> Value {
        self.setting(option)
            .map_or_else(|| default_value(option), |setting| setting.value.clone())
    }

    pub fn is_on(&self, option: &Declared) -> bool {
        self.value(option) == Value::Bool(true)
    }

    /// Empty if unset.
    pub fn text(&self, option: &Declared) -> String {
        match self.value(option) {
            Value::Text(text) => text,
            _ => String::new(),
        }
    }

    pub fn required_text(&mut self, option: &Declared) -> String {
        if self.text(option).is_empty() {
            self.refuse(option, EMPTY);
        }
        self.text(option)
    }

    /// `None` if it is empty.
    pub fn path(&self, option: &Declared) -> Option<PathBuf> {
        let text = self.text(option);
        (!text.is_empty()).then(|| text.into())
    }

    pub fn list(&self, option: &Declared) -> Vec<String> {
        match self.value(option) {
            Value::List(items) => items,
            _ => Vec::new(),
        }
    }

    pub fn address(&self, option: &Declared) -> Option<IpAddr> {
        self.text(option).parse().ok()
    }

    /// `T` must hold the option's declared range.
    pub fn integer<T: TryFrom<i64> + Default>(&mut self, option: &Declared) -> T {
        let number = match self.value(option) {
            Value::Integer(number) => T::try_from(number).ok(),
            _ => None,
        };
        number.unwrap_or_else(|| {
            self.refuse(option, EMPTY);
            T::default()
        })
    }

    pub fn seconds(&mut self, option: &Declared) -> Duration {
        match self.value(option) {
            Value::Float(seconds) => Duration::try_from_secs_f64(seconds).unwrap_or_default(),
            _ => Duration::from_secs(self.integer(option)),
        }
    }

    /// The notices, or every fault, in the order of their files and lines.
    pub fn finish(self) -> Result<Vec<String>, SettingsError> {
        let mut faults: Vec<_> = self.options.into_values().filter_map(Result::err).collect();
        if faults.is_empty() {
            return Ok(self.notices.iter().map(Fault::to_string).collect());
        }
        faults.sort_by_key(|fault| match &fault.origin {
            Origin::Line(path, line) => Some((path.clone(), *line)),
            _ => None,
        });
        Err(SettingsError {
            faults,
            notices: self.notices,
        })
    }
}

const EMPTY: &str = "is empty; give a value, or remove the setting to use the default";

fn default_value(option: &Declared) -> Value {
    match option.spec.default {
        Fallback::Is(text) => option.spec.kind.parse(text).unwrap_or(Value::Unset),
        Fallback::Unset | Fallback::HostName => Value::Unset,
    }
}

/// What oslo.config would pass on, though no name or path can mean it.
fn mistake(option: &Declared, setting: &Setting) -> Option<&'static str> {
    if option.support != Support::Works || option.spec.kind == Kind::Secret {
        return None;
    }
    match &setting.value {
        _ if setting.secret => {
            Some("refers to a secret, which would then be shown; remove the reference")
        }
        Value::Text(text) if text.contains('\n') => {
            Some("spans several lines; remove the leading white space from the line below it")
        }
        // A command is split at white space anyway.
        Value::Text(text) if text.trim() != text && *option != ROOT_HELPER => {
            Some("begins or ends with white space, which counts as part of the value; remove it")
        }
        Value::Text(text) => stray_mark(text),
        Value::List(items) => items.iter().find_map(|item| stray_mark(item)),
        Value::Dict(pairs) => (pairs.keys().chain(pairs.values())).find_map(|it| stray_mark(it)),
        _ => None,
    }
}

fn stray_mark(text: &str) -> Option<&'static str> {
    if (text.split_whitespace()).any(|word| word.starts_with(['#', ';'])) {
        Some("ends in a comment, which counts as part of the value; give it a line of its own")
    } else if text.starts_with(['“', '”', '„', '‘', '’']) {
        Some("has typographic quotes, which count as part of the value; remove them")
    } else if text.contains(['\u{ad}', '\u{200b}', '\u{200e}', '\u{2060}', '\u{feff}']) {
        Some("holds an invisible character, as pasted text may; type it again")
    } else {
        None
    }
}
