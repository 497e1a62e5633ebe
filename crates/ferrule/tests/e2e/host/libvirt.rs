//! A port that a real libvirt plugs.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Libvirt, NetworkType, Test, wait_for, wait_until};

use crate::support::{Log, all_flows, bare, same, wait_for_flows};

const DOMAIN: &str = "guest";

pub fn tests() -> Vec<Test> {
    vec![Test::shared(a_port_follows_its_domain)]
}

fn a_port_follows_its_domain(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let builder = cloud.host(Agent::Ferrule);
    let host = builder.set("DEFAULT", "debug", "true").start()?;
    let libvirt = Libvirt::start(&host)?;
    let virsh = |command| libvirt.virsh(&[command, DOMAIN]).map(drop);
    let network = bare(cloud, NetworkType::Vlan)?;
    let (peer, port) = (host.boot(&network)?, host.create_port(&network)?);
    libvirt.define(DOMAIN, &port)?;
    let (without, log) = (all_flows(&host)?, Log::from_now(&host));

    let wait_until_forwarding = || {
        neutron.wait_for_status(&port, "ACTIVE")?;
        let mut heard = peer.nic().capture()?;
        wait_for("a frame from the domain", || {
            // QEMU then broadcasts from the guest's MAC, as after a migration.
            libvirt.virsh(&["qemu-monitor-command", DOMAIN, "--hmp", "announce_self"])?;
            let mut frames = heard.frames()?.iter();
            let source = Some(port.mac.as_bytes());
            Ok(frames.find(|it| it.0.get(6..12) == source).map(drop))
        })
    };
    let wait_for_reports = |wanted: &[&str]| {
        wait_until("the port's reports", || {
            let mut told = Vec::new();
            for (up, down) in log.reports() {
                told.extend(up.contains(&port.id).then_some("up"));
                told.extend(down.contains(&port.id).then_some("down"));
            }
            told.dedup();
            same("the reports", told, wanted).map(|()| true)
        })
    };

    virsh("start")?;
    wait_until_forwarding()?;
    let (first_ofport, with) = (host.ofport(&port)?, all_flows(&host)?);
    ensure!(with != without, "the port has no flows");

    // A reboot from within keeps QEMU and its tap.
    virsh("reset")?;
    wait_until_forwarding()?;
    same("the ofport", host.ofport(&port)?, first_ofport)?;
    wait_for_reports(&["up"])?;

    // Nova's reboot ends QEMU and starts another.
    virsh("destroy")?;
    virsh("start")?;
    wait_for_reports(&["up", "down", "up"])?;
    wait_until_forwarding()?;
    let ofport = host.ofport(&port)?;
    ensure!(ofport != first_ofport, "the ofport is still {ofport}");
    // These name the port, so a flow left on the old number would differ. Its drop counters have the number.
    let [old, new] = [first_ofport, ofport].map(|it| format!("reg5={it:#x},"));
    let mut renumbered = Vec::from_iter(with.iter().map(|flow| flow.replace(&old, &new)));
    renumbered.sort();
    wait_for_flows(&host, &renumbered)?;

    virsh("destroy")?;
    neutron.wait_for_status(&port, "DOWN")?;
    wait_for_flows(&host, &without)
}
