//! `ferrule capture`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Frame, Hypervisor, NetworkType, Nic, json, start_all, wait_until};

use super::{comes_to_say, says};
use crate::support::{add_port_line, same, vsctl};
use crate::trunks::scene::{Lane, OPEN, Trunk, open_group};

/// Has `from` send `frames` in turn until `ferrule capture` has two packets, and returns what tcpdump
/// reads from the pcap. That goes to standard output, unless `words` end in `-w`.
fn captured(
    cloud: &Cloud,
    host: &Hypervisor,
    words: &str,
    from: &Nic,
    frames: &[Frame],
) -> Result<String> {
    let file = cloud.logs().join(format!("{}.pcap", fastrand::u64(..)));
    let mut command = host.command(env!("CARGO_BIN_EXE_ferrule"));
    command
        .args(["capture", "-c", "2", "--config-file"])
        .arg(host.config_file());
    command.args(words.split(' ')).stderr(Stdio::piped());
    match words.ends_with("-w") {
        true => command.arg(&file),
        false => command.stdout(File::create(&file)?),
    };
    let mut child = command.spawn()?;
    let ended = wait_until(&format!("`ferrule capture {words}` to end"), || {
        frames.iter().try_for_each(|frame| from.send(frame))?;
        Ok(child.try_wait()?.is_some())
    });
    child.kill()?;
    let output = child.wait_with_output()?;
    ended?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    ensure!(!words.ends_with("-w") || fs::metadata(&file)?.mode() & 0o077 == 0);
    let text = Command::new("tcpdump")
        .args(["-n", "-e", "-q", "-r", "-"])
        .stdin(File::open(&file)?)
        .output()?;
    Ok(String::from_utf8(text.stdout)?)
}

#[track_caller]
fn both_have(text: &str, phrase: &str) -> Result<()> {
    same(
        text,
        text.lines().filter(|it| it.contains(phrase)).count(),
        2,
    )
}

pub fn a_capture_has_the_ports_packets_under_both_firewalls(cloud: &Cloud) -> Result<()> {
    let host =
        |driver| (cloud.host(Agent::Ferrule)).set("securitygroup", "firewall_driver", driver);
    let [native, hybrid] = start_all([host("openvswitch"), host("iptables_hybrid")])?;
    let (neutron, group) = (cloud.neutron(), open_group(cloud)?);
    let network = neutron.network(NetworkType::Vlan)?;
    let fields = || json!({"name": "web", "security_groups": [group]});
    let guests = [
        native.boot_with(&network, fields())?,
        hybrid.boot_with(&network, fields())?,
    ];
    for (host, guest, other, output) in [
        (&native, &guests[0], &guests[1], ""),
        (&hybrid, &guests[1], &guests[0], " -w"),
    ] {
        // The filters drop a forged source, so only the tap shows it.
        let (from, to) = (
            (guest.mac(), [192, 0, 2, 77].into()),
            (other.mac(), other.port().ipv4()?),
        );
        let frames = [9, 9, OPEN].map(|port| Frame::udp(from, to, port, b"capture"));
        let words = format!("web udp dst port {OPEN}{output}");
        let text = captured(cloud, host, &words, &guest.nic(), &frames)?;
        both_have(&text, "192.0.2.77")?;
        both_have(&text, &format!("{}.{OPEN}", to.1))?;
    }
    // As an option, this would print tcpdump's version and succeed.
    let mut command = native.command(env!("CARGO_BIN_EXE_ferrule"));
    command
        .args(["capture", "--config-file"])
        .arg(native.config_file());
    let output = command.args(["web", "--", "--version"]).output()?;
    let error = String::from_utf8(output.stderr)?;
    ensure!(
        !output.status.success() && error.contains("syntax error"),
        "{error}"
    );

    let peer = &guests[0];
    let lanes = [None, Some(101), Some(102)].map(|vlan| Lane::new(cloud, peer, vlan));
    let [parent, first, second] = lanes;
    let (parent, first, second) = (parent?, first?, second?);
    let trunk = Trunk::new(cloud, &native, &[&parent, &first, &second])?;
    let guest = trunk.plug(&native)?;
    trunk.wait_for_status("ACTIVE")?;
    let frames = [parent.outbound()?, second.outbound()?, first.outbound()?];
    let words = format!("{} udp or arp", first.port.id);
    both_have(
        &captured(cloud, &native, &words, &guest.nic(), &frames)?,
        "vlan 101",
    )?;
    let frames = [second.inbound(OPEN)?, first.inbound(OPEN)?];
    both_have(
        &captured(cloud, &native, &words, &peer.nic(), &frames)?,
        "vlan 101",
    )?;
    let words = format!("{} udp", parent.port.id);
    let text = captured(cloud, &native, &words, &guest.nic(), &[parent.outbound()?])?;
    both_have(&text, &parent.port.ipv4()?.to_string())?;

    // Plugged as the L3 and DHCP agents do it, which take many seconds to start.
    let router = model::Uuid::new_v4();
    for (owner, device, namespace) in [
        (
            "network:router_ha_interface",
            router.to_string(),
            format!("qrouter-{router}"),
        ),
        (
            "network:dhcp",
            "dhcp-here".into(),
            format!("qdhcp-{}", network.id),
        ),
    ] {
        let port = native.create_port_with(
            &network,
            json!({"device_owner": owner, "device_id": device}),
        )?;
        let name = port.ovs_name();
        vsctl(&native, &format!("{} type=internal", add_port_line(&port)))?;
        native.run(&["ip", "netns", "add", &namespace])?;
        native.run(&["ip", "link", "set", &name, "netns", &namespace])?;
        native.run(&["ip", "-n", &namespace, "link", "set", &name, "up"])?;
        comes_to_say(&native, &format!("explain {}", port.id), 0, &[])?;
        let frame = Frame::arp_request(peer.mac(), (peer.mac(), peer.port().ipv4()?), port.ipv4()?);
        let text = captured(
            cloud,
            &native,
            &format!("{} arp dst host {}", port.id, port.ipv4()?),
            &peer.nic(),
            &[frame],
        )?;
        both_have(&text, &format!("who-has {}", port.ipv4()?))?;
    }

    let port = native.create_port(&network)?;
    vsctl(
        &native,
        &format!("{} type=dpdkvhostuserclient", add_port_line(&port)),
    )?;
    comes_to_say(
        &native,
        &format!("capture {}", port.id),
        1,
        &["ovs-tcpdump -i"],
    )?;
    says(
        &native,
        "capture nothing",
        1,
        &["no port on this host fits"],
    )
    .map(drop)
}
