//! Keeping the resource cache filled and fresh.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use enum_map::{Enum, EnumMap};
use model::Counts;
use model::{PortId, Uuid};
use neutron::api::{Reply, Request};
use neutron::{Body, Cache, Change, Kinds, Object, Query, ResourceType, Stamp, Versions};
use plan::{Config, FirewallDriver};

use super::resync::Resync;
use crate::messages::CallError;
use crate::support::answer::Answer;
use crate::support::context::{StepContext, Timer};
use crate::support::job::{Batch, Blame, Job};

const IDS_PER_PULL: usize = 100;
const GROUPS_PER_MEMBER_PULL: usize = 8;
/// A port takes 3 kB or more, so eight such groups are near RabbitMQ 4's limit of 16 MiB.
const LARGE_GROUP: usize = 500;
/// The server's API workers read the reported versions once a minute.
const VERSIONS_SPREAD: Duration = Duration::from_secs(65);
/// The longest that ports which already forward let closed ones go first.
const HELD_PULL_DELAY: Duration = Duration::from_secs(3);

/// A port that is waited for never queues behind an audit.
#[derive(Clone, Copy, PartialEq, Enum)]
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

impl Lane {
    fn width(self) -> usize {
        match self {
            Self::Missing | Self::Held => 4,
            Self::Stale | Self::Members => 1,
            Self::Large => GROUPS_PER_MEMBER_PULL,
        }
    }
}

struct Pull {
    query: Query,
    sent: Stamp,
    is_probe: bool,
}

pub(crate) struct Objects {
    pub cache: Cache,
    pub versions: Versions,
    /// Whether [`Self::topics`] has changed since this was last cleared.
    pub has_new_topics: bool,
    pulls: EnumMap<Lane, Job<(Query, Uuid), Pull>>,
    /// How many switch ports and trunks need each port, wherever it is bound.
    port_users: Counts<PortId>,
    /// What is pulled in [`Lane::Large`].
    large: BTreeSet<(Query, Uuid)>,
    /// What must be pulled again and has not been answered for, and since when.
    stale: BTreeMap<(Query, Uuid), Instant>,
    /// Held ports that the cache is about to miss.
    held: BTreeSet<Uuid>,
    /// Set when the first pulls go out.
    held_pull_delay: Timer,
    /// Types whose version is being found with an object that this host does not need.
    probing: BTreeSet<ResourceType>,
    /// When every API worker will be pushing the versions that this agent reads.
    versions_spread: Timer,
}

impl Objects {
    pub fn new(host: String, config: &Config) -> Self {
        Self {
            cache: Cache::new(host, &kinds(config)),
            versions: Versions::default(),
            has_new_topics: false,
            pulls: EnumMap::from_fn(|lane: Lane| Job::new(lane.width())),
            port_users: Counts::default(),
            large: BTreeSet::new(),
            stale: BTreeMap::new(),
            held: BTreeSet::new(),
            held_pull_delay: Timer::default(),
            probing: BTreeSet::new(),
            versions_spread: Timer::default(),
        }
    }

    /// Has the cache tell a new planner all that it knows. A kind that comes on is pulled.
    pub fn reload(&mut self, config: &Config) {
        self.cache.set_kinds(&kinds(config));
        self.cache.replay();
    }

    pub fn reset_backoff(&mut self, cx: &mut StepContext) {
        if self.versions_spread.is_set() {
            self.await_versions(cx);
        }
        self.pulls.values_mut().for_each(Job::reset_backoff);
    }

    pub fn topics(&self) -> BTreeSet<String> {
        self.versions.topics(&self.cache.types())
    }

    pub fn keep_port(&mut self, id: PortId) {
        self.port_users.add(id);
        self.cache.set_plugged(id, true);
    }

    pub fn release_port(&mut self, id: PortId) {
        if self.port_users.remove(id) {
            self.cache.set_plugged(id, false);
        }
    }

    /// The port forwards as an earlier agent left it, so its pull can wait.
    pub fn note_held(&mut self, id: PortId) {
        self.held.insert(id.0);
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
                self.pulls[lane].add((query, id));
            }
        }
        let has_port = changes
            .iter()
            .any(|it| matches!(it, Change::Resource(it) if it.get::<model::Port>().is_some()));
        if has_port && !self.versions.is_agreed(ResourceType::Subnet) {
            self.probe_subnets();
        }
        changes
    }

    pub fn pushed(&mut self, objects: neutron::Objects) {
        if let Some(object) = objects.0.first()
            && let kind = object.body.resource_type()
            && kind != ResourceType::Subnet
            && !self.versions.is_agreed(kind)
        {
            self.probe_with(kind, object.id);
        }
        self.cache.pushed(objects);
    }

    /// Without `dhcp` only the deletions of subnets are needed, and not by a host without addresses.
    fn probe_subnets(&mut self) {
        let subnet = self.cache.subnets().next();
        if let Some(id) = subnet {
            self.probe_with(ResourceType::Subnet, id.0);
        }
    }

    fn probe_with(&mut self, kind: ResourceType, id: Uuid) {
        if self.probing.insert(kind) {
            self.pulls[Lane::Stale].add((Query::ById(kind), id));
        }
    }

    pub fn resync(&mut self, resync: Resync, cx: &StepContext) {
        let is_own_policy = |query| {
            matches!(
                query,
                Query::ById(ResourceType::Port | ResourceType::SecurityGroup)
            )
        };
        match resync {
            Resync::OwnPolicy => self.pull_again(is_own_policy, cx),
            Resync::Rest => self.pull_again(|query| !is_own_policy(query), cx),
            Resync::Audit => self.pull_again(|_| true, cx),
            Resync::Registration => {}
        }
    }

    fn pull_again(&mut self, wanted: impl Fn(Query) -> bool, cx: &StepContext) {
        self.versions.probe_again();
        self.large
            .retain(|&(query, id)| self.cache.keeps(query, id));
        for (query, id) in self.cache.kept().filter(|&(query, _)| wanted(query)) {
            let lane = match query {
                _ if self.large.contains(&(query, id)) => Lane::Large,
                Query::Members => Lane::Members,
                Query::ById(_) | Query::Logs => Lane::Stale,
            };
            self.pulls[lane].add((query, id));
            self.stale.entry((query, id)).or_insert(cx.now);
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
        self.pulls[Lane::Missing].is_busy() || self.pulls[Lane::Held].is_busy()
    }

    pub fn versions_reported(&mut self, cx: &mut StepContext) {
        if self.versions.trails_server() {
            self.await_versions(cx);
        }
    }

    fn await_versions(&mut self, cx: &mut StepContext) {
        self.versions_spread = cx.random_timer(VERSIONS_SPREAD, VERSIONS_SPREAD / 2);
    }

    pub fn step(&mut self, cx: &mut StepContext) {
        if self.versions_spread.fire(cx) {
            self.pull_again(|_| true, cx);
        }
        for lane in (0..Lane::LENGTH).map(Lane::from_usize) {
            if !self.pulls[lane].has_waiting() || (lane == Lane::Held && self.held_must_wait(cx)) {
                continue;
            }
            for query in Query::all() {
                self.send_pulls(lane, query, cx);
            }
        }
    }

    /// At start, the server's time goes first to the ports that are closed until it answers.
    fn held_must_wait(&mut self, cx: &mut StepContext) -> bool {
        let delay = if self.pulls[Lane::Missing].is_busy() {
            HELD_PULL_DELAY
        } else {
            Duration::ZERO
        };
        self.held_pull_delay.expire_by(cx.now + delay, cx);
        self.held_pull_delay.is_running(cx)
    }

    fn send_pulls(&mut self, lane: Lane, query: Query, cx: &mut StepContext) {
        // A group's members can be thousands of ports, so few groups are asked for at a time.
        let limit = match (query, lane) {
            (Query::Members, Lane::Large) => 1,
            (Query::Members, _) => GROUPS_PER_MEMBER_PULL,
            (Query::ById(_) | Query::Logs, _) => IDS_PER_PULL,
        };
        while let Some(batch) = self.pulls[lane].take(cx, limit, |(other, _)| *other == query) {
            let kind = query.answer_type();
            let version = self.versions.for_pull(kind);
            let request = Request::Pull {
                kind,
                version,
                filter: query.filter(ids(&batch)),
            };
            let pull = Pull {
                query,
                sent: self.cache.begin_pull(),
                is_probe: version.is_none(),
            };
            self.pulls[lane].call(batch, pull, request, cx);
        }
    }

    /// `server_is_up` tells a pull that is too large from a server that answers nothing.
    fn failed(
        &mut self,
        mut lane: Lane,
        mut batch: Batch<(Query, Uuid)>,
        Pull { query, sent, .. }: Pull,
        error: &CallError,
        server_is_up: bool,
        cx: &mut StepContext,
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
            (_, Query::Logs) => tracing::warn!("Cannot pull the list of logs: {error}{advice}"),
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
            lane = Lane::Large;
            blame = Blame::Size;
        }
        self.pulls[lane].retry(batch, blame, cx);
    }

    /// Returns what the server has now confirmed, if this was a pull's answer.
    pub fn answered(
        &mut self,
        answer: &Answer,
        server_is_up: bool,
        cx: &mut StepContext,
    ) -> Option<(Query, Vec<Uuid>)> {
        let mut lanes = self.pulls.iter_mut();
        let (lane, (batch, pull)) =
            lanes.find_map(|(lane, job)| Some((lane, job.finish(answer.id)?)))?;
        let Pull {
            query,
            sent,
            is_probe,
        } = pull;
        let kind = query.answer_type();
        self.probing.remove(&kind);
        let objects = match answer.read(Reply::try_as_objects_ref) {
            Ok(objects) => objects,
            Err(error) => {
                self.failed(lane, batch, pull, &error, server_is_up, cx);
                return None;
            }
        };
        self.pulls[lane].succeeded();
        if is_probe && let Some(&Object { version, .. }) = objects.0.first() {
            let before = self.topics();
            self.versions.probed(kind, version, cx.now);
            let topics = self.topics();
            if !topics.is_subset(&before) {
                self.await_versions(cx);
            }
            if topics != before {
                tracing::info!("The server has version {version} of {kind} objects");
                self.has_new_topics = true;
            }
            if !Versions::reads(kind, version) {
                self.cache.abandon_pull(sent);
                for &resource in batch.items() {
                    self.pulls[lane].add(resource);
                }
                return None;
            }
        }
        // Rules are only ever pulled inside their groups, which says nothing of their own version.
        if let Some(rule) = objects.0.iter().find_map(first_rule)
            && (lane == Lane::Stale || !self.versions.is_agreed(ResourceType::SecurityGroupRule))
        {
            self.probe_with(ResourceType::SecurityGroupRule, rule.id);
        }
        for resource in batch.items() {
            if objects.0.len() < LARGE_GROUP {
                self.large.remove(resource);
            }
            // One that waits again has gone stale since this pull was sent.
            if !self.pulls.values().any(|job| job.is_waiting(resource)) {
                self.stale.remove(resource);
            }
        }
        let ids = ids(&batch);
        self.cache.pulled(query, &ids, sent, objects.clone());
        Some((query, ids))
    }
}

fn kinds(config: &Config) -> Kinds {
    Kinds {
        security_groups: config.firewall.enforcer() != FirewallDriver::Noop,
        extensions: config
            .extensions
            .iter()
            .map(|it| it.name().to_owned())
            .collect(),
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
