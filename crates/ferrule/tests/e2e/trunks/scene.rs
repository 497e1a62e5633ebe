//! A trunk, and a guest that tags its frames itself.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, HostBuilder, Hypervisor, Network, Neutron, Port, json, wait_until,
};
use serde_json::Value;

use crate::support::{same, settle, vsctl};

/// The UDP port that [`open_group`] admits.
pub const OPEN: u16 = 7000;
const FRAME_INTERVAL: Duration = Duration::from_millis(20);
const MOST_ROUNDS: usize = 20_000;

pub fn firewalled(cloud: &Cloud, agent: Agent) -> HostBuilder<'_> {
    let host = cloud.host(agent);
    host.set("securitygroup", "firewall_driver", "openvswitch")
}

pub fn group_admitting(cloud: &Cloud, port: u16) -> Result<String> {
    let rule = json!({"protocol": "udp", "port_range_min": port, "port_range_max": port});
    cloud.neutron().security_group(&[rule])
}

pub fn open_group(cloud: &Cloud) -> Result<String> {
    group_admitting(cloud, OPEN)
}

/// One port of a trunk, and an ordinary guest on its network.
#[derive(Clone)]
pub struct Lane<'a> {
    pub port: Port,
    /// `None` for the parent.
    pub vlan: Option<u16>,
    pub peer: &'a Guest,
}

impl<'a> Lane<'a> {
    /// Creates an unbound port on the network of `peer`, in its security groups.
    pub fn new(cloud: &Cloud, peer: &'a Guest, vlan: Option<u16>) -> Result<Self> {
        let network = Network {
            id: peer.port().network_id.clone(),
            segmentation_id: None,
            subnet_ids: Vec::new(),
        };
        let fields = json!({
            "device_owner": if vlan.is_some() { "" } else { "compute:nova" },
            "security_groups": peer.port().json["security_groups"],
        });
        let port = cloud.neutron().create_port(&network, fields)?;
        Ok(Self { port, vlan, peer })
    }

    fn datagram(from: &Port, to: &Port, port: u16) -> Result<Frame> {
        let (from, to) = ((from.mac, from.ipv4()?), (to.mac, to.ipv4()?));
        Ok(Frame::udp(
            from,
            to,
            port,
            &fastrand::u128(..).to_be_bytes(),
        ))
    }

    /// A datagram like no other, as the trunk's guest sends it.
    pub fn outbound(&self) -> Result<Frame> {
        let frame = Self::datagram(&self.port, self.peer.port(), OPEN)?;
        Ok(self.vlan.map_or(frame.clone(), |vlan| frame.tagged(vlan)))
    }

    pub fn inbound(&self, port: u16) -> Result<Frame> {
        Self::datagram(self.peer.port(), &self.port, port)
    }

    /// The names of its patch ports, on br-int and on the trunk's bridge.
    pub fn ends(&self) -> [String; 2] {
        let kind = if self.vlan.is_some() { "sp" } else { "tp" };
        ['i', 't'].map(|side| format!("{kind}{side}-{:.11}", self.port.id))
    }

    /// Waits until datagrams pass both ways, tagged on the guest's side alone.
    pub fn carries(&self, guest: &Guest) -> Result<()> {
        let (near, far) = (guest.nic(), self.peer.nic());
        let what = format!("the lane with tag {:?}", self.vlan);
        let arrived = far.receives(&near, &self.outbound()?);
        same(
            "the peer's tag",
            arrived.context(what.clone())?.vlan(),
            None,
        )?;
        let arrived = near.receives(&far, &self.inbound(OPEN)?);
        same("the guest's tag", arrived.context(what)?.vlan(), self.vlan)
    }

    /// Shows that nothing passes either way, while `control` reaches the guest.
    pub fn is_cut(&self, host: &Hypervisor, guest: &Guest, control: &Lane) -> Result<()> {
        settle(host)?;
        let (mut heard, outbound) = (self.peer.nic().capture()?, self.outbound()?);
        guest.nic().send(&outbound)?;
        guest.nic().never_receives(
            (&self.peer.nic(), &self.inbound(OPEN)?),
            (&control.peer.nic(), &control.inbound(OPEN)?),
        )?;
        let leaked = heard.frames()?.iter().any(|it| it.carries(&outbound));
        ensure!(!leaked, "tag {:?} still gets out", self.vlan);
        Ok(())
    }

    fn to_json(&self) -> Value {
        subport(&self.port, self.vlan)
    }
}

pub fn subport(port: &Port, vlan: Option<u16>) -> Value {
    json!({"port_id": port.id, "segmentation_type": "vlan", "segmentation_id": vlan})
}

pub struct Trunk<'a> {
    neutron: &'a Neutron,
    pub id: String,
    pub parent: Port,
    pub bridge: String,
}

impl<'a> Trunk<'a> {
    /// Creates the trunk, and binds its parent to `host`.
    pub fn new(cloud: &'a Cloud, host: &Hypervisor, lanes: &[&Lane]) -> Result<Self> {
        let neutron = cloud.neutron();
        let (parent, subports) = lanes.split_first().context("a trunk needs a parent")?;
        let subports: Vec<_> = subports.iter().map(|lane| lane.to_json()).collect();
        let fields = json!({"port_id": parent.port.id, "sub_ports": subports});
        let trunk = neutron.create("trunk", fields)?;
        let parent = neutron.update_port(&parent.port, json!({"binding:host_id": host.name()}))?;
        let bridge = &parent.json["binding:vif_details"]["bridge_name"];
        Ok(Self {
            neutron,
            id: trunk["id"].as_str().context("no trunk id")?.into(),
            bridge: bridge.as_str().context("no bridge name")?.into(),
            parent,
        })
    }

    pub fn edit(&self, action: &str, subports: &[Value]) -> Result<()> {
        let (path, body) = (
            format!("trunks/{}/{action}_subports", self.id),
            json!({"sub_ports": subports}),
        );
        self.neutron.put(&path, body).map(drop)
    }

    pub fn add(&self, lane: &Lane) -> Result<()> {
        self.edit("add", &[lane.to_json()])
    }

    pub fn remove(&self, lane: &Lane) -> Result<()> {
        self.edit("remove", &[lane.to_json()])
    }

    pub fn status(&self) -> Result<Value> {
        Ok(self.neutron.show("trunk", &self.id)?["status"].take())
    }

    pub fn wait_for_status(&self, wanted: &str) -> Result<()> {
        wait_until(&format!("trunk {} to be {wanted}", self.id), || {
            same("its status", self.status()?, wanted).map(|()| true)
        })
    }

    /// The first step of os-vif's plug.
    pub fn make_bridge(&self, host: &Hypervisor) -> Result<()> {
        let (bridge, kind) = (&self.bridge, host.datapath_type());
        let line =
            format!("--may-exist add-br {bridge} -- set Bridge {bridge} datapath_type={kind}");
        vsctl(host, &line).map(drop)
    }

    /// The second step. A port that is there already is replaced, as libvirt does it.
    pub fn add_guest_port(&self, host: &Hypervisor) -> Result<()> {
        let (Port { id, mac, .. }, tap) = (&self.parent, self.parent.ovs_name());
        let line = format!(
            "--if-exists del-port {tap} -- add-port {} {tap} -- set Interface {tap} \
             external_ids:iface-id={id} external_ids:attached-mac=\"{mac}\"",
            self.bridge
        );
        vsctl(host, &line).map(drop)
    }

    /// Plugs a new guest, without waiting for the agent.
    pub fn plug(&self, host: &Hypervisor) -> Result<Guest> {
        let guest = Guest::new(self.neutron, &self.parent)?;
        guest.create_tap(host)?;
        self.make_bridge(host)?;
        self.add_guest_port(host)?;
        Ok(guest)
    }

    /// os-vif deletes the bridge, and leaves the patch ports on br-int to the agent.
    pub fn unplug(&self, host: &Hypervisor, guest: &Guest) -> Result<()> {
        guest.unplug()?;
        vsctl(host, &format!("del-br {}", self.bridge)).map(drop)
    }

    /// Waits until just these lanes have patch ports, and the trunk and their ports are ACTIVE, and
    /// then passes frames on each.
    pub fn wait_until_wired(
        &self,
        host: &Hypervisor,
        guest: &Guest,
        lanes: &[&Lane],
    ) -> Result<()> {
        wait_for_ends(host, lanes)?;
        self.wait_for_status("ACTIVE")?;
        for lane in lanes {
            self.neutron.wait_for_status(&lane.port, "ACTIVE")?;
            lane.carries(guest)?;
        }
        Ok(())
    }
}

/// Waits until the switch has the patch ports of these lanes, and of no others.
pub fn wait_for_ends(host: &Hypervisor, lanes: &[&Lane]) -> Result<()> {
    let wanted: BTreeSet<_> = lanes.iter().flat_map(|lane| lane.ends()).collect();
    wait_until("the trunk's patch ports", || {
        let names = vsctl(host, "--bare --columns=name list Port")?;
        let is_end = |name: &&str| {
            ["tpi-", "tpt-", "spi-", "spt-"]
                .iter()
                .any(|it| name.starts_with(it))
        };
        let found: BTreeSet<_> = names.lines().filter(is_end).map(str::to_owned).collect();
        same("the ports", &found, &wanted).map(|()| true)
    })
}

/// Runs `action` while datagrams flow both ways on each lane, and demands that all arrive.
pub fn without_loss(
    guest: &Guest,
    lanes: &[&Lane],
    action: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (mut senders, mut receivers) = (Vec::new(), Vec::new());
    for lane in lanes {
        let (near, far) = (guest.nic(), lane.peer.nic());
        for (from, to, frame) in [
            (&near, &far, lane.outbound()?),
            (&far, &near, lane.inbound(OPEN)?),
        ] {
            to.receives(from, &frame)?;
            senders.push((from.capture()?, frame));
            receivers.push((to.clone(), lane.vlan));
        }
    }
    // These differ from the datagrams that tried the way, which may still be under way.
    for (_, frame) in &mut senders {
        frame
            .0
            .iter_mut()
            .rev()
            .take(4)
            .for_each(|byte| *byte = !*byte);
    }
    let captures = receivers.iter().map(|(nic, _)| nic.capture());
    let mut captures = captures.collect::<Result<Vec<_>>>()?;
    let (stop, stopped) = mpsc::channel::<()>();
    let senders = &senders;
    let sent = thread::scope(|scope| {
        let sender = scope.spawn(move || {
            for round in 1..=MOST_ROUNDS {
                senders
                    .iter()
                    .try_for_each(|(socket, frame)| socket.send(frame))?;
                if stopped.recv_timeout(FRAME_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    return Ok(round);
                }
            }
            Err(anyhow!("the stream ran out before the action ended"))
        });
        let outcome = action();
        drop(stop);
        outcome?;
        sender.join().map_err(|_| anyhow!("the sender panicked"))?
    })?;
    for ((capture, (_, frame)), (_, vlan)) in captures.iter_mut().zip(senders).zip(receivers) {
        let frame = frame.untagged();
        wait_until(&format!("every datagram with tag {vlan:?}"), || {
            let arrived = capture
                .frames()?
                .iter()
                .filter(|it| it.untagged().0.starts_with(&frame.0));
            same("their number", arrived.count(), sent).map(|()| true)
        })?;
    }
    Ok(())
}
