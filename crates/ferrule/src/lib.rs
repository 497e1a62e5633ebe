//! OpenStack Neutron's Open vSwitch agent.
//!
//! The [`agent`] crate decides, without I/O. [`daemon`] connects it to the switch and the broker.
//! [`commands`] are the operator's.

mod admin;
pub mod cli;
pub mod commands;
pub mod daemon;
mod diagnosis;
pub mod error;
mod journal;
mod own_bus;
mod rehearsal;
mod root_helper;
pub mod settings;
mod state_dir;
mod vswitchd;
