//! What an agent offers to Placement, by way of its state report.

use std::collections::BTreeMap;

use serde::Serialize;

/// Capacities by resource provider, and then by direction. `None` offers none in that direction.
pub type Capacities = BTreeMap<String, BTreeMap<&'static str, Option<u64>>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Placement {
    /// In kilobits a second, by bridge.
    #[serde(rename = "resource_provider_bandwidths")]
    pub bandwidths: Capacities,
    #[serde(rename = "resource_provider_inventory_defaults")]
    pub bandwidth_defaults: InventoryDefaults,
    /// In thousands of packets a second, by hypervisor.
    #[serde(rename = "resource_provider_packet_processing_without_direction")]
    pub packets_without_direction: Capacities,
    #[serde(rename = "resource_provider_packet_processing_with_direction")]
    pub packets_with_direction: Capacities,
    #[serde(rename = "resource_provider_packet_processing_inventory_defaults")]
    pub packet_defaults: InventoryDefaults,
    /// Each bridge's parent in the tree of resource providers.
    #[serde(rename = "resource_provider_hypervisors")]
    pub hypervisors: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct InventoryDefaults {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation_ratio: Option<f64>,
    /// By the names in [`Self::COUNTS`].
    #[serde(flatten)]
    pub counts: BTreeMap<String, u64>,
}

impl InventoryDefaults {
    pub const COUNTS: [&str; 4] = ["min_unit", "max_unit", "reserved", "step_size"];
}
