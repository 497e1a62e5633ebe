//! The connection to ovsdb-server.

mod client;
mod endpoint;
mod framing;
mod session;
mod tls;

pub use ::tls::File as TlsFile;
pub use client::{Client, Event, Updates};
pub use endpoint::{Endpoint, EndpointError};
#[cfg(feature = "fuzzing")]
pub use session::fuzzing::fuzz;

pub use self::tls::TlsFiles;
