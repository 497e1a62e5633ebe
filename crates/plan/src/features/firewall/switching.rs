//! Into and out of the firewall. Filtered frames bypass MAC learning, so NORMAL would flood them:
//! unicast is switched by flows instead.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::IpNet;
use neutron::{MacAddr, Port};
use openflow::{Action, CtState, Flow, Match, OfPort};

use super::{FAMILIES, REASSEMBLY_ZONE, ip, new_connection, of_port};
use crate::features::routing;
use crate::pipeline::integration::{
    EGRESS_BASE, EGRESS_SWITCHING, INGRESS_BASE, NORMAL_OUTPUT, SWITCHING,
};
use crate::pipeline::{GROUP_BIT, PORT_REGISTER, VLAN_REGISTER, from_port, goto, priority};
use crate::state::Assignment;
use crate::view::View;
use crate::{FirewallConfig, FirewallDriver, LocalVlan};

/// Ports that an HA router has on each of its hosts. Only MAC learning knows which one is live.
const ROAMING_OWNERS: [&str; 4] = [
    "network:ha_router_replicated_interface",
    "network:router_ha_interface",
    "network:router_gateway",
    "network:router_centralized_snat",
];

/// Whether unicast for unknown MACs must reach the port, because it may be a bridge itself.
pub(crate) fn is_promiscuous(config: &FirewallConfig, port: &Port) -> bool {
    let floods = config.enforcer() == FirewallDriver::Native && !config.explicitly_egress_direct;
    floods && !port.port_security && !port.is_trusted()
}

fn on_vlan(vlan: LocalVlan) -> Match {
    Match::any().reg(VLAN_REGISTER, vlan.tag().into())
}

/// A packet can arrive with the conntrack state of another zone, as from a Linux bridge.
fn label(ofport: OfPort, vlan: LocalVlan) -> [Action; 3] {
    [
        Action::CtClear,
        Action::set_reg(VLAN_REGISTER, vlan.tag().into()),
        Action::set_reg(PORT_REGISTER, ofport.0),
    ]
}

fn entry(ofport: OfPort, vlan: LocalVlan, next: u8) -> Flow {
    Flow::new(
        SWITCHING,
        priority::FROM_PORT,
        from_port(ofport),
        label(ofport, vlan)
            .into_iter()
            .chain([Action::GotoTable(next)]),
    )
}

pub(super) fn fixed_flows() -> impl Iterator<Item = Flow> {
    let again = || Action::Resubmit(EGRESS_SWITCHING);
    // A connection to a local filtered port is committed only once that port has accepted it too.
    let leaving = FAMILIES.map(|family| {
        Flow::new(
            EGRESS_SWITCHING,
            priority::COMMIT,
            new_connection(ip(family)),
            [super::verdicts::commit_switched(), again()],
        )
    });
    let reassembled = Match::any()
        .ct_state(CtState::TRACKED, CtState::NONE)
        .ct_zone(REASSEMBLY_ZONE);
    leaving.into_iter().chain([
        Flow::new(
            EGRESS_SWITCHING,
            priority::REASSEMBLED,
            reassembled,
            [Action::CtClear, again()],
        ),
        goto(
            EGRESS_SWITCHING,
            priority::PLAIN,
            Match::any(),
            NORMAL_OUTPUT,
        ),
        Flow::new(
            NORMAL_OUTPUT,
            priority::PLAIN,
            Match::any(),
            [Action::Output(OfPort::NORMAL)],
        ),
    ])
}

pub(super) fn filtered_port(
    port: &Port,
    sources: &BTreeSet<(MacAddr, IpNet)>,
    ofport: OfPort,
    vlan: LocalVlan,
) -> Vec<Flow> {
    let mut flows = vec![entry(ofport, vlan, EGRESS_BASE)];
    // To the port's ingress filter, from an uplink and from a local port.
    let mut steer = |borrowed: bool, addressed: &dyn Fn(Match) -> Match| {
        let rank = u16::from(borrowed);
        let filter = Action::Resubmit(INGRESS_BASE);
        let from_uplink = [Action::PopVlan]
            .into_iter()
            .chain(label(ofport, vlan))
            .chain([filter.clone()]);
        flows.push(Flow::new(
            SWITCHING,
            priority::TO_PORT - rank,
            addressed(Match::any().vlan(vlan.tag())),
            from_uplink,
        ));
        let from_local = [Action::set_reg(PORT_REGISTER, ofport.0), filter];
        flows.push(Flow::new(
            EGRESS_SWITCHING,
            priority::TO_LOCAL_PORT - rank,
            addressed(on_vlan(vlan)),
            from_local,
        ));
    };
    // An address pair cannot take a MAC from the port that owns it, nor a group's from the network.
    let macs: BTreeSet<_> = sources
        .iter()
        .map(|&(mac, _)| mac)
        .filter(|mac| mac.is_unicast())
        .collect();
    for mac in macs {
        steer(mac != port.mac, &|matches| matches.eth_dst(mac));
    }
    // Multicast is not filtered, so a packet for the port alone must not pass as multicast.

    for address in sources
        .iter()
        .filter(|(mac, prefix)| mac.is_unicast() && is_one_host(*prefix))
        .map(|&(_, prefix)| prefix)
        .collect::<BTreeSet<_>>()
    {
        steer(false, &|matches| {
            matches.eth_dst_masked(GROUP_BIT, GROUP_BIT).ip_dst(address)
        });
    }
    flows
}

fn is_one_host(prefix: IpNet) -> bool {
    let address = prefix.addr();
    prefix.prefix_len() == prefix.max_prefix_len()
        && !address.is_multicast()
        && address != Ipv4Addr::BROADCAST
}

pub(super) fn unfiltered_port(
    view: &View<'_>,
    port: &Port,
    ofport: OfPort,
    vlan: LocalVlan,
) -> Vec<Flow> {
    let mut flows = vec![entry(ofport, vlan, EGRESS_SWITCHING)];
    // A migrating guest is plugged on two hosts as well.
    let is_settled = port
        .active_binding()
        .is_some_and(|binding| binding.host == view.host() && binding.migrating_to.is_none());
    // A distributed router is here for good, and NORMAL never learns where its addressees are.
    let routes = routing::is_router(view.config(), port);
    let roams = !routes && (!is_settled || ROAMING_OWNERS.contains(&port.device_owner.as_str()));
    let to_port = on_vlan(vlan).untagged().eth_dst(port.mac);
    let local_delivery = if roams {
        Action::GotoTable(NORMAL_OUTPUT)
    } else {
        Action::Output(ofport)
    };
    flows.push(Flow::new(
        EGRESS_SWITCHING,
        priority::TO_UNFILTERED_PORT,
        to_port,
        [local_delivery],
    ));
    flows.push(
        if routes || (view.config().firewall.explicitly_egress_direct && !roams) {
            let from_uplink = Match::any().vlan(vlan.tag()).eth_dst(port.mac);
            Flow::new(
                SWITCHING,
                priority::TO_PORT,
                from_uplink,
                [Action::PopVlan, Action::Output(ofport)],
            )
        } else {
            // The switch learns what is behind the port from what it sends.
            goto(
                EGRESS_SWITCHING,
                priority::FROM_UNFILTERED_PORT,
                of_port(ofport),
                NORMAL_OUTPUT,
            )
        },
    );
    flows
}

/// Unicast for no local port goes to the uplink, and to the ports that may hide its addressee.
pub(crate) fn network_flow(view: &View<'_>, assignment: &Assignment) -> Option<Flow> {
    let vlan = assignment.record.vlan;
    // Nothing is known of a held port, so what the switch has for it stays as it is.
    let promiscuous = view.own_promiscuous_ports(vlan)?;
    let uplink = view
        .config()
        .uplink(&assignment.record.carrier)
        .and_then(|bridge| view.link_ofports(bridge).0);
    let to_uplink = uplink.map(|patch| {
        [
            Action::PushVlan,
            Action::set_vlan(vlan.tag()),
            Action::Output(patch),
        ]
    });
    // A frame that a guest tagged is left to NORMAL, which drops it unless the tag is 0.
    let unicast = on_vlan(vlan)
        .untagged()
        .eth_dst_masked(MacAddr::nil(), GROUP_BIT);
    let actions = promiscuous
        .map(Action::Output)
        .chain(to_uplink.into_iter().flatten());
    Some(Flow::new(
        EGRESS_SWITCHING,
        priority::TO_UPLINK,
        unicast,
        actions,
    ))
}
