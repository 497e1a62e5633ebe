//! Filters across restarts and takeovers, and conntrack across the reuse of a VLAN.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, Hypervisor, NetworkType, PATIENCE, Stream, Test, json, wait_until,
};

use crate::support::{Log, Writes, all_flows, live_tag, replace_agent, same, wait_for_flows};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(filters_hold_through_restarts_and_a_handover_to_the_stock_agent_and_back),
        Test::shared(a_conntrack_zone_is_flushed_before_its_vlan_is_reused),
    ]
}

fn datagram(from: &Guest, to: &Guest) -> Result<Frame> {
    Ok(Frame::udp(
        (from.mac(), from.port().ipv4()?),
        (to.mac(), to.port().ipv4()?),
        9,
        b"forbidden",
    ))
}

/// Traffic that nothing may disturb.
struct Traffic<'a> {
    /// `near` and `far` stream to each other, and `outsider` keeps knocking at `near`.
    guests: [&'a Guest; 3],
    /// The server's end and the client's. The server may send nothing but replies.
    connection: [TcpStream; 2],
}

impl Traffic<'_> {
    fn during(&self, what: &'static str, action: impl FnOnce() -> Result<()>) -> Result<()> {
        let [near, far, outsider] = self.guests;
        let streams = [Stream::start(near, far)?, Stream::start(far, near)?];
        let (knock, mut heard, sender) = (
            datagram(outsider, near)?,
            near.nic().capture()?,
            outsider.nic().capture()?,
        );
        let (stop, stopped) = channel::<()>();
        std::thread::scope(|scope| {
            let (knock, heard) = (&knock, &mut heard);
            let knocking = scope.spawn(move || {
                let pause = || stopped.recv_timeout(Duration::from_millis(5));
                for _ in (0..50_000).take_while(|_| pause() == Err(RecvTimeoutError::Timeout)) {
                    sender.send(knock)?;
                    heard.frames()?;
                }
                anyhow::Ok(())
            });
            let outcome = action();
            drop(stop);
            outcome.and(knocking.join().ok().context("the sender panicked")?)
        })
        .context(what)?;
        ensure!(
            !heard.frames()?.iter().any(|frame| frame.carries(&knock)),
            "the outsider got through while {what}"
        );
        streams
            .into_iter()
            .try_for_each(|stream| stream.finish()?.ensure_no_loss())
            .context(what)?;

        // The server speaks first, so this passes only if its connection is still tracked.
        let [mut server, mut client] = self.connection.each_ref();
        server.write_all(b"!")?;
        client
            .read_exact(&mut [0])
            .with_context(|| format!("the connection was lost while {what}"))
    }
}

fn filters_hold_through_restarts_and_a_handover_to_the_stock_agent_and_back(
    cloud: &Cloud,
) -> Result<()> {
    let neutron = cloud.neutron();
    let [host, far_host] = lab::start_all([
        super::host(cloud, Agent::Ferrule).ovsdb_over_tcp(),
        cloud.host(Agent::Ferrule),
    ])?;
    let network = neutron.network(NetworkType::Vxlan)?;
    let friends = neutron.security_group(&[])?;
    let admits_friends = || neutron.security_group(&[json!({"remote_group_id": friends})]);
    let boot = |host: &Hypervisor, group: &str| {
        host.boot_with(&network, json!({"security_groups": [group]}))
    };
    let near = boot(&host, &admits_friends()?)?;
    // Its group shares the member and service flows of the first.
    let silent = admits_friends()?;
    for rule in neutron.list(&format!(
        "security-group-rules?security_group_id={silent}&direction=egress"
    ))? {
        neutron.delete(&format!(
            "security-group-rules/{}",
            rule["id"].as_str().context("no id")?
        ))?;
    }
    let neighbour = boot(&host, &silent)?;
    let (far, outsider) = (boot(&far_host, &friends)?, far_host.boot(&network)?);

    neighbour
        .nic()
        .receives(&far.nic(), &datagram(&far, &neighbour)?)?;
    for guest in [&far, &outsider] {
        let entry = format!("dl_dst={}", guest.mac()).to_lowercase();
        wait_until("the l2population entry", || {
            Ok(host
                .flows("br-tun")?
                .lines()
                .any(|flow| flow.contains("priority=2,") && flow.contains(&entry)))
        })?;
    }

    let listener = neighbour.enter(|| Ok(TcpListener::bind((neighbour.ip()?, 0))?))?;
    let client = far.enter(|| {
        Ok(TcpStream::connect_timeout(
            &listener.local_addr()?,
            PATIENCE,
        )?)
    })?;
    client.set_read_timeout(Some(PATIENCE))?;
    let traffic = Traffic {
        guests: [&near, &far, &outsider],
        connection: [listener.accept()?.0, client],
    };

    let flows = all_flows(&host)?;
    let (writes, log) = (Writes::from_now(&host)?, Log::from_now(&host));
    traffic.during("restarting, at first without the broker", || {
        host.kill_agent();
        host.set_management_link(false)?;
        host.spawn_agent()?;
        log.wait_for(&["br-int connected"])?;
        host.set_management_link(true)?;
        [&near, &neighbour]
            .iter()
            .try_for_each(|guest| log.wait_for(&[&guest.port().id, "is up"]))
    })?;
    same(
        "the flows that a restart wrote",
        writes.flow_changes(),
        [""; 0],
    )?;

    traffic.during("handing over", || replace_agent(&host, Agent::Stock))?;
    traffic.during("taking over", || replace_agent(&host, Agent::Ferrule))?;
    wait_for_flows(&host, &flows)?;

    host.switch().restart_vswitchd()?;
    wait_for_flows(&host, &flows)?;
    // The control for the knocking above.
    neutron.update_port(outsider.port(), json!({"security_groups": [friends]}))?;
    near.nic()
        .receives(&outsider.nic(), &datagram(&outsider, &near)?)
        .map(drop)
}

fn a_conntrack_zone_is_flushed_before_its_vlan_is_reused(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = super::host(cloud, Agent::Ferrule).start()?;
    if lab::on_kernel_datapath() {
        // Under emulation the test outlasts the usual 30 s.
        host.run(&["sysctl", "-w", "net.netfilter.nf_conntrack_udp_timeout=600"])?;
    }
    let boot = || host.boot(&neutron.network(NetworkType::Vlan)?);
    let (staying, leaving) = (boot()?, boot()?);
    let (zone, other_zone) = (
        live_tag(&host, leaving.port())?,
        live_tag(&host, staying.port())?,
    );
    let has_connection = |zone| {
        let entries = host
            .switch()
            .appctl(&["dpctl/dump-conntrack", &format!("zone={zone}")])?;
        anyhow::Ok(entries.contains("dport=9)"))
    };
    let connect = || {
        leaving.nic().send(&datagram(&leaving, &staying)?)?;
        staying.nic().send(&datagram(&staying, &leaving)?)?;
        Ok(has_connection(zone)? && has_connection(other_zone)?)
    };
    let successor = host.create_port(&neutron.network(NetworkType::Vlan)?)?;
    wait_until("both connections to be tracked", connect)?;

    // A new agent allocates the lowest free VLAN.
    leaving.unplug()?;
    host.kill_agent();
    let _successor = host.plug(&successor)?;
    same("the old network's connection", has_connection(zone)?, true)?;
    host.spawn_agent()?;
    wait_until("the VLAN to be reused", || {
        Ok(host.tag(&successor)? == Some(zone))
    })?;
    same(
        "the connections in the two zones",
        [has_connection(zone)?, has_connection(other_zone)?],
        [false, true],
    )
}
