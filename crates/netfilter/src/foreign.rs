//! Other programs' rules in front of the jumps to our entry chains.
//!
//! One that can only block a packet, as an operator's does in an emergency, stays in front. One
//! that could end a packet's way in its favour must not: the packet would miss its security groups.

use std::collections::{BTreeMap, BTreeSet};

use crate::names::PREFIX;
use crate::snapshot::{ForeignRule, HookPosition, Hooked};
use crate::{Chain, ChainName, Family, Snapshot, Table};

/// Targets that drop a packet, or hand it on to the next rule.
const HARMLESS: [&str; 10] = [
    "DROP", "REJECT", "LOG", "NFLOG", "TRACE", "AUDIT", "MARK", "CONNMARK", "SET", "TCPMSS",
];
/// Matches by which a rule picks out someone to block.
const NAMING: [&str; 6] = [
    "-s",
    "-d",
    "--match-set",
    "--mac-source",
    "--physdev-in",
    "--physdev-out",
];
/// What Neutron's agents put first in FORWARD. Anyone can add to it.
const SHARED_TOP: &str = "neutron-filter-top";
/// The most rules that are reported for one jump, and the most characters of each.
const MOST_REPORTED: usize = 1000;
const LONGEST_TEXT: usize = 300;

/// A rule of a built-in chain.
struct Row {
    outcome: Outcome,
    text: String,
    names_its_object: bool,
}

impl Row {
    fn is_neutrons(&self) -> bool {
        let rule = self.text.splitn(3, ' ').nth(2);
        rule.is_some_and(|rule| rule.starts_with("-j neutron-"))
    }
}

/// What a rule can do with a packet, apart from dropping it.
enum Outcome {
    Nothing,
    Jump(String),
    /// As `Jump`, and then as `Return`.
    Goto(String),
    Return,
    Unknown,
}

impl Outcome {
    /// `words` are `None` if the rule's quoting cannot be read.
    fn of(text: &str, words: Option<&[String]>) -> Self {
        if is_another_agents(text) {
            return Self::Nothing;
        }
        let Some(words) = words else {
            return Self::Unknown;
        };
        let mut targets = (words.windows(2)).filter(|pair| pair[0] == "-j" || pair[0] == "-g");
        match (targets.next(), targets.next()) {
            (None, _) => Self::Nothing,
            (Some([flag, chain]), None) if flag == "-g" => Self::Goto(chain.clone()),
            (Some([_, target]), None) => match target.as_str() {
                "RETURN" => Self::Return,
                target if HARMLESS.contains(&target) => Self::Nothing,
                chain => Self::Jump(chain.into()),
            },
            // One of them is the text of a comment.
            _ => Self::Unknown,
        }
    }
}

/// Neutron's other agents also want to be first, and decide only on their own devices.
fn is_another_agents(text: &str) -> bool {
    let target = text.strip_prefix("-j ").unwrap_or_default();
    target.starts_with("neutron-") && target != SHARED_TOP && !target.starts_with(PREFIX)
}

/// The other programs' part of one table.
#[derive(Default)]
pub(crate) struct ForeignChains {
    /// What each chain jumps to. A target that is no chain, such as ACCEPT, has no entry.
    leads_to: BTreeMap<String, BTreeSet<String>>,
    built_in: BTreeMap<String, Vec<Row>>,
    /// How many rules are in front of each of our jumps.
    fronts: BTreeMap<Chain, usize>,
}

impl ForeignChains {
    pub fn declare(&mut self, chain: &str) {
        self.leads_to.entry(chain.into()).or_default();
    }

    pub fn add_rule(&mut self, chain: &str, text: &str, words: Option<&[String]>) {
        let outcome = Outcome::of(text, words);
        let targets = self.leads_to.entry(chain.into()).or_default();
        match &outcome {
            Outcome::Jump(target) | Outcome::Goto(target) => _ = targets.insert(target.clone()),
            Outcome::Unknown => _ = targets.insert("ACCEPT".into()),
            Outcome::Nothing | Outcome::Return => {}
        }
        if matches!(chain, "INPUT" | "FORWARD" | "OUTPUT" | "PREROUTING") {
            let has = |wanted: &str| words.into_iter().flatten().any(|word| word == wanted);
            self.built_in.entry(chain.into()).or_default().push(Row {
                outcome,
                text: format!("-A {chain} {text:.LONGEST_TEXT$}"),
                names_its_object: NAMING.into_iter().any(has) && !has("!"),
            });
        }
    }

    /// Takes the first jump to `entry`. Until [`Self::finish`], any rule in front makes it late.
    pub fn add_jump(&mut self, entry: Chain) -> Hooked {
        let Some(front) = entry.hook().and_then(|hook| self.built_in.get(hook)) else {
            return Hooked::InPlace;
        };
        self.fronts.insert(entry, front.len());
        Hooked::Late { place: 1 }
    }

    /// Only at the table's end is it known what the chains that rules jump to hold.
    pub fn finish(&mut self, family: Family, table: Table, snapshot: &mut Snapshot) {
        for (name, rows) in std::mem::take(&mut self.built_in) {
            let Ok(name) = ChainName::new(&name) else {
                continue;
            };
            let chain = Chain {
                family,
                table,
                name,
            };
            let hooked = snapshot
                .chains
                .get(&chain)
                .map_or(Hooked::No, |it| it.hooked);
            if let Some(count) = self.fronts.remove(&chain) {
                self.judge_front(chain, &rows[..count], snapshot);
            } else if hooked == Hooked::No && chain.hook().is_some() {
                snapshot
                    .hook_positions
                    .insert(chain, self.hook_position(&rows));
            }
        }
    }

    fn judge_front(&self, chain: Chain, front: &[Row], snapshot: &mut Snapshot) {
        let first_passing = self.first_passing(front);
        snapshot.chains.entry(chain).or_default().hooked =
            first_passing.map_or(Hooked::InPlace, |index| Hooked::Late { place: index + 1 });
        let rules = front.iter().enumerate().filter_map(|(index, row)| {
            let stays = first_passing.is_none_or(|first| index < first);
            let text = row.text.clone();
            (!stays || !row.is_neutrons()).then_some(ForeignRule { chain, text, stays })
        });
        snapshot.foreign.extend(rules.take(MOST_REPORTED));
    }

    /// Behind the blocks that head the chain. Any other rule may be meant to close it, and would
    /// cut off all guests.
    fn hook_position(&self, rows: &[Row]) -> HookPosition {
        let harmless = &rows[..self.first_passing(rows).unwrap_or(rows.len())];
        let mut head = harmless.iter();
        let head = head.position(|row| !row.names_its_object && !row.is_neutrons());
        let head = &harmless[..head.unwrap_or(harmless.len())];
        let kept = (head.iter().rposition(|row| row.names_its_object)).map_or(0, |last| last + 1);
        let overtaken = rows[kept..].iter().filter(|row| !row.is_neutrons());
        HookPosition {
            place: kept + 1,
            overtaken: Vec::from_iter(overtaken.take(MOST_REPORTED).map(|row| row.text.clone())),
        }
    }

    fn first_passing(&self, rows: &[Row]) -> Option<usize> {
        let mut harmless = BTreeSet::new();
        rows.iter().position(|row| match &row.outcome {
            Outcome::Nothing => false,
            Outcome::Jump(target) => self.may_accept(target, &mut harmless),
            // In a built-in chain, these leave the packet to its policy.
            Outcome::Goto(_) | Outcome::Return | Outcome::Unknown => true,
        })
    }

    fn may_accept<'a>(&'a self, target: &'a str, seen: &mut BTreeSet<&'a str>) -> bool {
        let mut stack = vec![target];
        while let Some(target) = stack.pop() {
            match self.leads_to.get(target) {
                None => return true,
                Some(next) if seen.insert(target) => stack.extend(next.iter().map(String::as_str)),
                Some(_) => {}
            }
        }
        false
    }
}
