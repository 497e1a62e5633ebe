//! Whether a port is closed, held as it was found, or open on its local VLAN.

use model::{MacAddr, SegmentType};
use openflow::{Field, Flow, Match};

use super::binding;
use super::phase::PortPhase::{Closed, Held, Open, Removed, Waiting};
use super::phase::Unbound::{Refused, Unknown};
use super::phase::{AdmittedPort, BoundPort, Gate, PluggedPort, Unbound};
use crate::PortState::Awaiting;
use crate::engine::{Features, View};
use crate::names::PatchPair;
use crate::pipeline::{from_port, integration, priority};
use crate::{
    Awaited, BridgeId, DownReason, HoldScope, Incarnation, OfportState, Owner, OwnerPlan, PortName,
    PortRole, PortState, PortStatus, Row, Tagging,
};

/// The features' answers, each the first of its kind.
#[derive(Default, PartialEq)]
struct Gates {
    close: Option<DownReason>,
    wait: Option<Awaited>,
    keep_flows: Option<Awaited>,
    not_up: Option<Awaited>,
}

impl Gates {
    fn of(view: &View<'_>, features: &Features, port: &BoundPort<'_>) -> Self {
        let mut gates = Self::default();
        for feature in features {
            match feature.gate(view, port) {
                Gate::Open => {}
                Gate::NotUp(awaited) => gates.not_up = gates.not_up.or(Some(awaited)),
                Gate::KeepFlows(awaited) => gates.keep_flows = gates.keep_flows.or(Some(awaited)),
                Gate::Wait(awaited) => gates.wait = gates.wait.or(Some(awaited)),
                Gate::Close(reason) => gates.close = gates.close.or(Some(reason)),
            }
        }
        gates
    }
}

/// The one place that decides a port's state. `None` if the switch has no such Neutron port.
pub(crate) fn decide<'a>(
    view: &View<'a>,
    features: &Features,
    name: &'a PortName,
) -> Option<PluggedPort<'a>> {
    let switch = view.switch_port(name)?;
    let vif = switch.vif()?;
    let removal = features.iter().find_map(|it| it.removes(view, name, vif));
    let (mut gates, mut admitted) = (Gates::default(), None);
    // An earlier agent's port goes on forwarding with the filters that it has. Any other is closed.
    let hold = |awaited| match switch.inherited_vlan() {
        Some(vlan) if features.iter().all(|it| it.may_hold(view, name)) => {
            (Held(vlan), Awaiting(awaited))
        }
        _ => (Waiting, Awaiting(awaited)),
    };
    let (phase, mut state) = match (removal, binding::bind(view, features, name)?) {
        (Some(reason), _) => (Removed, PortState::Closed(reason)),
        (None, Err(Unknown(awaited))) => hold(awaited),
        (None, Err(Refused(reason))) => (Closed, PortState::Closed(reason)),
        (None, Ok(bound)) => {
            gates = Gates::of(view, features, &bound);
            match (admit(view, bound, &gates), gates.wait.clone()) {
                (Err(Unknown(awaited)), _) => (Waiting, Awaiting(awaited)),
                (Err(Refused(reason)), _) => (Closed, PortState::Closed(reason)),
                (Ok(port), wait) => {
                    let port = admitted.insert(port);
                    wait.map_or_else(|| (Open, state_when_open(view, port, &gates)), hold)
                }
            }
        }
    };
    let keeps_flows = match phase {
        Open => gates.keep_flows.is_some(),
        Held(_) => true,
        // A port that was open keeps its filters until the switch has taken it off its VLAN.
        _ => {
            (vif.record.is_some() && !switch.is_dead())
                || matches!(view.sent_tag(name), Some(Tagging::Access(_)))
        }
    };
    // Nothing is reported from saved facts, neither up nor down.
    if !matches!(state, Awaiting(_)) && vif.id.is_some_and(|id| view.is_from_saved_facts(id)) {
        state = Awaiting(Awaited::Confirmation);
    }
    Some(PluggedPort {
        name,
        switch,
        vif,
        phase,
        state,
        admitted,
        keeps_flows: keeps_flows && switch.ofport.valid().is_some(),
    })
}

/// Whether this host can give a bound port what it needs.
fn admit<'a>(
    view: &View<'a>,
    bound: BoundPort<'a>,
    gates: &Gates,
) -> Result<AdmittedPort<'a>, Unbound> {
    if let Some(reason) = &gates.close {
        return Err(Refused(reason.clone()));
    }
    let Some(assignment) = view.assignment_of(bound.segment) else {
        if view.vlans_are_in_quarantine() {
            let bridge = lagging_bridge(view, bound.segment_type);
            return Err(Unknown(bridge.unwrap_or(Awaited::LocalVlan)));
        }
        return Err(Refused(DownReason::NoLocalVlan));
    };
    let record = &assignment.record;
    let groups = bound.policy.iter().flat_map(|policy| policy.groups);
    let rejection = [Owner::Port(bound.name.clone()), Owner::Network(record.vlan)]
        .into_iter()
        .chain(groups.copied().map(Owner::SecurityGroup))
        .find_map(|owner| view.rejection(&owner));
    if let Some(rejection) = rejection {
        return Err(Refused(DownReason::Rejected(rejection.reason.clone())));
    }
    match bound.switch.ofport {
        OfportState::Pending => Err(Refused(DownReason::OfportPending)),
        OfportState::Failed if is_ready_for_guest(view, &bound, gates) => {
            Err(Refused(DownReason::GuestExpected))
        }
        OfportState::Failed => Err(Refused(DownReason::OfportFailed)),
        OfportState::Valid(_) if view.awaits_zone(record.vlan) => {
            Err(Unknown(Awaited::ConntrackZone))
        }
        OfportState::Valid(ofport) => Ok(AdmittedPort {
            bound,
            ofport,
            record,
        }),
    }
}

fn state_when_open(view: &View<'_>, port: &AdmittedPort<'_>, gates: &Gates) -> PortState {
    let (switch, vlan) = (port.bound.switch, port.record.vlan);
    let is_tagged = switch.tagging == Tagging::Access(vlan)
        && switch.settled
        && view.sent_tag(port.bound.name) != Some(Tagging::Dead);
    let awaited = match (&gates.keep_flows, &gates.not_up) {
        (None, _) if !is_tagged => Some(Awaited::Tag),
        (Some(awaited), _) | (_, Some(awaited)) => Some(awaited.clone()),
        (None, None) => awaited_uplink(view, &port.record.segment_type),
    };
    awaited.map_or(PortState::Forwarding(vlan), Awaiting)
}

/// Whether this host is the target of the port's migration, and lacks nothing but the device.
fn is_ready_for_guest(view: &View<'_>, bound: &BoundPort<'_>, gates: &Gates) -> bool {
    let active = bound.port.active_binding();
    bound.port.device_owner.is_compute()
        && active.is_some_and(|binding| binding.host != view.host())
        && *gates == Gates::default()
        && awaited_uplink(view, bound.segment_type).is_none()
}

fn awaited_uplink(view: &View<'_>, segment_type: &SegmentType) -> Option<Awaited> {
    if let Some(awaited) = lagging_bridge(view, segment_type) {
        return Some(awaited);
    }
    let uplink = view.config().uplink(segment_type)?;
    let name = view.config().bridge_name(uplink)?;
    (!is_linked(view, uplink)).then(|| Awaited::Link(name.to_owned()))
}

pub(crate) fn lagging_bridge(view: &View<'_>, segment_type: &SegmentType) -> Option<Awaited> {
    let uplink = view.config().uplink(segment_type)?;
    let name = view.config().bridge_name(uplink)?;
    view.lags(uplink).then(|| Awaited::Bridge(name.to_owned()))
}

/// Whether frames cross between the integration bridge and `bridge`.
fn is_linked(view: &View<'_>, bridge: BridgeId) -> bool {
    let Some(PatchPair { near, far }) = view.patch_pair(bridge) else {
        return false;
    };
    let is_veth = view.config().veth_mtu_to(bridge).is_some();
    let points_at = |name, on, other: &str| {
        view.switch_port(name).is_some_and(|port| {
            let is_joined = match &port.role {
                PortRole::Patch { peer } => peer == other,
                _ => is_veth,
            };
            let is_in_place = port.bridge == on && port.ofport.valid().is_some() && port.settled;
            is_in_place && is_joined && port.tagging != Tagging::Dead
        })
    };
    points_at(near, BridgeId::Integration, far) && points_at(far, bridge, near)
}

/// The port's row, holds and status.
pub(crate) fn plan(view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
    let mut want = |row| plan.rows.push((port.name.clone(), row));
    match (port.phase, port.open()) {
        (_, Some(open)) => want(Row::Access {
            id: open.bound.port.id,
            ofport: open.ofport,
            record: open.record.clone(),
            tx_steering: open.bound.port.tx_steering,
            migrated: open.bound.came_by_migration(view.host()),
            representor: None,
        }),
        (Held(vlan), _) => {
            plan.holds.extend([
                HoldScope::Vlan(vlan),
                HoldScope::Remote(vlan),
                HoldScope::Relay(vlan),
                HoldScope::Rules,
                HoldScope::Shared,
            ]);
            if let Some(record) = &port.vif.record
                && let Some(uplink) = view.config().uplink(&record.segment_type)
            {
                plan.holds.extend(view.link_holds(uplink, Some(vlan)));
            }
        }
        // Its flows go with its row, while ovs-vswitchd may still have the port.
        (Removed, _) if port.switch.is_dead() => want(Row::Absent),
        _ => want(Row::Dead),
    }
    if port.keeps_flows {
        plan.holds
            .extend(port.switch.ofport.valid().map(HoldScope::Port));
    }
    plan.br_int(note_lost_filters(port));
    plan.status = Some(PortStatus {
        id: port.vif.id,
        incarnation: Incarnation::of(port.vif.incarnation),
        ofport: port.switch.ofport.valid(),
        state: port.state.clone(),
        is_held: matches!(port.phase, Held(_)),
    });
}

pub(crate) fn silence_if_closed(port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
    if port.phase.is_closed()
        && let Some(ofport) = port.switch.ofport.valid()
    {
        plan.br_int([integration::ENTRY.drop(priority::CLOSED_PORT, from_port(ofport))]);
    }
}

/// A port's filters go with its ofport, before its dead tag lands. Should the agent end in between
/// and the device return, this tells the next one not to hold the port. No frame comes to the table.
fn note_lost_filters(port: &PluggedPort<'_>) -> Option<Flow> {
    let (None, Tagging::Access(vlan)) = (port.switch.ofport.valid(), port.switch.tagging) else {
        return None;
    };
    let matches = Match::any()
        .vlan(vlan.tag())
        .eth_src(port.vif.attached_mac?);
    Some(integration::CANARY.drop(priority::PLAIN, matches))
}

/// The VLAN and the MAC of the port, if this flow of the integration bridge is such a note.
pub fn lost_filters(flow: &Flow) -> Option<(u16, MacAddr)> {
    let matches = &flow.key.matches;
    if flow.key.table != integration::CANARY {
        return None;
    }
    matches.get_vlan().zip(matches.get_mac(Field::EthSrc))
}
