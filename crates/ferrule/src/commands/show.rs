//! The commands that show what the running agent knows.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use super::output::{Page, clock, listed, or_dash, show};
use crate::admin::client::ask;
use crate::admin::protocol::Request;
use crate::cli::QueryArgs;
use crate::error::Error;
use agent::health::Health;
use agent::report::{Explanation, Flow, FlowFilter, Network, Port, State, Status, Tunnel};

pub fn status(query: &QueryArgs) -> Result<bool, Error> {
    let status: Status = ask(&query.config, &Request::Status)?;
    show(query, &status, |page, status| {
        let (version, host, ports) = (&status.version, &status.host, &status.ports);
        let (uptime, summary) = (span(status.uptime_seconds), status.summary());
        let problems = match status.health.problems.len() {
            0 => String::new(),
            count => format!(", with {count} problem(s)"),
        };
        page.line(format!(
            "Ferrule {version} on {host}, running for {uptime}: {summary}{problems}"
        ));
        for link in &status.links {
            let state = if link.up { "up" } else { "DOWN" };
            page.row(&[&link.name, &state, &link.detail]);
        }
        for uplink in &status.health.uplinks {
            let state = if uplink.up { "up" } else { "DOWN" };
            let mtu = uplink
                .mtu
                .map(|mtu| format!(", MTU {mtu}"))
                .unwrap_or_default();
            page.row(&[&uplink.name, &state, &(uplink.detail.clone() + &mtu)]);
        }
        page.line(format!(
            "Ports: {} up, {} waiting, {} down. Networks: {}. Tunnels: {}. Firewall: {}.",
            ports.up, ports.waiting, ports.down, status.networks, status.tunnels, status.firewall
        ));
        draw_health(page, &status.health);
        if let Some(seconds) = status.paused_seconds {
            page.line(format!("Repairs are paused for another {}.", span(seconds)));
        }
    })?;
    Ok(status.ready)
}

fn draw_health(page: &mut Page, health: &Health) {
    fn counts<K: Display, N: Display + Default + PartialEq>(
        counts: &BTreeMap<K, N>,
    ) -> Vec<String> {
        let counts = counts.iter().filter(|(_, count)| **count != N::default());
        counts
            .map(|(name, count)| format!("{count} {name}"))
            .collect()
    }
    let tables = (health.conntrack.iter())
        .map(|it| format!("{} of {} ({})", it.entries, it.limit, it.table));
    let silent = health.silent_tunnels.iter().map(ToString::to_string);
    for (title, items) in [
        ("Closed ports", counts(&health.closed_ports)),
        ("Connections", tables.collect()),
        ("Dropped packets", counts(&health.drops)),
        (
            "Flows that someone else added",
            counts(&health.foreign_flows),
        ),
        (
            "Tunnels that are sent to, and from which nothing comes",
            silent.collect(),
        ),
    ] {
        if !items.is_empty() {
            page.line(format!("{title}: {}.", listed(items)));
        }
    }
    for problem in &health.problems {
        page.line(format!("PROBLEM: {}. {}", problem.detail, problem.advice));
    }
}

fn span(seconds: u64) -> String {
    let span = jiff::SignedDuration::try_from(Duration::from_secs(seconds));
    format!("{:#}", span.unwrap_or(jiff::SignedDuration::MAX))
}

fn list<T: serde::Serialize + serde::de::DeserializeOwned>(
    query: &QueryArgs,
    request: &Request,
    header: &str,
    row: impl Fn(&mut Page, &T),
) -> Result<bool, Error> {
    let items: Vec<T> = ask(&query.config, request)?;
    show(query, &items, |page, items| {
        page.header(header);
        for item in items {
            row(page, item);
        }
    })?;
    Ok(true)
}

pub fn ports(query: &QueryArgs) -> Result<bool, Error> {
    let header = "ID NAME OFPORT VLAN MAC ADDRESSES PORT_NAME INSTANCE PROJECT STATE";
    list(query, &Request::Ports, header, |page, port: &Port| {
        let state = match port.state {
            State::Up => "up".into(),
            _ => port.condition(),
        };
        page.row(&[
            &or_dash(port.id),
            &port.name,
            &or_dash(port.ofport),
            &or_dash(port.local_vlan),
            &or_dash(port.mac.as_ref()),
            &listed(&port.addresses),
            &or_dash(port.port_name.as_ref().map(|it| format!("{it:.40}"))),
            &or_dash(port.device_id.as_ref().map(|it| format!("{it:.8}"))),
            &or_dash(port.project_id.as_ref().map(|it| format!("{it:.8}"))),
            &state,
        ]);
    })
}

pub fn networks(query: &QueryArgs) -> Result<bool, Error> {
    let header = "ID VLAN TYPE PHYSNET SEGMENT PORTS PEERS";
    list(query, &Request::Networks, header, |page, it: &Network| {
        let peers = match it.has_table {
            Some(false) => "awaited".into(),
            _ => or_dash(it.peers.as_ref().map(Vec::len)),
        };
        page.row(&[
            &it.id,
            &it.local_vlan,
            &it.network_type,
            &or_dash(it.physical_network.as_ref()),
            &or_dash(it.segmentation_id),
            &it.ports,
            &peers,
        ]);
    })
}

pub fn tunnels(query: &QueryArgs) -> Result<bool, Error> {
    let header = "NAME TYPE REMOTE OFPORT";
    list(query, &Request::Tunnels, header, |page, it: &Tunnel| {
        let ofport = or_dash(it.ofport);
        page.row(&[&it.name, &it.tunnel_type, &it.remote_ip, &ofport]);
    })
}

pub fn flows(query: &QueryArgs, filter: FlowFilter) -> Result<bool, Error> {
    let header = "BRIDGE TABLE FLOW";
    list(query, &Request::Flows { filter }, header, draw_flow)
}

fn draw_flow(page: &mut Page, flow: &Flow) {
    const OWNERS_SHOWN: usize = 3;
    let mut remark = match flow.owners.len() {
        0 => "held from an earlier agent".into(),
        _ => listed(flow.owners.iter().take(OWNERS_SHOWN)),
    };
    if flow.owners.len() > OWNERS_SHOWN {
        remark += &format!(" and {} more", flow.owners.len() - OWNERS_SHOWN);
    }
    if !flow.installed {
        remark += "; not on the switch";
    }
    let table = flow.table_name.clone().unwrap_or(flow.table.to_string());
    page.row(&[&flow.bridge, &table, &format!("{}  # {remark}", flow.flow)]);
}

pub fn explain(query: &QueryArgs, port: String) -> Result<bool, Error> {
    let mut explanation: Explanation = ask(&query.config, &Request::Explain { port })?;
    let now = jiff::Timestamp::now();
    for step in &mut explanation.history {
        let age = Duration::try_from_secs_f64(step.seconds_ago).ok();
        let time = age.and_then(|age| now.checked_sub(age).ok());
        step.time = time.map(|time| format!("{time:.3}"));
    }
    show(query, &explanation, draw_explanation)?;
    Ok(explanation.port.state == State::Up)
}

fn draw_explanation(page: &mut Page, explanation: &Explanation) {
    let port = &explanation.port;
    page.line(format!("Port {} is {}", or_dash(port.id), port.condition()));
    let device = format!("{}, ofport {}", port.name, or_dash(port.ofport));
    if !port.name.is_empty() {
        page.row(&[&"  device", &device]);
    }
    for (title, label) in [
        ("  name", &port.port_name),
        ("  instance", &port.device_id),
        ("  project", &port.project_id),
    ] {
        page.row(&[&title, &or_dash(label.as_ref())]);
    }
    let addresses = port.addresses.iter().map(ToString::to_string);
    let addresses = listed(port.mac.iter().cloned().chain(addresses));
    page.row(&[&"  addresses", &addresses]);
    let mut network = or_dash(port.network);
    if let Some(segment) = &port.segment {
        network += &format!(", {segment}");
    }
    page.row(&[&"  network", &network]);
    let status = port
        .active_on_server
        .map(|active| if active { "ACTIVE" } else { "not ACTIVE" });
    page.row(&[&"  server shows", &or_dash(status)]);

    for (title, lines) in [
        ("Warnings", &explanation.warnings),
        ("Services", &explanation.services),
    ] {
        if !lines.is_empty() {
            page.section(title);
        }
        lines.iter().for_each(|line| page.line(format!("  {line}")));
    }
    page.section("History");
    for step in &explanation.history {
        let time = step.time.as_ref().and_then(|time| time.parse().ok());
        let took = step.took_ms.map(|took| match took {
            ..1000.0 => format!("+{took:.1} ms"),
            ..60_000.0 => format!("+{:.1} s", took / 1000.0),
            _ => format!("+{}", span((took / 1000.0) as u64)),
        });
        page.row(&[
            &format_args!("  {}", or_dash(time.map(clock))),
            &format_args!("{} ago", span(step.seconds_ago as u64)),
            &took.unwrap_or_default(),
            &step.event,
        ]);
    }
    match &port.security_groups {
        None => page.section("No security group applies."),
        Some(ids) if ids.is_empty() => page.section("It is filtered and has no security group."),
        Some(_) => {}
    }
    for group in &explanation.groups {
        let kind = if group.stateful { "" } else { " (stateless)" };
        page.section(format_args!("Security group {}{kind}", group.id));
        for rule in &group.rules {
            page.row(&[&format_args!("  {}", rule.id), &rule.text]);
        }
    }
    if let Some(iptables) = &explanation.iptables {
        let zone = or_dash(iptables.zone);
        page.section(format_args!(
            "iptables, with conntrack zone {zone}, and each rule's packets"
        ));
        for rule in &iptables.rules {
            page.row(&[
                &format_args!("  {}", rule.table),
                &rule.chain,
                &rule.packets,
                &rule.rule,
            ]);
        }
    }
    page.section(format_args!("Flows: {}", explanation.flows.len()));
    for flow in &explanation.flows {
        draw_flow(page, flow);
    }
}
