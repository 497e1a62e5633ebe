//! The extensions that handle guests' packets, each from what the plan has published.

mod table;

pub(super) use self::table::Table;
