//! What `ferrule check` has found so far.

use agent::report::Finding;
use agent::report::Outcome::{self, Problem};

#[derive(Default)]
pub(super) struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, subject: &'static str, outcome: Outcome, detail: impl ToString) {
        self.0.push(Finding {
            subject,
            outcome,
            detail: detail.to_string(),
            port: None,
            commands: Vec::new(),
        });
    }

    pub fn add_each(&mut self, subject: &'static str, outcome: Outcome, details: &[impl ToString]) {
        for detail in details {
            self.add(subject, outcome, detail.to_string());
        }
    }

    /// An error is a problem. Returns whether there was none.
    pub fn judge(&mut self, subject: &'static str, outcome: Result<String, String>) -> bool {
        match &outcome {
            Ok(detail) => self.add(subject, Outcome::Ok, detail),
            Err(error) => self.add(subject, Problem, error),
        }
        outcome.is_ok()
    }
}
