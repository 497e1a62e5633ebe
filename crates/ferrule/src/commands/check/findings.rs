//! What `ferrule check` has found so far.

use std::time::Duration;

use agent::report::Finding;
use agent::report::Outcome::{self, Problem};

pub(super) const SERVER_PATIENCE: Duration = Duration::from_secs(30);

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

    /// An error is a problem.
    pub fn judge<T>(
        &mut self,
        subject: &'static str,
        outcome: Result<(T, String), impl ToString>,
    ) -> Option<T> {
        match outcome {
            Ok((value, detail)) => {
                self.add(subject, Outcome::Ok, detail);
                Some(value)
            }
            Err(error) => {
                self.add(subject, Problem, error);
                None
            }
        }
    }
}
