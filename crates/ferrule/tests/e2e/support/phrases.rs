//! Log text whose absence a test asserts. Some test also waits for each, so a reworded message
//! fails there, and does not leave the other check empty.

pub const CHANGING_NETFILTER: &str = "Changing netfilter";
pub const CLOSED: &str = "is closed";
pub const DRIFT: &str = "Drift on";
pub const ERROR: &str = " ERROR ";
pub const LOST_OVSDB: &str = "Lost OVSDB";
pub const REJECTED: &str = "rejected a flow";
