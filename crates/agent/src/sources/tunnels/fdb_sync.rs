//! Getting each tunnelled segment's whole l2population table.
//!
//! The server sends one when a port is reported up with `refresh_tunnels`, but only if the network
//! has a port on another host. So when none comes, a pull tells an empty table from a lost one.
//! A table that has come adds its entries at once. It removes others only after a pull of the
//! network's DOWN ports has shown which of them still run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use model::{FdbEntries, Known, NetworkId};
use neutron::api::{Filter, Reply, Request};
use neutron::{Body, Object, ResourceType};
use plan::{Fact, LocalVlan, Planner, VlanRecord};

use super::endpoints::{Endpoints, adds_to};
use super::tunnel_sync::TunnelSync;
use crate::messages::{CallError, CallId};
use crate::sources::source::Shared;
use crate::support::answer::Answer;
use crate::support::backoff::{Backoff, RetryPolicy};
use crate::support::context::{StepContext, Timer};

/// How long a table may trail the answer to the report that asked for it.
const TABLE_DELAY: Duration = Duration::from_secs(1);
/// Each request makes the server write to every agent, so they are few.
const RETRY: RetryPolicy = RetryPolicy::seconds(10.0, 600);
/// A port that is bound anew is DOWN, and so in no table, until its agent has reported it again.
const REMOVAL_DELAY: Duration = Duration::from_secs(8);
/// Past this many changes during one request, the table is too old to be worth waiting for.
const JOURNAL_LIMIT: usize = 10_000;

struct FdbRequest {
    record: VlanRecord,
    /// Counts the times that the table was asked for.
    backoff: Backoff,
    /// What was cast since then. It travels by another queue than the table, so it may be newer,
    /// and is applied again on top. `None` if some of it is missing.
    journal: Option<Vec<Fact>>,
    /// The table, once it has come.
    table: Option<FdbEntries>,
    /// Whether it has entries that a later table lacked, so that one more is needed.
    has_older_entries: bool,
    /// When to pull the DOWN ports if the table has come, and else the ACTIVE ones.
    pull_timer: Timer,
    pull: Option<CallId>,
}

#[derive(Default)]
pub(super) struct FdbSync {
    requests: BTreeMap<LocalVlan, FdbRequest>,
    /// Tables that came whole, and may have lost entries since.
    stale: BTreeSet<LocalVlan>,
}

impl FdbSync {
    /// What is still wanted is asked for at once, without its backoff.
    pub fn start_over(&mut self) {
        self.requests.clear();
    }

    /// An open request is given up, since its table may be older than what was found missing.
    pub fn mark_stale(&mut self, vlan: LocalVlan) {
        self.stale.insert(vlan);
        if let Some(request) = self.requests.get_mut(&vlan) {
            request.journal = None;
        }
    }

    pub fn heard(&mut self, network: NetworkId, change: Fact, cx: &mut StepContext) {
        for request in self
            .requests
            .values_mut()
            .filter(|it| it.record.network == network)
        {
            match &mut request.journal {
                Some(journal) if journal.len() < JOURNAL_LIMIT => journal.push(change.clone()),
                journal => *journal = None,
            }
        }
        cx.learn(change);
    }

    pub fn table_came(
        &mut self,
        table: FdbEntries,
        endpoints: &mut Endpoints,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        let Some(vlan) = planner.fdb_vlan_of(table.network, &table.segment_type) else {
            return;
        };
        let answers_arp = planner.config().arp_responder();
        endpoints.named_in(&table);
        cx.learn(Fact::PartialFdbTable(table.clone()));
        let Some(request) = self
            .requests
            .get_mut(&vlan)
            .filter(|it| it.backoff.failures > 0)
        else {
            // With no journal, nothing tells whether it is older than what is in force.
            if (planner.fdb_entries(vlan)).is_some_and(|in_force| {
                adds_to(&in_force, &table, answers_arp) || endpoints.would_lose(&in_force, &table)
            }) {
                self.stale.insert(vlan);
            }
            return;
        };
        cx.facts.extend(request.journal.iter().flatten().cloned());
        if let Some(first) = &mut request.table {
            // The first may have been an older one, which the server sent unasked.
            request.has_older_entries |= adds_to(&table, first, answers_arp);
            return first.entries.extend(table.entries);
        }
        let in_force = planner.fdb_entries(vlan);
        let removes = in_force.is_some_and(|in_force| endpoints.would_lose(&in_force, &table));
        request.pull_timer = cx.timer(if removes {
            REMOVAL_DELAY
        } else {
            Duration::ZERO
        });
        request.pull = None;
        request.table = Some(table);
    }

    pub fn step(&mut self, endpoints: &Endpoints, shared: &mut Shared<'_>, cx: &mut StepContext) {
        self.follow(shared.planner);
        for vlan in shared.statuses.take_refreshed() {
            if let Some(request) = self.requests.get_mut(&vlan) {
                // The pause counts from the answer, so that a slow server is not asked twice.
                request.backoff.pause = RETRY.timer(request.backoff.failures.saturating_sub(1), cx);
                if request.table.is_none() {
                    request.pull_timer = cx.timer(TABLE_DELAY);
                }
            }
        }
        for (&vlan, request) in &mut self.requests {
            let filter = if request.table.is_some() {
                if !endpoints.are_known() {
                    continue;
                }
                Filter::DownOnNetwork(request.record.network)
            } else {
                if !request.backoff.is_waiting(cx) && shared.statuses.request_table(vlan) {
                    request.journal.get_or_insert_default();
                    request.backoff.failed(RETRY, cx);
                }
                Filter::ActiveOnNetwork(request.record.network)
            };
            if request.pull_timer.fire(cx) {
                let kind = ResourceType::Port;
                let version = shared.objects.versions.for_pull(kind);
                request.pull = Some(cx.call(Request::Pull {
                    kind,
                    version,
                    filter,
                }));
            }
        }
    }

    /// Keeps one request for each table that is incomplete or stale.
    fn follow(&mut self, planner: &Planner) {
        let with_table = |&vlan: &LocalVlan| {
            let record = planner.segment_on(vlan)?;
            planner
                .fdb_vlan_of(record.network, &record.segment_type)
                .map(|_| record)
        };
        self.stale.retain(|vlan| with_table(vlan).is_some());
        let mut before = std::mem::take(&mut self.requests);
        for record in planner
            .incomplete_fdb_tables()
            .chain(self.stale.iter().filter_map(with_table))
        {
            let known = before
                .remove(&record.vlan)
                .filter(|it| it.record == *record);
            self.requests.entry(record.vlan).or_insert_with(|| {
                known.unwrap_or_else(|| FdbRequest {
                    record: record.clone(),
                    backoff: Backoff::default(),
                    journal: None,
                    table: None,
                    has_older_entries: false,
                    pull_timer: Timer::default(),
                    pull: None,
                })
            });
        }
    }

    pub fn down_ports_pulled(
        &mut self,
        answer: &Answer,
        endpoints: &mut Endpoints,
        tunnel_sync: &mut TunnelSync,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        let Some((&vlan, request)) = self
            .requests
            .iter_mut()
            .find(|(_, it)| it.pull == Some(answer.id))
        else {
            return;
        };
        let (Some(mut table), Some(in_force)) = (request.table.take(), planner.fdb_entries(vlan))
        else {
            return;
        };
        request.pull = None;
        let objects = match answer.read(Reply::try_as_objects_ref) {
            Ok(objects) => objects,
            Err(error) => return warn_of_failed_pull(table.network, &error),
        };
        let ports = objects.0.iter().filter_map(|object| match &object.body {
            Body::Port(Known::Is(port)) => Some(&**port),
            _ => None,
        });
        if endpoints.seek_sources(&table, &in_force, ports.clone()) {
            tunnel_sync.register();
            request.table = Some(table);
            request.pull_timer = cx.timer(Duration::ZERO);
            return;
        }
        let has_older_entries = request.has_older_entries;
        // Without the journal, nothing tells what has changed since the table was made.
        if let Some(journal) = self.requests.remove(&vlan).and_then(|it| it.journal) {
            endpoints.complete(&mut table, &in_force, ports);
            if has_older_entries {
                self.stale.insert(vlan);
            } else {
                self.stale.remove(&vlan);
            }
            cx.learn(Fact::FdbTable(table));
            cx.facts.extend(journal);
        }
    }

    pub fn remote_ports_pulled(
        &mut self,
        answer: &Answer,
        endpoints: &mut Endpoints,
        shared: &Shared<'_>,
        cx: &mut StepContext,
    ) {
        let is_asking = |it: &&FdbRequest| it.pull == Some(answer.id) && it.table.is_none();
        let Some(request) = self.requests.values().find(is_asking) else {
            return;
        };
        let VlanRecord {
            network,
            segment_type,
            ..
        } = request.record.clone();
        let is_remote = |object: &Object| match &object.body {
            // It has a level on its target too.
            Body::Port(Known::Is(port)) if port.migrating_from() == Some(shared.host) => false,
            Body::Port(Known::Is(port)) => port.levels.iter().any(|level| {
                let segment = level.segment.as_ref();
                level.host != shared.host
                    && segment.is_some_and(|it| it.segment_type.as_ref() == Ok(&segment_type))
            }),
            _ => true,
        };
        match answer.read(Reply::try_as_objects_ref) {
            Ok(ports) if !ports.0.iter().any(is_remote) => {
                let empty = FdbEntries {
                    network,
                    segment_type,
                    entries: Vec::new(),
                };
                self.table_came(empty, endpoints, shared.planner, cx);
            }
            // After one request, the other host's port may simply have come up since.
            Ok(_) if request.backoff.failures > 1 => tracing::warn!(
                "No l2population table has come for network {network}, which has ports on other hosts; \
                 it will be asked for again. Is l2population among the server's mechanism_drivers?"
            ),
            Ok(_) => {}
            Err(error) => warn_of_failed_pull(network, &error),
        }
    }
}

pub(super) fn warn_of_failed_pull(network: NetworkId, error: &CallError) {
    let advice = error.advice_on_pull();
    tracing::warn!("Cannot pull the ports of network {network}: {error}{advice}");
}
