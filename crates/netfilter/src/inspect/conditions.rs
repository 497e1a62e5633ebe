//! Whether a bridged packet fits the matches of anyone's rule.

use model::Direction;

use super::sets::Sets;
use super::{BridgedPacket, Header};
use crate::syntax::{self, Protocols};
use crate::{End, Family, Match, SetName};

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "UPPERCASE")]
pub(super) enum Hook {
    Prerouting,
    Forward,
    Postrouting,
}

/// What conntrack makes of a packet.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "UPPERCASE")]
pub(super) enum CtState {
    New,
    Established,
    Untracked,
    Invalid,
}

/// What earlier rules have done to a packet. `None` is not known.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct State {
    /// Not known before the raw table's end.
    pub ct: Option<CtState>,
    /// Set by the first `CT` or `NOTRACK` target, which is the one that counts.
    pub is_tracked: Option<bool>,
    pub mark: Option<u32>,
    pub connmark: Option<u32>,
    pub has_changed_sets: bool,
}

/// A rule's words, apart at its target.
pub(super) struct Parts<'a> {
    pub matches: &'a [&'a str],
    pub is_goto: bool,
    /// With its options. Empty if the rule only counts.
    pub target: &'a [&'a str],
}

impl<'a> Parts<'a> {
    /// `None` if some other option's value looks like a target.
    pub fn of(words: &'a [&'a str]) -> Option<Self> {
        let is_flag = |&at: &usize| {
            matches!(words[at], "-j" | "-g") && (at == 0 || words[at - 1] != "--comment")
        };
        let mut flags = (0..words.len()).filter(is_flag);
        let at = flags.next().unwrap_or(words.len());
        flags.next().is_none().then(|| Self {
            matches: &words[..at],
            is_goto: words.get(at) == Some(&"-g"),
            target: words.get(at + 1..).unwrap_or_default(),
        })
    }
}

/// A packet at one point of its way.
pub(super) struct Subject<'a> {
    pub packet: &'a BridgedPacket,
    pub hook: Hook,
    pub state: State,
    pub sets: &'a Sets,
    pub protocols: &'a Protocols,
}

impl Subject<'_> {
    /// `None` if all matches fit that can be judged, and some cannot.
    pub fn fits(&self, mut words: &[&str]) -> Option<bool> {
        let (mut module, mut is_sure) = ("", true);
        loop {
            // A module's options reach up to the next `-m`.
            let is_next =
                |&at: &usize| words[at] == "-m" && (at == 0 || words[at - 1] != "--comment");
            let end = (0..words.len()).find(is_next).unwrap_or(words.len());
            match self.fits_module(module, &words[..end]) {
                Some(false) => return Some(false),
                verdict => is_sure &= verdict.is_some(),
            }
            match words[end..] {
                [_, next, ref rest @ ..] => (module, words) = (next, rest),
                [] => return is_sure.then_some(true),
                [_] => return None,
            }
        }
    }

    fn fits_module(&self, module: &str, mut words: &[&str]) -> Option<bool> {
        let has_entry = !matches!(self.state.ct, Some(CtState::Untracked | CtState::Invalid));
        match module {
            "comment" | "nfacct" => return Some(true),
            "connmark" if !has_entry => return Some(false),
            // Without an entry, the kernel goes by the state alone.
            "conntrack" if !has_entry => match words {
                ["--ctstate", _, ..] => words = &words[..2],
                ["!", "--ctstate", _, ..] => words = &words[..3],
                _ => return Some(false),
            },
            "" | "tcp" | "udp" | "sctp" | "dccp" | "multiport" | "icmp" | "icmp6" | "mac"
            | "physdev" | "set" | "conntrack" | "state" | "mark" | "connmark" | "iprange"
            | "pkttype" | "u32" | "bpf" => {}
            _ => return None,
        }
        let mut is_sure = true;
        while !words.is_empty() {
            let is_negated = words[0] == "!";
            let (option, rest) = words[usize::from(is_negated)..].split_first()?;
            let count = (rest.iter()).position(|word| word.starts_with(['-', '!']));
            let (values, rest) = rest.split_at(count.unwrap_or(rest.len()));
            match self.fits_option(module, option, values) {
                Some(fits) if fits == is_negated => return Some(false),
                verdict => is_sure &= verdict.is_some(),
            }
            words = rest;
        }
        is_sure.then_some(true)
    }

    fn fits_option(&self, module: &str, option: &str, values: &[&str]) -> Option<bool> {
        let packet = self.packet;
        let (port_in, port_out) = match packet.direction {
            Direction::Egress => ("tap", "qvb"),
            Direction::Ingress => ("qvb", "tap"),
        };
        let is_forwarded = self.hook != Hook::Prerouting;
        let is_named = |pattern: &str, prefix| {
            let name = packet.device(prefix);
            (pattern.strip_suffix('+')).map_or(name == pattern, |start| name.starts_with(start))
        };
        Some(match (option, values) {
            ("-s", [prefix]) => syntax::prefix(prefix)?.contains(&packet.source),
            ("-d", [prefix]) => syntax::prefix(prefix)?.contains(&packet.destination),
            ("-p", [name]) => self.protocols.number(name)? == packet.protocol,
            ("-f", []) => false,
            ("-i", [name]) => self.hook != Hook::Postrouting && is_named(name, "qbr"),
            ("-o", [name]) => is_forwarded && is_named(name, "qbr"),
            ("--physdev-in", [name]) => is_named(name, port_in),
            ("--physdev-out", [name]) => is_forwarded && is_named(name, port_out),
            ("--physdev-is-in", []) => true,
            ("--physdev-is-out" | "--physdev-is-bridged", []) => is_forwarded,
            ("--mac-source", [mac]) => packet.source_mac == mac.parse().ok()?,
            ("--pkt-type", [kind]) => self.is_of_type(kind)?,
            ("--src-range", [range]) => is_within(range, '-', packet.source)?,
            ("--dst-range", [range]) => is_within(range, '-', packet.destination)?,
            ("--sport" | "--sports", [list]) => self.has_port(End::Source, list)?,
            ("--dport" | "--dports", [list]) => self.has_port(End::Destination, list)?,
            ("--ports", [list]) => {
                self.has_port(End::Source, list)? || self.has_port(End::Destination, list)?
            }
            ("--tcp-flags", [mask, wanted]) => self.has_tcp_flags(mask, wanted),
            ("--icmp-type", ["any"]) => true,
            ("--icmp-type" | "--icmpv6-type" | "--u32" | "--bytecode", [value]) => {
                self.fits_typed(syntax::read_option(option, value, self.protocols)?)?
            }
            ("--match-set", [name, ends]) => self.is_in_set(name, ends)?,
            ("--ctstate" | "--state", [list]) => has(list, self.state.ct?.into()),
            ("--ctdir", [direction]) => {
                (*direction == "REPLY") == (self.state.ct? == CtState::Established)
            }
            ("--ctstatus", ["EXPECTED"]) => false,
            ("--mark", [text]) => {
                let (value, mask) = value_and_mask(text)?;
                let is_packets = module == "mark";
                let mark = if is_packets {
                    self.state.mark
                } else {
                    self.state.connmark
                };
                mark? & mask == value
            }
            _ => return None,
        })
    }

    fn fits_typed(&self, condition: Match) -> Option<bool> {
        Some(match (condition, self.packet.header) {
            (Match::Icmp(wanted, wanted_code), Header::Icmp { kind, code }) => {
                wanted == kind && wanted_code.is_none_or(|wanted| wanted == code)
            }
            (Match::Protocol(number), _) if self.packet.family() == Family::V4 => {
                number == self.packet.protocol
            }
            (Match::DestinationMac(mac), _) => mac == self.packet.destination_mac,
            _ => return None,
        })
    }

    fn is_of_type(&self, kind: &str) -> Option<bool> {
        let mac = self.packet.destination_mac;
        match (mac.is_broadcast(), mac.is_multicast()) {
            (true, _) => Some(kind == "broadcast"),
            (_, true) => Some(kind == "multicast"),
            // Whether a frame for another host counts as unicast depends on the hook and the kernel.
            _ => matches!(kind, "broadcast" | "multicast").then_some(false),
        }
    }

    fn has_port(&self, end: End, list: &str) -> Option<bool> {
        let Header::Ports {
            source,
            destination,
        } = self.packet.header
        else {
            return None;
        };
        let port = if end == End::Source {
            source
        } else {
            destination
        };
        (list.split(',')).try_fold(false, |found, it| Some(found | is_within(it, ':', port)?))
    }

    fn has_tcp_flags(&self, mask: &str, wanted: &str) -> bool {
        let names = |list, flag| has(list, flag) || list == "ALL";
        let is_set = |flag| flag == "SYN" || flag == "ACK" && self.packet.is_reply;
        let mut flags = ["FIN", "SYN", "RST", "PSH", "ACK", "URG"].into_iter();
        flags.all(|flag| (names(mask, flag) && is_set(flag)) == names(wanted, flag))
    }

    fn is_in_set(&self, name: &str, ends: &str) -> Option<bool> {
        if self.state.has_changed_sets && SetName::new(name).is_err() {
            return None;
        }
        let is_source = ends.starts_with("src");
        let end = if is_source {
            End::Source
        } else {
            End::Destination
        };
        self.sets.holds(name, self.packet.address(end))
    }
}

fn has(list: &str, item: &str) -> bool {
    list.split(',').any(|it| it == item)
}

fn is_within<T: std::str::FromStr + Ord>(range: &str, dash: char, value: T) -> Option<bool> {
    let (low, high) = range.split_once(dash).unwrap_or((range, range));
    Some((low.parse().ok()?..=high.parse().ok()?).contains(&value))
}

pub(super) fn value_and_mask(text: &str) -> Option<(u32, u32)> {
    let (value, mask) = text.split_once('/').unwrap_or((text, "0xffffffff"));
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    };
    number(value).zip(number(mask))
}
