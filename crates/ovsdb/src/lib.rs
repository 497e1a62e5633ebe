//! A client for Open vSwitch's database (RFC 7047, with the `monitor_cond` extension).
//!
//! [`Client::connect`] gives a stream of [`Event`]s. Feed its [`Update`]s to a [`Replica`] to read
//! the database, and submit [`Transaction`]s to change it.

#[cfg(feature = "io")]
mod connection;
mod datum;
mod error;
mod replica;
mod rows;
mod transaction;
mod update;

#[cfg(feature = "fuzzing")]
pub use connection::fuzz;
#[cfg(feature = "io")]
pub use connection::{Client, Endpoint, EndpointError, Event, TlsFile, TlsFiles, Updates};
pub use error::Error;
pub use replica::{Changes, Replica};
pub use rows::{Bridge, Controller, Interface, Map, OpenVswitch, Port, Qos, Queue};
pub use transaction::{BridgeSettings, Reference, Transaction};
pub use update::Update;
pub use uuid::Uuid;
