//! Rules in the text of `iptables-save` and `iptables-restore`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use macaddr::MacAddr6;

use crate::keep_alive::{PROBE_BURST, PROBE_RATE};
use crate::rule::Reference;
use crate::{
    ChainName, CtMatch, Device, End, Family, Initiator, LogCopy, Match, Rule, SetName, Target,
};

/// iptables takes protocol 0 and ICMP type 255 for "any", so those are matched in the raw header.
const PROTOCOL_0: &str = "0x6&0xff=0x0";
const ICMP_TYPE: &str = "0x0>>0x16&0x3c@0x0>>0x18=0xff";
const ICMP_TYPE_AND_CODE: &str = "0x0>>0x16&0x3c@0x0>>0x10=0xff";

/// The NFLOG group that asks for probes.
pub(crate) const PROBE_GROUP: u16 = 0xfe22;

/// What follows the chain's name. The error says why iptables would misread the rule.
pub(crate) fn write(rule: &Rule, family: Family) -> Result<String, &'static str> {
    let mut words = Vec::new();
    let mut in_physdev = false;
    for &condition in rule.matches() {
        if matches!(condition, Match::From(_) | Match::To(_) | Match::Bridged(_))
            && !std::mem::replace(&mut in_physdev, true)
        {
            words.push("-m physdev".to_owned());
        }
        words.push(write_match(condition, rule.protocol(), family)?);
    }
    words.push(match rule.target() {
        Target::Accept => "-j ACCEPT".into(),
        Target::Drop => "-j DROP".into(),
        Target::Return => "-j RETURN".into(),
        Target::Jump(chain) => format!("-j {chain}"),
        Target::Goto(chain) => format!("-g {chain}"),
        Target::Zone(zone) => format!("-j CT --zone {zone}"),
        Target::Untracked => "-j CT --notrack".into(),
        Target::OpenedBy(initiator) => format!("-j CONNMARK --set-xmark {}", mark_of(initiator)),
        Target::Probe => probe(),
        Target::Log(copy) => copy.text(),
    });
    Ok(words.join(" "))
}

fn probe() -> String {
    format!(
        "-m limit --limit {PROBE_RATE}/sec --limit-burst {PROBE_BURST} -j NFLOG --nflog-group {PROBE_GROUP}"
    )
}

fn mark_of(initiator: Initiator) -> String {
    format!("{0:#x}/{0:#x}", initiator as u32)
}

fn write_match(
    condition: Match,
    protocol: Option<u8>,
    family: Family,
) -> Result<String, &'static str> {
    let letter = |end| if end == End::Source { 's' } else { 'd' };
    Ok(match condition {
        Match::Address(_, prefix) if Family::of(prefix) != family => {
            return Err("an address of the other family");
        }
        Match::Address(end, prefix) => format!("-{} {prefix}", letter(end)),
        Match::Interface(device) => format!("-i {}", device.as_str()),
        Match::Protocol(0) if family == Family::V6 => return Err("IPv6 protocol 0"),
        Match::Protocol(0) => format!("-m u32 --u32 {PROTOCOL_0}"),
        Match::Protocol(number) => format!("-p {number}"),
        Match::Ports(end, low, high) => {
            let range = if low == high {
                low.to_string()
            } else {
                format!("{low}:{high}")
            };
            match protocol {
                Some(6) => format!("-m tcp --{}port {range}", letter(end)),
                Some(17) => format!("-m udp --{}port {range}", letter(end)),
                Some(_) => format!("-m multiport --{}ports {range}", letter(end)),
                None => return Err("ports without a protocol"),
            }
        }
        Match::Icmp(kind, code) => {
            let suffix = code.map(|code| format!("/{code}")).unwrap_or_default();
            match (family, protocol, kind, code) {
                (Family::V4, Some(1), 255, None) => format!("-m u32 --u32 {ICMP_TYPE}"),
                (Family::V4, Some(1), 255, Some(code)) => {
                    format!("-m u32 --u32 {ICMP_TYPE_AND_CODE}{code:02x}")
                }
                (Family::V4, Some(1), ..) => format!("-m icmp --icmp-type {kind}{suffix}"),
                (Family::V6, Some(58), ..) => format!("-m icmp6 --icmpv6-type {kind}{suffix}"),
                _ => return Err("an ICMP type without the ICMP protocol"),
            }
        }
        Match::From(device) => format!("--physdev-in {}", device.as_str()),
        Match::To(device) => format!("--physdev-out {}", device.as_str()),
        Match::Bridged(true) => "--physdev-is-bridged".into(),
        Match::Bridged(false) => "! --physdev-is-bridged".into(),
        Match::SourceMac(mac) => format!("-m mac --mac-source {mac}"),
        Match::DestinationMac(mac) => format!("-m bpf --bytecode \"{}\"", sent_to(mac)),
        Match::InSet(End::Source, set) => format!("-m set --match-set {} src", set.as_str()),
        Match::InSet(End::Destination, set) => format!("-m set --match-set {} dst", set.as_str()),
        Match::Tracked(CtMatch::Original) => "-m conntrack --ctdir ORIGINAL".into(),
        Match::Tracked(CtMatch::Reply) => "-m conntrack --ctstate ESTABLISHED --ctdir REPLY".into(),
        Match::Tracked(CtMatch::NewOrInvalid) => "-m conntrack --ctstate INVALID,NEW".into(),
        Match::Tracked(CtMatch::Related) => "-m conntrack --ctstate RELATED".into(),
        Match::Tracked(CtMatch::Expected) => {
            "-m conntrack --ctstate ESTABLISHED --ctstatus EXPECTED".into()
        }
        Match::Tracked(CtMatch::Midstream) => {
            "-m tcp --tcp-flags SYN,RST,ACK ACK -m conntrack --ctstate NEW".into()
        }
        Match::Tracked(CtMatch::StrayReset) => {
            "-m tcp --tcp-flags SYN,RST,ACK RST -m conntrack --ctstate INVALID".into()
        }
    })
}

/// iptables has no match for a destination MAC, but classic BPF can read the frame's header, at
/// SKF_LL_OFF. This loads and compares a word, then half a word, and returns 1 or 0.
fn sent_to(mac: MacAddr6) -> String {
    const SKF_LL_OFF: u32 = -0x20_0000_i32 as u32;
    let [a, b, c, d, e, f] = mac.into_array();
    let (high, low) = (u32::from_be_bytes([a, b, c, d]), u16::from_be_bytes([e, f]));
    let next = SKF_LL_OFF + 4;
    format!("6,32 0 0 {SKF_LL_OFF},21 0 3 {high},40 0 0 {next},21 0 1 {low},6 0 0 1,6 0 0 0")
}

fn read_sent_to(bytecode: &str) -> Option<MacAddr6> {
    let operand = |index| bytecode.split(',').nth(index)?.rsplit(' ').next();
    let [a, b, c, d] = operand(2)?.parse::<u32>().ok()?.to_be_bytes();
    let [e, f] = operand(4)?.parse::<u16>().ok()?.to_be_bytes();
    Some(MacAddr6::new(a, b, c, d, e, f)).filter(|&mac| sent_to(mac) == bytecode)
}

/// The names that `iptables-save` prints for protocol numbers.
pub(crate) struct Protocols(BTreeMap<String, u8>);

impl Protocols {
    /// Those that iptables knows by itself, and those in `listing`, the text of `/etc/protocols`.
    pub fn new(listing: &str) -> Self {
        const BUILT_IN: &str = "icmp 1\ntcp 6\nudp 17\ndccp 33\nesp 50\nah 51\nipv6-icmp 58\nicmpv6 58\n\
            sctp 132\nmobility-header 135\nipv6-mh 135\nmh 135\nudplite 136";
        let entries = BUILT_IN.lines().chain(listing.lines()).filter_map(|line| {
            let mut words = line.split_whitespace();
            Some((words.next()?.to_owned(), words.next()?.parse().ok()?))
        });
        Self(entries.collect())
    }

    pub fn number(&self, name: &str) -> Option<u8> {
        name.parse().ok().or(self.0.get(name).copied())
    }
}

/// Ignores comments. `None` if anything else in the rule has no type here.
pub(crate) fn read(words: &[String], protocols: &Protocols) -> Option<Rule> {
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let (mut rest, mut matches) = (words.as_slice(), Vec::new());
    let target = loop {
        let (condition, used) = match *rest {
            ["-j", "ACCEPT"] => break Target::Accept,
            ["-j", "DROP"] => break Target::Drop,
            ["-j", "RETURN"] => break Target::Return,
            ["-j", chain] => break Target::Jump(ChainName::from_full(chain)?),
            ["-g", chain] => break Target::Goto(ChainName::from_full(chain)?),
            ["-j", "CT", "--zone", zone] => break Target::Zone(zone.parse().ok()?),
            ["-j", "CT", "--notrack"] => break Target::Untracked,
            ["-j", "CONNMARK", "--set-xmark", mark] => {
                break Target::OpenedBy(
                    Initiator::ALL.into_iter().find(|&it| mark_of(it) == mark)?,
                );
            }
            ["-m", "limit", ..] if rest.join(" ") == probe() => break Target::Probe,
            ["-m", "limit", ..] => break Target::Log(LogCopy::read(rest)?),
            [
                "--tcp-flags",
                "SYN,RST,ACK",
                flag,
                "-m",
                "conntrack",
                "--ctstate",
                state,
                ..,
            ] => {
                let place = match (flag, state) {
                    ("ACK", "NEW") => CtMatch::Midstream,
                    ("RST", "INVALID") => CtMatch::StrayReset,
                    _ => return None,
                };
                (Some(Match::Tracked(place)), 7)
            }
            ["-m", "comment", "--comment", _, ..] => (None, 4),
            [
                "-m",
                "physdev" | "tcp" | "udp" | "multiport" | "icmp" | "icmp6" | "mac" | "set"
                | "conntrack" | "u32" | "bpf",
                ..,
            ] => (None, 2),
            ["--physdev-is-bridged", ..] => (Some(Match::Bridged(true)), 1),
            ["!", "--physdev-is-bridged", ..] => (Some(Match::Bridged(false)), 2),
            ["--match-set", set, "src", ..] => {
                (Some(Match::InSet(End::Source, SetName::new(set).ok()?)), 3)
            }
            ["--match-set", set, "dst", ..] => (
                Some(Match::InSet(End::Destination, SetName::new(set).ok()?)),
                3,
            ),
            ["--ctstate", "ESTABLISHED", "--ctdir", "REPLY", ..] => {
                (Some(Match::Tracked(CtMatch::Reply)), 4)
            }
            ["--ctstate", "ESTABLISHED", "--ctstatus", "EXPECTED", ..] => {
                (Some(Match::Tracked(CtMatch::Expected)), 4)
            }
            [option, value, ..] => (Some(read_option(option, value, protocols)?), 2),
            _ => return None,
        };
        matches.extend(condition);
        rest = &rest[used..];
    };
    Some(Rule::new(matches, target))
}

pub(crate) fn read_option(option: &str, value: &str, protocols: &Protocols) -> Option<Match> {
    let ports = |end| {
        let (low, high) = value.split_once(':').unwrap_or((value, value));
        Some(Match::Ports(end, low.parse().ok()?, high.parse().ok()?))
    };
    Some(match (option, value) {
        ("-s", _) => Match::Address(End::Source, prefix(value)?),
        ("-d", _) => Match::Address(End::Destination, prefix(value)?),
        ("-i", _) => Match::Interface(Device::new(value).ok()?),
        ("-p", _) => Match::Protocol(protocols.number(value).filter(|number| *number != 0)?),
        ("--sport" | "--sports", _) => ports(End::Source)?,
        ("--dport" | "--dports", _) => ports(End::Destination)?,
        ("--icmp-type" | "--icmpv6-type", _) => match value.split_once('/') {
            Some((kind, code)) => Match::Icmp(kind.parse().ok()?, Some(code.parse().ok()?)),
            None => Match::Icmp(value.parse().ok()?, None),
        },
        ("--physdev-in", _) => Match::From(Device::new(value).ok()?),
        ("--physdev-out", _) => Match::To(Device::new(value).ok()?),
        ("--mac-source", _) => Match::SourceMac(value.parse().ok()?),
        ("--bytecode", _) => Match::DestinationMac(read_sent_to(value)?),
        ("--ctdir", "ORIGINAL") => Match::Tracked(CtMatch::Original),
        ("--ctstate", "INVALID,NEW") => Match::Tracked(CtMatch::NewOrInvalid),
        ("--ctstate", "RELATED") => Match::Tracked(CtMatch::Related),
        ("--u32", PROTOCOL_0) => Match::Protocol(0),
        ("--u32", ICMP_TYPE) => Match::Icmp(255, None),
        ("--u32", _) => {
            let code = value
                .strip_prefix(ICMP_TYPE_AND_CODE)
                .filter(|code| code.len() == 2)?;
            Match::Icmp(255, Some(u8::from_str_radix(code, 16).ok()?))
        }
        _ => return None,
    })
}

pub(crate) fn prefix(text: &str) -> Option<IpNet> {
    match text.split_once('/') {
        Some((address, length)) => IpNet::new(address.parse().ok()?, length.parse().ok()?).ok(),
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
    }
}

/// Our chains and sets that a rule names, whatever else it holds.
pub(crate) fn references(words: &[String]) -> impl Iterator<Item = Reference> {
    words.windows(2).filter_map(|pair| match pair[0].as_str() {
        "-j" | "-g" => ChainName::from_full(&pair[1]).map(Reference::Chain),
        "--match-set" | "--add-set" | "--del-set" => {
            SetName::new(&pair[1]).ok().map(Reference::Set)
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Option<Rule> {
        read(
            &shlex::split(text).unwrap(),
            &Protocols::new("# a note\nvrrp\t112\tVRRP"),
        )
    }

    #[test]
    fn what_iptables_prints_is_read_and_written_again() {
        for (printed, written) in [
            (
                "-s 10.0.0.0/8 -p tcp -m tcp --dport 80:90 -j ACCEPT",
                "-s 10.0.0.0/8 -p 6 -m tcp --dport 80:90 -j ACCEPT",
            ),
            (
                "-p sctp -m multiport --sports 5 -j DROP",
                "-p 132 -m multiport --sports 5 -j DROP",
            ),
            ("-p vrrp -j RETURN", "-p 112 -j RETURN"),
            (
                "-m conntrack --ctdir ORIGINAL -j CONNMARK --set-xmark 0x1000/0x1000",
                "-m conntrack --ctdir ORIGINAL -j CONNMARK --set-xmark 0x1000/0x1000",
            ),
            (
                "-m u32 --u32 \"0x6&0xff=0x0\" -j ACCEPT",
                "-m u32 --u32 0x6&0xff=0x0 -j ACCEPT",
            ),
            (
                "-m mac --mac-source fa:16:3e:00:00:01 -j RETURN",
                "-m mac --mac-source FA:16:3E:00:00:01 -j RETURN",
            ),
            (
                "-m physdev --physdev-in qvb1 -m comment --comment \"Set zone -j for 1\" -j CT --zone 4097",
                "-m physdev --physdev-in qvb1 -j CT --zone 4097",
            ),
        ] {
            let rule = parse(printed).unwrap();
            assert_eq!(write(&rule, Family::V4).unwrap(), written);
            assert_eq!(parse(written).unwrap(), rule);
        }
    }

    #[test]
    fn a_destination_mac_is_read_back_from_its_bytecode() {
        let mac = MacAddr6::new(0xfa, 0x16, 0x3e, 1, 0xfe, 3);
        let rule = Rule::new([Match::DestinationMac(mac)], Target::Accept);
        assert_eq!(parse(&write(&rule, Family::V6).unwrap()), Some(rule));
    }

    #[test]
    fn the_rules_for_probes_are_read_back() {
        let tcp = |place| [Match::Protocol(6), Match::Tracked(place)];
        for rule in [
            Rule::new(tcp(CtMatch::Midstream), Target::Return),
            Rule::new(tcp(CtMatch::StrayReset), Target::Drop),
            Rule::new([], Target::Probe),
        ] {
            assert_eq!(parse(&write(&rule, Family::V4).unwrap()), Some(rule));
        }
    }

    #[test]
    fn states_are_in_the_order_that_iptables_prints() {
        let rule = Rule::new([Match::Tracked(CtMatch::NewOrInvalid)], Target::Return);
        let text = "-m conntrack --ctstate INVALID,NEW -j RETURN";
        assert_eq!(write(&rule, Family::V4).unwrap(), text);
        assert_eq!(parse(text), Some(rule));
    }

    #[test]
    fn a_rule_with_unknown_parts_is_not_mistaken_for_a_known_one() {
        for text in [
            "! -s 10.0.0.0/8 -j ACCEPT",
            "-m state --state INVALID -j DROP",
            "-p tcp -m multiport --dports 1,2 -j ACCEPT",
            "-p icmp -m icmp --icmp-type any -j ACCEPT",
            "-m bpf --bytecode \"6,0 0 0 0,21 0 3 1,0 0 0 0,21 0 1 7,6 0 0 1,6 0 0 0\" -j ACCEPT",
            "-j DOCKER",
            "-s 10.0.0.0/8",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn numbers_that_iptables_takes_for_any_are_never_written_as_such() {
        for code in [None, Some(0), Some(255)] {
            let rule = Rule::new([Match::Protocol(1), Match::Icmp(255, code)], Target::Accept);
            let text = write(&rule, Family::V4).unwrap();
            assert!(!text.contains("--icmp-type"), "{text}");
            assert_eq!(parse(&text), Some(rule));
        }
        assert!(write(&Rule::new([Match::Protocol(0)], Target::Accept), Family::V6).is_err());
    }
}
