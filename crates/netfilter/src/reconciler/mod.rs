//! What callers want, what the kernel holds, and the edits that lead from one to the other.
//!
//! Only what the entry chains lead to is written, and what nothing leads to any more is deleted.
//! A change marks the chains and sets that it touches, and only those are looked at again.

mod compare;
mod counts;
mod garbage;
mod graph;
mod pieces;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};

use self::counts::Change;
use self::garbage::Garbage;
use self::graph::{Graph, Node};
pub use self::pieces::Piece;
use self::wanted::Wanted;
use crate::{Chain, Device, Edit, Family, Reference, Rule, Snapshot};

#[derive(Debug, Default, PartialEq)]
pub struct Diff {
    /// What is named comes before what names it, so the first few can be made without the rest.
    pub changes: Vec<Edit>,
    /// Deletions that no packet notices. Meaningful only once there are no changes.
    pub garbage: Vec<Edit>,
}

/// The pieces of all owners `K`, beside what the kernel holds.
pub struct Reconciler<K> {
    wanted: Wanted<K>,
    snapshot: Snapshot,
    /// What the wanted entry chains lead to.
    graph: Graph,
    garbage: Garbage,
    /// What has changed, on either side, since the last [`Self::refresh`].
    marked: BTreeSet<Node>,
    /// What may differ between the two sides.
    unsettled: BTreeSet<Node>,
    /// As the caller last heard.
    guarded: BTreeMap<Device, bool>,
    guarded_is_stale: bool,
}

impl<K: Ord + Clone> Default for Reconciler<K> {
    fn default() -> Self {
        Self {
            wanted: Wanted::new(),
            snapshot: Snapshot::default(),
            graph: Graph::default(),
            garbage: Garbage::default(),
            marked: BTreeSet::new(),
            unsettled: BTreeSet::new(),
            guarded: BTreeMap::new(),
            guarded_is_stale: false,
        }
    }
}

impl<K: Ord + Clone> Reconciler<K> {
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// `old` must be what the owner had.
    pub fn replace(&mut self, owner: &K, old: &[Piece], new: &[Piece]) {
        // Additions go first, so that a piece in both never goes, and marks nothing.
        for (pieces, change) in [(new, Change::Add), (old, Change::Remove)] {
            for piece in pieces {
                (self.wanted.pieces).change(owner, piece, change, &mut self.marked);
            }
        }
    }

    /// Takes in an edit that was made.
    pub fn record(&mut self, edit: Edit) {
        let node = subject(&edit);
        self.guarded_is_stale |= node == Node::Chain(Chain::forward(Family::V4));
        self.marked.insert(node);
        self.snapshot.record(edit);
    }

    /// Call first with each read. It learns the zones that a flush lost, and tells which are free,
    /// which is no drift but decides a new port's rules.
    pub fn merge_zones(&mut self, found: &mut Snapshot) {
        found.inherit_zones(&self.snapshot);
        self.snapshot.occupied.clone_from(&found.occupied);
        self.snapshot.lost_zones.clone_from(&found.lost_zones);
        self.marked.extend(Chain::of_zones().map(Node::Chain));
    }

    /// Takes in a read. One that shows anything new marks everything.
    pub fn set_snapshot(&mut self, found: Snapshot) {
        if found == self.snapshot {
            return;
        }
        let chains = found.chains.keys().copied().chain(Chain::entries());
        self.marked.extend(chains.map(Node::Chain));
        self.marked
            .extend(found.sets.keys().copied().map(Node::Set));
        self.marked.extend(self.wanted.pieces.nodes());
        self.marked.extend(self.graph.reached());
        self.garbage = Garbage::new(&found);
        self.guarded_is_stale = true;
        self.snapshot = found;
    }

    /// The changes that a read would call for, beyond those that are due anyway.
    pub fn repairs(&mut self, found: &Snapshot) -> Vec<Edit> {
        if *found == self.snapshot {
            return Vec::new();
        }
        let due_anyway = self.diff().changes;
        let expected = self.snapshot.clone();
        self.set_snapshot(found.clone());
        let mut repairs = self.diff().changes;
        self.set_snapshot(expected);
        repairs.retain(|edit| !due_anyway.contains(edit));
        repairs
    }

    pub fn diff(&mut self) -> Diff {
        self.refresh();
        let mut edits = BTreeMap::new();
        for &node in self.unsettled.iter().filter(|&&it| self.graph.reaches(it)) {
            edits.insert(node, compare::edits(node, &self.wanted, &self.snapshot));
        }
        edits.retain(|_, edits| !edits.is_empty());
        self.unsettled = edits.keys().copied().collect();
        if edits.is_empty() {
            return Diff {
                changes: Vec::new(),
                garbage: self.garbage.edits(&self.snapshot),
            };
        }

        // Sets go first, and IPv4's FORWARD last: once a device is there, all that it needs is in.
        let stage = |node: &Node| match node {
            Node::Set(_) => 0,
            Node::Chain(chain) if *chain != Chain::forward(Family::V4) => 1,
            Node::Chain(_) => 2,
        };
        let mut starts = Vec::from_iter(edits.keys().copied());
        starts.sort_by_key(|node| (!is_entry(*node), stage(node)));
        let mut order = self.graph.depth_first(starts);
        order.sort_by_key(stage);
        let changes = order.iter().filter_map(|node| edits.remove(node));
        Diff {
            changes: changes.flatten().collect(),
            garbage: Vec::new(),
        }
    }

    /// The owners of the entry rules that depend on one of these changes.
    pub fn concerned(&mut self, changes: &[Edit]) -> BTreeSet<K> {
        self.refresh();
        let (mut owners, mut changed) = (BTreeSet::new(), Vec::new());
        for edit in changes {
            match *edit {
                Edit::Hook(entry, _) => owners.extend(self.owners_in(entry, |_| true)),
                Edit::Write(chain, _) | Edit::Amend { chain, .. } if chain.hook().is_some() => {
                    let present = BTreeSet::from_iter(self.snapshot.rules(chain));
                    owners.extend(self.owners_in(chain, |rule| !present.contains(rule)));
                }
                Edit::Fill { .. } | Edit::Write(..) | Edit::Amend { .. } => {
                    changed.push(subject(edit))
                }
                Edit::Rehook(..) | Edit::Unhook(_) | Edit::Delete(_) | Edit::Destroy(_) => {}
            }
        }
        owners.extend(self.owners_leading_to(changed));
        owners
    }

    /// Owners whose pieces clash with another's, and why. Nothing is to be written for them.
    pub fn clashes(&mut self) -> BTreeMap<K, String> {
        self.refresh();
        let mut clashes = BTreeMap::new();
        for (owner, chain) in self.wanted.pieces.overruled() {
            clashes.insert(
                owner.clone(),
                format!("another has the name of its {chain}"),
            );
        }
        for owner in &self.wanted.without_zone {
            clashes.insert(owner.clone(), "all conntrack zones are in use".into());
        }
        // What has such a name would hold the rules or members of two groups, so no port may use it.
        for &name in &self.wanted.pieces.contested {
            let text = match name {
                Reference::Chain(chain) => format!("chain {chain}"),
                Reference::Set(set) => format!("IP set {}", set.as_str()),
            };
            let reason =
                format!("two groups whose ids start alike would share {text}: replace one");
            let in_each_table = Chain::entries().map(|entry| Node::named_in(entry, name));
            for owner in self.owners_leading_to(in_each_table.collect()) {
                clashes.insert(owner, reason.clone());
            }
        }
        clashes
    }

    /// How [`Snapshot::guarded`] has changed since the last call.
    pub fn take_guarded_changes(&mut self) -> BTreeMap<Device, Option<bool>> {
        if !std::mem::take(&mut self.guarded_is_stale) {
            return BTreeMap::new();
        }
        let before = std::mem::replace(&mut self.guarded, self.snapshot.guarded());
        let devices = before.keys().chain(self.guarded.keys());
        let changed = devices.filter(|it| before.get(it) != self.guarded.get(it));
        changed
            .map(|it| (*it, self.guarded.get(it).copied()))
            .collect()
    }

    /// Brings the zones, the overflows and both graphs up to date with what is marked.
    fn refresh(&mut self) {
        let mut marked = std::mem::take(&mut self.marked);
        let zone_chains = Chain::of_zones().map(Node::Chain);
        if zone_chains.iter().any(|chain| marked.contains(chain)) {
            self.wanted.assign_zones(&mut self.snapshot);
            marked.extend(zone_chains);
        }
        let sets = BTreeSet::from_iter(marked.iter().filter_map(|node| match node {
            Node::Set(set) => Some(set.without_overflow()),
            Node::Chain(_) => None,
        }));
        for set in sets {
            let Some(overflow) = set.overflow() else {
                continue;
            };
            marked.extend([set, overflow].map(Node::Set));
            if self.wanted.spill(set, overflow, &self.snapshot) {
                let dependents = self.wanted.pieces.dependents.get(Node::Set(set));
                marked.extend(dependents.copied().map(Node::Chain));
            }
        }

        let is_in_service = self.wanted.pieces.has_ordered_chains();
        for node in marked {
            let mut names = Vec::new();
            if let Node::Chain(chain) = node {
                let rules = self.wanted.rules(chain, &self.snapshot);
                names.extend(rules.iter().flat_map(|rule| rule.references()));
            }
            self.unsettled.insert(node);
            (self.unsettled).extend(self.graph.update(node, is_entry(node), names));
            self.garbage.update(node, &self.snapshot, is_in_service);
        }
    }

    /// The owners of the entry rules that lead to one of these nodes.
    fn owners_leading_to(&self, nodes: Vec<Node>) -> Vec<K> {
        let leading = self.graph.with_ancestors(nodes);
        let entries = Chain::entries().filter(|&it| leading.contains(&Node::Chain(it)));
        let owners = entries.flat_map(|entry| {
            let leads = |name| leading.contains(&Node::named_in(entry, name));
            self.owners_in(entry, |rule| rule.references().any(leads))
        });
        owners.collect()
    }

    fn owners_in(&self, chain: Chain, picks: impl Fn(&Rule) -> bool) -> Vec<K> {
        let rules = self.wanted.unordered(chain, &self.snapshot).into_iter();
        Vec::from_iter(rules.filter(|it| picks(&it.0)).map(|it| it.1.clone()))
    }
}

fn is_entry(node: Node) -> bool {
    matches!(node, Node::Chain(chain) if chain.hook().is_some())
}

fn subject(edit: &Edit) -> Node {
    match *edit {
        Edit::Fill { set, .. } | Edit::Destroy(set) => Node::Set(set),
        Edit::Write(chain, _)
        | Edit::Amend { chain, .. }
        | Edit::Hook(chain, _)
        | Edit::Rehook(chain, _)
        | Edit::Unhook(chain)
        | Edit::Delete(chain) => Node::Chain(chain),
    }
}

#[cfg(test)]
mod tests;
