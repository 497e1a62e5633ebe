//! Turning kinds on and off, and telling all again, on a host restored from saved facts.

use model::{PolicyChange, QosPolicy};
use serde_json::{Value, json};

use super::*;

const SAVED: &str = include_str!("../../tests/saved-format-1.json");
const QOS: Query = Query::ById(ResourceType::QosPolicy);

/// Answers all that is missing from the saved facts. Returns that, and all else that was told.
fn restore(cache: &mut Cache) -> (Vec<(Query, u128)>, Vec<Change>) {
    let saved = serde_json::from_str(SAVED).unwrap();
    let (mut missing, mut told) = (Vec::new(), Vec::new());
    loop {
        let changes = cache.take_changes();
        if changes.is_empty() {
            return (missing, told);
        }
        for change in changes {
            if let Change::Missing(query, id) = change {
                assert!(cache.restore(&saved, query, id), "{change:?}");
                missing.push((query, id.as_u128()));
            } else {
                told.push(change);
            }
        }
    }
}

fn host(extensions: &[&str]) -> (Cache, Vec<Change>) {
    let mut cache = Cache::new("here".into(), &Kinds::of(true, extensions));
    (1..=3).for_each(|id| cache.set_plugged(PortId(Uuid::from_u128(id)), true));
    let (_, told) = restore(&mut cache);
    (cache, told)
}

fn qos(change: &Change) -> Option<&Known<QosPolicy>> {
    let Change::Resource(update) = change else {
        return None;
    };
    update.get().map(|(_, rules)| rules)
}

#[test]
fn a_restored_cache_saves_the_same_facts() {
    let mut saved: Value = SAVED.parse().unwrap();
    saved["tables"] = json!([]);
    assert_eq!(json!(host(&["qos"]).0.snapshot()), saved);
}

#[test]
fn turning_qos_on_and_off_touches_nothing_else() {
    let (mut cache, _) = host(&[]);
    let (types, kept) = (cache.types(), cache.kept().count());
    cache.set_kinds(&Kinds::of(true, &["qos"]));
    let (missing, told) = restore(&mut cache);
    assert_eq!(missing, [(QOS, 0x71), (QOS, 0x70)]);
    let marks = told.iter().map(|it| qos(it).unwrap().value().unwrap().dscp);
    assert_eq!(Vec::from_iter(marks), [None, Some(0), Some(8)]);

    cache.set_kinds(&Kinds::of(true, &["qos"]));
    assert_eq!(cache.take_changes(), []);

    cache.set_kinds(&Kinds::of(true, &[]));
    let told = cache.take_changes();
    assert_eq!(
        Vec::from_iter(told.iter().map(qos)),
        [Some(&Known::Unknown); 3]
    );
    assert_eq!((cache.types(), cache.kept().count()), (types, kept));
}

#[test]
fn a_replay_tells_each_fact_once_and_a_ports_groups_after_their_rules() {
    let (mut cache, mut facts) = host(&["qos"]);
    facts.retain(|change| qos(change) != Some(&Known::Unknown));
    // Its old rules stay in force until the server answers, which it does not here.
    let mut port = cache.port(PortId(Uuid::from_u128(1))).unwrap().clone();
    let (before, id) = (
        Update::new(port.id, Known::Is(Arc::new(port.clone()))),
        port.id.0,
    );
    port.qos_policy = Some(Uuid::max().into());
    let body = Body::Port(Known::Is(port.into()));
    cache.pushed(Objects(vec![Object {
        body,
        ..Object::absent(ResourceType::Port, id)
    }]));
    facts.retain(|change| *change != Change::Resource(before.clone()));

    cache.replay();
    let mut told = cache.take_changes();
    let replayed = told.split_off(2);
    assert_eq!(told.pop(), Some(Change::Missing(QOS, Uuid::max())));
    facts.append(&mut told);
    assert_eq!(replayed.len(), facts.len());
    assert!(facts.iter().all(|fact| replayed.contains(fact)));
    let is_in_force = |it: &&Change| matches!(it, Change::Policy(PolicyChange::PortGroups(..)));
    let policy = replayed.iter().filter(|it| matches!(it, Change::Policy(_)));
    assert_eq!(policy.skip_while(|it| !is_in_force(it)).count(), 3);
}
