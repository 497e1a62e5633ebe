//! Security group rule and address group objects.

use ipnet::IpNet;
use model::{
    AddressGroupId, Direction, Family, GroupId, Remote, Rule, RuleId, RuleSpec, Service, SetId,
};
use serde::{Deserialize, Deserializer};

use super::child::children;
use super::prefix::parse_prefix;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct AddressGroup {
    #[serde(default, deserialize_with = "addresses")]
    pub addresses: Vec<IpNet>,
}

fn addresses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    #[derive(Deserialize)]
    struct Association {
        address: String,
    }
    let associations: Vec<Association> = children::<Association, _, _>(deserializer)?;
    let read = |association: &Association| {
        parse_prefix(&association.address)
            .inspect_err(|reason| tracing::warn!("An address group's entry is left out: {reason}"))
            .ok()
    };
    Ok(associations.iter().filter_map(read).collect())
}

#[derive(Deserialize)]
pub struct WireRule {
    id: RuleId,
    security_group_id: GroupId,
    direction: Option<String>,
    ethertype: Option<String>,
    protocol: Option<String>,
    port_range_min: Option<i64>,
    port_range_max: Option<i64>,
    remote_ip_prefix: Option<String>,
    remote_group_id: Option<GroupId>,
    remote_address_group_id: Option<AddressGroupId>,
}

impl From<WireRule> for Rule {
    fn from(wire: WireRule) -> Self {
        Self {
            id: wire.id,
            group: wire.security_group_id,
            allows: wire.spec(),
        }
    }
}

impl WireRule {
    fn spec(&self) -> Result<RuleSpec, String> {
        let direction = match self.direction.as_deref() {
            Some("ingress") => Direction::Ingress,
            Some("egress") => Direction::Egress,
            other => return Err(format!("its direction is {other:?}")),
        };
        let family = match self.ethertype.as_deref() {
            Some("IPv4") => Family::V4,
            Some("IPv6") => Family::V6,
            other => return Err(format!("its ethertype is {other:?}")),
        };
        Ok(RuleSpec {
            direction,
            family,
            service: self.service(family)?,
            remote: self.remote(family)?,
        })
    }

    fn service(&self, family: Family) -> Result<Service, String> {
        let protocol = self
            .protocol
            .as_deref()
            .map_or(Ok(None), |name| protocol_number(name, family))?;
        let (low, high) = (self.port_range_min, self.port_range_max);
        let service = match (protocol, low, high) {
            (None, None, None) => Some(Service::Any),
            (Some(protocol), None, None) => Some(Service::Protocol(protocol)),
            (Some(protocol), Some(kind), code) if protocol == family.icmp_protocol() => {
                let code = code.map(u8::try_from).transpose().ok();
                u8::try_from(kind)
                    .ok()
                    .zip(code)
                    .map(|(kind, code)| Service::Icmp { kind, code })
            }
            (Some(protocol), Some(..=1), Some(65535)) if HAVE_PORTS.contains(&protocol) => {
                Some(Service::Protocol(protocol))
            }
            (Some(protocol), Some(low), Some(high))
                if HAVE_PORTS.contains(&protocol) && low <= high =>
            {
                let ports = u16::try_from(low).ok().zip(u16::try_from(high).ok());
                ports.map(|(low, high)| Service::Ports(protocol, low..=high))
            }
            // Servers before 13 took a range for any protocol, and the stock drivers ignore it.
            (Some(protocol), ..)
                if !HAVE_PORTS.contains(&protocol) && !ICMP.contains(&protocol) =>
            {
                Some(Service::Protocol(protocol))
            }
            _ => None,
        };
        service.ok_or_else(|| {
            format!(
                "the range {low:?} to {high:?} does not fit protocol {:?}",
                self.protocol
            )
        })
    }

    fn remote(&self, family: Family) -> Result<Remote, String> {
        match (
            &self.remote_ip_prefix,
            self.remote_group_id,
            self.remote_address_group_id,
        ) {
            (None, None, None) => Ok(Remote::Anywhere),
            (None, Some(id), None) => Ok(Remote::Set(SetId::Group(id))),
            (None, None, Some(id)) => Ok(Remote::Set(SetId::AddressGroup(id))),
            (Some(text), None, None) => match parse_prefix(text)? {
                prefix if Family::of(prefix) != family => {
                    Err(format!("{prefix} is not of its ethertype"))
                }
                prefix if prefix.prefix_len() == 0 => Ok(Remote::Anywhere),
                prefix => Ok(Remote::Prefix(prefix)),
            },
            _ => Err("it has more than one kind of remote".into()),
        }
    }
}

/// TCP, UDP, DCCP, SCTP and UDP-Lite.
const HAVE_PORTS: [u8; 5] = [6, 17, 33, 132, 136];
/// Their range is a type and a code.
const ICMP: [u8; 2] = [1, 58];

/// The names are those of the Networking API, and the numbers IANA's. `None` is any protocol.
fn protocol_number(name: &str, family: Family) -> Result<Option<u8>, String> {
    Ok(Some(match name.to_ascii_lowercase().as_str() {
        "any" | "ip" | "0" => return Ok(None),
        "hopopt" => 0,
        "icmp" | "1" => family.icmp_protocol(),
        "igmp" => 2,
        "ipip" => 4,
        "tcp" => 6,
        "egp" => 8,
        "udp" => 17,
        "dccp" => 33,
        "ipv6-encap" => 41,
        "ipv6-route" => 43,
        "ipv6-frag" => 44,
        "rsvp" => 46,
        "gre" => 47,
        "esp" => 50,
        "ah" => 51,
        "ipv6-icmp" | "icmpv6" => 58,
        "ipv6-nonxt" => 59,
        "ipv6-opts" => 60,
        "ospf" => 89,
        "vrrp" => 112,
        "pgm" => 113,
        "sctp" => 132,
        "udplite" => 136,
        number => number
            .parse()
            .map_err(|_| format!("protocol {name:?} is unknown"))?,
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(ethertype: &str, mut fields: Value) -> Result<RuleSpec, String> {
        let id = "00000000-0000-0000-0000-000000000001";
        (fields["id"], fields["security_group_id"]) = (id.into(), id.into());
        (fields["direction"], fields["ethertype"]) = ("ingress".into(), ethertype.into());
        WireRule::deserialize(fields).unwrap().spec()
    }

    fn service(
        ethertype: &str,
        protocol: &str,
        low: Option<i64>,
        high: Option<i64>,
    ) -> Result<Service, String> {
        let fields = json!({"protocol": protocol, "port_range_min": low, "port_range_max": high});
        read(ethertype, fields).map(|spec| spec.service)
    }

    #[test]
    fn protocols_are_read_by_name_or_number() {
        assert_eq!(
            service("IPv4", "vrrp", None, None),
            Ok(Service::Protocol(112))
        );
        assert_eq!(
            service("IPv4", "6", Some(22), Some(23)),
            Ok(Service::Ports(6, 22..=23))
        );
        assert_eq!(
            service("IPv4", "udp", Some(1), Some(65535)),
            Ok(Service::Protocol(17))
        );
        assert_eq!(service("IPv4", "0", None, None), Ok(Service::Any));
        assert_eq!(
            service("IPv6", "icmp", None, None),
            Ok(Service::Protocol(58))
        );
        assert_eq!(
            service("IPv4", "icmp", Some(0), None),
            Ok(Service::Icmp {
                kind: 0,
                code: None
            })
        );
        assert_eq!(
            service("IPv6", "58", Some(1), Some(0)),
            Ok(Service::Icmp {
                kind: 1,
                code: Some(0)
            })
        );
    }

    #[test]
    fn a_range_on_a_protocol_without_ports_is_ignored() {
        for (low, high) in [(Some(1), Some(2)), (Some(0), None), (None, Some(9))] {
            assert_eq!(service("IPv4", "gre", low, high), Ok(Service::Protocol(47)));
            assert_eq!(service("IPv6", "50", low, high), Ok(Service::Protocol(50)));
        }
    }

    #[test]
    fn a_rule_that_makes_no_sense_is_never_widened() {
        for (protocol, low, high) in [
            ("58", Some(1), Some(2)),
            ("tcp", Some(9), Some(8)),
            ("tcp", Some(80), None),
            ("tcp", Some(80), Some(70_000)),
            ("icmp", None, Some(1)),
            ("icmp", Some(256), None),
            ("any", Some(80), Some(80)),
            ("256", None, None),
        ] {
            assert!(
                service("IPv4", protocol, low, high).is_err(),
                "{protocol} {low:?} {high:?}"
            );
        }
        assert!(read("IPv4", json!({"remote_ip_prefix": "::/0"})).is_err());
    }

    #[test]
    fn a_prefix_loses_its_host_bits() {
        let remote = read("IPv4", json!({"remote_ip_prefix": "192.0.2.9/24"}))
            .unwrap()
            .remote;
        assert_eq!(remote, Remote::Prefix("192.0.2.0/24".parse().unwrap()));
    }
}
