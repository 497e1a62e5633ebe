//! A filtered port's own flows ahead of its rules: who it may claim to be, and whether its
//! connections are tracked.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use model::{Family, MacAddr};
use openflow::eth_type;
use openflow::ip_proto::ICMPV6;

use super::{fragment, of_port, reassemble, track};
use crate::features::prelude::*;
use crate::pipeline::icmpv6::NEIGHBOUR_ADVERTISEMENT;
use crate::pipeline::integration::*;

pub(super) fn flows(
    config: &Config,
    sources: &BTreeSet<(MacAddr, IpNet)>,
    ofport: OfPort,
    stateful: bool,
) -> Vec<Flow> {
    let mut flows = Vec::new();
    let exempt = |matches| EGRESS_BASE.goto(priority::EXEMPT_SOURCE, matches, EGRESS_SWITCHING);

    for mac in sources.iter().map(|&(mac, _)| mac).collect::<BTreeSet<_>>() {
        let sent = || of_port(ofport).eth_src(mac);
        // A migrated guest announces itself with RARP.
        let permitted = config.firewall.permitted_ethertypes.iter().copied();
        let ethertypes = permitted.chain([eth_type::RARP]);
        flows.extend(ethertypes.map(|ethertype| exempt(sent().eth_type(ethertype))));

        // Before it has an address, a guest can only look for one.
        let discover = dhcp_request(Family::V4)
            .register(PORT_REGISTER, ofport.0)
            .eth_src(mac)
            .ip_src(IpNet::V4(Ipv4Addr::UNSPECIFIED.into()))
            .ip_dst(IpNet::V4(Ipv4Addr::BROADCAST.into()));
        flows.push(exempt(discover));
        let probe = sent()
            .ip_src(IpNet::V6(Ipv6Addr::UNSPECIFIED.into()))
            .ip_dst(IPV6_LINK_GROUPS)
            .ip_proto(ICMPV6);
        flows.push(EGRESS_BASE.goto(priority::EXEMPT_SOURCE, probe, EGRESS_RULES));
    }

    for &(mac, prefix) in sources {
        let sent = || of_port(ofport).eth_src(mac);
        flows.push(match prefix {
            IpNet::V4(prefix) => exempt(sent().arp().arp_spa(prefix)),
            IpNet::V6(prefix) => {
                let advertisement = sent().icmpv6(NEIGHBOUR_ADVERTISEMENT).nd_target(prefix);
                let untracked = [Action::CtClear, EGRESS_SWITCHING.jump()];
                EGRESS_RULES.flow(priority::OWN_TARGET, advertisement, untracked)
            }
        });
        let packet = || sent().ip_src(prefix);
        let own = |matches, actions| EGRESS_BASE.flow(priority::OWN_SOURCE, matches, actions);
        if stateful {
            flows.push(own(packet(), vec![track(EGRESS_RULES)]));
        } else {
            let untracked = vec![Action::CtClear, EGRESS_RULES.jump()];
            flows.push(own(fragment(packet(), false), untracked));
            let reassemble = reassemble(config.datapath_type, EGRESS_BASE, EGRESS_RULES);
            // One that Linux cannot reassemble comes back as it is, and must not go round again.
            flows.push(own(before_ct(fragment(packet(), true)), vec![reassemble]));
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
        let untracked = |is_fragment| before_ct(fragment(packet(), is_fragment));
        let tracked = match datapath {
            DatapathType::System => fragment(packet(), false),
            DatapathType::Netdev => packet(),
        };
        let reassemble = reassemble(datapath, INGRESS_BASE, INGRESS_RULES);
        let flow = |matches, actions: &[Action]| {
            INGRESS_BASE.flow(priority::STATELESS_INGRESS, matches, actions.to_vec())
        };
        [
            flow(
                after_ct(tracked),
                &[Action::CtClear, INGRESS_BASE.resubmit()],
            ),
            flow(untracked(true), &[reassemble]),
            flow(untracked(false), &[INGRESS_RULES.jump()]),
        ]
    })
}
