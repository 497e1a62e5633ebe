//! `ferrule check`: what the agent would meet on this host, found without changing anything.

mod findings;
mod rehearsal;
mod traffic;

use std::io;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{AccessFlags, Uid, User, access};
use oslo::messaging::{self, Bus, Call};
use plan::FirewallDriver;
use tokio::sync::mpsc;

use self::findings::{Findings, SERVER_PATIENCE};
use super::error::{Answer, Error};
use super::output::show;
use crate::cli::{QueryArgs, TrafficArgs};
use crate::daemon::netfilter::Netfilter;
use crate::daemon::{block_on, broker, database, monitoring};
use crate::settings::{ConfigArgs, Settings};
use crate::state_dir::StateDir;
use agent::NetfilterEvent;
use agent::report::Finding;
use agent::report::Outcome::{self, NotChecked, Notice, Problem};

const BROKER_POLL: Duration = Duration::from_millis(50);

#[derive(serde::Serialize)]
struct Verdict {
    fit: bool,
    findings: Vec<Finding>,
}

pub fn check(query: &QueryArgs, traffic: &TrafficArgs) -> Result<Answer, Error> {
    let findings = run(&query.config, traffic)?;
    let problems = findings
        .iter()
        .filter(|it| it.outcome == Outcome::Problem)
        .count();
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
    Ok(verdict.fit.into())
}

fn run(args: &ConfigArgs, traffic: &TrafficArgs) -> io::Result<Vec<Finding>> {
    let mut findings = Findings::default();
    match Settings::load(args) {
        Ok(settings) => block_on(check_host(&settings, traffic, &mut findings))?,
        Err(error) => {
            error
                .faults
                .iter()
                .for_each(|fault| findings.add("config", Problem, fault));
            error
                .notices
                .iter()
                .for_each(|notice| findings.add("config", Notice, notice));
            for subject in ["rights", "switch", "broker", "server", "ports"] {
                findings.add(subject, NotChecked, "the configuration cannot be used");
            }
        }
    }
    Ok(findings.0)
}

async fn check_host(settings: &Settings, args: &TrafficArgs, findings: &mut Findings) {
    match settings.check_host() {
        Ok(()) => findings.add(
            "config",
            Outcome::Ok,
            format!(
                "{} file(s), for host {}",
                settings.files.len(),
                settings.agent.host
            ),
        ),
        Err(error) => error
            .faults
            .iter()
            .for_each(|fault| findings.add("config", Problem, fault)),
    }
    (settings.notices.iter()).for_each(|notice| findings.add("config", Notice, notice));
    check_rights(settings, findings);
    if let Some(address) = settings.metrics_address {
        let outcome = monitoring::check(address, &settings.state_path);
        findings.judge("metrics", outcome.map(|detail| ((), detail)));
    }
    let filters = read_filters(settings, findings).await;
    let snapshot = findings.judge("switch", read_switch(settings).await);

    // A random name keeps our reply queue apart from a running agent's.
    let mut options = settings.messaging.clone();
    options.queues.stable_name = None;
    let (bus, mut events) = Bus::start(options);
    let mut server = findings.judge("broker", reach_broker(&bus, &mut events, settings).await);
    match server {
        Some(()) => {
            findings.add(
                "broker",
                NotChecked,
                "whether the queue options agree with the queues that the running agent reads",
            );
            server = findings.judge("server", reach_server(&bus).await);
        }
        None => findings.add("server", NotChecked, "the broker cannot be reached"),
    }
    match (snapshot, filters) {
        (Some(snapshot), Some(filters)) => {
            let bus = server.map(|()| &bus);
            let mut replica = ovsdb::Replica::default();
            replica.apply(snapshot.clone());
            let agent = rehearsal::run(settings, snapshot, filters, bus, findings).await;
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
        findings.add(
            "rights",
            NotChecked,
            "those of any user but root: run this as the agent's user",
        );
    }
    let state = StateDir::path_under(&settings.state_path);
    if can_make(&state) {
        findings.add("rights", Outcome::Ok, format!("{user} can write {state:?}"));
    } else {
        let loss = "no facts would be saved and `ferrule status` would not work";
        findings.add(
            "rights",
            Notice,
            format!("{user} cannot write {state:?}, so {loss}"),
        );
    }
    if let Some(file) = &settings.log.file {
        let is_writable = (file.exists()
            || file.parent().is_some_and(Path::is_dir)
            || file.parent() == Some(Path::new("")))
            && can_make(file);
        match is_writable {
            true => findings.add("rights", Outcome::Ok, format!("{user} can write {file:?}")),
            false => findings.add(
                "rights",
                Problem,
                format!("{user} cannot write the log file {file:?}"),
            ),
        }
    }
    if settings.agent.plan.changes_devices() {
        findings.add(
            "rights",
            NotChecked,
            "CAP_NET_ADMIN or root_helper, which it takes to change network devices",
        );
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
    findings.judge(
        "rights",
        started.map(|(_, events)| (events, "iptables can be read".into())),
    )
}

async fn read_switch(settings: &Settings) -> Result<(ovsdb::Update, String), ovsdb::Error> {
    let (_client, mut updates) =
        ovsdb::Client::connect(&settings.ovsdb, settings.ovsdb_timeout, None).await?;
    let snapshot = database::snapshot(&mut updates).await?;
    let mut replica = ovsdb::Replica::default();
    replica.apply(snapshot.clone());
    let version = replica.root().and_then(|root| root.ovs_version.as_deref());
    let version = version.unwrap_or("of an unknown version");
    Ok((
        snapshot,
        format!("Open vSwitch {version} at {}", settings.ovsdb),
    ))
}

/// Gives up once every broker has refused, or has had its time.
async fn reach_broker(
    bus: &Bus,
    events: &mut mpsc::Receiver<messaging::Event>,
    settings: &Settings,
) -> Result<((), String), String> {
    let hosts = settings.messaging.url.hosts().len();
    let mut failures = std::collections::BTreeSet::new();
    while bus.failed_attempts() < hosts {
        if tokio::time::timeout(BROKER_POLL, events.recv())
            .await
            .is_ok()
        {
            return Ok((
                (),
                format!("logged in at {}", bus.condition().unwrap_or_default()),
            ));
        }
        failures.extend(bus.condition());
    }
    failures.extend(bus.condition());
    Err(Vec::from_iter(failures).join("; "))
}

async fn reach_server(bus: &Bus) -> Result<((), String), String> {
    let call = Call {
        timeout: Some(SERVER_PATIENCE),
        ..broker::for_bus(neutron::api::liveness_call())
    };
    // An alarm on the broker looks like a silent server.
    let explain = |error| format!("{error} (broker: {})", bus.condition().unwrap_or_default());
    match bus.call(call).await.map_err(explain)?.get() {
        "false" => Err("it answers, but cannot reach its database".into()),
        _ => Ok(((), "it answers".into())),
    }
}
