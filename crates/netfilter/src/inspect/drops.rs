//! The reason for which each of the agent's rules drops a packet.
//!
//! Rules carry no comments, so they are known by their chain and their shape, as the planner makes them.

use model::DropReason;

use super::listing::{ListedChain, ListedRule};
use crate::names::{PREFIX, UNADDRESSED_CHAIN};
use crate::syntax::Protocols;
use crate::{CtMatch, End, Family, Match, Target};

/// How much of a port's id is in the names of its chains.
pub(super) const ID_IN_CHAIN: usize = 10;

/// The letter and the id of a port's own chain.
pub(super) fn port_chain(name: &str) -> Option<(&str, &str)> {
    let (letter, id) = name.strip_prefix(PREFIX)?.split_at_checked(1)?;
    let is_id = id.len() == ID_IN_CHAIN && id.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    (is_id && "iospqrklmn".contains(letter)).then_some((letter, id))
}

pub(super) fn checks_sources(name: &str) -> bool {
    matches!(port_chain(name), Some(("s", _)))
}

/// If `jump` leads to the shared chain for guests without an address, how many of its packets that
/// has accepted: those that did not go on to the check of their source.
pub(super) fn unaddressed(target: &str, jump: &ListedRule, chain: &ListedChain) -> Option<u64> {
    target
        .strip_prefix(PREFIX)
        .filter(|&name| name == UNADDRESSED_CHAIN)?;
    let is_check = |it: &&ListedRule| it.text.strip_prefix("-j ").is_some_and(checks_sources);
    Some(
        jump.packets
            .saturating_sub(chain.rules.iter().find(is_check)?.packets),
    )
}

/// `None` if the rule of that filter chain is someone else's, or does not drop.
pub(super) fn reason(
    family: Family,
    name: &str,
    chain: &ListedChain,
    rule: &ListedRule,
    protocols: &Protocols,
) -> Option<DropReason> {
    let letter = match name.strip_prefix(PREFIX)? {
        "egress" => "o",
        _ => port_chain(name)?.0,
    };
    let typed = Some(rule)
        .filter(|it| it.text.ends_with("DROP"))?
        .typed(protocols);
    let typed = typed.filter(|it| it.target() == Target::Drop)?;
    let is_last = chain.rules.last().is_some_and(|it| std::ptr::eq(it, rule));
    reason_of(family, letter, typed.matches(), is_last)
}

/// For a rule that drops, in the port's chain with this letter.
pub(crate) fn reason_of(
    family: Family,
    letter: &str,
    matches: &[Match],
    is_last: bool,
) -> Option<DropReason> {
    Some(match (letter, matches) {
        ("s", []) if is_last && family == Family::V4 => DropReason::SpoofedSource,
        ("s", []) if is_last => DropReason::SpoofedIpv6Source,
        ("o", []) if is_last => DropReason::EgressRule,
        ("i", []) if is_last => DropReason::IngressRule,
        // A reply lacks the rule that would have opened its connection.
        ("o", [Match::Tracked(CtMatch::Reply)]) => DropReason::IngressRule,
        ("i", [Match::Tracked(CtMatch::Reply)]) => DropReason::EgressRule,
        ("p", []) if is_last => DropReason::InvalidState,
        ("i" | "o", [Match::Protocol(6), Match::Tracked(CtMatch::StrayReset)]) => {
            DropReason::InvalidState
        }
        // For the host itself, for a DHCP client, and a router advertisement.
        ("o", [Match::Bridged(false)])
        | ("o", [Match::Protocol(17), Match::Ports(End::Destination, 68, 68)])
        | (
            "o",
            [
                Match::Protocol(17),
                Match::Ports(End::Destination, 546, 546),
            ],
        )
        | ("o", [Match::Protocol(58), Match::Icmp(134, None)]) => DropReason::ForbiddenPacket,
        _ => return None,
    })
}
