//! The chains and sets in the kernel that nothing there leads to.

use std::collections::BTreeSet;

use super::graph::{Graph, Node};
use crate::snapshot::{Hooked, InstalledChain};
use crate::{Chain, Edit, Snapshot};

#[derive(Default)]
pub(super) struct Garbage {
    graph: Graph,
    /// What other programs' rules name.
    pinned: BTreeSet<Node>,
    unreached: BTreeSet<Node>,
}

impl Garbage {
    /// It knows of a chain or set only after [`Self::update`].
    pub fn new(snapshot: &Snapshot) -> Self {
        let pinned = (snapshot.pinned.iter())
            .map(|&(family, table, name)| Node::named_in(Chain::prerouting(family, table), name));
        Self {
            pinned: pinned.collect(),
            ..Self::default()
        }
    }

    pub fn update(&mut self, node: Node, snapshot: &Snapshot, is_in_service: bool) {
        let mut is_root = self.pinned.contains(&node);
        let mut names = Vec::new();
        if let Node::Chain(chain) = node
            && let Some(found) = snapshot.chains.get(&chain)
        {
            is_root |= is_needed_entry(chain, found, snapshot, is_in_service);
            names.extend(found.references());
        }
        for node in self
            .graph
            .update(node, is_root, names)
            .into_iter()
            .chain([node])
        {
            let exists = match node {
                Node::Chain(chain) => snapshot.chains.contains_key(&chain),
                Node::Set(set) => snapshot.sets.contains_key(&set),
            };
            if exists && !self.graph.reaches(node) {
                self.unreached.insert(node);
            } else {
                self.unreached.remove(&node);
            }
        }
    }

    /// Sets go only after the chains have: the kernel lets go of them a moment later.
    pub fn edits(&self, snapshot: &Snapshot) -> Vec<Edit> {
        let (mut chains, mut sets) = (Vec::new(), Vec::new());
        for &node in &self.unreached {
            match node {
                Node::Chain(chain) => {
                    if (snapshot.chains.get(&chain)).is_some_and(|it| it.hooked != Hooked::No) {
                        chains.push(Edit::Unhook(chain));
                    }
                    chains.push(Edit::Delete(chain));
                }
                Node::Set(set) => sets.push(Edit::Destroy(set)),
            }
        }
        if chains.is_empty() { sets } else { chains }
    }
}

fn is_needed_entry(
    chain: Chain,
    found: &InstalledChain,
    snapshot: &Snapshot,
    is_in_service: bool,
) -> bool {
    // A jump that is made anew goes first, and would overtake a block that it stood behind.
    let is_behind_block =
        || (snapshot.foreign.iter()).any(|rule| rule.chain == chain && rule.stays);
    chain.hook().is_some() && (!found.rules.is_empty() || (is_in_service && is_behind_block()))
}
