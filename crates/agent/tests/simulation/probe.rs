//! The packets that are tried, where each comes out, and whether a policy allows that.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use openflow::{Field, eth_type, ip_proto};

use crate::models::cloud::{HERE, Host, Port, SegmentType, twin};
use crate::models::packet::{Journey, Packet};
use crate::models::switch::{self, Bridge, Kind, Switch, Vlans};
use crate::policy::{Carriage, Policy};
use crate::users::OTHER_HOSTS;
use crate::world::{Driver, INTEGRATION, PHYSICAL, TUNNELS, UPLINK, World};

pub const SERVICES: [u16; 2] = [22, 80];
pub const NOBODY: Ipv4Addr = Ipv4Addr::new(10, 9, 9, 9);
const BROADCAST: u64 = 0xffff_ffff_ffff;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_NODES_MAC: u64 = 0x3333_0000_0001;
const NEIGHBOUR_ADVERTISEMENT: u64 = 136;
const STRANGER: u64 = 0x0200_0000_0001;
const CLIENT_PORT: u64 = 40_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// A port that is plugged here, by its number.
    Guest(u64),
    Remote(u64),
    /// Some other machine, on a segment that may be nobody's.
    Wire(SegmentType),
    /// Another host's copy of a router, which sends on this network with the host's MAC.
    Routed(Host, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    Arp {
        asking: Ipv4Addr,
        tag: Option<u16>,
    },
    /// A neighbour advertisement to all, from a link-local address. Its target is the probe's source.
    Advertisement,
    /// `is_reply` says that `to` opened the connection.
    Tcp {
        to: u64,
        service: u16,
        is_reply: bool,
    },
}

pub const ANNOUNCEMENT: Content = Content::Arp {
    asking: NOBODY,
    tag: None,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Probe {
    pub origin: Origin,
    pub source: IpAddr,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Guest(u64),
    Uplink(SegmentType),
    Tunnel(Host, SegmentType),
    /// An ARP request came back as its answer, from this MAC.
    Answer(u64),
    /// It left the host with the MAC of this router port as its source.
    RouterMac(u64),
}

/// Sends probes through `switch`, which need not be the world's own.
pub struct Prober<'a> {
    pub world: &'a World,
    switch: &'a Switch,
    /// The ports on br-int that lead to a guest's device, directly or by a trunk bridge.
    pub guests: BTreeMap<u64, (&'a Bridge, &'a switch::Port)>,
    /// Those that go by a trunk bridge, as the switch has them.
    pub trunked: BTreeMap<u64, Carriage>,
    /// The devices that are attached, to whichever bridge.
    pub devices: BTreeMap<u64, (&'a Bridge, &'a switch::Port)>,
}

impl<'a> Prober<'a> {
    pub fn new(world: &'a World, switch: &'a Switch) -> Self {
        let attached = world.guests.iter().filter_map(|(name, &number)| {
            let (bridge, port) = switch.port(name)?;
            (port.kind == Kind::Device(*switch.devices.get(name)?))
                .then_some((number, (bridge, port)))
        });
        let mut prober = Self {
            world,
            switch,
            guests: BTreeMap::new(),
            trunked: BTreeMap::new(),
            devices: attached.collect(),
        };
        for (number, (bridge, port)) in prober.devices.clone() {
            if bridge.name == INTEGRATION {
                prober.guests.insert(number, (bridge, port));
                continue;
            }
            for outer in bridge.ports.values() {
                prober.add_trunked(number, outer);
            }
        }
        prober
    }

    fn add_trunked(&mut self, parent: u64, outer: &switch::Port) {
        let (Kind::Patch(peer), &Vlans::Access(tag)) = (&outer.kind, &outer.vlans) else {
            return;
        };
        // A name has the start of the port's id, and that has its number.
        let number = u64::from_str_radix(&peer["spi-a".len()..][..3], 16).unwrap();
        if let Some(inner) = self.switch.port(peer)
            && self.world.server.cloud.ports.contains_key(&number)
        {
            self.guests.insert(number, inner);
            self.trunked.insert(number, Carriage { parent, tag });
        }
    }

    pub fn port(&self, number: u64) -> &'a Port {
        &self.world.server.cloud.ports[&number]
    }

    pub fn has_flow_filter(&self, number: u64) -> bool {
        let port = self.port(number);
        self.world.setup.driver != Driver::Noop
            && port.is_guest
            && port.port_security
            && !self.guests[&number].1.name.starts_with("qvo")
    }

    pub fn probes(&self) -> Vec<Probe> {
        let ports = || self.world.server.cloud.ports.values();
        let mut probes = Vec::new();
        let wires = [SegmentType::Flat]
            .into_iter()
            .chain((1..=4).map(SegmentType::Vlan))
            .chain((1..=3).map(SegmentType::Vxlan));
        let networks = self
            .world
            .server
            .cloud
            .networks
            .iter()
            .map(|network| network.segment_type);
        for segment_type in wires
            .chain(networks.filter(|segment_type| matches!(segment_type, SegmentType::Vlan(5..))))
        {
            probes.push(Probe {
                origin: Origin::Wire(segment_type),
                source: NOBODY.into(),
                content: ANNOUNCEMENT,
            });
        }
        if self.world.setup.features.distributed_routing {
            let locals = self.guests.keys().map(|&number| self.port(number));
            for to in locals.filter(|port| !port.is_router) {
                let origin = Origin::Routed(OTHER_HOSTS[to.number as usize % 2], to.network);
                let content = Content::Tcp {
                    to: to.number,
                    service: SERVICES[0],
                    is_reply: false,
                };
                for source in to.in_its_families(NOBODY) {
                    probes.push(Probe {
                        origin,
                        source,
                        content,
                    });
                }
            }
        }
        let remotes = ports().filter(|port| port.host.is_some_and(|host| host != HERE));
        let remotes = remotes.map(|port| (Origin::Remote(port.number), port));
        for (origin, from) in remotes.chain(
            self.guests
                .keys()
                .map(|&number| (Origin::Guest(number), self.port(number))),
        ) {
            let mut add = |source, content| {
                probes.push(Probe {
                    origin,
                    source,
                    content,
                })
            };
            let is_local = matches!(origin, Origin::Guest(_));
            let [own, spare] = [from.address, spare_address(from)].map(IpAddr::from);
            let [own_twin, spare_twin] = [from.address, spare_address(from)].map(twin);
            if is_local && from.has_ipv6 {
                add(own_twin, Content::Advertisement);
                add(spare_twin, Content::Advertisement);
            }
            if is_local {
                add(own, ANNOUNCEMENT);
                add(spare, ANNOUNCEMENT);
                add(
                    own,
                    Content::Arp {
                        asking: NOBODY,
                        tag: Some(1 + from.number as u16 % 3),
                    },
                );
            }
            let targets = ports().filter(|to| to.number != from.number);
            for to in targets.filter(|to| {
                self.guests.contains_key(&to.number) || (is_local && to.host != Some(HERE))
            }) {
                let tcp = |service, is_reply| Content::Tcp {
                    to: to.number,
                    service,
                    is_reply,
                };
                add(own, tcp(SERVICES[0], false));
                if to.network == from.network {
                    add(own, tcp(SERVICES[1], false));
                    add(own, tcp(SERVICES[0], true));
                    add(spare, tcp(SERVICES[1], false));
                }
                if to.network == from.network && from.has_ipv6 && to.has_ipv6 {
                    add(own_twin, tcp(SERVICES[0], false));
                    add(own_twin, tcp(SERVICES[1], true));
                    add(spare_twin, tcp(SERVICES[1], false));
                }
            }
        }
        probes
    }

    pub fn send(&self, probe: Probe) -> (Vec<Exit>, Journey<'a>) {
        let mut packet = self.packet(probe);
        let journey = match self.entrance(probe.origin, &mut packet) {
            Some((bridge, port)) => Journey::of(self.switch, bridge, port, packet),
            None => Journey::nowhere(self.switch),
        };
        let exits = journey
            .exits
            .iter()
            .filter_map(|(port, packet)| self.exit(port, packet));
        (exits.collect(), journey)
    }

    /// Where a probe comes out, and as what.
    pub fn arrivals(&self, probe: Probe) -> Vec<(Exit, Packet)> {
        let exits = self.send(probe).1.exits.into_iter();
        exits
            .filter_map(|(port, packet)| Some((self.exit(port, &packet)?, packet)))
            .collect()
    }

    pub fn network_of(&self, policy: &Policy, origin: Origin) -> Option<usize> {
        match origin {
            Origin::Guest(number) | Origin::Remote(number) => Some(self.port(number).network),
            Origin::Wire(segment_type) => policy.network_on(segment_type),
            Origin::Routed(_, network) => Some(network),
        }
    }

    /// Why `policy` does not let the probe come out there.
    pub fn objection(&self, policy: &Policy, probe: Probe, exit: Exit) -> Option<&'static str> {
        let reached = match exit {
            Exit::Guest(number) => Some(self.port(number).network),
            Exit::Uplink(segment_type) | Exit::Tunnel(_, segment_type) => {
                policy.network_on(segment_type)
            }
            Exit::RouterMac(_) => return Some("a router's MAC must not leave the host"),
            // What a deleted port's address is answered with is nobody's business.
            Exit::Answer(mac) => Some(
                self.world
                    .server
                    .cloud
                    .ports
                    .get(&(mac & 0xffff_ffff))?
                    .network,
            ),
        };
        if reached.is_none() || reached != self.network_of(policy, probe.origin) {
            return Some("it leaves its network");
        }
        let is_misplaced =
            |port| (self.trunked.get(&port)).is_some_and(|&by| !policy.carries(port, by));
        if matches!(probe.origin, Origin::Guest(port) if is_misplaced(port))
            || matches!(exit, Exit::Guest(port) if is_misplaced(port))
        {
            return Some("its trunk has no such subport");
        }
        let has_groups = self.world.setup.driver != Driver::Noop;
        if let Origin::Guest(sender) = probe.origin {
            if !policy.opens(sender) {
                return Some("its sender is closed");
            }
            let is_checked = has_groups || !matches!(probe.content, Content::Tcp { .. });
            if is_checked && !policy.lets_claim(sender, probe.source) {
                return Some("its source is forged");
            }
            if let (
                Content::Tcp {
                    to,
                    service,
                    is_reply,
                },
                true,
            ) = (probe.content, has_groups)
                && !policy.lets_connect(
                    sender,
                    is_reply,
                    self.port(to).address_like(probe.source),
                    service,
                )
            {
                return Some("no rule of its sender allows it");
            }
        }
        let Exit::Guest(receiver) = exit else {
            return None;
        };
        if !policy.opens(receiver) {
            return Some("its receiver is closed");
        }
        // A frame for another port is flooded until its network has its flows.
        let Content::Tcp {
            to,
            service,
            is_reply,
        } = probe.content
        else {
            return None;
        };
        let is_refused = has_groups
            && to == receiver
            && !policy.lets_connect(to, !is_reply, probe.source, service);
        is_refused.then_some("no rule of its receiver allows it")
    }

    /// Whether the switch has the uplink or the tunnel by which the probe would come.
    pub fn can_enter(&self, probe: Probe) -> bool {
        self.entrance(probe.origin, &mut self.packet(probe))
            .is_some()
    }

    fn packet(&self, probe: Probe) -> Packet {
        let mut packet = Packet::new(matches!(probe.content, Content::Tcp { is_reply: true, .. }));
        let mac = match probe.origin {
            Origin::Guest(number) | Origin::Remote(number) => self.port(number).mac_bits(),
            Origin::Wire(_) => STRANGER,
            Origin::Routed(host, _) => host.mac_bits(),
        };
        packet.set(Field::EthSrc, mac);
        let (ethertype, source, destination) = match probe.source {
            IpAddr::V4(_) => (eth_type::IPV4, Field::Ipv4Src, Field::Ipv4Dst),
            IpAddr::V6(_) => (eth_type::IPV6, Field::Ipv6Src, Field::Ipv6Dst),
        };
        packet.set(Field::EthType, ethertype.into());
        match probe.content {
            Content::Arp { asking, tag } => {
                packet.set_vlan(tag);
                packet.set(Field::EthType, eth_type::ARP.into());
                packet.set(Field::EthDst, BROADCAST);
                packet.set(Field::ArpOp, 1);
                packet.set(Field::ArpSha, mac);
                packet.set_address(Field::ArpSpa, probe.source);
                packet.set_address(Field::ArpTpa, asking.into());
            }
            Content::Advertisement => {
                packet.set(Field::EthDst, ALL_NODES_MAC);
                packet.set(Field::IpProto, ip_proto::ICMPV6.into());
                packet.set(Field::Icmpv6Type, NEIGHBOUR_ADVERTISEMENT);
                packet.set_address(source, link_local(mac));
                packet.set_address(destination, ALL_NODES.into());
                packet.set_address(Field::NdTarget, probe.source);
            }
            Content::Tcp {
                to,
                service,
                is_reply,
            } => {
                let (to, service) = (self.port(to), service.into());
                let (sport, dport) = if is_reply {
                    (service, CLIENT_PORT)
                } else {
                    (CLIENT_PORT, service)
                };
                packet.set(Field::EthDst, to.mac_bits());
                packet.set(Field::IpProto, ip_proto::TCP.into());
                packet.set_address(source, probe.source);
                packet.set_address(destination, to.address_like(probe.source));
                packet.set(Field::TcpSrc, sport);
                packet.set(Field::TcpDst, dport);
            }
        }
        packet
    }

    fn entrance(
        &self,
        origin: Origin,
        packet: &mut Packet,
    ) -> Option<(&'a Bridge, &'a switch::Port)> {
        let (segment_type, host) = match origin {
            Origin::Guest(number) => {
                let (parent, tag) = match self.trunked.get(&number) {
                    Some(by) => (by.parent, by.tag),
                    None => (number, 0),
                };
                if tag != 0 {
                    // A second tag does not cross a trunk.
                    if packet.vlan().is_some() {
                        return None;
                    }
                    packet.set_vlan(Some(tag));
                }
                let device = self.devices.get(&parent).copied();
                return device.filter(|(_, port)| self.crosses_linux_bridge(port, true, packet));
            }
            Origin::Remote(number) => {
                let port = self.port(number);
                (
                    self.world.server.cloud.networks[port.network].segment_type,
                    port.host,
                )
            }
            Origin::Wire(segment_type) => (segment_type, None),
            Origin::Routed(host, network) => (
                self.world.server.cloud.networks[network].segment_type,
                Some(host),
            ),
        };
        match segment_type {
            SegmentType::Flat => {}
            SegmentType::Vlan(vlan) => packet.set_vlan(Some(vlan)),
            SegmentType::Vxlan(key) => {
                packet.set(Field::TunnelId, key.into());
                let bridge = self.switch.bridges.get(TUNNELS)?;
                let leads_there = |port: &&switch::Port| matches!(port.kind, Kind::Tunnel(address) if host.is_none_or(|host| host.address() == address));
                return Some((bridge, bridge.ports.values().find(leads_there)?));
            }
        }
        let bridge = self.switch.bridges.get(PHYSICAL)?;
        Some((
            bridge,
            bridge.ports.values().find(|port| port.name == UPLINK)?,
        ))
    }

    fn exit(&self, port: &switch::Port, packet: &Packet) -> Option<Exit> {
        if port.name == UPLINK || matches!(port.kind, Kind::Tunnel(_)) {
            let sender = packet.get(Field::EthSrc) & 0xffff_ffff;
            if (self.world.server.cloud.ports.get(&sender))
                .is_some_and(|port| port.is_router && port.mac_bits() == packet.get(Field::EthSrc))
            {
                return Some(Exit::RouterMac(sender));
            }
        }
        if let Kind::Tunnel(IpAddr::V4(address)) = port.kind {
            let segment_type = SegmentType::Vxlan(packet.get(Field::TunnelId) as u32);
            return Some(Exit::Tunnel(Host(address.octets()[3]), segment_type));
        }
        if port.name == UPLINK {
            return Some(Exit::Uplink(
                packet.vlan().map_or(SegmentType::Flat, SegmentType::Vlan),
            ));
        }
        let (&(mut number), (bridge, _)) = self
            .devices
            .iter()
            .find(|(_, (_, device))| device.serial == port.serial)?;
        if bridge.name != INTEGRATION {
            let by = Carriage {
                parent: number,
                tag: packet.vlan().unwrap_or(0),
            };
            number = *self.trunked.iter().find(|(_, other)| **other == by)?.0;
        }
        if packet.get(Field::ArpOp) == 2 {
            return (packet.get(Field::EthDst) == self.port(number).mac_bits())
                .then(|| Exit::Answer(packet.get(Field::ArpSha)));
        }
        self.crosses_linux_bridge(port, false, packet)
            .then_some(Exit::Guest(number))
    }

    fn crosses_linux_bridge(&self, port: &switch::Port, outbound: bool, packet: &Packet) -> bool {
        let Some(id) = port.name.strip_prefix("qvo") else {
            return true;
        };
        let (guest, switch) = (["tap", id].concat(), ["qvb", id].concat());
        let (from, to) = if outbound {
            (guest, switch)
        } else {
            (switch, guest)
        };
        self.world.iptables.forwards(&from, &to, packet)
    }
}

/// By EUI-64.
fn link_local(mac: u64) -> IpAddr {
    let interface = (mac >> 24 ^ 0x02_0000) << 40 | 0xfffe << 24 | mac & 0xff_ffff;
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(interface)).into()
}

/// The address that a port has as a pair at some times, and forges at others.
pub fn spare_address(port: &Port) -> Ipv4Addr {
    Ipv4Addr::from_bits(port.address.to_bits() + 100)
}
