//! Flat and VLAN networks: a local VLAN becomes the provider's on the way out, and back on the way in.

use model::SegmentType;

use crate::features::prelude::*;

#[derive(Default)]
pub(super) struct Provider;

impl Feature for Provider {
    /// The port that these match is the uplink's.
    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        match found.table {
            integration::ENTRY => found.set_vlan().map(HoldScope::Vlan),
            _ => None,
        }
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        let BridgeId::Physical(_) = bridge else {
            return;
        };
        let normal = [Action::Output(OfPort::NORMAL)];
        plan.add(
            bridge,
            [physical::ENTRY.flow(priority::DEFAULT, Match::any(), normal)],
        );
        let (near, far) = view.link_ofports(bridge);
        let untranslated =
            |table: Table| move |patch| table.drop(priority::UNTRANSLATED, from_port(patch));
        plan.add(bridge, far.map(untranslated(outbound_table(view))));
        plan.br_int(near.map(untranslated(integration::ENTRY)));
    }

    fn plan_network(&self, view: &View<'_>, network: &Assignment, plan: &mut OwnerPlan) {
        if let SegmentType::Provider {
            ref physnet,
            vlan: outer,
        } = network.record.segment_type
            && let Some(bridge) = view.config().bridge_of_physnet(physnet)
        {
            let (vlan, table) = (network.record.vlan, outbound_table(view));
            let (near, far) = view.link_ofports(bridge);
            plan.br_int(near.map(|patch| inbound(patch, vlan, outer)));
            plan.add(bridge, far.map(|patch| outbound(table, patch, vlan, outer)));
        }
    }
}

/// Where a physical bridge translates local VLANs, and drops those that are not its own.
fn outbound_table(view: &View<'_>) -> Table {
    if view.config().distributed_routing {
        physical::OUTBOUND
    } else {
        physical::ENTRY
    }
}

fn inbound(patch: OfPort, vlan: LocalVlan, outer: Option<u16>) -> Flow {
    let (matches, push) = match outer {
        Some(outer) => (from_port(patch).vlan(outer), None),
        None => (from_port(patch).untagged(), Some(Action::PushVlan)),
    };
    let actions = [
        Action::set_vlan(vlan.tag()),
        integration::PACKET_RATE.jump(),
    ];
    integration::ENTRY.flow(
        priority::TO_LOCAL_VLAN,
        matches,
        push.into_iter().chain(actions),
    )
}

fn outbound(table: Table, patch: OfPort, vlan: LocalVlan, outer: Option<u16>) -> Flow {
    let actions = [
        outer.map_or(Action::PopVlan, Action::set_vlan),
        Action::Output(OfPort::NORMAL),
    ];
    table.flow(
        priority::TO_PROVIDER_VLAN,
        from_port(patch).vlan(vlan.tag()),
        actions,
    )
}
