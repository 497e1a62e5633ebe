use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use super::*;
use crate::{Cache, Kinds, Objects};

const SAVED: &str = include_str!("../../../tests/saved-format-1.json");
const PORT: PortId = PortId(Uuid::from_u128(1));

fn host(saved: &Snapshot) -> Cache {
    let mut cache = Cache::new("here".into(), &Kinds::of(false, &["log"]));
    cache.set_plugged(PORT, true);
    assert!(cache.restore(saved, Query::ById(ResourceType::Port), PORT.0));
    let changes = cache.take_changes();
    assert!(changes.contains(&Change::Missing(LIST.0, LIST.1)));
    cache
}

fn new_host() -> Cache {
    host(&serde_json::from_str(SAVED).unwrap())
}

/// Each is a number, and the fields in which it differs from a log of [`PORT`].
fn logs(logs: &[(u128, Value)]) -> Objects {
    let wrap = |(number, fields): &(u128, Value)| {
        let mut data = json!({"id": Uuid::from_u128(*number), "project_id": "other",
            "resource_type": "security_group", "target_id": PORT, "event": "ALL", "enabled": true});
        for (name, value) in fields.as_object().unwrap() {
            data[name] = value.clone();
        }
        json!({"versioned_object.version": "1.0", "versioned_object.data": data})
    };
    let list = to_raw_value(&Vec::from_iter(logs.iter().map(wrap))).unwrap();
    Objects::read(Query::Logs.answer_type(), &list).unwrap()
}

/// The port's logs, if they have been published anew.
fn told(cache: &mut Cache) -> Option<Vec<u128>> {
    cache.take_changes().iter().rev().find_map(|change| {
        let Change::Resource(update) = change else {
            return None;
        };
        let logs = &update.get::<PortLogs>()?.1.value()?.0;
        Some(logs.iter().map(|it| it.id.0.as_u128()).collect())
    })
}

#[test]
fn a_port_has_the_logs_that_name_it_its_group_or_its_project() {
    let mut cache = new_host();
    let port = cache.port(PORT).unwrap().clone();
    let (group, stranger) = (port.security_groups.first().unwrap(), Uuid::max());
    let project = &port.labels.project;
    let all = logs(&[
        (1, json!({"event": "DROP"})),
        (2, json!({"target_id": null, "resource_id": group})),
        (3, json!({"target_id": null, "project_id": project})),
        (4, json!({"target_id": null})),
        (5, json!({"target_id": stranger, "resource_id": group})),
        (6, json!({"target_id": null, "resource_id": stranger})),
        (7, json!({"enabled": false})),
        (8, json!({"resource_type": "firewall_group"})),
        (9, json!({"event": "junk"})),
    ]);
    let sent = cache.begin_pull();
    cache.pulled(LIST.0, &[LIST.1], sent, all);
    assert_eq!(told(&mut cache), Some(vec![1, 2, 3]));

    let saved = serde_json::to_string(&cache.snapshot()).unwrap();
    let saved = serde_json::from_str(&saved).unwrap();
    assert_eq!(saved, cache.snapshot());
    let mut rebooted = host(&saved);
    assert!(rebooted.restore(&saved, LIST.0, LIST.1));
    assert_eq!(told(&mut rebooted), Some(vec![1, 2, 3]));
}

#[test]
fn a_list_undoes_no_push_that_overtook_it_and_a_later_one_does() {
    let mut cache = new_host();
    let plain = |number| (number, json!({}));
    let sent = cache.begin_pull();
    cache.pushed(logs(&[plain(1), (2, json!({"enabled": false}))]));
    let deleted = Object::absent(Query::Logs.answer_type(), Uuid::from_u128(3));
    cache.pushed(Objects(vec![deleted]));
    assert_eq!(told(&mut cache), None);
    cache.pulled(LIST.0, &[LIST.1], sent, logs(&[2, 3, 4].map(plain)));
    assert_eq!(told(&mut cache), Some(vec![1, 4]));

    cache.pushed(logs(&[(5, json!({"target_id": Uuid::max()}))]));
    assert_eq!(told(&mut cache), None);
    let sent = cache.begin_pull();
    cache.pulled(LIST.0, &[LIST.1], sent, logs(&[plain(2)]));
    assert_eq!(told(&mut cache), Some(vec![2]));
}
