//! How a bridge's flows differ from what this agent left on it.

use openflow::{Flow, FlowKey};

use crate::support::context::StepContext;
use crate::support::drift::{log, log_foreign, samples};

#[derive(Default)]
pub(super) struct FlowDrift {
    pub deleted: Vec<Flow>,
    /// As they are now.
    pub changed: Vec<Flow>,
    /// With our cookie, so not another program's.
    pub added: Vec<Flow>,
    /// Someone else's, seen for the first time.
    pub foreign: Vec<Flow>,
}

impl FlowDrift {
    pub fn keys(&self) -> impl Iterator<Item = &FlowKey> {
        let flows = self.deleted.iter().chain(&self.changed).chain(&self.added);
        flows.map(|flow| &flow.key)
    }

    pub fn log(&self, bridge: &str, cx: &StepContext) {
        for (flows, fate) in [
            (&self.deleted, "deleted"),
            (&self.changed, "changed"),
            (&self.added, "added with this agent's cookie"),
        ] {
            if !flows.is_empty() {
                let count = flows.len();
                let what = format!("{count} flow(s) were {fate}: {}", samples(flows));
                log(
                    format_args!("bridge {bridge}"),
                    what,
                    cx.repairs_are_paused(),
                );
            }
        }
        if !self.foreign.is_empty() {
            log_foreign(format!(
                "Someone else added {} flow(s) to bridge {bridge}, which are left alone: {}",
                self.foreign.len(),
                samples(&self.foreign)
            ));
        }
    }
}
