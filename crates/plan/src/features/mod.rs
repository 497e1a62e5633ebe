//! One module a feature. Each adds to the plan of one owner, from the facts that it reads.

mod ancillary;
mod bridges;
pub(crate) mod extensions;
pub(crate) mod firewall;
pub(crate) mod hybrid;
mod l2population;
mod port_security;
mod ports;
mod provider;
pub(crate) mod routing;
mod snooping;
mod trunks;
mod tunnels;

use neutron::Carrier;

pub use self::extensions::Extension;
use self::firewall::switching::Switched;
pub use self::hybrid::is_hybrid_plug;
pub use self::snooping::is_snooped;
use crate::pipeline::priority;
use crate::view::View;
use crate::{BridgeId, Enforcer, LocalVlan, Owner, OwnerPlan, policy};

pub(crate) fn plan(view: &View<'_>, owner: &Owner) -> OwnerPlan {
    let mut plan = OwnerPlan::default();
    match owner {
        Owner::Bridge(bridge) => {
            bridges::plan(view, *bridge, &mut plan);
            extensions::plan_bridge(view, *bridge, &mut plan);
            snooping::plan_bridge(view, *bridge, &mut plan);
            if routing::is_on(view) {
                routing::plan_bridge(view, *bridge, &mut plan);
            }
            if *bridge == BridgeId::Integration && hybrid::is_on(view) {
                hybrid::plan_integration_bridge(&mut plan);
            }
        }
        Owner::Port(name) if view.own_ancillary_port(name).is_some() => {
            ancillary::plan(view, name, &mut plan)
        }
        Owner::Port(name) => ports::plan(view, name, &mut plan),
        Owner::Trunk(name) => trunks::plan(view, name, &mut plan),
        Owner::Network(vlan) => plan_network(view, *vlan, &mut plan),
        Owner::Rules(group) => {
            if view.enforces(Enforcer::Iptables, *group) {
                plan.netfilter = hybrid::group_pieces(view, *group);
            }
        }
        Owner::Rule(group, id) => {
            plan.add(
                BridgeId::Integration,
                firewall::rule_flows(view, *group, *id),
            );
            let refusal = view.own_rejection(owner).filter(|_| !plan.is_empty());
            plan.warnings
                .extend(refusal.map(|reason| policy::left_out(*id, reason)));
        }
        Owner::Set(set) => plan.add(BridgeId::Integration, firewall::set_flows(view, *set)),
        Owner::Member(set, member) => {
            let flows = firewall::member_flows(view, *set, *member);
            plan.add(BridgeId::Integration, flows);
            if view.admits_own_member(Enforcer::Iptables, *set, *member) {
                plan.netfilter = hybrid::member_pieces(view, *set, *member);
            }
        }
        Owner::Multicast(vlan, group) => {
            let flow = snooping::group_flow(view, *vlan, *group, &mut plan);
            plan.add(BridgeId::Integration, flow);
        }
        Owner::Host(mac) => routing::plan_host(view, *mac, &mut plan),
        Owner::Peer(peer) => tunnels::plan_peer(view, *peer, &mut plan),
        Owner::Station(vlan, mac) => {
            plan.add(BridgeId::Tunnel, l2population::unicast(view, *vlan, *mac))
        }
        Owner::Neighbour(vlan, address) => {
            plan.add(
                BridgeId::Tunnel,
                l2population::arp_reply(view, *vlan, *address),
            );
        }
    }
    if let Owner::Rules(group) = owner {
        plan.warnings = policy::rules_left_out(view, *group);
    } else if let Some(id) = plan.status.as_ref().and_then(|status| status.id) {
        plan.warnings.extend(policy::pairs_left_out(view, id));
    }
    if view.own_rejection(owner).is_some() {
        // A port is silenced before its dead tag lands, unless the switch refuses that flow too.
        let may_silence = matches!(owner, Owner::Port(_)) && !view.is_rejected_again(owner);
        plan.flows
            .retain(|(_, flow)| may_silence && flow.key.priority == priority::CLOSED_PORT);
    }
    plan
}

fn plan_network(view: &View<'_>, vlan: LocalVlan, plan: &mut OwnerPlan) {
    let Some(assignment) = view.own_assignment(vlan) else {
        return;
    };
    if let Some(network) = Switched::of(view, assignment) {
        network.plan(plan);
    }
    snooping::plan_network(view, vlan, plan);
    match &assignment.record.carrier {
        Carrier::Local => {}
        Carrier::Provider {
            physnet,
            vlan: outer,
        } => provider::plan_network(view, vlan, physnet, *outer, plan),
        Carrier::Tunnel { kind, key } => tunnels::plan_network(view, assignment, *kind, *key, plan),
    }
}
