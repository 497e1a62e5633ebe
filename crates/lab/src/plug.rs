//! What Nova and libvirt do on a hypervisor to give a guest its port.
//!
//! `allocate_port`, `launch` and `power_off` take the steps of `recordings/`. `boot` and `plug` reach
//! the same end in fewer, and without events for Nova.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::dummy::DummyGuest;
use crate::guest::Guest;
use crate::hypervisor::{Hypervisor, Machine};
use crate::neutron::{Network, PROJECT_ID, Port, text};

impl Hypervisor {
    /// Creates a port for a new server, and then binds it here. Nova is told of such a port.
    pub fn allocate_port(&self, network: &Network, group: &str) -> Result<Port> {
        let (neutron, server) = (self.neutron(), format!("{:032x}", fastrand::u128(..)));
        let fields = json!({
            "admin_state_up": true,
            "device_id": server,
            "network_id": network.id,
            "security_groups": [group],
            "tenant_id": PROJECT_ID,
        });
        let id = text(&neutron.create("port", fields)?, "id")?;
        let binding = json!({
            "binding:host_id": self.name(),
            "device_id": server,
            "device_owner": "compute:nova",
        });
        neutron.update("port", &id, binding)?;
        neutron.port(&id)
    }

    /// os-vif adds the row, and libvirt then makes the tap. A hybrid port's row needs its veth,
    /// which here comes with the tap.
    pub fn launch(&self, guest: &Guest) -> Result<()> {
        if guest.port().is_hybrid() {
            return guest.plug(self);
        }
        self.add_ovs_port(guest.port())?;
        guest.create_tap(self)
    }

    /// The tap ends with QEMU, and the row stays. Unless the tap was in a Linux bridge, libvirt
    /// then makes another of that name, only to delete it.
    pub fn power_off(&self, guest: &Guest) -> Result<()> {
        guest.delete_tap()?;
        if guest.port().is_hybrid() {
            return Ok(());
        }
        // libvirt's lasts a millisecond or so. This one could last until the agent has wired it.
        let (tap, switch) = (guest.port().tap(), self.switch().vswitchd_pid()?);
        self.switch().place().shell(&format!(
            "kill -STOP {switch}
             trap 'kill -CONT {switch}' EXIT
             ip tuntap add {tap} mode tap
             ip link delete {tap}"
        ))
    }

    /// Creates a port and a guest, plugs it, and waits until the port is active.
    pub fn boot(&self, network: &Network) -> Result<Guest> {
        self.boot_with(network, json!({}))
    }

    /// [`Self::boot`] with further fields for the port.
    pub fn boot_with(&self, network: &Network, fields: Value) -> Result<Guest> {
        let guest = self.plug(&self.create_port_with(network, fields)?)?;
        self.neutron().wait_for_status(guest.port(), "ACTIVE")?;
        Ok(guest)
    }

    /// Creates a port that is bound to this host.
    pub fn create_port(&self, network: &Network) -> Result<Port> {
        self.create_port_with(network, json!({}))
    }

    pub fn create_port_with(&self, network: &Network, mut fields: Value) -> Result<Port> {
        let object = fields
            .as_object_mut()
            .context("fields must be a JSON object")?;
        object.insert("binding:host_id".into(), self.name().into());
        let port = self.neutron().create_port(network, fields)?;
        ensure!(
            port.json["binding:vif_type"] != "binding_failed",
            "the server cannot bind port {} to {}: its agent is dead, or lacks the network's \
             tunnel type or physnet",
            port.id,
            self.name()
        );
        Ok(port)
    }

    /// Makes a guest for a port and plugs it, without waiting for the agent.
    pub fn plug(&self, port: &Port) -> Result<Guest> {
        let guest = Guest::new(self.neutron(), port)?;
        guest.plug(self)?;
        Ok(guest)
    }

    /// Adds the port to `br-int`, whether or not its device exists yet.
    pub fn add_ovs_port(&self, port: &Port) -> Result<()> {
        self.machine.add_ovs_port(port, &[])
    }

    /// Does the agent's part too, in the same transaction.
    pub fn add_tagged_ovs_port(&self, port: &Port, tag: u16) -> Result<()> {
        let (name, tag) = (port.ovs_name(), format!("tag={tag}"));
        self.machine
            .add_ovs_port(port, &["--", "set", "Port", &name, &tag])
    }

    pub fn del_ovs_port(&self, port: &Port) -> Result<()> {
        self.machine.del_ovs_port(port)
    }

    /// Plugs a port that exists only inside the switch, without waiting for the agent.
    pub fn plug_dummy(&self, port: &Port) -> Result<DummyGuest> {
        DummyGuest::plug(self.machine.clone(), port)
    }

    /// The port's OpenFlow number: -1 while its device is missing.
    pub fn ofport(&self, port: &Port) -> Result<i32> {
        let name = port.ovs_name();
        Ok(self
            .switch()
            .vsctl(&["get", "Interface", &name, "ofport"])?
            .parse()?)
    }

    /// The port's local VLAN.
    pub fn tag(&self, port: &Port) -> Result<Option<u16>> {
        let tag = self
            .switch()
            .vsctl(&["get", "Port", &port.ovs_name(), "tag"])?;
        Ok(tag.parse().ok())
    }
}

impl Machine {
    pub fn add_ovs_port(&self, port: &Port, columns: &[&str]) -> Result<()> {
        let name = port.ovs_name();
        let command = format!(
            "--if-exists del-port {name} -- add-port br-int {name} -- set Interface {name} \
             external_ids:iface-id={} external_ids:attached-mac=\"{}\" \
             external_ids:iface-status=active",
            port.id,
            port.attached_mac()
        );
        let words: Vec<_> = command.split_whitespace().collect();
        self.switch.vsctl(&[&words, columns].concat()).map(drop)
    }

    pub fn del_ovs_port(&self, port: &Port) -> Result<()> {
        let name = port.ovs_name();
        self.switch
            .vsctl(&["--if-exists", "del-port", &name])
            .map(drop)
    }
}
