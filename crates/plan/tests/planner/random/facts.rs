//! Random facts of every kind, about so few things that they often meet.

use std::net::IpAddr;

use model::{
    AddressChange, Direction, FdbEntries, FdbEntry, Known, Member, Peer, PolicyChange, Port,
    Remote, RuleSpec, Segment, SegmentType, Service, SetId, TunnelType,
};
use openflow::OfPort;
use plan::{
    BridgeId, DeviceRules, Fact, Migration, MigrationEnd, OfportState, Owner, PortRole, SwitchPort,
    Tagging,
};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use crate::build::*;

pub const PORTS: u16 = 6;
const NETWORKS: u16 = 3;
const GROUPS: u16 = 3;
const TAGS: u16 = 12;

/// Network `n` has segments `2n` and `2n + 1`, and each of those one of two carriers.
fn segment_of(network: u16, second: bool, changed: bool) -> Segment {
    let segment_type = match (network, second, changed) {
        (0, false, false) => vxlan(7),
        (0, false, true) => vxlan(8),
        (0, true, _) => vlan(300 + u16::from(changed)),
        (1, false, _) => SegmentType::new("gre", None, Some(7)).unwrap(),
        (1, true, false) => vxlan(9),
        (1, true, true) => SegmentType::new("geneve", None, Some(9)).unwrap(),
        (_, false, _) => SegmentType::Local,
        (_, true, false) => SegmentType::new("flat", Some("physnet1"), None).unwrap(),
        (_, true, true) => SegmentType::new("flat", Some("unmapped"), None).unwrap(),
    };
    segment(2 * network + u16::from(second), segment_type)
}

fn seldom() -> impl Strategy<Value = bool> {
    proptest::bool::weighted(0.15)
}

fn any_segment() -> impl Strategy<Value = (u16, Segment)> {
    (0..NETWORKS, proptest::bool::weighted(0.3), seldom())
        .prop_map(|(network, second, changed)| (network, segment_of(network, second, changed)))
}

fn lacking<T: std::fmt::Debug + 'static>() -> impl Strategy<Value = Known<T>> {
    select(vec![
        Known::Unknown,
        Known::Absent,
        Known::Invalid("junk".into()),
    ])
}

fn port_fact() -> impl Strategy<Value = Fact> {
    let hosts = || select(&[HERE, "there"][..]);
    let odd_binding = (hosts(), any::<bool>(), option::of(hosts()))
        .prop_map(|(host, active, target)| binding(host, active, target));
    let bindings = option::weighted(0.2, vec(odd_binding, 0..3));
    let owner =
        prop_oneof![5 => Just("compute:nova"), 1 => Just("network:router"), 2 => Just(DISTRIBUTED)];
    let flags = (seldom(), owner, any::<bool>());
    let described = (0..PORTS, any_segment(), bindings, flags).prop_map(
        |(number, (network, segment), bindings, (down, owner, port_security))| {
            let plain = port(number, network, segment);
            known(Port {
                admin_state_up: !down,
                device_owner: owner.into(),
                port_security,
                bindings: bindings.unwrap_or(plain.bindings.clone()),
                ..plain
            })
        },
    );
    let missing = (0..PORTS, lacking()).prop_map(|(id, port)| resource::<Port>(port_id(id), port));
    prop_oneof![5 => described, 1 => missing]
}

fn network_fact() -> impl Strategy<Value = Fact> {
    let described = (0..NETWORKS, seldom(), seldom(), seldom()).prop_map(|(id, a, b, broken)| {
        let mut segments = vec![segment_of(id, false, a), segment_of(id, true, b)];
        if broken {
            segments[1].segment_type = Err("junk".into());
        }
        network(id, segments)
    });
    let missing = (0..NETWORKS, lacking())
        .prop_map(|(id, it)| resource::<model::Network>(network_id(id), it));
    prop_oneof![5 => described, 1 => missing]
}

/// The port as given, or as the switch shows it at some other moment.
fn disturbed(port: impl Strategy<Value = SwitchPort>) -> impl Strategy<Value = Option<SwitchPort>> {
    let ofport = option::weighted(
        0.2,
        select(&[OfportState::Pending, OfportState::Failed][..]),
    );
    let port = (port, ofport, seldom()).prop_map(|(port, ofport, unsettled)| SwitchPort {
        ofport: ofport.unwrap_or(port.ofport),
        settled: !unsettled,
        ..port
    });
    option::weighted(0.8, port)
}

fn vif_fact() -> impl Strategy<Value = Fact> {
    let left_on = option::of((any_segment(), 1..=TAGS));
    let tagging = prop_oneof![
        Just(Tagging::Dead),
        (1..=TAGS).prop_map(|tag| Tagging::Access(local(tag))),
        option::of(0..=TAGS).prop_map(Tagging::Other),
    ];
    let parts = (0..PORTS, left_on, option::weighted(0.3, tagging), seldom());
    let vif = parts.prop_map(|(id, left_on, tagging, nameless)| {
        let mut port = match left_on {
            Some(((on, segment), tag)) => inherited_vif(id, on, segment.segment_type.unwrap(), tag),
            None => new_vif(id),
        };
        port.tagging = tagging.unwrap_or(port.tagging);
        if let (PortRole::Vif(vif), true) = (&mut port.role, nameless) {
            vif.id = None;
        }
        port
    });
    (0..PORTS, disturbed(vif)).prop_map(|(name, port)| Fact::SwitchPort(tap(name), port))
}

fn migration_fact() -> impl Strategy<Value = Fact> {
    let hosts = || select(&["there", "third"][..]).prop_map(String::from);
    let ends = select(&[MigrationEnd::Source, MigrationEnd::Target][..]);
    let parts = option::of((ends, hosts(), any_segment(), 0..3));
    let migration = (0..PORTS, parts).prop_map(|(number, parts)| {
        let migration = parts.map(|(end, other_host, (network, segment), step)| Migration {
            end,
            other_host,
            segment: segment.id,
            mac: port(number, network, segment).mac,
            is_activated: step > 0,
            is_direct: step > 1,
        });
        Fact::Migration(port_id(number), migration)
    });
    let endpoint = (hosts(), option::of(host_address()));
    prop_oneof![
        migration,
        endpoint.prop_map(|(host, address)| Fact::Endpoint(host, address))
    ]
}

fn sent_tag_fact() -> impl Strategy<Value = Fact> {
    let access = (1..=TAGS).prop_map(|tag| Tagging::Access(local(tag)));
    let tagging = option::of(prop_oneof![Just(Tagging::Dead), access]);
    (0..PORTS, tagging).prop_map(|(name, tagging)| Fact::TagSent(tap(name), tagging))
}

fn tunnel_type() -> impl Strategy<Value = TunnelType> {
    select(&TunnelType::ALL[..])
}

fn host_address() -> impl Strategy<Value = IpAddr> {
    (OWN..=4).prop_map(address)
}

fn any_peer() -> impl Strategy<Value = Peer> {
    (tunnel_type(), host_address()).prop_map(|(kind, address)| Peer { kind, address })
}

fn other_switch_fact() -> impl Strategy<Value = Fact> {
    let foreigner = (0..4, option::of((1..=3 * TAGS).prop_map(foreign)))
        .prop_map(|(name, port)| Fact::SwitchPort(format!("foreign{name}").into(), port));
    let tunnel = (any_peer(), seldom()).prop_flat_map(|(peer, duplicate)| {
        let (name, port) = tunnel(peer);
        let name = if duplicate {
            format!("{name}x").into()
        } else {
            name
        };
        disturbed(Just(port)).prop_map(move |port| Fact::SwitchPort(name.clone(), port))
    });
    let ends = [
        ("patch-tun", BridgeId::Integration, "patch-int"),
        ("patch-int", BridgeId::Tunnel, "patch-tun"),
        ("int-br-phys", BridgeId::Integration, "phy-br-phys"),
        ("int-br-phys", BridgeId::Integration, "nonexistent-peer"),
        ("phy-br-phys", PHYSICAL, "int-br-phys"),
        ("int-br-old", BridgeId::Integration, "phy-br-old"),
    ];
    let patch = (select(ends.to_vec()), 100..110u32).prop_flat_map(|((name, on, peer), ofport)| {
        let port = switch_port(on, ofport, PortRole::Patch { peer: peer.into() });
        disturbed(Just(port)).prop_map(move |port| Fact::SwitchPort(name.into(), port))
    });
    prop_oneof![foreigner, tunnel, patch]
}

fn mesh_fact() -> impl Strategy<Value = Fact> {
    prop_oneof![
        (tunnel_type(), vec(host_address(), 0..4)).prop_map(|(kind, all)| Fact::Mesh(kind, all)),
        (any_peer(), any::<bool>()).prop_map(|(peer, present)| Fact::MeshPeer(peer, present)),
    ]
}

fn fdb_fact() -> impl Strategy<Value = Fact> {
    let pair = || (20..24u8, 20..24u8).prop_map(|(guest, ip)| (mac(guest), guest_ip(ip)));
    let entries = || {
        let entry = option::of(pair())
            .prop_map(|pair| pair.map_or(FdbEntry::Flood, |(mac, ip)| FdbEntry::Unicast(mac, ip)));
        (any_segment(), vec((host_address(), entry), 0..5)).prop_map(
            |((on, segment), entries)| -> FdbEntries {
                fdb(on, segment.segment_type.unwrap(), &entries)
            },
        )
    };
    let change = (
        0..NETWORKS,
        host_address(),
        vec(pair(), 0..2),
        vec(pair(), 0..2),
    );
    prop_oneof![
        3 => entries().prop_map(Fact::FdbTable),
        1 => entries().prop_map(Fact::PartialFdbTable),
        3 => entries().prop_map(Fact::FdbAdd),
        3 => entries().prop_map(Fact::FdbRemove),
        1 => change.prop_map(|(on, host, before, after)| {
            Fact::FdbUpdate(AddressChange { network: network_id(on), host, before, after })
        }),
    ]
}

fn inherited_flows() -> impl Strategy<Value = Fact> {
    let flow = (1..=TAGS, vec(2..=4u32, 1..3)).prop_map(|(tag, to)| flood_flow(tag, &to));
    vec(flow, 0..8).prop_map(Fact::InheritedTunnelFlows)
}

fn routing_fact() -> impl Strategy<Value = Fact> {
    let macs =
        (OWN..=2, subsequence(vec![3, 4, 5], 0..=3)).prop_map(|(own, others)| Fact::DvrMacs {
            own: host_mac(own),
            others: others.into_iter().map(host_mac).collect(),
        });
    let delivery = (0..PORTS).prop_map(|port| (OfPort(1000 + u32::from(port)), mac(port as u8)));
    let router = delivery.clone().prop_map(|port| (port, host_mac(OWN)));
    let inherited = (vec(delivery, 0..6), vec(router, 0..3)).prop_map(|(deliveries, routers)| {
        Fact::InheritedRouting(plan::InheritedRouting {
            deliveries: deliveries.into_iter().collect(),
            routers: routers.into_iter().collect(),
        })
    });
    prop_oneof![macs, inherited]
}

fn rejection() -> impl Strategy<Value = Fact> {
    let owner = prop_oneof![
        (0..PORTS).prop_map(|port| Owner::Port(tap(port))),
        (0..PORTS)
            .prop_map(|port| Owner::Port(crate::trunks::inner(port, port < super::trunks::TRUNKS))),
        (1..=TAGS).prop_map(|tag| Owner::Network(local(tag))),
        any_peer().prop_map(Owner::Peer),
        (1..=TAGS, 20..24u8).prop_map(|(tag, guest)| Owner::RemoteMac(local(tag), mac(guest))),
        (0..GROUPS).prop_map(|group| Owner::SecurityGroup(group_id(group))),
        Just(Owner::Bridge(PHYSICAL)),
        Just(Owner::DvrHost(host_mac(3))),
    ];
    (owner, option::weighted(0.3, Just("full".into())))
        .prop_map(|(owner, reason)| Fact::Rejected(owner, reason))
}

fn policy_fact() -> impl Strategy<Value = Fact> {
    let set = || (0..GROUPS).prop_map(|group| SetId::Group(group_id(group)));
    let services = vec![
        Service::Any,
        Service::Ports(6, 22..=25),
        Service::Icmp {
            kind: 8,
            code: None,
        },
        Service::Protocol(47),
        Service::Ports(33, 80..=80),
    ];
    let remote = option::of(set()).prop_map(|set| set.map_or(Remote::Anywhere, Remote::Set));
    let direction = select(&[Direction::Ingress, Direction::Egress][..]);
    let spec =
        (select(services), remote, direction).prop_map(|(service, remote, direction)| RuleSpec {
            direction,
            ..admit(service, remote)
        });
    let member = (20..24u8).prop_map(|guest| Member {
        prefix: guest_ip(guest).into(),
        mac: None,
    });
    let device = (0..PORTS).prop_map(device);
    let device_rules = option::of(any::<bool>()).prop_map(|filters| match filters {
        None => DeviceRules::Missing,
        Some(false) => DeviceRules::AcceptAll,
        Some(true) => DeviceRules::Filter,
    });
    prop_oneof![
        4 => (0..GROUPS, any::<bool>(), vec(spec, 0..3)).prop_map(|(id, stateful, rules)| group(id, stateful, rules)),
        1 => (0..GROUPS, lacking()).prop_map(|(id, group)| Fact::Policy(PolicyChange::Group(group_id(id), group))),
        4 => (0..PORTS, subsequence(Vec::from_iter(0..GROUPS), 0..3)).prop_map(|(port, groups)| port_groups(port, &groups)),
        1 => (0..PORTS).prop_map(|port| Fact::Policy(PolicyChange::PortGroups(port_id(port), None))),
        4 => (set(), member, any::<bool>()).prop_map(|(set, member, present)| Fact::Policy(PolicyChange::Member(set, member, present))),
        2 => (device, device_rules).prop_map(|(device, rules)| Fact::DeviceRules(device, rules)),
        1 => option::weighted(0.2, Just("off".into())).prop_map(Fact::BridgingFault),
    ]
}

fn qos_fact() -> impl Strategy<Value = Fact> {
    let policies =
        [model::QosPolicy::default(), crate::qos::every_rule()].map(|it| Known::Is(it.into()));
    let rules = prop_oneof![5 => select(policies.to_vec()), 1 => lacking()];
    (0..PORTS, rules).prop_map(|(port, rules)| resource::<model::QosPolicy>(port_id(port), rules))
}

fn service_fact() -> impl Strategy<Value = Fact> {
    (0..PORTS, 0..4).prop_map(|(port, kind)| match kind {
        0 => resource::<model::Subnets>(port_id(port), Known::Unknown),
        1 => crate::services::saved(port),
        _ => crate::services::subnets(port),
    })
}

fn log_fact() -> impl Strategy<Value = Fact> {
    let verdict = option::of(select(&model::Verdict::ALL[..]));
    let logs = vec((verdict, option::of(0..GROUPS)), 0..3);
    prop_oneof![
        5 => (0..PORTS, logs).prop_map(|(port, logs)| crate::log::logs(port, &logs)),
        1 => (0..PORTS).prop_map(|port| resource::<model::PortLogs>(port_id(port), Known::Unknown)),
    ]
}

pub fn fact() -> impl Strategy<Value = Fact> {
    prop_oneof![
        7 => prop_oneof![6 => policy_fact(), 1 => log_fact()],
        4 => port_fact(),
        3 => network_fact(),
        4 => vif_fact(),
        4 => other_switch_fact(),
        3 => mesh_fact(),
        10 => fdb_fact(),
        1 => inherited_flows(),
        4 => super::trunks::fact(),
        1 => rejection(),
        2 => prop_oneof![routing_fact(), qos_fact()],
        3 => migration_fact(),
        1 => service_fact(),
        1 => sent_tag_fact(),
    ]
}
