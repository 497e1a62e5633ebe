//! Networks.

use std::ops::RangeInclusive;

use model::{Known, Network, NetworkId, Port, QosPolicyId, Segment};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use serde_with::{DefaultOnError, serde_as};
use uuid::Uuid;

use super::kind::{Kind, PublishedBy, SavedAs};
use crate::wire::child::{children, write_children};
use crate::wire::segment::{WireSegment, write_segment};

#[serde_as]
#[derive(Deserialize)]
#[serde(remote = "Network")]
struct WireNetwork {
    id: NetworkId,
    #[serde(default, deserialize_with = "children::<WireSegment, _, _>")]
    segments: Vec<Segment>,
    #[serde(rename = "qos_policy_id")]
    qos_policy: Option<QosPolicyId>,
    #[serde(default)]
    #[serde_as(as = "DefaultOnError")]
    mtu: Option<u32>,
}

impl Kind for Network {
    const NAME: &str = "Network";
    const MINORS: RangeInclusive<u16> = 1..=3;
    const EXTENSION: Option<&str> = None;
    const SAVED_AS: SavedAs = SavedAs::List("networks");
    const PUBLISHED_BY: PublishedBy = PublishedBy::Id;
    type Published = Self;

    fn decode(data: &RawValue) -> serde_json::Result<Self> {
        WireNetwork::deserialize(data)
    }

    fn encode(&self) -> Value {
        let Self {
            id,
            segments,
            qos_policy,
            mtu,
        } = self;
        let segments = write_children(segments, write_segment);
        let mut network = json!({"id": id, "segments": segments, "qos_policy_id": qos_policy});
        if let Some(mtu) = mtu {
            network["mtu"] = json!(mtu);
        }
        network
    }

    fn needed_by(port: &Port, _: Option<&Network>) -> Option<Vec<Uuid>> {
        Some(vec![port.network.0])
    }

    fn publish(mut networks: Vec<Known<Self>>) -> Known<Self> {
        networks.pop().unwrap_or(Known::Unknown)
    }
}
