//! Anti-spoofing: a port may send only from its MACs, and speak in ARP and neighbour
//! advertisements only for its addresses.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use ipnet::IpNet;
use neutron::{MacAddr, Port};
use openflow::{Flow, OfPort};

use crate::pipeline::icmpv6::NEIGHBOUR_ADVERTISEMENT;
use crate::pipeline::integration::{ENTRY, MAC_CHECK, NEIGHBOUR_CHECK, PACKET_RATE};
use crate::pipeline::{from_port, goto, priority};
use crate::{FirewallConfig, Vif};

/// The addresses that a port may use, each with the MAC that it goes with.
pub(super) fn sources(port: &Port, vif: &Vif) -> BTreeSet<(MacAddr, IpNet)> {
    // A running guest keeps the MAC that it was plugged with when the server's changes.
    let own_macs = || std::iter::once(port.mac).chain(vif.attached_mac);
    let fixed = own_macs().flat_map(|mac| {
        port.fixed_ips
            .iter()
            .map(move |&address| (mac, IpNet::from(address)))
    });
    let pairs = port.pairs().map(|pair| (pair.mac, pair.prefix));
    let macs = own_macs().chain(port.pairs().map(|pair| pair.mac));
    fixed
        .chain(pairs)
        .chain(macs.map(|mac| (mac, IpNet::V6(link_local(mac).into()))))
        .collect()
}

pub(super) fn flows(config: &FirewallConfig, port: &Port, vif: &Vif, ofport: OfPort) -> Vec<Flow> {
    if !port.is_filtered() {
        return Vec::new();
    }
    if config.unchecked_sources {
        // The hybrid firewall's own checks end in this table.
        return vec![goto(
            MAC_CHECK,
            priority::ALLOWED_SOURCE,
            from_port(ofport),
            PACKET_RATE,
        )];
    }
    let (macs, prefixes): (BTreeSet<_>, BTreeSet<_>) = sources(port, vif).into_iter().unzip();

    let sent = || from_port(ofport);
    let advertisement = || sent().icmpv6(NEIGHBOUR_ADVERTISEMENT);
    let mut flows = vec![
        goto(
            ENTRY,
            priority::CHECK_NEIGHBOUR,
            sent().arp(),
            NEIGHBOUR_CHECK,
        ),
        goto(
            ENTRY,
            priority::CHECK_NEIGHBOUR,
            advertisement(),
            NEIGHBOUR_CHECK,
        ),
        goto(ENTRY, priority::CHECK_MAC, sent(), MAC_CHECK),
    ];
    flows.extend(prefixes.into_iter().map(|prefix| {
        let claim = match prefix {
            IpNet::V4(prefix) => sent().arp().arp_spa(prefix),
            IpNet::V6(prefix) => advertisement().nd_target(prefix),
        };
        goto(NEIGHBOUR_CHECK, priority::ALLOWED_SOURCE, claim, MAC_CHECK)
    }));
    flows.extend(macs.into_iter().map(|mac| {
        goto(
            MAC_CHECK,
            priority::ALLOWED_SOURCE,
            sent().eth_src(mac),
            PACKET_RATE,
        )
    }));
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
