//! A bridged packet's way through the tables.
//!
//! At a rule that cannot be judged the way forks, and both branches are followed. The fate is
//! unknown only if they end differently.

use std::collections::BTreeMap;

use super::conditions::{CtState, Hook, Parts, State, Subject, value_and_mask};
use super::listing::{ListedChain, ListedRule, Listing};
use super::sets::Sets;
use super::{BridgedPacket, CountedRule, Fate, Header, RuleTrace, copies, drops};
use crate::Family;
use crate::syntax::Protocols;

/// In the order that a bridged packet meets them.
pub(crate) const TABLES: [&str; 5] = ["raw", "mangle", "nat", "filter", "security"];
const STATIONS: [(Hook, &str); 8] = [
    (Hook::Prerouting, "raw"),
    (Hook::Prerouting, "mangle"),
    (Hook::Prerouting, "nat"),
    (Hook::Forward, "mangle"),
    (Hook::Forward, "filter"),
    (Hook::Forward, "security"),
    (Hook::Postrouting, "mangle"),
    (Hook::Postrouting, "nat"),
];
/// Targets that hand a packet on to the next rule, and change nothing that is judged here.
const PASSING: &str = "LOG NFLOG ULOG TRACE AUDIT TCPMSS TCPOPTSTRIP CHECKSUM CLASSIFY DSCP TOS \
    ECN TTL HL SECMARK CONNSECMARK IDLETIMER LED RATEEST TEE";

const DEEPEST_JUMP: usize = 64;
const MOST_BRANCHES: usize = 32;
const MOST_STEPS: usize = 256;
/// The text of the rules that are tried for one packet, each time counted anew.
const MOST_WORK: usize = 64 << 20;

/// A rule, and where it stands.
#[derive(Clone, Copy)]
struct Step<'a> {
    listing: &'a Listing,
    table: &'a str,
    chain: &'a str,
    rule: &'a ListedRule,
}

impl Step<'_> {
    fn counted(self) -> CountedRule {
        self.listing.counted(self.table, self.chain, self.rule)
    }

    fn name(self) -> String {
        let CountedRule {
            table, chain, rule, ..
        } = self.counted();
        format!("`{rule}` in chain {chain} of table {table}")
    }
}

#[derive(Clone)]
struct Branch<'a> {
    state: State,
    steps: Vec<Step<'a>>,
    admitted: Option<u64>,
    /// The last rule that this branch took to match, without knowing.
    doubt: Option<Step<'a>>,
}

/// Branches that have come to the same point.
#[derive(Default)]
struct Branches<'a>(Vec<Branch<'a>>);

impl<'a> Branches<'a> {
    /// Two in the same state have the same future, so the surer one stands for both.
    fn add(&mut self, branches: impl IntoIterator<Item = Branch<'a>>) {
        for branch in branches {
            match self.0.iter_mut().find(|it| it.state == branch.state) {
                Some(twin) if branch.doubt.is_none() => *twin = branch,
                Some(_) => {}
                None => self.0.push(branch),
            }
        }
    }
}

/// One family's rules in each backend, and the sets.
pub(crate) struct Walker<'a> {
    pub listings: &'a [Listing],
    pub sets: &'a Sets,
    pub protocols: &'a Protocols,
}

impl Walker<'_> {
    pub fn trace(&self, packet: &BridgedPacket) -> RuleTrace {
        if let Some(flaw) = self.listings.iter().find_map(|it| it.flaw.clone()) {
            return RuleTrace::unknown(flaw);
        }
        let mut walk = Walk {
            walker: self,
            packet,
            hook: Hook::Prerouting,
            accepted: Branches::default(),
            sure_end: None,
            doubtful_ends: BTreeMap::new(),
            work: 0,
        };
        match walk.all_tables() {
            Ok(()) => walk.conclude(),
            Err(TooInvolved) => RuleTrace::unknown("the rules are too involved to follow".into()),
        }
    }
}

struct TooInvolved;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Passes,
    Dropped,
    Unknown,
}

impl Outcome {
    fn of(fate: &Fate) -> Self {
        match fate {
            Fate::Accepted => Self::Passes,
            Fate::Dropped(_) | Fate::DroppedByOther => Self::Dropped,
            Fate::Unknown(_) => Self::Unknown,
        }
    }
}

struct Walk<'a> {
    walker: &'a Walker<'a>,
    packet: &'a BridgedPacket,
    hook: Hook,
    /// By the table at hand.
    accepted: Branches<'a>,
    /// Of the branch on which no doubtful rule matches.
    sure_end: Option<(Branch<'a>, Fate)>,
    /// For each outcome of the others, a rule that leads to it.
    doubtful_ends: BTreeMap<Outcome, Step<'a>>,
    work: usize,
}

impl<'a> Walk<'a> {
    fn all_tables(&mut self) -> Result<(), TooInvolved> {
        let state = State {
            ct: None,
            is_tracked: None,
            mark: Some(0),
            connmark: (!self.packet.is_reply).then_some(0),
            has_changed_sets: false,
        };
        let mut branches = vec![Branch {
            state,
            steps: Vec::new(),
            admitted: None,
            doubt: None,
        }];
        for (hook, table) in STATIONS {
            self.hook = hook;
            for listing in self.walker.listings {
                branches = self.table(listing, table, branches)?;
            }
            for Branch { state, .. } in &mut branches {
                (state.ct).get_or_insert(ct_state(self.packet, state.is_tracked));
            }
        }
        (branches.into_iter()).for_each(|it| self.end(it, Fate::Accepted));
        Ok(())
    }

    fn table(
        &mut self,
        listing: &'a Listing,
        table: &'a str,
        branches: Vec<Branch<'a>>,
    ) -> Result<Vec<Branch<'a>>, TooInvolved> {
        let chain = self.hook.into();
        let Some(rule) = (listing.chain(table, chain)).and_then(|it| it.policy.as_ref()) else {
            return Ok(branches);
        };
        // Only a connection's first packet meets the nat table.
        let meets_it = |it: &Branch<'_>| table != "nat" || it.state.ct == Some(CtState::New);
        let (meeting, others): (Vec<_>, Vec<_>) = branches.into_iter().partition(meets_it);
        self.accepted.add(others);
        let policy = Step {
            listing,
            table,
            chain,
            rule,
        };
        for mut branch in self.chain(policy, meeting, 0)? {
            let accepts = rule.text == "policy ACCEPT";
            // The others' ACCEPT would only lengthen every trace.
            if !accepts || table == "filter" {
                branch.steps.push(policy);
            }
            if accepts {
                self.accepted.add([branch]);
            } else {
                self.end(branch, Fate::DroppedByOther);
            }
        }
        Ok(std::mem::take(&mut self.accepted.0))
    }

    /// Walks the chain of `place`, and gives back the branches that return from it.
    fn chain(
        &mut self,
        place: Step<'a>,
        mut branches: Vec<Branch<'a>>,
        depth: usize,
    ) -> Result<Vec<Branch<'a>>, TooInvolved> {
        let Some(chain) = place.listing.chain(place.table, place.chain) else {
            return Ok(branches);
        };
        let mut returned = Branches::default();
        for rule in &chain.rules {
            self.work += (rule.text.len() + 16) * branches.len();
            let is_long = branches.iter().any(|it| it.steps.len() >= MOST_STEPS);
            if is_long
                || depth > DEEPEST_JUMP
                || branches.len() > MOST_BRANCHES
                || self.work > MOST_WORK
            {
                return Err(TooInvolved);
            }
            if branches.is_empty() {
                break;
            }
            if copies::is_copy(&rule.text) {
                continue;
            }
            let step = Step { rule, ..place };
            let words = shlex::split(&rule.text);
            let words = (words.as_ref()).map(|it| Vec::from_iter(it.iter().map(String::as_str)));
            let parts = words.as_deref().and_then(Parts::of);
            let (mut onward, taken) = self.fork(step, parts.as_ref(), branches);
            if !taken.is_empty() {
                let passed = self.act(step, chain, parts.as_ref(), taken, depth)?;
                if parts.is_some_and(|it| it.is_goto || it.target == ["RETURN"]) {
                    returned.add(passed);
                } else {
                    onward.add(passed);
                }
            }
            branches = onward.0;
        }
        returned.add(branches);
        Ok(returned.0)
    }

    /// The branches on which the rule does not match, and those on which it does.
    fn fork(
        &self,
        step: Step<'a>,
        parts: Option<&Parts<'_>>,
        branches: Vec<Branch<'a>>,
    ) -> (Branches<'a>, Vec<Branch<'a>>) {
        let (mut missed, mut taken) = (Vec::new(), Vec::new());
        for mut branch in branches {
            let subject = Subject {
                packet: self.packet,
                hook: self.hook,
                state: branch.state,
                sets: self.walker.sets,
                protocols: self.walker.protocols,
            };
            match parts.and_then(|parts| subject.fits(parts.matches)) {
                Some(true) => {}
                Some(false) => {
                    missed.push(branch);
                    continue;
                }
                None => {
                    missed.push(branch.clone());
                    branch.doubt = Some(step);
                }
            }
            branch.steps.push(step);
            taken.push(branch);
        }
        (Branches(missed), taken)
    }

    /// Carries out a rule's target, and gives back the branches that stay in the table.
    fn act(
        &mut self,
        step: Step<'a>,
        chain: &ListedChain,
        parts: Option<&Parts<'_>>,
        mut taken: Vec<Branch<'a>>,
        depth: usize,
    ) -> Result<Vec<Branch<'a>>, TooInvolved> {
        let target = parts.map(|it| it.target);
        let chains = step.listing.tables.get(step.table);
        let is_ours = step.listing.rival.is_none() && step.table == "filter";
        let fate = match target {
            Some([]) => return Ok(taken),
            Some(["ACCEPT"]) => {
                self.accepted.add(taken);
                return Ok(Vec::new());
            }
            Some(["RETURN"]) => {
                if is_ours && drops::checks_sources(step.chain) {
                    (taken.iter_mut()).for_each(|it| it.admitted = Some(step.rule.packets));
                }
                return Ok(taken);
            }
            Some(["DROP"] | ["REJECT", ..]) => {
                let (family, protocols) = (step.listing.family, self.walker.protocols);
                let reason = drops::reason(family, step.chain, chain, step.rule, protocols);
                (reason.filter(|_| is_ours)).map_or(Fate::DroppedByOther, Fate::Dropped)
            }
            _ => {
                let target = target.unwrap_or_default();
                if let [name] = target
                    && let Some((next, _)) = chains.and_then(|it| it.get_key_value(*name))
                {
                    if is_ours && drops::checks_sources(next) {
                        taken.iter_mut().for_each(|it| it.admitted = None);
                    } else if let Some(count) =
                        drops::unaddressed(next, step.rule, chain).filter(|_| is_ours)
                    {
                        taken.iter_mut().for_each(|it| it.admitted = Some(count));
                    }
                    return self.chain(
                        Step {
                            chain: next,
                            ..step
                        },
                        taken,
                        depth + 1,
                    );
                }
                if taken.iter_mut().all(|it| change(&mut it.state, target)) {
                    return Ok(taken);
                }
                Fate::Unknown(format!("cannot tell what {} does to it", step.name()))
            }
        };
        (taken.into_iter()).for_each(|it| self.end(it, fate.clone()));
        Ok(Vec::new())
    }

    fn end(&mut self, branch: Branch<'a>, fate: Fate) {
        match branch.doubt {
            Some(doubt) => {
                _ = self
                    .doubtful_ends
                    .entry(Outcome::of(&fate))
                    .or_insert(doubt)
            }
            None => self.sure_end = Some((branch, fate)),
        }
    }

    fn conclude(self) -> RuleTrace {
        let Some((branch, mut fate)) = self.sure_end else {
            return RuleTrace::unknown("no way through the rules is certain".into());
        };
        let outcome = Outcome::of(&fate);
        let other = self.doubtful_ends.iter().find(|it| *it.0 != outcome);
        if let Some((_, doubt)) = other.filter(|_| outcome != Outcome::Unknown) {
            fate = Fate::Unknown(format!("cannot tell whether {} matches it", doubt.name()));
        }
        RuleTrace {
            steps: branch.steps.into_iter().map(Step::counted).collect(),
            fate,
            admitted_from_source: branch.admitted,
        }
    }
}

/// Carries out a target that hands the packet on. False for any other.
fn change(state: &mut State, target: &[&str]) -> bool {
    let xmark = |old: Option<u32>, text| {
        let (value, mask) = value_and_mask(text)?;
        Some(old.or((mask == u32::MAX).then_some(0))? & !mask ^ value)
    };
    match *target {
        ["NOTRACK"] | ["CT", "--notrack", ..] => _ = state.is_tracked.get_or_insert(false),
        ["CT", ..] => _ = state.is_tracked.get_or_insert(true),
        ["MARK", "--set-xmark", text] => state.mark = xmark(state.mark, text),
        ["CONNMARK", "--set-xmark", text] => state.connmark = xmark(state.connmark, text),
        ["CONNMARK", "--save-mark", ..] => state.connmark = None,
        ["CONNMARK", "--restore-mark", ..] if [state.mark, state.connmark] == [Some(0); 2] => {}
        ["MARK" | "HMARK", ..] | ["CONNMARK", "--restore-mark", ..] => state.mark = None,
        ["SET", ..] => state.has_changed_sets = true,
        [name, ..] => return PASSING.split_whitespace().any(|it| it == name),
        [] => return false,
    }
    true
}

fn ct_state(packet: &BridgedPacket, is_tracked: Option<bool>) -> CtState {
    let kind = match packet.header {
        Header::Icmp { kind, .. } => Some(kind),
        Header::Ports { .. } => None,
    };
    match (packet.family(), kind) {
        _ if is_tracked == Some(false) => CtState::Untracked,
        // Neighbour discovery and MLD.
        (Family::V6, Some(130..=136 | 143)) => CtState::Untracked,
        _ if packet.is_reply => CtState::Established,
        // In ICMP, only a request opens a connection.
        (_, None) | (Family::V4, Some(8 | 13 | 15 | 17)) | (Family::V6, Some(128 | 139)) => {
            CtState::New
        }
        _ => CtState::Invalid,
    }
}
