//! What the plan publishes for the tasks that handle guests' packets.

use std::sync::Arc;

use model::PortId;

/// All that one service must know of one port.
#[derive(Clone, Debug, PartialEq)]
pub enum Service {
    Metadata(Arc<Instance>),
}

/// Who a port is to Nova.
#[derive(Debug, PartialEq)]
pub struct Instance {
    pub port: PortId,
    pub id: String,
    pub project: String,
}
