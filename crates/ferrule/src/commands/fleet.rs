//! `ferrule fleet`: every Ferrule host's status, asked through the broker.

use agent::report::Status;
use futures_util::{StreamExt, stream};
use neutron::lookup;
use serde::Serialize;

use super::cloud;
use super::output::{Page, listed, show};
use crate::cli::QueryArgs;
use crate::diagnosis::directory::Directory;
use crate::diagnosis::questions::Question;
use crate::error::Error;

const ASKED_AT_ONCE: usize = 128;

#[derive(Serialize)]
struct Fleet {
    hosts: Vec<Host>,
    /// Those whose Open vSwitch agent does not report itself as Ferrule.
    other_hosts: Vec<String>,
}

#[derive(Serialize)]
struct Host {
    host: String,
    /// As it last reported to the server.
    version: String,
    answers: bool,
    error: Option<String>,
    status: Option<Status>,
}

pub fn fleet(query: &QueryArgs) -> Result<bool, Error> {
    let fleet = cloud::ask(&query.config, gather)?;
    show(query, &fleet, draw)?;
    Ok((fleet.hosts.iter()).all(|it| it.status.as_ref().is_some_and(|status| status.ready)))
}

async fn gather(directory: &Directory) -> Result<Fleet, String> {
    let mut agents = directory.ask(lookup::agents(None)).await?;
    agents.sort_by(|one, other| one.host.cmp(&other.host));
    let (ours, others): (Vec<_>, Vec<_>) = agents
        .into_iter()
        .partition(|it| it.ferrule_version().is_some());
    let asking = stream::iter(ours).map(async |agent| {
        let status = Question::Status {}
            .put::<Status>(&directory.bus, &agent.host)
            .await;
        Host {
            version: agent.ferrule_version().unwrap_or_default().to_owned(),
            host: agent.host,
            answers: status.is_ok(),
            error: status.as_ref().err().map(|why| format!("its agent {why}")),
            status: status.ok(),
        }
    });
    let mut hosts: Vec<_> = asking.buffer_unordered(ASKED_AT_ONCE).collect().await;
    hosts.sort_by(|one, other| one.host.cmp(&other.host));
    Ok(Fleet {
        hosts,
        other_hosts: others.into_iter().map(|it| it.host).collect(),
    })
}

fn draw(page: &mut Page, fleet: &Fleet) {
    page.header("HOST VERSION PORTS CLOSED TUNNELS SILENT UPLINKS STATE");
    for Host {
        host,
        version,
        error,
        status,
        ..
    } in &fleet.hosts
    {
        let Some(status @ Status { ports, health, .. }) = status else {
            let state = format!("NO ANSWER: {}", error.as_deref().unwrap_or_default());
            page.row(&[host, version, &"-", &"-", &"-", &"-", &"-", &state]);
            continue;
        };
        let uplinks = health
            .uplinks
            .iter()
            .map(|it| format!("{} {}", it.name, if it.up { "up" } else { "DOWN" }));
        let problems = health.problems.iter().map(|it| format!("; {}", it.detail));
        page.row(&[
            host,
            &status.version,
            &(ports.up + ports.waiting + ports.down),
            &ports.down,
            &status.tunnels,
            &health.silent_tunnels.len(),
            &listed(uplinks),
            &(status.summary() + &String::from_iter(problems)),
        ]);
    }
    if !fleet.other_hosts.is_empty() {
        page.section(format_args!(
            "Other agents, on {} host(s): {}",
            fleet.other_hosts.len(),
            listed(&fleet.other_hosts)
        ));
    }
}
