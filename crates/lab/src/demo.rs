//! The demo: two hypervisors, two networks, and guests that reach only their own.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::cloud::Cloud;
use crate::fabric::{MTU, UNDERLAY};
use crate::frame::Frame;
use crate::guest::Guest;
use crate::host_builder::start_all;
use crate::hypervisor::{Agent, Hypervisor};
use crate::isolation::RunningLab;
use crate::neutron::{ENDPOINT, Network, NetworkType, text};
use crate::nova::{Compute, Nova};
use crate::wait::wait_until;

/// Holds a file for each guest and host, with the words that enter it from the controller.
const DOORS: &str = "/run/lab/doors";

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Beside them, if the demo has Nova.
const HAS_NOVA: &str = "nova";

/// The demo's cloud, which stays up until this is dropped.
pub struct Demo {
    guests: Vec<(String, Guest)>,
    computes: Vec<Compute>,
    hosts: [Hypervisor; 2],
    _cloud: Cloud,
}

impl Demo {
    /// Builds the cloud and checks it, printing each step. See [`Cloud::start`].
    pub fn run(name: &str, agent: Agent, nova: bool, ferrule: &Path) -> Result<Self> {
        let start = Instant::now();
        let step = |text: &str| println!("[{:5.1} s] {text}", start.elapsed().as_secs_f32());
        let cloud = Cloud::start(name, ferrule)?;
        step("The stock Neutron server is up");
        let host = || (cloud.host(agent)).set("securitygroup", "firewall_driver", "openvswitch");
        let hosts = start_all([host(), host()])?;
        for host in &hosts {
            step(&format!(
                "Hypervisor {} is alive, with the {agent:?} agent",
                host.name()
            ));
        }

        // Both networks use one address range, so only the switches keep them apart.
        let (mut guests, mut networks) = (Vec::new(), Vec::new());
        for (kind, base) in [(NetworkType::Vlan, 10), (NetworkType::Vxlan, 20)] {
            let network = cloud
                .neutron()
                .bare_network(kind, json!({"name": kind.name()}))?;
            cloud.neutron().subnet(&network, "10.0.0.0/24", json!({}))?;
            let segment = network
                .segmentation_id
                .context("the network has no segment")?;
            step(&format!(
                "Created network {} (segment {segment})",
                kind.name()
            ));
            for (number, host) in (1..).zip(&hosts) {
                let name = format!("{}{number}", kind.name());
                let ip = format!("10.0.0.{}", base + number);
                let fields = json!({"name": name, "fixed_ips": [{"ip_address": ip}]});
                let guest = host.boot_with(&network, fields)?;
                step(&format!("Guest {name} ({ip}) is ACTIVE on {}", host.name()));
                guests.push((name, guest));
            }
            networks.push(network);
        }

        for (from, to) in [(0, 1), (2, 3)] {
            guests[from].1.ping(&guests[to].1)?;
            step(&format!(
                "{} pings {} on the other host",
                guests[from].0, guests[to].0
            ));
        }
        for (stranger, to, neighbour) in [(0, 3, 2), (2, 0, 1)] {
            ensure_apart(&guests[stranger].1, &guests[to].1, &guests[neighbour].1)?;
            let (stranger, to) = (&guests[stranger].0, &guests[to].0);
            step(&format!(
                "{stranger} cannot reach {to}, by ping or by broadcast"
            ));
        }
        let computes = match nova {
            true => show_nova(&cloud, &hosts, &networks, &guests[2].1, step)?,
            false => Vec::new(),
        };
        if agent == Agent::Ferrule {
            for host in &hosts {
                install_command(host, &cloud.controller.ferrule)?;
            }
            break_and_diagnose(&hosts, [&guests[2], &guests[3]], step)?;
        }
        Ok(Self {
            guests,
            computes,
            hosts,
            _cloud: cloud,
        })
    }

    /// Lets [`Self::door`] find the guests and hosts from outside.
    pub fn publish_doors(&self) -> Result<()> {
        fs::create_dir_all(DOORS)?;
        let enter = |pid| format!("nsenter --target={pid} --net --mount --uts");
        for (name, guest) in &self.guests {
            fs::write(format!("{DOORS}/guest-{name}"), enter(guest.pid()))?;
        }
        for host in &self.hosts {
            let run_dir = host.switch().run_dir().display();
            let words = format!(
                "{} env OVS_RUNDIR={run_dir} PATH={}:{SYSTEM_PATH}",
                enter(host.machine.namespace.pid()),
                commands_of(host).display(),
            );
            fs::write(format!("{DOORS}/host-{}", host.name()), words)?;
        }
        if !self.computes.is_empty() {
            fs::write(format!("{DOORS}/{HAS_NOVA}"), "")?;
        }
        Ok(())
    }

    /// The variables with which the `openstack` client finds a kept demo's APIs.
    pub fn client_environment(lab: &RunningLab) -> Vec<(String, String)> {
        match lab.path(DOORS).join(HAS_NOVA).exists() {
            true => Nova::client_environment().collect(),
            false => vec![
                ("OS_AUTH_TYPE".into(), "none".into()),
                ("OS_ENDPOINT".into(), ENDPOINT.into()),
            ],
        }
    }

    /// The words that lead from the controller into a `guest` or a `host` of a kept demo.
    pub fn door(lab: &RunningLab, kind: &str, name: &str) -> Result<Vec<String>> {
        let doors = lab.path(DOORS);
        let mut names: Vec<_> = fs::read_dir(&doors)
            .context("the demo is still starting")?
            .flatten()
            .filter_map(|door| {
                let file = door.file_name().into_string().ok()?;
                Some(file.strip_prefix(kind)?.strip_prefix('-')?.to_owned())
            })
            .collect();
        names.sort();
        ensure!(
            names.iter().any(|known| known == name),
            "there is no {kind} {name:?}: choose from {}",
            names.join(", ")
        );
        let words = fs::read_to_string(doors.join(format!("{kind}-{name}")))?;
        Ok(words.split(' ').map(str::to_owned).collect())
    }
}

/// Beside the logs, since nothing under /run may be run.
fn commands_of(host: &Hypervisor) -> PathBuf {
    host.logs().join("bin")
}

/// Gives the host a `ferrule` that knows its configuration.
fn install_command(host: &Hypervisor, ferrule: &Path) -> Result<()> {
    let (folder, config) = (commands_of(host), host.config_file());
    let (ferrule, config) = (ferrule.display(), config.display());
    let script = format!(
        r#"#!/bin/sh
case ${{1:--}} in -* | help) exec '{ferrule}' "$@" ;; esac
command=$1
shift
exec '{ferrule}' "$command" --config-file '{config}' "$@"
"#
    );
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("ferrule"), script)?;
    Ok(fs::set_permissions(
        folder.join("ferrule"),
        fs::Permissions::from_mode(0o755),
    )?)
}

/// Makes the far host's underlay too small for the network, which no ping would show.
fn break_and_diagnose(
    [near, far]: &[Hypervisor; 2],
    [(from, guest), (to, peer)]: [&(String, Guest); 2],
    step: impl Fn(&str),
) -> Result<()> {
    let set_mtu = |mtu: u16| {
        far.run(&["ip", "link", "set", UNDERLAY, "mtu", &mtu.to_string()])?;
        let follows = || far.run(&["cat", "/sys/class/net/br-underlay/mtu"]);
        wait_until("the underlay's MTU", || {
            Ok(follows()?.trim() == mtu.to_string())
        })
    };
    set_mtu(1400)?;
    guest.ping(peer)?;
    step(&format!(
        "Broke something on {}: {from} still pings {to}, but large packets vanish",
        far.name()
    ));
    let mut diagnose = near.command(&commands_of(near).join("ferrule").to_string_lossy());
    let output = diagnose.args(["diagnose", from, to, "tcp/22"]).output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!(
        "\n{}# ferrule diagnose {from} {to} tcp/22\n{text}",
        near.name()
    );
    let cause = format!("on {} (underlay_mtu)", far.name());
    ensure!(text.contains(&cause), "the diagnosis is wrong");
    set_mtu(MTU)?;
    step("Mended it");
    Ok(())
}

/// Boots a guest on the last network, which `peer` is on, and migrates it.
fn show_nova(
    cloud: &Cloud,
    [source, target]: &[Hypervisor; 2],
    networks: &[Network],
    peer: &Guest,
    step: impl Fn(&str),
) -> Result<Vec<Compute>> {
    let (nova, neutron) = (cloud.nova()?, cloud.neutron());
    step("Keystone, Glance, Placement and Nova are up");
    let computes = nova.add_computes(&[(source, &[]), (target, &[])])?;
    step("Both hypervisors run libvirt and nova-compute");
    for network in networks {
        source.serve_dhcp(network)?;
    }
    let network = networks.last().context("there is no network")?;
    let server = nova.boot(source, network, "default")?;
    let ports = neutron.list(&format!("ports?device_id={}", server.id()))?;
    let port = ports.first().context("Nova made no port")?;
    let ip = neutron.port(&text(port, "id")?)?.ipv4()?;
    peer.ping_address(ip)?;
    step(&format!("Nova's guest ({ip}) answers on {}", source.name()));
    server.live_migrate(target)?;
    peer.ping_address(ip)?;
    step(&format!("It has migrated live to {}", target.name()));
    Ok(computes)
}

/// `neighbour` shares a network with `guest`, and shows that silence is not an outage.
fn ensure_apart(stranger: &Guest, guest: &Guest, neighbour: &Guest) -> Result<()> {
    ensure!(
        !stranger.gets_answer(guest.ip()?)?,
        "a ping crossed between networks"
    );
    // ARP needs no rule, so the firewall is not what stops it.
    let broadcast = |from: &Guest| {
        let (sender, nobody) = ((from.mac(), from.port().ipv4()?), [10, 0, 0, 99].into());
        anyhow::Ok(Frame::arp_request(from.mac(), sender, nobody))
    };
    guest.nic().never_receives(
        (&stranger.nic(), &broadcast(stranger)?),
        (&neighbour.nic(), &broadcast(neighbour)?),
    )
}
