//! Telling the operator what was found changed on the switch.

use std::fmt::Display;

use openflow::{Flow, FlowKey};

const SAMPLES: usize = 5;

/// How a bridge differs from what this agent left on it.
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

    pub fn log(&self, bridge: &str, paused: bool) {
        for (flows, fate) in [
            (&self.deleted, "deleted"),
            (&self.changed, "changed"),
            (&self.added, "added with this agent's cookie"),
        ] {
            if !flows.is_empty() {
                let count = flows.len();
                let what = format!("{count} flow(s) were {fate}: {}", samples(flows));
                log(format_args!("bridge {bridge}"), what, paused);
            }
        }
        if !self.foreign.is_empty() {
            tracing::warn!(
                "Someone else added {} flow(s) to bridge {bridge}, which are left alone: {}",
                self.foreign.len(),
                samples(&self.foreign)
            );
        }
    }
}

/// Rules in front of the jump to one of our iptables chains.
pub(super) fn log_foreign_rules(chain: netfilter::Chain, rules: &[impl Display], stay: bool) {
    let (count, rules) = (rules.len(), samples(rules));
    if stay {
        tracing::warn!(
            "Someone else added {count} rule(s) in front of {chain}, which are left alone: {rules}"
        );
    } else {
        tracing::warn!(
            "The jump to {chain} goes ahead of {count} rule(s), which then do not apply to guests, \
             since one could let guests' packets past their security groups: {rules}"
        );
    }
}

pub(super) fn log(place: impl Display, what: impl Display, paused: bool) {
    let outcome = if paused {
        "repairs are paused"
    } else {
        crate::metrics::repaired();
        "repairing"
    };
    tracing::warn!("Drift on {place} ({outcome}): {what}");
}

pub(super) fn samples(items: &[impl Display]) -> String {
    let shown = items.iter().take(SAMPLES);
    let shown: Vec<_> = shown
        .map(|item| format!("{:.300}", item.to_string()))
        .collect();
    let more = if items.len() > SAMPLES { "; ..." } else { "" };
    shown.join("; ") + more
}
