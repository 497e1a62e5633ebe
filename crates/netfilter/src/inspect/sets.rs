//! The output of `ipset save`, as far as it concerns a few addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::syntax;

/// As many as the kernel can hold.
const MOST_SETS: usize = 1 << 16;
const LONGEST_NAME: usize = 31;
const MOST_HITS: usize = 1 << 20;

pub(crate) struct Sets {
    addresses: BTreeSet<IpAddr>,
    sets: BTreeMap<String, Set>,
    hits: usize,
}

struct Set {
    /// Whether each member starts with an address or a prefix that means what it says.
    is_by_address: bool,
    /// Whether that is all of a member, with no port or interface.
    is_plain: bool,
    is_empty: bool,
    /// The length of the longest prefix that holds an address, and whether it lacks `nomatch`.
    hits: BTreeMap<IpAddr, (u8, bool)>,
}

impl Sets {
    pub fn about(addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        Self {
            addresses: addresses.into_iter().collect(),
            sets: BTreeMap::new(),
            hits: 0,
        }
    }

    pub fn read_line(&mut self, line: &str) {
        // A comment comes after the options that matter, and can hold any word.
        let mut words = line.split(' ').take_while(|word| *word != "comment");
        match (words.next(), words.next(), words.next()) {
            (Some("create"), Some(name), Some(kind))
                if self.sets.len() < MOST_SETS && name.len() <= LONGEST_NAME =>
            {
                let parts = kind.split_once(':').unwrap_or_default().1;
                let set = Set {
                    is_by_address: matches!(parts.split(',').next(), Some("ip" | "net"))
                        && !words.any(|word| word == "netmask" || word == "bitmask"),
                    is_plain: !parts.contains(','),
                    is_empty: true,
                    hits: BTreeMap::new(),
                };
                self.sets.insert(name.into(), set);
            }
            (Some("add"), Some(name), Some(member)) => {
                self.add(name, member, !words.any(|word| word == "nomatch"));
            }
            _ => {}
        }
    }

    fn add(&mut self, name: &str, member: &str, is_in: bool) {
        let Some(set) = self.sets.get_mut(name) else {
            return;
        };
        set.is_empty = false;
        let prefix = member.split(',').next().and_then(syntax::prefix);
        let Some(prefix) = prefix.filter(|_| self.hits < MOST_HITS) else {
            set.is_by_address = false;
            return;
        };
        for &address in self.addresses.range(prefix.network()..=prefix.broadcast()) {
            let hit = (prefix.prefix_len(), is_in);
            let best = set.hits.entry(address).or_insert(hit);
            *best = hit.max(*best);
            self.hits += 1;
        }
    }

    /// `None` if the address alone does not tell.
    pub fn holds(&self, name: &str, address: IpAddr) -> Option<bool> {
        let set = self.sets.get(name)?;
        match set.hits.get(&address) {
            _ if set.is_empty => Some(false),
            _ if !set.is_by_address => None,
            None => Some(false),
            Some(&(_, is_in)) => set.is_plain.then_some(is_in),
        }
    }
}
