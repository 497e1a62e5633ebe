//! Flushing conntrack zones: one at a time, and only while the switch has nothing else to do.

use std::time::{Duration, Instant};

use plan::{Fact, LocalVlan, Planner};

use crate::agent::{ConnectionId, Effect, Generation, Turn};

/// A zone that no port waits for is flushed once the plan has stood still for this long.
const QUIET: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct ZoneFlusher {
    in_flight: Option<(ConnectionId, LocalVlan)>,
    quiet_at: Option<(Generation, Instant)>,
}

impl ZoneFlusher {
    pub fn flushed(&mut self, from: ConnectionId, planner: &mut Planner) {
        if let Some((_, vlan)) = self.in_flight.take_if(|(asked, _)| *asked == from) {
            tracing::debug!("The conntrack zone of {vlan} was flushed");
            planner.learn(Fact::ZoneFlushed(vlan));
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
        self.quiet_at.take_if(|(since, _)| *since != planned);
        let (_, quiet_at) = *self.quiet_at.get_or_insert((planned, turn.now + QUIET));
        let (Some(connection), None, true) = (connection, self.in_flight, is_idle) else {
            return;
        };
        let vlan = match planner.awaited_zone() {
            None if turn.is_due(quiet_at) => planner.released_zone(),
            awaited => awaited,
        };
        if let Some(vlan) = vlan {
            self.in_flight = Some((connection, vlan));
            turn.effects.push(Effect::FlushZone(connection, vlan.tag()));
        }
    }
}
