//! The taps that are known.
//!
//! Those with an end on this host are carried and recorded. Other hosts' services and flows are only
//! a reason to ask the server when their port comes here.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use model::{PortId, Tap, TapKey, TapRole, Uuid};
use plan::taps::short_id;

const MOST_OF_OTHER_HOSTS: usize = 4096;
const DELETIONS_REMEMBERED: usize = 512;

#[derive(Default)]
pub(super) struct Book {
    pub taps: BTreeMap<Uuid, Tap>,
    /// When the server last told of each. An earlier run's are missing.
    heard: BTreeMap<Uuid, Instant>,
    /// Flows that were last cast as not active.
    inactive: BTreeSet<Uuid>,
    /// Services and flows that were last cast while the agent was away.
    late: BTreeSet<Uuid>,
    /// Mirrors whose ports this run has seen bound here.
    bound_here: BTreeSet<Uuid>,
    /// What the server repeats, or a host hands over, can be older than its deletion.
    deleted: VecDeque<Uuid>,
    /// What the stock agent copied, and the server has yet to describe.
    pub sought: BTreeSet<(PortId, TapKey)>,
    pub is_changed: bool,
}

/// The service that a tap is, or belongs to.
fn service_of(id: Uuid, tap: &Tap) -> Uuid {
    match &tap.role {
        TapRole::Flow(flow) => flow.service,
        _ => id,
    }
}

/// Whether they have one key for two services, so that one of them is deleted.
fn contradict((id, tap): (Uuid, &Tap), (other_id, other): (Uuid, &Tap)) -> bool {
    tap.key().is_some()
        && tap.key() == other.key()
        && service_of(id, tap) != service_of(other_id, other)
}

impl Book {
    fn is_deleted(&self, id: Uuid, tap: &Tap) -> bool {
        let service = service_of(id, tap);
        let is_it = |&gone: &Uuid| gone == id || gone == service || short_id(gone) == id;
        self.deleted.iter().any(is_it)
    }

    /// The mirror whose ports have the names that those of `id` would have.
    fn namesake(&self, id: Uuid) -> Option<Uuid> {
        let is_it =
            |(other, tap): &(&Uuid, &Tap)| tap.key().is_none() && short_id(**other) == short_id(id);
        Some(*self.taps.iter().find(is_it)?.0)
    }

    /// Takes what an earlier agent left, unless the server has said otherwise since.
    pub fn inherit(&mut self, id: Uuid, tap: Tap) {
        let is_known =
            self.taps.contains_key(&id) || (tap.key().is_none() && self.namesake(id).is_some());
        let mut others = self.taps.iter();
        if !is_known
            && !self.is_deleted(id, &tap)
            && !others.any(|(&other, it)| contradict((id, &tap), (other, it)))
        {
            tracing::info!("Resuming {} {id} on port {}", tap.noun(), tap.port);
            self.taps.insert(id, tap);
            self.is_changed = true;
        }
    }

    pub fn seek(&mut self, wanted: impl IntoIterator<Item = (PortId, TapKey)>) {
        let is_known = |(port, key): &(PortId, TapKey)| {
            (self.taps.values()).any(|it| it.port == *port && it.key() == Some(*key))
        };
        (self.sought).extend(wanted.into_iter().filter(|it| !is_known(it)));
        self.is_changed = true;
    }

    pub fn created(&mut self, id: Uuid, mut tap: Tap, is_active: bool, host: &str, now: Instant) {
        if self.is_deleted(id, &tap) {
            return;
        }
        let reason = "its key is another service's now";
        self.remove(host, reason, |other, it| {
            contradict((id, &tap), (other, it))
        });
        let old = self.taps.get(&id);
        // While a port is bound nowhere, its last host keeps the tap.
        if tap.host.is_empty()
            && let Some(old) = old
        {
            tap.host.clone_from(&old.host);
        }
        // No agent will make it active, and so its deletion will not be cast.
        let is_inactive_flow = !is_active && matches!(tap.role, TapRole::Flow(_));
        if is_inactive_flow && tap.host.is_empty() {
            return;
        }
        let (was_ours, is_ours) = (old.is_some_and(|it| it.concerns(host)), tap.concerns(host));
        let is_mirror = tap.key().is_none();
        if !is_ours && old.is_none() && (is_mirror || self.taps.len() >= MOST_OF_OTHER_HOSTS) {
            return;
        }
        if is_mirror && let Some(other) = self.namesake(id).filter(|&it| it != id) {
            // Unless it is this one, as the stock agent's flows showed it.
            if other != short_id(id) || self.taps.get(&other).is_some_and(|it| it.port != tap.port)
            {
                return tracing::error!(
                    "Tap mirror {id} is left out, since its ports would have the names of those of {other}: make it anew"
                );
            }
            self.remove(host, "its whole id is known now", |it, _| it == other);
        }
        match (was_ours, is_ours) {
            (false, true) => tracing::info!("Starting {} {id} on port {}", tap.noun(), tap.port),
            (true, false) => tracing::info!("Ending {} {id}: it has left this host", tap.noun()),
            _ => {}
        }
        if let Some(key) = tap.key() {
            self.sought.remove(&(tap.port, key));
        }
        if is_inactive_flow {
            self.inactive.insert(id);
        } else {
            self.inactive.remove(&id);
        }
        self.late.remove(&id);
        self.heard.insert(id, now);
        self.taps.insert(id, tap);
        self.is_changed = true;
    }

    /// Keeps a tap from being carried until the server repeats it.
    pub fn await_repeat(&mut self, id: Uuid) {
        if self.taps.contains_key(&id) {
            self.late.insert(id);
        }
    }

    /// A service takes its flows with it. Of the stock agent's mirrors only the short id is known.
    pub fn deleted(&mut self, id: Uuid, port: PortId, host: &str) {
        self.remove(host, "it is deleted", |other, tap| {
            other == id
                || service_of(other, tap) == id
                || (other == short_id(id) && tap.port == port)
        });
        if self.deleted.len() == DELETIONS_REMEMBERED {
            self.deleted.pop_front();
        }
        self.deleted.push_back(id);
    }

    pub fn port_deleted(&mut self, port: PortId, host: &str) {
        self.remove(host, "its port is deleted", |_, tap| {
            tap.port == port || tap.monitor().is_some_and(|it| it.0 == port)
        });
    }

    /// The server lists taps by the host of their service's port.
    pub fn monitor_is_on(&mut self, port: PortId, home: &str) {
        for tap in self.taps.values_mut() {
            let host = match &mut tap.role {
                TapRole::Service(_) if tap.port == port => &mut tap.host,
                TapRole::Flow(flow) if flow.service_port == port => &mut flow.service_host,
                _ => continue,
            };
            if host != home {
                home.clone_into(host);
                self.is_changed = true;
            }
        }
    }

    pub fn remove(&mut self, host: &str, reason: &str, is_gone: impl Fn(Uuid, &Tap) -> bool) {
        for (id, tap) in self.taps.extract_if(.., |&id, tap| is_gone(id, tap)) {
            if tap.concerns(host) {
                tracing::info!("Ending {} {id}: {reason}", tap.noun());
            }
            self.heard.remove(&id);
            self.inactive.remove(&id);
            self.late.remove(&id);
            self.bound_here.remove(&id);
            self.is_changed = true;
        }
    }

    pub fn last_heard(&self, id: Uuid) -> Option<Instant> {
        self.heard.get(&id).copied()
    }

    /// When a tap was heard of that is not known to be active yet. One that was cast late may be
    /// deleted since. For a flow from another host, that host's agent may be away, and its switch
    /// sending another tenant's copies under the key.
    pub fn awaited_since(&self, id: Uuid, host: &str) -> Option<Instant> {
        let tap = self.taps.get(&id).filter(|it| it.concerns(host))?;
        let is_awaited =
            self.late.contains(&id) || (self.inactive.contains(&id) && tap.host != host);
        self.last_heard(id).filter(|_| is_awaited)
    }

    pub fn port_is_here(&mut self, port: PortId) {
        let mirrors = self
            .taps
            .iter()
            .filter(|(_, it)| it.port == port && it.key().is_none());
        self.bound_here.extend(mirrors.map(|(&id, _)| id));
    }

    /// Whether only an earlier run knew a mirror to be in use here.
    pub fn is_left_over(&self, id: Uuid) -> bool {
        !self.heard.contains_key(&id) && !self.bound_here.contains(&id)
    }

    pub fn ours<'a>(&'a self, host: &'a str) -> impl Iterator<Item = (Uuid, &'a Tap)> {
        let all = self.taps.iter().map(|(&id, tap)| (id, tap));
        all.filter(move |(_, tap)| tap.concerns(host))
    }
}
