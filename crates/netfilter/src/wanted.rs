//! What callers want, and the edits that lead there.
//!
//! Only what the entry chains lead to is written, and what nothing leads to any more is deleted.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use crate::rule::Reference;
use crate::snapshot::{Found, Hooked};
use crate::zones::Zones;
use crate::{Chain, Device, Edit, Family, Match, Rule, SetName, Snapshot, Table, Target};

/// The default size of an IP set, and the only one that the stock agent can take over.
const MOST_MEMBERS: usize = 65_536;
/// iptables searches a chain for each rule to delete, and for more it is quicker to write it anew.
const MOST_DELETIONS: usize = 12;
static NO_MEMBERS: BTreeSet<IpNet> = BTreeSet::new();

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    /// A chain whose rules have this order.
    Chain(Chain, Box<[Rule]>),
    /// One rule of a chain in which order does not matter, such as an entry chain.
    Rule(Chain, Rule),
    /// Like `Rule`, for a jump that is left out while the chain that it leads to has no rules.
    Detour(Chain, Rule),
    Member(SetName, IpNet),
    /// Packets from these two ports of a bridge are tracked in a zone of their own.
    Zone([Device; 2]),
    /// The entry chains' rules for this device stay as they are, with all that they lead to.
    Hold(Device),
    /// The name is a short form of this id. Nothing is written that leads to a name with two ids.
    Claim(Reference, [u8; 16]),
}

#[derive(Debug, Default, PartialEq)]
pub struct Diff {
    /// What is named comes before what names it, so the first few can be made without the rest.
    pub changes: Vec<Edit>,
    /// Deletions that no packet notices. Meaningful only once there are no changes.
    pub garbage: Vec<Edit>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    Chain(Chain),
    Set(SetName),
}

impl Node {
    fn named_in(chain: Chain, reference: Reference) -> Self {
        match reference {
            Reference::Chain(name) => Self::Chain(chain.sibling(name)),
            Reference::Set(set) => Self::Set(set),
        }
    }
}

/// The pieces of all owners `K`, beside what the kernel holds.
pub struct Wanted<'a, K> {
    snapshot: &'a Snapshot,
    ordered: BTreeMap<Chain, &'a [Rule]>,
    unordered: BTreeMap<Chain, BTreeMap<Cow<'a, Rule>, &'a K>>,
    members: BTreeMap<SetName, BTreeSet<IpNet>>,
    held: BTreeSet<Device>,
    /// Owners whose pieces clash with another's, and why. Nothing is to be written for them.
    pub clashes: BTreeMap<&'a K, String>,
}

impl<'a, K: Ord> Wanted<'a, K> {
    pub fn new(
        pieces: impl IntoIterator<Item = (&'a K, &'a Piece)>,
        snapshot: &'a Snapshot,
    ) -> Self {
        let mut wanted = Self {
            snapshot,
            ordered: BTreeMap::new(),
            unordered: BTreeMap::new(),
            members: BTreeMap::new(),
            held: BTreeSet::new(),
            clashes: BTreeMap::new(),
        };
        let mut zones = Zones::read(snapshot);
        let (mut claims, mut contested) = (BTreeMap::new(), BTreeSet::new());
        let mut detours = Vec::new();
        for (owner, piece) in pieces {
            match piece {
                Piece::Chain(chain, rules) => {
                    if *wanted.ordered.entry(*chain).or_insert(rules) != &**rules {
                        let reason = format!("another has the name of its {chain}");
                        wanted.clashes.insert(owner, reason);
                    }
                }
                Piece::Rule(chain, rule) => wanted.add(*chain, Cow::Borrowed(rule), owner),
                Piece::Detour(chain, rule) => detours.push((*chain, rule, owner)),
                Piece::Member(set, prefix) => wanted
                    .members
                    .entry(*set)
                    .or_default()
                    .extend(as_members(*prefix)),
                Piece::Zone(devices) => match zones.assign(devices[0]) {
                    Some(zone) => wanted.add_zone(devices, zone, owner),
                    None => {
                        _ = (wanted.clashes).insert(owner, "all conntrack zones are in use".into())
                    }
                },
                Piece::Hold(device) => _ = wanted.held.insert(*device),
                Piece::Claim(name, id) => {
                    if *claims.entry(*name).or_insert(id) != id {
                        contested.insert(*name);
                    }
                }
            }
        }
        for (chain, rule, owner) in detours {
            if let Target::Jump(name) = rule.target()
                && wanted.unordered.contains_key(&chain.sibling(name))
            {
                wanted.add(chain, Cow::Borrowed(rule), owner);
            }
        }
        for set in Vec::from_iter(wanted.members.keys().copied()) {
            wanted.spill(set);
        }
        contested.into_iter().for_each(|name| wanted.contest(name));
        wanted
    }

    /// Puts the members that a set has no room for in a second one, and repeats its rules for that.
    /// No member moves between the two, since it would be left out for a moment.
    fn spill(&mut self, set: SetName) {
        let (Some(overflow), Some(members)) = (set.overflow(), self.members.get_mut(&set)) else {
            return;
        };
        let found = |set| self.snapshot.sets.get(&set).unwrap_or(&NO_MEMBERS);
        let (present, spilled) = (found(set), found(overflow));
        // Members are added before others are removed.
        let mut room = 0..MOST_MEMBERS.saturating_sub(present.len());
        if spilled.is_empty() && members.len() <= room.len() {
            return;
        }
        let rest = BTreeSet::from_iter(members.extract_if(.., |member| {
            !present.contains(member) && (spilled.contains(member) || room.next().is_none())
        }));
        if rest.is_empty() {
            return;
        }
        self.members.insert(overflow, rest);
        for rules in self.unordered.values_mut() {
            let twins = Vec::from_iter(rules.iter().filter_map(|(rule, &owner)| {
                Some((Cow::Owned(rule.with_set(set, overflow)?), owner))
            }));
            rules.extend(twins);
        }
    }

    /// What has the name would hold the rules or members of two groups, so no port may use it.
    fn contest(&mut self, name: Reference) {
        let text = match name {
            Reference::Chain(chain) => format!("chain {chain}"),
            Reference::Set(set) => format!("IP set {}", set.as_str()),
        };
        let reason = format!("two groups whose ids start alike would share {text}: replace one");
        for (&chain, rules) in self.unordered.iter().filter(|it| it.0.hook().is_some()) {
            for (rule, &owner) in rules {
                if self
                    .reach(chain, rule)
                    .contains(&Node::named_in(chain, name))
                {
                    self.clashes.insert(owner, reason.clone());
                }
            }
        }
    }

    /// All that a rule of `chain` leads to.
    fn reach(&self, chain: Chain, rule: &Rule) -> Vec<Node> {
        let named = rule.references().map(|name| Node::named_in(chain, name));
        depth_first(named, |chain| self.named_by(chain))
    }

    fn add(&mut self, chain: Chain, rule: Cow<'a, Rule>, owner: &'a K) {
        if chain.family == Family::V4 || !self.snapshot.without_ipv6 {
            self.unordered.entry(chain).or_default().insert(rule, owner);
        }
    }

    fn add_zone(&mut self, devices: &[Device], zone: u16, owner: &'a K) {
        for family in Family::ALL {
            for &device in devices {
                let rule = Rule::new([Match::From(device)], Target::Zone(zone));
                self.add(
                    Chain::prerouting(family, Table::Raw),
                    Cow::Owned(rule),
                    owner,
                );
            }
        }
    }

    pub fn diff(&self) -> Diff {
        let known = self.unordered.keys().chain(self.snapshot.chains.keys());
        let entries: BTreeSet<_> = known
            .filter(|chain| chain.hook().is_some())
            .copied()
            .collect();
        let mut roots: Vec<_> = entries.into_iter().collect();
        // IPv4's FORWARD goes last: once a device is there, all that it needs is in.
        roots.sort_by_key(|chain| *chain == Chain::forward(Family::V4));
        let nodes = depth_first(roots.into_iter().map(Node::Chain), |chain| {
            self.named_by(chain)
        });

        let (mut fills, mut changes) = (Vec::new(), Vec::new());
        for node in nodes {
            match node {
                Node::Set(set) => fills.extend(self.diff_set(set)),
                Node::Chain(chain) if chain.hook().is_some() => {
                    self.diff_entry(chain, &mut changes)
                }
                Node::Chain(chain) => {
                    changes.extend(self.diff_chain(chain, self.rules_of(chain).collect()))
                }
            }
        }
        fills.append(&mut changes);
        Diff {
            garbage: if fills.is_empty() {
                self.garbage()
            } else {
                Vec::new()
            },
            changes: fills,
        }
    }

    /// The owners of the entry rules that depend on one of these changes.
    pub fn concerned(&self, changes: &[Edit]) -> BTreeSet<&'a K> {
        let (mut changed, mut unhooked) = (BTreeSet::new(), BTreeSet::new());
        for edit in changes {
            match edit {
                Edit::Fill { set, .. } => _ = changed.insert(Node::Set(*set)),
                Edit::Write(chain, _) | Edit::Amend { chain, .. } => {
                    _ = changed.insert(Node::Chain(*chain))
                }
                Edit::Hook(chain, _) => _ = unhooked.insert(*chain),
                Edit::Rehook(..) | Edit::Unhook(_) | Edit::Delete(_) | Edit::Destroy(_) => {}
            }
        }
        let mut owners = BTreeSet::new();
        for (chain, rules) in self
            .unordered
            .iter()
            .filter(|(chain, _)| chain.hook().is_some())
        {
            let present: BTreeSet<_> = self
                .snapshot
                .chains
                .get(chain)
                .iter()
                .flat_map(|found| &found.rules)
                .collect();
            for (rule, &owner) in rules {
                if unhooked.contains(chain)
                    || (changed.contains(&Node::Chain(*chain)) && !present.contains(&**rule))
                    || self
                        .reach(*chain, rule)
                        .iter()
                        .any(|node| changed.contains(node))
                {
                    owners.insert(owner);
                }
            }
        }
        owners
    }

    fn rules_of(&self, chain: Chain) -> impl Iterator<Item = &Rule> {
        let ordered = self.ordered.get(&chain).copied().unwrap_or_default();
        let unordered = self
            .unordered
            .get(&chain)
            .into_iter()
            .flat_map(BTreeMap::keys);
        ordered.iter().chain(unordered.map(|rule| &**rule))
    }

    fn named_by(&self, chain: Chain) -> Vec<Reference> {
        self.rules_of(chain).flat_map(Rule::references).collect()
    }

    fn diff_set(&self, set: SetName) -> Option<Edit> {
        let (wanted, found) = (
            self.members.get(&set).unwrap_or(&NO_MEMBERS),
            self.snapshot.sets.get(&set),
        );
        (found != Some(wanted)).then(|| Edit::Fill {
            set,
            add: wanted
                .difference(found.unwrap_or(&NO_MEMBERS))
                .copied()
                .collect(),
            remove: found
                .unwrap_or(&NO_MEMBERS)
                .difference(wanted)
                .copied()
                .collect(),
        })
    }

    fn diff_entry(&self, chain: Chain, changes: &mut Vec<Edit>) {
        let found = self.snapshot.chains.get(&chain);
        let is_held = |rule: &&Rule| {
            rule.device()
                .is_some_and(|device| self.held.contains(&device))
        };
        let held = found.iter().flat_map(|found| &found.rules).filter(is_held);
        let rules: Vec<_> = held.chain(self.rules_of(chain)).collect();
        let hooked = found.map_or(Hooked::No, |found| found.hooked);
        let in_use = !rules.is_empty();
        changes.extend(self.diff_chain(chain, rules));
        match hooked {
            Hooked::No if in_use => {
                let vacancy = self.snapshot.vacancies.get(&chain);
                changes.push(Edit::Hook(chain, vacancy.map_or(1, |it| it.place)))
            }
            Hooked::Late { place } if in_use => changes.push(Edit::Rehook(chain, place)),
            _ => {}
        }
    }

    fn diff_chain(&self, chain: Chain, rules: Vec<&Rule>) -> Option<Edit> {
        let write = || Some(Edit::Write(chain, rules.iter().copied().cloned().collect()));
        let Some(found) = self
            .snapshot
            .chains
            .get(&chain)
            .filter(|found| found.unread.is_none())
        else {
            return write();
        };
        if rules.iter().copied().eq(&found.rules) {
            return None;
        }
        let (wanted, present) = (
            BTreeSet::from_iter(rules.iter().copied()),
            BTreeSet::from_iter(&found.rules),
        );
        let has_duplicates = present.len() != found.rules.len();
        if self.ordered.contains_key(&chain)
            || has_duplicates
            || present.difference(&wanted).count() > MOST_DELETIONS
            || (found.inexact && wanted != present)
        {
            return write();
        }
        (wanted != present).then(|| Edit::Amend {
            chain,
            add: wanted.difference(&present).copied().cloned().collect(),
            remove: present.difference(&wanted).copied().cloned().collect(),
        })
    }

    /// Sets go only after the chains have: the kernel lets go of them a moment later.
    fn garbage(&self) -> Vec<Edit> {
        let Snapshot {
            chains,
            sets,
            pinned,
            ..
        } = self.snapshot;
        // A jump that is made anew goes first, and would overtake a block that it stood behind.
        let is_in_service = !self.ordered.is_empty();
        let keeps_place = |chain: &Chain| {
            let mut front = self.snapshot.foreign.iter();
            is_in_service && front.any(|rule| rule.chain == *chain && rule.stays)
        };
        let entries = chains.iter().filter(|(chain, found)| {
            chain.hook().is_some() && (!found.rules.is_empty() || keeps_place(chain))
        });
        let pinned = pinned
            .iter()
            .map(|&(family, table, reference)| match reference {
                Reference::Chain(name) => Node::Chain(Chain {
                    family,
                    table,
                    name,
                }),
                Reference::Set(set) => Node::Set(set),
            });
        let roots = entries.map(|(chain, _)| Node::Chain(*chain)).chain(pinned);
        let named_by = |chain| {
            chains
                .get(&chain)
                .into_iter()
                .flat_map(Found::references)
                .collect()
        };
        let live = BTreeSet::from_iter(depth_first(roots, named_by));

        let mut garbage = Vec::new();
        for (&chain, found) in chains
            .iter()
            .filter(|(chain, _)| !live.contains(&Node::Chain(**chain)))
        {
            garbage.extend((found.hooked != Hooked::No).then_some(Edit::Unhook(chain)));
            garbage.push(Edit::Delete(chain));
        }
        if garbage.is_empty() {
            garbage.extend(
                sets.keys()
                    .filter(|set| !live.contains(&Node::Set(**set)))
                    .copied()
                    .map(Edit::Destroy),
            );
        }
        garbage
    }
}

/// All that `roots` lead to, each once, and after all that it leads to itself.
fn depth_first(
    roots: impl Iterator<Item = Node>,
    named_by: impl Fn(Chain) -> Vec<Reference>,
) -> Vec<Node> {
    let (mut order, mut seen) = (Vec::new(), BTreeSet::new());
    for root in roots {
        let mut stack = vec![(root, false)];
        while let Some((node, finished)) = stack.pop() {
            if finished {
                order.push(node);
            } else if seen.insert(node) {
                stack.push((node, true));
                if let Node::Chain(chain) = node {
                    stack.extend(
                        named_by(chain)
                            .into_iter()
                            .map(|reference| (Node::named_in(chain, reference), false)),
                    );
                }
            }
        }
    }
    order
}

/// A set cannot hold a prefix of length 0, but it can hold its halves.
fn as_members(prefix: IpNet) -> impl Iterator<Item = IpNet> {
    prefix
        .trunc()
        .subnets(prefix.prefix_len().max(1))
        .into_iter()
        .flatten()
}

#[cfg(test)]
mod tests;
