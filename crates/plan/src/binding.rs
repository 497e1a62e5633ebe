//! Whether the server's data lets a plugged port join a network, and which.

use neutron::{Binding, Carrier, Known, Port, Segment, SegmentId, VifType};

use crate::features::extensions;
use crate::features::routing;
use crate::policy::{self, Enforcer, Policy};
use crate::view::View;
use crate::{Awaited, Closure, Tagging, Vif};

pub(crate) enum Verdict<'a> {
    Unknown(Awaited),
    Refused(Closure),
    Bound(Bound<'a>),
}

pub(crate) struct Bound<'a> {
    pub port: &'a Port,
    pub segment: SegmentId,
    pub carrier: &'a Carrier,
    /// `None` if no security group applies.
    pub policy: Option<Policy<'a>>,
}

impl<'a> Bound<'a> {
    /// The port's policy, if `enforcer` is what filters it.
    pub fn policy_in(&self, enforcer: Enforcer) -> Option<&Policy<'a>> {
        self.policy.as_ref().filter(|it| it.enforcer == enforcer)
    }
}

pub(crate) fn judge<'a>(view: &View<'a>, name: &str, vif: &Vif, tagging: Tagging) -> Verdict<'a> {
    bind(view, name, vif, tagging).map_or_else(|verdict| verdict, Verdict::Bound)
}

fn bind<'a>(
    view: &View<'a>,
    name: &str,
    vif: &Vif,
    tagging: Tagging,
) -> Result<Bound<'a>, Verdict<'a>> {
    use Verdict::Refused;

    let id = vif.id.ok_or(Refused(Closure::BadId))?;
    let port = require(view.port(id), Awaited::Port, Closure::UnknownToServer)?;
    if view.is_remembered(id) && vif.attached_mac != Some(port.mac) {
        return Err(Verdict::Unknown(Awaited::Port));
    }
    let bound_segment = port.segment(view.host());
    // While the server binds a port anew, as twice in each live migration, an open one keeps its segment.
    let kept = (vif.record.as_ref())
        .filter(|record| tagging == Tagging::Access(record.vlan))
        .filter(|record| port.is_being_bound() && record.network == port.network);
    if bound_segment.is_none() && !port.is_being_bound() {
        return Err(Refused(Closure::Unbound));
    }
    check_host(port, view.host()).map_err(Refused)?;
    if !port.admin_state_up {
        return Err(Refused(Closure::AdminDown));
    }

    // A changed segmentation id is pushed with the network, and not with its ports.
    let network = view.network(port.network);
    let network = require(
        network,
        Awaited::Network(port.network),
        Closure::NetworkGone(port.network),
    )?;
    let is_the_ports = |segment: &&Segment| match kept {
        Some(record) => segment.carrier.as_ref() == Ok(&record.carrier),
        None => bound_segment.is_some_and(|bound| bound.id == segment.id),
    };
    let segment = network.segments.iter().find(is_the_ports);
    let segment = segment.or(bound_segment).ok_or(Refused(Closure::Unbound))?;
    let carrier = segment
        .carrier
        .as_ref()
        .map_err(|reason| Refused(Closure::Invalid(reason.as_str().into())))?;

    let config = view.config();
    match carrier {
        Carrier::Provider { physnet, .. } if config.bridge_of_physnet(physnet).is_none() => {
            Err(Refused(Closure::Unmapped(physnet.clone())))
        }
        Carrier::Tunnel { kind, .. }
            if !config
                .tunnels
                .iter()
                .any(|tunnels| tunnels.types.contains(kind)) =>
        {
            Err(Refused(Closure::TunnelTypeOff(*kind)))
        }
        _ if routing::is_router(config, port) && view.own_mac().is_none() => {
            Err(Verdict::Unknown(Awaited::HostMac))
        }
        _ => extensions::judge(view, port).and(Ok(Bound {
            port,
            segment: segment.id,
            carrier,
            policy: policy::of_port(view, name, port)?,
        })),
    }
}

fn require<'a, T>(
    known: &'a Known<T>,
    unknown: Awaited,
    absent: Closure,
) -> Result<&'a T, Verdict<'a>> {
    match known {
        Known::Unknown => Err(Verdict::Unknown(unknown)),
        Known::Absent => Err(Verdict::Refused(absent)),
        Known::Invalid(reason) => Err(Verdict::Refused(Closure::Invalid(reason.clone()))),
        Known::Is(value) => Ok(value),
    }
}

/// Only guests' ports are held to their host: router ports are plugged on several.
pub(crate) fn check_host(port: &Port, host: &str) -> Result<(), Closure> {
    if !port.is_compute() {
        return Ok(());
    }
    match port.active_binding() {
        // A migration's target is wired while its binding is still inactive. The source's binding
        // is inactive too once the guest has left, but the activation has undone it.
        Some(active) if active.host != host => {
            let is_ready =
                |binding: &Binding| binding.host == host && binding.vif_type != VifType::Unbound;
            if active.migrating_to.as_deref() == Some(host) || port.bindings.iter().any(is_ready) {
                Ok(())
            } else {
                Err(Closure::BoundElsewhere(active.host.clone()))
            }
        }
        _ if port.concerns(host) => Ok(()),
        _ => Err(Closure::Unbound),
    }
}
