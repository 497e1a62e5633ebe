//! The hybrid firewall's plan, as the rules that it comes to.

use model::{GroupId, Member, PolicyChange, Port, Remote, Service, SetId, Uuid};
use netfilter::{Device, Family, Reconciler};
use plan::{Awaited, Fact, Owner, PortState};

use crate::build::*;
use crate::host::Host;

const FRIENDS: SetId = SetId::Group(GroupId(Uuid::from_u128(0xf << 124)));

/// Port 1 admits SSH from its friends, and pings from one subnet.
fn host(ipset: bool, stateful: bool) -> Host {
    let mut config = config(Mode::HybridFirewall);
    config.firewall.ipset = ipset;
    let mut host = Host::starting_with(config);
    let ping = Service::Icmp {
        kind: 8,
        code: None,
    };
    let rules = vec![
        admit(Service::Ports(6, 22..=22), Remote::Set(FRIENDS)),
        admit(ping, Remote::Prefix("192.0.2.0/24".parse().unwrap())),
    ];
    let friend = Member {
        prefix: guest_ip(9).into(),
        mac: None,
    };
    host.learn(group(1, stateful, rules));
    host.learn(Fact::Policy(PolicyChange::Member(FRIENDS, friend, true)));
    plug(&mut host, 1, 1);
    host
}

fn plug(host: &mut Host, number: u16, group: u16) {
    host.describe(number, 1, vlan(100));
    host.hear([
        known(Port {
            port_security: true,
            ..port(number, 1, segment(1, vlan(100)))
        }),
        port_groups(number, &[group]),
        Fact::SwitchPort(tap(number), Some(new_vif(number))),
    ]);
}

fn reconciler(host: &Host) -> Reconciler<Owner> {
    let mut reconciler = Reconciler::default();
    for (owner, plan) in &host.plans {
        reconciler.replace(owner, &[], &plan.netfilter);
    }
    reconciler
}

/// What an empty host is fed for IPv4, without the chains' declarations and common prefix.
fn rules(host: &Host) -> String {
    let changes = reconciler(host).diff().changes;
    let scripts = netfilter::Scripts::new(&changes).unwrap();
    let tables = scripts.tables.iter().filter(|it| it.0 == Family::V4);
    let lines = (scripts.fill.lines()).chain(tables.flat_map(|(_, text)| text.lines()));
    let lines = lines.filter(|line| !line.starts_with(':') && *line != "COMMIT");
    String::from_iter(lines.flat_map(|line| ["\n", line])).replace("neutron-openvswi-", "")
}

#[test]
fn a_stateful_port_with_a_remote_group() {
    let mut host = host(true, true);
    assert_eq!(
        rules(&host),
        "
create NIPv4f0000000-0000-0000-0000- hash:net family inet
add NIPv4f0000000-0000-0000-0000- 10.0.0.9/32
*raw
-A PREROUTING -m physdev --physdev-in qvb00000001-00 -j CT --zone 6871
-A PREROUTING -m physdev --physdev-in tap00000001-00 -j CT --zone 6871
-I PREROUTING 1 -j PREROUTING
*nat
-A PREROUTING -m physdev --physdev-in qvb00000001-00 -j ACCEPT
-A PREROUTING -m physdev --physdev-in tap00000001-00 -j ACCEPT
-I PREROUTING 1 -j PREROUTING
*filter
-A INPUT -m physdev --physdev-in tap00000001-00 -j DROP
-I INPUT 1 -j INPUT
-A I0000000000 -s 192.0.2.0/24 -p 1 -m icmp --icmp-type 8 -j ACCEPT
-A I0000000000 -p 6 -m tcp --dport 22 -m set --match-set NIPv4f0000000-0000-0000-0000- src -j ACCEPT
-A ingress -p 17 -m udp --sport 67 -m udp --dport 68 -j ACCEPT
-A ingress -d 224.0.0.0/4 -p 2 -j ACCEPT
-A ingress -m conntrack --ctstate RELATED -j ACCEPT
-A ingress -m conntrack --ctstate ESTABLISHED --ctstatus EXPECTED -j ACCEPT
-A ingress -m conntrack --ctdir ORIGINAL -j CONNMARK --set-xmark 0x2000/0x2000
-A i00000001-0 -j ingress
-A i00000001-0 -m conntrack --ctstate ESTABLISHED --ctdir REPLY -j A0000000000
-A i00000001-0 -m conntrack --ctstate ESTABLISHED --ctdir REPLY -j DROP
-A i00000001-0 -j I0000000000
-A i00000001-0 -j DROP
-A R0000000000 -d 192.0.2.0/24 -p 1 -m icmp --icmp-type 0 -j ACCEPT
-A R0000000000 -p 6 -m tcp --sport 22 -m set --match-set NIPv4f0000000-0000-0000-0000- dst -j ACCEPT
-A egress -p 17 -m udp --dport 68 -j DROP
-A egress -p 17 -m udp --sport 68 -m udp --dport 67 -j ACCEPT
-A egress -m conntrack --ctstate RELATED -j ACCEPT
-A egress -m conntrack --ctstate ESTABLISHED --ctstatus EXPECTED -j ACCEPT
-A egress -m conntrack --ctdir ORIGINAL -j CONNMARK --set-xmark 0x1000/0x1000
-A s00000001-0 -s 10.0.0.1/32 -m mac --mac-source FA:16:3E:00:00:01 -j RETURN
-A s00000001-0 -j DROP
-A unaddressed -s 0.0.0.0/32 -d 255.255.255.255/32 -p 17 -m udp --sport 68 -m udp --dport 67 -j ACCEPT
-A o00000001-0 -m physdev ! --physdev-is-bridged -j DROP
-A o00000001-0 -j unaddressed
-A o00000001-0 -j s00000001-0
-A o00000001-0 -p 17 -m udp --dport 68 -j DROP
-A o00000001-0 -j egress
-A o00000001-0 -m conntrack --ctstate ESTABLISHED --ctdir REPLY -j R0000000000
-A o00000001-0 -m conntrack --ctstate ESTABLISHED --ctdir REPLY -j DROP
-A o00000001-0 -j E0000000000
-A o00000001-0 -j DROP
-A FORWARD -m physdev --physdev-in tap00000001-00 -j o00000001-0
-A FORWARD -m physdev --physdev-out tap00000001-00 --physdev-is-bridged -j i00000001-0
-I FORWARD 1 -j FORWARD"
    );
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::Filters));
    let tap = Device::new("tap00000001-00").unwrap();
    host.hear([Fact::DeviceRules(tap, plan::DeviceRules::Filter)]);
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
}

#[test]
fn a_stateless_port_without_ip_sets() {
    let rules = rules(&host(false, false));
    for line in [
        "-A PREROUTING -m physdev --physdev-in tap00000001-00 -j CT --notrack",
        "-A PREROUTING -m physdev --physdev-in qvb00000001-00 -j CT --notrack",
        "-A I0000000000 -p 6 -m tcp --dport 22 -j Sf000000000",
        "-A Sf000000000 -s 10.0.0.9/32 -j ACCEPT",
    ] {
        assert!(rules.lines().any(|found| found == line), "{line}: {rules}");
    }
    for absent in ["NIPv4", "--zone", "REPLY", "R0000000000"] {
        assert!(!rules.contains(absent), "{absent}: {rules}");
    }
}

#[test]
fn a_pair_of_any_address_opens_connections_only_by_its_mac() {
    for ipset in [true, false] {
        let mut host = host(ipset, true);
        let before = rules(&host);
        let pair = Member {
            prefix: "0.0.0.0/0".parse().unwrap(),
            mac: "02:00:00:00:00:07".parse().ok(),
        };
        host.hear([Fact::Policy(PolicyChange::Member(FRIENDS, pair, true))]);
        let after = rules(&host);
        assert_eq!(
            Vec::from_iter(after.lines().filter(|line| !before.contains(line))),
            [
                "-A Mf000000000 -m mac --mac-source 02:00:00:00:00:07 -j ACCEPT",
                "-A I0000000000 -p 6 -m tcp --dport 22 -j Mf000000000",
                "-A Wf000000000 -j ACCEPT",
                "-A R0000000000 -p 6 -m tcp --sport 22 -j Wf000000000",
            ]
        );
    }
}

#[test]
fn a_rule_for_an_extension_header_is_left_out_and_named() {
    let mut host = host(true, true);
    let header = model::RuleSpec {
        family: model::Family::V6,
        ..admit(Service::Protocol(51), Remote::Anywhere)
    };
    let ssh = admit(Service::Ports(6, 22..=22), Remote::Anywhere);
    host.hear([group(1, true, vec![header, ssh])]);
    let warnings = Vec::from_iter(host.plans.values().flat_map(|plan| &plan.warnings));
    assert!(matches!(warnings[..], [one] if one.contains("51 is an IPv6 extension header")));
    assert!(rules(&host).contains("--dport 22 -j ACCEPT"));
}

fn clashing(host: &Host) -> Vec<Owner> {
    reconciler(host).clashes().into_keys().collect()
}

/// The ids of groups 1 and 2 differ only at their end.
#[test]
fn groups_whose_ids_start_alike_never_share_a_chain() {
    let mut host = host(true, true);
    assert_eq!(clashing(&host), []);
    host.learn(group(2, true, vec![admit(Service::Any, Remote::Anywhere)]));
    plug(&mut host, 2, 2);
    assert_eq!(clashing(&host), [1, 2].map(|port| Owner::Port(tap(port))));
    host.unplug(2);
    assert_eq!(clashing(&host), []);
}

#[test]
fn remote_groups_whose_ids_start_alike_never_share_a_chain_or_a_set() {
    let twin = SetId::Group(GroupId(Uuid::from_u128(0xf << 124 | 1)));
    for ipset in [true, false] {
        let mut host = host(ipset, true);
        let rules = [FRIENDS, twin].map(|set| admit(Service::Any, Remote::Set(set)));
        host.hear([group(1, true, rules.into())]);
        assert_eq!(clashing(&host), [Owner::Port(tap(1))]);
    }
}
