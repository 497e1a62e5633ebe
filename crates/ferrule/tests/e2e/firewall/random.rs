//! Random rules and addresses, and packets on and just beyond the edges of rules.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use lab::{Mac, json};
use serde_json::Value;

use super::delivery::{HIDDEN, NOBODY, OUTSIDER, SUBNET_BROADCAST};
use super::packet::{
    DCCP, DHCP, End, ICMP, ICMPV6, IGMP, Packet, SCTP, TCP, Transport, UDP, UDP_LITE, link_local,
};
use super::prefix::Prefix;
use super::reference::{Direction, Endpoint, PROTOCOLS, Path, Reference, Remote, Rule};
use super::world::{LOCAL_PORTS, UNFILTERED_PORT};

pub const SUBNETS: [&str; 2] = ["10.77.0.0/24", "2001:db8:77::/64"];

/// Both drivers look through these for the protocol behind, so no packet is of their kind.
const IPV6_EXTENSION_HEADERS: [u8; 5] = [0, 43, 44, 51, 60];
const IPV6_ONLY: [u8; 6] = [41, 43, 44, 58, 59, 60];
const DHCP_PORTS: [u16; 4] = [67, 68, 546, 547];
const PORT_EDGES: [u16; 10] = [1, 22, 80, 255, 256, 1023, 1024, 32767, 32768, 65535];
const ICMP_TYPES: [&[u8]; 2] = [
    &[8, 8, 8, 0, 0, 3, 13, 14, 15, 255],
    &[128, 128, 129, 1, 0, 255],
];
const ICMP_CODES: [u8; 7] = [0, 0, 0, 1, 3, 4, 255];
/// All hosts, VRRP, and groups that reach beyond the link.
const IPV4_GROUPS: [[u8; 4]; 4] = [
    [224, 0, 0, 1],
    [224, 0, 0, 18],
    [232, 9, 8, 7],
    [239, 1, 2, 3],
];
const IPV6_GROUPS: [(u16, u16); 4] = [
    (0xff02, 1),
    (0xff02, 0x12),
    (0xff05, 0xfb),
    (0xff0e, 0x4321),
];
/// The last is of a load balancer's cluster.
const GROUP_MACS: [Mac; 4] = [
    Mac::broadcast(),
    Mac::new(1, 0, 0x5e, 0, 0, 1),
    Mac::new(0x33, 0x33, 0, 0, 0, 1),
    Mac::new(3, 0xbf, 10, 77, 0, 200),
];

/// Chooses the rules that exchanges are aimed at.
pub type Aim<'a> = &'a dyn Fn(&Rule) -> bool;

pub struct Random {
    pub rng: Rng,
    /// Names that no rule has had yet.
    unused_protocols: Vec<(&'static str, u8)>,
}

/// The first packet of a connection, and the answer to send if it arrives.
#[derive(Debug)]
pub struct Exchange {
    pub path: Path,
    pub request: Packet,
    pub reply: Option<Packet>,
}

/// A subnet's address with this last byte.
pub fn subnet_address(ipv6: bool, last: u8) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 0x77, 0, 0, 0, 0, last.into()).into(),
        false => Ipv4Addr::new(10, 77, 0, last).into(),
    }
}

impl Random {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut unused_protocols = PROTOCOLS.to_vec();
        rng.shuffle(&mut unused_protocols);
        Self {
            rng,
            unused_protocols,
        }
    }

    pub fn has_used_every_protocol(&self) -> bool {
        self.unused_protocols.is_empty()
    }

    pub fn percent(&mut self, chance: u8) -> bool {
        self.rng.u8(..100) < chance
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn address(&mut self, ipv6: bool) -> IpAddr {
        match (self.percent(70), ipv6) {
            (true, _) => subnet_address(ipv6, self.rng.u8(1..64)),
            (false, true) => {
                Ipv6Addr::from_bits(0x2001_0db8 << 96 | self.rng.u128(..1 << 96)).into()
            }
            (false, false) => Ipv4Addr::from_bits(10 << 24 | self.rng.u32(..1 << 24)).into(),
        }
    }

    /// Of any length but 0, and mostly short enough to split the subnet's ports.
    pub fn prefix(&mut self, ipv6: bool) -> Prefix {
        let mut prefix = Prefix::host(self.address(ipv6));
        prefix.length -= match self.percent(65) {
            true => self.rng.u8(..6),
            false => self.rng.u8(..prefix.length),
        };
        prefix.address = prefix.first();
        prefix
    }

    pub fn rule(&mut self, groups: &[String], address_groups: &[String]) -> Value {
        let mut rule = json!({"direction": self.pick(&["ingress", "egress"])});
        let (name, number) = match self.unused_protocols.pop_if(|_| self.rng.u8(..5) < 2) {
            Some(unused) => unused,
            None => self.protocol(),
        };
        let ipv6 = IPV6_ONLY.contains(&number) || self.percent(45);
        rule["ethertype"] = if ipv6 { "IPv6" } else { "IPv4" }.into();
        rule["protocol"] = match name {
            "" => number.to_string().into(),
            "any" => Value::Null,
            name => name.into(),
        };
        if [TCP, UDP, SCTP, DCCP, UDP_LITE].contains(&number) && self.percent(85) {
            let (one, other) = (self.port(), self.port());
            let other = self.pick(&[one, one.saturating_add(5), other, other]);
            rule["port_range_min"] = one.min(other).into();
            rule["port_range_max"] = one.max(other).into();
        } else if [ICMP, ICMPV6].contains(&number) && self.percent(80) {
            rule["port_range_min"] = self.pick(ICMP_TYPES[usize::from(ipv6)]).into();
            if self.percent(50) {
                rule["port_range_max"] = self.pick(&ICMP_CODES).into();
            }
        }
        // A rule for any protocol from anywhere would hide all others.
        match self.rng.u8(if number == 0 { 2 } else { 0 }..10) {
            0 | 1 => {}
            2..=4 => {
                let mut prefix = self.prefix(ipv6);
                if self.percent(20) {
                    prefix.address = prefix.last();
                }
                rule["remote_ip_prefix"] = prefix.to_string().into();
            }
            5..=7 => rule["remote_group_id"] = self.pick(groups).into(),
            _ => rule["remote_address_group_id"] = self.pick(address_groups).into(),
        }
        rule
    }

    /// Without a name, a protocol is given by its number.
    fn protocol(&mut self) -> (&'static str, u8) {
        let (name, number) = match self.rng.u8(..20) {
            0..=5 => ("tcp", TCP),
            6..=9 => ("udp", UDP),
            10..=13 => ("icmp", ICMP),
            14 | 15 => ("sctp", SCTP),
            16 | 17 => ("any", 0),
            18 => ("", self.pick(&PROTOCOLS).1),
            _ => ("", self.rng.u8(143..)),
        };
        (if self.percent(30) { "" } else { name }, number)
    }

    fn port(&mut self) -> u16 {
        match self.percent(50) {
            true => self.pick(&PORT_EDGES),
            false => self.rng.u16(1..),
        }
    }

    /// Unicast to or from a port on the host. None if the dice gave no such packet.
    pub fn exchange(&mut self, model: &Reference, aim: Aim) -> Option<Exchange> {
        let subject = self.rng.usize(..LOCAL_PORTS);
        // Another port's rule must do nothing for this one.
        let owner = match self.percent(85) {
            true => subject,
            false => self.rng.usize(..LOCAL_PORTS),
        };
        let rules = model.rules(&model.ports[owner]);
        let rules: Vec<_> = rules.filter(|rule| aim(rule)).collect();
        let rule = self.rng.choice(rules)?;
        let ipv6 = rule.ipv6 != self.percent(5);
        let own = self.end_of(model, subject, ipv6)?;
        let (peer, far) = self.peer(model, rule, ipv6)?;
        let transport = self.transport(rule, ipv6)?;
        let is_same = peer == Some(subject) || own.0 == far.0 || own.1 == far.1;
        if is_same || !is_unicast(own.1) || !is_unicast(far.1) {
            return None;
        }
        let inbound = (rule.direction == Direction::Ingress) != self.percent(10);
        let (near, far) = ((Some(subject), own), (peer, far));
        let (from, to) = if inbound { (far, near) } else { (near, far) };
        let mut request = Packet::new(from.1, to.1, transport);
        if from.0.is_some() && self.percent(3) {
            request.from.1 = self.address(ipv6);
        }
        let reply = match request.protocol() == UDP && self.percent(25) {
            true => Some(request.refusal()),
            false => request.reply(),
        };
        (request.from.1 != request.to.1).then_some(Exchange {
            path: Path {
                from: from.0,
                to: to.0,
            },
            request,
            reply,
        })
    }

    /// Now and then gives the request another destination, or tags.
    pub fn vary(&mut self, mut exchange: Exchange) -> Exchange {
        let request = &mut exchange.request;
        let ipv6 = request.is_ipv6();
        match self.rng.u8(..100) {
            // IGMP to a group needs no rule.
            0..16 if request.protocol() != IGMP => {
                let (mac, ip) = self.group(ipv6);
                request.to = (self.pick(&[mac, mac, mac, mac, request.to.0]), ip);
                exchange.reply = None;
            }
            16..22 => request.to.0 = self.pick(&GROUP_MACS),
            22..26 => request.to.0 = NOBODY,
            26..30 => {
                let (from, (to, _)) = (self.rng.u16(1024..), DHCP[usize::from(ipv6)]);
                *request = Packet::between(request.from, request.to, UDP, (from, to));
                if self.percent(30) {
                    request.to = self.group(ipv6);
                }
                exchange.reply = None;
            }
            _ => {}
        }
        // More often under a group's MAC, which takes a frame past a filter that goes by MACs.
        if self.percent(if request.to.0.is_multicast() { 25 } else { 5 }) {
            request.priority_tags = self.rng.u8(1..=2);
        }
        exchange
    }

    /// A broadcast or multicast address, with its MAC.
    fn group(&mut self, ipv6: bool) -> End {
        if ipv6 {
            let (scope, id) = self.pick(&IPV6_GROUPS);
            let [high, low] = id.to_be_bytes();
            let ip = Ipv6Addr::new(scope, 0, 0, 0, 0, 0, 0, id);
            (Mac::new(0x33, 0x33, 0, 0, high, low), ip.into())
        } else if self.percent(55) {
            let ip = self.pick(&[SUBNET_BROADCAST, Ipv4Addr::BROADCAST]);
            (Mac::broadcast(), ip.into())
        } else {
            let ip @ [_, a, b, c] = self.pick(&IPV4_GROUPS);
            (Mac::new(1, 0, 0x5e, a, b, c), ip.into())
        }
    }

    /// An address of the port, or now and then one just outside its address pairs.
    fn end_of(&mut self, model: &Reference, port: usize, ipv6: bool) -> Option<End> {
        let mut addresses = model.ports[port].addresses.clone();
        addresses.retain(|(_, prefix)| prefix.address.is_ipv6() == ipv6);
        let (mac, prefix) = self.rng.choice(addresses)?;
        Some(match ipv6 && self.percent(5) {
            true => (mac, link_local(mac)),
            false => (mac, self.edge(prefix, 8)),
        })
    }

    fn edge(&mut self, prefix: Prefix, percent_outside: u8) -> IpAddr {
        let inside = prefix.at(self.rng.u128(..));
        match (prefix.length, self.percent(percent_outside)) {
            (0, _) => self.address(prefix.address.is_ipv6()),
            (_, true) => self.pick(&[prefix.before(), prefix.after()]),
            (_, false) => self.pick(&[prefix.first(), prefix.last(), inside]),
        }
    }

    fn peer(&mut self, model: &Reference, rule: &Rule, ipv6: bool) -> Option<(Endpoint, End)> {
        let mut admitted: Vec<_> = match &rule.remote {
            Remote::Any => Vec::new(),
            Remote::Prefix(prefix) => vec![*prefix],
            Remote::AddressGroup(id) => model.address_groups[id].clone(),
            Remote::Group(id) => model.members(id).map(|(_, prefix)| prefix).collect(),
        };
        admitted.retain(|prefix| prefix.address.is_ipv6() == ipv6);
        if self.percent(if admitted.is_empty() { 60 } else { 20 }) {
            let port = self.rng.usize(..model.ports.len());
            let end = self.end_of(model, port, ipv6)?;
            return Some(((port < LOCAL_PORTS).then_some(port), end));
        }
        let ip = match self.rng.choice(admitted) {
            Some(prefix) => self.edge(prefix, 25),
            None => self.address(ipv6),
        };
        let mut owners = vec![match self.percent(25) {
            true => (Some(UNFILTERED_PORT), HIDDEN),
            false => (None, OUTSIDER),
        }];
        for (index, port) in model.ports.iter().enumerate() {
            let owned = port.addresses.iter().filter(|(_, own)| own.contains(ip));
            owners.extend(owned.map(|(mac, _)| ((index < LOCAL_PORTS).then_some(index), *mac)));
        }
        let (port, mac) = self.pick(&owners);
        Some((port, (mac, ip)))
    }

    fn transport(&mut self, rule: &Rule, ipv6: bool) -> Option<Transport> {
        let protocol = match rule.protocol {
            Some(protocol) if self.percent(85) => protocol,
            _ => self.protocol().1,
        };
        Some(match protocol {
            ICMP | ICMPV6 => {
                let types = ICMP_TYPES[usize::from(ipv6)];
                let mut field = |wanted: Option<u16>, others| match wanted {
                    Some(wanted) if wanted < 256 && self.percent(70) => wanted as u8,
                    _ => self.pick(others),
                };
                let (kind, code) = (field(rule.min, types), field(rule.max, &ICMP_CODES));
                let id = self.rng.u16(1..);
                // The types of MLD and neighbour discovery are not the rules' business.
                (!ipv6 || !(130..=143).contains(&kind)).then_some(Transport::Icmp {
                    kind,
                    code,
                    id,
                })?
            }
            TCP | UDP | SCTP | DCCP | UDP_LITE => {
                let first = rule.min.unwrap_or_else(|| self.port());
                let last = rule.max.unwrap_or(first).max(first);
                let inside = self.rng.u16(first..=last);
                let edges = [first.wrapping_sub(1), last.wrapping_add(1)];
                let mut to = self.pick(&[first, last, inside, inside, edges[0], edges[1]]);
                // With equal ports, as in IKE, an answer looks like a request.
                let mut from = match first == last && self.percent(60) {
                    true => to,
                    false => self.port(),
                };
                // The source port must count for nothing.
                if self.percent(10) {
                    (from, to) = (to, from);
                }
                let usable = |port| port != 0 && !DHCP_PORTS.contains(&port);
                (usable(from) && usable(to)).then_some(Transport::Ports { protocol, from, to })?
            }
            _ if protocol == 0 || ipv6 && IPV6_EXTENSION_HEADERS.contains(&protocol) => {
                return None;
            }
            _ => Transport::Other(protocol),
        })
    }
}

fn is_unicast(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => matches!(address.octets()[0], 1..=126 | 128..=223),
        IpAddr::V6(address) => matches!(address.octets()[0], 1..=0xfe),
    }
}
