//! Connections that switches make to us.

mod driver;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod session;
mod switch;
mod watch;

pub use switch::{Switch, Timeouts};
pub use watch::{FlowEvent, FlowWatch};
