//! What `ferrule check` says of traffic that a takeover would stop. These are steps in other tests'
//! scenes, whose hosts run the stock agent.

use std::net::Ipv4Addr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etherparse::{IpNumber, PacketBuilder};
use lab::{Agent, Cloud, Frame, Guest, Hypervisor, Mac, Network, Neutron, Port, json, wait_until};
use serde_json::Value;

use super::{json_of, says};
use crate::support::{add_port_line, same, vsctl};

const CHECK: &str = "check --listen 1";
const CREATE_RULE: &str = "openstack security group rule create ";

/// Ends with Ferrule in the stock agent's place.
pub fn under_openvswitch(cloud: &Cloud, host: &Hypervisor, guests: [&Guest; 2]) -> Result<()> {
    let ([master, backup], neutron) = (guests, cloud.neutron());
    let stateless = neutron.create("security_group", json!({"stateful": false}))?;
    let stateless = stateless["id"].as_str().context("no id")?;
    let stateful = neutron.security_group(&[])?;
    neutron.update_port(master.port(), json!({"security_groups": [stateless]}))?;
    neutron.update_port(backup.port(), json!({"security_groups": [stateful]}))?;
    let subnet = master.port().json["fixed_ips"][0]["subnet_id"].as_str();
    let subnet = neutron.show("subnet", subnet.context("no subnet")?)?;
    let subnet = subnet["cidr"].as_str().context("no CIDR")?;

    let (from, mdns_mac) = (
        (master.mac(), master.port().ipv4()?),
        [1, 0, 0x5e, 0, 0, 251],
    );
    let mut vrrp = Frame(Vec::new());
    PacketBuilder::ethernet2(from.0.into_array(), [1, 0, 0x5e, 0, 0, 18])
        .ipv4(from.1.octets(), [224, 0, 0, 18], 255)
        .write(&mut vrrp.0, IpNumber::VRRP, b"an advertisement")?;
    let mdns = (Mac::from(mdns_mac), Ipv4Addr::new(224, 0, 0, 251));
    let frames = [vrrp, Frame::udp(from, mdns, 5353, b"a question")];
    let all_arrive = || {
        wait_until("the multicast to arrive", || {
            let arrives = |frame| backup.nic().receives(&master.nic(), frame).map(drop);
            frames.iter().try_for_each(arrives).map(|()| true)
        })
    };
    all_arrive()?;

    while_sending(master, &frames, || {
        let rule = |service: &str, remote: &str, group: &str| {
            let options = format!("--protocol {service} --remote-ip {remote}");
            format!("{CREATE_RULE}--ingress --ethertype IPv4 {options} {group}")
        };
        let reply = |service| (master, rule(service, "0.0.0.0/0", stateless));
        let wanted = [
            reply("tcp --dst-port 1024:65535"),
            reply("udp --dst-port 1024:65535"),
            reply("icmp --icmp-type 0"),
            (master, rule("vrrp", subnet, stateless)),
            (backup, rule("vrrp", subnet, &stateful)),
            (backup, rule("udp --dst-port 5353:5353", subnet, &stateful)),
        ];
        let mut wanted = wanted.map(|(guest, command)| (guest.port().id.clone(), command));
        wanted.sort();
        let printed = commands(host)?;
        same("the commands", &printed, &wanted.to_vec())?;

        let accepting = format!("{CHECK} --accept-stopped-traffic");
        let page = says(host, &accepting, 0, &["change", &wanted[0].1])?;
        std::fs::write(cloud.logs().join("traffic.txt"), page)?;
        for option in ["filter_multicast", "honor_stateless_groups"] {
            host.set("securitygroup", option, "false")?;
        }
        says(host, CHECK, 0, &["It would stop with"])?;
        for option in ["filter_multicast", "honor_stateless_groups"] {
            host.unset("securitygroup", option)?;
        }
        let mut deaf = host.command("setpriv");
        deaf.args(["--bounding-set=-net_raw", env!("CARGO_BIN_EXE_ferrule")]);
        let deaf = deaf
            .args(["check", "--config-file"])
            .arg(host.config_file());
        let page = String::from_utf8(deaf.output()?.stdout)?;
        ensure!(page.contains("listening needs CAP_NET_RAW"), "{page}");

        // As in a container: no capability of its own, and a root helper that has them all.
        let mut helped = host.command("setpriv");
        helped.env("OS_AGENT__ROOT_HELPER", "setpriv --securebits=-noroot");
        helped.args([
            "--securebits=+noroot",
            "--inh-caps=+setpcap",
            "--ambient-caps=+setpcap",
        ]);
        helped.args([env!("CARGO_BIN_EXE_ferrule"), "check", "--config-file"]);
        let page = String::from_utf8(helped.arg(host.config_file()).output()?.stdout)?;
        ensure!(page.contains("--protocol vrrp"), "{page}");

        (printed.iter()).try_for_each(|(_, command)| run(neutron, command).map(drop))?;
        says(host, CHECK, 0, &["multicast to 2 port(s)"]).map(drop)
    })?;

    // Once Ferrule enforces a policy, nothing about it is new.
    host.kill_agent();
    host.use_agent(Agent::Ferrule);
    host.start_agent()?;
    super::comes_to_say(host, "status", 0, &["ready"])?;
    all_arrive()?;
    let rules = format!("security-group-rules?security_group_id={stateless}&protocol=tcp");
    for rule in neutron.list(&rules)? {
        let id = rule["id"].as_str().context("no id")?;
        neutron.delete(&format!("security-group-rules/{id}"))?;
    }
    while_sending(master, &frames, || {
        let page = says(host, CHECK, 0, &[])?;
        ensure!(!page.contains("traffic"), "{page}");
        Ok(())
    })?;
    host.terminate_agent()?;
    says(host, CHECK, 0, &["does not answer"]).map(drop)
}

/// Both ports are in one group, which admits its members to UDP ports 20000 to 65000. The scene is
/// left as it was.
pub fn under_iptables(
    cloud: &Cloud,
    host: &Hypervisor,
    network: &Network,
    ports: [&Port; 2],
) -> Result<()> {
    let neutron = cloud.neutron();
    let group = ports[0].json["security_groups"][0].as_str();
    let group = group.context("no group")?;
    let router =
        json!({"security_groups": [group], "allowed_address_pairs": [{"ip_address": "0.0.0.0/0"}]});
    let router = neutron.create_port(network, router)?;
    // As Octavia's health manager is plugged.
    let own_group = neutron.security_group(&[])?;
    let bare = host.create_port_with(network, json!({"security_groups": [own_group]}))?;
    let plug = add_port_line(&bare).replace(&bare.ovs_name(), "o-check");
    vsctl(
        host,
        &format!("{plug} -- set Interface o-check type=internal"),
    )?;
    neutron.wait_for_status(&bare, "ACTIVE")?;

    let rule = |service, group| {
        format!(
            "{CREATE_RULE}--ingress --ethertype IPv4 --protocol {service} --remote-ip 0.0.0.0/0 {group}"
        )
    };
    let (open, everything) = (
        rule("udp --dst-port 20000:65000", group),
        rule("any", &own_group),
    );
    let wanted = [(ports[0], &open), (ports[1], &open), (&bare, &everything)];
    let mut wanted = wanted.map(|(port, command)| (port.id.clone(), command.clone()));
    wanted.sort();
    same("the commands", commands(host)?, wanted)?;
    let opening = run(neutron, &open)?;
    run(neutron, &everything)?;
    says(host, CHECK, 0, &[])?;

    neutron.delete(&format!("security-group-rules/{opening}"))?;
    vsctl(host, "del-port o-check")?;
    [&router, &bare]
        .into_iter()
        .try_for_each(|port| neutron.delete_port(port))?;
    wait_until(
        "the stock agent to forget the steps' ports and rule",
        || {
            let saved = host.run(&["iptables-save"])? + &host.run(&["ipset", "save"])?;
            let is_open = |line: &str| line.contains("20000:65000") && !line.contains("match-set");
            let has_port = saved.contains(&bare.id[..10]);
            Ok(!has_port && !saved.contains("128.0.0.0/1") && !saved.lines().any(is_open))
        },
    )
}

/// The commands of the problems that a check finds, each with its port, in order.
fn commands(host: &Hypervisor) -> Result<Vec<(String, String)>> {
    let verdict = json_of(host, CHECK, 3)?;
    let findings = verdict["findings"].as_array().context("no findings")?;
    let mut commands = Vec::new();
    for problem in findings.iter().filter(|it| it["outcome"] == "problem") {
        let port: String =
            serde_json::from_value(problem["port"].clone()).context(problem.clone())?;
        let lines: Vec<String> = serde_json::from_value(problem["commands"].clone())?;
        commands.extend(lines.into_iter().map(|line| (port.clone(), line)));
    }
    commands.sort();
    Ok(commands)
}

/// Does what the `openstack` client would, and returns the new rule's id.
fn run(neutron: &Neutron, command: &str) -> Result<String> {
    let line = command
        .strip_prefix(CREATE_RULE)
        .context("another command")?;
    let (mut words, mut rule) = (line.split(' '), json!({}));
    rule["direction"] = words.next().map(|it| it.trim_start_matches('-')).into();
    rule["security_group_id"] = words.next_back().into();
    while let (Some(option), Some(value)) = (words.next(), words.next()) {
        match (option, value.split_once(':')) {
            ("--protocol", _) if value == "any" => rule["protocol"] = Value::Null,
            ("--ethertype" | "--protocol", _) => rule[&option[2..]] = value.into(),
            ("--remote-ip", _) => rule["remote_ip_prefix"] = value.into(),
            ("--icmp-type", _) => rule["port_range_min"] = value.into(),
            ("--dst-port", Some((first, last))) => {
                (rule["port_range_min"], rule["port_range_max"]) = (first.into(), last.into());
            }
            _ => bail!("{option} {value} is unknown"),
        }
    }
    let rule = neutron.create("security_group_rule", rule)?;
    Ok(rule["id"].as_str().context("no id")?.to_owned())
}

/// Has the guest send the frames five times a second meanwhile.
fn while_sending(
    guest: &Guest,
    frames: &[Frame],
    steps: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (wire, (running, done)) = (guest.nic().capture()?, mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let sender = scope.spawn(move || {
            while done.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                frames.iter().try_for_each(|frame| wire.send(frame))?;
            }
            Ok(())
        });
        let outcome = steps();
        drop(running);
        outcome.and(sender.join().expect("the sender panicked"))
    })
}
