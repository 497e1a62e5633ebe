//! Collections in which a value stays until it has been removed as often as it was added.

use std::collections::BTreeMap;

use model::Counts;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    Add,
    Remove,
}

impl Change {
    /// Returns whether the value came or went.
    pub fn apply<T: Ord>(self, counts: &mut Counts<T>, value: T) -> bool {
        match self {
            Self::Add => counts.add(value),
            Self::Remove => counts.remove(value),
        }
    }
}

pub(super) struct CountsBy<K, T>(BTreeMap<K, Counts<T>>);

impl<K: Ord + Copy, T: Ord> CountsBy<K, T> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Returns whether the value came or went.
    pub fn change(&mut self, key: K, value: T, change: Change) -> bool {
        let values = self.0.entry(key).or_default();
        let came_or_went = change.apply(values, value);
        if values.is_empty() {
            self.0.remove(&key);
        }
        came_or_went
    }

    pub fn get(&self, key: K) -> impl Iterator<Item = &T> {
        self.0.get(&key).into_iter().flat_map(Counts::keys)
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.0.keys().copied()
    }
}
