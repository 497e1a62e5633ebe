//! The life of a port.

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Guest, Hypervisor, NetworkType, Port, Test, json, wait_until};

use crate::support::phrases::{ERROR, REJECTED};
use crate::support::{
    DEAD_VLAN, Log, add_port_line, all_flows, bare, connected, cut_off, live_tag, probe_from, same,
    settle, vsctl, wait_for_flows, wait_for_tag,
};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(a_port_follows_its_admin_state_and_is_closed_when_deleted),
        Test::shared(ports_unknown_to_the_server_pass_nothing),
        Test::shared(a_tag_changed_by_hand_is_put_back),
        Test::shared(a_port_is_up_only_once_it_has_an_ofport_and_its_flows),
        Test::shared(a_rebooted_guest_is_reported_down_and_then_up),
        Test::shared(statuses_go_in_batches_and_removed_ports_leave_nothing),
        Test::shared(a_port_whose_flows_are_rejected_fails_alone),
    ]
}

fn wait_until_closed(host: &Hypervisor, guest: &Guest) -> Result<()> {
    wait_for_tag(host, guest.port(), DEAD_VLAN)?;
    settle(host)
}

fn a_port_follows_its_admin_state_and_is_closed_when_deleted(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = cloud.host(Agent::Ferrule).start()?;
    let network = bare(cloud, NetworkType::Vlan)?;
    let [one, two] = [host.boot(&network)?, host.boot(&network)?];
    let guest = host.boot(&network)?;
    connected(&guest, &one)?;

    neutron.update_port(guest.port(), json!({"admin_state_up": false}))?;
    neutron.wait_for_status(guest.port(), "DOWN")?;
    wait_until_closed(&host, &guest)?;
    cut_off(&guest, [&one, &two])?;

    neutron.update_port(guest.port(), json!({"admin_state_up": true}))?;
    neutron.wait_for_status(guest.port(), "ACTIVE")?;
    connected(&guest, &one)?;

    neutron.delete_port(guest.port())?;
    wait_until_closed(&host, &guest)?;
    cut_off(&guest, [&one, &two])
}

fn ports_unknown_to_the_server_pass_nothing(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = cloud.host(Agent::Ferrule).start()?;
    let network = bare(cloud, NetworkType::Vlan)?;
    let [one, two] = [host.boot(&network)?, host.boot(&network)?];
    let log = Log::from_now(&host);
    let mut strays = Vec::new();
    for (id, reason) in [
        ("00000000-0000-4000-8000-000000000000", "no such port"),
        ("not-a-uuid", "not a UUID"),
    ] {
        let mut port = one.port().clone();
        port.id = id.into();
        port.mac = [2, 0, 0, 0xfe, 0, strays.len().try_into()?].into();
        let stray = host.plug(&port)?;
        log.wait_for(&[&port.ovs_name(), reason])?;
        wait_until_closed(&host, &stray)?;
        cut_off(&stray, [&one, &two])?;
        strays.push(stray);
    }

    // A tag of its own gets a dead port neither into a network nor to another dead port.
    let mut heard = strays[1].nic().capture()?;
    let frame = probe_from(&strays[0]);
    let tagged = [live_tag(&host, one.port())?, DEAD_VLAN].map(|tag| frame.tagged(tag));
    for forbidden in tagged.iter().chain([&frame]) {
        let control = probe_from(&two);
        one.nic()
            .never_receives((&strays[0].nic(), forbidden), (&two.nic(), &control))?;
    }
    let leaked = heard.frames()?.iter().any(|found| found.carries(&frame));
    ensure!(!leaked, "two dead ports hear each other");

    let unbound = host.plug(&neutron.create_port(&network, json!({}))?)?;
    log.wait_for(&[&unbound.port().id, "not bound"])?;
    wait_until_closed(&host, &unbound)?;
    cut_off(&unbound, [&one, &two])?;
    neutron.update_port(unbound.port(), json!({"binding:host_id": host.name()}))?;
    neutron.wait_for_status(unbound.port(), "ACTIVE")?;
    connected(&unbound, &one)
}

fn a_tag_changed_by_hand_is_put_back(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).start()?;
    let network = bare(cloud, NetworkType::Local)?;
    let [guest, peer] = [host.boot(&network)?, host.boot(&network)?];
    let name = guest.port().ovs_name();
    let row = || {
        vsctl(
            &host,
            &format!("get Port {name} tag vlan_mode trunks other_config"),
        )
    };
    let right = row()?;
    for edit in [
        "tag=[]",
        "tag=77",
        "tag=4095",
        "vlan_mode=trunk trunks=77",
        "tag=77 other_config:tag=77",
        "other_config={}",
    ] {
        vsctl(&host, &format!("set Port {name} {edit}"))?;
        wait_until("the row to be put right", || {
            same(edit, &row()?, &right).map(|()| true)
        })?;
        connected(&guest, &peer)?;
    }
    same(
        "the status",
        cloud.neutron().status(guest.port())?,
        "ACTIVE",
    )
}

/// Runs `action` while `ovs-vswitchd` answers nobody.
fn while_frozen(host: &Hypervisor, action: impl FnOnce() -> Result<()>) -> Result<()> {
    let pid = nix::unistd::Pid::from_raw(host.switch().vswitchd_pid()?.try_into()?);
    nix::sys::signal::kill(pid, lab::Signal::SIGSTOP)?;
    let outcome = action();
    nix::sys::signal::kill(pid, lab::Signal::SIGCONT)?;
    outcome
}

fn a_port_is_up_only_once_it_has_an_ofport_and_its_flows(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = cloud.host(Agent::Ferrule).start()?;
    let network = bare(cloud, NetworkType::Local)?;
    let (peer, witness) = (host.boot(&network)?, host.boot(&network)?);
    let disabled = json!({"admin_state_up": false});
    let flowless = host.plug(&host.create_port_with(&network, disabled)?)?;
    let deviceless = Guest::new(neutron, &host.create_port(&network)?)?;
    let numberless = Guest::new(neutron, &host.create_port(&network)?)?;
    host.add_ovs_port(deviceless.port())?;
    same("the ofport", host.ofport(deviceless.port())?, -1)?;
    numberless.create_tap(&host)?;

    let waiting = [&flowless, &deviceless, &numberless];
    while_frozen(&host, || {
        vsctl(
            &host,
            &format!("--no-wait {}", add_port_line(numberless.port())),
        )?;
        let name = numberless.port().ovs_name();
        let ofport = vsctl(&host, &format!("get Interface {name} ofport"))?;
        same("the ofport", ofport, "[]")?;
        neutron.update_port(flowless.port(), json!({"admin_state_up": true}))?;
        // A later change that needs nothing of the switch does reach the server.
        neutron.update_port(witness.port(), json!({"admin_state_up": false}))?;
        neutron.wait_for_status(witness.port(), "DOWN")?;
        waiting.iter().try_for_each(|guest| {
            wait_for_tag(&host, guest.port(), DEAD_VLAN)?;
            same("the status", neutron.status(guest.port())?, "DOWN")
        })
    })?;

    deviceless.create_tap(&host)?;
    settle(&host)?;
    waiting.iter().try_for_each(|guest| {
        neutron.wait_for_status(guest.port(), "ACTIVE")?;
        connected(guest, &peer)
    })
}

fn a_rebooted_guest_is_reported_down_and_then_up(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let builder = cloud.host(Agent::Ferrule);
    let host = builder.set("DEFAULT", "debug", "true").start()?;
    let network = bare(cloud, NetworkType::Vlan)?;
    let (guest, peer) = (host.boot(&network)?, host.boot(&network)?);
    let port = guest.port();

    let reboot = |action: &dyn Fn() -> Result<()>| {
        let revision = || {
            let number = neutron.port(&port.id)?.json["revision_number"].as_u64();
            number.context("the port has no revision")
        };
        let (old_ofport, old_revision) = (host.ofport(port)?, revision()?);
        let (old_flows, log) = (host.flows("br-int")?, Log::from_now(&host));
        action()?;
        wait_until("the server to have seen the port down and up", || {
            Ok(revision()? >= old_revision + 2 && neutron.status(port)? == "ACTIVE")
        })?;
        let mut told = Vec::new();
        for (up, down) in log.reports() {
            told.extend(up.contains(&port.id).then_some("up"));
            told.extend(down.contains(&port.id).then_some("down"));
        }
        told.dedup();
        same("the reports", told, ["down", "up"])?;

        let ofport = host.ofport(port)?;
        ensure!(ofport != old_ofport, "the ofport is still {ofport}");
        let flows = host.flows("br-int")?;
        let count = |flows: &str, ofport: i32| {
            let wanted = format!("in_port={ofport}");
            flows
                .split([',', ' '])
                .filter(|word| *word == wanted)
                .count()
        };
        let moved = count(&old_flows, old_ofport);
        ensure!(moved > 0, "the port had no flows");
        let counts = [old_ofport, ofport].map(|ofport| count(&flows, ofport));
        same(
            "the flows of the old and the new ofport",
            counts,
            [0, moved],
        )
    };

    reboot(&|| {
        guest.delete_tap()?;
        same("the ofport", host.ofport(port)?, -1)?;
        neutron.wait_for_status(port, "DOWN")?;
        guest.plug(&host)
    })?;
    connected(&guest, &peer)?;

    reboot(&|| guest.replace_port(40_000))?;
    connected(&guest, &peer)
}

fn statuses_go_in_batches_and_removed_ports_leave_nothing(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = (cloud.host(Agent::Ferrule))
        .set("DEFAULT", "debug", "true")
        .set("DEFAULT", "rpc_resources_processing_step", "3")
        .start()?;
    let network = bare(cloud, NetworkType::Vlan)?;
    let ports = (0..7).map(|_| host.create_port(&network));
    let ports = ports.collect::<Result<Vec<_>>>()?;
    let (flows, log) = (all_flows(&host)?, Log::from_now(&host));
    let change_all = |line: &dyn Fn(&Port) -> String, status| {
        vsctl(&host, &ports.iter().map(line).collect::<String>())?;
        (ports.iter()).try_for_each(|port| neutron.wait_for_status(port, status))
    };
    change_all(&|port| add_port_line(port) + "type=dummy ", "ACTIVE")?;
    change_all(&|port| format!("-- del-port {} ", port.ovs_name()), "DOWN")?;

    let (ups, downs): (Vec<_>, Vec<_>) = log.reports().into_iter().unzip();
    for lists in [ups, downs] {
        let size = |list: &String| ports.iter().filter(|port| list.contains(&port.id)).count();
        same("the largest batch", lists.iter().map(size).max(), Some(3))?;
    }
    wait_for_flows(&host, &flows)
}

fn a_port_whose_flows_are_rejected_fails_alone(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = cloud.host(Agent::Ferrule).start()?;
    let network = bare(cloud, NetworkType::Vlan)?;
    let old = host.boot(&network)?;
    // Table 24 has a flow for each address that a port may claim.
    let limit = "-- --id=@limit create Flow_Table flow_limit=8 overflow_policy=refuse \
                 -- set Bridge br-int flow_tables:24=@limit";
    vsctl(&host, limit)?;
    let pairs = (1..=10).map(|number| json!({"ip_address": format!("10.99.0.{number}")}));
    let fields = json!({"allowed_address_pairs": pairs.collect::<Vec<_>>()});
    let greedy = Guest::new(neutron, &host.create_port_with(&network, fields)?)?;
    let modest = Guest::new(neutron, &host.create_port(&network)?)?;
    greedy.create_tap(&host)?;
    modest.create_tap(&host)?;

    let log = Log::from_now(&host);
    vsctl(
        &host,
        &(add_port_line(greedy.port()) + &add_port_line(modest.port())),
    )?;
    log.wait_for(&[ERROR, REJECTED])?;
    log.wait_for(&[&greedy.port().id, REJECTED])?;
    neutron.wait_for_status(modest.port(), "ACTIVE")?;
    let blamed = log.lines(&[&modest.port().id, REJECTED]);
    ensure!(blamed.is_empty(), "the modest port failed too: {blamed:?}");
    wait_until_closed(&host, &greedy)?;
    cut_off(&greedy, [&old, &modest])?;
    same("the status", neutron.status(greedy.port())?, "DOWN")?;

    vsctl(&host, "clear Bridge br-int flow_tables")?;
    neutron.wait_for_status(greedy.port(), "ACTIVE")?;
    connected(&greedy, &old)
}
