//! A port's associations with local IPs.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use model::{Known, LocalIp, LocalIps, Network, NetworkId, Port};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::kind::{Kind, PublishedBy, SavedAs};
use crate::wire::child::{Child, write_child};

#[derive(Deserialize)]
struct Association {
    fixed_ip: IpAddr,
    local_ip: Child<WireLocalIp>,
}

#[derive(Deserialize)]
struct WireLocalIp {
    local_ip_address: IpAddr,
    network_id: Option<Uuid>,
}

impl Kind for LocalIps {
    const NAME: &str = "LocalIPAssociation";
    const MINORS: RangeInclusive<u16> = 0..=0;
    const EXTENSION: Option<&str> = Some("local_ip");
    const SAVED_AS: SavedAs = SavedAs::Map("local_ips");
    const PUBLISHED_BY: PublishedBy = PublishedBy::Id;
    const LISTED_BY: Option<&str> = Some("fixed_port_id");
    type Published = Self;

    fn decode(data: &RawValue) -> serde_json::Result<Self> {
        let associations = Vec::<Association>::deserialize(data)?.into_iter();
        let read = |it: Association| LocalIp {
            address: it.local_ip.data.local_ip_address,
            network: it.local_ip.data.network_id.map(NetworkId),
            fixed_ip: it.fixed_ip,
        };
        Ok(Self(associations.map(read).collect()))
    }

    fn encode(&self) -> Value {
        let write = |it: &LocalIp| {
            let network = it.network.map(|id| id.0);
            let local_ip =
                write_child(json!({"local_ip_address": it.address, "network_id": network}));
            json!({"fixed_ip": it.fixed_ip, "local_ip": local_ip})
        };
        self.0.iter().map(write).collect()
    }

    fn needed_by(port: &Port, _: Option<&Network>) -> Option<Vec<Uuid>> {
        Some(vec![port.id.0])
    }

    fn publish(mut lists: Vec<Known<Self>>) -> Known<Self> {
        lists.pop().unwrap_or(Known::Unknown)
    }
}

#[cfg(test)]
mod tests {
    use model::{PortId, Update};
    use serde_json::value::to_raw_value;

    use super::*;
    use crate::api::Filter;
    use crate::{Cache, Change, Kinds, Notification, Objects, Query, ResourceType, Snapshot};

    const PORT: Uuid = Uuid::from_u128(1);

    fn wrap(data: Value) -> Value {
        json!({"versioned_object.version": "1.0", "versioned_object.data": data})
    }

    fn association(port: Uuid, address: &str) -> Value {
        let local_ip = wrap(json!({"local_ip_address": address, "network_id": Uuid::max()}));
        wrap(
            json!({"id": "one_other", "fixed_port_id": port, "fixed_ip": "10.0.0.1", "local_ip": local_ip}),
        )
    }

    fn push(cache: &mut Cache, name: &str, event: &str, object: Value) -> Vec<Change> {
        let args = to_raw_value(&json!({"resource_list": [object], "event_type": event})).unwrap();
        let topic = format!("neutron-vo-{name}-1.0");
        let Ok(Notification::Push(objects)) = Notification::read(&topic, false, "push", &args)
        else {
            panic!("not a push");
        };
        cache.pushed(objects);
        cache.take_changes()
    }

    #[test]
    fn a_ports_associations_are_pulled_together_saved_and_pulled_again_at_a_push() {
        let mut cache = Cache::new("here".into(), &Kinds::of(false, &["local_ip"]));
        let kind = ResourceType::all()
            .find(|it| it.as_str() == LocalIps::NAME)
            .unwrap();
        let query = Query::ById(kind);
        assert_eq!(
            query.filter(vec![PORT]),
            Filter::By("fixed_port_id", vec![PORT])
        );
        let port = wrap(json!({
            "id": PORT, "network_id": Uuid::nil(), "mac_address": "fa:16:3e:00:00:01",
            "admin_state_up": true, "status": "DOWN", "device_owner": "compute:nova",
            "bindings": [wrap(json!({"host": "here", "status": "ACTIVE"}))],
        }));
        assert!(push(&mut cache, "Port", "updated", port).contains(&Change::Missing(query, PORT)));

        let answer = |cache: &mut Cache, list: Value| {
            let objects = Objects::read(kind, &to_raw_value(&list).unwrap()).unwrap();
            let sent = cache.begin_pull();
            cache.pulled(query, &[PORT], sent, objects);
            cache.take_changes()
        };
        let told = |known| {
            [Change::Resource(Update::new::<LocalIps>(
                PortId(PORT),
                known,
            ))]
        };
        let addresses = ["10.0.0.8", "10.0.0.9"];
        let both = addresses.map(|address| LocalIp {
            address: address.parse().unwrap(),
            network: Some(NetworkId(Uuid::max())),
            fixed_ip: [10, 0, 0, 1].into(),
        });
        let both = told(Known::Is(LocalIps(both.into()).into()));
        let list = json!(addresses.map(|it| association(PORT, it)));
        assert_eq!(answer(&mut cache, list.clone()), both);
        let saved = Snapshot::deserialize(json!(cache.snapshot())).unwrap();
        assert_eq!(saved, cache.snapshot());

        let mut deleted = |port| {
            push(
                &mut cache,
                LocalIps::NAME,
                "deleted",
                association(port, "10.0.0.8"),
            )
        };
        assert_eq!(deleted(Uuid::max()), []);
        assert_eq!(deleted(PORT), [Change::Missing(query, PORT)]);
        let none = answer(&mut cache, json!([]));
        assert_eq!(none, told(Known::Absent));
        assert!(saved.is_revoked_by(&none[0]));
        assert_eq!(answer(&mut cache, list), both, "absence is not final");
    }
}
