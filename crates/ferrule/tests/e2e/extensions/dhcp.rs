//! The `dhcp` extension, with real clients.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dhcproto::v4::{DhcpOption, Message, MessageType, OptionCode};
use dhcproto::{Decodable, Encodable, v6};
use lab::dhcp::{self, Client};
use lab::{Agent, Cloud, Guest, Mac, Test, json, start_all, wait_for, wait_until};

use super::services::{instance, lease, network, stand_in_for_router};
use crate::support::{replace_agent, same};
use crate::trunks::scene::{Lane, Trunk, firewalled};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(leases_follow_the_port_and_its_subnet),
        Test::shared(leases_are_renewed_through_a_takeover_and_back),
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

    // It renews by unicast, and would broadcast only after most of a day.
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

/// A DHCPv6 lease, by hand: the stock agent grants dhclient's wish to renew only after an hour.
struct LeaseV6 {
    server: Vec<u8>,
    /// Each with its valid lifetime.
    addresses: BTreeMap<Ipv6Addr, u32>,
}

/// Solicits a lease, or renews this one.
fn lease_v6(guest: &Guest, old: Option<&LeaseV6>) -> Result<LeaseV6> {
    use v6::{DhcpOption, IAAddr, IANA, Message, MessageType, OptionCode};

    let held = old.iter().flat_map(|it| it.addresses.keys()).map(|&addr| {
        DhcpOption::IAAddr(IAAddr {
            addr,
            preferred_life: 0,
            valid_life: 0,
            opts: Default::default(),
        })
    });
    let association = IANA {
        id: 1,
        t1: 0,
        t2: 0,
        opts: held.collect(),
    };
    let options = [
        DhcpOption::ClientId([&[0, 3, 0, 1], guest.mac().as_bytes()].concat()),
        DhcpOption::IANA(association),
    ];
    let server = old.map(|it| DhcpOption::ServerId(it.server.clone()));
    let mut request = Message::new(old.map_or(MessageType::Solicit, |_| MessageType::Renew));
    request.set_opts(options.into_iter().chain(server).collect());

    let index = guest.run(&["ip", "-o", "link", "show", "eth0"])?;
    let index = index.split(':').next().context("no link")?.parse()?;
    let servers = SocketAddrV6::new("ff02::1:2".parse()?, v6::SERVER_PORT, 0, index);
    let socket = guest.enter(|| Ok(UdpSocket::bind((Ipv6Addr::UNSPECIFIED, v6::CLIENT_PORT))?))?;
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    let reply = wait_for("a DHCPv6 server to answer", || {
        let mut buffer = [0; 1500];
        socket.send_to(&request.to_vec()?, servers)?;
        let length = socket.recv(&mut buffer)?;
        let reply = Message::from_bytes(&buffer[..length])?;
        Ok((reply.xid() == request.xid()).then_some(reply))
    })?;
    let (Some(DhcpOption::ServerId(server)), Some(DhcpOption::IANA(association))) = (
        reply.opts().get(OptionCode::ServerId),
        reply.opts().get(OptionCode::IANA),
    ) else {
        bail!("there is no lease in {reply:?}");
    };
    let addresses = association.opts.iter().filter_map(|it| match it {
        DhcpOption::IAAddr(it) => Some((it.addr, it.valid_life)),
        _ => None,
    });
    Ok(LeaseV6 {
        server: server.clone(),
        addresses: addresses.collect(),
    })
}

fn leases_are_renewed_through_a_takeover_and_back(cloud: &Cloud) -> Result<()> {
    const DAY: u32 = 86400;
    let host = (firewalled(cloud, Agent::Stock).set("agent", "extensions", "dhcp"))
        .set("dhcp", "dhcp_renewal_time", "2")
        // The stock agent answers only the broadcast.
        .set("dhcp", "dhcp_rebinding_time", "6")
        .start()?;
    let network = network(cloud, json!({}), Some("dhcpv6-stateful"))?;
    // One each, since the stock agent can mix up the addresses of a port that has both.
    let at = |address: IpAddr| json!({"fixed_ips": [{"ip_address": address}]});
    let [first, second]: [Ipv6Addr; 2] = ["2001:db8:77::5".parse()?, "2001:db8:77::6".parse()?];
    let four = instance(cloud, &host, &network, at([10, 77, 0, 5].into()))?;
    let six = instance(cloud, &host, &network, at(first.into()))?;
    stand_in_for_router(&four, "10.77.0.1")?;
    let client = Client::dhclient(&four, &["-4"])?;
    let has_its_address = |reason| {
        let event = [("reason", reason), ("new_ip_address", "10.77.0.5")];
        client.wait_for(&event).map(drop)
    };
    has_its_address("BOUND")?;
    let theirs = lease_v6(&six, None)?;

    replace_agent(&host, Agent::Ferrule)?;
    client.forget_events()?;
    has_its_address("RENEW")?;
    let ours = lease_v6(&six, Some(&theirs))?;
    same("the server's id", &ours.server, &theirs.server)?;
    same("the renewal", &ours.addresses, &[(first, DAY)].into())?;
    cloud.neutron().update_port(six.port(), at(second.into()))?;
    wait_until("the lost address to be withdrawn", || {
        let addresses = lease_v6(&six, Some(&ours))?.addresses;
        same(
            "the renewal",
            addresses,
            BTreeMap::from([(first, 0), (second, DAY)]),
        )
        .map(|()| true)
    })?;
    let ours = lease_v6(&six, None)?;

    replace_agent(&host, Agent::Stock)?;
    let theirs = lease_v6(&six, Some(&ours))?;
    same("the renewal", theirs.addresses, ours.addresses)?;
    client.forget_events()?;
    has_its_address("RENEW")?;
    same("the offers", client.log().matches("DHCPOFFER").count(), 1)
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
