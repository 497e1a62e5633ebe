//! Collections in which a value stays until it has been removed as often as it was added.

use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    Add,
    Remove,
}

pub(super) struct Counts<T>(BTreeMap<T, u32>);

impl<T: Ord> Counts<T> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Returns whether the value came or went.
    pub fn change(&mut self, value: T, change: Change) -> bool {
        match (self.0.get_mut(&value), change) {
            (None, Change::Add) => return self.0.insert(value, 1).is_none(),
            (Some(1), Change::Remove) => return self.0.remove(&value).is_some(),
            (Some(count), Change::Add) => *count += 1,
            (Some(count), Change::Remove) => *count -= 1,
            (None, Change::Remove) => {}
        }
        false
    }

    pub fn contains(&self, value: &T) -> bool {
        self.0.contains_key(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.keys()
    }
}

pub(super) struct CountsBy<K, T>(BTreeMap<K, Counts<T>>);

impl<K: Ord + Copy, T: Ord> CountsBy<K, T> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Returns whether the value came or went.
    pub fn change(&mut self, key: K, value: T, change: Change) -> bool {
        let values = self.0.entry(key).or_insert_with(Counts::new);
        let came_or_went = values.change(value, change);
        if values.0.is_empty() {
            self.0.remove(&key);
        }
        came_or_went
    }

    pub fn get(&self, key: K) -> impl Iterator<Item = &T> {
        self.0.get(&key).into_iter().flat_map(Counts::iter)
    }

    /// How many different values the key has.
    pub fn len_of(&self, key: K) -> usize {
        self.0.get(&key).map_or(0, |values| values.0.len())
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.0.keys().copied()
    }
}
