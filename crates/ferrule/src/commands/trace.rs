//! `ferrule trace`: what this host would do with a packet, in Neutron's terms.

use std::path::PathBuf;

use agent::diagnosis::{Cause, Fate, FrameKind, FrameTrace, Step, Traffic};
use agent::report::Rule;
use serde::Serialize;

use super::output::{Page, or_dash, show};
use crate::admin::client::ask;
use crate::admin::protocol::{LocalTrace, Request, TraceRequest};
use crate::cli::{PacketArgs, QueryArgs};
use crate::diagnosis::Verdict;
use crate::error::Error;
use crate::vswitchd::Vswitchd;

#[derive(Serialize)]
struct Report {
    packet: String,
    allowed: bool,
    verdict: Verdict,
    cause: Option<Cause>,
    /// Where it arrives, or what drops it.
    outcome: String,
    advice: Option<String>,
    /// The rules that let it out of the sender and into the receiver.
    rules: Vec<Rule>,
    notes: Vec<String>,
    steps: Vec<Step>,
}

pub fn trace(query: &QueryArgs, args: PacketArgs, run_dir: PathBuf) -> Result<Verdict, Error> {
    let request = TraceRequest::from(args);
    let traffic = request.traffic;
    let mut trace: LocalTrace = ask(&query.config, &Request::Trace(request))?;
    Vswitchd(run_dir).check_learned_macs(&mut trace.frames);
    let report = conclude(trace, traffic);
    show(query, &report, draw)?;
    Ok(report.verdict)
}

fn conclude(trace: LocalTrace, traffic: Traffic) -> Report {
    // The other frames of an IP conversation are worth a note if they fail.
    let is_asked_for =
        |frame: &FrameTrace| !matches!(traffic, Traffic::Ip(_)) || frame.kind == FrameKind::First;
    let (asked, others): (Vec<_>, Vec<_>) = trace.frames.into_iter().partition(is_asked_for);
    let (mut rules, mut notes, mut steps) = (Vec::new(), Vec::new(), Vec::new());
    let mut fates = Vec::from_iter(trace.fault.map(Fate::Dropped));
    for frame in asked {
        if fates
            .last()
            .is_some_and(|it| !matches!(it, Fate::Delivered(_) | Fate::Left(_)))
        {
            break;
        }
        rules.extend(frame.rules);
        notes.extend(frame.notes);
        steps.extend(frame.steps);
        fates.push(match frame.fate {
            fate if frame.kind.is_forward() => fate,
            Fate::Dropped(fault) => Fate::Dropped(fault.of(&frame.packet)),
            Fate::Unknown(why) => Fate::Unknown(format!("for {}, {why}", frame.packet)),
            _ => Fate::Delivered(format!(
                "{}, and so would its answer",
                fates.last().map_or("", Fate::text)
            )),
        });
    }
    let (verdict, outcome, fault) = match (fates.pop(), trace.unseen) {
        (Some(Fate::Dropped(fault)), _) => (Verdict::Fails, fault.detail.clone(), Some(fault)),
        (Some(Fate::Unknown(why)), _) => (Verdict::Unknown, why, None),
        (None, unseen) => {
            let why = unseen.unwrap_or_else(|| "neither port is open on this host".into());
            (
                Verdict::Unknown,
                format!("nothing is traced here, since {why}"),
                None,
            )
        }
        (_, Some(unseen)) => (
            Verdict::Unknown,
            format!("the filters here allow it, but {unseen}"),
            None,
        ),
        (Some(fate), None) => (Verdict::Passes, fate.text().to_owned(), None),
    };
    if verdict == Verdict::Passes {
        let failed = others.iter().find(|it| matches!(it.fate, Fate::Dropped(_)));
        notes.extend(
            failed.map(|it| format!("But {} would be dropped: {}.", it.packet, it.fate.text())),
        );
    }
    notes.extend(trace.notes);
    Report {
        packet: trace.packet,
        allowed: verdict == Verdict::Passes,
        verdict,
        cause: fault.as_ref().map(|it| it.cause),
        outcome,
        advice: fault.map(|it| it.advice),
        rules,
        notes,
        steps,
    }
}

fn draw(page: &mut Page, report: &Report) {
    let word = match report.verdict {
        Verdict::Passes => "is allowed",
        Verdict::Fails => "is dropped",
        Verdict::Unknown => "may or may not pass",
    };
    page.line(format!("{} {word}: {}", report.packet, report.outcome));
    for Rule { id, group, text } in &report.rules {
        page.line(format!("  Rule {id} of group {group}: {text}"));
    }
    for note in report.advice.iter().chain(&report.notes) {
        page.line(format!("  {note}"));
    }
    if !report.steps.is_empty() {
        page.section("Flows and rules that it met, and their packets so far");
    }
    for step in &report.steps {
        page.row(&[
            &format_args!("  {}", step.bridge),
            &or_dash(step.table),
            &or_dash(step.table_name.as_ref()),
            &step.packets,
            &step.flow,
        ]);
    }
}
