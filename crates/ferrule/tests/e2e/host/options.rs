//! Options and kinds of port that few sites use, beside a stock neighbour.

use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, Hypervisor, Mac, Network, NetworkType, Physnet, Signal, Stream,
    Test, json, wait_until,
};

use crate::support::{
    Log, NOBODY, STRANGER, Writes, connected, live_tag, probe_from, same, settle, vsctl,
};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
const GROUP_MAC: Mac = Mac::new(0x01, 0, 0x5e, 1, 2, 3);

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(veth_links_snooping_and_unchecked_sources_work_and_survive_restarts),
        // The oldest server never answers a request for a second segment on one physnet.
        Test::exclusive(segments_of_one_network_stay_apart_on_one_host)
            .restarting_server()
            .ignored_if(crate::support::is_oldest_neutron()),
        Test::shared(vhost_user_is_offered_and_steering_hints_are_followed),
    ]
}

fn veth_links_snooping_and_unchecked_sources_work_and_survive_restarts(
    cloud: &Cloud,
) -> Result<()> {
    let host = cloud
        .host(Agent::Ferrule)
        .set("ovs", "use_veth_interconnection", "true")
        .set("agent", "veth_mtu", "1576")
        .set("ovs", "igmp_snooping_enable", "true")
        .set("agent", "prevent_arp_spoofing", "false");
    let [host, stock] = lab::start_all([host, cloud.host(Agent::Stock)])?;
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    let (far, listener, bystander) = (
        stock.boot(&network)?,
        host.boot(&network)?,
        host.boot(&network)?,
    );

    links_are_veths(&host)?;
    connected(&listener, &far)?;
    let spoofed = Frame::arp_request(
        STRANGER,
        (STRANGER, bystander.port().ipv4()?),
        far.port().ipv4()?,
    );
    far.nic().receives(&listener.nic(), &spoofed)?;
    let untranslated = Frame::probe(STRANGER, NOBODY).tagged(live_tag(&host, listener.port())?);
    let wire = host.provider_wire(Physnet::First);
    listener
        .nic()
        .never_receives((&wire, &untranslated), (&far.nic(), &probe_from(&far)))?;
    only_listeners_get_multicast(&far, &listener, &bystander).context("snooping")?;

    let (stream, writes, log) = (
        Stream::start(&far, &listener)?,
        Writes::from_now(&host)?,
        Log::from_now(&host),
    );
    host.kill_agent();
    host.start_agent()?;
    log.wait_for(&[&listener.port().id, "is up"])?;
    stream.finish()?.ensure_no_loss()?;
    writes.ensure_database_untouched()?;
    same("the flow changes", writes.flow_changes(), [""; 0])?;

    host.run(&["ip", "link", "delete", "int-br-phys1"])?;
    log.wait_for(&["Drift on", "int-br-phys1"])?;
    connected(&listener, &far).context("after the pair was deleted")?;
    links_are_veths(&host)?;

    // A link that is no longer configured would let provider VLANs in untranslated.
    host.kill_agent();
    host.set("ovs", "bridge_mappings", "")?;
    host.start_agent()?;
    wait_until("the link to go", || {
        Ok(!vsctl(&host, "list-ports br-int")?.contains("int-br-phys1"))
    })?;
    host.set("ovs", "bridge_mappings", "physnet1:br-phys1")?;

    // Without the options, all is as on any host.
    host.kill_agent();
    for (section, option) in [
        ("ovs", "use_veth_interconnection"),
        ("ovs", "igmp_snooping_enable"),
        ("agent", "prevent_arp_spoofing"),
    ] {
        host.unset(section, option)?;
    }
    let log = Log::from_now(&host);
    host.start_agent()?;
    log.wait_for(&[&listener.port().id, "is up"])?;
    same(
        "the link",
        vsctl(&host, "get Interface int-br-phys1 type")?,
        "patch",
    )?;
    bystander.nic().receives(&far.nic(), &to_group(&far)?)?;
    settle(&host)?;
    far.nic().never_receives(
        (&listener.nic(), &spoofed),
        (&listener.nic(), &probe_from(&listener)),
    )
}

fn links_are_veths(host: &Hypervisor) -> Result<()> {
    for end in ["int-br-phys1", "phy-br-phys1"] {
        let link = host.run(&["ip", "-details", "link", "show", end])?;
        ensure!(link.contains("mtu 1576") && link.contains("veth"), "{link}");
        ensure!(link.contains("addrgenmode none"), "{link}");
        same(
            end,
            vsctl(host, &format!("get Interface {end} type"))?,
            "\"\"",
        )?;
    }
    Ok(())
}

fn to_group(from: &Guest) -> Result<Frame> {
    Ok(Frame::udp(
        (from.mac(), from.port().ipv4()?),
        (GROUP_MAC, GROUP),
        5000,
        b"to the group",
    ))
}

fn only_listeners_get_multicast(sender: &Guest, listener: &Guest, bystander: &Guest) -> Result<()> {
    let (frame, from) = (to_group(sender)?, sender.nic());
    let is_spared = |guest: &Guest| {
        guest
            .nic()
            .never_receives((&from, &frame), (&from, &probe_from(sender)))
    };
    is_spared(listener).context("before it joined")?;
    let socket = listener.enter(|| Ok(UdpSocket::bind("0.0.0.0:5000")?))?;
    socket.join_multicast_v4(&GROUP, &listener.port().ipv4()?)?;
    listener.nic().receives(&from, &frame)?;
    is_spared(bystander)
}

fn segments_of_one_network_stay_apart_on_one_host(cloud: &Cloud) -> Result<()> {
    cloud.restart_server(&[("DEFAULT", "service_plugins", "router,segments")])?;
    let neutron = cloud.neutron();
    let host = cloud.host(Agent::Ferrule).start()?;
    // Until it has answered the first report, the server may still wipe the host's segments.
    host.wait_for_log("Registered with the Neutron server")?;
    let network = neutron.bare_network(NetworkType::Vlan, json!({}))?;
    let first = neutron
        .list(&format!("segments?network_id={}", network.id))?
        .pop()
        .context("no segment")?;
    let second = neutron.create(
        "segment",
        json!({
            "network_id": network.id, "network_type": "vlan", "physical_network": "physnet1",
            "segmentation_id": neutron.unused_segmentation_id(),
        }),
    )?;
    let subnet_on = |segment: &serde_json::Value, cidr| {
        neutron.subnet(&network, cidr, json!({"segment_id": segment["id"]}))
    };
    let subnets = [
        subnet_on(&first, "10.251.1.0/24")?,
        subnet_on(&second, "10.251.2.0/24")?,
    ];
    let boot = |network: &Network, subnet| {
        host.boot_with(network, json!({"fixed_ips": [{"subnet_id": subnet}]}))
    };
    let (one, other) = (boot(&network, &subnets[0])?, boot(&network, &subnets[1])?);
    let neighbour = boot(&network, &subnets[1])?;

    let wire = host.provider_wire(Physnet::First);
    for (guest, segment) in [(&one, &first), (&other, &second)] {
        let vlan = wire
            .receives(&guest.nic(), &probe_from(guest))?
            .vlan()
            .context("untagged")?;
        same("the VLAN", &segment["segmentation_id"], &json!(vlan))?;
        guest
            .nic()
            .receives(&wire, &Frame::probe(STRANGER, guest.mac()).tagged(vlan))?;
    }
    other.nic().never_receives(
        (&one.nic(), &probe_from(&one)),
        (&neighbour.nic(), &probe_from(&neighbour)),
    )?;

    let (writes, log) = (Writes::from_now(&host)?, Log::from_now(&host));
    host.kill_agent();
    host.start_agent()?;
    for guest in [&one, &other] {
        log.wait_for(&[&guest.port().id, "is up"])?;
    }
    writes.ensure_database_untouched()?;
    same("the flow changes", writes.flow_changes(), [""; 0])
}

fn steering_hints_are_followed(
    neutron: &lab::Neutron,
    host: &Hypervisor,
    network: &lab::Network,
) -> Result<()> {
    let hint =
        |mode: &str| json!({"hints": {"openvswitch": {"other_config": {"tx-steering": mode}}}});
    let guest = host.boot_with(network, hint("hash"))?;
    let name = guest.port().ovs_name();
    vsctl(
        host,
        &format!("set Interface {name} other_config:pmd-rxq-affinity=\"0:1\""),
    )?;
    let has = |wanted: &str| {
        wait_until("the hint to be followed", || {
            let found = vsctl(
                host,
                &format!("--bare --columns=other_config list Interface {name}"),
            )?;
            same("other_config", found.replace('"', ""), wanted).map(|()| true)
        })
    };
    has("pmd-rxq-affinity=0:1 tx-steering=hash")?;
    neutron.update_port(guest.port(), hint("thread"))?;
    has("pmd-rxq-affinity=0:1 tx-steering=thread")?;
    neutron.update_port(guest.port(), json!({"hints": null}))?;
    has("pmd-rxq-affinity=0:1")
}

fn vhost_user_is_offered_and_steering_hints_are_followed(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = cloud
        .host(Agent::Ferrule)
        .set("ovs", "vhostuser_socket_dir", "/run/sockets")
        .set("ovs", "of_inactivity_probe", "0")
        .set("agent", "report_interval", "1")
        .start()?;
    let network = neutron.network(NetworkType::Local)?;
    // The oldest server has no hints.
    if !crate::support::is_oldest_neutron() {
        steering_hints_are_followed(neutron, &host, &network)?;
    }

    // The lab's switch has no DPDK, so it is held still while its database says that it has.
    let vswitchd = nix::unistd::Pid::from_raw(host.switch().vswitchd_pid()?.try_into()?);
    nix::sys::signal::kill(vswitchd, Signal::SIGSTOP)?;
    let bound = (|| {
        vsctl(
            &host,
            "--no-wait add Open_vSwitch . iface_types dpdkvhostuserclient",
        )?;
        wait_until("the capability to be reported", || {
            let record = host.agent_record()?.unwrap_or_default();
            Ok(record["configurations"]["ovs_capabilities"]
                .to_string()
                .contains("dpdkvhostuserclient"))
        })?;
        neutron.show("port", &host.create_port(&network)?.id)
    })();
    nix::sys::signal::kill(vswitchd, Signal::SIGCONT)?;
    let port = bound?;
    same("the type", &port["binding:vif_type"], &json!("vhostuser"))?;
    let socket = port["binding:vif_details"]["vhostuser_socket"]
        .as_str()
        .unwrap_or_default();
    ensure!(socket.starts_with("/run/sockets/vhu"), "{port}");
    Ok(())
}
