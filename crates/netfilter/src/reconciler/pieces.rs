//! What callers want, filed by the chain or set that it belongs to.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use model::Counts;

use super::counts::{Change, CountsBy};
use super::graph::Node;
use crate::{Chain, Device, Reference, Rule, SetName, Target};

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    /// A chain whose rules have this order.
    Chain(Chain, Box<[Rule]>),
    /// One rule of a chain in which order does not matter, such as an entry chain.
    Rule(Chain, Rule),
    /// Like `Rule`, for a jump that is left out while the chain that it leads to has no rules.
    JumpIfUsed(Chain, Rule),
    Member(SetName, IpNet),
    /// Packets from these two ports of a bridge are tracked in a zone of their own.
    Zone([Device; 2]),
    /// The entry chains' rules for this device stay as they are, with all that they lead to.
    Hold(Device),
    /// The name is a short form of this id. Nothing is written that leads to a name with two ids.
    NameClaim(Reference, [u8; 16]),
}

/// An owner, and the rules that it wants in an ordered chain.
type Version<K> = (K, Box<[Rule]>);

/// The pieces of all owners `K`.
pub(super) struct Pieces<K> {
    /// Sorted, and the first counts.
    ordered: BTreeMap<Chain, Vec<Version<K>>>,
    /// The ordered chains whose owners disagree.
    disputed: BTreeSet<Chain>,
    pub rules: CountsBy<Chain, (Rule, K)>,
    pub jumps_if_used: CountsBy<Chain, (Rule, K)>,
    /// The chains whose rules depend on whether a set overflows, or a jump's chain has rules.
    pub dependents: CountsBy<Node, Chain>,
    pub members: CountsBy<SetName, IpNet>,
    pub zones: Counts<([Device; 2], K)>,
    pub held: Counts<Device>,
    claims: CountsBy<Reference, [u8; 16]>,
    /// The names that are claimed for two ids.
    pub contested: BTreeSet<Reference>,
}

impl<K: Ord + Clone> Pieces<K> {
    pub fn new() -> Self {
        Self {
            ordered: BTreeMap::new(),
            disputed: BTreeSet::new(),
            rules: CountsBy::new(),
            jumps_if_used: CountsBy::new(),
            dependents: CountsBy::new(),
            members: CountsBy::new(),
            zones: Counts::default(),
            held: Counts::default(),
            claims: CountsBy::new(),
            contested: BTreeSet::new(),
        }
    }

    /// Marks the chains and sets that this affects.
    pub fn change(
        &mut self,
        owner: &K,
        piece: &Piece,
        change: Change,
        marked: &mut BTreeSet<Node>,
    ) {
        match piece {
            Piece::Chain(chain, rules) => {
                let was_in_service = self.has_ordered_chains();
                if self.change_ordered(*chain, (owner.clone(), rules.clone()), change) {
                    marked.insert(Node::Chain(*chain));
                }
                if self.has_ordered_chains() != was_in_service {
                    marked.extend(Chain::entries().map(Node::Chain));
                }
            }
            Piece::Rule(chain, rule) => {
                let had_rules = self.has_rules(*chain);
                self.change_dependents(*chain, sets_in(rule), change);
                if (self.rules).change(*chain, (rule.clone(), owner.clone()), change) {
                    marked.insert(Node::Chain(*chain));
                }
                if self.has_rules(*chain) != had_rules {
                    let dependents = self.dependents.get(Node::Chain(*chain));
                    marked.extend(dependents.copied().map(Node::Chain));
                }
            }
            Piece::JumpIfUsed(chain, rule) => {
                self.change_dependents(*chain, rule.references(), change);
                if (self.jumps_if_used).change(*chain, (rule.clone(), owner.clone()), change) {
                    marked.insert(Node::Chain(*chain));
                }
            }
            Piece::Member(set, prefix) => {
                for member in as_members(*prefix) {
                    if self.members.change(*set, member, change) {
                        marked.insert(Node::Set(*set));
                    }
                }
            }
            Piece::Zone(devices) => {
                if change.apply(&mut self.zones, (*devices, owner.clone())) {
                    marked.extend(Chain::of_zones().map(Node::Chain));
                }
            }
            Piece::Hold(device) => {
                if change.apply(&mut self.held, *device) {
                    marked.extend(Chain::entries().map(Node::Chain));
                }
            }
            Piece::NameClaim(name, id) => {
                self.claims.change(*name, *id, change);
                if self.claims.get(*name).count() > 1 {
                    self.contested.insert(*name);
                } else {
                    self.contested.remove(name);
                }
            }
        }
    }

    /// Returns whether that version of the chain came or went.
    fn change_ordered(&mut self, chain: Chain, version: Version<K>, change: Change) -> bool {
        let versions = (self.ordered.entry(chain)).or_insert_with(|| Vec::with_capacity(1));
        let place = versions.binary_search(&version);
        let was_there = place.is_ok();
        match (change, place) {
            (Change::Add, Ok(at) | Err(at)) => versions.insert(at, version.clone()),
            (Change::Remove, Ok(at)) => _ = versions.remove(at),
            (Change::Remove, Err(_)) => {}
        }
        let came_or_went = versions.contains(&version) != was_there;
        if versions.iter().any(|it| it.1 != versions[0].1) {
            self.disputed.insert(chain);
        } else {
            self.disputed.remove(&chain);
        }
        if versions.is_empty() {
            self.ordered.remove(&chain);
        }
        came_or_went
    }

    fn change_dependents(
        &mut self,
        chain: Chain,
        names: impl Iterator<Item = Reference>,
        change: Change,
    ) {
        for name in names {
            (self.dependents).change(Node::named_in(chain, name), chain, change);
        }
    }

    pub fn ordered(&self, chain: Chain) -> Option<&[Rule]> {
        Some(&self.ordered.get(&chain)?.first()?.1)
    }

    /// Whether the firewall is in service: its fixed chains are wanted even with no port.
    pub fn has_ordered_chains(&self) -> bool {
        !self.ordered.is_empty()
    }

    fn has_rules(&self, chain: Chain) -> bool {
        self.rules.get(chain).next().is_some()
    }

    /// Those of a chain's conditional jumps that lead to some rule.
    pub fn used_jumps(&self, chain: Chain) -> impl Iterator<Item = &(Rule, K)> {
        self.jumps_if_used.get(chain).filter(move |(rule, _)| {
            matches!(rule.target(), Target::Jump(name) if self.has_rules(chain.sibling(name)))
        })
    }

    /// The owners that want an ordered chain to be other than its first owner does.
    pub fn overruled(&self) -> impl Iterator<Item = (&K, Chain)> {
        self.disputed.iter().flat_map(move |&chain| {
            let versions = self.ordered.get(&chain).into_iter().flatten();
            let others = versions.filter(move |it| Some(&*it.1) != self.ordered(chain));
            others.map(move |it| (&it.0, chain))
        })
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        let chains = self.ordered.keys().copied();
        let chains = chains
            .chain(self.rules.keys())
            .chain(self.jumps_if_used.keys());
        chains
            .map(Node::Chain)
            .chain(self.members.keys().map(Node::Set))
    }
}

fn sets_in(rule: &Rule) -> impl Iterator<Item = Reference> {
    rule.references()
        .filter(|it| matches!(it, Reference::Set(_)))
}

/// A set cannot hold a prefix of length 0, but it can hold its halves.
fn as_members(prefix: IpNet) -> impl Iterator<Item = IpNet> {
    prefix
        .trunc()
        .subnets(prefix.prefix_len().max(1))
        .into_iter()
        .flatten()
}
