//! TCP connections across a live migration, whose target has no conntrack entries for them.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result, ensure};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use lab::{Agent, Cloud, Frame, Guest, Hypervisor, NetworkType, Neutron, PATIENCE};
use lab::{json, start_all, wait_until};
use socket2::{Domain, Socket, Type};

use super::Driver;
use super::packet::{End, mark, marks};
use super::support::{Egress, State, boot, dual, ends, group, on, port_rule, with};
use crate::support::{Log, Writes, live_tag, same};

/// The guest may call the ten ports from this one on,
const CALLED: u16 = 8000;
/// and be called on these ten.
const SERVED: u16 = 9000;
/// No rule names these.
const OTHER: u16 = 5000;
const UNUSED: u16 = 5001;

pub fn connections_survive_and_nothing_else_passes(cloud: &Cloud, driver: Driver) -> Result<()> {
    let neutron = cloud.neutron();
    let [source, target] = start_all([(); 2].map(|()| driver.host(cloud, Agent::Ferrule)))?;
    let anything = dual(json!({"direction": "ingress"}));
    let peers = group(neutron, State::Stateful, Egress::Open, &anything)?;
    let calls = dual(port_rule("egress", "tcp", CALLED, CALLED + 9));
    let rules = [
        with(&calls, "remote_group_id", &peers),
        dual(port_rule("ingress", "tcp", SERVED, SERVED + 9)),
        vec![json!({"direction": "egress", "ethertype": "IPv4", "protocol": "icmp"})],
    ];
    let strict = group(neutron, State::Stateful, Egress::Closed, &rules.concat())?;
    let network = neutron.dual_stack_network(NetworkType::Vlan)?;
    let fields = [
        on(&source, &[&strict]),
        on(&target, &[&strict]),
        on(&source, &[&peers]),
        on(&target, &[&peers]),
    ];
    let [guest, resident, far, near] = boot(neutron, &[&source, &target], &network, fields)?;

    let mut connections = Vec::new();
    for (place, peer) in [("the source", &far), ("the target", &near)] {
        echo(&guest, peer)?;
        for (own, other) in ends(&guest)?.into_iter().zip(ends(peer)?) {
            let ours = |port| (&guest, SocketAddr::new(own.1, port));
            let theirs = |port| (peer, SocketAddr::new(other.1, port));
            for (client, server) in [
                (ours(OTHER), theirs(CALLED)),
                (theirs(OTHER), ours(SERVED)),
                // Conntrack takes these up by itself, with the server for their opener.
                (ours(SERVED + 1), theirs(CALLED + 1)),
                (theirs(CALLED + 2), ours(SERVED + 2)),
            ] {
                connections.push(Connection::open(client, server, place)?);
            }
        }
    }

    migrate(neutron, &guest, &source, &target)?;
    echo(&guest, &far)?;
    servers_speak_first(&mut connections).context("after the migration")?;

    wait_until(
        "a hybrid target to leave the network to NORMAL again",
        || Ok(driver == Driver::Native || !target.flows("br-int")?.contains("priority=130,")),
    )?;
    // Only the switch's database can tell the next agent where the port came from.
    let writes = Writes::from_now(&target)?;
    target.kill_agent();
    let log = Log::from_now(&target);
    target.start_agent()?;
    log.wait_for(&[&guest.port().id, "is up on"])?;
    let changes = [writes.flow_changes(), writes.meter_changes()].concat();
    ensure!(changes.is_empty(), "the restart wrote {changes:#?}");
    driver.forget_connections(&target)?;
    servers_speak_first(&mut connections).context("after a restart")?;

    let everyone = [&guest, &resident, &far];
    echo(&resident, &far)?;
    for family in 0..2 {
        let end = |guest| ends(guest).map(|both| both[family]);
        let (own, settled, other) = (end(&guest)?, end(&resident)?, end(&far)?);
        let (called, served) = ((CALLED + 9, UNUSED), (SERVED + 9, UNUSED));
        let inward = [
            (&far, segment(other, settled, called)?),
            (&far, segment(other, own, served)?),
            (&far, segment(other, own, called)?),
        ];
        only_the_last_gets_a_probe(&inward, &guest, everyone).context("inward")?;
        let outward = [
            (&resident, segment(settled, other, served)?),
            (&guest, segment((own.0, settled.1), other, served)?),
            (&guest, segment(own, other, called)?),
            (&guest, segment(own, other, served)?),
        ];
        only_the_last_gets_a_probe(&outward, &far, everyone).context("outward")?;
    }

    // The first host's entries have missed what was sent since, which only this datapath minds.
    if driver == Driver::Native && !lab::on_kernel_datapath() {
        source.switch().appctl(&["dpctl/ct-disable-tcp-seq-chk"])?;
    }
    migrate(neutron, &guest, &target, &source)?;
    echo(&guest, &near)?;
    servers_speak_first(&mut connections).context("after the way back")
}

/// The guest's namespace stays, and so do its sockets.
fn migrate(neutron: &Neutron, guest: &Guest, from: &Hypervisor, to: &Hypervisor) -> Result<()> {
    let port = guest.port();
    neutron.add_binding(port, to.name())?;
    neutron.announce_migration(port, to.name())?;
    guest.unplug()?;
    guest.plug(to)?;
    wait_until("the target to open the port", || {
        live_tag(to, port).map(|_| true)
    })?;
    neutron.activate_binding(port, to.name())?;
    neutron.delete_binding(port, from.name())?;
    neutron.wait_for_status(port, "ACTIVE")
}

/// With one run of ping: under emulation, the lab's runs of a second each never got an answer here.
fn echo(from: &Guest, to: &Guest) -> Result<()> {
    let (limit, address) = (format!("-w{}", PATIENCE.as_secs()), to.ip()?.to_string());
    from.run(&["ping", "-nq", "-c1", &limit, &address])
        .map(drop)
}

struct Connection {
    name: String,
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    fn open(from: (&Guest, SocketAddr), to: (&Guest, SocketAddr), place: &str) -> Result<Self> {
        let name = format!("from {} to {}, with a peer on {place}", from.1, to.1);
        let listener = to.0.enter(|| Ok(TcpListener::bind(to.1)?))?;
        let client = from.0.enter(|| {
            let socket = Socket::new(Domain::for_address(from.1), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&from.1.into())?;
            socket.connect_timeout(&to.1.into(), PATIENCE)?;
            Ok(TcpStream::from(socket))
        });
        let client = client.context(name.clone())?;
        let (server, _) = listener.accept()?;
        for end in [&client, &server] {
            end.set_read_timeout(Some(PATIENCE))?;
            end.set_write_timeout(Some(PATIENCE))?;
        }
        let connection = Self {
            name,
            client,
            server,
        };
        connection.talk().map(|()| connection)
    }

    /// Sends several windows each way, and leaves nothing unacknowledged for long.
    fn talk(&self) -> Result<()> {
        let mut block = [0; 16 << 10];
        for _ in 0..8 {
            for (mut from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
                from.write_all(&block).context(self.name.clone())?;
                to.read_exact(&mut block).context(self.name.clone())?;
            }
        }
        // The last block's acknowledgement must not be what takes the connection up again.
        Ok(socket2::SockRef::from(&self.client).set_tcp_quickack(true)?)
    }
}

fn servers_speak_first(connections: &mut [Connection]) -> Result<()> {
    for connection in &mut *connections {
        connection.server.write_all(b"?")?;
        connection.client.set_nonblocking(true)?;
    }
    let mut waiting = Vec::from_iter(connections.iter());
    wait_until("every client to hear its server", || {
        waiting.retain(|it| !matches!((&it.client).read(&mut [0]), Ok(1)));
        let names = Vec::from_iter(waiting.iter().map(|it| &it.name));
        ensure!(names.is_empty(), "these hang: {names:#?}");
        Ok(true)
    })?;
    connections.iter().try_for_each(|connection| {
        connection.client.set_nonblocking(false)?;
        connection.talk()
    })
}

/// Has each sender forge its segment. Nothing may come of that but the last one's bare probe.
fn only_the_last_gets_a_probe(
    forged: &[(&Guest, Frame)],
    addressee: &Guest,
    everyone: [&Guest; 3],
) -> Result<()> {
    let [guest, _, peer] = everyone;
    let captures = everyone
        .iter()
        .map(|it| Ok((it.mac(), it.nic().capture()?)));
    let mut captures = captures.collect::<Result<Vec<_>>>()?;
    let mut arrivals = || -> Result<Vec<_>> {
        let mut arrivals = Vec::new();
        for (mac, capture) in &mut captures {
            let frames = capture.frames()?.iter();
            arrivals.extend(frames.filter_map(|it| Some((*mac, heading(it)?, marks(it).count()))));
        }
        Ok(arrivals)
    };
    wait_until("a probe", || {
        (forged.iter()).try_for_each(|(sender, frame)| sender.nic().send(frame))?;
        Ok(!arrivals()?.is_empty())
    })?;
    // The echo follows the reset with which the addressee's kernel has answered.
    echo(guest, peer)?;
    let last = forged.last().and_then(|(_, frame)| heading(frame));
    let probe = (addressee.mac(), last.context("nothing was forged")?, 0);
    (arrivals()?.into_iter()).try_for_each(|it| same("the receiver, ends and marks", it, probe))
}

/// From the middle of a connection that neither end has.
fn segment(from: End, to: End, ports: (u16, u16)) -> Result<Frame> {
    let link = PacketBuilder::ethernet2(from.0.into_array(), to.0.into_array());
    let ip = match (from.1, to.1) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
        _ => anyhow::bail!("the ends are of two families"),
    };
    let mut frame = Vec::new();
    let tcp = ip.tcp(ports.0, ports.1, 1000, 512).ack(2000);
    tcp.write(&mut frame, &mark())?;
    Ok(Frame(frame))
}

/// The source address and the ports of a segment from or for [`UNUSED`].
fn heading(frame: &Frame) -> Option<(IpAddr, [u16; 2])> {
    let packet = SlicedPacket::from_ethernet(&frame.0).ok()?;
    let source = match packet.net? {
        NetSlice::Ipv4(ip) => ip.header().source_addr().into(),
        NetSlice::Ipv6(ip) => ip.header().source_addr().into(),
        NetSlice::Arp(_) => return None,
    };
    let TransportSlice::Tcp(tcp) = packet.transport? else {
        return None;
    };
    let ports = [tcp.source_port(), tcp.destination_port()];
    ports.contains(&UNUSED).then_some((source, ports))
}
