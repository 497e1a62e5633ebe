//! Flushing conntrack zones: one at a time, and behind all else that the switch has to do.

use std::time::Duration;

use plan::{Fact, Generation, LocalVlan, Planner};

use crate::messages::{ConnectionId, Effect};
use crate::support::context::{StepContext, Timer};

/// A spare zone is flushed when the plan has stood still for this long, and then again.
const QUIET: Duration = Duration::from_secs(10);
/// The longest that a new network lets other changes go first.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ZoneFlusher {
    in_flight: Option<(ConnectionId, LocalVlan)>,
    planned: Generation,
    /// Not set if there were enough spare zones, and nothing has been planned since.
    quiet: Timer,
    patience: Timer,
}

impl ZoneFlusher {
    pub fn flushed(&mut self, from: ConnectionId, cx: &mut StepContext) {
        if let Some((_, vlan)) = self.in_flight.take_if(|(asked, _)| *asked == from) {
            tracing::debug!("The conntrack zone of {vlan} was flushed");
            cx.learn(Fact::ZoneFlushed(vlan));
            self.quiet = cx.timer(QUIET);
        }
    }

    pub fn step(
        &mut self,
        connection: Option<ConnectionId>,
        is_idle: bool,
        planned: Generation,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        // No answer comes on a connection that has ended.
        self.in_flight.take_if(|(id, _)| Some(*id) != connection);
        if std::mem::replace(&mut self.planned, planned) != planned {
            self.quiet = cx.timer(QUIET);
        }
        let (Some(connection), None) = (connection, self.in_flight) else {
            return;
        };
        let vlan = if let Some(awaited) = planner.awaited_zone() {
            self.patience.expire_by(cx.now + PATIENCE, cx);
            if !is_idle && self.patience.is_running(cx) {
                return;
            }
            Some(awaited)
        } else if is_idle && self.quiet.fire(cx) {
            planner.spare_zone()
        } else {
            None
        };
        self.patience.stop();
        if let Some(vlan) = vlan {
            self.in_flight = Some((connection, vlan));
            cx.effects.push(Effect::FlushZone(connection, vlan.tag()));
        }
    }
}
