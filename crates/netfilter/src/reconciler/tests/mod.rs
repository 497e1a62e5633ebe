mod histories;

use super::*;
use crate::edit::Scripts;
use crate::syntax::Protocols;
use crate::zones::Zones;
use crate::{ChainName, End, Match, SetName, Table, Target};

const SET: &str = "NIPv40f3c1a52-7d0e-4b7b-9c55-";

/// Two ports, in the layout of the stock agent.
const FILTER: &str = r#":neutron-filter-top - [0:0]
:neutron-openvswi-FORWARD - [0:0]
:neutron-openvswi-ia - [0:0]
:neutron-openvswi-ib - [0:0]
:neutron-openvswi-local - [0:0]
:neutron-openvswi-sg-chain - [0:0]
-A FORWARD -j neutron-filter-top
-A FORWARD -j neutron-openvswi-FORWARD
-A neutron-filter-top -j neutron-openvswi-local
-A neutron-openvswi-FORWARD -m physdev --physdev-out tapa --physdev-is-bridged -m comment --comment "x" -j neutron-openvswi-sg-chain
-A neutron-openvswi-FORWARD -m physdev --physdev-out tapb --physdev-is-bridged -m comment --comment "x" -j neutron-openvswi-sg-chain
-A neutron-openvswi-ia -j DROP
-A neutron-openvswi-ib -m state --state NEW -m set --match-set NIPv40f3c1a52-7d0e-4b7b-9c55- src -j RETURN
-A neutron-openvswi-sg-chain -m physdev --physdev-out tapa --physdev-is-bridged -j neutron-openvswi-ia
-A neutron-openvswi-sg-chain -m physdev --physdev-out tapb --physdev-is-bridged -j neutron-openvswi-ib
-A neutron-openvswi-sg-chain -j ACCEPT"#;
const RAW: &str = r#":neutron-openvswi-PREROUTING - [0:0]
-A PREROUTING -j neutron-openvswi-PREROUTING
-A neutron-openvswi-PREROUTING -m physdev --physdev-in tapa -m comment --comment "x" -j CT --zone 4097
-A neutron-openvswi-PREROUTING -m physdev --physdev-in tapb -m comment --comment "x" -j CT --zone 4098"#;

fn snapshot(filter: &str) -> Snapshot {
    let (mut snapshot, protocols) = (Snapshot::default(), Protocols::new(""));
    for (table, text) in [(Table::Filter, filter), (Table::Raw, RAW)] {
        (text.lines().chain(["COMMIT"])).for_each(snapshot.table_reader(
            Family::V4,
            table,
            &protocols,
        ));
    }
    let sets = format!(
        "create {SET} hash:net family inet\nadd {SET} 10.0.0.1\ncreate other hash:net\nadd other 10.0.0.2"
    );
    sets.lines().for_each(snapshot.set_reader());
    snapshot
}

fn device(name: &str) -> Device {
    Device::new(name).unwrap()
}

fn chain(name: &str) -> Chain {
    Chain::forward(Family::V4).sibling(ChainName::new(name).unwrap())
}

fn port(id: &'static str, rule: Rule) -> Vec<(&'static str, Piece)> {
    let (tap, ingress) = (device(&format!("tap{id}")), chain(&format!("i{id}")));
    vec![
        (
            id,
            Piece::Rule(
                chain("FORWARD"),
                Rule::new([Match::To(tap)], Target::Jump(ingress.name)),
            ),
        ),
        (id, Piece::Chain(ingress, [rule].into())),
        (id, Piece::Zone([tap, device(&format!("qvb{id}"))])),
    ]
}

fn anything() -> Rule {
    Rule::new([], Target::Accept)
}

fn from_members() -> Rule {
    Rule::new(
        [Match::InSet(End::Source, SetName::new(SET).unwrap())],
        Target::Accept,
    )
}

fn wanted(pieces: &[(&'static str, Piece)], snapshot: &Snapshot) -> Reconciler<&'static str> {
    let mut reconciler = Reconciler::default();
    reconciler.set_snapshot(snapshot.clone());
    for (owner, piece) in pieces {
        reconciler.replace(owner, &[], std::slice::from_ref(piece));
    }
    reconciler
}

/// Makes edits until none are left, and returns their scripts.
fn converge(pieces: &[(&'static str, Piece)], snapshot: &mut Snapshot) -> String {
    let mut written = String::new();
    for _ in 0..4 {
        let Diff { changes, garbage } = wanted(pieces, snapshot).diff();
        let edits = [changes, garbage].concat();
        if edits.is_empty() {
            return written;
        }
        let scripts = Scripts::new(&edits).unwrap();
        written += &scripts.fill;
        written.extend(scripts.tables.into_iter().map(|(_, script)| script));
        edits.into_iter().for_each(|edit| snapshot.record(edit));
    }
    panic!("the edits do not end: {written}");
}

#[test]
fn a_held_port_keeps_all_that_its_rules_lead_to() {
    let mut snapshot = snapshot(FILTER);
    let before = snapshot.clone();
    let pieces = [
        port("a", anything()),
        vec![("b", Piece::Hold(device("tapb")))],
    ]
    .concat();
    let written = converge(&pieces, &mut snapshot);
    for line in [
        "--physdev-out tapb --physdev-is-bridged -j neutron-openvswi-sg-chain",
        "--physdev-in tapb -j CT --zone 4098",
        "--physdev-in qvba -j CT --zone 4097",
    ] {
        assert!(written.contains(line), "{line} in {written}");
    }
    for kept in [chain("sg-chain"), chain("ib")] {
        assert_eq!(snapshot.chains[&kept], before.chains[&kept]);
    }
    assert_eq!(snapshot.sets, before.sets);

    converge(&port("a", anything()), &mut snapshot);
    assert!(snapshot.sets.is_empty() && !snapshot.chains.contains_key(&chain("sg-chain")));
    converge(&[], &mut snapshot);
    assert!(snapshot.is_empty());
}

#[test]
fn what_another_program_names_is_not_deleted() {
    let mut snapshot = snapshot(&format!("{FILTER}\n-A OTHER -j neutron-openvswi-ib"));
    converge(&[], &mut snapshot);
    assert_eq!(Vec::from_iter(snapshot.chains.keys()), [&chain("ib")]);
    assert_eq!(snapshot.sets.len(), 1);
}

#[test]
fn the_jump_is_moved_ahead_of_other_programs_rules() {
    let moved =
        "-D FORWARD -j neutron-openvswi-FORWARD\n-I FORWARD 1 -j neutron-openvswi-FORWARD\n";
    let written = |filter: &str| converge(&port("a", anything()), &mut snapshot(filter));
    assert!(written(&format!("-A FORWARD -j ACCEPT\n{FILTER}")).contains(moved));
    assert!(!written(&format!("{FILTER}\n-A FORWARD -j ACCEPT")).contains(moved));
}

/// Where the jump is moved to, with these rules in front of it.
fn moved_to(front: &str) -> Option<u32> {
    let filter = format!(":A - [0:0]\n:B - [0:0]\n{front}\n{FILTER}");
    let written = converge(&port("a", anything()), &mut snapshot(&filter));
    let (_, rest) = written.split_once("-I FORWARD ")?;
    rest.split(' ').next().unwrap().parse().ok()
}

#[test]
fn rules_that_can_only_block_stay_in_front() {
    for front in [
        "-A FORWARD -s 10.0.0.21/32 -j DROP",
        "-A FORWARD -p tcp -j REJECT --reject-with tcp-reset",
        "-A FORWARD -j LOG --log-prefix \"-j ACCEPT\"\n-A FORWARD -s 10.0.0.21/32",
        "-A FORWARD -j A\n-A A -s 10.0.0.1/32 -j RETURN\n-A A -g B\n-A B -j DROP",
        "-A FORWARD -j neutron-l3-agent-FORWARD\n-A neutron-l3-agent-FORWARD -j ACCEPT",
    ] {
        assert_eq!(moved_to(front), None, "{front}");
    }
}

#[test]
fn the_jump_goes_just_ahead_of_the_first_rule_that_could_let_a_packet_past() {
    for passing in [
        "-A FORWARD -s 10.0.0.1/32 -j ACCEPT",
        "-A FORWARD -j RETURN",
        "-A FORWARD -g B",
        "-A FORWARD -j NFQUEUE --queue-num 1",
        "-A FORWARD -m comment --comment -j -j ACCEPT",
        "-A FORWARD -m comment --comment \"-j DROP\" -j ACCEPT",
        "-A FORWARD -m comment --comment \"cut short",
        "-A FORWARD -j A\n-A A -j DROP\n-A A -j B\n-A B -j A\n-A B -j ACCEPT",
        "-A FORWARD -j neutron-openvswi-sg-chain",
        "-A FORWARD -j neutron-filter-top\n-A neutron-filter-top -j ACCEPT",
    ] {
        let block = "-A FORWARD -s 10.0.0.21/32 -j DROP";
        assert_eq!(
            moved_to(&format!("{passing}\n{block}")),
            Some(1),
            "{passing}"
        );
        assert_eq!(
            moved_to(&format!("{block}\n{passing}")),
            Some(2),
            "{passing}"
        );
    }
}

#[test]
fn the_jump_keeps_its_place_behind_a_block_while_no_port_needs_it() {
    let mut snapshot = snapshot(&format!("-A FORWARD -s 10.0.0.21/32 -j DROP\n{FILTER}"));
    let fixed = [("bridge", Piece::Chain(chain("egress"), [].into()))];
    let written =
        converge(&fixed, &mut snapshot) + &converge(&port("a", anything()), &mut snapshot);
    assert!(!written.contains(" FORWARD "), "{written}");
    converge(&[], &mut snapshot);
    assert!(snapshot.is_empty());
}

#[test]
fn a_device_is_guarded_only_once_all_else_is_in() {
    let mut pieces = port("a", from_members());
    pieces.push((
        "set",
        Piece::Member(SetName::new(SET).unwrap(), "0.0.0.0/0".parse().unwrap()),
    ));
    let mut snapshot = Snapshot::default();
    let changes = wanted(&pieces, &snapshot).diff().changes;
    assert!(
        matches!(&changes[0], Edit::Fill { add, .. } if format!("{add:?}") == "[0.0.0.0/1, 128.0.0.0/1]")
    );
    for edit in changes {
        assert!(snapshot.guarded().is_empty(), "before {edit}");
        snapshot.record(edit);
    }
    assert_eq!(snapshot.guarded(), [(device("tapa"), true)].into());
}

#[test]
fn an_edit_concerns_only_the_ports_that_lead_to_it() {
    let mut snapshot = Snapshot::default();
    let mut pieces = [port("a", anything()), port("b", from_members())].concat();
    converge(&pieces, &mut snapshot);
    let concerned = |pieces: &[_]| {
        let mut wanted = wanted(pieces, &snapshot);
        let changes = wanted.diff().changes;
        String::from_iter(wanted.concerned(&changes))
    };
    assert_eq!(
        concerned(&[pieces.clone(), port("c", anything())].concat()),
        "c"
    );
    pieces.push((
        "set",
        Piece::Member(SetName::new(SET).unwrap(), "10.0.0.0/8".parse().unwrap()),
    ));
    assert_eq!(concerned(&pieces), "b");
}

#[test]
fn two_owners_cannot_share_a_chain_that_they_want_differently() {
    let mut pieces = port("a", anything());
    pieces.push(("twin", Piece::Chain(chain("ia"), [from_members()].into())));
    pieces.push(("twin", Piece::Chain(chain("ia"), [].into())));
    let snapshot = Snapshot::default();
    let clashes = wanted(&pieces, &snapshot).clashes();
    assert!(matches!(Vec::from_iter(clashes)[..], [("twin", _)]));
}

#[test]
fn new_zones_are_distinct_and_above_the_switchs() {
    let mut zones = Zones::read(&snapshot(FILTER));
    let assigned: BTreeSet<_> = (0..5000)
        .map(|number| zones.assign(device(&format!("tap{number}"))).unwrap())
        .collect();
    assert!(assigned.len() == 5000 && assigned.first() > Some(&4098));
}

#[test]
fn a_port_never_gets_a_zone_that_may_hold_connections() {
    let (mut snapshot, pieces) = (Snapshot::default(), port("a", anything()));
    let mut zones = BTreeSet::new();
    for _ in 0..3 {
        converge(&pieces, &mut snapshot);
        assert!(zones.insert(snapshot.zones()[&device("tapa")]));
        converge(&[], &mut snapshot);
    }
}

#[test]
fn a_port_keeps_its_zone_through_a_flush_unless_it_leaves() {
    let flushed = |earlier: &Snapshot| {
        let mut found = earlier.clone();
        found.chains.retain(|chain, _| chain.table != Table::Raw);
        found.inherit_zones(earlier);
        found
    };
    let pieces = [port("a", anything()), port("b", anything())].concat();
    let mut before = snapshot(FILTER);
    converge(&pieces, &mut before);
    let mut without_b = wanted(&port("a", anything()), &flushed(&flushed(&before)));
    without_b.diff();
    let mut after = without_b.snapshot;
    converge(&pieces, &mut after);
    let [a, b] = ["tapa", "tapb"].map(|name| after.zones()[&device(name)]);
    assert_eq!(a, 4097);
    assert_ne!(b, 4098);
}

#[test]
fn a_missing_jump_goes_behind_blocks_and_ahead_of_what_may_close_the_chain() {
    let block = "-s 10.0.0.21/32 -j DROP";
    for (rules, place, overtaken) in [
        (vec![block], 2, 0),
        (
            vec!["-j neutron-l3-agent-FORWARD", block, "-j REJECT", block],
            3,
            2,
        ),
        (vec!["-j neutron-l3-agent-FORWARD"], 1, 0),
        (vec!["! -s 10.0.0.0/8 -j DROP", block], 1, 2),
        (vec!["-p udp -j DROP"], 1, 1),
        (vec![block, "-s 10.0.0.1/32 -j ACCEPT", block], 2, 2),
    ] {
        let filter = String::from_iter(rules.iter().map(|rule| format!("-A FORWARD {rule}\n")));
        let mut snapshot = snapshot(&filter);
        assert_eq!(
            snapshot.overtaken_by(chain("FORWARD")).len(),
            overtaken,
            "{filter}"
        );
        let written = converge(&port("a", anything()), &mut snapshot);
        assert!(
            written.contains(&format!("-I FORWARD {place} ")),
            "{filter}{written}"
        );
    }
}

#[test]
fn a_full_set_overflows_into_a_second() {
    let set = SetName::new(SET).unwrap();
    let pieces = |numbers: std::ops::Range<u32>| {
        let mut pieces = port("a", Rule::new([], Target::Jump(chain("I").name)));
        pieces.push(("group", Piece::Rule(chain("I"), from_members())));
        let address = |number| std::net::IpAddr::V4(std::net::Ipv4Addr::from_bits(number));
        pieces.extend(numbers.map(|it| ("set", Piece::Member(set, address(it).into()))));
        pieces
    };
    let mut snapshot = Snapshot::default();
    let sizes = |snapshot: &Snapshot| Vec::from_iter(snapshot.sets.values().map(BTreeSet::len));
    let written = converge(&pieces(0..65_538), &mut snapshot);
    assert!(written.contains(&format!("--match-set {SET}-x src -j ACCEPT")));
    assert_eq!(sizes(&snapshot), [65_536, 2]);

    let written = converge(&pieces(1..65_539), &mut snapshot);
    assert_eq!(
        (sizes(&snapshot), written.lines().count()),
        (vec![65_535, 3], 4)
    );
    converge(&pieces(1..9), &mut snapshot);
    assert_eq!(sizes(&snapshot), [8]);
}

#[test]
fn a_chain_that_loses_many_rules_is_written_anew() {
    let pieces = |count: u8| {
        let mut pieces = port("a", Rule::new([], Target::Jump(chain("I").name)));
        let rule = |number| Rule::new([Match::Protocol(number)], Target::Accept);
        pieces.extend((1..=count).map(|it| ("group", Piece::Rule(chain("I"), rule(it)))));
        pieces
    };
    let mut snapshot = Snapshot::default();
    converge(&pieces(100), &mut snapshot);
    for (count, deleted, added) in [(98, 2, 0), (50, 0, 50)] {
        let written = converge(&pieces(count), &mut snapshot);
        let lines = ["-D ", "-A "].map(|command| written.matches(command).count());
        assert_eq!(lines, [deleted, added]);
    }
}

#[test]
fn a_changed_member_or_rule_touches_nothing_else() {
    let set = SetName::new(SET).unwrap();
    let to_group = || Rule::new([], Target::Jump(chain("I").name));
    let mut pieces = [port("a", to_group()), port("b", to_group())].concat();
    let group = [Piece::Rule(chain("I"), from_members())];
    pieces.push(("group", group[0].clone()));
    let mut snapshot = Snapshot::default();
    converge(&pieces, &mut snapshot);
    let mut reconciler = wanted(&pieces, &snapshot);
    assert_eq!(reconciler.diff(), Diff::default());
    assert_eq!(reconciler.take_guarded_changes().len(), 2);

    let member = Piece::Member(set, "10.0.0.1/32".parse().unwrap());
    let rule = Piece::Rule(chain("I"), anything());
    let sets = [set, set.overflow().unwrap()].map(Node::Set);
    for (piece, touched) in [(member, &sets[..]), (rule, &[Node::Chain(chain("I"))])] {
        reconciler.replace(&"group", &group, &[group[0].clone(), piece]);
        for edits_left in [1, 0] {
            reconciler.refresh();
            assert_eq!(Vec::from_iter(reconciler.unsettled.clone()), touched);
            let changes = reconciler.diff().changes;
            assert_eq!(changes.len(), edits_left);
            changes.into_iter().for_each(|it| reconciler.record(it));
            assert!(!reconciler.guarded_is_stale);
        }
    }
}

#[test]
fn only_the_ports_that_lead_to_a_name_with_two_ids_clash() {
    let mut pieces = [port("a", anything()), port("b", from_members())].concat();
    let name = Reference::Set(SetName::new(SET).unwrap());
    pieces.extend([1, 2].map(|id| ("group", Piece::NameClaim(name, [id; 16]))));
    let clashes = wanted(&pieces, &Snapshot::default()).clashes();
    assert_eq!(Vec::from_iter(clashes.into_keys()), ["b"]);
}
