//! Where accepted frames go, and where they do not.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Frame, Guest, Hypervisor, Mac, NetworkType, Nic, Physnet, Test, json};

use crate::support::{Log, NOBODY, STRANGER, settle};

const OPEN: u16 = 7000;
const ALL_HOSTS: (Mac, Ipv4Addr) = (Mac::new(1, 0, 0x5e, 0, 0, 1), Ipv4Addr::new(224, 0, 0, 1));
const PERMITTED: u16 = 0x88b5;
const NOT_PERMITTED: u16 = 0x88b6;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(no_mac_or_tag_takes_a_packet_past_the_rules),
        Test::shared(permitted_ethertypes_pass_and_no_others),
        Test::shared(a_shared_mac_reaches_its_ports_on_every_host_and_steals_from_no_other),
    ]
}

fn datagram(from: &Guest, to_mac: Mac, to: &Guest, text: &str) -> Result<Frame> {
    Ok(Frame::udp(
        (from.mac(), from.port().ipv4()?),
        (to_mac, to.port().ipv4()?),
        9,
        text.as_bytes(),
    ))
}

/// Shows that `bystander` does not hear `frame`, though it hears a broadcast sent after it.
fn unheard(bystander: &Guest, sender: &Guest, frame: &Frame) -> Result<()> {
    let address = sender.port().ipv4()?;
    let control = Frame::arp_request(
        sender.mac(),
        (sender.mac(), address),
        bystander.port().ipv4()?,
    );
    bystander
        .nic()
        .never_receives((&sender.nic(), frame), (&sender.nic(), &control))
}

fn no_mac_or_tag_takes_a_packet_past_the_rules(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = super::host(cloud, Agent::Ferrule).set("agent", "explicitly_egress_direct", "true");
    let host = host.start()?;
    let network = neutron.network(NetworkType::Flat)?;
    let rule = json!({"protocol": "udp", "port_range_min": OPEN, "port_range_max": OPEN});
    let fields = json!({"security_groups": [neutron.security_group(&[rule])?]});
    let (sender, filtered) = (
        host.boot_with(&network, fields.clone())?,
        host.boot_with(&network, fields)?,
    );
    let unfiltered = host.boot_with(
        &network,
        json!({"port_security_enabled": false, "security_groups": []}),
    )?;
    let wire = host.provider_wire(Physnet::First);
    let (address, broadcast) = (filtered.port().ipv4()?, Mac::broadcast());
    let from = |guest: &Guest| Ok::<_, anyhow::Error>((guest.mac(), guest.port().ipv4()?));
    let outsider = (Mac::new(2, 0, 0, 0, 0, 9), Ipv4Addr::new(192, 0, 2, 9));
    let senders = [
        (sender.nic(), from(&sender)?),
        (unfiltered.nic(), from(&unfiltered)?),
        (wire.clone(), outsider),
    ];
    let is_stopped = |nic: &Nic, source, frame: &Frame| {
        let control = Frame::udp(source, (filtered.mac(), address), OPEN, b"allowed");
        filtered.nic().never_receives((nic, frame), (nic, &control))
    };

    for (nic, source) in &senders {
        let udp = |to, port| Frame::udp(*source, to, port, b"for many");
        for to in [(broadcast, Ipv4Addr::BROADCAST), ALL_HOSTS] {
            filtered.nic().receives(nic, &udp(to, OPEN))?;
            is_stopped(nic, *source, &udp(to, 9))?;
        }
        let disguised = udp((broadcast, address), 9);
        let astray = udp((NOBODY, address), 9);
        for frame in [disguised, astray] {
            for frame in [frame.tagged(0).tagged(0), frame.tagged(0), frame] {
                is_stopped(nic, *source, &frame)?;
            }
        }
    }
    let for_all = Frame::udp(from(&sender)?, ALL_HOSTS, 9, b"for all");
    for nic in [unfiltered.nic(), wire.clone()] {
        ensure!(nic.receives(&sender.nic(), &for_all)?.vlan().is_none());
    }
    let link_local = "fe80::9".parse()?;
    let advertisement = Frame::neighbour_advertisement((outsider.0, link_local), link_local);
    filtered.nic().receives(&wire, &advertisement)?;

    let outbound = datagram(&sender, NOBODY, &unfiltered, "for another host")?;
    wire.receives(&sender.nic(), &outbound)?;
    wire.receives(&sender.nic(), &outbound.tagged(0))?;
    // On a flat network, a guest's own tag would be the outer one on the wire.
    let hopping = datagram(&sender, NOBODY, &unfiltered, "for another VLAN")?.tagged(7);
    wire.never_receives((&sender.nic(), &hopping), (&sender.nic(), &outbound))?;
    a_mac_behind_a_port_is_found_and_followed(&host, &sender, &unfiltered, &wire)?;

    host.kill_agent();
    let log = Log::from_now(&host);
    host.set("securitygroup", "filter_multicast", "false")?;
    host.start_agent()?;
    for guest in [&sender, &filtered, &unfiltered] {
        log.wait_for(&[&guest.port().id, "is up"])?;
    }
    let has_learned =
        || Ok::<_, anyhow::Error>(host.flows("br-int")?.contains("dl_dst=02:00:00:ff:ff:02"));
    ensure!(has_learned()?, "a restart deleted what the switch learned");
    for (nic, source) in &senders {
        filtered
            .nic()
            .receives(nic, &Frame::udp(*source, ALL_HOSTS, 9, b"for many"))?;
        let disguised = Frame::udp(*source, (broadcast, address), 9, b"for one");
        for frame in [disguised.tagged(0).tagged(0), disguised] {
            is_stopped(nic, *source, &frame)?;
        }
    }

    unfiltered.unplug()?;
    lab::wait_until("the learned flows to go", || Ok(!has_learned()?))
}

fn a_mac_behind_a_port_is_found_and_followed(
    host: &Hypervisor,
    sender: &Guest,
    bridge: &Guest,
    wire: &Nic,
) -> Result<()> {
    let frame = |text| datagram(sender, STRANGER, bridge, text);
    let announcement = Frame::probe(STRANGER, Mac::broadcast());
    let control = datagram(sender, Mac::broadcast(), bridge, "for all")?;
    let (near, sender) = (bridge.nic(), sender.nic());
    for nic in [&near, wire] {
        nic.receives(&sender, &frame("for a MAC that has not spoken")?)?;
    }
    for (home, other) in [(&near, wire), (wire, &near)] {
        // The switch learns again from a cached flow's packets when it counts them, up to 0.5 s
        // later. Those from the MAC's last home must not be counted after the move.
        settle(host)?;
        other.receives(home, &announcement)?;
        let frame = frame("for a MAC that has spoken")?;
        // The datapath's cache follows a learned flow a moment later.
        lab::wait_until("the MAC to be learned", || {
            let outcome = other.never_receives((&sender, &frame), (&sender, &control));
            outcome.map(|()| true)
        })?;
        ensure!(home.receives(&sender, &frame)?.vlan().is_none());
    }
    Ok(())
}

fn permitted_ethertypes_pass_and_no_others(cloud: &Cloud) -> Result<()> {
    let permitting = || {
        super::host(cloud, Agent::Ferrule).set("securitygroup", "permitted_ethertypes", "0x88b5")
    };
    let [host, far_host] = lab::start_all([permitting(), permitting()])?;
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    let sender = host.boot(&network)?;
    for receiver in [host.boot(&network)?, far_host.boot(&network)?] {
        let frame = |from, ethertype, text: &str| {
            Frame::ethernet(
                from,
                receiver.mac(),
                ethertype,
                format!("{text:64}").as_bytes(),
            )
        };
        let permitted = frame(sender.mac(), PERMITTED, "permitted");
        for forbidden in [
            frame(sender.mac(), NOT_PERMITTED, "another type"),
            frame(STRANGER, PERMITTED, "spoofed"),
        ] {
            receiver
                .nic()
                .never_receives((&sender.nic(), &forbidden), (&sender.nic(), &permitted))?;
        }
    }
    Ok(())
}

fn a_shared_mac_reaches_its_ports_on_every_host_and_steals_from_no_other(
    cloud: &Cloud,
) -> Result<()> {
    let neutron = cloud.neutron();
    let hosts = lab::start_all([
        super::host(cloud, Agent::Ferrule),
        (cloud.host(Agent::Ferrule)).set("securitygroup", "firewall_driver", "iptables_hybrid"),
    ])?;
    let network = neutron.network(NetworkType::Vxlan)?;
    let open = neutron.security_group(&[json!({"protocol": "udp"})])?;
    let fields = json!({"security_groups": [open]});
    let clients = [
        hosts[0].boot_with(&network, fields.clone())?,
        hosts[1].boot_with(&network, fields)?,
    ];
    let boot = |place: usize, group: &str| {
        let pairs = [STRANGER, clients[place].mac()]
            .map(|mac| json!({"mac_address": mac.to_string(), "ip_address": "192.168.0.1"}));
        let fields = json!({"security_groups": [group], "allowed_address_pairs": pairs});
        hosts[place].boot_with(&network, fields)
    };
    let holders = [boot(0, &open)?, boot(1, &open)?, boot(1, &open)?];
    let closed = boot(0, &neutron.security_group(&[])?)?;

    // Each host learns a place for the MAC.
    for (holder, client) in [(&holders[0], &clients[1]), (&holders[2], &clients[0])] {
        let from = (STRANGER, [192, 168, 0, 1].into());
        let frame = Frame::udp(from, (client.mac(), client.port().ipv4()?), 9, b"master");
        client.nic().receives(&holder.nic(), &frame)?;
    }
    for sender in &clients {
        let frame = datagram(sender, STRANGER, &holders[0], "for the shared MAC")?;
        for receiver in &holders {
            let arrived = receiver.nic().receives(&sender.nic(), &frame)?;
            ensure!(arrived.vlan().is_none(), "a guest saw a tag");
        }
        unheard(&closed, sender, &frame)?;
    }
    for (sender, owner, thief) in [
        (&clients[1], &clients[0], &holders[0]),
        (&clients[0], &clients[1], &holders[2]),
    ] {
        let private = datagram(sender, owner.mac(), owner, "for the MAC's owner")?;
        owner.nic().receives(&sender.nic(), &private)?;
        unheard(thief, sender, &private)?;
    }
    Ok(())
}
