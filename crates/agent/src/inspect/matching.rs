//! Finding what an operator has named.

use std::collections::BTreeSet;

use crate::support::drift;

/// The one thing that `text` names.
pub(super) fn only<T>(
    kind: &str,
    text: &str,
    mut found: Vec<T>,
    name: impl Fn(&T) -> String,
) -> Result<T, String> {
    if found.len() > 1 {
        let names = drift::samples(&Vec::from_iter(found.iter().map(name)));
        return Err(format!("{text:?} fits {} {kind}s: {names}", found.len()));
    }
    found
        .pop()
        .ok_or_else(|| format!("no {kind} on this host fits {text:?}"))
}

/// The one of `ids` that starts with `text`. They may hold repeats.
pub(super) fn only_id<T: Ord + ToString>(
    kind: &str,
    text: &str,
    ids: impl Iterator<Item = T>,
) -> Result<T, String> {
    let ids = BTreeSet::from_iter(ids.filter(|id| is_prefix(text, id.to_string())));
    only(kind, text, Vec::from_iter(ids), T::to_string)
}

pub(crate) fn is_prefix(text: &str, id: impl ToString) -> bool {
    !text.is_empty() && id.to_string().starts_with(&text.to_ascii_lowercase())
}
