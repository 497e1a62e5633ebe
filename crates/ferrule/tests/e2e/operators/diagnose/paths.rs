//! The causes that only probes find: on either host's uplink, or in the fabric between.

use anyhow::{Result, ensure};
use lab::{Cloud, NetworkType, Physnet, json, start_all, wait_until};

use super::*;
use crate::operators::says;
use crate::support::{all_flows, same, vsctl};

const PROBE_TYPE: u16 = 0xfe22;

/// Has nftables drop what a host sends by a device or, without a host, what the fabric takes from it.
struct Loss<'a>(Option<&'a Hypervisor>, String);

impl<'a> Loss<'a> {
    fn plant(host: Option<&'a Hypervisor>, device: &str, frames: &str) -> Result<Self> {
        let loss = Self(host, format!("netdev loss-{device}"));
        let hook = if host.is_some() { "egress" } else { "ingress" };
        let chain =
            format!("type filter hook {hook} device \"{device}\" priority 0; {frames} drop;");
        loss.nft(&format!("table {} {{ chain loss {{ {chain} }}; }}", loss.1))?;
        Ok(loss)
    }

    fn nft(&self, script: &str) -> Result<()> {
        let mut nft = self
            .0
            .map_or_else(|| Command::new("nft"), |host| host.command("nft"));
        let output = nft.arg(script).output()?;
        ensure!(
            output.status.success(),
            "{script}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }
}

impl Drop for Loss<'_> {
    fn drop(&mut self) {
        _ = self.nft(&format!("delete table {}", self.1));
    }
}

pub fn each_cause_on_a_tunnels_path_is_found(cloud: &Cloud) -> Result<()> {
    on_three_hosts(cloud, NetworkType::Vxlan, |near, far| {
        let tunnels = "udp dport 4789";
        for host in [near.host, far.host] {
            let _loss = Loss::plant(Some(host), "underlay", tunnels)?;
            same(
                "between",
                &is_cut(near, far, "tunnel_unreachable", host)?["between"],
                &json!(null),
            )?;
        }
        let (cable, to_far) = (
            near.host.underlay_wire(),
            format!("ip daddr {}", far.host.local_ip()),
        );
        let loss = Loss::plant(None, cable.name(), &format!("{to_far} {tunnels}"))?;
        is_between(
            &is_cut(near, far, "tunnel_unreachable", near.host)?,
            near,
            far,
        )?;
        keep_page(cloud, near, far.id())?;
        let _pinging = Background::ping(&far.guest, &[&near.guest.ip()?.to_string()])?;
        wait_until("a silent tunnel", || {
            Ok(json_of(far.host, "status", 0)?["health"]["silent_tunnels"]
                .as_array()
                .is_some_and(|it| it.contains(&json!(near.host.local_ip()))))
        })?;
        drop(loss);
        underlay_mtu(near, far, "underlay", (cable.name(), &to_far))?;
        uplink_down(near, far, "underlay")
    })
}

pub fn each_cause_on_a_vlans_path_is_found(cloud: &Cloud) -> Result<()> {
    on_three_hosts(cloud, NetworkType::Vlan, |near, far| {
        let network = cloud
            .neutron()
            .show("network", &near.guest.port().network_id)?;
        let vlan = format!("vlan id {}", network["provider:segmentation_id"]);
        let loss = Loss::plant(Some(near.host), "physnet1", "ether type vlan")?;
        same(
            "between",
            &is_cut(near, far, "vlan_not_carried", near.host)?["between"],
            &json!(null),
        )?;
        drop(loss);
        for host in [near.host, far.host] {
            vsctl(host, "set Port physnet1 trunks=4094")?;
            mentions(&is_cut(near, far, "vlan_not_carried", host)?, "trunks")?;
            vsctl(host, "clear Port physnet1 trunks")?;
        }
        let (cable, to_far) = (
            near.host.provider_wire(Physnet::First),
            format!("ether daddr {}", far.guest.mac()),
        );
        let loss = Loss::plant(None, cable.name(), &format!("{to_far} {vlan}"))?;
        is_between(
            &is_cut(near, far, "vlan_not_carried", near.host)?,
            near,
            far,
        )?;
        drop(loss);
        underlay_mtu(near, far, "physnet1", (cable.name(), &to_far))?;
        uplink_down(near, far, "physnet1")?;
        vsctl(far.host, "del-port physnet1")?;
        mentions(
            &is_cut(near, far, "uplink_down", far.host)?,
            "has no uplink",
        )?;
        says(
            far.host,
            "status",
            0,
            &["PROBLEM", "br-phys1 has no uplink"],
        )?;
        says(
            far.host,
            &format!("trace {} {} icmp", far.id(), near.id()),
            3,
            &["has no uplink"],
        )?;
        far.host.wait_for_log("br-phys1 has no uplink")
    })
}

/// The third host's guest is the witness. No guest may get a probe, even one without port security.
fn on_three_hosts(
    cloud: &Cloud,
    kind: NetworkType,
    plant: impl FnOnce(&End, &End) -> Result<()>,
) -> Result<()> {
    let responding = host(cloud, NATIVE).set("agent", "arp_responder", "true");
    let hosts = start_all([responding, host(cloud, "noop"), host(cloud, HYBRID)])?;
    let (network, group) = (cloud.neutron().network(kind)?, open_group(cloud)?);
    let near = End::boot(&hosts[0], &network, &group)?;
    let open = |host| {
        Ok::<_, anyhow::Error>(End {
            host,
            guest: host.boot_with(&network, json!({"port_security_enabled": false}))?,
        })
    };
    let (far, witness) = (open(&hosts[1])?, open(&hosts[2])?);
    let captures = [&near, &far, &witness].map(|end| end.guest.nic().capture());
    for (from, to) in [(&near, &witness), (&far, &witness), (&far, &near)] {
        from.guest.ping(&to.guest)?;
    }
    let leftovers = || {
        let meters = |host: &Hypervisor| {
            host.switch()
                .ofctl(&["-OOpenFlow13", "dump-meters", "br-int"])
        };
        let temporary = |host: &Hypervisor| {
            Ok::<_, anyhow::Error>(host.flows("br-int")?.contains("cookie=0xfe220a"))
        };
        Ok::<_, anyhow::Error>((
            all_flows(far.host)?,
            meters(far.host)?,
            temporary(near.host)? || temporary(far.host)?,
        ))
    };
    let before = leftovers()?;
    mentions(
        &passes(&near, &far)?,
        &format!(
            "probes of up to {} bytes",
            cloud.neutron().show("network", &network.id)?["mtu"]
        ),
    )?;
    same("what the probes leave", leftovers()?, before)?;
    plant(&near, &far)?;
    for capture in captures {
        let mut capture = capture?;
        let frames = capture.frames()?;
        ensure!(!frames.is_empty(), "a guest has heard nothing at all");
        ensure!(
            frames.iter().all(|it| it.ethertype() != Some(PROBE_TYPE)),
            "a guest got a probe"
        );
    }
    Ok(())
}

fn is_between(report: &Value, near: &End, far: &End) -> Result<()> {
    same(
        "between",
        &report["between"],
        &json!([near.host.name(), far.host.name()]),
    )?;
    mentions(report, "lies in the fabric")
}

/// `fabric` is the near host's cable, and what matches its frames for the far one.
fn underlay_mtu(near: &End, far: &End, device: &str, fabric: (&str, &str)) -> Result<()> {
    let loses_large_pings = || {
        near.guest.ping(&far.guest)?;
        let large = [
            "ping",
            "-nq",
            "-c1",
            "-w1",
            "-Mdo",
            "-s1420",
            &far.guest.ip()?.to_string(),
        ];
        ensure!(near.guest.run(&large).is_err(), "a large ping passes");
        Ok(())
    };
    for host in [near.host, far.host] {
        host.run(&["ip", "link", "set", device, "mtu", "1400"])?;
        wait_for_problem(host, Some("underlay_mtu"))?;
        loses_large_pings()?;
        mentions(&fails(near, far.id(), "underlay_mtu", host)?, "is 1400")?;
        host.run(&["ip", "link", "set", device, "mtu", "1600"])?;
        wait_for_problem(host, None)?;
    }
    let _loss = Loss::plant(None, fabric.0, &format!("{} meta length gt 1400", fabric.1))?;
    loses_large_pings()?;
    is_between(
        &fails(near, far.id(), "underlay_mtu", near.host)?,
        near,
        far,
    )
}

fn uplink_down(near: &End, far: &End, device: &str) -> Result<()> {
    for host in [near.host, far.host] {
        host.run(&["ip", "link", "set", device, "down"])?;
        wait_for_problem(host, Some("uplink_down"))?;
        mentions(&is_cut(near, far, "uplink_down", host)?, device)?;
        host.run(&["ip", "link", "set", device, "up"])?;
        wait_for_problem(host, None)?;
    }
    passes(near, far).map(drop)
}
