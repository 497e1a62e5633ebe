//! All that reaches the kernel: iptables and ipset, conntrack, and the helper that has the rights.

mod client;
mod collector;
mod conntrack;
mod executor;
mod follower;
mod host;
mod inspection;
mod inspector;
mod netlink;
mod nflog;
mod prober;
pub(crate) mod protocol;
mod sweep;
mod tools;

pub use client::Client;
pub use collector::Collector;
pub use executor::serve;
pub use host::{bridges_are_filtered, missing_capabilities};
pub use inspector::Inspector;
pub use sweep::{SweepAction, forget_revoked};
