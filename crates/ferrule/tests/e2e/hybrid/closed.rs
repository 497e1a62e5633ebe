//! Whatever goes wrong, no port runs unfiltered.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Frame, json};

use super::scene::{MEMBERS_PORT, PUBLIC_PORT, Scene, Trickle, datagram, hybrid_host, shell};

pub fn ports_that_iptables_would_not_see_stay_closed(cloud: &Cloud) -> Result<()> {
    let (neutron, host) = (cloud.neutron(), hybrid_host(cloud, Agent::Ferrule).start()?);
    let scene = Scene::new(cloud, &host)?;
    let unfiltered = || host.boot_with(&scene.network, json!({"port_security_enabled": false}));
    let (open, witness) = (unfiltered()?, unfiltered()?);
    let (server, control) = (&scene.server, datagram(&open, &witness, PUBLIC_PORT)?);

    let forged = Frame::udp(
        (server.mac(), [192, 0, 2, 99].into()),
        (witness.mac(), witness.port().ipv4()?),
        9,
        b"forged",
    );
    witness
        .nic()
        .never_receives((&server.nic(), &forged.tagged(0)), (&open.nic(), &control))?;

    host.run(&["sysctl", "-w", "net.bridge.bridge-nf-call-ip6tables=0"])?;
    neutron.wait_for_status(server.port(), "DOWN")?;
    host.wait_for_log("net.bridge.bridge-nf-call-ip6tables is off")?;
    host.terminate_agent()?;
    host.run(&["sysctl", "-w", "net.bridge.bridge-nf-call-iptables=0"])?;
    let inbound = Trickle::to_port(&open, server, PUBLIC_PORT)?;
    host.start_agent()?;
    host.wait_for_log(
        "its security groups would have no effect, since net.bridge.bridge-nf-call-iptables is off",
    )?;
    witness.nic().never_receives(
        (&server.nic(), &datagram(server, &witness, 9)?),
        (&open.nic(), &control),
    )?;
    inbound.ensure_none_arrived()?;

    shell(
        &host,
        "sysctl -w net.bridge.bridge-nf-call-iptables=1 net.bridge.bridge-nf-call-ip6tables=1",
    )?;
    neutron.wait_for_status(server.port(), "ACTIVE")?;
    scene.ensure_enforced()
}

pub fn a_failed_write_closes_only_the_ports_concerned(cloud: &Cloud) -> Result<()> {
    let (neutron, host) = (cloud.neutron(), hybrid_host(cloud, Agent::Ferrule).start()?);
    let scene = Scene::new(cloud, &host)?;
    let stream = lab::Stream::start(&scene.member, &scene.server)?;

    // The name of the set that the outsider's new group needs is taken.
    let remote = neutron.security_group(&[])?;
    let set = format!("NIPv4{remote:.24}");
    host.run(&["ipset", "create", &set, "hash:ip"])?;
    let doomed =
        neutron.security_group(&[json!({"direction": "ingress", "remote_group_id": remote})])?;
    neutron.update_port(scene.outsider.port(), json!({"security_groups": [doomed]}))?;
    neutron.wait_for_status(scene.outsider.port(), "DOWN")?;
    host.wait_for_log(&format!("that it needs: cannot fill IP set {set}"))?;

    // A write that fails because someone emptied a chain of ours closes nothing.
    shell(&host, "iptables -F neutron-openvswi-INPUT")?;
    scene.outsider.unplug()?;
    let late = host.boot_with(&scene.network, json!({"security_groups": [scene.group]}))?;
    scene
        .server
        .nic()
        .receives(&late.nic(), &scene.datagram(&late, MEMBERS_PORT)?)?;
    let input = host.run(&["iptables", "-S", "neutron-openvswi-INPUT"])?;
    ensure!(
        input.contains(&scene.server.port().tap()),
        "the chain was not repaired: {input}"
    );

    stream.finish()?.ensure_no_loss()?;

    // After a flush no write fails, yet a new port must not open until its rules are reached.
    // The ports that the flush left unguarded are closed until then too.
    shell(&host, "iptables -F FORWARD")?;
    let _last = host.boot(&scene.network)?;
    let forward = host.run(&["iptables", "-S", "FORWARD"])?;
    ensure!(
        forward.contains("-j neutron-openvswi-FORWARD"),
        "the jump was not restored: {forward}"
    );
    let (member, allowed) = (
        scene.member.nic(),
        scene.datagram(&scene.member, MEMBERS_PORT)?,
    );
    scene.server.nic().receives(&member, &allowed).map(drop)
}
