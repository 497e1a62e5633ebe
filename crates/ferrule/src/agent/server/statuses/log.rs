//! What the log says as a port changes state.

use neutron::PortId;
use plan::{Closure, PortName, PortState, PortStatus};

use super::Place;

pub(super) fn log_up(id: PortId, name: &PortName, place: Place) {
    match place {
        Place::Vlan(vlan) => tracing::info!("Port {id} ({name}) is up on {vlan}"),
        Place::Ancillary => tracing::info!("Port {id} ({name}) is up on an ancillary bridge"),
        Place::Expected => tracing::info!("Port {id} ({name}) is ready for its migrating guest"),
    }
}

pub(in crate::agent::server) fn log_change(
    name: &PortName,
    old: Option<&PortStatus>,
    new: &PortStatus,
) {
    if old.is_some_and(|old| old.state == new.state) {
        return;
    }
    let port = new
        .id
        .map_or_else(|| name.to_string(), |id| format!("{id} ({name})"));
    match &new.state {
        PortState::Awaiting(awaited) => tracing::debug!("Port {port} awaits {awaited}"),
        PortState::Closed(closure @ (Closure::OfportPending | Closure::GuestExpected)) => {
            tracing::debug!("Port {port} is closed: {closure}")
        }
        PortState::Closed(
            closure @ (Closure::AdminDown | Closure::OfportFailed | Closure::LeftTrunk),
        ) => {
            tracing::info!("Port {port} is closed: {closure}");
        }
        PortState::Closed(closure) => tracing::warn!("Port {port} is closed: {closure}"),
        PortState::Forwarding(_) | PortState::Ancillary => {}
    }
}
