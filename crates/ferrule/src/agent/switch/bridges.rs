//! The managed bridges' OpenFlow connections: who is who, and one bundle at a time for each.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use openflow::{Flow, FlowMod, InstalledFlow};
use ovsdb::Replica;
use plan::pipeline::integration::{EGRESS_RULES, INGRESS_RULES, NEIGHBOUR_CHECK};
use plan::{BridgeId, Config, LocalVlan, Owner, OwnerPlan, Scope};

use super::flow_table::{FlowTable, is_transient};
use super::meters::Meters;
use crate::agent::{BridgeEvent, BridgeIdentity, ConnectionId, Effect, Generation, Turn};
use crate::report::{Link, LinkKind};

const RETRY_BUNDLE: Duration = Duration::from_secs(4);
/// A hand's changes often come in a burst, which one dump can cover.
const INSPECTION_DELAY: Duration = Duration::from_millis(100);
/// No bundle goes out during a dump, so a busy neighbour must not cause one after another.
const INSPECTION_GAP: Duration = Duration::from_secs(1);
const UNWATCHED_INTERVAL: Duration = Duration::from_secs(30);

/// Why a bridge is dumped.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    Start,
    Reconnection,
    Inspection,
}

/// What a dump had in it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Found {
    Nothing,
    /// A firewall's flows, with the name of its driver.
    Firewall(&'static str),
    OtherFlows,
}

impl Found {
    fn among(flows: &[InstalledFlow]) -> Self {
        let mut tables = flows.iter().map(|found| found.flow.key.table);
        if flows.is_empty() {
            Self::Nothing
        } else if tables.any(|table| table == EGRESS_RULES || table == INGRESS_RULES) {
            // Only a hybrid host has the rules' tables beside the checks of the Linux bridges' ports.
            let mut keys = flows.iter().map(|found| &found.flow.key);
            match keys.any(|key| key.table == NEIGHBOUR_CHECK && key.priority != 0) {
                true => Self::Firewall("iptables_hybrid"),
                false => Self::Firewall("openvswitch"),
            }
        } else {
            Self::OtherFlows
        }
    }
}

/// What the rest of the agent must know of an event.
pub(super) enum News {
    Dumped {
        bridge: BridgeId,
        occasion: Occasion,
        found: Found,
    },
    Rejected {
        owner: Owner,
        reason: String,
    },
}

enum Activity {
    Dumping(Occasion),
    Idle,
    Metering,
    Committing(Vec<FlowMod>, Generation),
    /// The switch refused a flow that the bridge cannot do without.
    Resting(Instant),
}

struct Bridge {
    name: String,
    flows: FlowTable,
    /// On the integration bridge, with the `qos` extension.
    meters: Option<Meters>,
    connection: Option<(ConnectionId, Activity)>,
    dumped_at: Option<Instant>,
    /// When to look for drift.
    inspect_at: Option<Instant>,
    /// The newest generation that is on the bridge, as far as this connection has shown.
    installed: Option<Generation>,
    /// It has refused a flow that it cannot do without, and taken no bundle since.
    rejects: bool,
}

pub(super) struct Bridges {
    bridges: BTreeMap<BridgeId, Bridge>,
    /// Connections that match no managed bridge in the database, or not yet.
    strangers: BTreeMap<ConnectionId, BridgeIdentity>,
    holds: BTreeMap<Scope, usize>,
    /// Whether each bridge's first bundle deletes all its flows.
    wipes: bool,
    paused: bool,
    /// Whether the switch has proved too old for flow monitors.
    unwatched: bool,
}

impl Bridges {
    pub fn new(config: &Config, wipe: bool) -> Self {
        let bridges = config.bridges().map(|(id, name)| {
            let flows = FlowTable::new(id, wipe);
            (
                id,
                Bridge {
                    name: name.to_owned(),
                    flows,
                    meters: (id == BridgeId::Integration && config.has_qos()).then(Meters::default),
                    connection: None,
                    dumped_at: None,
                    inspect_at: None,
                    installed: None,
                    rejects: false,
                },
            )
        });
        Self {
            bridges: bridges.collect(),
            strangers: BTreeMap::new(),
            holds: BTreeMap::new(),
            wipes: wipe,
            paused: false,
            unwatched: false,
        }
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        for bridge in self.bridges.values_mut().filter(|_| !paused) {
            bridge.flows.repair();
            bridge.meters.iter_mut().for_each(Meters::repair);
        }
    }

    pub fn is_programmed(&self, id: BridgeId) -> bool {
        self.bridges
            .get(&id)
            .is_some_and(|bridge| bridge.installed.is_some())
    }

    pub fn links(&self) -> impl Iterator<Item = Link> {
        self.bridges.values().map(|bridge| {
            let flows = bridge.flows.installed_count();
            let (up, detail) = match (&bridge.connection, bridge.installed) {
                (None, _) => (false, "has not connected".into()),
                (Some((_, Activity::Resting(_))), _) => (false, "rejects its flows".into()),
                (Some(_), None) => (false, "is being given its flows".into()),
                (Some(_), Some(_)) => (true, format!("{flows} flows")),
            };
            Link {
                kind: LinkKind::Bridge,
                name: bridge.name.clone(),
                up,
                detail,
                flows: Some(flows),
            }
        })
    }

    pub fn table(&self, id: BridgeId) -> Option<&FlowTable> {
        Some(&self.bridges.get(&id)?.flows)
    }

    pub fn installed_flows(&self, id: BridgeId) -> impl Iterator<Item = Flow> {
        self.bridges
            .get(&id)
            .into_iter()
            .flat_map(|bridge| bridge.flows.installed())
    }

    pub fn wipes(&self) -> bool {
        self.wipes
    }

    pub fn connection(&self, id: BridgeId) -> Option<ConnectionId> {
        Some(self.bridges.get(&id)?.connection.as_ref()?.0)
    }

    /// Whether the bridge has yet to answer. `None` if it is not connected.
    pub fn is_busy(&self, id: BridgeId) -> Option<bool> {
        let (_, activity) = self.bridges.get(&id)?.connection.as_ref()?;
        Some(!matches!(activity, Activity::Idle | Activity::Resting(_)))
    }

    /// Whether the bridge is connected, and took its last bundle.
    pub fn takes_flows(&self, id: BridgeId) -> bool {
        (self.bridges.get(&id)).is_some_and(|bridge| bridge.installed.is_some() && !bridge.rejects)
    }

    /// A physical bridge that does not run has no flows to wait for; any other could still hold
    /// flows for the last owner of a local VLAN.
    pub fn awaited(&self, replica: &Replica) -> impl Iterator<Item = BridgeId> {
        let awaited = self.bridges.iter().filter(|(id, bridge)| {
            let runs = replica
                .bridge_named(&bridge.name)
                .is_some_and(|(_, row)| row.datapath_id.is_some());
            runs || bridge.connection.is_some() || !matches!(id, BridgeId::Physical(_))
        });
        awaited.map(|(&id, _)| id)
    }

    /// The newest generation that all the awaited bridges which `count` hold.
    pub fn installed(&self, replica: &Replica, count: impl Fn(BridgeId) -> bool) -> Generation {
        let counted = self.awaited(replica).filter(|&id| count(id));
        let installed = counted.map(|id| self.bridges.get(&id)?.installed);
        installed.min().flatten().unwrap_or_default()
    }

    pub fn replace(&mut self, owner: &Owner, old: &OwnerPlan, new: &OwnerPlan) {
        if old.flows != new.flows {
            for (id, bridge) in &mut self.bridges {
                let on_bridge = |(on, _): &&(BridgeId, Flow)| on == id;
                old.flows
                    .iter()
                    .filter(on_bridge)
                    .for_each(|(_, flow)| bridge.flows.unwant(owner, &flow.key));
                new.flows
                    .iter()
                    .filter(on_bridge)
                    .for_each(|(_, flow)| bridge.flows.want(owner, flow));
            }
        }
        for meters in self.bridges.values_mut().flat_map(|it| &mut it.meters) {
            meters.replace(owner, &old.meters, &new.meters);
        }
        for &scope in &new.holds {
            *self.holds.entry(scope).or_default() += 1;
        }
        for &scope in &old.holds {
            match self.holds.get_mut(&scope) {
                Some(holders) if *holders > 1 => *holders -= 1,
                _ => {
                    self.holds.remove(&scope);
                    self.bridges
                        .values_mut()
                        .for_each(|bridge| bridge.flows.release(scope));
                }
            }
        }
    }

    pub fn recycle(&mut self, vlan: LocalVlan) {
        if let Some(bridge) = self.bridges.get_mut(&BridgeId::Tunnel) {
            bridge.flows.recycle(vlan);
        }
    }

    /// Gives strangers their bridges. Datapath ids can clash, so the name must fit too.
    pub fn identify(&mut self, replica: &Replica, turn: &mut Turn) {
        self.strangers.retain(|&connection, identity| {
            let mut fitting = replica.bridges().filter(|(_, row)| {
                row.datapath_id == Some(identity.datapath_id)
                    && identity
                        .local_port
                        .as_deref()
                        .is_none_or(|port| is_port_of(port, &row.name))
            });
            let (Some((_, row)), None) = (fitting.next(), fitting.next()) else {
                return true;
            };
            let Some(bridge) = self
                .bridges
                .values_mut()
                .find(|bridge| bridge.name == row.name)
            else {
                return true;
            };
            turn.effects
                .extend(bridge.disconnect().map(Effect::Disconnect));
            tracing::info!("Bridge {} connected", bridge.name);
            let occasion = bridge
                .dumped_at
                .map_or(Occasion::Start, |_| Occasion::Reconnection);
            bridge.connection = Some((connection, Activity::Dumping(occasion)));
            turn.effects.push(Effect::Dump(connection));
            false
        });
    }

    pub fn handle(
        &mut self,
        from: ConnectionId,
        event: BridgeEvent,
        replica: &Replica,
        turn: &mut Turn,
    ) -> Option<News> {
        match event {
            BridgeEvent::Connected(identity) => {
                self.strangers.insert(from, identity);
                self.identify(replica, turn);
                return None;
            }
            BridgeEvent::Unwatched => {
                if !std::mem::replace(&mut self.unwatched, true) {
                    tracing::warn!(
                        "Open vSwitch is older than 3.0 and does not tell of changed flows, so they are repaired within {} s",
                        UNWATCHED_INTERVAL.as_secs()
                    );
                }
                return None;
            }
            BridgeEvent::Closed { .. } => drop(self.strangers.remove(&from)),
            _ => {}
        }
        let is_sender = |bridge: &Bridge| matches!(bridge.connection, Some((connection, _)) if connection == from);
        let (&id, bridge) = self
            .bridges
            .iter_mut()
            .find(|(_, bridge)| is_sender(bridge))?;
        if let BridgeEvent::Closed { reason } = event {
            tracing::warn!("Bridge {} disconnected: {reason}", bridge.name);
            bridge.disconnect();
            return None;
        }
        if let BridgeEvent::Disturbed(flow) = event {
            if flow.is_none_or(|flow| !is_transient(id, &flow)) {
                bridge.suspect(turn);
            }
            return None;
        }
        match (bridge.connection.replace((from, Activity::Idle))?.1, event) {
            (Activity::Dumping(occasion), BridgeEvent::Dumped(flows)) => {
                let found = Found::among(&flows);
                bridge.dumped(flows, occasion, self.paused, turn);
                if self.unwatched {
                    bridge.inspect_at = Some(turn.jittered(UNWATCHED_INTERVAL));
                }
                Some(News::Dumped {
                    bridge: id,
                    occasion,
                    found,
                })
            }
            (Activity::Metering, BridgeEvent::Meters(found, refusal)) => {
                let meters = bridge.meters.as_mut()?;
                if meters.read(found, refusal.as_deref(), self.paused, turn) {
                    bridge.suspect(turn);
                }
                None
            }
            (Activity::Committing(changes, generation), BridgeEvent::Committed) => {
                bridge.meters.iter_mut().for_each(Meters::flows_committed);
                tracing::debug!("Bridge {} took {} flow changes", bridge.name, changes.len());
                bridge.flows.committed(changes);
                bridge.installed = Some(generation);
                bridge.rejects = false;
                None
            }
            (Activity::Committing(changes, _), BridgeEvent::Rejected { index, reason }) => {
                if (bridge.meters.as_mut()).is_some_and(|it| it.excuses(changes.get(index))) {
                    bridge.flows.failed(changes);
                    return None;
                }
                let culprit = bridge.blame(changes.get(index), &reason);
                bridge.flows.failed(changes);
                if culprit.is_none() {
                    bridge.rejects = true;
                    bridge.connection =
                        Some((from, Activity::Resting(turn.jittered(RETRY_BUNDLE))));
                }
                Some(News::Rejected {
                    owner: culprit?,
                    reason,
                })
            }
            _ => None,
        }
    }

    pub fn step(&mut self, planned: Generation, turn: &mut Turn) {
        for bridge in self.bridges.values_mut() {
            bridge.step(planned, &self.holds, turn);
        }
    }
}

impl Bridge {
    fn suspect(&mut self, turn: &Turn) {
        let rested = self.dumped_at.map(|time| time + INSPECTION_GAP);
        let soon = Some(turn.now + INSPECTION_DELAY).max(rested);
        self.inspect_at = self.inspect_at.into_iter().chain(soon).min();
    }

    fn dumped(&mut self, flows: Vec<InstalledFlow>, occasion: Occasion, paused: bool, turn: &Turn) {
        self.dumped_at = Some(turn.now);
        if self.inspect_at.take().is_some() {
            self.suspect(turn);
        }
        // A restart is nobody's handiwork, so not even a pause leaves the bridge empty.
        let restarted = occasion == Occasion::Reconnection
            && flows
                .iter()
                .all(|flow| flow.cookie != plan::pipeline::COOKIE);
        if let Some(meters) = &mut self.meters {
            meters.read_now();
            if occasion == Occasion::Start {
                meters.inherit(&flows);
            } else if restarted {
                meters.repair();
            }
        }
        let drift = self.flows.dumped(flows, occasion == Occasion::Start);
        if !restarted {
            drift.log(&self.name, paused);
        }
        if restarted || !paused {
            self.flows.repair();
        }
    }

    fn step(&mut self, planned: Generation, holds: &BTreeMap<Scope, usize>, turn: &mut Turn) {
        let Some((connection, activity)) = &mut self.connection else {
            return;
        };
        match activity {
            Activity::Idle => {}
            Activity::Resting(until) if turn.is_due(*until) => {}
            _ => return,
        }
        if self.inspect_at.take_if(|time| turn.is_due(*time)).is_some() {
            *activity = Activity::Dumping(Occasion::Inspection);
            return turn.effects.push(Effect::Dump(*connection));
        }
        let send_meters = |changes, turn: &mut Turn| {
            turn.effects
                .push(Effect::ChangeMeters(*connection, changes));
            Activity::Metering
        };
        if let Some(changes) = self.meters.as_mut().and_then(|it| it.before_flows(turn)) {
            *activity = send_meters(changes, turn);
            return;
        }
        let changes = self.flows.take_changes(|scope| holds.contains_key(&scope));
        if changes.is_empty() {
            self.rejects = false;
            (*activity, self.installed) = (Activity::Idle, Some(planned));
            if let Some(changes) = self.meters.as_mut().and_then(Meters::after_flows) {
                *activity = send_meters(changes, turn);
            }
        } else {
            turn.effects
                .push(Effect::Commit(*connection, changes.clone()));
            *activity = Activity::Committing(changes, planned);
        }
    }

    fn disconnect(&mut self) -> Option<ConnectionId> {
        (self.installed, self.inspect_at) = (None, None);
        self.meters.iter_mut().for_each(Meters::connection_lost);
        let (connection, activity) = self.connection.take()?;
        if let Activity::Committing(changes, _) = activity {
            self.flows.failed(changes);
        }
        Some(connection)
    }

    /// The owner to do without, so that the rest of a rejected bundle can go in.
    fn blame(&self, change: Option<&FlowMod>, reason: &str) -> Option<Owner> {
        let change = change?;
        let owner = match change {
            FlowMod::Add { flow, .. } => self.flows.owner_of(&flow.key),
            _ => None,
        };
        let whose = owner
            .map(|owner| format!(" for {owner}"))
            .unwrap_or_default();
        tracing::error!(
            "Bridge {} rejected a flow{whose}: {reason}: {:.300}",
            self.name,
            change.to_string()
        );
        owner
            .filter(|owner| !matches!(owner, Owner::Bridge(_)))
            .cloned()
    }
}

/// OpenFlow cuts a port's name to 15 bytes.
fn is_port_of(port: &str, bridge: &str) -> bool {
    port == bridge || (port.len() >= 15 && bridge.starts_with(port))
}
