//! Whether the server's data lets a plugged port join a network, and which.

use model::{Known, Network, Port, Segment, SegmentType};

use super::local_vlans::SegmentDemand;
use super::phase::{BindResult, BoundPort, PortBinding, Unbound};
use super::policy;
use crate::engine::tracked::Stale;
use crate::engine::{Facts, Features, View};
use crate::{Awaited, DownReason, PortName, SwitchPort, Tagging, Vif};

/// `None` if the switch has no such Neutron port.
pub(crate) fn bind<'a>(
    view: &View<'a>,
    features: &Features,
    name: &'a PortName,
) -> Option<BindResult<'a>> {
    let switch = view.switch_port(name)?;
    Some(
        find_segment(view, name, switch, switch.vif()?).and_then(|bound| {
            features
                .iter()
                .try_for_each(|it| it.check_binding(view, &bound))?;
            Ok(bound)
        }),
    )
}

/// A port needs its VLAN and its groups before it has an ofport, so that they are ready when it does.
pub(crate) fn note_demands(
    facts: &mut Facts,
    features: &mut Features,
    name: &PortName,

    stale: &mut Stale,
) {
    let view = View::new(facts, None);
    let result = bind(&view, features, name);
    let port = PortBinding { name, result };
    for feature in features {
        feature.demands(&view, &port, stale);
    }
    let (mut segment, mut groups, mut unknown_on) = (None, Vec::new(), None);
    match port.result {
        Some(Ok(bound)) => {
            segment = Some(SegmentDemand {
                id: bound.segment,
                network: bound.port.network,
                segment_type: bound.segment_type.clone(),
            });
            if let Some(policy) = bound.policy {
                groups.extend(policy.groups.iter().map(|&id| (id, policy.enforcer)));
            }
        }
        Some(Err(Unbound::Unknown(_))) => {
            unknown_on = view.switch_port(name).and_then(SwitchPort::inherited_vlan);
        }
        Some(Err(Unbound::Refused(_))) | None => {}
    }
    facts.vlans.set_demand(name, segment);
    facts.groups.set_used(name, groups, stale);
    for vlan in facts
        .unknown_ports
        .set(name, unknown_on.map(|vlan| (vlan, ())), stale)
    {
        facts.vlans.quarantine(vlan);
    }
}

fn find_segment<'a>(
    view: &View<'a>,
    name: &'a PortName,
    switch: &'a SwitchPort,
    vif: &'a Vif,
) -> BindResult<'a> {
    use Unbound::Refused;

    let id = vif.id.ok_or(Refused(DownReason::BadId))?;
    let port = require(
        view.get::<Port>(id),
        Awaited::Port,
        DownReason::UnknownToServer,
    )?;
    if view.is_from_saved_facts(id) && vif.attached_mac != Some(port.mac) {
        return Err(Unbound::Unknown(Awaited::Port));
    }
    let bound_segment = port.segment(view.host());
    // While the server binds a port anew, as twice in each live migration, an open one keeps its segment.
    let kept = (vif.record.as_ref())
        .filter(|record| switch.tagging == Tagging::Access(record.vlan))
        .filter(|record| port.is_being_bound() && record.network == port.network);
    if bound_segment.is_none() && !port.is_being_bound() {
        return Err(Refused(DownReason::Unbound));
    }
    check_host(port, view.host()).map_err(Refused)?;
    if !port.admin_state_up {
        return Err(Refused(DownReason::AdminDown));
    }

    // A changed segmentation id is pushed with the network, and not with its ports.
    let network = view.get::<Network>(port.network);
    let network = require(
        network,
        Awaited::Network(port.network),
        DownReason::NetworkGone(port.network),
    )?;
    let is_the_ports = |segment: &&Segment| match kept {
        Some(record) => segment.segment_type.as_ref() == Ok(&record.segment_type),
        None => bound_segment.is_some_and(|bound| bound.id == segment.id),
    };
    let segment = network.segments.iter().find(is_the_ports);
    let segment = segment
        .or(bound_segment)
        .ok_or(Refused(DownReason::Unbound))?;
    let segment_type = segment
        .segment_type
        .as_ref()
        .map_err(|reason| Refused(DownReason::Invalid(reason.as_str().into())))?;

    let config = view.config();
    match segment_type {
        SegmentType::Provider { physnet, .. } if config.bridge_of_physnet(physnet).is_none() => {
            Err(Refused(DownReason::Unmapped(physnet.clone())))
        }
        SegmentType::Tunnel { kind, .. }
            if !config.tunnels.iter().any(|it| it.types.contains(kind)) =>
        {
            Err(Refused(DownReason::TunnelTypeOff(*kind)))
        }
        _ => Ok(BoundPort {
            name,
            switch,
            vif,
            port,
            segment: segment.id,
            segment_type,
            policy: policy::of_port(view, name, port)?,
            last_opened: view.last_opened(name),
        }),
    }
}

fn require<T>(known: &Known<T>, unknown: Awaited, absent: DownReason) -> Result<&T, Unbound> {
    match known {
        Known::Unknown => Err(Unbound::Unknown(unknown)),
        Known::Absent => Err(Unbound::Refused(absent)),
        Known::Invalid(reason) => Err(Unbound::Refused(DownReason::Invalid(reason.clone()))),
        Known::Is(value) => Ok(value),
    }
}

/// Only guests' ports are held to their host: router ports are plugged on several.
pub(crate) fn check_host(port: &Port, host: &str) -> Result<(), DownReason> {
    if !port.device_owner.is_compute() {
        return Ok(());
    }
    match port.active_binding() {
        Some(active) if active.host != host && !port.is_migrating_to(host) => {
            Err(DownReason::BoundElsewhere(active.host.clone()))
        }
        _ if port.concerns(host) => Ok(()),
        _ => Err(DownReason::Unbound),
    }
}
