//! What the server and the operator are told of this host and its ports.

pub mod heartbeat;
pub mod history;
pub mod journal;
pub mod port_status;
