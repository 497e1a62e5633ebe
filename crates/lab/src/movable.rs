//! A guest that can be migrated with its sockets open, and what libvirt and QEMU do to move it.
//!
//! Its `eth0` is a bridge. It has a tap on each end of a migration, and runs where the one is that
//! is in the bridge.

use std::ops::Deref;

use anyhow::Result;

use crate::frame::{Frame, Mac};
use crate::guest::Guest;
use crate::hypervisor::Hypervisor;
use crate::neutron::{Neutron, Port};

const RARP: u16 = 0x8035;

pub struct MovableGuest(Guest);

impl Deref for MovableGuest {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.0
    }
}

/// The guest's end of its tap on `host`.
fn wire(host: &Hypervisor) -> String {
    format!("to{}", host.local_ip().to_string().replace(['.', ':'], ""))
}

impl MovableGuest {
    /// It runs on no host yet.
    pub fn new(neutron: &Neutron, port: &Port) -> Result<Self> {
        let guest = Guest::new(neutron, port)?;
        // The idle veth keeps the carrier, and with it the neighbours, while the guest is paused.
        guest.configure(&format!(
            "ip link add eth0 address {} promisc on type bridge forward_delay 0 mcast_snooping 0
             ethtool -K eth0 tx off
             ip link add idle up master eth0 type veth peer name idle-end
             ip link set idle-end arp off up",
            port.mac
        ))?;
        Ok(Self(guest))
    }

    /// Plugs it on the host that its port is bound to, and waits until the port is active.
    pub fn boot(&self, neutron: &Neutron, host: &Hypervisor) -> Result<()> {
        self.add_tap(host, self.port())?;
        self.resume_on(host)?;
        host.add_ovs_port(self.port())?;
        neutron.wait_for_status(self.port(), "ACTIVE")
    }

    /// Makes its devices on `host`, as `port` is bound there. The guest does not use them yet.
    pub fn add_tap(&self, host: &Hypervisor, port: &Port) -> Result<()> {
        let wire = wire(host);
        self.create_devices(host, port, &wire)?;
        // With the guest's MAC, it would take in frames while the guest is elsewhere.
        let script = format!(
            "ethtool -K {wire} tx off
             ip link set {wire} address 02:00:00:00:00:01 addrgenmode none arp off
             ip link set {wire} up"
        );
        self.run(&["sh", "-ec", &script]).map(drop)
    }

    /// As the end of QEMU does.
    pub fn remove_tap(&self, host: &Hypervisor, port: &Port) -> Result<()> {
        host.run(&["ip", "link", "delete", &port.tap()]).map(drop)
    }

    /// Deletes what else [`Self::add_tap`] made for a hybrid port.
    pub fn remove_bridge(&self, host: &Hypervisor, port: &Port) -> Result<()> {
        let mut kinds = ["qvb", "qbr"].into_iter().filter(|_| port.is_hybrid());
        kinds.try_for_each(|it| {
            host.run(&["ip", "link", "delete", &port.device(it)])
                .map(drop)
        })
    }

    pub fn pause_on(&self, host: &Hypervisor) -> Result<()> {
        (self.run(&["ip", "link", "set", &wire(host), "nomaster"])).map(drop)
    }

    pub fn resume_on(&self, host: &Hypervisor) -> Result<()> {
        (self.run(&["ip", "link", "set", &wire(host), "master", "eth0"])).map(drop)
    }

    /// QEMU sends this as the guest resumes, and four more times within the next second.
    pub fn rarp(&self) -> Frame {
        let mac = self.mac().into_array();
        let request = [&[0, 1, 8, 0, 6, 4, 0, 3][..], &mac, &[0; 4], &mac, &[0; 22]];
        Frame::ethernet(self.mac(), Mac::broadcast(), RARP, &request.concat())
    }
}

/// The userspace datapath drops its first packet for a host while it asks for that host's MAC,
/// where the kernel's queues it. This has it know them all.
pub fn resolve_underlay(hosts: &[&Hypervisor]) -> Result<()> {
    for to in hosts.iter().filter(|_| !crate::on_kernel_datapath()) {
        let address = to.local_ip().to_string();
        let mac = to.run(&["cat", "/sys/class/net/br-underlay/address"])?;
        for from in hosts {
            (from.switch()).appctl(&["tnl/neigh/set", "br-underlay", &address, &mac])?;
        }
    }
    Ok(())
}
