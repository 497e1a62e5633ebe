//! The integration bridge's meters: in before the flows that use them, and out after.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use openflow::{Action, FlowMod, InstalledFlow, InstalledMeter, Meter, MeterId, MeterMod};
use plan::{BridgeId, Config, Owner, pipeline};

use crate::support::claims::Claims;
use crate::support::context::{StepContext, Timer};
use crate::support::drift::{self, Drift};

/// The switch tells nobody of a changed meter, so all are read every 15 to 25 s.
const SHORTEST_READ_INTERVAL: Duration = Duration::from_secs(15);
const READ_INTERVAL_SPREAD: Duration = Duration::from_secs(10);

type Found = BTreeMap<MeterId, InstalledMeter>;

/// Which of the meters that are found may be an earlier agent's.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Share {
    /// Those of `log` and the guests' services, which their ids tell.
    Services,
    /// The stock agent's `qos` draws any id.
    All,
}

impl Share {
    pub fn of(config: &Config) -> Option<Self> {
        if config.has_qos() {
            return Some(Self::All);
        }
        (config.has_log() || config.services.is_any_on()).then_some(Self::Services)
    }

    fn has(self, id: MeterId) -> bool {
        match self {
            Self::Services => plan::service::has_meter(id),
            Self::All => id <= MeterId::HIGHEST,
        }
    }
}

/// Each list of changes that it returns is to be sent, even an empty one, and answered with
/// [`Meters::read`].
#[derive(Default)]
pub(super) struct Meters {
    wanted: Claims<MeterId, Meter>,
    /// `None` until they have been read on this connection.
    installed: Option<Found>,
    /// Where wanted and installed may differ.
    dirty: BTreeSet<MeterId>,
    drift: Drift<MeterId>,
    /// An agent's meters that nobody wants.
    surplus: BTreeSet<MeterId>,
    /// Until the first read: the meters of flows that are no agent's.
    foreign: Option<BTreeSet<MeterId>>,
    /// The other meters that are found may be anyone's, and are left alone.
    pub takes_over: Option<Share>,
    inherited: Option<Share>,
    /// The meters of the installed flows' copies, if they were looked for since the last read.
    of_copies: Option<BTreeSet<MeterId>>,
    sent: Vec<MeterMod>,
    /// What the switch refused. It is tried again after the next plain read, not in a loop.
    refused: BTreeSet<MeterId>,
    next_read: Timer,
    /// Flows have changed since the last read, and so may have the meters' use.
    use_is_stale: bool,
    /// A rejected flow has been put down to a missing meter, and none has been added since.
    has_resent: bool,
    /// The meter of that flow, which not even a pause keeps out.
    needed: Option<MeterId>,
}

impl Meters {
    pub fn replace(&mut self, owner: &Owner, old: &[(MeterId, Meter)], new: &[(MeterId, Meter)]) {
        if old == new {
            return;
        }
        for &(id, _) in old {
            self.wanted.withdraw(owner, &id);
            if !self.wanted.contains(&id) {
                self.surplus.insert(id);
                self.drift.forget(&id);
            }
            self.dirty.insert(id);
        }
        for &(id, meter) in new {
            self.wanted.claim(owner, id, meter);
            self.surplus.remove(&id);
            self.drift.forget(&id);
            self.refused.remove(&id);
            self.dirty.insert(id);
        }
    }

    pub fn has_yet_to_inherit(&self) -> bool {
        self.inherited < self.takes_over
    }

    /// Takes in the bridge's flows when our share first grows. The next read hands us the
    /// meters that an earlier agent left, which are all but those of other people's flows.
    pub fn inherit(&mut self, flows: &[InstalledFlow]) {
        let foreign = (flows.iter())
            .filter(|found| !pipeline::is_managed(BridgeId::Integration, found))
            .map(|found| &found.flow.actions)
            .flat_map(|it| it.iter().filter_map(meter_of_copy).chain(meter_of(it)));
        self.foreign = Some(foreign.collect());
        self.inherited = self.takes_over;
    }

    /// Flows that have gone may have gone with their meter.
    pub fn read_now(&mut self) {
        self.next_read.stop();
    }

    pub fn repair_even_if_paused(&mut self) {
        self.dirty.append(&mut self.drift.take_all());
    }

    pub fn connection_lost(&mut self) {
        self.installed = None;
        self.read_now();
        self.sent.clear();
    }

    pub fn flows_committed(&mut self) {
        self.use_is_stale = true;
        self.has_resent = false;
    }

    /// Whether a rejected change should be sent again once the meters have been read: its meter may
    /// just have been deleted by hand, which is no reason to close a port.
    pub fn should_resend(&mut self, change: Option<&FlowMod>) -> bool {
        let meter = match change {
            Some(FlowMod::Add { flow, .. }) if !self.has_resent => meter_of(&flow.actions),
            _ => None,
        };
        self.has_resent = meter.is_some();
        if meter.is_some() {
            self.needed = meter;
            self.read_now();
        }
        self.has_resent
    }

    pub fn before_flows(&mut self, cx: &StepContext) -> Option<Vec<MeterMod>> {
        self.dirty.append(&mut self.drift.take_repairs(cx));
        let (Some(installed), true) = (&self.installed, self.next_read.is_running(cx)) else {
            return Some(Vec::new());
        };
        let change = |id| {
            let &(_, meter) = self.wanted.get(&id).first()?;
            match installed.get(&id) {
                None => Some(MeterMod::Add(id, meter)),
                Some(found) => (found.meter != Some(meter)).then_some(MeterMod::Modify(id, meter)),
            }
        };
        let dirty = std::mem::take(&mut self.dirty);
        self.sent = dirty.into_iter().filter_map(change).collect();
        (!self.sent.is_empty()).then(|| self.sent.clone())
    }

    /// Deleting a meter deletes its flows, so one that a held flow uses is held with it.
    /// `actions` are those of the installed flows.
    pub fn after_flows<'a>(
        &mut self,
        actions: impl Iterator<Item = &'a Action>,
    ) -> Option<Vec<MeterMod>> {
        let installed = self.installed.as_ref()?;
        self.surplus.retain(|id| installed.contains_key(id));
        if self.surplus.is_empty() {
            return None;
        }
        if self.use_is_stale {
            return Some(Vec::new());
        }
        // The switch does not count a copy's meter as in use, and a held flow would lose its limit.
        let of_copies =
            (self.of_copies).get_or_insert_with(|| actions.filter_map(meter_of_copy).collect());
        let is_unused = |id: &MeterId| {
            installed.get(id).is_some_and(|found| !found.in_use) && !of_copies.contains(id)
        };
        let unused = self.surplus.iter().copied().filter(is_unused);
        self.sent = unused.map(MeterMod::Delete).collect();
        (!self.sent.is_empty()).then(|| self.sent.clone())
    }

    /// Takes in the meters as they are after the last changes, of which the switch may have refused
    /// some. Returns whether one was deleted by hand, and so its flows too.
    pub fn read(
        &mut self,
        found: Vec<InstalledMeter>,
        refusal: Option<&str>,
        cx: &mut StepContext,
    ) -> bool {
        let found: Found = found.into_iter().map(|found| (found.id, found)).collect();
        if let Some(foreign) = self.foreign.take() {
            let inherited = found.values().filter(|found| {
                found.meter.is_some()
                    && self.inherited.is_some_and(|share| share.has(found.id))
                    && !foreign.contains(&found.id)
                    && !self.wanted.contains(&found.id)
            });
            self.surplus.extend(inherited.map(|found| found.id));
        }
        self.check_sent(&found, refusal);
        let flows_lost = self.check_drift(&found, cx.repairs_are_paused());
        if let Some(id) = self.needed.take() {
            self.drift.forget(&id);
        }

        let is_due = |id: &&MeterId| !self.refused.contains(id) && !self.drift.contains(id);
        self.dirty = self.wanted.keys().filter(is_due).copied().collect();
        if !self.next_read.is_running(cx) {
            self.next_read = cx.random_timer(SHORTEST_READ_INTERVAL, READ_INTERVAL_SPREAD);
        }
        self.installed = Some(found);
        self.use_is_stale = false;
        self.of_copies = None;
        flows_lost
    }

    /// Notes each change as installed or as refused.
    fn check_sent(&mut self, found: &Found, refusal: Option<&str>) {
        if self.sent.is_empty() {
            self.refused.clear();
        }
        for change in std::mem::take(&mut self.sent) {
            let (id, now) = (change.id(), found.get(&change.id()));
            match change {
                MeterMod::Delete(_) => drop(self.surplus.remove(&id)),
                MeterMod::Add(_, meter) | MeterMod::Modify(_, meter) => {
                    if now.and_then(|now| now.meter) != Some(meter) {
                        let reason = refusal.unwrap_or("it reads back otherwise");
                        tracing::error!("Cannot set meter {id} to {meter}: {reason}");
                        self.refused.insert(id);
                    } else if matches!(change, MeterMod::Add(..)) {
                        self.has_resent = false;
                    }
                }
            }
            if let (Some(installed), Some(&now)) = (&mut self.installed, now) {
                installed.insert(id, now);
            }
        }
    }

    /// Logs what others have done to wanted meters, and returns whether one is gone.
    fn check_drift(&mut self, found: &Found, paused: bool) -> bool {
        let mut any_gone = false;
        for (id, before) in self.installed.iter().flatten() {
            let now = found.get(id).map(|now| now.meter);
            if now != Some(before.meter)
                && let Some((owner, _)) = self.wanted.get(id).first()
            {
                let what = match now {
                    None => "it was deleted".to_owned(),
                    Some(None) => "it has other bands".to_owned(),
                    Some(Some(meter)) => format!("it has {meter}"),
                };
                drift::log(format_args!("meter {id} of {owner}"), what, paused);
                self.drift.note(*id);
                any_gone |= now.is_none();
            }
        }
        any_gone
    }
}

fn meter_of_copy(action: &Action) -> Option<MeterId> {
    match action {
        Action::MeteredController(_, id) => Some(*id),
        Action::Clone(actions) => actions.iter().find_map(meter_of_copy),
        _ => None,
    }
}

fn meter_of(actions: &[Action]) -> Option<MeterId> {
    match actions.first()? {
        Action::Meter(id) => Some(*id),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
