//! The server does not answer, or fails.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Test, json, wait_until};

use super::pair::Pair;
use super::signals::terminate;
use crate::support::Writes;
use crate::support::{
    DEAD_VLAN, Log, MANAGED, all_flows, connected, cut_off, same, settle, vsctl, wait_for_flows,
    wait_for_tables, wait_for_tag,
};

pub fn tests() -> Vec<Test> {
    vec![Test::exclusive(
        a_restart_without_the_server_changes_nothing_and_failed_calls_are_retried,
    )]
}

fn a_restart_without_the_server_changes_nothing_and_failed_calls_are_retried(
    cloud: &Cloud,
) -> Result<()> {
    let neutron = cloud.neutron();
    let pair = Pair::start(cloud, cloud.host(Agent::Ferrule))?;
    let (host, far_host) = (&pair.host, &pair.far_host);
    let unpulled = host.create_port(&pair.vlan.network)?;
    let unreported = far_host.create_port(&pair.vlan.network)?;
    for host in [host, far_host] {
        host.set("DEFAULT", "rpc_response_timeout", "1")?;
    }
    far_host.kill_agent();
    far_host.start_agent()?;
    let unreported = far_host.plug(&unreported)?;
    neutron.wait_for_status(unreported.port(), "ACTIVE")?;

    wait_for_tables(far_host)?;
    cloud.stop_rpc_server()?;

    // A running agent needs no server to put a restarted switch right.
    let flows = all_flows(far_host)?;
    far_host.switch().restart_vswitchd()?;
    wait_for_flows(far_host, &flows)?;

    let (writes, log) = (Writes::from_now(host)?, Log::from_now(host));
    let far_log = Log::from_now(far_host);
    // Ports come and go outside the streams: the userspace datapath reloads its routes when a device
    // does, and can drop a tunnel packet meanwhile.
    far_host.del_ovs_port(unreported.port())?;
    pair.without_loss(|| {
        terminate(host)?;
        host.spawn_agent()?;
        for bridge in MANAGED {
            log.wait_for(&[bridge, "connected"])?;
        }
        log.wait_for(&["Cannot pull"])?;
        far_log.wait_for(&["Cannot report the status"])?;
        writes.ensure_database_untouched()?;
        let changes = writes.flow_changes();
        ensure!(changes.is_empty(), "flows changed: {changes:#?}");
        Ok(())
    })?;

    let unpulled = host.plug(&unpulled)?;
    wait_for_tag(host, unpulled.port(), DEAD_VLAN)?;
    settle(host)?;
    cut_off(&unpulled, [&pair.vlan.near, &pair.vlan.far])?;
    ensure!(!writes.flow_changes().is_empty(), "no write is ever seen");
    same("the status", neutron.status(unreported.port())?, "ACTIVE")?;

    pair.without_loss(|| {
        cloud.start_rpc_server()?;
        neutron.wait_for_status(unreported.port(), "DOWN")?;
        neutron.wait_for_status(unpulled.port(), "ACTIVE")?;
        connected(&unpulled, &pair.vlan.far)
    })?;

    // A port whose ofport changed while no agent ran has lost its filters, and cannot be left open.
    cloud.stop_rpc_server()?;
    terminate(host)?;
    let (moved, unmoved) = (pair.vlan.near.port(), pair.vxlan.near.port());
    let tags = pair.tags()?;
    vsctl(
        host,
        &format!("set Interface {} ofport_request=77", moved.ovs_name()),
    )?;
    host.spawn_agent()?;
    wait_for_tag(host, moved, DEAD_VLAN)?;
    same("the other port's tag", host.tag(unmoved)?, Some(tags[1]))?;
    cloud.start_rpc_server()?;
    wait_for_tag(host, moved, tags[0])?;
    pair.connected()?;

    neutron.wait_for_status(moved, "ACTIVE")?;

    // The server answers, but cannot store one port's status.
    let (stuck, other) = (pair.vlan.near.port(), pair.vxlan.near.port());
    let refusal = format!("status = 'ACTIVE' OR id <> '{}'", stuck.id);
    cloud.sql(&format!(
        "ALTER TABLE ports ADD CONSTRAINT stuck CHECK ({refusal})"
    ))?;
    let failing = (|| {
        host.del_ovs_port(stuck)?;
        neutron.update_port(other, json!({"admin_state_up": false}))?;
        neutron.wait_for_status(other, "DOWN")?;
        wait_until("the report to fail twice", || {
            Ok(log.lines(&["failed to set the status", &stuck.id]).len() >= 2)
        })
    })();
    cloud.sql("ALTER TABLE ports DROP CONSTRAINT stuck")?;
    failing?;
    neutron.wait_for_status(stuck, "DOWN")
}
