//! How many dropped packets a second get a line, when no rate limit is in the way.

use std::fs;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::Result;
use lab::{Agent, Cloud, NetworkType, json, wait_until};

const TRAFFIC: Duration = Duration::from_secs(5);
/// No rule admits it.
const PORT: u16 = 7000;

pub fn events_a_second(cloud: &Cloud, agent: Agent) -> Result<f64> {
    let file = tempfile::NamedTempFile::new()?;
    let path = file.path().to_string_lossy();
    let host = (cloud.host(agent))
        .set("securitygroup", "firewall_driver", "openvswitch")
        .set("agent", "extensions", "log")
        .set("network_log", "local_output_log_base", &path)
        .set("network_log", "rate_limit", "1000000")
        .set("network_log", "burst_limit", "10000")
        .start()?;
    let neutron = cloud.neutron();
    let network = neutron.network(NetworkType::Vlan)?;
    let fields = json!({"security_groups": [neutron.security_group(&[])?]});
    let client = host.boot_with(&network, fields.clone())?;
    let server = host.boot_with(&network, fields)?;
    let log =
        json!({"resource_type": "security_group", "event": "DROP", "target_id": server.port().id});
    neutron.post("log/logs", json!({"log": log}))?;

    let socket = client.enter(|| Ok(UdpSocket::bind((client.ip()?, 0))?))?;
    let to = (server.ip()?, PORT);
    let lines = || {
        let text = fs::read_to_string(file.path())?;
        anyhow::Ok(text.matches(&format!("dst_port={PORT},")).count())
    };
    wait_until("the first line", || {
        socket.send_to(b"event", to)?;
        Ok(lines()? > 0)
    })?;
    let (before, start) = (lines()?, Instant::now());
    while start.elapsed() < TRAFFIC {
        // A full queue loses a datagram, and the next one takes its place.
        socket.send_to(b"event", to).ok();
    }
    let seconds = start.elapsed().as_secs_f64();
    Ok((lines()? - before) as f64 / seconds)
}
