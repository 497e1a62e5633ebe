//! After any history, a reconciler answers as one that is told everything at once.

use std::net::Ipv4Addr;

use fastrand::Rng;

use super::*;
use crate::ForeignRule;
use crate::snapshot::{HookPosition, Hooked};

/// Small enough for sets to overflow.
const SET_SIZE: usize = 3;
/// A chain jumps only to a later layer.
const LAYERS: [&str; 3] = ["i", "I", "M"];

fn family(rng: &mut Rng) -> Family {
    Family::ALL[usize::from(rng.u8(..4) == 0)]
}

/// The first and the last hash to one zone.
fn device(rng: &mut Rng) -> Device {
    Device::new(["tapa", "tapb", "tapc", "tapafq4"][rng.usize(..4)]).unwrap()
}

fn set(rng: &mut Rng) -> SetName {
    SetName::of(Family::V4, &rng.u8(..2).to_string().repeat(24)).unwrap()
}

fn name(rng: &mut Rng, layer: usize) -> ChainName {
    ChainName::new(&format!("{}{}", LAYERS[layer], rng.u8(..2))).unwrap()
}

fn chain(rng: &mut Rng, layer: usize) -> Chain {
    Chain::forward(family(rng)).sibling(name(rng, layer))
}

fn jump(rng: &mut Rng, layer: usize) -> Rule {
    Rule::new([], Target::Jump(name(rng, layer)))
}

fn reference(rng: &mut Rng) -> Reference {
    match rng.usize(..4) {
        3 => Reference::Set(set(rng)),
        layer => Reference::Chain(name(rng, layer)),
    }
}

fn piece(rng: &mut Rng) -> Piece {
    let accept = |condition| Rule::new([condition], Target::Accept);
    match rng.u8(..24) {
        0..4 => {
            let rule = Rule::new([Match::To(device(rng))], Target::Jump(name(rng, 0)));
            Piece::Rule(Chain::forward(family(rng)), rule)
        }
        4 => Piece::Rule(Chain::input(family(rng)), accept(Match::From(device(rng)))),
        5..8 => Piece::Chain(
            chain(rng, 0),
            (0..rng.u8(..3)).map(|_| jump(rng, 1)).collect(),
        ),
        8..11 => Piece::Rule(chain(rng, 1), accept(Match::InSet(End::Source, set(rng)))),
        11 => Piece::Rule(chain(rng, 1), jump(rng, 2)),
        12 => Piece::JumpIfUsed(chain(rng, 1), jump(rng, 2)),
        13 => Piece::Rule(chain(rng, 2), accept(Match::Protocol(rng.u8(..3)))),
        14 | 17 => Piece::Zone([device(rng), Device::new("qvb").unwrap()]),
        15 => Piece::Hold(device(rng)),
        16 => Piece::NameClaim(reference(rng), [rng.u8(..2); 16]),
        _ => Piece::Member(
            set(rng),
            std::net::IpAddr::V4(Ipv4Addr::from_bits(rng.u32(..8))).into(),
        ),
    }
}

/// As others might leave the kernel.
fn tamper(rng: &mut Rng, found: &mut Snapshot) {
    let forward = Chain::forward(family(rng));
    match rng.u8(..12) {
        0 => found.chains.retain(|_, _| rng.u8(..4) > 0),
        1 => found.chains.retain(|chain, _| chain.table != Table::Raw),
        2 => found.sets.retain(|_, _| rng.bool()),
        3 => found.record(Edit::Write(chain(rng, 1), vec![jump(rng, 2)])),
        4 => found.pinned = [(forward.family, Table::Filter, reference(rng))].into(),
        5 => found.without_ipv6 = rng.u8(..3) == 0,
        6 => found.occupied.clear(),
        7 => found.force_rewrite(),
        8 => found.chains.entry(forward).or_default().hooked = Hooked::Late { place: 2 },
        9 => {
            let (text, overtaken) = ("-j DROP".into(), Vec::new());
            found.foreign = vec![ForeignRule {
                chain: forward,
                text,
                stays: true,
            }];
            found.hook_positions = [(
                forward,
                HookPosition {
                    place: 2,
                    overtaken,
                },
            )]
            .into();
        }
        10 => found
            .occupied
            .extend(Zones::read(found).assign(device(rng))),
        _ => {}
    }
}

fn fresh(plans: &[Vec<Piece>], snapshot: &Snapshot) -> Reconciler<usize> {
    let mut reconciler = Reconciler::default();
    reconciler.wanted.set_size = SET_SIZE;
    reconciler.set_snapshot(snapshot.clone());
    for (owner, pieces) in plans.iter().enumerate() {
        reconciler.replace(&owner, &[], pieces);
    }
    reconciler
}

/// Returns how many edits were made, and how many of those were to an overflow.
fn run(seed: u64) -> (usize, usize) {
    let rng = &mut Rng::with_seed(seed);
    let mut plans = vec![Vec::new(); 6];
    let mut lasting = fresh(&plans, &Snapshot::default());
    let (mut guarded, mut made, mut spills) = (BTreeMap::new(), 0, 0);
    let mut in_flight = Vec::new();
    for step in 0..200 {
        let at = format!("seed {seed}, step {step}");
        // Plans may change, and be compared, before a batch is answered.
        if !in_flight.is_empty() && rng.bool() {
            for edit in in_flight.drain(..) {
                made += 1;
                spills += usize::from(matches!(subject(&edit), Node::Set(it) if it.is_overflow()));
                lasting.record(edit);
            }
            guarded.extend(lasting.take_guarded_changes());
            let told = guarded
                .iter()
                .filter_map(|(&device, &it)| Some((device, it?)));
            assert_eq!(
                BTreeMap::from_iter(told),
                lasting.snapshot.guarded(),
                "{at}"
            );
        } else if in_flight.is_empty() && rng.u8(..5) == 0 {
            let mut found = lasting.snapshot.clone();
            tamper(rng, &mut found);
            lasting.merge_zones(&mut found);
            if rng.u8(..4) == 0 {
                lasting.repairs(&found);
            } else {
                lasting.set_snapshot(found);
            }
        } else if rng.bool() {
            let owner = rng.usize(..plans.len());
            let mut new = plans[owner].clone();
            new.retain(|_| rng.u8(..4) > 0);
            new.extend((0..rng.u8(..4)).map(|_| piece(rng)));
            lasting.replace(&owner, &plans[owner], &new);
            plans[owner] = new;
        } else {
            let mut oracle = fresh(&plans, &lasting.snapshot);
            let diff = lasting.diff();
            assert_eq!(diff, oracle.diff(), "{at}");
            assert_eq!(lasting.snapshot, oracle.snapshot, "{at}");
            assert_eq!(lasting.clashes(), oracle.clashes(), "{at}");
            for edit in diff.changes.chunks(1) {
                assert_eq!(lasting.concerned(edit), oracle.concerned(edit), "{at}");
            }
            if in_flight.is_empty() {
                in_flight = [diff.changes, diff.garbage].concat();
                in_flight.truncate(rng.usize(..=2 * in_flight.len()));
            }
        }
    }

    for (owner, pieces) in plans.iter().enumerate() {
        lasting.replace(&owner, pieces, &[]);
    }
    lasting.diff();
    assert_eq!(lasting.wanted.pieces.nodes().next(), None, "seed {seed}");
    assert!(lasting.graph.reached().all(is_entry), "seed {seed}");
    (made, spills)
}

#[test]
fn following_the_changes_gives_the_edits_of_a_fresh_start() {
    let (made, spills): (Vec<_>, Vec<_>) = (0..500).map(run).unzip();
    let [made, spills] = [made, spills].map(|it| it.iter().sum::<usize>());
    assert!(
        made > 10_000 && spills > 100,
        "{made} edits, {spills} of an overflow"
    );
}
