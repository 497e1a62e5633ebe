//! How tables 72 and 82 come to a verdict: they look up the port's groups, try each, and then act
//! on the outcome. So ports, rules and members each have flows of their own, and no product.
//!
//! Replies are checked against the rules too, mirrored. So a rule that goes stops its connections
//! at once, in both directions, and no conntrack entry has to be deleted.

use ipnet::IpNet;
use model::{DropReason, PortId};
use openflow::ip_proto::{SCTP, TCP};
use openflow::{Ct, CtState, Subfield};

use super::{deliver, network_zone, new_connection, of_port, reassembled};
use crate::features::prelude::*;
use crate::pipeline::integration::{EGRESS_RULES, EGRESS_SWITCHING, INGRESS_RULES};

const DCCP: u8 = 33;

// A table's state register has the step, the leg, and whether a rule has matched.
const STEP: u32 = 0xf;
const FIND_GROUPS: u32 = 1;
const TRY_RULES: u32 = 2;
const CONCLUDE: u32 = 3;
const LEGS: u32 = Leg::Opening as u32 | Leg::Reply as u32;
/// The packet answers a connection that the port did not open, and must leave it as it is.
const FOREIGN: u32 = 0x40;
/// The packet has been refused. A rule that matches now allows only a probe in its place.
const FOR_PROBE: u32 = 0x80;
const ALLOWED: u32 = 0x100;

/// The part of a connection's label in which each port that sent its opening packets has set its
/// bits. There are several if a guest routes for a neighbour, or balances its load.
const OPENERS: Subfield = Subfield::bits(Field::CtLabel, 0, 32);
/// Two ports have the same bits once in 900,000 times.
const BITS_OF_A_PORT: u32 = 6;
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
    pub table: Table,
    state: Register,
    openers: Register,
}

pub(super) const LEAVING: Side = Side {
    table: EGRESS_RULES,
    state: EGRESS_STATE_REGISTER,
    openers: EGRESS_OPENERS_REGISTER,
};
pub(super) const ARRIVING: Side = Side {
    table: INGRESS_RULES,
    state: INGRESS_STATE_REGISTER,
    openers: INGRESS_OPENERS_REGISTER,
};

impl Side {
    fn in_state(self, matches: Match, value: u32, mask: u32) -> Match {
        matches.masked(self.state.field(), value.into(), mask.into())
    }

    /// Packets that are being tried against a group, as this leg or as either.
    pub fn on_trial(self, matches: Match, leg: Option<Leg>) -> Match {
        match leg {
            Some(leg) => self.in_state(matches, TRY_RULES | leg as u32, STEP | LEGS),
            None => self.in_state(matches, TRY_RULES, STEP),
        }
    }

    pub fn allowed(self, matches: Match, leg: Leg) -> Match {
        matches.register(self.state, CONCLUDE | leg as u32 | ALLOWED)
    }

    fn step(self, step: u32) -> Action {
        Action::Load {
            value: step.into(),
            dst: self.state.bits(0, STEP.count_ones() as u16),
        }
    }

    pub fn allow(self) -> Action {
        set_bit(self.state.bits(ALLOWED.ilog2() as u16, 1))
    }

    /// Has an opening that was allowed tried against groups again.
    pub fn retry_opening(self) -> Action {
        self.state.set(TRY_RULES | Leg::Opening as u32)
    }

    pub fn allowed_on_trial(self, matches: Match) -> Match {
        matches.register(self.state, TRY_RULES | Leg::Opening as u32 | ALLOWED)
    }

    /// Gives it back its verdict.
    pub fn allow_opening(self) -> Action {
        self.state.set(CONCLUDE | Leg::Opening as u32 | ALLOWED)
    }

    /// What no rule allows falls through to the table's default, or to an earlier agent's flows.
    fn evaluate(self, priority: Priority, matches: Match, how: u32) -> Flow {
        let actions = [
            self.state.set(FIND_GROUPS | how),
            self.table.resubmit(),
            self.step(CONCLUDE),
            self.table.resubmit(),
            // The next port that shares the frame starts afresh.
            self.state.set(0),
        ];
        self.table.flow(priority, matches, actions)
    }

    fn evaluate_once(self, matches: Match, leg: Leg) -> Flow {
        let fresh = matches.register(self.state, 0);
        self.evaluate(priority::EVALUATE, fresh, leg as u32)
    }

    /// Tries a packet that was refused as an opening again, as the reply that it may be.
    pub fn reconsider(self, matches: Match) -> Flow {
        let refused = self.in_state(matches, CONCLUDE | Leg::Opening as u32, !FOREIGN);
        self.evaluate(priority::RECONSIDER, refused, Leg::Reply as u32 | FOR_PROBE)
    }

    /// Those that a rule then matched. No flow accepts them.
    pub fn may_be_reply(self, matches: Match) -> Match {
        matches.register(
            self.state,
            CONCLUDE | Leg::Reply as u32 | FOR_PROBE | ALLOWED,
        )
    }

    fn accept(self, priority: Priority, matches: Match, first: Option<Action>) -> Flow {
        let pass = match self {
            LEAVING => EGRESS_SWITCHING.jump(),
            _ => deliver(),
        };
        self.table
            .flow(priority, matches, first.into_iter().chain([pass]))
    }
}

/// Commits the packet as the opening of its connection, even if conntrack took it for a reply. It
/// is untracked afterwards.
fn commit(label: Action) -> Action {
    Ct {
        commit: true,
        force: true,
        table: None,
        zone: network_zone(),
        exec: vec![label],
    }
    .into()
}

fn commit_signed(openers: Register) -> Action {
    commit(Action::Move {
        src: openers.whole(),
        dst: OPENERS,
    })
}

/// Leaves the connection's openers in a register, with the port among them.
fn sign(id: PortId, register: Register) -> Vec<Action> {
    let so_far = Action::Move {
        src: OPENERS,
        dst: register.whole(),
    };
    let own = (0..OPENERS.len).filter(|place| bits_of(id) >> place & 1 == 1);
    let own = own.map(|place| set_bit(register.bits(place, 1)));
    [so_far].into_iter().chain(own).collect()
}

fn set_bit(dst: Subfield) -> Action {
    Action::Load { value: 1, dst }
}

/// For a new connection that leaves table 73 for no local port's filter.
pub(super) fn commit_switched() -> Action {
    commit_signed(SWITCHED_OPENERS_REGISTER)
}

/// For a new connection that its sender's rules have just allowed.
pub(crate) fn commit_sent() -> Action {
    commit_signed(LEAVING.openers)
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
    [before_ct(Match::any()), reassembled()]
}

pub(super) fn fixed_flows() -> Vec<Flow> {
    use Leg::{Opening, Reply};
    let any = Match::any;
    let unlabelled = tracked(any(), Reply).exact(Field::CtLabel, 0);
    let mut flows = vec![
        LEAVING.evaluate_once(tracked(any(), Reply), Reply),
        ARRIVING.evaluate_once(unlabelled, Reply),
    ];
    for side in [LEAVING, ARRIVING] {
        let skip =
            |priority, value, mask| side.table.drop(priority, side.in_state(any(), value, mask));
        flows.extend([
            side.evaluate_once(tracked(any(), Opening), Opening),
            skip(priority::SKIP_GROUP, TRY_RULES | ALLOWED, STEP | ALLOWED),
            skip(priority::NO_MATCH, TRY_RULES, STEP),
            skip(priority::NO_MATCH, FIND_GROUPS, STEP),
            side.accept(priority::ACCEPT, side.allowed(any(), Reply), None),
        ]);
        for packet in stateless() {
            flows.extend([
                side.evaluate_once(packet.clone(), Opening),
                side.accept(priority::ACCEPT_AS_IS, side.allowed(packet, Opening), None),
            ]);
        }
        flows.extend(reopening(side));
    }

    flows.extend(foreign_replies());

    // A new connection is committed only once a local receiver has accepted it too.
    let leaves = || LEAVING.allowed(any(), Opening);
    let arrives = || ARRIVING.allowed(any(), Opening);
    flows.push(LEAVING.accept(priority::ACCEPT_AS_IS, new_connection(leaves()), None));
    flows.push(ARRIVING.accept(priority::ACCEPT, arrives(), None));
    for family in FAMILIES {
        let leaves = with_family(leaves(), family);
        let arrives = with_family(arrives(), family);
        let signed = |side: Side, matches| {
            let commit = commit_signed(side.openers);
            side.accept(priority::ACCEPT_SIGNED, matches, Some(commit))
        };
        let mark = || Some(commit(set_bit(ACCEPTED)));
        let unsigned = |matches| ARRIVING.accept(priority::ACCEPT_UNSIGNED, matches, mark());
        flows.extend([
            signed(LEAVING, leaves),
            signed(ARRIVING, new_connection(arrives.clone())),
            unsigned(new_connection(arrives.clone()).register(ARRIVING.openers, 0)),
            unsigned(tracked(arrives, Reply)),
        ]);
    }
    flows
}

/// As on another host, the port gets these if its own ingress rules allow the packet.
fn foreign_replies() -> impl Iterator<Item = Flow> {
    let how = Leg::Opening as u32 | FOREIGN;
    let allowed = Match::any().register(ARRIVING.state, CONCLUDE | how | ALLOWED);
    // No local port has signed it, so it is no last holder's.
    let unsigned = unsigned(unevaluated_reply());
    sessions(unevaluated_reply())
        .chain([unsigned])
        .map(move |matches| ARRIVING.evaluate(priority::NOT_INHERITED, matches, how))
        .chain([
            ARRIVING.evaluate(priority::FOREIGN_REPLY, unevaluated_reply(), how),
            ARRIVING.accept(priority::ACCEPT, allowed, None),
        ])
}

/// A datagram that answers the last holder of the port's address is a call to the port, which must
/// be able to answer it.
pub(super) fn inherited_call(ofport: OfPort, address: IpNet) -> Flow {
    let matches = unevaluated_reply().register(PORT_REGISTER, ofport.0);
    let matches = matches.ip_dst(address);
    ARRIVING.evaluate(priority::INHERITED_CALL, matches, Leg::Opening as u32)
}

/// Of a connection whose opening packets no local port has sent.
pub(super) fn unsigned(matches: Match) -> Match {
    matches.masked(Field::CtLabel, 0, u32::MAX.into())
}

fn unevaluated_reply() -> Match {
    tracked(Match::any(), Leg::Reply).register(ARRIVING.state, 0)
}

/// The protocols whose packets tell an answer from a request.
fn sessions(matches: Match) -> impl Iterator<Item = Match> {
    FAMILIES.into_iter().flat_map(move |family| {
        [TCP, SCTP, DCCP, family.icmp_protocol()].map(|protocol| {
            with_family(matches.clone(), family).exact(Field::CtProto, protocol.into())
        })
    })
}

/// A revoked connection's entry lives as long as either end sends. Where a datagram does not tell
/// an answer from a request, one that is refused as a reply may open the connection anew.
fn reopening(side: Side) -> impl Iterator<Item = Flow> {
    let refused = move || side.in_state(tracked(Match::any(), Leg::Reply), 0, Leg::Opening as u32);
    let reason = match side {
        LEAVING => DropReason::EgressRule,
        _ => DropReason::IngressRule,
    };
    let stays_cut = move |matches| side.table.refuse(priority::STAYS_CUT, matches, reason);
    let again = side.evaluate(priority::REOPEN, refused(), Leg::Opening as u32);
    sessions(refused()).map(stays_cut).chain([again])
}

/// `groups` are the numbers of the port's groups.
pub(super) fn group_lists(id: PortId, ofport: OfPort, groups: &[u32]) -> [Flow; 2] {
    [LEAVING, ARRIVING].map(|side| {
        let mut actions = vec![side.step(TRY_RULES)];
        if side == LEAVING {
            actions.extend(sign(id, side.openers));
        }
        for &group in groups {
            actions.extend([GROUP_REGISTER.set(group), side.table.resubmit()]);
        }
        let matches = side.in_state(of_port(ofport), FIND_GROUPS, STEP);
        side.table.flow(priority::GROUP_LIST, matches, actions)
    })
}

/// A network's ports share a zone, and an address can pass from one to another. So a connection
/// is labelled with the port that opened it, and only that port gets its replies.
pub(super) fn own_connections(id: PortId, ofport: OfPort) -> [Flow; 4] {
    let bits = bits_of(id).into();
    let own = |leg| tracked(of_port(ofport), leg).masked(Field::CtLabel, bits, bits);
    let sign_new = |table: Table, priority, register, matches: Match| {
        let actions = sign(id, register).into_iter().chain([table.resubmit()]);
        let unsigned = new_connection(matches).register(register, 0);
        table.flow(priority, unsigned, actions)
    };
    let leaves = LEAVING.allowed(own(Leg::Opening), Leg::Opening);
    let accepted = ARRIVING.allowed(from_port(ofport), Leg::Opening);
    [
        LEAVING.accept(priority::ACCEPT_AS_IS, leaves, None),
        ARRIVING.evaluate_once(own(Leg::Reply), Leg::Reply),
        sign_new(
            EGRESS_SWITCHING,
            priority::SIGN_SWITCHED,
            SWITCHED_OPENERS_REGISTER,
            of_port(ofport),
        ),
        sign_new(
            INGRESS_RULES,
            priority::SIGN_ACCEPTED,
            ARRIVING.openers,
            accepted,
        ),
    ]
}

/// From the end of the id, which is all random.
fn bits_of(id: PortId) -> u32 {
    let bytes = id.0.as_bytes().iter().rev();
    bytes.fold(0, |bits: u32, byte| match bits.count_ones() {
        BITS_OF_A_PORT => bits,
        _ => bits | 1 << (byte % 32),
    })
}
