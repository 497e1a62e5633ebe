//! Ports on a bridge that names itself in `external_ids:bridge-id`.

use anyhow::Result;
use lab::{Agent, Cloud, Hypervisor, NetworkType, Port, Test};

use crate::support::{Log, Writes, bare, same, vsctl};

pub const BRIDGE: &str = "br-anc";
const PLAIN_BRIDGE: &str = "br-plain";

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        ports_on_ancillary_bridges_are_reported_and_never_written,
    )]
}

pub fn add_bridge(host: &Hypervisor) -> Result<()> {
    let kind = host.datapath_type();
    let line = format!(
        "add-br {BRIDGE} -- set Bridge {BRIDGE} datapath_type={kind} external_ids:bridge-id={BRIDGE}"
    );
    vsctl(host, &line).map(drop)
}

/// Creates a port that is bound to the host, and adds it to `bridge`.
pub fn plug_new(cloud: &Cloud, host: &Hypervisor, bridge: &str) -> Result<Port> {
    let port = host.create_port(&bare(cloud, NetworkType::Local)?)?;
    let (Port { id, mac, .. }, name) = (&port, port.tap());
    let line = format!(
        "add-port {bridge} {name} -- set Interface {name} type=internal \
         external_ids:iface-id={id} external_ids:attached-mac=\"{mac}\""
    );
    vsctl(host, &line)?;
    Ok(port)
}

fn ports_on_ancillary_bridges_are_reported_and_never_written(cloud: &Cloud) -> Result<()> {
    let (neutron, [host]) = (cloud.neutron(), &cloud.hosts([Agent::Ferrule])?);
    let line = format!("add-br {PLAIN_BRIDGE} -- set Bridge {PLAIN_BRIDGE} datapath_type=netdev");
    vsctl(host, &line)?;
    add_bridge(host)?;
    let foreign = plug_new(cloud, host, PLAIN_BRIDGE)?;
    let early = plug_new(cloud, host, BRIDGE)?;
    neutron.wait_for_status(&early, "ACTIVE")?;

    host.kill_agent();
    let late = plug_new(cloud, host, BRIDGE)?;
    let (writes, log) = (Writes::from_now(host)?, Log::from_now(host));
    host.spawn_agent()?;
    neutron.wait_for_status(&late, "ACTIVE")?;
    log.wait_for(&[&early.id, "is up"])?;
    writes.ensure_database_untouched()?;
    let settings = format!(
        "get Bridge {BRIDGE} controller fail_mode -- get Port {} tag vlan_mode other_config",
        early.tap()
    );
    same(
        "the settings",
        vsctl(host, &settings)?,
        "[]\n[]\n[]\n[]\n{}",
    )?;
    let flows = host.flows(BRIDGE)?;
    same(
        "the flows",
        flows.trim(),
        "table=0, priority=0 actions=NORMAL",
    )?;
    same("another bridge's port", neutron.status(&foreign)?, "DOWN")?;

    host.del_ovs_port(&early)?;
    neutron.wait_for_status(&early, "DOWN")?;
    same("the port that stays", neutron.status(&late)?, "ACTIVE")?;

    let line =
        format!("br-set-external-id {PLAIN_BRIDGE} bridge-id {PLAIN_BRIDGE} -- del-br {BRIDGE}");
    vsctl(host, &line)?;
    neutron.wait_for_status(&foreign, "ACTIVE")?;
    neutron.wait_for_status(&late, "DOWN")
}
