//! Counting what the filters drop. A flow that refuses a packet names the reason, and DROPPED has a
//! flow without actions for each port and reason.

use model::DropReason::{self, *};
use openflow::{Action, Field, Flow, FlowKey, Match, OfPort, Subfield};

use super::integration::{DROPPED, ENTRY};
use super::{
    DROP_REGISTER, LOGGED_DROP, MatchRegister, PORT_REGISTER, Priority, Table, from_port, priority,
};

const REASON_OFFSET: u16 = 8;

fn reason_bits() -> Subfield {
    DROP_REGISTER.bits(REASON_OFFSET, 8)
}

/// A flood goes on to the next port afterwards, so the reason is taken off again.
fn count(reason: DropReason) -> [Action; 3] {
    let dst = reason_bits();
    let load = |value| Action::Load { value, dst };
    [load(reason as u64), DROPPED.resubmit(), load(0)]
}

impl Table {
    /// Drops what a port's filter refuses, which is counted for the port in reg5.
    pub(crate) fn refuse(self, priority: Priority, matches: Match, reason: DropReason) -> Flow {
        self.flow(priority, matches, count(reason))
    }

    /// The same in a table that comes before reg5 is set.
    pub(crate) fn refuse_sender(
        self,
        priority: Priority,
        matches: Match,
        reason: DropReason,
    ) -> Flow {
        let label = Action::copy(Field::InPort, PORT_REGISTER.field());
        self.flow(priority, matches, [label].into_iter().chain(count(reason)))
    }
}

fn refused(ofport: OfPort, reason: DropReason) -> Match {
    let (value, mask) = ((reason as u128) << REASON_OFFSET, 0xff << REASON_OFFSET);
    let matches = Match::any().register(PORT_REGISTER, ofport.0);
    matches.masked(DROP_REGISTER.field(), value, mask)
}

fn counter(ofport: OfPort, reason: DropReason) -> Flow {
    DROPPED.drop(priority::PLAIN, refused(ofport, reason))
}

/// For a port whose sources the switch checks.
pub(crate) fn source_counters(ofport: OfPort) -> [Flow; 2] {
    [SpoofedSource, SpoofedIpv6Source].map(|reason| counter(ofport, reason))
}

/// For a port that flows filter.
pub(crate) fn filter_counters(ofport: OfPort) -> impl Iterator<Item = Flow> {
    let reasons = [ForbiddenPacket, EgressRule, IngressRule, InvalidState];
    // A flood meets its sender's filter too, and would never have gone back to it.
    let own_flood = refused(ofport, IngressRule).in_port(ofport);
    (source_counters(ofport).into_iter())
        .chain(reasons.map(|reason| counter(ofport, reason)))
        .chain([DROPPED.drop(priority::OWN_FLOOD, own_flood)])
}

/// Copies what a port's filter drops, which is counted all the same.
pub(crate) fn logged(ofport: OfPort, copy: Action) -> [Flow; 2] {
    let any = LOGGED_DROP.unset(Match::any().register(PORT_REGISTER, ofport.0));
    let actions = [copy].into_iter().chain(LOGGED_DROP.pass_again(DROPPED));
    let own_flood = refused(ofport, IngressRule).in_port(ofport);
    [
        DROPPED.flow(priority::LOG, any, actions),
        DROPPED.drop(priority::UNLOGGED_FLOOD, own_flood),
    ]
}

/// The tables that have counters.
pub const TABLES: [Table; 2] = [ENTRY, DROPPED];

/// What a flow of the integration bridge counts, if it is a counter.
pub fn counted_by(key: &FlowKey) -> Option<(OfPort, DropReason)> {
    let (table, priority) = (key.table, Priority(key.priority));
    if table == ENTRY && priority == priority::CLOSED_PORT {
        let ofport = key.matches.get_in_port()?;
        (key.matches == from_port(ofport)).then_some((ofport, PortDown))
    } else if table == DROPPED && priority == priority::PLAIN {
        labelled(|field| key.matches.get(field).map_or(0, |(value, _)| value))
    } else {
        None
    }
}

/// The port and the reason of a packet in DROPPED, from its registers.
pub fn labelled(register: impl Fn(Field) -> u128) -> Option<(OfPort, DropReason)> {
    let ofport = OfPort(register(PORT_REGISTER.field()) as u32);
    let reason = (register(DROP_REGISTER.field()) >> REASON_OFFSET) as u8;
    Some((ofport, DropReason::from_repr(reason)?))
}
