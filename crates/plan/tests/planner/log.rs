//! What the `log` extension copies, and that it leaves the filters as they are.

use std::sync::Arc;

use model::{
    Direction, Known, Log, LogId, Member, Packet, PolicyChange, Port, PortLogs, Remote, Service,
    SetId, Uuid, Verdict, Vnic,
};
use netfilter::{CtMatch, Match, Piece, Rule, Target};
use plan::{
    BridgeId, DeviceRules, DownReason, Fact, HoldScope, LoggedPort, Owner, OwnerPlan, PortState,
};

use crate::build::*;
use crate::host::Host;

const FIREWALLS: [Mode; 2] = [Mode::LoggedNative, Mode::LoggedHybrid];
const SSH: Service = Service::Ports(6, 22..=22);

/// Each has its verdict and its group, or else is for all.
pub fn logs(port: u16, logs: &[(Option<Verdict>, Option<u16>)]) -> Fact {
    let log = |(number, &(verdict, group)): (u128, &(_, Option<u16>))| {
        Arc::new(Log {
            id: LogId(Uuid::from_u128(number)),
            project: "project".into(),
            is_active: true,
            group: group.map(group_id),
            port: Some(port_id(port)),
            verdict,
        })
    };
    let logs = PortLogs((0..).zip(logs).map(log).collect());
    resource::<PortLogs>(port_id(port), Known::Is(logs.into()))
}

fn set(group: u16) -> SetId {
    SetId::Group(group_id(group))
}

/// The port's first group admits SSH from two sets, and its second admits HTTP.
fn host(mode: Mode) -> Host {
    let mut host = Host::new(mode);
    host.describe(1, 1, vlan(100));
    let ssh = [1, 2].map(|from| admit(SSH, Remote::Set(set(from))));
    let http = admit(Service::Ports(6, 80..=80), Remote::Anywhere);
    host.hear([
        group(1, true, ssh.into()),
        group(2, true, vec![http]),
        known(Port {
            port_security: true,
            ..port(1, 1, segment(1, vlan(100)))
        }),
        port_groups(1, &[1, 2]),
        Fact::SwitchPort(tap(1), Some(new_vif(1))),
    ]);
    host.hear([Fact::DeviceRules(device(1), DeviceRules::Filter)]);
    host
}

fn published(host: &Host) -> &LoggedPort {
    match &host.plan(1).services[..] {
        [(_, plan::Service::Log(port))] => port,
        other => panic!("{other:?}"),
    }
}

fn rules(plan: &OwnerPlan) -> Vec<&Rule> {
    let rules = plan.netfilter.iter().flat_map(|piece| match piece {
        Piece::Chain(_, rules) => &rules[..],
        Piece::Rule(_, rule) => std::slice::from_ref(rule),
        _ => &[],
    });
    rules.collect()
}

#[test]
fn a_log_only_adds_to_a_port_and_leaves_nothing_behind() {
    for mode in FIREWALLS {
        let mut host = host(mode);
        host.hear([logs(1, &[])]);
        let before = host.plan(1).clone();
        host.hear([logs(1, &[(None, None)])]);
        let logged = host.plan(1).clone();
        assert!(before.flows.iter().all(|it| logged.flows.contains(it)));
        let decide = |plan| {
            let mut rules = rules(plan);
            rules.retain(|it| matches!(it.target(), Target::Accept | Target::Drop));
            rules
        };
        assert_eq!(decide(&before), decide(&logged));
        assert_eq!(logged.meters.len(), 1 + usize::from(mode == FIREWALLS[0]));
        // A meter instruction would drop the packet itself.
        for (_, flow) in logged.flows.iter().filter(|it| !before.flows.contains(it)) {
            assert!(!flow.to_string().contains("meter:"), "{flow}");
            let scope = HoldScope::of(BridgeId::Integration, flow);
            assert!(
                matches!(scope, Some(HoldScope::ExtensionPort(..))),
                "{flow}"
            );
        }
        host.hear([logs(1, &[])]);
        assert_eq!(*host.plan(1), before);
    }
}

fn rejection(reason: Option<&str>) -> Fact {
    Fact::Rejected(Owner::Port(tap(1)), reason.map(Into::into))
}

/// A host whose port is logged, the port's plan, and what that is without the log but for a warning.
fn logged_host(mode: Mode, reason: &str) -> (Host, OwnerPlan, OwnerPlan) {
    let mut host = host(mode);
    host.hear([logs(1, &[])]);
    let mut unlogged = host.plan(1).clone();
    unlogged
        .warnings
        .push(format!("nothing is logged: {reason}"));
    host.hear([logs(1, &[(None, None)])]);
    let logged = host.plan(1).clone();
    (host, logged, unlogged)
}

#[test]
fn a_rejected_port_stays_open_without_its_log_until_that_is_made_anew() {
    for mode in FIREWALLS {
        let (mut host, logged, unlogged) = logged_host(mode, "no NFLOG");
        // Both the switch and iptables may refuse one plan.
        host.learn(rejection(Some("no NFLOG")));
        host.learn(rejection(Some("no NFLOG")));
        host.replan();
        assert_eq!(*host.plan(1), unlogged);
        assert_eq!(host.state(1), PortState::Forwarding(local(1)));
        host.hear([rejection(None)]);
        assert_eq!(*host.plan(1), unlogged);
        host.hear([logs(1, &[])]);
        host.hear([logs(1, &[(None, None)])]);
        assert_eq!(*host.plan(1), logged);
    }
}

#[test]
fn a_log_that_an_outage_of_iptables_refused_starts_after_it() {
    for mode in FIREWALLS {
        let (mut host, logged, unlogged) = logged_host(mode, "busy");
        host.hear([rejection(Some("busy"))]);
        assert_eq!(*host.plan(1), unlogged);
        host.hear([Fact::IptablesBack]);
        assert_eq!(*host.plan(1), logged);
    }
}

#[test]
fn a_port_that_is_rejected_for_something_else_closes_and_comes_back_logged() {
    let group = Owner::SecurityGroup(group_id(1));
    for mode in FIREWALLS {
        for owner in [Owner::Port(tap(1)), group.clone()] {
            let (mut host, logged, _) = logged_host(mode, "full");
            host.hear([rejection(Some("full"))]);
            host.hear([Fact::Rejected(owner.clone(), Some("full".into()))]);
            let closed = PortState::Closed(DownReason::Rejected("full".into()));
            assert_eq!(host.state(1), closed);
            let flows = Vec::from_iter(host.plan(1).flows.iter().map(|it| it.1.to_string()));
            assert_eq!(flows, ["table=0,priority=65534,in_port=1001 actions=drop"]);
            host.hear([Fact::Rejected(owner, None)]);
            assert_eq!(*host.plan(1), logged);
        }
    }
}

#[test]
fn a_port_that_the_nic_forwards_for_is_not_logged() {
    let mut host = host(Mode::LoggedNative);
    let bound = |vnic| {
        let mut port = port(1, 1, segment(1, vlan(100)));
        (port.port_security, port.bindings[0].vnic) = (true, vnic);
        known(port)
    };
    for (is_offloaded, vnic, is_logged) in [
        (false, Vnic::Function, true),
        (true, Vnic::Normal, true),
        (true, Vnic::Function, false),
    ] {
        host.hear([
            Fact::HardwareOffload(is_offloaded),
            bound(vnic),
            logs(1, &[]),
        ]);
        let mut unlogged = host.plan(1).clone();
        let warning = "nothing is logged: a copy would take its traffic off the NIC";
        unlogged.warnings.push(warning.into());
        host.hear([logs(1, &[(None, None)])]);
        if is_logged {
            assert_eq!(published(&host).id, port_id(1));
        } else {
            assert_eq!(*host.plan(1), unlogged);
        }
    }
}

#[test]
fn iptables_tries_invalid_packets_against_the_logged_rules() {
    let (_, logged, _) = logged_host(Mode::LoggedHybrid, "");
    let mut rules = rules(&logged);
    rules.retain(|it| it.matches() == [Match::Tracked(CtMatch::NewOrInvalid)]);
    // For each direction and IP version.
    assert_eq!(rules.len(), 4);
}

#[test]
fn a_port_opens_without_its_logs_and_keeps_the_flows_that_it_has_for_them() {
    let mut host = host(Mode::LoggedNative);
    let log = plan::Extension::named("log").unwrap();
    let scope = HoldScope::ExtensionPort(log, openflow::OfPort(1001));
    assert!(host.holds(scope));
    assert_eq!(host.tagging(1), plan::Tagging::Access(local(1)));
    host.hear([logs(1, &[])]);
    assert!(!host.holds(scope));
}

#[test]
fn only_the_logged_group_is_tried() {
    let mut native = host(Mode::LoggedNative);
    for (group, trials) in [(Some(2), 1), (None, 0)] {
        native.hear([logs(1, &[(Some(Verdict::Accept), group)])]);
        let mut flows = native.flows(BridgeId::Integration);
        flows.retain(|it| it.contains("resubmit(,92)"));
        assert_eq!(flows.len(), 4);
        assert!(
            flows
                .iter()
                .all(|it| it.matches("->reg11").count() == trials)
        );
    }
    let mut hybrid = host(Mode::LoggedHybrid);
    for (group, copies) in [(Some(1), 2), (Some(2), 1), (None, 3)] {
        hybrid.hear([logs(1, &[(Some(Verdict::Accept), group)])]);
        let mut rules = rules(hybrid.plan(1));
        rules.retain(|it| matches!(it.target(), Target::Goto(_)));
        assert_eq!(rules.len(), copies);
    }
}

#[test]
fn a_rule_is_named_by_the_present_members_of_its_set() {
    let packet = Packet {
        source: guest_ip(9),
        destination: guest_ip(1),
        probe: "tcp/22".parse().unwrap(),
    };
    let member = |group, is_present| {
        let (prefix, mac) = (packet.source.into(), None);
        Fact::Policy(PolicyChange::Member(
            set(group),
            Member { prefix, mac },
            is_present,
        ))
    };
    let named = |host: &Host| {
        let rules = published(host).allowing(Direction::Ingress, &packet, mac(9));
        Vec::from_iter(rules.iter().map(|it| it.id.0.as_u128()))
    };
    for mode in FIREWALLS {
        let mut host = host(mode);
        host.hear([logs(1, &[(None, None)]), member(2, true)]);
        assert_eq!(named(&host), [1]);
        host.hear([member(1, true)]);
        assert_eq!(named(&host), [0, 1]);
        host.hear([member(2, false)]);
        assert_eq!(named(&host), [0]);
    }
}
