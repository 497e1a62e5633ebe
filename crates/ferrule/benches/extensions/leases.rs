//! The time to a lease for guests that boot at once, and what a flooding one costs the others.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use dhcproto::v4::{DhcpOption, MessageType};
use lab::{Agent, Cloud, Hypervisor, NetworkType, Port, dhcp, json, wait_until_within};

const GUESTS: u8 = 250;
const PLUGS: usize = 5;
/// RFC 2131's, which doubles each time.
const FIRST_RETRY: Duration = Duration::from_secs(4);
const LONGEST_BOOT: Duration = Duration::from_secs(60);
const LONGEST_WIRING: Duration = Duration::from_secs(600);
const IDLE_WINDOW: Duration = Duration::from_secs(5);
const LONGEST_PLUG: &str = "--timeout=30";
/// The flood is this many DISCOVERs each millisecond, for five minutes at most.
const FLOOD: usize = 10;
const MOST_FLOOD_ROUNDS: usize = 300_000;

/// A guest that is only the far end of a veth.
struct Wire {
    port: Port,
    socket: File,
}

impl Wire {
    fn send(&self, kind: MessageType) -> Result<()> {
        let wanted = [DhcpOption::RequestedIpAddress(self.port.ipv4()?)];
        let frame = dhcp::frame(self.port.mac, &dhcp::message(self.port.mac, kind, &wanted))?;
        Ok((&self.socket).write_all(&frame.0)?)
    }

    fn replies(&self) -> Vec<MessageType> {
        let mut frame = [0; 1600];
        let frames = std::iter::from_fn(|| {
            let length = (&self.socket).read(&mut frame).ok()?;
            Some(dhcp::reply_in(&frame[..length]))
        });
        let own = frames.flatten().filter(|it| self.port.ips == [it.yiaddr()]);
        own.filter_map(|it| it.opts().msg_type()).collect()
    }
}

pub fn measure(cloud: &Cloud, agent: Agent) -> Result<String> {
    let neutron = cloud.neutron();
    let host = (cloud.host(agent).set("agent", "extensions", "dhcp"))
        .set("securitygroup", "firewall_driver", "openvswitch")
        .start()?;
    let network = neutron.bare_network(NetworkType::Vxlan, json!({}))?;
    let pool = json!([{"start": "10.77.1.1", "end": "10.77.1.200"}]);
    neutron.subnet(
        &network,
        "10.77.0.0/16",
        json!({"enable_dhcp": true, "allocation_pools": pool}),
    )?;
    let fields = json!({"security_groups": [neutron.security_group(&[])?]});
    let new_port = || host.create_port_with(&network, fields.clone());
    let addresses = (0..=GUESTS).map(|last| Ipv4Addr::new(10, 77, 2, last));
    let wires = plug(&host, cloud.copy_port(&new_port()?, addresses)?)?;
    wait_until_within("the ports to be up", LONGEST_WIRING, || {
        sleep(Duration::from_secs(1));
        let search = format!("ports?network_id={}&status=ACTIVE&fields=id", network.id);
        Ok(neutron.list(&search)?.len() == wires.len())
    })?;
    let (flooder, guests) = (&wires[0], &wires[1..]);
    let spare = (0..2 * PLUGS)
        .map(|_| new_port())
        .collect::<Result<Vec<_>>>()?;

    // The stock agent goes over all its ports a second time, mostly waiting for the server.
    let cpu = || anyhow::Ok(host.agent_usage()?.cpu + cloud.server_usage()?.cpu);
    wait_until_within("the agent to be idle", LONGEST_WIRING, || {
        let before = cpu()?;
        sleep(IDLE_WINDOW);
        Ok(cpu()?.saturating_sub(before) < IDLE_WINDOW / 10)
    })?;
    let quiet = [median_plug(&host, &spare[..PLUGS])?, boot(guests)?];
    let is_done = AtomicBool::new(false);
    let flooded = std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..MOST_FLOOD_ROUNDS).take_while(|_| !is_done.load(Relaxed)) {
                (0..FLOOD).for_each(|_| drop(flooder.send(MessageType::Discover)));
                sleep(Duration::from_millis(1));
            }
        });
        sleep(Duration::from_secs(2));
        let outcomes = [boot(guests), median_plug(&host, &spare[PLUGS..])];
        is_done.store(true, Relaxed);
        outcomes.into_iter().collect::<Result<Vec<_>>>()
    })?;
    Ok(format!(
        "{}; under a flood: {}",
        quiet.join("; "),
        flooded.join("; ")
    ))
}

fn plug(host: &Hypervisor, ports: Vec<Port>) -> Result<Vec<Wire>> {
    let far_end = |port: &Port| port.tap().replace("tap", "far");
    let mut rows = Vec::new();
    for port in &ports {
        let (tap, far) = (port.tap(), far_end(port));
        let script =
            format!("ip link add {tap} up type veth peer name {far}; ip link set {far} up");
        host.run(&["sh", "-ec", &script])?;
        rows.push(format!(
            "-- add-port br-int {tap} -- set Interface {tap} external_ids:iface-id={} \
             external_ids:attached-mac=\"{}\"",
            port.id,
            port.attached_mac()
        ));
    }
    host.switch()
        .vsctl(&Vec::from_iter(rows.iter().flat_map(|it| it.split(' '))))?;
    host.enter(|| {
        let open = |port| {
            let socket = lab::packet_socket(&far_end(&port), 1 << 16, |_| Ok(()))?.into();
            Ok(Wire { port, socket })
        };
        ports.into_iter().map(open).collect()
    })
}

/// Every guest asks at the same moment.
fn boot(guests: &[Wire]) -> Result<String> {
    guests.iter().for_each(|it| drop(it.replies()));
    let start = Instant::now();
    let mut waiting = Vec::from_iter(
        guests
            .iter()
            .map(|it| (it, MessageType::Discover, start, FIRST_RETRY)),
    );
    let mut times = Vec::new();
    while !waiting.is_empty() && start.elapsed() < LONGEST_BOOT {
        let mut rest = Vec::new();
        for (guest, mut next, mut due, mut pause) in waiting {
            let replies = guest.replies();
            if next == MessageType::Request && replies.contains(&MessageType::Ack) {
                times.push(start.elapsed());
                continue;
            }
            if next == MessageType::Discover && replies.contains(&MessageType::Offer) {
                (next, due, pause) = (MessageType::Request, start, FIRST_RETRY);
            }
            if due <= Instant::now() {
                guest.send(next)?;
                (due, pause) = (Instant::now() + pause, 2 * pause);
            }
            rest.push((guest, next, due, pause));
        }
        waiting = rest;
        sleep(Duration::from_millis(2));
    }
    let after = |place: usize| {
        times
            .get(place)
            .map_or("longer".into(), |it| format!("{it:.2?}"))
    };
    Ok(format!(
        "{} of {} have a lease within {LONGEST_BOOT:?}, the median after {} and the last after {}",
        times.len(),
        guests.len(),
        after(guests.len() / 2),
        after(guests.len() - 1),
    ))
}

/// From the port's row to its tag.
fn median_plug(host: &Hypervisor, ports: &[Port]) -> Result<String> {
    let mut times = Vec::new();
    for port in ports {
        let start = Instant::now();
        host.plug_dummies(std::slice::from_ref(port))?;
        // No tag at all counts as less than any.
        let tagged = [
            LONGEST_PLUG,
            "wait-until",
            "Port",
            &port.tap(),
            "tag>0",
            "tag<4095",
        ];
        if host.switch().vsctl(&tagged).is_err() {
            return Ok(format!("a plug failed after {:.0?}", start.elapsed()));
        }
        times.push(start.elapsed());
        sleep(Duration::from_millis(500));
    }
    times.sort();
    Ok(format!("a plug takes {:.0?}", times[times.len() / 2]))
}
