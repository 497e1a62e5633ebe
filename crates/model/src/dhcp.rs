//! What a port's guest is told about itself.

use std::sync::Arc;

use crate::{Family, Port, PortId, Resource, Subnets};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortDhcp {
    /// Empty if unset.
    pub dns_name: String,
    pub options: Vec<ExtraDhcpOption>,
}

/// One of `extra_dhcp_opts`, as the tenant typed it.
#[derive(Clone, Debug, PartialEq)]
pub struct ExtraDhcpOption {
    pub family: Family,
    pub name: String,
    pub value: String,
}

/// What the saved facts say of a port. It serves a guest whose port is held, and wires nothing.
#[derive(Debug, PartialEq)]
pub struct SavedPort {
    pub port: Arc<Port>,
    pub mtu: Option<u32>,
    pub subnets: Option<Subnets>,
}

impl Resource for SavedPort {
    type Id = PortId;
}
