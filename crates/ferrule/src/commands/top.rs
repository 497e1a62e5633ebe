//! `ferrule top`: which ports and projects send, receive and hold connections most.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::output::{Page, or_dash, show};
use super::port_labels::{PortLabels, labels_by_id};
use crate::admin::client::ask;
use crate::admin::protocol::{Request, Traffic};
use crate::cli::QueryArgs;
use crate::error::Error;

/// The kernel's datapath counts a trunk's packets in half-second steps.
const SAMPLE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Ranking {
    /// Sent and received together
    Bytes,
    /// The same
    Packets,
    /// Bytes
    Sent,
    /// Bytes
    Received,
    Connections,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Load {
    sent_packets_per_second: u64,
    sent_bytes_per_second: u64,
    received_packets_per_second: u64,
    received_bytes_per_second: u64,
    /// `None` if they are not tracked, or cannot be counted.
    connections: Option<u64>,
}

#[derive(Serialize)]
struct Ranked<T> {
    #[serde(flatten)]
    who: T,
    #[serde(flatten)]
    load: Load,
}

#[derive(Serialize)]
struct Project {
    project_id: Option<String>,
}

#[derive(Serialize)]
struct Top {
    ports: Vec<Ranked<PortLabels>>,
    projects: Vec<Ranked<Project>>,
    notes: Vec<String>,
}

impl Load {
    fn add(&mut self, other: Self) {
        self.sent_packets_per_second += other.sent_packets_per_second;
        self.sent_bytes_per_second += other.sent_bytes_per_second;
        self.received_packets_per_second += other.received_packets_per_second;
        self.received_bytes_per_second += other.received_bytes_per_second;
        self.connections = self
            .connections
            .into_iter()
            .chain(other.connections)
            .reduce(u64::saturating_add);
    }

    fn by(self, ranking: Ranking) -> u64 {
        match ranking {
            Ranking::Bytes => self.sent_bytes_per_second + self.received_bytes_per_second,
            Ranking::Packets => self.sent_packets_per_second + self.received_packets_per_second,
            Ranking::Sent => self.sent_bytes_per_second,
            Ranking::Received => self.received_bytes_per_second,
            Ranking::Connections => self.connections.unwrap_or_default(),
        }
    }

    fn draw(self, page: &mut Page, names: &[&str]) {
        let megabits = |bytes: u64| format!("{:.2}", bytes as f64 / 125_000.0);
        let figures = [
            megabits(self.sent_bytes_per_second),
            self.sent_packets_per_second.to_string(),
            megabits(self.received_bytes_per_second),
            self.received_packets_per_second.to_string(),
            or_dash(self.connections),
        ];
        let names = names.iter().map(|it| it as &dyn std::fmt::Display);
        page.row(&Vec::from_iter(
            names.chain(figures.iter().map(|it| it as _)),
        ));
    }
}

fn rank<T>(
    loads: impl Iterator<Item = (T, Load)>,
    ranking: Ranking,
    count: usize,
) -> Vec<Ranked<T>> {
    let mut ranked = Vec::from_iter(loads.map(|(who, load)| Ranked { who, load }));
    ranked.sort_by_key(|it| Reverse((it.load.by(ranking), it.load.connections)));
    ranked.truncate(count);
    ranked
}

pub fn top(query: &QueryArgs, ranking: Ranking, count: usize) -> Result<bool, Error> {
    let read =
        |with_connections| ask::<Traffic>(&query.config, &Request::Traffic { with_connections });
    let before = read(false)?;
    std::thread::sleep(SAMPLE);
    let (after, labels) = (read(true)?, labels_by_id(&query.config)?);
    let seconds = after.seconds - before.seconds;
    let before = BTreeMap::from_iter(before.ports.into_iter().map(|it| (it.port, it)));
    let ports = Vec::from_iter(after.ports.iter().filter_map(|now| {
        let then = before.get(&now.port)?;
        let rate = |now: u64, then| (now.saturating_sub(then) as f64 / seconds).round() as u64;
        let load = Load {
            sent_packets_per_second: rate(now.sent[0], then.sent[0]),
            sent_bytes_per_second: rate(now.sent[1], then.sent[1]),
            received_packets_per_second: rate(now.received[0], then.received[0]),
            received_bytes_per_second: rate(now.received[1], then.received[1]),
            connections: now.connections,
        };
        Some((labels.get(&now.port)?.clone(), load))
    }));
    let mut projects = BTreeMap::<_, Load>::new();
    for (port, load) in &ports {
        projects
            .entry(port.project_id.clone())
            .or_default()
            .add(*load);
    }
    let projects = projects
        .into_iter()
        .map(|(project_id, load)| (Project { project_id }, load));
    let top = Top {
        ports: rank(ports.into_iter(), ranking, count),
        projects: rank(projects, ranking, count),
        notes: after.notes,
    };
    show(query, &top, draw)?;
    Ok(true)
}

fn draw(page: &mut Page, top: &Top) {
    const FIGURES: &str = "SENT-MBIT/S PACKETS/S RECEIVED-MBIT/S PACKETS/S CONNECTIONS";
    page.header(&format!("PORT NAME PROJECT {FIGURES}"));
    for Ranked { who, load } in &top.ports {
        load.draw(
            page,
            &[
                &who.port.to_string(),
                who.title(),
                &or_dash(who.project_id.as_ref()),
            ],
        );
    }
    page.line("");
    page.header(&format!("PROJECT {FIGURES}"));
    for Ranked { who, load } in &top.projects {
        load.draw(page, &[&or_dash(who.project_id.as_ref())]);
    }
    for note in &top.notes {
        page.section(note);
    }
}
