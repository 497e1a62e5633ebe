//! What lately happened to each port, and when.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use model::PortId;
use plan::{PortName, PortState, PortStatus};

use crate::{metrics, report};

const STEPS_PER_PORT: usize = 24;
const REMOVED_PORTS: usize = 200;

enum PortEvent {
    Seen(PortName),
    Ofport(u32),
    Planned(PortState),
    Up,
    Reported { up: bool, accepted: bool },
    Removed(PortName),
}

struct PortHistory {
    name: PortName,
    steps: VecDeque<(Instant, PortEvent)>,
    /// A port can be on the switch more than once.
    attachments: usize,
    /// When it became able to be wired, if it has not been up since.
    wiring_since: Option<Instant>,
    is_up: bool,
}

#[derive(Default)]
pub(crate) struct History {
    ports: BTreeMap<PortId, PortHistory>,

    removed: VecDeque<PortId>,
}

impl PortHistory {
    fn add(&mut self, now: Instant, event: PortEvent) {
        if self.steps.len() == STEPS_PER_PORT {
            self.steps.pop_front();
        }
        self.steps.push_back((now, event));
    }
}

impl History {
    pub fn port_changed(
        &mut self,
        name: &PortName,
        old: Option<&PortStatus>,
        new: Option<&PortStatus>,

        now: Instant,
    ) {
        let (old_id, new_id) = (old.and_then(|it| it.id), new.and_then(|it| it.id));
        if old_id != new_id
            && let Some(id) = old_id
        {
            self.remove(id, name, now);
        }
        let (Some(id), Some(new)) = (new_id, new) else {
            return;
        };
        let history = self.ports.entry(id).or_insert_with(|| PortHistory {
            name: name.clone(),
            steps: VecDeque::new(),
            attachments: 0,
            wiring_since: None,
            is_up: false,
        });
        let old = old.filter(|old| old.id == new_id);
        if old.is_none() {
            history.attachments += 1;
            history.name = name.clone();
            self.removed.retain(|other| *other != id);
        }
        let old = old.filter(|old| old.incarnation == new.incarnation);
        if old.is_none() {
            history.add(now, PortEvent::Seen(name.clone()));
        }
        let is_replugged = old.is_none_or(|old| old.ofport != new.ofport);
        if is_replugged && let Some(ofport) = new.ofport {
            history.add(now, PortEvent::Ofport(ofport.0));
        }
        let is_closed = matches!(new.state, PortState::Closed(_));
        if is_closed || is_replugged {
            history.is_up = false;
            history.wiring_since = None;
        }
        if !is_closed && !history.is_up && new.ofport.is_some() {
            history.wiring_since.get_or_insert(now);
        }
        let is_open = matches!(new.state, PortState::Forwarding(_) | PortState::Ancillary);
        if !is_open && old.is_none_or(|old| old.state != new.state) {
            history.add(now, PortEvent::Planned(new.state.clone()));
        }
    }

    fn remove(&mut self, id: PortId, name: &PortName, now: Instant) {
        let Some(history) = self.ports.get_mut(&id) else {
            return;
        };
        history.add(now, PortEvent::Removed(name.clone()));
        history.attachments = history.attachments.saturating_sub(1);
        if history.attachments > 0 {
            return;
        }

        self.removed.push_back(id);
        if self.removed.len() > REMOVED_PORTS
            && let Some(oldest) = self.removed.pop_front()
        {
            self.ports.remove(&oldest);
        }
    }

    /// The port is open, and the switch has its flows.
    pub fn up(&mut self, id: PortId, now: Instant) {
        let Some(history) = self.ports.get_mut(&id) else {
            return;
        };
        history.is_up = true;
        history.add(now, PortEvent::Up);
        if let Some(since) = history.wiring_since.take() {
            metrics::port_wired(now.saturating_duration_since(since));
        }
    }

    /// Reports that repeat the last, as every audit's does, would crowd out the rest.
    pub fn reported(&mut self, id: PortId, up: bool, accepted: bool, now: Instant) {
        let Some(history) = self.ports.get_mut(&id) else {
            return;
        };
        let is_repeat = matches!(history.steps.back(),
            Some((_, PortEvent::Reported { up: was_up, accepted: was_accepted }))
                if (*was_up, *was_accepted) == (up, accepted));
        if !is_repeat {
            history.add(now, PortEvent::Reported { up, accepted });
        }
    }

    pub fn removed_ports(&self) -> impl Iterator<Item = (PortId, &PortName)> {
        (self.removed.iter()).filter_map(|id| Some((*id, &self.ports.get(id)?.name)))
    }

    pub fn of(&self, id: PortId, now: Instant) -> Vec<report::Step> {
        let mut previous = None;
        let steps = self.ports.get(&id).into_iter().flat_map(|it| &it.steps);
        let step = |(time, event): &(Instant, PortEvent)| report::Step {
            seconds_ago: now.saturating_duration_since(*time).as_secs_f64(),
            time: None,
            took_ms: (previous.replace(*time))
                .map(|previous| time.saturating_duration_since(previous).as_secs_f64() * 1000.0),
            event: event.describe(),
        };
        steps.map(step).collect()
    }
}

impl PortEvent {
    fn describe(&self) -> String {
        let status = |up| if up { "up" } else { "down" };
        match self {
            Self::Seen(name) => format!("seen on the switch as {name}"),
            Self::Ofport(number) => format!("has ofport {number}"),
            Self::Planned(PortState::Awaiting(awaited)) => format!("awaits {awaited}"),
            Self::Planned(PortState::Closed(down_reason)) => format!("closed: {down_reason}"),
            Self::Planned(_) | Self::Up => "up".into(),
            Self::Reported { up, accepted: true } => format!("reported {}", status(*up)),
            Self::Reported { up, .. } => format!("the report of {} failed", status(*up)),
            Self::Removed(name) => format!("{name} was removed from the switch"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use model::Uuid;
    use openflow::OfPort;
    use plan::{Awaited, LocalVlan};

    use super::*;

    fn status(number: u128, state: PortState) -> PortStatus {
        PortStatus {
            id: Some(PortId(Uuid::from_u128(number))),
            incarnation: plan::Incarnation::default(),
            is_held: false,
            ofport: Some(OfPort(7)),
            state,
        }
    }

    #[test]
    fn each_step_is_timed_and_repeated_reports_are_left_out() {
        let (mut history, name, start) = (History::default(), "tap".into(), Instant::now());
        let at = |ms| start + Duration::from_millis(ms);
        let waiting = status(1, PortState::Awaiting(Awaited::Tag));
        let open = status(1, PortState::Forwarding(LocalVlan::new(1).unwrap()));
        let id = open.id.unwrap();
        history.port_changed(&name, None, Some(&waiting), at(0));
        history.port_changed(&name, Some(&waiting), Some(&open), at(1));
        history.up(id, at(4));
        (5..100).for_each(|ms| history.reported(id, true, true, at(ms)));

        let steps = history.of(id, at(1000)).into_iter();
        let steps = steps.map(|step| format!("{:?} {}", step.took_ms, step.event));
        let wanted = [
            "None seen on the switch as tap",
            "Some(0.0) has ofport 7",
            "Some(0.0) awaits the switch to apply its tag",
            "Some(4.0) up",
            "Some(1.0) reported up",
        ];
        assert_eq!(Vec::from_iter(steps), wanted);
    }

    #[test]
    fn what_is_kept_of_ports_that_come_and_go_is_bounded() {
        let (mut history, name, now) = (History::default(), "tap".into(), Instant::now());
        for number in (0..1000).chain([999; 100]) {
            let port = status(number, PortState::Ancillary);
            history.port_changed(&name, None, Some(&port), now);
            history.port_changed(&name, Some(&port), None, now);
        }
        assert_eq!(history.ports.len(), REMOVED_PORTS);
        assert_eq!(history.removed_ports().count(), REMOVED_PORTS);

        let last = PortId(Uuid::from_u128(999));
        assert_eq!(history.of(last, now).len(), STEPS_PER_PORT);
    }
}
