//! What the owners want for each flow, meter or row. Several may want the same one.

use std::collections::BTreeMap;

use plan::Owner;

pub(crate) struct Claims<K, V>(BTreeMap<K, Vec<(Owner, V)>>);

impl<K, V> Default for Claims<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V> Claims<K, V> {
    pub fn claim(&mut self, owner: &Owner, key: K, value: V) {
        let claims = self.0.entry(key).or_insert_with(|| Vec::with_capacity(1));
        let place = claims.partition_point(|(other, _)| other <= owner);
        claims.insert(place, (owner.clone(), value));
    }

    /// Returns what `owner` had claimed.
    pub fn withdraw(&mut self, owner: &Owner, key: &K) -> Vec<V> {
        let Some(claims) = self.0.get_mut(key) else {
            return Vec::new();
        };
        let own = claims.extract_if(.., |(other, _)| other == owner);
        let withdrawn = own.map(|(_, value)| value).collect();
        if claims.is_empty() {
            self.0.remove(key);
        }
        withdrawn
    }

    /// In the order of their owners, whatever the order in which they were made.
    pub fn get(&self, key: &K) -> &[(Owner, V)] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn contains(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}
