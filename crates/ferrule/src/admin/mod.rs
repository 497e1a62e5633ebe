//! The admin socket: one line of JSON each way, for the agent's own user and root.

pub mod client;
pub mod protocol;
