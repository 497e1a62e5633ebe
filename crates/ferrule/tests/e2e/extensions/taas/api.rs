//! Taps as a user makes them, and their copies as a monitor or a collector sees them.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use lab::{Cloud, Frame, Guest, Hypervisor, json, wait_for, wait_until};
use serde_json::Value;

use crate::support::same;

/// On the lab's underlay, where no host has it.
const COLLECTOR: [u8; 4] = [198, 51, 100, 254];

pub struct Tap<'a> {
    cloud: &'a Cloud,
    kind: &'static str,
    pub id: String,
}

impl<'a> Tap<'a> {
    fn create(cloud: &'a Cloud, kind: &'static str, fields: Value) -> Result<Self> {
        let made = (cloud.neutron()).post(&format!("taas/{kind}s"), json!({kind: fields}))?;
        let id = made[kind]["id"].as_str().context("no id")?.to_owned();
        Ok(Self { cloud, kind, id })
    }

    pub fn service(cloud: &'a Cloud, monitor: &Guest) -> Result<Self> {
        Self::create(cloud, "tap_service", json!({"port_id": monitor.port().id}))
    }

    pub fn flow_from(&self, source: &Guest, direction: &str) -> Result<Self> {
        let fields = json!({"tap_service_id": self.id, "source_port": source.port().id, "direction": direction});
        Self::create(self.cloud, "tap_flow", fields)
    }

    /// The server refuses a tunnel id that another mirror has.
    pub fn mirror(cloud: &'a Cloud, source: &Guest, kind: &str, directions: Value) -> Result<Self> {
        Self::mirror_to(cloud, source, kind, directions, COLLECTOR.into())
    }

    pub fn mirror_to(
        cloud: &'a Cloud,
        source: &Guest,
        kind: &str,
        directions: Value,
        collector: std::net::IpAddr,
    ) -> Result<Self> {
        let fields = json!({"port_id": source.port().id, "mirror_type": kind, "directions": directions, "remote_ip": collector});
        Self::create(cloud, "tap_mirror", fields)
    }

    fn path(&self) -> String {
        format!("taas/{}s/{}", self.kind, self.id)
    }

    pub fn active(self) -> Result<Self> {
        wait_until(&format!("{} to be ACTIVE", self.path()), || {
            let status = self.cloud.neutron().get(&self.path())?[self.kind]["status"].take();
            same("the status", status, "ACTIVE").map(|()| true)
        })?;
        Ok(self)
    }

    /// The stock agent casts a status once, and the server's other plug-in takes half of those.
    pub fn force_active(&self) -> Result<()> {
        let (kind, id) = (self.kind, &self.id);
        let statement = format!("UPDATE neutron.{kind}s SET status = 'ACTIVE' WHERE id = '{id}'");
        self.cloud.sql(&statement).map(drop)
    }

    pub fn key(&self) -> Result<u32> {
        let query = "SELECT taas_id FROM neutron.tap_id_associations WHERE tap_service_id";
        Ok(self
            .cloud
            .sql(&format!("{query} = '{}'", self.id))?
            .trim()
            .parse()?)
    }

    pub fn request_deletion(&self) -> Result<()> {
        self.cloud.neutron().delete(&self.path())
    }

    pub fn delete(self) -> Result<()> {
        self.request_deletion()?;
        self.wait_until_gone()
    }

    /// The record goes only when the agent says so.
    pub fn wait_until_gone(self) -> Result<()> {
        wait_until(&format!("{} to go", self.path()), || {
            let all = self.cloud.neutron().list(&format!("taas/{}s", self.kind))?;
            Ok(all.iter().all(|it| it["id"] != self.id))
        })
    }
}

/// A datagram like no other.
pub fn datagram(from: &Guest, to: &Guest, port: u16) -> Result<Frame> {
    let ends = [from, to].map(|it| it.port().ipv4().map(|address| (it.mac(), address)));
    let [from, to] = ends;
    Ok(Frame::udp(
        from?,
        to?,
        port,
        &fastrand::u128(..).to_be_bytes(),
    ))
}

/// The port that the tests' security groups admit.
pub const OPEN: u16 = 5000;

/// Waits until `monitor` gets a copy of what `from` sends to `to`.
pub fn sees(monitor: &Guest, from: &Guest, to: &Guest) -> Result<Frame> {
    let copy = monitor
        .nic()
        .receives(&from.nic(), &datagram(from, to, OPEN)?);
    copy.with_context(|| format!("a copy of {} to {}", from.port().id, to.port().id))
}

/// Shows that `monitor` gets no copy between the first two, while it does between the others.
pub fn misses(monitor: &Guest, unseen: [&Guest; 2], seen: [&Guest; 2]) -> Result<()> {
    let (unseen_frame, seen_frame) = (
        datagram(unseen[0], unseen[1], OPEN)?,
        datagram(seen[0], seen[1], OPEN)?,
    );
    (monitor.nic()).never_receives(
        (&unseen[0].nic(), &unseen_frame),
        (&seen[0].nic(), &seen_frame),
    )
}

/// Waits until `host` sends the collector a copy under this GRE key or ERSPAN session.
pub fn collects(host: &Hypervisor, kind: &str, id: u32, [from, to]: [&Guest; 2]) -> Result<()> {
    let address = std::net::Ipv4Addr::from(COLLECTOR).to_string();
    let mac = "02:00:00:00:00:fe";
    if lab::on_kernel_datapath() {
        let line = format!("ip neighbour replace {address} lladdr {mac} dev br-underlay");
        host.run(&Vec::from_iter(line.split(' ')))?;
    } else {
        (host.switch()).appctl(&["tnl/neigh/set", "br-underlay", &address, mac])?;
    }
    let (sent, mut wire) = (datagram(from, to, OPEN)?, host.underlay_wire().capture()?);
    let tunnel_id = |frame: &Frame| {
        let packet = frame.payload();
        let word = |at: usize| Some(u32::from_be_bytes(*packet.get(at..)?.first_chunk()?));
        match (word(16)?.to_be_bytes(), word(20)?) {
            (COLLECTOR, 0x2000_6558) => Some(("gre", word(24)?)),
            (COLLECTOR, 0x1000_88be) => Some(("erspanv1", word(28)? & 0x3ff)),
            _ => None,
        }
    };
    wait_for(
        &format!("{} to send a copy as {kind} {id}", host.name()),
        || {
            from.nic().send(&sent)?;
            let mut frames = wire.frames()?.iter();
            Ok(frames
                .any(|it| it.carries(&sent) && tunnel_id(it) == Some((kind, id)))
                .then_some(()))
        },
    )
}

/// Waits until the host has the ports of just these mirrors.
pub fn wait_for_mirrors(host: &Hypervisor, wanted: &[&Tap]) -> Result<()> {
    let wanted = BTreeSet::from_iter(wanted.iter().map(|it| &it.id[..6]));
    wait_until(&format!("mirrors {wanted:?} on {}", host.name()), || {
        let ports = host.switch().vsctl(&["list-ports", "br-tap"])?;
        let mirrors = ports.lines().filter(|it| it.starts_with("tm_"));
        let ids = BTreeSet::from_iter(mirrors.filter_map(|it| it.rsplit('_').next()));
        ensure!(ids == wanted, "there are {ports}");
        Ok(true)
    })
}

/// Waits until the flows that make copies name the guest's MAC, or no longer do.
pub fn wait_for_copying(host: &Hypervisor, guest: &Guest, is_copied: bool) -> Result<()> {
    let mac = guest.mac().to_string().to_lowercase();
    wait_until(&format!("copies for {mac} to be {is_copied}"), || {
        let flows = host
            .switch()
            .ofctl(&["-OOpenFlow13", "dump-flows", "br-int", "table=62"])?;
        Ok(flows.contains(&mac) == is_copied)
    })
}
