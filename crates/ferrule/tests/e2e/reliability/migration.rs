//! Live migration under traffic, by Nova's calls.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, HostBuilder, Hypervisor, MovableGuest, NetworkType, Port, Stream,
    Test, json, resolve_underlay, start_all, wait_until,
};

use super::scene::wait_for_entry;
use super::support::{datagram, with_debug_log};
use crate::support::phrases::CLOSED;
use crate::support::{
    DEAD_VLAN, Log, Writes, all_flows, live_tag, same, wait_for_flows, wait_for_tables,
    wait_for_tag,
};

/// The group admits every port from here on, which takes in those of a [`Stream`].
const OPEN_PORT: u16 = 20_000;
const CLOSED_PORT: u16 = 7000;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(traffic_follows_the_guest_under_l2population),
        Test::shared(traffic_follows_the_guest_on_a_provider_network),
        Test::exclusive(traffic_follows_the_guest_in_a_full_mesh),
        Test::shared(a_migration_outlasts_restarts_and_can_be_given_up),
        Test::shared(other_hosts_reach_a_guest_that_is_migrating),
    ]
}

/// The server's tables lack the guest from the announcement on.
fn other_hosts_reach_a_guest_that_is_migrating(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let source = cloud.host(Agent::Ferrule).start()?;
    let other = cloud.host(Agent::Ferrule).start()?;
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

fn traffic_follows_the_guest_under_l2population(cloud: &Cloud) -> Result<()> {
    there_and_back(cloud, NetworkType::Vxlan, |host| host)
}

fn traffic_follows_the_guest_on_a_provider_network(cloud: &Cloud) -> Result<()> {
    there_and_back(cloud, NetworkType::Vlan, |host| host)
}

fn traffic_follows_the_guest_in_a_full_mesh(cloud: &Cloud) -> Result<()> {
    there_and_back(cloud, NetworkType::Vxlan, |host| host.full_mesh())
}

fn with_firewall<'a>(cloud: &'a Cloud, agent: Agent, driver: &str) -> HostBuilder<'a> {
    (cloud.host(agent)).set("securitygroup", "firewall_driver", driver)
}

fn there_and_back(
    cloud: &Cloud,
    kind: NetworkType,
    configure: fn(HostBuilder) -> HostBuilder,
) -> Result<()> {
    let host = |agent, driver| configure(with_firewall(cloud, agent, driver));
    let [native, hybrid, third, stock] = start_all([
        with_debug_log(host(Agent::Ferrule, "openvswitch")),
        with_debug_log(host(Agent::Ferrule, "iptables_hybrid")),
        host(Agent::Ferrule, "openvswitch"),
        host(Agent::Stock, "openvswitch"),
    ])?;
    resolve_underlay(&[&native, &hybrid, &third, &stock])?;
    // The userspace datapath would judge a returning guest's segments by its old entries' windows.
    if !lab::on_kernel_datapath() {
        native.switch().appctl(&["dpctl/ct-disable-tcp-seq-chk"])?;
    }
    // A table that a stock agent gets once the target is bound can name the wrong end, so its peer
    // comes first.
    let mut scene = Scene::new(cloud, kind, &native, &[&stock, &native, &third])?;
    (scene.migrate(&native, &hybrid)).context("to a host that is new to the network")?;
    (scene.migrate(&hybrid, &native)).context("from a host that leaves the network")?;
    scene.add_peer(&hybrid)?;
    (scene.migrate(&native, &hybrid)).context("to a peer's hybrid host")?;
    (scene.migrate(&hybrid, &native)).context("from a peer's hybrid host")
}

fn a_migration_outlasts_restarts_and_can_be_given_up(cloud: &Cloud) -> Result<()> {
    let host = || with_debug_log(with_firewall(cloud, Agent::Ferrule, "openvswitch"));
    let [source, target, third] = start_all([host(), host(), host()])?;
    resolve_underlay(&[&source, &target, &third])?;
    let mut scene = Scene::new(cloud, NetworkType::Vxlan, &source, &[&source, &third])?;
    let (neutron, port) = (cloud.neutron(), scene.port.clone());

    wait_for_tables(&source)?;
    wait_for_entry(&source, scene.peers[1].port())?;
    let before = [all_flows(&source)?, all_flows(&target)?];
    let coming = scene.prepare(&target)?;
    scene.without_loss(|| {
        neutron.cancel_migration(&port)?;
        neutron.wait_for_status(&port, "ACTIVE")?;
        neutron.delete_binding(&port, target.name())
    })?;
    scene.guest.remove_tap(&target, &coming)?;
    target.del_ovs_port(&coming)?;
    wait_for_flows(&source, &before[0]).context("on the source")?;
    wait_for_flows(&target, &before[1]).context("on the target")?;

    let restart = || {
        [&source, &target].into_iter().try_for_each(|host| {
            let log = Log::from_now(host);
            host.kill_agent();
            host.start_agent()?;
            log.wait_for(&["is up on"])?;
            log.wait_for(&["TunnelSync"])
        })
    };
    let coming = scene.prepare(&target)?;
    scene.without_loss(restart).context("before the pause")?;
    scene.switch_over(&source, &target)?;
    scene.without_loss(restart).context("after the pause")?;
    scene.finish(&source, &target, coming)
}

/// A guest that migrates, with datagrams and connections to and from peers that stay.
struct Scene<'a> {
    cloud: &'a Cloud,
    network: lab::Network,
    fields: serde_json::Value,
    guest: MovableGuest,
    /// As it is bound where the guest was last plugged for good.
    port: Port,
    peers: Vec<Guest>,
    connections: Vec<[TcpStream; 2]>,
}

impl<'a> Scene<'a> {
    fn new(
        cloud: &'a Cloud,
        kind: NetworkType,
        home: &Hypervisor,
        peers: &[&Hypervisor],
    ) -> Result<Self> {
        let neutron = cloud.neutron();
        let rules = ["udp", "tcp"].map(
            |it| json!({"protocol": it, "port_range_min": OPEN_PORT, "port_range_max": 65_000}),
        );
        let fields = json!({"security_groups": [neutron.security_group(&rules)?]});
        let network = neutron.network(kind)?;
        let port = home.create_port_with(&network, fields.clone())?;
        let guest = MovableGuest::new(neutron, &port)?;
        guest.boot(neutron, home)?;
        let mut scene = Self {
            cloud,
            network,
            fields,
            guest,
            port,
            peers: Vec::new(),
            connections: Vec::new(),
        };
        peers.iter().try_for_each(|host| scene.add_peer(host))?;
        Ok(scene)
    }

    fn add_peer(&mut self, host: &Hypervisor) -> Result<()> {
        let peer = host.boot_with(&self.network, self.fields.clone())?;
        for (client, server) in [(&peer, &*self.guest), (&*self.guest, &peer)] {
            Stream::start(client, server)?;
            let listener = server.enter(|| Ok(TcpListener::bind((server.ip()?, 0))?))?;
            let opened = client.enter(|| Ok(TcpStream::connect(listener.local_addr()?)?))?;
            self.connections.push([opened, listener.accept()?.0]);
        }
        self.peers.push(peer);
        Ok(())
    }

    fn migrate(&mut self, source: &Hypervisor, target: &Hypervisor) -> Result<()> {
        let log = Log::from_now(source);
        let coming = self.prepare(target)?;
        ensure_never_closed(&log, &self.port)?;
        self.switch_over(source, target)?;
        self.finish(source, target, coming)
    }

    /// Returns the port as it is bound on the target.
    fn prepare(&self, target: &Hypervisor) -> Result<Port> {
        let (neutron, port, log) = (self.cloud.neutron(), &self.port, Log::from_now(target));
        let coming = neutron.add_binding(port, target.name())?;
        // os-vif makes a hybrid port's veth with its row. Any other's tap comes after Nova's wait.
        let is_hybrid = coming.ovs_name() != coming.tap();
        if is_hybrid {
            self.guest.add_tap(target, &coming)?;
        }
        target.add_ovs_port(&coming)?;
        self.without_loss(|| {
            neutron.announce_migration(port, target.name())?;
            wait_until("the target to report the port up", || {
                Ok(log.reports().iter().any(|(up, _)| up.contains(&port.id)))
            })
        })
        .context("the announcement")?;
        if !is_hybrid {
            wait_for_tag(target, &coming, DEAD_VLAN)?;
            let writes = Writes::from_now(target)?;
            self.guest.add_tap(target, &coming)?;
            lab::wait_for("the target's tag", || Ok(live_tag(target, &coming).ok()))?;
            same(
                "br-int's bundles for the tap",
                writes.bundles_naming("table:60"),
                1,
            )?;
        }
        self.check().context("before the pause")?;
        // Only the source's report could have made it ACTIVE, and Nova would have heard of that.
        same("the status", neutron.status(port)?, "DOWN")?;
        Ok(coming)
    }

    /// The server hears nothing of this.
    fn switch_over(&self, source: &Hypervisor, target: &Hypervisor) -> Result<()> {
        self.guest.pause_on(source)?;
        self.guest.resume_on(target)?;
        self.guest.nic().send(&self.guest.rarp())?;
        self.guest.remove_tap(source, &self.port)?;
        self.check().context("before the activation")
    }

    fn finish(&mut self, source: &Hypervisor, target: &Hypervisor, coming: Port) -> Result<()> {
        let (neutron, port, log) = (self.cloud.neutron(), &self.port, Log::from_now(target));
        let activate = || {
            neutron.activate_binding(port, target.name())?;
            wait_for_tag(source, port, DEAD_VLAN).context("the source is still open")?;
            neutron.wait_for_status(port, "ACTIVE")?;
            wait_for_end_of_migration(target)
        };
        self.without_loss(activate).context("the activation")?;
        source.del_ovs_port(port)?;
        self.guest.remove_bridge(source, port)?;
        neutron.delete_binding(port, source.name())?;
        self.check().context("after the migration")?;
        ensure_never_closed(&log, port)?;
        self.port = coming;
        Ok(())
    }

    fn pairs(&self) -> impl Iterator<Item = (&Guest, &Guest)> {
        (self.peers.iter()).flat_map(|peer| [(peer, &*self.guest), (&*self.guest, peer)])
    }

    fn name(&self, from: &Guest, to: &Guest) -> String {
        let name = |it: &Guest| match self.peers.iter().find(|peer| peer.mac() == it.mac()) {
            Some(peer) => format!("the peer on {}", peer.port().json["binding:host_id"]),
            None => "the guest".into(),
        };
        format!("from {} to {}", name(from), name(to))
    }

    /// Every datagram arrives once.
    fn without_loss<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = |(from, to)| Stream::start(from, to).context(self.name(from, to));
        let streams = self.pairs().map(start).collect::<Result<Vec<_>>>()?;
        let value = action()?;
        for (stream, (from, to)) in streams.into_iter().zip(self.pairs()) {
            let report = stream.finish().context(self.name(from, to))?;
            report.ensure_no_loss().context(self.name(from, to))?;
            same("the duplicates", report.duplicates, 0).context(self.name(from, to))?;
        }
        Ok(value)
    }

    /// What is allowed passes, broadcasts too, and what is not does not.
    fn check(&self) -> Result<()> {
        for (index, (from, to)) in (0..).zip(self.pairs()) {
            // Each direction has ports of its own, so that none is the other's reply.
            let forbidden = datagram(from, to, CLOSED_PORT + index)?;
            let allowed = datagram(from, to, OPEN_PORT + index)?;
            let sender = (from.mac(), from.port().ipv4()?);
            let broadcast = Frame::arp_request(from.mac(), sender, fastrand::u32(..).into());
            (to.nic())
                .never_receives((&from.nic(), &forbidden), (&from.nic(), &allowed))
                .and_then(|()| to.nic().receives(&from.nic(), &broadcast))
                .context(self.name(from, to))?;
        }
        for (index, [client, server]) in self.connections.iter().enumerate() {
            for (mut from, mut to) in [(server, client), (client, server)] {
                to.set_read_timeout(Some(Duration::from_secs(60)))?;
                from.write_all(b"still there?")?;
                (to.read_exact(&mut [0; 12])).with_context(|| format!("connection {index}"))?;
            }
        }
        Ok(())
    }
}

/// Until then a target sends its guest's frames by the source.
fn wait_for_end_of_migration(target: &Hypervisor) -> Result<()> {
    wait_until("the target to drop the migration's flows", || {
        Ok(!target.flows("br-tun")?.contains("rarp"))
    })
}

/// A port that waits for its ofport has not been open yet.
fn ensure_never_closed(log: &Log, port: &Port) -> Result<()> {
    let closures = log.lines(&["WARNING", &port.id, CLOSED]);
    ensure!(closures.is_empty(), "the port was closed: {closures:#?}");
    Ok(())
}
