//! oslo.messaging RPC on RabbitMQ.
//!
//! A [`Bus`] is a handle on one task, which keeps two connections to one broker alive: one
//! publishes, and the other consumes. They are made and given up together.

mod bus;
mod calls;
mod declare;
mod envelope;
mod error;
mod fault;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod inbox;
mod limits;
mod message;
mod options;
mod publisher;
mod receipts;
mod retry;
mod socket;
mod state;
mod subscriber;
mod supervisor;
#[cfg(test)]
mod tests;
mod topology;
mod url;

pub use bus::{Bus, Event, Listen};
pub use error::Error;
#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz;
pub use message::{Call, Failure, ReplyTo, Request, Route};
pub use options::{Failover, LoginMethod, Options, Queues, QuorumLimits};
pub use url::{Host, Password, TransportUrl, UrlError};
