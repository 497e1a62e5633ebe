//! Live migration, by Nova's calls. A guest is a namespace on each host, of which one runs.

use anyhow::{Context, Result, ensure};
use lab::{Cloud, Guest, Hypervisor, NetworkType, Neutron, Port, Stream, Test, json, wait_until};

use super::scene::{Scene, wait_for_entry};
use super::support::{datagram, with_debug_log};
use crate::support::phrases::CLOSED;
use crate::support::{DEAD_VLAN, Log, live_tag, same, wait_for_tables, wait_for_tag};

/// The group admits every port from here on, which takes in those of a [`Stream`].
const OPEN_PORT: u16 = 20_000;
const CLOSED_PORT: u16 = 7000;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(a_target_is_wired_ahead_and_traffic_follows_the_activation),
        Test::shared(other_hosts_reach_a_guest_that_is_migrating),
    ]
}

/// The server's tables lack the guest from the announcement on.
fn other_hosts_reach_a_guest_that_is_migrating(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let source = cloud.host(lab::Agent::Ferrule).start()?;
    let other = cloud.host(lab::Agent::Ferrule).start()?;
    let network = neutron.network(NetworkType::Vxlan)?;
    let guest = source.boot(&network)?;
    neutron.announce_migration(guest.port(), "target")?;

    let peer = other.boot(&network)?;
    wait_for_entry(&other, guest.port()).context("on a host that is new to the network")?;
    wait_for_entry(&source, peer.port())?;
    peer.ping(&guest)?;

    let stream = Stream::start(&peer, &guest)?;
    other.kill_agent();
    other.start_agent()?;
    wait_for_tables(&other)?;
    stream.finish()?.ensure_no_loss()?;
    wait_for_entry(&other, guest.port()).context("after a restart")?;
    same("the status", neutron.status(guest.port())?, "DOWN")?;

    neutron.cancel_migration(guest.port())?;
    neutron.wait_for_status(guest.port(), "ACTIVE")
}

fn a_target_is_wired_ahead_and_traffic_follows_the_activation(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let scene = Scene::start_with(cloud, lab::Agent::Ferrule, with_debug_log)?;
    let [native, hybrid] = scene.hosts();
    let rule = json!({"protocol": "udp", "port_range_min": OPEN_PORT, "port_range_max": 65_000});
    let fields = json!({"security_groups": [neutron.security_group(&[rule])?]});
    for kind in [NetworkType::Vlan, NetworkType::Vxlan] {
        // Only the plugging interrupts: the userspace datapath reloads its routes for each device.
        scene.with_interruption(&format!("migrating on {kind:?}"), || {
            let network = neutron.network(kind)?;
            let peer = native.boot_with(&network, fields.clone())?;
            let guest = native.boot_with(&network, fields.clone())?;
            let migration = |source, target| Migration {
                neutron,
                source,
                target,
                peer: &peer,
            };
            let guest = migration(native, hybrid)
                .run(&guest, Order::ProfileFirst)
                .context("to a host that is new to the network")?;
            if kind == NetworkType::Vxlan {
                wait_for_entry(native, guest.port())?;
                wait_for_entry(hybrid, peer.port())?;
            }
            migration(hybrid, native)
                .run(&guest, Order::BindingFirst)
                .context("back to its peer")
        })?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    ProfileFirst,
    BindingFirst,
}

struct Migration<'a> {
    neutron: &'a Neutron,
    source: &'a Hypervisor,
    target: &'a Hypervisor,
    peer: &'a Guest,
}

impl Migration<'_> {
    /// Returns the guest on the target.
    fn run(&self, old: &Guest, order: Order) -> Result<Guest> {
        let (neutron, source, target, port) = (self.neutron, self.source, self.target, old.port());
        let (source_log, target_log) = (Log::from_now(source), Log::from_now(target));
        let tag = live_tag(source, port)?;
        let coming = self.without_loss(old, || self.prepare(port, order))?;

        let new = Guest::new(neutron, &coming)?;
        let wait_for_report = || {
            wait_until("the target to report the port up", || {
                let reports = target_log.reports();
                Ok(reports.iter().any(|(up, _)| up.contains(&port.id)))
            })
        };
        // os-vif makes a hybrid port's veth with its row. Any other's tap comes after Nova's wait.
        if coming.ovs_name() == coming.tap() {
            target.add_ovs_port(&coming)?;
            wait_for_report()?;
            same("the ofport", target.ofport(&coming)?, -1)?;
            wait_for_tag(target, &coming, DEAD_VLAN)?;
            new.create_tap(target)?;
            set_running(&new, false)?;
        } else {
            new.create_tap(target)?;
            set_running(&new, false)?;
            target.add_ovs_port(&coming)?;
            wait_for_report()?;
        }
        let target_tag = lab::wait_for("the target's tag", || Ok(live_tag(target, &coming).ok()))?;
        // The native firewall hands a local peer's frames to the target's port as soon as that is wired.
        let before_activation = match self.peer.port().json["binding:host_id"] == target.name() {
            true => self.ensure_filtered_from(old, self.peer),
            false => self.ensure_filtered(old),
        };
        before_activation.context("before the activation")?;
        same("the source's tag", source.tag(port)?, Some(tag))?;
        ensure_never_closed(&source_log, port)?;
        // Only the source's report could have made it ACTIVE, and Nova would have heard of that.
        same("the status", neutron.status(port)?, "DOWN")?;

        set_running(old, false)?;
        set_running(&new, true)?;
        neutron.activate_binding(port, target.name())?;
        wait_for_tag(source, port, DEAD_VLAN).context("the source is still open")?;
        self.ensure_filtered(&new).context("after the activation")?;
        neutron.wait_for_status(port, "ACTIVE")?;

        old.unplug()?;
        self.ensure_filtered(&new)?;
        self.without_loss(&new, || {
            neutron.delete_binding(port, source.name())?;
            neutron.finish_migration(port, target.name())?;
            neutron.wait_for_status(port, "ACTIVE")
        })?;
        same("the target's tag", target.tag(&coming)?, Some(target_tag))?;
        ensure_never_closed(&target_log, port).map(|()| new)
    }

    fn prepare(&self, port: &Port, order: Order) -> Result<Port> {
        let (neutron, target) = (self.neutron, self.target.name());
        if order == Order::ProfileFirst {
            neutron.announce_migration(port, target)?;
        }
        let coming = neutron.add_binding(port, target)?;
        if order == Order::BindingFirst {
            neutron.announce_migration(port, target)?;
        }
        Ok(coming)
    }

    fn without_loss<T>(&self, guest: &Guest, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let streams = [
            Stream::start(guest, self.peer)?,
            Stream::start(self.peer, guest)?,
        ];
        let value = action()?;
        for stream in streams {
            let loss = stream.finish()?.ensure_no_loss();
            loss.context("while the bindings changed")?;
        }
        Ok(value)
    }

    /// What is allowed passes both ways, and what is not passes neither.
    fn ensure_filtered(&self, guest: &Guest) -> Result<()> {
        self.ensure_filtered_from(guest, self.peer)?;
        self.ensure_filtered_from(self.peer, guest)
    }

    fn ensure_filtered_from(&self, from: &Guest, to: &Guest) -> Result<()> {
        // Each direction has ports of its own, so that none is the other's reply.
        let offset = u16::from(std::ptr::eq(from, self.peer));
        let forbidden = datagram(from, to, CLOSED_PORT + offset)?;
        let allowed = datagram(from, to, OPEN_PORT + offset)?;
        (to.nic()).never_receives((&from.nic(), &forbidden), (&from.nic(), &allowed))
    }
}

fn set_running(guest: &Guest, running: bool) -> Result<()> {
    let state = if running { "up" } else { "down" };
    guest.run(&["ip", "link", "set", "eth0", state]).map(drop)
}

/// A port that waits for its ofport has not been open yet.
fn ensure_never_closed(log: &Log, port: &Port) -> Result<()> {
    let closures = log.lines(&["WARNING", &port.id, CLOSED]);
    ensure!(closures.is_empty(), "the port was closed: {closures:#?}");
    Ok(())
}
