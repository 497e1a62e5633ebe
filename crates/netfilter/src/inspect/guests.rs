//! Each guest's rules, zone and drops.

use std::collections::BTreeMap;

use super::drops::{self, ID_IN_CHAIN};
use super::listing::{ListedChain, Listing};
use super::walk::TABLES;
use super::{GuestRules, copies};
use crate::names::PREFIX;
use crate::syntax::Protocols;
use crate::{Device, LogCount, Target};

/// The taps whose packets the agent's rules decide on, by the id that their chains have.
pub(super) fn taps(listing: &Listing) -> BTreeMap<&str, Device> {
    let entry = listing.chain("filter", &format!("{PREFIX}FORWARD"));
    let rules = entry.into_iter().flat_map(|it| &it.rules);
    let words = rules.flat_map(|rule| rule.text.split(' '));
    let tap = |word| {
        let id = str::strip_prefix(word, "tap")?.get(..ID_IN_CHAIN)?;
        Some((id, Device::new(word).ok()?))
    };
    words.filter_map(tap).collect()
}

/// Adds what one family's tables hold.
pub(crate) fn add(
    guests: &mut BTreeMap<Device, GuestRules>,
    listing: &Listing,
    protocols: &Protocols,
) {
    let taps = taps(listing);
    let named_by = |word: &str| {
        let (prefix, id) = word.split_at_checked(3)?;
        let tap = taps.get(id.get(..ID_IN_CHAIN)?)?;
        (matches!(prefix, "tap" | "qvb" | "qbr") && tap.as_str().ends_with(id)).then_some(tap)
    };
    for table in TABLES {
        for (name, chain) in listing.tables.get(table).into_iter().flatten() {
            let owner = drops::port_chain(name).and_then(|(_, id)| taps.get(id));
            if let Some(tap) = owner {
                let counts = log_counts(listing, name, chain, protocols);
                guests.entry(*tap).or_default().logged.extend(counts);
            }
            for rule in chain.rules.iter().filter(|it| !copies::is_copy(&it.text)) {
                let mut named =
                    Vec::from_iter(rule.text.split(' ').filter_map(named_by).chain(owner));
                named.sort();
                named.dedup();
                for tap in named {
                    let guest = guests.entry(*tap).or_default();
                    guest.rules.push(listing.counted(table, name, rule));
                    if table == "raw" && name.starts_with(PREFIX) {
                        let zone = rule.typed(protocols).and_then(|it| it.zone());
                        guest.zone = guest.zone.or(zone);
                    }
                    if owner == Some(tap)
                        && let Some(reason) =
                            drops::reason(listing.family, name, chain, rule, protocols)
                    {
                        let count = guest.drops.entry(reason).or_default();
                        *count = count.saturating_add(rule.packets);
                    }
                }
            }
        }
    }
}

fn log_counts(
    listing: &Listing,
    name: &str,
    chain: &ListedChain,
    protocols: &Protocols,
) -> Vec<LogCount> {
    let rules = || chain.rules.iter().filter(|it| !copies::is_copy(&it.text));
    let pairs = (rules().zip(rules().skip(1))).filter(|(rule, _)| rule.text.contains("NFLOG"));
    let counts = pairs.filter_map(|(rule, next)| match rule.typed(protocols)?.target() {
        Target::Log(copy) => Some(LogCount {
            rule: format!("{:?} {name} {}", listing.family, rule.text),
            verdict: copy.decision.verdict,
            matched: next.packets,
            over_limit: next.packets.saturating_sub(rule.packets),
        }),
        _ => None,
    });
    counts.collect()
}
