//! What the server's data allows, by the API's meaning alone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::models::cloud::{Cloud, HERE, Migration, Port, Remote, Rule, SegmentType, twin};

#[derive(Clone, Default)]
struct Rights {
    open_here: bool,
    /// It is bound or migrating here, so subports of it are wired, even if it is down.
    belongs_here: bool,
    is_subport: bool,
    unfiltered: bool,
    groups: BTreeSet<usize>,
    addresses: BTreeSet<IpAddr>,
}

/// One version of the policy, or what any or all of several allowed. Each object reaches an agent
/// by itself, so any version of one may meet any version of another.
#[derive(Clone, Default)]
pub struct Policy {
    ports: BTreeMap<u64, Rights>,
    rules: BTreeSet<Rule>,
    members: BTreeSet<(Remote, IpAddr)>,
    networks: BTreeMap<SegmentType, usize>,
    subports: BTreeSet<(u64, Carriage)>,
}

/// How a subport reaches its guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Carriage {
    pub parent: u64,
    pub tag: u16,
}

fn belongs_here(port: &Port) -> bool {
    // Neutron's own ports and subports are not held to the host that they are bound to.
    port.host == Some(HERE)
        || port.migration == Some(Migration::To(HERE))
        || ((!port.is_guest || port.is_subport) && port.host.is_some())
}

/// A subport also needs its trunk.
pub fn is_open_here(port: &Port) -> bool {
    belongs_here(port) && port.admin_up && !port.deleted && !port.garbled
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl Policy {
    pub fn of(cloud: &Cloud) -> Self {
        let mut policy = Self::default();
        policy.widen(cloud);
        policy
    }

    pub fn widen(&mut self, cloud: &Cloud) {
        self.rules.extend(cloud.rules.values());
        self.members.extend(
            cloud
                .address_group
                .iter()
                .map(|&address| (Remote::AddressGroup, address)),
        );
        self.networks.extend(
            cloud
                .networks
                .iter()
                .zip(0..)
                .map(|(network, index)| (network.segment_type, index)),
        );
        for (&parent, trunk) in &cloud.trunks {
            for (&port, &tag) in &trunk.subports {
                self.subports.insert((port, Carriage { parent, tag }));
            }
        }
        for port in cloud.ports.values() {
            let rights = self.ports.entry(port.number).or_default();
            rights.is_subport = port.is_subport;
            if port.deleted || port.garbled {
                continue;
            }
            rights.belongs_here |= belongs_here(port);
            rights.open_here |= is_open_here(port);
            rights.unfiltered |= !port.port_security || !port.is_guest;
            rights.groups.extend(&port.groups);
            let addresses = [port.address].into_iter().chain(port.pair);
            for address in addresses.flat_map(|address| port.in_its_families(address)) {
                rights.addresses.insert(address);
                self.members.extend(
                    port.groups
                        .iter()
                        .map(|&group| (Remote::Group(group), address)),
                );
            }
        }
    }

    pub fn narrow(&mut self, other: &Self) {
        self.rules.retain(|rule| other.rules.contains(rule));
        self.members.retain(|member| other.members.contains(member));
        self.subports
            .retain(|subport| other.subports.contains(subport));
        for (number, rights) in &mut self.ports {
            let other = other.ports.get(number).cloned().unwrap_or_default();
            rights.belongs_here &= other.belongs_here;
            rights.open_here &= other.open_here;
            rights.unfiltered &= other.unfiltered;
            rights.groups = &rights.groups & &other.groups;
            rights.addresses = &rights.addresses & &other.addresses;
        }
    }

    pub fn network_on(&self, segment_type: SegmentType) -> Option<usize> {
        self.networks.get(&segment_type).copied()
    }

    pub fn opens(&self, port: u64) -> bool {
        let rights = &self.ports[&port];
        let is_carried = |(subport, by): &(u64, Carriage)| {
            *subport == port && self.ports[&by.parent].belongs_here
        };
        rights.open_here && (!rights.is_subport || self.subports.iter().any(is_carried))
    }

    pub fn belongs_here(&self, port: u64) -> bool {
        self.ports[&port].belongs_here
    }

    pub fn carries(&self, port: u64, by: Carriage) -> bool {
        if by.tag == 0 {
            return port == by.parent;
        }
        self.subports.contains(&(port, by))
    }

    pub fn lets_claim(&self, port: u64, address: IpAddr) -> bool {
        let rights = &self.ports[&port];
        rights.unfiltered || rights.addresses.contains(&address)
    }

    /// Whether `port` may take part in a TCP connection to `service`, which comes in or goes out.
    pub fn lets_connect(&self, port: u64, ingress: bool, peer: IpAddr, service: u16) -> bool {
        let rights = &self.ports[&port];
        let allows = |rule: &Rule| {
            rule.ingress == ingress
                && rule.is_ipv6 == peer.is_ipv6()
                && rights.groups.contains(&rule.group)
                && rule
                    .ports
                    .is_none_or(|(low, high)| low <= service && service <= high)
                && match rule.remote {
                    Remote::Anywhere => true,
                    Remote::Prefix(prefix, length) => {
                        let prefix = if rule.is_ipv6 {
                            twin(prefix)
                        } else {
                            prefix.into()
                        };
                        (bits(prefix) ^ bits(peer)) >> (32 - length) == 0
                    }
                    set => self.members.contains(&(set, peer)),
                }
        };
        rights.unfiltered || self.rules.iter().any(allows)
    }
}
