//! The `neutron-openvswi` chains of the host's iptables, and the IP sets that they name.
//!
//! Callers describe what they want as [`Piece`]s. A [`Reconciler`] compares those with a
//! [`Snapshot`] of the kernel, without I/O, and a [`Client`] carries out the resulting [`Edit`]s,
//! by itself or through a [`serve`]ing helper. No edit can name another program's chain or set.
//! An [`Inspector`] tells what the rules really do, whoever wrote them.

// Only `kernel` has dumps to read and connections to judge.
#![cfg_attr(not(feature = "io"), allow(dead_code))]

mod connections;
mod dump;
mod edit;
mod foreign;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inspect;
mod keep_alive;
#[cfg(feature = "io")]
mod kernel;
mod logging;
mod names;
mod reconciler;
mod rule;
mod snapshot;
mod syntax;
mod zones;

pub use connections::{Connection, SweepSummary};
pub use edit::{Edit, Scripts};
pub use inspect::{
    BridgedPacket, ConnectionCounts, CountedRule, DroppedPacket, Fate, GuestRules, Header,
    RuleTrace,
};
pub use keep_alive::{PROBE_BURST, PROBE_RATE, probe_for};
#[cfg(feature = "io")]
pub use kernel::{
    Client, Collector, Inspector, SweepAction, bridges_are_filtered, forget_revoked,
    missing_capabilities, serve,
};
pub use logging::{LogCopy, LogCount, LogLimit, LoggedPacket, log_drops};
pub use names::{BadName, Chain, ChainName, Device, Family, SetName, Table, UNADDRESSED_CHAIN};
pub use reconciler::{Diff, Piece, Reconciler};
pub use rule::{CtMatch, End, Initiator, Match, Reference, Rule, Target};
pub use snapshot::{BackendChoice, ForeignRule, Snapshot};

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
