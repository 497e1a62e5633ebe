//! Which chains and sets are reached from some roots, kept current as chains change.
//!
//! It counts references, which is enough because the kernel refuses a loop of chains.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Chain, Reference, SetName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Node {
    Chain(Chain),
    Set(SetName),
}

impl Node {
    pub fn named_in(chain: Chain, reference: Reference) -> Self {
        match reference {
            Reference::Chain(name) => Self::Chain(chain.sibling(name)),
            Reference::Set(set) => Self::Set(set),
        }
    }
}

/// A node, and a reached chain that names it. A root has a link without a chain.
type Link = (Node, Option<Chain>);

#[derive(Default)]
pub(super) struct Graph {
    /// What each chain names, in the order of its rules.
    children: BTreeMap<Chain, Box<[Node]>>,
    links: BTreeSet<Link>,
}

impl Graph {
    pub fn reaches(&self, node: Node) -> bool {
        self.parents(node).next().is_some()
    }

    pub fn reached(&self) -> impl Iterator<Item = Node> {
        self.links.iter().map(|link| link.0)
    }

    /// Returns the nodes that may have come into reach or gone out of it.
    pub fn update(&mut self, node: Node, is_root: bool, names: Vec<Reference>) -> Vec<Node> {
        let mut flipped = Vec::new();
        if let Node::Chain(chain) = node {
            let new = Box::from_iter(names.into_iter().map(|it| Node::named_in(chain, it)));
            let named = BTreeSet::from_iter(new.iter().copied());
            let old = if new.is_empty() {
                self.children.remove(&chain)
            } else {
                self.children.insert(chain, new)
            };
            if self.reaches(node) {
                let old = BTreeSet::from_iter(old.unwrap_or_default());
                // Additions go first, so that what is only named another way stays in reach.
                for &child in named.difference(&old) {
                    self.set_link((child, Some(chain)), true, &mut flipped);
                }
                for &child in old.difference(&named) {
                    self.set_link((child, Some(chain)), false, &mut flipped);
                }
            }
        }
        self.set_link((node, None), is_root, &mut flipped);
        flipped
    }

    fn set_link(&mut self, link: Link, is_linked: bool, flipped: &mut Vec<Node>) {
        let mut links = vec![link];
        while let Some(link @ (node, _)) = links.pop() {
            let was_reached = self.reaches(node);
            if is_linked {
                self.links.insert(link);
            } else {
                self.links.remove(&link);
            }
            if self.reaches(node) != was_reached {
                flipped.push(node);
                if let Node::Chain(chain) = node {
                    links.extend(self.children(node).map(|child| (child, Some(chain))));
                }
            }
        }
    }

    /// These nodes, and the reached chains that lead to them.
    pub fn with_ancestors(&self, mut nodes: Vec<Node>) -> BTreeSet<Node> {
        let mut seen = BTreeSet::new();
        while let Some(node) = nodes.pop() {
            if seen.insert(node) {
                nodes.extend(self.parents(node).flatten().map(Node::Chain));
            }
        }
        seen
    }

    /// All that `starts` lead to, each once, and after all that it leads to itself.
    pub fn depth_first(&self, starts: impl IntoIterator<Item = Node>) -> Vec<Node> {
        let (mut order, mut seen) = (Vec::new(), BTreeSet::new());
        for start in starts {
            let mut stack = vec![(start, false)];
            while let Some((node, finished)) = stack.pop() {
                if finished {
                    order.push(node);
                } else if seen.insert(node) {
                    stack.push((node, true));
                    stack.extend(self.children(node).map(|child| (child, false)));
                }
            }
        }
        order
    }

    fn children(&self, node: Node) -> impl Iterator<Item = Node> {
        let children = match node {
            Node::Chain(chain) => self.children.get(&chain),
            Node::Set(_) => None,
        };
        children.into_iter().flatten().copied()
    }

    fn parents(&self, node: Node) -> impl Iterator<Item = Option<Chain>> {
        let links = self.links.range((node, None)..);
        links.take_while(move |it| it.0 == node).map(|it| it.1)
    }
}
