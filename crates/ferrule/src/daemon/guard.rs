//! A takeover from another agent is rehearsed before anything is changed, since a container is
//! started without `ferrule check`.

use std::collections::BTreeSet;
use std::time::Duration;

use agent::{MAX_BACKOFF_MS, NetfilterEvent};
use openflow::{InstalledFlow, Switch};
use ovsdb::Replica;
use plan::LocalVlan;
use plan::pipeline::COOKIE;
use plan::pipeline::integration::CANARY;
use strum::VariantNames;
use tokio::sync::{mpsc, watch};

use super::handle::AdminHandle;
use super::input::Input;
use super::openflow::identity_of;
use crate::error::Error;
use crate::rehearsal::findings::{Findings, Outcome};
use crate::rehearsal::predecessor::{Predecessor, controllers, was_ferrules};
use crate::rehearsal::server::with_server;
use crate::rehearsal::{Rehearsal, Snapshot};
use crate::settings::{Harm, Settings};

/// A bridge that the stock agent set up dials in at least every 8 s.
const BRIDGE_PATIENCE: Duration = Duration::from_secs(10);
/// Enough for VRRP.
const LISTEN: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
const MOST_INPUTS: usize = 4096;

pub(super) struct Guard<'a> {
    pub settings: &'a Settings,
    pub replica: Replica,
    pub filters: &'a [NetfilterEvent],
    pub handle: &'a AdminHandle,
}

impl Guard<'_> {
    /// Returns once the agent may act, with the inputs that came meanwhile.
    pub async fn pass(self, inputs: &mut mpsc::Receiver<Input>) -> Result<Vec<Input>, Error> {
        let mut backlog = Vec::new();
        if !self.may_do_harm() {
            return Ok(backlog);
        }
        let (connected, bridge) = watch::channel(None);
        let mut judging = std::pin::pin!(self.judge(bridge));
        loop {
            tokio::select! {
                verdict = &mut judging => break verdict?,
                Some(input) = inputs.recv(), if backlog.len() < MOST_INPUTS => {
                    if let Input::BridgeConnected(_, switch) = &input
                        && identity_of(switch).is_named(&self.settings.agent.plan.integration_bridge)
                    {
                        connected.send_replace(Some(switch.clone()));
                    }
                    backlog.push(input);
                }
            }
        }
        self.show(None).await;
        Ok(backlog)
    }

    /// As far as OVSDB tells, so that most starts wait for nothing.
    fn may_do_harm(&self) -> bool {
        let (settings, replica) = (self.settings, &self.replica);
        let mut tags = replica.ports().filter_map(|(_, port)| port.tag);
        !was_ferrules(settings, replica)
            // A bridge without a controller loses its flows when it gets one.
            && controllers(settings, replica).next().is_some()
            && tags.any(|tag| LocalVlan::new(tag).is_some())
            && settings.accept_on_takeover.len() < Harm::VARIANTS.len()
    }

    async fn judge(&self, mut bridge: watch::Receiver<Option<Switch>>) -> Result<(), Error> {
        let (mut pause, mut last_obstacle) = (FIRST_RETRY, None);
        loop {
            // Anew each time: an emptied switch needs its flows, perhaps even to reach the broker.
            let flows = tokio::time::timeout(BRIDGE_PATIENCE, dump(&mut bridge)).await;
            let flows = flows.ok().flatten();
            if !self.has_other_agent(flows.as_deref()) {
                return Ok(());
            }
            if last_obstacle.is_none() {
                tracing::info!("Found another agent's flows; rehearsing the takeover");
                self.show(Some("a rehearsal of the takeover".into())).await;
            }
            let findings = self.rehearse(flows.as_deref()).await?;
            // Without all of the server's answers, the other findings are guesses.
            let mut obstacles = findings.problems().filter(|it| it.subject != "ports");
            let Some(obstacle) = obstacles.find(|it| it.harm.is_none()) else {
                return conclude(&findings, &self.settings.accept_on_takeover);
            };
            let obstacle = format!("{}: {}", obstacle.subject, obstacle.detail);
            if last_obstacle.as_ref() != Some(&obstacle) {
                tracing::warn!(
                    "The takeover waits, with nothing changed, until it can be rehearsed ({obstacle}). \
                     To go on without, set [agent] accept_on_takeover = {}",
                    Harm::VARIANTS.join(",")
                );
                let awaited = format!("a rehearsal of the takeover ({obstacle})");
                self.show(Some(awaited)).await;
            }
            last_obstacle = Some(obstacle);
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            pause = (pause * 2).min(LONGEST_RETRY);
        }
    }

    /// Each agent puts its cookie on the canary as it starts.
    fn has_other_agent(&self, flows: Option<&[InstalledFlow]>) -> bool {
        let Some(flows) = flows else {
            let mut controllers = controllers(self.settings, &self.replica);
            return !controllers.any(|it| it.max_backoff == Some(MAX_BACKOFF_MS));
        };
        let mut keys = flows.iter().map(|it| (it.cookie, &it.flow.key));
        keys.any(|(cookie, key)| key.table == CANARY && key.priority == 0 && cookie != COOKIE)
    }

    async fn rehearse(&self, flows: Option<&[InstalledFlow]>) -> Result<Findings, Error> {
        let (settings, mut findings) = (self.settings, Findings::default());
        with_server(settings, &mut findings, async |bus, findings| {
            let Some(bus) = bus else { return Ok(()) };
            let switch = Snapshot::read(settings).await;
            let Ok(switch) = switch.map_err(|it| findings.add("switch", Outcome::Problem, it))
            else {
                return Ok(());
            };
            let rehearsal = Rehearsal {
                settings,
                switch: &switch,
                filters: self.filters.to_vec(),
                predecessor: Some(Predecessor::stock(settings, &switch.replica, flows)),
                listen: LISTEN,
            };
            rehearsal.run(Some(bus), findings).await
        })
        .await?;
        Ok(findings)
    }

    async fn show(&self, awaited: Option<String>) {
        let shown = self.handle.run(|running| {
            running.takeover_awaits = awaited;
            Ok(())
        });
        shown.await.ok();
    }
}

async fn dump(bridge: &mut watch::Receiver<Option<Switch>>) -> Option<Vec<InstalledFlow>> {
    loop {
        let switch = bridge.borrow_and_update().clone();
        if let Some(switch) = switch
            && let Ok(flows) = switch.dump_flows().await
        {
            return Some(flows);
        }
        bridge.changed().await.ok()?;
    }
}

fn conclude(findings: &Findings, accepted: &BTreeSet<Harm>) -> Result<(), Error> {
    let (mut needed, mut reasons) = (accepted.clone(), Vec::new());
    for finding in &findings.0 {
        let text = [finding.detail.clone(), finding.commands.join("; ")].join(" ");
        let text = oslo::log::escape(text.trim_end());
        match (finding.harm, finding.outcome) {
            (Some(harm), Outcome::Problem) => {
                needed.insert(harm);
                reasons.push(text);
            }
            (Some(_), _) => tracing::warn!("Accepted for the takeover: {text}"),
            (None, Outcome::NotChecked) if finding.subject != "broker" => {
                tracing::info!("Not rehearsed: {text}");
            }
            (None, _) => {}
        }
    }
    if reasons.is_empty() {
        tracing::info!("The rehearsal found nothing against it; taking over");
        return Ok(());
    }
    let accept = Vec::from_iter(needed.into_iter().map(<&str>::from)).join(",");
    Err(Error::HarmfulTakeover { reasons, accept })
}
