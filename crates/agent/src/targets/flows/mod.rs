//! The managed bridges' flows and meters, and which OpenFlow connection is whose.

pub mod bridge;
mod drift;
pub mod flow_table;
pub mod lag;
mod meters;
mod zones;

use std::collections::BTreeMap;
use std::time::Duration;

use model::Counts;
use openflow::Flow;
use ovsdb::Replica;
use plan::{BridgeId, Config, Generation, HoldScope, LocalVlan, Planner};

use self::bridge::{Bridge, Dump};
use self::flow_table::FlowTable;
use self::lag::{Lag, Lags};
use self::meters::Share;
use self::zones::ZoneFlusher;
use super::target::{Inputs, PlanChange, Target};
use crate::messages::{BridgeEvent, BridgeIdentity, ConnectionId, Effect};
use crate::report::Link;
use crate::support::context::{StepContext, Timer};

/// A bundle of this many flows holds the next up for some tens of milliseconds.
const SLICE: usize = 1000;
/// Time for the datapath to drop or revalidate its flows after a change.
const REVALIDATION: Duration = Duration::from_secs(3);
const UNWATCHED_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Flows {
    bridges: BTreeMap<BridgeId, Bridge>,
    /// Connections that match no managed bridge in the database, or not yet.
    unidentified: BTreeMap<ConnectionId, BridgeIdentity>,
    holds: Counts<HoldScope>,
    /// Each is kept until the integration bridge has the generation that gave it up.
    lingering_holds: Vec<(Generation, HoldScope)>,
    /// Whether the switch has proved too old for flow monitors.
    unwatched: bool,
    /// VLANs whose learned flows are deleted once more, if they are still free by then.
    second_sweeps: BTreeMap<LocalVlan, Timer>,
    lags: Lags,
    zones: ZoneFlusher,
}

impl Flows {
    /// With `wipe`, each bridge's first bundle deletes all its flows.
    pub fn new(config: &Config, wipe: bool) -> Self {
        let mut flows = Self::default();
        flows.manage(config, |id, name| Bridge::new(id, name, wipe));
        flows
    }

    fn manage(&mut self, config: &Config, mut bridge_for: impl FnMut(BridgeId, &str) -> Bridge) {
        for (id, name) in config.bridges() {
            let mut bridge = bridge_for(id, name);
            if id == BridgeId::Integration
                && let Some(share) = Share::of(config)
            {
                bridge.meters.get_or_insert_default().takes_over = Some(share);
            }
            self.bridges.insert(id, bridge);
        }
    }

    fn release(&mut self, scope: HoldScope) {
        if self.holds.remove(scope) {
            (self.bridges.values_mut()).for_each(|it| it.flows.release(scope));
        }
    }

    pub fn is_programmed(&self, id: BridgeId) -> bool {
        self.bridges
            .get(&id)
            .is_some_and(|it| it.installed.is_some())
    }

    pub fn dumped_bridges(&self) -> impl Iterator<Item = BridgeId> {
        let dumped = self.bridges.iter().filter(|(_, it)| it.was_dumped());
        dumped.map(|(&id, _)| id)
    }

    pub fn links(&self) -> impl Iterator<Item = Link> {
        self.bridges.values().map(Bridge::link)
    }

    pub fn connection(&self, id: BridgeId) -> Option<ConnectionId> {
        self.bridges.get(&id)?.connection()
    }

    pub fn table(&self, id: BridgeId) -> Option<&FlowTable> {
        Some(&self.bridges.get(&id)?.flows)
    }

    pub fn installed_flows(&self, id: BridgeId) -> impl Iterator<Item = Flow> {
        self.table(id).into_iter().flat_map(FlowTable::installed)
    }

    /// How many flows of rules and members the next bundle has room for.
    pub fn room_for_rules(&self) -> usize {
        match self
            .bridges
            .get(&BridgeId::Integration)
            .and_then(Bridge::is_busy)
        {
            Some(true) => 0,
            Some(false) => SLICE,
            // Nothing could overtake them.
            None => usize::MAX,
        }
    }

    /// The newest generation that all awaited bridges have, and that all have but those that lag.
    pub fn installed(&self, replica: &Replica) -> (Generation, Generation) {
        let oldest = |counts_lagging: bool| {
            let bridges = self.bridges.iter();
            let counted = bridges.filter(|&(&id, it)| {
                (counts_lagging || !self.lags.has(id)) && it.is_awaited(replica)
            });
            counted
                .map(|(_, it)| it.installed)
                .min()
                .flatten()
                .unwrap_or_default()
        };
        (oldest(true), oldest(false))
    }

    pub fn check_lags(
        &mut self,
        replica: &Replica,
        config: &Config,
        cx: &mut StepContext,
    ) -> Vec<(BridgeId, Option<Lag>)> {
        self.lags.step(&self.bridges, replica, config, cx)
    }

    pub fn publish_fences(&mut self, replica: &Replica, config: &Config, cx: &mut StepContext) {
        self.lags.publish_fences(replica, config, cx);
    }

    /// Has what the switch learned on a VLAN that changed hands deleted before it is used. A
    /// datapath flow that outlives the deletion learns again when its last packets are counted.
    pub fn recycle(&mut self, vlan: LocalVlan, cx: &mut StepContext) {
        self.sweep(vlan);
        self.second_sweeps.insert(vlan, cx.timer(REVALIDATION));
    }

    fn sweep(&mut self, vlan: LocalVlan) {
        if let Some(bridge) = self.bridges.get_mut(&BridgeId::Tunnel) {
            bridge.flows.recycle(vlan);
        }
    }

    /// Call once the plan has settled. A flush stalls the switch, so all else goes first.
    pub fn flush_zones(
        &mut self,
        is_idle: bool,
        planned: Generation,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        let connection = self
            .bridges
            .get(&BridgeId::Integration)
            .and_then(Bridge::connection);
        self.zones.step(connection, is_idle, planned, planner, cx);
    }

    /// Gives connections their bridges. Datapath ids can clash, so the name must fit too.
    pub fn identify(&mut self, replica: &Replica, cx: &mut StepContext) {
        self.unidentified.retain(|&connection, identity| {
            let mut fitting = replica.bridges().filter(|(_, row)| {
                row.datapath_id == Some(identity.datapath_id)
                    && (identity.local_port.is_none() || identity.is_named(&row.name))
            });
            let (Some((_, row)), None) = (fitting.next(), fitting.next()) else {
                return true;
            };
            let bridge = self.bridges.values_mut().find(|it| it.name == row.name);
            bridge
                .map(|bridge| bridge.connect(connection, cx))
                .is_none()
        });
    }

    pub fn handle(
        &mut self,
        from: ConnectionId,
        event: BridgeEvent,
        replica: &Replica,
        cx: &mut StepContext,
    ) -> Option<Dump> {
        match event {
            BridgeEvent::Connected(identity) => {
                self.unidentified.insert(from, identity);
                self.identify(replica, cx);
            }
            BridgeEvent::Unwatched if self.unwatched => {}
            BridgeEvent::Unwatched => {
                self.unwatched = true;
                tracing::warn!(
                    "Open vSwitch is older than 3.0 and does not tell of changed flows, so they are repaired within {} s",
                    UNWATCHED_INTERVAL.as_secs()
                );
            }
            BridgeEvent::ZoneFlushed => self.zones.flushed(from, cx),
            BridgeEvent::Closed { .. } if self.unidentified.remove(&from).is_some() => {}
            event => {
                let bridge = self
                    .bridges
                    .values_mut()
                    .find(|it| it.connection() == Some(from))?;
                let dump = bridge.handle(event, cx)?;
                if self.unwatched {
                    bridge.inspection = cx.jittered_timer(UNWATCHED_INTERVAL);
                }
                return Some(dump);
            }
        }
        None
    }
}

impl Target for Flows {
    fn replace(
        &mut self,
        &PlanChange {
            owner,
            old,
            new,
            generation,
        }: &PlanChange<'_>,
    ) {
        if old.flows != new.flows {
            for (id, flow) in &old.flows {
                if let Some(bridge) = self.bridges.get_mut(id) {
                    bridge.flows.unwant(owner, &flow.key);
                }
            }
            for (id, flow) in &new.flows {
                if let Some(bridge) = self.bridges.get_mut(id) {
                    bridge.flows.want(owner, flow);
                }
            }
        }
        if !new.meters.is_empty()
            && let Some(bridge) = self.bridges.get_mut(&BridgeId::Integration)
        {
            bridge.meters.get_or_insert_default();
        }
        for meters in self.bridges.values_mut().flat_map(|it| &mut it.meters) {
            meters.replace(owner, &old.meters, &new.meters);
        }
        for &scope in &new.holds {
            self.holds.add(scope);
        }
        for &scope in &old.holds {
            // A closed router can send until the integration bridge has the flow that silences it.
            if matches!(scope, HoldScope::Routers(_)) {
                self.lingering_holds.push((generation, scope));
            } else {
                self.release(scope);
            }
        }
    }

    fn step(&mut self, inputs: Inputs<'_>, cx: &mut StepContext) {
        let due = (self.second_sweeps).extract_if(.., |_, timer| timer.has_expired(cx));
        for (vlan, _) in Vec::from_iter(due) {
            if inputs.planner.segment_on(vlan).is_none() {
                self.sweep(vlan);
            }
        }
        loop {
            // The integration bridge is the first.
            let mut installed = None;
            for (&id, bridge) in &mut self.bridges {
                if std::mem::take(&mut bridge.has_refused_port) {
                    bridge.awaited_closing = Some(inputs.planned);
                }
                if bridge.awaited_closing <= installed {
                    bridge.awaited_closing = None;
                    bridge.step(inputs.planned, &self.holds, cx);
                }
                if id == BridgeId::Integration {
                    installed = bridge.installed;
                }
            }
            let ended = (self.lingering_holds).extract_if(.., |it| Some(it.0) <= installed);
            let ended = Vec::from_iter(ended);
            if ended.is_empty() {
                return;
            }
            ended.into_iter().for_each(|(_, scope)| self.release(scope));
        }
    }

    /// Bridges are known again by name, since a new mapping renumbers the others.
    fn reload(&mut self, planner: &Planner, cx: &mut StepContext) {
        let mut before = std::mem::take(&mut self.bridges);
        self.manage(planner.config(), |id, name| {
            let has_same_role =
                |old: &BridgeId| std::mem::discriminant(old) == std::mem::discriminant(&id);
            let known = before
                .extract_if(.., |old, it| it.name == name && has_same_role(old))
                .next();
            let mut bridge = known.map_or_else(|| Bridge::new(id, name, false), |(_, it)| it);
            bridge.reload(id);
            bridge
        });
        // Each dials in again, and stays unidentified until it is managed once more.
        let dropped = before.values_mut().filter_map(Bridge::disconnect);
        cx.effects.extend(dropped.map(Effect::Disconnect));
        self.lags = Lags::default();
    }
}
