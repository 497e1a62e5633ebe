//! The life of a Neutron port: closed, held as it was found, or open on its local VLAN.

use neutron::{Carrier, PortId};
use openflow::OfPort;

use super::extensions::{self, OpenPort, Standing};
use super::{bridges, firewall, hybrid, port_security, routing, trunks};
use crate::binding::{self, Bound, Verdict};
use crate::pipeline::{drop, from_port, integration, priority};
use crate::state::MeshProgress;
use crate::view::View;
use crate::{
    Awaited, BridgeId, Closure, Enforcer, FirewallDriver, Ofport, Owner, OwnerPlan, PortName,
    PortState, PortStatus, Row, Scope, SwitchPort, Tagging, Vif, VlanRecord,
};

pub(super) fn plan(view: &View<'_>, name: &PortName, plan: &mut OwnerPlan) {
    let Some(port) = view.switch_port(name) else {
        return;
    };
    let Some(vif) = port.vif() else {
        return bridges::remove_abandoned_link(view, name, port, plan);
    };

    let is_orphan = trunks::is_orphan(view, name, vif);
    let mut standing = Standing::Awaiting;
    let state = match binding::judge(view, name, vif, port.tagging) {
        _ if is_orphan => PortState::Closed(Closure::LeftTrunk),
        Verdict::Unknown(awaited) => {
            leave_as_found(view, name, port, vif, plan);
            PortState::Awaiting(awaited)
        }
        Verdict::Refused(closure) => PortState::Closed(closure),
        Verdict::Bound(bound) => match admit(view, name, port, &bound) {
            Ok((_, record)) if view.awaits_zone(bound.segment, record.vlan) => {
                close(name, port, vif, plan);
                PortState::Awaiting(Awaited::ConntrackZone)
            }
            Ok((ofport, record)) if hybrid::lacks_filters(view, name, &bound) => {
                hybrid::plan_port(name, &bound, vif, ofport, record, plan);
                leave_as_found(view, name, port, vif, plan);
                PortState::Awaiting(Awaited::Filters)
            }
            Ok(_) if firewall::lacks_rules(view, &bound) && !view.was_own_port_open(name) => {
                leave_as_found(view, name, port, vif, plan);
                PortState::Awaiting(Awaited::Rules)
            }
            Ok((ofport, record)) => {
                if hybrid::is_on(view) {
                    hybrid::plan_port(name, &bound, vif, ofport, record, plan);
                }
                if firewall::is_on(view) {
                    firewall::plan_port(view, &bound, vif, ofport, record.vlan, plan);
                }
                // As under the stock agent, the native driver has no anti-spoofing without security groups.
                if view.config().firewall.driver != FirewallDriver::Native
                    && bound.policy_in(Enforcer::Flows).is_none()
                {
                    plan.add(
                        BridgeId::Integration,
                        port_security::flows(&view.config().firewall, bound.port, vif, ofport),
                    );
                }
                routing::plan_port(view, &bound, ofport, record.vlan, plan);
                plan.rows.push((
                    name.clone(),
                    Row::Access {
                        id: bound.port.id,
                        ofport,
                        record: record.clone(),
                        tx_steering: bound.port.tx_steering,
                    },
                ));
                let awaited = awaited(view, port, &bound, record);
                standing = Standing::Open(OpenPort {
                    bound,
                    ofport,
                    vlan: record.vlan,
                });
                awaited.map_or(PortState::Forwarding(record.vlan), PortState::Awaiting)
            }
            Err(Closure::NoLocalVlan) if view.vlans_are_in_quarantine() => {
                close(name, port, vif, plan);
                let bridge = lagging_bridge(view, bound.carrier);
                PortState::Awaiting(bridge.unwrap_or(Awaited::LocalVlan))
            }
            Err(Closure::OfportFailed) if is_ready_for_guest(view, &bound) => {
                PortState::Closed(Closure::GuestExpected)
            }
            Err(closure) => PortState::Closed(closure),
        },
    };
    if let PortState::Closed(_) = state {
        standing = Standing::Closed;
        close(name, port, vif, plan);
    }
    if is_orphan {
        plan.rows = vec![(name.clone(), Row::Absent)];
    }
    extensions::plan_port(view, vif, &standing, plan);
    hybrid::hold(view, name, plan);
    routing::hold(view, port, plan);
    // Nothing is reported from saved facts, neither up nor down.
    let is_decided = !matches!(state, PortState::Awaiting(_));
    let state = match vif.id {
        Some(id) if is_decided && view.is_remembered(id) => {
            PortState::Awaiting(Awaited::Confirmation)
        }
        _ => state,
    };
    plan.status = Some(PortStatus {
        id: vif.id,
        incarnation: vif.incarnation ^ trunks::guest_incarnation(view, name, vif).unwrap_or(0),
        ofport: port.ofport.valid(),
        state,
    });
}

/// The state that [`plan`] gives port `id` of a trunk, without the cost of its flows. `None` while
/// it waits for something.
pub(super) fn prospect(view: &View<'_>, name: &PortName, id: PortId) -> Option<PortState> {
    let port = view.switch_port(name)?;
    let vif = port
        .vif()
        .filter(|vif| vif.id == Some(id) && !view.is_remembered(id))?;
    // `admit` takes the port's rejection to be the planned owner's, and makes no note of it.
    view.rejection(Owner::Port(name.clone()));
    let bound = match binding::judge(view, name, vif, port.tagging) {
        Verdict::Unknown(_) => return None,
        Verdict::Refused(closure) => return Some(PortState::Closed(closure)),
        Verdict::Bound(bound) => bound,
    };
    match admit(view, name, port, &bound) {
        Ok((_, record)) => (awaited(view, port, &bound, record).is_none())
            .then_some(PortState::Forwarding(record.vlan)),
        Err(Closure::OfportPending) => None,
        Err(Closure::NoLocalVlan) if view.vlans_are_in_quarantine() => None,
        Err(closure) => Some(PortState::Closed(closure)),
    }
}

/// An earlier agent's port goes on forwarding with the filters that it has. Any other is closed.
fn leave_as_found(
    view: &View<'_>,
    name: &PortName,
    port: &SwitchPort,
    vif: &Vif,
    plan: &mut OwnerPlan,
) {
    match port.inherited_vlan().zip(port.ofport.valid()) {
        Some((vlan, ofport)) if !hybrid::is_bypassed(view, name) => {
            plan.holds = vec![
                Scope::Port(ofport),
                Scope::Vlan(vlan),
                Scope::Remote(vlan),
                Scope::Rules,
                Scope::Shared,
            ];
        }
        _ => close(name, port, vif, plan),
    }
}

/// Whether this host can give a bound port what it needs.
fn admit<'a>(
    view: &View<'a>,
    name: &PortName,
    port: &SwitchPort,
    bound: &Bound<'_>,
) -> Result<(OfPort, &'a VlanRecord), Closure> {
    if let Some(closure) = hybrid::obstacle(view, bound) {
        return Err(closure);
    }
    let record = &view
        .assignment_of(bound.segment)
        .ok_or(Closure::NoLocalVlan)?
        .record;
    let rejection = view
        .own_rejection(&Owner::Port(name.clone()))
        .or(view.rejection(Owner::Network(record.vlan)));
    let mut groups = bound.policy.iter().flat_map(|policy| policy.groups);
    let rejection =
        rejection.or_else(|| groups.find_map(|&group| view.rejection(Owner::Rules(group))));
    match (rejection, port.ofport) {
        (Some(reason), _) => Err(Closure::Rejected(reason.clone())),
        (None, Ofport::Pending) => Err(Closure::OfportPending),
        (None, Ofport::Failed) => Err(Closure::OfportFailed),
        (None, Ofport::Valid(ofport)) => Ok((ofport, record)),
    }
}

/// What still stands between an admitted port and the rest of its network.
fn awaited(
    view: &View<'_>,
    port: &SwitchPort,
    bound: &Bound<'_>,
    record: &VlanRecord,
) -> Option<Awaited> {
    if firewall::lacks_rules(view, bound) {
        return Some(Awaited::Rules);
    }
    if port.tagging != Tagging::Access(record.vlan) || !port.settled {
        return Some(Awaited::Tag);
    }
    awaited_by_network(view, &record.carrier)
}

fn awaited_by_network(view: &View<'_>, carrier: &Carrier) -> Option<Awaited> {
    if let Carrier::Tunnel { kind, .. } = *carrier
        && view.mesh_progress(kind) != MeshProgress::Built
    {
        return Some(Awaited::Mesh(kind));
    }
    if let Some(awaited) = lagging_bridge(view, carrier) {
        return Some(awaited);
    }
    let uplink = view.config().uplink(carrier)?;
    let name = view.config().bridge_name(uplink)?;
    (!view.is_linked(uplink)).then(|| Awaited::Link(name.to_owned()))
}

fn lagging_bridge(view: &View<'_>, carrier: &Carrier) -> Option<Awaited> {
    let uplink = view.config().uplink(carrier)?;
    let name = view.config().bridge_name(uplink)?;
    view.lags(uplink).then(|| Awaited::Bridge(name.to_owned()))
}

/// Whether this host is the target of the port's migration, and lacks nothing but the device.
fn is_ready_for_guest(view: &View<'_>, bound: &Bound<'_>) -> bool {
    let home = bound.port.active_binding();
    bound.port.is_compute()
        && !firewall::lacks_rules(view, bound)
        && home.is_some_and(|binding| binding.host != view.host())
        && awaited_by_network(view, bound.carrier).is_none()
}

fn close(name: &PortName, port: &SwitchPort, vif: &Vif, plan: &mut OwnerPlan) {
    plan.rows.push((name.clone(), Row::Dead));
    let Some(ofport) = port.ofport.valid() else {
        return;
    };
    plan.add(
        BridgeId::Integration,
        [drop(
            integration::ENTRY,
            priority::CLOSED_PORT,
            from_port(ofport),
        )],
    );
    // A port that was open keeps its filters until the switch has taken it off its VLAN.
    if vif.record.is_some() && !(port.tagging == Tagging::Dead && port.settled) {
        plan.holds.push(Scope::Port(ofport));
    }
}
