//! What becomes of the connections that the rules stop allowing.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cloud, Frame, Hypervisor, wait_until};

use super::scene::{MEMBERS_PORT, PUBLIC_PORT, Scene, datagram, with_protocol};

const SESSION_PORT: u16 = 6001;
const IKE_PORT: u16 = 500;
const GRE_AND_ESP: [u8; 2] = [47, 50];

/// A TCP connection from the outsider to the server, whose egress rules would allow its segments.
pub struct Session {
    /// The client's and the server's.
    ends: [TcpStream; 2],
}

impl Session {
    pub fn revoked(cloud: &Cloud, host: &Hypervisor, scene: &Scene) -> Result<Self> {
        let rule = scene.admit(cloud, host, "tcp", Some(SESSION_PORT))?;
        let address = SocketAddr::new(scene.server.ip()?, SESSION_PORT);
        let listener = scene.server.enter(|| Ok(TcpListener::bind(address)?))?;
        let connect = || {
            Ok(TcpStream::connect_timeout(
                &address,
                Duration::from_secs(30),
            )?)
        };
        let ends = [scene.outsider.enter(connect)?, listener.accept()?.0];
        ends.iter().try_for_each(|end| end.set_nonblocking(true))?;
        let mut session = Self { ends };
        session.send()?;
        session.wait_for_both()?;
        rule.delete(cloud, host)?;
        wait_for_state(host, "SYN_SENT")?;
        session.send().map(|()| session)
    }

    /// The server goes first: its segment is the one that conntrack could pick up.
    fn send(&mut self) -> Result<()> {
        Ok((self.ends.iter_mut().rev()).try_for_each(|end| end.write_all(b"data"))?)
    }

    /// Whether the client and the server have received anything since this was last asked.
    fn received(&mut self) -> Result<[bool; 2]> {
        let [client, server] = self
            .ends
            .each_mut()
            .map(|end| match end.read(&mut [0; 99]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
                read => read.map(|_| true),
            });
        Ok([client?, server?])
    }

    fn wait_for_both(&mut self) -> Result<()> {
        let mut seen = [false; 2];
        wait_until("data to pass both ways", || {
            let now = self.received()?;
            seen = [seen[0] || now[0], seen[1] || now[1]];
            Ok(seen == [true; 2])
        })
    }

    /// What the client and the server get of new data, in the time that other packets take.
    pub fn exchange(&mut self, scene: &Scene) -> Result<[bool; 2]> {
        for _ in 0..2 {
            self.send()?;
            scene.ensure_enforced()?;
        }
        self.received()
    }
}

/// The outsider's own zone keeps its entry as it is.
fn wait_for_state(host: &Hypervisor, state: &str) -> Result<()> {
    let port = SESSION_PORT.to_string();
    wait_until(&format!("the server's entry to be {state}"), || {
        let entries = host.run(&["conntrack", "-L", "-p", "tcp", "--dport", &port])?;
        let states = Vec::from_iter(
            entries
                .lines()
                .filter_map(|it| it.split_whitespace().nth(3)),
        );
        Ok(states == [state, "ESTABLISHED"] || states == ["ESTABLISHED", state])
    })
}

pub fn tcp_stays_cut_until_allowed(cloud: &Cloud, host: &Hypervisor, scene: &Scene) -> Result<()> {
    let mut session = Session::revoked(cloud, host, scene)?;
    host.terminate_agent()?;
    host.start_agent()?;
    let received = session.exchange(scene)?;
    ensure!(received == [false; 2], "data passed: {received:?}");
    let rule = scene.admit(cloud, host, "tcp", Some(SESSION_PORT))?;
    wait_for_state(host, "ESTABLISHED")?;
    session.send()?;
    session.wait_for_both()?;
    rule.delete(cloud, host)?;
    wait_for_state(host, "SYN_SENT")
}

pub fn the_other_end_can_reopen(cloud: &Cloud, host: &Hypervisor, scene: &Scene) -> Result<()> {
    let (outsider, server) = (&scene.outsider, &scene.server);
    let udp = [
        datagram(outsider, server, IKE_PORT)?,
        datagram(server, outsider, IKE_PORT)?,
    ];
    let others = GRE_AND_ESP.map(|number| {
        let frames = udp.each_ref().map(|frame| with_protocol(frame, number));
        (number.to_string(), None, frames)
    });
    let cases = [("udp".to_owned(), Some(IKE_PORT), udp)].into_iter();
    for (protocol, port, [inbound, outbound]) in cases.chain(others) {
        let rule = scene.admit(cloud, host, &protocol, port)?;
        server.nic().receives(&outsider.nic(), &inbound)?;
        outsider.nic().receives(&server.nic(), &outbound)?;
        rule.delete(cloud, host)?;
        let control = scene.datagram(outsider, PUBLIC_PORT)?;
        (server.nic()).never_receives((&outsider.nic(), &inbound), (&outsider.nic(), &control))?;
        (outsider.nic().receives(&server.nic(), &outbound)).context(protocol.clone())?;
        (server.nic().receives(&outsider.nic(), &inbound)).context(protocol)?;
    }
    Ok(())
}

/// The set is changed by hand, as by an agent that was killed before it could do more.
pub fn the_command_and_a_start_catch_up(_: &Cloud, host: &Hypervisor, scene: &Scene) -> Result<()> {
    let entries =
        |port: u16| host.run(&["conntrack", "-L", "-p", "17", "--dport", &port.to_string()]);
    let (member, port) = (&scene.member, MEMBERS_PORT + 9);
    (scene.server.nic()).receives(&member.nic(), &scene.datagram(member, port)?)?;
    host.kill_agent();
    host.run(&["ipset", "del", &scene.set_name(), &member.ip()?.to_string()])?;
    let deleted = host.run(&[env!("CARGO_BIN_EXE_ferrule"), "forget-revoked"]);
    let left = entries(port)?;

    let raw = host.run(&["iptables", "-t", "raw", "-S"])?;
    let zone = (raw
        .lines()
        .find(|it| it.contains(&scene.server.port().tap())))
    .and_then(|rule| rule.rsplit(' ').next())
    .context("the server has no zone")?;
    let (from, to) = (member.ip()?, scene.server.ip()?);
    let stale =
        format!("conntrack -I -w {zone} -s {from} -d {to} -p udp --sport 9 --dport 9 -t 999");
    host.run(&Vec::from_iter(stale.split(' ')))?;
    host.start_agent()?;
    wait_until("the stale entry to go", || Ok(entries(9)?.is_empty()))?;

    let (deleted, ends) = (deleted?, format!("-w {zone} -s {from} -d {to} -p 17"));
    ensure!(
        deleted.contains(&format!("Deleted {ends} --sport {port} --dport {port}"))
            && deleted.lines().all(|line| line.contains(&ends))
            && left.lines().count() == 1,
        "the command says {deleted:?}, and leaves {left:?}"
    );
    scene.ensure_enforced()
}

pub fn a_new_port_has_no_connections(
    cloud: &Cloud,
    host: &Hypervisor,
    scene: &Scene,
) -> Result<()> {
    let (outsider, server) = (&scene.outsider, &scene.server);
    let reply = datagram(server, outsider, PUBLIC_PORT)?;
    (server.nic()).receives(&outsider.nic(), &scene.datagram(outsider, PUBLIC_PORT)?)?;
    outsider.nic().receives(&server.nic(), &reply)?;
    outsider.unplug()?;
    wait_until("the port's rules to go", || {
        Ok(!(host.run(&["iptables-save"])?).contains(&outsider.port().tap()))
    })?;
    cloud.neutron().wait_for_status(outsider.port(), "DOWN")?;
    outsider.plug(host)?;
    cloud.neutron().wait_for_status(outsider.port(), "ACTIVE")?;
    let control = Frame::probe(server.mac(), outsider.mac());
    (outsider.nic()).never_receives((&server.nic(), &reply), (&server.nic(), &control))
}
