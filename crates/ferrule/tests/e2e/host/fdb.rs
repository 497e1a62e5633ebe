//! The `fdb` extension, against the kernel's table of a veth. The lab has no SR-IOV NIC.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use lab::{Agent, Cloud, Guest, Hypervisor, NetworkType, Test, wait_until};

use crate::hybrid::rights::Unprivileged;
use crate::operators::says;
use crate::support::phrases::DRIFT;
use crate::support::{Log, replace_agent, same};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(entries_follow_ports_through_a_takeover_outages_and_a_reload),
        Test::shared(an_unprivileged_agent_makes_entries_once_the_device_is_there),
    ]
}

const FOREIGN: &str = "02:00:00:00:00:99";

fn sharing_host(cloud: &Cloud, agent: Agent) -> Result<Hypervisor> {
    let host = cloud
        .host(agent)
        .ovsdb_over_tcp()
        .set("agent", "extensions", "fdb");
    host.set(
        "FDB",
        "shared_physical_device_mappings",
        "physnet1:shared0,physnet1:shared1",
    )
    .build()
}

/// Both ends of the pair count as shared NICs. Each has an entry that is not the agent's.
fn add_devices(host: &Hypervisor) -> Result<()> {
    host.run(&[
        "ip", "link", "add", "shared0", "type", "veth", "peer", "name", "shared1",
    ])?;
    for device in ["shared0", "shared1"] {
        host.run(&["bridge", "fdb", "add", FOREIGN, "dev", device])?;
    }
    Ok(())
}

fn mac(guest: &Guest) -> String {
    guest.mac().to_string().to_lowercase()
}

fn wait_for_entries(host: &Hypervisor, guests: &[&Guest]) -> Result<()> {
    let wanted = BTreeSet::from_iter(
        guests
            .iter()
            .map(|guest| mac(guest))
            .chain([FOREIGN.into()]),
    );
    for device in ["shared0", "shared1"] {
        wait_until(&format!("{device} to list {wanted:?}"), || {
            let table = host.run(&["bridge", "fdb", "show", "dev", device])?;
            let macs = table
                .lines()
                .filter_map(|line| line.strip_suffix(" self permanent"));
            let unicast = macs.filter(|mac| !mac.starts_with("33:33:") && !mac.starts_with("01:"));
            Ok(BTreeSet::from_iter(unicast.map(str::to_owned)) == wanted)
        })?;
    }
    Ok(())
}

fn entries_follow_ports_through_a_takeover_outages_and_a_reload(cloud: &Cloud) -> Result<()> {
    let host = sharing_host(cloud, Agent::Stock)?;
    add_devices(&host)?;
    host.start_agent()?;
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    let _tunnelled = host.boot(&cloud.neutron().network(NetworkType::Vxlan)?)?;
    let (staying, leaving) = (host.boot(&network)?, host.boot(&network)?);
    wait_for_entries(&host, &[&staying, &leaving]).context("under the stock agent")?;

    let log = Log::from_now(&host);
    replace_agent(&host, Agent::Ferrule)?;
    let new = host.boot(&network)?;
    wait_for_entries(&host, &[&staying, &leaving, &new])?;
    new.unplug()?;
    wait_for_entries(&host, &[&staying, &leaving])?;

    host.kill_agent();
    leaving.unplug()?;
    host.start_agent()?;
    wait_for_entries(&host, &[&staying]).context("after an outage")?;
    let changes = |guest: &Guest| log.lines(&["the FDB entry for", &mac(guest)]);
    same("the changes for the new port", changes(&new).len(), 4)?;
    same(
        "the changes for the port that stayed",
        changes(&staying),
        [""; 0],
    )?;

    host.run(&["bridge", "fdb", "del", &mac(&staying), "dev", "shared1"])?;
    log.wait_for(&[DRIFT, "the FDB entry for", "shared1"])?;
    wait_for_entries(&host, &[&staying])?;

    host.set("agent", "extensions", "")?;
    says(&host, "reload", 0, &["Changed: agent.extensions"])?;
    wait_for_entries(&host, &[]).context("without the extension")
}

fn an_unprivileged_agent_makes_entries_once_the_device_is_there(cloud: &Cloud) -> Result<()> {
    let host = sharing_host(cloud, Agent::Ferrule)?;
    let user = Unprivileged::new(&host)?;
    user.allow_rootwrap(&host)?;
    user.install_filters()?;
    user.launch_with(&host, "")?;
    host.start_agent()?;

    // The port comes up all the same.
    let guest = host.boot(&cloud.neutron().network(NetworkType::Vlan)?)?;
    host.wait_for_log("No such device")?;
    add_devices(&host)?;
    wait_for_entries(&host, &[&guest])?;
    guest.unplug()?;
    wait_for_entries(&host, &[])?;

    let multicast = r#"[{"item": {"fdb_entry": {"device": "shared0", "mac": [1, 0, 94, 0, 0, 1]}}, "is_wanted": false}]"#;
    let helper = format!(
        "echo '{multicast}' | {} host-helper",
        env!("CARGO_BIN_EXE_ferrule")
    );
    same(
        "the answer",
        host.run(&["sh", "-c", &helper])?,
        r#"[{"Err":"that is not a unicast MAC"}]"#,
    )
}
