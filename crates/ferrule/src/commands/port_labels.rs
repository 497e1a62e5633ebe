//! How a port is named beside figures about it.

use std::collections::BTreeMap;

use agent::report::Port;
use model::PortId;
use serde::Serialize;

use crate::admin::client::ask;
use crate::admin::protocol::Request;
use crate::error::Error;
use crate::settings::ConfigArgs;

#[derive(Clone, Serialize)]
pub(super) struct PortLabels {
    pub port: PortId,
    /// On the switch.
    name: String,
    port_name: Option<String>,
    device_id: Option<String>,
    pub project_id: Option<String>,
}

impl PortLabels {
    pub fn title(&self) -> &str {
        self.port_name.as_ref().unwrap_or(&self.name)
    }
}

pub(super) fn labels_by_id(args: &ConfigArgs) -> Result<BTreeMap<PortId, PortLabels>, Error> {
    let ports: Vec<Port> = ask(args, &Request::Ports)?;
    let labels = ports.into_iter().filter_map(|it| {
        Some(PortLabels {
            port: it.id?,
            name: it.name,
            port_name: it.port_name,
            device_id: it.device_id,
            project_id: it.project_id,
        })
    });
    Ok(labels.map(|it| (it.port, it)).collect())
}
