//! What the server sends and is sent, in the versions of servers 21 to 29.

pub mod api;
pub mod call;
pub mod child;
pub mod host_mac;
mod l2population;
pub mod lookup;
pub mod notification;
pub mod object;
pub mod placement;
pub mod port;
mod prefix;
pub mod resource_type;
pub mod security_group;
pub mod segment;
pub mod taas;
pub mod topics;
pub mod trunk;
pub mod versions;
