//! The commands that show what the running agent knows.

use std::time::Duration;

use super::error::{Answer, Error};
use super::output::{Page, listed, or_dash, show};
use super::query::ask;
use crate::cli::QueryArgs;

use crate::admin::protocol::Request;
use agent::report::{Explanation, Flow, FlowFilter, Network, Port, State, Status, Tunnel};

pub fn status(query: &QueryArgs) -> Result<Answer, Error> {
    let status: Status = ask(&query.config, &Request::Status)?;
    show(query, &status, |page, status| {
        let Status {
            version,
            host,
            ports,
            ..
        } = status;
        let uptime = span(status.uptime_seconds);
        page.row(&[&format_args!(
            "Ferrule {version} on {host}, running for {uptime}: {}",
            status.summary()
        )]);
        for link in &status.links {
            page.row(&[
                &link.name,
                &if link.up { "up" } else { "DOWN" },
                &link.detail,
            ]);
        }
        page.row(&[&format_args!(
            "Ports: {} up, {} waiting, {} down. Networks: {}. Tunnels: {}. Firewall: {}.",
            ports.up, ports.waiting, ports.down, status.networks, status.tunnels, status.firewall
        )]);
        if let Some(seconds) = status.paused_seconds {
            page.row(&[&format_args!(
                "Repairs are paused for another {}.",
                span(seconds)
            )]);
        }
    })?;
    Ok(status.ready.into())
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
) -> Result<Answer, Error> {
    let items: Vec<T> = ask(&query.config, request)?;
    show(query, &items, |page, items| {
        page.header(header);
        items.iter().for_each(|item| row(page, item));
    })?;
    Ok(Answer::Yes)
}

pub fn ports(query: &QueryArgs) -> Result<Answer, Error> {
    let header = "ID NAME OFPORT VLAN MAC ADDRESSES STATE";
    list(query, &Request::Ports, header, |page, port: &Port| {
        let state = match port.state {
            State::Up => "up".into(),
            other => format!("{}: {}", other.as_str(), port.reason),
        };
        page.row(&[
            &or_dash(port.id),
            &port.name,
            &or_dash(port.ofport),
            &or_dash(port.local_vlan),
            &or_dash(port.mac.as_ref()),
            &listed(&port.addresses),
            &state,
        ]);
    })
}

pub fn networks(query: &QueryArgs) -> Result<Answer, Error> {
    let header = "ID VLAN TYPE PHYSNET SEGMENT PORTS PEERS";
    list(
        query,
        &Request::Networks,
        header,
        |page, network: &Network| {
            let peers = match network.has_table {
                Some(false) => "awaited".into(),
                _ => or_dash(network.peers.as_ref().map(Vec::len)),
            };
            page.row(&[
                &network.id,
                &network.local_vlan,
                &network.network_type,
                &or_dash(network.physical_network.as_ref()),
                &or_dash(network.segmentation_id),
                &network.ports,
                &peers,
            ]);
        },
    )
}

pub fn tunnels(query: &QueryArgs) -> Result<Answer, Error> {
    list(
        query,
        &Request::Tunnels,
        "NAME TYPE REMOTE OFPORT",
        |page, tunnel: &Tunnel| {
            page.row(&[
                &tunnel.name,
                &tunnel.tunnel_type,
                &tunnel.remote_ip,
                &or_dash(tunnel.ofport),
            ]);
        },
    )
}

pub fn flows(query: &QueryArgs, filter: FlowFilter) -> Result<Answer, Error> {
    list(
        query,
        &Request::Flows { filter },
        "BRIDGE TABLE FLOW",
        draw_flow,
    )
}

fn draw_flow(page: &mut Page, flow: &Flow) {
    const OWNERS_SHOWN: usize = 3;
    let mut owners = match flow.owners.len() {
        0 => "held from an earlier agent".into(),
        _ => listed(flow.owners.iter().take(OWNERS_SHOWN)),
    };
    if flow.owners.len() > OWNERS_SHOWN {
        owners += &format!(" and {} more", flow.owners.len() - OWNERS_SHOWN);
    }
    let pending = if flow.installed {
        ""
    } else {
        "; not on the switch"
    };
    let table = flow.table_name.clone().unwrap_or(flow.table.to_string());
    page.row(&[
        &flow.bridge,
        &table,
        &format_args!("{}  # {owners}{pending}", flow.flow),
    ]);
}

pub fn explain(query: &QueryArgs, port: String) -> Result<Answer, Error> {
    let explanation: Explanation = ask(&query.config, &Request::Explain { port })?;
    show(query, &explanation, draw_explanation)?;
    Ok((explanation.port.state == State::Up).into())
}

fn draw_explanation(page: &mut Page, explanation: &Explanation) {
    let Explanation {
        port,
        warnings,
        groups,
        history,
        flows,
    } = explanation;
    page.row(&[&format_args!(
        "Port {} is {}: {}",
        or_dash(port.id),
        port.state.as_str(),
        port.reason
    )]);
    page.row(&[
        &"  device",
        &format_args!("{}, ofport {}", port.name, or_dash(port.ofport)),
    ]);
    page.row(&[
        &"  addresses",
        &listed(
            port.mac
                .iter()
                .cloned()
                .chain(port.addresses.iter().map(ToString::to_string)),
        ),
    ]);
    let segment = port.segment.iter().map(|segment| format!(", {segment}"));
    page.row(&[
        &"  network",
        &(or_dash(port.network) + &String::from_iter(segment)),
    ]);
    let status = port
        .active_on_server
        .map(|active| if active { "ACTIVE" } else { "not ACTIVE" });
    page.row(&[&"  server shows", &or_dash(status)]);

    if !warnings.is_empty() {
        page.section("Warnings");
    }
    for warning in warnings {
        page.row(&[&format_args!("  {warning}")]);
    }
    page.section("History");
    for step in history {
        let took = step.took_ms.map(|took| match took {
            ..1000.0 => format!("+{took:.1} ms"),
            ..60_000.0 => format!("+{:.1} s", took / 1000.0),
            _ => format!("+{}", span((took / 1000.0) as u64)),
        });
        page.row(&[
            &format_args!("  {} ago", span(step.seconds_ago as u64)),
            &took.unwrap_or_default(),
            &step.event,
        ]);
    }
    match &port.security_groups {
        None => page.section("No security group applies."),
        Some(ids) if ids.is_empty() => page.section("It is filtered and has no security group."),
        Some(_) => {}
    }
    for group in groups {
        let kind = if group.stateful { "" } else { " (stateless)" };
        page.section(format_args!("Security group {}{kind}", group.id));
        for rule in &group.rules {
            page.row(&[&format_args!("  {}", rule.id), &rule.text]);
        }
    }
    page.section(format_args!("Flows: {}", flows.len()));
    flows.iter().for_each(|flow| draw_flow(page, flow));
}
