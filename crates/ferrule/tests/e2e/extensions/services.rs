//! `dhcp`, `dns_forwarder` and `metadata_path` together, and what their tests share.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dhcproto::v4::MessageType;
use lab::dhcp::{self, Client, Event};
use lab::{
    Agent, Cloud, Guest, HostBuilder, Hypervisor, Network, NetworkType, Test, Upstream, json,
    wait_until,
};
use ring::hmac;
use serde_json::Value;

use crate::operators::says;
use crate::qos::support::has_a_meter_dropped;
use crate::support::{
    Writes, all_flows, is_oldest_neutron, replace_agent, same, vsctl, wait_for_flows,
    wait_for_tables,
};

pub const SECRET: &str = "shared with Nova";
pub const NOVA_PORT: u16 = 8775;
pub const RESOLVER_PORT: u16 = 5301;
pub const METADATA: &str = "http://169.254.169.254";
pub const FORWARDER: &str = "169.254.169.254";
/// What the resolver answers for any name under `example`.
pub const ANSWER: &str = "192.0.2.77";
pub const KNOWS_EXAMPLE: &str = "--address=/example/192.0.2.77";
const SERVICES: &str = "dhcp,dns_forwarder,metadata_path";
const MOST_FLOOD_ROUNDS: usize = 20_000;

pub fn tests() -> Vec<Test> {
    vec![
        Test::exclusive(a_cloud_needs_no_dhcp_or_metadata_agent).restarting_server(),
        Test::shared(guests_are_served_through_restarts_outages_and_a_flood),
        // That stock agent has only `dhcp`.
        Test::shared(guests_are_served_through_a_takeover_and_back).ignored_if(is_oldest_neutron()),
    ]
}

pub fn serving<'a>(cloud: &'a Cloud, agent: Agent, firewall: &str) -> HostBuilder<'a> {
    let resolver = format!("127.0.0.1:{RESOLVER_PORT}");
    (cloud.host(agent))
        .set("securitygroup", "firewall_driver", firewall)
        .set("agent", "extensions", SERVICES)
        .set("dns_forwarder", "upstream_dns_server_ports", &resolver)
        .set("metadata", "metadata_proxy_shared_secret", SECRET)
}

fn upstreams(host: &Hypervisor) -> Result<[Upstream; 2]> {
    let resolver = Upstream::resolver(host, RESOLVER_PORT, &[KNOWS_EXAMPLE])?;
    Ok([resolver, Upstream::echo(host, NOVA_PORT, None)?])
}

/// It has no router, and every one has the same addresses.
pub fn network(cloud: &Cloud, mut v4: Value, v6_mode: Option<&str>) -> Result<Network> {
    let neutron = cloud.neutron();
    let mut network = neutron.bare_network(NetworkType::Vxlan, json!({}))?;
    v4["enable_dhcp"] = true.into();
    network
        .subnet_ids
        .push(neutron.subnet(&network, "10.77.0.0/24", v4)?);
    if let Some(mode) = v6_mode {
        let v6 = json!({"enable_dhcp": true, "ipv6_address_mode": mode, "ipv6_ra_mode": mode});
        network
            .subnet_ids
            .push(neutron.subnet(&network, "2001:db8:77::/64", v6)?);
    }
    Ok(network)
}

/// Its group lets it send anything, and receive nothing.
pub fn instance(
    cloud: &Cloud,
    host: &Hypervisor,
    network: &Network,
    mut fields: Value,
) -> Result<Guest> {
    fields["device_id"] = format!("{:032x}", fastrand::u128(..)).into();
    fields["security_groups"] = json!([cloud.neutron().security_group(&[])?]);
    host.boot_with(network, fields)
}

/// Gives the guest the address and routes of a new lease, in place of those that it had.
pub fn lease(guest: &Guest) -> Result<Event> {
    let address = guest.port().ipv4()?.to_string();
    Client::udhcpc(guest, &["-q"])?.wait_for(&[("reason", "bound"), ("ip", &address)])
}

/// The agent takes what is sent to any MAC, so the guest need only believe in one.
pub fn stand_in_for_router(guest: &Guest, address: &str) -> Result<()> {
    guest.set_neighbour(address, "02:00:00:00:00:01")
}

/// The status, and the body.
pub fn curl(guest: &Guest, args: &[&str]) -> Result<(u16, String)> {
    let own = [
        "curl",
        "-qsSg",
        "--noproxy",
        "*",
        "-m20",
        "-w",
        "%{http_code}",
    ];
    let mut body = guest.run(&[&own, args].concat())?;
    let status = body.split_off(body.len().saturating_sub(3));
    // The lab's server escapes the ends of headers that it shows.
    Ok((status.parse()?, body.replace("%0D%0A", "\n")))
}

pub fn dig(guest: &Guest, line: &str) -> Result<String> {
    let words = ["dig", "-r", "+tries=1", "+time=10"]
        .into_iter()
        .chain(line.split(' '));
    guest.run(&Vec::from_iter(words))
}

/// Checks that a request, as Nova got it, names the guest's instance and no other.
pub fn names_instance(request: &str, guest: &Guest) -> Result<()> {
    let field = |name: &str| {
        guest.port().json[name]
            .as_str()
            .context("the port lacks a field")
    };
    let key = hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes());
    let signature = hmac::sign(&key, field("device_id")?.as_bytes());
    for (name, wanted) in [
        ("x-instance-id: ", field("device_id")?),
        ("x-tenant-id: ", field("project_id")?),
        (
            "x-instance-id-signature: ",
            &data_encoding::HEXLOWER.encode(signature.as_ref()),
        ),
    ] {
        let values = request.lines().filter_map(|line| line.strip_prefix(name));
        same(name, Vec::from_iter(values), [wanted]).context(request.to_owned())?;
    }
    Ok(())
}

pub fn gets_metadata(guest: &Guest, url: &str) -> Result<()> {
    let (status, request) = curl(guest, &[url])?;
    same("the status", status, 200)?;
    names_instance(&request, guest)
}

fn is_served(guest: &Guest) -> Result<Event> {
    let lease = lease(guest)?;
    gets_metadata(guest, METADATA)?;
    let server = lease.get("dns").context("the lease has no name server")?;
    same(
        "the answer",
        dig(guest, &format!("+short @{server} www.example"))?,
        ANSWER,
    )?;
    Ok(lease)
}

fn a_cloud_needs_no_dhcp_or_metadata_agent(cloud: &Cloud) -> Result<()> {
    cloud.restart_server(&[
        ("DEFAULT", "enable_traditional_dhcp", "false"),
        ("DEFAULT", "dns_domain", "cloud.test."),
        ("ml2", "extension_drivers", "port_security,qos,dns"),
    ])?;
    let hosts = ["openvswitch", "iptables_hybrid", "noop"]
        .map(|it| serving(cloud, Agent::Ferrule, it).set("DEFAULT", "dns_domain", "cloud.test."));
    let network = network(cloud, json!({}), Some("dhcpv6-stateful"))?;
    let (hosts, mut guests) = (lab::start_all(hosts)?, Vec::new());
    for (host, name) in hosts.iter().zip(["native", "hybrid", "noop"]) {
        let upstreams = upstreams(host)?;
        let guest = instance(cloud, host, &network, json!({"dns_name": name}))?;
        let lease = is_served(&guest).context(name)?;
        let name = format!("{name}.cloud.test");
        same("the host name", &lease["hostname"], &name)?;
        let (v4, v6) = (
            guest.port().ipv4()?.to_string(),
            guest.port().ipv6()?.to_string(),
        );
        same(
            "its own address",
            dig(&guest, &format!("+short @{FORWARDER} {name}"))?,
            v4.as_str(),
        )?;
        gets_metadata(&guest, "http://[fe80::a9fe:a9fe%25eth0]")?;
        Client::dhclient(&guest, &["-6"])?.wait_for(&[
            ("reason", "BOUND6"),
            ("new_ip6_address", &v6),
            ("new_dhcp6_name_servers", "fd00::254"),
            ("new_dhcp6_domain_search", "cloud.test."),
        ])?;
        let id = &guest.port().id;
        says(host, &format!("diagnose {id} dhcp"), 0, &["dhcp extension"])?;
        says(
            host,
            &format!("explain {id}"),
            0,
            &[&format!("dhcp: gives {v4}, {v6}"), "table=77"],
        )?;
        guests.push((guest, upstreams));
    }

    let asker = &guests[0].0;
    let resolves = |name: &str, wanted: &str| {
        wait_until(&format!("{name} to be {wanted:?}"), || {
            let line = format!("+short @{FORWARDER} {name}.cloud.test");
            same("the answer", dig(asker, &line)?, wanted).map(|()| true)
        })
    };
    let (neutron, far) = (cloud.neutron(), guests[1].0.port());
    let address = far.ipv4()?.to_string();
    resolves("hybrid", &address)?;
    let other_type = dig(asker, &format!("@{FORWARDER} hybrid.cloud.test MX"))?;
    ensure!(other_type.contains("status: NOERROR"), "{other_type}");
    resolves(&format!("host-{}", address.replace('.', "-")), &address)?;
    neutron.create_port(
        &self::network(cloud, json!({}), None)?,
        json!({"dns_name": "foreign"}),
    )?;
    neutron.update_port(far, json!({"dns_name": "renamed"}))?;
    resolves("renamed", &address)?;
    resolves("hybrid", "")?;
    resolves("foreign", "")?;
    neutron.delete_port(far)?;
    resolves("renamed", "")
}

fn guests_are_served_through_restarts_outages_and_a_flood(cloud: &Cloud) -> Result<()> {
    let host = serving(cloud, Agent::Ferrule, "openvswitch");
    let host = host.set("agent", "guest_packet_rate", "100").start()?;
    let _upstreams = upstreams(&host)?;
    let network = network(cloud, json!({}), None)?;
    let [guest, flooder] = [(); 2].map(|()| instance(cloud, &host, &network, json!({})));
    let (guest, flooder) = (guest?, flooder?);
    is_served(&guest)?;

    let discover = dhcp::frame(
        flooder.mac(),
        &dhcp::message(flooder.mac(), MessageType::Discover, &[]),
    )?;
    let (wire, is_done) = (flooder.nic().capture()?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        let flood = scope.spawn(|| {
            for _ in (0..MOST_FLOOD_ROUNDS).take_while(|_| !is_done.load(Relaxed)) {
                (0..20).try_for_each(|_| wire.send(&discover))?;
                std::thread::sleep(Duration::from_millis(5));
            }
            anyhow::Ok(())
        });
        let meanwhile = (|| {
            wait_until("the flooder's meter to drop", || has_a_meter_dropped(&host))?;
            is_served(&guest)?;
            is_served(&instance(cloud, &host, &network, json!({}))?)?;
            ensure!(!flood.is_finished(), "the flood ended too early");
            Ok(())
        })();
        is_done.store(true, Relaxed);
        meanwhile
    })?;

    wait_for_tables(&host)?;
    let flows = all_flows(&host)?;
    host.set("agent", "extensions", "")?;
    says(&host, "reload", 0, &["Changed: agent.extensions"])?;
    wait_until("the services' flows to go", || {
        Ok(!host.flows("br-int")?.contains("table=77"))
    })?;
    host.set("agent", "extensions", SERVICES)?;
    says(&host, "reload", 0, &["Changed: agent.extensions"])?;
    wait_for_flows(&host, &flows)?;
    is_served(&guest).context("with the extensions on again")?;
    host.switch().restart_vswitchd()?;
    wait_for_flows(&host, &flows)?;
    is_served(&guest).context("after a restart of the switch")?;

    // The ports are held, and only the saved facts tell of them.
    host.terminate_agent()?;
    host.set_management_link(false)?;
    let writes = Writes::from_now(&host)?;
    host.spawn_agent()?;
    is_served(&guest).context("after a restart without the server")?;
    says(&host, "ports", 0, &["the server's answer"])?;
    same("the flows written", writes.flow_changes(), [""; 0])?;
    // As after a reboot, they are wired by those too.
    host.terminate_agent()?;
    host.switch().restart_vswitchd()?;
    host.spawn_agent()?;
    host.wait_for_log("using the saved facts")?;
    is_served(&guest).context("on a blank switch without the server")?;
    host.set_management_link(true)
}

fn guests_are_served_through_a_takeover_and_back(cloud: &Cloud) -> Result<()> {
    // At its usual address, the stock forwarder gets no query while `metadata_path` is on.
    const FORWARDER: &str = "169.254.0.53";
    let host = serving(cloud, Agent::Stock, "openvswitch")
        .set(
            "dns_forwarder",
            "client_dns_server_ports",
            &format!("{FORWARDER}:53"),
        )
        .build()?;
    vsctl(
        &host,
        "add-br br-meta -- set Bridge br-meta datapath_type=netdev",
    )?;
    let _upstreams = upstreams(&host)?;
    host.start_agent()?;
    let network = network(cloud, json!({"dns_nameservers": [FORWARDER]}), None)?;
    let guest = instance(cloud, &host, &network, json!({}))?;
    // The guest is asked with the lease that it has, from whichever agent.
    let uses_its_lease = || {
        stand_in_for_router(&guest, "10.77.0.1")?;
        wait_until("its metadata", || {
            gets_metadata(&guest, METADATA).map(|()| true)
        })?;
        same(
            "the answer",
            dig(&guest, &format!("+short @{FORWARDER} www.example"))?,
            ANSWER,
        )
    };
    // The stock agent's internal port leaves checksums to a NIC.
    let mend_checksums = || host.run(&["ethtool", "-K", "tap-meta", "tx", "off"]);
    mend_checksums()?;
    let theirs = lease(&guest)?;
    uses_its_lease().context("before the takeover")?;
    let pid_file = host
        .switch()
        .run_dir()
        .join("external/pids/host_metadata_proxy.pid.haproxy");
    let haproxy = format!("/proc/{}/cmdline", fs::read_to_string(pid_file)?.trim());
    let runs = || fs::read_to_string(&haproxy).is_ok_and(|it| it.contains("haproxy"));
    ensure!(runs(), "the stock agent has no haproxy");

    replace_agent(&host, Agent::Ferrule)?;
    uses_its_lease().context("after the takeover")?;
    let ours = lease(&guest)?;
    uses_its_lease().context("with a new lease")?;
    for key in [
        "ip",
        "subnet",
        "router",
        "dns",
        "domain",
        "hostname",
        "lease",
        "serverid",
        "broadcast",
    ] {
        same(key, ours.get(key), Some(theirs.get(key).context(key)?))?;
    }
    wait_until("the stock agent's haproxy to end", || Ok(!runs()))?;
    wait_until("its link to br-meta to go", || {
        Ok(!vsctl(&host, "list-ports br-int")?.contains("int-br-meta"))
    })?;

    replace_agent(&host, Agent::Stock)?;
    mend_checksums()?;
    uses_its_lease().context("after the hand-back")?;
    lease(&guest).map(drop)
}
