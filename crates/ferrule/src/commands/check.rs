//! `ferrule check`: what the agent would meet on this host, found without changing anything.

use std::io;
use std::path::Path;

use nix::unistd::{AccessFlags, Uid, User, access};
use plan::FirewallDriver;

use super::output::show;
use crate::cli::{QueryArgs, TrafficArgs};
use crate::daemon::netfilter::{client, first_events};
use crate::daemon::{block_on, monitoring};
use crate::error::Error;
use crate::rehearsal::findings::Outcome::{self, NotChecked, Notice, Problem};
use crate::rehearsal::findings::{Finding, Findings};
use crate::rehearsal::predecessor::Predecessor;
use crate::rehearsal::server::with_server;
use crate::rehearsal::{Rehearsal, Snapshot, changes};
use crate::settings::{ConfigArgs, Harm, Settings};
use crate::state_dir::StateDir;
use agent::NetfilterEvent;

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

    with_server(settings, findings, async |bus, findings| {
        if bus.is_some() {
            let detail =
                "whether the queue options agree with the queues that the running agent reads";
            findings.add("broker", NotChecked, detail);
        }
        let (Ok(switch), Some(filters)) = (&switch, filters) else {
            return findings.add("ports", NotChecked, "the switch or iptables cannot be read");
        };
        let predecessor = Predecessor::find(settings, &switch.replica).await;
        let is_takeover = predecessor.as_ref().is_some_and(Predecessor::is_stock);
        let rehearsal = Rehearsal {
            settings,
            switch,
            filters,
            predecessor,
            listen: args.listen,
        };
        match rehearsal.run(bus, findings).await {
            Ok(()) => changes::judge_flows_and_options(settings, is_takeover, findings),
            Err(refusal) => {
                findings.add("switch", Problem, refusal);
                findings.add("ports", NotChecked, "the agent would not start");
            }
        }
    })
    .await;
    if args.accept_stopped_traffic {
        findings.accept(&[Harm::StoppedTraffic].into());
    }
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
    let read = async { first_events(settings, &mut client(settings)?).await }.await;
    match &read {
        Ok(_) => findings.add("rights", Outcome::Ok, "iptables can be read"),
        Err(error) => findings.add("rights", Problem, error),
    }
    read.ok()
}

async fn read_switch(
    settings: &Settings,
    findings: &mut Findings,
) -> Result<Snapshot, ovsdb::Error> {
    let switch = Snapshot::read(settings).await?;
    let version = (switch.replica.root()).and_then(|root| root.ovs_version.as_deref());
    let version = version.unwrap_or("of an unknown version");
    let detail = format!("Open vSwitch {version} at {}", settings.ovsdb);
    findings.add("switch", Outcome::Ok, detail);
    changes::judge_uplinks(settings, &switch.replica, findings);
    Ok(switch)
}
