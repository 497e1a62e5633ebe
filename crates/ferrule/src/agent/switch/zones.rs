//! Flushing conntrack zones: one at a time, and behind all else that the switch has to do.

use std::time::{Duration, Instant};

use plan::{Fact, LocalVlan, Planner};

use crate::agent::{ConnectionId, Effect, Generation, Turn};

/// A spare zone is flushed when the plan has stood still for this long, and then again.
const QUIET: Duration = Duration::from_secs(10);
/// The longest that a new network lets other changes go first.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ZoneFlusher {
    in_flight: Option<(ConnectionId, LocalVlan)>,
    planned: Generation,
    /// `None` if there were enough spare zones, and nothing has been planned since.
    quiet_at: Option<Instant>,
    overdue_at: Option<Instant>,
}

impl ZoneFlusher {
    pub fn flushed(&mut self, from: ConnectionId, planner: &mut Planner, turn: &Turn) {
        if let Some((_, vlan)) = self.in_flight.take_if(|(asked, _)| *asked == from) {
            tracing::debug!("The conntrack zone of {vlan} was flushed");
            planner.learn(Fact::ZoneFlushed(vlan));
            self.quiet_at = Some(turn.now + QUIET);
        }
    }

    pub fn step(
        &mut self,
        connection: Option<ConnectionId>,
        is_idle: bool,
        planned: Generation,
        planner: &Planner,
        turn: &mut Turn,
    ) {
        // No answer comes on a connection that has ended.
        self.in_flight.take_if(|(id, _)| Some(*id) != connection);
        if std::mem::replace(&mut self.planned, planned) != planned {
            self.quiet_at = Some(turn.now + QUIET);
        }
        let (Some(connection), None) = (connection, self.in_flight) else {
            return;
        };
        let vlan = if let Some(awaited) = planner.awaited_zone() {
            let overdue_at = *self.overdue_at.get_or_insert(turn.now + PATIENCE);
            if !is_idle && !turn.is_due(overdue_at) {
                return;
            }
            Some(awaited)
        } else if is_idle && self.quiet_at.take_if(|time| turn.is_due(*time)).is_some() {
            planner.spare_zone()
        } else {
            None
        };
        self.overdue_at = None;
        if let Some(vlan) = vlan {
            self.in_flight = Some((connection, vlan));
            turn.effects.push(Effect::FlushZone(connection, vlan.tag()));
        }
    }
}
