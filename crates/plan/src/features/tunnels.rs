//! Tunnel networks: the tunnel bridge's pipeline, the ports to other hosts, and flooding.

use std::collections::{BTreeMap, BTreeSet};

use neutron::{MacAddr, Peer, TunnelType};
use openflow::{Action, Field, Flow, Learn, LearnSource, LearnSpec, Match, OfPort, Subfield};

use super::routing;
use crate::pipeline::icmpv6::{NEIGHBOUR_ADVERTISEMENT, ROUTER_ADVERTISEMENT};
use crate::pipeline::tunnel::{self, ARP_RESPONDER, ENTRY, FLOOD, LEARN, OUTBOUND, UNICAST};
use crate::pipeline::{COOKIE, GROUP_BIT, default_drop, default_goto, from_port, goto, priority};
use crate::state::{Assignment, MeshProgress};
use crate::view::View;
use crate::{BridgeId, DatapathType, Dscp, OwnerPlan, Role, Row, Scope, TunnelConfig, names};

const STANDARD_VXLAN_PORT: u16 = 4789;
const LEARNED_LIFETIME_SECONDS: u16 = 300;

/// The tunnel bridge's fixed flows. `patch` leads to the integration bridge.
pub(super) fn defaults(view: &View<'_>, patch: Option<OfPort>) -> Vec<Flow> {
    let mut flows = vec![
        default_drop(ENTRY),
        goto(
            OUTBOUND,
            priority::DEFAULT,
            Match::any().eth_dst_masked(MacAddr::nil(), GROUP_BIT),
            UNICAST,
        ),
        goto(
            OUTBOUND,
            priority::DEFAULT,
            Match::any().eth_dst_masked(GROUP_BIT, GROUP_BIT),
            FLOOD,
        ),
        default_goto(UNICAST, FLOOD),
        default_drop(FLOOD),
    ];
    flows.extend(TunnelType::ALL.map(|kind| default_drop(tunnel::from(kind))));
    if view
        .config()
        .tunnels
        .iter()
        .any(|tunnels| tunnels.arp_responder)
    {
        flows.push(goto(
            OUTBOUND,
            priority::PLAIN,
            Match::any().arp().eth_dst(MacAddr::broadcast()),
            ARP_RESPONDER,
        ));
        flows.push(default_goto(ARP_RESPONDER, FLOOD));
    }
    if let Some(patch) = patch {
        let first = if routing::is_on(view) {
            tunnel::FROM_ROUTER
        } else {
            OUTBOUND
        };
        flows.push(goto(ENTRY, priority::PLAIN, from_port(patch), first));
        let learn = |priority, matches| {
            Flow::new(
                LEARN,
                priority,
                matches,
                [learn_way_back(), Action::Output(patch)],
            )
        };
        flows.push(learn(priority::PLAIN, Match::any()));
        // An address that fails over announces itself. With flows of their own, announcements miss
        // the datapath's cache of ordinary traffic, and so are learned from at once.
        let announcements = [
            Match::any().arp().exact(Field::ArpTha, (1 << 48) - 1),
            Match::any().icmpv6(ROUTER_ADVERTISEMENT),
            Match::any().icmpv6(NEIGHBOUR_ADVERTISEMENT),
        ];
        flows.extend(announcements.map(|matches| learn(priority::ANNOUNCEMENT, matches)));
    }
    flows
}

/// Frames to this sender, on this VLAN, go back untagged through the tunnel that it came by.
fn learn_way_back() -> Action {
    let field = |field| LearnSource::Field(Subfield::whole(field));
    let vlan_id = Subfield::bits(Field::VlanTci, 0, 12);
    Action::Learn(Box::new(Learn {
        table: UNICAST,
        priority: priority::LEARNED,
        idle_timeout: 0,
        hard_timeout: LEARNED_LIFETIME_SECONDS,
        cookie: COOKIE,
        flags: 0,
        limit: 0,
        specs: vec![
            LearnSpec::Match {
                src: LearnSource::Field(vlan_id),
                dst: vlan_id,
            },
            LearnSpec::Match {
                src: field(Field::EthSrc),
                dst: Subfield::whole(Field::EthDst),
            },
            LearnSpec::Load {
                src: LearnSource::Value(0),
                dst: Subfield::whole(Field::VlanTci),
            },
            LearnSpec::Load {
                src: field(Field::TunnelId),
                dst: Subfield::whole(Field::TunnelId),
            },
            LearnSpec::Output(Subfield::whole(Field::InPort)),
        ],
    }))
}

pub(super) fn plan_network(
    view: &View<'_>,
    assignment: &Assignment,
    kind: TunnelType,
    key: u32,
    plan: &mut OwnerPlan,
) {
    let vlan = assignment.record.vlan;
    let inbound = [
        Action::PushVlan,
        Action::set_vlan(vlan.tag()),
        Action::GotoTable(if routing::is_on(view) {
            tunnel::FROM_HOST
        } else {
            LEARN
        }),
    ];
    let keyed = Match::any().tunnel_id(key.into());
    plan.add(
        BridgeId::Tunnel,
        [Flow::new(
            tunnel::from(kind),
            priority::PLAIN,
            keyed,
            inbound,
        )],
    );

    let outputs = match view.own_fdb().table(vlan) {
        None => view.mesh_ofports(kind),
        Some(table) => {
            let mut outputs: BTreeSet<_> = table
                .floods()
                .filter_map(|peer| view.tunnel_ofport(peer))
                .collect();
            if assignment.inherited && !table.complete {
                plan.holds.push(Scope::Remote(vlan));
                outputs.extend(
                    view.inherited_floods()
                        .and_then(|floods| floods.get(&vlan))
                        .into_iter()
                        .flatten(),
                );
            }
            outputs
        }
    };
    if !outputs.is_empty() {
        let flood = Flow::new(
            FLOOD,
            priority::PLAIN,
            Match::any().vlan(vlan.tag()),
            send(key, outputs),
        );
        plan.add(BridgeId::Tunnel, [flood]);
    }
}

/// Between hosts a frame is untagged, and the key says which network it is on.
pub(super) fn send(
    key: u32,
    tunnels: impl IntoIterator<Item = OfPort>,
) -> impl Iterator<Item = Action> {
    [Action::PopVlan, Action::set_tunnel(key.into())]
        .into_iter()
        .chain(tunnels.into_iter().map(Action::Output))
}

pub(super) fn plan_peer(view: &View<'_>, peer: Peer, plan: &mut OwnerPlan) {
    let Some(config) = &view.config().tunnels else {
        return;
    };
    let mut ports = view.tunnel_ports(peer).into_iter().peekable();
    let ofport = ports.peek().and_then(|(_, port)| port.ofport.valid());
    let may_be_in_use = |ofport| {
        let flooded_to = |floods: &BTreeMap<_, BTreeSet<_>>| {
            floods.values().any(|flood| flood.contains(&ofport))
        };
        view.mesh_progress(peer.kind) == MeshProgress::Unknown
            || view.inherited_floods().is_none_or(flooded_to)
    };

    if view.is_own_peer_wanted(peer) || (config.reaches(peer) && ofport.is_some_and(may_be_in_use))
    {
        // A port that exists keeps its name and spelling: releases differ in how they name IPv6 tunnels.
        let (name, remote_ip) = match ports.next().map(|(name, port)| (name, &port.role)) {
            Some((name, Role::Tunnel { remote_ip, .. })) => (name.clone(), remote_ip.clone()),
            _ => (names::tunnel(peer), peer.address.to_string()),
        };
        let row = tunnel_row(config, view.config().datapath_type, peer, remote_ip);
        plan.rows.push((name, row));
        let sort = |ofport| {
            goto(
                ENTRY,
                priority::PLAIN,
                from_port(ofport),
                tunnel::from(peer.kind),
            )
        };
        plan.add(BridgeId::Tunnel, ofport.map(sort));
    }
    plan.rows
        .extend(ports.map(|(name, _)| (name.clone(), Row::Absent)));
}

fn tunnel_row(config: &TunnelConfig, datapath: DatapathType, peer: Peer, remote_ip: String) -> Row {
    // The GRE device that Open vSwitch makes in Linux drops every packet that has a checksum.
    let checksum =
        config.checksum && (peer.kind, datapath) != (TunnelType::Gre, DatapathType::System);
    let is_ip6gre = peer.kind == TunnelType::Gre && peer.address.is_ipv6();
    let odd_port = peer.kind == TunnelType::Vxlan && config.vxlan_udp_port != STANDARD_VXLAN_PORT;
    let tos = match config.dscp {
        Some(Dscp::Inherit) => Some("inherit".to_owned()),
        Some(Dscp::Fixed(0)) | None => None,
        Some(Dscp::Fixed(dscp)) => Some((dscp << 2).to_string()),
    };
    let options = [
        ("remote_ip", Some(remote_ip)),
        ("local_ip", Some(config.local_ip.to_string())),
        ("in_key", Some("flow".into())),
        ("out_key", Some("flow".into())),
        ("df_default", Some(config.dont_fragment.to_string())),
        // A mark set on the inner packet must not steer the outer one's routing.
        ("egress_pkt_mark", Some("0".into())),
        (
            "dst_port",
            odd_port.then(|| config.vxlan_udp_port.to_string()),
        ),
        ("csum", checksum.then(|| "true".into())),
        ("tos", tos),
        ("packet_type", is_ip6gre.then(|| "legacy_l2".into())),
    ];
    Row::Tunnel {
        kind: if is_ip6gre {
            "ip6gre"
        } else {
            peer.kind.as_str()
        },
        options: options
            .into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect(),
    }
}
