//! What the plans want of iptables.

use netfilter::{Piece, Snapshot, Wanted};
use plan::Owner;

use super::Plans;

pub(super) fn pieces(plans: &Plans) -> impl Iterator<Item = (&Owner, &Piece)> {
    (plans.iter()).flat_map(|(owner, plan)| plan.netfilter.iter().map(move |piece| (owner, piece)))
}

pub(super) fn wanted<'a>(plans: &'a Plans, snapshot: &'a Snapshot) -> Wanted<'a, Owner> {
    Wanted::new(pieces(plans), snapshot)
}
