//! The server's side of the agent: learning from it, and telling it how the host stands.

mod doubts;
mod endpoints;
mod heartbeat;
mod host_macs;
mod memory;
mod resources;
mod resync;
mod statuses;
mod tables;
mod trunks;
mod tunnel_sync;
mod unplugged;

use std::collections::BTreeSet;
use std::time::Instant;

use doubts::Doubts;
use heartbeat::{Beat, Heartbeat};
use host_macs::HostMacs;
use memory::Memory;
use neutron::api::{Capabilities, Reply};
use neutron::{Change, FdbEntries, Notification, PortId, Query, ResourceType};
use plan::{Fact, FirewallDriver, LocalVlan, Planner, PortName, PortStatus, VlanRecord};
use resources::{Pull, Resources};
use resync::{Resync, Stage};
use statuses::{Report, Statuses};
use tables::Tables;
use trunks::{TrunkCall, Trunks};
use tunnel_sync::TunnelSync;
use unplugged::Unplugged;

use super::backlog::{Batch, Blame};
use super::{CallError, Generation, Options, ServerEvent, Turn};
use crate::metrics;
use crate::report::{Link, LinkKind};

/// Why a call was made. It comes back with the answer.
#[derive(Debug)]
pub enum Purpose {
    Heartbeat,
    HostMacs,
    Pull(Pull),
    Status(Report),
    Trunk(TrunkCall),
    TunnelSync(Batch<neutron::TunnelType>),
    /// Whether a segment whose table did not come has a port on another host.
    RemotePorts(VlanRecord),
    /// Which running guests are missing from the table that came for this VLAN at this time.
    DownPorts((LocalVlan, Instant)),
    ActivePorts(Batch<()>),
}

pub(super) struct Server {
    pub host: String,
    online: bool,
    ever_online: bool,
    resync: Resync,
    /// The server had given this agent up, and must be told everything again.
    forgotten: bool,
    pub memory: Memory,
    doubts: Doubts,
    heartbeat: Heartbeat,
    /// `None` without distributed routing.
    host_macs: Option<HostMacs>,
    resources: Resources,
    statuses: Statuses,
    tables: Tables,
    pub trunks: Trunks,
    tunnel_sync: TunnelSync,
    unplugged: Unplugged,
}

impl Server {
    pub fn new(options: &Options) -> Self {
        Self {
            host: options.host.clone(),
            online: false,
            ever_online: false,
            resync: Resync::new(options),
            forgotten: false,
            memory: Memory::new(
                options.host.clone(),
                options
                    .mark
                    .map_or(Default::default(), |_| options.saved_facts_max_age),
            ),
            doubts: Doubts::default(),
            heartbeat: Heartbeat::new(options),
            host_macs: options
                .plan
                .distributed_routing
                .then(|| HostMacs::new(options.host.clone())),
            resources: Resources::new(
                options.host.clone(),
                options.plan.firewall.enforcer() != FirewallDriver::Noop,
                options.plan.has_qos(),
            ),
            statuses: Statuses::new(options.status_batch),
            tables: Tables::default(),
            trunks: Trunks::default(),
            tunnel_sync: TunnelSync::new(&options.plan),
            unplugged: Unplugged::new(),
        }
    }

    pub fn topics(&self) -> BTreeSet<String> {
        self.resources.topics()
    }

    pub fn handle(&mut self, event: ServerEvent, planner: &mut Planner, turn: &mut Turn) {
        match event {
            ServerEvent::Connected => {
                self.online = true;
                self.hurry(turn);
                if std::mem::replace(&mut self.ever_online, true) {
                    self.resync.gap(turn);
                }
            }
            ServerEvent::Disconnected => self.online = false,
            ServerEvent::Notified(notification) => self.notified(notification, planner, turn),
            ServerEvent::Answered(purpose, result) => self.answered(purpose, result, planner, turn),
        }
    }

    pub fn links(&self, broker: Option<String>) -> [Link; 2] {
        let link = |kind, name: &str, (up, detail)| Link {
            kind,
            name: name.into(),
            up,
            detail,
            flows: None,
        };
        let broker = (
            self.online,
            broker.unwrap_or_else(|| "not reached yet".into()),
        );
        let server = match self.online {
            true => self.heartbeat.condition(),
            false => (false, "cannot be reached without the broker".into()),
        };
        [
            link(LinkKind::Broker, "broker", broker),
            link(LinkKind::Server, "server", server),
        ]
    }

    pub fn switch_restarted(&mut self) {
        self.tunnel_sync.register();
    }

    fn hurry(&mut self, turn: &mut Turn) {
        self.heartbeat.hurry();
        self.host_macs.iter_mut().for_each(HostMacs::hurry);
        self.resources.hurry(turn);
        self.statuses.hurry();
        self.trunks.hurry();
        self.tunnel_sync.hurry();
        self.unplugged.hurry();
    }

    fn notified(&mut self, notification: Notification, planner: &mut Planner, turn: &mut Turn) {
        if let Notification::FdbTables(tables)
        | Notification::FdbAdd(tables)
        | Notification::FdbRemove(tables) = &notification
        {
            let is_local =
                |table: &FdbEntries| planner.table_of(table.network, &table.carrier).is_some();
            if tables.iter().any(is_local) {
                self.memory.outdated(turn);
            }
        }
        let facts: Vec<_> = match notification {
            Notification::Push(objects) => {
                self.memory.server_heard(turn);
                for object in &objects.0 {
                    self.doubts.pushed(object, &self.host, planner, turn);
                }
                return self.resources.pushed(objects);
            }
            Notification::HostMacs(entries) => {
                let macs = self.host_macs.as_mut();
                Vec::from_iter(macs.and_then(|macs| macs.notified(&entries, turn)))
            }
            Notification::Trunks(news) => return self.trunks.pushed(&news),
            Notification::TunnelUpdate(peer) => vec![Fact::MeshPeer(peer, true)],
            Notification::TunnelDelete(peer) => {
                self.tables.endpoints.deleted(peer.address);
                vec![Fact::MeshPeer(peer, false)]
            }
            Notification::FdbTables(tables) => {
                return (tables.into_iter()).for_each(|it| self.tables.came(it, planner, turn));
            }
            Notification::FdbAdd(entries) => entries.into_iter().map(Fact::FdbAdd).collect(),
            Notification::FdbRemove(entries) => entries.into_iter().map(Fact::FdbRemove).collect(),
            Notification::FdbUpdate(changes) => changes.into_iter().map(Fact::FdbUpdate).collect(),
        };
        facts.into_iter().for_each(|fact| planner.learn(fact));
    }

    fn answered(
        &mut self,
        purpose: Purpose,
        result: Result<Reply, CallError>,
        planner: &mut Planner,
        turn: &mut Turn,
    ) {
        match purpose {
            Purpose::Heartbeat => {
                let Beat {
                    forgotten,
                    versions_stored,
                } = self.heartbeat.answered(result, turn);
                if versions_stored {
                    self.resources.versions_reported(turn);
                }
                if forgotten {
                    tracing::warn!("The server took this agent for dead; syncing everything again");
                    self.resync.gap(turn);
                    self.forgotten = true;
                }
            }
            Purpose::HostMacs => {
                let macs = self.host_macs.as_mut();
                if let Some(fact) = macs.and_then(|macs| macs.answered(result, turn)) {
                    planner.learn(fact);
                }
            }
            Purpose::Pull(pull) => {
                let (is_up, _) = self.heartbeat.condition();
                if let Some((query, ids)) = self.resources.answered(pull, result, is_up, turn) {
                    self.memory.confirmed(query, &ids, turn);
                }
            }
            Purpose::Status(report) => {
                for vlan in self.statuses.answered(report, result, turn) {
                    self.tables.refreshed(vlan, turn);
                }
            }
            Purpose::Trunk(call) => self.trunks.answered(call, result, turn),
            Purpose::TunnelSync(batch) => {
                let endpoints = &mut self.tables.endpoints;
                (self.tunnel_sync).answered(batch, result, endpoints, planner, turn);
            }
            Purpose::RemotePorts(record) => {
                (self.tables).remote_ports_pulled(record, result, &self.host, planner, turn)
            }
            Purpose::DownPorts(table) => {
                self.memory.outdated(turn);
                (self.tables).down_ports_pulled(table, result, &mut self.tunnel_sync, planner);
            }
            Purpose::ActivePorts(batch) => {
                (self.unplugged).listed(batch, result, &mut self.resources.cache, turn)
            }
        }
    }

    /// Hands the planner what the cache has learned, from the server or else from saved facts.
    pub fn share_facts(&mut self, planner: &mut Planner, turn: &mut Turn) {
        for id in self.trunks.take_changed_members() {
            self.keep_if_needed(id);
        }
        for fact in self.trunks.take_facts() {
            planner.learn(fact);
        }
        while {
            self.share_changes(planner, turn);
            self.memory.recall(&mut self.resources.cache, planner, turn)
        } {}
        self.memory.share_remembered(&self.resources.cache, planner);
    }

    pub fn save_facts(&mut self, planner: &Planner, turn: &mut Turn) {
        self.memory
            .save_at_exit(&self.resources.cache, planner, turn);
    }

    fn share_changes(&mut self, planner: &mut Planner, turn: &mut Turn) {
        for change in self.resources.take_changes() {
            self.memory.changed(&change, turn);
            planner.learn(match change {
                Change::Port(id, port) => {
                    let shown = port
                        .value()
                        .map(|port| statuses::Shown::of(port, &self.host));
                    self.statuses.server_shows(id, shown);
                    if !self.statuses.is_plugged(id) {
                        let port = port.value().map(|port| &**port);
                        self.unplugged.changed(id, port, &self.host, turn);
                    }
                    self.trunks.port_changed(id);
                    Fact::Port(id, port)
                }
                Change::Network(id, network) => Fact::Network(id, network),
                Change::Policy(change) => Fact::Policy(change),
                Change::Qos(id, rules) => Fact::Qos(id, rules),
                Change::Missing(..) => continue,
            });
        }
    }

    pub fn port_changed(
        &mut self,
        name: &PortName,
        old: Option<&PortStatus>,
        new: Option<&PortStatus>,
        is_held: bool,
        planned: Generation,
    ) {
        let id_of = |status: Option<&PortStatus>| status?.id;
        if let Some(old_id) = id_of(old).filter(|&id| id_of(new) != Some(id)) {
            self.statuses.detach(old_id, name);
            self.keep_if_needed(old_id);
        }
        let Some(new) = new else { return };
        statuses::log_change(name, old, new);
        let Some(id) = new.id else { return };
        if id_of(old) != Some(id) {
            self.resources.plugged(id, is_held);
        }
        let shown = self
            .resources
            .cache
            .port(id)
            .map(|port| statuses::Shown::of(port, &self.host));
        self.statuses.attach(id, name, new, shown, planned);
    }

    fn keep_if_needed(&mut self, id: PortId) {
        let is_needed = self.statuses.is_plugged(id) || self.trunks.needs(id);
        self.resources.cache.set_plugged(id, is_needed);
    }

    fn ask_again(&mut self, stage: Stage, planner: &mut Planner, turn: &Turn) {
        let is_own = |query| {
            matches!(
                query,
                Query::ById(ResourceType::Port | ResourceType::SecurityGroup)
            )
        };
        let is_due = |query| stage == Stage::Audit || is_own(query) == (stage == Stage::OwnPolicy);
        self.resources.pull_again(is_due, turn);
        if stage == Stage::Audit {
            metrics::audited();
            self.doubts.audit(planner);
            self.unplugged.audit();
        } else {
            self.tables.start_over();
        }
        if stage != Stage::OwnPolicy {
            self.host_macs.iter_mut().for_each(HostMacs::ask_again);
        }
        if stage != Stage::Rest {
            self.trunks.pull_all_again();
        }
        if stage == Stage::Rest {
            metrics::resynced_after_gap();
            planner.learn(Fact::TablesStale);
            self.tunnel_sync.after_gap();
            if std::mem::take(&mut self.forgotten) {
                self.statuses.report_all();
                self.tunnel_sync.register();
            }
        }
    }

    /// `capabilities` is `None` while the switch is dead.
    pub fn step(
        &mut self,
        installed: Generation,
        capabilities: Option<impl Fn() -> Capabilities>,
        planner: &mut Planner,
        turn: &mut Turn,
    ) {
        self.statuses.flows_installed(installed);
        // A server that fails every call is no reason to give up on any one object.
        let overdue = (self.resources.overdue(self.memory.patience(), turn.now))
            .filter(|_| self.online && !self.resync.is_pending())
            .filter(|overdue| overdue.is_empty() || self.heartbeat.condition().0);
        self.memory
            .step(overdue, &self.resources.cache, planner, turn);
        if !self.online {
            return;
        }
        while let Some(stage) = self.resync.take_due(turn) {
            self.ask_again(stage, planner, turn);
        }
        self.doubts.step(planner, turn);
        if let Some(macs) = &mut self.host_macs {
            macs.step(turn);
        }
        self.resources.step(turn);
        if let Some(capabilities) = capabilities {
            let cache = &self.resources.cache;
            (self.unplugged).report(cache, &self.host, &mut self.statuses, turn);
            self.heartbeat.step(
                &self.resources.versions,
                self.statuses.plugged_count(),
                capabilities,
                turn,
            );
        }
        // The server announces a port at the tunnel address that it has from our state report.
        if self.heartbeat.is_registered() {
            self.tunnel_sync.step(planner, turn);
            self.tables
                .step(planner, &mut self.statuses, &self.resources.versions, turn);
            self.statuses.step(turn);
            self.trunks.step(installed, turn);
            if !self.resources.is_busy() {
                self.unplugged.list(turn);
            }
        }
    }
}

impl CallError {
    fn blame(&self) -> Blame {
        match self {
            Self::Unanswered(_) | Self::TimedOut => Blame::Peer,
            Self::Failed(_) => Blame::Content,
        }
    }

    /// The server sends no failure for an answer that the broker refuses.
    fn advice_on_pull(&self) -> &'static str {
        match self {
            Self::TimedOut => {
                "; if the server logs \"Can not send reply\", raise RabbitMQ's max_message_size \
                 (16 MiB from version 4.0), and if it is only slow, rpc_response_timeout"
            }
            _ => "",
        }
    }
}

/// Takes the kind of reply that `pick` names: a request has only one.
fn expect<T>(
    result: Result<Reply, CallError>,
    pick: impl FnOnce(Reply) -> Option<T>,
) -> Result<T, CallError> {
    pick(result?)
        .ok_or_else(|| CallError::Failed("the answer is for another kind of request".into()))
}
