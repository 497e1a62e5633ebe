//! What a check or a rehearsal has found so far.

use std::collections::BTreeSet;

use model::PortId;
use serde::Serialize;

use crate::settings::Harm;

/// As JSON this is an interface: keys may be added, never changed.
#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub subject: &'static str,
    pub outcome: Outcome,
    pub detail: String,
    /// The word of `[agent] accept_on_takeover` that accepts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub harm: Option<Harm>,
    /// The port that would be harmed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<PortId>,
    /// What would keep its traffic.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    Ok,
    Notice,
    /// A takeover would do this.
    Change,
    NotChecked,
    Problem,
}

#[derive(Default)]
pub(crate) struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, subject: &'static str, outcome: Outcome, detail: impl ToString) {
        self.0.push(Finding {
            subject,
            outcome,
            detail: detail.to_string(),
            harm: None,
            port: None,
            commands: Vec::new(),
        });
    }

    pub fn add_each(&mut self, subject: &'static str, outcome: Outcome, details: &[impl ToString]) {
        for detail in details {
            self.add(subject, outcome, detail.to_string());
        }
    }

    pub fn add_harm(&mut self, harm: Harm, port: Option<PortId>, detail: String) -> &mut Finding {
        self.0.push_mut(Finding {
            subject: match harm {
                Harm::ClosedPorts | Harm::UnfilteredPorts => "ports",
                Harm::StoppedTraffic => "traffic",
            },
            outcome: Outcome::Problem,
            detail,
            harm: Some(harm),
            port,
            commands: Vec::new(),
        })
    }

    /// An error is a problem. Returns whether there was none.
    pub fn judge(&mut self, subject: &'static str, outcome: Result<String, String>) -> bool {
        match &outcome {
            Ok(detail) => self.add(subject, Outcome::Ok, detail),
            Err(error) => self.add(subject, Outcome::Problem, error),
        }
        outcome.is_ok()
    }

    /// Turns these problems into changes.
    pub fn accept(&mut self, accepted: &BTreeSet<Harm>) {
        for it in &mut self.0 {
            if it.outcome == Outcome::Problem && it.harm.is_some_and(|it| accepted.contains(&it)) {
                it.outcome = Outcome::Change;
            }
        }
    }

    /// A part that could not be read, without which the findings about ports are guesses.
    pub fn obstacle(&self) -> Option<&Finding> {
        let is_read = |it: &Finding| ["broker", "server", "switch"].contains(&it.subject);
        (self.0.iter()).find(|it| it.outcome == Outcome::Problem && is_read(it))
    }
}
