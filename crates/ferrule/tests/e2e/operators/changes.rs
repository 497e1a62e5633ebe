//! `ferrule changes`, and the names by which a port is found.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use lab::{Agent, Cloud, Guest, Hypervisor, Network, NetworkType, json, start_all, wait_for};
use serde_json::Value;

use super::{comes_to_say, json_of, list_of, says};
use crate::support::{Log, same, vsctl, wait_for_tables};

const INSTANCE: &str = "7e57ab1e-0000-4000-8000-000000000001";

/// Waits for a change of this kind whose text has all `phrases`.
fn recorded(host: &Hypervisor, kind: &str, phrases: &[&str]) -> Result<Value> {
    wait_for(&format!("a change of kind {kind} with {phrases:?}"), || {
        Ok(list_of(host, "changes")?.into_iter().find(|it| {
            let text = it["text"].as_str().unwrap_or_default();
            it["kind"] == kind && phrases.iter().all(|phrase| text.contains(phrase))
        }))
    })
}

/// The same for a push, which must be logged with its request id too.
fn pushed(host: &Hypervisor, kind: &str, phrases: &[&str]) -> Result<()> {
    let change = recorded(host, kind, phrases)?;
    let request = change["request_ids"][0]
        .as_str()
        .filter(|id| id.starts_with("req-"));
    let request = request.with_context(|| format!("no request id in {change}"))?;
    let log = host.agent_log();
    let is_it = |line: &str| {
        [" INFO ", request]
            .iter()
            .chain(phrases)
            .all(|it| line.contains(it))
    };
    ensure!(log.lines().any(is_it), "not logged: {change}");
    Ok(())
}

pub fn the_journal_tells_what_changed_across_a_restart(cloud: &Cloud) -> Result<()> {
    let host = || {
        (cloud.host(Agent::Ferrule))
            .set("securitygroup", "firewall_driver", "openvswitch")
            .set("agent", "arp_responder", "true")
    };
    let ([host, peer], neutron) = (start_all([host(), host()])?, cloud.neutron());
    let network = neutron.network(NetworkType::Vxlan)?;
    let (clients, others) = (neutron.security_group(&[])?, neutron.security_group(&[])?);
    let servers = neutron.security_group(&[json!({"remote_group_id": clients})])?;
    let admit = |group: &str, port: u16| {
        let rule = json!({"security_group_id": group, "direction": "ingress", "protocol": "tcp",
            "port_range_min": port, "port_range_max": port});
        let rule = neutron.create("security_group_rule", rule)?;
        anyhow::Ok(format!(
            "security-group-rules/{}",
            rule["id"].as_str().context("no id")?
        ))
    };
    let fields = json!({"name": "web", "device_id": INSTANCE, "security_groups": [servers]});
    let web = host.boot_with(&network, fields)?;
    let other = host.boot_with(&network, json!({"security_groups": [others]}))?;
    let remote = peer.boot_with(&network, json!({"security_groups": [clients]}))?;
    let (id, other_id, remote_ip) = (&web.port().id, &other.port().id, remote.ip()?);
    pushed(&host, "binding", &[id, "is bound to host"])?;
    recorded(&host, "up", &[id])?;
    pushed(
        &host,
        "members",
        &[&clients, &format!("{remote_ip}/32 joined")],
    )?;
    ports_are_found_by_any_name(&host, &network, &web)?;
    remote_ports_are_placed(&host, &peer, &remote)?;
    super::check::only_real_changes_are_listed(&host)?;

    neutron.delete(&admit(&servers, 22)?)?;
    let doomed = admit(&servers, 80)?;
    admit(&others, 81)?;
    pushed(&host, "rule_added", &[&servers, "ingress IPv4 tcp/22"])?;
    pushed(&host, "rule_removed", &[&servers, "ingress IPv4 tcp/22"])?;
    recorded(&host, "rule_added", &["tcp/81"])?;
    let edits =
        json!({"security_groups": [], "port_security_enabled": false, "admin_state_up": false});
    neutron.update_port(other.port(), edits)?;
    let lost = format!("lost security group {others}");
    pushed(
        &host,
        "port",
        &[
            other_id,
            &lost,
            "port security turned off",
            "administratively down",
        ],
    )?;
    recorded(&host, "down", &[other_id, "administratively down"])?;
    neutron.update_port(
        web.port(),
        json!({"allowed_address_pairs": [{"ip_address": "192.0.2.77"}]}),
    )?;
    pushed(&host, "port", &[id, "gained address pair 192.0.2.77/32"])?;
    let foreign = "table=20,priority=50,dl_dst=02:00:00:00:00:77,actions=drop";
    host.switch()
        .ofctl(&["-OOpenFlow13", "add-flow", "br-tun", foreign])?;
    recorded(&host, "foreign", &["br-tun", "02:00:00:00:00:77"])?;
    vsctl(
        &host,
        &format!("set Port {} tag=999", web.port().ovs_name()),
    )?;
    recorded(&host, "drift", &[&web.port().ovs_name()])?;
    comes_to_say(&host, "explain web", 0, &[])?;

    let of_web = || {
        let page = says(
            &host,
            "changes --port web",
            0,
            &["tcp/22", "joined", "192.0.2.77", "Drift", "req-"],
        )?;
        ensure!(
            !page.contains("tcp/81") && !page.contains(other_id),
            "{page}"
        );
        Ok(page)
    };
    of_web()?;

    // A reload that plans all anew and a restart record only themselves, and what changed meanwhile.
    let since = Timestamp::now();
    host.set("ovs", "bridge_mac_table_size", "40000")?;
    says(&host, "reload", 0, &["bridge_mac_table_size"])?;
    comes_to_say(&host, "status", 0, &[])?;
    ensure!(host.terminate_agent()?.status.success());
    std::fs::write(cloud.logs().join("changes.txt"), of_web()?)?;
    says(
        &host,
        "changes --port nobody",
        1,
        &["no port in the journal fits"],
    )?;
    neutron.delete(&doomed)?;
    let log = Log::from_now(&host);
    host.start_agent()?;
    log.wait_for(&[id, "is up on"])?;
    comes_to_say(
        &host,
        &format!("explain {other_id}"),
        3,
        &["administratively down"],
    )?;
    other.unplug()?;
    recorded(&host, "removed", &[other_id])?;
    let page = says(&host, &format!("changes --since {since}"), 0, &["tcp/80"])?;
    let changes = list_of(&host, &format!("changes --since {since}"))?;
    let kinds = Vec::from_iter(changes.iter().filter_map(|it| it["kind"].as_str()));
    same(
        &page,
        kinds,
        ["reload", "stop", "start", "rule_removed", "removed"],
    )?;
    of_web().map(drop)
}

fn ports_are_found_by_any_name(host: &Hypervisor, network: &Network, web: &Guest) -> Result<()> {
    for name in ["web", INSTANCE, &INSTANCE[..8]] {
        let found = json_of(host, &format!("explain {name}"), 0)?;
        let shown = ["id", "port_name", "device_id", "project_id"].map(|key| &found["port"][key]);
        let wanted = ["id", "name", "device_id", "project_id"].map(|key| &web.port().json[key]);
        same(name, shown, wanted)?;
        let time: Timestamp = found["history"][0]["time"]
            .as_str()
            .context("no time")?
            .parse()?;
        ensure!(
            (0..600).contains(&Timestamp::now().duration_since(time).as_secs()),
            "{time}"
        );
    }
    says(host, "ports", 0, &["web", &INSTANCE[..8]])?;
    says(host, "flows --port web", 0, &[&web.port().ovs_name()])?;

    let stuck = host.create_port_with(
        network,
        json!({"name": "stuck", "device_id": INSTANCE, "security_groups": []}),
    )?;
    for name in [
        "stuck".into(),
        stuck.id[..8].into(),
        stuck.tap(),
        stuck.mac.to_string(),
        stuck.ipv4()?.to_string(),
    ] {
        comes_to_say(
            host,
            &format!("explain {name}"),
            3,
            &[&stuck.id, "bound here, awaiting the plug"],
        )?;
    }
    says(
        host,
        &format!("explain {INSTANCE}"),
        1,
        &["fits 2 ports", "(not plugged)"],
    )?;
    says(host, "capture stuck", 1, &["has no device"]).map(drop)
}

fn remote_ports_are_placed(host: &Hypervisor, peer: &Hypervisor, remote: &Guest) -> Result<()> {
    wait_for_tables(host)?;
    let (mac, address) = (
        remote.mac().to_string().to_lowercase(),
        remote.ip()?.to_string(),
    );
    let place = format!("tunnel address {}", peer.local_ip());
    for name in [&mac, &address] {
        comes_to_say(host, &format!("explain {name}"), 1, &[&place])?;
    }
    let remark = format!("({address} at host {})", peer.local_ip());
    says(host, "flows", 0, &[&format!("remote MAC {mac}"), &remark]).map(drop)
}
