//! The rules and members that the pieces come to. Zones and overflows depend on what the kernel has.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::pieces::Pieces;
use crate::zones::Zones;
use crate::{Chain, Device, Family, Match, Rule, SetName, Snapshot, Target};

/// The default size of an IP set, and the only one that the stock agent can take over.
const MOST_MEMBERS: usize = 65_536;

pub(super) struct Wanted<K> {
    pub pieces: Pieces<K>,
    zones: BTreeMap<Device, u16>,
    /// The owners for which no zone was left.
    pub without_zone: Vec<K>,
    /// By the set that has no room for them, the members that go in its overflow.
    spilled: BTreeMap<SetName, BTreeSet<IpNet>>,
    pub set_size: usize,
}

impl<K: Ord + Clone> Wanted<K> {
    pub fn new() -> Self {
        Self {
            pieces: Pieces::new(),
            zones: BTreeMap::new(),
            without_zone: Vec::new(),
            spilled: BTreeMap::new(),
            set_size: MOST_MEMBERS,
        }
    }

    pub fn assign_zones(&mut self, snapshot: &mut Snapshot) {
        let Pieces { zones, held, .. } = &self.pieces;
        let zoned = BTreeSet::from_iter(zones.keys().map(|([device, _], _)| device));
        // A port that has left must come back without connections.
        (snapshot.lost_zones).retain(|device, _| zoned.contains(device) || held.contains(device));
        let mut free = Zones::read(snapshot);
        self.zones.clear();
        self.without_zone.clear();
        for ([device, _], owner) in zones.keys() {
            match free.assign(*device) {
                Some(zone) => _ = self.zones.insert(*device, zone),
                None => self.without_zone.push(owner.clone()),
            }
        }
    }

    /// Puts the members that a set has no room for in its overflow, and returns whether that came
    /// into use or went out of it. No member moves between the two, since it would be left out for
    /// a moment.
    pub fn spill(&mut self, set: SetName, overflow: SetName, snapshot: &Snapshot) -> bool {
        let none = BTreeSet::new();
        let [present, spilled] = [set, overflow].map(|it| snapshot.sets.get(&it).unwrap_or(&none));
        // Members are added before others are removed.
        let mut room = self.set_size.saturating_sub(present.len());
        let mut rest = BTreeSet::new();
        if !spilled.is_empty() || self.pieces.members.get(set).count() > room {
            for member in (self.pieces.members.get(set)).filter(|it| !present.contains(it)) {
                if room == 0 || spilled.contains(member) {
                    rest.insert(*member);
                } else {
                    room -= 1;
                }
            }
        }
        if rest.is_empty() {
            self.spilled.remove(&set).is_some()
        } else {
            self.spilled.insert(set, rest).is_none()
        }
    }

    pub fn members(&self, set: SetName) -> BTreeSet<IpNet> {
        let spilled = self.spilled.get(&set.without_overflow());
        if set.is_overflow() {
            return spilled.cloned().unwrap_or_default();
        }
        let members = self.pieces.members.get(set).copied();
        BTreeSet::from_iter(members.filter(|it| spilled.is_none_or(|rest| !rest.contains(it))))
    }

    pub fn rules(&self, chain: Chain, snapshot: &Snapshot) -> Vec<Cow<'_, Rule>> {
        let ordered = self.pieces.ordered(chain).unwrap_or_default();
        let unordered = self.unordered(chain, snapshot).into_iter().map(|it| it.0);
        let mut unordered = Vec::from_iter(unordered);
        unordered.sort();
        unordered.dedup();
        ordered.iter().map(Cow::Borrowed).chain(unordered).collect()
    }

    /// The rules whose order does not matter, once for each owner.
    pub fn unordered(&self, chain: Chain, snapshot: &Snapshot) -> Vec<(Cow<'_, Rule>, &K)> {
        if chain.family == Family::V6 && snapshot.without_ipv6 {
            return Vec::new();
        }
        let given = (self.pieces.rules.get(chain)).chain(self.pieces.used_jumps(chain));
        let mut rules = Vec::from_iter(given.map(|(rule, owner)| (Cow::Borrowed(rule), owner)));
        if Chain::of_zones().contains(&chain) {
            for (devices, owner) in self.pieces.zones.keys() {
                if let Some(&zone) = self.zones.get(&devices[0]) {
                    let rule = |device| Rule::new([Match::From(device)], Target::Zone(zone));
                    rules.extend(devices.map(|device| (Cow::Owned(rule(device)), owner)));
                }
            }
        }
        for &set in self.spilled.keys() {
            let twins = Vec::from_iter(rules.iter().filter_map(|(rule, owner)| {
                Some((Cow::Owned(rule.with_set(set, set.overflow()?)?), *owner))
            }));
            rules.extend(twins);
        }
        rules
    }
}
