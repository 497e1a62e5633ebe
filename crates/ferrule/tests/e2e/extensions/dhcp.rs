//! The `dhcp` extension, with real clients.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use dhcproto::v4::{DhcpOption, Message, MessageType, OptionCode};
use lab::dhcp::{self, Client};
use lab::{Agent, Cloud, Guest, Mac, Test, json, start_all, wait_for};

use super::services::{instance, lease, network, stand_in_for_router};
use crate::support::same;
use crate::trunks::scene::{Lane, Trunk, firewalled};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(leases_follow_the_port_and_its_subnet),
        Test::shared(subports_are_served_and_other_hosts_reach_a_dhcp_agent),
    ]
}

/// Sends the message until it is answered, and checks that the answer has the same tag.
fn exchange(guest: &Guest, mac: Mac, vlan: Option<u16>, message: &Message) -> Result<Message> {
    let (mut wire, frame) = (guest.nic().capture()?, dhcp::frame(mac, message)?);
    let frame = vlan.map_or(frame.clone(), |vlan| frame.tagged(vlan));
    wait_for("a DHCP server to answer", || {
        wire.send(&frame)?;
        let tagged = wire.frames()?.iter().filter(|it| it.vlan() == vlan);
        let mut replies = tagged.filter_map(|it| dhcp::reply_in(&it.0));
        Ok(replies.find(|it| it.xid() == message.xid()))
    })
}

fn leases_follow_the_port_and_its_subnet(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = (firewalled(cloud, Agent::Ferrule).set("agent", "extensions", "dhcp"))
        .set("dhcp", "dhcp_renewal_time", "2")
        .start()?;
    let v4 = json!({
        "dns_nameservers": ["192.0.2.9", "192.0.2.8"],
        "host_routes": [{"destination": "172.16.0.0/12", "nexthop": "10.77.0.9"}],
    });
    let network = network(cloud, v4, Some("dhcpv6-stateless"))?;
    let option = |name, value| json!({"opt_name": name, "opt_value": value});
    let options = [
        option("tag:!ipxe,bootfile-name", "undionly.kpxe"),
        option("tag:ipxe,67", "http://192.0.2.5/boot.ipxe"),
        option("server-ip-address", "192.0.2.5"),
        option("ntp-server", "192.0.2.123"),
        option("mtu", "large"),
        json!({"opt_name": "dns-server", "opt_value": "[2001:db8::53]", "ip_version": 6}),
    ];
    let guest = instance(
        cloud,
        &host,
        &network,
        json!({"extra_dhcp_opts": options, "fixed_ips": [{"ip_address": "10.77.0.5"}]}),
    )?;
    let (mac, address) = (guest.mac(), guest.port().ipv4()?);

    let given = lease(&guest)?;
    for (key, wanted) in [
        ("router", "10.77.0.1"),
        ("dns", "192.0.2.9 192.0.2.8"),
        (
            "staticroutes",
            "0.0.0.0/0 10.77.0.1 169.254.169.254/32 10.77.0.1 172.16.0.0/12 10.77.0.9",
        ),
        ("hostname", "host-10-77-0-5.openstacklocal"),
        ("lease", "86400"),
        ("mtu", "1450"),
        ("ntpsrv", "192.0.2.123"),
        ("siaddr", "192.0.2.5"),
        ("boot_file", "undionly.kpxe"),
    ] {
        same(key, given.get(key).map(String::as_str), Some(wanted))?;
    }
    host.wait_for_log("DHCP option \"mtu\" is left out")?;
    Client::udhcpc(&guest, &["-q", "-x", "175:0101"])?
        .wait_for(&[("boot_file", "http://192.0.2.5/boot.ipxe")])?;
    Client::dhclient(&guest, &["-6", "-S"])?
        .wait_for(&[("new_dhcp6_name_servers", "2001:db8::53")])?;

    let mut inform = dhcp::message(mac, MessageType::Inform, &[]);
    let told = exchange(&guest, mac, None, inform.set_ciaddr(address))?;
    same("the answer", told.opts().msg_type(), Some(MessageType::Ack))?;
    same("the address", told.yiaddr(), Ipv4Addr::UNSPECIFIED)?;
    same(
        "the lease",
        told.opts().get(OptionCode::AddressLeaseTime),
        None,
    )?;
    let routers = DhcpOption::Router(vec![[10, 77, 0, 1].into()]);
    same(
        "the routers",
        told.opts().get(OptionCode::Router),
        Some(&routers),
    )?;

    // dhclient calls it RENEW only if its unicast request was answered.
    stand_in_for_router(&guest, "10.77.0.1")?;
    let client = Client::dhclient(&guest, &["-4"])?;
    client.wait_for(&[
        ("reason", "RENEW"),
        ("new_ip_address", &address.to_string()),
    ])?;
    neutron.update(
        "subnet",
        &network.subnet_ids[0],
        json!({"dns_nameservers": ["192.0.2.7"]}),
    )?;
    client.wait_for(&[
        ("reason", "RENEW"),
        ("new_domain_name_servers", "192.0.2.7"),
    ])?;
    neutron.update_port(
        guest.port(),
        json!({"fixed_ips": [{"ip_address": "10.77.0.250"}]}),
    )?;
    client.wait_for(&[("reason", "BOUND"), ("new_ip_address", "10.77.0.250")])?;
    ensure!(
        client.log().contains("DHCPNAK"),
        "the old lease was not refused"
    );
    Ok(())
}

fn subports_are_served_and_other_hosts_reach_a_dhcp_agent(cloud: &Cloud) -> Result<()> {
    let own = firewalled(cloud, Agent::Ferrule).set("agent", "extensions", "dhcp");
    let [host, other] = start_all([own, firewalled(cloud, Agent::Ferrule)])?;
    let networks = [
        network(cloud, json!({}), None)?,
        network(cloud, json!({}), None)?,
    ];
    let near = instance(cloud, &host, &networks[0], json!({}))?;
    let far = instance(cloud, &other, &networks[1], json!({}))?;

    let lanes = [
        Lane::new(cloud, &near, None)?,
        Lane::new(cloud, &far, Some(101))?,
    ];
    let trunk = Trunk::new(cloud, &host, &[&lanes[0], &lanes[1]])?;
    let guest = trunk.plug(&host)?;
    for Lane { port, vlan, .. } in &lanes {
        let discover = dhcp::message(port.mac, MessageType::Discover, &[]);
        let offer =
            exchange(&guest, port.mac, *vlan, &discover).context(format!("tag {vlan:?}"))?;
        same("the offer", offer.yiaddr(), port.ipv4()?)?;
    }

    host.serve_dhcp(&networks[1])?;
    let server = &lease(&far)?["serverid"];
    let search = format!(
        "ports?network_id={}&device_owner=network:dhcp",
        networks[1].id
    );
    let agents = &cloud.neutron().list(&search)?[0]["fixed_ips"][0]["ip_address"];
    same("the server", agents, server)
}
