//! Rules, members and groups that change under live connections.

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Guest, Hypervisor, NetworkType, Neutron, Stream, json, start_all,
    wait_until_within,
};
use serde_json::Value;

use super::Driver;
use super::link::{Link, Way};
use super::packet::{DCCP, End, Packet, TCP, UDP};
use super::support::{
    Egress, State, add_rules, boot, delete_rules, dual, ends, group, on, port_rule, port_rules,
    set_groups, with,
};
use super::wire::{Probe, TIME_TO_APPLY, Wire};

/// Allowed by an ingress rule of the server.
const BY_INGRESS_RULE: u16 = 1000;
/// Allowed by that rule, and by another.
const BY_TWO_RULES: u16 = 1001;
/// Allowed to the members of a group.
const BY_MEMBERSHIP: u16 = 1002;
/// Allowed by an egress rule of the clients.
const BY_EGRESS_RULE: u16 = 1003;

pub fn a_change_affects_only_what_it_names(cloud: &Cloud, driver: Driver) -> Result<()> {
    let neutron = cloud.neutron();
    let [ours, other] = start_all([(); 2].map(|()| driver.host(cloud, Agent::Ferrule)))?;
    let network = neutron.dual_stack_network(NetworkType::Vxlan)?;
    let members = group(neutron, State::Stateful, Egress::Closed, &[])?;
    let egress = port_rules("egress", BY_INGRESS_RULE, BY_MEMBERSHIP);
    let clients = group(neutron, State::Stateful, Egress::Closed, &egress)?;
    let ingress = [
        port_rules("ingress", BY_TWO_RULES, BY_TWO_RULES),
        with(
            &port_rules("ingress", BY_MEMBERSHIP, BY_MEMBERSHIP),
            "remote_group_id",
            &members,
        ),
        port_rules("ingress", BY_EGRESS_RULE, BY_EGRESS_RULE),
    ];
    // As most do, the server may send anything: that must not keep a TCP connection alive.
    let servers = group(neutron, State::Stateful, Egress::Open, &ingress.concat())?;
    let ingress = Rules::add(
        neutron,
        &servers,
        port_rules("ingress", BY_INGRESS_RULE, BY_TWO_RULES),
    )?;
    let egress = Rules::add(
        neutron,
        &clients,
        port_rules("egress", BY_EGRESS_RULE, BY_EGRESS_RULE),
    )?;
    let client = [&clients, &members];
    let fields = [
        on(&ours, &[&servers]),
        on(&ours, &client),
        on(&other, &client),
    ];
    let guests = boot(neutron, &[&ours, &other], &network, fields)?;
    let [server, near, far] = &guests;
    let mut wire = Wire::new(&guests)?;

    for (rules, port) in [(ingress, BY_INGRESS_RULE), (egress, BY_EGRESS_RULE)] {
        let mut cut = links(&[near, far], server, port)?;
        let mut kept = links(&[near, far], server, BY_TWO_RULES)?;
        delete_rules(neutron, &rules.ids)?;
        ensure_cut(&mut wire, &mut cut, &mut kept).context("a rule was removed")?;
        let [near_udp, far_udp] = udp_by_client(&mut cut);
        if port == BY_INGRESS_RULE {
            ensure_reopened(far_udp).context("the server's rule was removed")?;
        } else {
            let mut udp: Vec<_> = near_udp.into_iter().chain(far_udp).collect();
            for way in [Way::ToClient, Way::ToServer] {
                ensure_silent(&mut wire, &mut udp, way).context("the clients' rule was removed")?;
            }
        }
        add_rules(neutron, &rules.group, &rules.fields)?;
        ensure_resumed(&mut cut).context("a rule was put back")?;
    }
    for (leaves, stays) in [(near, far), (far, near)] {
        let mut cut = links(&[leaves], server, BY_MEMBERSHIP)?;
        let mut kept = links(&[stays], server, BY_MEMBERSHIP)?;
        kept.extend(links(&[leaves], server, BY_TWO_RULES)?);
        set_groups(neutron, leaves.port(), &[&clients])?;
        ensure_cut(&mut wire, &mut cut, &mut kept).context("a member left")?;
        set_groups(neutron, leaves.port(), &client)?;
        ensure_resumed(&mut cut).context("a member came back")?;
    }

    let open = dual(json!({"direction": "ingress", "remote_group_id": members}));
    let open = group(neutron, State::Stateful, Egress::Open, &open)?;
    for client in [near, far] {
        set_groups(neutron, client.port(), &[&open, &members])?;
    }
    swap_groups(neutron, &mut wire, &guests, &members).context("swapping groups")?;
    dccp_range(neutron, &mut wire, &guests, &ours, driver).context("a DCCP port range")
}

struct Rules {
    group: String,
    fields: Vec<Value>,
    ids: Vec<String>,
}

impl Rules {
    fn add(neutron: &Neutron, group: &str, fields: Vec<Value>) -> Result<Self> {
        Ok(Self {
            group: group.to_owned(),
            ids: add_rules(neutron, group, &fields)?,
            fields,
        })
    }
}

fn links(clients: &[&Guest], server: &Guest, port: u16) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    for client in clients {
        for (_, address) in ends(server)? {
            for protocol in [TCP, UDP] {
                links.push(Link::open(client, server, protocol, (address, port))?);
            }
        }
    }
    Ok(links)
}

/// Of the [`links`] of two clients.
fn udp_by_client(links: &mut [Link]) -> [Vec<&mut Link>; 2] {
    let (first, second) = links.split_at_mut(links.len() / 2);
    [first, second].map(|links| links.iter_mut().filter(|it| it.protocol == UDP).collect())
}

/// The server does not speak over UDP, since its egress rules would let it open the link anew.
fn ensure_cut(wire: &mut Wire, cut: &mut [Link], kept: &mut [Link]) -> Result<()> {
    let mut cut: Vec<_> = cut.iter_mut().collect();
    wait_until_within("connections to be cut", TIME_TO_APPLY, || {
        ensure_silent(wire, &mut cut, Way::ToServer).map(|()| true)
    })?;
    cut.retain(|link| link.protocol == TCP);
    for way in [Way::ToClient, Way::ToServer, Way::ToClient] {
        ensure_silent(wire, &mut cut, way)?;
    }
    // The server speaks first, which it can only if the connection is still known.
    for link in kept {
        link.carries(Way::ToClient, 0)?;
        link.carries(Way::ToServer, 0)?;
    }
    Ok(())
}

/// For a client on another host, to which the server's packets are still replies.
fn ensure_reopened(links: Vec<&mut Link>) -> Result<()> {
    for link in links {
        link.carries(Way::ToClient, 0)?;
        link.carries(Way::ToServer, 0)?;
    }
    Ok(())
}

fn ensure_silent(wire: &mut Wire, links: &mut [&mut Link], way: Way) -> Result<()> {
    let marks = links.iter_mut().map(|link| link.send(way));
    let marks = marks.collect::<Result<Vec<_>>>()?;
    wire.drain()?;
    for (link, mark) in links.iter_mut().zip(marks) {
        let arrived = link.has_received(way, mark)?;
        ensure!(!arrived, "{} still carries messages {way:?}", link.name);
    }
    Ok(())
}

fn ensure_resumed(links: &mut [Link]) -> Result<()> {
    for way in [Way::ToServer, Way::ToClient] {
        links.iter_mut().try_for_each(|link| link.carries(way, 0))?;
    }
    Ok(())
}

fn knock(from: (&Guest, End), to: (&Guest, End), protocol: u8, port: u16, open: bool) -> Probe {
    let frame = Packet::to_port(from.1, to.1, protocol, port).frame();
    let what = format!("protocol {protocol} from {} to port {port}", from.1.1);
    Probe::new(what, (from.0, to.0), [frame], open)
}

fn ipv4(guest: &Guest) -> Result<(&Guest, End)> {
    Ok((guest, ends(guest)?[0]))
}

/// Each group is new to the host, and opens a TCP port of its own to show that it is in force.
fn swap_groups(
    neutron: &Neutron,
    wire: &mut Wire,
    guests: &[Guest; 3],
    members: &str,
) -> Result<()> {
    let [server, near, far] = guests;
    let (from, to) = (ipv4(far)?, ipv4(server)?);
    let any_udp = json!({"direction": "ingress", "protocol": "udp"});
    let udp_from = |field, value| with(std::slice::from_ref(&any_udp), field, value);
    let variants = [
        udp_from("remote_ip_prefix", "10.0.0.0/8"),
        udp_from("remote_group_id", members),
        vec![port_rule("ingress", "udp", 1024, 65535)],
        udp_from("remote_group_id", members),
    ];
    let mut streams = Vec::new();
    for (port, mut rules) in (1..).zip(variants) {
        rules.push(port_rule("ingress", "tcp", port, port));
        let group = group(neutron, State::Stateful, Egress::Open, &rules)?;
        set_groups(neutron, server.port(), &[&group])?;
        wire.check_soon("the new group to replace the old", || {
            (1..=4)
                .map(|tried| knock(from, to, TCP, tried, tried == port))
                .collect()
        })?;
        if streams.is_empty() {
            streams = vec![Stream::start(near, server)?, Stream::start(far, server)?];
        }
    }
    for stream in streams {
        stream.finish()?.ensure_no_loss()?;
    }
    Ok(())
}

/// Open vSwitch cannot match DCCP's ports, and iptables can.
fn dccp_range(
    neutron: &Neutron,
    wire: &mut Wire,
    guests: &[Guest; 3],
    host: &Hypervisor,
    driver: Driver,
) -> Result<()> {
    let [server, near, far] = guests;
    let (from, to) = (ipv4(far)?, ipv4(server)?);
    let group = group(
        neutron,
        State::Stateful,
        Egress::Open,
        &[port_rule("ingress", "udp", 7, 7)],
    )?;
    set_groups(neutron, server.port(), &[&group])?;
    let working = || {
        vec![
            knock(from, to, UDP, 7, true),
            knock(from, to, UDP, 5000, false),
        ]
    };
    wire.check_soon("the group to apply", working)?;
    let bystanders = Stream::start(far, near)?;

    let rule = add_rules(neutron, &group, &[port_rule("ingress", "dccp", 5000, 5010)])?;
    match driver {
        Driver::Native => {
            host.wait_for_log(&rule[0])?;
            let log = host.agent_log().to_lowercase();
            let explains =
                |line: &str| line.contains(&rule[0]) && line.contains("ports of ip protocol 33");
            ensure!(
                log.lines().any(explains),
                "the log does not give the reason"
            );
            wire.check(&working())?;
            wire.check(&[knock(from, to, DCCP, 5000, false)])?;
        }
        Driver::Hybrid => {
            wire.check_soon("the range to apply", || {
                vec![knock(from, to, DCCP, 5000, true)]
            })?;
            for (port, open) in [(4999, false), (5010, true), (5011, false)] {
                // Connection tracking may not tell DCCP's ports apart.
                driver.forget_connections(host)?;
                wire.check(&[knock(from, to, DCCP, port, open)])?;
            }
        }
    }
    delete_rules(neutron, &rule)?;
    wire.check_soon("the rule to go", working)?;
    neutron.wait_for_status(server.port(), "ACTIVE")?;
    bystanders.finish()?.ensure_no_loss()
}
