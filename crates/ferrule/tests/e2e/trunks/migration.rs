//! A trunk's live migration between two hosts of Ferrule's.

use anyhow::{Context, Result};
use lab::{
    Agent, Cloud, MovableGuest, NetworkType, Test, json, resolve_underlay, start_all, wait_until,
};

use super::scene::{Lane, OPEN, Trunk, firewalled, open_group, wait_for_ends, without_loss};
use crate::support::{Log, same, settle};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(subports_follow_the_parents_announcement)]
}

fn subports_follow_the_parents_announcement(cloud: &Cloud) -> Result<()> {
    let hosts = start_all([(); 3].map(|()| firewalled(cloud, Agent::Ferrule)))?;
    resolve_underlay(&hosts.each_ref())?;
    let ([source, target, third], neutron) = (&hosts, cloud.neutron());
    let fields = json!({"security_groups": [open_group(cloud)?]});
    let peer = |kind| third.boot_with(&neutron.network(kind)?, fields.clone());
    let peers = [
        peer(NetworkType::Vlan)?,
        peer(NetworkType::Vxlan)?,
        peer(NetworkType::Vlan)?,
        peer(NetworkType::Vlan)?,
    ];
    let lanes = &[
        &Lane::new(cloud, &peers[0], None)?,
        &Lane::new(cloud, &peers[1], Some(100))?,
        &Lane::new(cloud, &peers[2], Some(200))?,
    ];
    // It never becomes ACTIVE on the target, and the others must not wait for it.
    let disabled = &Lane::new(cloud, &peers[3], Some(300))?;
    let all = &[lanes[0], lanes[1], lanes[2], disabled];
    let trunk = Trunk::new(cloud, source, all)?;
    let (parent, guest) = (&trunk.parent, &MovableGuest::new(neutron, &trunk.parent)?);
    let plug = |host| {
        guest.add_tap(host, parent)?;
        trunk.make_bridge(host)?;
        trunk.add_guest_port(host)
    };
    plug(source)?;
    guest.resume_on(source)?;
    trunk.wait_until_wired(source, guest, all)?;

    let log = Log::from_now(target);
    neutron.add_binding(parent, target.name())?;
    plug(target)?;
    neutron.announce_migration(parent, target.name())?;
    for lane in lanes {
        log.wait_for(&[&lane.port.id, "is up"])?;
        lane.carries(guest).context("before the pause")?;
    }
    for host in [source, target] {
        wait_until("the tunnel between the two ends", || {
            Ok(host.flows("br-tun")?.contains("rarp"))
        })?;
    }

    neutron.update_port(&disabled.port, json!({"admin_state_up": false}))?;
    guest.pause_on(source)?;
    guest.resume_on(target)?;
    guest.nic().send(&guest.rarp())?;
    for lane in lanes {
        let arrived = (guest.nic()).receives(&lane.peer.nic(), &lane.inbound(OPEN)?);
        let arrived = arrived.context("before the guest has spoken on the subports")?;
        same("the tag", arrived.vlan(), lane.vlan)?;
    }
    let tunnels = || third.switch().vsctl(&["list-ports", "br-tun"]);
    let before = tunnels()?;
    let to_source = before.lines().find(|it| it.starts_with("vxlan-"));
    let to_source = to_source.context("no tunnel to the source")?;
    without_loss(guest, lanes, || {
        neutron.activate_binding(parent, target.name())?;
        wait_for_ends(source, &lanes[..1])?;
        lanes.iter().try_for_each(|lane| {
            wait_until("the port to be ACTIVE on the target", || {
                let shown = neutron.port(&lane.port.id)?.json;
                Ok(shown["binding:host_id"] == target.name() && shown["status"] == "ACTIVE")
            })
        })?;
        wait_until("the third host to drop the source", || {
            Ok(!tunnels()?.contains(to_source))
        })?;
        settle(third)
    })
}
