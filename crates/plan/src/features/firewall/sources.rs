//! A filtered port's own flows ahead of its rules: who it may claim to be, and whether its
//! connections are tracked.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use neutron::{Family, MacAddr};
use openflow::ip_proto::ICMPV6;
use openflow::{Action, CtState, Flow, OfPort, eth_type};

use super::fixed::dhcp_request;
use super::{FAMILIES, fragment, of_port, reassemble, track, with_family};
use crate::pipeline::icmpv6::NEIGHBOUR_ADVERTISEMENT;
use crate::pipeline::integration::{
    EGRESS_BASE, EGRESS_RULES, EGRESS_SWITCHING, INGRESS_BASE, INGRESS_RULES,
};
use crate::pipeline::{PORT_REGISTER, goto, priority};
use crate::{Config, DatapathType};

const LINK_MULTICAST: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0), 16);

pub(super) fn flows(
    config: &Config,
    sources: &BTreeSet<(MacAddr, IpNet)>,
    ofport: OfPort,
    stateful: bool,
) -> Vec<Flow> {
    let mut flows = Vec::new();
    let exempt = |matches| {
        goto(
            EGRESS_BASE,
            priority::EXEMPT_SOURCE,
            matches,
            EGRESS_SWITCHING,
        )
    };

    for mac in sources.iter().map(|&(mac, _)| mac).collect::<BTreeSet<_>>() {
        let sent = || of_port(ofport).eth_src(mac);
        // A migrated guest announces itself with RARP.
        let ethertypes = config
            .firewall
            .permitted_ethertypes
            .iter()
            .copied()
            .chain([eth_type::RARP]);
        flows.extend(ethertypes.map(|ethertype| exempt(sent().eth_type(ethertype))));

        // Before it has an address, a guest can only look for one.
        let discover = dhcp_request(Family::V4)
            .reg(PORT_REGISTER, ofport.0)
            .eth_src(mac);
        flows.push(exempt(
            discover
                .ip_src(IpNet::V4(Ipv4Addr::UNSPECIFIED.into()))
                .ip_dst(IpNet::V4(Ipv4Addr::BROADCAST.into())),
        ));
        let probe = sent()
            .ip_src(IpNet::V6(Ipv6Addr::UNSPECIFIED.into()))
            .ip_dst(LINK_MULTICAST.into())
            .ip_proto(ICMPV6);
        flows.push(goto(
            EGRESS_BASE,
            priority::EXEMPT_SOURCE,
            probe,
            EGRESS_RULES,
        ));
    }

    for &(mac, prefix) in sources {
        let sent = || of_port(ofport).eth_src(mac);
        flows.push(match prefix {
            IpNet::V4(prefix) => exempt(sent().arp().arp_spa(prefix)),
            IpNet::V6(prefix) => {
                let advertisement = sent().icmpv6(NEIGHBOUR_ADVERTISEMENT).nd_target(prefix);
                Flow::new(
                    EGRESS_RULES,
                    priority::OWN_TARGET,
                    advertisement,
                    [Action::CtClear, Action::GotoTable(EGRESS_SWITCHING)],
                )
            }
        });
        let packet = || sent().ip_src(prefix);
        if stateful {
            flows.push(Flow::new(
                EGRESS_BASE,
                priority::OWN_SOURCE,
                packet(),
                [track(EGRESS_RULES)],
            ));
        } else {
            flows.push(Flow::new(
                EGRESS_BASE,
                priority::OWN_SOURCE,
                fragment(packet(), false),
                [Action::CtClear, Action::GotoTable(EGRESS_RULES)],
            ));
            flows.push(Flow::new(
                EGRESS_BASE,
                priority::OWN_SOURCE,
                // One that Linux cannot reassemble comes back as it is, and must not go round again.
                fragment(packet(), true).ct_state(CtState::NONE, CtState::TRACKED),
                [reassemble(config.datapath_type, EGRESS_BASE, EGRESS_RULES)],
            ));
        }
    }

    if !stateful {
        flows.extend(stateless_ingress(config.datapath_type, ofport));
    }
    flows
}

/// The port's rules see every packet untracked, though a local stateful sender's comes tracked.
fn stateless_ingress(datapath: DatapathType, ofport: OfPort) -> impl Iterator<Item = Flow> {
    FAMILIES.into_iter().flat_map(move |family| {
        let packet = || with_family(of_port(ofport), family);
        let untracked =
            |is_fragment| fragment(packet(), is_fragment).ct_state(CtState::NONE, CtState::TRACKED);
        let tracked = match datapath {
            DatapathType::System => fragment(packet(), false),
            DatapathType::Netdev => packet(),
        };
        let tracked = tracked.ct_state(CtState::TRACKED, CtState::NONE);
        let flow = |matches, actions: &[Action]| {
            Flow::new(
                INGRESS_BASE,
                priority::STATELESS_INGRESS,
                matches,
                actions.to_vec(),
            )
        };
        [
            flow(tracked, &[Action::CtClear, Action::Resubmit(INGRESS_BASE)]),
            flow(
                untracked(true),
                &[reassemble(datapath, INGRESS_BASE, INGRESS_RULES)],
            ),
            flow(untracked(false), &[Action::GotoTable(INGRESS_RULES)]),
        ]
    })
}
