//! Ports that iptables cannot see: Octavia's health manager, and the ports of a trunk.

use std::net::UdpSocket;

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Frame, Guest, Hypervisor, Mac, Network, NetworkType, json, wait_until};

use super::scene::{Trickle, bind, hybrid_host, roomy, shell};
use crate::support::{Log, Writes, replace_agent, settle};
use crate::trunks::scene::{Lane, OPEN, Trunk, open_group, without_loss};

const CLOSED: u16 = OPEN + 1;

pub fn flows_filter_them_from_takeover_to_hand_back(cloud: &Cloud) -> Result<()> {
    let (neutron, host) = (cloud.neutron(), &hybrid_host(cloud, Agent::Stock).start()?);
    // As Docker leaves it. The parent of a trunk has a Linux bridge, on the far side of the trunk's.
    host.run(&["iptables", "-P", "FORWARD", "DROP"])?;
    let group = json!([open_group(cloud)?]);
    let network = neutron.network(NetworkType::Vxlan)?;
    let amphora =
        &host.plug(&host.create_port_with(&network, json!({"security_groups": group}))?)?;
    let parent = &Lane::new(cloud, amphora, None)?;
    let subport = &Lane::new(cloud, amphora, Some(100))?;
    let (lanes, trunk) = (
        &[parent, subport],
        Trunk::new(cloud, host, &[parent, subport])?,
    );
    let guest = &trunk.plug(host)?;
    let manager = plug_health_manager(cloud, host, &network, &group)?;
    trunk.wait_until_wired(host, guest, lanes)?;

    let listen = |port| roomy(host.enter(|| Ok(UdpSocket::bind((manager.ipv4()?, port))?))?);
    let heartbeats = |port| Trickle::start(bind(amphora, 0)?, listen(port)?);
    // The stock agent does not filter the port.
    let unfiltered = heartbeats(CLOSED)?;
    wait_until("a heartbeat", || Ok(!unfiltered.arrivals()?.is_empty()))?;
    drop(unfiltered);
    let allowed = heartbeats(OPEN)?;

    host.set("agent", "accept_on_takeover", "stopped_traffic")?;
    without_loss(guest, lanes, || replace_agent(host, Agent::Ferrule))?;
    settle(host)?;
    let forbidden = heartbeats(CLOSED + 1)?;
    for lane in lanes {
        are_filtered(guest, lane)?;
    }

    let (writes, log) = (Writes::from_now(host)?, Log::from_now(host));
    host.kill_agent();
    host.start_agent()?;
    for port in [amphora.port(), &manager, &parent.port, &subport.port] {
        log.wait_for(&[&port.id, "is up"])?;
    }
    let changes = writes.flow_changes();
    ensure!(changes.is_empty(), "a restart wrote {changes:#?}");
    forbidden.ensure_none_arrived()?;

    without_loss(guest, lanes, || replace_agent(host, Agent::Stock))?;
    allowed.ensure_all_arrived()
}

/// As kolla-ansible does it.
fn plug_health_manager(
    cloud: &Cloud,
    host: &Hypervisor,
    network: &Network,
    groups: &serde_json::Value,
) -> Result<lab::Port> {
    let fields = json!({"device_owner": "Octavia:health-mgr", "security_groups": groups});
    let port = host.create_port_with(network, fields)?;
    let (id, mac, address) = (&port.id, port.mac, port.ipv4()?);
    let script = format!(
        "ovs-vsctl add-port br-int o-hm0 -- set Interface o-hm0 type=internal \
             external_ids:iface-status=active external_ids:iface-id={id} \
             'external_ids:attached-mac=\"{mac}\"'
         ip link set o-hm0 address {mac} up
         ip address add {address}/24 dev o-hm0"
    );
    shell(host, &script)?;
    cloud.neutron().wait_for_status(&port, "ACTIVE")?;
    Ok(port)
}

fn are_filtered(guest: &Guest, lane: &Lane) -> Result<()> {
    let (peer, control) = (lane.peer.nic(), lane.inbound(OPEN)?);
    let broadcast = |port| {
        let from = (lane.peer.mac(), lane.peer.port().ipv4()?);
        let to = (Mac::broadcast(), [255; 4].into());
        Ok::<_, anyhow::Error>(Frame::udp(from, to, port, b"for all"))
    };
    guest.nic().receives(&peer, &broadcast(OPEN)?)?;
    for forbidden in [lane.inbound(CLOSED)?, broadcast(CLOSED)?] {
        (guest.nic()).never_receives((&peer, &forbidden), (&peer, &control))?;
    }
    Ok(())
}
