//! The tunnel bridge's pipeline. Either the full mesh or l2population adds the ways to other hosts.

mod fdb;
mod l2population;
mod mesh;
mod ports;
mod relay;

use model::{MacAddr, SegmentType, TunnelType};
use openflow::{Learn, LearnSource, LearnSpec, Subfield};

pub(super) use self::l2population::L2population;
pub(super) use self::mesh::Mesh;
pub use self::relay::DETOUR_SECONDS;
use crate::features::prelude::*;
use crate::pipeline::icmpv6::{NEIGHBOUR_ADVERTISEMENT, ROUTER_ADVERTISEMENT};
use crate::pipeline::tunnel::{ARP_RESPONDER, ENTRY, FLOOD, LEARN, OUTBOUND, UNICAST};

const LEARNED_LIFETIME_SECONDS: u16 = 300;

#[derive(Default)]
pub(super) struct Tunnels;

impl Feature for Tunnels {
    fn is_on(config: &Config) -> bool {
        config.tunnels.is_some()
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        match found.table {
            FLOOD if found.labelled_vlan().is_some() => found.labelled_vlan().map(HoldScope::Relay),
            UNICAST | ARP_RESPONDER | FLOOD => found.matched_vlan().map(HoldScope::Remote),
            table if TunnelType::ALL.map(tunnel::from).contains(&table) => relay::hold_scope(found),
            _ => None,
        }
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Tunnel {
            plan.add(bridge, defaults(view, view.link_ofports(bridge).1));
        }
    }

    fn plan_network(&self, view: &View<'_>, network: &Assignment, plan: &mut OwnerPlan) {
        let SegmentType::Tunnel { kind, key } = network.record.segment_type else {
            return;
        };
        let next = after_inbound(view.config());
        let tag = Action::set_vlan(network.record.vlan.tag());
        let inbound = tunnel::from(kind).flow(
            priority::PLAIN,
            Match::any().tunnel_id(key.into()),
            [Action::PushVlan, tag, next.jump()],
        );
        plan.add(BridgeId::Tunnel, [inbound]);
    }
}

/// Where a frame from a tunnel goes once it has its local VLAN.
fn after_inbound(config: &Config) -> Table {
    if config.distributed_routing {
        tunnel::FROM_HOST
    } else {
        LEARN
    }
}

/// The tunnel bridge's fixed flows. `patch` leads to the integration bridge.
fn defaults(view: &View<'_>, patch: Option<OfPort>) -> Vec<Flow> {
    let by_group_bit = |value| Match::any().eth_dst_masked(value, GROUP_BIT);
    let mut flows = vec![
        ENTRY.default_drop(),
        OUTBOUND.goto(priority::DEFAULT, by_group_bit(MacAddr::nil()), UNICAST),
        OUTBOUND.goto(priority::DEFAULT, by_group_bit(GROUP_BIT), FLOOD),
        UNICAST.default_goto(FLOOD),
        FLOOD.default_drop(),
    ];
    flows.extend(TunnelType::ALL.map(|kind| tunnel::from(kind).default_drop()));
    if let Some(patch) = patch {
        let first = if view.config().distributed_routing {
            tunnel::FROM_ROUTER
        } else {
            OUTBOUND
        };
        flows.push(ENTRY.goto(priority::PLAIN, from_port(patch), first));
        let learn = |priority, matches| {
            LEARN.flow(priority, matches, [learn_way_back(), Action::Output(patch)])
        };
        flows.push(learn(priority::PLAIN, Match::any()));
        let deliver = [Action::Output(patch)];
        flows.push(LEARN.flow(priority::PATH_PROBE, watch::path_probes(), deliver));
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

/// Frames to this sender, on this VLAN, go back the way that it came.
fn learn_way_back() -> Action {
    let vlan_id = Subfield::bits(Field::VlanTci, 0, 12);
    let [source, addressee] = [Field::EthSrc, Field::EthDst].map(Subfield::whole);
    let matches = [
        LearnSpec::matching(vlan_id, vlan_id),
        LearnSpec::matching(addressee, source),
    ];
    Action::from(Learn {
        table: UNICAST.number,
        priority: priority::LEARNED.0,
        hard_timeout: LEARNED_LIFETIME_SECONDS,
        cookie: COOKIE,
        specs: matches.into_iter().chain(way_back()).collect(),
        ..Learn::default()
    })
}

/// Has a learned flow send frames untagged through the tunnel that the one at hand came by.
fn way_back() -> [LearnSpec; 3] {
    let key = Subfield::whole(Field::TunnelId);
    [
        LearnSpec::Load {
            src: LearnSource::Value(0),
            dst: Subfield::whole(Field::VlanTci),
        },
        LearnSpec::Load {
            src: LearnSource::Field(key),
            dst: key,
        },
        LearnSpec::Output(Subfield::whole(Field::InPort)),
    ]
}
