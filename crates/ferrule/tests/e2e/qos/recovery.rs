//! Limits outlast restarts, a replug and hands.

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Guest, Hypervisor, NetworkType, Test, wait_until};

use super::support::*;
use crate::support::phrases::{DRIFT, REJECTED};
use crate::support::{Log, Writes, all_flows, same, vsctl, wait_for_flows};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(limits_changed_by_hand_are_repaired_unless_paused),
        Test::shared(a_restart_writes_nothing_and_a_reboot_needs_no_server),
        Test::shared(the_extensions_flows_and_meters_return_after_a_restart_of_the_switch),
        Test::shared(a_replugged_guest_is_limited_again_and_leaves_nothing),
    ]
}

/// A host with one guest, which has every rule.
struct Scene {
    guest: Guest,
    host: Hypervisor,
    /// Before the guest came.
    bare_flows: Vec<String>,
    flows: Vec<String>,
}

impl Scene {
    fn start(cloud: &Cloud) -> Result<Self> {
        let host = with_qos(cloud, Agent::Ferrule).start()?;
        let network = crate::support::bare(cloud, NetworkType::Vlan)?;
        let policy = Policy::with_every_rule(cloud)?;
        let bare_flows = all_flows(&host)?;
        let guest = host.boot_with(&network, policy.field())?;
        // Up means limited.
        let (mut wanted, found) = (all_limits(&host, guest.port())?, limits(&host)?);
        wanted.sort();
        same("the limits", found, wanted)?;
        Ok(Self {
            flows: all_flows(&host)?,
            guest,
            host,
            bare_flows,
        })
    }

    fn wait_until_limited(&self) -> Result<()> {
        wait_for_limits(&self.host, &all_limits(&self.host, self.guest.port())?)?;
        wait_for_treatment(&self.host, self.guest.port())
    }

    fn wait_until_as_before(&self) -> Result<()> {
        wait_for_flows(&self.host, &self.flows)?;
        self.wait_until_limited()
    }

    fn first_meter(&self) -> Result<String> {
        let meters = meters(&self.host)?;
        let id = meters.first().and_then(|meter| meter.split(' ').next());
        Ok(id.context("there is no meter")?.to_owned())
    }

    fn edit_meter(&self, command: &str, meter: &str) -> Result<()> {
        let words = ["-OOpenFlow13", command, "br-int", meter];
        self.host.switch().ofctl(&words).map(drop)
    }

    fn pause(&self, duration: &str) -> Result<()> {
        let config = self.host.config_file();
        let (ferrule, config) = (env!("CARGO_BIN_EXE_ferrule"), config.to_string_lossy());
        (self
            .host
            .run(&[ferrule, "pause", duration, "--config-file", &config]))
        .map(drop)
    }
}

fn a_restart_writes_nothing_and_a_reboot_needs_no_server(cloud: &Cloud) -> Result<()> {
    let scene = Scene::start(cloud)?;
    let (host, port) = (&scene.host, scene.guest.port());
    let (writes, log) = (Writes::from_now(host)?, Log::from_now(host));
    host.kill_agent();
    host.start_agent()?;
    log.wait_for(&[&port.id, "is up"])?;
    host.terminate_agent()?;
    writes.ensure_database_untouched()?;
    same("the flow changes", writes.flow_changes(), [""; 0])?;
    same("the meter changes", writes.meter_changes(), [""; 0])?;

    host.set_management_link(false)?;
    host.switch().restart_vswitchd()?;
    host.spawn_agent()?;
    log.wait_for(&["using the saved facts"])?;
    scene.wait_until_as_before()
}

fn the_extensions_flows_and_meters_return_after_a_restart_of_the_switch(
    cloud: &Cloud,
) -> Result<()> {
    let scene = Scene::start(cloud)?;
    let is_bridge_wide = |flow: &String| flow.contains("actions=set_queue:0");
    ensure!(
        scene.bare_flows.iter().any(is_bridge_wide),
        "{:#?}",
        scene.bare_flows
    );
    let (rows_before, log) = (rows(&scene.host)?, Log::from_now(&scene.host));
    scene.host.switch().restart_vswitchd()?;
    scene.wait_until_as_before()?;
    same("the rows", rows(&scene.host)?, rows_before)?;
    let complaints = || log.lines(&["meter"]);
    same("the complaints", complaints(), [""; 0])?;

    // A meter that goes while the switch runs is complained of.
    scene.edit_meter("del-meter", &format!("meter={}", scene.first_meter()?))?;
    wait_until("a complaint", || Ok(!complaints().is_empty()))
}

fn a_replugged_guest_is_limited_again_and_leaves_nothing(cloud: &Cloud) -> Result<()> {
    let scene = Scene::start(cloud)?;
    let (host, port) = (&scene.host, scene.guest.port());
    let foreign =
        "create QoS type=linux-htb external_ids:id=mine queues:0=@q -- --id=@q create Queue dscp=1";
    vsctl(host, foreign)?;
    scene.edit_meter("add-meter", "meter=5,kbps,band=type=drop,rate=9")?;
    let foreign: Vec<_> = (limits(host)?
        .into_iter()
        .filter(|line| line.starts_with("stray")))
    .collect();
    same("the number of foreign things", foreign.len(), 3)?;

    // In one transaction, as libvirt does it: onto the same ofport, and then onto another.
    let (tap, ofport) = (port.ovs_name(), host.ofport(port)?);
    for ofport in [ofport, ofport + 10] {
        let add = crate::support::add_port_line(port);
        vsctl(
            host,
            &format!("del-port {tap} {add} ofport_request={ofport}"),
        )?;
        wait_for_limits(host, &[all_limits(host, port)?, foreign.clone()].concat())?;
        wait_for_treatment(host, port)?;
    }

    scene.guest.unplug()?;
    wait_for_limits(host, &foreign)?;
    wait_until("the guest's flows to go", || {
        let mut flows = all_flows(host)?;
        flows.retain(|flow| {
            ["meter", "queue:", "pkt_mark", "reg5", "reg6"]
                .iter()
                .any(|it| flow.contains(it))
        });
        ensure!(
            flows.iter().all(|flow| scene.bare_flows.contains(flow)),
            "{flows:#?}"
        );
        Ok(true)
    })
}

fn limits_changed_by_hand_are_repaired_unless_paused(cloud: &Cloud) -> Result<()> {
    let scene = Scene::start(cloud)?;
    let (host, tap) = (&scene.host, scene.guest.port().ovs_name());
    let id = scene.first_meter()?;
    let spoil = || {
        let policing = format!("set Interface {tap} ingress_policing_rate=1");
        vsctl(
            host,
            &format!("{policing} -- clear Port {tap} qos -- clear Port physnet1 qos"),
        )?;
        scene.edit_meter("del-meter", &format!("meter={id}"))
    };
    let wait_for_drift = |log: &Log<'_>, outcome| {
        [
            &format!("meter {id}"),
            &format!("QoS of \"{tap}\""),
            "QoS of the uplinks",
        ]
        .iter()
        .try_for_each(|place| log.wait_for(&[DRIFT, place, outcome]))
    };

    let log = Log::from_now(host);
    spoil()?;
    wait_for_drift(&log, "repairing")?;
    scene.wait_until_as_before()?;

    scene.pause("10m")?;
    let writes = Writes::from_now(host)?;
    spoil()?;
    let spoilt = limits(host)?;
    wait_for_drift(&log, "paused")?;
    same("the limits", limits(host)?, spoilt)?;
    same("the meter changes", writes.meter_changes(), [""; 0])?;
    scene.pause("0")?;
    scene.wait_until_as_before()?;
    let changes = writes.meter_changes();
    ensure!(
        matches!(&changes[..], [change] if change.contains(&format!("ADD meter={id} "))),
        "the deleted meter's return is not the only change: {changes:#?}"
    );

    // Nothing tells of this change, so it takes the next read to find it. The unit tests of
    // `Meters` bound that wait, in virtual time.
    scene.edit_meter(
        "mod-meter",
        &format!("meter={id},pktps,band=type=drop,rate=1"),
    )?;
    log.wait_for(&["Drift on meter", "it has pktps,bands=type=drop,rate=1"])?;
    scene.wait_until_as_before()?;
    same("the port's closings", log.lines(&[REJECTED]), [""; 0])
}
