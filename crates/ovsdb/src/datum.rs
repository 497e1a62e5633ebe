//! The JSON notation of column values (RFC 7047, section 5.1).

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::Map;

/// The value of a column.
pub(crate) trait Datum: Sized {
    fn decode(json: Value) -> Option<Self>;

    /// Applies an `update2` difference. For a column of at most one value that is the new value.
    fn patch(&mut self, difference: Self) {
        *self = difference;
    }
}

/// What a set can hold.
trait Atom: Datum + Ord {}
impl Atom for String {}
impl Atom for i64 {}
impl Atom for u16 {}
impl Atom for Uuid {}

/// What is written as plain JSON.
trait Scalar: DeserializeOwned {}
impl Scalar for String {}
impl Scalar for bool {}
impl Scalar for i64 {}
impl Scalar for u16 {}

impl<T: Scalar> Datum for T {
    fn decode(json: Value) -> Option<Self> {
        serde_json::from_value(json).ok()
    }
}

impl Datum for Uuid {
    fn decode(mut json: Value) -> Option<Self> {
        untag("uuid", &mut json)?.as_str()?.parse().ok()
    }
}

impl<T: Atom> Datum for BTreeSet<T> {
    fn decode(mut json: Value) -> Option<Self> {
        match untag("set", &mut json) {
            Some(Value::Array(atoms)) => atoms.into_iter().map(T::decode).collect(),
            Some(_) => None,
            None => T::decode(json).map(|atom| [atom].into()),
        }
    }

    fn patch(&mut self, difference: Self) {
        for atom in difference {
            if !self.remove(&atom) {
                self.insert(atom);
            }
        }
    }
}

impl<T: Atom> Datum for Option<T> {
    fn decode(json: Value) -> Option<Self> {
        let mut set = BTreeSet::decode(json)?;
        (set.len() <= 1).then(|| set.pop_first())
    }
}

/// A datapath id. The column is free text, so what is not hexadecimal counts as unset.
impl Datum for Option<u64> {
    fn decode(json: Value) -> Option<Self> {
        let text = Option::<String>::decode(json)?;
        Some(text.and_then(|text| u64::from_str_radix(&text, 16).ok()))
    }
}

impl<K: Atom, V: Atom> Datum for BTreeMap<K, V> {
    fn decode(mut json: Value) -> Option<Self> {
        let pairs: Vec<(Value, Value)> = serde_json::from_value(untag("map", &mut json)?).ok()?;
        let decode = |(key, value)| K::decode(key).zip(V::decode(value));
        pairs.into_iter().map(decode).collect()
    }

    fn patch(&mut self, difference: Self) {
        for (key, value) in difference {
            match self.entry(key) {
                Entry::Occupied(old) if *old.get() == value => drop(old.remove()),
                entry => drop(entry.insert_entry(value)),
            }
        }
    }
}

/// Takes the content of `[tag, content]`.
fn untag(tag: &str, json: &mut Value) -> Option<Value> {
    match json.as_array_mut()?.as_mut_slice() {
        [found, content] if found == tag => Some(content.take()),
        _ => None,
    }
}

pub(crate) fn set(atoms: impl IntoIterator<Item: Serialize>) -> Value {
    json!(["set", Vec::from_iter(atoms)])
}

pub(crate) fn map(pairs: &Map) -> Value {
    json!(["map", Vec::from_iter(pairs)])
}
