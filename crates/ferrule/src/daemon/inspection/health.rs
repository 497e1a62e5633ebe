//! Reading the counters, and putting the host's health together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use agent::health::{Health, Underlay};
use agent::report::Status;
use plan::BridgeId;
use plan::pipeline::drops;

use super::counters::Origin;
use super::{Inspector, aside, host, text};

const ROUND: Duration = Duration::from_secs(30);
/// How old counters may be in a status. Reading those of iptables starts programs.
const AGE_IN_FLOWS: Duration = Duration::from_secs(1);
const AGE_IN_IPTABLES: Duration = Duration::from_secs(10);
/// A status must come even if the switch hangs, if only to say so.
const PATIENCE: Duration = Duration::from_millis(1500);

const LONGEST_COUNT: Duration = Duration::from_secs(30);

impl Inspector {
    /// Logs the problems that come and go, and looks out for silent tunnels.
    pub(super) async fn keep_watch(self) {
        let (mut logged, mut swept) = (BTreeMap::new(), None);
        loop {
            tokio::time::sleep(ROUND).await;
            if let Ok(connection) = self.read(|it| it.connection(BridgeId::Integration)).await
                && connection != swept
                && let Ok(switch) = self.switch_of(connection)
                && self.watches.sweep(&switch).await
            {
                swept = connection;
            }
            self.count_tunnels().await.ok();
            let Ok(Health { problems, .. }) = self.health().await else {
                continue;
            };
            // The numbers in a problem's text change while it lasts.
            let key = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
            let found = BTreeMap::from_iter(problems.into_iter().map(|it| (key(&it.detail), it)));
            for (_, problem) in found.iter().filter(|(key, _)| !logged.contains_key(*key)) {
                tracing::warn!("Problem: {}. {}", problem.detail, problem.advice);
            }
            for (_, problem) in logged.extract_if(.., |key, _| !found.contains_key(key)) {
                let agent::diagnosis::Fault { detail, .. } = problem;
                tracing::info!("No longer a problem: {detail}");
            }
            logged = found;
        }
    }

    pub async fn status(&self) -> Result<Status, String> {
        // A task, so that a reading which is too slow for this status serves the next.
        let this = self.clone();
        let counting = tokio::spawn(tokio::time::timeout(LONGEST_COUNT, async move {
            let flows = this.count_in_flows(AGE_IN_FLOWS);
            let iptables = this.count_in_iptables(AGE_IN_IPTABLES);
            tokio::join!(this.count_tunnels(), flows, iptables)
        }));
        // What the counters and the host cannot tell now is left as it was, or out.
        let (_, health) = tokio::join!(tokio::time::timeout(PATIENCE, counting), self.health());
        let mut health = health?;
        let counters = self.counters.lock().await;
        health.drops = counters.totals.clone();
        health.silent_tunnels = counters.silent_tunnels(Instant::now());
        drop(counters);
        let mut status = self.handle.status().await?;
        status.health = health;
        Ok(status)
    }

    pub(super) async fn underlay(
        &self,
        peer: Option<std::net::IpAddr>,
    ) -> Result<Underlay, String> {
        match self.read(|it| it.tunnel_addresses()).await? {
            Some((own, others)) => {
                Ok(host::underlay(own, peer.into_iter().chain(others).collect()).await)
            }
            None => Ok(Underlay::default()),
        }
    }

    async fn health(&self) -> Result<Health, String> {
        let underlay = self.underlay(None).await?;
        let (mut health, tables) = self
            .read(move |it| {
                let tables = it.attachments().into_iter().filter_map(|it| it.filter?.1);
                (it.health(&underlay), BTreeSet::from_iter(tables))
            })
            .await?;
        let vswitchd = self.vswitchd.clone();
        let uses = tables
            .into_iter()
            .filter_map(move |it| host::conntrack_use(it, &vswitchd).ok());
        if let Ok(uses) = tokio::time::timeout(PATIENCE, aside(|| uses.collect())).await {
            health.conntrack = uses?;
        }
        health.assess();
        Ok(health)
    }

    /// Reads the drop counters of both kinds, as they are now.
    pub(super) async fn count_drops(&self) -> Result<(), String> {
        let (flows, iptables) = (
            self.count_in_flows(Duration::ZERO),
            self.count_in_iptables(Duration::ZERO),
        );
        tokio::try_join!(flows, iptables).map(drop)
    }

    async fn is_fresh(&self, origin: Origin, oldest: Duration) -> bool {
        self.counters.lock().await.age(origin, Instant::now()) < oldest
    }

    async fn count_in_flows(&self, oldest: Duration) -> Result<(), String> {
        // Two readings that overtook each other would look like a counter that restarted.
        let _turn = self.reading[Origin::Flows as usize].lock().await;
        if self.is_fresh(Origin::Flows, oldest).await {
            return Ok(());
        }
        let ports = self.read(|it| it.attachments()).await?;
        let mut flows = Vec::new();
        if !ports.is_empty() {
            let switch = self.switch(BridgeId::Integration).await?;
            for table in drops::TABLES {
                flows.extend(switch.count_flows(Some(table.number)).await.map_err(text)?);
            }
        }
        let ids = BTreeMap::from_iter(ports.iter().filter_map(|it| Some((it.ofport?, it.id))));
        let readings = flows.iter().filter_map(|flow| {
            let (ofport, reason) = drops::counted_by(&flow.installed.flow.key)?;
            Some((*ids.get(&ofport)?, reason, flow.packets))
        });
        let (mut counters, now) = (self.counters.lock().await, Instant::now());
        let here = BTreeSet::from_iter(ports.iter().map(|it| it.id));
        counters.keep_ports(|id| here.contains(&id));
        counters.note_drops(Origin::Flows, readings, now);
        Ok(())
    }

    async fn count_tunnels(&self) -> Result<(), String> {
        let tunnels = self.read(|it| it.tunnels()).await?;
        let mut frames = BTreeMap::new();
        if !tunnels.is_empty() {
            let counted = self
                .switch(BridgeId::Tunnel)
                .await?
                .count_ports()
                .await
                .map_err(text)?;
            frames.extend(
                counted
                    .iter()
                    .map(|it| (it.port.0, [it.sent_packets, it.received_packets])),
            );
        }
        let mut counters = self.counters.lock().await;
        let readings = (tunnels.into_iter())
            .filter_map(|it| Some((it.name, it.remote_ip, *frames.get(&it.ofport?)?)));
        counters.note_tunnels(readings, Instant::now());
        Ok(())
    }

    async fn count_in_iptables(&self, oldest: Duration) -> Result<(), String> {
        let _turn = self.reading[Origin::Iptables as usize].lock().await;
        let ports = self.read(|it| it.attachments()).await?;
        if self.is_fresh(Origin::Iptables, oldest).await || ports.iter().all(|it| it.tap.is_none())
        {
            return Ok(());
        }
        let guests = self.iptables.guests().await?;
        let mut counters = self.counters.lock().await;
        let readings = ports
            .iter()
            .filter_map(|it| Some((it.id, guests.get(&it.tap?)?)));
        let readings = readings.flat_map(|(id, rules)| {
            (rules.drops.iter()).map(move |(&reason, &count)| (id, reason, count))
        });
        counters.note_drops(Origin::Iptables, readings, Instant::now());
        Ok(())
    }
}
