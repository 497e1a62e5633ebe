//! Which sets of members an enforcer needs, because one of its rules names them.

use std::collections::{BTreeMap, BTreeSet};

use model::{Counts, Family, GroupId, Remote, SetId};

use crate::features::prelude::*;
use crate::port::groups::Groups;

/// A set, with the family that is needed of it if the enforcer keeps those apart.
pub(super) type NamedSet = (SetId, Option<Family>);

#[derive(Default)]
pub(super) struct RemoteSets {
    by_group: BTreeMap<GroupId, BTreeSet<NamedSet>>,
    pub named: Counts<NamedSet>,
}

impl RemoteSets {
    /// Returns the sets that the first rule has come to name (`true`), or that the last has left.
    pub fn update(
        &mut self,
        groups: &Groups,
        changed: &BTreeSet<GroupId>,
        enforcer: Enforcer,
    ) -> BTreeMap<NamedSet, bool> {
        let (mut changes, mut before) = (BTreeMap::new(), Vec::new());
        for &id in changed {
            let mut named = BTreeSet::new();
            for rule in groups
                .enforced_by(enforcer, id)
                .unwrap_or_default()
                .values()
            {
                if let Remote::Set(set) = rule.remote {
                    named.insert((set, (enforcer == Enforcer::Iptables).then_some(rule.family)));
                }
            }
            for &set in &named {
                if self.named.add(set) {
                    changes.insert(set, true);
                }
            }
            before.extend(replace(
                &mut self.by_group,
                id,
                (!named.is_empty()).then_some(named),
            ));
        }
        // Last, so that a set which only passes from one group to another is no change.
        for set in before.into_iter().flatten() {
            if self.named.remove(set) {
                changes.insert(set, false);
            }
        }
        changes
    }
}
