//! How tables 72 and 82 come to a verdict: they look up the port's groups, try each, and then act
//! on the outcome. So ports, rules and members each have flows of their own, and no product.
//!
//! Replies are judged against the rules too, mirrored. So a rule that goes stops its connections
//! at once, in both directions, and no conntrack entry has to be deleted.

use ipnet::IpNet;
use neutron::PortId;
use openflow::ip_proto::{SCTP, TCP};
use openflow::{Action, Ct, CtState, Field, Flow, Match, OfPort, Subfield};

use super::{
    FAMILIES, REASSEMBLY_ZONE, deliver, network_zone, new_connection, of_port, with_family,
};
use crate::pipeline::integration::{EGRESS_RULES, EGRESS_SWITCHING, INGRESS_RULES};
use crate::pipeline::{GROUP_REGISTER, PORT_REGISTER, drop, from_port, priority};

const DCCP: u8 = 33;

// A table's state register has the step, the leg, and whether a rule has matched.
const STEP: u32 = 0xf;
const FIND_GROUPS: u32 = 1;
const TRY_RULES: u32 = 2;
const CONCLUDE: u32 = 3;
const LEGS: u32 = Leg::Opening as u32 | Leg::Reply as u32;
/// The packet answers a connection that the port did not open, and must leave it as it is.
const FOREIGN: u32 = 0x40;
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
    pub table: u8,
    state: u8,
    openers: u8,
}

pub(super) const LEAVING: Side = Side {
    table: EGRESS_RULES,
    state: 9,
    openers: 0,
};
pub(super) const ARRIVING: Side = Side {
    table: INGRESS_RULES,
    state: 10,
    openers: 2,
};
/// The openers' register in the table between the two.
const SWITCHED_OPENERS: u8 = 1;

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
        set_bit(Subfield::bits(
            Field::Reg(self.state),
            ALLOWED.ilog2() as u16,
            1,
        ))
    }

    /// What no rule allows falls through to the table's default, or to an earlier agent's flows.
    fn judge(self, priority: u16, matches: Match, how: u32) -> Flow {
        let actions = [
            Action::set_reg(self.state, FIND_GROUPS | how),
            Action::Resubmit(self.table),
            self.step(CONCLUDE),
            Action::Resubmit(self.table),
            // The next port that shares the frame starts afresh.
            Action::set_reg(self.state, 0),
        ];
        Flow::new(self.table, priority, matches, actions)
    }

    fn unjudged(self, matches: Match, leg: Leg) -> Flow {
        self.judge(priority::JUDGE, matches.reg(self.state, 0), leg as u32)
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

fn commit_signed(openers: u8) -> Action {
    commit(Action::Move {
        src: Subfield::whole(Field::Reg(openers)),
        dst: OPENERS,
    })
}

/// Leaves the connection's openers in a register, with the port among them.
fn sign(id: PortId, register: u8) -> Vec<Action> {
    let so_far = Action::Move {
        src: OPENERS,
        dst: Subfield::whole(Field::Reg(register)),
    };
    let own = (0..OPENERS.len).filter(|place| bits_of(id) >> place & 1 == 1);
    let own = own.map(|place| set_bit(Subfield::bits(Field::Reg(register), place, 1)));
    [so_far].into_iter().chain(own).collect()
}

fn set_bit(dst: Subfield) -> Action {
    Action::Load { value: 1, dst }
}

/// For a new connection that leaves table 73 for no local port's filter.
pub(super) fn commit_switched() -> Action {
    commit_signed(SWITCHED_OPENERS)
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

    flows.extend(foreign_replies());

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
        let signed = |side: Side, matches| {
            side.accept(
                priority::ACCEPT_SIGNED,
                matches,
                Some(commit_signed(side.openers)),
            )
        };
        let unsigned = |matches| {
            ARRIVING.accept(
                priority::ACCEPT_UNSIGNED,
                matches,
                Some(commit(set_bit(ACCEPTED))),
            )
        };
        flows.extend([
            signed(LEAVING, leaves),
            signed(ARRIVING, new_connection(arrives.clone())),
            unsigned(new_connection(arrives.clone()).reg(ARRIVING.openers, 0)),
            unsigned(tracked(arrives, Reply)),
        ]);
    }
    flows
}

/// As on another host, the port gets these if its own ingress rules allow the packet.
fn foreign_replies() -> impl Iterator<Item = Flow> {
    let how = Leg::Opening as u32 | FOREIGN;
    let allowed = Match::any().reg(ARRIVING.state, CONCLUDE | how | ALLOWED);
    // No local port has signed it, so it is no last holder's.
    let unsigned = unjudged_reply().masked(Field::CtLabel, 0, u32::MAX.into());
    sessions(unjudged_reply())
        .chain([unsigned])
        .map(move |matches| ARRIVING.judge(priority::NOT_INHERITED, matches, how))
        .chain([
            ARRIVING.judge(priority::FOREIGN_REPLY, unjudged_reply(), how),
            ARRIVING.accept(priority::ACCEPT, allowed, None),
        ])
}

/// A datagram that answers the last holder of the port's address is a call to the port, which must
/// be able to answer it.
pub(super) fn inherited_call(ofport: OfPort, address: IpNet) -> Flow {
    let matches = unjudged_reply().reg(PORT_REGISTER, ofport.0);
    ARRIVING.judge(
        priority::INHERITED_CALL,
        matches.ip_dst(address),
        Leg::Opening as u32,
    )
}

fn unjudged_reply() -> Match {
    tracked(Match::any(), Leg::Reply).reg(ARRIVING.state, 0)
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
    let stays_cut = move |matches| drop(side.table, priority::STAYS_CUT, matches);
    let again = side.judge(priority::REOPEN, refused(), Leg::Opening as u32);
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
    let bits = bits_of(id).into();
    let own = |leg| tracked(of_port(ofport), leg).masked(Field::CtLabel, bits, bits);
    let sign_new = |table, priority, register, matches: Match| {
        let actions = sign(id, register)
            .into_iter()
            .chain([Action::Resubmit(table)]);
        Flow::new(
            table,
            priority,
            new_connection(matches).reg(register, 0),
            actions,
        )
    };
    let leaves = LEAVING.allowed(own(Leg::Opening), Leg::Opening);
    let accepted = ARRIVING.allowed(from_port(ofport), Leg::Opening);
    [
        LEAVING.accept(priority::ACCEPT_AS_IS, leaves, None),
        ARRIVING.unjudged(own(Leg::Reply), Leg::Reply),
        sign_new(
            EGRESS_SWITCHING,
            priority::SIGN_SWITCHED,
            SWITCHED_OPENERS,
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
