//! Remote groups: members that come and go, and very many of them. And what a deleted port leaves
//! to the next owner of its address.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Guest, NetworkType, Neutron, json, wait_until};

use super::Driver;
use super::packet::{End, Packet, Step, TCP, UDP};
use super::reference::text;
use super::subnets::addresses_come_and_go_with_their_subnet;
use super::support::{
    Egress, State, add_rules, boot, group, on, port_rule, silence, unfiltered_on, with,
};
use super::wire::{Probe, Wire};

const CALLED: u16 = 500;

pub fn only_present_members_are_admitted(cloud: &Cloud, driver: Driver) -> Result<()> {
    members_come_and_go(cloud, driver, 200)
}

pub fn thousands_of_members_come_and_go(cloud: &Cloud, driver: Driver) -> Result<()> {
    members_come_and_go(cloud, driver, 2000)
}

fn members_come_and_go(cloud: &Cloud, driver: Driver, crowd_size: u32) -> Result<()> {
    let neutron = cloud.neutron();
    let host = driver.host(cloud, Agent::Ferrule).start()?;
    let (network, elsewhere) = (
        neutron.network(NetworkType::Vlan)?,
        neutron.network(NetworkType::Vxlan)?,
    );
    let members = neutron.security_group(&[])?;
    let ssh = [port_rule("ingress", "tcp", 22, 22)];
    let rules = with(&ssh, "remote_group_id", &members);
    let servers = group(neutron, State::Stateful, Egress::Open, &rules)?;
    let fields = [on(&host, &[&servers]), unfiltered_on(&host)];
    let [server, router] = &boot(neutron, &[&host], &network, fields)?;
    [server, router].into_iter().try_for_each(silence)?;
    let mut wire = Wire::new([server, router])?;
    let knock = |server: &Guest, address: Ipv4Addr, admitted: bool| {
        let to = (server.mac(), server.port().ips[0]);
        let frame = Packet::to_port((router.mac(), address.into()), to, TCP, 22).frame();
        Probe::new(
            format!("SSH from {address}"),
            (router, server),
            [frame],
            admitted,
        )
    };

    // Two members, on another network and no host, share a virtual address.
    let shared = Ipv4Addr::new(198, 18, 0, 1);
    let fields =
        json!({"security_groups": [members], "allowed_address_pairs": [{"ip_address": shared}]});
    let first = neutron.create_port(&elsewhere, fields.clone())?;
    let second = neutron.create_port(&elsewhere, fields)?;
    let addresses = [first.ipv4()?, second.ipv4()?, shared];
    let mut expect = |what, admitted: [bool; 3]| {
        let probes = || {
            (0..3)
                .map(|at| knock(server, addresses[at], admitted[at]))
                .collect()
        };
        wire.check_soon(what, probes)
    };
    expect("new members to be admitted", [true, true, true])?;
    neutron.delete_port(&first)?;
    expect("a deleted member to be refused", [false, true, true])?;
    let fixed_ips = json!([{"ip_address": addresses[0]}]);
    let heir = neutron.create_port(
        &elsewhere,
        json!({"fixed_ips": fixed_ips, "security_groups": [servers]}),
    )?;
    neutron.update_port(&second, json!({"allowed_address_pairs": []}))?;
    expect(
        "the address's next owner to be refused",
        [false, true, false],
    )?;
    neutron.update_port(&heir, json!({"security_groups": [members]}))?;
    neutron.update_port(&second, json!({"security_groups": []}))?;
    expect("one member to replace another", [true, false, false])?;

    add_rules(neutron, &servers, &with(&rules, "ethertype", "IPv6"))?;
    let networks = [&network, &elsewhere];
    addresses_come_and_go_with_their_subnet(neutron, networks, [server, router], &heir)?;

    let crowd = with(
        &ssh,
        "remote_address_group_id",
        &crowd(neutron, crowd_size)?,
    );
    add_rules(neutron, &servers, &crowd)?;
    wire.check_soon("a crowd to be admitted", || {
        let sample = (0..2 * crowd_size).step_by(37).chain([2 * crowd_size - 2]);
        sample
            .map(|index| knock(server, nth(index), index % 2 == 0))
            .collect()
    })?;
    let traces = || Ok::<_, anyhow::Error>(driver.filters(&host)?.matches("198.19.").count());
    ensure!(
        traces()? >= crowd_size as usize,
        "the crowd is not where it is looked for"
    );

    open_connections(&mut wire, server, router).context("before the port is deleted")?;
    let call = |from: &Guest| Packet::between(end(from), end(router), UDP, (CALLED, 5000));
    let calls = |from, what| Probe::new(what, (from, router), [call(from).frame()], true);
    wire.check(&[calls(server, "the last owner's call")])?;
    server.unplug()?;
    neutron.delete_port(server.port())?;
    let mut rules = with(&ssh, "remote_ip_prefix", &shared.to_string());
    rules.push(port_rule("ingress", "udp", CALLED, CALLED));
    let successors = group(neutron, State::Stateful, Egress::Closed, &rules)?;
    let mut fields = on(&host, &[&successors]);
    fields["fixed_ips"] = json!([{"ip_address": server.ip()?}]);
    let [successor] = &boot(neutron, &[&host], &network, [fields])?;
    silence(successor)?;
    let probes = [
        knock(successor, shared, true),
        knock(successor, nth(0), false),
    ];
    let mut wire = Wire::new([successor, router])?;
    wire.check(&probes)?;
    let answer = call(successor).reply().context("no reply")?.fragments();
    let what = "an answer to the last owner, which is a call to this one";
    wire.check(&[Probe::new(what, (router, successor), answer, true)])?;
    wire.check(&[calls(successor, "the answer to that, with no egress rule")])?;

    add_rules(neutron, &successors, &[json!({"direction": "egress"})])?;
    wire.check_soon("the egress rule to apply", || {
        let frame = Packet::to_port(end(successor), end(router), UDP, 5001).frame();
        vec![Probe::new("a call", (successor, router), [frame], true)]
    })?;
    wire.check(&answers(successor, router, Step::Established, false)?)
        .context("the connections of the address's last owner")?;
    open_connections(&mut wire, successor, router).context("the same connections, opened anew")?;
    wait_until("the crowd to be forgotten", || Ok(traces()? == 0))
}

fn end(guest: &Guest) -> End {
    (guest.mac(), guest.port().ips[0])
}

/// The first packets of a TCP and a UDP connection, whose ports are always the same.
fn requests(client: &Guest, peer: &Guest) -> [Packet; 2] {
    [TCP, UDP].map(|protocol| Packet::between(end(client), end(peer), protocol, (40_000, 5000)))
}

fn answers(client: &Guest, peer: &Guest, step: Step, passes: bool) -> Result<Vec<Probe>> {
    let probe = |request: &Packet| {
        let frame = request.reply().context("no reply")?.at(step).frame();
        let what = format!("an answer over protocol {}", request.protocol());
        Ok(Probe::new(what, (peer, client), [frame], passes))
    };
    requests(client, peer).iter().map(probe).collect()
}

fn open_connections(wire: &mut Wire, client: &Guest, peer: &Guest) -> Result<()> {
    for (step, answer) in [
        (Step::Open, Step::Accept),
        (Step::Established, Step::Established),
    ] {
        wire.check(&requests(client, peer).map(|request| {
            let what = format!("a request over protocol {}", request.protocol());
            Probe::new(what, (client, peer), [request.at(step).frame()], true)
        }))?;
        wire.check(&answers(client, peer, answer, true)?)?;
    }
    Ok(())
}

fn nth(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 19, 0, 0).to_bits() + index)
}

/// An address group of every other address, so that none merge into prefixes. The server is slow
/// to store them, so both drivers' tests share one, and no single call adds them all.
fn crowd(neutron: &Neutron, size: u32) -> Result<String> {
    static IDS: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let mut made = IDS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(id) = made.get(&size) {
        return Ok(id.clone());
    }
    let group = neutron.create("address_group", json!({}))?;
    let id = text(&group["id"])?;
    let addresses: Vec<_> = (0..size)
        .map(|index| format!("{}/32", nth(2 * index)))
        .collect();
    for addresses in addresses.chunks(500) {
        let path = format!("address-groups/{id}/add_addresses");
        neutron.put(&path, json!({"addresses": addresses}))?;
    }
    made.insert(size, id.to_owned());
    Ok(id.to_owned())
}
