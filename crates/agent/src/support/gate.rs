//! Work that waits until the switch has the flows that it was planned with.

use std::collections::BTreeSet;

use plan::Generation;

pub(crate) struct Gate<K>(BTreeSet<(Generation, K)>);

impl<K> Default for Gate<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord> Gate<K> {
    pub fn hold(&mut self, planned: Generation, key: K) {
        self.0.insert((planned, key));
    }

    pub fn cancel(&mut self, planned: Generation, key: K) {
        self.0.remove(&(planned, key));
    }

    /// The next of those whose generation is installed.
    pub fn release(&mut self, installed: Generation) -> Option<K> {
        if self.0.first()?.0 > installed {
            return None;
        }
        Some(self.0.pop_first()?.1)
    }
}
