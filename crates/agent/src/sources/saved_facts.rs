//! Saved facts: when they are written, when they are given up, and when they stand in for the server.
//!
//! The file never allows more than the switch does: it is removed before any revocation is applied.
//! It is used only until the server is first heard from, so it never overrules the server.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use model::{FdbEntries, Known, PortId, SavedPort, Update, Uuid};
use neutron::{Cache, Change, Query, Snapshot};
use plan::{Fact, LocalVlan, Planner};

use super::switch::notice::SwitchIdentity;
use crate::messages::{Effect, SavedFacts};
use crate::support::context::{StepContext, Timer};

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

#[derive(Default)]
enum File {
    #[default]
    None,
    /// An earlier run's.
    Found(Found),
    Written(Snapshot),
}

struct Found {
    facts: SavedFacts,
    grace: Timer,
    in_use: bool,
    /// The VLANs that have been given their saved table.
    tables_given: BTreeSet<LocalVlan>,
}

#[derive(Default)]
pub(crate) struct SavedFactsState {
    host: String,
    max_age: Duration,
    file: File,
    system_id: Option<Option<String>>,
    switch_was_blank: bool,
    age: Option<Age>,
    heard: bool,
    save_timer: Timer,
    renewal: Timer,
    /// The last tables saved. They outlast their ports' removal, since that precedes a reboot.
    tables: Vec<FdbEntries>,
    /// What the cache asked for, and saved facts might answer.
    missing: BTreeSet<(Query, Uuid)>,
    /// What the cache has from saved facts, and the server has not answered for yet.
    unconfirmed: BTreeSet<(Query, Uuid)>,
    /// The ports that depend on any of that.
    dependent_ports: BTreeSet<PortId>,
    /// What the planner has been given for the guests of held ports.
    saved_ports: Option<Vec<Update>>,
    /// What the server has long failed to answer for. Its ports are left out of the file, so that
    /// the others' date can be renewed.
    overdue: BTreeSet<(Query, Uuid)>,
}

impl SavedFactsState {
    pub fn new(host: String, max_age: Duration) -> Self {
        Self {
            host,
            max_age,
            ..Self::default()
        }
    }

    /// How long a pull may go unanswered before it is overdue.
    pub fn patience(&self) -> Duration {
        self.max_age / 4
    }

    pub fn found(&mut self, facts: SavedFacts, cx: &mut StepContext) {
        let is_for_another_host = facts.host != self.host;
        self.age = Some(Age(facts.age, cx.now));
        self.file = File::Found(Found {
            facts,
            grace: cx.timer(GRACE),
            in_use: false,
            tables_given: BTreeSet::new(),
        });
        if is_for_another_host {
            self.discard("they are another host's", cx);
        }
    }

    /// Comes before anything is written to the switch, so before its mark is renewed.
    pub fn switch_seen(&mut self, switch: SwitchIdentity, cx: &mut StepContext) {
        match &self.file {
            File::Found(found) if found.facts.system_id != switch.system_id => {
                self.discard("they are for another Open vSwitch system id", cx);
            }
            File::Found(_) if !switch.is_marked => {
                self.discard("another agent has run since they were saved", cx);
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
        self.max_age = Duration::ZERO;
        self.file = File::None;
    }

    fn discard(&mut self, reason: &str, cx: &mut StepContext) {
        tracing::warn!("The saved facts are not used: {reason}");
        self.invalidate(cx);
    }

    fn invalidate(&mut self, cx: &mut StepContext) {
        if !matches!(std::mem::take(&mut self.file), File::None) {
            cx.effects.push(Effect::ForgetFacts);
        }
    }

    /// The server has said something about a resource, which an earlier run's file may contradict.
    pub fn server_heard(&mut self, cx: &mut StepContext) {
        if let File::Found(found) = &mut self.file {
            self.tables = std::mem::take(&mut found.facts.snapshot.tables);
            self.invalidate(cx);
        }
        if !std::mem::replace(&mut self.heard, true) {
            self.missing.clear();
            self.outdated(cx);
        }
    }

    pub fn confirmed(&mut self, query: Query, ids: &[Uuid], cx: &mut StepContext) {
        self.server_heard(cx);
        for &id in ids {
            self.unconfirmed.remove(&(query, id));
        }
    }

    /// Call before the planner learns of `change`.
    pub fn changed(&mut self, change: &Change, cx: &mut StepContext) {
        match (&self.file, change) {
            (File::Found(_), &Change::Missing(query, id)) => {
                self.missing.insert((query, id));
            }
            (_, Change::Missing(..)) => {}
            (File::Written(saved), _) if saved.is_revoked_by(change) => {
                self.invalidate(cx);
                self.save_timer = cx.timer(REPLACE_DELAY);
            }
            _ => self.outdated(cx),
        }
    }

    /// l2population's entries are saved too, though they revoke nothing.
    pub fn observe(&mut self, fact: &Fact, planner: &Planner, cx: &mut StepContext) {
        if let Fact::FdbTable(it)
        | Fact::PartialFdbTable(it)
        | Fact::FdbAdd(it)
        | Fact::FdbRemove(it) = fact
            && planner.fdb_vlan_of(it.network, &it.segment_type).is_some()
        {
            self.outdated(cx);
        }
    }

    fn outdated(&mut self, cx: &mut StepContext) {
        self.save_timer.expire_by(cx.now + SAVE_DELAY, cx);
    }

    /// Has a new planner told again what rests on saved facts.
    pub fn replay(&mut self, cx: &mut StepContext) {
        for update in self.saved_ports.iter().flatten() {
            cx.learn(Fact::Resource(update.clone()));
        }
        self.dependent_ports.clear();
        if let File::Found(found) = &mut self.file {
            found.tables_given.clear();
        }
    }

    /// Held ports forward while the server is away, so their guests go on asking for leases.
    pub fn publish_saved_ports(&mut self, planner: &Planner, cx: &mut StepContext) {
        if let File::Found(found) = &self.file
            && self.saved_ports.is_none()
            && self.system_id.is_some()
            && self.age.is_some_and(|age| age.at(cx.now) <= self.max_age)
            && planner.config().services.is_any_on()
        {
            let updates = Vec::from_iter(found.facts.snapshot.saved_ports());
            for update in self.saved_ports.insert(updates) {
                cx.learn(Fact::Resource(update.clone()));
            }
        }
    }

    pub fn withdraw_saved_ports(&mut self, cx: &mut StepContext) {
        let updates = self.saved_ports.take().into_iter().flatten();
        for id in updates.filter_map(|it| it.key().id::<SavedPort>()) {
            cx.learn(Fact::Resource(Update::new::<SavedPort>(id, Known::Unknown)));
        }
    }

    /// Answers from saved facts what the cache misses. Returns whether it did.
    pub fn restore(&mut self, cache: &mut Cache, planner: &Planner, cx: &mut StepContext) -> bool {
        let File::Found(found) = &mut self.file else {
            return false;
        };
        if !self.switch_was_blank || self.system_id.is_none() || found.grace.is_running(cx) {
            return false;
        }
        if self.age.is_none_or(|age| age.at(cx.now) > self.max_age) {
            self.discard("they are older than [agent] saved_facts_max_age", cx);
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

        let given = std::mem::take(&mut found.tables_given);
        for record in planner.incomplete_fdb_tables() {
            found.tables_given.insert(record.vlan);
            let is_its = |table: &&FdbEntries| {
                table.network == record.network && table.segment_type == record.segment_type
            };
            if !given.contains(&record.vlan)
                && let Some(table) = snapshot.tables.iter().find(is_its)
            {
                cx.learn(Fact::FdbAdd(table.clone()));
            }
        }

        let restored: Vec<_> = std::mem::take(&mut self.missing)
            .into_iter()
            .filter(|&(query, id)| cache.restore(snapshot, query, id))
            .collect();
        self.unconfirmed.extend(&restored);
        !restored.is_empty()
    }

    /// Tells the planner which ports rest on saved facts.
    pub fn publish_dependent_ports(&mut self, cache: &Cache, cx: &mut StepContext) {
        if self.unconfirmed.is_empty() && self.dependent_ports.is_empty() {
            return;
        }
        self.unconfirmed
            .retain(|&(query, id)| cache.keeps(query, id));
        let dependent_ports = cache.ports_needing(&self.unconfirmed);
        for &id in dependent_ports.symmetric_difference(&self.dependent_ports) {
            cx.learn(Fact::FromSavedFacts(id, dependent_ports.contains(&id)));
        }
        self.dependent_ports = dependent_ports;
    }

    /// `overdue` is `None` if anything else that the server has sent can have been missed.
    pub fn step(
        &mut self,
        overdue: Option<BTreeSet<(Query, Uuid)>>,
        cache: &Cache,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        if !self.heard || self.max_age.is_zero() {
            return;
        }
        let is_current = (overdue.as_ref()).is_some_and(|it| self.unconfirmed.is_subset(it));
        if let Some(overdue) = overdue.filter(|overdue| *overdue != self.overdue) {
            self.overdue = overdue;
            self.outdated(cx);
        }
        if is_current || self.age.is_none() {
            self.age = Some(Age(Duration::ZERO, cx.now));
        }
        let is_renewal = is_current && !self.save_timer.is_set() && self.renewal.has_expired(cx);
        if is_renewal || self.save_timer.has_expired(cx) {
            self.save(cache, planner, cx);
        }
    }

    pub fn save_at_exit(&mut self, cache: &Cache, planner: &Planner, cx: &mut StepContext) {
        self.renewal.stop();
        self.save(cache, planner, cx);
    }

    fn save(&mut self, cache: &Cache, planner: &Planner, cx: &mut StepContext) {
        let (Some(system_id), Some(age)) = (&self.system_id, self.age) else {
            return;
        };
        if !self.heard || self.max_age.is_zero() {
            return;
        }
        let mut snapshot = cache.snapshot();
        for id in cache.ports_needing(&self.overdue) {
            snapshot.forget_port(id);
        }
        snapshot.tables = planner.complete_fdb_tables().collect();
        for old in std::mem::take(&mut self.tables) {
            let mut tables = snapshot.tables.iter();
            let is_replaced = tables
                .any(|new| (new.network, &new.segment_type) == (old.network, &old.segment_type));
            if !is_replaced && snapshot.has_network(old.network) {
                snapshot.tables.push(old);
            }
        }
        self.tables.clone_from(&snapshot.tables);
        self.save_timer.stop();
        let is_saved = matches!(&self.file, File::Written(saved) if saved.is_as_good_as(&snapshot));
        if is_saved && self.renewal.is_running(cx) {
            return;
        }
        cx.effects.push(Effect::SaveFacts(Box::new(SavedFacts {
            host: self.host.clone(),
            system_id: system_id.clone(),
            age: age.at(cx.now),
            snapshot: snapshot.clone(),
        })));
        self.file = File::Written(snapshot);
        self.renewal = cx.timer((self.max_age / RENEWALS).max(SAVE_DELAY));
    }
}
