//! The guests' own network stacks at work, beside a stock neighbour.

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Guest, NetworkType, json, start_all, wait_until};

use super::Driver;
use super::link::{Link, Way};
use super::packet::{Packet, TCP, UDP};
use super::support::{
    Egress, State, add_rules, boot, dual, ends, group, on, port_rules, unfiltered_on, with,
};
use super::wire::{Expect, Probe, Wire};

const OPEN_PORT: u16 = 8000;
const CLOSED_PORT: u16 = 8001;
const THREE_FRAGMENTS: usize = 4000;

pub fn guests_talk_as_their_rules_allow(cloud: &Cloud, driver: Driver) -> Result<()> {
    let neutron = cloud.neutron();
    let builders = [Agent::Ferrule, Agent::Stock].map(|agent| driver.host(cloud, agent));
    let [ours, stock] = start_all(builders)?;

    // The stock native driver drops later fragments unless it allows all ports.
    let friends = group(neutron, State::Stateful, Egress::Open, &[])?;
    let service = port_rules("ingress", OPEN_PORT, OPEN_PORT);
    let echo = |version, kind| json!({"direction": "ingress", "ethertype": version, "protocol": "icmp", "port_range_min": kind});
    let service = [service, vec![echo("IPv4", 8), echo("IPv6", 128)]].concat();
    let replies = [
        port_rules("ingress", 32768, 60999),
        vec![echo("IPv4", 0), echo("IPv6", 129)],
    ];
    let stateful = group(neutron, State::Stateful, Egress::Open, &service)?;
    let stateless = [service, replies.concat()].concat();
    let stateless = group(neutron, State::Stateless, Egress::Open, &stateless)?;
    for remote in [&stateful, &stateless] {
        let anything = dual(json!({"direction": "ingress"}));
        add_rules(
            neutron,
            &friends,
            &with(&anything, "remote_group_id", remote),
        )?;
    }

    for kind in [NetworkType::Vlan, NetworkType::Vxlan] {
        let network = neutron.dual_stack_network(kind)?;
        let fields = [
            on(&ours, &[&stateful]),
            on(&ours, &[&stateless]),
            on(&stock, &[&friends]),
        ];
        let guests = boot(neutron, &[&ours, &stock], &network, fields)?;
        let mut wire = Wire::new(&guests)?;
        for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
            let names = ["stateful", "stateless", "stock"];
            let what = format!("on {kind:?}, from {} to {}", names[from], names[to]);
            talk(&guests[from], &guests[to]).context(what.clone())?;
            if names[to] != "stock" {
                let probes = probes(&guests[from], &guests[to], names[to] == "stateless")?;
                wire.check(&probes).context(what)?;
            }
        }
        // The crafted packets' source ports are not among those that the stateless guest admits.
        let [stateful, stateless, neighbour] = &guests;
        for (client, tracked) in [(stateful, true), (stateless, false)] {
            for (from, to) in ends(client)?.into_iter().zip(ends(neighbour)?) {
                // The neighbour's kernel refuses the packet, which leaves a UDP connection open.
                let request = Packet::to_port(from, to, UDP, CLOSED_PORT);
                let reply = request.reply().context("no reply")?;
                wire.check(&[Probe::new(
                    "a request",
                    (client, neighbour),
                    [request.frame()],
                    true,
                )])?;
                wire.check(&[Probe::new(
                    "a reply",
                    (neighbour, client),
                    [reply.frame()],
                    tracked,
                )])?;
            }
        }
    }
    Ok(())
}

fn talk(client: &Guest, server: &Guest) -> Result<()> {
    for (_, address) in ends(server)? {
        client.ping_address(address)?;
        let (size, text) = (format!("-s{THREE_FRAGMENTS}"), address.to_string());
        client.run(&["ping", "-nq", "-c1", "-i0.2", "-w20", &size, &text])?;
        for protocol in [TCP, UDP] {
            let mut link = Link::open(client, server, protocol, (address, OPEN_PORT))?;
            link.carries(Way::ToServer, THREE_FRAGMENTS)?;
            link.carries(Way::ToClient, THREE_FRAGMENTS)?;
        }
    }
    Ok(())
}

fn probes(client: &Guest, server: &Guest, stateless: bool) -> Result<Vec<Probe>> {
    let mut probes = Vec::new();
    for (from, to) in ends(client)?.into_iter().zip(ends(server)?) {
        for (port, open) in [(OPEN_PORT, true), (CLOSED_PORT, false)] {
            let mut add = |what, frames, expect| {
                let what = format!("{what} to {} port {port}", to.1);
                probes.push(Probe::new(what, (client, server), frames, expect));
            };
            let packet = |protocol| Packet::to_port(from, to, protocol, port);
            add("TCP", vec![packet(TCP).frame()], open.into());
            add("UDP", vec![packet(UDP).frame()], open.into());
            if !open {
                let hidden = packet(UDP).frame().tagged(0).tagged(0);
                add("UDP under two priority tags", vec![hidden], Expect::Drop);
            }
            // Without state, nothing says which port a later fragment is for.
            let expect = if stateless && !open {
                Expect::Incomplete
            } else {
                open.into()
            };
            add("fragments", packet(UDP).fragments(), expect);
            let last_first = packet(UDP).fragments().into_iter().rev().collect();
            add("fragments in reverse", last_first, expect);
        }
    }
    Ok(probes)
}

pub fn guests_without_rules_configure_themselves(cloud: &Cloud, driver: Driver) -> Result<()> {
    let neutron = cloud.neutron();
    let host = driver.host(cloud, Agent::Ferrule).start()?;
    let network = neutron.dual_stack_network(NetworkType::Vxlan)?;
    host.serve_dhcp(&network)?;
    let stateless = group(neutron, State::Stateless, Egress::Closed, &[])?;
    let fields = [on(&host, &[]), on(&host, &[&stateless])];
    let [one, other] = &boot(neutron, &[&host], &network, fields)?;

    for (guest, neighbour) in [(one, other), (other, one)] {
        let lease = guest.dhcp()?;
        ensure!(lease == guest.port().ipv4()?, "the lease is for {lease}");
        for (mac, address) in ends(neighbour)? {
            guest.run(&["ip", "neighbour", "flush", "dev", "eth0"])?;
            let answered = guest.gets_answer(address)?;
            ensure!(!answered, "{address} answers a ping that no rule allows");
            wait_until(&format!("{address} to be resolved"), || {
                let entry = guest.run(&["ip", "neighbour", "show", &address.to_string()])?;
                Ok(entry.contains(&mac.to_string().to_lowercase()))
            })?;
        }
    }
    for (guest, neighbour) in [(one, other), (other, one)] {
        let taken = format!("{}/64", neighbour.port().ipv6()?);
        // One solicitation a second, for as long as it takes the neighbour to object.
        let settings = ["accept_dad=1", "dad_transmits=60"];
        for setting in settings.map(|setting| format!("net.ipv6.conf.eth0.{setting}")) {
            guest.run(&["sysctl", "-qw", &setting])?;
        }
        guest.run(&["ip", "address", "add", &taken, "dev", "eth0"])?;
        wait_until("the duplicate address to be detected", || {
            Ok(guest
                .run(&["ip", "address", "show", "dadfailed"])?
                .contains(&taken))
        })?;
    }
    Ok(())
}

/// The other tests' hosts have the default. Turned off, it is as under the stock native driver.
pub fn stateless_groups_are_honoured_unless_turned_off(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = (Driver::Native.host(cloud, Agent::Ferrule))
        .set("securitygroup", "honor_stateless_groups", "false")
        .start()?;
    host.wait_for_log("stateless security groups are enforced as stateful")?;
    let network = neutron.network(NetworkType::Vxlan)?;
    let egress_only = group(neutron, State::Stateless, Egress::Open, &[])?;
    let fields = [on(&host, &[&egress_only]), unfiltered_on(&host)];
    let [client, server] = &boot(neutron, &[&host], &network, fields)?;
    Link::open(client, server, TCP, (server.ip()?, OPEN_PORT))?;
    let unasked = Packet::echo((server.mac(), server.ip()?), (client.mac(), client.ip()?));
    let probe = Probe::new("an echo", (server, client), [unasked.frame()], Expect::Drop);
    Wire::new([client, server])?.check(&[probe])
}
