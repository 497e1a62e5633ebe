//! Small, numbered things to tell the planner of.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use model::{
    Binding, BindingLevel, Direction, Family, FdbEntries, FdbEntry, Group, GroupId, Known, MacAddr,
    Network, NetworkId, Peer, PolicyChange, Port, PortId, Remote, Resource, Rule, RuleId, RuleSpec,
    Segment, SegmentId, SegmentType, Service, TunnelType, Update, Uuid,
};
use openflow::{Action, Flow, Match, OfPort};
use plan::{
    BridgeId, Config, DatapathType, Fact, FirewallConfig, FirewallDriver, LocalVlan, OfportState,
    PortName, PortRole, SwitchPort, Tagging, TunnelConfig, Vif, VlanRecord, pipeline,
};

pub const HERE: &str = "here";
/// The number of this host's own tunnel address.
pub const OWN: u8 = 1;
pub const DISTRIBUTED: &str = "network:router_interface_distributed";
pub const PHYSICAL: BridgeId = BridgeId::Physical(0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    NoTunnels,
    Mesh,
    L2population,
    ArpResponder,
    NativeFirewall,
    HybridFirewall,
    Distributed,
    DistributedNative,
    Qos,
    /// `dhcp`, `dns_forwarder` and `metadata_path`.
    Services,
    Taas,
    /// Local IPs and a smart NIC, under the hybrid firewall.
    Appliance,
    LoggedNative,
    LoggedHybrid,
}

pub fn config(mode: Mode) -> Config {
    let distributed_routing = matches!(mode, Mode::Distributed | Mode::DistributedNative);
    let logs = matches!(mode, Mode::LoggedNative | Mode::LoggedHybrid);
    let tunnels = TunnelConfig {
        bridge: "br-tun".into(),
        integration_patch: "patch-tun".into(),
        tunnel_patch: "patch-int".into(),
        local_ip: address(OWN),
        types: [TunnelType::Vxlan, TunnelType::Gre].into(),
        vxlan_udp_port: 4789,
        dont_fragment: true,
        checksum: false,
        dscp: None,
        l2_population: mode != Mode::Mesh,
        arp_responder: mode == Mode::ArpResponder || distributed_routing,
    };
    let config = Config {
        extensions: match mode {
            Mode::Qos => [plan::Extension::named("qos").unwrap()].into(),
            Mode::Appliance => [plan::Extension::named("local_ip").unwrap()].into(),
            Mode::Taas => [plan::Extension::named("taas").unwrap()].into(),
            _ if logs => [plan::Extension::named("log").unwrap()].into(),
            _ => [].into(),
        },
        static_nat: false,
        smart_nic: mode == Mode::Appliance,
        log: plan::LogConfig {
            rate: 100,
            burst: 25,
            names_rules: true,
        },
        qos_meter_bandwidth: false,
        fdb_devices: [].into(),
        integration_bridge: "br-int".into(),
        bridge_mappings: [("physnet1".into(), "br-phys".into())].into(),
        datapath_type: DatapathType::System,
        mac_table_size: 50_000,
        controller_target: "tcp:127.0.0.1:6633".into(),
        inactivity_probe: Duration::from_secs(10),
        igmp: None,
        veth_mtu: None,
        local_ip: Some(address(OWN)),
        tunnels: (mode != Mode::NoTunnels).then_some(tunnels),
        tunnel_link: ("to-tun".into(), "to-int".into()),
        services: Default::default(),
        distributed_routing,
        trunks: true,
        firewall: FirewallConfig {
            driver: match mode {
                Mode::NativeFirewall | Mode::DistributedNative | Mode::LoggedNative => {
                    FirewallDriver::Native
                }
                Mode::HybridFirewall | Mode::Appliance | Mode::LoggedHybrid => {
                    FirewallDriver::Hybrid
                }
                _ => FirewallDriver::Noop,
            },
            security_groups: true,
            native_stateless: true,
            ipset: true,
            prevent_arp_spoofing: true,
            ..FirewallConfig::default()
        },
    };
    match mode {
        Mode::Services => crate::services::turn_on(config),
        _ => config,
    }
}

/// A host's tunnel address.
pub fn address(host: u8) -> IpAddr {
    Ipv4Addr::new(192, 0, 2, host).into()
}

pub fn peer(host: u8) -> Peer {
    Peer {
        kind: TunnelType::Vxlan,
        address: address(host),
    }
}

pub fn mac(guest: u8) -> MacAddr {
    MacAddr::new(0xfa, 0x16, 0x3e, 0, 0, guest)
}

pub fn host_mac(host: u8) -> MacAddr {
    MacAddr::new(0xfa, 0x16, 0x3f, 0, 0, host)
}

pub fn host_macs(others: &[u8]) -> Fact {
    let others = others.iter().copied().map(host_mac).collect();
    Fact::DvrMacs {
        own: host_mac(OWN),
        others,
    }
}

pub fn guest_ip(guest: u8) -> IpAddr {
    Ipv4Addr::new(10, 0, 0, guest).into()
}

pub fn local(tag: u16) -> LocalVlan {
    LocalVlan::new(tag).unwrap()
}

/// Named as a hybrid plug is, which does for every driver.
pub fn tap(port: u16) -> PortName {
    format!("qvo{:.11}", port_id(port).to_string()).into()
}

/// What iptables calls the port.
pub fn device(port: u16) -> netfilter::Device {
    netfilter::Device::new(&tap(port).replace("qvo", "tap")).unwrap()
}

pub fn port_id(port: u16) -> PortId {
    PortId(Uuid::from_u128(u128::from(port) << 96))
}

pub fn network_id(network: u16) -> NetworkId {
    NetworkId(Uuid::from_u128(network.into()))
}

pub fn vlan(id: u16) -> SegmentType {
    SegmentType::new("vlan", Some("physnet1"), Some(id.into())).unwrap()
}

pub fn vxlan(key: u32) -> SegmentType {
    let kind = TunnelType::Vxlan;
    SegmentType::Tunnel { kind, key }
}

pub fn segment(segment: u16, segment_type: SegmentType) -> Segment {
    Segment {
        id: SegmentId(Uuid::from_u128(segment.into())),
        segment_type: Ok(segment_type),
    }
}

pub fn network(network: u16, segments: Vec<Segment>) -> Fact {
    let id = network_id(network);
    resource::<Network>(
        id,
        Known::Is(
            Network {
                id,
                segments,
                qos_policy: None,
                mtu: None,
            }
            .into(),
        ),
    )
}

pub fn binding(host: &str, active: bool, migrating_to: Option<&str>) -> Binding {
    Binding {
        host: host.into(),
        active,
        migrating_to: migrating_to.map(str::to_owned),
        vif_type: model::VifType::Ovs,
        vnic: model::Vnic::Normal,
    }
}

/// A guest's port that is bound here, without port security.
pub fn port(port: u16, network: u16, segment: Segment) -> Port {
    Port {
        qos_policy: None,
        id: port_id(port),
        network: network_id(network),
        mac: mac(port as u8),
        admin_state_up: true,
        active: false,
        device_owner: "compute:nova".into(),
        fixed_ips: vec![guest_ip(port as u8)].into(),
        address_pairs: Vec::new(),
        port_security: false,
        security_groups: [].into(),
        bindings: vec![binding(HERE, true, None)],
        tx_steering: None,
        dhcp: Default::default(),
        labels: model::Labels::default(),
        levels: vec![BindingLevel {
            host: HERE.into(),
            level: 0,
            segment: Some(segment),
        }],
    }
}

pub fn resource<T: Resource>(id: T::Id, known: Known<T>) -> Fact {
    Fact::Resource(Update::new(id, known))
}

pub fn known(port: Port) -> Fact {
    resource::<Port>(port.id, Known::Is(port.into()))
}

pub fn switch_port(bridge: BridgeId, ofport: u32, role: PortRole) -> SwitchPort {
    SwitchPort {
        bridge,
        ofport: OfportState::Valid(OfPort(ofport)),
        tagging: Tagging::Other(None),
        settled: true,
        role,
    }
}

fn vif(port: u16, record: Option<VlanRecord>) -> SwitchPort {
    let vif = Vif {
        meter_ids: Default::default(),
        id: Some(port_id(port)),
        attached_mac: Some(mac(port as u8)),
        incarnation: 0,
        inherited: record.is_some(),
        migrated: false,
        is_representor: false,
        record,
    };
    let ofport = 1000 + u32::from(port);
    switch_port(BridgeId::Integration, ofport, PortRole::Vif(vif))
}

/// A tap that has just been plugged. Its ofport is 1000 more than its number.
pub fn new_vif(port: u16) -> SwitchPort {
    vif(port, None)
}

/// A tap as an earlier agent left it, forwarding on `tag`.
pub fn inherited_vif(port: u16, network: u16, segment_type: SegmentType, tag: u16) -> SwitchPort {
    let record = VlanRecord {
        vlan: local(tag),
        network: network_id(network),
        segment_type,
    };
    SwitchPort {
        tagging: Tagging::Access(local(tag)),
        ..vif(port, Some(record))
    }
}

/// A port that is not Neutron's.
pub fn foreign(tag: u16) -> SwitchPort {
    SwitchPort {
        tagging: Tagging::Other(Some(tag)),
        ..switch_port(
            BridgeId::Integration,
            9000 + u32::from(tag),
            PortRole::Other,
        )
    }
}

/// The ofport of a VXLAN tunnel is the number of its host.
pub fn tunnel(peer: Peer) -> (PortName, SwitchPort) {
    let IpAddr::V4(address) = peer.address else {
        panic!("{peer} is not on the underlay");
    };
    let base = if peer.kind == TunnelType::Vxlan {
        0
    } else {
        50
    };
    let remote_ip = address.to_string();
    let ofport = base + u32::from(address.octets()[3]);
    (
        format!("{}-{:08x}", peer.kind, address.to_bits()).into(),
        switch_port(
            BridgeId::Tunnel,
            ofport,
            PortRole::Tunnel { peer, remote_ip },
        ),
    )
}

pub fn flood_flow(tag: u16, ofports: &[u32]) -> Flow {
    let outputs = ofports.iter().map(|&port| Action::Output(OfPort(port)));
    Flow::new(
        pipeline::tunnel::FLOOD.number,
        1,
        Match::any().vlan(tag),
        outputs,
    )
}

pub fn flood(host: u8) -> (IpAddr, FdbEntry) {
    (address(host), FdbEntry::Flood)
}

pub fn station(host: u8, guest: u8) -> (IpAddr, FdbEntry) {
    let entry = FdbEntry::Unicast(mac(guest), guest_ip(guest));
    (address(host), entry)
}

pub fn fdb(network: u16, segment_type: SegmentType, entries: &[(IpAddr, FdbEntry)]) -> FdbEntries {
    FdbEntries {
        network: network_id(network),
        segment_type,
        entries: entries.to_vec(),
    }
}

pub fn group_id(group: u16) -> GroupId {
    GroupId(Uuid::from_u128(group.into()))
}

pub fn admit(service: Service, remote: Remote) -> RuleSpec {
    RuleSpec {
        direction: Direction::Ingress,
        family: Family::V4,
        service,
        remote,
    }
}

pub fn group(group: u16, stateful: bool, allowances: Vec<RuleSpec>) -> Fact {
    let group = group_id(group);
    let rule = |(place, spec)| {
        Rule {
            id: RuleId(Uuid::from_u128(place)),
            group,
            allows: Ok(spec),
        }
        .into()
    };
    let rules = (0..).zip(allowances).map(rule).collect();
    Fact::Policy(PolicyChange::Group(
        group,
        Known::Is(Group { stateful, rules }.into()),
    ))
}

pub fn port_groups(port: u16, groups: &[u16]) -> Fact {
    let groups = groups.iter().copied().map(group_id).collect();
    Fact::Policy(PolicyChange::PortGroups(port_id(port), Some(groups)))
}
