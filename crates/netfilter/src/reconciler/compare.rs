//! The edits that make one chain or set as it is wanted.

use std::collections::BTreeSet;

use super::graph::Node;
use super::wanted::Wanted;
use crate::snapshot::{Hooked, InstalledChain};
use crate::{Chain, Edit, Rule, SetName, Snapshot};

/// iptables searches a chain for each rule to delete, and for more it is quicker to write it anew.
const MOST_DELETIONS: usize = 12;

pub(super) fn edits<K: Ord + Clone>(
    node: Node,
    wanted: &Wanted<K>,
    snapshot: &Snapshot,
) -> Vec<Edit> {
    let chain = match node {
        Node::Set(set) => return Vec::from_iter(fill(set, wanted, snapshot)),
        Node::Chain(chain) => chain,
    };
    let found = snapshot.chains.get(&chain);
    let is_ordered = wanted.pieces.ordered(chain).is_some();
    let own = wanted.rules(chain, snapshot);
    let own = own.iter().map(|rule| &**rule);
    if chain.hook().is_none() {
        return Vec::from_iter(write(chain, &Vec::from_iter(own), is_ordered, found));
    }

    let is_held = |rule: &&Rule| (rule.device()).is_some_and(|it| wanted.pieces.held.contains(&it));
    let held = snapshot.rules(chain).iter().filter(is_held);
    let rules = Vec::from_iter(held.chain(own));
    if rules.is_empty() && found.is_none() {
        return Vec::new();
    }
    let mut edits = Vec::from_iter(write(chain, &rules, is_ordered, found));
    if !rules.is_empty() {
        edits.extend(hook(chain, snapshot));
    }
    edits
}

fn fill<K: Ord + Clone>(set: SetName, wanted: &Wanted<K>, snapshot: &Snapshot) -> Option<Edit> {
    let (wanted, none) = (wanted.members(set), BTreeSet::new());
    let present = match snapshot.sets.get(&set) {
        Some(present) if *present == wanted => return None,
        found => found.unwrap_or(&none),
    };
    Some(Edit::Fill {
        set,
        add: wanted.difference(present).copied().collect(),
        remove: present.difference(&wanted).copied().collect(),
    })
}

fn write(
    chain: Chain,
    rules: &[&Rule],
    is_ordered: bool,
    found: Option<&InstalledChain>,
) -> Option<Edit> {
    let whole = || Some(Edit::Write(chain, rules.iter().copied().cloned().collect()));
    let Some(found) = found.filter(|found| found.unread.is_none()) else {
        return whole();
    };
    if rules.iter().copied().eq(&found.rules) {
        return None;
    }
    let wanted = BTreeSet::from_iter(rules.iter().copied());
    let present = BTreeSet::from_iter(&found.rules);
    let has_duplicates = present.len() != found.rules.len();
    if is_ordered
        || has_duplicates
        || present.difference(&wanted).count() > MOST_DELETIONS
        || (found.inexact && wanted != present)
    {
        return whole();
    }
    (wanted != present).then(|| Edit::Amend {
        chain,
        add: wanted.difference(&present).copied().cloned().collect(),
        remove: present.difference(&wanted).copied().cloned().collect(),
    })
}

fn hook(entry: Chain, snapshot: &Snapshot) -> Option<Edit> {
    let found = snapshot.chains.get(&entry);
    match found.map_or(Hooked::No, |found| found.hooked) {
        Hooked::No => {
            let position = snapshot.hook_positions.get(&entry);
            Some(Edit::Hook(entry, position.map_or(1, |it| it.place)))
        }
        Hooked::Late { place } => Some(Edit::Rehook(entry, place)),
        Hooked::InPlace => None,
    }
}
