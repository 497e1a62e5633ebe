//! What a monitor reports: the `table-updates2` notation of ovsdb-server(7).

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::{self, Deserializer};
use uuid::Uuid;

use crate::rows::Row;
use crate::{Bridge, Controller, Error, Interface, OpenVswitch, Port, Qos, Queue};

/// The whole database or a change to it, for [`Replica::apply`](crate::Replica::apply).
#[derive(Clone, Debug)]
pub struct Update {
    /// Whether this replaces everything known before.
    pub(crate) is_snapshot: bool,
    pub(crate) tables: Box<Tables>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Tables {
    #[serde(rename = "Open_vSwitch")]
    pub root: Edits<OpenVswitch>,
    pub bridge: Edits<Bridge>,
    pub port: Edits<Port>,
    pub interface: Edits<Interface>,
    pub controller: Edits<Controller>,
    #[serde(rename = "QoS")]
    pub qos: Edits<Qos>,
    pub queue: Edits<Queue>,
}

pub(crate) type Edits<R> = BTreeMap<Uuid, Edit<R>>;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "lowercase", bound = "R: Row")]
pub(crate) enum Edit<R> {
    #[serde(alias = "initial")]
    Insert(Columns<R>),
    Modify(Columns<R>),
    Delete(()),
}

/// Part of a row: the columns not in `present` hold their defaults.
#[derive(Clone, Debug)]
pub(crate) struct Columns<R> {
    pub values: R,
    pub present: Vec<&'static str>,
}

impl Update {
    /// Reads the result of a `monitor_cond` request.
    pub fn snapshot(json: &str) -> Result<Self, Error> {
        Self::parse(json, true)
    }

    /// Reads the tables of an `update2` notification.
    pub fn delta(json: &str) -> Result<Self, Error> {
        Self::parse(json, false)
    }

    fn parse(json: &str, is_snapshot: bool) -> Result<Self, Error> {
        let tables = serde_json::from_str(json).map_err(Error::protocol)?;
        Ok(Self {
            is_snapshot,
            tables,
        })
    }
}

impl<'de, R: Row> Deserialize<'de> for Columns<R> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (mut values, mut present) = (R::default(), Vec::new());
        for (name, json) in serde_json::Map::deserialize(deserializer)? {
            let Some(&column) = R::COLUMNS.iter().find(|&&column| column == name) else {
                continue;
            };
            values.decode(column, json).ok_or_else(|| {
                de::Error::custom(format!(
                    "a value of the wrong type in {}.{column}",
                    R::TABLE
                ))
            })?;
            present.push(column);
        }
        Ok(Self { values, present })
    }
}

/// The tables and columns to ask `monitor_cond` for.
#[cfg(feature = "io")]
pub(crate) fn monitored() -> serde_json::Value {
    use serde_json::{Value, json};

    fn table<R: Row>() -> (&'static str, Value) {
        (R::TABLE, json!([{"columns": R::COLUMNS}]))
    }
    Value::from_iter([
        table::<OpenVswitch>(),
        table::<Bridge>(),
        table::<Port>(),
        table::<Interface>(),
        table::<Controller>(),
        table::<Qos>(),
        table::<Queue>(),
    ])
}
