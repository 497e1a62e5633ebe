//! What the switch must stop, because iptables would not see it or cannot check it.
//!
//! A Linux bridge does not show tagged frames to iptables, and a guest takes one of VLAN 0 for
//! untagged. So no tag may cross a filtered port's bridge, in either direction.

use model::{Family, SegmentType, TunnelType};
use openflow::eth_type;
use openflow::ip_proto::ICMPV6;

use crate::VlanRecord;
use crate::features::prelude::*;
use crate::pipeline::integration::*;

const ECHO_REQUEST: u8 = 128;

/// iptables leaves an advertisement's target to the switch, which cannot read it in a fragment.
/// Only echoes have reason to be that long.
fn fragmented_icmpv6(matches: Match) -> Match {
    let icmpv6 = matches.eth_type(eth_type::IPV6).ip_proto(ICMPV6);
    only(icmpv6, Fragment::First)
}

/// Frames that would still have a tag once that of `vlan` is taken off.
fn twice_tagged(vlan: u16) -> [Flow; 2] {
    let hidden = TAG_TYPES.map(|inner| Match::any().vlan(vlan).eth_type(inner));
    hidden.map(|matches| SWITCHING.drop(priority::HIDDEN_TAG, matches))
}

pub(super) fn fixed_flows() -> impl Iterator<Item = Flow> {
    let echoes = [ECHO_REQUEST, echo_reply(Family::V6)].map(|kind| {
        let matches = noted_icmp(fragmented_icmpv6(Match::any()), kind);
        NEIGHBOUR_CHECK.goto(priority::ALLOWED_SOURCE, matches, MAC_CHECK)
    });
    // An access port takes frames of VLAN 0.
    twice_tagged(0).into_iter().chain(echoes)
}

/// Such a flow names only a tunnel key, so any held port may depend on it.
pub(super) fn drops_tunnelled_tag(found: &FoundFlow<'_>) -> bool {
    let inbound = TunnelType::ALL.map(tunnel::from);
    found.priority == priority::HIDDEN_TAG && inbound.contains(&found.table)
}

pub(super) fn plan_port(ofport: OfPort, record: &VlanRecord, plan: &mut OwnerPlan) {
    let check = note_icmp_header(Family::V6)
        .into_iter()
        .chain([NEIGHBOUR_CHECK.jump()]);
    let fragments = fragmented_icmpv6(from_port(ofport));
    plan.br_int([ENTRY.flow(priority::CHECK_NEIGHBOUR, fragments, check)]);
    plan.br_int([ENTRY.drop(priority::GUEST_TAG_AT_ENTRY, from_port(ofport).tagged())]);
    plan.br_int(twice_tagged(record.vlan.tag()));
    if let SegmentType::Tunnel { kind, key } = record.segment_type {
        let tagged = Match::any().tunnel_id(key.into()).tagged();
        let flow = tunnel::from(kind).drop(priority::HIDDEN_TAG, tagged);
        plan.add(BridgeId::Tunnel, [flow]);
    }
}
