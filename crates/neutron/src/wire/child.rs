//! Versioned objects within others, of which only the data matters.

use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

#[derive(Deserialize)]
pub struct Child<T> {
    #[serde(rename = "versioned_object.data")]
    pub data: T,
}

/// Reads a list of `W`. Null is an empty list.
pub fn children<'de, W, T, D>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    W: Deserialize<'de> + Into<T>,
    D: Deserializer<'de>,
{
    let list = Option::<Vec<Child<W>>>::deserialize(deserializer)?;
    Ok(list
        .into_iter()
        .flatten()
        .map(|child| child.data.into())
        .collect())
}

pub fn write_child(data: Value) -> Value {
    json!({"versioned_object.data": data})
}

pub fn write_children<T>(items: &[T], write: impl Fn(&T) -> Value) -> Value {
    items.iter().map(write).map(write_child).collect()
}
