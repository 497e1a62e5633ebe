//! Metrics and health endpoints.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, wait_until};

use super::says;
use crate::network::support::wait_for_value;
use crate::support::same;

pub(super) const ADDRESS: &str = "127.0.0.1:9469";

pub(super) fn exchange(host: &Hypervisor, address: &str, request: &str) -> Result<String> {
    let mut stream = host.enter(|| Ok(TcpStream::connect(address)?))?;
    stream.set_read_timeout(Some(lab::PATIENCE))?;
    stream.write_all(request.as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    Ok(response)
}

fn get(host: &Hypervisor, path: &str) -> Result<(u16, String)> {
    let response = exchange(
        host,
        ADDRESS,
        &format!("GET {path} HTTP/1.1\r\nHost: h\r\n\r\n"),
    )?;
    let (head, body) = response.split_once("\r\n\r\n").context("no body")?;
    Ok((
        head.split(' ').nth(1).context("no status")?.parse()?,
        body.into(),
    ))
}

fn wait_for_metric(host: &Hypervisor, series: &str, fits: impl Fn(f64) -> bool) -> Result<()> {
    wait_until(series, || {
        let (_, page) = get(host, "/metrics")?;
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
        ensure!(value.is_some_and(&fits), "it is {value:?} in {page}");
        Ok(true)
    })
}

pub fn metrics_and_health_follow_the_host(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).start()?;
    let listening = host.run(&["ss", "--no-header", "--listening", "--tcp", "--numeric"])?;
    same(
        &format!("listeners in {listening}"),
        listening.lines().count(),
        1,
    )?;
    host.terminate_agent()?;
    host.set("agent", "metrics_address", ADDRESS)?;
    let rival = host.enter(|| Ok(TcpListener::bind(ADDRESS)?))?;
    let taken = ["metrics", ADDRESS, "Address already in use"];
    says(&host, "check", 3, &taken)?;
    host.start_agent()?;
    host.boot(&cloud.neutron().network(NetworkType::Vlan)?)?;
    // An agent that runs need not be the one that holds the port.
    says(&host, "check", 3, &taken)?;
    drop(rival);
    wait_until("the metrics port", || Ok(get(&host, "/healthz")?.0 == 200))?;
    let warnings = host.agent_log().matches("Cannot serve metrics").count();
    same("the warnings", warnings, 1)?;
    says(&host, "check", 0, &["the running agent serves"])?;

    // A client that says nothing holds up no other.
    let _silent = host.enter(|| Ok(TcpStream::connect(ADDRESS)?))?;

    wait_for_metric(&host, "ferrule_ports{state=\"up\"}", |ports| ports == 1.0)?;
    wait_for_metric(&host, "ferrule_port_wiring_seconds_count", |ports| {
        ports == 1.0
    })?;
    wait_for_metric(
        &host,
        "ferrule_rpc_duration_seconds_count{method=\"update_device_list\"}",
        |calls| calls >= 1.0,
    )?;
    let flows = host.flows("br-int")?.matches("actions=").count() as f64;
    wait_for_metric(&host, "ferrule_flows{bridge=\"br-int\"}", |count| {
        count == flows
    })?;
    wait_for_metric(&host, "ferrule_repairs_total", |repairs| repairs == 0.0)?;
    (host.switch()).ofctl(&["-OOpenFlow13", "del-flows", "br-tun"])?;
    wait_for_metric(&host, "ferrule_repairs_total", |repairs| repairs >= 1.0)?;

    let (page, file) = (get(&host, "/metrics")?.1, cloud.logs().join("metrics.txt"));
    fs::write(&file, &page)?;
    host.run(&[
        "sh",
        "-c",
        "promtool check metrics <\"$0\"",
        &file.to_string_lossy(),
    ])?;

    let codes = || Ok([get(&host, "/healthz")?.0, get(&host, "/readyz")?.0]);
    wait_for_value("health", [200, 200], codes)?;
    same("another page", get(&host, "/")?.0, 404)?;
    ensure!(exchange(&host, ADDRESS, "\0garbage\r\n\r\n")?.contains(" 400 "));
    host.switch().stop_vswitchd()?;
    wait_for_value("health without the switch", [200, 503], codes)?;
    wait_for_metric(&host, "ferrule_link_up{link=\"br-int\"}", |up| up == 0.0)?;
    host.switch().start_vswitchd()?;
    wait_for_value("health", [200, 200], codes)
}
