//! A trunk from its guest's boot to its deletion, with the stock agent as the neighbour.

use anyhow::{Result, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, Hypervisor, NetworkType, Physnet, Test, json, start_all, wait_until,
};

use super::scene::{
    Lane, OPEN, Trunk, firewalled, group_admitting, open_group, subport, wait_for_ends,
};
use crate::support::{Log, all_flows, is_oldest_neutron, same, settle, vsctl, wait_for_flows};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        a_trunk_follows_its_subports_and_its_guest_beside_the_stock_agent,
    )]
}

fn a_trunk_follows_its_subports_and_its_guest_beside_the_stock_agent(cloud: &Cloud) -> Result<()> {
    let ours = firewalled(cloud, Agent::Ferrule).set("DEFAULT", "debug", "true");
    // The oldest agent leaves the removal of a trunk's ports to os-vif, which the lab lacks.
    let neighbour = if is_oldest_neutron() {
        Agent::Ferrule
    } else {
        Agent::Stock
    };
    let [host, stock] = &start_all([ours, firewalled(cloud, neighbour)])?;
    let neutron = cloud.neutron();
    let fields = json!({"security_groups": [open_group(cloud)?]});
    let peer = |kind| stock.plug(&stock.create_port_with(&neutron.network(kind)?, fields.clone())?);
    let peers = [
        peer(NetworkType::Vlan)?,
        peer(NetworkType::Vxlan)?,
        peer(NetworkType::Vlan)?,
    ];
    let parent = &Lane::new(cloud, &peers[0], None)?;
    let first = &Lane::new(cloud, &peers[1], Some(100))?;
    let trunk = &Trunk::new(cloud, host, &[parent, first])?;
    let empty_flows = all_flows(host)?;

    // The agent sees the bridge long before it sees the guest.
    trunk.make_bridge(host)?;
    for peer in &peers {
        neutron.wait_for_status(peer.port(), "ACTIVE")?;
    }
    let guest = &Guest::new(neutron, &trunk.parent)?;
    trunk.add_guest_port(host)?;
    neutron.wait_for_status(&first.port, "ACTIVE")?;
    same("the status without a tap", trunk.status()?, "BUILD")?;
    guest.create_tap(host)?;
    trunk.add_guest_port(host)?;
    trunk.wait_until_wired(host, guest, &[parent, first])?;

    for (peer, lane) in peers.iter().zip([parent, first]) {
        let line = format!("trace {} {} udp/{OPEN}", peer.port().id, lane.port.id);
        crate::operators::says(host, &line, 0, &[&trunk.parent.tap()])?;
    }
    ports_are_kept_apart_and_filtered(cloud, host, guest, [parent, first])?;
    subports_come_and_go(cloud, host, guest, trunk, [parent, first], &peers[2])?;

    // A hard reboot.
    trunk.unplug(host, guest)?;
    wait_for_ends(host, &[])?;
    trunk.wait_for_status("DOWN")?;
    neutron.wait_for_status(&first.port, "DOWN")?;
    let guest = trunk.plug(host)?;
    trunk.wait_until_wired(host, &guest, &[parent, first])?;

    let guest = migrate(cloud, trunk, &guest, [host, stock], [parent, first], false)?;
    wait_for_flows(host, &empty_flows)?;
    let guest = migrate(cloud, trunk, &guest, [stock, host], [parent, first], true)?;

    // Nova waits for the parent to go down and up when libvirt replaces its row.
    let log = Log::from_now(host);
    trunk.add_guest_port(host)?;
    wait_until("the parent to be reported down and then up", || {
        let id = &parent.port.id;
        let mut reports = log.reports().into_iter();
        Ok(reports.any(|(_, down)| down.contains(id)) && reports.any(|(up, _)| up.contains(id)))
    })?;

    // Older releases of os-vif leave the bridge, which must stay for as long as the trunk does.
    guest.unplug()?;
    wait_for_ends(host, &[])?;
    wait_for_flows(host, &empty_flows)?;
    let has_bridge = || Ok::<_, anyhow::Error>(vsctl(host, "list-br")?.contains(&trunk.bridge));
    neutron.update_port(&trunk.parent, json!({"binding:host_id": ""}))?;
    ensure!(has_bridge()?, "the bridge went before its trunk");
    neutron.delete(&format!("trunks/{}", trunk.id))?;
    wait_until("the bridge to be deleted", || Ok(!has_bridge()?))
}

fn ports_are_kept_apart_and_filtered(
    cloud: &Cloud,
    host: &Hypervisor,
    guest: &Guest,
    [parent, first]: [&Lane; 2],
) -> Result<()> {
    let (near, far) = (guest.nic(), first.peer.nic());
    let control = first.outbound()?;
    let (own, peer) = (&first.port, first.peer.port());
    let forged = (own.mac, parent.port.ipv4()?);
    let forged = Frame::udp(forged, (peer.mac, peer.ipv4()?), OPEN, b"forged").tagged(100);
    let stray = first.outbound()?.untagged();
    for frame in [forged, stray.tagged(101), stray] {
        far.never_receives((&near, &frame), (&near, &control))?;
    }

    // The trunk's bridge takes off one tag, and the next must not hide a packet from the rules.
    let hidden = first.outbound()?.untagged().tagged(0).tagged(100);
    far.never_receives((&near, &hidden), (&near, &control))?;

    // The subport gets a further group, which the parent has not.
    let other = OPEN + 1;
    let blocked = |lane: &Lane| {
        let far = lane.peer.nic();
        near.never_receives((&far, &lane.inbound(other)?), (&far, &lane.inbound(OPEN)?))
    };
    blocked(first)?;
    let groups = json!([
        own.json["security_groups"][0],
        group_admitting(cloud, other)?
    ]);
    (cloud.neutron()).update_port(own, json!({"security_groups": groups}))?;
    near.receives(&far, &first.inbound(other)?)?;
    settle(host)?;
    blocked(parent)
}

fn subports_come_and_go(
    cloud: &Cloud,
    host: &Hypervisor,
    guest: &Guest,
    trunk: &Trunk,
    [parent, first]: [&Lane; 2],
    peer: &Guest,
) -> Result<()> {
    // No host has this physical network, and the server gives up a whole call for such a port.
    let neutron = cloud.neutron();
    let unmapped = json!({"provider:physical_network": Physnet::Second.name()});
    let unmapped = neutron.bare_network(NetworkType::Vlan, unmapped)?;
    let unbindable = neutron.create_port(&unmapped, json!({"device_owner": ""}))?;
    let unbindable = subport(&unbindable, Some(300));
    let second = &Lane::new(cloud, peer, Some(4094))?;
    let both = [unbindable.clone(), subport(&second.port, second.vlan)];
    trunk.edit("add", &both)?;
    trunk.wait_for_status("DEGRADED")?;
    second.carries(guest)?;
    trunk.edit("remove", &[unbindable])?;
    trunk.wait_until_wired(host, guest, &[parent, first, second])?;

    trunk.remove(second)?;
    trunk.wait_until_wired(host, guest, &[parent, first])?;
    neutron.wait_for_status(&second.port, "DOWN")?;
    second.is_cut(host, guest, parent)
}

/// Goes through a live migration as Nova does, and returns the guest on the target.
fn migrate(
    cloud: &Cloud,
    trunk: &Trunk,
    guest: &Guest,
    [source, target]: [&Hypervisor; 2],
    [parent, first]: [&Lane; 2],
    to_ferrule: bool,
) -> Result<Guest> {
    let neutron = cloud.neutron();
    let bindings = format!("ports/{}/bindings", trunk.parent.id);
    let set_profile =
        |profile| neutron.update_port(&trunk.parent, json!({"binding:profile": profile}));
    let subport_host =
        || Ok::<_, anyhow::Error>(neutron.port(&first.port.id)?.json["binding:host_id"].take());
    neutron.post(&bindings, json!({"binding": {"host": target.name()}}))?;
    set_profile(json!({"migrating_to": target.name()}))?;
    let log = Log::from_now(target);
    let arrived = trunk.plug(target)?;
    if to_ferrule {
        // The target is ready, and the running guest keeps its traffic.
        for lane in [parent, first] {
            log.wait_for(&[&lane.port.id, "is up"])?;
            lane.carries(guest)?;
        }
        same("the subport's host", subport_host()?, source.name())?;
    } else if !is_oldest_neutron() {
        wait_until("the stock agent to take the subport", || {
            Ok(subport_host()? == target.name())
        })?;
    }

    neutron.activate_binding(&trunk.parent, target.name())?;
    trunk.unplug(source, guest)?;
    neutron.delete(&format!("{bindings}/{}", source.name()))?;
    set_profile(json!({}))?;
    wait_for_ends(source, &[])?;
    wait_until("the subport to be bound to the target", || {
        Ok(subport_host()? == target.name())
    })?;
    trunk.wait_until_wired(target, &arrived, &[parent, first])?;
    Ok(arrived)
}
