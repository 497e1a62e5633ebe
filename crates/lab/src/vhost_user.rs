//! A guest behind a vhost-user socket. In QEMU's place, a switch of its own joins `eth0` to DPDK's
//! virtio driver.

use std::fs;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::guest::Guest;
use crate::hypervisor::Hypervisor;
use crate::neutron::{Port, text};
use crate::switch::Switch;

pub struct VhostUserGuest {
    nic: Switch,
    pub guest: Guest,
    /// Of its port on `br-int`.
    pub name: String,
}

impl VhostUserGuest {
    /// Adds the port as os-vif does, at the socket that its binding names, and then starts the guest.
    pub fn plug(host: &Hypervisor, port: &Port) -> Result<Self> {
        let (kind, details) = (
            &port.json["binding:vif_type"],
            &port.json["binding:vif_details"],
        );
        ensure!(
            kind == "vhostuser" && details["vhostuser_mode"] == "server",
            "the port is bound as {kind}, with {details}"
        );
        let guest = Guest::new(host.neutron(), port)?;
        let (socket, name) = (text(details, "vhostuser_socket")?, port.device("vhu"));
        let (id, mac, mtu) = (&port.id, port.mac, guest.mtu());
        let vsctl =
            |switch: &Switch, line: String| switch.vsctl(&Vec::from_iter(line.split_whitespace()));
        vsctl(
            host.switch(),
            format!(
                "add-port br-int {name} -- set Interface {name} type=dpdkvhostuserclient \
                 options:vhost-server-path={socket} mtu_request={mtu} \
                 external_ids:iface-id={id} external_ids:attached-mac=\"{mac}\""
            ),
        )?;

        let logs = host.logs().join(&name);
        fs::create_dir(&logs)?;
        let nic = Switch::start(guest.place(), TempDir::with_prefix(&name)?, &logs)?;
        nic.restart_with_dpdk()?;
        vsctl(
            &nic,
            format!(
                "add-br nic -- set Bridge nic datapath_type=netdev \
                 -- add-port nic virtio -- set Interface virtio type=dpdk \
                    options:dpdk-devargs=virtio_user0,path={socket},server=1 \
                 -- add-port nic eth0 -- set Interface eth0 type=internal \
                    mac=\"{mac}\" mtu_request={mtu}"
            ),
        )?;
        guest.configure("")?;
        Ok(Self { nic, guest, name })
    }

    /// Ends the guest's side of the socket. The port stays on `br-int`.
    pub fn power_off(&self) -> Result<()> {
        self.nic.vsctl(&["del-br", "nic"]).map(drop)
    }
}
