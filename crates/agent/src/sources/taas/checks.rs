//! Asking the server which taps still exist and where, after a start, a gap or a migration.
//!
//! The server can only be made to cast again the services of one host, with their flows. Every agent
//! hears that, so a port's new host is told too, even one with the stock agent. It never repeats a
//! mirror, so the old host hands that over itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use model::{Known, MacAddr, Port, PortId, Tap, TapRole, Uuid};
use neutron::api::{Filter, Reply, Request};
use neutron::{Body, ResourceType, taas};

use super::book::Book;
use super::is_misrouted;
use super::statuses::Statuses;
use crate::support::answer::Answer;
use crate::support::context::{StepContext, Timer};
use crate::support::job::{Blame, Job};

const TAPS_PER_PULL: usize = 50;
/// The server's casts travel by another queue than its answer. And it lists a new tap only once
/// some agent has reported it active.
const GRACE: Duration = Duration::from_secs(5);
/// The shortest wait before the server is asked whether a new flow is active. The waits then double.
const FIRST_POLL: Duration = Duration::from_millis(500);
/// A flow that is not active after this long is given up.
const PATIENCE: Duration = Duration::from_secs(120);
/// After this many calls in a row that only the mirrors' plug-in took, the server has no other.
const MOST_MISROUTED: u32 = 16;

pub(super) struct Checks {
    /// Taps whose ports are to be looked up, with the ports that were asked for.
    surveys: Job<Uuid, BTreeSet<PortId>>,
    /// Hosts whose services are to be cast again, with the time of the call.
    syncs: Job<String, Instant>,
    misrouted: u32,
    /// When to ask next about the flows that are not active yet.
    poll: Timer,
    /// What is not cast by then is gone.
    verdicts: BTreeMap<String, (Instant, Timer)>,
    /// Hosts yet to be asked for the stock agent's flows. Unset until the search begins.
    search: Option<Vec<String>>,
    handovers: Job<Uuid>,
    /// The new host and the MAC of each such mirror's port.
    destinations: BTreeMap<Uuid, (String, MacAddr)>,
}

fn home(port: &Port) -> &str {
    port.active_binding().map_or("", |it| &it.host)
}

fn ports_of(tap: &Tap) -> impl Iterator<Item = (PortId, &str)> {
    [(tap.port, &*tap.host)].into_iter().chain(tap.monitor())
}

impl Checks {
    pub fn new() -> Self {
        Self {
            surveys: Job::new(1),
            syncs: Job::new(1),
            misrouted: 0,
            poll: Timer::default(),
            verdicts: BTreeMap::new(),
            search: None,
            handovers: Job::new(4),
            destinations: BTreeMap::new(),
        }
    }

    pub fn check_all(&mut self, book: &Book, host: &str) {
        book.ours(host).for_each(|(id, _)| self.surveys.add(id));
        self.sync(host);
    }

    pub fn survey(&mut self, id: Uuid) {
        self.surveys.add(id);
    }

    pub fn sync(&mut self, host: &str) {
        self.syncs.add(host.to_owned());
    }

    /// The server casts nothing when a flow becomes active.
    pub fn poll_soon(&mut self, cx: &mut StepContext) {
        self.poll.expire_by(cx.now + FIRST_POLL, cx);
    }

    fn poll(&mut self, book: &mut Book, statuses: &Statuses, host: &str, cx: &mut StepContext) {
        let age = |&id: &Uuid| Some((id, cx.now - book.awaited_since(id, host)?));
        let ages = BTreeMap::from_iter(book.taps.keys().filter_map(age));
        let Some(&youngest) = ages.values().min() else {
            return;
        };
        for (_, other) in ages.keys().filter_map(|id| book.taps.get(id)?.monitor()) {
            self.sync(other);
        }
        let reason = "the server does not list it as active";
        book.remove(host, reason, |id, _| {
            ages.get(&id).is_some_and(|&it| it > PATIENCE) && !statuses.is_pending(id)
        });
        self.poll = cx.timer(youngest.clamp(FIRST_POLL, PATIENCE));
    }

    /// The stock agent fails on a port that is not plugged yet, so a move counts once it is active.
    pub fn port_pushed(&mut self, port: &Port, book: &mut Book, host: &str) {
        let home = home(port);
        if home == host {
            book.port_is_here(port.id);
        }
        for (&id, tap) in book.taps.iter().filter(|_| port.is_active_on(home)) {
            let has_moved = ports_of(tap).any(|(it, was_on)| it == port.id && was_on != home);
            let is_back = tap.port == port.id && self.destinations.contains_key(&id);
            if is_back || (has_moved && (home == host || tap.concerns(host))) {
                self.surveys.add(id);
            }
        }
    }

    /// Casts may have been lost, so nothing is judged by their absence.
    pub fn reset_backoff(&mut self) {
        for host in std::mem::take(&mut self.verdicts).into_keys() {
            self.syncs.add(host);
        }
        self.surveys.reset_backoff();
        self.syncs.reset_backoff();
        self.handovers.reset_backoff();
    }

    /// The stock agent's flows do not say where their services are, so its neighbours are asked in turn.
    pub fn search(&mut self, book: &mut Book, neighbours: impl FnOnce() -> Option<Vec<String>>) {
        if book.sought.is_empty() {
            self.search = None;
            return;
        }
        if self.syncs.has_waiting() || self.syncs.is_busy() {
            return;
        }
        self.search = self.search.take().or_else(neighbours);
        match self.search.as_mut().map(Vec::pop) {
            Some(Some(host)) => self.syncs.add(host),
            Some(None) if self.verdicts.is_empty() => {
                for (port, key) in std::mem::take(&mut book.sought) {
                    tracing::warn!(
                        "The stock agent copied port {port} to the tap service with taas_id {key}, but the server lists no such active tap flow: make it anew if it is wanted"
                    );
                }
                book.is_changed = true;
            }
            _ => {}
        }
    }

    pub fn step(&mut self, book: &mut Book, statuses: &Statuses, host: &str, cx: &mut StepContext) {
        if self.poll.fire(cx) {
            self.poll(book, statuses, host, cx);
        }
        for (asked, (sent, _)) in self.verdicts.extract_if(.., |_, it| it.1.has_expired(cx)) {
            let is_missing = |(&id, tap): (&Uuid, &Tap)| {
                let is_listed = book.last_heard(id).is_some_and(|time| time + GRACE >= sent);
                let is_its = tap.monitor().is_some_and(|it| it.1 == asked);
                let is_new = statuses.is_pending(id) || book.awaited_since(id, host).is_some();
                (is_its && !is_listed && !is_new).then_some(id)
            };
            let missing = BTreeSet::from_iter(book.taps.iter().filter_map(is_missing));
            let reason = "the server no longer lists it as active";
            book.remove(host, reason, |id, _| missing.contains(&id));
        }
        if let Some(batch) = self.surveys.take(cx, TAPS_PER_PULL, |_| true) {
            let taps = batch.items().filter_map(|id| book.taps.get(id));
            let ports = BTreeSet::from_iter(taps.flat_map(ports_of).map(|it| it.0));
            let request = Request::Pull {
                kind: ResourceType::Port,
                version: None,
                filter: Filter::Ids(ports.iter().map(|it| it.0).collect()),
            };
            if !ports.is_empty() {
                self.surveys.call(batch, ports, request, cx);
            }
        }
        // A service that has moved would be missed on its old host.
        if !self.surveys.is_busy()
            && !self.surveys.has_waiting()
            && let Some(batch) = self.syncs.take(cx, 1, |_| true)
            && let Some(asked) = batch.items().min().cloned()
        {
            let request = Request::Taas(taas::Request::Sync(asked));
            self.syncs.call(batch, cx.now, request, cx);
        }
        while let Some(batch) = self.handovers.take(cx, 1, |_| true) {
            self.destinations.retain(|id, _| book.taps.contains_key(id));
            if let Some(id) = batch.first()
                && let Some((host, mac)) = self.destinations.get(&id).cloned()
                && let Some(tap) = book.taps.get(&id)
                && let TapRole::Mirror(mirror) = &tap.role
            {
                let request = taas::Request::HandOver {
                    host,
                    id,
                    port: (tap.port, mac),
                    mirror: mirror.clone(),
                };
                self.handovers.call(batch, (), Request::Taas(request), cx);
            }
        }
    }

    pub fn answered(&mut self, answer: &Answer, book: &mut Book, host: &str, cx: &mut StepContext) {
        self.surveyed(answer, book, host, cx);
        self.synced(answer, cx);
        let Some((batch, ())) = self.handovers.finish(answer.id) else {
            return;
        };
        let Some((&id, (other, _))) = batch
            .first()
            .and_then(|it| self.destinations.get_key_value(&it))
        else {
            return;
        };
        if let Err(error) = &answer.result {
            tracing::warn!(
                "Cannot hand tap mirror {id} to host {other:?}, which needs the taas extension: {error}"
            );
            return self.handovers.retry(batch, Blame::Peer, cx);
        }
        self.destinations.remove(&id);
        book.remove(host, "it has left this host", |it, _| it == id);
    }

    fn surveyed(&mut self, answer: &Answer, book: &mut Book, host: &str, cx: &mut StepContext) {
        let Some((batch, mut absent)) = self.surveys.finish(answer.id) else {
            return;
        };
        let objects = match answer.read(Reply::try_as_objects_ref) {
            Ok(objects) => objects,
            Err(error) => {
                tracing::warn!("Cannot look up the ports of taps: {error}");
                return self.surveys.retry(batch, error.blame(), cx);
            }
        };
        self.surveys.succeeded();
        for object in &objects.0 {
            absent.remove(&PortId(object.id));
            let Body::Port(Known::Is(port)) = &object.body else {
                continue;
            };
            let home = home(port);
            book.monitor_is_on(port.id, home);
            if home == host {
                book.port_is_here(port.id);
            }
            let is_its_mirror = |tap: &Tap| tap.port == port.id && tap.key().is_none();
            for &id in batch.items() {
                if !book.taps.get(&id).is_some_and(is_its_mirror) {
                    continue;
                }
                self.destinations.remove(&id);
                let has_left = home != host && port.is_active_on(home);
                if has_left && book.is_left_over(id) {
                    tracing::warn!(
                        "Tap mirror {id} does not follow its port to host {home:?}, since it may have been deleted while this agent was away: make it anew if it is wanted"
                    );
                    book.remove(host, "its port has left this host", |it, _| it == id);
                } else if has_left {
                    self.destinations.insert(id, (home.to_owned(), port.mac));
                    self.handovers.add(id);
                }
            }
        }
        absent
            .into_iter()
            .for_each(|it| book.port_deleted(it, host));
        let taps = batch.items().filter_map(|id| book.taps.get(id));
        for (_, other) in taps.filter_map(Tap::monitor) {
            self.sync(other);
        }
        // A service that has come here may bring flows that never became active.
        if batch
            .items()
            .any(|&id| book.awaited_since(id, host).is_some())
        {
            self.poll_soon(cx);
        }
    }

    fn synced(&mut self, answer: &Answer, cx: &mut StepContext) {
        let Some((batch, sent)) = self.syncs.finish(answer.id) else {
            return;
        };
        match &answer.result {
            Ok(_) => {
                self.misrouted = 0;
                for asked in batch.items() {
                    self.verdicts.insert(asked.clone(), (sent, cx.timer(GRACE)));
                }
            }
            Err(error) if is_misrouted(error) && self.misrouted < MOST_MISROUTED => {
                self.misrouted += 1;
                self.syncs.retry(batch, Blame::Race, cx);
            }
            Err(error) if is_misrouted(error) => {
                self.misrouted = 0;
                tracing::warn!(
                    "The server seems to have the tapmirror plug-in, and not taas: {error}"
                );
            }
            Err(error) => {
                tracing::warn!("Cannot get taps from the server's taas plug-in: {error}");
                self.syncs.retry(batch, Blame::Peer, cx);
            }
        }
    }
}
