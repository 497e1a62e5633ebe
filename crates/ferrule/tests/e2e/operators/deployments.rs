//! The agent as deployment tools start, configure and probe it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, Setting, Signal, json, start_all, wait_until};

use super::says;
use crate::network::support::{
    boot_on, follows_the_server, reported_versions, talk, wait_until_closed,
};
use crate::support::{DEAD_VLAN, is_oldest_neutron, replace_agent};

/// The call that openstack-helm's liveness probe makes.
fn ensure_the_probe_passes(host: &Hypervisor) -> Result<()> {
    let probe = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/operators/probe.py");
    let error = host.run(&[
        "python",
        probe,
        &host.config_file().to_string_lossy(),
        host.name(),
    ])?;
    ensure!(
        error.contains("Endpoint does not support RPC method"),
        "{error}"
    );
    Ok(())
}

pub fn the_stock_name_and_health_probes_work(cloud: &Cloud) -> Result<()> {
    let logs = cloud.logs().to_string_lossy();
    let host = (cloud.host(Agent::Ferrule))
        .set("DEFAULT", "log_dir", &logs)
        .set("DEFAULT", "debug", "true")
        .set("agent", "l2_populaton", "true")
        .set("DEFAULT", "log_config_append", "/etc/neutron/logging.conf")
        .build()?;
    let [program, launcher] =
        ["neutron-openvswitch-agent", "launch"].map(|name| cloud.logs().join(name));
    symlink(env!("CARGO_BIN_EXE_ferrule"), &program)?;
    fs::write(
        &launcher,
        format!("#!/bin/sh\nshift 2\nexec {program:?} \"$@\"\n"),
    )?;
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755))?;
    host.use_launcher(Some(launcher));
    host.start_agent()?;
    host.boot(&cloud.neutron().network(NetworkType::Vlan)?)?;

    ensure_the_probe_passes(&host)?;
    // kolla looks for a process of that name with a connection to the broker.
    let pid = host.agent_pid()?;
    let words = fs::read_to_string(format!("/proc/{pid}/cmdline"))?;
    ensure!(
        words.contains("/neutron-openvswitch-agent\0--config-file"),
        "{words:?}"
    );
    let connections = host.run(&[
        "ss",
        "--tcp",
        "--numeric",
        "--processes",
        "dst",
        "192.0.2.1",
    ])?;
    ensure!(
        connections.contains(&format!("pid={pid},")),
        "{connections}"
    );

    let log = fs::read_to_string(cloud.logs().join("neutron-openvswitch-agent.log"))?;
    ensure!(
        log.contains("log_config_append") && log.contains(" DEBUG "),
        "{log}"
    );
    let suggestion = "did you mean [agent] l2_population?";
    ensure!(log.contains(suggestion), "{log}");
    says(&host, "check", 0, &[suggestion])?;
    ensure!(
        !log.contains("guest:guest"),
        "the log has the broker's password"
    );
    Ok(())
}

/// The queues of kolla-ansible and openstack-ansible.
pub fn quorum_queues_and_streams_carry_a_takeover(cloud: &Cloud) -> Result<()> {
    let broker = cloud.broker()?;
    broker.add_virtual_host("quorum", "guest")?;
    let (url, rabbit) = (broker.url() + "quorum", "oslo_messaging_rabbit");
    // The oldest server has quorum queues only for topics.
    let has_streams = !is_oldest_neutron();
    let transient = has_streams.to_string();
    let settings: [Setting; 5] = [
        ("DEFAULT", "transport_url", &url),
        (rabbit, "rabbit_quorum_queue", "true"),
        (rabbit, "rabbit_transient_quorum_queue", &transient),
        (rabbit, "rabbit_stream_fanout", &transient),
        (rabbit, "rabbit_qos_prefetch_count", "1"),
    ];
    cloud.restart_server(&settings)?;
    let host = |agent| {
        let host = cloud
            .host(agent)
            .set("securitygroup", "firewall_driver", "openvswitch");
        (settings.iter()).fold(host, |host, (section, key, value)| {
            host.set(section, key, value)
        })
    };
    let ours = host(Agent::Ferrule).set(rabbit, "use_queue_manager", "true");
    let [ours, other] = start_all([ours, host(Agent::Stock)])?;
    let network = cloud.neutron().network(NetworkType::Vxlan)?;
    let [near, far] = boot_on(cloud, [&ours, &other], &network)?;
    talk(&near, &far)?;
    follows_the_server(cloud, &ours, near.port())?;
    says(&other, "check", 0, &["1 port(s) would stay open"])?;
    replace_agent(&other, Agent::Ferrule)?;
    talk(&other.boot(&network)?, &near)?;
    ensure_the_probe_passes(&other)?;

    let queues = || broker.ctl(&["list_queues", "--silent", "-p", "quorum", "name"]);
    // No queue takes this push, so only a pull after the cancellation can make it good.
    let version = reported_versions(cloud, &ours)?["Port"].clone();
    let pushes = format!(
        "neutron-vo-Port-{}_fanout",
        version.as_str().unwrap_or_default()
    );
    other.terminate_agent()?;
    ours.signal_agent(Signal::SIGSTOP)?;
    let listing = queues()?;
    let doomed = Vec::from_iter(listing.lines().filter(|name| name.starts_with(&pushes)));
    ensure!(!doomed.is_empty(), "no {pushes} in {listing}");
    for queue in doomed {
        broker.ctl(&["delete_queue", "-p", "quorum", queue])?;
    }
    (cloud.neutron()).update_port(near.port(), json!({"admin_state_up": false}))?;
    ours.signal_agent(Signal::SIGCONT)?;
    wait_until_closed(&ours, near.port())?;
    (cloud.neutron()).update_port(near.port(), json!({"admin_state_up": true}))?;
    wait_until("the port to open", || {
        Ok(ours.tag(near.port())? != Some(DEAD_VLAN))
    })?;
    follows_the_server(cloud, &ours, near.port())?;

    let own_queues = || queues().map(|listing| listing.matches(":ferrule").count());
    ensure!(own_queues()? > 0, "no queue has a stable name");
    ours.terminate_agent()?;
    wait_until("the agent's queue to go", || Ok(own_queues()? == 0))?;

    ours.set(rabbit, "rabbit_quorum_queue", "false")?;
    ours.spawn_agent()?;
    ours.wait_for_log("rabbit_quorum_queue as on the Neutron server")
}
