//! Keeping the resource cache filled and fresh.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use neutron::api::{Reply, Request};
use neutron::{
    Body, Cache, Change, Object, Objects, PortId, Query, ResourceType, Stamp, Uuid, Versions,
};

use super::{Purpose, expect};
use crate::agent::backlog::{Backlog, Batch, Blame};
use crate::agent::{CallError, Effect, Turn};

const IDS_PER_PULL: usize = 100;
const GROUPS_PER_MEMBER_PULL: usize = 8;
/// A port takes 3 kB or more, so eight such groups are near RabbitMQ 4's limit of 16 MiB.
const LARGE_GROUP: usize = 500;
/// The server's API workers read the reported versions once a minute.
const VERSIONS_SPREAD: Duration = Duration::from_secs(65);
/// The longest that ports which already forward let closed ones go first.
const LONGEST_DEFERENCE: Duration = Duration::from_secs(3);

/// A port that is waited for never queues behind an audit.
#[derive(Clone, Copy, Debug)]
enum Lane {
    Missing,
    /// Ports that an earlier agent left open, and that go on forwarding meanwhile.
    Held,
    Stale,
    /// Stale lists of members, which can be slow.
    Members,
    /// What a pull has timed out on. Each try may take a whole timeout, so many run side by side.
    Large,
}

const LANES: [Lane; 5] = [
    Lane::Missing,
    Lane::Held,
    Lane::Stale,
    Lane::Members,
    Lane::Large,
];

impl Lane {
    fn width(self) -> usize {
        match self {
            Self::Missing | Self::Held => 4,
            Self::Stale | Self::Members => 1,
            Self::Large => GROUPS_PER_MEMBER_PULL,
        }
    }
}

#[derive(Default)]
struct Queue {
    backlog: Backlog<(Query, Uuid)>,
    in_flight: usize,
}

#[derive(Debug)]
pub struct Pull {
    lane: Lane,
    query: Query,
    batch: Batch<(Query, Uuid)>,
    sent: Stamp,
    is_probe: bool,
}

pub(super) struct Resources {
    pub cache: Cache,
    pub versions: Versions,
    queues: [Queue; LANES.len()],
    /// What is pulled in [`Lane::Large`].
    large: BTreeSet<(Query, Uuid)>,
    /// What must be pulled again and has not been answered for, and since when.
    stale: BTreeMap<(Query, Uuid), Instant>,
    /// Held ports that the cache is about to miss.
    held: BTreeSet<Uuid>,
    /// Set when the first pulls go out.
    held_wait_until: Option<Instant>,
    /// Types whose version is being found with an object that this host does not need.
    probing: BTreeSet<ResourceType>,
    /// When every API worker will be pushing the versions that this agent reads.
    versions_spread_at: Option<Instant>,
}

impl Resources {
    pub fn new(host: String, security_groups: bool, qos: bool) -> Self {
        Self {
            cache: Cache::new(host, security_groups).with_qos(qos),
            versions: Versions::default(),
            queues: Default::default(),
            large: BTreeSet::new(),
            stale: BTreeMap::new(),
            held: BTreeSet::new(),
            held_wait_until: None,
            probing: BTreeSet::new(),
            versions_spread_at: None,
        }
    }

    fn queue(&mut self, lane: Lane) -> &mut Queue {
        &mut self.queues[lane as usize]
    }

    pub fn hurry(&mut self, turn: &mut Turn) {
        if self.versions_spread_at.is_some() {
            self.await_versions(turn);
        }
        self.queues
            .iter_mut()
            .for_each(|queue| queue.backlog.hurry());
    }

    pub fn topics(&self) -> BTreeSet<String> {
        self.versions.topics(&self.cache.types())
    }

    pub fn plugged(&mut self, id: PortId, is_held: bool) {
        self.cache.set_plugged(id, true);
        self.held.extend(is_held.then_some(id.0));
    }

    /// What the cache has learned. What it misses is queued for pulling.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let (changes, held) = (self.cache.take_changes(), std::mem::take(&mut self.held));
        for change in &changes {
            if let &Change::Missing(query, id) = change {
                let lane = if held.contains(&id) {
                    Lane::Held
                } else {
                    Lane::Missing
                };
                self.queue(lane).backlog.add((query, id));
            }
        }
        let has_port = changes.iter().any(|it| matches!(it, Change::Port(..)));
        if has_port && !self.versions.is_agreed(ResourceType::Subnet) {
            self.probe_subnets();
        }
        changes
    }

    pub fn pushed(&mut self, objects: Objects) {
        if let Some(object) = objects.0.first()
            && let kind = object.body.resource_type()
            && kind != ResourceType::Subnet
            && !self.versions.is_agreed(kind)
        {
            self.probe_with(kind, object.id);
        }
        self.cache.pushed(objects);
    }

    /// Subnets are never needed, only their deletions, and those not by a host without addresses.
    fn probe_subnets(&mut self) {
        let subnet = self.cache.subnets().next();
        if let Some(id) = subnet {
            self.probe_with(ResourceType::Subnet, id.0);
        }
    }

    fn probe_with(&mut self, kind: ResourceType, id: Uuid) {
        if self.probing.insert(kind) {
            self.queue(Lane::Stale).backlog.add((Query::ById(kind), id));
        }
    }

    pub fn pull_again(&mut self, wanted: impl Fn(Query) -> bool, turn: &Turn) {
        self.versions.probe_again();
        self.large
            .retain(|&(query, id)| self.cache.keeps(query, id));
        for (query, id) in self.cache.kept().filter(|&(query, _)| wanted(query)) {
            let lane = match query {
                _ if self.large.contains(&(query, id)) => Lane::Large,
                Query::Members => Lane::Members,
                Query::ById(_) => Lane::Stale,
            };
            self.queues[lane as usize].backlog.add((query, id));
            self.stale.entry((query, id)).or_insert(turn.now);
        }
        if wanted(Query::ById(ResourceType::Subnet)) {
            self.probe_subnets();
        }
    }

    /// What has gone unanswered for longer than `patience`. `None` while any other pull that was
    /// made again is unanswered.
    pub fn overdue(&self, patience: Duration, now: Instant) -> Option<BTreeSet<(Query, Uuid)>> {
        let stale = self.stale.iter();
        stale
            .map(|(&resource, &since)| (now - since > patience).then_some(resource))
            .collect()
    }

    /// Whether a port's wiring waits for a pull that is under way.
    pub fn is_busy(&self) -> bool {
        [Lane::Missing, Lane::Held]
            .iter()
            .any(|&lane| self.queues[lane as usize].in_flight > 0)
    }

    pub fn versions_reported(&mut self, turn: &mut Turn) {
        if self.versions.trails_server() {
            self.await_versions(turn);
        }
    }

    fn await_versions(&mut self, turn: &mut Turn) {
        self.versions_spread_at = Some(turn.within(VERSIONS_SPREAD / 2) + VERSIONS_SPREAD);
    }

    pub fn step(&mut self, turn: &mut Turn) {
        if self
            .versions_spread_at
            .take_if(|time| turn.is_due(*time))
            .is_some()
        {
            self.pull_again(|_| true, turn);
        }
        for lane in LANES {
            if matches!(lane, Lane::Held) && self.held_must_wait(turn) {
                continue;
            }
            for query in Query::all() {
                while self.send_pull(lane, query, turn).is_some() {}
            }
        }
    }

    /// At start, the server's time goes first to the ports that are closed until it answers.
    fn held_must_wait(&mut self, turn: &mut Turn) -> bool {
        if self.queue(Lane::Held).backlog.is_empty() {
            return false;
        }
        if self.queue(Lane::Missing).in_flight == 0 {
            self.held_wait_until = Some(turn.now);
        }
        let until = self
            .held_wait_until
            .get_or_insert(turn.now + LONGEST_DEFERENCE);
        !turn.is_due(*until)
    }

    fn send_pull(&mut self, lane: Lane, query: Query, turn: &mut Turn) -> Option<()> {
        let queue = Some(self.queue(lane)).filter(|queue| queue.in_flight < lane.width())?;
        // A group's members can be thousands of ports, so few groups are asked for at a time.
        let limit = match (query, lane) {
            (Query::Members, Lane::Large) => 1,
            (Query::Members, _) => GROUPS_PER_MEMBER_PULL,
            (Query::ById(_), _) => IDS_PER_PULL,
        };
        let batch = queue
            .backlog
            .take(turn, limit, |(other, _)| *other == query)?;
        queue.in_flight += 1;
        let kind = query.answer_type();
        let version = self.versions.for_pull(kind);
        let request = Request::Pull {
            kind,
            version,
            filter: query.filter(ids(&batch)),
        };
        let pull = Pull {
            lane,
            query,
            batch,
            sent: self.cache.begin_pull(),
            is_probe: version.is_none(),
        };
        turn.effects
            .push(Effect::Call(Purpose::Pull(pull), request));
        Some(())
    }

    /// `server_is_up` tells a pull that is too large from a server that answers nothing.
    fn failed(
        &mut self,
        Pull {
            mut lane,
            query,
            mut batch,
            sent,
            ..
        }: Pull,
        error: &CallError,
        server_is_up: bool,
        turn: &mut Turn,
    ) {
        // The other kinds have a bounded size, and splitting them would only add to a slow server's load.
        let is_unbounded = matches!(
            query,
            Query::Members | Query::ById(ResourceType::SecurityGroup | ResourceType::AddressGroup)
        );
        let is_too_large = is_unbounded && server_is_up && matches!(error, CallError::TimedOut);
        let (kind, advice) = (query.answer_type(), error.advice_on_pull());
        match (&ids(&batch)[..], query) {
            ([id], Query::Members) => {
                tracing::warn!("Cannot pull the members of security group {id}: {error}{advice}")
            }
            (ids, Query::Members) => tracing::warn!(
                "Cannot pull the members of {} security groups: {error}{advice}",
                ids.len()
            ),
            ([id], _) => tracing::warn!("Cannot pull {kind} {id}: {error}{advice}"),
            (ids, _) => tracing::warn!("Cannot pull {} {kind} objects: {error}{advice}", ids.len()),
        }
        // A named version fails on a server that was rolled back.
        self.versions.probe_again();
        self.cache.abandon_pull(sent);
        batch.retain(|&(query, id)| self.cache.keeps(query, id));
        self.stale
            .retain(|&(query, id), _| self.cache.keeps(query, id));
        let mut blame = error.blame();
        if is_too_large {
            self.large.extend(batch.items());
            (lane, blame) = (Lane::Large, Blame::Size);
        }
        self.queue(lane).backlog.retry(turn, batch, blame);
    }

    /// Returns what the cache now has the server's word on.
    pub fn answered(
        &mut self,
        pull: Pull,
        result: Result<Reply, CallError>,
        server_is_up: bool,
        turn: &mut Turn,
    ) -> Option<(Query, Vec<Uuid>)> {
        let kind = pull.query.answer_type();
        self.queue(pull.lane).in_flight -= 1;
        self.probing.remove(&kind);
        let objects = match expect(result, Reply::into_objects) {
            Ok(objects) => objects,
            Err(error) => {
                self.failed(pull, &error, server_is_up, turn);
                return None;
            }
        };
        let Pull {
            lane,
            query,
            batch,
            sent,
            is_probe,
        } = pull;
        self.queue(lane).backlog.succeeded();
        if let Some(version) = objects
            .0
            .first()
            .map(|object| object.version)
            .filter(|_| is_probe)
        {
            let before = self.topics();
            self.versions.probed(kind, version, turn.now);
            let topics = self.topics();
            if !topics.is_subset(&before) {
                self.await_versions(turn);
            }
            if topics != before {
                tracing::info!("The server has version {version} of {kind} objects");
                turn.effects.push(Effect::Subscribe(topics));
            }
            if !Versions::reads(kind, version) {
                self.cache.abandon_pull(sent);
                batch
                    .items()
                    .for_each(|&resource| self.queue(lane).backlog.add(resource));
                return None;
            }
        }
        // Rules are only ever pulled inside their groups, which says nothing of their own version.
        if let Some(rule) = objects.0.iter().find_map(first_rule)
            && (matches!(lane, Lane::Stale)
                || !self.versions.is_agreed(ResourceType::SecurityGroupRule))
        {
            self.probe_with(ResourceType::SecurityGroupRule, rule.id);
        }
        for resource in batch.items() {
            if objects.0.len() < LARGE_GROUP {
                self.large.remove(resource);
            }
            // One that waits again has gone stale since this pull was sent.
            if !self.queues.iter().any(|it| it.backlog.contains(resource)) {
                self.stale.remove(resource);
            }
        }
        let ids = ids(&batch);
        self.cache.pulled(query, &ids, sent, objects);
        Some((query, ids))
    }
}

fn ids(batch: &Batch<(Query, Uuid)>) -> Vec<Uuid> {
    batch.items().map(|&(_, id)| id).collect()
}

fn first_rule(object: &Object) -> Option<&Object> {
    match &object.body {
        Body::Group(group) => group.value()?.rules.0.first(),
        _ => None,
    }
}
