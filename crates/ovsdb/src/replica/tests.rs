use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::Map;
use crate::datum::{map, set};

/// A port of a model switch. Rows are numbered from small ranges, so that from one state to the
/// next they stay, move, or are replaced under the same name.
#[derive(Clone, Debug, PartialEq)]
struct Plug {
    bridge: u8,
    port_generation: u8,
    interface_generation: u8,
    tag: Option<u16>,
    external_ids: Map,
}

#[derive(Clone, Debug, Default)]
struct Model {
    /// Each bridge's controller's `max_backoff`.
    backoffs: [Option<i64>; 2],
    plugs: BTreeMap<u8, Plug>,
}

/// Columns by table and row.
type Rows = BTreeMap<(&'static str, Uuid), Value>;

fn id(table: u8, number: u8, generation: u8) -> Uuid {
    // Mixed, so that a row's replacement sorts before it as often as after.
    Uuid::from_u128(u32::from_be_bytes([0, table, generation ^ (number & 1), number]).into())
}

impl Model {
    fn rows(&self) -> Rows {
        let mut rows = Rows::new();
        for (&n, plug) in &self.plugs {
            let (name, interface) = (format!("p{n}"), id(1, n, plug.interface_generation));
            let row = json!({"name": name, "external_ids": map(&plug.external_ids)});
            rows.insert(("Interface", interface), row);
            let interfaces = set([("uuid", interface)]);
            let row = json!({"name": name, "interfaces": interfaces, "tag": set(plug.tag)});
            rows.insert(("Port", id(2, n, plug.port_generation)), row);
        }
        for (n, backoff) in (0..).zip(self.backoffs) {
            let plugs = self.plugs.iter().filter(|(_, plug)| plug.bridge == n);
            let ports = set(plugs.map(|(&n, plug)| ("uuid", id(2, n, plug.port_generation))));
            let controller = set([("uuid", id(4, n, 0))]);
            let row = json!({"name": format!("br{n}"), "ports": ports, "controller": controller});
            rows.insert(("Bridge", id(3, n, 0)), row);
            rows.insert(
                ("Controller", id(4, n, 0)),
                json!({"max_backoff": set(backoff)}),
            );
        }
        rows
    }

    fn changes_since(&self, old: &Self) -> Changes {
        let bridges = (0..2).filter(|&n| self.backoffs[n] != old.backoffs[n]);
        let ports = (0..5).filter(|n| self.plugs.get(n) != old.plugs.get(n));
        Changes {
            qos: false,
            root: false,
            bridges: bridges.map(|n| format!("br{n}")).collect(),
            ports: ports.map(|n| format!("p{n}")).collect(),
        }
    }
}

/// The difference between two values of a column, as ovsdb-server(7) defines it.
fn column_difference(column: &str, old: &Value, new: &Value) -> Value {
    if matches!(column, "name" | "tag" | "max_backoff") {
        return new.clone();
    }
    let (kind, old, new) = (
        &new[0],
        old[1].as_array().unwrap(),
        new[1].as_array().unwrap(),
    );
    let key = |element: &Value| {
        if kind == "map" {
            element[0].clone()
        } else {
            element.clone()
        }
    };
    let gone = old.iter().filter(|o| !new.iter().any(|n| key(n) == key(o)));
    json!([
        kind,
        Vec::from_iter(new.iter().filter(|n| !old.contains(n)).chain(gone))
    ])
}

fn difference(old: &Rows, new: &Rows) -> String {
    let mut tables = json!({});
    for key @ (table, uuid) in old.keys().chain(new.keys()) {
        tables[table][uuid.to_string()] = match (old.get(key), new.get(key)) {
            (old, new) if old == new => continue,
            (_, None) => json!({"delete": null}),
            (None, Some(new)) => json!({"insert": new}),
            (Some(old), Some(new)) => {
                let changed = new
                    .as_object()
                    .unwrap()
                    .iter()
                    .filter(|&(c, value)| old[c] != *value);
                let columns = changed.map(|(c, value)| (c, column_difference(c, &old[c], value)));
                json!({"modify": Value::from_iter(columns)})
            }
        };
    }
    tables.to_string()
}

fn snapshot(model: &Model) -> Update {
    Update::snapshot(&difference(&Rows::new(), &model.rows())).unwrap()
}

fn replica_of(model: &Model) -> Replica {
    let mut replica = Replica::default();
    replica.apply(snapshot(model));
    replica
}

prop_compose! {
    fn plug()(
        bridge in 0..2u8,
        port_generation in prop_oneof![4 => Just(0u8), 1 => Just(1)],
        interface_generation in prop_oneof![4 => Just(0u8), 1 => Just(1)],
        tag in option::of(1..3u16),
        external_ids in btree_map("[ab]", "[xy]", 0..2),
    ) -> Plug {
        Plug { bridge, port_generation, interface_generation, tag, external_ids }
    }
}

prop_compose! {
    fn model()(
        backoffs in [option::of(1..3i64), option::of(1..3i64)],
        plugs in btree_map(0..5u8, plug(), 0..6),
    ) -> Model {
        Model { backoffs, plugs }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn deltas_and_snapshots_lead_to_the_same_replica_and_name_what_differs(
        steps in vec((model(), any::<bool>()), 1..12),
    ) {
        let mut old = Model::default();
        let mut replica = replica_of(&old);
        for (new, reconnected) in steps {
            let update = if reconnected {
snapshot(&new)
} else {
Update::delta(&difference(&old.rows(), &new.rows())).unwrap()
};
            prop_assert_eq!(replica.apply(update), new.changes_since(&old));
            prop_assert_eq!(&replica, &replica_of(&new));
            for (&n, plug) in &new.plugs {
                let (port, row) = replica.port_named(&format!("p{n}")).unwrap();
                let (interface, _) = replica.interface_named(&row.name).unwrap();
                prop_assert_eq!(row.tag, plug.tag);
                prop_assert_eq!(replica.interface_ports.of(interface).next(), Some(port));
                prop_assert_eq!(replica.bridge_of(port), Some(id(3, plug.bridge, 0)));
            }
            old = new;
        }
    }

    #[test]
    fn a_delta_for_another_database_is_survived_and_a_snapshot_repairs_it(
        ours in model(), before in model(), after in model(),
    ) {
        let mut replica = replica_of(&ours);
        replica.apply(Update::delta(&difference(&before.rows(), &after.rows())).unwrap());
        replica.apply(snapshot(&ours));
        prop_assert_eq!(replica.ports, replica_of(&ours).ports);
    }
}

#[test]
fn a_value_of_the_wrong_type_names_its_column() {
    let tables = json!({"Port": {Uuid::nil().to_string(): {"initial": {"tag": ["set", [1, 2]]}}}});
    let error = Update::snapshot(&tables.to_string()).unwrap_err();
    assert!(error.to_string().contains("Port.tag"), "{error}");
}
