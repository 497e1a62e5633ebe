//! How tables 72 and 82 come to a verdict: they look up the port's groups, try each, and then act
//! on the outcome. So ports, rules and members each have flows of their own, and no product.
//!
//! Replies are judged against the rules too, mirrored. So a rule that goes stops its connections
//! at once, in both directions, and no conntrack entry has to be deleted.

use neutron::{Family, PortId};
use openflow::ip_proto::{SCTP, TCP};
use openflow::{Action, Ct, CtState, Field, Flow, Match, OfPort, Subfield};

use super::{
    FAMILIES, REASSEMBLY_ZONE, deliver, network_zone, new_connection, of_port, with_family,
};
use crate::pipeline::integration::{EGRESS_RULES, EGRESS_SWITCHING, INGRESS_RULES};
use crate::pipeline::{GROUP_REGISTER, drop, from_port, priority};

const DCCP: u8 = 33;

// A table's state register has the step, the leg, and whether a rule has matched.
const STEP: u32 = 0xf;
const FIND_GROUPS: u32 = 1;
const TRY_RULES: u32 = 2;
const CONCLUDE: u32 = 3;
const LEGS: u32 = Leg::Opening as u32 | Leg::Reply as u32;
const ALLOWED: u32 = 0x100;

/// The part of a connection's label that names the port which opened it.
const OPENER: Subfield = Subfield::bits(Field::CtLabel, 0, 32);
/// Set on what a port accepted, since an empty label stands for an earlier agent's connection.
const ACCEPTED: Subfield = Subfield::bits(Field::CtLabel, 32, 1);

/// Which way a packet travels within its connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Leg {
    Opening = 0x10,
    Reply = 0x20,
}

/// A table of rules. Its registers mean nothing outside it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Side {
    pub table: u8,
    state: u8,
    opener: u8,
}

pub(super) const LEAVING: Side = Side {
    table: EGRESS_RULES,
    state: 9,
    opener: 0,
};
pub(super) const ARRIVING: Side = Side {
    table: INGRESS_RULES,
    state: 10,
    opener: 2,
};
/// The opener's register in the table between the two.
const SWITCHED_OPENER: u8 = 1;

impl Side {
    fn in_state(self, matches: Match, value: u32, mask: u32) -> Match {
        matches.masked(Field::Reg(self.state), value.into(), mask.into())
    }

    /// Packets that are being tried against a group, as this leg or as either.
    pub fn on_trial(self, matches: Match, leg: Option<Leg>) -> Match {
        match leg {
            Some(leg) => self.in_state(matches, TRY_RULES | leg as u32, STEP | LEGS),
            None => self.in_state(matches, TRY_RULES, STEP),
        }
    }

    fn allowed(self, matches: Match, leg: Leg) -> Match {
        matches.reg(self.state, CONCLUDE | leg as u32 | ALLOWED)
    }

    fn step(self, step: u32) -> Action {
        Action::Load {
            value: step.into(),
            dst: Subfield::bits(Field::Reg(self.state), 0, STEP.count_ones() as u16),
        }
    }

    pub fn allow(self) -> Action {
        Action::Load {
            value: 1,
            dst: Subfield::bits(Field::Reg(self.state), ALLOWED.ilog2() as u16, 1),
        }
    }

    /// What no rule allows falls through to the table's default, or to an earlier agent's flows.
    fn judge(self, priority: u16, matches: Match, leg: Leg) -> Flow {
        let actions = [
            Action::set_reg(self.state, FIND_GROUPS | leg as u32),
            Action::Resubmit(self.table),
            self.step(CONCLUDE),
            Action::Resubmit(self.table),
            // The next port that shares the frame starts afresh.
            Action::set_reg(self.state, 0),
        ];
        Flow::new(self.table, priority, matches, actions)
    }

    fn unjudged(self, matches: Match, leg: Leg) -> Flow {
        self.judge(priority::JUDGE, matches.reg(self.state, 0), leg)
    }

    fn accept(self, priority: u16, matches: Match, first: Option<Action>) -> Flow {
        let pass = match self {
            LEAVING => Action::GotoTable(EGRESS_SWITCHING),
            _ => deliver(),
        };
        Flow::new(
            self.table,
            priority,
            matches,
            first.into_iter().chain([pass]),
        )
    }

    fn commit(self) -> Option<Action> {
        Some(commit(self.opener, self == ARRIVING))
    }
}

/// Commits the packet as the opening of its connection, even if conntrack took it for a reply. It
/// is untracked afterwards.
fn commit(opener: u8, is_accepted: bool) -> Action {
    let mut exec = vec![Action::Move {
        src: Subfield::whole(Field::Reg(opener)),
        dst: OPENER,
    }];
    if is_accepted {
        exec.push(Action::Load {
            value: 1,
            dst: ACCEPTED,
        });
    }
    Ct {
        commit: true,
        force: true,
        table: None,
        zone: network_zone(),
        exec,
    }
    .into()
}

/// For a new connection that leaves table 73 for no local port's filter.
pub(super) fn commit_switched() -> Action {
    commit(SWITCHED_OPENER, false)
}

/// A packet of a valid connection, as conntrack sees it.
pub(super) fn tracked(matches: Match, leg: Leg) -> Match {
    match leg {
        Leg::Opening => matches.ct_state(CtState::TRACKED, CtState::INVALID | CtState::REPLY),
        Leg::Reply => matches.ct_state(CtState::TRACKED | CtState::REPLY, CtState::INVALID),
    }
}

/// How a stateless port's packets come: whole, and in fragments.
fn stateless() -> [Match; 2] {
    let reassembled = Match::any().ct_state(CtState::TRACKED, CtState::NONE);
    [
        Match::any().ct_state(CtState::NONE, CtState::TRACKED),
        reassembled.ct_zone(REASSEMBLY_ZONE),
    ]
}

pub(super) fn fixed_flows() -> Vec<Flow> {
    use Leg::{Opening, Reply};
    let any = Match::any;
    let unlabelled = tracked(any(), Reply).exact(Field::CtLabel, 0);
    let mut flows = vec![
        LEAVING.unjudged(tracked(any(), Reply), Reply),
        ARRIVING.unjudged(unlabelled, Reply),
    ];
    for side in [LEAVING, ARRIVING] {
        let skip =
            |priority, value, mask| drop(side.table, priority, side.in_state(any(), value, mask));
        flows.extend([
            side.unjudged(tracked(any(), Opening), Opening),
            skip(priority::SKIP_GROUP, TRY_RULES | ALLOWED, STEP | ALLOWED),
            skip(priority::NO_MATCH, TRY_RULES, STEP),
            skip(priority::NO_MATCH, FIND_GROUPS, STEP),
            side.accept(priority::ACCEPT, side.allowed(any(), Reply), None),
        ]);
        for packet in stateless() {
            flows.extend([
                side.unjudged(packet.clone(), Opening),
                side.accept(priority::ACCEPT_AS_IS, side.allowed(packet, Opening), None),
            ]);
        }
        flows.extend(reopening(side));
    }

    // A new connection is committed only once a local receiver has accepted it too.
    let leaves = || LEAVING.allowed(any(), Opening);
    let arrives = || ARRIVING.allowed(any(), Opening);
    flows.push(LEAVING.accept(priority::ACCEPT_AS_IS, new_connection(leaves()), None));
    flows.push(ARRIVING.accept(priority::ACCEPT, arrives(), None));
    for family in FAMILIES {
        let (leaves, arrives) = (
            with_family(leaves(), family),
            with_family(arrives(), family),
        );
        flows.push(LEAVING.accept(priority::ACCEPT_NEW, leaves, LEAVING.commit()));
        let opens = [new_connection(arrives.clone()), tracked(arrives, Reply)];
        flows.extend(opens.map(|it| ARRIVING.accept(priority::ACCEPT_NEW, it, ARRIVING.commit())));
    }
    flows
}

/// A revoked connection's entry lives as long as either end sends. Where a datagram does not tell
/// an answer from a request, one that is refused as a reply may open the connection anew.
fn reopening(side: Side) -> impl Iterator<Item = Flow> {
    let refused = move || side.in_state(tracked(Match::any(), Leg::Reply), 0, Leg::Opening as u32);
    let stays_cut = move |family: Family| {
        [TCP, SCTP, DCCP, family.icmp_protocol()].map(|protocol| {
            let matches = with_family(refused(), family).exact(Field::CtProto, protocol.into());
            drop(side.table, priority::STAYS_CUT, matches)
        })
    };
    let again = side.judge(priority::REOPEN, refused(), Leg::Opening);
    FAMILIES.into_iter().flat_map(stays_cut).chain([again])
}

/// `groups` are the numbers of the port's groups.
pub(super) fn group_lists(id: PortId, ofport: OfPort, groups: &[u32]) -> [Flow; 2] {
    [LEAVING, ARRIVING].map(|side| {
        let mut actions = vec![side.step(TRY_RULES)];
        if side == LEAVING {
            actions.push(Action::set_reg(side.opener, label_of(id)));
        }
        for &group in groups {
            actions.extend([
                Action::set_reg(GROUP_REGISTER, group),
                Action::Resubmit(side.table),
            ]);
        }
        let matches = side.in_state(of_port(ofport), FIND_GROUPS, STEP);
        Flow::new(side.table, priority::GROUP_LIST, matches, actions)
    })
}

/// A network's ports share a zone, and an address can pass from one to another. So a connection
/// is labelled with the port that opened it, and only that port gets its replies.
pub(super) fn own_connections(id: PortId, ofport: OfPort) -> [Flow; 4] {
    let label = label_of(id);
    let own =
        |leg| tracked(of_port(ofport), leg).masked(Field::CtLabel, label.into(), u32::MAX.into());
    let sign = |table, priority, register, matches: Match| {
        let actions = [Action::set_reg(register, label), Action::Resubmit(table)];
        Flow::new(
            table,
            priority,
            new_connection(matches).reg(register, 0),
            actions,
        )
    };
    let accepted = ARRIVING.allowed(from_port(ofport), Leg::Opening);
    [
        LEAVING.accept(
            priority::ACCEPT_AS_IS,
            LEAVING.allowed(own(Leg::Opening), Leg::Opening),
            None,
        ),
        ARRIVING.unjudged(own(Leg::Reply), Leg::Reply),
        sign(
            EGRESS_SWITCHING,
            priority::SIGN_SWITCHED,
            SWITCHED_OPENER,
            of_port(ofport),
        ),
        sign(
            INGRESS_RULES,
            priority::SIGN_ACCEPTED,
            ARRIVING.opener,
            accepted,
        ),
    ]
}

/// Never zero.
fn label_of(id: PortId) -> u32 {
    let (words, _) = id.0.as_bytes().as_chunks();
    let folded = words
        .iter()
        .fold(0, |sum, word| sum ^ u32::from_be_bytes(*word));
    folded.max(1)
}
