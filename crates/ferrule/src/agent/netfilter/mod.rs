//! The host's iptables: one batch at a time brings it to the plan.
//!
//! A batch that fails is read back and halved until one edit fails alone. The ports that depend on
//! that edit are closed, and tried again later.

mod notices;
mod pieces;
mod sweeps;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use netfilter::{Device, Edit, Error, Snapshot};
use plan::{Fact, FirewallDriver, Owner, OwnerPlan, Planner};

use self::notices::Notices;
use self::pieces::{pieces, wanted};
use self::sweeps::Sweeps;
use super::{Effect, Generation, NetfilterEvent, NetfilterRequest, Turn};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
const RETRY_REJECTED: Duration = Duration::from_secs(20);
/// How often in a row the tools may be out of reach before ports that need a change are closed.
const PATIENCE: u32 = 3;
/// The kernel lets go of a set a moment after the last rule that named it.
const GARBAGE_DELAY: Duration = Duration::from_millis(500);
const LONGEST_GARBAGE_DELAY: Duration = Duration::from_secs(600);
/// The kernel does not announce changes, so the rules are read every 12 to 24 s.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(24);

type Plans = BTreeMap<Owner, OwnerPlan>;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Enforce,
    /// Under the native driver, until a port shows that this host once ran the hybrid one.
    Watch,
    /// Removes what the hybrid driver left.
    Clear,
    Off,
}

enum InFlight {
    Read,
    /// A read that only looks for drift.
    Inspection,
    /// With the generation that the batch completes, unless it is only a part.
    Changes(Option<Generation>),
    Garbage,
    Sweep,
}

pub(super) struct Netfilter {
    role: Role,
    snapshot: Snapshot,
    /// Whether the kernel may differ from the snapshot.
    must_read: bool,
    /// Nothing has happened since the snapshot was read.
    just_read: bool,
    guarded: BTreeMap<Device, bool>,
    bridging: Result<(), String>,
    /// The newest generation that has not been compared with the snapshot.
    unchecked: Option<Generation>,
    installed: Generation,
    in_flight: Option<InFlight>,
    /// How many edits a batch may have, while a bad one is being looked for.
    limit: Option<usize>,
    outages: u32,
    /// The agent has been seen to have the rights and the tools.
    has_read: bool,
    /// Why the tools count as out of reach.
    outage: Option<Arc<str>>,
    not_before: Option<Instant>,
    garbage_due: Option<Instant>,
    garbage_failures: u32,
    rejected: BTreeMap<Owner, Instant>,
    /// Edits that failed and that no port depends on.
    postponed: Vec<(Edit, Instant)>,
    paused: bool,
    inspect_at: Option<Instant>,
    /// The snapshot holds all that this agent did, so a read that differs shows drift.
    is_accounted: bool,
    notices: Notices,
    sweeps: Sweeps,
}

impl Netfilter {
    pub fn new(config: &plan::Config) -> Self {
        Self {
            role: match config.firewall.enforcer() {
                FirewallDriver::Hybrid => Role::Enforce,
                FirewallDriver::Native => Role::Watch,
                FirewallDriver::Noop => Role::Off,
            },
            snapshot: Snapshot::default(),
            must_read: true,
            just_read: false,
            guarded: BTreeMap::new(),
            bridging: Ok(()),
            unchecked: None,
            installed: Generation::default(),
            in_flight: None,
            limit: None,
            outages: 0,
            has_read: false,
            outage: None,
            not_before: None,
            garbage_due: None,
            garbage_failures: 0,
            rejected: BTreeMap::new(),
            postponed: Vec::new(),
            paused: false,
            inspect_at: None,
            is_accounted: false,
            notices: Notices::default(),
            sweeps: Sweeps::new(),
        }
    }

    pub fn set_paused(&mut self, paused: bool, turn: &Turn) {
        if std::mem::replace(&mut self.paused, paused) && !paused {
            self.inspect_at = Some(turn.now);
        }
    }

    pub fn replace(
        &mut self,
        owner: &Owner,
        old: &OwnerPlan,
        new: &OwnerPlan,
        generation: Generation,
    ) {
        let is_hybrid_plug = matches!(owner, Owner::Port(name) if plan::is_hybrid_plug(name));
        if is_hybrid_plug && self.role == Role::Watch {
            self.role = Role::Clear;
        }
        if old.netfilter != new.netfilter || (is_hybrid_plug && self.role == Role::Clear) {
            self.unchecked = Some(generation);
        }
    }

    pub fn handle(
        &mut self,
        event: NetfilterEvent,
        plans: &Plans,
        planner: &mut Planner,
        turn: &mut Turn,
    ) {
        match event {
            NetfilterEvent::Bridging(state) => return self.on_bridging(state, planner),
            NetfilterEvent::Read(Ok(mut snapshot)) => {
                snapshot.inherit_zones(&self.snapshot);
                let only_looks =
                    self.paused && matches!(self.in_flight, Some(InFlight::Inspection));
                self.report(&snapshot, plans, only_looks);
                self.inspect_at = Some(turn.jittered(INSPECTION_INTERVAL));
                if !only_looks {
                    self.on_read(snapshot);
                }
            }
            NetfilterEvent::Read(Err(error)) => {
                self.must_read = true;
                self.on_outage(&error, turn);
            }
            NetfilterEvent::Swept(outcome) => self.sweeps.on_swept(outcome, turn),
            NetfilterEvent::Applied(edits, Ok(())) => self.on_applied(edits),
            NetfilterEvent::Applied(edits, Err(error)) => {
                self.on_failed(edits, &error, plans, planner, turn)
            }
        }
        self.in_flight = None;
        self.share_guarded(planner);
        if self.role == Role::Clear && !self.must_read {
            planner.learn(Fact::IptablesCleaned(self.snapshot.is_empty()));
        }
    }

    fn on_bridging(&mut self, state: Result<(), String>, planner: &mut Planner) {
        match &state {
            _ if state == self.bridging => return,
            Ok(()) => tracing::info!("Bridge netfilter is on again"),
            Err(fault) => tracing::error!("Ports with security groups are closed, since {fault}"),
        }
        planner.learn(Fact::BridgingFault(
            state.as_ref().err().map(|fault| fault.as_str().into()),
        ));
        self.bridging = state;
    }

    fn report(&mut self, found: &Snapshot, plans: &Plans, paused: bool) {
        notices::backend(found);
        let was_accounted = std::mem::replace(&mut self.is_accounted, true);
        if self.role == Role::Enforce {
            self.notices.foreign_rules(found);
            // Which zones are free is no drift, but decides a new port's rules.
            self.snapshot.occupied.clone_from(&found.occupied);
            self.snapshot.lost_zones.clone_from(&found.lost_zones);
            if was_accounted && *found != self.snapshot {
                notices::drift(&self.snapshot, found, plans, paused);
            }
        }
    }

    fn on_read(&mut self, snapshot: Snapshot) {
        (self.snapshot, self.must_read, self.outage) = (snapshot, false, None);
        (self.just_read, self.has_read) = (true, true);
        if self.limit.is_some() {
            self.snapshot.distrust();
        }
        self.check_again();
    }

    fn check_again(&mut self) {
        self.unchecked.get_or_insert_default();
    }

    fn on_applied(&mut self, edits: Vec<Edit>) {
        notices::new_jumps(&edits, &self.snapshot);
        edits
            .into_iter()
            .for_each(|edit| self.snapshot.record(edit));
        self.outages = 0;
        match self.in_flight {
            Some(InFlight::Changes(Some(generation))) => self.installed = generation,
            Some(InFlight::Garbage) => self.garbage_failures = 0,
            _ => {}
        }
        if self.role == Role::Clear && self.snapshot.is_empty() {
            tracing::info!("Removed the iptables rules that the hybrid firewall had left");
        }
        self.check_again();
    }

    fn on_failed(
        &mut self,
        edits: Vec<Edit>,
        error: &Error,
        plans: &Plans,
        planner: &mut Planner,
        turn: &mut Turn,
    ) {
        (self.must_read, self.is_accounted) = (true, false);
        self.check_again();
        let was_garbage = matches!(self.in_flight, Some(InFlight::Garbage));
        self.garbage_failures = self.garbage_failures.saturating_add(was_garbage.into());
        match (error, edits.as_slice()) {
            (Error::Unavailable(_) | Error::Busy(_), _) => self.on_outage(error, turn),
            _ if was_garbage => {
                tracing::warn!("Cannot delete chains or IP sets that are no longer used: {error}");
            }
            // A first failure may only mean that someone else changed our chains.
            (_, [edit]) if self.limit.is_some() => {
                let reason = format!("cannot {edit}: {error}");
                tracing::error!("The firewall {reason}");
                let owners = wanted(plans, &self.snapshot).concerned(&edits);
                let owners: Vec<_> = owners.into_iter().cloned().collect();
                if owners.is_empty() {
                    self.postponed
                        .push((edit.clone(), turn.jittered(RETRY_REJECTED)));
                }
                owners
                    .into_iter()
                    .for_each(|owner| self.reject(owner, reason.as_str().into(), planner, turn));
                self.limit = Some(usize::MAX);
            }
            _ => {
                tracing::debug!("A batch of {} netfilter edits failed: {error}", edits.len());
                self.limit = Some(edits.len().div_ceil(2));
            }
        }
    }

    fn on_outage(&mut self, error: &Error, turn: &mut Turn) {
        self.not_before = Some(turn.backoff(FIRST_RETRY, LONGEST_RETRY, self.outages));
        self.outages = self.outages.saturating_add(1);
        let is_lasting = self.outages >= PATIENCE;
        if self.role != Role::Clear {
            tracing::error!("Cannot reach iptables: {error}");
            self.outage = is_lasting.then(|| error.to_string().into());
        } else if self.has_read || !is_lasting || matches!(error, Error::Busy(_)) {
            tracing::warn!(
                "Cannot reach iptables yet to remove the hybrid firewall's rules: {error}"
            );
        } else {
            // The native driver needs no rights, and a host that grants none is not asked for ever.
            tracing::warn!(
                "Cannot remove any iptables rules that the hybrid firewall left, and they go on filtering their \
                 guests: {error}. Start the agent once with the rights that iptables_hybrid needs"
            );
            self.retire(turn);
        }
    }

    fn retire(&mut self, turn: &mut Turn) {
        self.role = Role::Off;
        turn.effects
            .push(Effect::Netfilter(NetfilterRequest::Close));
    }

    fn share_guarded(&mut self, planner: &mut Planner) {
        let before = std::mem::replace(&mut self.guarded, self.snapshot.guarded());
        for &device in before.keys().chain(self.guarded.keys()) {
            let now = self.guarded.get(&device);
            if before.get(&device) != now {
                planner.learn(Fact::Guarded(device, now.copied()));
            }
        }
    }

    fn reject(&mut self, owner: Owner, reason: Arc<str>, planner: &mut Planner, turn: &mut Turn) {
        let retry_at = turn.jittered(RETRY_REJECTED);
        turn.is_due(retry_at);
        self.rejected.insert(owner.clone(), retry_at);
        planner.learn(Fact::Rejected(owner, Some(reason)));
    }

    pub fn retry_rejected(&mut self, planner: &mut Planner, turn: &mut Turn) {
        for (owner, _) in self.rejected.extract_if(.., |_, time| turn.is_due(*time)) {
            planner.learn(Fact::Rejected(owner, None));
        }
        if self
            .postponed
            .extract_if(.., |(_, time)| turn.is_due(*time))
            .count()
            > 0
        {
            self.check_again();
        }
    }

    /// The newest generation whose filters are all in.
    pub fn installed(&mut self, planned: Generation) -> Generation {
        let is_behind =
            self.unchecked.is_some() || matches!(self.in_flight, Some(InFlight::Changes(_)));
        if self.role != Role::Enforce || !is_behind {
            self.installed = planned;
        }
        self.installed
    }

    /// Sends what differs. Returns whether it closed ports instead, which must then be planned again.
    pub fn enforce(
        &mut self,
        plans: &Plans,
        planned: Generation,
        planner: &mut Planner,
        turn: &mut Turn,
    ) -> bool {
        if self.role != Role::Enforce {
            return false;
        }
        let has_closed_ports = self.step(plans, planned, planner, turn);
        if self.in_flight.is_some() || self.must_read {
            return has_closed_ports;
        }
        if self.inspect_at.take_if(|time| turn.is_due(*time)).is_some() {
            self.send(InFlight::Inspection, NetfilterRequest::Read, turn);
        } else if self.unchecked.is_none()
            && let Some(request) = self.sweeps.next_slice(turn)
        {
            self.send(InFlight::Sweep, request, turn);
        }
        has_closed_ports
    }

    pub fn stop(&self, turn: &mut Turn) {
        if self.role == Role::Enforce && self.sweeps.is_behind() {
            (turn.effects).push(Effect::Netfilter(NetfilterRequest::LastSweep));
        }
    }

    /// Removes the rules of the ports whose native filters are in.
    pub fn clear(
        &mut self,
        plans: &Plans,
        flows_installed: Generation,
        planner: &mut Planner,
        turn: &mut Turn,
    ) {
        if self.role != Role::Clear
            || self
                .unchecked
                .is_some_and(|changed| changed > flows_installed)
        {
            return;
        }
        if !self.must_read && self.snapshot.is_empty() {
            return self.retire(turn);
        }
        self.step(plans, flows_installed, planner, turn);
    }

    fn step(
        &mut self,
        plans: &Plans,
        planned: Generation,
        planner: &mut Planner,
        turn: &mut Turn,
    ) -> bool {
        if self.must_read
            && self.in_flight.is_none()
            && self.not_before.is_none_or(|time| turn.is_due(time))
        {
            self.send(InFlight::Read, NetfilterRequest::Read, turn);
        }
        let is_ready = !self.must_read && self.in_flight.is_none();
        let garbage_is_due = is_ready && self.garbage_due.is_some_and(|time| turn.is_due(time));
        if !(is_ready || self.outage.is_some()) || (self.unchecked.is_none() && !garbage_is_due) {
            return false;
        }

        self.snapshot.release_zones(pieces(plans).map(|it| it.1));
        let wanted = wanted(plans, &self.snapshot);
        let mut diff = wanted.diff();
        diff.changes.retain(|edit| {
            self.postponed
                .iter()
                .all(|(postponed, _)| postponed != edit)
        });
        let clashes = wanted
            .clashes
            .iter()
            .map(|(owner, reason)| ((*owner).clone(), reason.as_str().into()));
        // Once each: a second rejection would withhold the flow that silences the port.
        let mut hopeless: BTreeMap<Owner, Arc<str>> = clashes.collect();
        if let Some(reason) = &self.outage {
            hopeless.extend(
                wanted
                    .concerned(&diff.changes)
                    .into_iter()
                    .map(|owner| (owner.clone(), reason.clone())),
            );
        }
        if !hopeless.is_empty() {
            hopeless
                .into_iter()
                .for_each(|(owner, reason)| self.reject(owner, reason, planner, turn));
            return true;
        }

        // If someone has flushed the tables, a new port's rules would go in with nothing leading to them.
        let is_trusted = std::mem::take(&mut self.just_read) || self.outage.is_some();
        if !is_trusted && diff.changes.iter().any(Edit::admits_a_port) {
            self.must_read = true;
            self.send(InFlight::Read, NetfilterRequest::Read, turn);
            return false;
        }

        self.unchecked = None;
        if self.outage.is_some() {
            self.installed = planned;
        } else if diff.changes.is_empty() {
            (self.installed, self.limit, self.outages) = (planned, None, 0);
            self.collect(diff.garbage, garbage_is_due, turn);
        } else {
            let limit = self.limit.unwrap_or(usize::MAX);
            let completes = (diff.changes.len() <= limit).then_some(planned);
            diff.changes.truncate(limit);
            self.send(
                InFlight::Changes(completes),
                NetfilterRequest::Apply(diff.changes),
                turn,
            );
        }
        false
    }

    fn collect(&mut self, garbage: Vec<Edit>, is_due: bool, turn: &mut Turn) {
        if garbage.is_empty() {
            self.garbage_due = None;
        } else if is_due {
            self.garbage_due = None;
            self.send(InFlight::Garbage, NetfilterRequest::Apply(garbage), turn);
        } else {
            let later = turn.backoff(GARBAGE_DELAY, LONGEST_GARBAGE_DELAY, self.garbage_failures);
            turn.is_due(*self.garbage_due.get_or_insert(later));
        }
    }

    fn send(&mut self, purpose: InFlight, request: NetfilterRequest, turn: &mut Turn) {
        if let NetfilterRequest::Apply(edits) = &request {
            self.sweeps.note(edits, &self.snapshot);
            tracing::debug!(
                "Changing netfilter: {:?}",
                edits.iter().map(Edit::to_string).collect::<Vec<_>>()
            );
        }
        self.in_flight = Some(purpose);
        turn.effects.push(Effect::Netfilter(request));
    }
}

#[cfg(test)]
mod tests;
