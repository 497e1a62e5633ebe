//! A guest: a namespace behind a veth.

use std::fmt::Display;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::frame::Mac;
use crate::hypervisor::{Hypervisor, Machine};
use crate::namespace::Namespace;
use crate::neutron::{Neutron, Port, text};
use crate::nic::Nic;
use crate::process::{Failure, Place, lock};
use crate::wait::wait_for;

const SYSCTLS: &str = "net.ipv6.conf.default.accept_dad=0 net.ipv4.ip_forward=0";

/// Debian's own script would rewrite the machine's /etc/resolv.conf.
const DHCP_SCRIPT: &str = r#"#!/bin/sh -e
[ "$1" = bound ] || exit 0
ip address add "$ip/$mask" dev "$interface"
[ -z "$router" ] || ip route replace default via "${router%% *}"
echo "$ip"
"#;

/// Its interface `eth0` has the port's MAC and fixed addresses, and routes via their gateways.
pub struct Guest {
    port: Port,
    namespace: Arc<Namespace>,
    mtu: u64,
    /// Shell commands that give `eth0` its addresses and routes.
    addressing: String,
    host: Mutex<Option<Arc<Machine>>>,
}

impl Guest {
    /// A guest that is on no host yet.
    pub fn new(neutron: &Neutron, port: &Port) -> Result<Self> {
        let network = &port.network_id;
        let mtu =
            neutron.get(&format!("networks/{network}?fields=mtu"))?["network"]["mtu"].as_u64();
        let mut addressing = String::new();
        for fixed in port.json["fixed_ips"].as_array().into_iter().flatten() {
            let subnet = neutron.show("subnet", &text(fixed, "subnet_id")?)?;
            let ip: IpAddr = text(fixed, "ip_address")?.parse()?;
            let prefix: u8 = text(&subnet, "cidr")?
                .rsplit('/')
                .next()
                .unwrap_or("")
                .parse()?;
            addressing += &format!("ip address add {ip}/{prefix} dev eth0\n");
            if let Some(gateway) = subnet["gateway_ip"].as_str() {
                let gateway: IpAddr = gateway.parse()?;
                addressing += &format!("ip route replace default via {gateway} dev eth0 onlink\n");
            }
        }
        Ok(Self {
            port: port.clone(),
            namespace: Arc::new(Namespace::new(&port.device("guest-"), SYSCTLS)?),
            mtu: mtu.context("the network has no MTU")?,
            addressing,
            host: Mutex::default(),
        })
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    pub fn mac(&self) -> Mac {
        self.port.mac
    }

    /// Its IPv4 address if it has one, or else its IPv6 address.
    pub fn ip(&self) -> Result<IpAddr> {
        let ipv4 = self.port.ipv4().map(IpAddr::from);
        ipv4.or_else(|_| self.port.ipv6().map(IpAddr::from))
    }

    pub fn nic(&self) -> Nic {
        Nic::new(Some(self.namespace.clone()), "eth0".to_owned())
    }

    /// [`Self::create_tap`], then the port on `br-int`. It does not wait for the agent.
    pub fn plug(&self, host: &Hypervisor) -> Result<()> {
        // Replaced in one transaction, a port would keep its socket on the old device. Deleted
        // any later, it could come up on the new device first.
        host.del_ovs_port(&self.port)?;
        self.create_tap(host)?;
        host.add_ovs_port(&self.port)
    }

    /// Deletes and adds the port in one transaction, as libvirt does, under a chosen ofport.
    /// Unasked, the switch would keep the number, since the device has not changed.
    pub fn replace_port(&self, ofport: u16) -> Result<()> {
        let request = format!("ofport_request={ofport}");
        self.machine()?.add_ovs_port(&self.port, &[&request])
    }

    /// Removes the port from `br-int`, and then the device.
    pub fn unplug(&self) -> Result<()> {
        self.machine()?.del_ovs_port(&self.port)?;
        self.delete_tap()
    }

    fn machine(&self) -> Result<Arc<Machine>> {
        lock(&self.host).clone().context("the guest is on no host")
    }

    /// Creates the guest's device on a host, with os-vif's bridge and veth if the binding asks
    /// for a hybrid plug, and leaves the switch alone.
    pub fn create_tap(&self, host: &Hypervisor) -> Result<()> {
        self.create_devices(host, &self.port, "eth0")?;
        *lock(&self.host) = Some(host.machine.clone());
        self.configure("ethtool -K eth0 tx off")
    }

    /// Runs `script`, which leaves an `eth0`, and gives that its addresses.
    pub(crate) fn configure(&self, script: &str) -> Result<()> {
        let script = format!("{script}\nip link set eth0 up\n{}", self.addressing);
        self.namespace.place().shell(&script)
    }

    /// `port` is as it is bound on `host`, and `inner` names the guest's end.
    pub(crate) fn create_devices(&self, host: &Hypervisor, port: &Port, inner: &str) -> Result<()> {
        let (mtu, mac, pid) = (self.mtu, self.mac(), self.namespace.pid());
        let [tap, qbr, qvb, qvo] = ["tap", "qbr", "qvb", "qvo"].map(|kind| port.device(kind));
        let mut script = format!(
            "ip link add {tap} up mtu {mtu} type veth \
                 peer name {inner} address {mac} mtu {mtu} netns {pid}
             ethtool -K {tap} tx off\n"
        );
        if port.is_hybrid() {
            script += &format!(
                "ip link add {qbr} up type bridge forward_delay 0 ageing_time 0 mcast_snooping 0
                 ip link add {qvb} up mtu {mtu} master {qbr} type veth peer name {qvo} mtu {mtu}
                 ethtool -K {qvb} tx off
                 ethtool -K {qvo} tx off
                 ip link set {qvo} up
                 ip link set {tap} master {qbr}"
            );
        }
        host.switch().place().shell(&script)?;
        lock(&host.machine.guests).push(self.namespace.clone());
        Ok(())
    }

    /// Deletes the guest's device, as the end of QEMU does. A port that is still on `br-int`
    /// gets ofport -1, and another number after [`Self::create_tap`].
    pub fn delete_tap(&self) -> Result<()> {
        let switch = &self.machine()?.switch;
        let kinds: &[_] = match self.port.is_hybrid() {
            true => &["tap", "qvb", "qbr"],
            false => &["tap"],
        };
        for kind in kinds {
            switch
                .place()
                .run(&["ip", "link", "delete", &self.port.device(kind)])?;
        }
        // The kernel's datapath lets go of a deleted device. The userspace one notices only when
        // it has to open the device again, as it does to renumber a port.
        let name = self.port.ovs_name();
        for request in ["ofport_request=65000", "ofport_request=[]"] {
            switch.vsctl(&["--if-exists", "set", "Interface", &name, request])?;
        }
        Ok(())
    }

    /// Runs a program in the guest, and returns its output.
    pub fn run(&self, words: &[&str]) -> Result<String> {
        self.namespace.place().run(words)
    }

    /// A command that runs in the guest, for callers that need more than [`Self::run`].
    pub fn command(&self, program: &str) -> Command {
        self.namespace.place().command(program)
    }

    /// Runs `action` in the guest's network namespace. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, action: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.namespace.enter(action)
    }

    /// Has it send to this MAC for the address, without ARP or neighbour discovery.
    pub fn set_neighbour(&self, address: impl Display, mac: impl Display) -> Result<()> {
        let line = format!("ip neighbour replace {address} lladdr {mac} dev eth0");
        self.run(&Vec::from_iter(line.split(' '))).map(drop)
    }

    /// Pings another guest until it answers.
    pub fn ping(&self, other: &Guest) -> Result<()> {
        self.ping_address(other.ip()?)
    }

    pub fn ping_address(&self, address: impl Into<IpAddr>) -> Result<()> {
        let address = address.into();
        let what = format!("{address} to answer a ping from port {}", self.port.id);
        wait_for(&what, || Ok(self.gets_answer(address)?.then_some(())))
    }

    /// Pings for a second. Silence proves little alone: see [`Nic::never_receives`].
    pub fn gets_answer(&self, address: impl Into<IpAddr>) -> Result<bool> {
        let address = address.into().to_string();
        let Err(error) = self.run(&["ping", "-nq", "-c1", "-i0.1", "-w1", &address]) else {
            return Ok(true);
        };
        match error.downcast_ref::<Failure>() {
            Some(failure) if failure.status.code() == Some(1) => Ok(false),
            _ => Err(error),
        }
    }

    /// Drops the guest's IPv4 addresses, gets one by DHCP, and returns it.
    pub fn dhcp(&self) -> Result<Ipv4Addr> {
        let dir = TempDir::new()?;
        let script = dir.path().join("udhcpc-script");
        fs::write(&script, DHCP_SCRIPT)?;
        fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
        self.run(&["ip", "-4", "address", "flush", "dev", "eth0"])?;
        let script = script.to_string_lossy();
        let lease = self.run(&["udhcpc", "-fnq", "-t60", "-T1", "-i", "eth0", "-s", &script])?;
        ensure!(!lease.is_empty(), "udhcpc could not apply its lease");
        Ok(lease.parse()?)
    }

    pub(crate) fn place(&self) -> Place {
        self.namespace.place()
    }

    pub(crate) fn mtu(&self) -> u64 {
        self.mtu
    }

    pub(crate) fn pid(&self) -> u32 {
        self.namespace.pid()
    }
}
