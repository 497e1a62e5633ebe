//! A vhost-user port on the DPDK build of Open vSwitch.

use anyhow::Result;
use lab::{Agent, Cloud, Frame, Guest, NetworkType, Stream, Test, VhostUserGuest, json};

use super::flood::Rate;
use super::support::{Policy, wait_for_limits, wait_for_mark, with_qos};
use crate::firewall::support::{add_rules, delete_rules, port_rule};
use crate::support::{Log, STRANGER, Writes, same, settle, vsctl};

const OPEN: u16 = 20_000;
const REVOCABLE: u16 = 7000;

pub fn tests() -> Vec<Test> {
    // The switches poll, and a rate is measured.
    Vec::from(["openvswitch", "iptables_hybrid"].map(|firewall| {
        Test::exclusive(move |cloud: &Cloud| is_filtered_and_limited(cloud, firewall)).named(
            format!("qos::dpdk::a_vhost_user_port_is_filtered_and_limited::{firewall}"),
        )
    }))
}

fn datagram(from: &Guest, to: &Guest, port: u16) -> Result<Frame> {
    let end = |guest: &Guest| anyhow::Ok((guest.mac(), guest.port().ipv4()?));
    Ok(Frame::udp(
        end(from)?,
        end(to)?,
        port,
        format!("to {port}").as_bytes(),
    ))
}

fn is_filtered_and_limited(cloud: &Cloud, firewall: &str) -> Result<()> {
    let (neutron, sockets) = (cloud.neutron(), tempfile::tempdir()?);
    let host = with_qos(cloud, Agent::Ferrule)
        .set("securitygroup", "firewall_driver", firewall)
        .set(
            "ovs",
            "vhostuser_socket_dir",
            &sockets.path().to_string_lossy(),
        )
        .build()?;
    host.switch().restart_with_dpdk()?;
    host.start_agent()?;
    let [other] = cloud.hosts([Agent::Ferrule])?;
    let network = neutron.network(NetworkType::Vxlan)?;
    let peer = &other.boot(&network)?;
    let rules = [
        json!({"protocol": "icmp"}),
        port_rule("ingress", "udp", OPEN, u16::MAX),
    ];
    let group = neutron.security_group(&rules)?;
    let revocable = [port_rule("ingress", "udp", REVOCABLE, REVOCABLE)];
    let revocable = add_rules(neutron, &group, &revocable)?;
    let port = host.create_port_with(&network, json!({"security_groups": [group]}))?;
    let plugged = VhostUserGuest::plug(&host, &port)?;
    let (guest, name) = (&plugged.guest, &plugged.name);
    neutron.wait_for_status(&port, "ACTIVE")?;
    guest.ping(peer)?;

    let (here, there) = (&guest.nic(), &peer.nic());
    let is_kept_out = |port| {
        let (forbidden, control) = (datagram(peer, guest, port)?, datagram(peer, guest, OPEN)?);
        here.never_receives((there, &forbidden), (there, &control))
    };
    here.receives(there, &datagram(peer, guest, REVOCABLE)?)?;
    is_kept_out(REVOCABLE + 1)?;
    let (to_peer, honest) = (
        (peer.mac(), peer.port().ipv4()?),
        datagram(guest, peer, OPEN)?,
    );
    for source in [(STRANGER, port.ipv4()?), (port.mac, [10, 255, 0, 1].into())] {
        let forged = Frame::udp(source, to_peer, OPEN, b"forged");
        there.never_receives((here, &forged), (here, &honest))?;
    }
    delete_rules(neutron, &revocable)?;
    lab::wait_until("the rule to go", || is_kept_out(REVOCABLE).map(|()| true))?;

    let policy = Policy::new(cloud)?;
    policy.limit("egress", 2000, 200)?;
    policy.limit("ingress", 1000, 200)?;
    policy.add("dscp_marking", json!({"dscp_mark": 26}))?;
    neutron.update_port(&port, policy.field())?;
    let limits = [
        format!("{name},2000,200"),
        format!("{name}: egress-policer cbs=25000 cir=125000 id={name}"),
    ];
    wait_for_limits(&host, &limits)?;
    wait_for_mark(guest, peer, peer.ip()?, 26)?;
    settle(&host)?;
    let (out, back) = (Rate::kilobits(2000, 200), Rate::kilobits(1000, 200));
    out.is_kept("egress by policing", guest, peer)?;
    back.is_kept("ingress by policer", peer, guest)?;
    neutron.update_port(&port, json!({"qos_policy_id": null}))?;
    wait_for_limits(&host, &[])?;
    out.is_exceeded("a port without a policy", guest, peer)?;

    let (stream, writes) = (Stream::start(peer, guest)?, Writes::from_now(&host)?);
    let log = Log::from_now(&host);
    host.kill_agent();
    host.start_agent()?;
    log.wait_for(&[&port.id, "is up"])?;
    stream.finish()?.ensure_no_loss()?;
    same("what a restart wrote", writes.flow_changes(), [""; 0])?;

    host.switch().restart_vswitchd()?;
    guest.ping(peer)?;
    is_kept_out(REVOCABLE)?;

    plugged.power_off()?;
    vsctl(&host, &format!("del-port {name}"))?;
    neutron.wait_for_status(&port, "DOWN")
}
