//! The `neutron-openvswi` chains of the host's iptables, and the IP sets that they name.
//!
//! Callers describe what they want as [`Piece`]s. [`Wanted::diff`] compares those with a
//! [`Snapshot`] of the kernel, without I/O, and a [`Client`] carries out the resulting [`Edit`]s,
//! by itself or through a [`serve`]ing helper. No type here can name another program's chain or set.

mod client;
mod connections;
mod conntrack;
mod edit;
mod executor;
mod foreign;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod helper;
mod host;
mod names;
mod rule;
mod snapshot;
mod sweep;
mod syntax;
mod tools;
mod wanted;
mod zones;

pub use client::Client;
pub use connections::Connection;
pub use edit::{Edit, Scripts};
pub use foreign::ForeignRule;
pub use helper::serve;
pub use host::{bridges_are_filtered, missing_capabilities};
pub use names::{BadName, Chain, ChainName, Device, Family, SetName, Table};
pub use rule::{End, Match, Opener, Reference, Rule, Target, Tracked};
pub use snapshot::{BackendChoice, Snapshot};
pub use sweep::{Fate, Swept, forget_revoked};
pub use wanted::{Diff, Piece, Wanted};

#[derive(Clone, Debug, PartialEq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// A tool ran and failed, perhaps because of one edit. Others may have been made.
    #[error("{0}")]
    Refused(String),
    /// Says nothing about the request: a tool, a right or the helper is missing.
    #[error("{0}")]
    Unavailable(String),
    /// Says nothing about the request either, and will pass: the lock is held, or time ran out.
    #[error("{0}")]
    Busy(String),
}
