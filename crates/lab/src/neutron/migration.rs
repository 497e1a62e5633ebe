//! The calls with which Nova moves a port during a live migration, in the order of `recordings/`.

use anyhow::Result;
use serde_json::json;
use ureq::http::Method;

use super::{Neutron, Port};

impl Neutron {
    /// Adds an inactive binding, and returns the port as it is to be plugged on that host.
    pub fn add_binding(&self, port: &Port, host: &str) -> Result<Port> {
        let profile = json!({"os_vif_delegation": true});
        let binding = json!({"host": host, "vnic_type": "normal", "profile": profile});
        let path = format!("ports/{}/bindings", port.id);
        let mut created = self.post(&path, json!({"binding": binding}))?;
        let mut port = port.clone();
        port.json["binding:vif_details"] = created["binding"]["vif_details"].take();
        Ok(port)
    }

    /// Names the target in the profile of the active binding, once the target has the port's row.
    /// The server binds the port anew, and shows it DOWN until the migration is over.
    pub fn announce_migration(&self, port: &Port, target: &str) -> Result<()> {
        let fields = json!({"binding:profile": {"migrating_to": target}});
        self.update_port(port, fields).map(drop)
    }

    /// Comes after the guest has resumed on that host, and before the source's row goes.
    pub fn activate_binding(&self, port: &Port, host: &str) -> Result<()> {
        let path = format!("ports/{}/bindings/{host}/activate", port.id);
        // The server fails on any body here.
        self.request(Method::PUT, &path, String::new()).map(drop)
    }

    /// For the source's binding, this is the last call. `migrating_to` goes with it.
    pub fn delete_binding(&self, port: &Port, host: &str) -> Result<()> {
        self.delete(&format!("ports/{}/bindings/{host}", port.id))
    }

    /// Gives up a migration whose target was announced.
    pub fn cancel_migration(&self, port: &Port) -> Result<()> {
        self.update_port(port, json!({"binding:profile": {}}))
            .map(drop)
    }
}
