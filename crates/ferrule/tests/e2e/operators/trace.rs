//! `ferrule trace`, held against real connections.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Guest, Network, NetworkType, json, start_all};

use super::{comes_to_say, json_of, says};
use crate::network::support::{Source, wait_for_unicast_flow};
use crate::support::{add_port_line, same, vsctl};

pub fn verdicts_are_those_of_real_packets_under_openvswitch(cloud: &Cloud) -> Result<()> {
    compare(cloud, "openvswitch")
}

pub fn verdicts_are_those_of_real_packets_under_iptables_hybrid(cloud: &Cloud) -> Result<()> {
    compare(cloud, "iptables_hybrid")
}

fn connects(from: &Guest, to: &Guest, port: u16, patience: Duration) -> Result<bool> {
    let listener = to.enter(|| Ok(TcpListener::bind((to.ip()?, port))?))?;
    let address = listener.local_addr()?;
    from.enter(|| Ok(TcpStream::connect_timeout(&address, patience).is_ok()))
}

fn compare(cloud: &Cloud, driver: &str) -> Result<()> {
    let host = || (cloud.host(Agent::Ferrule)).set("securitygroup", "firewall_driver", driver);
    let ([host, peer], neutron) = (start_all([host(), host()])?, cloud.neutron());
    let network = neutron.dual_stack_network(NetworkType::Vxlan)?;
    let (clients, servers) = (neutron.security_group(&[])?, neutron.security_group(&[])?);
    let admit = |port: u16, ethertype: &str| {
        let rule = neutron.create("security_group_rule", json!({
            "security_group_id": servers, "direction": "ingress", "protocol": "tcp", "ethertype": ethertype,
            "port_range_min": port, "port_range_max": port, "remote_group_id": clients,
        }))?;
        rule["id"]
            .as_str()
            .map(str::to_owned)
            .context("the rule has no id")
    };
    let (ssh, web, ssh6) = (admit(22, "IPv4")?, admit(80, "IPv4")?, admit(22, "IPv6")?);
    let member_of = |group: &str| json!({"security_groups": [group]});
    let remote = peer.boot_with(&network, member_of(&clients))?;
    let client = host.boot_with(&network, member_of(&clients))?;
    let server = host.boot_with(&network, member_of(&servers))?;
    let mute = host.boot_with(&network, json!({"security_groups": []}))?;
    wait_for_unicast_flow(&host, Source::Populated, &remote, true)?;

    for (from, port, rule, phrase) in [
        (&client, 22, Some(&ssh), "it reaches port"),
        (&client, 80, Some(&web), "it reaches port"),
        (&remote, 22, Some(&ssh), "The sender is not on this host"),
        (&client, 23, None, "no ingress rule"),
        (&remote, 23, None, "no ingress rule"),
        (&mute, 22, None, "no egress rule"),
    ] {
        let patience = rule.map_or(Duration::from_secs(2), |_| lab::PATIENCE);
        let line = format!("trace {} {} tcp/{port}", from.ip()?, server.port().id);
        same(
            &line,
            connects(from, &server, port, patience)?,
            rule.is_some(),
        )?;
        let code = if rule.is_some() { 0 } else { 3 };
        let page = says(&host, &line, code, &[phrase, "Flows and rules"])?;
        std::fs::write(cloud.logs().join(format!("{port}-{code}.txt")), page)?;
        let verdict = json_of(&host, &line, code)?;
        let last_rule = verdict["rules"].as_array().and_then(|rules| rules.last());
        ensure!(
            rule.is_none() || last_rule.map(|it| &it["id"]) == Some(&json!(rule)),
            "{verdict}"
        );
    }
    let (from, to) = (client.port().ipv6()?, server.port().ipv6()?);
    says(&host, &format!("trace {from} {to} tcp/22"), 0, &[&ssh6])?;
    says(
        &host,
        &format!("trace {from} {to} icmp"),
        3,
        &["no ingress rule"],
    )?;
    says(
        &host,
        &format!("trace {from} {to} icmp/134"),
        3,
        &["no guest may send"],
    )?;
    let router = remote.port().ipv6()?;
    says(
        &host,
        &format!("trace {router} {to} icmp/134"),
        0,
        &["it reaches port"],
    )?;
    let outwards = format!("trace {} {} udp/53", client.port().id, remote.ip()?);
    let tunnel = format!("to {} at {}", peer.name(), peer.local_ip());
    let mac = remote.mac().to_string().to_lowercase();
    says(
        &host,
        &outwards,
        0,
        &["leaves this host by a tunnel", &tunnel, &mac],
    )?;
    says(
        &host,
        &format!("trace {} {mac} arp", client.port().id),
        0,
        &[&tunnel, "its answer"],
    )?;
    let foreign = format!("table=20,priority=50,dl_dst={mac}");
    (host.switch()).ofctl(&[
        "-OOpenFlow13",
        "add-flow",
        "br-tun",
        &format!("{foreign},actions=drop"),
    ])?;
    same(
        "the cause",
        &json_of(&host, &outwards, 3)?["cause"],
        &json!("foreign_flow"),
    )?;
    (host.switch()).ofctl(&["-OOpenFlow13", "--strict", "del-flows", "br-tun", &foreign])?;
    let [a, b, c, _] = client.port().ipv4()?.octets();
    let nobody = format!("{a}.{b}.{c}.254");
    says(
        &host,
        &format!("trace {} {nobody}", client.port().id),
        3,
        &["no bound port of network"],
    )?;
    says(
        &host,
        &format!("{outwards} --source {nobody}"),
        3,
        &["not one of the sender's addresses"],
    )?;

    // DHCP's answers need no rule, but only from a server's port.
    let answer = format!("trace {} {} udp/68", remote.ip()?, mute.port().id);
    says(&host, &answer, 0, &["it reaches port"])?;
    says(
        &host,
        &format!("{answer} --source-port 1"),
        3,
        &["no ingress rule"],
    )?;
    says(
        &host,
        &format!("trace {} {} dhcp", mute.port().id, remote.ip()?),
        0,
        &[&tunnel, "its answer"],
    )?;
    says(
        &host,
        &format!("trace {} {} dhcp", mute.port().id, client.port().id),
        3,
        &["no ingress rule"],
    )?;
    says(
        &host,
        "trace 192.0.2.7 192.0.2.8 icmp",
        1,
        &["neither end is a port"],
    )?;
    says(&host, "trace a b tcp/70000", 2, &[])?;

    let provided = host.boot(&neutron.network(NetworkType::Vlan)?)?;
    let id = &provided.port().id;
    says(
        &host,
        &format!("trace {id} 192.0.2.7 icmp"),
        0,
        &["leaves this host by br-phys1"],
    )?;
    says(
        &host,
        &format!("trace {id} {} icmp", client.ip()?),
        3,
        &["no router has the gateway address"],
    )?;
    let outsider = peer.boot_with(&neutron.network(NetworkType::Vlan)?, member_of(&clients))?;
    says(
        &host,
        &format!("trace {} {id} tcp/23", outsider.port().id),
        3,
        &["no ingress rule"],
    )?;
    let routed = neutron.network(NetworkType::Local)?;
    let behind = host.boot_with(&routed, member_of(&servers))?;
    let router = model::Uuid::new_v4();
    let interface = |network: &Network| {
        let gateway = neutron.show("subnet", &network.subnet_ids[0])?["gateway_ip"].take();
        let fields = json!({"device_owner": "network:router_interface", "device_id": router,
            "port_security_enabled": false, "fixed_ips": [{"ip_address": gateway}]});
        let port = host.create_port_with(network, fields)?;
        let name = format!("qr-{:.11}", port.id.to_string());
        vsctl(
            &host,
            &(add_port_line(&port).replace(&port.ovs_name(), &name) + "type=internal"),
        )?;
        neutron.wait_for_status(&port, "ACTIVE").map(|()| name)
    };
    let (interface, _other) = (interface(&routed)?, interface(&network)?);
    let inwards = |port| format!("trace {} {} tcp/{port}", client.port().id, behind.port().id);
    says(&host, &inwards(23), 3, &["no ingress rule"])?;
    says(
        &host,
        &inwards(22),
        4,
        &["the filters here allow it", "the inside of router"],
    )?;
    let outwards = format!("trace {} 192.0.2.7 icmp", behind.port().id);
    says(&host, &outwards, 0, &[&interface, "what lies beyond it"])?;

    // The verdict is the switch's, not the plan's.
    let line = format!("trace {} {} tcp/22", client.port().id, server.port().id);
    let foreign = "cookie=0x5,priority=999,tcp,tp_dst=22,actions=drop";
    (host.switch()).ofctl(&["-OOpenFlow13", "add-flow", "br-int", foreign])?;
    says(
        &host,
        &line,
        3,
        &["no further than the flow", "priority=999"],
    )?;
    neutron.update_port(server.port(), json!({"admin_state_up": false}))?;
    comes_to_say(&host, &line, 3, &["is down", "administratively"])?;
    let from_afar = format!("trace {} {}", remote.ip()?, server.port().id);
    same(
        "the cause",
        &json_of(&host, &from_afar, 3)?["cause"],
        &json!("port_down"),
    )
}
