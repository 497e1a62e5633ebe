//! Network segment objects.

use model::{Segment, SegmentId, SegmentType};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
pub struct WireSegment {
    id: SegmentId,
    network_type: String,
    physical_network: Option<String>,
    segmentation_id: Option<i64>,
}

impl From<WireSegment> for Segment {
    fn from(wire: WireSegment) -> Self {
        let physnet = wire.physical_network.as_deref();
        Self {
            id: wire.id,
            segment_type: SegmentType::new(&wire.network_type, physnet, wire.segmentation_id),
        }
    }
}

pub fn write_segment(Segment { id, segment_type }: &Segment) -> Value {
    let segment_type = segment_type.as_ref().ok();
    json!({
        "id": id,
        "network_type": segment_type.map_or("unusable", SegmentType::network_type),
        "physical_network": segment_type.and_then(SegmentType::physnet),
        "segmentation_id": segment_type.and_then(SegmentType::segmentation_id),
    })
}
