//! The security groups of local ports. A group is pulled with its rules, and rules are pushed singly.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use model::{Counts, Group, GroupId, Known, Rule, RuleId};
use uuid::Uuid;

use crate::cache::store::{Stamp, Store};
use crate::change::{Change, Query};
use crate::news::News;
use crate::wire::object::{Body, GroupObject, Object};
use crate::wire::resource_type::ResourceType;

#[derive(Default)]
pub(super) struct Groups {
    users: Counts<GroupId>,
    stateful: Store<bool>,
    rules: Store<Rule>,
    rules_of: BTreeMap<GroupId, BTreeSet<Uuid>>,
    changed: BTreeSet<GroupId>,
    pub news: Vec<News>,
    /// As an earlier run knew them, until they are first heard of.
    pub earlier: BTreeMap<GroupId, Arc<Group>>,
}

impl Groups {
    pub fn ids(&self) -> impl Iterator<Item = Uuid> {
        self.stateful.ids()
    }

    pub fn keeps(&self, id: GroupId) -> bool {
        self.rules_of.contains_key(&id)
    }

    pub fn remember_from(&mut self, stamp: Option<Stamp>) {
        self.rules.remember_from(stamp);
    }

    pub fn acquire(&mut self, id: GroupId, changes: &mut Vec<Change>) {
        if self.users.add(id) {
            self.stateful.keep(id.0);
            self.rules_of.insert(id, BTreeSet::new());
            changes.push(Change::Missing(
                Query::ById(ResourceType::SecurityGroup),
                id.0,
            ));
        }
    }

    pub fn release(&mut self, id: GroupId) {
        if self.users.remove(id) {
            self.stateful.forget(id.0);
            self.rules_of
                .remove(&id)
                .into_iter()
                .flatten()
                .for_each(|rule| self.rules.forget(rule));
            self.changed.insert(id);
        }
    }

    pub fn take_changed(&mut self) -> Vec<(GroupId, Known<Group>)> {
        let changed = std::mem::take(&mut self.changed);
        changed.into_iter().map(|id| (id, self.get(id))).collect()
    }

    pub fn get(&self, id: GroupId) -> Known<Group> {
        let rules = self.rules_of.get(&id).into_iter().flatten();
        let rules = rules
            .filter_map(|&rule| self.rules.get(rule)?.value().cloned())
            .collect();
        let stateful = self.stateful.get(id.0).unwrap_or(&Known::Unknown);
        stateful.map(|&stateful| Group { stateful, rules })
    }

    /// Runs `edit` on a whole group. The rules with which it is first heard of are no news.
    fn edit_group(&mut self, id: GroupId, edit: impl FnOnce(&mut Self)) {
        let stateful = |groups: &Self| groups.stateful.get(id.0)?.value().map(|it| **it);
        let (before, told) = (stateful(self), self.news.len());
        edit(self);
        match (before, stateful(self)) {
            (None, _) => {
                self.news.truncate(told);
                self.compare_with_earlier(id);
            }
            (Some(before), Some(after)) if before != after => {
                self.news.push(News::Stateful(id, after))
            }
            _ => {}
        }
    }

    fn compare_with_earlier(&mut self, id: GroupId) {
        if !self.earlier.contains_key(&id) {
            return;
        }
        let Known::Is(now) = self.get(id) else { return };
        let Some(earlier) = self.earlier.remove(&id) else {
            return;
        };
        if now.stateful != earlier.stateful {
            self.news.push(News::Stateful(id, now.stateful));
        }
        for (one, other, is_added) in [(&earlier, &now, false), (&now, &earlier, true)] {
            let others = BTreeSet::from_iter(other.rules.iter().map(|rule| rule.id));
            // A rule that makes no sense was not saved.
            let rules = one
                .rules
                .iter()
                .filter(|rule| rule.allows.is_ok() && !others.contains(&rule.id));
            self.news
                .extend(rules.map(|rule| News::Rule(rule.clone(), is_added)));
        }
    }

    /// Takes a saved group, as older than any word from the server.
    pub fn restore(&mut self, id: GroupId, group: &Group) {
        self.earlier.remove(&id);
        let (long_ago, told) = (Stamp::default(), self.news.len());
        self.stateful
            .pulled(id.0, 0, Known::Is(group.stateful.into()), long_ago);
        self.changed.insert(id);
        for rule in &group.rules {
            self.edit_rule(rule.id.0, |rules| {
                rules.listed(rule.id.0, 0, Known::Is(rule.clone()), long_ago)
            });
        }
        self.news.truncate(told);
    }

    pub fn pushed(&mut self, object: &Object, now: Stamp) {
        match &object.body {
            Body::Group(group) => {
                let id = GroupId(object.id);
                self.edit_group(id, |groups| {
                    if groups.stateful.pushed(
                        id.0,
                        object.revision,
                        group.map(|group| group.stateful),
                        now,
                    ) {
                        groups.changed.insert(id);
                        // The list may be older than a rule's own push, so it removes nothing.
                        for (revision, rule) in embedded_rules(id, group) {
                            groups.rule_pushed(rule.id.0, revision, Known::Is(rule), now);
                        }
                    }
                });
            }
            Body::Rule(rule) => self.rule_pushed(object.id, object.revision, rule.clone(), now),
            _ => {}
        }
    }

    fn rule_pushed(&mut self, id: Uuid, revision: u64, rule: Known<Rule>, now: Stamp) {
        if rule.value().is_some_and(|rule| self.keeps(rule.group))
            && !self.rules.is_late(id, revision)
        {
            self.rules.keep(id);
        }
        self.edit_rule(id, |rules| rules.pushed(id, revision, rule, now));
    }

    pub fn pulled(
        &mut self,
        id: GroupId,
        revision: u64,
        group: &Known<GroupObject>,
        sent: Stamp,
        changes: &mut Vec<Change>,
    ) {
        let Some(mut unlisted) = self.rules_of.get(&id).cloned() else {
            return;
        };
        if self.rules.has_forgotten_since(sent) {
            return changes.push(Change::Missing(
                Query::ById(ResourceType::SecurityGroup),
                id.0,
            ));
        }
        self.edit_group(id, |groups| {
            groups
                .stateful
                .pulled(id.0, revision, group.map(|group| group.stateful), sent);
            groups.changed.insert(id);
            for (revision, rule) in embedded_rules(id, group) {
                let rule_id = rule.id.0;
                unlisted.remove(&rule_id);
                groups.edit_rule(rule_id, |rules| {
                    rules.listed(rule_id, revision, Known::Is(rule), sent)
                });
            }
            for rule_id in unlisted {
                groups.edit_rule(rule_id, |rules| {
                    rules.pulled(rule_id, 0, Known::Absent, sent)
                });
            }
        });
    }

    /// Runs `edit`, which says whether it stored a value, and files the rule under its group.
    fn edit_rule(&mut self, id: Uuid, edit: impl FnOnce(&mut Store<Rule>) -> bool) {
        let rule = |rules: &Store<Rule>| rules.get(id)?.value().cloned();
        let before = rule(&self.rules);
        if !edit(&mut self.rules) {
            return;
        }
        let after = rule(&self.rules);
        if before != after {
            self.news
                .extend(before.clone().map(|rule| News::Rule(rule, false)));
            self.news
                .extend(after.clone().map(|rule| News::Rule(rule, true)));
        }
        let [before, after] = [before, after].map(|rule| rule.map(|rule| rule.group));
        self.changed.extend(before.into_iter().chain(after));
        if let Some(rules) = before.and_then(|group| self.rules_of.get_mut(&group)) {
            rules.remove(&id);
        }
        match after.and_then(|group| self.rules_of.get_mut(&group)) {
            Some(rules) => drop(rules.insert(id)),
            None => self.rules.forget(id),
        }
    }
}

fn embedded_rules(
    id: GroupId,
    group: &Known<GroupObject>,
) -> impl Iterator<Item = (u64, Arc<Rule>)> {
    group
        .value()
        .into_iter()
        .flat_map(|group| &group.rules.0)
        .filter_map(move |object| {
            let rule = match &object.body {
                Body::Rule(Known::Is(rule)) => rule.clone(),
                Body::Rule(Known::Invalid(reason)) => Rule {
                    id: RuleId(object.id),
                    group: id,
                    allows: Err(reason.to_string()),
                }
                .into(),
                _ => return None,
            };
            Some((object.revision, rule))
        })
}
