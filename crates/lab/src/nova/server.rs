//! A guest of Nova. Each action returns when Nova says that it is over, or that it failed.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::client::Client;
use super::config::NOVA;
use super::{Nova, TINY};
use crate::hypervisor::Hypervisor;
use crate::neutron::{Network, Port, text};
use crate::wait::wait_for;

pub struct Server {
    client: Client,
    id: String,
}

impl Nova {
    /// Boots the tiny image. Nova makes its port, in the given security group.
    pub fn boot(&self, host: &Hypervisor, network: &Network, group: &str) -> Result<Server> {
        let fields = json!({
            "name": "guest",
            "host": host.name(),
            "flavorRef": TINY,
            "imageRef": self.image,
            "networks": [{"uuid": network.id}],
            "security_groups": [{"name": group}],
        });
        let client = self.client.clone();
        let created = client.post(&NOVA, "servers", json!({"server": fields}))?;
        let id = text(&created["server"], "id")?;
        let server = Server { client, id };
        server.wait_until_settled("ACTIVE").map(|()| server)
    }
}

impl Server {
    /// The `device_id` of its ports.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn soft_reboot(&self) -> Result<()> {
        self.act(json!({"reboot": {"type": "SOFT"}}), "ACTIVE")
    }

    pub fn hard_reboot(&self) -> Result<()> {
        self.act(json!({"reboot": {"type": "HARD"}}), "ACTIVE")
    }

    pub fn stop(&self) -> Result<()> {
        self.act(json!({"os-stop": null}), "SHUTOFF")
    }

    pub fn start(&self) -> Result<()> {
        self.act(json!({"os-start": null}), "ACTIVE")
    }

    pub fn attach(&self, port: &Port) -> Result<()> {
        let body = json!({"interfaceAttachment": {"port_id": port.id}});
        (self.client.post(&NOVA, &self.path("/os-interface"), body)).map(drop)
    }

    pub fn detach(&self, port: &Port) -> Result<()> {
        let path = self.path(&format!("/os-interface/{}", port.id));
        self.client.delete(&NOVA, &path)?;
        wait_for(&format!("Nova to detach port {}", port.id), || {
            let attached = self.client.get(&NOVA, &self.path("/os-interface"))?;
            Ok((!attached.to_string().contains(&port.id)).then_some(()))
        })
    }

    /// Migrates, and confirms.
    pub fn cold_migrate(&self, target: &Hypervisor) -> Result<()> {
        self.act(json!({"migrate": {"host": target.name()}}), "VERIFY_RESIZE")?;
        self.act(json!({"confirmResize": null}), "ACTIVE")?;
        self.wait_for_migration("confirmed", target)
    }

    pub fn live_migrate(&self, target: &Hypervisor) -> Result<()> {
        let fields = json!({"host": target.name(), "block_migration": "auto"});
        self.act(json!({"os-migrateLive": fields}), "ACTIVE")?;
        self.wait_for_migration("completed", target)
    }

    pub fn delete(&self) -> Result<()> {
        self.client.delete(&NOVA, &self.path(""))?;
        wait_for(&format!("Nova to delete server {}", self.id), || {
            let servers = self.client.get(&NOVA, "servers")?;
            Ok((!servers.to_string().contains(&self.id)).then_some(()))
        })
    }

    fn path(&self, rest: &str) -> String {
        format!("servers/{}{rest}", self.id)
    }

    fn act(&self, action: Value, status: &str) -> Result<()> {
        self.client.post(&NOVA, &self.path("/action"), action)?;
        self.wait_until_settled(status)
    }

    fn wait_until_settled(&self, wanted: &str) -> Result<()> {
        wait_for(&format!("server {} to be {wanted}", self.id), || {
            let server = self.client.get(&NOVA, &self.path(""))?["server"].take();
            let (status, fault) = (&server["status"], &server["fault"]["message"]);
            ensure!(status != "ERROR", "Nova failed: {fault}");
            let idle = server["OS-EXT-STS:task_state"].is_null();
            Ok((idle && status == wanted).then_some(()))
        })
    }

    /// A server is ACTIVE after a failed migration too, and before the source has cleaned up.
    fn wait_for_migration(&self, wanted: &str, target: &Hypervisor) -> Result<()> {
        let path = format!("os-migrations?instance_uuid={}", self.id);
        wait_for(&format!("the migration to be {wanted}"), || {
            let newest = self.client.get(&NOVA, &path)?["migrations"][0].take();
            let status = text(&newest, "status")?;
            ensure!(
                !["error", "failed"].contains(&&*status) && newest["dest_compute"] == target.name(),
                "the migration to {} failed: {newest}",
                target.name()
            );
            Ok((status == wanted).then_some(()))
        })
    }
}
