//! The taps of the `taas` extension, from the server's casts and the switch's record.

mod absence;
mod book;
mod checks;
mod statuses;
#[cfg(test)]
mod tests;
mod ways;

use std::collections::BTreeSet;
use std::sync::Arc;

use model::{Known, PortId, Tap, TapKey, TapRole, Taps};
use neutron::taas::{self, Cast, Kind};
use neutron::{Body, Notification, Object, ResourceType};
use plan::taps::TapFacts;
use plan::{Config, Fact, Generation, Owner, Planner};

use self::absence::Absence;
use self::book::Book;
use self::checks::Checks;
use self::statuses::{Outcome, Statuses};
use self::ways::Ways;
use super::resync::Resync;
use super::source::{Shared, Source};
use super::switch::taps::FoundTaps;
use crate::messages::CallError;
use crate::support::answer::Answer;
use crate::support::context::StepContext;
use crate::targets::target::PlanChange;

pub(super) struct Taas {
    book: Book,
    absence: Absence,
    checks: Checks,
    statuses: Statuses,
    ways: Ways,
    has_record: bool,
    database_is_lost: bool,
    knows_all_mirrors: bool,
    running_keys: Option<BTreeSet<TapKey>>,
    told: Option<Arc<TapFacts>>,
    /// The last generation in which the taps' plan changed.
    planned: Generation,
}

/// The server's two plug-ins share one queue, and the mirrors' fails on what is meant for the other.
fn is_misrouted(error: &CallError) -> bool {
    matches!(error, CallError::Failed(text) if text.contains("TapMirrorPlugin"))
}

impl Taas {
    pub fn new() -> Self {
        Self {
            book: Book::default(),
            absence: Absence::default(),
            checks: Checks::new(),
            statuses: Statuses::new(),
            ways: Ways::new(),
            has_record: false,
            database_is_lost: false,
            knows_all_mirrors: false,
            running_keys: None,
            told: None,
            planned: Generation::default(),
        }
    }

    /// While nothing could be recorded, the casts are safer in the broker.
    fn listens(&self) -> bool {
        self.has_record && !self.database_is_lost
    }

    fn on_found(&mut self, found: &FoundTaps, host: &str) {
        match found {
            FoundTaps::Record(_) if self.has_record => {}
            FoundTaps::Record(record) => {
                self.has_record = true;
                self.absence.begins(&record.by_id);
                for (&id, tap) in &record.by_id {
                    self.book.inherit(id, tap.clone());
                }
                self.book.seek(record.sought.iter().copied());
                for (other, &address) in &record.addresses {
                    self.ways.addresses.entry(other.clone()).or_insert(address);
                }
                self.ways.free_keys.clone_from(&record.free_keys);
                self.checks.check_all(&self.book, host);
            }
            &FoundTaps::Database { is_lost } => {
                self.database_is_lost = is_lost;
                if is_lost {
                    self.absence.begins(&self.book.taps);
                } else {
                    self.checks.reset_backoff();
                }
            }
            FoundTaps::RunningKeys(keys) => {
                (self.running_keys, self.book.is_changed) = (Some(keys.clone()), true);
            }
            FoundTaps::StockFlows(tapped) => self.book.seek(tapped.iter().copied()),
            FoundTaps::StockMirrors(mirrors) => {
                for (&id, tap) in mirrors {
                    let mut tap = tap.clone();
                    host.clone_into(&mut tap.host);
                    self.book.inherit(id, tap);
                    self.checks.survey(id);
                }
                (self.knows_all_mirrors, self.book.is_changed) = (true, true);
            }
        }
    }

    fn on_cast(&mut self, cast: &Cast, host: &str, cx: &mut StepContext) {
        let (id, is_created) = (cast.id, cast.role.is_some());
        // The server names no host for a port that is bound nowhere.
        let is_ours_to_report = match cast.host.as_deref() {
            Some("") => !is_created && self.book.taps.get(&id).is_some_and(|it| it.concerns(host)),
            named => named == Some(host),
        };
        self.absence.heard(cast, host, cx);
        match cast.tap() {
            Some(_) if cast.is_late && cast.kind == Kind::Mirror => {}
            Some(tap) if cast.is_late => self.on_late_tap(cast, tap, host, cx),
            Some(tap) => self.on_tap(cast, tap, host, cx),
            None if is_created => {}
            None => self.book.deleted(id, cast.port, host),
        }
        let is_news = !is_created || (!cast.is_active && self.book.taps.contains_key(&id));
        if is_ours_to_report && is_news && cast.kind != Kind::Mirror {
            self.statuses.report(cast.kind, id, is_created, cx.now);
        }
    }

    fn on_tap(&mut self, cast: &Cast, tap: Tap, host: &str, cx: &mut StepContext) {
        let id = cast.id;
        // Only once: the repeat may again lack the service, if that is another kind of agent's.
        let lacks_service = !self.book.taps.contains_key(&id)
            && matches!(&tap.role, TapRole::Flow(flow)
                if flow.service_host == host && !self.book.taps.contains_key(&flow.service));
        self.book.created(id, tap, cast.is_active, host, cx.now);
        if lacks_service && self.book.taps.contains_key(&id) {
            self.checks.sync(host);
        }
        if self.book.awaited_since(id, host).is_some() {
            self.checks.poll_soon(cx);
        }
    }

    /// It is only a reason to ask: a tap that never became active is deleted without a cast.
    fn on_late_tap(&mut self, cast: &Cast, tap: Tap, host: &str, cx: &StepContext) {
        if tap.concerns(host) {
            self.checks.survey(cast.id);
        }
        if !self.book.taps.contains_key(&cast.id) {
            (self.book).created(cast.id, tap, cast.is_active, host, cx.now);
            self.book.await_repeat(cast.id);
        }
    }

    fn on_missed(&mut self, host: &str) {
        self.absence.casts_are_lost(&mut self.book, host);
        self.checks.check_all(&self.book, host);
    }

    fn on_push(&mut self, object: &Object, host: &str) {
        match &object.body {
            Body::Port(Known::Is(port)) => self.checks.port_pushed(port, &mut self.book, host),
            Body::Port(Known::Absent) => self.book.port_deleted(PortId(object.id), host),
            body if body.resource_type() == ResourceType::Network => {
                self.ways.network_pushed(object);
            }
            _ => {}
        }
    }

    fn on_answer(&mut self, answer: &Answer, host: &str, cx: &mut StepContext) {
        self.checks.answered(answer, &mut self.book, host, cx);
        self.ways.answered(answer, cx);
        match self.statuses.answered(answer, cx) {
            Some(Outcome::Unknown(unknown)) => {
                (self.book).remove(host, "the server does not have it", |id, _| id == unknown);
            }
            // Only now would the server repeat it.
            Some(Outcome::Active(id)) if self.book.awaited_since(id, host).is_some() => {
                let monitor = self.book.taps.get(&id).and_then(Tap::monitor);
                if let Some((_, home)) = monitor {
                    self.checks.sync(home);
                }
            }
            _ => {}
        }
    }

    fn publish(&mut self, host: &str, cx: &mut StepContext) {
        let Self { book, ways, .. } = self;
        if !self.has_record || !(book.is_changed || ways.is_changed) {
            return;
        }
        (book.is_changed, ways.is_changed) = (false, false);
        let travelling = || {
            book.ours(host)
                .filter_map(|(_, it)| it.far_host(host).zip(it.key()))
        };
        let hosts = BTreeSet::from_iter(travelling().map(|it| it.0));
        ways.need(&hosts, travelling().map(|it| it.1).collect());
        let address_of = |other: &str| Some((other.to_owned(), *ways.addresses.get(other)?));
        // What is awaited is not recorded either, or the next run would take it for confirmed.
        let carried = || {
            book.ours(host)
                .filter(|it| book.awaited_since(it.0, host).is_none())
        };
        let ids = carried().map(|(id, _)| id);
        let facts = TapFacts {
            host: host.to_owned(),
            taps: Taps {
                by_id: carried().map(|(id, it)| (id, it.clone())).collect(),
                addresses: hosts.into_iter().filter_map(address_of).collect(),
                free_keys: ways.free_keys.clone(),
                sought: book.sought.clone(),
            },
            unconfirmed: ids.filter(|&id| book.last_heard(id).is_none()).collect(),
            running_keys: self.running_keys.clone(),
            keys_in_use: book.taps.values().filter_map(|it| it.key()).collect(),
            knows_all_mirrors: self.knows_all_mirrors,
        };
        if self.told.as_deref() != Some(&facts) {
            cx.learn(Fact::Taps(self.told.insert(facts.into()).clone()));
        }
    }

    /// The hosts that the stock agent's copies can have gone to. `None` until their names are known.
    fn neighbours(ways: &mut Ways, planner: &Planner) -> Option<Vec<String>> {
        let tunnels = BTreeSet::from_iter(planner.tunnels().map(|(peer, _)| peer.address));
        if !tunnels.is_empty() && !ways.has_listing {
            ways.list();
            return None;
        }
        let hosts = ways.addresses.iter().filter(|it| tunnels.contains(it.1));
        Some(hosts.map(|(host, _)| host.clone()).collect())
    }
}

impl Source for Taas {
    fn topics(&self, config: &Config) -> Vec<String> {
        let listens = config.has_taas() && self.listens();
        Vec::from_iter(listens.then(|| taas::AGENT_TOPIC.into()))
    }

    fn taps_found(&mut self, found: &FoundTaps, shared: &Shared<'_>) {
        self.on_found(found, shared.host);
    }

    fn notified(&mut self, cast: &Notification, shared: &mut Shared<'_>, cx: &mut StepContext) {
        match cast {
            _ if !shared.planner.config().has_taas() => {}
            Notification::Tap(cast) => self.on_cast(cast, shared.host, cx),
            Notification::TapsMissed => self.on_missed(shared.host),
            Notification::Push(objects) => {
                (objects.0.iter()).for_each(|it| self.on_push(it, shared.host));
            }
            Notification::TunnelUpdate(peer) => {
                if let Some(tunnels) = &shared.planner.config().tunnels {
                    self.ways.endpoint_announced(*peer, &tunnels.types);
                }
            }
            Notification::TunnelDelete(peer) => self.ways.endpoint_deleted(peer.address),
            _ => {}
        }
    }

    fn answered(&mut self, answer: &Answer, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if shared.planner.config().has_taas() {
            self.on_answer(answer, shared.host, cx);
        }
    }

    fn plan_changed(&mut self, change: &PlanChange<'_>, _: &mut Shared<'_>, _: &mut StepContext) {
        if *change.owner == Owner::Taps {
            self.planned = change.generation;
        }
    }

    fn derive_facts(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        self.publish(shared.host, cx);
    }

    fn step(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if !self.listens() {
            return;
        }
        let (book, planner) = (&mut self.book, shared.planner);
        (self.absence).step(book, &mut self.checks, shared.host, cx);
        if shared.is_registered {
            // A service's key is given out again as soon as it is reported gone.
            if !book.is_changed && shared.installed >= self.planned {
                self.statuses.step(cx);
            }
            (self.checks).search(book, || Self::neighbours(&mut self.ways, planner));
            self.checks.step(book, &self.statuses, shared.host, cx);
            if let Some(tunnels) = &planner.config().tunnels {
                self.ways.step(tunnels, cx);
            }
        }
        if book.is_changed {
            cx.timer(std::time::Duration::ZERO);
        }
    }

    fn reset_backoff(&mut self) {
        self.checks.reset_backoff();
        self.statuses.reset_backoff();
        self.ways.reset_backoff();
    }

    /// Not at an audit: the server tells every agent of every tap that is asked for.
    fn resync(&mut self, resync: Resync, shared: &mut Shared<'_>, _: &mut StepContext) {
        if resync == Resync::Rest && self.has_record {
            self.checks.check_all(&self.book, shared.host);
            self.ways.check_keys();
        }
    }

    fn replay(&mut self, _: &Planner, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if !shared.planner.config().has_taas() {
            *self = Self {
                database_is_lost: self.database_is_lost,
                ..Self::new()
            };
        } else if !self.has_record {
            // The extension was off, so the record that will be found is of nothing that runs.
            self.running_keys.get_or_insert_default();
        }
        cx.facts.extend(self.told.clone().map(Fact::Taps));
    }
}
