//! What security groups mean, worked out from the Networking API's own answers. It shares no code
//! with the agent, and judges IP packets other than those of DHCP, IGMP, MLD and neighbour discovery
//! that need no rule.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use lab::Mac;
use serde_json::Value;

use super::packet::{
    DCCP, End, ICMP, ICMPV6, NO_NEXT_HEADER, Packet, TCP, Transport, UDP_LITE, link_local,
};
use super::prefix::Prefix;

/// The API's names for protocols. Number 0 stands for any protocol, unless it is named `hopopt`.
pub const PROTOCOLS: [(&str, u8); 25] = [
    ("ah", 51),
    ("dccp", 33),
    ("egp", 8),
    ("esp", 50),
    ("gre", 47),
    ("hopopt", 0),
    ("icmp", 1),
    ("icmpv6", 58),
    ("igmp", 2),
    ("ip", 0),
    ("ipip", 4),
    ("ipv6-encap", 41),
    ("ipv6-frag", 44),
    ("ipv6-icmp", 58),
    ("ipv6-nonxt", 59),
    ("ipv6-opts", 60),
    ("ipv6-route", 43),
    ("ospf", 89),
    ("pgm", 113),
    ("rsvp", 46),
    ("sctp", 132),
    ("tcp", 6),
    ("udp", 17),
    ("udplite", 136),
    ("vrrp", 112),
];

/// Ordered so that the verdict of a path is the least of its filters' verdicts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Drop,
    /// The API does not say, or a driver may grant less than it says.
    Unspecified,
    Pass,
}

impl From<bool> for Verdict {
    fn from(passes: bool) -> Self {
        if passes { Self::Pass } else { Self::Drop }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remote {
    Any,
    Prefix(Prefix),
    Group(String),
    AddressGroup(String),
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub id: String,
    pub direction: Direction,
    pub ipv6: bool,
    pub protocol: Option<u8>,
    /// The first port, or the ICMP type.
    pub min: Option<u16>,
    /// The last port, or the ICMP code.
    pub max: Option<u16>,
    pub remote: Remote,
}

#[derive(Debug)]
pub struct Group {
    pub stateful: bool,
    pub rules: Vec<Rule>,
}

#[derive(Debug)]
pub struct Port {
    pub filtered: bool,
    pub groups: Vec<String>,
    /// Its fixed addresses and allowed address pairs.
    pub addresses: Vec<(Mac, Prefix)>,
}

/// A port on the host, or None for all that is behind the uplink.
pub type Endpoint = Option<usize>;

/// The ends of a packet's way.
#[derive(Debug, Clone, Copy)]
pub struct Path {
    pub from: Endpoint,
    pub to: Endpoint,
}

impl Path {
    pub fn reversed(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
        }
    }
}

/// Whether a /0 address pair is held to its MAC. A reply's way need not be its request's.
#[derive(Clone, Copy, PartialEq)]
enum Macs {
    Checked,
    Ignored,
}

#[derive(Debug)]
pub struct Reference {
    pub ports: Vec<Port>,
    pub groups: BTreeMap<String, Group>,
    pub address_groups: BTreeMap<String, Vec<Prefix>>,
}

impl Reference {
    /// The first packet of a connection, if the network brings it to the end of `path`.
    pub fn request(&self, path: Path, packet: &Packet) -> Verdict {
        let verdict = |(port, direction)| match self.allows(port, direction, packet) {
            Verdict::Pass if self.is_stateful(port) && !can_be_tracked(packet) => {
                Verdict::Unspecified
            }
            verdict => verdict,
        };
        let honest = self.may_send(path.from, packet).into();
        self.filters(path).map(verdict).fold(honest, Ord::min)
    }

    /// An answer to a `request` that passed along `path`, under this policy or an earlier one.
    pub fn reply(&self, path: Path, request: &Packet, reply: &Packet) -> Verdict {
        let verdict = |(port, direction): (&Port, Direction)| {
            let on_its_own = self.allows(port, direction.opposite(), reply);
            if !self.is_stateful(port) {
                return on_its_own;
            }
            match self.still_allows(port, direction, request) {
                // A segment in mid-stream opens nothing.
                Verdict::Drop if request.protocol() != TCP => on_its_own.min(Verdict::Unspecified),
                verdict => verdict,
            }
        };
        let honest = self.may_send(path.to, reply).into();
        self.filters(path).map(verdict).fold(honest, Ord::min)
    }

    /// A reply as it meets a port that did not send the request. The port may have heard that too,
    /// or share its source address, and so take the connection for its own.
    pub fn overheard(&self, port: usize, request: &Packet, reply: &Packet) -> Verdict {
        let port = &self.ports[port];
        let on_its_own = self.allows(port, Direction::Ingress, reply);
        if !port.filtered {
            Verdict::Pass
        } else if !self.is_stateful(port) {
            on_its_own
        } else if reply.is_icmp_error() && port.has_address(reply.to.1) {
            Verdict::Unspecified
        } else {
            [Direction::Ingress, Direction::Egress]
                .map(|direction| self.still_allows(port, direction, request))
                .into_iter()
                .fold(on_its_own, Ord::max)
                .min(Verdict::Unspecified)
        }
    }

    /// Whether the ports leave no doubt that the connection could not be opened today.
    pub fn is_revoked(&self, path: Path, request: &Packet) -> bool {
        let verdict = |(port, direction)| self.still_allows(port, direction, request);
        let verdicts: Vec<_> = self.filters(path).map(verdict).collect();
        verdicts.contains(&Verdict::Drop) && !verdicts.contains(&Verdict::Unspecified)
    }

    /// Whether a port on the way could take the packet for the start of a connection.
    pub fn may_be_noted(&self, path: Path, packet: &Packet) -> bool {
        self.filters(path).any(|(port, direction)| {
            self.is_stateful(port) && self.allows(port, direction, packet) != Verdict::Drop
        })
    }

    /// Whether only its MAC keeps the packet from passing by a member's /0 address pair.
    pub fn lacks_only_a_mac(&self, path: Path, packet: &Packet) -> bool {
        let passes = |macs| {
            let verdict = |(port, direction)| self.allows_by(port, direction, packet, macs);
            self.filters(path)
                .map(verdict)
                .all(|it| it != Verdict::Drop)
        };
        !passes(Macs::Checked) && passes(Macs::Ignored)
    }

    fn filters(&self, path: Path) -> impl Iterator<Item = (&Port, Direction)> {
        [
            (path.from, Direction::Egress),
            (path.to, Direction::Ingress),
        ]
        .into_iter()
        .filter_map(|(port, direction)| Some((&self.ports[port?], direction)))
        .filter(|(port, _)| port.filtered)
    }

    fn may_send(&self, endpoint: Endpoint, packet: &Packet) -> bool {
        let (mac, ip) = packet.from;
        endpoint.map(|port| &self.ports[port]).is_none_or(|port| {
            let owns = |(own, prefix): &(Mac, Prefix)| {
                *own == mac && (prefix.contains(ip) || ip == link_local(mac))
            };
            !port.filtered || port.addresses.iter().any(owns) && !packet.is_for_dhcp_client()
        })
    }

    pub fn is_stateful(&self, port: &Port) -> bool {
        port.groups.iter().all(|id| self.groups[id].stateful)
    }

    pub fn rules<'a>(&'a self, port: &'a Port) -> impl Iterator<Item = &'a Rule> {
        port.groups.iter().flat_map(|id| &self.groups[id].rules)
    }

    fn allows(&self, port: &Port, direction: Direction, packet: &Packet) -> Verdict {
        self.allows_by(port, direction, packet, Macs::Checked)
    }

    /// For the first packet of a connection that is open, whose MACs need not be remembered.
    fn still_allows(&self, port: &Port, direction: Direction, packet: &Packet) -> Verdict {
        let by_address = self.allows_by(port, direction, packet, Macs::Ignored);
        self.allows(port, direction, packet)
            .max(by_address.min(Verdict::Unspecified))
    }

    fn allows_by(&self, port: &Port, direction: Direction, packet: &Packet, macs: Macs) -> Verdict {
        let peer = match direction {
            Direction::Ingress => packet.from,
            Direction::Egress => packet.to,
        };
        self.rules(port)
            .filter(|rule| rule.direction == direction && rule.covers(packet))
            .filter(|rule| self.admits(&rule.remote, peer, macs))
            .map(Rule::at_best)
            .fold(Verdict::Drop, Ord::max)
    }

    fn admits(&self, remote: &Remote, (mac, ip): End, macs: Macs) -> bool {
        match remote {
            Remote::Any => true,
            Remote::Prefix(prefix) => prefix.contains(ip),
            Remote::AddressGroup(id) => self.address_groups[id].iter().any(|p| p.contains(ip)),
            Remote::Group(id) => self.members(id).any(|(own, prefix)| {
                let by_mac = prefix.length == 0 && macs == Macs::Checked;
                prefix.contains(ip) && (!by_mac || own == mac)
            }),
        }
    }

    pub fn members(&self, group: &str) -> impl Iterator<Item = (Mac, Prefix)> {
        let is_member = move |port: &&Port| port.groups.iter().any(|id| id == group);
        let members = self.ports.iter().filter(is_member);
        members.flat_map(|port| port.addresses.iter().copied())
    }
}

/// Whether both the kernel and Open vSwitch take the packet for the start of a connection.
fn can_be_tracked(packet: &Packet) -> bool {
    match packet.transport {
        Transport::Icmp { .. } => packet.reply().is_some(),
        Transport::Other(NO_NEXT_HEADER) => !packet.is_ipv6(),
        _ => true,
    }
}

impl Direction {
    fn opposite(self) -> Self {
        match self {
            Self::Ingress => Self::Egress,
            Self::Egress => Self::Ingress,
        }
    }
}

impl Rule {
    /// A rule that a driver cannot express exactly is left out.
    fn at_best(&self) -> Verdict {
        match (self.protocol, self.min) {
            (Some(DCCP | UDP_LITE), Some(_)) => Verdict::Unspecified,
            _ => Verdict::Pass,
        }
    }

    fn covers(&self, packet: &Packet) -> bool {
        let within = match packet.transport {
            Transport::Icmp { kind, code, .. } => {
                self.min.is_none_or(|min| min == u16::from(kind))
                    && self.max.is_none_or(|max| max == u16::from(code))
            }
            Transport::Ports { to, .. } => {
                self.min.is_none_or(|min| min <= to) && self.max.is_none_or(|max| to <= max)
            }
            Transport::Other(_) => true,
        };
        self.ipv6 == packet.is_ipv6()
            && self.protocol.is_none_or(|own| own == packet.protocol())
            && within
    }

    fn read(json: &Value) -> Result<Self> {
        let ipv6 = json["ethertype"] == "IPv6";
        let name = json["protocol"].as_str().unwrap_or("0");
        let number = match PROTOCOLS.iter().find(|(known, _)| *known == name) {
            Some((_, number)) => *number,
            None => name.parse()?,
        };
        let bound = |field: &str| json[field].as_u64().map(u16::try_from).transpose();
        let remote = if let Some(id) = json["remote_group_id"].as_str() {
            Remote::Group(id.to_owned())
        } else if let Some(id) = json["remote_address_group_id"].as_str() {
            Remote::AddressGroup(id.to_owned())
        } else if let Some(prefix) = json["remote_ip_prefix"].as_str() {
            Remote::Prefix(prefix.parse()?)
        } else {
            Remote::Any
        };
        Ok(Self {
            id: text(&json["id"])?.to_owned(),
            direction: match json["direction"] == "ingress" {
                true => Direction::Ingress,
                false => Direction::Egress,
            },
            ipv6,
            protocol: match number {
                0 if name != "hopopt" => None,
                ICMP if ipv6 => Some(ICMPV6),
                number => Some(number),
            },
            min: bound("port_range_min")?,
            max: bound("port_range_max")?,
            remote,
        })
    }
}

impl Group {
    pub fn read(json: &Value) -> Result<Self> {
        let rules = items(&json["security_group_rules"]).map(Rule::read);
        Ok(Self {
            stateful: json["stateful"] == true,
            rules: rules.collect::<Result<_>>()?,
        })
    }
}

impl Port {
    pub fn has_address(&self, ip: IpAddr) -> bool {
        let has = |(mac, prefix): &(Mac, Prefix)| prefix.contains(ip) || ip == link_local(*mac);
        self.addresses.iter().any(has)
    }

    pub fn read(json: &Value) -> Result<Self> {
        let mut addresses = Vec::new();
        for entry in items(&json["fixed_ips"]).chain(items(&json["allowed_address_pairs"])) {
            let mac = entry.get("mac_address").unwrap_or(&json["mac_address"]);
            addresses.push((text(mac)?.parse()?, text(&entry["ip_address"])?.parse()?));
        }
        addresses.sort();
        let groups = items(&json["security_groups"]).map(|id| Ok(text(id)?.to_owned()));
        Ok(Self {
            filtered: json["port_security_enabled"] == true
                && !text(&json["device_owner"])?.starts_with("network:"),
            groups: groups.collect::<Result<_>>()?,
            addresses,
        })
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> Result<&str> {
    value
        .as_str()
        .with_context(|| format!("{value} is no text"))
}
