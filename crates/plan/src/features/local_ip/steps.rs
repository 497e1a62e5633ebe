//! How a frame goes through LOCAL_IP, which it passes several times: the stock agent sweeps no spare table.

use openflow::ip_proto::UDP;
use openflow::{Subfield, eth_type};

use crate::features::prelude::*;
use crate::pipeline::integration::{EGRESS_SWITCHING, LOCAL_IP, PACKET_RATE, SWITCHING};

#[derive(Clone, Copy)]
pub(super) enum Step {
    Unseen = 0,
    /// It may get a serving port's MAC, and nothing else.
    Steer = 1,
    /// It has passed its sender's filter. These two say how the sender's calls can be translated.
    Stateless = 2,
    Tracked = 3,
    /// A learned flow may put a local IP in the register, as the source that it is to have.
    LookUp = 4,
    LookedUp = 5,
    /// It is a call that is back from conntrack, with its local IP in the register.
    Mapped = 6,
    Translated = 7,
    Done = 8,
    /// It is an answer that is back from conntrack, which may remember an association that has ended.
    Restored = 9,
    /// Its sender's flows may learn from it, and nothing else. The register has the local IP, or 0.
    Called = 10,
    Direct = 11,
    /// It is from a serving port, and conntrack has found it to be no answer.
    Unchanged = 13,
}

const ALL_BITS: u128 = (1 << LOCAL_IP_STEP.len) - 1;

impl Step {
    pub fn matching(self, matches: Match) -> Match {
        self.matching_bits(ALL_BITS, matches)
    }

    fn matching_bits(self, mask: u128, matches: Match) -> Match {
        let Subfield { field, offset, .. } = LOCAL_IP_STEP;
        matches.masked(field, (self as u128) << offset, mask << offset)
    }

    pub fn set(self) -> Action {
        Action::Load {
            value: self as u64,
            dst: LOCAL_IP_STEP,
        }
    }

    pub fn enter(self) -> [Action; 2] {
        [self.set(), LOCAL_IP.resubmit()]
    }
}

/// At [`Step::Stateless`] or [`Step::Tracked`].
pub(super) fn sent(matches: Match) -> Match {
    Step::Stateless.matching_bits(ALL_BITS & !1, matches)
}

/// At [`Step::Called`] or [`Step::Direct`].
pub(super) fn noted(matches: Match) -> Match {
    Step::Called.matching_bits(ALL_BITS & !1, matches)
}

/// At [`Step::LookedUp`] or [`Step::Unchanged`].
pub(super) fn looked_up(matches: Match) -> Match {
    Step::LookedUp.matching_bits(ALL_BITS & !8, matches)
}

/// Where a frame is once its sender's filter has passed it.
pub(super) fn switching_table(config: &Config) -> Table {
    match config.firewall.enforcer() {
        FirewallDriver::Noop => SWITCHING,
        FirewallDriver::Native | FirewallDriver::Hybrid => EGRESS_SWITCHING,
    }
}

pub(super) fn go_on(config: &Config) -> [Action; 2] {
    [Step::Done.set(), switching_table(config).resubmit()]
}

/// The userspace datapath takes a later fragment's data for a UDP header, and changes its "checksum".
pub(super) fn damaged_by_rewriting(config: &Config, matches: Match) -> Option<Match> {
    (config.datapath_type == DatapathType::Netdev)
        .then(|| only(matches.ip_proto(UDP), Fragment::Later))
}

pub(super) fn fixed_flows(config: &Config) -> Vec<Flow> {
    let at = |step: Step| step.matching(Match::any());
    let ipv4_at = |step: Step| at(step).eth_type(eth_type::IPV4);
    let next = |matches, first: &[Action], then: [Action; 2]| {
        LOCAL_IP.flow(
            priority::NEXT_STEP,
            matches,
            first.iter().cloned().chain(then),
        )
    };
    let restore = Action::copy(LOCAL_IP_REGISTER.field(), Field::Ipv4Dst);
    vec![
        // For the stock agent's flows, while they are held.
        LOCAL_IP.default_goto(PACKET_RATE),
        LOCAL_IP.drop(priority::NEXT_STEP, at(Step::Steer)),
        LOCAL_IP.drop(priority::NEXT_STEP, at(Step::LookUp)),
        LOCAL_IP.drop(priority::NEXT_STEP, noted(Match::any())),
        LOCAL_IP.drop(priority::NEXT_STEP, at(Step::Restored)),
        next(sent(Match::any()), &[], go_on(config)),
        next(looked_up(Match::any()), &[], go_on(config)),
        // Conntrack had no room for the call, or knew it from when another port served the address.
        next(
            ipv4_at(Step::Mapped),
            &[Action::CtClear, restore],
            Step::Stateless.enter(),
        ),
        // To the receiver's filter it is a connection of its own.
        next(at(Step::Translated), &[Action::CtClear], go_on(config)),
    ]
}
