//! Finding and reading the files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{Fault, Neighbours, OptionSpec, Origin};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_FILES_IN_DIRECTORY: usize = 1000;
const MAX_TOTAL_BYTES: usize = 16 << 20;
const MAX_TOTAL_LINES: usize = 50_000;

/// How much all the files so far hold together.
#[derive(Default)]
pub(super) struct Total {
    bytes: usize,
    /// Without comments and empty lines, which cost little.
    lines: usize,
}

impl Total {
    pub fn add(&mut self, path: &Path, text: &str) -> Result<(), Fault> {
        let counts = |line: &&str| !line.is_empty() && !line.starts_with(['#', ';']);
        self.bytes += text.len();
        self.lines += text.lines().filter(counts).count();
        if !self.is_exceeded() {
            return Ok(());
        }
        let message = "takes the configuration past 16 MiB, or 50,000 lines besides comments; \
                       check --config-file and --config-dir";
        Err(Fault::at(Origin::Path(path.to_owned()), message))
    }

    pub fn is_exceeded(&self) -> bool {
        self.bytes > MAX_TOTAL_BYTES || self.lines > MAX_TOTAL_LINES
    }
}

/// A part of the command line. The order matters: later parts win.
#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    /// `--config-file`
    File(PathBuf),
    /// `--config-dir`
    Dir(PathBuf),
    /// A flag that sets an option.
    Flag {
        flag: String,
        option: OptionSpec,
        text: String,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// The default files are searched under this and `name`.
    pub project: &'static str,
    pub name: &'static str,
    pub neighbours: Neighbours,
}

/// Everything that is taken from the machine. The default value takes nothing.
#[derive(Clone, Default)]
pub struct Environment {
    pub home: Option<PathBuf>,
    /// Normally `/etc`.
    pub system_dir: Option<PathBuf>,
    pub variables: BTreeMap<String, OsString>,
    pub host_name: String,
}

impl Environment {
    pub fn of_this_process() -> Self {
        Self {
            home: std::env::home_dir(),
            system_dir: Some("/etc".into()),
            variables: std::env::vars_os()
                .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
                .filter(|(name, _)| name.starts_with("OS_") || name.starts_with("SNAP"))
                .collect(),
            host_name: nix::unistd::gethostname()
                .map(|name| name.to_string_lossy().into_owned())
                .unwrap_or_default(),
        }
    }

    /// The arguments, behind the default files and directories that they do not replace.
    pub(super) fn with_defaults(&self, program: Program, given: &[Argument]) -> Vec<Argument> {
        let mut all = Vec::new();
        if !given.iter().any(|part| matches!(part, Argument::File(_))) {
            all.extend(self.search(program, "conf").map(Argument::File));
        }
        if !given.iter().any(|part| matches!(part, Argument::Dir(_))) {
            all.extend(self.search(program, "conf.d").map(Argument::Dir));
        }
        all.extend_from_slice(given);
        all
    }

    fn search(&self, program: Program, extension: &str) -> impl Iterator<Item = PathBuf> {
        let project = program.project;
        let mut dirs = Vec::new();
        if let Some(home) = &self.home {
            dirs.extend([home.join(format!(".{project}")), home.clone()]);
        }
        if let Some(system) = &self.system_dir {
            dirs.extend([system.join(project), system.clone()]);
        }
        for variable in ["SNAP_COMMON", "SNAP"] {
            let root = self.variables.get(variable).filter(|root| !root.is_empty());
            dirs.extend(root.map(|root| Path::new(root).join("etc").join(project)));
        }
        [project, program.name].into_iter().filter_map(move |stem| {
            dirs.iter()
                .map(|dir| dir.join(format!("{stem}.{extension}")))
                .find(|path| path.exists())
        })
    }

    pub(super) fn expand_home(&self, path: &Path) -> PathBuf {
        match (&self.home, path.strip_prefix("~")) {
            (Some(home), Ok(rest)) => home.join(rest),
            _ => path.to_owned(),
        }
    }
}

/// The directory's `*.conf`, sorted, without hidden files.
pub(super) fn list(dir: &Path) -> Result<Vec<PathBuf>, Fault> {
    let fault = |message: String| Fault::at(Origin::Path(dir.to_owned()), message);
    let unreadable = |error: io::Error| {
        fault(format!(
            "cannot list the directory: {error}; check --config-dir and the directory's permissions"
        ))
    };
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).map_err(unreadable)? {
        let name = entry.map_err(unreadable)?.file_name();
        let bytes = name.as_encoded_bytes();
        if bytes.ends_with(b".conf") && !bytes.starts_with(b".") {
            files.push(dir.join(name));
        }
        if files.len() > MAX_FILES_IN_DIRECTORY {
            return Err(fault(format!(
                "holds over {MAX_FILES_IN_DIRECTORY} .conf files; check --config-dir"
            )));
        }
    }
    files.sort();
    Ok(files)
}

/// The file's text, with every line ending turned into `\n`.
pub(super) fn read(path: &Path) -> Result<String, Fault> {
    let fault = |message: &str| Fault::at(Origin::Path(path.to_owned()), message);
    let unreadable = |error: io::Error| {
        fault(&format!(
            "cannot read the file: {error}; check the path and the file's permissions"
        ))
    };
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if metadata.is_dir() {
        return Err(fault(
            "is a directory; name a file, or pass it with --config-dir",
        ));
    }
    // A pipe or a device could block a running program that reads its files again.
    let is_null = || fs::canonicalize(path).is_ok_and(|real| real == Path::new("/dev/null"));
    if !metadata.is_file() && !is_null() {
        return Err(fault("is not a regular file; save its text in one"));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    decode(path, &bytes)
}

pub(super) fn decode(path: &Path, bytes: &[u8]) -> Result<String, Fault> {
    let fault = |message: &str| Fault::at(Origin::Path(path.to_owned()), message);
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(fault(
            "is larger than 1 MiB; check that it is a configuration file",
        ));
    }
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.contains(&0) {
        return Err(fault(
            "is UTF-16, UTF-32 or binary data; save it as UTF-8 text",
        ));
    }
    let unify = |text: &str| text.replace("\r\n", "\n").replace('\r', "\n");
    match str::from_utf8(bytes) {
        Ok(text) => Ok(unify(text)),
        Err(error) => {
            let before = unify(&String::from_utf8_lossy(&bytes[..error.valid_up_to()]));
            Err(Fault::at(
                Origin::Line(path.to_owned(), before.matches('\n').count() + 1),
                "is not valid UTF-8; save the file as UTF-8 text",
            ))
        }
    }
}
