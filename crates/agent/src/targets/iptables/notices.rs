//! Telling the operator what a read of iptables found.

use std::collections::{BTreeMap, BTreeSet};

use netfilter::{Edit, ForeignRule, Snapshot};

use crate::support::drift;

#[derive(Default)]
pub(super) struct Notices {
    foreign: BTreeSet<ForeignRule>,
}

impl Notices {
    /// Each rule is told of once, and again if its fate changes.
    pub fn foreign_rules(&mut self, found: &Snapshot) {
        let told = std::mem::replace(&mut self.foreign, found.foreign.iter().cloned().collect());
        let mut news = BTreeMap::<_, Vec<_>>::new();
        for rule in found.foreign.iter().filter(|rule| !told.contains(rule)) {
            let texts = news.entry((rule.chain, rule.stays)).or_default();
            texts.push(rule.text.escape_debug());
        }
        for ((chain, stays), rules) in news {
            log_foreign_rules(chain, &rules, stays);
        }
    }
}

pub(super) fn new_jumps(edits: &[Edit], before: &Snapshot) {
    for edit in edits {
        if let Edit::Hook(chain, _) = *edit
            && let rules @ [_, ..] = before.overtaken_by(chain)
        {
            let (count, rules) = (rules.len(), rules.iter().map(|rule| rule.escape_debug()));
            tracing::warn!(
                "The new jump to {chain} goes ahead of {count} rule(s), which then do not apply to guests: {}",
                drift::samples(&Vec::from_iter(rules))
            );
        }
    }
}

pub(super) fn backend(found: &Snapshot) {
    let Some(choice) = &found.backend else {
        return;
    };
    tracing::info!("Using the {} backend of iptables", choice.name);
    if let Some(other) = &choice.rival {
        tracing::warn!(
            "The {other} backend also has neutron-openvswi rules, which go on filtering as they are: remove them"
        );
    }
}

pub(super) fn drift(repairs: &[Edit], paused: bool) {
    if !repairs.is_empty() {
        let (count, samples) = (repairs.len(), drift::samples(repairs));
        let what = format!("{count} edit(s) are needed: {samples}");
        drift::log("iptables or its IP sets", what, paused);
    }
}

/// Rules in front of the jump to one of our iptables chains.
fn log_foreign_rules(chain: netfilter::Chain, rules: &[impl std::fmt::Display], stay: bool) {
    let (count, rules) = (rules.len(), drift::samples(rules));
    if stay {
        drift::log_foreign(format!(
            "Someone else added {count} rule(s) in front of {chain}, which are left alone: {rules}"
        ));
    } else {
        drift::log_foreign(format!(
            "The jump to {chain} goes ahead of {count} rule(s), which then do not apply to guests, \
             since one could let guests' packets past their security groups: {rules}"
        ));
    }
}
