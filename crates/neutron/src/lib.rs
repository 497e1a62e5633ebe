//! The Neutron server as an agent sees it: typed resources, the RPC API and the resource cache.
//!
//! Nothing here does I/O, or reads the clock or the random source. Calls are built and replies
//! read here, and the daemon carries them.

mod cache;
mod change;
mod kinds;
mod news;
mod saved;
mod wire;

pub use cache::store::Stamp;
pub use cache::{Cache, Kinds};
pub use change::{Change, Query};
pub use news::News;
pub use saved::Snapshot;
pub use wire::call::Call;
pub use wire::host_mac::HostMac;
pub use wire::notification::{Notification, NotificationError};
pub use wire::object::{Body, GroupObject, Object, Objects};
pub use wire::placement::{Capacities, InventoryDefaults, Placement};
pub use wire::port::WirePort;
pub use wire::resource_type::{ResourceType, Version};
pub use wire::security_group::AddressGroup;
pub use wire::versions::Versions;
pub use wire::{api, lookup, taas, topics, trunk};
