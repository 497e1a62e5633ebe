//! `ferrule bundle`: one archive for a support ticket, without secrets.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use agent::report::{FlowFilter, Port, State};
use flate2::Compression;
use flate2::write::GzEncoder;
use oslo::config::Environment;
use serde::Serialize;
use serde_json::{Value, json};

use super::output::show;
use crate::admin::client::ask;
use crate::admin::protocol::Request;
use crate::cli::QueryArgs;
use crate::daemon::block_on;
use crate::error::Error;
use crate::settings::{self, ConfigArgs, Effective, Resolved, Settings};
use crate::vswitchd::Vswitchd;

const LONGEST_LOG: u64 = 8 << 20;
const EXPLAINED_PORTS: usize = 50;
const PROGRAM_PATIENCE: Duration = Duration::from_secs(20);
/// None of them prints a key, as `ovs-vsctl show` does for an IPsec tunnel.
const PROGRAMS: [(&str, &[&str]); 7] = [
    ("kernel", &["uname", "-a"]),
    ("addresses", &["ip", "-details", "-statistics", "address"]),
    ("routes", &["ip", "route", "show", "table", "all"]),
    ("neighbours", &["ip", "neighbour"]),
    (
        "sysctl",
        &["sysctl", "--ignore", "net.bridge", "net.netfilter"],
    ),
    ("iptables", &["iptables-save", "--counters"]),
    ("ip6tables", &["ip6tables-save", "--counters"]),
];
const SWITCH_COMMANDS: [&str; 4] = ["dpif/show", "coverage/show", "upcall/show", "bond/show"];

#[derive(Default, Serialize)]
struct Bundle {
    file: PathBuf,
    #[serde(skip)]
    parts: Vec<(String, String)>,
    /// Each part that could not be had, and why.
    missing: Vec<String>,
}

pub fn bundle(query: &QueryArgs, file: Option<PathBuf>, run_dir: PathBuf) -> Result<bool, Error> {
    let name = format!(
        "ferrule-bundle-{}",
        jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ")
    );
    let mut bundle = Bundle {
        file: file.unwrap_or_else(|| format!("{name}.tar.gz").into()),
        ..Bundle::default()
    };
    let unwritable =
        |cause| Error::Declined(format!("cannot write {}: {cause}", bundle.file.display()));
    // It names tenants' ports and addresses, so it is for its maker to pass on.
    let output = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&bundle.file);
    let output = output.map_err(unwritable)?;
    bundle.add(
        "version.txt",
        Ok::<_, String>(format!("ferrule {}\n", env!("CARGO_PKG_VERSION"))),
    );
    bundle.add_configuration(&query.config);
    bundle.add_agent(&query.config);
    bundle.add_host(Vswitchd(run_dir))?;
    bundle
        .parts
        .push(("missing.txt".into(), bundle.missing.join("\n")));
    (bundle.write(output, &name)).map_err(Error::Output)?;
    show(query, &bundle, |page, bundle| {
        page.line(format!(
            "Wrote {}. It names ports, projects and addresses.",
            bundle.file.display()
        ));
        (bundle.missing.iter()).for_each(|why| page.line(format!("  Without {why}")));
    })?;
    Ok(true)
}

/// Without the digests, from which a password could be guessed.
fn options(resolved: Vec<Resolved>) -> Value {
    let entry = |it: Resolved| (it.key, json!({"value": it.value, "from": it.origin}));
    Value::Object(resolved.into_iter().map(entry).collect())
}

impl Bundle {
    fn add(&mut self, name: &str, text: Result<String, impl ToString>) {
        match text {
            Ok(text) => self.parts.push((name.into(), text)),
            Err(why) => self.missing.push(format!("{name}: {}", why.to_string())),
        }
    }

    fn add_json(&mut self, name: &str, value: Result<impl Serialize, impl ToString>) {
        let value = value.map_err(|why| why.to_string());
        let text =
            value.and_then(|it| serde_json::to_string_pretty(&it).map_err(|why| why.to_string()));
        self.add(&format!("{name}.json"), text);
    }

    fn add_configuration(&mut self, args: &ConfigArgs) {
        let files = Effective::load(args, &Environment::of_this_process());
        self.add_json("config", files.map(|it| options(it.options)));
        let log = Settings::load(args).ok().and_then(|it| it.log.file);
        let log = log.ok_or_else(|| {
            io::Error::other(
                "the configuration names no log file; add the journal's lines yourself",
            )
        });
        self.add(
            "agent.log",
            log.and_then(|it| tail(&it))
                .map(|it| without_passwords(&it)),
        );
        let state_path = settings::load_state_path(args).map_err(io::Error::other);
        self.add_json(
            "changes",
            state_path.and_then(|it| crate::journal::read_changes(&it)),
        );
    }

    fn add_agent(&mut self, args: &ConfigArgs) {
        let status = ask::<Value>(args, &Request::Status);
        let is_running = status.is_ok();
        self.add_json("status", status);
        if !is_running {
            return;
        }
        self.add_json("running-config", ask(args, &Request::Config).map(options));
        for (name, request) in [
            ("ports", Request::Ports),
            ("networks", Request::Networks),
            ("tunnels", Request::Tunnels),
            ("drops", Request::Drops),
            (
                "flows",
                Request::Flows {
                    filter: FlowFilter::All,
                },
            ),
        ] {
            self.add_json(name, ask::<Value>(args, &request));
        }
        self.add("switch.txt", ask(args, &Request::Switch));
        let ports = ask::<Vec<Port>>(args, &Request::Ports).unwrap_or_default();
        let troubled = ports.into_iter().filter(|port| port.state != State::Up);
        for id in troubled.filter_map(|port| port.id).take(EXPLAINED_PORTS) {
            let request = Request::Explain {
                port: id.to_string(),
            };
            self.add_json(&format!("explain/{id}"), ask::<Value>(args, &request));
        }
    }

    fn add_host(&mut self, vswitchd: Vswitchd) -> io::Result<()> {
        for command in SWITCH_COMMANDS {
            self.add(
                &format!("ovs/{}.txt", command.replace('/', "-")),
                vswitchd.ask(command, &[]),
            );
        }
        for (name, words) in PROGRAMS {
            self.add(&format!("host/{name}.txt"), block_on(output_of(words))?);
        }
        Ok(())
    }

    fn write(&self, file: File, folder: &str) -> io::Result<()> {
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        for (name, text) in &self.parts {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(
                SystemTime::UNIX_EPOCH
                    .elapsed()
                    .unwrap_or_default()
                    .as_secs(),
            );
            archive.append_data(&mut header, format!("{folder}/{name}"), text.as_bytes())?;
        }
        archive.into_inner()?.finish().map(drop)
    }
}

async fn output_of(words: &[&str]) -> io::Result<String> {
    let mut command = tokio::process::Command::new(words[0]);
    let running = command.args(&words[1..]).kill_on_drop(true).output();
    let output = tokio::time::timeout(PROGRAM_PATIENCE, running).await??;
    match output.stdout.is_empty() && !output.status.success() {
        true => Err(io::Error::other(format!(
            "{:.200}",
            String::from_utf8_lossy(&output.stderr).trim()
        ))),
        false => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
    }
}

/// Whole lines only, so that no URL is cut in two.
fn tail(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let start = file.metadata()?.len().saturating_sub(LONGEST_LOG);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.take(LONGEST_LOG).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text
        .split_inclusive('\n')
        .skip(usize::from(start > 0))
        .collect())
}

/// Ferrule logs no password, but the stock agent has written to the same file.
fn without_passwords(log: &str) -> String {
    let words = log.split_inclusive(char::is_whitespace).map(|word| {
        let login = word
            .split_once("://")
            .and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1)));
        login.map_or(word.into(), |(scheme, host)| {
            format!("{scheme}://****@{host}")
        })
    });
    words.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_password_of_a_url_is_left_in_the_log() {
        let log = "to rabbit://a:p@ss@mq1,a:other@mq2/ failed\nsee http://example.org/ or a@b\n";
        let wanted = "to rabbit://****@mq2/ failed\nsee http://example.org/ or a@b\n";
        assert_eq!(without_passwords(log), wanted);
    }
}
