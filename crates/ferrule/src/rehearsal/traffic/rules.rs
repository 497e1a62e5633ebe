//! The rules that would keep traffic flowing, and the commands that create them.

use std::ops::RangeInclusive;

use model::{Direction, Family, GroupId, Remote, RuleSpec, Service, SetId};
use openflow::ip_proto::{SCTP, TCP, UDP};

pub(super) const VRRP: u8 = 112;
/// Where replies may go, if a client's port can be translated.
const CLIENT_PORTS: RangeInclusive<u16> = 1024..=65535;
/// Linux's own choice. Whoever has allowed these has thought of replies.
const USUAL_CLIENT_PORTS: RangeInclusive<u16> = 32768..=60999;

/// What a stateless port needs for the replies to what `rule` allows.
pub(super) fn replies(rule: &RuleSpec) -> Vec<RuleSpec> {
    let (request, reply) = match rule.family {
        Family::V4 => (8, 0),
        Family::V6 => (128, 129),
    };
    let echo_reply = || Service::Icmp {
        kind: reply,
        code: None,
    };
    let clients = |protocol| Service::Ports(protocol, CLIENT_PORTS);
    let services = match rule.service {
        Service::Any => vec![clients(TCP), clients(UDP), echo_reply()],
        Service::Ports(_, ref ports) if is_for_replies(ports) => vec![],
        Service::Ports(protocol, _) | Service::Protocol(protocol @ (TCP | UDP | SCTP)) => {
            vec![clients(protocol)]
        }
        Service::Protocol(protocol) if protocol == rule.family.icmp_protocol() => {
            vec![echo_reply()]
        }
        Service::Protocol(protocol) => vec![Service::Protocol(protocol)],
        Service::Icmp { kind, .. } if kind == request => vec![echo_reply()],
        Service::Icmp { .. } => vec![],
    };
    let direction = match rule.direction {
        Direction::Ingress => Direction::Egress,
        Direction::Egress => Direction::Ingress,
    };
    let reversed = |service| RuleSpec {
        direction,
        service,
        ..*rule
    };
    services.into_iter().map(reversed).collect()
}

fn is_for_replies(ports: &RangeInclusive<u16>) -> bool {
    includes(&CLIENT_PORTS, ports) && includes(ports, &USUAL_CLIENT_PORTS)
}

fn includes(outer: &RangeInclusive<u16>, inner: &RangeInclusive<u16>) -> bool {
    outer.start() <= inner.start() && inner.end() <= outer.end()
}

/// Whether `rule` makes `wanted` needless.
pub(super) fn covers(rule: &RuleSpec, wanted: &RuleSpec) -> bool {
    let serves = match (&rule.service, &wanted.service) {
        (Service::Any, _) => true,
        (Service::Protocol(whole), Service::Ports(protocol, _)) => whole == protocol,
        (Service::Protocol(whole), Service::Icmp { .. }) => *whole == rule.family.icmp_protocol(),
        (Service::Ports(one, ports), Service::Ports(other, wanted)) => {
            let is_enough = *wanted == CLIENT_PORTS && includes(ports, &USUAL_CLIENT_PORTS);
            one == other && (is_enough || includes(ports, wanted))
        }
        (&Service::Icmp { kind: one, code }, &Service::Icmp { kind, code: wanted }) => {
            // An echo reply has no other code than 0.
            one == kind && code.is_none_or(|code| code == wanted.unwrap_or(0))
        }
        (one, other) => one == other,
    };
    let admits = match (rule.remote, wanted.remote) {
        (Remote::Anywhere, _) => true,
        (Remote::Prefix(outer), Remote::Prefix(inner)) => outer.contains(&inner),
        (one, other) => one == other,
    };
    serves && admits && (rule.direction, rule.family) == (wanted.direction, wanted.family)
}

/// Those of `wanted` that neither `present` nor another of them covers.
pub(super) fn lacking(
    wanted: impl IntoIterator<Item = (GroupId, RuleSpec)>,
    present: &[(GroupId, &RuleSpec)],
) -> Vec<(GroupId, RuleSpec)> {
    let mut lacking = Vec::<(GroupId, RuleSpec)>::new();
    for (group, new) in wanted {
        let mut rules = (present.iter().map(|it| it.1)).chain(lacking.iter().map(|it| &it.1));
        if !rules.any(|rule| covers(rule, &new)) {
            lacking.retain(|(_, old)| !covers(&new, old));
            lacking.push((group, new));
        }
    }
    lacking
}

/// It holds only ids, addresses and numbers, so it is safe to paste into a shell.
pub(super) fn command(group: &str, rule: &RuleSpec) -> String {
    let direction = match rule.direction {
        Direction::Ingress => "ingress",
        Direction::Egress => "egress",
    };
    let (ethertype, anywhere) = match rule.family {
        Family::V4 => ("IPv4", "0.0.0.0/0"),
        Family::V6 => ("IPv6", "::/0"),
    };
    let name = |protocol| match protocol {
        1 => "icmp".into(),
        58 => "ipv6-icmp".into(),
        VRRP => "vrrp".into(),
        TCP | UDP | SCTP => model::protocol_name(protocol),
        number => number.to_string(),
    };
    let service = match rule.service {
        Service::Any => "any".into(),
        Service::Protocol(protocol) => name(protocol),
        Service::Ports(protocol, ref ports) => {
            let (first, last) = (ports.start(), ports.end());
            format!("{} --dst-port {first}:{last}", name(protocol))
        }
        Service::Icmp { kind, code } => {
            let code = code.map(|code| format!(" --icmp-code {code}"));
            let protocol = name(rule.family.icmp_protocol());
            format!("{protocol} --icmp-type {kind}{}", code.unwrap_or_default())
        }
    };
    let remote = match rule.remote {
        Remote::Anywhere => format!("ip {anywhere}"),
        Remote::Prefix(prefix) => format!("ip {prefix}"),
        Remote::Set(SetId::Group(id)) => format!("group {id}"),
        Remote::Set(SetId::AddressGroup(id)) => format!("address-group {id}"),
    };
    format!(
        "openstack security group rule create --{direction} --ethertype {ethertype} \
         --protocol {service} --remote-{remote} {group}"
    )
}

#[cfg(test)]
mod tests {
    use Direction::{Egress, Ingress};
    use model::Uuid;

    use super::*;

    const GROUP: GroupId = GroupId(Uuid::nil());

    fn rule(direction: Direction, service: Service, prefix: &str) -> RuleSpec {
        RuleSpec {
            direction,
            family: Family::V4,
            service,
            remote: prefix.parse().map_or(Remote::Anywhere, Remote::Prefix),
        }
    }

    fn lacking_replies(rules: &[RuleSpec]) -> Vec<RuleSpec> {
        let present = Vec::from_iter(rules.iter().map(|rule| (GROUP, rule)));
        let wanted = rules.iter().flat_map(replies).map(|rule| (GROUP, rule));
        Vec::from_iter(lacking(wanted, &present).into_iter().map(|it| it.1))
    }

    #[test]
    fn only_replies_that_no_rule_allows_are_asked_for() {
        let ssh = || rule(Ingress, Service::Ports(TCP, 22..=22), "192.0.2.0/24");
        let back = |ports, prefix| rule(Egress, Service::Ports(TCP, ports), prefix);
        let wanted = [back(CLIENT_PORTS, "192.0.2.0/24")];
        assert_eq!(lacking_replies(&[ssh()]), wanted);
        assert_eq!(lacking_replies(&[ssh(), back(32768..=65535, "")]), []);
        let elsewhere = back(CLIENT_PORTS, "192.0.2.0/25");
        assert_eq!(lacking_replies(&[ssh(), elsewhere]), wanted);
        let open = [Ingress, Egress].map(|way| rule(way, Service::Any, ""));
        assert_eq!(lacking_replies(&open), []);
    }

    #[test]
    fn the_rules_for_replies_need_no_more() {
        let echo = Service::Icmp {
            kind: 8,
            code: None,
        };
        let whole = [1, TCP, VRRP].map(Service::Protocol);
        for service in [Service::Any, Service::Ports(UDP, 53..=53), echo]
            .into_iter()
            .chain(whole)
        {
            let mut rules = vec![rule(Egress, service, "")];
            let lacking = lacking_replies(&rules);
            assert!(!lacking.is_empty() && lacking.iter().all(|it| it.direction == Ingress));
            rules.extend(lacking);
            assert_eq!(lacking_replies(&rules), [], "{rules:?}");
        }
    }

    #[test]
    fn a_command_spells_out_every_field() {
        let echo_reply = RuleSpec {
            direction: Egress,
            family: Family::V6,
            service: Service::Icmp {
                kind: 129,
                code: Some(0),
            },
            remote: Remote::Set(SetId::Group(GROUP)),
        };
        for (rule, options) in [
            (
                rule(Ingress, Service::Any, ""),
                "--ingress --ethertype IPv4 --protocol any --remote-ip 0.0.0.0/0".into(),
            ),
            (
                echo_reply,
                format!(
                    "--egress --ethertype IPv6 --protocol ipv6-icmp --icmp-type 129 --icmp-code 0 \
                     --remote-group {GROUP}"
                ),
            ),
        ] {
            let wanted = format!("openstack security group rule create {options} web");
            assert_eq!(command("web", &rule), wanted);
        }
    }
}
