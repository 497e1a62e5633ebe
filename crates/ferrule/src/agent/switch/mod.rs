//! The switch's side of the agent: reading it into facts, and bringing it to the plan.

mod bridges;
mod flow_table;
mod lag;
mod link_edits;
mod mark;
mod meters;
mod observer;
mod row_edits;
mod rows;
mod shaping;
mod side_bridges;
mod snooping;
mod trunk_edits;
mod veths;
mod zones;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bridges::{Bridges, Found, News, Occasion};
use flow_table::Listed;
use lag::Lags;
pub use mark::Mark;
use neutron::api::Capabilities;
use observer::Observer;
use ovsdb::{Changes, Update};
use plan::pipeline::integration::CANARY;
use plan::{BridgeId, Config, Fact, LocalVlan, Owner, OwnerPlan, Planner};
use rows::Rows;
use shaping::Shaper;
pub use snooping::Digest;
use snooping::Snooper;
use zones::ZoneFlusher;

use super::{BridgeEvent, ConnectionId, DatabaseEvent, Effect, Generation, Options, Refusal, Turn};
use crate::report::{Link, LinkKind};

/// A bundle of this many flows holds the next up for some tens of milliseconds.
const SLICE: usize = 1000;
const RETRY_REJECTED: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
enum Database {
    NeverSeen,
    Connected,
    Lost,
    /// The switch is not one to run on, and must not be written to.
    Refused,
}

/// What the server's side must know of the switch.
pub(super) enum Sighting {
    /// Before anything was written to it.
    Identified(SwitchIdentity),
    /// The integration bridge has no flows at all.
    Blank,
    /// It has lost the flows that this agent gave it.
    Restarted,
}

pub(super) struct SwitchIdentity {
    pub system_id: Option<String>,
    /// It has this agent's [`Mark`].
    pub is_marked: bool,
}

pub(super) struct Switch {
    database: Database,
    observer: Observer,
    bridges: Bridges,
    rows: Rows,
    /// With the `qos` extension.
    shaper: Option<Shaper>,
    snooper: Option<Snooper>,
    rejected: BTreeMap<Owner, Instant>,
    sightings: Vec<Sighting>,
    paused: bool,
    veths: veths::Veths,
    lags: Lags,
    zones: ZoneFlusher,
    just_booted: bool,
    /// Until the integration bridge has been read, this agent may yet refuse to run.
    may_refuse: bool,
}

impl Switch {
    pub fn new(options: &Options) -> Self {
        Self {
            database: Database::NeverSeen,
            observer: Observer::default(),
            bridges: Bridges::new(&options.plan, options.drop_flows_on_start),
            rows: Rows::new(options.mark),
            shaper: options.plan.has_qos().then(Shaper::default),
            snooper: options.plan.snoops().then(Snooper::default),
            rejected: BTreeMap::new(),
            sightings: Vec::new(),
            paused: false,
            veths: Default::default(),
            lags: Lags::default(),
            zones: ZoneFlusher::default(),
            just_booted: options.just_booted,
            may_refuse: options.plan.firewall.noop_by_default,
        }
    }

    /// What the switch can do, if it is alive.
    pub fn capabilities(&self) -> Option<impl Fn() -> Capabilities> {
        let alive = self.database == Database::Connected
            && self.bridges.is_programmed(BridgeId::Integration);
        let root = self.observer.replica().root().filter(|_| alive)?;
        Some(|| Capabilities {
            datapath_types: root.datapath_types.clone(),
            iface_types: root.iface_types.clone(),
        })
    }

    pub fn links(&self) -> Vec<Link> {
        let version = self
            .observer
            .replica()
            .root()
            .and_then(|root| root.ovs_version.as_ref());
        let detail = match (self.database, version) {
            (Database::Connected, Some(version)) => format!("Open vSwitch {version}"),
            (Database::Connected, None) => "connected".into(),
            (Database::Lost, _) => "the connection was lost".into(),
            (Database::NeverSeen | Database::Refused, _) => "not reached yet".into(),
        };
        let database = Link {
            kind: LinkKind::Ovsdb,
            name: "ovsdb".into(),
            up: self.database == Database::Connected,
            detail,
            flows: None,
        };
        std::iter::once(database)
            .chain(self.bridges.links())
            .collect()
    }

    pub fn list_flows(
        &self,
        bridge: BridgeId,
        is_wanted: impl Fn(&[&Owner]) -> bool,
    ) -> Vec<Listed<'_>> {
        self.bridges
            .table(bridge)
            .map(|table| table.list(is_wanted))
            .unwrap_or_default()
    }

    /// Why minimum bandwidths have no effect on a physical bridge, if they have none.
    pub fn uplink_warning(&self, bridge: BridgeId) -> Option<&String> {
        self.shaper.as_ref()?.uplink_warning(bridge)
    }

    /// How many flows of rules and members the next bundle has room for.
    pub fn room_for_rules(&self) -> usize {
        match self.bridges.is_busy(BridgeId::Integration) {
            Some(true) => 0,
            Some(false) => SLICE,
            // Nothing could overtake them.
            None => usize::MAX,
        }
    }

    pub fn knows_ports(&self) -> bool {
        matches!(self.database, Database::Connected | Database::Lost)
    }

    pub fn take_sightings(&mut self) -> Vec<Sighting> {
        std::mem::take(&mut self.sightings)
    }

    pub fn withdraw_mark(&mut self) {
        self.rows.withdraw_mark();
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.bridges.set_paused(paused);
        self.rows.set_paused(paused);
        self.shaper.iter_mut().for_each(|it| it.set_paused(paused));
    }

    fn identity(&self, config: &Config) -> SwitchIdentity {
        let replica = self.observer.replica();
        let bridge = replica.bridge_named(&config.integration_bridge);
        let controllers = bridge.iter().flat_map(|(_, bridge)| &bridge.controller);
        let probe = controllers
            .filter_map(|&uuid| replica.controller(uuid))
            .find(|controller| controller.target == config.controller_target)
            .and_then(|controller| controller.inactivity_probe);
        SwitchIdentity {
            system_id: replica
                .root()
                .and_then(|root| root.external_ids.get("system-id").cloned()),
            is_marked: self
                .rows
                .mark()
                .zip(probe)
                .is_some_and(|(mark, probe)| mark.is_on(probe)),
        }
    }

    pub fn on_database(&mut self, event: DatabaseEvent, planner: &mut Planner, turn: &mut Turn) {
        match event {
            _ if self.database == Database::Refused => {}
            DatabaseEvent::Update(update) => self.on_update(update, planner, turn),
            DatabaseEvent::Transacted(result) => match &mut self.shaper {
                Some(shaper) if shaper.is_busy() => shaper.transacted(result, turn),
                _ => self.rows.transacted(result, turn),
            },
            DatabaseEvent::Lost => {
                self.database = Database::Lost;
                self.rows.connection_lost();
                self.shaper.iter_mut().for_each(Shaper::connection_lost);
            }
        }
    }

    fn on_update(&mut self, update: Update, planner: &mut Planner, turn: &mut Turn) {
        let changes = self.observer.apply(update, planner.config());
        if self.database == Database::NeverSeen {
            if let Some(refusal) = self.refusal(planner.config()) {
                return self.refuse(refusal, turn);
            }
            self.observer.inherit_ports();
            let identity = self.identity(planner.config());
            self.sightings.push(Sighting::Identified(identity));
        }
        self.database = Database::Connected;
        self.report_bridges(&changes, planner.config());
        self.rows.observed(&changes);
        self.shaper.iter_mut().for_each(|it| it.observed(&changes));
        if let Some(snooper) = self.snooper.as_mut().filter(|_| !changes.is_empty()) {
            snooper.observe(self.observer.replica(), planner.config());
        }
        if !changes.bridges.is_empty() {
            self.bridges.identify(self.observer.replica(), turn);
        }
        self.observer.share_facts(changes.ports, planner);
    }

    fn refuse(&mut self, refusal: Refusal, turn: &mut Turn) {
        self.database = Database::Refused;
        turn.effects.push(Effect::Stop(refusal));
    }

    fn refusal(&self, config: &Config) -> Option<Refusal> {
        let replica = self.observer.replica();
        let offload = replica
            .root()
            .and_then(|root| root.other_config.get("hw-offload"));
        if offload.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Some(Refusal::HardwareOffload);
        }
        let mut names = replica.ports().map(|(_, port)| port.name.as_str());
        if config.firewall.noop_by_default && names.any(plan::is_hybrid_plug) {
            return Some(Refusal::FirewallUnset("iptables_hybrid"));
        }
        let mut mappings = config.bridge_mappings.iter();
        let (physnet, bridge) =
            mappings.find(|(_, bridge)| replica.bridge_named(bridge).is_none())?;
        Some(Refusal::MissingBridge {
            physnet: physnet.clone(),
            bridge: bridge.clone(),
        })
    }

    fn report_bridges(&self, changes: &Changes, config: &Config) {
        for name in &changes.bridges {
            match (
                config.bridge_named(name),
                self.observer.replica().bridge_named(name),
            ) {
                (Some(BridgeId::Physical(_)), None) => {
                    tracing::error!(
                        "Physical bridge {name} is gone; its networks are cut off until it is created again"
                    );
                }
                (None, Some(_)) if plan::trunk::is_bridge(name) && !config.trunks => {
                    tracing::warn!(
                        "Bridge {name} belongs to a trunk, and [ovs] trunk_enabled is false: it is left as it is"
                    );
                }
                _ => {}
            }
        }
    }

    pub fn on_bridge(
        &mut self,
        id: ConnectionId,
        event: BridgeEvent,
        planner: &mut Planner,
        turn: &mut Turn,
    ) {
        if let BridgeEvent::ZoneFlushed = event {
            return self.zones.flushed(id, planner, turn);
        }
        match self
            .bridges
            .handle(id, event, self.observer.replica(), turn)
        {
            None => {}
            Some(News::Dumped {
                bridge: BridgeId::Integration,
                occasion,
                found,
            }) => {
                if occasion == Occasion::Start {
                    self.take_over(found, planner, turn);
                }
                let flows = self.bridges.installed_flows(BridgeId::Integration);
                self.observer.disown_unguarded(flows, planner);
                if occasion == Occasion::Start && planner.config().distributed_routing {
                    let flows = self.bridges.installed_flows(BridgeId::Integration);
                    planner.learn(plan::inherited_deliveries(flows));
                }
                if occasion == Occasion::Reconnection && !self.has_canary() {
                    tracing::warn!("Open vSwitch has lost its flows; restoring them");
                    self.sightings.push(Sighting::Restarted);
                }
                if found == Found::Nothing {
                    self.sightings.push(Sighting::Blank);
                }
            }
            Some(News::Dumped {
                bridge: BridgeId::Tunnel,
                occasion: Occasion::Start,
                ..
            }) => {
                planner.learn(Fact::InheritedTunnelFlows(
                    self.bridges.installed_flows(BridgeId::Tunnel).collect(),
                ));
            }
            Some(News::Dumped { .. }) => {}
            Some(News::Rejected { owner, reason }) => {
                self.rejected
                    .insert(owner.clone(), turn.jittered(RETRY_REJECTED));
                planner.learn(Fact::Rejected(owner, Some(reason.into())));
            }
        }
    }

    /// Acts on what the integration bridge held before this agent wrote to it.
    fn take_over(&mut self, found: Found, planner: &mut Planner, turn: &mut Turn) {
        if std::mem::take(&mut self.may_refuse) {
            if let Found::Firewall(driver) = found {
                return self.refuse(Refusal::FirewallUnset(driver), turn);
            }
            tracing::warn!(
                "No security group is enforced, since [securitygroup] firewall_driver is not set"
            );
        }
        if self.bridges.wipes() {
            self.sightings.push(Sighting::Blank);
        }
        if self.just_booted && found == Found::Nothing {
            planner.learn(Fact::ZonesUnused);
        }
    }

    fn has_canary(&self) -> bool {
        self.bridges
            .installed_flows(BridgeId::Integration)
            .any(|flow| flow.key.table == CANARY)
    }

    pub fn retry_rejected(&mut self, planner: &mut Planner, turn: &mut Turn) {
        for (owner, _) in self.rejected.extract_if(.., |_, time| turn.is_due(*time)) {
            planner.learn(Fact::Rejected(owner, None));
        }
    }

    pub fn give_up_vacant_bridges(&mut self, planner: &mut Planner, turn: &mut Turn) {
        for name in self.observer.side_bridges.take_abandoned(turn) {
            planner.learn(Fact::TrunkAbandoned(name));
        }
    }

    pub fn on_digest(&mut self, digest: Digest, turn: &Turn) {
        if let Some(snooper) = &mut self.snooper {
            snooper.hear(digest, turn.now);
        }
    }

    pub fn share_interests(&mut self, planner: &mut Planner, turn: &mut Turn) {
        let hears = self.bridges.is_programmed(BridgeId::Integration);
        let facts = self.snooper.iter_mut().flat_map(|it| it.step(hears, turn));
        facts.for_each(|fact| planner.learn(fact));
    }

    /// Has what the switch remembers of VLANs that changed hands cleared before they are used.
    pub fn recycle(&mut self, vlans: &[LocalVlan]) {
        vlans.iter().for_each(|&vlan| self.bridges.recycle(vlan));
    }

    /// Call once the plan has settled. A flush stalls the switch, so all else goes first.
    pub fn flush_zones(
        &mut self,
        planned: Generation,
        installed: Generation,
        planner: &Planner,
        turn: &mut Turn,
    ) {
        let is_idle = installed >= planned && !self.rows.is_busy();
        let connection = self.bridges.connection(BridgeId::Integration);
        self.zones.step(connection, is_idle, planned, planner, turn);
    }

    pub fn replace(
        &mut self,
        owner: &Owner,
        old: &OwnerPlan,
        new: &OwnerPlan,
        generation: Generation,
    ) {
        self.bridges.replace(owner, old, new);
        self.rows.replace(owner, &old.rows, &new.rows, generation);
        if let (Some(shaper), Owner::Port(name)) = (&mut self.shaper, owner) {
            shaper.replace(name, new.shaping.as_ref());
        }
    }

    /// Sends what differs, and returns the newest generation whose flows are on every bridge that
    /// does not lag, but none newer than `filtered`.
    pub fn step(
        &mut self,
        planned: Generation,
        filtered: Generation,
        planner: &mut Planner,
        turn: &mut Turn,
    ) -> Generation {
        if self.database == Database::Refused {
            return Generation::default();
        }
        let replica = self.observer.replica();
        if !self.paused {
            self.veths.step(replica, planner.config(), turn);
        }
        if !self.may_refuse {
            self.bridges.step(planned, turn);
        }
        for bridge in self.lags.step(&self.bridges, replica, planner, turn) {
            self.rows.check_again(&Owner::Bridge(bridge));
        }
        let everywhere = self.bridges.installed(replica, |_| true);
        planner.learn(Fact::Installed(everywhere.min(filtered)));
        let installed = self.bridges.installed(replica, |id| !self.lags.has(id));
        let installed = installed.min(filtered);
        if installed > Generation::default() {
            self.lags.share_fences(replica, planner);
        }
        let config = planner.config();
        if self.database == Database::Connected {
            // One transaction at a time, and a port's limits before its tag.
            if let Some(shaper) = self.shaper.as_mut().filter(|_| !self.rows.is_busy()) {
                shaper.step(replica, config, turn);
            }
            if !self.shaper.as_ref().is_some_and(Shaper::is_busy) {
                self.rows.step(replica, config, installed, &self.lags, turn);
            }
        }
        installed
    }
}
