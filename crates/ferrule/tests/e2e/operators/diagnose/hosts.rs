//! The causes that lie in a port, its filters or its host's flows. One host runs each firewall, and
//! each is the near one and the far one in turn.

use std::fs;
use std::net::{TcpListener, TcpStream};

use anyhow::{Context, Result};
use lab::{Cloud, NetworkType, json, start_all, wait_until};

use super::*;
use crate::operators::says;
use crate::support::{same, settle};

pub fn each_cause_on_a_host_is_found(cloud: &Cloud) -> Result<()> {
    // As kolla-ansible sets a host up.
    let hybrid = host(cloud, HYBRID).set("agent", "arp_responder", "true");
    let [native, hybrid] = start_all([host(cloud, NATIVE), hybrid])?;
    let network = cloud.neutron().dual_stack_network(NetworkType::Vxlan)?;
    let group = open_group(cloud)?;
    let (one, other) = (
        End::boot(&native, &network, &group)?,
        End::boot(&hybrid, &network, &group)?,
    );
    for (from, to) in [(&one, &other), (&other, &one)] {
        let tunnel = format!("to {} at {}", to.host.name(), to.host.local_ip());
        mentions(&passes(from, to)?, &tunnel)?;
        diagnose(from, &format!("{} icmp", to.guest.port().ipv6()?), "passes")?;
        keep_page(cloud, from, &format!("{} tcp/22", to.id()))?;
        rules(cloud, from, to, &network, &group)?;
        port_down(cloud, from, to)?;
        foreign_flow(from, to)?;
    }
    sound_ports_are_not_blamed(cloud, &one, &other, &network)?;
    stale_forwarding_entry(&one, &other)?;
    foreign_rule(&one, &other)?;
    let neighbour = End::boot(&native, &network, &group)?;
    conntrack_full(&one, &neighbour, &other)?;
    spoofed_source(&one, &other)?;
    spoofed_source(&other, &neighbour)
}

fn rules(cloud: &Cloud, from: &End, to: &End, network: &Network, group: &str) -> Result<()> {
    let words = format!("{} tcp/23", to.id());
    mentions(
        &fails(from, &words, "ingress_rule", to.host)?,
        &format!("--dst-port 23 --remote-ip {} {group}", from.guest.ip()?),
    )?;
    keep_page(cloud, from, &words)?;
    let guest = from
        .host
        .boot_with(network, json!({"security_groups": []}))?;
    let mute = End { guest, ..*from };
    is_cut(&mute, to, "egress_rule", from.host)?;
    // Both ends are on one host.
    fails(
        from,
        &format!("{} icmp", mute.id()),
        "ingress_rule",
        from.host,
    )
    .map(drop)
}

fn sound_ports_are_not_blamed(
    cloud: &Cloud,
    from: &End,
    to: &End,
    network: &Network,
) -> Result<()> {
    let neutron = cloud.neutron();
    // An echo's answer passes by the rule that let the request in, and by no other.
    let echoes = neutron.security_group(&[
        json!({"direction": "ingress", "protocol": "icmp", "port_range_min": 8}),
    ])?;
    for rule in neutron.list(&format!(
        "security-group-rules?security_group_id={echoes}&direction=egress"
    ))? {
        neutron.delete(&format!(
            "security-group-rules/{}",
            rule["id"].as_str().context("no id")?
        ))?;
    }
    let pinged = End::boot(from.host, network, &echoes)?;
    passes(to, &pinged)?;

    // The port of a virtual address only reserves it.
    let address = neutron
        .create_port(network, json!({"device_owner": ""}))?
        .ipv4()?
        .to_string();
    fails(from, &address, "no_route", from.host)?;
    neutron.update_port(
        pinged.guest.port(),
        json!({"allowed_address_pairs": [{"ip_address": address}]}),
    )?;
    mentions(&diagnose(to, &address, "unknown")?, pinged.id())?;
    diagnose(from, "fe80::1", "unknown").map(drop)
}

fn port_down(cloud: &Cloud, from: &End, to: &End) -> Result<()> {
    let set_up = |up: bool| {
        cloud
            .neutron()
            .update_port(to.guest.port(), json!({"admin_state_up": up}))
    };
    set_up(false)?;
    mentions(&is_cut(from, to, "port_down", to.host)?, "administratively")?;
    fails(to, from.id(), "port_down", to.host)?;
    set_up(true)?;
    cloud.neutron().wait_for_status(to.guest.port(), "ACTIVE")?;
    to.guest
        .run(&["sysctl", "-q", "net.ipv6.conf.eth0.keep_addr_on_down=1"])?;
    to.guest.run(&["ip", "link", "set", "eth0", "down"])?;
    mentions(&is_cut(from, to, "port_down", to.host)?, "has no link")?;
    says(
        to.host,
        &format!("explain {}", to.id()),
        0,
        &["has no link"],
    )?;
    to.guest.run(&["ip", "link", "set", "eth0", "up"])?;
    wait_until("the link", || {
        Ok(!says(to.host, &format!("explain {}", to.id()), 0, &[])?.contains("has no link"))
    })?;
    passes(from, to).map(drop)
}

fn with_flow(
    host: &Hypervisor,
    bridge: &str,
    flow: &str,
    check: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (matches, _) = flow.split_once(",actions").context("no actions")?;
    host.switch()
        .ofctl(&["-OOpenFlow13", "add-flow", bridge, flow])?;
    check()?;
    host.switch()
        .ofctl(&["-OOpenFlow13", "--strict", "del-flows", bridge, matches])?;
    settle(host)
}

fn foreign_flow(from: &End, to: &End) -> Result<()> {
    let mac = to.guest.mac();
    for (host, bridge, table) in [(from.host, "br-tun", 20), (to.host, "br-int", 0)] {
        with_flow(
            host,
            bridge,
            &format!("table={table},priority=50,dl_dst={mac},actions=drop"),
            || {
                mentions(&is_cut(from, to, "foreign_flow", host)?, "priority=50")?;
                same(
                    "foreign flows",
                    &json_of(host, "status", 0)?["health"]["foreign_flows"][bridge],
                    &json!(1),
                )
            },
        )?;
    }
    // What cannot be followed is not guessed at.
    with_flow(
        from.host,
        "br-tun",
        &format!("table=20,priority=50,ip,dl_dst={mac},actions=dec_ttl"),
        || mentions(&diagnose(from, to.id(), "unknown")?, "cannot be followed"),
    )
}

/// The entry leads to a host that the guest has left.
fn stale_forwarding_entry(from: &End, to: &End) -> Result<()> {
    for (holder, guest) in [(from, to), (to, from)] {
        let switch = holder.host.switch();
        let local_ip = format!("options:local_ip={}", holder.host.local_ip());
        let port = "add-port br-tun left-over -- set Interface left-over type=vxlan ofport_request=99 \
                    options:remote_ip=198.51.100.250 options:in_key=flow options:out_key=flow";
        switch.vsctl(&Vec::from_iter(port.split_whitespace().chain([&*local_ip])))?;
        let mac = guest.guest.mac();
        with_flow(
            holder.host,
            "br-tun",
            &format!("table=20,priority=3,dl_dst={mac},actions=output:99"),
            || {
                mentions(
                    &is_cut(from, to, "stale_forwarding_entry", holder.host)?,
                    "198.51.100.250",
                )
            },
        )?;
        switch.vsctl(&["del-port", "left-over"])?;
    }
    passes(from, to).map(drop)
}

/// `to` is behind iptables.
fn foreign_rule(from: &End, to: &End) -> Result<()> {
    says(to.host, "pause 5m", 0, &[])?;
    to.host
        .run(&["iptables", "-I", "FORWARD", "1", "-j", "DROP"])?;
    mentions(&is_cut(from, to, "foreign_rule", to.host)?, "chain FORWARD")?;
    to.host.run(&["iptables", "-D", "FORWARD", "1"])?;
    says(to.host, "pause 0", 0, &[]).map(drop)
}

/// `full` and `neighbour` share a host. Linux has one limit for all, but counts for each host.
fn conntrack_full(full: &End, neighbour: &End, other: &End) -> Result<()> {
    let limit = |entries| {
        if lab::on_kernel_datapath() {
            return Ok(fs::write(
                "/proc/sys/net/netfilter/nf_conntrack_max",
                entries,
            )?);
        }
        let command = ["dpctl/ct-set-maxconns", entries];
        full.host.switch().appctl(&command).map(drop)
    };
    // Linux would evict connections that are not established.
    let address = (neighbour.guest.ip()?, 22);
    let listener = neighbour.guest.enter(|| Ok(TcpListener::bind(address)?))?;
    let connect = |_| Ok((TcpStream::connect(address)?, listener.accept()?));
    let _held: Vec<_> = full.guest.enter(|| (0..150).map(connect).collect())?;
    limit("100")?;
    for (from, to) in [(full, other), (other, full)] {
        is_cut(from, to, "conntrack_full", full.host)?;
    }
    wait_for_problem(full.host, Some("conntrack_full"))?;
    limit("3000000")?;
    wait_for_problem(full.host, None)
}

fn spoofed_source(from: &End, to: &End) -> Result<()> {
    let [a, b, c, _] = from.guest.port().ipv4()?.octets();
    let (false_address, target) = (format!("{a}.{b}.{c}.254"), to.guest.ip()?.to_string());
    from.guest.ping(&to.guest)?;
    fails(
        from,
        &format!("{} icmp --source {false_address}", to.id()),
        "spoofed_source",
        from.host,
    )?;
    from.guest.run(&[
        "ip",
        "address",
        "add",
        &format!("{false_address}/24"),
        "dev",
        "eth0",
    ])?;
    let pinging = Background::ping(&from.guest, &["-I", &false_address, &target])?;
    wait_until("a drop", || {
        Ok(says(from.host, "drops", 0, &[])?.contains("spoofed_source"))
    })?;
    mentions(
        &fails(from, to.id(), "spoofed_source", from.host)?,
        &format!("sends from {false_address}"),
    )?;
    drop(pinging);
    // It uses its own address now, so the old drops are worth only a note.
    let _pinging = Background::ping(&from.guest, &[&target])?;
    mentions(&diagnose(from, to.id(), "passes")?, "from other sources")
}
