//! What the switch must stop, because iptables would not see it or cannot judge it.
//!
//! A Linux bridge does not show tagged frames to iptables, and a guest takes one of VLAN 0 for
//! untagged. So no tag may cross a filtered port's bridge, in either direction.

use neutron::{Carrier, Family};
use openflow::ip_proto::ICMPV6;
use openflow::{Action, Flow, Match, OfPort, eth_type};

use crate::pipeline::integration::{ENTRY, MAC_CHECK, NEIGHBOUR_CHECK, SWITCHING};
use crate::pipeline::{
    Fragment, TAG_TYPES, drop, echo_reply, from_port, goto, note_icmp_header, noted_icmp, only,
    priority, tunnel,
};
use crate::{BridgeId, OwnerPlan, VlanRecord};

const ECHO_REQUEST: u8 = 128;

/// iptables leaves an advertisement's target to the switch, which cannot read it in a fragment.
/// Only echoes have reason to be that long.
fn fragmented_icmpv6(matches: Match) -> Match {
    only(
        matches.eth_type(eth_type::IPV6).ip_proto(ICMPV6),
        Fragment::First,
    )
}

/// Frames that would still have a tag once that of `vlan` is taken off.
fn twice_tagged(vlan: u16) -> [Flow; 2] {
    TAG_TYPES.map(|inner| {
        drop(
            SWITCHING,
            priority::HIDDEN_TAG,
            Match::any().vlan(vlan).eth_type(inner),
        )
    })
}

pub(super) fn fixed_flows() -> impl Iterator<Item = Flow> {
    let echoes = [ECHO_REQUEST, echo_reply(Family::V6)].map(|kind| {
        let matches = noted_icmp(fragmented_icmpv6(Match::any()), kind);
        goto(
            NEIGHBOUR_CHECK,
            priority::ALLOWED_SOURCE,
            matches,
            MAC_CHECK,
        )
    });
    // An access port takes frames of VLAN 0.
    twice_tagged(0).into_iter().chain(echoes)
}

pub(super) fn plan_port(ofport: OfPort, record: &VlanRecord, plan: &mut OwnerPlan) {
    let check = note_icmp_header(Family::V6)
        .into_iter()
        .chain([Action::GotoTable(NEIGHBOUR_CHECK)]);
    plan.add(
        BridgeId::Integration,
        [
            drop(ENTRY, priority::CLOSED_PORT, from_port(ofport).tagged()),
            Flow::new(
                ENTRY,
                priority::CHECK_NEIGHBOUR,
                fragmented_icmpv6(from_port(ofport)),
                check,
            ),
        ],
    );
    plan.add(BridgeId::Integration, twice_tagged(record.vlan.tag()));
    if let Carrier::Tunnel { kind, key } = record.carrier {
        let tagged = Match::any().tunnel_id(key.into()).tagged();
        plan.add(
            BridgeId::Tunnel,
            [drop(tunnel::from(kind), priority::HIDDEN_TAG, tagged)],
        );
    }
}
