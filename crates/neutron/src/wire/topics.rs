//! The topics on which the server casts to agents.

use super::resource_type::{ResourceType, Version};

pub const TUNNEL_UPDATE: &str = "q-agent-notifier-tunnel-update";
pub const TUNNEL_DELETE: &str = "q-agent-notifier-tunnel-delete";
pub const HOST_MACS: &str = "q-agent-notifier-dvr-update";
pub const L2POPULATION: &str = "q-agent-notifier-l2population-update";

/// Whether the server pushes versioned objects on it, which it does by fanout alone.
pub fn is_for_objects(topic: &str) -> bool {
    topic.starts_with("neutron-vo-")
}

pub fn pushes(kind: ResourceType, version: Version) -> String {
    format!("neutron-vo-{kind}-{version}")
}

pub(crate) fn pushed_type(topic: &str) -> Option<ResourceType> {
    let (name, _version) = topic.strip_prefix("neutron-vo-")?.split_once('-')?;
    ResourceType::all().find(|kind| kind.as_str() == name)
}
