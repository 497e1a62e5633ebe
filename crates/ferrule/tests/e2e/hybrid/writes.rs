//! What is written to netfilter, and what is not.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, json, wait_until};

use super::policy::a_pair_of_any_address_counts_by_its_mac;
use super::rights::hide;
use super::scene::{MEMBERS_PORT, Scene, Trickle, choose_default, hybrid_host, rules, shell};

const FOREIGN: &str = "ipset create blocklist hash:net; ipset add blocklist 192.0.2.200
    iptables -P FORWARD DROP
    iptables -N OTHER; iptables -A OTHER -m set --match-set blocklist src -j DROP
    iptables -A FORWARD -j OTHER
    iptables -A INPUT -p tcp --dport 9 -m comment --comment 'not for neutron-openvswi' -j DROP
    iptables -t nat -A PREROUTING -p udp -j DNAT --to-destination 192.0.2.201
    ip6tables -t raw -A PREROUTING -p udp --dport 9 -j CT --notrack";

/// Puts programs ahead of the real ones that note what they are fed.
fn spy(host: &Hypervisor) -> Result<()> {
    let script = r#"mount -t tmpfs spy /usr/local/sbin; cd /usr/local/sbin; : >fed
        for tool in iptables-restore ip6tables-restore ipset; do
            printf '#!/bin/sh\n/usr/bin/tee -a /usr/local/sbin/fed | /usr/sbin/%s "$@"\n' $tool >$tool
            chmod +x $tool
        done"#;
    shell(host, script).map(drop)
}

/// The changes since this was last asked.
fn written(host: &Hypervisor) -> Result<Vec<String>> {
    let fed = shell(host, "cat /usr/local/sbin/fed; : >/usr/local/sbin/fed")?;
    let changes = fed
        .lines()
        .filter(|line| !line.starts_with('*') && *line != "COMMIT");
    Ok(changes.map(str::to_owned).collect())
}

fn foreign_state(host: &Hypervisor) -> Result<Vec<String>> {
    let state = rules(host, "nft")? + &host.run(&["ipset", "save", "blocklist"])?;
    let is_foreign =
        |line: &&str| !line.contains("neutron-openvswi-") && !line.ends_with(" ACCEPT");
    Ok(state
        .lines()
        .filter(is_foreign)
        .map(str::to_owned)
        .collect())
}

pub fn only_differences_are_written_and_only_to_our_own(cloud: &Cloud) -> Result<()> {
    let (neutron, host) = (cloud.neutron(), hybrid_host(cloud, Agent::Ferrule).build()?);
    choose_default(&host, "nft")?;
    shell(&host, FOREIGN)?;
    let foreign = foreign_state(&host)?;
    spy(&host)?;
    host.start_agent()?;
    let scene = Scene::new(cloud, &host)?;
    scene.ensure_enforced()?;

    // Every shape of rule must come back from the kernel as it went in.
    let rule = |family, protocol, low: Option<u16>, high: Option<u16>| json!({"direction": "ingress", "ethertype": family, "protocol": protocol, "port_range_min": low, "port_range_max": high});
    let odd = neutron.security_group(&[
        rule("IPv4", "hopopt", None, None),
        rule("IPv4", "ipip", None, None),
        rule("IPv4", "253", None, None),
        rule("IPv4", "icmp", Some(255), None),
        rule("IPv4", "icmp", Some(255), Some(1)),
        rule("IPv4", "icmp", Some(8), Some(0)),
        rule("IPv4", "dccp", Some(5), Some(9)),
        rule("IPv6", "udplite", Some(5), Some(5)),
        rule("IPv6", "ah", None, None),
        rule("IPv6", "icmp", Some(128), None),
    ])?;
    let pairs = json!([{"ip_address": "0.0.0.0/0"}, {"ip_address": "2001:db8:5::/48"}]);
    let stateless = neutron.create("security_group", json!({"stateful": false}))?;
    let mut guests = Vec::new();
    for fields in [
        json!({"security_groups": [odd], "allowed_address_pairs": pairs}),
        json!({"security_groups": [stateless["id"]]}),
        json!({"port_security_enabled": false}),
    ] {
        guests.push(host.boot_with(&scene.network, fields)?);
    }
    ensure!(
        written(&host)?.iter().any(|line| line.contains("--u32")),
        "the spy saw nothing"
    );

    host.terminate_agent()?;
    host.start_agent()?;
    // Once this has been written, so has anything that the restart brought.
    let member = neutron.create_port(&scene.network, json!({"security_groups": [scene.group]}))?;
    let (set, address) = (scene.set_name(), member.ipv4()?.to_string());
    wait_until("the new member", || {
        host.run(&["ipset", "test", &set, &address]).map(|_| true)
    })?;
    let changes = written(&host)?;
    ensure!(
        changes
            == [
                format!("create {set} hash:net family inet"),
                format!("add {set} {address}/32")
            ],
        "{changes:#?}"
    );

    let ssh = json!({"security_group_id": scene.group, "direction": "ingress", "protocol": "tcp", "port_range_min": 22, "port_range_max": 22});
    neutron.create("security_group_rule", ssh)?;
    wait_until("the new rule", || {
        Ok(rules(&host, "nft")?.contains("--dport 22 "))
    })?;
    let changes = written(&host)?;
    ensure!(
        changes.len() == 2 && changes.iter().all(|line| line.starts_with("-A")),
        "{changes:#?}"
    );

    for guest in guests
        .iter()
        .chain([&scene.server, &scene.member, &scene.outsider])
    {
        guest.unplug()?;
    }
    wait_until("all that is ours to go", || {
        Ok(!rules(&host, "nft")?.contains("neutron-openvswi-")
            && host.run(&["ipset", "list", "-n"])? == "blocklist")
    })?;
    ensure!(
        foreign_state(&host)? == foreign,
        "{foreign:#?} became {:#?}",
        foreign_state(&host)?
    );
    let log = host.agent_log();
    ensure!(
        !log.contains(" ERROR ") && !log.contains("Cannot delete"),
        "{log}"
    );
    Ok(())
}

pub fn members_work_without_ipset(cloud: &Cloud) -> Result<()> {
    let host = hybrid_host(cloud, Agent::Ferrule)
        .set("securitygroup", "enable_ipset", "false")
        .build()?;
    choose_default(&host, "nft")?;
    hide(&host, "ipset")?;
    host.start_agent()?;
    let scene = Scene::new(cloud, &host)?;
    scene.ensure_enforced()?;

    let own_groups = &scene.outsider.port().json["security_groups"];
    scene.admit_outsider(cloud)?;
    let requests = Trickle::of_requests(&scene.outsider, &scene.server, MEMBERS_PORT + 1)?;
    wait_until("requests", || Ok(!requests.arrivals()?.is_empty()))?;

    cloud.neutron().update_port(
        scene.outsider.port(),
        json!({"security_groups": own_groups}),
    )?;
    let as_member = format!("-d {}/32", scene.outsider.ip()?);
    wait_until("the member to go", || {
        Ok(!rules(&host, "nft")?.contains(&as_member))
    })?;
    scene.ensure_enforced()?;
    requests.arrivals()?;
    scene.ensure_enforced()?;
    ensure!(
        requests.arrivals()?.is_empty(),
        "the former member's connection goes on"
    );
    a_pair_of_any_address_counts_by_its_mac(cloud, &host, &scene)
}
