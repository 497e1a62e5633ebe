//! Runs the host's iptables and ipset.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};

use super::host;
use crate::edit::Scripts;
use crate::inspect::listing::Listing;
use crate::syntax::Protocols;
use crate::{BackendChoice, Edit, Error, Family, Snapshot, Table};

/// Not `PATH`: the helper runs as root, and its caller must not choose the programs.
const DIRECTORIES: [&str; 6] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
];
const LONGEST_RUN: Duration = Duration::from_secs(60);
const SECONDS_FOR_LOCK: &str = "10";
const LONGEST_STDERR: u64 = 2000;
const LONGEST_LINE: usize = 1 << 20;

/// The kernel has two stores of rules, and iptables has a variant for each.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Backend {
    /// Whichever plain `iptables` is.
    Default,
    Legacy,
    Nft,
}

impl Backend {
    fn program(self, family: Family, action: &str) -> String {
        let base = host::tool(family);
        match self {
            Self::Default => format!("{base}-{action}"),
            Self::Legacy => format!("{base}-legacy-{action}"),
            Self::Nft => format!("{base}-nft-{action}"),
        }
    }

    async fn read_table(
        self,
        family: Family,
        table: Table,
        snapshot: &mut Snapshot,
    ) -> Result<(), Error> {
        let protocols = protocols();
        let (program, mut unreadable) = (self.program(family, "save"), false);
        let mut reader = snapshot.table_reader(family, table, &protocols);
        run(&program, &["-t", &table.to_string()], "", |line| {
            unreadable |= line.starts_with('#') && line.contains("incompatible");
            reader(line);
        })
        .await?;
        if unreadable {
            return Err(Error::Refused(format!(
                "{program} cannot read the {table} table: move the rules that nft wrote there to a table of their own"
            )));
        }
        Ok(())
    }

    async fn list(
        self,
        is_legacy: bool,
        tables: &[&str],
        listing: &mut Listing,
    ) -> Result<(), Error> {
        let (family, is_ours) = (listing.family, listing.rival.is_none());
        let program = self.program(family, "save");
        if !is_legacy && tables.len() > 1 {
            return run(&program, &["-c"], "", |line| listing.read_line(line)).await;
        }
        // Only root can have the legacy tables named, and asking for one creates it.
        for &table in tables {
            let is_likely = table == "filter" || is_ours && table != "security";
            if !is_legacy || host::may_have_legacy_table(family, table, is_likely) {
                run(&program, &["-c", "-t", table], "", |line| {
                    listing.read_line(line)
                })
                .await?;
            }
        }
        Ok(())
    }

    /// Whether it decides on any guest's packets.
    async fn holds_rules(self) -> Result<bool, Error> {
        // Asking for a legacy table creates it, and other programs then complain of it.
        if self == Self::Legacy && !host::may_have_legacy_table(Family::V4, "filter", true) {
            return Ok(false);
        }
        let mut snapshot = Snapshot::default();
        self.read_table(Family::V4, Table::Filter, &mut snapshot)
            .await?;
        Ok(!snapshot.guarded().is_empty())
    }
}

pub(crate) struct Tools {
    backend: Backend,
    /// The one that is not written to.
    rival: Backend,
    families: &'static [Family],
    has_ipset: bool,
    choice: Option<BackendChoice>,
}

impl Tools {
    /// Picks the backend that holds the existing rules, and checks that it can be written.
    pub async fn open(needs_ipset: bool) -> Result<Self, Error> {
        if let Some(missing) = host::missing_capabilities() {
            return Err(Error::Unavailable(format!(
                "the helper runs without {missing}"
            )));
        }
        let families: &[_] = if host::has_ipv6() {
            &Family::ALL
        } else {
            &[Family::V4]
        };
        let programs = families.iter().flat_map(|&family| {
            ["save", "restore"].map(|action| Backend::Default.program(family, action))
        });
        let mut missing = Vec::from_iter(programs);
        if needs_ipset {
            missing.push("ipset".into());
        }
        missing.retain(|name| locate(name).is_none());
        if !missing.is_empty() {
            return Err(not_installed(&missing.join(", ")));
        }

        let mut version = String::new();
        run("iptables-save", &["--version"], "", |line| version += line).await?;
        let (usual, other, unusual) = if version.contains("nf_tables") {
            ("nft", Backend::Legacy, "legacy")
        } else {
            ("legacy", Backend::Nft, "nft")
        };
        let in_default = Backend::Default.holds_rules().await?;
        // A backend that this host cannot even read holds nothing.
        let in_other = other.holds_rules().await.unwrap_or(false);
        let (backend, name) = if in_other && !in_default {
            (other, unusual)
        } else {
            (Backend::Default, usual)
        };
        let choice = BackendChoice {
            name: name.into(),
            rival: (in_other && in_default).then(|| unusual.into()),
        };

        let tools = Self {
            backend,
            rival: if name == "nft" {
                Backend::Legacy
            } else {
                Backend::Nft
            },
            families,
            has_ipset: locate("ipset").is_some(),
            choice: Some(choice),
        };
        for &family in families {
            tools
                .restore(family, &["--test"], "*filter\nCOMMIT\n")
                .await?;
        }
        Ok(tools)
    }

    pub async fn read(&mut self) -> Result<Snapshot, Error> {
        let mut snapshot = Snapshot {
            without_ipv6: !self.families.contains(&Family::V6),
            ..Snapshot::default()
        };
        for &family in self.families {
            for table in Table::ALL {
                self.backend
                    .read_table(family, table, &mut snapshot)
                    .await?;
            }
        }
        if self.has_ipset {
            run("ipset", &["save"], "", snapshot.set_reader()).await?;
        }
        snapshot.backend = self.choice.take();
        Ok(snapshot)
    }

    pub async fn apply(&self, edits: &[Edit]) -> Result<(), Error> {
        let scripts = Scripts::new(edits).map_err(Error::Refused)?;
        if !scripts.fill.is_empty() {
            run("ipset", &["restore", "-exist"], &scripts.fill, |_| ()).await?;
        }
        for (family, script) in &scripts.tables {
            self.restore(*family, &[], script).await?;
        }
        // One set that is still in use must not keep the others.
        let mut outcome = Ok(());
        for set in &scripts.destroy {
            outcome = outcome.and(run("ipset", &["destroy", set.as_str()], "", |_| ()).await);
        }
        outcome
    }

    pub fn families(&self) -> &'static [Family] {
        self.families
    }

    /// Everyone's rules in these tables, with their counters.
    pub async fn list(&self, family: Family, tables: &[&str]) -> Result<Listing, Error> {
        let mut listing = Listing::new(family, None);
        let is_legacy = self.rival == Backend::Nft;
        self.backend.list(is_legacy, tables, &mut listing).await?;
        Ok(listing)
    }

    /// Packets pass the other backend's tables too. `None` if it is not installed.
    pub async fn list_rival(&self, family: Family, tables: &[&str]) -> Option<Listing> {
        locate(&self.rival.program(family, "save"))?;
        let is_legacy = self.rival == Backend::Legacy;
        let mut listing = Listing::new(family, Some(if is_legacy { "legacy" } else { "nft" }));
        match self.rival.list(is_legacy, tables, &mut listing).await {
            // A backend that this host cannot even read holds nothing.
            Ok(()) | Err(Error::Refused(_)) => {}
            Err(cause) => listing.flaw = Some(cause.to_string()),
        }
        Some(listing)
    }

    pub async fn list_sets(&self, on_line: impl FnMut(&str)) -> Result<(), Error> {
        if self.has_ipset {
            run("ipset", &["save"], "", on_line).await?;
        }
        Ok(())
    }

    pub async fn restore(&self, family: Family, flags: &[&str], script: &str) -> Result<(), Error> {
        let arguments = [&["--noflush", "--wait", SECONDS_FOR_LOCK], flags].concat();
        run(
            &self.backend.program(family, "restore"),
            &arguments,
            script,
            |_| (),
        )
        .await
    }
}

pub(super) fn protocols() -> Protocols {
    Protocols::new(&std::fs::read_to_string("/etc/protocols").unwrap_or_default())
}

fn locate(name: &str) -> Option<PathBuf> {
    DIRECTORIES
        .iter()
        .map(|directory| Path::new(directory).join(name))
        .find(|path| path.is_file())
}

fn not_installed(names: &str) -> Error {
    Error::Unavailable(format!(
        "cannot find {names} in {}: install the missing package",
        DIRECTORIES.join(", ")
    ))
}

pub(crate) fn spawn_piped(
    command: &mut Command,
) -> io::Result<(Child, ChildStdin, ChildStdout, ChildStderr)> {
    command.stdin(Stdio::piped());
    command.stdout(Stdio::piped());
    command.stderr(Stdio::piped());
    let mut child = command.spawn()?;
    match (child.stdin.take(), child.stdout.take(), child.stderr.take()) {
        (Some(stdin), Some(stdout), Some(stderr)) => Ok((child, stdin, stdout, stderr)),
        _ => Err(io::ErrorKind::BrokenPipe.into()),
    }
}

/// Hands over the output line by line, since other programs' rules and sets can be huge.
async fn run(
    name: &str,
    arguments: &[&str],
    input: &str,
    on_line: impl FnMut(&str),
) -> Result<(), Error> {
    let unavailable = |cause: io::Error| Error::Unavailable(format!("cannot run {name}: {cause}"));
    let mut command = Command::new(locate(name).ok_or_else(|| not_installed(name))?);
    command.args(arguments).env_clear().kill_on_drop(true);
    let (mut child, mut stdin, stdout, stderr) = spawn_piped(&mut command).map_err(unavailable)?;
    // A tool that stops reading says why by itself.
    let feed = async move { _ = stdin.write_all(input.as_bytes()).await };
    let drain = async {
        let read = read_lines(stdout, on_line).await;
        if read.is_err() {
            child.start_kill()?;
        }
        read.and(child.wait().await)
    };
    let finish = async { tokio::join!(feed, drain, read_stderr(stderr)) };
    let Ok(((), status, stderr)) = tokio::time::timeout(LONGEST_RUN, finish).await else {
        return Err(Error::Busy(format!(
            "{name} did not finish in {LONGEST_RUN:?}"
        )));
    };
    let status = status.map_err(unavailable)?;
    let message = format!("{name} failed ({status}): {stderr}");
    match status.code() {
        Some(0) => Ok(()),
        Some(_) if stderr.contains("xtables lock") => Err(Error::Busy(message)),
        Some(_) => Err(Error::Refused(message)),
        None => Err(Error::Unavailable(message)),
    }
}

/// Not by `LinesCodec`: it fails on what is not UTF-8, as another program's comment may be.
async fn read_lines(
    output: impl AsyncRead + Unpin,
    mut on_line: impl FnMut(&str),
) -> io::Result<()> {
    let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), LONGEST_LINE);
    let mut lines = FramedRead::new(output, codec);
    loop {
        match lines.try_next().await {
            Ok(Some(line)) => on_line(&String::from_utf8_lossy(&line)),
            Ok(None) => return Ok(()),
            Err(AnyDelimiterCodecError::Io(cause)) => return Err(cause),
            Err(_) => return Err(io::Error::other("it prints a line of over 1 MiB")),
        }
    }
}

/// The start of what a program writes to standard error, on one line. Returns when that is closed.
pub(crate) async fn read_stderr(mut stderr: impl AsyncRead + Unpin) -> String {
    let mut text = Vec::new();
    _ = (&mut stderr)
        .take(LONGEST_STDERR)
        .read_to_end(&mut text)
        .await;
    _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
    String::from_utf8_lossy(&text)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_line_of_output_is_bounded() {
        let mut lengths = Vec::new();
        let input = format!("a\n{}\nend", "x".repeat(1 << 20));
        run("cat", &[], &input, |line| lengths.push(line.len()))
            .await
            .unwrap();
        assert_eq!(lengths, [1, 1 << 20, 3]);
        let error = run("cat", &[], &"x".repeat(4 << 20), |_| ())
            .await
            .unwrap_err();
        assert!(error.to_string().contains("over 1 MiB"), "{error}");
    }

    #[tokio::test]
    async fn a_held_lock_is_not_a_refusal() {
        let script = "echo Another app is currently holding the xtables lock. >&2; exit 4";
        let outcome = run("sh", &["-c", script], "", |_| ()).await;
        assert!(matches!(outcome, Err(Error::Busy(_))), "{outcome:?}");
    }

    #[tokio::test]
    async fn standard_error_is_one_short_line() {
        let text = read_stderr("a\n".repeat(10_000).as_bytes()).await;
        assert_eq!(text, ["a"; 1000].join(" "));
    }
}
