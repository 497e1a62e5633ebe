//! Anti-spoofing: a port may send only from its MACs, and speak in ARP and neighbour
//! advertisements only for its addresses.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use ipnet::IpNet;
use model::{DropReason, MacAddr};
use openflow::eth_type;

use crate::features::prelude::*;
use crate::pipeline::icmpv6::NEIGHBOUR_ADVERTISEMENT;
use crate::pipeline::integration::*;

#[derive(Default)]
pub(super) struct PortSecurity;

impl Feature for PortSecurity {
    /// As under the stock agent, the native driver has no anti-spoofing without security groups.
    fn is_on(config: &Config) -> bool {
        config.firewall.driver != FirewallDriver::Native
    }

    fn plan_bridge(&self, _: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        let ipv6 = Match::any().eth_type(eth_type::IPV6);
        if bridge == BridgeId::Integration {
            plan.br_int([
                NEIGHBOUR_CHECK.refuse_sender(priority::PLAIN, ipv6, DropReason::SpoofedIpv6Source),
                MAC_CHECK.refuse_sender(priority::DEFAULT, Match::any(), DropReason::SpoofedSource),
            ]);
        }
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        // The native firewall checks the sources of its own ports.
        if let Some(AdmittedPort { bound, ofport, .. }) = port.open()
            && bound.port.is_filtered()
            && bound.policy_in(Enforcer::Flows).is_none()
        {
            plan.br_int(flows(view.config(), bound, *ofport));
            plan.br_int(drops::source_counters(*ofport));
        }
    }
}

/// The addresses that a port may use, each with the MAC that it goes with.
pub(super) fn sources(bound: &BoundPort<'_>) -> BTreeSet<(MacAddr, IpNet)> {
    let mut sources = BTreeSet::from_iter(bound.port.pairs().map(|pair| (pair.mac, pair.prefix)));
    let paired = bound.port.pairs().map(|pair| pair.mac);
    let own = bound.own_macs();
    for &mac in &own {
        sources.extend(bound.port.fixed_ips.iter().map(|&it| (mac, it.into())));
    }
    let macs = own.into_iter().chain(paired);
    sources.extend(macs.map(|mac| (mac, IpNet::V6(link_local(mac).into()))));
    sources
}

fn flows(config: &Config, bound: &BoundPort<'_>, ofport: OfPort) -> Vec<Flow> {
    let sent = || from_port(ofport);
    let next = if super::local_ip::LocalIp::is_on(config) {
        LOCAL_EGRESS
    } else {
        PACKET_RATE
    };
    let allow = |matches| MAC_CHECK.goto(priority::ALLOWED_SOURCE, matches, next);
    if !config.firewall.prevent_arp_spoofing {
        // The hybrid firewall's own checks end in this table.
        return vec![allow(sent())];
    }
    let (macs, prefixes): (BTreeSet<_>, BTreeSet<_>) = sources(bound).into_iter().unzip();

    let advertisement = || sent().icmpv6(NEIGHBOUR_ADVERTISEMENT);
    let mut flows = vec![
        ENTRY.goto(priority::CHECK_NEIGHBOUR, sent().arp(), NEIGHBOUR_CHECK),
        ENTRY.goto(priority::CHECK_NEIGHBOUR, advertisement(), NEIGHBOUR_CHECK),
        ENTRY.goto(priority::CHECK_MAC, sent(), MAC_CHECK),
    ];
    flows.extend(prefixes.into_iter().map(|prefix| {
        let claim = match prefix {
            IpNet::V4(prefix) => sent().arp().arp_spa(prefix),
            IpNet::V6(prefix) => advertisement().nd_target(prefix),
        };
        NEIGHBOUR_CHECK.goto(priority::ALLOWED_SOURCE, claim, MAC_CHECK)
    }));
    flows.extend(macs.into_iter().map(|mac| allow(sent().eth_src(mac))));
    flows
}

/// The EUI-64 link-local address of RFC 4291.
fn link_local(mac: MacAddr) -> Ipv6Addr {
    let [a, b, c, d, e, f] = mac.into_array();
    Ipv6Addr::from([
        0xfe,
        0x80,
        0,
        0,
        0,
        0,
        0,
        0,
        a ^ 0x02,
        b,
        c,
        0xff,
        0xfe,
        d,
        e,
        f,
    ])
}
