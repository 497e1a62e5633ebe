//! The options that describe the switch: how to reach it, its bridges and its tunnels.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use model::TunnelType;
use oslo::config::Value;
use plan::{Config, DatapathType, Dscp, TunnelConfig};

use super::options::{self, Declared};
use super::reader::Reader;

const NAME_RULE: &str = "a name without white space, quotes, commas or slashes";

pub(super) fn of_listen(reader: &mut Reader) -> SocketAddr {
    let address = reader.address(&options::OF_LISTEN_ADDRESS);
    SocketAddr::new(
        address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
        reader.integer(&options::OF_LISTEN_PORT),
    )
}

pub(super) fn plan(reader: &mut Reader, of_listen: SocketAddr) -> Config {
    let integration_bridge = name(reader, &options::INTEGRATION_BRIDGE);
    let types = tunnel_types(reader);
    let tunnelling = !types.is_empty();
    let mut own_bridges = vec![(integration_bridge.clone(), "integration")];
    if tunnelling {
        own_bridges.push((reader.text(&options::TUNNEL_BRIDGE), "tunnel"));
    }
    if reader.list(&options::EXTENSIONS).contains(&"taas".into()) {
        own_bridges.push((plan::taps::BRIDGE.into(), "taas extension's"));
    }
    Config {
        integration_bridge,
        bridge_mappings: bridge_mappings(&reader.list(&options::BRIDGE_MAPPINGS), &own_bridges)
            .unwrap_or_else(|message| {
                reader.refuse(&options::BRIDGE_MAPPINGS, message);
                BTreeMap::new()
            }),
        datapath_type: match reader.text(&options::DATAPATH_TYPE).as_str() {
            "netdev" => DatapathType::Netdev,
            _ => DatapathType::System,
        },
        mac_table_size: reader.integer(&options::BRIDGE_MAC_TABLE_SIZE),
        controller_target: format!("tcp:{of_listen}"),
        inactivity_probe: reader.seconds(&options::OF_INACTIVITY_PROBE),
        local_ip: reader.address(&options::LOCAL_IP),
        tunnels: if tunnelling {
            tunnels(reader, types)
        } else {
            None
        },
        tunnel_link: (
            reader.text(&options::INT_PEER_PATCH_PORT),
            reader.text(&options::TUN_PEER_PATCH_PORT),
        ),
        smart_nic: reader.is_on(&options::BAREMETAL_SMARTNIC),
        trunks: reader.is_on(&options::TRUNK_ENABLED),
        firewall: super::firewall::read(reader),
        igmp: reader
            .is_on(&options::IGMP_SNOOPING_ENABLE)
            .then(|| plan::Igmp {
                flood: reader.is_on(&options::IGMP_FLOOD),
                flood_reports: reader.is_on(&options::IGMP_FLOOD_REPORTS),
                flood_unregistered: reader.is_on(&options::IGMP_FLOOD_UNREGISTERED),
            }),
        veth_mtu: veth_mtu(reader),
        distributed_routing: reader.is_on(&options::ENABLE_DISTRIBUTED_ROUTING),
        ..super::extensions::read(reader)
    }
}

/// The value is checked only where it is used, since many files carry a stale one.
fn veth_mtu(reader: &mut Reader) -> Option<u32> {
    if !reader.is_on(&options::USE_VETH_INTERCONNECTION) {
        return None;
    }
    let mtu = reader.text(&options::VETH_MTU).parse().ok();
    let mtu = mtu.filter(|mtu| (68..=65535).contains(mtu));
    if mtu.is_none() {
        reader.refuse(
            &options::VETH_MTU,
            "must be a whole number from 68 to 65535",
        );
    }
    mtu
}

fn is_name(text: &str) -> bool {
    let is_foreign = |c: char| c.is_whitespace() || c.is_control() || "/\\\"',".contains(c);
    !text.is_empty() && !text.contains(is_foreign)
}

fn name(reader: &mut Reader, option: &Declared) -> String {
    if !is_name(&reader.text(option)) {
        reader.refuse(option, format!("must be {NAME_RULE}"));
    }
    reader.text(option)
}

/// Bridges and ports share one name space in the switch.
fn refuse_shared_names(reader: &mut Reader, named: &[&Declared]) {
    for (index, first) in named.iter().enumerate() {
        for second in &named[index + 1..] {
            if reader.text(first) == reader.text(second) {
                let (blamed, other) = if reader.is_written(second) {
                    (second, first)
                } else {
                    (first, second)
                };
                reader.refuse(
                    blamed,
                    format!("is the same as {}; give each its own name", other.spec.name),
                );
            }
        }
    }
}

/// A faulty item is named by position: it may hold the indented lines that follow it.
fn bridge_mappings(
    items: &[String],
    own_bridges: &[(String, &str)],
) -> Result<BTreeMap<String, String>, String> {
    let mut mappings = BTreeMap::new();
    for (position, item) in (1..).zip(items).filter(|(_, item)| !item.is_empty()) {
        let (physnet, bridge) = item
            .split_once(':')
            .map(|(physnet, bridge)| (physnet.trim(), bridge.trim()))
            .filter(|(physnet, bridge)| {
                !physnet.is_empty() && !physnet.contains(['\n', '"', '\'']) && !bridge.contains(':')
            })
            .ok_or_else(|| format!("item {position} is not physnet:bridge; write such pairs, unquoted, with commas between them"))?;
        if !is_name(bridge) {
            return Err(format!("the bridge in item {position} must be {NAME_RULE}"));
        }
        if let Some((_, role)) = own_bridges.iter().find(|(own, _)| own == bridge) {
            return Err(format!(
                "{bridge} is the {role} bridge; map {physnet:?} to a bridge of its own"
            ));
        }
        if mappings.contains_key(physnet) {
            return Err(format!("{physnet:?} is mapped twice; keep one"));
        }
        if mappings.values().any(|mapped| mapped == bridge) {
            return Err(format!(
                "{bridge} is mapped twice; give each physical network its own bridge"
            ));
        }
        mappings.insert(physnet.to_owned(), bridge.to_owned());
    }
    Ok(mappings)
}

fn tunnel_types(reader: &mut Reader) -> BTreeSet<TunnelType> {
    let mut types = BTreeSet::new();
    for (position, item) in (1..).zip(reader.list(&options::TUNNEL_TYPES)) {
        match item.parse::<TunnelType>() {
            Ok(kind) => types.extend([kind]),
            Err(_) => reader.refuse(
                &options::TUNNEL_TYPES,
                format!("item {position} is not a tunnel type; write gre, vxlan or geneve, with commas between them"),
            ),
        }
    }
    types
}

fn tunnels(reader: &mut Reader, types: BTreeSet<TunnelType>) -> Option<TunnelConfig> {
    let bridge = name(reader, &options::TUNNEL_BRIDGE);
    let integration_patch = name(reader, &options::INT_PEER_PATCH_PORT);
    let tunnel_patch = name(reader, &options::TUN_PEER_PATCH_PORT);
    refuse_shared_names(
        reader,
        &[
            &options::INTEGRATION_BRIDGE,
            &options::TUNNEL_BRIDGE,
            &options::INT_PEER_PATCH_PORT,
            &options::TUN_PEER_PATCH_PORT,
        ],
    );
    let l2_population = reader.is_on(&options::L2_POPULATION);
    let wants_responder = reader.is_on(&options::ARP_RESPONDER);
    let distributed = reader.is_on(&options::ENABLE_DISTRIBUTED_ROUTING);
    if distributed && !l2_population {
        reader.refuse(
            &options::ENABLE_DISTRIBUTED_ROUTING,
            "with tunnels it needs l2population; set [agent] l2_population = true, \
             and add l2population to the server's mechanism_drivers",
        );
    } else if distributed && !wants_responder {
        reader.notice(
            &options::ARP_RESPONDER,
            "is taken as true, since distributed routing over tunnels needs it",
        );
    } else if wants_responder && !l2_population {
        reader.notice(
            &options::ARP_RESPONDER,
            "has no effect until l2_population is true",
        );
    }
    let vxlan_udp_port = reader.integer(&options::VXLAN_UDP_PORT);
    let local_ip = reader
        .address(&options::LOCAL_IP)
        .filter(|ip| !ip.is_unspecified() && !ip.is_multicast());
    if local_ip.is_none() {
        reader.refuse(
            &options::LOCAL_IP,
            "[agent] tunnel_types needs it; set it to this host's address on the tunnel network",
        );
    }
    Some(TunnelConfig {
        bridge,
        integration_patch,
        tunnel_patch,
        types,
        vxlan_udp_port,
        dont_fragment: reader.is_on(&options::DONT_FRAGMENT),
        checksum: reader.is_on(&options::TUNNEL_CSUM),
        dscp: dscp(reader),
        l2_population,
        arp_responder: (wants_responder || distributed) && l2_population,
        local_ip: local_ip?,
    })
}

fn dscp(reader: &mut Reader) -> Option<Dscp> {
    // Zero is what an unmarked tunnel sends, and the stock agent writes no option for it.
    let is_marked = matches!(reader.value(&options::DSCP), Value::Integer(1..));
    if !reader.is_on(&options::DSCP_INHERIT) {
        return is_marked.then(|| Dscp::Fixed(reader.integer(&options::DSCP)));
    }
    if is_marked {
        reader.notice(&options::DSCP, "has no effect while dscp_inherit is true");
    }
    Some(Dscp::Inherit)
}
