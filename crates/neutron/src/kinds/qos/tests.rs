use std::sync::Arc;

use model::{PortId, Update};
use serde_json::value::to_raw_value;

use super::*;
use crate::{Cache, Change, Kinds, Objects, Query, ResourceType, Snapshot};

const PORT: PortId = PortId(Uuid::from_u128(1));
const NETWORK: Uuid = Uuid::from_u128(2);
const POLICY: Query = Query::ById(ResourceType::QosPolicy);

fn rule(name: &str, data: Value) -> Value {
    json!({"versioned_object.name": name, "versioned_object.data": data})
}

fn read(rules: &[Value]) -> Result<QosPolicy, String> {
    let data = to_raw_value(&json!({"rules": rules})).unwrap();
    QosPolicy::decode(&data).map_err(|error| error.to_string())
}

#[test]
fn every_rule_is_read_and_written_back() {
    let policy = read(&[
        rule(
            BANDWIDTH_RULE,
            json!({"direction": "egress", "max_kbps": 1, "max_burst_kbps": 2}),
        ),
        rule(
            BANDWIDTH_RULE,
            json!({"direction": "ingress", "max_kbps": 3, "max_burst_kbps": 0}),
        ),
        rule(
            PACKET_RULE,
            json!({"direction": "egress", "max_kpps": 4, "max_burst_kpps": null}),
        ),
        rule(
            PACKET_RULE,
            json!({"direction": "ingress", "max_kpps": 5, "max_burst_kpps": 6}),
        ),
        rule(DSCP_RULE, json!({"dscp_mark": 0})),
        rule(MINIMUM_RULE, json!({"direction": "egress", "min_kbps": 7})),
        rule(MINIMUM_RULE, json!({"direction": "ingress", "min_kbps": 8})),
        rule(
            "QosMinimumPacketRateRule",
            json!({"direction": "any", "min_kpps": 9}),
        ),
    ]);
    let limit = |rate, burst| {
        let burst = NonZeroU32::new(burst);
        NonZeroU32::new(rate).map(|rate| Limit { rate, burst })
    };
    let wanted = QosPolicy {
        egress_bandwidth: limit(1, 2),
        ingress_bandwidth: limit(3, 0),
        egress_packets: limit(4, 0),
        ingress_packets: limit(5, 6),
        dscp: Some(0),
        minimum_bandwidth: NonZeroU32::new(7),
    };
    assert_eq!(policy.as_ref(), Ok(&wanted));
    assert_eq!(
        read(wanted.encode()["rules"].as_array().unwrap()),
        Ok(wanted)
    );
}

#[test]
fn a_rate_of_zero_is_no_limit_and_nonsense_is_named() {
    let limit = |kbps| {
        read(&[rule(
            BANDWIDTH_RULE,
            json!({"direction": "egress", "max_kbps": kbps}),
        )])
    };
    assert_eq!(limit(0), Ok(QosPolicy::default()));
    assert!(limit(-1).unwrap_err().contains("max_kbps"));
    let mark = read(&[rule(DSCP_RULE, json!({"dscp_mark": 64}))]);
    assert!(mark.unwrap_err().contains("dscp_mark"));
}

fn push(cache: &mut Cache, kind: ResourceType, data: Value) -> Vec<Change> {
    let list = json!([{"versioned_object.version": "1.1", "versioned_object.data": data}]);
    cache.pushed(Objects::read(kind, &to_raw_value(&list).unwrap()).unwrap());
    let mut changes = cache.take_changes();
    changes.retain(|change| match change {
        Change::Resource(update) => update.get::<QosPolicy>().is_some(),
        other => matches!(other, Change::Missing(POLICY, _)),
    });
    changes
}

/// Policy `n` marks with `n`, at first.
fn id(policy: u8) -> Uuid {
    Uuid::from_u128(0x100 + u128::from(policy))
}

fn push_port(cache: &mut Cache, owner: &str, policy: Option<u8>) -> Vec<Change> {
    let port = json!({
        "id": PORT, "network_id": NETWORK, "mac_address": "02:00:00:00:00:01", "status": "DOWN",
        "admin_state_up": true, "device_owner": owner, "qos_policy_id": policy.map(id),
    });
    push(cache, ResourceType::Port, port)
}

fn push_policy(cache: &mut Cache, policy: u8, mark: u8) -> Vec<Change> {
    let rules = [rule(DSCP_RULE, json!({"dscp_mark": mark}))];
    push(
        cache,
        ResourceType::QosPolicy,
        json!({"id": id(policy), "rules": rules}),
    )
}

fn marks(dscp: Option<u8>) -> [Change; 1] {
    let policy = QosPolicy {
        dscp,
        ..QosPolicy::default()
    };
    [Change::Resource(Update::new(
        PORT,
        Known::Is(Arc::new(policy)),
    ))]
}

fn plugged() -> Cache {
    let mut cache = Cache::new("here".into(), &Kinds::of(false, &["qos"]));
    cache.set_plugged(PORT, true);
    cache
}

/// A guest on a network with policy 1.
fn guest() -> Cache {
    let mut cache = plugged();
    push_port(&mut cache, "compute:nova", None);
    let network = json!({"id": NETWORK, "qos_policy_id": id(1)});
    let changes = push(&mut cache, ResourceType::Network, network);
    assert_eq!(changes, [Change::Missing(POLICY, id(1))]);
    assert_eq!(push_policy(&mut cache, 1, 1), marks(Some(1)));
    cache
}

#[test]
fn a_ports_own_policy_wins_and_the_old_rules_last_until_it_is_known() {
    let mut cache = guest();
    let changes = push_port(&mut cache, "compute:nova", Some(2));
    assert_eq!(changes, [Change::Missing(POLICY, id(2))]);
    assert_eq!(push_policy(&mut cache, 2, 2), marks(Some(2)));
    assert_eq!(push_policy(&mut cache, 1, 9), []);
    assert_eq!(push_policy(&mut cache, 2, 8), marks(Some(8)));
    assert!(cache.kept().any(|kept| kept == (POLICY, id(2))));

    cache.set_plugged(PORT, false);
    assert!(
        cache
            .take_changes()
            .contains(&Change::Resource(Update::new::<QosPolicy>(
                PORT,
                Known::Unknown
            )))
    );
    assert_eq!(cache.kept().count(), 0);
}

#[test]
fn a_networks_policy_spares_neutrons_own_ports_but_for_gateways() {
    for (owner, mark) in [
        ("network:dhcp", None),
        ("neutron:LOADBALANCER", None),
        ("network:router_gateway", Some(1)),
        ("network:floatingip_agent_gateway", Some(1)),
        ("", Some(1)),
    ] {
        assert_eq!(push_port(&mut guest(), owner, None), marks(mark), "{owner}");
    }
    assert_eq!(
        push_port(&mut guest(), "network:dhcp", Some(1)),
        marks(Some(1))
    );
}

#[test]
fn a_saved_policy_is_restored_and_a_changed_one_voids_the_file() {
    let mut file = serde_json::to_value(guest().snapshot()).unwrap();
    let saved = Snapshot::deserialize(&file).unwrap();
    let (mut cache, mut seen) = (plugged(), Vec::new());
    for _ in 0..4 {
        for change in cache.take_changes() {
            if let Change::Missing(query, id) = change {
                assert!(cache.restore(&saved, query, id), "{change:?}");
            }
            seen.push(change);
        }
    }
    assert!(seen.ends_with(&marks(Some(1))), "{seen:?}");
    assert_eq!(
        cache.ports_needing(&[(POLICY, id(1))].into()),
        [PORT].into()
    );
    assert!(!saved.is_revoked_by(&marks(Some(1))[0]));
    assert!(saved.is_revoked_by(&marks(Some(2))[0]));

    file.as_object_mut()
        .unwrap()
        .remove("qos_policies")
        .unwrap();
    assert_eq!(Snapshot::deserialize(&file).unwrap().port_count(), 1);
}
