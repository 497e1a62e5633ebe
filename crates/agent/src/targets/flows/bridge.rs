//! One managed bridge: its OpenFlow connection, and one dump or bundle at a time on it.

use std::time::{Duration, Instant};

use model::Counts;
use openflow::{FlowMod, InstalledFlow};
use ovsdb::Replica;
use plan::pipeline::COOKIE;
use plan::pipeline::integration::{EGRESS_RULES, INGRESS_RULES, NEIGHBOUR_CHECK};
use plan::{BridgeId, Fact, Generation, HoldScope, Owner};

use super::flow_table::{FlowTable, is_transient};
use super::meters::Meters;
use crate::messages::{BridgeEvent, ConnectionId, Effect};
use crate::report::{Link, LinkKind};
use crate::support::context::{StepContext, Timer};

const RETRY_BUNDLE: Duration = Duration::from_secs(4);
/// Manual edits often come in a burst, which one dump can cover.
const INSPECTION_DELAY: Duration = Duration::from_millis(100);
/// No bundle goes out during a dump, so another program's edits must not cause one after another.
const INSPECTION_GAP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DumpReason {
    Start,
    Reconnection,
    Inspection,
}

/// What a dump had in it.
pub(crate) struct Dump {
    pub bridge: BridgeId,
    pub reason: DumpReason,
    pub is_empty: bool,
    /// The driver whose flows were among them.
    pub firewall: Option<&'static str>,
}

enum Activity {
    Dumping(DumpReason),
    Idle,
    Metering,
    Committing(Vec<FlowMod>, Generation),
    /// The switch refused a flow that the bridge cannot do without.
    BackingOff(Timer),
}

pub(super) struct Bridge {
    id: BridgeId,
    pub name: String,
    pub flows: FlowTable,
    /// On the integration bridge, once something that has meters has been on.
    pub meters: Option<Meters>,
    connection: Option<(ConnectionId, Activity)>,
    dumped_at: Option<Instant>,
    /// When to look for drift.
    pub inspection: Timer,
    /// The newest generation that is on the bridge, as far as this connection has shown.
    pub installed: Option<Generation>,
    /// It has refused a flow that it cannot do without, and taken no bundle since.
    rejects: bool,
    /// It has just refused a port's flow, which may be what hides a router's MAC.
    pub has_refused_port: bool,
    /// So it gets no others until the integration bridge has this generation, which closes that port.
    pub awaited_closing: Option<Generation>,
}

impl Bridge {
    pub fn new(id: BridgeId, name: &str, wipe: bool) -> Self {
        Self {
            id,
            name: name.to_owned(),
            flows: FlowTable::new(id, wipe),
            meters: None,
            connection: None,
            dumped_at: None,
            inspection: Timer::default(),
            installed: None,
            rejects: false,
            has_refused_port: false,
            awaited_closing: None,
        }
    }

    /// Keeps the connection and what is known of the flows. None counts as the new plan's until a
    /// bundle has shown it.
    pub fn reload(&mut self, id: BridgeId) {
        self.id = id;
        self.flows.reload(id);
        self.installed = self.installed.and(Some(Generation::default()));
        if let Some((_, Activity::Committing(_, generation))) = &mut self.connection {
            *generation = Generation::default();
        }
    }

    pub fn connection(&self) -> Option<ConnectionId> {
        Some(self.connection.as_ref()?.0)
    }

    pub fn was_dumped(&self) -> bool {
        self.dumped_at.is_some()
    }

    /// Whether the bridge has yet to answer. `None` if it is not connected.
    pub fn is_busy(&self) -> Option<bool> {
        let (_, activity) = self.connection.as_ref()?;
        Some(!matches!(
            activity,
            Activity::Idle | Activity::BackingOff(_)
        ))
    }

    /// Whether the bridge is connected, and took its last bundle.
    pub fn takes_flows(&self) -> bool {
        self.installed.is_some() && !self.rejects
    }

    /// A physical bridge that does not run has no flows to wait for; any other could still hold
    /// flows for the last owner of a local VLAN.
    pub fn is_awaited(&self, replica: &Replica) -> bool {
        let row = replica.bridge_named(&self.name);
        let runs = row.is_some_and(|(_, row)| row.datapath_id.is_some());
        runs || self.connection.is_some() || !matches!(self.id, BridgeId::Physical(_))
    }

    pub fn link(&self) -> Link {
        let flows = self.flows.installed_count();
        let (up, detail) = match (&self.connection, self.installed) {
            (None, _) => (false, "has not connected".into()),
            (Some((_, Activity::BackingOff(_))), _) => (false, "rejects its flows".into()),
            (Some(_), None) => (false, "is being given its flows".into()),
            (Some(_), Some(_)) => (true, format!("{flows} flows")),
        };
        Link {
            kind: LinkKind::Bridge,
            name: self.name.clone(),
            up,
            detail,
            flows: Some(flows),
        }
    }

    pub fn connect(&mut self, connection: ConnectionId, cx: &mut StepContext) {
        cx.effects.extend(self.disconnect().map(Effect::Disconnect));
        tracing::info!("Bridge {} connected", self.name);
        let reason = if self.was_dumped() {
            DumpReason::Reconnection
        } else {
            DumpReason::Start
        };
        self.connection = Some((connection, Activity::Dumping(reason)));
        cx.effects.push(Effect::Dump(connection));
    }

    pub fn disconnect(&mut self) -> Option<ConnectionId> {
        self.installed = None;
        self.inspection.stop();
        self.meters.iter_mut().for_each(Meters::connection_lost);
        let (connection, activity) = self.connection.take()?;
        if let Activity::Committing(changes, _) = activity {
            self.flows.failed(changes);
        }
        Some(connection)
    }

    pub fn handle(&mut self, event: BridgeEvent, cx: &mut StepContext) -> Option<Dump> {
        match event {
            BridgeEvent::Closed { reason } => {
                tracing::warn!("Bridge {} disconnected: {reason}", self.name);
                self.disconnect();
            }
            BridgeEvent::Disturbed(Some(flow)) if is_transient(self.id, &flow) => {}
            BridgeEvent::Disturbed(_) => self.inspect_soon(cx),
            reply => return self.replied(reply, cx),
        }
        None
    }

    fn replied(&mut self, reply: BridgeEvent, cx: &mut StepContext) -> Option<Dump> {
        let (_, activity) = self.connection.as_mut()?;
        match (std::mem::replace(activity, Activity::Idle), reply) {
            (Activity::Dumping(reason), BridgeEvent::Dumped(flows)) => {
                return Some(self.dumped(flows, reason, cx));
            }
            (Activity::Metering, BridgeEvent::Meters(found, refusal)) => {
                let flows_lost = self.meters.as_mut()?.read(found, refusal.as_deref(), cx);
                if flows_lost {
                    self.inspect_soon(cx);
                }
            }
            (Activity::Committing(changes, generation), BridgeEvent::Committed) => {
                self.meters.iter_mut().for_each(Meters::flows_committed);
                tracing::debug!("Bridge {} took {} flow changes", self.name, changes.len());
                self.flows.committed(changes);
                self.installed = Some(generation);
                self.rejects = false;
            }
            (Activity::Committing(changes, _), BridgeEvent::Rejected { index, reason }) => {
                self.rejected(changes.get(index), reason, cx);
                self.flows.failed(changes);
            }
            _ => {}
        }
        None
    }

    fn rejected(&mut self, change: Option<&FlowMod>, reason: String, cx: &mut StepContext) {
        if self
            .meters
            .as_mut()
            .is_some_and(|it| it.should_resend(change))
        {
            return;
        }
        if let Some(owner) = self.blame(change, &reason) {
            self.has_refused_port =
                self.id != BridgeId::Integration && matches!(owner, Owner::Port(_));
            cx.learn(Fact::Rejected(owner, Some(reason.into())));
        } else if let Some((_, activity)) = &mut self.connection {
            self.rejects = true;
            *activity = Activity::BackingOff(cx.jittered_timer(RETRY_BUNDLE));
        }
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

    fn inspect_soon(&mut self, cx: &mut StepContext) {
        let rested = self.dumped_at.map_or(cx.now, |time| time + INSPECTION_GAP);
        self.inspection
            .expire_by(rested.max(cx.now + INSPECTION_DELAY), cx);
    }

    fn dumped(
        &mut self,
        flows: Vec<InstalledFlow>,
        reason: DumpReason,
        cx: &mut StepContext,
    ) -> Dump {
        let dump = Dump {
            bridge: self.id,
            reason,
            is_empty: flows.is_empty(),
            firewall: firewall_among(&flows),
        };
        self.dumped_at = Some(cx.now);
        if std::mem::take(&mut self.inspection).is_set() {
            self.inspect_soon(cx);
        }
        let restarted =
            reason == DumpReason::Reconnection && flows.iter().all(|flow| flow.cookie != COOKIE);
        if let Some(meters) = &mut self.meters {
            meters.read_now();
            if meters.has_yet_to_inherit() {
                meters.inherit(&flows);
            }
        }
        let drift = self.flows.dumped(flows, reason == DumpReason::Start);
        if restarted {
            // After Open vSwitch restarts, flows are restored even while repairs are paused.
            self.flows.repair_even_if_paused();
            self.meters
                .iter_mut()
                .for_each(Meters::repair_even_if_paused);
        } else {
            drift.log(&self.name, cx);
        }
        dump
    }

    pub fn step(&mut self, planned: Generation, holds: &Counts<HoldScope>, cx: &mut StepContext) {
        self.flows.repair(cx);
        let Some((connection, activity)) = &mut self.connection else {
            return;
        };
        match activity {
            Activity::Idle => {}
            Activity::BackingOff(timer) if timer.has_expired(cx) => {}
            _ => return,
        }
        let has_new_meters = self.meters.as_ref().is_some_and(Meters::has_yet_to_inherit);
        if self.inspection.fire(cx) || has_new_meters {
            *activity = Activity::Dumping(DumpReason::Inspection);
            return cx.effects.push(Effect::Dump(*connection));
        }
        let mut meter_changes = self.meters.as_mut().and_then(|it| it.before_flows(cx));
        if meter_changes.is_none() {
            let changes = self.flows.take_changes(|scope| holds.contains(&scope));
            if !changes.is_empty() {
                cx.effects
                    .push(Effect::Commit(*connection, changes.clone()));
                *activity = Activity::Committing(changes, planned);
                return;
            }
            *activity = Activity::Idle;
            self.rejects = false;
            self.installed = Some(planned);
            meter_changes = (self.meters.as_mut())
                .and_then(|it| it.after_flows(self.flows.installed_actions()));
        }
        if let Some(changes) = meter_changes {
            cx.effects.push(Effect::ChangeMeters(*connection, changes));
            *activity = Activity::Metering;
        }
    }
}

fn firewall_among(flows: &[InstalledFlow]) -> Option<&'static str> {
    let keys = || flows.iter().map(|found| &found.flow.key);
    keys().find(|key| key.table == EGRESS_RULES || key.table == INGRESS_RULES)?;
    // Only a hybrid host has the rules' tables beside the checks of the Linux bridges' ports.
    let is_hybrid = keys().any(|key| key.table == NEIGHBOUR_CHECK && key.priority != 0);
    Some(if is_hybrid {
        "iptables_hybrid"
    } else {
        "openvswitch"
    })
}
