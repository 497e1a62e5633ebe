//! Where iptables needs more than a rule's own matches to mean what the API says.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Frame, Hypervisor, Mac, json, wait_until};

use super::revoking;
use super::scene::{MEMBERS_PORT, PUBLIC_PORT, Scene, hybrid_host, with_protocol};

const FOREIGN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const DHCP_CLIENT: u16 = 68;
const IGMP: u8 = 2;
/// MLD's reports and "done", and a router solicitation.
const LINK_MESSAGES: [u8; 4] = [131, 132, 143, 133];

type Step = fn(&Cloud, &Hypervisor, &Scene) -> Result<()>;

/// The steps share a host, and each leaves the scene fit for the next even if it fails.
pub fn only_what_the_policy_allows_passes(cloud: &Cloud) -> Result<()> {
    let host = hybrid_host(cloud, Agent::Ferrule).start()?;
    let scene = Scene::new(cloud, &host)?;
    let steps: [(&str, Step); 7] = [
        ("DHCP", no_guest_answers_dhcp),
        ("multicast", multicast_needs_a_rule_but_for_membership),
        ("reopening", revoking::the_other_end_can_reopen),
        ("TCP", revoking::tcp_stays_cut_until_allowed),
        ("catching up", revoking::the_command_and_a_start_catch_up),
        ("a new port", revoking::a_new_port_has_no_connections),
        ("a /0 pair", a_pair_of_any_address_counts_by_its_mac),
    ];
    let failures = Vec::from_iter(steps.into_iter().filter_map(|(name, step)| {
        let error = step(cloud, &host, &scene).err()?;
        Some(format!("{name}: {error:#}"))
    }));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn no_guest_answers_dhcp(cloud: &Cloud, host: &Hypervisor, scene: &Scene) -> Result<()> {
    scene.admit(cloud, host, "udp", Some(DHCP_CLIENT))?;
    let (sender, nic) = (&scene.outsider, scene.outsider.nic());
    let answer = scene.datagram(sender, DHCP_CLIENT)?;
    let control = scene.datagram(sender, PUBLIC_PORT)?;
    (scene.server.nic()).never_receives((&nic, &answer), (&nic, &control))
}

fn multicast_needs_a_rule_but_for_membership(
    _: &Cloud,
    host: &Hypervisor,
    scene: &Scene,
) -> Result<()> {
    let sender = host.boot_with(&scene.network, json!({"port_security_enabled": false}))?;
    let (from, nic) = ((sender.mac(), sender.port().ipv4()?), sender.nic());
    let everyone = (Mac::broadcast(), Ipv4Addr::BROADCAST);
    let all_hosts = (Mac::new(1, 0, 0x5e, 0, 0, 1), Ipv4Addr::new(224, 0, 0, 1));
    let itself = (scene.server.mac(), scene.server.port().ipv4()?);
    let receiver = scene.server.nic();

    let control = Frame::udp(from, everyone, PUBLIC_PORT, b"allowed");
    let membership = |to| {
        let mut frame = with_protocol(&Frame::udp(from, to, 0, b""), IGMP);
        // A general query, with its checksum.
        frame.0[34..].copy_from_slice(&[0x11, 0x64, 0xee, 0x9b, 0, 0, 0, 0]);
        frame
    };
    let mut forbidden = vec![membership(itself)];
    for to in [everyone, all_hosts, (everyone.0, itself.1)] {
        let frame = Frame::udp(from, to, 9, b"forbidden");
        let mut service_tagged = frame.tagged(0).tagged(0);
        service_tagged.0[12..14].copy_from_slice(&[0x88, 0xa8]);
        forbidden.extend([
            frame.tagged(0),
            frame.tagged(0).tagged(0),
            service_tagged,
            frame,
        ]);
    }
    for frame in &forbidden {
        receiver.never_receives((&nic, frame), (&nic, &control))?;
    }

    receiver.receives(&nic, &membership(all_hosts))?;
    let source = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 9);
    for kind in LINK_MESSAGES {
        let mut message = Frame::neighbour_advertisement((from.0, source), source);
        message.0[54] = kind;
        receiver.receives(&nic, &message)?;
    }
    Ok(())
}

/// Leaves the outsider able to send only to the group's members.
pub fn a_pair_of_any_address_counts_by_its_mac(
    cloud: &Cloud,
    host: &Hypervisor,
    scene: &Scene,
) -> Result<()> {
    let (neutron, server, member) = (cloud.neutron(), &scene.server, &scene.member);
    let pairs = json!({"allowed_address_pairs": [{"ip_address": "0.0.0.0/0"}]});
    neutron.update_port(member.port(), pairs)?;
    let (far, near) = (
        (member.mac(), FOREIGN),
        (server.mac(), server.port().ipv4()?),
    );
    let routed = |from, to, port| Frame::udp(from, to, port, b"routed");
    (server.nic()).receives(&member.nic(), &routed(far, near, MEMBERS_PORT))?;
    member
        .nic()
        .receives(&server.nic(), &routed(near, far, MEMBERS_PORT))?;
    scene.ensure_enforced()?;

    let confined = neutron.security_group(&[])?;
    let defaults = neutron.get(&format!(
        "security-group-rules?security_group_id={confined}"
    ))?;
    for rule in defaults["security_group_rules"]
        .as_array()
        .into_iter()
        .flatten()
    {
        let id = rule["id"].as_str().unwrap_or_default();
        neutron.delete(&format!("security-group-rules/{id}"))?;
    }
    let rule = json!({"security_group_id": confined, "direction": "egress", "remote_group_id": scene.group});
    neutron.create("security_group_rule", rule)?;
    neutron.update_port(
        scene.outsider.port(),
        json!({"security_groups": [confined]}),
    )?;
    let chain = format!("-j neutron-openvswi-E{:.10}", confined.replace('-', ""));
    wait_until("the new group", || {
        Ok(host.run(&["iptables-save"])?.contains(&chain))
    })?;

    let (nic, own) = (
        scene.outsider.nic(),
        (scene.outsider.mac(), scene.outsider.port().ipv4()?),
    );
    member
        .nic()
        .receives(&nic, &routed(own, far, PUBLIC_PORT))?;
    nic.receives(&member.nic(), &routed(far, own, PUBLIC_PORT))?;
    let elsewhere = routed(own, (server.mac(), FOREIGN), PUBLIC_PORT);
    (server.nic()).never_receives((&nic, &elsewhere), (&nic, &routed(own, near, PUBLIC_PORT)))
}
