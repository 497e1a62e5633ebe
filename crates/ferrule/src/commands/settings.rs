//! `ferrule config` and `ferrule check`, which need no running agent.

use oslo::config::Environment;
use serde::Serialize;

use super::Answer;
use super::output::show;
use crate::cli::{Question, TrafficArgs};
use crate::daemon::{Error, preflight};
use crate::report::{Finding, Outcome};
use crate::settings::Effective;

/// Shows what it can even of a configuration that the agent would refuse, and then fails.
pub fn config(question: &Question) -> Result<Answer, Error> {
    let Effective { options, verdict } =
        Effective::load(&question.config, &Environment::of_this_process())?;
    let values = options
        .iter()
        .map(|option| (option.key.clone(), option.value.clone()));
    show(question, &serde_json::Map::from_iter(values), |page, _| {
        page.header("OPTION FROM VALUE");
        for option in &options {
            page.row(&[&option.key, &option.origin, &option.value]);
        }
    })?;
    for notice in verdict? {
        eprintln!("note: {notice}");
    }
    Ok(Answer::Yes)
}

#[derive(Serialize)]
struct Verdict {
    fit: bool,
    findings: Vec<Finding>,
}

pub fn check(question: &Question, traffic: &TrafficArgs) -> Result<Answer, Error> {
    let findings = preflight::run(&question.config, traffic)?;
    let problems = findings
        .iter()
        .filter(|it| it.outcome == Outcome::Problem)
        .count();
    let verdict = Verdict {
        fit: problems == 0,
        findings,
    };
    show(question, &verdict, |page, verdict| {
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
