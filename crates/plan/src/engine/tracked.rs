//! State that knows when it changes. A plan reads it through a `View`, and is made again then.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use model::Counts;

use crate::{Owner, PortName};

/// A part of the facts that a plan can depend on. It is a hash, so that a new kind of fact needs no
/// variant here. If two collide, an owner is only planned once more than it had to be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Topic(u64);

impl Topic {
    /// The entry `key` of some state of type `T`.
    pub fn of<T: 'static>(key: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (TypeId::of::<T>(), key).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// What must be planned again: these owners, and those that read these topics.
#[derive(Default)]
pub(crate) struct Stale {
    pub owners: BTreeSet<Owner>,
    pub topics: BTreeSet<Topic>,
}

/// A map in which each entry is a topic.
pub(crate) struct Tracked<K, V>(BTreeMap<K, V>);

impl<K, V> Default for Tracked<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Hash + 'static, V: PartialEq + 'static> Tracked<K, V> {
    /// Returns whether that changed anything.
    pub fn set(&mut self, key: K, value: Option<V>, stale: &mut Stale) -> bool {
        if self.0.get(&key) == value.as_ref() {
            return false;
        }
        stale.topics.insert(Topic::of::<Self>(&key));
        replace(&mut self.0, key, value);
        true
    }

    /// A plan that reads this is not made again when it changes.
    pub fn untracked(&self) -> &BTreeMap<K, V> {
        &self.0
    }
}

/// What ports ask of the plans of other owners. All that is asked under one key is a topic.
pub(crate) struct Demands<K, V = ()> {
    by_port: BTreeMap<PortName, Vec<(K, V)>>,
    by_key: BTreeMap<K, Counts<V>>,
}

impl<K, V> Default for Demands<K, V> {
    fn default() -> Self {
        Self {
            by_port: BTreeMap::new(),
            by_key: BTreeMap::new(),
        }
    }
}

impl<K: Ord + Hash + Copy + 'static, V: Ord + Clone + 'static> Demands<K, V> {
    /// Replaces what `port` asks. Returns the keys under which a demand began or ended.
    pub fn set(
        &mut self,
        port: &PortName,
        demands: impl IntoIterator<Item = (K, V)>,
        stale: &mut Stale,
    ) -> Vec<K> {
        let (demands, mut changed) = (Vec::from_iter(demands), Vec::new());
        if self.by_port.get(port).map_or(&[][..], Vec::as_slice) == demands {
            return changed;
        }
        for (key, value) in &demands {
            if self.by_key.entry(*key).or_default().add(value.clone()) {
                changed.push(*key);
            }
        }
        let demands = (!demands.is_empty()).then_some(demands);
        for (key, value) in replace(&mut self.by_port, port.clone(), demands).unwrap_or_default() {
            let values = self.by_key.entry(key).or_default();
            if values.remove(value) {
                changed.push(key);
            }
            if values.is_empty() {
                self.by_key.remove(&key);
            }
        }
        stale.topics.extend(changed.iter().map(Topic::of::<Self>));
        changed
    }

    /// Like [`Tracked::untracked`].
    pub fn untracked(&self, key: K) -> impl Iterator<Item = &V> {
        self.by_key.get(&key).into_iter().flat_map(Counts::keys)
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.by_key.keys().copied()
    }

    pub fn contains(&self, key: K) -> bool {
        self.by_key.contains_key(&key)
    }
}

/// Sets or removes an entry, and returns the one before.
pub(crate) fn replace<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}

/// Adds or removes an element, and returns whether that changed the set.
pub(crate) fn toggle<T: Ord>(set: &mut BTreeSet<T>, element: T, is_present: bool) -> bool {
    if is_present {
        set.insert(element)
    } else {
        set.remove(&element)
    }
}
