//! The bridges, their fixed flows, and the patch ports between them.

use openflow::{Action, Flow, Match, OfPort};

use super::{firewall, hybrid, provider, tunnels};
use crate::names::{self, Link};
use crate::pipeline::integration::{
    BANDWIDTH, CANARY, ENTRY, LOCAL_EGRESS, NEIGHBOUR_CHECK, PACKET_RATE, SWITCHING,
};
use crate::pipeline::{DEAD_VLAN, default_drop, default_goto, drop, from_port, physical, priority};
use crate::view::View;
use crate::{BridgeId, BridgeRow, OwnerPlan, PortName, Role, Row, SwitchPort};

const DEFAULT_TUNNEL_LINK: (&str, &str) = ("patch-tun", "patch-int");

pub(super) fn plan(view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
    let Some(name) = view.config().bridge_name(bridge) else {
        return;
    };
    let row = BridgeRow {
        id: bridge,
        iptables_cleaned: hybrid::iptables_cleaned(view, bridge),
    };
    plan.rows.push((name.into(), Row::Bridge(row)));
    if let Some(Link { near, far }) = names::link(view.config(), bridge) {
        let is_veth = view.config().veth_pair(bridge).is_some();
        let end = |bridge, peer| match is_veth {
            true => Row::Veth { bridge, peer },
            false => Row::Patch { bridge, peer },
        };
        plan.rows
            .push((near.clone(), end(BridgeId::Integration, far.clone())));
        plan.rows.push((far, end(bridge, near)));
    }

    let (near, far) = view.link_ofports(bridge);
    match bridge {
        BridgeId::Integration => {
            plan.add(bridge, integration_defaults());
            if firewall::is_on(view) {
                let config = view.config();
                plan.add(
                    bridge,
                    firewall::fixed_flows(&config.firewall, config.datapath_type),
                );
            }
        }
        BridgeId::Tunnel => plan.add(bridge, tunnels::defaults(view, far)),
        BridgeId::Physical(_) => {
            plan.add(
                bridge,
                [switch_normally(physical::ENTRY, priority::DEFAULT)],
            );
            plan.add(
                bridge,
                far.map(|patch| drop_untranslated(provider::outbound_table(view), patch)),
            );
            plan.add(
                BridgeId::Integration,
                near.map(|patch| drop_untranslated(ENTRY, patch)),
            );
        }
    }
}

/// A link that an earlier configuration made leads to a bridge that nobody manages, and that still
/// translates local VLANs for their last networks. Either agent makes it again if it is needed.
pub(super) fn remove_abandoned_link(
    view: &View<'_>,
    name: &PortName,
    port: &SwitchPort,
    plan: &mut OwnerPlan,
) {
    let Role::Patch { peer } = &port.role else {
        return;
    };
    let config = view.config();
    let made_by_an_agent = (name.starts_with(names::INTEGRATION_PREFIX)
        && peer.starts_with(names::PHYSICAL_PREFIX))
        || (&**name, peer.as_str()) == DEFAULT_TUNNEL_LINK;
    let in_use = config
        .bridges()
        .filter_map(|(id, _)| names::link(config, id))
        .any(|link| link.near == *name);
    if port.bridge == BridgeId::Integration && made_by_an_agent && !in_use {
        plan.add(
            BridgeId::Integration,
            port.ofport
                .valid()
                .map(|patch| drop_untranslated(ENTRY, patch)),
        );
        plan.rows.push((name.clone(), Row::Absent));
    }
}

fn integration_defaults() -> [Flow; 8] {
    [
        drop(ENTRY, priority::DEAD_VLAN, Match::any().vlan(DEAD_VLAN)),
        default_goto(ENTRY, PACKET_RATE),
        default_drop(CANARY),
        default_drop(NEIGHBOUR_CHECK),
        // The stock agent's MAC check ends here, and its flows stay until a takeover replaces them.
        default_goto(LOCAL_EGRESS, PACKET_RATE),
        default_goto(PACKET_RATE, BANDWIDTH),
        default_goto(BANDWIDTH, SWITCHING),
        switch_normally(SWITCHING, priority::PLAIN),
    ]
}

fn switch_normally(table: u8, priority: u16) -> Flow {
    Flow::new(
        table,
        priority,
        Match::any(),
        [Action::Output(OfPort::NORMAL)],
    )
}

fn drop_untranslated(table: u8, patch: OfPort) -> Flow {
    drop(table, priority::UNTRANSLATED, from_port(patch))
}
