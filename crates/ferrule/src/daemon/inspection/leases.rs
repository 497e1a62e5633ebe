//! What a command keeps open between its requests, and loses if it stops asking.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

const TERM: Duration = Duration::from_secs(6);

type Held<T> = BTreeMap<u64, (Instant, Arc<T>)>;

/// By the token that the command chose.
pub(super) struct Leases<T>(Arc<Mutex<Held<T>>>);

impl<T> Default for Leases<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Leases<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Leases<T> {
    fn lock(&self) -> MutexGuard<'_, Held<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn begin(&self, token: u64, item: T) -> Arc<T> {
        let (item, leases) = (Arc::new(item), self.clone());
        self.lock()
            .insert(token, (Instant::now() + TERM, item.clone()));
        tokio::spawn(async move {
            let end = || leases.lock().get(&token).map(|lease| lease.0);
            while let Some(end) = end().filter(|end| *end > Instant::now()) {
                tokio::time::sleep_until(end).await;
            }
            leases.end(token);
        });
        item
    }

    pub fn renew(&self, token: u64) -> Option<Arc<T>> {
        let mut leases = self.lock();
        let (end, item) = leases.get_mut(&token)?;
        *end = Instant::now() + TERM;
        Some(item.clone())
    }

    pub fn end(&self, token: u64) -> Option<Arc<T>> {
        Some(self.lock().remove(&token)?.1)
    }
}
