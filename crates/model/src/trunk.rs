//! Trunks: a parent port whose guest reaches further ports by tagging its frames.

use crate::{PortId, Resource, TrunkId};

#[derive(Clone, Debug, PartialEq)]
pub struct Trunk {
    pub id: TrunkId,
    pub parent: PortId,
    /// Sorted by port.
    pub subports: Vec<Subport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subport {
    pub port: PortId,
    /// The guest's tag. `None` if the segmentation is not a VLAN from 1 to 4094.
    pub vlan: Option<u16>,
}

/// By its parent.
impl Resource for Trunk {
    type Id = PortId;
}
