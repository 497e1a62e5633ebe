//! One flow that several owners want.

use std::collections::BTreeSet;

use openflow::{Action, OfPort};

use super::tables::integration::INGRESS_BASE;

pub fn is_conjunctive(actions: &[Action]) -> bool {
    matches!(actions.first(), Some(Action::Conjunction { .. }))
}

/// The actions that serve all `claims`, or else those of the first.
pub fn merge<'a>(claims: impl Iterator<Item = &'a [Action]>) -> Option<Vec<Action>> {
    let mut claims = claims.peekable();
    let first = *claims.peek()?;
    if is_conjunctive(first) {
        let clauses: BTreeSet<_> = claims
            .filter(|claim| is_conjunctive(claim))
            .flatten()
            .collect();
        return Some(clauses.into_iter().cloned().collect());
    }
    let mut actions = first.to_vec();
    // Ports that share a MAC, as the two ends of a failover pair do, each get the frame.
    if delivery(first).is_some() {
        actions.extend(claims.skip(1).filter_map(delivery).flatten().cloned());
    }
    Some(actions)
}

/// The end of a flow that hands a frame to one port, or to its ingress filter.
fn delivery(actions: &[Action]) -> Option<&[Action]> {
    match actions {
        [.., _, last] if *last == INGRESS_BASE.resubmit() => {
            actions.last_chunk::<2>().map(|end| &end[..])
        }
        [Action::PopVlan, Action::Output(port)] if *port != OfPort::NORMAL => actions.get(1..),
        _ => None,
    }
}
