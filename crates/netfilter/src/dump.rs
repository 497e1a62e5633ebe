//! Reading the output of `iptables-save` and `ipset save` into a snapshot.

use std::collections::BTreeSet;

use crate::foreign::ForeignChains;
use crate::inspect::copies;
use crate::snapshot::{Hooked, InstalledChain};
use crate::syntax::{self, Protocols};
use crate::{Chain, ChainName, Family, SetName, Snapshot, Table};

impl Snapshot {
    /// A reader for the lines of `ipset save`.
    pub(crate) fn set_reader(&mut self) -> impl FnMut(&str) {
        |line| match *line.split(' ').take(3).collect::<Vec<_>>() {
            ["create", name, "hash:net"] => {
                if let Ok(set) = SetName::new(name) {
                    self.sets.insert(set, BTreeSet::new());
                }
            }
            ["add", name, member] => {
                if let Some(members) = SetName::new(name)
                    .ok()
                    .and_then(|set| self.sets.get_mut(&set))
                {
                    members.extend(syntax::prefix(member));
                }
            }
            _ => {}
        }
    }

    /// A reader for the lines of `iptables-save -t TABLE`.
    pub(crate) fn table_reader(
        &mut self,
        family: Family,
        table: Table,
        protocols: &Protocols,
    ) -> impl FnMut(&str) {
        let ours = move |name: &str| {
            ChainName::from_full(name).map(|name| Chain {
                family,
                table,
                name,
            })
        };
        let mut foreign = ForeignChains::default();
        move |line| {
            if line == "COMMIT" {
                foreign.finish(family, table, self);
            }
            if let Some(name) = line.strip_prefix(':').and_then(|it| it.split(' ').next()) {
                match ours(name) {
                    Some(chain) => _ = self.chains.insert(chain, InstalledChain::default()),
                    None => foreign.declare(name),
                }
            }
            let Some((name, text)) = line
                .strip_prefix("-A ")
                .map(|rest| rest.split_once(' ').unwrap_or((rest, "")))
            else {
                return;
            };
            if ours(name).is_some() && copies::is_copy(text) {
                self.has_copies = true;
                return;
            }
            let quoted = shlex::split(text);
            let is_readable = quoted.is_some();
            let words = quoted.unwrap_or_else(|| text.split(' ').map(str::to_owned).collect());
            if let Some(chain) = ours(name) {
                let found = self.chains.entry(chain).or_default();
                found.inexact |= words.iter().any(|word| word == "--comment");
                match syntax::read(&words, protocols) {
                    Some(rule) => found.rules.push(rule),
                    None => found
                        .unread
                        .get_or_insert_default()
                        .extend(syntax::references(&words)),
                }
            } else if let Some(entry) = text
                .strip_prefix("-j ")
                .and_then(ours)
                .filter(|chain| chain.hook() == Some(name))
            {
                let found = self.chains.entry(entry).or_default();
                if found.hooked == Hooked::No {
                    found.hooked = foreign.add_jump(entry);
                }
            } else {
                foreign.add_rule(name, text, is_readable.then_some(&words));
                self.pinned
                    .extend(syntax::references(&words).map(|reference| (family, table, reference)));
            }
        }
    }
}
