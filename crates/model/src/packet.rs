//! Packets and rules as an operator writes and reads them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Direction, Family, Remote, RuleSpec, Service};

const PORT_PROTOCOLS: [(&str, u8); 3] = [("tcp", 6), ("udp", 17), ("sctp", 132)];

/// The first packet of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub probe: Probe,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    /// The port of a protocol that has none is 0.
    Port { protocol: u8, port: u16 },
    /// Of the packet's family. Without a type, an echo request.
    Icmp { kind: Option<u8>, code: u8 },
}

impl Packet {
    pub fn family(&self) -> Family {
        Family::of(self.source.into())
    }

    /// The address at the other end from a port that sees the packet go in `direction`.
    pub fn remote(&self, direction: Direction) -> IpAddr {
        match direction {
            Direction::Ingress => self.source,
            Direction::Egress => self.destination,
        }
    }

    pub fn protocol(&self) -> u8 {
        match self.probe {
            Probe::Port { protocol, .. } => protocol,
            Probe::Icmp { .. } => self.family().icmp_protocol(),
        }
    }

    /// ICMP's type and code.
    pub fn message(&self) -> Option<(u8, u8)> {
        let Probe::Icmp { kind, code } = self.probe else {
            return None;
        };
        let echo_request = if self.source.is_ipv4() { 8 } else { 128 };
        Some((kind.unwrap_or(echo_request), code))
    }

    /// Whether it has the rule's family and service.
    pub fn is_of(&self, rule: &RuleSpec) -> bool {
        let is_served = match (&rule.service, self.probe) {
            (Service::Any, _) => true,
            (Service::Protocol(protocol), _) => *protocol == self.protocol(),
            (Service::Ports(wanted, ports), Probe::Port { protocol, port }) => {
                *wanted == protocol && ports.contains(&port)
            }
            (Service::Ports(..), Probe::Icmp { .. }) => false,
            (Service::Icmp { kind, code }, _) => (self.message())
                .is_some_and(|sent| sent.0 == *kind && code.is_none_or(|code| code == sent.1)),
        };
        is_served && rule.family == self.family()
    }
}

impl FromStr for Probe {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase();
        let icmp = |kind, code| Self::Icmp { kind, code };
        let probe = || match Vec::from_iter(text.split('/'))[..] {
            ["icmp"] => Some(icmp(None, 0)),
            ["icmp", kind] => Some(icmp(Some(kind.parse().ok()?), 0)),
            ["icmp", kind, code] => Some(icmp(Some(kind.parse().ok()?), code.parse().ok()?)),
            [name, port] => Some(Self::Port {
                protocol: PORT_PROTOCOLS.iter().find(|known| known.0 == name)?.1,
                port: port.parse().ok()?,
            }),
            _ => None,
        };
        probe().ok_or("write tcp/PORT, udp/PORT, sctp/PORT, icmp, icmp/TYPE or icmp/TYPE/CODE")
    }
}

fn has_ports(protocol: u8) -> bool {
    PORT_PROTOCOLS.iter().any(|known| known.1 == protocol)
}

pub fn protocol_name(protocol: u8) -> String {
    match PORT_PROTOCOLS.iter().find(|known| known.1 == protocol) {
        Some((name, _)) => name.to_string(),
        None if matches!(protocol, 1 | 58) => "icmp".into(),
        None => format!("protocol {protocol}"),
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&protocol_name(self.protocol()))?;
        match (self.probe, self.message()) {
            (Probe::Port { protocol, port }, _) if has_ports(protocol) => write!(f, "/{port}")?,
            (_, Some((kind, code))) => write!(f, "/{kind}/{code}")?,
            _ => {}
        }
        write!(f, " from {} to {}", self.source, self.destination)
    }
}

impl fmt::Display for RuleSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (direction, way) = match self.direction {
            Direction::Ingress => ("ingress", "from"),
            Direction::Egress => ("egress", "to"),
        };
        let version = if self.family == Family::V4 { 4 } else { 6 };
        write!(f, "{direction} IPv{version} ")?;
        match &self.service {
            Service::Any => f.write_str("any")?,
            Service::Protocol(protocol) => f.write_str(&protocol_name(*protocol))?,
            Service::Ports(protocol, ports) => {
                write!(f, "{}/{}", protocol_name(*protocol), ports.start())?;
                if ports.end() != ports.start() {
                    write!(f, "-{}", ports.end())?;
                }
            }
            Service::Icmp { kind, code } => {
                write!(f, "icmp/{kind}")?;
                code.map_or(Ok(()), |code| write!(f, "/{code}"))?;
            }
        }
        match self.remote {
            Remote::Anywhere => write!(f, " {way} anywhere"),
            Remote::Prefix(prefix) => write!(f, " {way} {prefix}"),
            Remote::Set(set) => write!(f, " {way} {set}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(address: &str, probe: &str) -> Packet {
        Packet {
            source: address.parse().unwrap(),
            destination: address.parse().unwrap(),
            probe: probe.parse().unwrap(),
        }
    }

    #[test]
    fn a_probe_is_a_protocol_with_its_numbers() {
        for (address, probe, shown) in [
            ("192.0.2.1", "TCP/22", "tcp/22 from"),
            ("192.0.2.1", "icmp", "icmp/8/0 from"),
            ("2001:db8::1", "icmp", "icmp/128/0 from"),
            ("192.0.2.1", "icmp/3/4", "icmp/3/4 from"),
        ] {
            assert!(packet(address, probe).to_string().starts_with(shown));
        }
        for probe in ["", "tcp", "tcp/65536", "tcp/22/1", "gre/1", "icmp/256"] {
            assert!(probe.parse::<Probe>().is_err(), "{probe}");
        }
    }

    #[test]
    fn a_rule_serves_only_its_family_protocol_and_range() {
        let icmp = |code| Service::Icmp { kind: 3, code };
        for (service, address, probe, is_served) in [
            (Service::Any, "192.0.2.1", "udp/1", true),
            (Service::Any, "2001:db8::1", "udp/1", false),
            (Service::Protocol(1), "192.0.2.1", "icmp", true),
            (Service::Protocol(6), "192.0.2.1", "udp/1", false),
            (Service::Ports(6, 20..=22), "192.0.2.1", "tcp/22", true),
            (Service::Ports(6, 20..=22), "192.0.2.1", "tcp/23", false),
            (Service::Ports(6, 20..=22), "192.0.2.1", "udp/22", false),
            (icmp(None), "192.0.2.1", "icmp/3/4", true),
            (icmp(Some(1)), "192.0.2.1", "icmp/3/4", false),
            (icmp(None), "192.0.2.1", "tcp/3", false),
        ] {
            let rule = RuleSpec {
                direction: Direction::Ingress,
                family: Family::V4,
                service,
                remote: Remote::Anywhere,
            };
            assert_eq!(
                packet(address, probe).is_of(&rule),
                is_served,
                "{probe}: {rule}"
            );
        }
    }
}
