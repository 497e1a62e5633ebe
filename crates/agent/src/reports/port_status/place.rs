//! Where a port is up, and what the log says as that changes.

use model::PortId;
use plan::{DownReason, LocalVlan, PortName, PortState, PortStatus};

/// Where a port is up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Vlan(LocalVlan),
    Ancillary,
    /// Closed on a migration's target, with nothing missing but the guest's device.
    Expected,
}

impl Place {
    pub fn of(state: &PortState) -> Option<Self> {
        match *state {
            PortState::Forwarding(vlan) => Some(Self::Vlan(vlan)),
            PortState::Ancillary => Some(Self::Ancillary),
            PortState::Closed(DownReason::GuestExpected) => Some(Self::Expected),
            PortState::Awaiting(_) | PortState::Closed(_) => None,
        }
    }
}

pub(super) fn log_up(id: PortId, name: &PortName, place: Place) {
    match place {
        Place::Vlan(vlan) => tracing::info!("Port {id} ({name}) is up on {vlan}"),
        Place::Ancillary => tracing::info!("Port {id} ({name}) is up on an ancillary bridge"),
        Place::Expected => tracing::info!("Port {id} ({name}) is ready for its migrating guest"),
    }
}

pub(super) fn log_change(name: &PortName, old: Option<&PortStatus>, new: &PortStatus) {
    if old.is_some_and(|old| old.state == new.state) {
        return;
    }
    let port = new
        .id
        .map_or_else(|| name.to_string(), |id| format!("{id} ({name})"));
    match &new.state {
        PortState::Awaiting(awaited) => tracing::debug!("Port {port} awaits {awaited}"),
        PortState::Closed(
            down_reason @ (DownReason::OfportPending | DownReason::GuestExpected),
        ) => {
            tracing::debug!("Port {port} is closed: {down_reason}")
        }
        PortState::Closed(
            down_reason @ (DownReason::AdminDown
            | DownReason::OfportFailed
            | DownReason::LeftTrunk
            | DownReason::LeftSmartNic),
        ) => {
            tracing::info!("Port {port} is closed: {down_reason}");
        }
        PortState::Closed(down_reason) => tracing::warn!("Port {port} is closed: {down_reason}"),
        PortState::Forwarding(_) | PortState::Ancillary => {}
    }
}
