//! One bridge's flows: those wanted, those installed, and the difference.

use std::collections::{BTreeMap, BTreeSet};

use model::Counts;
use openflow::{Action, Field, Flow, FlowKey, FlowMod, InstalledFlow, Match};
use plan::pipeline::integration::{EGRESS_RULES, INGRESS_RULES};
use plan::pipeline::{self, COOKIE, GROUP_REGISTER, tunnel};
use plan::{BridgeId, HoldScope, LocalVlan, Owner};

use super::drift::FlowDrift;
use crate::support::claims::Claims;
use crate::support::context::StepContext;
use crate::support::drift::Drift;

struct Installed {
    actions: Vec<Action>,
    /// It has our cookie and no timeout, so it needs no rewriting if its actions are right.
    ours: bool,
}

/// A flow as the switch has it, or else as it is wanted.
pub(crate) struct Listed<'a> {
    pub flow: Flow,
    pub owners: Vec<&'a Owner>,
    pub is_installed: bool,
}

/// A share of the rules' tables that is planned whole or not at all, by its number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RuleUnit {
    Group(u128),
    Conjunction(u128),
}

/// In other tables the groups' register has other uses.
fn has_rules(key: &FlowKey) -> bool {
    [EGRESS_RULES.number, INGRESS_RULES.number].contains(&key.table)
}

impl RuleUnit {
    /// The groups that a port's flow lists, or the conjunction that a flow concludes.
    fn used_by(key: &FlowKey, actions: &[Action]) -> impl Iterator<Item = Self> {
        let groups = actions.iter().filter_map(|action| match *action {
            Action::SetField { field, value } if field == GROUP_REGISTER.field() => {
                Some(Self::Group(value))
            }
            _ => None,
        });
        let groups = has_rules(key).then_some(groups).into_iter().flatten();
        groups.chain(key.matches.get_exact(Field::ConjId).map(Self::Conjunction))
    }
}

pub(crate) struct FlowTable {
    bridge: BridgeId,
    wanted: Claims<FlowKey, Vec<Action>>,
    installed: BTreeMap<FlowKey, Installed>,
    /// Where wanted and installed may differ.
    dirty: BTreeSet<FlowKey>,
    drift: Drift<FlowKey>,
    /// Other people's flows, as of the last dump.
    foreign: BTreeSet<FlowKey>,
    /// Unwanted flows that stay until their scope is released.
    held: BTreeMap<HoldScope, BTreeSet<FlowKey>>,
    /// How many wanted flows put each of these into effect. What is left of one is held no longer.
    planned: Counts<RuleUnit>,
    recycled: BTreeSet<LocalVlan>,
    wipe: bool,
}

impl FlowTable {
    /// With `wipe`, the first bundle deletes every flow that the bridge has.
    pub fn new(bridge: BridgeId, wipe: bool) -> Self {
        Self {
            bridge,
            wanted: Claims::default(),
            installed: BTreeMap::new(),
            dirty: BTreeSet::new(),
            drift: Drift::default(),
            foreign: BTreeSet::new(),
            held: BTreeMap::new(),
            planned: Counts::default(),
            recycled: BTreeSet::new(),
            wipe,
        }
    }

    pub fn want(&mut self, owner: &Owner, flow: &Flow) {
        for unit in RuleUnit::used_by(&flow.key, &flow.actions) {
            if self.planned.add(unit) {
                self.release(HoldScope::Rules);
            }
        }
        self.wanted
            .claim(owner, flow.key.clone(), flow.actions.clone());
        self.dirty.insert(flow.key.clone());
    }

    pub fn unwant(&mut self, owner: &Owner, key: &FlowKey) {
        for actions in self.wanted.withdraw(owner, key) {
            for unit in RuleUnit::used_by(key, &actions) {
                self.planned.remove(unit);
            }
            self.dirty.insert(key.clone());
        }
    }

    /// Drops every claim, for a new plan in which the bridge has this id.
    pub fn reload(&mut self, bridge: BridgeId) {
        self.bridge = bridge;
        let wanted = std::mem::take(&mut self.wanted);
        self.dirty
            .extend(wanted.keys().chain(self.installed.keys()).cloned());
        self.planned = Counts::default();
        self.held.clear();
    }

    /// The owner with the most claims to a flow, which is the one to blame if it is too long.
    pub fn owner_of(&self, key: &FlowKey) -> Option<&Owner> {
        let by_owner = self.wanted.get(key).chunk_by(|one, other| one.0 == other.0);
        Some(&by_owner.max_by_key(|claims| claims.len())?.first()?.0)
    }

    pub fn release(&mut self, scope: HoldScope) {
        // A flow of any scope may name it.
        if matches!(scope, HoldScope::Link { .. }) {
            self.dirty.extend(self.held.values().flatten().cloned());
        }
        self.dirty
            .extend(self.held.remove(&scope).into_iter().flatten());
    }

    /// Has the next bundle delete what the switch learned on `vlan`.
    pub fn recycle(&mut self, vlan: LocalVlan) {
        self.recycled.insert(vlan);
    }

    pub fn installed(&self) -> impl Iterator<Item = Flow> {
        self.installed.iter().map(|(key, flow)| Flow {
            key: key.clone(),
            actions: flow.actions.clone(),
        })
    }

    pub fn installed_actions(&self) -> impl Iterator<Item = &Action> {
        self.installed.values().flat_map(|flow| &flow.actions)
    }

    pub fn installed_count(&self) -> usize {
        self.installed.len()
    }

    pub fn foreign_count(&self) -> usize {
        self.foreign.len()
    }

    /// By table, and within it the highest priority first.
    pub fn list(&self, is_wanted: impl Fn(&[&Owner]) -> bool) -> Vec<Listed<'_>> {
        let unwanted = (self.installed.keys()).filter(|key| !self.wanted.contains(key));
        let listed = self.wanted.keys().chain(unwanted).filter_map(|key| {
            let claims = self.wanted.get(key);
            let mut owners = Vec::from_iter(claims.iter().map(|(owner, _)| owner));
            owners.dedup();
            if !is_wanted(&owners) {
                return None;
            }
            let installed = self.installed.get(key).map(|flow| flow.actions.clone());
            let is_installed = installed.is_some();
            let actions = installed
                .or_else(|| plan::merge(claims.iter().map(|(_, actions)| &actions[..])))?;
            Some(Listed {
                flow: Flow {
                    key: key.clone(),
                    actions,
                },
                owners,
                is_installed,
            })
        });
        let mut listed = Vec::from_iter(listed);
        listed.sort_by_key(|it| (it.flow.key.table, std::cmp::Reverse(it.flow.key.priority)));
        listed
    }

    /// Takes in a dump. The `first` hands us all that an earlier agent left. After that, a flow
    /// that is not ours was put there by someone else while we ran, and is theirs to remove.
    ///
    /// What has drifted stays so until it is repaired, or until its own plan changes.
    pub(super) fn dumped(&mut self, flows: Vec<InstalledFlow>, first: bool) -> FlowDrift {
        let mut before = std::mem::take(&mut self.installed);
        let foreign_before = std::mem::take(&mut self.foreign);
        let mut drift = FlowDrift::default();
        for found in flows {
            if self.wipe || is_transient(self.bridge, &found) {
                continue;
            }
            let key = found.flow.key.clone();
            let expected = before.remove(&key);
            let is_ours = first || found.cookie == COOKIE || expected.is_some();
            if !is_ours || !pipeline::is_managed(self.bridge, &found) {
                if !first && !foreign_before.contains(&key) {
                    drift.foreign.push(found.flow);
                }
                self.foreign.insert(key);
                continue;
            }
            let ours = found.cookie == COOKIE && found.idle_timeout == 0 && found.hard_timeout == 0;
            match expected {
                // A bundle whose outcome is unknown may have touched what is dirty.
                _ if first || self.dirty.contains(&key) => {}
                None => drift.added.push(found.flow.clone()),
                Some(old) if old.ours == ours && same(&old.actions, &found.flow.actions) => {}
                Some(_) => drift.changed.push(found.flow.clone()),
            }
            let actions = found.flow.actions;
            self.installed.insert(key, Installed { actions, ours });
        }
        let deleted = before
            .into_iter()
            .filter(|(key, _)| !self.dirty.contains(key));
        drift.deleted = deleted
            .map(|(key, old)| Flow {
                key,
                actions: old.actions,
            })
            .collect();
        for key in drift.keys() {
            self.drift.note(key.clone());
        }

        self.held.clear();
        let keys = self.installed.keys().chain(self.wanted.keys());
        self.dirty
            .extend(keys.filter(|key| !self.drift.contains(key)).cloned());
        drift
    }

    /// Has the next bundle undo the drift, unless repairs are paused.
    pub fn repair(&mut self, cx: &StepContext) {
        self.dirty.append(&mut self.drift.take_repairs(cx));
    }

    pub fn repair_even_if_paused(&mut self) {
        self.dirty.append(&mut self.drift.take_all());
    }

    /// The changes that make the bridge right. Follow with [`Self::committed`] or [`Self::failed`].
    pub fn take_changes(&mut self, is_held: impl Fn(HoldScope) -> bool) -> Vec<FlowMod> {
        let mut changes = Vec::new();
        if self.wipe {
            changes.push(FlowMod::Delete {
                table: None,
                matches: Match::any(),
                cookie: None,
            });
        }
        // No delete picks out learned flows alone, so our own on the VLAN are sent again.
        let mut recycled = std::mem::take(&mut self.recycled);
        recycled.extend((self.dirty.iter()).filter_map(|key| self.vlan_given_up(key, &is_held)));
        let swept = |key: &FlowKey| {
            let vlan = key.matches.get_vlan().and_then(LocalVlan::new);
            key.table == tunnel::UNICAST && vlan.is_some_and(|vlan| recycled.contains(&vlan))
        };
        if !recycled.is_empty() {
            changes.extend(recycled.iter().map(|&vlan| forget_learned(vlan)));
            self.dirty
                .extend(self.installed.keys().filter(|key| swept(key)).cloned());
        }

        // Deletions go first, so that a table at its flow limit has room for what replaces them.
        let mut additions = Vec::new();
        for key in std::mem::take(&mut self.dirty) {
            let found = self.installed.get(&key);
            let claims = self
                .wanted
                .get(&key)
                .iter()
                .map(|(_, actions)| &actions[..]);
            let kept = match found {
                Some(found) if !swept(&key) => self.kept(&key, found, &is_held),
                _ => None,
            };
            match (
                plan::merge(claims.chain(kept.as_ref().map(|(_, actions)| &actions[..]))),
                found,
            ) {
                (None, None) => {}
                (None, Some(_)) => changes.push(FlowMod::DeleteStrict(key.clone())),
                (Some(actions), Some(found))
                    if same(&found.actions, &actions)
                        && (found.ours || kept.is_some())
                        && !swept(&key) => {}
                (Some(actions), _) => additions.push(FlowMod::Add {
                    flow: Flow {
                        key: key.clone(),
                        actions,
                    },
                    cookie: COOKIE,
                }),
            }
            if let Some((scope, _)) = kept {
                self.held.entry(scope).or_default().insert(key);
            }
        }
        changes.extend(additions);
        changes
    }

    /// The VLAN that a tunnel's key is about to be no longer translated to. The planner does not
    /// know of it, if it was an earlier agent's.
    fn vlan_given_up(
        &self,
        key: &FlowKey,
        is_held: impl Fn(HoldScope) -> bool,
    ) -> Option<LocalVlan> {
        // A migration's flows match more, and go while the translation stays.
        let tunnel_id = key.matches.get_exact(Field::TunnelId)?;
        if key.matches != Match::any().exact(Field::TunnelId, tunnel_id) {
            return None;
        }
        let vlan_of =
            |actions: &[Action]| LocalVlan::new(actions.iter().find_map(Action::vlan_set)?);
        let vlan = vlan_of(&self.installed.get(key)?.actions)?;
        let stays = match self.wanted.get(key).first() {
            Some((_, actions)) => vlan_of(actions) == Some(vlan),
            None => is_held(HoldScope::Vlan(vlan)),
        };
        (!stays).then_some(vlan)
    }

    /// What must stay of an installed flow for the sake of a held scope: all of a flow that nobody
    /// wants, and of a clause, its share in the conjunctions that nobody has planned yet. Nothing
    /// stays of a group that is planned.
    fn kept(
        &self,
        key: &FlowKey,
        found: &Installed,
        is_held: impl Fn(HoldScope) -> bool,
    ) -> Option<(HoldScope, Vec<Action>)> {
        let is_wanted = self.wanted.contains(key);
        let is_clause = plan::is_conjunctive(&found.actions);
        if is_wanted && !is_clause {
            return None;
        }
        let mut flow = Flow {
            key: key.clone(),
            actions: found.actions.clone(),
        };
        let scope = HoldScope::of(self.bridge, &flow).filter(|&scope| is_held(scope))?;
        flow.actions = self.without_gone_links(scope, &flow, is_held)?;
        let group = key.matches.get_exact(GROUP_REGISTER.field());
        if let Some(group) = group.filter(|_| has_rules(key)) {
            let is_planned = self.planned.contains(&RuleUnit::Group(group));
            return (!is_planned).then_some((scope, flow.actions));
        }
        if scope == HoldScope::Rules && is_clause {
            flow.actions.retain(|action| match *action {
                Action::Conjunction { id, .. } => {
                    !self.planned.contains(&RuleUnit::Conjunction(id.into()))
                }
                _ => true,
            });
            return (!flow.actions.is_empty()).then_some((scope, flow.actions));
        }
        (!is_wanted).then_some((scope, flow.actions))
    }

    /// A held flow's actions but for outputs to links that are gone, so that a flood still reaches
    /// local ports. `None` if it takes its frames from such a link.
    fn without_gone_links(
        &self,
        scope: HoldScope,
        flow: &Flow,
        is_held: impl Fn(HoldScope) -> bool,
    ) -> Option<Vec<Action>> {
        let is_gone =
            |ofport| (scope.link(self.bridge, flow, ofport)).is_some_and(|it| !is_held(it));
        if flow.key.matches.get_in_port().is_some_and(is_gone) {
            return None;
        }
        let mut actions = flow.actions.clone();
        actions.retain(|action| !matches!(*action, Action::Output(ofport) if is_gone(ofport)));
        Some(actions)
    }

    pub fn committed(&mut self, changes: Vec<FlowMod>) {
        self.wipe = false;
        for change in changes {
            match change {
                FlowMod::Add { flow, .. } => drop(self.installed.insert(
                    flow.key,
                    Installed {
                        actions: flow.actions,
                        ours: true,
                    },
                )),
                FlowMod::DeleteStrict(key) => drop(self.installed.remove(&key)),
                FlowMod::Delete { .. } => {}
            }
        }
    }

    /// The changes were not applied, or may not have been.
    pub fn failed(&mut self, changes: Vec<FlowMod>) {
        for change in changes {
            match change {
                FlowMod::Add {
                    flow: Flow { key, .. },
                    ..
                }
                | FlowMod::DeleteStrict(key) => drop(self.dirty.insert(key)),
                FlowMod::Delete { matches, .. } => self.recycled.extend(learned_vlan(&matches)),
            }
        }
    }
}

/// Learned flows come and go by themselves, and are nobody's change.
pub(super) fn is_transient(bridge: BridgeId, flow: &InstalledFlow) -> bool {
    !pipeline::is_managed(bridge, flow) && (flow.idle_timeout, flow.hard_timeout) != (0, 0)
}

/// The order of conjunctions means nothing.
fn same(found: &[Action], wanted: &[Action]) -> bool {
    found == wanted
        || (plan::is_conjunctive(found)
            && BTreeSet::from_iter(found) == BTreeSet::from_iter(wanted))
}

/// Learned flows match the VLAN's id bits alone.
fn forget_learned(vlan: LocalVlan) -> FlowMod {
    FlowMod::Delete {
        table: Some(tunnel::UNICAST.number),
        matches: Match::any().vlan_id_bits(vlan.tag()),
        cookie: None,
    }
}

fn learned_vlan(matches: &Match) -> Option<LocalVlan> {
    let (tci, _mask) = matches
        .get(Field::VlanTci)
        .or(matches.get(Field::VlanVid))?;
    LocalVlan::new(u16::try_from(tci & 0xfff).ok()?)
}

#[cfg(test)]
mod tests;
