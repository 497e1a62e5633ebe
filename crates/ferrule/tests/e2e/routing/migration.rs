//! Routed traffic during a live migration.

use anyhow::{Context, Result};
use lab::{MovableGuest, Stream, resolve_underlay, wait_for};

use super::scene::{FLAT, HYBRID, NATIVE, STOCK, Scene, VLAN, VXLAN};
use crate::support::live_tag;

/// By the routers of the source, of the target and of a third host with the stock agent.
pub fn routed_traffic_follows_a_migrating_guest(scene: &Scene) -> Result<()> {
    let neutron = scene.cloud.neutron();
    resolve_underlay(&scene.hosts.each_ref())?;
    for (network, [source, target]) in [(VXLAN, [NATIVE, HYBRID]), (VLAN, [HYBRID, NATIVE])] {
        let [source, target] = [source, target].map(|it| &scene.hosts[it]);
        let groups = &scene.guests[NATIVE][network].port().json["security_groups"];
        let fields = lab::json!({"security_groups": groups});
        let port = source.create_port_with(&scene.networks[network].network, fields)?;
        let guest = MovableGuest::new(neutron, &port)?;
        guest.boot(neutron, source)?;
        let without_loss = |action: &dyn Fn() -> Result<()>| {
            let mut streams = Vec::new();
            for host in [NATIVE, HYBRID, STOCK] {
                let peer = &scene.guests[host][FLAT];
                let way = |direction| format!("{direction} host {host}, on network {network}");
                streams.push((
                    Stream::start(peer, &guest).context(way("from"))?,
                    way("from"),
                ));
                streams.push((Stream::start(&guest, peer).context(way("to"))?, way("to")));
            }
            action()?;
            (streams.into_iter())
                .try_for_each(|(stream, way)| stream.finish()?.ensure_no_loss().context(way))
        };

        let coming = neutron.add_binding(&port, target.name())?;
        guest.add_tap(target, &coming)?;
        target.add_ovs_port(&coming)?;
        wait_for("the target's tag", || Ok(live_tag(target, &coming).ok()))?;
        without_loss(&|| neutron.announce_migration(&port, target.name()))
            .context("before the pause")?;
        guest.pause_on(source)?;
        guest.resume_on(target)?;
        guest.nic().send(&guest.rarp())?;
        without_loss(&|| {
            neutron.activate_binding(&port, target.name())?;
            neutron.wait_for_status(&port, "ACTIVE")
        })
        .context("after the resume")?;

        source.del_ovs_port(&port)?;
        target.del_ovs_port(&coming)?;
        neutron.delete(&format!("ports/{}", port.id))?;
    }
    Ok(())
}
