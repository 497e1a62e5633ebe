//! The options that choose and tune the firewall driver.

use std::collections::BTreeSet;

use plan::{FirewallConfig, FirewallDriver};

use super::options;
use super::reader::Reader;

/// Smaller numbers are lengths, not types.
const FIRST_ETHERTYPE: u16 = 0x0600;

pub(super) fn read(reader: &mut Reader) -> FirewallConfig {
    let security_groups = reader.is_on(&options::ENABLE_SECURITY_GROUP);
    let is_named = reader.is_written(&options::FIREWALL_DRIVER)
        && !reader.text(&options::FIREWALL_DRIVER).is_empty();
    let mut firewall = FirewallConfig {
        driver: driver(reader, security_groups),
        noop_by_default: security_groups && !is_named,
        security_groups,
        permitted_ethertypes: BTreeSet::new(),
        native_stateless: reader.is_on(&options::HONOR_STATELESS_GROUPS),
        stock_multicast: !reader.is_on(&options::FILTER_MULTICAST),
        ipset: reader.is_on(&options::ENABLE_IPSET),
        prevent_arp_spoofing: reader.is_on(&options::PREVENT_ARP_SPOOFING),
    };
    if !firewall.prevent_arp_spoofing && firewall.driver != FirewallDriver::Native {
        reader.notice(
            &options::PREVENT_ARP_SPOOFING,
            "guests may claim any address and MAC; recent stock agents ignore this option",
        );
    }
    let is_egress_direct = reader.is_on(&options::EXPLICITLY_EGRESS_DIRECT);
    if firewall.enforcer() == FirewallDriver::Noop {
        if is_egress_direct {
            reader.refuse(
                &options::EXPLICITLY_EGRESS_DIRECT,
                "is not built yet without a firewall driver and security groups; \
                 remove the setting if the cloud can do without it, or keep the stock agent here",
            );
        }
        return firewall;
    }
    firewall.permitted_ethertypes = permitted_ethertypes(reader, firewall.driver);
    if firewall.driver == FirewallDriver::Native && !firewall.native_stateless {
        reader.notice(
            &options::HONOR_STATELESS_GROUPS,
            "stateless security groups are enforced as stateful, so replies pass without a rule",
        );
    }
    if firewall.stock_multicast {
        reader.notice(
            &options::FILTER_MULTICAST,
            "IP multicast and broadcast reach guests that have no rule for them",
        );
    }
    firewall
}

fn driver(reader: &mut Reader, security_groups: bool) -> FirewallDriver {
    let option = &options::FIREWALL_DRIVER;
    match reader.text(option).as_str() {
        "" | "noop" | "neutron.agent.firewall.NoopFirewallDriver" => {}
        "iptables_hybrid"
        | "neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver" => {
            return FirewallDriver::Hybrid;
        }
        "openvswitch"
        | "neutron.agent.linux.openvswitch_firewall.OVSFirewallDriver"
        | "neutron.agent.linux.openvswitch_firewall.firewall.OVSFirewallDriver" => {
            return FirewallDriver::Native;
        }
        "iptables" | "neutron.agent.linux.iptables_firewall.IptablesFirewallDriver" => {
            if security_groups {
                reader.refuse(
                    option,
                    "the iptables driver cannot filter ports of Open vSwitch; \
                     set iptables_hybrid or openvswitch",
                );
            } else {
                reader.notice(option, "acts as noop, since enable_security_group is false");
            }
        }
        _ => reader.refuse(
            option,
            "is no known firewall driver; set openvswitch, iptables_hybrid or noop",
        ),
    }
    FirewallDriver::Noop
}

fn permitted_ethertypes(reader: &mut Reader, driver: FirewallDriver) -> BTreeSet<u16> {
    let option = &options::PERMITTED_ETHERTYPES;
    let mut types = BTreeSet::new();
    for (position, item) in (1..).zip(reader.list(option)) {
        if item.is_empty() {
            continue;
        }
        match ethertype(&item) {
            Ok(ethertype) => types.extend([ethertype]),
            // The stock hybrid driver never reads the option, so its hosts may have anything there.
            Err(why) if driver == FirewallDriver::Hybrid => {
                reader.notice(option, format!("item {position} is left out: it {why}"))
            }
            Err(why) => reader.refuse(option, format!("item {position} {why}")),
        }
    }
    types
}

fn ethertype(text: &str) -> Result<u16, String> {
    let number = text
        .strip_prefix("0x")
        .and_then(|digits| u16::from_str_radix(digits, 16).ok())
        .filter(|number| *number >= FIRST_ETHERTYPE)
        .ok_or(
            "is not an ethertype; write numbers from 0x0600 to 0xffff, with commas between them",
        )?;
    let filtered = match number {
        0x0800 => "IPv4",
        0x86dd => "IPv6",
        0x0806 => "ARP",
        0x8100 | 0x88a8 | 0x9100 => "a VLAN tag",
        _ => return Ok(number),
    };
    Err(format!(
        "is {filtered}, which would then bypass every rule; remove it"
    ))
}

pub(super) fn root_helper(reader: &mut Reader) -> Vec<String> {
    let option = &options::ROOT_HELPER;
    shlex::split(&reader.text(option)).unwrap_or_else(|| {
        reader.refuse(option, "has a quote that is not closed");
        Vec::new()
    })
}
