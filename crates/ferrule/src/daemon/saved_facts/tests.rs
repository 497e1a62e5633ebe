use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use model::{GroupId, Known, Member, PolicyChange, Port, PortId, SetId, Uuid};
use neutron::{Cache, Change, Snapshot};
use serde_json::Value;

use super::format::Unusable;
use super::*;

/// Never rewrite this file: add one for each new format.
const FORMAT_1: &[u8] = include_bytes!("../../../tests/fixtures/saved-facts/format-1.json");
const PORT: PortId = PortId(Uuid::from_u128(1));
const GROUP: GroupId = GroupId(Uuid::from_u128(4));

fn seconds_after_saving(seconds: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs((1_800_000_000 + seconds).unsigned_abs())
}

fn facts() -> SavedFacts {
    format::read(FORMAT_1, seconds_after_saving(90)).unwrap()
}

/// Later releases may write more, but must lose nothing.
fn holds(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(found), Value::Object(wanted)) => (wanted.iter())
            .all(|(key, wanted)| found.get(key).is_some_and(|found| holds(found, wanted))),
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| holds(a, b))
        }
        _ => found == wanted,
    }
}

#[test]
fn format_1_opens_whole() {
    let body = |file: &[u8]| -> Value {
        serde_json::from_slice(file.split(|&byte| byte == b'\n').nth(1).unwrap()).unwrap()
    };
    assert_eq!(facts().age, Duration::from_secs(90));
    let written = format::write(facts(), seconds_after_saving(90)).unwrap();
    assert!(
        holds(&body(&written), &body(FORMAT_1)),
        "{}",
        body(&written)
    );
    assert_eq!(
        format::read(&written, seconds_after_saving(90)),
        Ok(facts())
    );
}

#[test]
fn no_cut_or_changed_byte_goes_unnoticed() {
    let now = seconds_after_saving(0);
    for at in 0..FORMAT_1.len() {
        assert!(format::read(&FORMAT_1[..at], now).is_err(), "cut at {at}");
        let mut changed = FORMAT_1.to_vec();
        changed[at] ^= 1;
        assert!(format::read(&changed, now).is_err(), "changed at {at}");
    }
    assert_eq!(
        format::read(b"{\"format\":2}\n?", now),
        Err(Unusable::Newer(2))
    );
    assert_eq!(
        format::read(FORMAT_1, seconds_after_saving(-61)),
        Err(Unusable::Future)
    );
}

/// A cache that has recalled all that the port needs, and what it told the planner.
fn recalled(snapshot: &Snapshot) -> (Cache, Vec<Change>) {
    let (mut cache, mut told) = (
        Cache::new(
            "compute1".into(),
            &neutron::Kinds {
                security_groups: true,
                ..Default::default()
            },
        ),
        Vec::new(),
    );
    cache.set_plugged(PORT, true);
    loop {
        let changes = cache.take_changes();
        if changes.is_empty() {
            return (cache, told);
        }
        for change in changes {
            match change {
                Change::Missing(query, id) => assert!(cache.restore(snapshot, query, id)),
                change => told.push(change),
            }
        }
    }
}

#[test]
fn a_cache_recalls_what_it_saved() {
    let mut saved = facts().snapshot;
    saved.tables.clear();
    let (cache, told) = recalled(&saved);
    assert_eq!(cache.snapshot(), saved);
    assert!(told.contains(&Change::Policy(PolicyChange::PortGroups(
        PORT,
        Some([GROUP].into())
    ))));
}

#[test]
fn only_what_takes_something_away_revokes_the_file() {
    let saved = facts().snapshot;
    let (cache, told) = recalled(&saved);
    assert!(!told.iter().any(|change| saved.is_revoked_by(change)));

    let port = |edit: fn(&mut Port)| {
        let mut port = cache.port(PORT).unwrap().clone();
        edit(&mut port);
        saved.is_revoked_by(&Change::Resource(model::Update::new::<Port>(
            PORT,
            Known::Is(port.into()),
        )))
    };
    assert!(!port(|port| port.active = false));
    assert!(port(|port| port.admin_state_up = false));
    assert!(port(|port| port.address_pairs.clear()));
    assert!(port(|port| port.security_groups.clear()));
    assert!(
        saved.is_revoked_by(&Change::Resource(model::Update::new::<Port>(
            PORT,
            Known::Absent
        )))
    );

    let mut group = told
        .iter()
        .find_map(|change| match change {
            Change::Policy(PolicyChange::Group(_, group)) => group.value().cloned(),
            _ => None,
        })
        .unwrap();
    Arc::make_mut(&mut group).rules.pop();
    assert!(saved.is_revoked_by(&Change::Policy(PolicyChange::Group(
        GROUP,
        Known::Is(group)
    ))));

    let leaves = |prefix: &str| {
        let member = Member {
            prefix: prefix.parse().unwrap(),
            mac: None,
        };
        saved.is_revoked_by(&Change::Policy(PolicyChange::Member(
            SetId::Group(GROUP),
            member,
            false,
        )))
    };
    assert!(leaves("192.0.2.6/32") && !leaves("192.0.2.99/32"));
}

fn facts_file(state_path: &tempfile::TempDir) -> FactsFile {
    FactsFile::start(StateDir::claim(state_path.path()).unwrap().into())
}

#[tokio::test]
async fn a_save_that_was_asked_for_before_a_removal_never_lands() {
    let state_path = tempfile::tempdir().unwrap();
    let first = facts_file(&state_path);
    let disk = first.disk.clone();
    first.save(facts());
    first.forget().await.unwrap();
    drop(first.jobs);
    first.writer.await.unwrap();
    assert_eq!(fs::read_dir(disk.dir.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_file_that_others_could_have_written_is_set_aside() {
    let state_path = tempfile::tempdir().unwrap();
    let facts_file = facts_file(&state_path);
    let job = Job {
        facts: facts(),
        asked_at: SystemTime::now(),
        removals: 0,
    };
    facts_file.disk.write(job).unwrap();
    assert_eq!(
        facts_file.load().unwrap().unwrap().snapshot,
        facts().snapshot
    );

    fs::set_permissions(
        facts_file.disk.path(FILE),
        fs::Permissions::from_mode(0o666),
    )
    .unwrap();
    assert_eq!(facts_file.load().unwrap(), None);
    assert!(facts_file.disk.path(SET_ASIDE).exists() && !facts_file.disk.path(FILE).exists());
}
