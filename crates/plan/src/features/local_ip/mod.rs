//! The `local_ip` extension: an address that a port serves to the guests of its own host.
//!
//! A packet for it gets the port's MAC ahead of the meters, and the port's address between the two
//! ends' filters. So the caller's rules see the address that it called, as they would if the address's
//! real owner answered, and the port's rules see the caller.

mod learning;
mod served;
mod steps;

use std::net::IpAddr;

use model::{Known, LocalIps, SegmentId};
use sha1::{Digest, Sha1};

use self::served::Served;
use self::steps::Step;
use crate::Extension;
use crate::features::firewall::native::switching::Stage;
use crate::features::prelude::*;
use crate::pipeline::integration::*;

const NAME: Extension = Extension("local_ip");

#[derive(Default)]
pub(super) struct LocalIp {
    /// The segments on which a port here has associations.
    served: Demands<SegmentId>,
    /// Those on which an earlier agent may have left some, that the server has yet to tell of.
    unknown: Demands<SegmentId>,
}

impl Feature for LocalIp {
    fn name() -> Option<&'static str> {
        Some(NAME.name())
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        let is_ours = match found.table {
            LOCAL_EGRESS | LOCAL_IP => true,
            ENTRY => found.actions == [LOCAL_EGRESS.jump()],
            SWITCHING | EGRESS_SWITCHING => found.actions.last() == Some(&LOCAL_IP.resubmit()),
            _ => false,
        };
        match found.matches.get_in_port() {
            _ if !is_ours => None,
            Some(ofport) => Some(HoldScope::ExtensionPort(NAME, ofport)),
            None => Some(HoldScope::ExtensionVlan(NAME, found.labelled_vlan()?)),
        }
    }

    fn demands(&mut self, view: &View<'_>, port: &PortBinding<'_>, stale: &mut Stale) {
        let (mut served, mut unknown) = (None, None);
        if let Some(Ok(bound)) = &port.result {
            let demand = Some((bound.segment, ()));
            match view.get::<LocalIps>(bound.port.id) {
                Known::Is(_) => served = demand,
                Known::Unknown if bound.switch.inherited_vlan().is_some() => unknown = demand,
                _ => {}
            }
        }
        self.served.set(port.name, served, stale);
        self.unknown.set(port.name, unknown, stale);
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration {
            plan.br_int(steps::fixed_flows(view.config()));
        }
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        // Read in every phase, since the port's demands follow it.
        let Some(associations) = port.vif.id.map(|id| view.get::<LocalIps>(id)) else {
            return;
        };
        let is_unknown =
            matches!(port.phase, PortPhase::Held(_)) || *associations == Known::Unknown;
        if is_unknown
            && !port.phase.is_closed()
            && let Some(vlan) = port.switch.inherited_vlan()
        {
            plan.holds.push(HoldScope::ExtensionVlan(NAME, vlan));
        }
        let may_be_served = port.open().is_some_and(|open| {
            view.has_unknown_port(open.record.vlan)
                || view.is_demanded(&self.unknown, open.bound.segment)
        });
        if (may_be_served || port.keeps_flows)
            && let Some(ofport) = port.switch.ofport.valid()
        {
            plan.holds.push(HoldScope::ExtensionPort(NAME, ofport));
        }

        let Some(open) = port.open() else {
            return;
        };
        let takes_part =
            open.bound.port.device_owner.is_compute() || associations.value().is_some();
        if takes_part && view.is_demanded(&self.served, open.bound.segment) {
            plan.br_int(ways_in(view.config(), open));
            plan.br_int(learning::flows(open));
        }
        match associations {
            Known::Is(associations) => serve(view, open, associations, plan),
            Known::Invalid(reason) => {
                (plan.warnings).push(format!("its local IPs are left out: {reason}"))
            }
            Known::Unknown | Known::Absent => {}
        }
    }
}

/// A firewall of flows has the network's conntrack zone, where no connection may be translated.
fn is_stateless(config: &Config, port: &AdmittedPort<'_>) -> bool {
    config.static_nat || port.bound.policy_in(Enforcer::Flows).is_some()
}

/// Stands for the port's project in a register. Nobody chooses a project's id, so none can aim at another's.
fn project_label(port: &AdmittedPort<'_>) -> u32 {
    let digest = Sha1::digest(port.bound.port.labels.project.as_bytes());
    u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]])
}

/// Takes what a port sends through the table: to be steered, and later to be translated.
fn ways_in(config: &Config, port: &AdmittedPort<'_>) -> [Flow; 3] {
    let (sent, tag) = (|| from_port(port.ofport), port.record.vlan.tag());
    let project = || LOCAL_IP_REGISTER.set(project_label(port));
    let steer = [
        project(),
        VLAN_REGISTER.set(tag.into()),
        Step::Steer.set(),
        LOCAL_IP.resubmit(),
        Step::Unseen.set(),
        VLAN_REGISTER.set(0),
        PACKET_RATE.jump(),
    ];
    let first = if is_stateless(config, port) {
        Step::Stateless
    } else {
        Step::Tracked
    };
    let unseen = Step::Unseen.matching(sent().untagged());
    let translate = if steps::switching_table(config) == EGRESS_SWITCHING {
        let arrived = Stage::Arrived.matching(unseen);
        let actions = [project()].into_iter().chain(first.enter());
        EGRESS_SWITCHING.flow(priority::TRANSLATE, arrived, actions)
    } else {
        // A flow that set the whole register here would pass for a firewall's.
        let label = Action::Load {
            value: tag.into(),
            dst: VLAN_REGISTER.bits(0, 16),
        };
        let actions = [label, project()].into_iter().chain(first.enter());
        SWITCHING.flow(priority::TRANSLATE_WITHOUT_FIREWALL, unseen, actions)
    };
    [
        ENTRY.goto(priority::TO_LOCAL_EGRESS, sent(), LOCAL_EGRESS),
        LOCAL_EGRESS.flow(priority::STEER, sent().untagged(), steer),
        translate,
    ]
}

fn serve(view: &View<'_>, port: &AdmittedPort<'_>, all: &LocalIps, plan: &mut OwnerPlan) {
    let bound = &port.bound;
    // Both ends of a migration have the port, and only one has the guest.
    if (bound.port.active_binding()).is_none_or(|it| it.host != view.host()) {
        return;
    }
    for &model::LocalIp {
        address,
        network,
        fixed_ip,
    } in &all.0
    {
        let reason = match (address, fixed_ip) {
            _ if !bound.port.fixed_ips.contains(&fixed_ip) => {
                format!("the port no longer has {fixed_ip}")
            }
            (IpAddr::V4(address), IpAddr::V4(fixed_ip)) => {
                let served = Served {
                    config: view.config(),
                    port,
                    address,
                    fixed_ip,
                    is_from_network: network == Some(bound.port.network),
                };
                plan.br_int(served.flows());
                continue;
            }
            _ => "only IPv4 is translated".into(),
        };
        (plan.warnings).push(format!("local IP {address} is left out: {reason}"));
    }
}
