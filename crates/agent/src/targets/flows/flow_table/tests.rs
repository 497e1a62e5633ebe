use openflow::OfPort;

use super::*;

fn found(flow: &Flow, cookie: u64) -> InstalledFlow {
    InstalledFlow {
        flow: flow.clone(),
        cookie,
        idle_timeout: 0,
        hard_timeout: 0,
    }
}

fn owner(name: &str) -> Owner {
    Owner::Port(name.into())
}

fn from_port(ofport: u32) -> Flow {
    Flow::new(
        0,
        9,
        Match::any().in_port(OfPort(ofport)),
        [Action::GotoTable(25)],
    )
}

fn member(conjunctions: &[u32]) -> Flow {
    let clauses = conjunctions.iter().map(|&id| Action::Conjunction {
        id,
        clause: 3,
        clauses: 3,
    });
    Flow::new(
        82,
        100,
        Match::any().ip_src("192.0.2.9/32".parse().unwrap()),
        clauses,
    )
}

fn verdict(id: u32) -> Flow {
    Flow::new(82, 120, Match::any().conj_id(id), [Action::set_reg(10, 1)])
}

fn add(flow: Flow) -> FlowMod {
    FlowMod::Add {
        flow,
        cookie: COOKIE,
    }
}

#[track_caller]
fn assert_commits(table: &mut FlowTable, held: &[HoldScope], expected: &[FlowMod]) {
    let text = |changes: &[FlowMod]| changes.iter().map(ToString::to_string).collect::<Vec<_>>();
    let changes = table.take_changes(|scope| held.contains(&scope));
    assert_eq!(text(&changes), text(expected));
    table.committed(changes);
}

#[test]
fn an_earlier_agents_flows_stay_exactly_as_long_as_they_are_held() {
    let mut table = FlowTable::new(BridgeId::Integration, false);
    table.dumped(
        [1, 2, 3].map(|ofport| found(&from_port(ofport), 77)).into(),
        true,
    );
    table.want(&owner("a"), &from_port(1));
    let second = HoldScope::Port(OfPort(2));
    assert_commits(
        &mut table,
        &[second],
        &[FlowMod::DeleteStrict(from_port(3).key), add(from_port(1))],
    );
    table.release(second);
    assert_commits(&mut table, &[], &[FlowMod::DeleteStrict(from_port(2).key)]);
}

#[test]
fn a_later_dump_restores_our_flows_and_leaves_other_peoples() {
    let mut table = FlowTable::new(BridgeId::Integration, false);
    table.dumped(vec![found(&from_port(1), COOKIE)], true);
    table.want(&owner("a"), &from_port(1));
    assert_commits(&mut table, &[], &[]);
    table.dumped(
        vec![found(&from_port(2), 77), found(&from_port(3), COOKIE)],
        false,
    );
    table.repair_even_if_paused();
    assert_commits(
        &mut table,
        &[],
        &[FlowMod::DeleteStrict(from_port(3).key), add(from_port(1))],
    );
}

#[test]
fn drift_is_named_once_and_stays_until_it_is_repaired_or_planned_anew() {
    let mut table = FlowTable::new(BridgeId::Integration, false);
    table.dumped(
        [1, 2, 3]
            .map(|ofport| found(&from_port(ofport), COOKIE))
            .into(),
        true,
    );
    (1..=3).for_each(|ofport| table.want(&owner("a"), &from_port(ofport)));
    assert_commits(&mut table, &[], &[]);

    let dropping = Flow {
        actions: Vec::new(),
        ..from_port(1)
    };
    let by_hand = || vec![found(&dropping, COOKIE), found(&from_port(4), 77)];
    let drift = table.dumped(by_hand(), false);
    assert_eq!(drift.changed, std::slice::from_ref(&dropping));
    assert_eq!(drift.deleted, [from_port(2), from_port(3)]);
    assert_eq!(drift.foreign, [from_port(4)]);
    let again = table.dumped(by_hand(), false);
    assert!(again.keys().next().is_none() && again.foreign.is_empty());
    assert_commits(&mut table, &[], &[]);

    table.unwant(&owner("a"), &from_port(1).key);
    assert_commits(&mut table, &[], &[FlowMod::DeleteStrict(from_port(1).key)]);
    table.repair_even_if_paused();
    assert_commits(&mut table, &[], &[add(from_port(2)), add(from_port(3))]);
}

#[test]
fn a_shared_clause_keeps_its_part_in_conjunctions_that_are_not_planned_yet() {
    let mut table = FlowTable::new(BridgeId::Integration, false);
    let flows = [member(&[2, 4, 6]), verdict(2), verdict(4), verdict(6)];
    table.dumped(flows.iter().map(|flow| found(flow, COOKIE)).collect(), true);
    table.want(&owner("a"), &verdict(2));
    table.want(&owner("a"), &member(&[2]));
    assert_commits(&mut table, &[HoldScope::Rules], &[]);

    // The member has left the second group's set, which takes effect though the third is unknown.
    table.want(&owner("b"), &verdict(4));
    assert_commits(&mut table, &[HoldScope::Rules], &[add(member(&[2, 6]))]);
    table.release(HoldScope::Rules);
    assert_commits(
        &mut table,
        &[],
        &[FlowMod::DeleteStrict(verdict(6).key), add(member(&[2]))],
    );
}

#[test]
fn a_revoked_rule_is_held_only_until_a_port_lists_its_group() {
    let rule = Flow::new(
        82,
        141,
        Match::any().reg(GROUP_REGISTER.number, 7),
        [Action::set_reg(10, 1)],
    );
    let list = Flow::new(
        82,
        143,
        Match::any().reg(5, 1),
        [Action::set_reg(GROUP_REGISTER.number, 7)],
    );
    let mut table = FlowTable::new(BridgeId::Integration, false);
    table.dumped(vec![found(&rule, COOKIE)], true);
    assert_commits(&mut table, &[HoldScope::Rules], &[]);
    let local_ip = Flow::new(31, 25, Match::any(), list.actions.clone());
    table.want(&owner("b"), &local_ip);
    assert_commits(&mut table, &[HoldScope::Rules], &[add(local_ip)]);
    table.want(&owner("a"), &list);
    let changes = [FlowMod::DeleteStrict(rule.key), add(list)];
    assert_commits(&mut table, &[HoldScope::Rules], &changes);
}

#[test]
fn a_recycled_vlan_is_swept_even_if_the_first_bundle_fails() {
    let vlan = LocalVlan::new(7).unwrap();
    let unicast = Flow::new(
        tunnel::UNICAST.number,
        2,
        Match::any().vlan(7),
        [Action::Output(OfPort(2))],
    );
    let mut table = FlowTable::new(BridgeId::Tunnel, false);
    table.dumped(vec![found(&unicast, COOKIE)], true);
    table.want(&Owner::Network(vlan), &unicast);
    table.recycle(vlan);
    let changes = table.take_changes(|_| false);
    table.failed(changes);
    assert_commits(&mut table, &[], &[forget_learned(vlan), add(unicast)]);
}

#[test]
fn a_shared_flow_is_blamed_on_the_owner_with_most_in_it() {
    let mut table = FlowTable::new(BridgeId::Integration, false);
    for (name, id) in [("a", 2), ("b", 4), ("b", 6), ("c", 8)] {
        table.want(&owner(name), &member(&[id]));
    }
    assert_eq!(table.owner_of(&member(&[]).key), Some(&owner("b")));
}
