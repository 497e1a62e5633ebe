//! When to try again the owners whose flows or filters were refused.

use std::collections::BTreeMap;
use std::time::Duration;

use plan::{Fact, Owner};

use super::context::{StepContext, Timer};

pub(crate) const RETRY_REJECTED: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Rejections(BTreeMap<Owner, Timer>);

impl Rejections {
    pub fn observe(&mut self, fact: &Fact, cx: &mut StepContext) {
        if let Fact::Rejected(owner, Some(_)) = fact {
            self.0
                .insert(owner.clone(), cx.jittered_timer(RETRY_REJECTED));
        }
    }

    pub fn step(&mut self, cx: &mut StepContext) {
        let due = Vec::from_iter(self.0.extract_if(.., |_, timer| timer.has_expired(cx)));
        for (owner, _) in due {
            cx.learn(Fact::Rejected(owner, None));
        }
    }
}
