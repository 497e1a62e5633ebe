//! Where a port's frames can be captured.

use crate::agent::Agent;
use crate::report::{Device, State};

impl Agent {
    pub fn device(&self, text: &str) -> Result<Device, String> {
        let port = self.find_any_port(text)?;
        if port.state == State::Removed || port.name.is_empty() {
            return Err(format!(
                "port {} has no device: {}",
                port.label(),
                port.reason
            ));
        }
        let replica = self.switch.replica();
        let interface = self.device_of(&port.name);
        let outer = plan::trunk::outer_of(&port.name).and_then(|name| replica.port_named(&name));
        let tag = outer.and_then(|(_, row)| row.tag);
        let row = replica.interface_named(interface);
        Ok(Device {
            interface: interface.to_owned(),
            kind: row.map(|(_, row)| row.kind.clone()).unwrap_or_default(),
            // A parent's frames have no tag.
            vlan: tag.filter(|tag| *tag != 0),
            port,
        })
    }
}
