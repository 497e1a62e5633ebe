//! Telling the server which ports are up and which are down.

mod log;

use std::collections::{BTreeMap, BTreeSet};

use neutron::api::{Reply, Request};
use neutron::{Port, PortId};
use plan::{Closure, LocalVlan, PortName, PortState, PortStatus};

pub(super) use self::log::log_change;
use self::log::log_up;
use super::{Purpose, expect};
use crate::agent::backlog::{Backlog, Batch, Blame};
use crate::agent::{CallError, Effect, Generation, Turn};

/// How the server shows a port.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Shown {
    active: bool,
    bound_here: bool,
    /// Its guest is migrating away. Nova would take an up from here for the target's.
    leaving: bool,
    /// The server would sit on a report until it has finished, and then ask for another.
    being_bound: bool,
    /// The server does l2population for an HA router's port on every host that reports it.
    trusted: bool,
}

impl Shown {
    pub fn of(port: &Port, host: &str) -> Self {
        let bound_here = port
            .active_binding()
            .is_some_and(|binding| binding.host == host);
        Self {
            active: port.active,
            bound_here,
            leaving: port.is_compute() && port.migrating_from() == Some(host),
            being_bound: port.is_being_bound(),
            trusted: port.is_trusted(),
        }
    }
}

/// Each lane has one call at a time, so that a new port never queues behind a restart's reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    /// Up, with a request for the network's l2population table.
    Refresh,
    News,
    /// Up, as the server already shows.
    Confirmation,
}

#[derive(Debug)]
pub struct Report {
    lane: Lane,
    batch: Batch<PortId>,
    down: Vec<PortId>,
}

impl Report {
    /// Each port, whether it was reported up, and whether the server took that.
    pub fn outcomes(
        &self,
        result: &Result<Reply, CallError>,
    ) -> impl Iterator<Item = (PortId, bool, bool)> {
        self.batch.items().map(move |id| {
            let accepted =
                matches!(result, Ok(Reply::FailedDevices(failed)) if !failed.contains(id));
            (*id, !self.down.contains(id), accepted)
        })
    }
}

/// Where a port is up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Vlan(LocalVlan),
    Ancillary,
    /// Closed on a migration's target, with nothing missing but the guest's device.
    Expected,
}

impl Place {
    fn of(state: &PortState) -> Option<Self> {
        match *state {
            PortState::Forwarding(vlan) => Some(Self::Vlan(vlan)),
            PortState::Ancillary => Some(Self::Ancillary),
            PortState::Closed(Closure::GuestExpected) => Some(Self::Expected),
            PortState::Awaiting(_) | PortState::Closed(_) => None,
        }
    }
}

struct Attachment {
    status: PortStatus,
    planned: Generation,
    /// It stays set while the port only waits for a repair, which is no news for the server.
    up_on: Option<Place>,
}

/// A Neutron port, which can be on the switch more than once.
#[derive(Default)]
struct Tracked {
    attachments: BTreeMap<PortName, Attachment>,
    shown: Shown,
    /// Nova waits for a change of status, so a down is sent even if the port is up again.
    owes_down: bool,
    owes_refresh: bool,
    in_flight: Option<Lane>,
}

impl Tracked {
    fn place(&self) -> Option<Place> {
        let attachments = self.attachments.values();
        attachments.filter_map(|attachment| attachment.up_on).min()
    }

    fn may_report_up(&self) -> bool {
        match self.place() {
            None => false,
            // From the bound host, an up makes the port ACTIVE.
            Some(Place::Expected) => !self.shown.bound_here,
            Some(_) => !self.shown.leaving,
        }
    }

    fn is_closed(&self) -> bool {
        self.attachments
            .values()
            .all(|attachment| matches!(attachment.status.state, PortState::Closed(_)))
    }

    fn lane(&self) -> Lane {
        match self {
            Self {
                owes_down: false,
                owes_refresh: true,
                ..
            } => Lane::Refresh,
            Self {
                owes_down: false,
                shown:
                    Shown {
                        active: true,
                        bound_here: true,
                        ..
                    },
                ..
            } => Lane::Confirmation,
            _ => Lane::News,
        }
    }
}

pub(super) struct Statuses {
    batch_size: usize,
    ports: BTreeMap<PortId, Tracked>,
    /// Forwarding ports, by the generation that the switch must hold before they are up.
    behind_flows: BTreeSet<(Generation, PortId, PortName)>,
    up_by_place: BTreeMap<Place, BTreeSet<PortId>>,
    due: Backlog<PortId>,
    busy: BTreeSet<Lane>,
}

impl Statuses {
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            ports: BTreeMap::new(),
            behind_flows: BTreeSet::new(),
            up_by_place: BTreeMap::new(),
            due: Backlog::default(),
            busy: BTreeSet::new(),
        }
    }

    pub fn is_plugged(&self, id: PortId) -> bool {
        self.ports
            .get(&id)
            .is_some_and(|port| !port.attachments.is_empty())
    }

    pub fn plugged_count(&self) -> usize {
        self.ports.len()
    }

    pub fn hurry(&mut self) {
        self.due.hurry();
    }

    pub fn report_all(&mut self) {
        self.up_by_place
            .values()
            .flatten()
            .for_each(|&id| self.due.add(id));
    }

    pub fn attach(
        &mut self,
        id: PortId,
        name: &PortName,
        status: &PortStatus,
        shown: Option<Shown>,
        planned: Generation,
    ) {
        if Place::of(&status.state).is_some() {
            self.behind_flows.insert((planned, id, name.clone()));
        }
        self.edit(id, |port| {
            let old = port.attachments.remove(name);
            let replugged = old.as_ref().is_some_and(|old| {
                old.status.ofport.is_some()
                    && (old.status.incarnation, old.status.ofport)
                        != (status.incarnation, status.ofport)
            });
            let closed = matches!(&status.state, PortState::Closed(closure)
                if *closure != Closure::GuestExpected);
            // Data that cannot be read does not tell whether the server shows the port as up.
            let is_unreadable = |status: &PortStatus| {
                matches!(status.state, PortState::Closed(Closure::Invalid(_)))
            };
            port.owes_down |= shown.is_none()
                && is_unreadable(status)
                && !old.as_ref().is_some_and(|old| is_unreadable(&old.status));
            let up_on = old
                .and_then(|old| old.up_on)
                .filter(|_| !replugged && !closed);
            port.owes_down |= replugged && port.place().is_none();
            port.attachments.insert(
                name.clone(),
                Attachment {
                    status: status.clone(),
                    planned,
                    up_on,
                },
            );
            port.shown = shown.unwrap_or_default();
        });
    }

    pub fn detach(&mut self, id: PortId, name: &PortName) {
        tracing::info!("Port {id} ({name}) was removed from the switch");
        self.edit(id, |port| {
            port.attachments.remove(name);
            port.owes_down |= port.place().is_none();
        });
    }

    /// For a port that the server shows up here, and that is not on the switch.
    pub fn report_missing(&mut self, id: PortId) {
        tracing::info!("Port {id} is ACTIVE on this host but not on its switch; reporting it down");
        self.edit(id, |port| port.owes_down = true);
    }

    pub fn server_shows(&mut self, id: PortId, shown: Option<Shown>) {
        let Some(port) = self.ports.get_mut(&id) else {
            return;
        };
        let before = std::mem::replace(&mut port.shown, shown.unwrap_or_default());
        // A new binding, or a status reset, leaves the server waiting for this agent's word again.
        let arrived = port.shown.bound_here && !before.bound_here;
        let stays = before.leaving && !port.shown.leaving && !port.shown.being_bound;
        if port.may_report_up()
            && (arrived || stays || !(port.shown.active || port.shown.being_bound))
        {
            self.due.add(id);
        }
        self.edit(id, |_| {});
    }

    pub fn flows_installed(&mut self, installed: Generation) {
        while self
            .behind_flows
            .first()
            .is_some_and(|(planned, ..)| *planned <= installed)
        {
            let Some((planned, id, name)) = self.behind_flows.pop_first() else {
                break;
            };
            self.edit(id, |port| {
                let attachment = port
                    .attachments
                    .get_mut(&name)
                    .filter(|attachment| attachment.planned == planned);
                if let Some(attachment) = attachment
                    && let Some(place) = Place::of(&attachment.status.state)
                    && attachment.up_on.replace(place) != Some(place)
                {
                    log_up(id, &name, place);
                }
            });
        }
    }

    /// Has a port on `vlan` reported up with a request for the table. Returns whether there is one,
    /// with no such request under way.
    pub fn request_table(&mut self, vlan: LocalVlan) -> bool {
        let is_asking = |id| {
            self.ports
                .get(id)
                .is_some_and(|port| port.owes_refresh || port.in_flight == Some(Lane::Refresh))
        };
        if self
            .up_by_place
            .get(&Place::Vlan(vlan))
            .into_iter()
            .flatten()
            .any(is_asking)
        {
            return false;
        }
        let candidates = self
            .up_by_place
            .get(&Place::Vlan(vlan))
            .into_iter()
            .flatten();
        let candidates = candidates.filter_map(|id| Some((*id, self.ports.get(id)?.shown)));
        let best = candidates
            .filter(|(_, shown)| (shown.bound_here || shown.trusted) && !shown.leaving)
            .max_by_key(|(_, shown)| shown.bound_here);
        let Some((id, _)) = best else { return false };
        self.edit(id, |port| port.owes_refresh = true);
        self.due.add(id);
        true
    }

    /// Runs `edit`, then queues whatever the server must be told because of it.
    fn edit(&mut self, id: PortId, edit: impl FnOnce(&mut Tracked)) {
        let port = self.ports.entry(id).or_default();
        let before = port.place();
        edit(port);
        let after = port.place();

        let wrongly_active = port.shown.active
            && port.shown.bound_here
            && !port.attachments.is_empty()
            && port.is_closed();
        if wrongly_active || (before.is_some() && after.is_none()) {
            // Taken as told, so that the same news is not sent again.
            (port.owes_down, port.shown.active) = (true, false);
        }
        port.owes_refresh &= port.may_report_up();
        if port.owes_down || before != after {
            self.due.add(id);
        }
        if port.attachments.is_empty() && !port.owes_down && port.in_flight.is_none() {
            self.ports.remove(&id);
        }

        if before != after {
            if let Some(ports) = before.and_then(|place| self.up_by_place.get_mut(&place)) {
                ports.remove(&id);
            }
            if let Some(place) = after {
                self.up_by_place.entry(place).or_default().insert(id);
            }
        }
    }

    pub fn step(&mut self, turn: &mut Turn) {
        for lane in [Lane::Refresh, Lane::News, Lane::Confirmation] {
            while !self.busy.contains(&lane) && self.send(lane, turn).is_some() {}
        }
    }

    fn send(&mut self, lane: Lane, turn: &mut Turn) -> Option<()> {
        let eligible = |id: &PortId| {
            self.ports
                .get(id)
                .is_none_or(|port| port.in_flight.is_none() && port.lane() == lane)
        };
        let mut batch = self.due.take(turn, self.batch_size, eligible)?;
        let (mut up, mut down) = (Vec::new(), Vec::new());
        batch.retain(|id| {
            let Some(port) = self.ports.get_mut(id) else {
                return false;
            };
            if std::mem::take(&mut port.owes_down) {
                down.push(*id);
            } else if port.may_report_up() {
                port.owes_refresh = false;
                up.push(*id);
            } else {
                return false;
            }
            port.in_flight = Some(lane);
            true
        });
        if !batch.is_empty() {
            self.busy.insert(lane);
            let request = Request::UpdateDevices {
                up,
                down: down.clone(),
                refresh_tunnels: lane == Lane::Refresh,
            };
            turn.effects.push(Effect::Call(
                Purpose::Status(Report { lane, batch, down }),
                request,
            ));
        }
        Some(())
    }

    /// Returns the VLANs whose tables the server has now been asked for.
    pub fn answered(
        &mut self,
        report: Report,
        result: Result<Reply, CallError>,
        turn: &mut Turn,
    ) -> Vec<LocalVlan> {
        let Report {
            lane,
            mut batch,
            down,
        } = report;
        self.busy.remove(&lane);
        let failed = expect(result, |reply| {
            if let Reply::FailedDevices(ids) = reply {
                Some(ids)
            } else {
                None
            }
        });
        let (failed, blame) = match failed {
            Ok(failed) => {
                self.due.succeeded();
                failed.iter().for_each(|id| {
                    tracing::warn!("The server failed to set the status of port {id}")
                });
                (failed, Blame::Peer)
            }
            Err(error) => {
                tracing::warn!(
                    "Cannot report the status of {} port(s): {error}",
                    batch.items().count()
                );
                (batch.items().copied().collect(), error.blame())
            }
        };
        let mut refreshed = Vec::new();
        for &id in batch.items() {
            let (was_down, failed) = (down.contains(&id), failed.contains(&id));
            let mut up_on = None;
            self.edit(id, |port| {
                port.in_flight = None;
                port.owes_down |= failed && was_down;
                port.owes_refresh |= failed && lane == Lane::Refresh;
                up_on = port.place();
            });
            if was_down && up_on.is_some() {
                self.due.add(id);
            }
            if let (Some(Place::Vlan(vlan)), Lane::Refresh, false) = (up_on, lane, failed) {
                refreshed.push(vlan);
            }
        }
        batch.retain(|id| failed.contains(id));
        self.due.retry(turn, batch, blame);
        refreshed
    }
}

#[cfg(test)]
mod tests;
