//! The NFLOG rules that copy dropped packets while someone follows them.
//!
//! One stands in front of each of a port's DROP rules, with the same matches. They are no part of
//! the plan, and a [`crate::Snapshot`] leaves them out. A rewritten chain loses them.

use model::DropReason;

use super::listing::{ListedRule, Listing};
use super::{drops, guests};
use crate::syntax::{self, Protocols};
use crate::{Device, Family, Rule};

pub(crate) const GROUP: u16 = 65059;
const ENDING: &str = " --nflog-group 65059";
/// For each port, IP version and rule.
const LIMIT: &str = "-m limit --limit 10/sec --limit-burst 20 -j NFLOG --nflog-prefix";

pub(crate) fn is_copy(text: &str) -> bool {
    text.trim_end().ends_with(ENDING) && text.contains(LIMIT)
}

/// What a copy's NFLOG prefix says.
pub(crate) fn read_label(label: &str) -> Option<(Device, DropReason)> {
    let (guest, reason) = label.rsplit_once('_')?;
    let reason = DropReason::from_repr(reason.parse().ok()?)?;
    Some((Device::new(guest).ok()?, reason))
}

#[derive(PartialEq)]
struct CopyRule {
    drop: Rule,
    label: (Device, DropReason),
    /// How many rules that are no copies come before it.
    place: usize,
}

impl CopyRule {
    fn read(rule: &ListedRule, place: usize, protocols: &Protocols) -> Option<Self> {
        let (matches, label) = rule.text.strip_suffix(ENDING)?.split_once(LIMIT)?;
        let words = shlex::split(&format!("{matches} -j DROP"))?;
        Some(Self {
            drop: syntax::read(&words, protocols)?,
            label: read_label(label.trim_matches([' ', '"']))?,
            place,
        })
    }

    fn text(&self, family: Family) -> Option<String> {
        let drop = syntax::write(&self.drop, family).ok()?;
        let matches = drop.strip_suffix("-j DROP")?;
        let (guest, reason) = (self.label.0.as_str(), self.label.1 as u8);
        Some(format!("{matches}{LIMIT} {guest}_{reason}{ENDING}"))
    }
}

#[derive(Default)]
pub(crate) struct Changes {
    /// For the filter table. Empty if all is as it should be.
    pub commands: String,
    /// Whether a copy is to go, which may have stood in front of the wrong rule.
    pub deletes: bool,
}

/// What gives each port's DROP rules their copies, or takes all copies away.
pub(crate) fn changes(listing: &Listing, is_followed: bool, protocols: &Protocols) -> Changes {
    let (taps, family) = (guests::taps(listing), listing.family);
    let mut changes = Changes::default();
    for (name, chain) in listing.tables.get("filter").into_iter().flatten() {
        let Some((_, id)) = drops::port_chain(name) else {
            continue;
        };
        let guest = taps.get(id).filter(|_| is_followed);
        let (mut present, mut wanted, mut place) = (Vec::new(), Vec::new(), 0);
        for rule in &chain.rules {
            if is_copy(&rule.text) {
                present.extend(CopyRule::read(rule, place, protocols));
                continue;
            }
            if let Some(&guest) = guest
                && let Some(reason) = drops::reason(family, name, chain, rule, protocols)
                && let Some(drop) = rule.typed(protocols)
            {
                let label = (guest, reason);
                wanted.push(CopyRule { drop, label, place });
            }
            place += 1;
        }
        if present == wanted {
            continue;
        }
        // Never by number: the agent may rewrite the chain meanwhile.
        for text in present.iter().filter_map(|it| it.text(family)) {
            changes.commands += &format!("-D {name} {text}\n");
            changes.deletes = true;
        }
        for copy in wanted.iter().rev() {
            if let Some(text) = copy.text(family) {
                changes.commands += &format!("-I {name} {} {text}\n", copy.place + 1);
            }
        }
    }
    changes
}
