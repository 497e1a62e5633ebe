//! Reading the match of a flow or a packet-in.

use super::{MATCH_TYPE_OXM, Reader};
use crate::Match;
use crate::matches::Entry;

/// More than OVS has. It bounds the cost of sorting them.
const MAX_MATCH_FIELDS: usize = 256;

pub(super) fn read_match(reader: &mut Reader) -> Option<Match> {
    let (MATCH_TYPE_OXM, mut entries) = reader.padded_block()? else {
        return None;
    };
    let mut matches = Match::any();
    for _ in 0..=MAX_MATCH_FIELDS {
        if entries.is_empty() {
            return Some(matches);
        }
        matches = matches.with_entry(Entry::take(&mut entries)?);
    }
    None
}
