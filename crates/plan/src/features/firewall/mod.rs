//! Security groups, enforced by flows or by iptables.

pub(crate) mod iptables;
pub(crate) mod native;
mod remote_sets;
