//! Deciding which flag, variable, line or default gives each option its value.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::expand::expand;
use super::{
    Argument, DEFAULT_SECTION, Environment, Fallback, Fault, Kind, Neighbours, OptionSpec, Origin,
    Program, Value, files, ini, lint, trim,
};

/// References followed for one value, at any depth.
const MAX_REFERENCES: usize = 100;
const MAX_SHOWN_CHARACTERS: usize = 120;

/// The declared options, as the files, variables and flags set them.
pub struct Config {
    options: Vec<OptionSpec>,
    neighbours: Neighbours,
    assigned: BTreeMap<(&'static str, &'static str), Assignment>,
    host_name: String,
    files: Vec<PathBuf>,
    total: files::Total,
    notices: Vec<Fault>,
}

struct Assignment {
    text: String,
    origin: Origin,
    /// Whether any file sets the option, even one that lost.
    in_a_file: bool,
}

/// An option's value, and where it came from.
#[derive(Clone, PartialEq)]
pub struct Setting {
    pub value: Value,
    pub origin: Origin,
    /// The option is a secret, or refers to one.
    pub secret: bool,
    label: String,
}

impl Setting {
    /// A value that was found outside the files, variables and flags.
    pub fn parse(option: &OptionSpec, text: &str, origin: Origin) -> Result<Self, Fault> {
        Self::unparsed(option, text, origin).with_value(option, text)
    }

    /// A complaint about this value.
    pub fn fault(&self, message: impl Into<String>) -> Fault {
        Fault {
            origin: self.origin.clone(),
            option: Some(self.label.clone()),
            message: message.into(),
        }
    }

    fn unparsed(option: &OptionSpec, written: &str, origin: Origin) -> Self {
        let secret = option.kind == Kind::Secret;
        // Later lines are not shown: they may be other options, indented by mistake.
        let first_line = written.split('\n').next().unwrap_or_default();
        let shown: String = first_line.chars().take(MAX_SHOWN_CHARACTERS).collect();
        let more = if shown == written { "" } else { "..." };
        Self {
            value: Value::Unset,
            origin,
            secret,
            label: if secret {
                option.to_string()
            } else {
                format!("{option} = {shown:?}{more}")
            },
        }
    }

    fn with_value(mut self, option: &OptionSpec, text: &str) -> Result<Self, Fault> {
        match option.kind.parse(text) {
            Ok(value) => self.value = value,
            Err(message) => return Err(self.fault(format!("{message}{}", likely_cause(text)))),
        }
        Ok(self)
    }
}

fn likely_cause(text: &str) -> &'static str {
    if text.contains('\n') {
        " (the indented line below is part of this value)"
    } else if text.contains(['#', ';']) {
        " (a comment needs a line of its own)"
    } else if trim(text) != text {
        " (remove the white space around it)"
    } else {
        ""
    }
}

/// The state of one value's expansion.
#[derive(Default)]
struct Walk {
    open: Vec<OptionSpec>,
    references: usize,
}

impl Config {
    pub(super) fn new(options: &[OptionSpec], neighbours: Neighbours, host_name: &str) -> Self {
        Self {
            options: options.to_vec(),
            neighbours,
            assigned: BTreeMap::new(),
            host_name: host_name.to_owned(),
            files: Vec::new(),
            total: files::Total::default(),
            notices: Vec::new(),
        }
    }

    /// Reads the files. The error lists every file that cannot be read or parsed; values are
    /// checked by [`Config::get`].
    pub fn load(
        program: Program,
        options: &[OptionSpec],
        arguments: &[Argument],
        environment: &Environment,
    ) -> Result<Self, Vec<Fault>> {
        let mut config = Self::new(options, program.neighbours, &environment.host_name);
        let mut faults = Vec::new();
        for argument in environment.with_defaults(program, arguments) {
            let paths = match argument {
                Argument::File(path) => Ok(vec![environment.expand_home(&path)]),
                Argument::Dir(dir) => files::list(&environment.expand_home(&dir)),
                Argument::Flag { flag, option, text } => {
                    config.assign(&option, text, Origin::Flag(flag));
                    continue;
                }
            };
            match paths {
                Ok(paths) => {
                    let failures = paths.iter().filter_map(|path| config.add_file(path).err());
                    faults.extend(failures.flatten());
                }
                Err(fault) => faults.push(fault),
            }
        }
        faults.extend(config.add_variables(environment));
        if faults.is_empty() {
            Ok(config)
        } else {
            Err(faults)
        }
    }

    /// The files that were read, in order.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Old names, and lines and flags that do not do what they seem to.
    pub fn notices(&self) -> &[Fault] {
        &self.notices
    }

    pub fn get(&self, option: &OptionSpec) -> Result<Setting, Fault> {
        self.resolve(option, &mut Walk::default())
    }

    fn add_file(&mut self, path: &Path) -> Result<(), Vec<Fault>> {
        // That was reported once, and the remaining files are not even opened.
        if self.total.is_exceeded() {
            return Ok(());
        }
        let text = files::read(path).map_err(|fault| vec![fault])?;
        self.add_text(path, &text)
    }

    pub(super) fn add_text(&mut self, path: &Path, text: &str) -> Result<(), Vec<Fault>> {
        self.total.add(path, text).map_err(|fault| vec![fault])?;
        let sections = ini::parse(path, text)?;
        if trim(text).is_empty() {
            let message = "is empty; check that it was written in full";
            self.notices
                .push(Fault::at(Origin::Path(path.to_owned()), message));
        }
        let misses = lint::near_misses(path, &sections, &self.options, self.neighbours);
        self.notices.extend(misses);
        let last_entry = |(section, name): (&str, &str)| {
            let matching = sections.iter().filter(|found| found.name == section);
            matching
                .flat_map(|found| &found.entries)
                .rfind(|entry| entry.key == name)
        };
        for option in self.options.clone() {
            // Within a file, the current name beats an old one wherever it stands.
            let found = option
                .names()
                .find_map(|name| Some((name, last_entry(name)?)));
            let Some(((section, name), entry)) = found else {
                continue;
            };
            let origin = Origin::Line(path.to_owned(), entry.line);
            if (section, name) != (option.section, option.name) {
                let message = format!("[{section}] {name} is an old name; write {option}");
                self.notices.push(Fault::at(origin.clone(), message));
            }
            self.assign(&option, entry.lines.join("\n"), origin);
        }
        self.files.push(path.to_owned());
        Ok(())
    }

    fn add_variables(&mut self, environment: &Environment) -> Vec<Fault> {
        let misses = lint::misspelt_variables(environment, &self.options, self.neighbours);
        self.notices.extend(misses);
        let mut faults = Vec::new();
        for option in self.options.clone() {
            let name = option.variable();
            let Some(value) = environment.variables.get(&name) else {
                continue;
            };
            // oslo.config lets a flag beat a variable only if no file sets the option.
            let earlier = self.assigned.get(&(option.section, option.name));
            if earlier.is_some_and(|flag| !flag.in_a_file) {
                continue;
            }
            let origin = Origin::Variable(name);
            match value.to_str() {
                Some(text) => self.assign(&option, text.to_owned(), origin),
                None => faults.push(Fault::at(origin, "is not valid UTF-8; set it again")),
            }
        }
        faults
    }

    fn assign(&mut self, option: &OptionSpec, text: String, origin: Origin) {
        let key = (option.section, option.name);
        let mut in_a_file = matches!(origin, Origin::Line(..));
        if let Some(earlier) = self.assigned.remove(&key) {
            in_a_file |= earlier.in_a_file;
            let is_flag = |origin: &Origin| matches!(origin, Origin::Flag(_));
            let differs = option.kind.parse(&earlier.text) != option.kind.parse(&text);
            if is_flag(&earlier.origin) && !is_flag(&origin) && differs {
                let remedy = match origin {
                    Origin::Variable(_) => "unset the variable",
                    _ => "put the flag after the files",
                };
                let message = format!("is overridden by {origin}; {remedy}");
                self.notices.push(Fault::at(earlier.origin, message));
            }
        }
        self.assigned.insert(
            key,
            Assignment {
                text,
                origin,
                in_a_file,
            },
        );
    }

    fn resolve(&self, option: &OptionSpec, walk: &mut Walk) -> Result<Setting, Fault> {
        let assignment = self.assigned.get(&(option.section, option.name));
        let (written, origin) = match (assignment, option.default) {
            (Some(assignment), _) => (assignment.text.as_str(), assignment.origin.clone()),
            (None, Fallback::Is(text)) => (text, Origin::Default),
            (None, Fallback::HostName) => (self.host_name.as_str(), Origin::Default),
            (None, Fallback::Unset) => return Ok(Setting::unparsed(option, "", Origin::Default)),
        };
        let mut setting = Setting::unparsed(option, written, origin);
        // Later lines are hidden here as they are in the label.
        let hide_names = setting.secret || written.contains('\n');
        walk.open.push(*option);
        let expanded = expand(written, |name| {
            let (text, secret) = self.follow(option, name, walk).map_err(|problem| {
                let reference = if hide_names {
                    "a `$` reference".to_owned()
                } else {
                    format!("${name}")
                };
                format!("{reference} {problem}; write $$ for a dollar sign")
            })?;
            setting.secret |= secret;
            Ok(text)
        });
        walk.open.pop();
        match expanded {
            Ok(text) => setting.with_value(option, &text),
            Err(message) => Err(setting.fault(message)),
        }
    }

    /// The text that a reference stands for, and whether it is secret.
    fn follow(
        &self,
        from: &OptionSpec,
        name: &str,
        walk: &mut Walk,
    ) -> Result<(String, bool), String> {
        let find = |section: &str, name: &str| {
            let mut options = self.options.iter();
            options
                .find(|option| option.section.eq_ignore_ascii_case(section) && option.name == name)
        };
        let target = match name.split_once('.') {
            Some((section, name)) => find(section, name),
            None => find(from.section, name).or_else(|| find(DEFAULT_SECTION, name)),
        }
        .ok_or("names no known option")?;
        if walk.open.contains(target) {
            return Err("leads back to itself".to_owned());
        }
        walk.references += 1;
        if walk.references > MAX_REFERENCES {
            return Err(format!("exceeds the limit of {MAX_REFERENCES} references"));
        }
        let setting = self
            .resolve(target, walk)
            .map_err(|fault| format!("has no usable value ({fault})"))?;
        let text = setting
            .value
            .as_expansion()
            .ok_or("is a list, which cannot be expanded")?;
        Ok((text, setting.secret))
    }
}
