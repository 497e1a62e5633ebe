//! The `local_ip` extension, with the server's plug-in.

use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Guest, HostBuilder, Hypervisor, Network, NetworkType, Port, Test, json,
    start_all, wait_until,
};
use serde_json::Value;

use super::calls::{CLOSED, Call, OPEN, group};
use crate::operators::says;
use crate::qos::support::Policy;
use crate::support::{Log, Writes, all_flows, replace_agent, same, settle};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(conntrack_translates_under_iptables_from_takeover_to_hand_back),
        Test::shared(flows_translate_under_openvswitch_from_takeover_to_hand_back),
        Test::shared(ports_and_networks_that_share_an_address_are_told_apart),
    ]
}

/// More than a frame holds.
const LARGE: usize = 3000;

fn host<'a>(cloud: &'a Cloud, agent: Agent, firewall: &str, static_nat: bool) -> HostBuilder<'a> {
    (cloud.host(agent))
        .set("agent", "extensions", "local_ip,qos")
        .set("securitygroup", "firewall_driver", firewall)
        .set("LOCAL_IP", "static_nat", &static_nat.to_string())
}

struct LocalIp<'a> {
    cloud: &'a Cloud,
    associations: String,
    address: Ipv4Addr,
}

impl<'a> LocalIp<'a> {
    fn new(cloud: &'a Cloud, owner: &Port) -> Result<Self> {
        let fields = json!({"local_ip": {"local_port_id": owner.id}});
        let created = cloud.neutron().post("local_ips", fields)?;
        let id = created["local_ip"]["id"].as_str().context("no id")?;
        Ok(Self {
            cloud,
            associations: format!("local_ips/{id}/port_associations"),
            address: owner.ipv4()?,
        })
    }

    fn associate(&self, guest: &Guest) -> Result<()> {
        let fields = json!({"port_association": {"fixed_port_id": guest.port().id}});
        self.cloud
            .neutron()
            .post(&self.associations, fields)
            .map(drop)
    }

    fn dissociate(&self, guest: &Guest) -> Result<()> {
        let path = format!("{}/{}", self.associations, guest.port().id);
        self.cloud.neutron().delete(&path)
    }
}

/// Plugs them all, and then waits for each.
fn boot<const N: usize>(
    cloud: &Cloud,
    guests: [(&Hypervisor, &Network, Value); N],
) -> Result<[Guest; N]> {
    let plug = |(host, network, fields): (&Hypervisor, _, _)| {
        host.plug(&host.create_port_with(network, fields)?)
    };
    let guests = guests.into_iter().map(plug).collect::<Result<Vec<_>>>()?;
    for guest in &guests {
        cloud.neutron().wait_for_status(guest.port(), "ACTIVE")?;
    }
    guests.try_into().ok().context("a guest is missing")
}

fn forget_neighbours(guest: &Guest) -> Result<()> {
    guest
        .run(&["ip", "neighbour", "flush", "dev", "eth0"])
        .map(drop)
}

fn conntrack_translates_under_iptables_from_takeover_to_hand_back(cloud: &Cloud) -> Result<()> {
    from_takeover_to_hand_back(cloud, "iptables_hybrid", false)
}

fn flows_translate_under_openvswitch_from_takeover_to_hand_back(cloud: &Cloud) -> Result<()> {
    from_takeover_to_hand_back(cloud, "openvswitch", true)
}

fn from_takeover_to_hand_back(cloud: &Cloud, firewall: &str, static_nat: bool) -> Result<()> {
    let [near, far] =
        &start_all([Agent::Stock, Agent::Ferrule].map(|it| host(cloud, it, firewall, static_nat)))?;
    let network = &cloud.neutron().network(NetworkType::Vxlan)?;
    let fields = json!({"security_groups": group(cloud)?});
    let [server, client, owner, stranger] = &boot(
        cloud,
        [near, near, far, far].map(|it| (it, network, fields.clone())),
    )?;
    let local_ip = LocalIp::new(cloud, owner.port())?;
    let address = local_ip.address;
    let call = Call::new(client, address, server);
    Call::new(client, address, owner).works()?;
    local_ip.associate(server)?;
    call.works().context("under the stock agent")?;
    let inherited = call.connect()?;

    replace_agent(near, Agent::Ferrule)?;
    settle(near)?;
    // What the stock agent's flows learned goes with them.
    if static_nat {
        inherited.caller_speaks()
    } else {
        inherited.callee_speaks()
    }?;
    forget_neighbours(client)?;
    for size in [8, LARGE] {
        // The userspace datapath cannot rewrite a datagram's later fragments.
        if size < LARGE || !static_nat || lab::on_kernel_datapath() {
            call.datagram(0, size)?;
        }
        call.echo(size)?;
        let direct = Call::new(client, server.ip()?, server);
        direct.datagram(0, size)?;
        direct.echo(size)?;
    }
    Call::new(stranger, address, owner).works()?;
    Call::new(server, address, owner).works()?;
    call.is_refused(CLOSED)?;
    says(near, &format!("explain {}", server.port().id), 0, &[])?;

    if static_nat {
        let its_own = LocalIp::new(cloud, &cloud.neutron().create_port(network, json!({}))?)?;
        its_own.associate(client)?;
        answers_from_either_address(Call::new(server, its_own.address, client))?;
        its_own.dissociate(client)?;
        // The default, with which the stock agent does not start.
        for value in ["false", "true"] {
            near.set("LOCAL_IP", "static_nat", value)?;
            says(near, "reload", 0, &["static_nat"])?;
            settle(near)?;
            answers_from_either_address(call)?;
        }
    } else {
        beside_a_port_that_flows_filter(cloud, near, network, &fields, call)?;
    }

    let connection = call.connect()?;
    let (writes, log) = (Writes::from_now(near)?, Log::from_now(near));
    near.kill_agent();
    near.start_agent()?;
    for guest in [server, client] {
        log.wait_for(&[&guest.port().id, "is up"])?;
    }
    connection.callee_speaks()?;
    let mut changes = writes.flow_changes();
    changes.retain(|it| it.contains("table:3") || it.contains("resubmit(,31)"));
    same("what a restart wrote", changes, [""; 0])?;

    near.switch().restart_vswitchd()?;
    call.works().context("after a restart of the switch")?;
    server.unplug()?;
    forget_neighbours(client)?;
    Call::new(client, address, owner).works()?;
    server.plug(near)?;
    call.works().context("after the port's return")?;

    only_call(cloud, client, address)?;
    wait_until("the caller's rules to apply", || {
        call.is_refused(OPEN + 1).map(|()| true)
    })?;
    call.connect()?.callee_speaks()?;
    cloud.neutron().update_port(client.port(), fields)?;

    replace_agent(near, Agent::Stock)?;
    // A starting stock agent loses the associations of the first port that it wires on a network.
    let log = Log::from_now(near);
    local_ip.dissociate(server)?;
    log.wait_for(&["Local IP deleted from port", &server.port().id])?;
    local_ip.associate(server)?;
    log.wait_for(&["Local IP added for port", &server.port().id])?;
    call.works().context("after the hand-back")?;
    let learned = near.switch().ofctl(&["dump-flows", "br-int", "table=31"])?;
    ensure!(!learned.contains("cookie=0xfe22"), "{learned}");
    Ok(())
}

/// The direct echo has one try: what the first taught the switch would expire in time.
fn answers_from_either_address(call: Call<'_>) -> Result<()> {
    let own = call.callee.ip()?;
    Call::new(call.caller, own, call.callee).works()?;
    call.echo(8)?;
    let own = own.to_string();
    let said = call.caller.run(&["ping", "-n", "-c1", "-w10", &own])?;
    ensure!(said.contains(&format!("bytes from {own}:")), "{said}");
    Ok(())
}

/// A port without a Linux bridge has its connections in the zone in which conntrack translates.
fn beside_a_port_that_flows_filter(
    cloud: &Cloud,
    host: &Hypervisor,
    network: &Network,
    fields: &Value,
    call: Call<'_>,
) -> Result<()> {
    let mut port = host.create_port_with(network, fields.clone())?;
    port.json["binding:vif_details"]["ovs_hybrid_plug"] = false.into();
    let bridgeless = &host.plug(&port)?;
    let its_own = LocalIp::new(cloud, &cloud.neutron().create_port(network, json!({}))?)?;
    its_own.associate(bridgeless)?;
    for call in [
        Call {
            caller: bridgeless,
            ..call
        },
        Call::new(call.caller, its_own.address, bridgeless),
        Call::new(call.callee, its_own.address, bridgeless),
    ] {
        call.works()?;
        call.connect()?.callee_speaks()?;
        call.is_refused(CLOSED)?;
        answers_from_either_address(call)?;
    }
    its_own.dissociate(bridgeless)?;
    bridgeless.unplug()
}

/// Lets the guest send to nothing but [`OPEN`] at this address.
fn only_call(cloud: &Cloud, guest: &Guest, address: Ipv4Addr) -> Result<()> {
    let neutron = cloud.neutron();
    let rules = ["tcp", "udp"].map(|protocol| {
        json!({"direction": "egress", "protocol": protocol, "port_range_min": OPEN, "port_range_max": OPEN,
            "remote_ip_prefix": format!("{address}/32")})
    });
    let group = neutron.security_group(&rules)?;
    for rule in neutron.list(&format!("security-group-rules?security_group_id={group}"))? {
        if rule["protocol"].is_null() {
            let id = rule["id"].as_str().context("no id")?;
            neutron.delete(&format!("security-group-rules/{id}"))?;
        }
    }
    let fields = json!({"security_groups": [group]});
    neutron.update_port(guest.port(), fields).map(drop)
}

fn ports_and_networks_that_share_an_address_are_told_apart(cloud: &Cloud) -> Result<()> {
    let (neutron, host) = (
        cloud.neutron(),
        &host(cloud, Agent::Ferrule, "noop", false).start()?,
    );
    let network = || {
        let network = neutron.bare_network(NetworkType::Vxlan, json!({}))?;
        neutron.subnet(&network, "10.250.0.0/24", json!({}))?;
        anyhow::Ok(network)
    };
    let (blue, red) = (&network()?, &network()?);
    let at = |number: u8| json!({"fixed_ips": [{"ip_address": format!("10.250.0.{number}")}]});
    let places = [(blue, 10), (blue, 11), (blue, 12), (red, 10), (red, 11)];
    let [client, one, other, red_client, red_server] =
        &boot(cloud, places.map(|(on, number)| (host, on, at(number))))?;
    let local_ip = LocalIp::new(cloud, &neutron.create_port(blue, at(99))?)?;
    let red_ip = LocalIp::new(cloud, &neutron.create_port(red, at(99))?)?;
    let address = local_ip.address;
    let mut fields = at(13);
    fields["project_id"] = "another".into();
    let [outsider] = &boot(cloud, [(host, blue, fields)])?;
    let before = all_flows(host)?;

    local_ip.associate(one)?;
    red_ip.associate(red_server)?;
    for (source_port, static_nat) in [(5000, "false"), (5001, "true")] {
        host.set("LOCAL_IP", "static_nat", static_nat)?;
        says(host, "reload", 0, &[])?;
        wait_until("the mode to apply", || {
            Ok(host.flows("br-int")?.contains("nat(dst=") == (static_nat == "false"))
        })?;
        Call::new(red_client, address, red_server).works()?;
        // These two have the same answer, of which only the first is to be translated.
        Call::new(client, address, one).datagram(source_port, 8)?;
        Call::new(red_client, red_server.ip()?, red_server).datagram(source_port, 8)?;
        Call::new(outsider, address, one).works()?;
        borrows_an_address(
            cloud,
            host,
            red,
            [client, outsider],
            [one, other],
            source_port + 10,
        )?;
    }
    host.set("LOCAL_IP", "static_nat", "false")?;
    says(host, "reload", 0, &["static_nat"])?;
    are_metered(cloud, host, Call::new(client, address, one))?;

    // One source port throughout, so that conntrack knows the call from the last port that served it.
    let reaches = |server| Call::new(client, address, server).datagram(5002, 8);
    let mut both = [one, other];
    both.sort_by_key(|it| it.port().ovs_name());
    let [first, second] = both;
    local_ip.associate(other)?;
    let is_known = format!("set_field:{}->ip_dst", other.ip()?);
    wait_until("the second association", || {
        Ok(all_flows(host)?.concat().contains(&is_known))
    })?;
    settle(host)?;
    reaches(first)?;
    first.unplug()?;
    reaches(second)?;
    first.plug(host)?;
    reaches(first)?;
    local_ip.dissociate(first)?;
    reaches(second)?;

    local_ip.dissociate(second)?;
    red_ip.dissociate(red_server)?;
    let translating = |flows: &[String]| {
        flows
            .iter()
            .filter(|it| it.contains("table=31") || it.contains(",31)"))
            .count()
    };
    wait_until("the flows to go", || {
        same(
            "the flows",
            translating(&all_flows(host)?),
            translating(&before),
        )
        .map(|()| true)
    })
}

/// `server` has an association already, and for a while gets `owner`'s address from another network.
fn borrows_an_address(
    cloud: &Cloud,
    host: &Hypervisor,
    elsewhere: &Network,
    [client, outsider]: [&Guest; 2],
    [server, owner]: [&Guest; 2],
    source_port: u16,
) -> Result<()> {
    let address = owner.port().ipv4()?;
    let fields = json!({"fixed_ips": [{"ip_address": address}]});
    let holder = cloud.neutron().create_port(elsewhere, fields)?;
    let borrowed = LocalIp::new(cloud, &holder)?;
    borrowed.associate(server)?;
    Call::new(client, address, server).datagram(source_port, 8)?;
    Call::new(outsider, address, owner).works()?;

    borrowed.dissociate(server)?;
    wait_until("the association to end", || {
        Ok(!host
            .flows("br-int")?
            .contains(&format!("arp_tpa={address}")))
    })?;
    settle(host)?;
    // The old call's answer goes first, so it would be here before the other.
    let bind = |guest: &Guest, port| guest.enter(|| Ok(UdpSocket::bind(("0.0.0.0", port))?));
    let listener = bind(client, source_port)?;
    listener.set_read_timeout(Some(lab::PATIENCE))?;
    for port in [OPEN, OPEN + 1] {
        bind(server, port)?.send_to(b"late", (client.ip()?, source_port))?;
    }
    let (_, source) = listener.recv_from(&mut [0; 8])?;
    same("the late answer's source", source.ip(), server.ip()?)?;

    let path = borrowed.associations.trim_end_matches("/port_associations");
    cloud.neutron().delete(path)?;
    cloud.neutron().delete_port(&holder)
}

/// Both ends' meters count the calls, though the caller sends them to some other MAC.
fn are_metered(cloud: &Cloud, host: &Hypervisor, call: Call<'_>) -> Result<()> {
    const SENT: u64 = 50;
    for (guest, direction) in [(call.caller, "egress"), (call.callee, "ingress")] {
        let policy = Policy::new(cloud)?;
        policy.limit_packets(direction, 5)?;
        cloud.neutron().update_port(guest.port(), policy.field())?;
    }
    let counts = || {
        let stats = host
            .switch()
            .ofctl(&["-OOpenFlow13", "meter-stats", "br-int"])?;
        let counts = stats
            .split_whitespace()
            .filter_map(|it| it.strip_prefix("packet_in_count:"));
        anyhow::Ok(counts.map(str::parse).collect::<Result<Vec<u64>, _>>()?)
    };
    wait_until("two meters", || {
        Ok(host.flows("br-int")?.matches("meter:").count() == 3)
    })?;
    call.caller
        .set_neighbour(call.address, "02:00:00:00:00:99")?;
    call.works()?;
    settle(host)?;
    let (before, socket) = (
        counts()?,
        call.caller.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?,
    );
    same("the meters", before.len(), 2)?;
    for _ in 0..SENT {
        socket.send_to(b"count me", (call.address, OPEN))?;
    }
    wait_until("both meters to count the calls", || {
        let after = counts()?;
        let has_all = before
            .iter()
            .zip(&after)
            .all(|(before, after)| *after >= before + SENT);
        ensure!(has_all, "from {before:?} to {after:?}");
        Ok(true)
    })
}
