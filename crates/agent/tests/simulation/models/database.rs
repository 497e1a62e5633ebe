//! ovsdb-server: the operations of RFC 7047, and a monitor's `update2` notation.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ovsdb::{Error, Uuid};
use serde_json::{Value, json};

const MAPS: [&str; 4] = ["other_config", "external_ids", "options", "queues"];
/// Their rows stay when nothing refers to them.
const ROOT_TABLES: [&str; 3] = ["Open_vSwitch", "QoS", "Queue"];
/// The columns that can have several values, and so change by differences.
const SETS: [&str; 6] = [
    "bridges",
    "ports",
    "interfaces",
    "controller",
    "protocols",
    "trunks",
];
pub const ROOT: Uuid = Uuid::from_u128(1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Atom {
    Text(String),
    Number(i64),
    Row(Uuid),
    Pair(String, String),
    Queue(i64, Uuid),
}

type Datum = BTreeSet<Atom>;
static EMPTY: Datum = Datum::new();

#[derive(Clone, PartialEq)]
struct Row {
    table: String,
    columns: BTreeMap<String, Datum>,
}

impl Row {
    fn get(&self, column: &str) -> &Datum {
        self.columns.get(column).unwrap_or(&EMPTY)
    }
}

#[derive(Clone, Default)]
pub struct Database {
    rows: BTreeMap<Uuid, Rc<Row>>,
    inserted: u64,
}

impl Database {
    pub fn new() -> Self {
        let mut database = Self::default();
        let root = Row {
            table: "Open_vSwitch".into(),
            columns: BTreeMap::new(),
        };
        database.rows.insert(ROOT, root.into());
        database.set(ROOT, "next_cfg", [Atom::Number(0)]);
        database.set(
            ROOT,
            "external_ids",
            [Atom::Pair("system-id".into(), "simulated".into())],
        );
        database
    }

    pub fn get(&self, row: Uuid, column: &str) -> &Datum {
        self.rows[&row].get(column)
    }

    pub fn text(&self, row: Uuid, column: &str) -> &str {
        match self.get(row, column).first() {
            Some(Atom::Text(text)) => text,
            _ => "",
        }
    }

    pub fn numbers(&self, row: Uuid, column: &str) -> impl Iterator<Item = i64> {
        self.get(row, column).iter().filter_map(|atom| match atom {
            Atom::Number(number) => Some(*number),
            _ => None,
        })
    }

    pub fn children(&self, row: Uuid, column: &str) -> Vec<Uuid> {
        references(self.get(row, column)).collect()
    }

    pub fn value(&self, row: Uuid, column: &str, key: &str) -> Option<&str> {
        self.get(row, column).iter().find_map(|atom| match atom {
            Atom::Pair(found, value) if found == key => Some(value.as_str()),
            _ => None,
        })
    }

    pub fn find(&self, table: &str, name: &str) -> Option<Uuid> {
        let mut rows = self.rows.iter();
        rows.find(|(uuid, row)| row.table == table && self.text(**uuid, "name") == name)
            .map(|(uuid, _)| *uuid)
    }

    pub fn rows_of(&self, table: &str) -> Vec<Uuid> {
        let rows = self.rows.iter().filter(|(_, row)| row.table == table);
        rows.map(|(uuid, _)| *uuid).collect()
    }

    pub fn set(&mut self, row: Uuid, column: &str, atoms: impl IntoIterator<Item = Atom>) {
        let datum = Datum::from_iter(atoms);
        if *self.get(row, column) != datum {
            *self.column(row, column) = datum;
        }
    }

    pub fn add_bridge(&mut self, name: &str) {
        let bridge = self.insert_named("Bridge", name);
        self.column(ROOT, "bridges").insert(Atom::Row(bridge));
        let (_, interface) = self.add_port(name, name);
        self.set(interface, "type", [Atom::Text("internal".into())]);
    }

    /// Returns the new Port and Interface rows.
    pub fn add_port(&mut self, bridge: &str, name: &str) -> (Uuid, Uuid) {
        let bridge = self.find("Bridge", bridge).expect("the bridge exists");
        let (port, interface) = (
            self.insert_named("Port", name),
            self.insert_named("Interface", name),
        );
        self.set(port, "interfaces", [Atom::Row(interface)]);
        self.column(bridge, "ports").insert(Atom::Row(port));
        (port, interface)
    }

    /// Deletes a bridge or a port, if there is one of that name.
    pub fn delete(&mut self, table: &str, name: &str) {
        let Some(row) = self.find(table, name).map(Atom::Row) else {
            return;
        };
        for (parent, column) in (self.children(ROOT, "bridges").into_iter())
            .map(|bridge| (bridge, "ports"))
            .chain([(ROOT, "bridges")])
        {
            self.column(parent, column).remove(&row);
        }
        self.collect_garbage();
    }

    pub fn transact(&mut self, operations: &[Value]) -> Result<(), Error> {
        let (mut draft, mut names) = (self.clone(), BTreeMap::new());
        for operation in operations {
            draft.operate(operation, &mut names)?;
        }
        let columns = draft.rows.values().flat_map(|row| row.columns.values());
        let mut referred = columns.flat_map(references);
        if let Some(missing) = referred.find(|row| !draft.rows.contains_key(row)) {
            return Err(Error::Rejected {
                error: "referential integrity violation".into(),
                details: format!("there is no row {missing}"),
            });
        }
        drop(referred);
        draft.collect_garbage();
        let mut taken = BTreeSet::new();
        for row in draft.rows.values() {
            if let Some(name) = row.get("name").first()
                && !taken.insert((&row.table, name))
            {
                return Err(Error::Rejected {
                    error: "constraint violation".into(),
                    details: format!("two {} rows are named {name:?}", row.table),
                });
            }
        }
        *self = draft;
        Ok(())
    }

    /// What a monitor that last saw `old` is sent.
    pub fn changes_since(&self, old: &Self) -> Option<String> {
        let mut tables = BTreeMap::<&str, BTreeMap<String, Value>>::new();
        for (uuid, row) in old
            .rows
            .iter()
            .filter(|(uuid, _)| !self.rows.contains_key(uuid))
        {
            tables
                .entry(&row.table)
                .or_default()
                .insert(uuid.to_string(), json!({"delete": null}));
        }
        for (uuid, row) in &self.rows {
            let before = old.rows.get(uuid);
            if before.is_some_and(|before| Rc::ptr_eq(before, row)) {
                continue;
            }
            let changed = row.columns.iter().filter_map(|(column, now)| {
                let before = before.map_or(&EMPTY, |before| before.get(column));
                (before != now).then(|| (column.clone(), difference(column, before, now)))
            });
            let columns: serde_json::Map<_, _> = changed.collect();
            if !columns.is_empty() {
                let verb = if before.is_some() { "modify" } else { "insert" };
                tables
                    .entry(&row.table)
                    .or_default()
                    .insert(uuid.to_string(), json!({verb: columns}));
            }
        }
        (!tables.is_empty()).then(|| serde_json::to_string(&tables).unwrap())
    }

    fn column(&mut self, row: Uuid, column: &str) -> &mut Datum {
        let row = Rc::make_mut(self.rows.get_mut(&row).expect("the row exists"));
        row.columns.entry(column.into()).or_default()
    }

    fn insert(&mut self, table: &str) -> Uuid {
        self.inserted += 1;
        let uuid = super::uuid(0xd, self.inserted);
        self.rows.insert(
            uuid,
            Row {
                table: table.into(),
                columns: BTreeMap::new(),
            }
            .into(),
        );
        uuid
    }

    fn insert_named(&mut self, table: &str, name: &str) -> Uuid {
        let row = self.insert(table);
        self.set(row, "name", [Atom::Text(name.into())]);
        row
    }

    fn operate(
        &mut self,
        operation: &Value,
        names: &mut BTreeMap<String, Uuid>,
    ) -> Result<(), Error> {
        let table = operation["table"].as_str().unwrap_or_default();
        let verb = operation["op"].as_str().unwrap();
        let rows = match verb {
            "comment" => return Ok(()),
            "insert" => vec![self.insert(table)],
            _ => self.select(table, &operation["where"]),
        };
        if let Some(name) = operation["uuid-name"].as_str() {
            names.insert(name.into(), rows[0]);
        }
        match verb {
            "insert" | "update" => {
                for row in rows {
                    for (column, value) in operation["row"].as_object().unwrap() {
                        self.set(row, column, decode(value, names));
                    }
                }
            }
            "mutate" => {
                for row in rows {
                    for mutation in operation["mutations"].as_array().unwrap() {
                        let column = self.column(row, mutation[0].as_str().unwrap());
                        mutate(
                            column,
                            mutation[1].as_str().unwrap(),
                            decode(&mutation[2], names),
                        );
                    }
                }
            }
            "delete" => self.rows.retain(|uuid, _| !rows.contains(uuid)),
            "wait" => {
                let expected = operation["rows"].as_array().unwrap();
                let is_as_expected = |(row, expected): (&Uuid, &Value)| {
                    let mut columns = expected.as_object().unwrap().iter();
                    columns.all(|(column, value)| *self.get(*row, column) == decode(value, names))
                };
                let equal =
                    rows.len() == expected.len() && rows.iter().zip(expected).all(is_as_expected);
                if equal != (operation["until"] == "==") {
                    return Err(Error::Conflict);
                }
            }
            other => panic!("the OVSDB operation {other} is not modelled"),
        }
        Ok(())
    }

    fn select(&self, table: &str, conditions: &Value) -> Vec<Uuid> {
        let mut rows: Vec<_> = self
            .rows
            .iter()
            .filter(|(_, row)| row.table == table)
            .collect();
        for condition in conditions.as_array().unwrap() {
            let value = decode(&condition[2], &BTreeMap::new());
            let (column, function) = (
                condition[0].as_str().unwrap(),
                condition[1].as_str().unwrap(),
            );
            rows.retain(|(uuid, row)| match (column, function) {
                ("_uuid", "==") => value.contains(&Atom::Row(**uuid)),
                (_, "==") => *row.get(column) == value,
                (_, "includes") => row.get(column).is_superset(&value),
                _ => panic!("the OVSDB condition {condition} is not modelled"),
            });
        }
        rows.into_iter().map(|(uuid, _)| *uuid).collect()
    }

    fn collect_garbage(&mut self) {
        let mut reached = BTreeSet::new();
        let mut unvisited = ROOT_TABLES.map(|table| self.rows_of(table)).concat();
        while let Some(uuid) = unvisited.pop() {
            reached.insert(uuid);
            unvisited.extend(self.rows[&uuid].columns.values().flat_map(references));
        }
        self.rows.retain(|uuid, _| reached.contains(uuid));
    }
}

fn references(datum: &Datum) -> impl Iterator<Item = Uuid> {
    datum.iter().map_while(|atom| match atom {
        Atom::Row(uuid) | Atom::Queue(_, uuid) => Some(*uuid),
        _ => None,
    })
}

fn has_key(datum: &Datum, atom: &Atom) -> bool {
    datum.iter().any(|other| match (atom, other) {
        (Atom::Pair(key, _), Atom::Pair(found, _) | Atom::Text(found)) => found == key,
        (Atom::Queue(key, _), Atom::Queue(found, _)) => found == key,
        _ => false,
    })
}

fn mutate(column: &mut Datum, mutator: &str, mut operand: Datum) {
    match (mutator, column.first(), operand.first()) {
        ("+=", Some(Atom::Number(old)), Some(Atom::Number(more))) => {
            *column = [Atom::Number(old + more)].into()
        }
        ("insert", ..) => {
            operand.retain(|atom| !has_key(column, atom));
            column.append(&mut operand);
        }
        ("delete", _, Some(Atom::Text(_))) => {
            column.retain(|atom| !operand.contains(atom) && !has_key(&operand, atom))
        }
        ("delete", ..) => column.retain(|atom| !operand.contains(atom)),
        _ => panic!("the OVSDB mutator {mutator} is not modelled"),
    }
}

fn decode(value: &Value, names: &BTreeMap<String, Uuid>) -> Datum {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let items = || value[1].as_array().unwrap().iter();
    match (value, value[0].as_str()) {
        (Value::String(text), _) => [Atom::Text(text.clone())].into(),
        (Value::Number(number), _) => [Atom::Number(number.as_i64().unwrap())].into(),
        (_, Some("uuid")) => [Atom::Row(text(&value[1]).parse().unwrap())].into(),
        (_, Some("named-uuid")) => [Atom::Row(names[&text(&value[1])])].into(),
        (_, Some("set")) => items().flat_map(|item| decode(item, names)).collect(),
        (_, Some("map")) => items()
            .map(|pair| match pair[0].as_i64() {
                Some(number) => {
                    let row = references(&decode(&pair[1], names)).next();
                    Atom::Queue(number, row.unwrap())
                }
                None => Atom::Pair(text(&pair[0]), text(&pair[1])),
            })
            .collect(),
        _ => panic!("the OVSDB value {value} is not modelled"),
    }
}

fn difference(column: &str, before: &Datum, now: &Datum) -> Value {
    let encode = |atom: &Atom| match atom {
        Atom::Text(text) => json!(text),
        Atom::Number(number) => json!(number),
        Atom::Row(uuid) => json!(["uuid", uuid]),
        Atom::Pair(key, value) => json!([key, value]),
        Atom::Queue(number, uuid) => json!([number, ["uuid", uuid]]),
    };
    let changed = before.symmetric_difference(now);
    if MAPS.contains(&column) {
        let pairs = changed.filter(|atom| now.contains(atom) || !has_key(now, atom));
        json!(["map", Vec::from_iter(pairs.map(encode))])
    } else if SETS.contains(&column) {
        json!(["set", Vec::from_iter(changed.map(encode))])
    } else {
        now.first().map_or(json!(["set", []]), encode)
    }
}
