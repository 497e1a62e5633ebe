//! `status`, `ports`, `networks`, `tunnels`, `explain` and `flows`.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, NetworkType, json, start_all};
use plan::pipeline::COOKIE;
use serde_json::Value;

use super::{comes_to_say, json_of, list_of, says};
use crate::network::support::{Source, boot_on, wait_for_unicast_flow};
use crate::support::{MANAGED, live_tag, same, vsctl};

fn has(object: &Value, wanted: Value) -> Result<()> {
    let mut wanted = wanted.as_object().into_iter().flatten();
    wanted.try_for_each(|(key, value)| same(&format!("{key} in {object}"), &object[key], value))
}

pub fn the_commands_show_what_the_switch_has(cloud: &Cloud) -> Result<()> {
    let native =
        || (cloud.host(Agent::Ferrule)).set("securitygroup", "firewall_driver", "openvswitch");
    let ([host, peer], neutron) = (start_all([native(), native()])?, cloud.neutron());
    let network = neutron.network(NetworkType::Vxlan)?;
    let ssh = json!({"direction": "ingress", "protocol": "tcp", "port_range_min": 22, "port_range_max": 22});
    let group = neutron.security_group(&[ssh])?;
    let guest = host.boot_with(&network, json!({"security_groups": [group]}))?;
    let [disabled, remote] = boot_on(cloud, [&host, &peer], &network)?;
    wait_for_unicast_flow(&host, Source::Populated, &remote, true)?;
    neutron.update_port(disabled.port(), json!({"admin_state_up": false}))?;
    let (port, explain_disabled) = (guest.port(), format!("explain {}", disabled.port().id));
    comes_to_say(
        &host,
        &explain_disabled,
        3,
        &["is down", "administratively", "reported down"],
    )?;

    let status = json_of(&host, "status", 0)?;
    has(
        &status,
        json!({
            "host": host.name(), "ready": true, "awaiting": [], "firewall": "openvswitch",
            "ports": {"up": 1, "waiting": 0, "down": 1}, "networks": 1, "tunnels": 1,
        }),
    )?;
    let (tag, ports) = (live_tag(&host, port)?, list_of(&host, "ports")?);
    let listed = ports
        .iter()
        .find(|it| it["id"] == port.id)
        .context("it is not listed")?;
    has(
        listed,
        json!({
            "name": port.tap(), "state": "up", "ofport": host.ofport(port)?, "local_vlan": tag,
            "network": network.id, "mac": port.json["mac_address"], "addresses": port.ips,
            "security_groups": [group],
        }),
    )?;
    let segment = &neutron.show("network", &network.id)?["provider:segmentation_id"];
    has(
        &list_of(&host, "networks")?[0],
        json!({
            "id": network.id, "local_vlan": tag, "network_type": "vxlan", "segmentation_id": segment,
            "ports": 1, "peers": [peer.local_ip()],
        }),
    )?;
    has(
        &list_of(&host, "tunnels")?[0],
        json!({"tunnel_type": "vxlan", "remote_ip": peer.local_ip()}),
    )?;

    let mut pages = says(
        &host,
        "status",
        0,
        &["ready", "br-tun", "1 up, 0 waiting, 1 down"],
    )?;
    pages += &says(&host, "ports", 0, &[&port.tap(), "down: "])?;
    pages += &says(&host, "networks", 0, &[&network.id])?;
    pages += &says(&host, "tunnels", 0, &[&peer.local_ip().to_string()])?;
    let is_up = format!("Port {} is up", port.id);
    let wanted = [
        &is_up,
        "has ofport",
        "reported up",
        " ms ",
        &group,
        "22",
        "Flows",
    ];
    for name in [
        &port.id,
        &port.id[..8],
        &port.tap(),
        &port.mac.to_string(),
        &port.ips[0].to_string(),
    ] {
        comes_to_say(&host, &format!("explain {name}"), 0, &wanted)?;
    }
    pages += &says(&host, &format!("explain {}", port.tap()), 0, &[])?;
    pages += &says(&host, &explain_disabled, 3, &[])?;
    ensure!(
        !pages.contains("guest:guest"),
        "a password is shown: {pages}"
    );
    fs::write(cloud.logs().join("pages.txt"), pages)?;
    says(
        &host,
        "explain tapnothing",
        1,
        &["no port on this host fits"],
    )?;

    let flows = list_of(&host, "flows")?;
    vsctl(
        &host,
        "add-br br-copy -- set Bridge br-copy datapath_type=netdev fail_mode=secure",
    )?;
    let ofctl = |words: &[&str]| host.switch().ofctl(&[&["-OOpenFlow14"], words].concat());
    let dump = |bridge| {
        let dump = ofctl(&["--no-stats", "dump-flows", bridge])?;
        let written = dump.lines().filter(|flow| !flow.contains(" hard_timeout="));
        Ok::<_, anyhow::Error>(BTreeSet::from_iter(written.map(str::to_owned)))
    };
    for bridge in MANAGED {
        let ours = flows.iter().filter(|flow| flow["bridge"] == bridge);
        let line =
            |flow: &Value| format!("cookie={COOKIE},{}\n", flow["flow"].as_str().unwrap_or(""));
        let file = cloud.logs().join(bridge);
        fs::write(&file, String::from_iter(ours.map(line)))?;
        ofctl(&["replace-flows", "br-copy", &file.to_string_lossy()])?;
        same("the flows that are listed", dump("br-copy")?, dump(bridge)?)?;
    }
    let is_named = |flow: &Value| flow["table_name"].is_string() && flow["owners"][0].is_string();
    same(
        "a nameless flow",
        flows.iter().find(|flow| !is_named(flow)),
        None,
    )?;
    let of_port = list_of(&host, &format!("flows --port {}", port.tap()))?;
    let of_network = list_of(&host, &format!("flows --network {}", &network.id[..8]))?;
    ensure!(!of_port.is_empty() && of_port.iter().all(|flow| of_network.contains(flow)));
    ensure!(of_port.len() < of_network.len() && of_network.len() < flows.len());
    let of_group = says(&host, &format!("flows --group {group}"), 0, &["dst=22"])?;
    ensure!(!of_group.contains("br-tun"), "{of_group}");

    disabled.unplug()?;
    comes_to_say(
        &host,
        &explain_disabled,
        3,
        &["was removed from the switch"],
    )?;
    let unplugged = host.create_port(&network)?;
    comes_to_say(
        &host,
        &format!("explain {}", unplugged.id),
        3,
        &["bound here, awaiting the plug"],
    )?;

    // With every folder on the way open to all, only the agent's own modes keep others out.
    let folder = host.switch().run_dir().to_string_lossy();
    let connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])";
    let socket = format!("{folder}/ferrule/admin.sock");
    let connect_as = |user| {
        host.run(&[
            "setpriv",
            "--reuid",
            user,
            "/usr/bin/python3",
            "-c",
            connect,
            &socket,
        ])
    };
    host.run(&["chmod", "755", &folder])?;
    connect_as("root")?;
    let refusal = connect_as("nobody").err().context("anyone can connect")?;
    ensure!(
        refusal.to_string().contains("Permission denied"),
        "{refusal}"
    );
    Ok(())
}

pub fn status_says_what_start_up_awaits(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).build()?;
    says(&host, "status", 1, &["cannot reach the agent"])?;
    host.set_management_link(false)?;
    host.switch().stop_ovsdb()?;
    host.spawn_agent()?;
    comes_to_say(&host, "status", 3, &["awaiting OVSDB"])?;
    host.switch().start_ovsdb()?;
    comes_to_say(
        &host,
        "status",
        3,
        &["awaiting the message broker, the Neutron server"],
    )?;
    host.set_management_link(true)?;
    comes_to_say(&host, "status", 0, &["ready"])?;

    // Heartbeats alone would take a minute.
    let log = crate::support::Log::from_now(&host);
    host.set_management_link(false)?;
    lab::wait_until_within(
        "the cut to be noticed",
        std::time::Duration::from_secs(25),
        || says(&host, "status", 3, &["awaiting the message broker"]).map(|_| true),
    )?;
    host.set_management_link(true)?;
    log.wait_for(&["connected to the message broker"])?;
    comes_to_say(&host, "status", 0, &["ready"])
}
