//! Saved facts: when they are written, when they are given up, and when they stand in for the server.
//!
//! The file never allows more than the switch does: it is removed before any revocation is applied.
//! It is used only until the server is first heard from, so it never overrules the server.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use neutron::{Cache, Change, PortId, Query, Snapshot, Uuid};
use plan::{Fact, LocalVlan, Planner, VlanRecord};

use crate::agent::{Effect, SavedFacts, SwitchIdentity, Turn};

/// How long the server is given to answer before saved facts are used.
const GRACE: Duration = Duration::from_secs(2);
/// Changes are gathered for this long, and saved together.
const SAVE_DELAY: Duration = Duration::from_secs(1);
/// After a revocation there is no file until then.
const REPLACE_DELAY: Duration = Duration::from_millis(200);
/// Facts that stay true are saved again this often in each maximum age, to renew their date.
const RENEWALS: u32 = 10;

/// When facts were last known to be the server's. The clock may not reach back that far.
#[derive(Clone, Copy)]
struct Age(Duration, Instant);

impl Age {
    fn at(self, now: Instant) -> Duration {
        self.0.saturating_add(now - self.1)
    }
}

enum File {
    None,
    /// An earlier run's.
    Found(Found),
    Written(Snapshot),
}

struct Found {
    facts: SavedFacts,
    usable_from: Instant,
    in_use: bool,
    /// The VLANs that have been given their saved table.
    tables_given: BTreeSet<LocalVlan>,
}

pub(in crate::agent) struct Memory {
    host: String,
    max_age: Duration,
    file: File,
    system_id: Option<Option<String>>,
    switch_was_blank: bool,
    age: Option<Age>,
    heard: bool,
    save_at: Option<Instant>,
    renew_at: Option<Instant>,
    /// The last tables saved. They outlast their ports' removal, since that precedes a reboot.
    tables: Vec<neutron::FdbEntries>,
    /// What the cache asked for, and saved facts might answer.
    missing: BTreeSet<(Query, Uuid)>,
    /// What the cache has from saved facts, and the server has not answered for yet.
    unconfirmed: BTreeSet<(Query, Uuid)>,
    /// The ports that depend on any of that.
    remembered: BTreeSet<PortId>,
    /// What the server has long failed to answer for. Its ports are left out of the file, so that
    /// the others' date can be renewed.
    overdue: BTreeSet<(Query, Uuid)>,
}

impl Memory {
    pub fn new(host: String, max_age: Duration) -> Self {
        Self {
            host,
            max_age,
            file: File::None,
            system_id: None,
            switch_was_blank: false,
            age: None,
            heard: false,
            save_at: None,
            renew_at: None,
            tables: Vec::new(),
            missing: BTreeSet::new(),
            unconfirmed: BTreeSet::new(),
            remembered: BTreeSet::new(),
            overdue: BTreeSet::new(),
        }
    }

    /// How long a pull may go unanswered before it is overdue.
    pub fn patience(&self) -> Duration {
        self.max_age / 4
    }

    pub fn found(&mut self, facts: SavedFacts, turn: &mut Turn) {
        let is_for_another_host = facts.host != self.host;
        self.age = Some(Age(facts.age, turn.now));
        self.file = File::Found(Found {
            facts,
            usable_from: turn.now + GRACE,
            in_use: false,
            tables_given: BTreeSet::new(),
        });
        if is_for_another_host {
            self.discard("they are another host's", turn);
        }
    }

    /// Comes before anything is written to the switch, so before its mark is renewed.
    pub fn switch_seen(&mut self, switch: SwitchIdentity, turn: &mut Turn) {
        match &self.file {
            File::Found(found) if found.facts.system_id != switch.system_id => {
                self.discard("they are for another Open vSwitch system id", turn);
            }
            File::Found(_) if !switch.is_marked => {
                self.discard("another agent has run since they were saved", turn);
            }
            _ => {}
        }
        self.system_id = Some(switch.system_id);
    }

    pub fn switch_is_blank(&mut self) {
        self.switch_was_blank = true;
    }

    /// The file could not be removed, and the switch's mark is withdrawn instead.
    pub fn give_up(&mut self) {
        (self.max_age, self.file) = (Duration::ZERO, File::None);
    }

    fn discard(&mut self, reason: &str, turn: &mut Turn) {
        tracing::warn!("The saved facts are not used: {reason}");
        self.invalidate(turn);
    }

    fn invalidate(&mut self, turn: &mut Turn) {
        if !matches!(std::mem::replace(&mut self.file, File::None), File::None) {
            turn.effects.push(Effect::ForgetFacts);
        }
    }

    /// The server has said something about a resource, which an earlier run's file may contradict.
    pub fn server_heard(&mut self, turn: &mut Turn) {
        if let File::Found(found) = &mut self.file {
            self.tables = std::mem::take(&mut found.facts.snapshot.tables);
            self.invalidate(turn);
        }
        if !std::mem::replace(&mut self.heard, true) {
            self.missing.clear();
            self.outdated(turn);
        }
    }

    pub fn confirmed(&mut self, query: Query, ids: &[Uuid], turn: &mut Turn) {
        self.server_heard(turn);
        for &id in ids {
            self.unconfirmed.remove(&(query, id));
        }
    }

    /// Call before the planner learns of `change`.
    pub fn changed(&mut self, change: &Change, turn: &mut Turn) {
        match (&self.file, change) {
            (File::Found(_), &Change::Missing(query, id)) => {
                self.missing.insert((query, id));
            }
            (_, Change::Missing(..)) => {}
            (File::Written(saved), _) if saved.is_revoked_by(change) => {
                self.invalidate(turn);
                self.save_at = Some(turn.now + REPLACE_DELAY);
            }
            _ => self.outdated(turn),
        }
    }

    pub fn outdated(&mut self, turn: &Turn) {
        self.save_at.get_or_insert(turn.now + SAVE_DELAY);
    }

    /// Answers from saved facts what the cache misses. Returns whether it did.
    pub fn recall(&mut self, cache: &mut Cache, planner: &mut Planner, turn: &mut Turn) -> bool {
        let File::Found(found) = &mut self.file else {
            return false;
        };
        if !self.switch_was_blank || self.system_id.is_none() || !turn.is_due(found.usable_from) {
            return false;
        }
        if self.age.is_none_or(|age| age.at(turn.now) > self.max_age) {
            self.discard("they are older than [agent] saved_facts_max_age", turn);
            return false;
        }
        let snapshot = &found.facts.snapshot;
        if !std::mem::replace(&mut found.in_use, true) {
            tracing::warn!(
                "The server has not answered; using the saved facts about {} port(s), which are {} s old",
                snapshot.port_count(),
                found.facts.age.as_secs()
            );
        }

        let wanted: Vec<VlanRecord> = planner.tables_wanted().cloned().collect();
        let given = std::mem::take(&mut found.tables_given);
        for record in wanted {
            found.tables_given.insert(record.vlan);
            let mut tables = snapshot
                .tables
                .iter()
                .filter(|_| !given.contains(&record.vlan));
            if let Some(table) = tables
                .find(|table| table.network == record.network && table.carrier == record.carrier)
            {
                planner.learn(Fact::FdbAdd(table.clone()));
            }
        }

        let recalled: Vec<_> = std::mem::take(&mut self.missing)
            .into_iter()
            .filter(|&(query, id)| cache.recall(snapshot, query, id))
            .collect();
        self.unconfirmed.extend(&recalled);
        !recalled.is_empty()
    }

    /// Tells the planner which ports rest on saved facts.
    pub fn share_remembered(&mut self, cache: &Cache, planner: &mut Planner) {
        if self.unconfirmed.is_empty() && self.remembered.is_empty() {
            return;
        }
        self.unconfirmed
            .retain(|&(query, id)| cache.keeps(query, id));
        let remembered = cache.ports_needing(&self.unconfirmed);
        for &id in remembered.symmetric_difference(&self.remembered) {
            planner.learn(Fact::Remembered(id, remembered.contains(&id)));
        }
        self.remembered = remembered;
    }

    /// `overdue` is `None` if anything else that the server has sent can have been missed.
    pub fn step(
        &mut self,
        overdue: Option<BTreeSet<(Query, Uuid)>>,
        cache: &Cache,
        planner: &Planner,
        turn: &mut Turn,
    ) {
        if !self.heard || self.max_age.is_zero() {
            return;
        }
        let is_current = (overdue.as_ref()).is_some_and(|it| self.unconfirmed.is_subset(it));
        if let Some(overdue) = overdue.filter(|overdue| *overdue != self.overdue) {
            self.overdue = overdue;
            self.outdated(turn);
        }
        if is_current || self.age.is_none() {
            self.age = Some(Age(Duration::ZERO, turn.now));
        }
        let renewal = self.renew_at.filter(|_| is_current);
        if self
            .save_at
            .or(renewal)
            .is_some_and(|time| turn.is_due(time))
        {
            self.save(cache, planner, turn);
        }
    }

    pub fn save_at_exit(&mut self, cache: &Cache, planner: &Planner, turn: &mut Turn) {
        self.renew_at = None;
        self.save(cache, planner, turn);
    }

    fn save(&mut self, cache: &Cache, planner: &Planner, turn: &mut Turn) {
        let (true, Some(system_id), Some(age)) = (
            self.heard && !self.max_age.is_zero(),
            &self.system_id,
            self.age,
        ) else {
            return;
        };
        let mut snapshot = cache.snapshot();
        for id in cache.ports_needing(&self.overdue) {
            snapshot.forget_port(id);
        }
        snapshot.tables = planner.tables().collect();
        for old in std::mem::take(&mut self.tables) {
            let mut tables = snapshot.tables.iter();
            let is_replaced =
                tables.any(|new| (new.network, &new.carrier) == (old.network, &old.carrier));
            if !is_replaced && snapshot.has_network(old.network) {
                snapshot.tables.push(old);
            }
        }
        self.tables.clone_from(&snapshot.tables);
        self.save_at = None;
        let is_saved = matches!(&self.file, File::Written(saved) if saved.is_as_good_as(&snapshot));
        if is_saved && self.renew_at.is_some_and(|time| !turn.is_due(time)) {
            return;
        }
        turn.effects.push(Effect::SaveFacts(Box::new(SavedFacts {
            host: self.host.clone(),
            system_id: system_id.clone(),
            age: age.at(turn.now),
            snapshot: snapshot.clone(),
        })));
        self.file = File::Written(snapshot);
        let renew_at = turn.now + (self.max_age / RENEWALS).max(SAVE_DELAY);
        self.renew_at = Some(renew_at);
        turn.is_due(renew_at);
    }
}
