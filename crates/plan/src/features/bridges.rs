//! The integration bridge's fixed flows, and the patch ports between the bridges.

use model::DropReason;

use crate::features::prelude::*;
use crate::names::{self, PatchPair};
use crate::pipeline::integration::*;
use crate::{HostItem, OfportState, PortRole, SwitchPort};

const DEFAULT_TUNNEL_LINK: (&str, &str) = ("patch-tun", "patch-int");

#[derive(Default)]
pub(super) struct Bridges;

impl Feature for Bridges {
    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        (found.table == CANARY).then_some(HoldScope::Never)
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        let Some(PatchPair { near, far }) = names::patch_pair(view.config(), bridge) else {
            return plan.add(bridge, integration_defaults());
        };
        plan.holds.extend(view.link_holds(bridge, None));
        let veth_mtu = view.config().veth_mtu_to(bridge);
        plan.host
            .extend(veth_mtu.and_then(|mtu| veth(view, &near, &far, mtu)));
        for (name, bridge, peer) in [
            (near.clone(), BridgeId::Integration, far.clone()),
            (far, bridge, near),
        ] {
            let row = if veth_mtu.is_some() {
                Row::Veth { bridge, peer }
            } else {
                Row::Patch { bridge, peer }
            };
            plan.rows.push((name, row));
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        if let Owner::Port(name) = owner
            && let Some(port) = view.switch_port(name)
            && is_abandoned_link(view.config(), name, port)
        {
            let drop = |patch| ENTRY.drop(priority::UNTRANSLATED, from_port(patch));
            plan.br_int(port.ofport.valid().map(drop));
            plan.rows.push((name.clone(), Row::Absent));
        }
    }
}

/// A pair is made only once the switch has both ends' ports and has found neither device, so that it
/// carries no frame before its ends are on the dead VLAN.
fn veth(view: &View<'_>, near: &PortName, far: &PortName, mtu: u32) -> Option<HostItem> {
    let (near_port, far_port) = (view.switch_port(near)?, view.switch_port(far)?);
    let may_create = match (near_port.ofport, far_port.ofport) {
        _ if matches!(far_port.role, PortRole::Patch { .. }) => return None,
        (OfportState::Failed, OfportState::Failed) => true,
        (OfportState::Valid(_), OfportState::Valid(_)) => false,
        _ => return None,
    };
    let ends = [near.to_string(), far.to_string()];
    Some(HostItem::Veth {
        ends,
        mtu,
        may_create,
    })
}

/// A link that an earlier configuration made leads to a bridge that nobody manages, and that still
/// translates local VLANs for their last networks. Either agent makes it again if it is needed.
fn is_abandoned_link(config: &Config, name: &PortName, port: &SwitchPort) -> bool {
    let PortRole::Patch { peer } = &port.role else {
        return false;
    };
    let (near, far) = &config.tunnel_link;
    let made_by_an_agent = (name.starts_with(names::INTEGRATION_PREFIX)
        && peer.starts_with(names::PHYSICAL_PREFIX))
        || [DEFAULT_TUNNEL_LINK, (near, far)].contains(&(name, peer));
    let in_use = config
        .bridges()
        .filter_map(|(id, _)| names::patch_pair(config, id))
        .any(|link| link.near == *name);
    port.bridge == BridgeId::Integration && made_by_an_agent && !in_use
}

fn integration_defaults() -> [Flow; 10] {
    [
        ENTRY.drop(priority::DEAD_VLAN, Match::any().vlan(DEAD_VLAN)),
        ENTRY.drop(priority::STRAY_PATH_PROBE, watch::path_probes()),
        ENTRY.default_goto(PACKET_RATE),
        CANARY.default_drop(),
        NEIGHBOUR_CHECK.refuse_sender(priority::DEFAULT, Match::any(), DropReason::SpoofedSource),
        DROPPED.default_drop(),
        // The stock agent's MAC check ends here, and its flows stay until a takeover replaces them.
        LOCAL_EGRESS.default_goto(PACKET_RATE),
        PACKET_RATE.default_goto(BANDWIDTH),
        BANDWIDTH.default_goto(SWITCHING),
        SWITCHING.flow(
            priority::PLAIN,
            Match::any(),
            [Action::Output(OfPort::NORMAL)],
        ),
    ]
}
