//! Networks and their segments.

use std::fmt;

use crate::{NetworkId, QosPolicyId, Resource, SegmentId, TunnelType};

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub id: NetworkId,
    pub segments: Vec<Segment>,
    pub qos_policy: Option<QosPolicyId>,
    pub mtu: Option<u32>,
}

impl Resource for Network {
    type Id = NetworkId;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub id: SegmentId,
    /// The error says why no agent of this kind can carry the segment.
    pub segment_type: Result<SegmentType, String>,
}

/// How a segment's frames travel between hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SegmentType {
    Local,
    /// A flat network has no `vlan`.
    Provider {
        physnet: String,
        vlan: Option<u16>,
    },
    Tunnel {
        kind: TunnelType,
        key: u32,
    },
}

impl SegmentType {
    pub fn new(
        network_type: &str,
        physnet: Option<&str>,
        segmentation_id: Option<i64>,
    ) -> Result<Self, String> {
        let id_within = |low: u32, high: u32| {
            segmentation_id
                .and_then(|id| u32::try_from(id).ok())
                .filter(|id| (low..=high).contains(id))
                .ok_or_else(|| {
                    format!("a {network_type} segment needs a segmentation id from {low} to {high}")
                })
        };
        let provider = |vlan| match physnet {
            Some(physnet) => Ok(Self::Provider {
                physnet: physnet.to_owned(),
                vlan,
            }),
            None => Err(format!("a {network_type} segment needs a physical network")),
        };
        match network_type {
            "local" => Ok(Self::Local),
            "flat" => provider(None),
            "vlan" => provider(Some(id_within(1, 4094)? as u16)),
            other => {
                let kind = other
                    .parse()
                    .map_err(|_| format!("network type {other:?} is unknown"))?;
                let highest = if kind == TunnelType::Gre {
                    u32::MAX
                } else {
                    (1 << 24) - 1
                };
                Ok(Self::Tunnel {
                    kind,
                    key: id_within(0, highest)?,
                })
            }
        }
    }

    pub fn network_type(&self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Provider { vlan: None, .. } => "flat",
            Self::Provider { .. } => "vlan",
            Self::Tunnel { kind, .. } => kind.as_str(),
        }
    }

    pub fn physnet(&self) -> Option<&str> {
        match self {
            Self::Provider { physnet, .. } => Some(physnet),
            _ => None,
        }
    }

    pub fn segmentation_id(&self) -> Option<u32> {
        match self {
            Self::Local => None,
            Self::Provider { vlan, .. } => vlan.map(u32::from),
            Self::Tunnel { key, .. } => Some(*key),
        }
    }
}

impl fmt::Display for SegmentType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.network_type())?;
        if let Some(id) = self.segmentation_id() {
            write!(f, " {id}")?;
        }
        self.physnet()
            .map_or(Ok(()), |physnet| write!(f, " on {physnet}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segmentation_ids_are_held_to_their_types_range() {
        let id = |kind, id| SegmentType::new(kind, Some("p"), id).map(|c| c.segmentation_id());
        assert_eq!(id("vlan", Some(4094)), Ok(Some(4094)));
        assert_eq!(id("gre", Some(0xffff_ffff)), Ok(Some(u32::MAX)));
        assert_eq!(id("flat", None), Ok(None));
        for (kind, bad) in [
            ("vlan", 0),
            ("vlan", 4095),
            ("vlan", 65_636),
            ("vxlan", 1 << 24),
            ("gre", -1),
        ] {
            assert!(id(kind, Some(bad)).is_err(), "{kind} {bad}");
        }
        assert_eq!(
            id("vxlan", None).unwrap_err(),
            "a vxlan segment needs a segmentation id from 0 to 16777215"
        );
        assert_eq!(
            id("opflex", None).unwrap_err(),
            "network type \"opflex\" is unknown"
        );
    }
}
