//! The rules' tables, in a form that hardware offload can take.
//!
//! tc cannot match a connection's first packet. The switch compares that packet's protocol before any
//! header, so one flow that names it puts it into the datapath flow of every packet that is looked up
//! past it, and none of those is offloaded. A packet's own protocol is the same, but for the ICMP
//! errors that meet no rule, and for the later fragments of IPv6, which hide it.

use openflow::eth_type;

use crate::features::prelude::*;

pub(super) fn adapt(view: &View<'_>, flows: Vec<Flow>) -> Vec<Flow> {
    if !flows.iter().any(|flow| obstacle(flow).is_some()) || !view.is_offloaded() {
        return flows;
    }
    flows.into_iter().flat_map(by_own_protocol).collect()
}

/// The protocol that the flow names, unless only packets that no rule has allowed get as far as it.
fn obstacle(flow: &Flow) -> Option<u128> {
    let protocol = flow.key.matches.get_exact(Field::CtProto);
    protocol.filter(|_| flow.key.priority >= priority::NO_MATCH.0)
}

fn by_own_protocol(flow: Flow) -> Vec<Flow> {
    let Some(protocol) = obstacle(&flow) else {
        return vec![flow];
    };
    let old = &flow.key.matches;
    let without = |left_out: &[Field]| {
        let kept = old.fields().filter(|(field, ..)| !left_out.contains(field));
        kept.fold(Match::any(), |matches, (field, value, mask)| {
            matches.masked(field, value, mask)
        })
    };
    let is_ipv6 = old.get_exact(Field::EthType) == Some(eth_type::IPV6.into());
    let has_ports = old
        .get(Field::CtSrcPort)
        .or(old.get(Field::CtDstPort))
        .is_some();
    let is_later = old.get_exact(Field::IpFrag) == Some(Fragment::Later as u128);

    let shown = (!(is_ipv6 && is_later))
        .then(|| without(&[Field::CtProto]).exact(Field::IpProto, protocol));
    // These are of no use without their first fragment, which is judged by its protocol.
    let hidden = (is_ipv6 && !has_ports)
        .then(|| only(without(&[Field::CtProto, Field::IpFrag]), Fragment::Later));
    let with = |matches| {
        Flow::new(
            flow.key.table,
            flow.key.priority,
            matches,
            flow.actions.clone(),
        )
    };
    shown.into_iter().chain(hidden).map(with).collect()
}
