//! Getting each tunnelled segment's whole l2population table.
//!
//! The server sends one when a port is reported up with `refresh_tunnels`, but only if the network
//! has a port on another host. So when none comes, a pull tells an empty table from a lost one.
//! A table that has come adds its entries at once. It removes others only after a pull of the
//! network's DOWN ports has shown which of them still run.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use neutron::api::{Filter, Reply, Request};
use neutron::{Body, FdbEntries, Known, NetworkId, Object, ResourceType, Versions};
use plan::{Fact, LocalVlan, Planner, VlanRecord};

use super::endpoints::Endpoints;
use super::statuses::Statuses;
use super::tunnel_sync::TunnelSync;
use super::{Purpose, expect};
use crate::agent::{CallError, Effect, Turn};

/// How long a table may trail the answer to the report that asked for it.
const TABLE_DELAY: Duration = Duration::from_secs(1);
/// Each request makes the server write to every agent, so they are few.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(10 * 60);
/// A port that is bound anew is DOWN, and so in no table, until its agent has reported it again.
const REMOVAL_DELAY: Duration = Duration::from_secs(8);

struct Answer {
    table: FdbEntries,
    /// It tells this answer from one to a later request.
    came: Instant,
    /// When to pull the DOWN ports. `None` while that is under way.
    pull_at: Option<Instant>,
}

struct Pursuit {
    record: VlanRecord,
    requests: u32,
    ask_at: Instant,
    pull_at: Option<Instant>,
    answer: Option<Answer>,
}

#[derive(Default)]
pub(super) struct Tables {
    pursuits: BTreeMap<LocalVlan, Pursuit>,
    pub endpoints: Endpoints,
}

impl Tables {
    /// What is still wanted is asked for at once, without its backoff.
    pub fn start_over(&mut self) {
        self.pursuits.clear();
    }

    pub fn came(&mut self, table: FdbEntries, planner: &mut Planner, turn: &Turn) {
        let Some(vlan) = planner.table_of(table.network, &table.carrier) else {
            return;
        };
        self.endpoints.named_in(&table);
        let pursuit = self.pursuits.get_mut(&vlan).filter(|it| it.requests > 0);
        if let Some(Pursuit {
            answer: Some(answer),
            ..
        }) = pursuit
        {
            // The first may have been an older one, which the server sent unasked.
            answer.table.entries.extend(&table.entries);
        } else if let Some(pursuit) = pursuit {
            let removes = (planner.table_entries(vlan))
                .is_some_and(|in_force| self.endpoints.would_lose(&in_force, &table));
            let delay = if removes {
                REMOVAL_DELAY
            } else {
                Duration::ZERO
            };
            pursuit.answer = Some(Answer {
                table: table.clone(),
                came: turn.now,
                pull_at: Some(turn.now + delay),
            });
        }
        planner.learn(Fact::PartialTable(table));
    }

    pub fn down_ports_pulled(
        &mut self,
        (vlan, came): (LocalVlan, Instant),
        result: Result<Reply, CallError>,
        tunnel_sync: &mut TunnelSync,
        planner: &mut Planner,
    ) {
        let Some(pursuit) = self.pursuits.get_mut(&vlan) else {
            return;
        };
        let answer = pursuit.answer.take_if(|answer| answer.came == came);
        let (Some(Answer { mut table, .. }), Some(in_force)) =
            (answer, planner.table_entries(vlan))
        else {
            return;
        };
        match expect(result, Reply::into_objects) {
            Ok(objects) => {
                let ports = objects.0.iter().filter_map(|object| match &object.body {
                    Body::Port(Known::Is(port)) => Some(&**port),
                    _ => None,
                });
                if self
                    .endpoints
                    .seek_sources(&table, &in_force, ports.clone())
                {
                    tunnel_sync.register();
                    let pull_at = Some(came);
                    pursuit.answer = Some(Answer {
                        table,
                        came,
                        pull_at,
                    });
                    return;
                }
                self.endpoints.complete(&mut table, &in_force, ports);
                planner.learn(Fact::Table(table));
                self.pursuits.remove(&vlan);
            }
            Err(error) => warn_of_failed_pull(table.network, &error),
        }
    }

    pub fn refreshed(&mut self, vlan: LocalVlan, turn: &mut Turn) {
        if let Some(pursuit) = self.pursuits.get_mut(&vlan) {
            pursuit.pull_at = Some(turn.now + TABLE_DELAY);
            // The pause counts from the answer, so that a slow server is not asked twice.
            pursuit.ask_at = turn.backoff(
                FIRST_RETRY,
                LONGEST_RETRY,
                pursuit.requests.saturating_sub(1),
            );
        }
    }

    pub fn step(
        &mut self,
        planner: &mut Planner,
        statuses: &mut Statuses,
        versions: &Versions,
        turn: &mut Turn,
    ) {
        let mut before = std::mem::take(&mut self.pursuits);
        for record in planner.tables_wanted() {
            let pursuit = before
                .remove(&record.vlan)
                .filter(|pursuit| pursuit.record == *record);
            let fresh = || Pursuit {
                record: record.clone(),
                requests: 0,
                ask_at: turn.now,
                pull_at: None,
                answer: None,
            };
            self.pursuits
                .insert(record.vlan, pursuit.unwrap_or_else(fresh));
        }
        let kind = ResourceType::Port;
        let pull = |filter| Request::Pull {
            kind,
            version: versions.for_pull(kind),
            filter,
        };
        for (&vlan, pursuit) in &mut self.pursuits {
            let network = pursuit.record.network;
            if let Some(answer) = &mut pursuit.answer {
                pursuit.pull_at = None;
                if self.endpoints.are_known()
                    && answer.pull_at.take_if(|time| turn.is_due(*time)).is_some()
                {
                    let purpose = Purpose::DownPorts((vlan, answer.came));
                    let request = pull(Filter::DownOnNetwork(network));
                    turn.effects.push(Effect::Call(purpose, request));
                }
                continue;
            }
            if turn.is_due(pursuit.ask_at) && statuses.request_table(vlan) {
                planner.learn(Fact::TableRequested(vlan));
                pursuit.ask_at = turn.backoff(FIRST_RETRY, LONGEST_RETRY, pursuit.requests);
                pursuit.requests = pursuit.requests.saturating_add(1);
                turn.is_due(pursuit.ask_at);
            }
            if pursuit.pull_at.take_if(|time| turn.is_due(*time)).is_some() {
                let purpose = Purpose::RemotePorts(pursuit.record.clone());
                let request = pull(Filter::ActiveOnNetwork(network));
                turn.effects.push(Effect::Call(purpose, request));
            }
        }
    }

    pub fn remote_ports_pulled(
        &mut self,
        record: VlanRecord,
        result: Result<Reply, CallError>,
        host: &str,
        planner: &mut Planner,
        turn: &Turn,
    ) {
        let is_remote = |object: &Object| match &object.body {
            Body::Port(Known::Is(port)) => port.levels.iter().any(|level| {
                level.host != host
                    && level
                        .segment
                        .as_ref()
                        .is_some_and(|segment| segment.carrier.as_ref() == Ok(&record.carrier))
            }),
            _ => true,
        };
        let VlanRecord {
            network, carrier, ..
        } = record.clone();
        match expect(result, Reply::into_objects) {
            Ok(ports) if ports.0.iter().any(is_remote) => {
                // After one request, the other host's port may simply have come up since.
                let pursuit = self.pursuits.get(&record.vlan);
                if pursuit.is_some_and(|pursuit| pursuit.record == record && pursuit.requests > 1) {
                    tracing::warn!(
                        "No l2population table has come for network {network}, which has ports on other hosts; \
                     it will be asked for again. Is l2population among the server's mechanism_drivers?"
                    );
                }
            }
            Ok(_) => {
                let empty = FdbEntries {
                    network,
                    carrier,
                    entries: Vec::new(),
                };
                self.came(empty, planner, turn);
            }
            Err(error) => warn_of_failed_pull(network, &error),
        }
    }
}

fn warn_of_failed_pull(network: NetworkId, error: &CallError) {
    let advice = error.advice_on_pull();
    tracing::warn!("Cannot pull the ports of network {network}: {error}{advice}");
}
