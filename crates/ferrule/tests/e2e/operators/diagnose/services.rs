//! DHCP and routers, hosts that cannot be asked, and asking from a machine without an agent.

use std::thread;

use anyhow::{Result, anyhow, ensure};
use lab::{Agent, Cloud, NetworkType, Signal, json, start_all};

use super::*;
use crate::operators::says;
use crate::support::same;

pub fn missing_leases_and_routes_are_found(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let [node, compute] = start_all([host(cloud, HYBRID), host(cloud, NATIVE)])?;
    let (network, other) = (
        neutron.network(NetworkType::Vxlan)?,
        neutron.network(NetworkType::Vxlan)?,
    );
    let group = open_group(cloud)?;
    let (client, neighbour) = (
        End::boot(&compute, &network, &group)?,
        End::boot(&node, &network, &group)?,
    );
    let beyond = End::boot(&node, &other, &group)?;

    mentions(
        &fails(&client, "dhcp", "no_dhcp_reply", &compute)?,
        "no DHCP agent has a port",
    )?;
    // Nobody thought of DHCP, but the guest has asked in vain.
    for (from, to) in [(&client, &neighbour), (&neighbour, &client)] {
        ensure!(
            from.guest
                .run(&["udhcpc", "-fnq", "-t2", "-T1", "-i", "eth0", "-s", "true"])
                .is_err()
        );
        mentions(
            &fails(from, to.id(), "no_dhcp_reply", from.host)?,
            "has asked for an address",
        )?;
    }
    mentions(
        &is_cut(&client, &beyond, "no_route", &compute)?,
        "no router has the gateway address",
    )?;

    let router = neutron.router(json!({}))?;
    thread::scope(|scope| {
        let dhcp = scope.spawn(|| node.serve_dhcp(&network));
        node.serve_router(&router)?;
        dhcp.join().map_err(|_| anyhow!("serving DHCP panicked"))?
    })?;
    let attach = |network: &Network| {
        neutron.wait_for_status(
            &neutron.add_router_interface(&router, &network.subnet_ids[0])?,
            "ACTIVE",
        )
    };
    attach(&network)?;
    mentions(
        &fails(&client, beyond.id(), "no_route", &compute)?,
        "no interface on any other network",
    )?;
    attach(&other)?;
    client.guest.dhcp()?;
    client.guest.ping(&beyond.guest)?;
    mentions(
        &diagnose(&client, beyond.id(), "unknown")?,
        &format!("the inside of router {router}"),
    )?;
    keep_page(cloud, &client, &beyond.guest.ip()?.to_string())?;
    fails(
        &client,
        &format!("{} tcp/23", beyond.id()),
        "ingress_rule",
        &node,
    )?;
    // The way there is whole, and the way back is not.
    let unrouted = End::boot(&node, &neutron.network(NetworkType::Vxlan)?, &group)?;
    is_cut(&client, &unrouted, "no_route", &node)?;

    let mut heard = client.guest.nic().capture()?;
    for end in [&client, &neighbour] {
        mentions(&diagnose(end, "dhcp", "passes")?, "makes an offer")?;
    }
    let is_offer = |frame: &&lab::Frame| {
        frame.ethertype() == Some(0x800) && frame.payload().get(20..24) == Some(&[0, 67, 0, 68])
    };
    same(
        "offers that reach the guest",
        heard.frames()?.iter().filter(is_offer).count(),
        0,
    )?;
    let namespace = format!("qdhcp-{}", network.id);
    node.run(&[
        "ip", "netns", "exec", &namespace, "iptables", "-I", "INPUT", "-p", "udp", "-j", "DROP",
    ])?;
    for end in [&client, &neighbour] {
        mentions(
            &fails(end, "dhcp", "no_dhcp_reply", &node)?,
            "makes no offer",
        )?;
    }
    Ok(())
}

pub fn what_cannot_be_seen_is_unknown_and_the_fleet_names_it(cloud: &Cloud) -> Result<()> {
    let stock = (cloud.host(Agent::Stock)).set("securitygroup", "firewall_driver", NATIVE);
    let [ours, second, stock] = start_all([host(cloud, NATIVE), host(cloud, NATIVE), stock])?;
    let (network, group) = (
        cloud.neutron().network(NetworkType::Vxlan)?,
        open_group(cloud)?,
    );
    let instance = model::Uuid::new_v4();
    let fields = json!({"security_groups": [group], "name": format!("web-{instance}"), "device_id": instance});
    let named = End {
        host: &second,
        guest: second.boot_with(&network, fields)?,
    };
    let (near, far) = (
        End::boot(&ours, &network, &group)?,
        End::boot(&stock, &network, &group)?,
    );
    near.guest.ping(&far.guest)?;
    near.guest.ping(&named.guest)?;
    mentions(
        &diagnose(&near, far.id(), "unknown")?,
        "such as the stock one",
    )?;

    // The controller has the broker's address, and nothing else.
    let file = cloud.logs().join("broker.ini");
    let config = fs::read_to_string(ours.config_file())?;
    let url = config
        .lines()
        .find(|line| line.starts_with("transport_url"))
        .context("no URL")?;
    fs::write(&file, format!("[DEFAULT]\n{url}\n"))?;
    let (address, mac) = (named.guest.ip()?.to_string(), named.guest.mac().to_string());
    for name in [
        instance.to_string(),
        format!("web-{instance}"),
        address,
        mac,
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferrule"));
        let output = command
            .args([
                "diagnose",
                near.id(),
                &name,
                "tcp/22",
                "--json",
                "--config-file",
            ])
            .arg(&file)
            .output()?;
        let report: Value = serde_json::from_slice(&output.stdout)?;
        ensure!(
            output.status.success() && report["to"]["port"] == named.id(),
            "{name}: {report:#}"
        );
        same(
            "the project",
            &report["to"]["project_id"],
            &named.guest.port().json["project_id"],
        )?;
    }
    says(
        &ours,
        &format!("diagnose {} nothing", near.id()),
        1,
        &["no port fits"],
    )?;

    // A host that can open no new connection asks by its agent's.
    let no_connections = ["OUTPUT", "-p", "tcp", "--syn", "-j", "REJECT"];
    ours.run(&[&["iptables", "-I"], &no_connections[..]].concat())?;
    says(&ours, "fleet", 1, &["cannot reach the broker"])?;
    passes(&near, &named)?;
    ours.run(&[&["iptables", "-D"], &no_connections[..]].concat())?;

    // Other tests' hosts come and go, so the exit status says nothing here.
    let fleet =
        || Ok::<Value, anyhow::Error>(serde_json::from_str(&ferrule(&ours, "fleet --json")?.text)?);
    let entry = |fleet: &Value, host: &Hypervisor| {
        let mut hosts = fleet["hosts"].as_array().into_iter().flatten();
        hosts
            .find(|it| it["host"] == host.name())
            .cloned()
            .unwrap_or_default()
    };
    let all = fleet()?;
    let status = &entry(&all, &second)["status"];
    ensure!(
        status["ready"] == true
            && status["ports"]["up"] == 1
            && status["health"]["uplinks"][0]["up"] == true,
        "{all:#}"
    );
    ensure!(
        all["other_hosts"]
            .as_array()
            .is_some_and(|it| it.contains(&json!(stock.name()))),
        "{all:#}"
    );
    second.signal_agent(Signal::SIGSTOP)?;
    thread::scope(|scope| {
        let listing = scope.spawn(|| says(&ours, "fleet", 3, &[second.name(), "NO ANSWER"]));
        mentions(&diagnose(&near, named.id(), "unknown")?, "does not answer")?;
        listing.join().map_err(|_| anyhow!("the fleet panicked"))?
    })?;
    second.signal_agent(Signal::SIGCONT)?;
    second.terminate_agent()?;
    same(
        "a stopped agent",
        &entry(&fleet()?, &second)["error"],
        &json!("its agent is not listening on the broker"),
    )?;
    ensure!(
        !stock.agent_log().contains("ferrule"),
        "the stock agent was disturbed"
    );
    Ok(())
}
