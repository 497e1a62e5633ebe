//! Telling the server which ports are up and which are down.

mod place;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use model::{Port, PortId};
use neutron::api::{Reply, Request};
use plan::{DownReason, Generation, LocalVlan, PortName, PortState, PortStatus};

use self::place::{Place, log_change, log_up};
use super::history::History;
use crate::support::answer::Answer;
use crate::support::context::{StepContext, Timer};
use crate::support::gate::Gate;
use crate::support::job::{Batch, Blame, Job};

/// When the DHCP agent's report and ours are handled at once, each can find the other still missing,
/// and the port stays DOWN. So one that is DOWN after this long is reported once more.
const SECOND_REPORT: Duration = Duration::from_secs(5);

/// How the server shows a port.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct ServerPortState {
    active: bool,
    bound_here: bool,
    /// A distributed router's port, which is ACTIVE while any of its hosts has it up.
    distributed_here: bool,
    /// Its guest is migrating away. Nova would take an up from here for the target's.
    leaving: bool,
    /// The server would sit on a report until it has finished, and then ask for another.
    being_bound: bool,
    /// The server does l2population for an HA router's port on every host that reports it.
    trusted: bool,
}

impl ServerPortState {
    pub fn of(port: &Port, host: &str) -> Self {
        let bound_here = port
            .active_binding()
            .is_some_and(|binding| binding.host == host);
        Self {
            active: port.active,
            bound_here,
            leaving: port.device_owner.is_compute() && port.migrating_from() == Some(host),
            distributed_here: port.device_owner.is_distributed_router_interface()
                && port.levels.iter().any(|level| level.host == host),
            being_bound: port.is_being_bound(),
            trusted: port.device_owner.is_trusted(),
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

impl Lane {
    const ALL: [Self; 3] = [Self::Refresh, Self::News, Self::Confirmation];
}

struct Report {
    lane: Lane,
    down: Vec<PortId>,
}

struct Attachment {
    status: PortStatus,
    /// The generation that the switch must hold before the port is up as planned.
    awaits_flows: Option<Generation>,
    /// It stays set while the port only waits for a repair, which is no news for the server.
    up_on: Option<Place>,
}

/// A Neutron port, which can be on the switch more than once.
#[derive(Default)]
struct TrackedPort {
    attachments: BTreeMap<PortName, Attachment>,
    shown: ServerPortState,
    /// Nova waits for a change of status, so a down is sent even if the port is up again.
    owes_down: bool,
    owes_refresh: bool,
    in_flight: Option<Lane>,
}

impl TrackedPort {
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

    fn awaits_active(&self) -> bool {
        self.may_report_up() && self.shown.bound_here && !self.shown.active
    }

    fn is_closed(&self) -> bool {
        self.attachments
            .values()
            .all(|attachment| matches!(attachment.status.state, PortState::Closed(_)))
    }

    fn lane(&self) -> Lane {
        if self.owes_down {
            Lane::News
        } else if self.owes_refresh {
            Lane::Refresh
        } else if self.shown.active && self.shown.bound_here {
            Lane::Confirmation
        } else {
            Lane::News
        }
    }
}

pub(crate) struct PortStatuses {
    pub history: History,
    ports: BTreeMap<PortId, TrackedPort>,
    behind_flows: Gate<(PortId, PortName)>,
    up_by_place: BTreeMap<Place, BTreeSet<PortId>>,
    due: Job<PortId, Report>,
    /// The VLANs whose tables the server has been asked for.
    refreshed: Vec<LocalVlan>,
    /// The ports whose down reports wait.
    withheld: BTreeSet<PortId>,
    /// When to look whether an up report took effect. Unset while the second one is under way.
    second_reports: BTreeMap<PortId, Timer>,
}

impl PortStatuses {
    pub fn new() -> Self {
        Self {
            history: History::default(),
            ports: BTreeMap::new(),
            behind_flows: Gate::default(),
            up_by_place: BTreeMap::new(),
            due: Job::new(Lane::ALL.len()),
            refreshed: Vec::new(),
            withheld: BTreeSet::new(),
            second_reports: BTreeMap::new(),
        }
    }

    /// Whether the port is planned to be up, and the switch does not have its flows yet.
    pub fn awaits_flows(&self, id: PortId, name: &str) -> bool {
        let attachment = self
            .ports
            .get(&id)
            .and_then(|port| port.attachments.get(name));
        attachment.is_some_and(|it| it.awaits_flows.is_some())
    }

    pub fn take_refreshed(&mut self) -> Vec<LocalVlan> {
        std::mem::take(&mut self.refreshed)
    }

    /// `shown` is how the server shows the port of `new`.
    pub fn port_changed(
        &mut self,
        name: &PortName,
        old: Option<&PortStatus>,
        new: Option<&PortStatus>,
        shown: Option<ServerPortState>,
        planned: Generation,
        now: Instant,
    ) {
        self.history.port_changed(name, old, new, now);
        if let Some(id) = old.and_then(|old| old.id)
            && new.is_none_or(|new| new.id != Some(id))
        {
            self.detach(id, name);
        }
        if let Some(new) = new {
            log_change(name, old, new);
            if let Some(id) = new.id {
                self.attach(id, name, new, shown, planned);
            }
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

    pub fn reset_backoff(&mut self) {
        self.due.reset_backoff();
    }

    pub fn withhold_down(&mut self, id: PortId, is_withheld: bool) {
        if is_withheld {
            self.withheld.insert(id);
        } else if self.withheld.remove(&id) {
            self.edit(id, |_| {});
        }
    }

    /// If it is up.
    pub fn report_again(&mut self, id: PortId) {
        self.due.add(id);
    }

    pub fn report_all(&mut self) {
        self.up_by_place
            .values()
            .flatten()
            .for_each(|&id| self.due.add(id));
    }

    fn attach(
        &mut self,
        id: PortId,
        name: &PortName,
        status: &PortStatus,
        shown: Option<ServerPortState>,
        planned: Generation,
    ) {
        let awaits_flows = Place::of(&status.state).and(Some(planned));
        if awaits_flows.is_some() {
            self.behind_flows.hold(planned, (id, name.clone()));
        }
        self.edit(id, |port| {
            let old = port.attachments.remove(name);
            let replugged = old.as_ref().is_some_and(|old| {
                old.status.ofport.is_some()
                    && (old.status.incarnation, old.status.ofport)
                        != (status.incarnation, status.ofport)
            });
            let closed = matches!(&status.state, PortState::Closed(down_reason)
                if *down_reason != DownReason::GuestExpected);
            // Data that cannot be read does not tell whether the server shows the port as up.
            let is_unreadable = |status: &PortStatus| {
                matches!(status.state, PortState::Closed(DownReason::Invalid(_)))
            };
            port.owes_down |= shown.is_none()
                && is_unreadable(status)
                && !old.as_ref().is_some_and(|old| is_unreadable(&old.status));
            let up_on = if replugged || closed {
                None
            } else {
                old.and_then(|old| old.up_on)
            };
            port.owes_down |= replugged && port.place().is_none();
            port.attachments.insert(
                name.clone(),
                Attachment {
                    status: status.clone(),
                    awaits_flows,
                    up_on,
                },
            );
            port.shown = shown.unwrap_or_default();
        });
    }

    fn detach(&mut self, id: PortId, name: &PortName) {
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

    pub fn server_shows(&mut self, id: PortId, shown: Option<ServerPortState>) {
        let Some(port) = self.ports.get_mut(&id) else {
            return;
        };
        let before = std::mem::replace(&mut port.shown, shown.unwrap_or_default());
        // A new binding, or a status reset, leaves the server waiting for this agent's report again.
        let arrived = port.shown.bound_here && !before.bound_here;
        let stays = before.leaving && !port.shown.leaving && !port.shown.being_bound;
        if port.may_report_up()
            && (arrived || stays || !(port.shown.active || port.shown.being_bound))
        {
            self.due.add(id);
        }
        self.edit(id, |_| {});
    }

    pub fn flows_installed(&mut self, installed: Generation, now: Instant) {
        while let Some((id, name)) = self.behind_flows.release(installed) {
            let mut is_open = false;
            self.edit(id, |port| {
                if let Some(attachment) = port.attachments.get_mut(&name)
                    && attachment
                        .awaits_flows
                        .take_if(|planned| *planned <= installed)
                        .is_some()
                    && let Some(place) = Place::of(&attachment.status.state)
                {
                    is_open = place != Place::Expected;
                    if attachment.up_on.replace(place) != Some(place) {
                        log_up(id, &name, place);
                    }
                }
            });
            if is_open {
                self.history.up(id, now);
            }
        }
    }

    /// Has a port on `vlan` reported up with a request for the table. Returns whether there is one,
    /// with no such request under way.
    pub fn request_table(&mut self, vlan: LocalVlan) -> bool {
        let ids = self
            .up_by_place
            .get(&Place::Vlan(vlan))
            .into_iter()
            .flatten();
        let ports = ids.filter_map(|id| self.ports.get_key_value(id));
        if ports
            .clone()
            .any(|(_, port)| port.owes_refresh || port.in_flight == Some(Lane::Refresh))
        {
            return false;
        }
        // For a port that is bound elsewhere, the server sends a table only if it is a router's.
        let best = ports
            .filter(|(_, port)| {
                (port.shown.bound_here || port.shown.trusted) && !port.shown.leaving
            })
            .max_by_key(|(_, port)| (port.shown.bound_here, port.shown.distributed_here));
        let Some((&id, _)) = best else { return false };
        self.edit(id, |port| port.owes_refresh = true);
        self.due.add(id);
        true
    }

    /// Runs `edit`, then queues whatever the server must be told because of it.
    fn edit(&mut self, id: PortId, edit: impl FnOnce(&mut TrackedPort)) {
        let port = self.ports.entry(id).or_default();
        let before = port.place();
        edit(port);
        let after = port.place();

        let wrongly_active = port.shown.active
            && (port.shown.bound_here || port.shown.distributed_here)
            && !port.attachments.is_empty()
            && port.is_closed();
        if wrongly_active || (before.is_some() && after.is_none()) {
            // Taken as told, so that the same news is not sent again.
            port.owes_down = true;
            port.shown.active = false;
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

    pub fn step(&mut self, batch_size: usize, cx: &mut StepContext) {
        self.second_reports.retain(|id, timer| {
            let is_awaited = self.ports.get(id).is_some_and(TrackedPort::awaits_active);
            if is_awaited && timer.fire(cx) {
                self.due.add(*id);
            }
            is_awaited
        });
        for lane in Lane::ALL {
            while self.due.in_flight().all(|(_, report)| report.lane != lane)
                && let Some(batch) = self.due.take(cx, batch_size, |id| {
                    self.ports
                        .get(id)
                        .is_none_or(|port| port.in_flight.is_none() && port.lane() == lane)
                })
            {
                self.send(lane, batch, cx);
            }
        }
    }

    fn send(&mut self, lane: Lane, mut batch: Batch<PortId>, cx: &mut StepContext) {
        let (mut up, mut down) = (Vec::new(), Vec::new());
        batch.retain(|id| {
            let Some(port) = self.ports.get_mut(id) else {
                return false;
            };
            if !self.withheld.contains(id) && std::mem::take(&mut port.owes_down) {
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
            let request = Request::UpdateDevices {
                up,
                down: down.clone(),
                refresh_tunnels: lane == Lane::Refresh,
            };
            self.due.call(batch, Report { lane, down }, request, cx);
        }
    }

    pub fn answered(&mut self, answer: &Answer, cx: &mut StepContext) {
        let Some((mut batch, Report { lane, down })) = self.due.finish(answer.id) else {
            return;
        };
        let (failed, blame) = match answer.read(Reply::try_as_failed_devices_ref) {
            Ok(failed) => {
                self.due.succeeded();
                for id in failed {
                    tracing::warn!("The server failed to set the status of port {id}");
                }
                (failed.clone(), Blame::Peer)
            }
            Err(error) => {
                tracing::warn!(
                    "Cannot report the status of {} port(s): {error}",
                    batch.items().count()
                );
                (batch.items().copied().collect(), error.blame())
            }
        };

        for &id in batch.items() {
            let (was_down, failed) = (down.contains(&id), failed.contains(&id));
            self.history.reported(id, !was_down, !failed, cx.now);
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
            if !was_down && !failed && self.ports.get(&id).is_some_and(TrackedPort::awaits_active) {
                let was_second = self.second_reports.remove(&id) == Some(Timer::default());
                (self.second_reports).extend((!was_second).then(|| (id, cx.timer(SECOND_REPORT))));
            }
            if lane == Lane::Refresh
                && !failed
                && let Some(Place::Vlan(vlan)) = up_on
            {
                self.refreshed.push(vlan);
            }
        }
        batch.retain(|id| failed.contains(id));
        self.due.retry(batch, blame, cx);
    }
}

#[cfg(test)]
mod tests;
