//! Hosts with many ports: how many flows they take, and how many a change touches.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cloud, Hypervisor, Network, NetworkType, Port, json, wait_until, wait_until_within};

use super::scene::Scene;
use crate::support::{DEAD_VLAN, Writes, same, vsctl};

const STOCK_TABLES: [u32; 13] = [0, 23, 24, 30, 58, 59, 60, 71, 72, 73, 81, 82, 93];

#[derive(Clone, Copy)]
pub struct Size {
    pub networks: u8,
    pub ports_per_network: u8,
    /// On the native host's br-int.
    pub most_flows: usize,
}

/// Dummy ports beside the scene's guests. The native host is being evacuated to the hybrid one, so
/// that both wire the same ports.
pub struct FullHost<'a> {
    cloud: &'a Cloud,
    scene: &'a Scene<'a>,
    group: String,
    size: Size,
}

impl<'a> FullHost<'a> {
    /// Also checks that the native firewall's flows grow as the sum of ports, members and rules.
    pub fn fill(cloud: &'a Cloud, scene: &'a Scene<'a>, size: Size) -> Result<()> {
        let group = cloud.neutron().busy_group()?;
        let host = &scene.native;
        let full = Self {
            cloud,
            scene,
            group,
            size,
        };
        let networks = (0..size.networks).map(|number| full.network_with_a_port(number));
        let networks = networks.collect::<Result<Vec<_>>>()?;
        let (first, first_port) = &networks[0];

        full.plug(std::slice::from_ref(first_port))?;
        let with_one_port = changes_for_a_new_member(cloud, host, first, &full.group)?;
        let mut ports = Vec::new();
        for (number, (_, port)) in (0..).zip(&networks) {
            ports.extend(full.copy(port, number)?);
            ports.extend((number > 0).then(|| port.clone()));
        }
        full.plug(&ports)?;
        let with_all_ports = changes_for_a_new_member(cloud, host, first, &full.group)?;
        // One flow for its packets, and one for the replies to them.
        same(
            "the flows that a member changes",
            [with_one_port, with_all_ports],
            [2, 2],
        )?;
        host.switch().appctl(&["vlog/set", "vconn:console:info"])?;

        let flows = host.flows("br-int")?;
        let (count, filtered) = (flows.lines().count(), filtered_ports(host)?);
        println!("{count} flows on br-int for {filtered} ports");
        let dummies = usize::from(size.networks) * usize::from(size.ports_per_network);
        same("the ports with flows", filtered, dummies + 2)?;
        ensure!(count <= size.most_flows, "{count} flows on br-int");
        ensure_stock_can_take_over(&flows)
    }

    fn network_with_a_port(&self, number: u8) -> Result<(Network, Port)> {
        let neutron = self.cloud.neutron();
        // Each report of a tunnelled port costs the server far more.
        let kind = if number == 0 {
            NetworkType::Vxlan
        } else {
            NetworkType::Vlan
        };
        let network = neutron.bare_network(kind, json!({}))?;
        // The copies take the addresses below the pool.
        let [start, end] = [100, 200].map(|last| format!("10.200.{number}.{last}"));
        let pools = json!({"allocation_pools": [{"start": start, "end": end}]});
        neutron.subnet(&network, &format!("10.200.{number}.0/24"), pools)?;
        if kind == NetworkType::Vxlan {
            // Only a port that is bound to the target gets it a table, to replace a stock agent's entries.
            let unfiltered = json!({"port_security_enabled": false});
            self.scene.hybrid.boot_with(&network, unfiltered)?;
        }
        let fields = json!({
            "security_groups": [self.group],
            "binding:profile": {"migrating_to": self.scene.hybrid.name()},
        });
        let port = self.scene.native.create_port_with(&network, fields)?;
        Ok((network, port))
    }

    fn copy(&self, original: &Port, network: u8) -> Result<Vec<Port>> {
        let addresses =
            (2..=self.size.ports_per_network).map(|last| Ipv4Addr::new(10, 200, network, last));
        let copies = self.cloud.copy_port(original, addresses)?;
        // A report that changes nothing costs the server less.
        let (id, network) = (&original.id, &original.network_id);
        let statement = format!(
            "UPDATE ports SET status = 'ACTIVE' WHERE network_id = '{network}' AND id != '{id}'"
        );
        self.cloud.sql(&statement).map(|_| copies)
    }

    fn plug(&self, ports: &[Port]) -> Result<()> {
        let plugged = self.scene.on_both(|host| {
            let expected = open_ports(host)? + ports.len();
            host.plug_dummies(ports)?;
            wait_until_within("the ports to open", Duration::from_secs(180), || {
                same("the open ports", open_ports(host)?, expected).map(|()| true)
            })
        });
        plugged.map(drop)
    }
}

fn open_ports(host: &Hypervisor) -> Result<usize> {
    let query = format!("--bare --columns=name find Port tag>0 tag<{DEAD_VLAN}");
    Ok(vsctl(host, &query)?.split_whitespace().count())
}

fn filtered_ports(host: &Hypervisor) -> Result<usize> {
    Ok(host
        .switch()
        .ofctl(&["-OOpenFlow14", "dump-flows", "br-int", "table=60"])?
        .matches("goto_table:71")
        .count())
}

fn changes_for_a_new_member(
    cloud: &Cloud,
    host: &Hypervisor,
    network: &Network,
    group: &str,
) -> Result<usize> {
    let writes = Writes::from_now(host)?;
    let member = cloud
        .neutron()
        .create_port(network, json!({"security_groups": [group]}))?;
    let address = format!("nw_src={} ", member.ipv4()?);
    wait_until("the member's flows", || {
        Ok(writes
            .flow_changes()
            .iter()
            .any(|change| change.contains(&address)))
    })?;
    // The dump queues behind the bundle, so all of that has been logged.
    filtered_ports(host)?;
    // The tunnel bridge may still be catching up with the ports that were just plugged.
    let is_firewalls = |change: &&String| change.contains("table:7") || change.contains("table:8");
    Ok(writes.flow_changes().iter().filter(is_firewalls).count())
}

/// The number that follows each `label` in a flow.
fn numbers<'a>(flow: &'a str, label: &'a str) -> impl Iterator<Item = u32> + 'a {
    flow.split(label).skip(1).filter_map(|rest| {
        rest.split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    })
}

fn ensure_stock_can_take_over(flows: &str) -> Result<()> {
    let (mut clauses, mut verdicts) = (BTreeSet::new(), BTreeSet::new());
    let (mut read, mut written) = (BTreeSet::new(), BTreeSet::new());
    for flow in flows
        .lines()
        .filter(|flow| !flow.ends_with("table=94, priority=1 actions=NORMAL"))
    {
        let table = numbers(flow, "table=")
            .next()
            .filter(|_| flow.contains(", "))
            .unwrap_or(0);
        let priority = numbers(flow, "priority=")
            .next()
            .with_context(|| format!("no priority: {flow}"))?;
        ensure!(
            STOCK_TABLES.contains(&table),
            "the stock agent does not sweep {flow}"
        );
        // Below all that the stock agent has, a flow drops or tries the rules again.
        let is_last_resort = priority < 40 && !flow.contains("output") && !flow.contains("goto");
        ensure!(
            ![72, 82].contains(&table) || priority > 77 || is_last_resort,
            "the stock agent's drops could cover {flow}"
        );
        let (matches, actions) = flow.split_once("actions=").context("no actions")?;
        // Whatever the registers hold, a packet that gets here is dropped.
        if table == 93 {
            ensure!(actions == "drop", "a refused packet could pass {flow}");
            continue;
        }
        let foreign = |register: &_| ![5, 6].contains(register);
        read.extend((numbers(matches, "reg").filter(foreign)).map(|register| (table, register)));
        let targets = numbers(actions, "->reg").chain(numbers(actions, "->NXM_NX_REG"));
        written.extend(targets.map(|register| (table, register)));
        clauses.extend(numbers(flow, "conjunction("));
        verdicts.extend(numbers(flow, "conj_id="));
    }
    let carried = Vec::from_iter(read.difference(&written));
    ensure!(
        carried.is_empty(),
        "these tables read another's register: {carried:?}"
    );
    ensure!(
        clauses.last().is_some_and(|&highest| highest < 1 << 31),
        "conjunction ids: {clauses:?}"
    );
    same("the conjunctions with a verdict", verdicts, clauses)
}
