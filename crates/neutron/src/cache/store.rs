//! The kept resources of one type, and the rules that order pushes and pulls.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use model::Known;
use uuid::Uuid;

/// A moment in the order of pushes and pulls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub(super) u64);

/// How many resources that are not kept are remembered by revision, to spot a late push.
const RECENT_LIMIT: usize = 4096;
/// How many while a pull is under way, whose answer may list what has changed since.
const RECENT_LIMIT_DURING_PULL: usize = 1 << 18;
const DELETED: u64 = u64::MAX;

/// The newest word about a resource.
#[derive(Clone, Copy, Default)]
struct Seen {
    revision: u64,
    /// When it was pushed, or its pull sent.
    as_of: Stamp,
}

impl Seen {
    /// Whether this is a better word than the answer to a pull sent at `sent`.
    fn outranks(self, revision: u64, sent: Stamp) -> bool {
        self.as_of > sent && revision <= self.revision
    }
}

pub(crate) struct Store<T> {
    kept: BTreeMap<Uuid, (Known<T>, Seen)>,
    recent: HashMap<Uuid, Seen>,
    recent_order: VecDeque<Uuid>,
    oldest_open_pull: Option<Stamp>,
    newest_forgotten: Stamp,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self {
            kept: BTreeMap::new(),
            recent: HashMap::new(),
            recent_order: VecDeque::new(),
            oldest_open_pull: None,
            newest_forgotten: Stamp::default(),
        }
    }
}

impl<T> Store<T> {
    pub fn get(&self, id: Uuid) -> Option<&Known<T>> {
        self.kept.get(&id).map(|(value, _)| value)
    }

    pub fn ids(&self) -> impl Iterator<Item = Uuid> {
        self.kept.keys().copied()
    }

    pub fn values(&self) -> impl Iterator<Item = &Arc<T>> {
        self.kept.values().filter_map(|(known, _)| known.value())
    }

    pub fn entries(&self) -> impl Iterator<Item = (Uuid, &Arc<T>)> {
        (self.kept.iter()).filter_map(|(&id, (known, _))| Some((id, known.value()?)))
    }

    /// Starts keeping `id`. Returns whether it is new, and so unknown.
    pub fn keep(&mut self, id: Uuid) -> bool {
        let is_new = !self.kept.contains_key(&id);
        if is_new {
            self.kept.insert(id, (Known::Unknown, Seen::default()));
        }
        is_new
    }

    /// Replaces a value that is derived from the server's, with no new word from the server.
    pub fn amend(&mut self, id: Uuid, value: T) {
        if let Some((held, _)) = self.kept.get_mut(&id) {
            *held = Known::Is(value.into());
        }
    }

    pub fn forget(&mut self, id: Uuid) {
        if let Some((_, seen)) = self.kept.remove(&id) {
            self.remember(id, seen);
        }
    }

    /// Whether a push of this revision was overtaken by one already seen.
    pub fn is_late(&self, id: Uuid, revision: u64) -> bool {
        self.seen(id).any(|seen| seen.revision > revision)
    }

    pub fn was_heard_since(&self, id: Uuid, sent: Stamp) -> bool {
        self.seen(id).any(|seen| seen.as_of > sent)
    }

    fn seen(&self, id: Uuid) -> impl Iterator<Item = Seen> {
        self.kept
            .get(&id)
            .map(|(_, seen)| seen)
            .into_iter()
            .chain(self.recent.get(&id))
            .copied()
    }

    /// Has everything heard since `oldest_open_pull` remembered, as far as the limit allows.
    pub fn remember_from(&mut self, oldest_open_pull: Option<Stamp>) {
        self.oldest_open_pull = oldest_open_pull;
    }

    /// Whether a list pulled at `sent` could hold something whose newer push has been forgotten.
    pub fn has_forgotten_since(&self, sent: Stamp) -> bool {
        self.newest_forgotten > sent
    }

    /// Takes a push. Equal revisions overwrite, and a deletion is final. Returns whether it was kept.
    pub fn pushed(&mut self, id: Uuid, revision: u64, value: Known<T>, now: Stamp) -> bool {
        let revision = if matches!(value, Known::Absent) {
            DELETED
        } else {
            revision
        };
        if self.is_late(id, revision) {
            return false;
        }
        let seen = Seen {
            revision,
            as_of: now,
        };
        let Some(entry) = self.kept.get_mut(&id) else {
            self.remember(id, seen);
            return false;
        };
        *entry = (value, seen);
        true
    }

    /// Takes the answer to a pull sent at `sent`. It is the truth, unless something was heard since.
    pub fn pulled(&mut self, id: Uuid, revision: u64, value: Known<T>, sent: Stamp) -> bool {
        let Some((held, seen)) = self
            .kept
            .get_mut(&id)
            .filter(|(_, seen)| !seen.outranks(revision, sent))
        else {
            return false;
        };
        // Absence leaves the revision, so that a late push cannot bring the resource back.
        let revision = match (&value, &*held) {
            (Known::Absent, Known::Absent) => seen.revision,
            (Known::Absent, Known::Unknown) => self.recent.get(&id).map_or(0, |it| it.revision),
            (Known::Absent, _) => DELETED,
            _ => revision,
        };
        (*held, *seen) = (
            value,
            Seen {
                revision,
                as_of: sent.max(seen.as_of),
            },
        );
        if let Some(recent) = self.recent.get_mut(&id) {
            *recent = *seen;
        }
        true
    }

    /// As [`Self::pulled`], for a resource that was not asked for by id and may not be kept yet.
    pub fn listed(&mut self, id: Uuid, revision: u64, value: Known<T>, sent: Stamp) -> bool {
        if self.seen(id).any(|seen| seen.outranks(revision, sent)) {
            return false;
        }
        self.keep(id);
        self.pulled(id, revision, value, sent)
    }

    fn remember(&mut self, id: Uuid, seen: Seen) {
        if let Some(known) = self.recent.get_mut(&id) {
            *known = Seen {
                revision: known.revision.max(seen.revision),
                as_of: known.as_of.max(seen.as_of),
            };
            return;
        }
        while self.recent.len() >= RECENT_LIMIT {
            let Some(&oldest) = self.recent_order.front() else {
                break;
            };
            let as_of = self
                .recent
                .get(&oldest)
                .map(|seen| seen.as_of)
                .unwrap_or_default();
            if self.oldest_open_pull.is_some_and(|sent| as_of > sent)
                && self.recent.len() < RECENT_LIMIT_DURING_PULL
            {
                break;
            }
            self.recent_order.pop_front();
            self.recent.remove(&oldest);
            self.newest_forgotten = self.newest_forgotten.max(as_of);
        }
        self.recent.insert(id, seen);
        self.recent_order.push_back(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: Uuid = Uuid::from_u128(1);

    fn is(text: &'static str) -> Known<&'static str> {
        Known::Is(text.into())
    }

    fn keeping() -> Store<&'static str> {
        let mut store = Store::default();
        store.keep(ID);
        store
    }

    #[test]
    fn equal_revisions_overwrite_and_older_ones_do_not() {
        let mut store = keeping();
        store.pushed(ID, 5, is("first"), Stamp(1));
        store.pushed(ID, 5, is("second"), Stamp(2));
        store.pushed(ID, 4, is("late"), Stamp(3));
        assert_eq!(store.get(ID), Some(&is("second")));
    }

    #[test]
    fn a_pull_does_not_undo_a_push_that_overtook_it() {
        let mut store = keeping();
        store.pushed(ID, 5, is("pushed"), Stamp(2));
        store.pulled(ID, 5, is("pulled"), Stamp(1));
        store.pulled(ID, 0, Known::Absent, Stamp(1));
        assert_eq!(store.get(ID), Some(&is("pushed")));
        store.pulled(ID, 0, Known::Absent, Stamp(3));
        store.pushed(ID, 6, is("late"), Stamp(4));
        assert_eq!(store.get(ID), Some(&Known::Absent));
    }

    #[test]
    fn a_resource_that_never_existed_can_still_be_created() {
        let mut store = keeping();
        store.pulled(ID, 0, Known::Absent, Stamp(1));
        store.pushed(ID, 1, is("created"), Stamp(2));
        assert_eq!(store.get(ID), Some(&is("created")));
    }

    #[test]
    fn a_pull_corrects_a_server_restored_from_backup() {
        let mut store = keeping();
        store.pushed(ID, 9, is("lost"), Stamp(1));
        store.pulled(ID, 3, is("restored"), Stamp(2));
        assert_eq!(store.get(ID), Some(&is("restored")));
    }

    #[test]
    fn recent_deletions_are_remembered_in_bounded_memory() {
        let mut store = Store::<()>::default();
        for id in 0..100_000 {
            store.pushed(Uuid::from_u128(id), 0, Known::Absent, Stamp(1));
        }
        assert_eq!(
            (store.recent.len(), store.recent_order.len()),
            (RECENT_LIMIT, RECENT_LIMIT)
        );
        assert!(store.is_late(Uuid::from_u128(99_999), 7));
    }
}
