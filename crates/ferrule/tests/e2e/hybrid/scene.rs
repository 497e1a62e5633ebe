//! One host with a server, a member of its group, and an outsider.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, HostBuilder, Hypervisor, Network, NetworkType, json, wait_for,
    wait_until,
};

/// Open to the group's members, as are all ephemeral ports.
pub const MEMBERS_PORT: u16 = 20_000;
pub const PUBLIC_PORT: u16 = 5000;
pub const CLOSED_PORT: u16 = 7000;

pub fn hybrid_host(cloud: &Cloud, agent: Agent) -> HostBuilder<'_> {
    cloud
        .host(agent)
        .set("securitygroup", "firewall_driver", "iptables_hybrid")
}

/// Mounts made by this stay on the host.
pub fn shell(host: &Hypervisor, script: &str) -> Result<String> {
    host.run(&["sh", "-ec", script])
}

/// Makes plain `iptables` that backend, on this host alone.
pub fn choose_default(host: &Hypervisor, backend: &str) -> Result<()> {
    let script = format!(
        "copy=$(mktemp -d); cp -a /etc/alternatives/. $copy
         for base in iptables ip6tables; do for action in '' -save -restore; do
             ln -sf /usr/sbin/$base-{backend}$action $copy/$base$action
         done; done
         mount --bind $copy /etc/alternatives"
    );
    shell(host, &script).map(drop)
}

/// The chains and rules of both families, without counters. `backend` is `nft` or `legacy`.
pub fn rules(host: &Hypervisor, backend: &str) -> Result<String> {
    let saved = shell(
        host,
        &format!("iptables-{backend}-save; ip6tables-{backend}-save"),
    )?;
    let lines = saved.lines().filter(|line| line.starts_with([':', '-']));
    Ok(lines
        .flat_map(|line| [line.split(" [").next().unwrap_or(line), "\n"])
        .collect())
}

pub struct Scene {
    pub network: Network,
    pub group: String,
    pub server: Guest,
    pub member: Guest,
    /// In a group without ingress rules.
    pub outsider: Guest,
}

impl Scene {
    pub fn new(cloud: &Cloud, host: &Hypervisor) -> Result<Self> {
        let neutron = cloud.neutron();
        let network = neutron.network(NetworkType::Local)?;
        let group = neutron.security_group(&[])?;
        let add_rule = |low: u16, high: u16, remote: Option<&str>| {
            let rule = json!({
                "security_group_id": group, "direction": "ingress", "protocol": "udp",
                "port_range_min": low, "port_range_max": high, "remote_group_id": remote,
            });
            neutron.create("security_group_rule", rule)
        };
        add_rule(MEMBERS_PORT, 65_000, Some(&group))?;
        add_rule(PUBLIC_PORT, PUBLIC_PORT, None)?;
        let plug = |group: &str| {
            host.plug(&host.create_port_with(&network, json!({"security_groups": [group]}))?)
        };
        let [server, member, outsider] = [
            plug(&group)?,
            plug(&group)?,
            plug(&neutron.security_group(&[])?)?,
        ];
        for guest in [&server, &member, &outsider] {
            neutron.wait_for_status(guest.port(), "ACTIVE")?;
        }
        Ok(Self {
            network,
            group,
            server,
            member,
            outsider,
        })
    }

    pub fn ensure_enforced(&self) -> Result<()> {
        let allowed = self.datagram(&self.member, MEMBERS_PORT)?;
        let (nic, control) = (self.server.nic(), (&self.member.nic(), &allowed));
        nic.receives(
            &self.outsider.nic(),
            &self.datagram(&self.outsider, PUBLIC_PORT)?,
        )?;
        nic.receives(control.0, control.1)?;
        nic.never_receives(
            (
                &self.outsider.nic(),
                &self.datagram(&self.outsider, MEMBERS_PORT)?,
            ),
            control,
        )?;
        nic.never_receives(
            (
                &self.member.nic(),
                &self.datagram(&self.member, CLOSED_PORT)?,
            ),
            control,
        )
    }

    /// Makes the outsider a member, and waits until it is let in.
    pub fn admit_outsider(&self, cloud: &Cloud) -> Result<()> {
        cloud.neutron().update_port(
            self.outsider.port(),
            json!({"security_groups": [self.group]}),
        )?;
        let datagram = self.datagram(&self.outsider, MEMBERS_PORT)?;
        self.server
            .nic()
            .receives(&self.outsider.nic(), &datagram)
            .map(drop)
    }

    /// Opens a protocol or one of its ports on the server, and waits until that is in force.
    pub fn admit(
        &self,
        cloud: &Cloud,
        host: &Hypervisor,
        protocol: &str,
        port: Option<u16>,
    ) -> Result<AddedRule> {
        let before = ingress_rules(host)?;
        let rule = json!({
            "security_group_id": self.group, "direction": "ingress", "protocol": protocol,
            "port_range_min": port, "port_range_max": port,
        });
        let rule = cloud.neutron().create("security_group_rule", rule)?;
        wait_until("the new rule", || Ok(ingress_rules(host)? > before))?;
        Ok(AddedRule(rule["id"].as_str().context("no id")?.into()))
    }

    /// For the server.
    pub fn datagram(&self, from: &Guest, port: u16) -> Result<Frame> {
        datagram(from, &self.server, port)
    }

    /// The IPv4 set of the group's members.
    pub fn set_name(&self) -> String {
        format!("NIPv4{:.24}", self.group)
    }
}

pub struct AddedRule(String);

impl AddedRule {
    /// Returns once it is out of force.
    pub fn delete(self, cloud: &Cloud, host: &Hypervisor) -> Result<()> {
        let before = ingress_rules(host)?;
        (cloud.neutron()).delete(&format!("security-group-rules/{}", self.0))?;
        wait_until("the rule to go", || Ok(ingress_rules(host)? < before))
    }
}

fn ingress_rules(host: &Hypervisor) -> Result<usize> {
    let saved = host.run(&["iptables-save", "-t", "filter"])?;
    Ok(saved.matches("-A neutron-openvswi-I").count())
}

/// An IPv4 frame with another protocol's number.
pub fn with_protocol(frame: &Frame, protocol: u8) -> Frame {
    let mut bytes = frame.0.clone();
    bytes[23..26].copy_from_slice(&[protocol, 0, 0]);
    let words = bytes[14..34].as_chunks().0.iter();
    let sum: u32 = words.map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    bytes[24..26].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    Frame(bytes)
}

pub fn datagram(from: &Guest, to: &Guest, port: u16) -> Result<Frame> {
    let (from, to) = (
        (from.mac(), from.port().ipv4()?),
        (to.mac(), to.port().ipv4()?),
    );
    Ok(Frame::udp(
        from,
        to,
        port,
        format!("{} to {port}", from.1).as_bytes(),
    ))
}

/// Numbered datagrams between given ports. Unlike `Stream`, they need not arrive.
pub struct Trickle {
    sender: JoinHandle<u32>,
    stop: mpsc::Sender<()>,
    to: UdpSocket,
}

impl Trickle {
    const INTERVAL: Duration = Duration::from_millis(10);
    const MOST: u32 = 30_000;

    pub fn to_port(from: &Guest, to: &Guest, port: u16) -> Result<Self> {
        Self::start(bind(from, 0)?, bind(to, port)?)
    }

    /// The replies on a connection that `client` opens once, which pass only as long as conntrack knows it.
    pub fn of_replies(client: &Guest, server: &Guest, port: u16) -> Result<Self> {
        let (client, server) = (bind(client, 0)?, bind(server, port)?);
        wait_for("the connection to open", || {
            client.send_to(b"open", server.local_addr()?)?;
            Ok(server.recv(&mut [0; 4]).ok())
        })?;
        Self::start(server, client)
    }

    /// The requests on a connection that `server` has answered once.
    pub fn of_requests(client: &Guest, server: &Guest, port: u16) -> Result<Self> {
        let (client, server) = (bind(client, 0)?, bind(server, port)?);
        wait_for("the connection to be answered", || {
            client.send_to(b"open", server.local_addr()?)?;
            if let Ok((_, sender)) = server.recv_from(&mut [0; 4]) {
                server.send_to(b"open", sender)?;
            }
            Ok(client.recv(&mut [0; 4]).ok())
        })?;
        Self::start(client, server)
    }

    pub fn start(from: UdpSocket, to: UdpSocket) -> Result<Self> {
        let (address, (stop, stopped)) = (to.local_addr()?, mpsc::channel());
        let sender = thread::spawn(move || {
            let mut sent = 0;
            while sent < Self::MOST {
                let _ = from.send_to(&sent.to_be_bytes(), address);
                sent += 1;
                if stopped.recv_timeout(Self::INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
            sent
        });
        Ok(Self { sender, stop, to })
    }

    /// The numbers that have arrived since this was last asked.
    pub fn arrivals(&self) -> Result<BTreeSet<u32>> {
        drain(&self.to)
    }

    pub fn ensure_none_arrived(self) -> Result<()> {
        let (sent, to) = self.finish()?;
        let arrived = drain(&to)?;
        ensure!(
            sent > 1 && arrived.is_empty(),
            "of {sent} forbidden datagrams, these arrived: {arrived:?}"
        );
        Ok(())
    }

    pub fn ensure_all_arrived(self) -> Result<()> {
        let (sent, to) = self.finish()?;
        let mut arrived = BTreeSet::new();
        wait_until("the last datagram", || {
            arrived.extend(drain(&to)?);
            Ok(arrived.contains(&(sent - 1)))
        })?;
        let lost: Vec<_> = (0..sent)
            .filter(|number| !arrived.contains(number))
            .collect();
        ensure!(
            lost.is_empty(),
            "of {sent} datagrams, these were lost: {lost:?}"
        );
        Ok(())
    }

    fn finish(self) -> Result<(u32, UdpSocket)> {
        drop(self.stop);
        let sent = self
            .sender
            .join()
            .map_err(|_| anyhow!("the sender panicked"))?;
        Ok((sent, self.to))
    }
}

pub fn bind(guest: &Guest, port: u16) -> Result<UdpSocket> {
    roomy(guest.enter(|| Ok(UdpSocket::bind((guest.ip()?, port))?))?)
}

/// The socket never blocks, and holds all that a trickle sends.
pub fn roomy(socket: UdpSocket) -> Result<UdpSocket> {
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(32 << 20))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn drain(socket: &UdpSocket) -> Result<BTreeSet<u32>> {
    let (mut numbers, mut datagram) = (BTreeSet::new(), [0; 4]);
    loop {
        match socket.recv(&mut datagram) {
            Ok(_) => _ = numbers.insert(u32::from_be_bytes(datagram)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(numbers),
            Err(error) => return Err(error).context("cannot receive"),
        }
    }
}
