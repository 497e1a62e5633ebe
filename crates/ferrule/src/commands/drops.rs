//! `ferrule drops`: what the filters drop, by port and reason, or packet by packet.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use agent::diagnosis::packets::Headers;
use model::{DropReason, PortId};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use super::output::{Page, or_dash, show, write_line};
use super::port_labels::{PortLabels, labels_by_id};
use crate::admin::client::ask;
use crate::admin::protocol::{DropCount, DroppedPacket, Request};
use crate::cli::QueryArgs;
use crate::daemon::block_on;
use crate::error::Error;

const SAMPLE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(200);

#[derive(Serialize)]
struct Count {
    #[serde(flatten)]
    port: PortLabels,
    reason: DropReason,
    packets: u64,
    per_second: f64,
}

#[derive(Serialize)]
struct Packet<'a> {
    time: String,
    #[serde(flatten)]
    port: &'a PortLabels,
    reason: DropReason,
    #[serde(flatten)]
    headers: Headers,
}

pub fn drops(query: &QueryArgs, port: Option<String>, follow: bool) -> Result<bool, Error> {
    let find = |port| ask::<PortId>(&query.config, &Request::Find { port });
    let port = port.map(find).transpose()?;
    match follow {
        true => block_on(follow_packets(query, port))??,
        false => count(query, port)?,
    }
    Ok(true)
}

fn count(query: &QueryArgs, port: Option<PortId>) -> Result<(), Error> {
    let read = || ask::<Vec<DropCount>>(&query.config, &Request::Drops);
    let before = BTreeMap::from_iter(
        read()?
            .into_iter()
            .map(|it| ((it.port, it.reason), it.packets)),
    );
    let start = Instant::now();
    std::thread::sleep(SAMPLE);
    let (after, seconds) = (read()?, start.elapsed().as_secs_f64());
    let labels = labels_by_id(&query.config)?;
    let wanted = after
        .into_iter()
        .filter(|it| port.is_none_or(|port| port == it.port));
    let mut counts = Vec::from_iter(wanted.filter_map(
        |DropCount {
             port,
             reason,
             packets,
         }| {
            let growth =
                packets.saturating_sub(before.get(&(port, reason)).copied().unwrap_or_default());
            Some(Count {
                port: labels.get(&port)?.clone(),
                reason,
                packets,
                per_second: (growth as f64 / seconds).round(),
            })
        },
    ));
    counts.sort_by_key(|it| std::cmp::Reverse((it.per_second as u64, it.packets)));
    show(query, &counts, |page: &mut Page, counts| {
        page.header("PORT NAME PROJECT REASON PACKETS NOW/S");
        for Count {
            port,
            reason,
            packets,
            per_second,
        } in counts
        {
            page.row(&[
                &port.port,
                &port.title(),
                &or_dash(port.project_id.as_ref()),
                reason,
                packets,
                per_second,
            ]);
        }
    })
}

/// Until it is interrupted, or its reader has seen enough.
async fn follow_packets(query: &QueryArgs, port: Option<PortId>) -> Result<(), Error> {
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let (token, mut labels) = (fastrand::u64(..), BTreeMap::new());
    let mut show_next = || {
        let packets: Vec<DroppedPacket> =
            ask(&query.config, &Request::FollowDrops { token, port })?;
        if packets.iter().any(|it| !labels.contains_key(&it.port)) {
            labels = labels_by_id(&query.config)?;
        }
        let now = jiff::Zoned::now();
        for DroppedPacket {
            port,
            reason,
            headers,
        } in packets
        {
            let Some(port) = labels.get(&port) else {
                continue;
            };
            let text = format!(
                "{} {} {} {reason}: {headers}",
                now.strftime("%H:%M:%S"),
                port.port,
                port.title()
            );
            let time = now.timestamp().to_string();
            if !write_line(
                query,
                &Packet {
                    time,
                    port,
                    reason,
                    headers,
                },
                text,
            )? {
                return Ok(false);
            }
        }
        Ok::<_, Error>(true)
    };
    let outcome = loop {
        match show_next() {
            Ok(true) => {}
            ended => break ended.map(drop),
        }
        tokio::select! {
            _ = interrupt.recv() => break Ok(()),
            _ = terminate.recv() => break Ok(()),
            () = tokio::time::sleep(POLL) => {}
        }
    };
    outcome.and(ask(&query.config, &Request::StopFollowing { token }))
}
