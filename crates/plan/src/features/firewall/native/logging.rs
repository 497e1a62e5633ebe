//! The flows that find, for the `log` extension, the connections that a logged group accepts.

use super::verdicts::{ARRIVING, LEAVING, Leg, Side, tracked};
use super::{new_connection, of_port};
use crate::features::prelude::*;
use crate::pipeline::integration::ACCEPTED;

/// Each takes an opening that the port's rules have allowed, shows it to ACCEPTED, and hands it back.
/// `groups` are the numbers of those that are logged, if some of the port's are not.
pub(super) fn detours(ofport: OfPort, stateful: bool, groups: Option<&[u32]>) -> Vec<Flow> {
    let openings = if stateful {
        // What conntrack takes for a reply is committed as a new connection, if a rule allows that.
        let reopening = tracked(of_port(ofport), Leg::Reply);
        vec![new_connection(of_port(ofport)), reopening]
    } else {
        vec![of_port(ofport)]
    };
    let detour = |side: Side, mark: Mark, matches: &Match| {
        let mut actions = vec![side.retry_opening()];
        match groups {
            None => actions.push(side.allow()),
            Some(groups) => actions.extend(
                (groups.iter()).flat_map(|&it| [GROUP_REGISTER.set(it), side.table.resubmit()]),
            ),
        }
        actions.extend([ACCEPTED.resubmit(), side.allow_opening()]);
        actions.extend(mark.pass_again(side.table));
        let matches = mark.unset(side.allowed(matches.clone(), Leg::Opening));
        side.table.flow(priority::LOG, matches, actions)
    };
    let sides = [(LEAVING, LOGGED_LEAVING), (ARRIVING, LOGGED_ARRIVING)];
    let both = |matches| sides.map(|(side, mark)| detour(side, mark, matches));
    openings.iter().flat_map(both).collect()
}

/// ACCEPTED copies what a logged group has allowed.
pub(crate) fn copies(ofport: OfPort, copy: Action) -> [Flow; 3] {
    let allowed = |side: Side| side.allowed_on_trial(of_port(ofport));
    [
        ACCEPTED.flow(priority::LOG, allowed(LEAVING), [copy.clone()]),
        ACCEPTED.flow(priority::LOG, allowed(ARRIVING), [copy]),
        // A flood meets its sender's filter too, and never goes back to it.
        ACCEPTED.drop(priority::UNLOGGED_FLOOD, allowed(ARRIVING).in_port(ofport)),
    ]
}
