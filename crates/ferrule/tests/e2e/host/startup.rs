//! What stops the agent before it touches the switch.

use std::fs;
use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Hypervisor, Test};

use crate::support::{Log, database_file, same, vsctl};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(bad_and_unbuilt_options_are_refused_with_the_switch_untouched),
        Test::shared(later_files_and_directories_override_earlier_ones),
        Test::shared(a_taken_openflow_port_is_refused_with_the_switch_untouched),
        Test::shared(a_missing_mapped_bridge_is_fatal),
    ]
}

/// Starts the agent, which must fail, write nothing, and say all of `parts` in one line.
fn refused(host: &Hypervisor, parts: &[&str]) -> Result<()> {
    let state = || anyhow::Ok((database_file(host)?, host.flows("br-phys1")?));
    let (before, log) = (state()?, Log::from_now(host));
    host.spawn_agent()?;
    let exit = host.wait_for_agent_exit()?;
    same("the exit code", exit.status.code(), Some(1))?;
    let said = !log.lines(parts).is_empty();
    ensure!(said, "{parts:?} is not in: {}", log.text());
    ensure!(state()? == before, "the switch changed despite {parts:?}");
    Ok(())
}

fn starts_and_takes_the_switch(host: &Hypervisor) -> Result<()> {
    same("the registration", host.agent_record()?.is_some(), false)?;
    let before = database_file(host)?;
    host.start_agent()?;
    ensure!(database_file(host)? != before, "the agent wrote nothing");
    Ok(())
}

fn bad_and_unbuilt_options_are_refused_with_the_switch_untouched(cloud: &Cloud) -> Result<()> {
    const UNBUILT: &str = "not built yet";
    let cases = [
        ("ovs", "datapath_type", "kernel", "system"),
        ("ovs", "of_listen_port", "70000", "65535"),
        ("ovs", "bridge_mappings", "physnet1", "physnet:bridge"),
        ("ovs", "local_ip", "198.51.100.254", "interface"),
        ("agent", "tunnel_types", "vxlan,stt", "gre, vxlan or geneve"),
        ("agent", "l2_population", "perhaps", "true"),
        ("securitygroup", "firewall_driver", "pf", "noop"),
        (
            "securitygroup",
            "firewall_driver",
            "iptables",
            "set iptables_hybrid or openvswitch",
        ),
        (
            "agent",
            "extensions",
            "fwaas_v2",
            "fwaas_v2 is no extension",
        ),
        ("xenapi", "connection_url", "https://xen.invalid", UNBUILT),
    ];
    let host = cloud.host(Agent::Ferrule).build()?;
    let file = host.config_file();
    let good = fs::read_to_string(&file)?;
    for (section, key, value, remedy) in cases {
        fs::write(&file, format!("{good}[{section}]\n{key} = {value}\n"))?;
        let place = format!("{}:{}:", file.display(), good.lines().count() + 2);
        refused(&host, &[&place, &format!("[{section}] {key}"), remedy])?;
    }
    fs::write(&file, good)?;
    starts_and_takes_the_switch(&host)
}

fn later_files_and_directories_override_earlier_ones(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).build()?;
    let root = tempfile::tempdir()?;
    let (dir, file) = (root.path().join("conf.d"), root.path().join("last.ini"));
    fs::create_dir(&dir)?;
    for (path, bridge) in [
        (dir.join("10.conf"), "br-first"),
        (dir.join("20.conf"), "br-second"),
        (dir.join("30.txt"), "br-ignored"),
        (file.clone(), "br-last"),
    ] {
        fs::write(path, format!("[OVS]\nbridge_mappings = physnet1:{bridge}"))?;
    }
    let (dir, file) = (("--config-dir", &dir), ("--config-file", &file));
    // None of these bridges exists, so the agent names the one that won, and stops.
    for (sources, winner) in [([dir, file], "br-last"), ([file, dir], "br-second")] {
        let mut command = host.command("timeout");
        command.args(["60", env!("CARGO_BIN_EXE_ferrule"), "run", "--config-file"]);
        command.arg(host.config_file());
        for (flag, path) in sources {
            command.arg(flag).arg(path);
        }
        let said = String::from_utf8(command.output()?.stderr)?;
        ensure!(said.contains(winner), "{winner} is not in: {said}");
    }
    Ok(())
}

fn a_taken_openflow_port_is_refused_with_the_switch_untouched(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).build()?;
    let _taken = host.enter(|| TcpListener::bind("127.0.0.1:6633").context("bind"))?;
    refused(&host, &["127.0.0.1:6633", "of_listen_port"])?;

    host.set("ovs", "of_listen_port", "6634")?;
    starts_and_takes_the_switch(&host)?;
    let controller = vsctl(&host, "get-controller br-int")?;
    same("the controller", controller, "tcp:127.0.0.1:6634")
}

fn a_missing_mapped_bridge_is_fatal(cloud: &Cloud) -> Result<()> {
    let mappings = "physnet1:br-phys1,physnet2:br-absent";
    let builder = cloud.host(Agent::Ferrule);
    let host = builder.set("ovs", "bridge_mappings", mappings).build()?;
    refused(&host, &["physnet2", "ovs-vsctl add-br br-absent"])?;

    vsctl(
        &host,
        "add-br br-absent -- set Bridge br-absent datapath_type=netdev",
    )?;
    starts_and_takes_the_switch(&host)
}
