//! `ferrule check`: what the agent would meet on this host, found without changing anything.

mod findings;
mod rehearsal;
mod server;
mod takeover;
mod traffic;

use std::io;
use std::path::Path;

use nix::unistd::{AccessFlags, Uid, User, access};
use plan::FirewallDriver;
use tokio::sync::mpsc;

use self::findings::Findings;
use self::server::reach_server;
use super::cloud::{reach_broker, start_bus};
use super::output::show;
use crate::cli::{QueryArgs, TrafficArgs};
use crate::daemon::netfilter::Netfilter;
use crate::daemon::{block_on, database, monitoring};
use crate::error::Error;
use crate::settings::{ConfigArgs, Settings};
use crate::state_dir::StateDir;
use agent::NetfilterEvent;
use agent::report::Finding;
use agent::report::Outcome::{self, NotChecked, Notice, Problem};

#[derive(serde::Serialize)]
struct Verdict {
    fit: bool,
    findings: Vec<Finding>,
}

pub fn check(query: &QueryArgs, traffic: &TrafficArgs) -> Result<bool, Error> {
    let findings = run(&query.config, traffic)?;
    let problems = findings.iter().filter(|it| it.outcome == Problem).count();
    let verdict = Verdict {
        fit: problems == 0,
        findings,
    };
    show(query, &verdict, |page, verdict| {
        for finding in &verdict.findings {
            let outcome = match finding.outcome {
                Outcome::Ok => "ok",
                Outcome::Notice => "notice",
                Outcome::Change => "change",
                Outcome::NotChecked => "not checked",
                Outcome::Problem => "PROBLEM",
            };
            page.row(&[&finding.subject, &outcome, &finding.detail]);
            for command in &finding.commands {
                page.row(&[&"", &"", &format_args!("  {command}")]);
            }
        }
        page.section(match problems {
            0 => "No problem was found.".into(),
            _ => format!("{problems} problem(s) must be solved first."),
        });
    })?;
    Ok(verdict.fit)
}

fn run(args: &ConfigArgs, traffic: &TrafficArgs) -> io::Result<Vec<Finding>> {
    let mut findings = Findings::default();
    match Settings::load(args) {
        Ok(settings) => block_on(check_host(&settings, traffic, &mut findings))?,
        Err(error) => {
            findings.add_each("config", Problem, &error.faults);
            findings.add_each("config", Notice, &error.notices);
            for subject in ["rights", "switch", "broker", "server", "ports"] {
                findings.add(subject, NotChecked, "the configuration cannot be used");
            }
        }
    }
    Ok(findings.0)
}

async fn check_host(settings: &Settings, args: &TrafficArgs, findings: &mut Findings) {
    match settings.check_host() {
        Ok(()) => {
            let (files, host) = (settings.files.len(), &settings.agent.host);
            let detail = format!("{files} file(s), for host {host}");
            findings.add("config", Outcome::Ok, detail);
        }
        Err(error) => findings.add_each("config", Problem, &error.faults),
    }
    findings.add_each("config", Notice, &settings.notices);
    check_rights(settings, findings);
    if let Some(address) = settings.metrics_address {
        findings.judge("metrics", monitoring::check(address, &settings.state_path));
    }
    let filters = read_filters(settings, findings).await;
    let switch = read_switch(settings, findings).await;
    let switch = switch.map_err(|error| findings.add("switch", Problem, error));

    let (bus, mut events) = start_bus(settings.messaging.clone());
    let hosts = settings.messaging.url.hosts().len();
    let mut answers = false;
    if findings.judge("broker", reach_broker(&bus, &mut events, hosts).await) {
        let detail = "whether the queue options agree with the queues that the running agent reads";
        findings.add("broker", NotChecked, detail);
        answers = findings.judge("server", reach_server(&bus).await);
    } else {
        findings.add("server", NotChecked, "the broker cannot be reached");
    }
    match (switch, filters) {
        (Ok((snapshot, replica)), Some(filters)) => {
            let bus = answers.then_some(&bus);
            let agent = rehearsal::run(settings, snapshot, &replica, filters, bus, findings).await;
            if let Some((agent, bus)) = agent.zip(bus) {
                traffic::run(settings, args, &agent, &replica, bus, findings).await;
            }
        }
        _ => findings.add("ports", NotChecked, "the switch or iptables cannot be read"),
    }
    bus.shutdown().await;
}

fn check_rights(settings: &Settings, findings: &mut Findings) {
    let uid = Uid::effective();
    let user = User::from_uid(uid)
        .ok()
        .flatten()
        .map_or(uid.to_string(), |user| user.name);
    if uid.is_root() {
        let detail = "those of any user but root: run this as the agent's user";
        findings.add("rights", NotChecked, detail);
    }
    let state = StateDir::path_under(&settings.state_path);
    if can_make(&state) {
        findings.add("rights", Outcome::Ok, format!("{user} can write {state:?}"));
    } else {
        let loss = "no facts would be saved and `ferrule status` would not work";
        let detail = format!("{user} cannot write {state:?}, so {loss}");
        findings.add("rights", Notice, detail);
    }
    if let Some(file) = &settings.log.file {
        let has_folder = |dir: &Path| dir.is_dir() || dir == Path::new("");
        if (file.exists() || file.parent().is_some_and(has_folder)) && can_make(file) {
            findings.add("rights", Outcome::Ok, format!("{user} can write {file:?}"));
        } else {
            let detail = format!("{user} cannot write the log file {file:?}");
            findings.add("rights", Problem, detail);
        }
    }
    if settings.agent.plan.changes_devices() {
        let detail = "CAP_NET_ADMIN or root_helper, which it takes to change network devices";
        findings.add("rights", NotChecked, detail);
    }
}

/// Whether the path, or else the nearest folder above it, can be written.
fn can_make(path: &Path) -> bool {
    let existing = path.ancestors().find(|path| path.exists());
    access(existing.unwrap_or(Path::new(".")), AccessFlags::W_OK).is_ok()
}

async fn read_filters(settings: &Settings, findings: &mut Findings) -> Option<Vec<NetfilterEvent>> {
    if settings.agent.plan.firewall.enforcer() != FirewallDriver::Hybrid {
        return Some(Vec::new());
    }
    let (unheard, _) = mpsc::channel(1);
    let started = Netfilter::start(settings, unheard).await;
    match &started {
        Ok(_) => findings.add("rights", Outcome::Ok, "iptables can be read"),
        Err(error) => findings.add("rights", Problem, error),
    }
    started.ok().map(|(_, events)| events)
}

async fn read_switch(
    settings: &Settings,
    findings: &mut Findings,
) -> Result<(ovsdb::Update, ovsdb::Replica), ovsdb::Error> {
    let (_client, mut updates) =
        ovsdb::Client::connect(&settings.ovsdb, settings.ovsdb_timeout, None).await?;
    let snapshot = database::snapshot(&mut updates).await?;
    let mut replica = ovsdb::Replica::default();
    replica.apply(snapshot.clone());
    let version = replica.root().and_then(|root| root.ovs_version.as_deref());
    let version = version.unwrap_or("of an unknown version");
    let detail = format!("Open vSwitch {version} at {}", settings.ovsdb);
    findings.add("switch", Outcome::Ok, detail);
    takeover::judge_uplinks(settings, &replica, findings);
    Ok((snapshot, replica))
}
