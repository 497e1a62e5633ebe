//! Neutron's database, and its objects as they go on the wire.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use model::{MacAddr, Uuid};
use neutron::{ResourceType, Version};
use serde_json::{Value, json};

use super::qos::{self, QosPolicy};
use super::trunks::Trunk;
use super::uuid;

pub const GROUPS: usize = 3;
pub const PHYSNET: &str = "physnet1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(pub u8);

/// The host whose agent is under test.
pub const HERE: Host = Host(1);

impl Host {
    pub fn name(self) -> String {
        format!("host{}", self.0)
    }

    pub fn address(self) -> IpAddr {
        Ipv4Addr::new(192, 0, 2, self.0).into()
    }

    /// What it puts in place of a distributed router's MAC.
    pub fn mac_bits(self) -> u64 {
        0xfa16_3f00_0000 | u64::from(self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SegmentType {
    Flat,
    Vlan(u16),
    Vxlan(u32),
}

#[derive(Clone, Debug)]
pub struct Network {
    pub segment_type: SegmentType,
    pub qos_policy: Option<u64>,
    pub revision: u64,
}

/// A live migration's second binding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Migration {
    To(Host),
    /// The target's binding has been activated, and this one is yet to be deleted.
    From(Host),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub number: u64,
    pub network: usize,
    pub address: Ipv4Addr,
    pub pair: Option<Ipv4Addr>,
    /// It also has the [`twin`] of its address, and of its pair.
    pub has_ipv6: bool,
    /// Otherwise it is a DHCP server's or a router's.
    pub is_guest: bool,
    /// It is this host's copy of a distributed router's interface.
    pub is_router: bool,
    /// It is never plugged by itself, and is in a trunk at times.
    pub is_subport: bool,
    /// It is an SR-IOV port, which another agent on its host serves.
    pub is_direct: bool,
    pub admin_up: bool,
    pub port_security: bool,
    pub groups: BTreeSet<usize>,
    pub qos_policy: Option<u64>,
    pub host: Option<Host>,
    pub migration: Option<Migration>,
    /// Its active binding has been undone, and is about to be made again.
    pub being_bound: bool,
    pub active: bool,
    /// The server writes it in a way that cannot be read.
    pub garbled: bool,
    pub deleted: bool,
    pub revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remote {
    Anywhere,
    Prefix(Ipv4Addr, u8),
    Group(usize),
    AddressGroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub group: usize,
    pub ingress: bool,
    /// Its prefix is then the [`twin`] of the one given.
    pub is_ipv6: bool,
    /// TCP ports, or else any protocol.
    pub ports: Option<(u16, u16)>,
    pub remote: Remote,
}

#[derive(Clone, Default)]
pub struct Cloud {
    pub networks: Vec<Network>,
    /// Deleted ports stay, as senders that are no longer members of anything.
    pub ports: BTreeMap<u64, Port>,
    pub rules: BTreeMap<u64, Rule>,
    pub group_revisions: [u64; GROUPS],
    pub address_group: BTreeSet<IpAddr>,
    pub address_group_revision: u64,
    pub endpoints: BTreeSet<Host>,
    pub qos_policies: BTreeMap<u64, QosPolicy>,
    /// The hosts that have a MAC for distributed routing.
    pub routing_hosts: BTreeSet<Host>,
    /// By their parents.
    pub trunks: BTreeMap<u64, Trunk>,
}

pub fn version(kind: ResourceType) -> Version {
    match kind {
        ResourceType::Port => Version(1, 11),
        ResourceType::SecurityGroup => Version(1, 6),
        ResourceType::AddressGroup | ResourceType::Subnet => Version(1, 2),
        ResourceType::QosPolicy => Version(1, 10),
        _ => Version(1, 3),
    }
}

pub fn object(kind: ResourceType, data: Value) -> Value {
    let mut object = child(data);
    object["versioned_object.version"] = version(kind).to_string().into();
    object
}

pub fn child(data: Value) -> Value {
    Value::from_iter([("versioned_object.data", data)])
}

pub fn tombstone(kind: ResourceType, id: Uuid) -> Value {
    object(kind, json!({"id": id}))
}

/// Every subnet has the same addresses, as tenants' do.
pub fn subnet_object(id: Uuid) -> Value {
    let is_ipv6 = id == subnet_id(id.as_u64_pair().1 as usize, true);
    let cidr = if is_ipv6 {
        "fd00:0:0:1::/64"
    } else {
        "10.0.0.0/8"
    };
    object(ResourceType::Subnet, json!({"id": id, "cidr": cidr}))
}

fn subnet_id(network: usize, is_ipv6: bool) -> Uuid {
    uuid(if is_ipv6 { 0x6 } else { 0x4 }, network as u64)
}

/// The IPv6 address that ends in an IPv4 one.
pub fn twin(address: Ipv4Addr) -> IpAddr {
    let subnet = Ipv6Addr::new(0xfd00, 0, 0, 1, 0, 0, 0, 0);
    Ipv6Addr::from_bits(subnet.to_bits() | u128::from(address.to_bits())).into()
}

pub fn network_id(network: usize) -> Uuid {
    uuid(0xe, network as u64)
}

pub fn group_id(group: usize) -> Uuid {
    uuid(0xc, group as u64)
}

pub fn rule_id(rule: u64) -> Uuid {
    uuid(0xb, rule)
}

pub fn address_group_id() -> Uuid {
    uuid(0xf, 0)
}

pub fn mac(bits: u64) -> MacAddr {
    let [_, _, bytes @ ..] = bits.to_be_bytes();
    bytes.into()
}

impl Port {
    pub fn new(number: u64, network: usize, address: Ipv4Addr, host: Host) -> Self {
        Self {
            number,
            network,
            address,
            pair: None,
            has_ipv6: false,
            is_guest: true,
            is_router: false,
            is_subport: false,
            is_direct: false,
            admin_up: true,
            port_security: true,
            groups: BTreeSet::new(),
            qos_policy: None,
            host: Some(host),
            migration: None,
            being_bound: false,
            active: false,
            garbled: false,
            deleted: false,
            revision: 0,
        }
    }

    pub fn id(&self) -> Uuid {
        uuid(0xa, self.number)
    }

    pub fn mac_bits(&self) -> u64 {
        0xfa16_0000_0000 | self.number
    }

    pub fn mac(&self) -> MacAddr {
        mac(self.mac_bits())
    }

    /// One of its addresses, in each family that it has.
    pub fn in_its_families(&self, address: Ipv4Addr) -> Vec<IpAddr> {
        let mut addresses = vec![address.into()];
        if self.has_ipv6 {
            addresses.push(twin(address));
        }
        addresses
    }

    /// Its address in the family of `other`.
    pub fn address_like(&self, other: IpAddr) -> IpAddr {
        match other {
            IpAddr::V4(_) => self.address.into(),
            IpAddr::V6(_) => twin(self.address),
        }
    }

    fn device_owner(&self) -> &'static str {
        if self.is_subport {
            self.host.map_or("", |_| "trunk:subport")
        } else if self.is_guest {
            "compute:nova"
        } else if self.is_router {
            "network:router_interface_distributed"
        } else {
            "network:dhcp"
        }
    }

    /// The host that l2population's tables have it on.
    pub fn active_on(&self) -> Option<Host> {
        self.host.filter(|_| self.active && !self.deleted)
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.migration, Some(Migration::To(_)))
    }

    /// The host that must be sent its traffic. A guest runs on while it migrates, with its port down.
    pub fn running_on(&self) -> Option<Host> {
        self.host
            .filter(|_| (self.active || self.is_leaving()) && !self.deleted)
    }
}

impl Cloud {
    pub fn port_object(&self, port: &Port) -> Value {
        let binding = |host: Host, status, is_bound: bool, migrating_to: Option<Host>| {
            // Its levels name the hosts, and its binding none.
            if port.is_router {
                return child(json!({"host": "", "status": status, "vif_type": "distributed"}));
            }
            let profile = json!({"migrating_to": migrating_to.map(Host::name)}).to_string();
            let vif_type = match (is_bound, port.is_direct) {
                (false, _) => "unbound",
                (true, false) => "ovs",
                (true, true) => "hw_veb",
            };
            child(
                json!({"host": host.name(), "status": status, "vif_type": vif_type, "profile": profile}),
            )
        };
        let (target, inactive) = match port.migration {
            Some(Migration::To(target)) => {
                (Some(target), Some(binding(target, "INACTIVE", true, None)))
            }
            Some(Migration::From(source)) => {
                (None, Some(binding(source, "INACTIVE", false, port.host)))
            }
            None => (None, None),
        };
        let active = port
            .host
            .map(|host| binding(host, "ACTIVE", !port.being_bound, target));
        let bindings = active.into_iter().chain(inactive);
        let bound_hosts = port
            .host
            .filter(|_| !port.being_bound)
            .into_iter()
            .chain(target);
        let level = |host: Host| {
            child(json!({"host": host.name(), "level": 0, "segment": self.segment(port.network)}))
        };
        let mac = port.mac().to_string();
        let pairs = (port.pair.into_iter())
            .flat_map(|pair| port.in_its_families(pair))
            .map(|pair| child(json!({"mac_address": mac, "ip_address": pair})));
        let fixed = port
            .in_its_families(port.address)
            .into_iter()
            .map(|address| {
                let subnet = subnet_id(port.network, address.is_ipv6());
                child(json!({"ip_address": address, "subnet_id": subnet}))
            });
        let data = json!({
            "id": port.id(),
            "revision_number": port.revision,
            "network_id": network_id(port.network),
            "mac_address": if port.garbled { "garbled" } else { &mac },
            "admin_state_up": port.admin_up,
            "status": if port.active { "ACTIVE" } else { "DOWN" },
            "device_owner": port.device_owner(),
            "fixed_ips": Vec::from_iter(fixed),
            "allowed_address_pairs": Vec::from_iter(pairs),
            "security": child(json!({"port_security_enabled": port.port_security})),
            "security_group_ids": Vec::from_iter(port.groups.iter().copied().map(group_id)),
            "qos_policy_id": port.qos_policy.map(qos::policy_id),
            "bindings": Vec::from_iter(bindings),
            "binding_levels": Vec::from_iter(bound_hosts.map(level)),
        });
        object(ResourceType::Port, data)
    }

    pub fn network_object(&self, network: usize) -> Value {
        let data = json!({
            "id": network_id(network),
            "revision_number": self.networks[network].revision,
            "qos_policy_id": self.networks[network].qos_policy.map(qos::policy_id),
            "segments": [self.segment(network)],
        });
        object(ResourceType::Network, data)
    }

    pub fn group_object(&self, group: usize) -> Value {
        let rules = self.rules.iter().filter(|(_, rule)| rule.group == group);
        let data = json!({
            "id": group_id(group),
            "revision_number": self.group_revisions[group],
            "stateful": true,
            "rules": Vec::from_iter(rules.map(|(&number, _)| self.rule_object(number))),
        });
        object(ResourceType::SecurityGroup, data)
    }

    pub fn rule_object(&self, number: u64) -> Value {
        let rule = self.rules[&number];
        let mut data = json!({
            "id": rule_id(number),
            "revision_number": 0,
            "security_group_id": group_id(rule.group),
            "direction": if rule.ingress { "ingress" } else { "egress" },
            "ethertype": if rule.is_ipv6 { "IPv6" } else { "IPv4" },
            "protocol": rule.ports.map(|_| "tcp"),
            "port_range_min": rule.ports.map(|(low, _)| low),
            "port_range_max": rule.ports.map(|(_, high)| high),
        });
        match rule.remote {
            Remote::Anywhere => {}
            Remote::Prefix(address, length) if rule.is_ipv6 => {
                data["remote_ip_prefix"] = format!("{}/{}", twin(address), 96 + length).into()
            }
            Remote::Prefix(address, length) => {
                data["remote_ip_prefix"] = format!("{address}/{length}").into()
            }
            Remote::Group(group) => data["remote_group_id"] = json!(group_id(group)),
            Remote::AddressGroup => data["remote_address_group_id"] = json!(address_group_id()),
        }
        object(ResourceType::SecurityGroupRule, data)
    }

    pub fn address_group_object(&self) -> Value {
        let addresses = self.address_group.iter().map(|address| {
            let length = if address.is_ipv6() { 128 } else { 32 };
            child(json!({"address": format!("{address}/{length}")}))
        });
        let data = json!({
            "id": address_group_id(),
            "revision_number": self.address_group_revision,
            "addresses": Vec::from_iter(addresses),
        });
        object(ResourceType::AddressGroup, data)
    }

    fn segment(&self, network: usize) -> Value {
        let (kind, physnet, id) = match self.networks[network].segment_type {
            SegmentType::Flat => ("flat", Some(PHYSNET), None),
            SegmentType::Vlan(id) => ("vlan", Some(PHYSNET), Some(id.into())),
            SegmentType::Vxlan(key) => ("vxlan", None, Some(key)),
        };
        child(json!({
            "id": uuid(0x5, network as u64),
            "network_type": kind,
            "physical_network": physnet,
            "segmentation_id": id,
        }))
    }
}
