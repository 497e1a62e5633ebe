//! A kind that only this file and its line in the registry know of.

use std::ops::RangeInclusive;

use model::{Known, Network, Port, PortId, Resource, Update};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use uuid::Uuid;

use super::kind::{Kind, PublishedBy, SavedAs};

/// Each port needs the one that has its own id.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    size: u8,
}

impl Resource for Pool {
    type Id = Uuid;
}

impl Kind for Pool {
    const NAME: &str = "Pool";
    const MINORS: RangeInclusive<u16> = 4..=4;
    const EXTENSION: Option<&str> = Some("pools");
    const SAVED_AS: SavedAs = SavedAs::Map("pools");
    const PUBLISHED_BY: PublishedBy = PublishedBy::Id;
    type Published = Self;

    fn decode(data: &RawValue) -> serde_json::Result<Self> {
        Self::deserialize(data)
    }

    fn encode(&self) -> Value {
        json!(self)
    }

    fn needed_by(port: &Port, _: Option<&Network>) -> Option<Vec<Uuid>> {
        Some(vec![port.id.0])
    }

    fn publish(mut pools: Vec<Known<Self>>) -> Known<Self> {
        pools.remove(0)
    }
}

#[test]
fn a_new_kind_is_pulled_pushed_saved_restored_and_released() {
    use crate::{Cache, Change, Kinds, Notification, Objects, Query, Snapshot, Versions};

    let id = Uuid::from_u128(1);
    let list = |data| json!([{"versioned_object.version": "1.4", "versioned_object.data": data}]);
    let push = |cache: &mut Cache, topic, data| {
        let args = json!({"resource_list": list(data), "event_type": "updated"});
        match Notification::read(topic, false, "push", &to_raw_value(&args).unwrap()) {
            Ok(Notification::Push(objects)) => cache.pushed(objects),
            other => panic!("{other:?}"),
        }
        cache.take_changes()
    };
    let with_port = || {
        let mut cache = Cache::new("here".into(), &Kinds::of(false, &["pools"]));
        cache.set_plugged(PortId(id), true);
        let port = json!({"id": id, "network_id": id, "mac_address": "02:00:00:00:00:01",
            "status": "DOWN", "admin_state_up": true, "device_owner": ""});
        let changes = push(&mut cache, "neutron-vo-Port-1.4", port);
        (cache, changes)
    };
    let told = |pool| Change::Resource(Update::new::<Pool>(id, pool));
    let sized = |size| told(Known::Is(Pool { size }.into()));

    let (mut cache, changes) = with_port();
    let topic = "neutron-vo-Pool-1.4";
    assert!(Versions::default().topics(&cache.types()).contains(topic));
    let query = Query::all()
        .find(|it| it.answer_type().as_str() == "Pool")
        .unwrap();
    assert!(changes.contains(&Change::Missing(query, id)));

    let answer = to_raw_value(&list(json!({"id": id, "size": 1}))).unwrap();
    let (sent, answer) = (
        cache.begin_pull(),
        Objects::read(query.answer_type(), &answer),
    );
    cache.pulled(query, &[id], sent, answer.unwrap());
    assert_eq!(cache.take_changes(), [sized(1)]);
    assert_eq!(
        push(&mut cache, topic, json!({"id": id, "size": 2})),
        [sized(2)]
    );

    let saved = Snapshot::deserialize(json!(cache.snapshot())).unwrap();
    assert!(saved.is_revoked_by(&sized(1)) && !saved.is_revoked_by(&sized(2)));
    let (mut restarted, _) = with_port();
    assert!(restarted.restore(&saved, query, id));
    assert_eq!(restarted.take_changes(), [sized(2)]);

    cache.set_plugged(PortId(id), false);
    assert!(cache.take_changes().contains(&told(Known::Unknown)));
    assert_eq!(push(&mut cache, topic, json!({"id": id, "size": 3})), []);
}
