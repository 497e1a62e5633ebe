//! What `trace`, `diagnose` and `fleet` share: finding ports and the way between them, and asking
//! other hosts' agents.

pub mod checks;
pub mod directory;
pub mod ends;
pub mod questions;
pub mod route;

use serde::{Deserialize, Serialize};

/// The names are an interface.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passes,
    Fails,
    Unknown,
}
