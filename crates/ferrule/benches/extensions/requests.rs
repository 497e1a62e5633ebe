//! DNS and metadata requests a second, from one guest whose limit is lifted.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use lab::{Agent, Cloud, Guest, Hypervisor, NetworkType, Upstream, json, wait_until};

const ADDRESS: &str = "169.254.169.254";
const RUN: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(2);
/// Each waits for its answer before it asks again.
const CLIENTS: usize = 8;

fn start(cloud: &Cloud, agent: Agent, extension: &str) -> Result<(Hypervisor, Guest)> {
    let host = (cloud.host(agent))
        .set("securitygroup", "firewall_driver", "openvswitch")
        .set("agent", "extensions", extension)
        .set("agent", "guest_packet_rate", "1000000")
        .set(
            "dns_forwarder",
            "upstream_dns_server_ports",
            "127.0.0.1:5301",
        )
        .set("metadata", "metadata_proxy_shared_secret", "secret")
        .build()?;
    let bridge = [
        "add-br",
        "br-meta",
        "--",
        "set",
        "Bridge",
        "br-meta",
        "datapath_type=netdev",
    ];
    host.switch().vsctl(&bridge)?;
    host.start_agent()?;
    let neutron = cloud.neutron();
    let fields =
        json!({"device_id": "instance", "security_groups": [neutron.security_group(&[])?]});
    let guest = host.boot_with(&neutron.network(NetworkType::Vxlan)?, fields)?;
    guest.run(&["ip", "route", "add", ADDRESS, "dev", "eth0"])?;
    guest.set_neighbour(ADDRESS, plan::service::SERVICE_MAC)?;
    Ok((host, guest))
}

fn rate(host: &Hypervisor, guest: &Guest, ask: impl Fn() -> Result<()> + Sync) -> Result<String> {
    wait_until("a first answer", || guest.enter(&ask).map(|()| true))?;
    let (start, before) = (Instant::now(), host.agent_usage()?);
    let client = || {
        let outcomes = std::iter::from_fn(|| (start.elapsed() < RUN).then(|| ask().is_ok()));
        Ok(Vec::from_iter(outcomes))
    };
    let outcomes = std::thread::scope(|scope| {
        let clients = [(); CLIENTS].map(|()| scope.spawn(|| guest.enter(client)));
        let outcomes = clients.map(|it| it.join().map_err(|_| anyhow!("a client panicked"))?);
        outcomes.into_iter().collect::<Result<Vec<_>>>()
    })?;
    let (seconds, outcomes) = (start.elapsed().as_secs_f64(), outcomes.concat());
    let answered = outcomes.iter().filter(|it| **it).count();
    let cpu = host.agent_usage()?.cpu.saturating_sub(before.cpu);
    Ok(format!(
        "{:.0} requests a second, {} failed, {} µs of the agent's CPU each",
        answered as f64 / seconds,
        outcomes.len() - answered,
        cpu.as_micros() / answered.max(1) as u128,
    ))
}

pub fn dns(cloud: &Cloud, agent: Agent) -> Result<String> {
    let (host, guest) = start(cloud, agent, "dns_forwarder")?;
    let _resolver = Upstream::resolver(&host, 5301, &["--address=/example/192.0.2.77"])?;
    let mut query = Message::query();
    query.add_query(Query::query(
        Name::from_ascii("www.example.")?,
        RecordType::A,
    ));
    let query = query.to_vec()?;
    rate(&host, &guest, || {
        let (socket, mut answer) = (UdpSocket::bind("0.0.0.0:0")?, [0; 512]);
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.send_to(&query, (ADDRESS, 53))?;
        let length = socket.recv(&mut answer)?;
        ensure!(
            answer[..length].ends_with(&[192, 0, 2, 77]),
            "a wrong answer"
        );
        Ok(())
    })
}

pub fn metadata(cloud: &Cloud, agent: Agent) -> Result<String> {
    let (host, guest) = start(cloud, agent, "metadata_path")?;
    let _nova = Upstream::echo(&host, 8775, None)?;
    if agent == Agent::Stock {
        // The userspace datapath does not fill in checksums that were left to the hardware.
        host.run(&["ethtool", "-K", "tap-meta", "tx", "off"])?;
    }
    let address = format!("{ADDRESS}:80").parse()?;
    rate(&host, &guest, || {
        let (mut stream, mut answer) = (
            TcpStream::connect_timeout(&address, PATIENCE)?,
            String::new(),
        );
        stream.set_read_timeout(Some(PATIENCE))?;
        stream
            .write_all(b"GET /openstack HTTP/1.1\r\nHost: metadata\r\nConnection: close\r\n\r\n")?;
        stream.read_to_string(&mut answer)?;
        ensure!(
            answer.contains("x-instance-id: instance"),
            "a wrong answer: {answer}"
        );
        Ok(())
    })
}
