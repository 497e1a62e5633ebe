//! The agent's queues, and outages of the broker and the server.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, NetworkType, Signal, Stream, Test, json, start_all, wait_for};

use super::support::*;

pub fn tests() -> Vec<Test> {
    vec![
        Test::exclusive(only_reported_versions_stay_subscribed_and_sigterm_removes_the_queues),
        Test::exclusive(agents_outlast_the_broker_and_the_server),
    ]
}

fn queues(cloud: &Cloud) -> Result<BTreeSet<String>> {
    let words = ["list_queues", "--silent", "name"];
    let list = cloud.broker()?.ctl(&words)?;
    Ok(list.lines().map(str::to_owned).collect())
}

fn only_reported_versions_stay_subscribed_and_sigterm_removes_the_queues(
    cloud: &Cloud,
) -> Result<()> {
    let earlier = queues(cloud)?;
    let [host] = cloud.hosts([Agent::Ferrule])?;
    let guest = host.boot(&cloud.neutron().network(NetworkType::Vlan)?)?;
    let versions = wait_for("the object versions to be reported", || {
        let versions = reported_versions(cloud, &host)?;
        let named = |kind| Some(format!("{kind}-{}", versions[kind].as_str()?));
        let all = ["Port", "Network", "Subnet"].map(named);
        Ok(all.into_iter().collect::<Option<Vec<_>>>())
    })?;

    let new = &queues(cloud)? - &earlier;
    let instance = new
        .iter()
        .find_map(|queue| queue.strip_prefix("q-agent-notifier-tunnel-update_fanout_"))
        .context("the agent has no fanout queue")?;
    let own_queues = || {
        let mut queues = queues(cloud)?;
        queues.retain(|queue| queue.ends_with(instance));
        Ok(queues)
    };
    let notifiers = ["tunnel-update", "tunnel-delete", "l2population-update"]
        .map(|topic| format!("q-agent-notifier-{topic}"));
    let versions = versions
        .into_iter()
        .chain(["Trunk-1.1", "SubPort-1.0"].map(String::from));
    let pushes = versions.map(|version| format!("neutron-vo-{version}"));
    let fanouts = notifiers.into_iter().chain(pushes);
    let mut wanted: BTreeSet<_> = fanouts
        .map(|topic| format!("{topic}_fanout_{instance}"))
        .collect();
    wanted.extend(["reply", "ferrule"].map(|name| format!("{name}_{instance}")));
    wait_for_value("the agent's queues", wanted, own_queues)?;
    follows_the_server(cloud, &host, guest.port())?;

    ensure!(host.terminate_agent()?.status.success());
    let left = own_queues()?;
    ensure!(left.is_empty(), "left on the broker: {left:?}");
    Ok(())
}

fn agents_outlast_the_broker_and_the_server(cloud: &Cloud) -> Result<()> {
    let host = || {
        cloud
            .host(Agent::Ferrule)
            .set("agent", "report_interval", "2")
            // A call that the server had taken when it died is never answered.
            .set("DEFAULT", "rpc_response_timeout", "10")
    };
    let ([ours, left, right], early) = (start_all([host(), host(), host()])?, host().build()?);
    let (neutron, broker) = (cloud.neutron(), cloud.broker()?);
    let network = neutron.network(NetworkType::Vxlan)?;
    let [near, far, missed] = boot_on(cloud, [&left, &right, &ours], &network)?;
    let ports = [ours.create_port(&network)?, ours.create_port(&network)?];
    // Nothing is plugged on these two hosts: the userspace datapath reloads its routes whenever a
    // device appears, and can drop a tunnel packet meanwhile.
    let stream = Stream::start(&near, &far)?;

    broker.kill();
    early.spawn_agent()?;
    early.wait_for_log("cannot use the message broker")?;
    let plugged_without_broker = ours.plug(&ports[0])?;
    // This agent returns last, to a broker that has forgotten its queues and so kept nothing for it.
    ours.signal_agent(Signal::SIGSTOP)?;
    broker.start()?;
    early.wait_for_agent()?;
    neutron.update_port(missed.port(), json!({"admin_state_up": false}))?;
    let latecomer = early.boot(&network)?;
    ours.signal_agent(Signal::SIGCONT)?;

    wait_until_closed(&ours, missed.port())?;
    wait_for_unicast_flow(&ours, Source::Populated, &latecomer, true)?;
    neutron.wait_for_status(&ports[0], "ACTIVE")?;
    talk(&plugged_without_broker, &latecomer)?;
    follows_the_server(cloud, &ours, &ports[0])?;

    cloud.stop_rpc_server()?;
    let plugged_without_server = ours.plug(&ports[1])?;
    cloud.start_rpc_server()?;
    neutron.wait_for_status(&ports[1], "ACTIVE")?;
    talk(&plugged_without_server, &near)?;
    for host in [&ours, &left, &early] {
        wait_for_heartbeats(host, 1)?;
    }
    stream.finish()?.ensure_no_loss()
}
