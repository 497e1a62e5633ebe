//! Every network type, beside Ferrule and beside the stock agent.

use anyhow::{Context, Result, ensure};
use lab::NetworkType::{Flat, Geneve, Gre, Local, Vlan, Vxlan};
use lab::{Agent, Cloud, Frame, Guest, Hypervisor, Mac, Physnet, Test, json, start_all, wait_for};

use super::support::*;
use super::underlay::{GENEVE, Outer, Transport, VXLAN, wait_for_route};

const ISOLATION_ROUNDS: usize = 5;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(each_type_joins_its_own_guests_and_no_others),
        Test::exclusive(tunnels_run_over_an_ipv6_underlay).restarting_server(),
    ]
}

fn each_type_joins_its_own_guests_and_no_others(cloud: &Cloud) -> Result<()> {
    let ferrule = || cloud.host(Agent::Ferrule).second_physnet();
    let [ours, twin, stock] = start_all([ferrule(), ferrule(), cloud.host(Agent::Stock)])?;
    let neutron = cloud.neutron();
    // Networks of different types and physnets share a number, which must not join them.
    let id = neutron.unused_segmentation_id();
    let numbered = || json!({"provider:segmentation_id": id});
    let mut groups: Vec<Vec<Guest>> = Vec::new();

    for kind in [Flat, Vlan, Vxlan, Gre, Geneve] {
        let fields = if kind == Flat { json!({}) } else { numbered() };
        let network = neutron.network_with(kind, fields)?;
        groups.push(plug_on([&ours, &stock, &twin], &network)?.into());
    }
    let mut on_second_physnet = numbered();
    on_second_physnet["provider:physical_network"] = Physnet::Second.name().into();
    for (kind, fields) in [
        (Vlan, on_second_physnet),
        (Vlan, json!({})),
        (Vxlan, json!({})),
    ] {
        let network = neutron.network_with(kind, fields)?;
        groups.push(plug_on([&ours, &twin], &network)?.into());
    }
    // A local network ends at its host.
    let local = neutron.network(Local)?;
    let [first, second, beside_stock, beside_twin] =
        boot_on(cloud, [&ours, &ours, &stock, &twin], &local)?;
    groups.extend([vec![first, second], vec![beside_stock], vec![beside_twin]]);

    for (index, group) in groups.iter().enumerate() {
        for other in &group[1..] {
            talk(&group[0], other).with_context(|| format!("network {index}"))?;
        }
    }
    let on_wire = |wire: lab::Nic, group: usize| {
        let guest: &Guest = &groups[group][0];
        wire.receives(&guest.nic(), &Frame::probe(guest.mac(), Mac::broadcast()))
    };
    for (group, physnet, vlan) in [
        (0, Physnet::First, None),
        (1, Physnet::First, Some(id)),
        (5, Physnet::Second, Some(id)),
    ] {
        let seen = on_wire(ours.provider_wire(physnet), group)?.vlan();
        ensure!(seen.map(u32::from) == vlan, "network {group}: {seen:?}");
    }
    for (group, transport) in [(2, VXLAN), (3, Transport::Gre), (4, GENEVE)] {
        let outer = Outer::of(&on_wire(ours.underlay_wire(), group)?)?;
        ensure!((outer.transport, outer.key) == (transport, id), "{outer:?}");
    }
    broadcasts_stay_within(&groups)?;
    if lab::on_kernel_datapath() {
        // The third host runs no stock agent there.
        return Ok(());
    }
    reports_as_the_stock_agent_does(cloud, &ours, &stock)
}

/// Every guest broadcasts, until all others of its group have heard it several times.
fn broadcasts_stay_within(groups: &[Vec<Guest>]) -> Result<()> {
    let mut members = Vec::new();
    for (group, guests) in groups.iter().enumerate() {
        for guest in guests {
            let probe = Frame::probe(guest.mac(), Mac::broadcast());
            members.push((group, probe, guest.nic().capture()?));
        }
    }
    let probes: Vec<_> = members
        .iter()
        .map(|(group, probe, _)| (*group, probe.clone()))
        .collect();
    wait_for("every broadcast to reach its own network", || {
        for (_, probe, socket) in &members {
            socket.send(probe)?;
        }
        let mut all_heard = true;
        for (group, own, socket) in &mut members {
            let frames = socket.frames()?;
            for (from, probe) in &probes {
                let heard = frames.iter().filter(|frame| frame.carries(probe)).count();
                if from == group && probe != own {
                    all_heard &= heard >= ISOLATION_ROUNDS;
                } else {
                    ensure!(heard == 0, "a broadcast went from group {from} to {group}");
                }
            }
        }
        Ok(all_heard.then_some(()))
    })
}

/// The stock agent is of the server's release, so the versions that it reports are the server's.
fn reports_as_the_stock_agent_does(
    cloud: &Cloud,
    ours: &Hypervisor,
    stock: &Hypervisor,
) -> Result<()> {
    let versions = reported_versions(cloud, stock)?;
    let wanted =
        ["Port", "Network", "Subnet", "Trunk", "SubPort"].map(|kind| (kind, &versions[kind]));
    let wanted = json!(std::collections::BTreeMap::from(wanted));
    let reported = reported_versions(cloud, ours)?;
    ensure!(reported == wanted, "{reported} is not of {versions}");

    let (ours, stock) = (agent_record(ours)?, agent_record(stock)?);
    let sorted = |value: &serde_json::Value| {
        let mut value = value.clone();
        if let Some(list) = value.as_array_mut() {
            list.sort_by_key(ToString::to_string);
        }
        value
    };
    for path in [
        "/binary",
        "/topic",
        "/configurations/integration_bridge",
        "/configurations/tunnel_types",
        "/configurations/l2_population",
        "/configurations/arp_responder_enabled",
        "/configurations/enable_distributed_routing",
        "/configurations/in_distributed_mode",
        "/configurations/extensions",
        "/configurations/datapath_type",
        "/configurations/ovs_capabilities/datapath_types",
        "/configurations/ovs_capabilities/iface_types",
        "/configurations/vhostuser_socket_dir",
        "/configurations/ovs_hybrid_plug",
        "/configurations/baremetal_smartnic",
    ] {
        let (ours, stock) = (ours.pointer(path), stock.pointer(path));
        ensure!(
            ours.is_some() && ours.map(sorted) == stock.map(sorted),
            "{path} is {ours:?}, and the stock agent's {stock:?}"
        );
    }
    Ok(())
}

fn tunnels_run_over_an_ipv6_underlay(cloud: &Cloud) -> Result<()> {
    cloud.restart_server(&[("ml2", "overlay_ip_version", "6")])?;
    let agents = [Agent::Ferrule, Agent::Ferrule, Agent::Stock];
    let [ours, twin, stock] = start_all(agents.map(|agent| cloud.host(agent).ipv6_underlay()))?;
    let mut networks = Vec::new();
    for (kind, transport) in [(Vxlan, VXLAN), (Gre, Transport::Gre), (Geneve, GENEVE)] {
        let network = cloud.neutron().network(kind)?;
        let guests = plug_on([&stock, &ours, &twin], &network)?;
        networks.push((kind, transport, network, guests));
    }
    for (kind, transport, network, [far, guest, near]) in networks {
        for (host, other) in [(&twin, &near), (&stock, &far)] {
            talk(&guest, other).context(kind.name())?;
            wait_for_route((&ours, &guest), other.mac(), &[host.local_ip()])?;
            let probe = Frame::probe(guest.mac(), other.mac());
            let outer = Outer::of(&ours.underlay_wire().receives(&guest.nic(), &probe)?)?;
            ensure!(
                outer.source.is_ipv6()
                    && (outer.source, outer.destination) == (ours.local_ip(), host.local_ip())
                    && (outer.transport, Some(outer.key)) == (transport, network.segmentation_id),
                "{outer:?}"
            );
        }
    }
    // An IPv6 tunnel's name does not tell its peer, so one that is pointed elsewhere has two.
    let remote_ip = |name: &str| {
        let words = ["--if-exists", "get", "Interface", name, "options:remote_ip"];
        ours.switch().vsctl(&words)
    };
    let tunnel = tunnels(&ours)?.pop_first().context("there is no tunnel")?;
    let peer = remote_ip(&tunnel)?;
    let stray = r#"options:remote_ip="fdff::1""#;
    ours.switch().vsctl(&["set", "Interface", &tunnel, stray])?;
    wait_for_value("the tunnel's peer", peer, || remote_ip(&tunnel))?;

    // Older agents name these tunnels by another hash.
    if crate::support::is_oldest_neutron() {
        return Ok(());
    }
    // Both agents have a tunnel of each type to the third host, and must name it alike.
    let shared = wait_for("three tunnels with the stock agent's names", || {
        let shared = &tunnels(&ours)? & &tunnels(&stock)?;
        Ok((shared.len() == TUNNEL_TYPES.len()).then_some(shared))
    })?;
    // The kernel's datapath needs `ip6gre`, where the lab's would also carry plain `gre`.
    for name in shared {
        let words = [
            "--if-exists",
            "get",
            "Interface",
            &name,
            "type",
            "options:packet_type",
        ];
        let (ours, stock) = (ours.switch().vsctl(&words)?, stock.switch().vsctl(&words)?);
        ensure!(
            ours == stock,
            "{name} is {ours:?}, and the stock agent's {stock:?}"
        );
    }
    Ok(())
}
