//! The `taas` extension, with the server's own plug-ins.

mod api;

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, HostBuilder, Hypervisor, Mac, Network, NetworkType, Test, json,
    start_all, wait_for, wait_until,
};

use self::api::*;
use crate::operators::says;
use crate::qos::support::{Policy, has_a_meter_dropped};
use crate::support::{
    Log, STRANGER, all_flows, bare, replace_agent, same, settle, vsctl, wait_for_flows,
};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::shared(tapped_ports_keep_their_filters_and_tenants_stay_apart),
        Test::shared(taps_survive_restarts_and_follow_migrations),
        Test::exclusive(what_changed_while_the_agent_was_away_is_made_good),
        Test::shared(a_stock_host_exchanges_copies_and_is_taken_over_and_back),
    ];
    tests.map(|it| it.ignored_if(!lab::has_taas())).into()
}

fn host<'a>(cloud: &'a Cloud, agent: Agent, firewall: &str) -> HostBuilder<'a> {
    let host = cloud.host(agent).set("agent", "extensions", "qos,taas");
    host.set("securitygroup", "firewall_driver", firewall)
}

fn both_firewalls(cloud: &Cloud, tunnels: &str) -> Result<[Hypervisor; 2]> {
    start_all(
        ["openvswitch", "iptables_hybrid"]
            .map(|it| host(cloud, Agent::Ferrule, it).set("agent", "tunnel_types", tunnels))
            .map(|it| it.set("ovs", "qos_meter_bandwidth", "true")),
    )
}

fn unfiltered(host: &Hypervisor, network: &Network) -> Result<Guest> {
    host.boot_with(network, json!({"port_security_enabled": false}))
}

fn open_group(cloud: &Cloud) -> Result<String> {
    let rule = json!({"protocol": "udp", "port_range_min": OPEN, "port_range_max": OPEN});
    cloud.neutron().security_group(&[rule])
}

fn keeps_its_filters(tapped: &Guest, peer: &Guest) -> Result<()> {
    let (refused, admitted) = (
        datagram(peer, tapped, OPEN + 1)?,
        datagram(peer, tapped, OPEN)?,
    );
    (tapped.nic()).never_receives((&peer.nic(), &refused), (&peer.nic(), &admitted))?;
    let (honest, mut forged) = (datagram(tapped, peer, OPEN)?, datagram(tapped, peer, OPEN)?);
    forged.0[6..12].copy_from_slice(STRANGER.as_bytes());
    (peer.nic()).never_receives((&tapped.nic(), &forged), (&tapped.nic(), &honest))
}

fn keeps_its_meter(cloud: &Cloud, host: &Hypervisor, tapped: &Guest, peer: &Guest) -> Result<()> {
    let policy = Policy::new(cloud)?;
    // An emulated machine does not reach the lowest packet rate that can be set.
    policy.limit("egress", 8, 8)?;
    cloud.neutron().update_port(tapped.port(), policy.field())?;
    let (frame, sender) = (datagram(tapped, peer, OPEN)?, tapped.nic().capture()?);
    wait_until("the port's meter to drop a packet", || {
        (0..100).try_for_each(|_| sender.send(&frame))?;
        has_a_meter_dropped(host)
    })
}

/// The hosts share no tunnelled network, so the taps make their own tunnels.
fn tapped_ports_keep_their_filters_and_tenants_stay_apart(cloud: &Cloud) -> Result<()> {
    let [native, hybrid] = both_firewalls(cloud, "vxlan,geneve,gre")?;
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    let filtered = json!({"security_groups": [open_group(cloud)?]});
    let [one, other] = [&native, &hybrid].map(|it| it.boot_with(&network, filtered.clone()));
    let (one, other) = (one?, other?);
    let (near_one, near_other) = (
        unfiltered(&native, &network)?,
        unfiltered(&hybrid, &network)?,
    );
    let ones_monitor = unfiltered(&hybrid, &bare(cloud, NetworkType::Vxlan)?)?;
    let others_monitor = unfiltered(&native, &bare(cloud, NetworkType::Vxlan)?)?;
    // As some releases of os-vif leave it.
    let bridge = ones_monitor.port().tap().replace("tap", "qbr");
    hybrid.run(&[
        "ip",
        "link",
        "set",
        &bridge,
        "type",
        "bridge",
        "ageing_time",
        "30000",
    ])?;

    let ones = Tap::service(cloud, &ones_monitor)?.active()?;
    let others = Tap::service(cloud, &others_monitor)?.active()?;
    let ones_flow = ones.flow_from(&one, "BOTH")?.active()?;
    let _others_flow = others.flow_from(&other, "BOTH")?.active()?;
    for (tapped, near, far, monitor) in [
        (&one, &near_one, &near_other, &ones_monitor),
        (&other, &near_other, &near_one, &others_monitor),
    ] {
        for (from, to) in [(tapped, near), (near, tapped), (far, tapped), (tapped, far)] {
            same("the copy's tag", sees(monitor, from, to)?.vlan(), None)?;
        }
        for from in [near, far] {
            let broadcast = Frame::probe(from.mac(), Mac::broadcast());
            monitor.nic().receives(&from.nic(), &broadcast)?;
        }
        misses(monitor, [near, far], [tapped, near])?;
        keeps_its_filters(tapped, near)?;
        keeps_its_filters(tapped, far)?;
    }
    misses(&ones_monitor, [&other, &near_other], [&one, &near_one])?;
    misses(&others_monitor, [&one, &near_one], [&other, &near_other])?;
    let line = format!("trace {} {} udp/{OPEN}", near_one.port().id, one.port().id);
    let trace = says(&native, &line, 0, &[])?;
    ensure!(!trace.contains("copies"), "{trace}");

    says(
        &native,
        &format!("explain {}", one.port().id),
        0,
        &[&ones_flow.id],
    )?;

    // A service on the tapped port's own host, for one direction.
    let local_flow = others.flow_from(&near_one, "IN")?.active()?;
    sees(&others_monitor, &one, &near_one)?;
    misses(&others_monitor, [&near_one, &one], [&one, &near_one])?;
    local_flow.delete()?;
    settle(&native)?;
    misses(&others_monitor, [&one, &near_one], [&other, &near_other])?;

    // A network gets the service's key, on the service's host.
    let line = format!("explain {}", ones_monitor.port().id);
    let explained = says(&hybrid, &line, 0, &[])?;
    let (_, rest) = explained.split_once("taas_id ").context("no key")?;
    let key = json!({"provider:segmentation_id": rest.split_whitespace().next()});
    let clashing = cloud.neutron().bare_network(NetworkType::Vxlan, key)?;
    let stranger = unfiltered(&hybrid, &clashing)?;
    let mut overheard = stranger.nic().capture()?;
    let broadcast = Frame::probe(near_one.mac(), Mac::broadcast());
    for _ in 0..5 {
        ones_monitor.nic().receives(&near_one.nic(), &broadcast)?;
    }
    ensure!(
        !overheard.frames()?.iter().any(|it| it.carries(&broadcast)),
        "a copy reached the network with its key"
    );

    let at_host = Tap::mirror_to(cloud, &one, "gre", json!({"OUT": 104}), hybrid.local_ip())?;
    native.wait_for_log("is a hypervisor's GRE endpoint")?;
    wait_for_mirrors(&native, &[])?;
    at_host.request_deletion()?;

    keeps_its_meter(cloud, &native, &one, &near_one)?;
    ones_flow.delete()?;
    others.delete()?;
    wait_for_copying(&native, &one, false)?;
    wait_for_copying(&hybrid, &other, false)
}

/// As Nova migrates a guest live. Returns it as it runs on `to`.
fn migrate(cloud: &Cloud, guest: &Guest, from: &Hypervisor, to: &Hypervisor) -> Result<Guest> {
    let (neutron, port) = (cloud.neutron(), guest.port());
    let moved = Guest::new(neutron, &neutron.add_binding(port, to.name())?)?;
    moved.plug(to)?;
    neutron.announce_migration(port, to.name())?;
    guest.delete_tap()?;
    neutron.activate_binding(port, to.name())?;
    from.del_ovs_port(port)?;
    neutron.delete_binding(port, from.name())?;
    // A stock target can leave the port DOWN until its next change.
    neutron.update_port(port, json!({"name": to.name()}))?;
    neutron.wait_for_status(port, "ACTIVE")?;
    Ok(moved)
}

fn taps_survive_restarts_and_follow_migrations(cloud: &Cloud) -> Result<()> {
    let [native, hybrid] = both_firewalls(cloud, "vxlan")?;
    let network = cloud.neutron().network(NetworkType::Vxlan)?;
    let tapped = native.boot_with(&network, json!({"security_groups": [open_group(cloud)?]}))?;
    let peer = unfiltered(&native, &network)?;
    let monitor = unfiltered(&hybrid, &bare(cloud, NetworkType::Vxlan)?)?;
    let service = Tap::service(cloud, &monitor)?.active()?;
    let _flow = service.flow_from(&tapped, "BOTH")?.active()?;
    let gre = Tap::mirror(cloud, &tapped, "gre", json!({"IN": 101, "OUT": "102"}))?;
    let erspan = Tap::mirror(cloud, &tapped, "erspanv1", json!({"BOTH": 103}))?;
    let all_work = |tapped: &Guest, host: &Hypervisor, monitor: &Guest| {
        sees(monitor, tapped, &peer)?;
        sees(monitor, &peer, tapped)?;
        collects(host, "gre", 101, [&peer, tapped])?;
        collects(host, "gre", 102, [tapped, &peer])?;
        collects(host, "erspanv1", 103, [&peer, tapped])?;
        collects(host, "erspanv1", 103, [tapped, &peer])
    };
    all_work(&tapped, &native, &monitor)?;

    // One flow is deleted while the agent is away.
    let flows = all_flows(&native)?;
    let missed = service.flow_from(&peer, "IN")?.active()?;
    wait_for_copying(&native, &peer, true)?;
    native.kill_agent();
    missed.request_deletion()?;
    native.start_agent()?;
    wait_for_copying(&native, &peer, false)?;
    wait_for_flows(&native, &flows)?;
    all_work(&tapped, &native, &monitor).context("after a restart of the agent")?;

    native.set("agent", "extensions", "taas")?;
    says(&native, "reload", 0, &["Changed: agent.extensions"])?;
    for host in [&native, &hybrid] {
        host.switch().restart_vswitchd()?;
    }
    all_work(&tapped, &native, &monitor).context("after a reload and a restart of the switches")?;

    // The target has not heard the taps being made.
    hybrid.kill_agent();
    hybrid.start_agent()?;
    let tapped = migrate(cloud, &tapped, &native, &hybrid)?;
    all_work(&tapped, &hybrid, &monitor).context("after the tapped guest has moved")?;
    wait_for_mirrors(&native, &[])?;
    let monitor = migrate(cloud, &monitor, &hybrid, &native)?;
    all_work(&tapped, &hybrid, &monitor).context("after the monitor has moved")?;

    gre.request_deletion()?;
    wait_for_mirrors(&hybrid, &[&erspan])?;
    hybrid.set("agent", "extensions", "")?;
    says(&hybrid, "reload", 0, &["Changed: agent.extensions"])?;
    wait_for_copying(&hybrid, &tapped, false)?;
    hybrid.set("agent", "extensions", "taas")?;
    says(&hybrid, "reload", 0, &["Changed: agent.extensions"])?;
    sees(&monitor, &tapped, &peer).context("with the extension on again")?;
    collects(&hybrid, "erspanv1", 103, [&tapped, &peer])
}

fn what_changed_while_the_agent_was_away_is_made_good(cloud: &Cloud) -> Result<()> {
    let [host] = start_all([host(cloud, Agent::Ferrule, "openvswitch")])?;
    let network = cloud.neutron().network(NetworkType::Vxlan)?;
    let (tapped, peer) = (unfiltered(&host, &network)?, unfiltered(&host, &network)?);
    let monitor = unfiltered(&host, &bare(cloud, NetworkType::Vxlan)?)?;
    let mirror = |id: u32| Tap::mirror(cloud, &tapped, "gre", json!({"OUT": id}));
    let (first, second) = (mirror(301)?, mirror(302)?);
    let old_service = Tap::service(cloud, &monitor)?.active()?;
    wait_for_mirrors(&host, &[&first, &second])?;

    host.terminate_agent()?;
    first.request_deletion()?;
    mirror(303)?.request_deletion()?;
    let third = mirror(304)?;
    old_service.request_deletion()?;
    let service = Tap::service(cloud, &monitor)?;
    let flow = service.flow_from(&tapped, "OUT")?;
    // It never was ACTIVE, so no agent is told.
    service.flow_from(&peer, "OUT")?.request_deletion()?;
    host.start_agent()?;
    wait_for_mirrors(&host, &[&second, &third])?;
    collects(&host, "gre", 304, [&tapped, &peer])?;
    old_service.wait_until_gone()?;
    flow.active()?;
    misses(&monitor, [&peer, &tapped], [&tapped, &peer])?;

    host.set("agent", "extensions", "")?;
    says(&host, "reload", 0, &["Changed: agent.extensions"])?;
    let queue = format!("n-taas_agent_fanout_ferrule:{}", host.name());
    let stops_listening = || {
        wait_until("the agent to stop listening", || {
            let queues = cloud.broker()?.ctl(&["list_queues", "name", "consumers"])?;
            Ok(queues.contains(&format!("{queue}\t0")))
        })
    };
    stops_listening()?;
    second.request_deletion()?;
    host.set("agent", "extensions", "taas")?;
    says(&host, "reload", 0, &["Changed: agent.extensions"])?;
    wait_for_mirrors(&host, &[&third]).context("with the extension on again")?;

    // Without OVSDB a change could not be recorded, and would end with the agent.
    let fourth = mirror(305)?;
    wait_for_mirrors(&host, &[&third, &fourth])?;
    host.switch().stop_ovsdb()?;
    stops_listening()?;
    fourth.request_deletion()?;
    host.kill_agent();
    host.switch().start_ovsdb()?;
    host.start_agent()?;
    wait_for_mirrors(&host, &[&third]).context("after a restart without OVSDB")?;
    host.switch().stop_ovsdb()?;
    stops_listening()?;
    let fifth = mirror(306)?;
    host.switch().start_ovsdb()?;
    wait_for_mirrors(&host, &[&third, &fifth]).context("with OVSDB back")?;

    // As a day without the agent leaves it.
    host.kill_agent();
    cloud.broker()?.ctl(&["delete_queue", &queue])?;
    third.request_deletion()?;
    host.start_agent()?;
    wait_for_mirrors(&host, &[]).context("after the casts were lost")?;
    sees(&monitor, &tapped, &peer).map(drop)
}

/// Waits until copies cross the wire with VLAN 0, which takes the other host's answer to an offer.
fn goes_direct(host: &Hypervisor, key: u32, [from, to]: [&Guest; 2]) -> Result<()> {
    let (sent, mut wire) = (datagram(from, to, OPEN)?, host.underlay_wire().capture()?);
    let header = [&(key << 8).to_be_bytes()[..], &sent.tagged(0).0].concat();
    wait_for(&format!("{} to send a direct copy", host.name()), || {
        from.nic().send(&sent)?;
        Ok(wire
            .frames()?
            .iter()
            .any(|it| it.0.ends_with(&header))
            .then_some(()))
    })
}

fn a_stock_host_exchanges_copies_and_is_taken_over_and_back(cloud: &Cloud) -> Result<()> {
    let [theirs, ours] =
        start_all([Agent::Stock, Agent::Ferrule].map(|it| host(cloud, it, "noop")))?;
    let network = cloud.neutron().network(NetworkType::Vxlan)?;
    let monitors = bare(cloud, NetworkType::Vxlan)?;
    let (at_theirs, at_ours) = (unfiltered(&theirs, &network)?, unfiltered(&ours, &network)?);
    let (mirrored, peer) = (unfiltered(&theirs, &network)?, unfiltered(&ours, &network)?);
    let (their_monitor, our_monitor) = (
        unfiltered(&theirs, &monitors)?,
        unfiltered(&ours, &monitors)?,
    );
    let their_service = Tap::service(cloud, &their_monitor)?;
    let our_service = Tap::service(cloud, &our_monitor)?.active()?;
    let their_flow = our_service.flow_from(&at_theirs, "BOTH")?;
    their_flow.force_active()?;
    let _our_flow = their_service.flow_from(&at_ours, "BOTH")?.active()?;
    let mirror = Tap::mirror(cloud, &mirrored, "gre", json!({"OUT": 201}))?;
    let copies_cross = || {
        for (host, tapped, service, monitor) in [
            (&theirs, &at_theirs, &our_service, &our_monitor),
            (&ours, &at_ours, &their_service, &their_monitor),
        ] {
            sees(monitor, tapped, &peer)?;
            goes_direct(host, service.key()?, [tapped, &peer])?;
            sees(monitor, &peer, tapped)?;
        }
        misses(&our_monitor, [&at_ours, &peer], [&at_theirs, &peer])
    };
    copies_cross()?;
    collects(&theirs, "gre", 201, [&mirrored, &peer])?;
    their_service.force_active()?;

    let log = Log::from_now(&theirs);
    replace_agent(&theirs, Agent::Ferrule)?;
    copies_cross().context("after the takeover")?;
    collects(&theirs, "gre", 201, [&mirrored, &peer]).context("after the takeover")?;
    same("the errors", log.lines(&[" ERROR "]), [""; 0])?;
    wait_until(
        "the stock agent's link to go, and its bridge to be secure",
        || {
            let ports = theirs.switch().vsctl(&["list-ports", "br-int"])?;
            let mode = theirs.switch().vsctl(&["get-fail-mode", "br-tap"])?;
            Ok(!ports.contains("patch-int-tap") && mode == "secure")
        },
    )?;
    mirror.request_deletion()?;
    wait_for_mirrors(&theirs, &[])?;

    // The stock agent restores no flow whose service is elsewhere. Its neighbour's start does that.
    replace_agent(&theirs, Agent::Stock)?;
    ours.kill_agent();
    ours.start_agent()?;
    copies_cross().context("after the hand-back")?;

    let trunks = vsctl(&theirs, "get Port patch-int-copy trunks")?;
    same("what may enter the link that is left", trunks, "[4095]")?;

    let moved = migrate(cloud, &at_ours, &ours, &theirs)?;
    sees(&their_monitor, &moved, &peer)
        .context("after a migration to the stock host")
        .map(drop)
}
