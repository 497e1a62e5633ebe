//! Nova's actions in the order that was recorded from the real one, and the events that it would get.

use anyhow::{Result, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, Mac, NetworkType, Port, Signal, Test, Timeline, json, start_all,
    wait_until,
};

use crate::support::same;

const PLUGGED: &str = "network-vif-plugged";
const UNPLUGGED: &str = "network-vif-unplugged";

pub fn tests() -> Vec<Test> {
    vec![Test::shared(nova_gets_the_events_that_it_waits_for)]
}

fn nova_gets_the_events_that_it_waits_for(cloud: &Cloud) -> Result<()> {
    let (neutron, nova) = (cloud.neutron(), cloud.notifications()?);
    let host = |agent| (cloud.host(agent)).set("securitygroup", "firewall_driver", "openvswitch");
    let [source, target] = start_all([Agent::Ferrule; 2].map(host))?;
    let timeline = Timeline::watch(cloud, &[&source, &target])?;
    let network = neutron.network(NetworkType::Vlan)?;
    let group = neutron.security_group(&[json!({"protocol": "icmp"})])?;
    let peer = source.boot_with(&network, json!({"security_groups": [group]}))?;
    let marker = Guest::new(neutron, &source.allocate_port(&network, &group)?)?;
    let wait_for_events = |port: &Port, wanted: &[&str]| {
        wait_until("Nova's events", || {
            let mut events = nova.names(port);
            events.retain(|name| [PLUGGED, UNPLUGGED].contains(&name.as_str()));
            same("the events", events, wanted).map(|()| true)
        })
    };

    let action = timeline.action("boot", &source);
    let port = source.allocate_port(&network, &group)?;
    let guest = Guest::new(neutron, &port)?;
    source.launch(&guest)?;
    wait_for_events(&port, &[PLUGGED])?;
    peer.ping(&guest)?;
    action.ensure_as_recorded(&port)?;

    let action = timeline.action("hard reboot", &source);
    source.power_off(&guest)?;
    source.del_ovs_port(&port)?;
    source.launch(&guest)?;
    wait_for_events(&port, &[PLUGGED, UNPLUGGED, PLUGGED])?;
    peer.ping(&guest)?;
    action.ensure_as_recorded(&port)?;

    // Nova starts the copy at the first event, which therefore must be the target's.
    let action = timeline.migration("live migration", [&source, &target]);
    target.signal_agent(Signal::SIGSTOP)?;
    let coming = neutron.add_binding(&port, target.name())?;
    target.add_ovs_port(&coming)?;
    neutron.announce_migration(&port, target.name())?;
    wait_for_events(&port, &[PLUGGED, UNPLUGGED, PLUGGED, UNPLUGGED])?;
    // Events come late, and in order. Any that the source has caused is ahead of this one.
    source.launch(&marker)?;
    wait_for_events(marker.port(), &[PLUGGED])?;
    peer.ping(&guest)?;
    same("the status", neutron.status(&port)?, "DOWN")?;
    same("the events before the target's", nova.plugged(&port), 2)?;
    target.signal_agent(Signal::SIGCONT)?;
    wait_until("the target's event", || Ok(nova.plugged(&port) > 2))?;
    ensure!(
        target.ofport(&coming)? == -1,
        "the target has a tap already"
    );

    let moved = Guest::new(neutron, &coming)?;
    moved.create_tap(&target)?;
    moved.nic().send(&rarp(port.mac))?;
    source.power_off(&guest)?;
    neutron.activate_binding(&port, target.name())?;
    source.del_ovs_port(&port)?;
    neutron.delete_binding(&port, source.name())?;
    neutron.wait_for_status(&port, "ACTIVE")?;
    peer.ping(&moved)?;
    action.ensure_as_recorded(&port)
}

/// What QEMU sends as the guest resumes.
fn rarp(mac: Mac) -> Frame {
    let own = mac.as_bytes();
    let request = [&[0, 1, 8, 0, 6, 4, 0, 3], own, &[0; 4], own, &[0; 22]];
    Frame::ethernet(mac, Mac::broadcast(), 0x8035, &request.concat())
}
