//! The NFLOG rules of the `log` extension.
//!
//! The rule that follows each has the same matches, so the two counters differ by what the limit
//! kept out of the log.

use model::{Decision, Direction, DropReason, Verdict};
use serde::{Deserialize, Serialize};

use crate::inspect::drops;
use crate::{Chain, Device, Rule, Target};

pub(crate) const GROUP: u16 = 65060;
/// iptables keeps a rate as a whole number of these parts of a second, and takes no larger burst.
const SCALE: u16 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogLimit {
    rate: u16,
    burst: u16,
}

impl LogLimit {
    /// The rate is rounded up to one that iptables gives back as it was written.
    pub fn new(rate: u32, burst: u32) -> Self {
        let is_exact = |it: &u16| u32::from(*it) >= rate && SCALE.is_multiple_of(*it);
        Self {
            rate: (1..SCALE).find(is_exact).unwrap_or(SCALE),
            burst: u16::try_from(burst).map_or(SCALE, |it| it.min(SCALE)),
        }
    }

    /// The limit drops nothing until it has passed this many packets within a second.
    pub fn safe_rate(self) -> u32 {
        self.rate.min(self.burst).into()
    }
}

/// Copies packets to the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogCopy {
    pub guest: Device,
    pub decision: Decision,
    pub limit: LogLimit,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoggedPacket {
    pub guest: Device,
    pub decision: Decision,
    /// The Ethernet header, and at most 128 more bytes.
    pub frame: Vec<u8>,
}

/// Since the rule's chain was written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogCount {
    /// Tells the rule from all others.
    pub rule: String,
    pub verdict: Verdict,
    pub matched: u64,
    pub over_limit: u64,
}

impl LogCopy {
    pub(crate) fn text(self) -> String {
        let (guest, LogLimit { rate, burst }) = (self.guest.as_str(), self.limit);
        let direction = match self.decision.direction {
            Direction::Ingress => "in",
            Direction::Egress => "out",
        };
        let verdict = self.decision.verdict;
        let reason = self.decision.reason.map_or(0, |it| it as u8);
        format!(
            "-m limit --limit {rate}/sec --limit-burst {burst} \
             -j NFLOG --nflog-prefix {guest}_{direction}_{verdict}_{reason} --nflog-group {GROUP}"
        )
    }

    pub(crate) fn read(words: &[&str]) -> Option<Self> {
        let limit = LogLimit {
            rate: words.get(3)?.strip_suffix("/sec")?.parse().ok()?,
            burst: words.get(5)?.parse().ok()?,
        };
        let (guest, decision) = read_label(words.get(9)?)?;
        let copy = Self {
            guest,
            decision,
            limit,
        };
        (copy.text() == words.join(" ")).then_some(copy)
    }
}

/// What an NFLOG prefix says.
pub(crate) fn read_label(label: &str) -> Option<(Device, Decision)> {
    let [guest, direction, verdict, reason] = Vec::from_iter(label.split('_'))[..] else {
        return None;
    };
    let decision = Decision {
        verdict: (Verdict::ALL.into_iter()).find(|it| it.to_string() == verdict)?,
        direction: match direction {
            "in" => Direction::Ingress,
            "out" => Direction::Egress,
            _ => return None,
        },
        reason: DropReason::from_repr(reason.parse().ok()?),
    };
    Some((Device::new(guest).ok()?, decision))
}

/// The rules of one of a port's chains, with a copy in front of each that drops.
pub fn log_drops(chain: Chain, rules: &[Rule], guest: Device, limit: LogLimit) -> Box<[Rule]> {
    let (letter, direction) = match chain.name.as_str().get(..1) {
        Some(letter @ "i") => (letter, Direction::Ingress),
        Some(letter @ ("o" | "s")) => (letter, Direction::Egress),
        _ => return rules.into(),
    };
    let with_copy = |(place, rule): (usize, &Rule)| {
        let copy = (rule.target() == Target::Drop).then(|| {
            let is_last = place + 1 == rules.len();
            let decision = Decision {
                verdict: Verdict::Drop,
                direction,
                reason: drops::reason_of(chain.family, letter, rule.matches(), is_last),
            };
            let copy = LogCopy {
                guest,
                decision,
                limit,
            };
            Rule::new(rule.matches().iter().copied(), Target::Log(copy))
        });
        copy.into_iter().chain([rule.clone()])
    };
    rules.iter().enumerate().flat_map(with_copy).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::{self, Protocols};
    use crate::{ChainName, CtMatch, Family, Match, Table};

    #[test]
    fn a_limit_is_one_that_iptables_gives_back() {
        for (asked, written) in [(100, 100), (101, 125), (300, 400), (1 << 20, 10_000)] {
            assert_eq!(LogLimit::new(asked, 25).rate, written);
        }
        assert_eq!(LogLimit::new(100, 1 << 20).burst, 10_000);
    }

    #[test]
    fn the_safe_rate_is_the_lower_of_rate_and_burst() {
        for (rate, burst, safe) in [(100, 25, 25), (100, 500, 100), (1 << 20, 1 << 20, 10_000)] {
            assert_eq!(LogLimit::new(rate, burst).safe_rate(), safe);
        }
    }

    #[test]
    fn each_drop_gets_a_copy_that_is_read_back() {
        let chain = Chain {
            family: Family::V4,
            table: Table::Filter,
            name: ChainName::new("i0123456789").unwrap(),
        };
        let rules = [
            Rule::new(
                [Match::Tracked(CtMatch::NewOrInvalid)],
                Target::Goto(chain.name),
            ),
            Rule::new([Match::Tracked(CtMatch::Reply)], Target::Drop),
            Rule::new([], Target::Drop),
        ];
        let guest = Device::new("tap01234567-89").unwrap();
        let logged = log_drops(chain, &rules, guest, LogLimit::new(100, 25));
        let texts = Vec::from_iter(logged.iter().map(|rule| {
            let text = syntax::write(rule, Family::V4).unwrap();
            let words = shlex::split(&text).unwrap();
            assert_eq!(
                syntax::read(&words, &Protocols::new("")).as_ref(),
                Some(rule)
            );
            text
        }));
        assert_eq!(texts.len(), 5);
        assert!(texts[1].contains("REPLY -m limit") && texts[1].contains("_in_DROP_4 "));
        assert!(texts[3].starts_with("-m limit") && texts[3].contains("_in_DROP_5 "));
    }
}
